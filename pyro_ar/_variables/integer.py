"""Columns of whole numbers."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from .. import _checks as checks
from .._tensors import precise, widened
from .families import LOGISTIC, Interval
from .mixture import Components, Mixture, MixtureConditional, interval_of
from .noise import Uniforms
from .scales import Scale, frequent_value
from .units import Units
from .variable import BINNED, Rule

BIN_FLOOR = 0.02  # of a component, in bins: all but 3e-11 of its mass then fits in one


@dataclass(frozen=True)
class Integer(Mixture):
    """A column of counts, ages or ratings: a logistic mixture integrated over unit bins.

    It has one input and 3K outputs: logits, locations and raw scales. Mass beyond a bound falls
    on that bound. Where K > 1, the first component is measured in bins rather than in the
    column's scale, so it can sit on a single value however widely the others spread. With both
    bounds and at most 4,096 values the variable is finite: it can be enumerated and summed over.

    Args:
        low: The lowest value, if there is one.
        high: The highest value, if there is one.
        components: K, the number of mixture components.

    Examples:
        >>> rating = ar.NADEModule([ar.Integer(low=1, high=5)])()
        >>> round(rating.log_prob(torch.arange(1, 6)[:, None]).exp().sum().item(), 4)
        1.0
    """

    _: KW_ONLY
    low: int | None = None
    high: int | None = None
    components: int = 10

    def __post_init__(self) -> None:
        low = None if self.low is None else checks.whole("low", self.low)
        high = None if self.high is None else checks.whole("high", self.high, low)
        self._set(low=low, high=high, components=checks.size("components", self.components))

    @property
    def rule(self) -> Rule:
        return Rule(BINNED, self.logits, self.components, BIN_FLOOR, *self.bounds)

    def conditional(self, outputs: Tensor, units: Units) -> "BinnedMixture":
        return BinnedMixture(self, LOGISTIC, outputs, units)

    def deviate(self, uniforms: Uniforms) -> Tensor:
        return LOGISTIC.deviate(uniforms.place)

    def fit_scale(self, known: Tensor) -> Scale:
        """The first component sits on loc, so make that a frequent value if there is one."""
        fitted = super().fit_scale(known)
        frequent = frequent_value(known)
        loc = round(fitted.loc) if frequent is None else frequent
        knee = fitted.knee + abs(loc - fitted.loc) / fitted.scale
        return Scale(loc, fitted.scale, knee, fitted.reach)

    def start(self, z: Tensor) -> Tensor:
        outputs = super().start(z)
        logits, locations, raw = outputs.chunk(3)
        raw -= 0.7  # a logistic is 1.8 times as wide as a Gaussian of the same scale
        if self.components > 1:  # the first component starts on loc, with the share of rows there
            share = ((z == 0).to(z.dtype).sum() + 1) / (len(z) + self.components)
            logits[0] = share.logit() + math.log(self.components - 1)
            locations[0] = 0.0
            raw[0] = -2.0
        return outputs


class BinnedMixture(MixtureConditional):
    """A logistic mixture, rounded to whole numbers and clamped to the variable's bounds."""

    def log_prob(self, x: Tensor) -> Tensor:
        wide = widened(x)
        parts = self._within(self._components(x), self._bins(wide, wide))
        log_prob = parts.log_weights.logsumexp(0).to(self.outputs.dtype)
        return log_prob.where(self.variable.contains(x), -math.inf)

    def _floored(self, parts: Components) -> Components:
        one_bin = 1 / widened(self.units.scale)
        unit = torch.ones_like(one_bin)
        if (count := self.variable.components) > 1:
            index = torch.arange(count, device=unit.device)
            unit = unit.where(index.reshape(-1, *[1] * (parts.scales.dim() - 1)) > 0, one_bin)
        scales = unit * parts.scales + BIN_FLOOR * one_bin
        return Components(parts.log_weights, unit * parts.locations, scales)

    def _interval(self, low: Tensor, high: Tensor) -> tuple[Interval, Tensor]:
        low = low.ceil().clamp(min=self.variable.bounds[0])
        high = high.floor().clamp(max=self.variable.bounds[1])
        empty = (low > high) | low.isposinf() | high.isneginf()
        return self._bins(low.masked_fill(empty, 0), high.masked_fill(empty, 0)), empty

    def _bins(self, low: Tensor, high: Tensor) -> Interval:
        bottom, top = self.variable.bounds
        return interval_of(self.units, low, high, low <= bottom, high >= top, 0.5)

    def _value(self, z: Tensor) -> Tensor:
        return self.units.restore(precise(z)).round().clamp(*self.variable.bounds)

    def _nodes(self, parts: Components, z: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Each run of whole numbers between two quantiles, at its middle and with its true mass."""
        high = self._value(z).to(z.dtype)
        low = torch.cat([high[:1], high[:-1] + 1])
        interval, empty = self._interval(low, high)
        log_masses = self.family.log_mass(parts.measure(interval)).masked_fill(empty, -math.inf)
        return (low + high) / 2, log_masses.softmax(0)
