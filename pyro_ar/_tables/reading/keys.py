"""Which whole numbers are keys: those whose neighbours in value say little about them.

For each value of a number, take the mean of another column. A quantity's means lie on a smooth
curve. A key's jump about, so each is far from the line through its two neighbours (the
pseudo-residuals of Gasser, Sroka and Jennen-Steinmetz 1986).
"""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import chdtrc

from ..columns.column import TableColumn

FEWEST = 17  # values, below which a network tells each number apart as it would a label
SEEN_ONCE = 0.1  # of the cells, above which too many new rows would hold a new value
ROUGH = 0.05  # of another column's variance, which the jumps must explain
FALSE_ALARM = 1e-3  # over all the pairs of columns
LABELS = 32  # of another column, beyond which they share indicators
WORK = 2**28  # rows x candidates x other columns' features: about a second
MIN_ROWS = 2000


def find_keys(
    columns: Sequence[TableColumn], x: np.ndarray, candidates: Collection[int]
) -> list[int]:
    """Those of some columns of whole numbers that are keys, in training rows (N, D)."""
    repeating = [k for k in candidates if _repeats(x[:, k])]
    if not repeating:
        return []
    widths = [
        min(column.variable.states or 1, LABELS) if not column.variable.scaled else 1
        for column in columns
    ]
    rows = max(WORK // (len(repeating) * sum(widths)), MIN_ROWS)
    x = x[np.random.default_rng(0).permutation(len(x))[:rows]]
    features = np.hstack([_features(*own) for own in zip(columns, x.T, widths, strict=True)])
    starts = np.cumsum([0, *widths[:-1]])
    chance = FALSE_ALARM / (len(repeating) * len(columns))
    return [k for k in repeating if _is_rough(x, k, features, starts, chance).any()]


def _repeats(cells: np.ndarray) -> bool:
    counts = np.unique(cells[~np.isnan(cells)], return_counts=True)[1]
    return len(counts) >= FEWEST and (counts == 1).sum() <= SEEN_ONCE * (
        counts.sum() - counts.max()
    )


def _features(column: TableColumn, cells: np.ndarray, width: int) -> np.ndarray:
    """Ranks or indicators (N, F), centred and of variance 1 in all, with 0 in the holes."""
    known = ~np.isnan(cells)
    features = np.zeros((len(cells), width), np.float32)
    if known.any():
        ranks = pd.Series(cells[known]).rank().to_numpy()[:, None]
        own = ranks if column.variable.scaled else cells[known, None] % width == np.arange(width)
        features[known] = (own - own.mean(0)) / (np.sqrt(own.var(0).sum()) or 1)
    return features


def _is_rough(
    x: np.ndarray, k: int, features: np.ndarray, starts: np.ndarray, chance: float
) -> np.ndarray:
    """For each column (D,), whether its means jump from one value of column ``k`` to the next."""
    rows = np.flatnonzero(~np.isnan(x[:, k]))
    _, index, counts = np.unique(x[rows, k], return_inverse=True, return_counts=True)
    if len(counts) < FEWEST or len(counts) == len(rows):
        return np.zeros(len(starts), bool)
    by_value = sparse.csr_array(
        (np.ones(len(rows), np.float32), (index, rows)), (len(counts), len(x))
    )
    means = by_value @ features / counts[:, None]
    within = (by_value @ features**2).sum(0) - counts @ means**2
    noise = np.add.reduceat(within, starts).clip(min=1e-6) / (len(rows) - len(counts))

    # Each is scaled to the variance of one mean. (K - 2, D)
    squares = np.add.reduceat(np.diff(means, 2, 0) ** 2, starts, 1) / 6
    by_chance = np.convolve(1 / counts, [1, 4, 1], "valid")[:, None] / 6 * noise
    freedom = len(squares) / 2  # neighbouring residuals share two of their three means
    is_clear = chdtrc(freedom, freedom * (squares / by_chance).mean(0)) < chance
    typical = np.median(squares - by_chance, 0)  # which a few steps in a curve do not move
    is_large = typical * (1 - counts.max() / len(rows)) > ROUGH  # an amount may be mostly 0
    return is_clear & is_large & (np.arange(len(starts)) != k)
