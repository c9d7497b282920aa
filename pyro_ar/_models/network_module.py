"""The module of a Bayesian network: its graph, and importing one from pgmpy."""

import graphlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._layout import Layout, check_types
from .._variables import Binary, Nominal, Variable
from .module import AutoregressiveModule
from .network import BayesianNetwork
from .node_modules import default_kind, node_module


class BayesianNetworkModule(AutoregressiveModule):
    """Owns a network's conditionals; ``module(context=None)`` returns a ``BayesianNetwork``.

    Args:
        variables: Each node's name and type, in column order.
        edges: ``(parent, child)`` pairs of names.
        conditionals: ``"table"``, ``"linear"`` or ``"neural"`` for some nodes. The default is a
            table where the node and its parents are finite and it has at most 1,024 cells, and
            neural otherwise.
        context_features: C. A context (..., C) shifts every node's biases, and its leading
            dimensions become the ``batch_shape``.
        hidden: The number of hidden ReLU units of each neural node.

    Examples:
        >>> variables = {"smokes": ar.Binary(), "age": ar.Integer(low=0), "pressure": ar.Real()}
        >>> edges = [("smokes", "pressure"), ("age", "pressure")]
        >>> kinds = {"pressure": "linear"}
        >>> ar.BayesianNetworkModule(variables, edges, conditionals=kinds).conditionals
        {'smokes': 'table', 'age': 'neural', 'pressure': 'linear'}
    """

    adjacency: Tensor

    def __init__(
        self,
        variables: Mapping[str, Variable],
        edges: Iterable[tuple[str, str]],
        *,
        conditionals: Mapping[str, str] | None = None,
        context_features: int = 0,
        hidden: int = 64,
    ) -> None:
        layout, parents = _graph(variables, edges)
        super().__init__(layout, context_features)
        if not isinstance(conditionals, Mapping | None):
            raise TypeError(f"conditionals must map node names to kinds, found {conditionals!r}")
        chosen = {layout.column(name): kind for name, kind in (conditionals or {}).items()}
        kinds = [chosen.get(c, default_kind(layout, c, own)) for c, own in enumerate(parents)]
        self.hidden = checks.whole("hidden", hidden, 1)
        self.conditionals = dict(zip(layout.names, kinds, strict=True))
        self._edges = [[parent, child] for child, own in enumerate(parents) for parent in own]
        self.register_buffer(
            "adjacency", torch.tensor(self._edges, dtype=torch.long).reshape(-1, 2)
        )
        self.nodes: Any = nn.ModuleList(
            node_module(layout, c, own, kinds[c], self.context_features, self.hidden)
            for c, own in enumerate(parents)
        )
        self._seal()

    @classmethod
    def from_pgmpy(cls, model: Any) -> Self:
        """Import a ``pgmpy.models.DiscreteBayesianNetwork`` with its tables, zeros included.

        Columns follow ``model.nodes()``, and codes follow each CPD's state order. A node with two
        states is ``Binary`` and any other is ``Nominal``. ``fit`` continues from these tables, and
        keeps their zeros.

        Examples:
            >>> from pgmpy.factors.discrete import TabularCPD
            >>> from pgmpy.models import DiscreteBayesianNetwork
            >>> model = DiscreteBayesianNetwork()
            >>> model.add_node("coin")
            >>> model.add_cpds(TabularCPD("coin", 2, [[0.25], [0.75]]))
            >>> d = ar.BayesianNetworkModule.from_pgmpy(model)()
            >>> ar.posterior(d, torch.tensor([torch.nan])).mean
            tensor([0.7500])
        """
        if not hasattr(model, "get_cpds") or not all(
            hasattr(cpd, "state_names") for cpd in model.get_cpds()
        ):
            raise TypeError(
                f"from_pgmpy needs a discrete network with tables, found {type(model).__name__}"
            )
        model.check_model()
        columns = {node: column for column, node in enumerate(model.nodes())}
        cpds = {str(node): model.get_cpds(node) for node in columns}
        if len(cpds) < len(columns):
            raise ValueError("two nodes have the same name once they are written as strings")
        module = cls(
            {
                name: Binary() if cpd.variable_card == 2 else Nominal(cpd.variable_card)
                for name, cpd in cpds.items()
            },
            [(str(parent), str(child)) for parent, child in model.edges()],
            conditionals=dict.fromkeys(cpds, "table"),
        )
        for node, cpd in zip(module.nodes, cpds.values(), strict=True):
            axes = 1 + np.argsort([columns[parent] for parent in cpd.variables[1:]])
            table = torch.tensor(np.asarray(cpd.values, float).transpose(*axes, 0)).reshape(
                node.logits.shape
            )
            node.possible.copy_(table > 0)
            node.logits.data.copy_(table.where(table > 0, 1).log())
        module._birthmark = None
        return module

    @property
    def names(self) -> tuple[str, ...]:
        """The node in each column."""
        return self._layout.names

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The ``(parent, child)`` pairs."""
        return [(self.names[parent], self.names[child]) for parent, child in self._edges]

    def forward(self, context: Tensor | None = None) -> BayesianNetwork:
        """The distribution, given a context (..., C) if the module takes one."""
        context = self._context(context)
        return BayesianNetwork(
            self._layout, [node(context, self.loc, self.scale) for node in self.nodes], self.loc
        )

    def _start(self, x: Tensor, context: Tensor | None) -> None:
        for node in self.nodes:
            node.start(x, self.loc, self.scale)

    def _log_prior(self) -> Tensor | float:
        return sum(node.log_prior() for node in self.nodes)

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        if "adjacency" in state and state["adjacency"].tolist() != self._edges:
            raise ValueError("these weights belong to a network with other edges")

    def _config(self) -> dict[str, Any]:
        return {
            "variables": dict(zip(self.names, self.variables, strict=True)),
            "edges": self.edges,
            "conditionals": self.conditionals,
            "context_features": self.context_features,
            "hidden": self.hidden,
        }


def _graph(variables: Any, edges: Any) -> tuple[Layout, list[list[int]]]:
    """Check a graph. Return its layout, in a topological order, and each column's parents."""
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise TypeError(f"variables must map node names, as strings, to types, found {variables!r}")
    check_types(dict(variables))
    types, names = list(variables.values()), list(variables)
    unordered = Layout(types, range(len(names)), names)
    parents: list[list[int]] = [[] for _ in names]
    for edge in edges:
        if not isinstance(edge, tuple | list) or len(edge) != 2:
            raise ValueError(f"each edge must be a (parent, child) pair, found {edge!r}")
        if not all(isinstance(name, str) for name in edge):
            raise ValueError(f"the edge {edge!r} has an unknown node; the nodes are {names}")
        parent, child = map(unordered.column, edge)
        if parent in parents[child]:
            raise ValueError(f"the edge {edge[0]!r} -> {edge[1]!r} is repeated")
        parents[child] = sorted([*parents[child], parent])
    try:
        order = list(graphlib.TopologicalSorter(dict(enumerate(parents))).static_order())
    except graphlib.CycleError as error:
        raise ValueError(
            f"edges has a cycle: {' -> '.join(names[c] for c in error.args[1])}"
        ) from None
    return Layout(types, order, names), parents
