"""What is known of a table's numeric column before any network sees it."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, repr=False)
class Description:
    """The fields of a ``Quantised`` variable. Saved files hold them under these names.

    Attributes:
        low: The lowest value.
        high: The highest value.
        knots: Ascending numbers, between which the rank scale is linear.
        scores: The normal score of each knot.
        listed: Every value, if they are few.
        step: Otherwise the distance between values, or 0 if they are not rounded.
        origin: One of those values.
        digits: Their decimal digits.
        spikes: Values with a point mass, the commonest first.
        shares: The probability of each spike at the start of training.
        partners: The copy sources, which are the columns whose value it often equals.
        below: The penalty for a number just below the range.
        above: The penalty for one just above it.
        between: The penalty for one that lies between values.
        spread: The distance that counts as far from the range.
        components: The number of mixture components on each of the two scales.
        width: The probability of a rounded value is divided by this, to give its score.
        widths: The same for each spike.
        unit: The length, in the user's units, per which a density is measured.
        observed: The least and the greatest training cell, unless bounds were declared.
        endless: Whether ``low`` and ``high`` only stand for an open end, far from every cell.
        taper: That of the ranked components' tails.
        knee: The deviations of a linear prediction, beyond which a residual is compressed.
        least_weight: The share of the components' weight, below which one of them fades out.
        modes: The mean, the deviation and the starting share of each tight cluster, ascending.
        marginal: The cells' mean and deviation, if a prediction tilts the spikes and the modes.
    """

    low: float
    high: float
    knots: tuple[float, ...]
    scores: tuple[float, ...]
    listed: tuple[float, ...] = ()
    step: float = 0.0
    origin: float = 0.0
    digits: int = 0
    spikes: tuple[float, ...] = ()
    shares: tuple[float, ...] = ()
    partners: tuple[int, ...] = ()
    below: float = 0.0
    above: float = 0.0
    between: float = 0.0
    spread: float = 1.0
    components: int = 4
    width: float = 1.0
    widths: tuple[float, ...] = ()
    unit: float = 1.0
    observed: tuple[float, ...] = ()
    endless: tuple[bool, bool] = (False, False)
    taper: float = 0.0
    knee: float = 4.0
    least_weight: float = 0.0
    modes: tuple[tuple[float, ...], ...] = ()
    marginal: tuple[float, ...] = ()

    @property
    def ends(self) -> tuple[float, float]:
        """The lowest and the highest value, infinite where the range is open."""
        low = -math.inf if self.endless[0] else self.low
        high = math.inf if self.endless[1] else self.high
        return low, high

    @property
    def usual_range(self) -> tuple[float, float]:
        """The values that the ``observed`` cells stand for, or else the whole range."""
        if self.listed or not self.observed:
            return self.low, self.high
        low, high = np.round(self.observed, self.digits) if self.step else self.observed
        return float(low) + 0.0, float(high) + 0.0

    @property
    def usual_places(self) -> range:
        """Where the values of that range lie among those of a rounded variable."""
        if self.listed:
            return range(len(self.listed))
        first, last = (round((end - self.low) / self.step) for end in self.usual_range)
        return range(first, last + 1)

    @property
    def count(self) -> float:
        """How many values can be drawn."""
        return len(self.listed) or count_of_steps(self.low, self.high, self.step)

    @property
    def rounded(self) -> bool:
        return self.count < math.inf


def count_of_steps(low: float, high: float, step: float) -> float:
    """How many values a range holds, which is infinite if they are not rounded."""
    return round((high - low) / step) + 1 if step else math.inf
