"""The tight clusters of a column, such as the latitudes of some towns.

A few free components cannot cover dozens of them. So each becomes a fixed component with a logit of
its own and an input that flags it, as in CTGAN's mode-specific normalisation (Xu et al., 2019).
Deep valleys of the density cut the column into basins, and a Gaussian mixture is fitted in each.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy

MAX_VALUES = 4096  # that are examined
WINDOW = 8  # the spacings between values, whose sum estimates a density
DEPTH = 20  # a peak's density over that of its valleys; chance gives up to about 15
MAX_MODES = 64
MOST_IN_A_BASIN = 6
FEWEST_CELLS = 5  # in a mode, so that a saved file gives away none of them
WIDEST = 0.15  # of the column's deviation; the rank scale serves anything wider
TIGHT = 0.75  # of a basin's cells must lie in such modes, or else it is one broad hill
NARROWEST = 1e-4  # which float32 can still resolve
ROUNDS = 30  # of expectation maximisation


class Clusters(NamedTuple):
    """A mixture (K,) for some cells."""

    means: np.ndarray
    deviations: np.ndarray
    counts: np.ndarray


def find_modes(cells: np.ndarray, step: float, deviation: float) -> list[tuple[float, ...]]:
    """The ascending mean, deviation and share of each cluster among cells (N,), if it has any."""
    cells = np.sort(cells)[:: math.ceil(len(cells) / MAX_VALUES) or 1]
    valleys = _valleys(_spread_out(cells, step))
    if not 0 < len(valleys) < MAX_MODES:
        return []
    floor = max(step / math.sqrt(12), NARROWEST * deviation)
    modes = []
    for basin in np.split(cells, cells.searchsorted(valleys)):
        if 0 < 2 * len(basin) <= len(cells):  # the free components take a bulk
            means, deviations, counts = _best_mixture(basin, floor)
            tight = (counts >= FEWEST_CELLS) & (deviations <= WIDEST * deviation)
            if counts[tight].sum() >= TIGHT * len(basin):
                modes += np.stack([means, deviations, counts / len(cells)], -1)[tight].tolist()
    largest = sorted(modes, key=lambda mode: -mode[-1])[:MAX_MODES]
    return sorted(map(tuple, largest))


def _spread_out(cells: np.ndarray, step: float) -> np.ndarray:
    """Ascending cells (N,) without ties, since a value that is only repeated is no cluster.

    Where the next step is taken too, rounding made the ties, and a few are spread over the step.
    """
    most = WINDOW // 2
    place = np.arange(len(cells)) - cells.searchsorted(cells)
    is_crowded = cells.searchsorted(cells + 1.5 * step) > cells.searchsorted(cells, "right")
    return (cells + step * place / most)[place < np.where(is_crowded, most, 1)]


def _valleys(values: np.ndarray) -> np.ndarray:
    """A number in the widest gap between each two prominent peaks of ascending values (V,)."""
    spans = values[WINDOW:] - values[:-WINDOW]
    slope = 1e-9 * np.arange(len(spans))  # or each of several equal peaks would be the highest
    heights = np.pad(slope - np.log(spans), 1, constant_values=-np.inf)
    peaks = scipy.signal.find_peaks(heights, prominence=math.log(DEPTH))[0] - 1 + WINDOW // 2
    gaps = np.diff(values)
    widest = np.array([a + gaps[a:b].argmax() for a, b in itertools.pairwise(peaks)], int)
    return values[widest] + gaps[widest] / 2


def _best_mixture(cells: np.ndarray, floor: float) -> Clusters:
    """That of ascending cells (N,) with as many components as the BIC allows."""
    counts = range(1, min(MOST_IN_A_BASIN, math.ceil(len(cells) / FEWEST_CELLS)) + 1)
    fits = {count: _mixture(cells, count, floor) for count in counts}
    return fits[max(counts, key=lambda k: fits[k][1] - 1.5 * k * math.log(len(cells)))][0]


def _mixture(cells: np.ndarray, count: int, floor: float) -> tuple[Clusters, float]:
    """It starts from equal runs of ascending cells (N,), and comes with its log-likelihood."""
    shares = np.eye(count)[:, np.arange(len(cells)) * count // len(cells)]  # (K, N)
    for _ in range(ROUNDS if count > 1 else 1):
        counts = shares.sum(-1).clip(min=1e-9)
        means = shares @ cells / counts
        squares = (cells - means[:, None]) ** 2
        variances = (shares * squares).sum(-1) / counts + floor**2
        terms = np.log(counts / np.sqrt(variances))[:, None] - squares / variances[:, None] / 2
        totals = np.logaddexp.reduce(terms)
        shares = np.exp(terms - totals)
    return Clusters(means, np.sqrt(variances), counts), float(totals.sum())
