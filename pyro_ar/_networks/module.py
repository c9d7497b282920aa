"""The module of a Bayesian network."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._models.base import from_chain
from .._models.module import AutoregressiveModule
from .._models.objective import Objective
from .._variables import Schema, Variable
from . import pgmpy
from .chain import NetworkChain
from .distribution import BayesianNetwork
from .graph import checked_graph
from .node import NodeModule
from .regression import RegressionNodeModule
from .table import TableNodeModule, table_cells

KINDS = ("table", "linear", "neural")
MAX_DEFAULT_TABLE = 2**10  # cells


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
        state_names: What ``to_pgmpy`` calls the values of some finite nodes, lowest first.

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
        state_names: Mapping[str, Sequence[Hashable]] | None = None,
    ) -> None:
        schema, parents = checked_graph(variables, edges)
        super().__init__(schema, context_features)
        if not isinstance(conditionals, Mapping | None):
            raise TypeError(f"conditionals must map node names to kinds, found {conditionals!r}")
        kinds = [_default_kind(schema, column, own) for column, own in enumerate(parents)]
        for name, kind in (conditionals or {}).items():
            column = schema.column(name)
            kinds[column] = checks.choice(f"the conditional of {schema.label(column)}", kind, KINDS)
        self.hidden = checks.size("hidden", hidden)
        self.conditionals = dict(zip(schema.names, kinds, strict=True))
        self._state_names = pgmpy.checked_state_names(schema, state_names)
        self._edges = [[parent, child] for child, own in enumerate(parents) for parent in own]
        adjacency = torch.tensor(self._edges, dtype=torch.long).reshape(-1, 2)
        self.register_buffer("adjacency", adjacency)
        self.nodes: Any = nn.ModuleList(
            self._node(column, own, kinds[column]) for column, own in enumerate(parents)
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
        variables, edges, tables, state_names = pgmpy.read(model)
        kinds = dict.fromkeys(variables, "table")
        module = cls(variables, edges, conditionals=kinds)
        module._state_names = state_names  # a subclass's constructor may not take them
        state = module.state_dict()
        for column, probabilities in enumerate(tables):
            table = torch.from_numpy(probabilities.reshape(-1, probabilities.shape[-1]))
            state[f"nodes.{column}.possible"] = table > 0
            state[f"nodes.{column}.logits"] = table.where(table > 0, 1).log()
        module.load_state_dict(state)
        return module

    def to_pgmpy(self) -> Any:
        """Export a network of finite nodes as a ``pgmpy.models.DiscreteBayesianNetwork``.

        Linear and neural nodes are tabulated, up to 2**20 cells each. States keep the names that
        ``from_pgmpy`` or ``state_names`` gave them, and are otherwise called by their values.

        Examples:
            >>> variables = {"rain": ar.Binary(), "stars": ar.Integer(low=1, high=3)}
            >>> names = {"rain": ["no", "yes"]}
            >>> module = ar.BayesianNetworkModule(variables, [("rain", "stars")], state_names=names)
            >>> module.to_pgmpy().get_cpds("stars").state_names
            {'stars': [1, 2, 3], 'rain': ['no', 'yes']}
        """
        if self.context_features:
            raise ValueError(
                f"to_pgmpy needs fixed tables, but {self._schema.label(0)} and every other node "
                f"depend on a context, since context_features is {self.context_features}"
            )
        nodes = [node(None, self._units) for node in self.nodes]
        return pgmpy.write(self._schema, nodes, self._state_names, self.loc)

    @property
    def names(self) -> tuple[str, ...]:
        """The node in each column."""
        return self._schema.names

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The ``(parent, child)`` pairs."""
        return [(self.names[parent], self.names[child]) for parent, child in self._edges]

    def forward(self, context: Tensor | None = None) -> BayesianNetwork:
        """The distribution, given a context (..., C) if the module takes one."""
        context = self._context(context)
        units = self._units
        nodes = tuple(node(context, units) for node in self.nodes)
        return from_chain(BayesianNetwork, NetworkChain(self._schema, nodes, self.loc))

    def _node(self, column: int, parents: Sequence[int], kind: str) -> NodeModule:
        if kind == "table":
            return TableNodeModule(self._schema, column, parents, self.context_features)
        hidden = self.hidden if kind == "neural" else 0
        return RegressionNodeModule(self._schema, column, parents, self.context_features, hidden)

    def _start(self, x: Tensor, context: Tensor | None, design_effect: float) -> None:
        for node in self.nodes:
            node.start(x, self._units, design_effect)

    def _objective(self) -> Objective:
        return SmoothedLikelihood(self)

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        if "adjacency" in state and state["adjacency"].tolist() != self._edges:
            raise ValueError("these weights belong to a network with other edges")
        for column, node in enumerate(self.nodes if "scale" in state else ()):
            own = f"nodes.{column}."
            node.make_room({k.removeprefix(own): v for k, v in state.items() if k.startswith(own)})

    def _config(self) -> dict[str, Any]:
        return {
            "variables": dict(zip(self.names, self.variables, strict=True)),
            "edges": self.edges,
            "conditionals": self.conditionals,
            "context_features": self.context_features,
            "hidden": self.hidden,
            "state_names": {
                name: list(map(pgmpy.storable, own)) for name, own in self._state_names.items()
            },
        }


class SmoothedLikelihood(Objective):
    """Maximum likelihood, with each node's own prior and step sizes."""

    module: BayesianNetworkModule
    favours_rare_groups = True

    def log_prior(self, rows: float) -> Tensor | float:
        return sum(node.log_prior() for node in self.module.nodes)

    def step_sizes(self, rows: float) -> dict[nn.Parameter, Tensor]:
        return {p: sizes for node in self.module.nodes for p, sizes in node.step_sizes().items()}


def _default_kind(schema: Schema, column: int, parents: Sequence[int]) -> str:
    """A table if the node and its parents are finite and the table is small."""
    return "table" if 0 < table_cells(schema, [column, *parents]) <= MAX_DEFAULT_TABLE else "neural"
