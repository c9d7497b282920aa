"""Reading pgmpy's discrete networks."""

from typing import Any, NamedTuple

import numpy as np

from .._variables import Binary, Nominal, Variable


class Tabulated(NamedTuple):
    """A network of finite nodes."""

    variables: dict[str, Variable]
    edges: list[tuple[str, str]]
    tables: list[np.ndarray]  # each node's probabilities (*parents, K), its parents by column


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
    return Tabulated(variables, edges, tables)
