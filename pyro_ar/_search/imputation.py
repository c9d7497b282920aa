"""Gibbs imputation: holes are drawn from the current network, given the rest of each row."""

from typing import NamedTuple

import numpy as np
import scipy

from .columns import Encoding
from .orders import EdgeRules, Graph
from .rows import ColumnData, CompletedData, FamilyData
from .scores import GraphScore, LocalModel, Parents, best_evidence, best_model

FEW_ROWS = 100  # too few to confirm an edge by
GRID = 8  # values that a number chooses from in one step of griddy Gibbs sampling
# Of that grid in each sweep, in standard deviations: wide to travel, narrow for tight relations.
SPACINGS = (0.5, 0.12, 0.3, 0.03, 0.2, 0.01)


class Proposals(NamedTuple):
    """M values for each of H holes."""

    values: np.ndarray  # (M, H)
    log_widths: np.ndarray  # of the stretch that each stands for, or 0 for a level
    log_marginal: np.ndarray  # its density in the column, for a hole that an experiment set


def random_imputation(column: Encoding, rng: np.random.Generator) -> ColumnData:
    """Fill each hole with the value of a random row."""
    holes = column.holes
    values = column.values.copy()
    values[holes] = rng.choice(values[~holes], holes.sum())
    return ColumnData(column, values, column.jitter)


def gibbs_imputation(rows: CompletedData, graph: Graph, rng: np.random.Generator) -> CompletedData:
    """Fit the graph to the rows, and draw their holes again by a few sweeps of Gibbs sampling."""
    models = {
        child: best_model(rows.family(child, sorted(parents)))
        for child, parents in enumerate(graph)
        if rows.weights[child].any() and rows.cells[child].column.levels != 1
    }
    cells = list(rows.cells)
    holed = [node for node, own in enumerate(cells) if own.column.holes.any()]
    for spacing in SPACINGS:
        for node in holed:
            cells[node] = _gibbs_step(
                CompletedData(cells, rows.weights), graph, models, node, spacing, rng
            )
    return CompletedData(cells, rows.weights)


def _gibbs_step(
    rows: CompletedData,
    graph: Graph,
    models: dict[int, LocalModel],
    node: int,
    spacing: float,
    rng: np.random.Generator,
) -> ColumnData:
    """One column, with each hole drawn anew given the rest of its row."""
    own = rows.cells[node]
    holes = np.flatnonzero(own.column.holes)
    options = _proposals(own, holes, spacing, rng)
    shape = options.values.shape
    index = np.tile(holes, len(options.values))
    trial = ColumnData(own.column, options.values.ravel(), own.jitter[index])

    def member(column: int) -> ColumnData:
        return trial if column == node else rows.cells[column][index]

    log_weights = options.log_widths
    for child, model in models.items():
        if node == child or node in graph[child]:
            parents = [member(parent) for parent in sorted(graph[child])]
            family = FamilyData(member(child), parents, rows.weights[child, index])
            # A cell that an experiment set says nothing about its parents.
            log_prob = np.where(family.weights > 0, model.log_prob(family), 0)
            log_weights = log_weights + log_prob.reshape(shape)
    log_weights = log_weights + np.where(rows.weights[node, holes] > 0, 0, options.log_marginal)
    choice = (log_weights + rng.gumbel(size=shape)).argmax(0)
    values = own.values.copy()
    values[holes] = options.values[choice, np.arange(len(holes))]
    return ColumnData(own.column, values, own.jitter)


def confirm(score: GraphScore, graph: Graph, rules: EdgeRules) -> Graph:
    """Drop each edge that only the imputed values support.

    Values drawn from a graph agree with it, so they can sustain an edge that arose by chance. And a
    poor value for one parent leaves room for another parent, which the true value would not.
    """
    rows = score.rows
    known = np.stack([~cells.column.holes for cells in rows.cells])
    confirmed = []
    for child, parents in enumerate(graph):
        for parent in sorted(parents - rules.required[child]):
            if known[[child, *parents]].all():
                break
            ends = known[child] & known[parent] & (rows.weights[child] > 0)
            whole = ends & known[list(parents)].all(0)
            tested = whole if whole.sum() >= max(FEW_ROWS, ends.sum() / 5) else ends
            gain = _gain(rows, child, parents, parent, tested) if tested.any() else 0.0
            if gain * ends.sum() <= score.cost(child, [parent]) * tested.sum():
                parents -= {parent}
        confirmed.append(parents)
    return confirmed


def _gain(
    rows: CompletedData, child: int, parents: Parents, parent: int, tested: np.ndarray
) -> float:
    """What one of the parents adds to the log-evidence in the tested rows."""
    with_it = best_evidence(rows.family(child, sorted(parents))[tested])
    without = best_evidence(rows.family(child, sorted(parents - {parent}))[tested])
    return with_it - without


def _proposals(
    cells: ColumnData, holes: np.ndarray, spacing: float, rng: np.random.Generator
) -> Proposals:
    """Values for the holes to choose from, the current ones among them."""
    column = cells.column
    current = cells.values[holes]
    if column.tabular:  # a value from each level
        known = column.values[~column.holes]
        codes = column.codes(known)
        options = np.stack(
            [rng.choice(known[codes == level], len(holes)) for level in range(column.levels)]
        )
        options[column.codes(current), np.arange(len(holes))] = current
        return Proposals(options, np.zeros(options.shape), np.log(np.bincount(codes))[:, None])
    if column.levels:
        return _beside_a_point_mass(column, current, rng)
    warp = column.warps[-1]
    steps = np.arange(GRID)[:, None] - rng.integers(GRID, size=len(holes))
    grid = warp(current) + spacing * steps
    options = warp.invert(grid)
    log_slopes = warp.log_slope(options)
    return Proposals(options, -log_slopes, log_slopes - grid**2 / 2)


def _beside_a_point_mass(
    column: Encoding, current: np.ndarray, rng: np.random.Generator
) -> Proposals:
    """The point itself, and draws from a Gaussian on the column's scale, by importance sampling.

    A grid around the current value could not weigh the point against the whole of the density.
    """
    known = column.values[~column.holes]
    is_point = column.codes(known) == 0
    warp = column.warps[-1]
    white = rng.normal(size=(GRID, len(current)))
    white[0] = np.where(column.codes(current) == 1, warp(current), white[0])
    drawn = warp.invert(white)
    log_density = warp.log_slope(drawn) - (white**2 + np.log(2 * np.pi)) / 2
    ones = np.ones((1, len(current)))
    return Proposals(
        values=np.vstack([known[is_point][0] * ones, drawn]),
        log_widths=np.vstack([0 * ones, -log_density - np.log(GRID)]),
        log_marginal=np.vstack([scipy.special.logit(is_point.mean()) * ones, log_density]),
    )
