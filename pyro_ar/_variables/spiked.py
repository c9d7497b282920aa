"""The conditional of a ``Quantity``."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._tensors import entry, log_sum, pick, widened
from .conditional import Conditional, pooled
from .families import LOGISTIC, Interval
from .noise import Uniforms
from .region import Region
from .shape import Cell, Shape, Span
from .units import Units

if TYPE_CHECKING:
    from .quantity import Quantity

SCALE_FLOOR = 5e-4  # of a component, on its own scale
SUMMED = 256  # the most values over which moments are summed, rather than integrated
NODES = 65  # for each component, where they are integrated


class Parts(NamedTuple):
    """The parameters of some conditionals. The components' are (2, K, ...): linear, and ranked."""

    points: Tensor  # (P, ...), the values with a point mass
    point_weights: Tensor  # (P, ...), logs
    weights: Tensor  # logs, divided by each component's mass within the range
    locations: Tensor
    rates: Tensor  # one over the scales

    @classmethod
    def of(cls, shape: Shape, copied: Tensor, outputs: Tensor, units: Units) -> "Parts":
        """From the partners' values (P, ...), and the outputs (M, ...) that follow them."""
        points = shape.points(copied)
        count = (len(outputs) - len(points)) // 3
        spiked, spread, locations, raw = outputs.split([len(points), count, count, count])
        logits = torch.cat([spiked.masked_fill(points.isnan(), -math.inf), spread])
        point_weights, weights = logits.log_softmax(0).split([len(points), count])
        rates = (F.softplus(raw) + SCALE_FLOOR).reciprocal()
        by_scale = [part.unflatten(0, (2, count // 2)) for part in (weights, locations, rates)]
        uncut = cls(points, point_weights, *by_scale)
        batch = (None,) * (outputs.dim() - 1 - shape.spread.dim())
        whole = Span(*(part[batch] for part in shape.whole))
        within = LOGISTIC.log_mass(uncut.measure(whole.on_both_scales(units, outputs.dtype)))
        return cls(points, point_weights, uncut.weights - within, uncut.locations, uncut.rates)

    def measure(self, interval: Interval) -> Interval:
        """An interval (2, 1, ...) in each component's own units."""
        lower = (interval.lower - self.locations) * self.rates
        upper = (interval.upper - self.locations) * self.rates
        return Interval(lower, upper, interval.width * self.rates)

    def log_masses(self, interval: Interval) -> Tensor:
        """Each component's share (2K, ...) of the mass of an interval."""
        return (self.weights + LOGISTIC.log_mass(self.measure(interval))).flatten(0, 1)

    def log_prob(self, cell: Cell, units: Units) -> Tensor:
        """The mass of each cell's bin and of the point masses in it, over the cell's width."""
        spread = self.log_masses(cell.bin.on_both_scales(units, self.rates.dtype))
        matches = self.points == cell.value
        log_mass = torch.cat([self.point_weights.where(matches, -math.inf), spread]).logsumexp(0)
        return log_mass + cell.penalty - cell.point_width.where(matches.any(0), cell.width).log()


class Restricted(NamedTuple):
    """The part of some conditionals that lies in a range."""

    parts: Parts
    measured: Interval  # (2, K, ...), in each component's own units
    log_masses: Tensor  # (P + 2K, ...)
    first: Tensor  # the lowest value in the range
    last: Tensor


class SpikedMixture(Conditional):
    """Point masses, plus truncated logistics on two scales, whose draws are rounded."""

    def __init__(self, variable: "Quantity", outputs: Tensor, units: Units) -> None:
        self.variable = variable
        self.shape = variable.shape(widened(outputs))
        self.grid = self.shape.grid
        self.outputs = outputs
        self.units = units

    @property
    def like(self) -> Tensor:
        return torch.broadcast_tensors(self.outputs[..., 0], self.units.loc, self.units.scale)[0]

    def log_prob(self, x: Tensor) -> Tensor:
        x = torch.broadcast_tensors(widened(x), self.like)[0]
        shape = self.shape if x.dtype == self.grid.low.dtype else self.variable.shape(x)
        return self._parts(x).log_prob(shape.locate(x), self.units).to(self.outputs.dtype)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        return log_sum(self._restricted(low, high).log_masses, [0]).to(self.outputs.dtype)

    def icdf(self, q: Tensor) -> Tensor:
        return self.grid.nearest(widened(super().icdf(q))).to(self.outputs.dtype)

    def moments(self) -> tuple[Tensor, Tensor]:
        like = widened(self.like)
        few = self.variable.count <= SUMMED
        mean, variance = self._summed_moments(like) if few else self._integrated_moments(like)
        return mean.to(self.outputs.dtype), variance.to(self.outputs.dtype)

    def _summed_moments(self, like: Tensor) -> tuple[Tensor, Tensor]:
        steps = torch.arange(self.variable.count, device=like.device)
        values = self.grid.moved(self.grid.low.expand(steps.shape), steps)
        values = values.reshape(-1, *[1] * like.dim())
        log_probs = torch.cat([self.log_prob(block) for block in values.split(32)])
        weights = (log_probs + self.shape.locate(values).point_width.log()).softmax(0)
        return pooled(weights, values, 0.0)

    def _integrated_moments(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """By the trapezoid rule over each component's quantiles, at normal scores up to 4.8."""
        whole = self._restricted(like.new_tensor(-math.inf), like.new_tensor(math.inf))
        scores = torch.linspace(-4.8, 4.8, NODES, dtype=like.dtype, device=like.device)
        scores = scores.reshape(-1, *[1] * like.dim())
        shares = (-0.5 * scores.square()).softmax(0)
        means = list(whole.parts.points.nan_to_num().expand(-1, *like.shape))
        variances = [torch.zeros_like(like)] * len(means)
        for index in range(2 * self.variable.components):
            component = torch.full_like(like, index, dtype=torch.long)
            values = self._component_quantile(whole, component, torch.special.ndtr(scores))
            mean, variance = pooled(shares, values, 0.0)
            means.append(mean)
            variances.append(variance)
        return pooled(whole.log_masses.softmax(0), torch.stack(means), torch.stack(variances))

    def _draw_in_range(self, uniforms: Uniforms, region: Region | None) -> Tensor:
        if region is None:
            region = Region.below(self.outputs.new_full((), math.inf))
        part = self._restricted(region.low, region.high)
        index = pick(part.log_masses.movedim(0, -1), uniforms.choice)
        points = part.parts.points
        x = self._component_quantile(part, (index - len(points)).clamp(min=0), uniforms.place)
        if len(points):
            point = entry(points.movedim(0, -1), index.clamp(max=len(points) - 1))
            x = point.where(index < len(points), x)
        return x.to(self.outputs.dtype)

    def _component_quantile(self, part: Restricted, component: Tensor, q: Tensor) -> Tensor:
        """The quantile ``q`` of one component (...) of each mixture, within a range."""

        def own(tensor: Tensor) -> Tensor:
            return entry(tensor.flatten(0, 1).movedim(0, -1), component)

        deviate = LOGISTIC.draw_within(Interval(*map(own, part.measured)), q)
        z = own(part.parts.locations) + deviate / own(part.parts.rates)
        linear = component < self.variable.components
        x = self.units.restore(z).where(linear, self.shape.unrank(z)[0])
        return self.grid.nearest(x.to(part.first.dtype)).clamp(part.first, part.last)

    def _restricted(self, low: Tensor, high: Tensor) -> Restricted:
        like = widened(self.like)
        low, high = torch.broadcast_tensors(low.to(like), high.to(like), like)[:2]
        first, last, empty = self.grid.within(low, high)
        if not self.variable.rounded:
            empty = empty | (first == last)
        span = self.shape.span(first, last.maximum(first))
        interval = span.on_both_scales(self.units, like.dtype)
        parts = self._parts(low)
        spiked = parts.point_weights.where(
            (low <= parts.points) & (parts.points <= high), -math.inf
        )
        spread = parts.log_masses(interval).masked_fill(empty, -math.inf)
        return Restricted(parts, parts.measure(interval), torch.cat([spiked, spread]), first, last)

    def _parts(self, like: Tensor) -> Parts:
        """The parameters, ready to broadcast against an argument."""
        outputs = widened(self.outputs[(None,) * (like.dim() + 1 - self.outputs.dim())])
        outputs = outputs.movedim(-1, 0)
        partners = len(self.variable.partners)
        return Parts.of(self.shape, outputs[:partners], outputs[partners:].contiguous(), self.units)
