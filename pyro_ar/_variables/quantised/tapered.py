"""Logistic components whose tails can be tapered to those of a normal distribution.

The CDF of a standardised number u is ``sigmoid(u sqrt(1 + taper u**2))``. A taper of 0 gives the
logistic. ``NORMAL_TAPER`` gives nearly a normal, whose own masses and quantiles cost far more.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..families import LOGISTIC, Interval

NORMAL_TAPER = 0.04
NORMAL_DEVIATION = 1.6  # of the normal whose CDF that taper matches to 0.002
LOGISTIC_DEVIATION = math.sqrt(LOGISTIC.variance)
EXPONENTIAL = 30.0  # logits, from which a logistic tail is exponential to 13 digits


def to_logits(u: Tensor, taper: Tensor) -> Tensor:
    """The log-odds of a number below ``u``."""
    return u * _gain(u, taper)


def from_logits(logits: Tensor, taper: Tensor) -> Tensor:
    """The inverse of ``to_logits``."""
    return logits * (0.5 + _gain(logits, 4 * taper) / 2).rsqrt()


def in_logits(interval: Interval, taper: Tensor) -> Interval:
    """A standardised interval, as the one that has the same mass under the logistic."""
    lower, upper, width = interval
    below, above = _gain(lower, taper), _gain(upper, taper)
    gains = below + above
    secant = gains.addcdiv(taper * (lower + upper).square(), gains) / 2
    return Interval(lower * below, upper * above, width * secant)


def _gain(u: Tensor, taper: Tensor) -> Tensor:
    return u.new_ones(()).addcmul(taper * u, u).sqrt_()


class CutComponents(NamedTuple):
    """Components within an interval, prepared for many evaluations without logarithms.

    Over the interval, its ``sigmoid`` goes from ``start`` to ``start + rise``. It falls where the
    interval lies in the upper tail, so that the two are never both close to 1.
    """

    rate: Tensor
    shift: Tensor
    taper: Tensor
    lift: Tensor  # of the logits, to where no far tail underflows
    start: Tensor
    rise: Tensor

    @classmethod
    def of(
        cls, location: Tensor, scale: Tensor, taper: Tensor, interval: Interval
    ) -> "CutComponents":
        mirrored = interval.lower + interval.upper > 2 * location
        rate = (1 - 2 * mirrored.to(scale.dtype)) / scale
        first = to_logits((interval.lower - location) * rate, taper)
        last = to_logits((interval.upper - location) * rate, taper)
        lift = (-EXPONENTIAL - first.maximum(last)).relu()
        start = (first + lift).sigmoid()
        rise = (last + lift).sigmoid() - start
        rise = rise.where(rise != 0, torch.finfo(rise.dtype).eps)
        return cls(rate, -rate * location, taper.expand_as(rate), lift, start, rise)

    def sigmoid(self, z: Tensor, tapered: bool = True) -> Tensor:
        """The CDF at ``z`` is this less ``start``, over ``rise``. A taper of 0 may be skipped."""
        if not tapered:
            return (self.shift + self.lift).addcmul(self.rate, z).sigmoid_()
        u = self.shift.addcmul(self.rate, z)
        return self.lift.addcmul(u, _gain(u, self.taper)).sigmoid_()

    def quantile(self, q: Tensor, tapered: bool = True) -> Tensor:
        info = torch.finfo(q.dtype)
        level = self.start.addcmul(self.rise, q).clamp(info.tiny, 1 - info.eps / 2)
        logits = level.logit() - self.lift
        return ((from_logits(logits, self.taper) if tapered else logits) - self.shift) / self.rate
