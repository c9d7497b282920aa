"""The public distribution of a Bayesian network: interventions, counterfactuals and Pyro sites."""

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from pyro.distributions import Delta, TorchDistribution
from pyro.distributions.torch_distribution import TorchDistributionMixin
from torch import Tensor
from torch.distributions import Distribution, constraints

from .. import _checks as checks
from .._evidence import Evidence
from .._inference.posterior import posterior
from .._models.base import Autoregressive, from_chain
from .._models.cell import cell_value
from .._models.deferred import Deferred
from .._models.sites import RowSites
from .._models.supports import Standardized
from .._variables import Noise
from .chain import NetworkChain
from .counterfactual import counterfactual
from .node import FixedNode, Node, NodeFamily
from .regression import RegressionNode
from .soft import SoftNode, soft_node


class NetworkSites(RowSites):
    """A node's own site has a plain support, in whose coordinates users have saved guides."""

    def distribution(self, column: int, conditional: Deferred) -> TorchDistribution:
        shape = conditional.shape
        node = self._node(column)
        if isinstance(node, SoftNode) and isinstance(node.distribution, TorchDistributionMixin):
            return node.distribution.expand(shape)  # guides then see its own support
        variable = self.variables[column]
        countless = variable.discrete and variable.states is None
        support = self.support(column) if countless else variable.support
        return self.site(column, conditional, shape, support)

    def support(self, column: int) -> constraints.Constraint:
        node = self._node(column)
        variable = self.variables[column]
        if not variable.discrete and isinstance(node, SoftNode):
            return cast(constraints.Constraint, node.distribution.support)
        if not variable.discrete and isinstance(node, RegressionNode):
            return Standardized(variable.support, node.loc[..., 0], node.scale[..., 0])
        return super().support(column)

    def _node(self, column: int) -> Node:
        return cast(NetworkChain, self.joint.chains[0]).nodes[column]


class BayesianNetwork(Autoregressive):
    """The distribution that a ``BayesianNetworkModule`` returns, with a column for each node.

    Examples:
        >>> variables = {"rain": ar.Binary(), "wet": ar.Binary()}
        >>> d = ar.BayesianNetworkModule(variables, [("rain", "wet")])()
        >>> d.names, d.do({"wet": 1}).sample((3,))[:, 1]
        (('rain', 'wet'), tensor([1., 1., 1.]))
    """

    _chains: tuple[NetworkChain]
    _sites = NetworkSites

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
        return from_chain(BayesianNetwork, chain).expand(shape)

    @torch.no_grad()
    def counterfactual(
        self,
        x: Tensor | np.ndarray | Evidence,
        do: Mapping[str, Any],
        sample_shape: Sequence[int] = (),
    ) -> Tensor:
        """Draw what rows would have been under an intervention, each with its own noise kept.

        A number or a count keeps its quantile given its parents, and a label keeps its Gumbel
        noise. A cell whose parents stay as they were comes back exactly. The edges must be causes,
        and no data can confirm this choice of mechanism. The draws have no gradients.

        Args:
            x: Rows (..., D), or an ``Evidence``. Holes are first drawn from the ``posterior``.
            do: As for ``do``. Where its shapes add dimensions to the rows', a draw of a row has
                the same noise along them.
            sample_shape: How many draws of each row.

        Returns:
            Complete rows (*sample_shape, ..., D).

        Examples:
            >>> variables = {"dose": ar.Real(), "effect": ar.Real(components=1)}
            >>> edges, kinds = [("dose", "effect")], {"effect": "linear"}
            >>> module = ar.BayesianNetworkModule(variables, edges, conditionals=kinds)
            >>> _ = module.nodes[1].weight.data.fill_(2.0)  # effect = 2 dose + noise
            >>> module().counterfactual(torch.tensor([1.0, 2.5]), {"dose": 3.0})
            tensor([3.0000, 6.5000])
        """
        like = self._joint.like
        intervened = self.do(do)
        rows = posterior(self, x).sample(sample_shape)
        own_shape = rows.shape[len(sample_shape) : -1]
        shape = checks.broadcast("the rows and the values of do", own_shape, intervened.batch_shape)
        added = [1] * (len(shape) - len(own_shape))
        rows = rows.reshape(*sample_shape, *added, *own_shape, len(self.names))

        noise = Noise()
        assigned = like.new_full((*sample_shape, *shape, len(self.names)), math.nan)
        for column in self._by_column("do", do):
            conditional = intervened._chains[0].nodes[column].conditional([])
            assigned[..., column] = conditional.draw(noise.uniforms(assigned[..., column]))

        factual = rows.to(like.dtype)
        found = counterfactual(self._chains[0], factual, assigned, noise)
        return rows.where(found == factual, found)  # which keeps the digits of a wider dtype

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy with tensors of its own. Computed ones leave their gradients' history behind."""

        def duplicate(tensor: Tensor) -> Tensor:
            return copy.deepcopy(tensor, memo) if tensor.is_leaf else tensor.detach().clone()

        (chain,) = self._chains
        nodes = tuple(node.copy(duplicate) for node in chain.nodes)
        new = copy.copy(self)
        new._chains = (dataclasses.replace(chain, nodes=nodes, loc=duplicate(chain.loc)),)
        return new

    def _intervened(self, column: int, value: Any) -> tuple[Node, torch.Size]:
        """The node that ``do`` puts in a column, and its batch shape."""
        variable = self._schema.variables[column]
        label = self._schema.label(column)
        if isinstance(value, Delta):
            value = value.v
        if isinstance(value, Distribution):
            return soft_node(label, variable, value, self._joint.like), value.batch_shape
        value = cell_value(label, variable, value, self._joint.like)
        return FixedNode(NodeFamily(variable), value), value.shape

    def _by_column(self, argument: str, values: Mapping[str, Any]) -> dict[int, Any]:
        if not isinstance(values, Mapping):
            raise TypeError(
                f"{argument} must map node names to values, found {type(values).__name__}"
            )
        return {self._schema.column(name): value for name, value in values.items()}
