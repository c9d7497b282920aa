"""``learn_edges``: its arguments, checked and turned into a search."""

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Noise, Variable
from . import columns
from .orders import Rules
from .stages import search_graph

MAX_COLUMNS = 300
MAX_PARENTS = 6  # by default
MAX_COPIES = 50_000  # rows made from counts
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
    progress: bool = True,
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
            experiment set. Whole numbers are counts. Any other weights are taken as relative.
        required: ``(parent, child)`` pairs that the graph must have.
        forbidden: ``(parent, child)`` pairs that it must not have. The reverse stays allowed.
        max_parents: The most parents of one node; 6 by default.
        progress: Whether to show a progress bar.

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
    progress: bool,
) -> list[Edge]:
    """``learn_edges``, with its randomness handed in."""
    x = _rows(variables, data)
    names = list(variables)
    counts = _counts(weights, len(x), names)
    musts = _edges("required", required, names)
    bans = _edges("forbidden", forbidden, names)
    max_parents = checks.whole("max_parents", max_parents, 0)
    _check_rules(musts, bans, max_parents)
    progress = checks.flag("progress", progress)
    rng = np.random.default_rng(
        int(torch.randint(2**62, (), generator=noise.generator, device="cpu"))
    )

    x, counts = _spread_out(x, counts)
    # From here on, nothing knows the order in which the columns came.
    nodes = [names[index] for index in rng.permutation(np.argsort(np.array(names, object)))]
    places = [names.index(name) for name in nodes]
    readers = [
        columns.read(x[:, place], counts[:, place] > 0, variables[name].ordered, rng)
        for name, place in zip(nodes, places, strict=True)
    ]
    _check_features(readers)
    rules = Rules(_parents(musts, nodes), _parents(bans, nodes), max_parents)
    graph = search_graph(readers, counts.T[places], rules, rng, progress)
    edges = [
        (nodes[p], child) for child, parents in zip(nodes, graph, strict=True) for p in parents
    ]
    return sorted(edges, key=lambda edge: [names.index(name) for name in edge])


def _rows(variables: Any, data: Any) -> np.ndarray:
    """The data (N, D) as float64, checked against the variables."""
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise TypeError(f"variables must map node names, as strings, to types, found {variables!r}")
    if not 0 < len(variables) <= MAX_COLUMNS:
        raise ValueError(f"learn_edges takes 1 to {MAX_COLUMNS} columns, found {len(variables)}")
    x = checks.array("data", data).detach().cpu().double()
    if x.dim() != 2 or x.shape[1] != len(variables) or not len(x):
        raise ValueError(
            f"data must have shape (N, {len(variables)}) with N > 0, found {tuple(x.shape)}"
        )
    for (name, variable), cells in zip(variables.items(), x.T, strict=True):
        if not isinstance(variable, Variable):
            raise TypeError(f"node {name!r} must have a type such as Real(), found {variable!r}")
        wrong = cells[~(variable.contains(cells) | cells.isnan())]
        if len(wrong):
            raise ValueError(
                f"node {name!r} of data holds {wrong[0]:.9g}, expected {variable.expects()}"
            )
    return x.numpy()


def _counts(weights: Any, rows: int, names: Sequence[str]) -> np.ndarray:
    """How many observations each cell (N, D) stands for."""
    if weights is None:
        return np.ones((rows, len(names)))
    given = checks.weights(weights, rows, [f"node {name!r}" for name in names]).numpy()
    counts = np.broadcast_to(given.reshape(rows, -1), (rows, len(names)))
    if (counts == counts.round()).all():
        return counts
    # Relative weights add up to the number of equal rows that would be as precise (Kish 1965).
    counts = counts / counts.max()
    by_row = counts.max(1)
    return counts * by_row.sum() / (by_row @ by_row)


def _spread_out(x: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the rows that count for nothing, and repeat those that count for several.

    Each copy then gets its own guesses for its holes, as a row typed out that often would.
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


def _check_features(readers: Sequence[columns.Column]) -> None:
    features = sum(len(reader.groups) for reader in readers)
    if features > MAX_FEATURES:
        raise ValueError(
            f"these columns make {features:,} features, one for each label and about "
            f"{columns.KNOTS} for each column of numbers; learn_edges takes {MAX_FEATURES:,}"
        )


def _parents(edges: set[Edge], nodes: Sequence[str]) -> list[frozenset[int]]:
    index = {name: place for place, name in enumerate(nodes)}
    return [frozenset(index[p] for p, child in edges if child == name) for name in nodes]
