"""The ends of a numeric column, which are open unless its cells show a bound.

A sample's extremes are no law. A heap on an end is one, and so is a sign that never changes.
"""

import dataclasses
import functools
import math

import numpy as np
import scipy

from .inference import FEW, with_bounds
from .variable import Quantised

NEIGHBOURS = 8  # the values with whose counts that of an end is compared
FALSE_ALARM = 0.005  # the chance that an end passes for a heap, where all values are as likely


def opened(variable: Quantised, cells: np.ndarray, limits: tuple[float, float]) -> Quantised:
    """The type of ``cells`` (N,), reaching out to ``limits`` at each end that has no heap.

    A column of few values stays closed.
    """
    variable = dataclasses.replace(variable, observed=(float(cells.min()), float(cells.max())))
    if variable.listed or variable.count <= FEW:
        return variable
    written = cells.round(variable.digits) if variable.step else cells
    _, counts = np.unique(written, return_counts=True)
    low, high = variable.bounds
    if not (low in variable.spikes or _begins_with_a_heap(counts)):
        low = min(low, limits[0])
    if not (high in variable.spikes or _begins_with_a_heap(counts[::-1])):
        high = max(high, limits[1])
    return with_bounds(variable, low, high)


@functools.lru_cache(maxsize=1024)
def closed(variable: Quantised) -> Quantised:
    """The same type within its observed range."""
    low, high = variable.usual_range
    return dataclasses.replace(variable, low=low, high=high, endless=(False, False))


def of_one_sign(variable: Quantised) -> tuple[float, float]:
    """The limits that keep the sign of a closed type's values, which rules out 0 if none is 0."""
    least = variable.step / 2
    low = min(variable.low, least) if variable.low >= 0 else -math.inf
    high = max(variable.high, -least) if variable.high <= 0 else math.inf
    return low, high


def _begins_with_a_heap(counts: np.ndarray) -> bool:
    """Whether the first of some counts (V,) stands out from the next, by a binomial test."""
    near = counts[: 1 + NEIGHBOURS]
    return bool(scipy.special.bdtrc(near[0] - 1, int(near.sum()), 1 / len(near)) < FALSE_ALARM)
