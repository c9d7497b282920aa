"""To and from pgmpy's discrete networks."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._chunks import chunk_size
from .._variables import Binary, Nominal, Schema, Variable
from .node import Node
from .table import checked_cells

StateNames = dict[str, list[Hashable]]


class Tabulated(NamedTuple):
    """A network of finite nodes."""

    variables: dict[str, Variable]
    edges: list[tuple[str, str]]
    tables: list[np.ndarray]  # each node's probabilities (*parents, K), its parents by column
    state_names: StateNames


def read(model: Any) -> Tabulated:
    """The nodes, edges and tables of a ``pgmpy.models.DiscreteBayesianNetwork``."""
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
    variables: dict[str, Variable] = {}
    tables = []
    for name, cpd in cpds.items():
        variables[name] = Binary() if cpd.variable_card == 2 else Nominal(cpd.variable_card)
        parent_axes = 1 + np.argsort([columns[parent] for parent in cpd.variables[1:]])
        tables.append(np.asarray(cpd.values, float).transpose(*parent_axes, 0))
    edges = [(str(parent), str(child)) for parent, child in model.edges()]
    state_names = {name: list(cpd.state_names[cpd.variable]) for name, cpd in cpds.items()}
    return Tabulated(variables, edges, tables, state_names)


def write(schema: Schema, nodes: Sequence[Node], state_names: StateNames, like: Tensor) -> Any:
    """The ``pgmpy.models.DiscreteBayesianNetwork`` with these nodes' probabilities."""
    for column, variable in enumerate(schema.variables):
        if not variable.states:
            raise ValueError(
                f"to_pgmpy needs finite nodes, but {schema.label(column)} is {variable}"
            )
    for column, node in enumerate(nodes):
        checked_cells(schema, [column, *node.parents])
    try:
        from pgmpy.factors.discrete import TabularCPD
        from pgmpy.models import DiscreteBayesianNetwork
    except ImportError as error:
        raise ImportError("to_pgmpy needs pgmpy, which pyro_ar's 'pgmpy' extra installs") from error

    values = {
        name: list(range(variable.first, variable.first + int(count)))
        for name, variable, count in zip(schema.names, schema.variables, schema.states, strict=True)
    }
    states = values | state_names
    model = DiscreteBayesianNetwork()
    model.add_nodes_from(schema.names)
    for name, node in zip(schema.names, nodes, strict=True):
        parents = [schema.names[parent] for parent in node.parents]
        model.add_edges_from([(parent, name) for parent in parents])
        cpd = TabularCPD(
            name,
            len(states[name]),
            _tabulate(node, like),
            evidence=parents,
            evidence_card=[len(states[parent]) for parent in parents],
            state_names={member: list(states[member]) for member in (name, *parents)},
        )
        model.add_cpds(cpd)
    model.check_model()
    return model


def checked_state_names(schema: Schema, state_names: Any) -> StateNames:
    """A distinct name for each value of some finite nodes."""
    if not isinstance(state_names, Mapping | None):
        raise TypeError(f"state_names must map node names to lists, found {state_names!r}")
    checked = {}
    for name, given in (state_names or {}).items():
        column = schema.column(name)
        count = schema.states[column]
        if not count:
            raise ValueError(f"state_names has {schema.label(column)}, which is not finite")
        own = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
        if not len(own) == len(set(own)) == count:
            raise ValueError(
                f"{schema.label(column)} needs a list of {count} distinct state names, "
                f"found {given!r}"
            )
        checked[schema.names[column]] = own
    return checked


def storable(state: Any) -> Any:
    """A state's name as a file can hold it: itself if it is plain, and otherwise as text."""
    if isinstance(state, tuple):
        return tuple(map(storable, state))
    plain = str | int | float | np.integer | np.floating | np.bool_ | None
    return state if isinstance(state, plain) else str(state)


@torch.no_grad()
def _tabulate(node: Node, like: Tensor) -> np.ndarray:
    """The probabilities (K, C) for each combination of parents, the last one changing fastest."""
    own = node.family.variable.values(like).unsqueeze(-1)
    axes = [parent.values(like) for parent in node.family.parent_variables]
    grids = torch.meshgrid(*axes, indexing="ij") if axes else ()
    inputs = sum(parent.inputs for parent in node.family.parent_variables)
    layers = sum(tensor.shape[-1] for tensor, event_dim in node.tensors() if event_dim)
    size = chunk_size(inputs + layers + len(own))
    chunks = list(zip(*(grid.flatten().split(size) for grid in grids), strict=True)) or [()]
    log_probs = torch.cat([node.conditional(parents).log_prob(own) for parents in chunks], -1)
    return log_probs.cpu().double().softmax(0).numpy()
