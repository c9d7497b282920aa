"""``learn_edges``: score-based structure learning, with its arguments checked."""

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .. import _weights
from .._models.inputs import checked_rows
from .._networks.graph import checked_graph
from .._progress import shows_progress
from .._variables import Noise, Schema, Variable
from . import columns
from .orders import EdgeRules
from .stages import search_graph

MAX_COLUMNS = 300  # each round compares every pair
MAX_PARENTS = 6  # by default
MAX_COPIES = 50_000  # rows made from counts; beyond that a copy stands for several
MAX_FEATURES = 6000  # their Gram matrix then takes 288 MB

Edge = tuple[str, str]


def learn_edges(
    variables: Mapping[str, Variable],
    data: Tensor | np.ndarray,
    *,
    weights: Tensor | np.ndarray | None = None,
    required: Iterable[Edge] = (),
    forbidden: Iterable[Edge] = (),
    max_parents: int = MAX_PARENTS,
    progress: bool | None = True,
) -> list[Edge]:
    """Learn the graph of a Bayesian network from data, for any mix of variable types.

    The search sees curved effects, interactions and changes of spread. The result depends on
    neither the units nor the order of the columns, and ``torch.manual_seed`` repeats it. A
    constant or empty column gets only the edges in ``required``.

    Without experiments, data often fit several directions of an edge equally well, and a cause
    that is not a column shows as links between its effects. Read the arrows as a hypothesis.

    Args:
        variables: Each node's name and type, in column order. There may be at most 300.
        data: Rows (N, D), with NaN for a hole.
        weights: How often each row (N,) or cell (N, D) counts, with 0 for a cell that an
            experiment set. They are relative, but for whole numbers in a table of counts.
        required: ``(parent, child)`` pairs that the graph must have.
        forbidden: ``(parent, child)`` pairs that it must not have. The reverse stays allowed.
        max_parents: The most parents of one node; 6 by default.
        progress: Whether to show a progress bar. None shows it on a terminal or in a notebook.

    Returns:
        ``(parent, child)`` pairs without a cycle, ready for ``BayesianNetworkModule``.

    Examples:
        >>> dose, noise, weather = torch.randn(3, 500)
        >>> data = torch.stack([dose**2 + 0.5 * noise, dose, weather], -1)
        >>> variables = dict.fromkeys(["effect", "dose", "weather"], ar.Real())
        >>> ar.learn_edges(variables, data, progress=False)
        [('dose', 'effect')]
    """
    return search_edges(
        variables,
        data,
        Noise(),
        weights=weights,
        required=required,
        forbidden=forbidden,
        max_parents=max_parents,
        progress=progress,
    )


def search_edges(
    variables: Mapping[str, Variable],
    data: Tensor | np.ndarray,
    noise: Noise,
    *,
    weights: Tensor | np.ndarray | None,
    required: Iterable[Edge] = (),
    forbidden: Iterable[Edge] = (),
    max_parents: int = MAX_PARENTS,
    progress: bool | None,
) -> list[Edge]:
    """``learn_edges``, with its randomness handed in."""
    schema = checked_graph(variables, edges=()).schema
    x = _rows(schema, data)
    counts = _counts(schema, weights, x)
    names = list(variables)
    musts = _edges("required", required, names)
    bans = _edges("forbidden", forbidden, names)
    max_parents = checks.whole("max_parents", max_parents, 0)
    _check_rules(musts, bans, max_parents)
    progress = shows_progress(progress)
    seed = torch.randint(2**62, (), generator=noise.generator, device="cpu")
    rng = np.random.default_rng(int(seed))

    x, counts = _repeated_by_counts(x, counts)
    # From here on, nothing knows the order in which the columns came.
    by_name = sorted(range(len(names)), key=names.__getitem__)
    places = rng.permutation(by_name).tolist()
    nodes = [names[place] for place in places]
    encodings = [
        columns.encode(x[:, place], counts[:, place] > 0, variables[name].ordered, rng)
        for name, place in zip(nodes, places, strict=True)
    ]
    _check_features(encodings)
    rules = EdgeRules(_parents(musts, nodes), _parents(bans, nodes), max_parents)
    graph = search_graph(encodings, counts.T[places], rules, rng, progress)
    edges = [
        (nodes[p], child) for child, parents in zip(nodes, graph, strict=True) for p in parents
    ]
    return sorted(edges, key=lambda edge: [names.index(name) for name in edge])


def _rows(schema: Schema, data: Any) -> np.ndarray:
    """The data (N, D) as float64, checked against the variables."""
    if len(schema) > MAX_COLUMNS:
        raise ValueError(f"learn_edges takes 1 to {MAX_COLUMNS} columns, found {len(schema)}")
    x = checks.array("data", data).cpu().double()
    x = checked_rows("data", x, schema, like=x)
    if not len(x):
        raise ValueError(f"data must have at least one row, found {tuple(x.shape)}")
    return x.numpy()


def _counts(schema: Schema, weights: Any, x: np.ndarray) -> np.ndarray:
    """How many observations each cell (N, D) stands for."""
    if weights is None:
        return np.ones(x.shape)
    given = _weights.checked(weights, len(x), schema)
    rows = _weights.by_row(given).nonzero()[:, 0]
    counts = _weights.as_counts(given, rows, lambda index: torch.from_numpy(x)[index])
    return np.broadcast_to(counts.numpy().reshape(len(x), -1), x.shape)


def _repeated_by_counts(x: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the rows that count for nothing, and repeat those that count for several.

    Each copy then gets its own imputations, as a row typed out that often would.
    """
    by_row = counts.max(1)
    unit = max(1, by_row.sum() / MAX_COPIES)
    copies = np.maximum(by_row // unit, by_row > 0).astype(int)
    return x.repeat(copies, 0), counts.repeat(copies, 0) / copies.repeat(copies)[:, None]


def _edges(argument: str, edges: Any, names: Sequence[str]) -> set[Edge]:
    if not isinstance(edges, Iterable):
        raise TypeError(f"{argument} must hold (parent, child) pairs, found {edges!r}")
    pairs = set()
    for edge in edges:
        if not isinstance(edge, tuple | list) or len(edge) != 2:
            raise ValueError(f"{argument} must hold (parent, child) pairs, found {edge!r}")
        for name in edge:
            if name not in names:
                raise ValueError(f"{argument} has the unknown node {name!r}; the nodes are {names}")
        pairs.add((edge[0], edge[1]))
    return pairs


def _check_rules(required: set[Edge], forbidden: set[Edge], max_parents: int) -> None:
    if both := required & forbidden:
        parent, child = min(both)
        raise ValueError(f"the edge {parent!r} -> {child!r} is both required and forbidden")
    graph: dict[str, list[str]] = {}
    for parent, child in sorted(required):
        graph.setdefault(child, []).append(parent)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"required has a cycle: {' -> '.join(error.args[1])}") from None
    for child, parents in graph.items():
        if len(parents) > max_parents:
            raise ValueError(
                f"required gives {child!r} {len(parents)} parents, but max_parents is {max_parents}"
            )


def _check_features(encodings: Sequence[columns.Encoding]) -> None:
    features = sum(len(encoding.groups) for encoding in encodings)
    if features > MAX_FEATURES:
        raise ValueError(
            f"these columns make {features:,} features, one for each label and about "
            f"{columns.KNOTS} for each column of numbers; learn_edges takes {MAX_FEATURES:,}"
        )


def _parents(edges: set[Edge], nodes: Sequence[str]) -> list[frozenset[int]]:
    index = {name: place for place, name in enumerate(nodes)}
    return [frozenset(index[p] for p, child in edges if child == name) for name in nodes]
