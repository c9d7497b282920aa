"""Choosing a column's units from its values, and the tests of an outlier and of a point mass."""

import math
from typing import NamedTuple

from torch import Tensor

TYPICAL = 0.9  # the share of cells within a typical deviation from the median
FENCE = 10  # typical deviations, beyond which a cell is an outlier
INFLATION = 3  # of the standard deviation by outliers, below which they do no harm
MARGIN = 1.5  # the linear part of the scale, over the range of the inliers
FREQUENT = 0.05  # the share of a column from which one value counts as a point mass


class Scale(NamedTuple):
    """One column's ``Units``, as numbers."""

    loc: float = 0.0
    scale: float = 1.0
    knee: float = math.inf
    reach: float = 0.0


def fit_scale(known: Tensor) -> Scale:
    """The mean and deviation of values (N,) or, if a few outliers would set them, of the rest."""
    if not len(known):
        return Scale()
    plain = _moments(known)
    inliers = known[~is_outlier(known)]
    robust = _moments(inliers)
    if plain.scale <= INFLATION * robust.scale:
        return plain
    knee = MARGIN * max(float((inliers - robust.loc).abs().max()) / robust.scale, 1)
    furthest = float((known - robust.loc).abs().max()) / robust.scale
    return Scale(robust.loc, robust.scale, knee, max(furthest - knee, 0))


def is_outlier(known: Tensor, fence: float = FENCE) -> Tensor:
    """Which of some values (N,) lie over ``fence`` typical deviations from their median."""
    deviations = (known - known.median()).abs()
    moved = deviations[deviations > 0]  # so that a column of mostly zeros still has a spread
    if len(moved) <= 0.01 * len(known):  # as good as constant, and so of scale 1
        return deviations > fence
    typical = moved.kthvalue(max(int(TYPICAL * len(moved)), 1)).values
    return deviations > fence * typical


def frequent_value(known: Tensor, share: float = FREQUENT) -> float | None:
    """The commonest of some values (N,), if it is a point mass: over this ``share`` of them."""
    values, counts = known.unique(return_counts=True)
    if not len(known) or counts.max() <= max(share * len(known), 1):
        return None
    return float(values[counts.argmax()])


def _moments(values: Tensor) -> Scale:
    """A constant column gets scale 1."""
    if values.min() == values.max():
        return Scale(float(values[0]))
    return Scale(float(values.mean()), float(values.std(correction=0)))
