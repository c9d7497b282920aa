"""What every numeric type shares: a location-scale mixture in network units."""

import math
from abc import abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._tensors import entry, log_sum, pick, widened
from .conditional import Conditional, pooled
from .families import GAUSSIAN, Family, Interval
from .noise import Uniforms
from .region import Region
from .units import Units
from .variable import Variable

NARROWEST_START = 0.002  # network units
FAR = 1e13  # network units that stand for infinity, where the real one would spoil gradients
NODES = 513  # for each component, where moments have no closed form


class Components(NamedTuple):
    """The parts (K, ...) of a mixture, in network units.

    K comes first since torch is several times faster along a long last dimension than a short one.
    """

    log_weights: Tensor
    locations: Tensor
    scales: Tensor

    def measure(self, interval: Interval) -> Interval:
        """An interval in each component's own units."""
        rate = 1 / self.scales
        lower = (interval.lower - self.locations) * rate
        upper = (interval.upper - self.locations) * rate
        return Interval(lower, upper, interval.width * rate)

    def picked(self, uniform: Tensor) -> "Components":
        """One component (...) of each mixture, drawn by its weight."""
        index = pick(self.log_weights.movedim(0, -1), uniform)
        return Components(*(entry(part.movedim(0, -1), index) for part in self))


class Mixture(Variable):
    """A variable whose outputs are a mixture's logits, then its locations, then its raw scales."""

    scaled = True
    components: int
    low: float | None
    high: float | None

    @property
    def logits(self) -> int:
        """How many of the outputs are logits."""
        return self.components

    @property
    def outputs(self) -> int:
        return self.logits + 2 * self.components

    @property
    def bounds(self) -> tuple[float, float]:
        low = -math.inf if self.low is None else float(self.low)
        high = math.inf if self.high is None else float(self.high)
        return low, high

    @property
    def regressed(self) -> slice:
        return slice(self.logits, self.logits + self.components)

    def start(self, z: Tensor) -> Tensor:
        """Equal weights, with the components on evenly spaced quantiles."""
        locations, scales = starting_components(z, self.components)
        return torch.cat([z.new_zeros(self.logits), locations, scales.expm1().log()])

    def gathered(self, outputs: Tensor, share: float) -> Tensor:
        """The same mean and variance, with the components at this share of their distances."""
        logits, locations, raw = outputs.tensor_split([self.regressed.start, self.regressed.stop])
        weights = (logits if self.logits else torch.zeros_like(locations)).softmax(0)
        offsets = locations - weights @ locations
        variances = F.softplus(raw).square() + (1 - share**2) * weights @ offsets.square()
        scales = variances.sqrt()
        raw = scales + (-(-scales).expm1()).log()  # the inverse of softplus
        return torch.cat([logits, locations - (1 - share) * offsets, raw])

    def cover(self, outputs: Tensor, outliers: Tensor, share: float) -> Tensor:
        """Lay the last component over the outliers, if it has a weight of its own."""
        if self.logits < 2:
            return outputs
        logits, locations, raw = outputs.clone().chunk(3)
        logits[-1] = logits[:-1].logsumexp(0) + math.log(share / (1 - share))
        locations[-1] = outliers.mean()
        raw[-1] = outliers.std(correction=0) + 1
        return torch.cat([logits, locations, raw])


