"""Guesses for the holes: draws from the current network given the rest of each row."""

import numpy as np

from .columns import Column
from .orders import Graph, Rules
from .rows import Cells, Family, Rows
from .scores import Parents, Score, best_model, careful_evidence

FEW_ROWS = 100  # too few to confirm an edge by
GRID = 8  # values that a number chooses from in one step
SPACINGS = (0.5, 0.12, 0.3, 0.03, 0.2, 0.01)  # of that grid in each sweep, in standard deviations


def first_guess(column: Column, rng: np.random.Generator) -> Cells:
    """Fill each hole with the value of a random row."""
    holes = column.holes
    values = column.values.copy()
    values[holes] = rng.choice(values[~holes], holes.sum())
    return Cells(column, values, column.blur)


def redraw(rows: Rows, graph: Graph, rng: np.random.Generator) -> Rows:
    """Fit the graph to the rows, and draw their holes again by a few sweeps of Gibbs sampling."""
    families = [[child, *sorted(parents)] for child, parents in enumerate(graph)]
    models = {
        child: best_model(rows.family(child, parents))
        for child, *parents in families
        if rows.weights[child].any() and rows.cells[child].column.levels != 1
    }
    cells = list(rows.cells)
    for spacing in SPACINGS:
        for node, own in enumerate(rows.cells):
            holes = np.flatnonzero(own.column.holes)
            if not len(holes):
                continue
            options, log_weights, log_marginal = _options(cells[node], holes, spacing, rng)
            index = np.tile(holes, len(options))
            trial = Cells(own.column, options.ravel(), own.blur[index])
            for child, model in models.items():
                if node in families[child]:
                    members = [trial if m == node else cells[m][index] for m in families[child]]
                    family = Family(members[0], members[1:], rows.weights[child, index])
                    # A cell that an experiment set says nothing about its parents.
                    log_prob = np.where(family.weights > 0, model.log_prob(family), 0)
                    log_weights = log_weights + log_prob.reshape(options.shape)
            log_weights += np.where(rows.weights[node, holes] > 0, 0, log_marginal)
            choice = (log_weights + rng.gumbel(size=options.shape)).argmax(0)
            values = cells[node].values.copy()
            values[holes] = options[choice, np.arange(len(holes))]
            cells[node] = Cells(own.column, values, own.blur)
    return Rows(cells, rows.weights)


def confirm(score: Score, graph: Graph, rules: Rules) -> Graph:
    """Drop each edge that only the guesses support.

    Guesses drawn from a graph agree with it, so a chance edge can feed itself. And a poor guess
    for one parent leaves room for another that the true value would not.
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


def _gain(rows: Rows, child: int, parents: Parents, parent: int, tested: np.ndarray) -> float:
    """What one of the parents adds to the log-evidence in the tested rows."""
    with_it = careful_evidence(rows.family(child, sorted(parents))[tested])
    without = careful_evidence(rows.family(child, sorted(parents - {parent}))[tested])
    return with_it - without


def _options(
    cells: Cells, holes: np.ndarray, spacing: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Values (M, H) for the holes to choose from, the current ones among them."""
    column, current = cells.column, cells.values[holes]
    if column.levels:  # a value from each level
        known = column.values[~column.holes]
        codes = column.codes(known)
        options = np.stack(
            [rng.choice(known[codes == level], len(holes)) for level in range(column.levels)]
        )
        options[column.codes(current), np.arange(len(holes))] = current
        return options, np.zeros(options.shape), np.log(np.bincount(codes))[:, None]
    warp = column.warps[-1]
    steps = np.arange(GRID)[:, None] - rng.integers(GRID, size=len(holes))
    grid = warp(current) + spacing * steps
    options = warp.invert(grid)
    log_slopes = warp.log_slope(options)
    return options, -log_slopes, log_slopes - grid**2 / 2
