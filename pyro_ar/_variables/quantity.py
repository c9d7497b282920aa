"""A table's numeric column, with the range, rounding, spikes and shape that its values show."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from .mixture import NARROWEST_START
from .shape import FLAGGED, Shape, Shapes, falloff
from .spiked import SpikedMixture
from .units import Units
from .variable import Variable

RANKED_SHARE = 0.2  # of the mixture's weight at the start
PARTNER_SHARE = 0.03  # of each partner's weight at the start
HUGE = 1e30  # a number that every type can still score


@dataclass(frozen=True, repr=False)
class Quantity(Variable):
    """Point masses on some spikes, plus a logistic mixture that is cut to a range and rounded.

    Half of the components live in the network's units, where straight lines stay straight. The
    others live on the normal scores of the column's ranks, where any shape is a bell. There is
    also a point mass on the value of each partner: a column that this one often equals.

    The outputs are the partners' values, or NaN; the logits of the spikes, of the partners and of
    the components; and the components' locations and raw scales.

    A whole or listed number scores its probability, and so does a spike that holds much of the
    column. Any other number scores a density, so that a finer rounding does not lower it.

    Any finite number can be scored. One that cannot be drawn gets the score of the nearest that
    can, plus a penalty.

    Attributes:
        low: The lowest value.
        high: The highest value.
        knots: Ascending numbers, between which the rank scale is linear.
        scores: The normal score of each knot.
        listed: Every value, if they are few.
        step: Otherwise the distance between values, or 0 if they are not rounded.
        origin: One of those values.
        digits: Their decimal digits.
        spikes: Values with a logit of their own, the commonest first.
        shares: The probability of each spike at the start.
        partners: The columns whose value it may copy.
        below: The penalty for a number just below the range.
        above: The penalty for one just above it.
        between: The penalty for one that lies between values.
        spread: The distance that counts as far from the range.
        components: On each of the two scales.
        width: The probability of a rounded value is divided by this, to give its score.
        widths: The same for each spike, if any differs.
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

    discrete = False
    scaled = True

    def shape(self, like: Tensor) -> Shape:
        """Its fields as tensors of the same dtype and device."""
        return self._shapes.like(like)

    @property
    def count(self) -> float:
        """How many values can be drawn."""
        if self.listed:
            return len(self.listed)
        return round((self.high - self.low) / self.step) + 1 if self.step else math.inf

    @property
    def rounded(self) -> bool:
        return self.count < math.inf

    @property
    def outputs(self) -> int:
        return len(self.spikes) + 2 * len(self.partners) + 6 * self.components

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def has_point_masses(self) -> bool:
        return self.rounded or bool(self.spikes or self.partners)

    @property
    def resolution(self) -> float:
        return self.step

    @property
    def regressed(self) -> slice:
        return slice(self.outputs - 4 * self.components, self.outputs - 3 * self.components)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.real

    @property
    def feature_count(self) -> int:
        return 2 + min(len(self.spikes), FLAGGED)

    def features(self, x: Tensor) -> Tensor:
        return self.shape(x).features(x)

    def conditional(self, outputs: Tensor, units: Units) -> SpikedMixture:
        return SpikedMixture(self, outputs, units)

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite()

    def expects(self) -> str:
        return "a finite number"

    def start(self, z: Tensor) -> Tensor:
        """The spikes at their shares, and each scale's components on evenly spaced quantiles."""
        count = self.components
        levels = (torch.arange(count, dtype=z.dtype, device=z.device) + 0.5) / count
        ranked = torch.special.ndtri(levels)
        linear = ranked
        spread = 1.0
        if len(z) > 1:
            spread = min(max(float(z.std()), NARROWEST_START), 1.0)
            linear = 0.9 * z.sort().values[(levels * len(z)).long()] + 0.1 * spread * ranked
        rest = (1 - sum(self.shares)) / count
        weights = [*self.shares, *[PARTNER_SHARE] * len(self.partners)]
        weights += [rest * (1 - RANKED_SHARE)] * count + [rest * RANKED_SHARE] * count
        scales = z.new_tensor([spread] * count + [1.0] * count) * 0.5 * count**-0.4
        slots = z.new_zeros(len(self.partners))
        return torch.cat([slots, z.new_tensor(weights).log(), linear, ranked, scales.expm1().log()])

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes([self])

    def __repr__(self) -> str:
        values = f"values={len(self.listed)}" if self.listed else f"step={self.step:g}"
        return (
            f"Quantity(low={self.low:g}, high={self.high:g}, {values}, spikes={len(self.spikes)})"
        )


def scorable(variable: Variable, x: Tensor, surprise: float) -> tuple[Tensor, Tensor]:
    """The nearest numbers within any numeric type's range, and the penalty for each that differs.

    ``surprise`` is the least penalty, for a type that has none of its own.
    """
    if isinstance(variable, Quantity):
        inside = x.clamp(*variable.bounds)
        shape = variable.shape(x)
        return inside, shape.penalty(x, shape.grid.nearest(x)).where(x != inside, 0)
    nearest = drawable(variable, x)
    return nearest, (surprise + falloff((x - nearest).abs(), 1.0)).where(x != nearest, 0)


def drawable(variable: Variable, x: Tensor) -> Tensor:
    """The nearest values that any numeric type can draw."""
    if isinstance(variable, Quantity):
        return variable.shape(x).grid.nearest(x)
    return (x.round() if variable.discrete else x).clamp(*variable.bounds).clamp(-HUGE, HUGE)


def meant(variable: Variable, x: Tensor) -> Tensor:
    """The numbers, with the rounding error taken off those that stand for one of the values."""
    if not isinstance(variable, Quantity):
        return x
    values = variable.shape(x).grid.meant(x)
    return x.where(values.isnan(), values)