class MixtureConditional(Conditional):
    """A mixture over network units, and the rule by which those stand for the variable's values."""

    def __init__(self, variable: Mixture, family: Family, outputs: Tensor, units: Units) -> None:
        self.variable = variable
        self.family = family
        self.outputs = outputs
        self.units = units
        self.truncated = False

    @abstractmethod
    def _interval(self, low: Tensor, high: Tensor) -> tuple[Interval, Tensor]:
        """The network units of the values in a range, and where there are none."""

    @abstractmethod
    def _value(self, z: Tensor) -> Tensor:
        """The value that network units stand for."""

    @abstractmethod
    def _floored(self, parts: Components) -> Components:
        """The components, from their parts as the outputs give them."""

    @abstractmethod
    def _nodes(self, parts: Components, z: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Values and weights (J, K, ...) that integrate each component, from its quantiles."""

    @property
    def like(self) -> Tensor:
        return self._aligned(self.units.loc, self.units.scale)[..., 0]

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        parts = self._components(low, high)
        interval, empty = self._interval(widened(low), widened(high))
        log_mass = log_sum(self._within(parts, interval).log_weights, [0])
        return self._normalized(parts, log_mass).masked_fill(empty, -math.inf)

    def ends(self) -> tuple[Tensor, Tensor]:
        low, high = self.variable.bounds
        return self.outputs.new_full((), low), self.outputs.new_full((), high)

    def moments(self) -> tuple[Tensor, Tensor]:
        """By the trapezoid rule over each component's quantiles."""
        parts = self._components()
        whole = self._whole()
        weights = self._within(parts, whole).log_weights.softmax(0)
        levels, shares = quadrature(NODES, weights)
        deviates = self.family.draw_within(parts.measure(whole), levels)
        z = parts.locations + parts.scales * deviates
        values, shares = self._nodes(parts, z, shares)
        mean, variance = pooled(weights, *pooled(shares, values, 0.0))
        return mean.to(self.outputs.dtype), variance.to(self.outputs.dtype)

    def _draw_in_range(self, uniforms: Uniforms, region: Region | None) -> Tensor:
        """``_scan.kernels.draws`` holds the compiled twin of a draw without a region."""
        if region is None and not self.truncated:
            part = self._components().picked(uniforms.choice)
            deviate = self.family.deviate(uniforms.place)
            return self._value(part.locations + part.scales * deviate).to(self.outputs.dtype)
        if region is None:
            region = Region.below(self.outputs.new_full((), math.inf))
        interval, _ = self._interval(widened(region.low), widened(region.high))
        parts = self._within(self._components(region.low, region.high), interval)
        part = parts.picked(uniforms.choice)
        deviate = self.family.draw_within(part.measure(interval), uniforms.place)
        x = self._value(part.locations + part.scales * deviate).to(self.outputs.dtype)
        if self.variable.discrete:  # rounding may have carried it just outside
            return x.clamp(region.low.ceil(), region.high.floor()).clamp(*self.variable.bounds)
        return x.clamp(region.low, region.high).clamp(*self.variable.bounds)

    def _components(self, *arguments: Tensor) -> Components:
        """The components (K, ...), with enough dimensions to broadcast against these arguments."""
        outputs = widened(self._aligned(self.units.loc, self.units.scale, *arguments))
        count = self.variable.components
        sizes = [self.variable.logits, count, count]
        logits, locations, raw = outputs.movedim(-1, 0).contiguous().split(sizes)
        if not self.variable.logits:
            logits = torch.zeros_like(raw)
        return self._floored(Components(logits.log_softmax(0), locations, F.softplus(raw)))

    def _aligned(self, *others: Tensor) -> Tensor:
        absent = max(other.dim() for other in others) + 1 - self.outputs.dim()
        return self.outputs[(None,) * absent] if absent > 0 else self.outputs

    def _within(self, parts: Components, interval: Interval) -> Components:
        """The components, each weighted further by its mass in an interval."""
        log_masses = self.family.log_mass(parts.measure(interval))
        return Components(parts.log_weights + log_masses, parts.locations, parts.scales)

    def _whole(self) -> Interval:
        infinity = widened(self.outputs.new_full((), math.inf))
        return self._interval(-infinity, infinity)[0]

    def _normalized(self, parts: Components, log_prob: Tensor) -> Tensor:
        """Divide by the mass that truncation leaves."""
        if self.truncated:
            log_prob = log_prob - self._within(parts, self._whole()).log_weights.logsumexp(0)
        return log_prob.to(self.outputs.dtype)


def starting_components(z: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Locations and scales (K,) on evenly spaced quantiles of values (N,), or else of a normal."""
    levels = (torch.arange(count, dtype=z.dtype, device=z.device) + 0.5) / count
    locations = GAUSSIAN.deviate(levels)
    spread = 1.0
    if len(z) > 1:  # the normal part keeps components apart where quantiles tie
        spread = min(max(float(z.std()), NARROWEST_START), 1.0)
        quantiles = z.sort().values[(levels * len(z)).long()]
        locations = 0.9 * quantiles + 0.1 * (z.mean() + spread * locations)
    return locations, z.new_full((count,), spread * count**-0.4)


def quadrature(nodes: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Quantile levels and weights (nodes, 1, ...), at normal scores from about -5 to 5."""
    scores = torch.linspace(-5.2, 5.2, nodes, dtype=like.dtype, device=like.device)
    scores = scores.reshape(-1, *[1] * like.dim())
    return torch.special.ndtr(scores), (-0.5 * scores.square()).softmax(0)


def interval_of(
    units: Units, low: Tensor, high: Tensor, open_below: Tensor, open_above: Tensor, margin: float
) -> Interval:
    """From ``low - margin`` to ``high + margin``, or without end where open, in network units."""
    # Offsets from loc keep the margin, which a large value would round away.
    centred = Units(torch.zeros_like(units.loc), units.scale, units.tails)
    start = (low - units.loc).masked_fill(open_below, 0) - margin
    end = (high - units.loc).masked_fill(open_above, 0) + margin
    lower = centred.standardize(start).clamp(-FAR / 2, FAR / 2).masked_fill(open_below, -FAR)
    upper = centred.standardize(end).clamp(-FAR / 2, FAR / 2).masked_fill(open_above, FAR)
    unbounded = open_below | open_above
    length = (high - low).masked_fill(unbounded, 0).clamp(min=0) + 2 * margin
    width = centred.width(start, length).clamp(max=FAR).masked_fill(unbounded, FAR)
    return Interval(lower, upper, width)
