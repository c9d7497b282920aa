"""The public distribution of a Bayesian network: interventions and Pyro sites."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro.distributions import Delta
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution

from .. import _checks as checks
from .._models.base import Autoregressive, present
from .._models.cell import CellDistribution, cell_value
from .chain import NetworkChain
from .node import Family, Fixed, Node
from .soft import Soft, soft_node


class BayesianNetwork(Autoregressive):
    """The distribution that a ``BayesianNetworkModule`` returns, with a column for each node.

    Examples:
        >>> variables = {"rain": ar.Binary(), "wet": ar.Binary()}
        >>> d = ar.BayesianNetworkModule(variables, [("rain", "wet")])()
        >>> d.names, d.do({"wet": 1}).sample((3,))[:, 1]
        (('rain', 'wet'), tensor([1., 1., 1.]))
    """

    _chains: tuple[NetworkChain]

    @property
    def names(self) -> tuple[str, ...]:
        """The node in each column."""
        return self._schema.names

    def do(self, values: Mapping[str, Any]) -> "BayesianNetwork":
        """The network with these nodes cut from their parents and set from outside.

        It keeps all D columns. A node held at a value scores 0 there and -inf elsewhere. A node
        given a distribution is scored and sampled by it.

        Args:
            values: For each node a number, a tensor, or a scalar distribution of values that the
                node can take. Their shapes join the ``batch_shape``.

        Examples:
            >>> d = ar.BayesianNetworkModule({"treated": ar.Binary()}, [])()
            >>> trial = d.do({"treated": pyro.distributions.Bernoulli(0.25)})
            >>> ar.posterior(trial, torch.tensor([torch.nan])).mean
            tensor([0.2500])
        """
        nodes = list(self._chains[0].nodes)
        shape = self.batch_shape
        for column, value in self._by_column("do", values).items():
            nodes[column], own_shape = self._intervened(column, value)
            shape = checks.broadcast("the network and the values", shape, own_shape)
        chain = dataclasses.replace(self._chains[0], nodes=tuple(nodes))
        return present(BayesianNetwork, chain).expand(shape)

    def sample_sites(self, obs: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
        """Inside a Pyro model, make one scalar sample site for each node, named after it.

        Args:
            obs: The observed values (...) of some nodes, without NaN.

        Returns:
            Each node's value (...) as a float tensor, in column order.
        """
        observed = {
            column: self._value(column, value, True)
            for column, value in self._by_column("obs", {} if obs is None else obs).items()
            if value is not None
        }
        values: dict[int, Tensor] = {}
        for column in self._schema.order.tolist():
            site = self._site(column, values)
            value = pyro.sample(self.names[column], site, obs=observed.get(column))
            # pyro.condition and pyro.do bring values that nothing has checked yet.
            values[column] = self._value(column, value, self._validate_args)
        return {name: values[column] for column, name in enumerate(self.names)}

    def _intervened(self, column: int, value: Any) -> tuple[Node, torch.Size]:
        """The node that ``do`` puts in a column, and its batch shape."""
        variable = self._schema.variables[column]
        if isinstance(value, Delta):
            value = value.v
        if isinstance(value, Distribution):
            label = self._schema.label(column)
            return soft_node(label, variable, value, self._joint.like), value.batch_shape
        value = self._value(column, value, True)
        return Fixed(Family(variable), value), value.shape

    def _site(self, column: int, values: Mapping[int, Tensor]) -> TorchDistributionMixin:
        node = self._chains[0].nodes[column]
        parents = [values[parent] for parent in node.parents]
        shapes = self.batch_shape, *(parent.shape for parent in parents)
        shape = checks.broadcast(f"the parents of {self.names[column]!r}", *shapes)
        if isinstance(node, Soft) and isinstance(node.distribution, TorchDistributionMixin):
            return node.distribution.expand(shape)  # guides then see its own support
        label = self._schema.label(column)
        return CellDistribution(label, node.family.variable, node.conditional(parents), shape)

    def _by_column(self, argument: str, values: Mapping[str, Any]) -> dict[int, Any]:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{argument} must map node names to values, found {type(values).__name__}"
            )
        return {self._schema.column(name): value for name, value in values.items()}

    def _value(self, column: int, value: Any, validate: bool) -> Tensor:
        variable = self._schema.variables[column]
        return cell_value(self._schema.label(column), variable, value, self._joint.like, validate)
