"""Bayesian networks: the chain rule, with each variable conditioned on its parents only."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyro
import torch
from torch import Tensor

from .. import _checks as checks
from .._layout import Layout
from .base import Autoregressive, TensorMap
from .nodes import Fixed, Node, NodeDistribution, node_value


class BayesianNetwork(Autoregressive):
    """The distribution that a ``BayesianNetworkModule`` returns, with a column for each node.

    Examples:
        >>> variables = {"rain": ar.Binary(), "wet": ar.Binary()}
        >>> d = ar.BayesianNetworkModule(variables, [("rain", "wet")])()
        >>> d.names, d.do({"wet": 1}).sample((3,))[:, 1]
        (('rain', 'wet'), tensor([1., 1., 1.]))
    """

    def __init__(self, layout: Layout, nodes: Sequence[Node], loc: Tensor) -> None:
        self._nodes, self._like = tuple(nodes), loc
        batches = (t.shape[: t.dim() - event_dim] for t, event_dim in self._tensors())
        super().__init__(layout, checks.broadcast("the nodes", *batches), None)

    @property
    def names(self) -> tuple[str, ...]:
        """The node in each column."""
        return self._layout.names

    def do(self, values: Mapping[str, Any]) -> "BayesianNetwork":
        """The network with these nodes cut from their parents and held at these values.

        It keeps all D columns: an intervened cell scores 0 at its value and -inf elsewhere.

        Args:
            values: A number for each node, or a tensor whose shape joins the ``batch_shape``.
        """
        new, nodes = copy.copy(self), list(self._nodes)
        for column, value in self._by_column("do", values).items():
            nodes[column] = Fixed(nodes[column].variable, (), (), value)
            new._batch_shape = checks.broadcast(
                "the network and the values", new.batch_shape, value.shape
            )
        new._nodes = tuple(nodes)
        return new

    def sample_sites(self, obs: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """Inside a Pyro model, make one scalar sample site for each node, named after it.

        Args:
            obs: The observed values (...) of some nodes, without NaN.

        Returns:
            Each node's value (...) as a float tensor, in column order.
        """
        observed = self._by_column("obs", {} if obs is None else obs, optional=True)
        values: dict[int, Tensor] = {}
        for column in self._layout.order.tolist():
            name, node = self.names[column], self._nodes[column]
            site = NodeDistribution(
                name, node, [values[p] for p in node.parents], self.batch_shape, self._like
            )
            value = pyro.sample(name, site, obs=observed.get(column))
            # pyro.condition and pyro.do bring values that nothing has checked yet.
            values[column] = node_value(name, node.variable, value, self._like, self._validate_args)
        return {name: values[column] for column, name in enumerate(self.names)}

    def _by_column(
        self, argument: str, values: Mapping[str, Any], optional: bool = False
    ) -> dict[int, Tensor]:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{argument} must map node names to values, found {type(values).__name__}"
            )
        columns = {name: self._layout.column(name) for name in values}
        return {
            column: node_value(name, self._nodes[column].variable, values[name], self._like)
            for name, column in columns.items()
            if values[name] is not None or not optional
        }

    def _log_conditionals(self, x: Tensor) -> Tensor:
        return self._score(x.unbind(-1), range(len(self._nodes)))

    def _score(self, cells: Sequence[Tensor], columns: Sequence[int]) -> Tensor:
        terms = [
            self._nodes[c].log_prob(cells[c], [cells[p] for p in self._nodes[c].parents])
            for c in columns
        ]
        return torch.stack(torch.broadcast_tensors(*terms), -1)

    def _sweep(self, x: Tensor, start: int, stop: int) -> tuple[Tensor, Callable[[], Tensor]]:
        cells, columns = list(x.unbind(-1)), self._layout.order[start:stop].tolist()
        for column in columns:
            node, cell = self._nodes[column], cells[column]
            cells[column] = node.draw(cell, [cells[p] for p in node.parents]).where(
                cell.isnan(), cell
            )
        return torch.stack(cells, -1), lambda: self._score(cells, columns)

    def _relevant(self, known: Tensor) -> Tensor:
        """The known cells and their ancestors."""
        relevant = np.array(known.numpy(force=True).T)
        for column in self._layout.order[::-1]:
            relevant[list(self._nodes[column].parents)] |= relevant[column]
        return torch.as_tensor(relevant.T, device=known.device)

    def _settle(self, evidence: Tensor) -> Tensor:
        cells = [
            node.value.where(cell.isnan(), cell) if isinstance(node, Fixed) else cell
            for node, cell in zip(self._nodes, evidence.unbind(-1), strict=True)
        ]
        return torch.stack(torch.broadcast_tensors(*cells), -1)

    @property
    def _typical(self) -> Tensor:
        return self._like

    def _map(self, function: TensorMap) -> Self:
        new = copy.copy(self)
        new._nodes, new._like = (
            tuple(node.map(function) for node in self._nodes),
            function(self._like, 1),
        )
        return new
