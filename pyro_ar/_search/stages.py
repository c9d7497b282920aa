"""The course of a search: rough, then careful, with the holes redrawn in between."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm.auto import tqdm

from . import holes
from .columns import Column
from .orders import Graph, Rules, Search
from .rows import Cells, Rows
from .scores import CarefulScore, RoughScore

ROUGH_ROUNDS = 4
HOLE_ROUNDS = 3
CAREFUL_ROUNDS = 2
HOT = np.geomspace(30, 0.5, 20).tolist()  # temperatures, in nats
COOL = [2.0, 0.0, 0.0]
PATIENCE = 30.0  # nats
WIDEN = (2, 1)


def search_graph(
    columns: Sequence[Column],
    weights: np.ndarray,
    rules: Rules,
    rng: np.random.Generator,
    progress: bool,
) -> Graph:
    """The best graph found for D columns whose cells have these weights (D, N)."""
    graph = rules.required
    known = np.stack([~np.isnan(column.values) for column in columns])
    if not known.size:
        return graph
    rows = Rows([holes.first_guess(Cells(c, c.values), rng) for c in columns], weights)
    total = ROUGH_ROUNDS + CAREFUL_ROUNDS + (0 if known.all() else HOLE_ROUNDS)
    rounds = _rounds(rows, _without_idle(columns, known, rules), rng, not known.all())
    with tqdm(rounds, "learn_edges", total, unit="round", disable=not progress) as bar:
        for graph in bar:
            bar.set_postfix(edges=sum(map(len, graph)), refresh=False)
    return graph


def _rounds(rows: Rows, rules: Rules, rng: np.random.Generator, holey: bool) -> Iterator[Graph]:
    """The graph after each round."""
    search = Search(RoughScore(rows), rules, rules.required, rng)
    for _ in range(ROUGH_ROUNDS):
        search.widen(WIDEN[0])
        search.anneal(HOT)
        yield search.graph
    for _ in range(HOLE_ROUNDS if holey else 0):
        for _ in range(2):
            rows = holes.redraw(rows, search.graph, rng)
        search = Search(RoughScore(rows), rules, search.graph, rng)
        for _ in range(2):
            search.widen(WIDEN[0])
            search.anneal(HOT)
        yield search.graph
    search = Search(CarefulScore(rows), rules, search.graph, rng)
    for _ in range(CAREFUL_ROUNDS):
        if holey:
            rows = holes.redraw(rows, search.graph, rng)
            search = Search(CarefulScore(rows), rules, search.graph, rng)
        search.widen(WIDEN[1])
        search.anneal(COOL, PATIENCE)
        yield search.graph


def _without_idle(columns: Sequence[Column], known: np.ndarray, rules: Rules) -> Rules:
    """Forbid the edges that no row can speak for: of constants, or of pairs never seen together."""
    varied = np.array([column.levels != 1 for column in columns])
    seen = (known & varied[:, None]).astype(np.float32)
    apart = seen @ seen.T == 0
    forbidden = [
        own | frozenset(np.flatnonzero(row).tolist())
        for own, row in zip(rules.forbidden, apart, strict=True)
    ]
    return dataclasses.replace(rules, forbidden=forbidden)
