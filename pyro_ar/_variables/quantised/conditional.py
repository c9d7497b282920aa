"""The conditional of a ``Quantised`` variable: point masses and a discretised logistic mixture."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._chunks import chunk_size
from ..._tensors import entry, log_sum, pick, widened
from ..conditional import Condition, Conditional, last_short, pooled
from ..families import LOGISTIC, Interval
from ..mixture import Components, quadrature
from ..noise import Uniforms
from ..region import Region
from ..units import Units
from .description import Description
from .statistics import Bins, Located, StatisticArrays, Statistics

SCALE_FLOOR = 5e-4  # of a component, on its own scale
LEAST_INSIDE = -1.0  # the log-mass in range of a component that lies just beyond its end
SUMMED = 256  # the most values over which moments are summed, rather than integrated
NODES = 65  # for each component, where they are integrated


class Parameters(NamedTuple):
    """Those of some conditionals (...)."""

    points: Tensor  # (P, ...), the values with a point mass
    point_weights: Tensor  # (P, ...), logs
    components: Components  # (2, K, ...), linear and ranked
    whole: Interval  # (2, 1, ...), the variable's range on those two scales

    @classmethod
    def of(cls, known: Statistics, points: Tensor, outputs: Tensor, units: Units) -> "Parameters":
        """From the points (P, ...), and the outputs (M, ...) that begin with their logits."""
        count = (len(outputs) - len(points)) // 3
        spiked, spread, locations, raw = outputs.split([len(points), count, count, count])
        logits = torch.cat([spiked.masked_fill(points.isnan(), -math.inf), spread])
        point_weights, weights = logits.log_softmax(0).split([len(points), count])
        parts = weights, locations, F.softplus(raw) + SCALE_FLOOR
        components = Components(*(part.unflatten(0, (2, count // 2)) for part in parts))
        batch = (None,) * (outputs.dim() - 1 - known.width.dim())
        whole = Bins(*(part[batch] for part in known.whole))
        return cls(points, point_weights, components, whole.on_both_scales(units, outputs.dtype))

    def truncated(self, training: bool = False) -> "Parameters":
        """With each component's weight divided by its mass within the range, as masses need.

        A component far outside the range is an exponential tail within it, wherever it lies, so no
        gradient would bring it back. In ``training`` it therefore loses most of its mass outside.
        """
        within = LOGISTIC.log_mass(self.components.measure(self.whole))
        if training:
            within = within.clamp(min=LEAST_INSIDE)
        log_weights = self.components.log_weights - within
        return self._replace(components=self.components._replace(log_weights=log_weights))

    def log_masses(self, interval: Interval) -> Tensor:
        """Each component's share (2K, ...) of the mass of an interval."""
        log_masses = LOGISTIC.log_mass(self.components.measure(interval))
        return (self.components.log_weights + log_masses).flatten(0, 1)

    def log_prob(self, cell: Located, units: Units) -> Tensor:
        """The mass of each cell's bin and of the point masses in it, over the cell's width."""
        spread = self.log_masses(cell.bin.on_both_scales(units, self.point_weights.dtype))
        matches = self.points == cell.value
        log_mass = torch.cat([self.point_weights.where(matches, -math.inf), spread]).logsumexp(0)
        return log_mass + cell.penalty - cell.point_width.where(matches.any(0), cell.width).log()


class Restricted(NamedTuple):
    """The part of some conditionals that lies in a range."""

    parts: Parameters
    interval: Interval  # (2, 1, ...), the range on both scales
    log_masses: Tensor  # (P + 2K, ...)
    first: Tensor  # the lowest value in the range
    last: Tensor


class QuantisedMixture(Conditional):
    """Point masses, plus truncated logistics on two scales, whose draws are rounded."""

    def __init__(
        self, variable: Description, arrays: StatisticArrays, outputs: Tensor, units: Units
    ) -> None:
        self.variable = variable
        self.arrays = arrays
        self.statistics = arrays.like(widened(outputs))
        self.grid = self.statistics.grid
        self.outputs = outputs
        self.units = units

    @property
    def like(self) -> Tensor:
        return torch.broadcast_tensors(self.outputs[..., 0], self.units.loc, self.units.scale)[0]

    def log_prob(self, x: Tensor) -> Tensor:
        x = torch.broadcast_tensors(widened(x), self.like)[0]
        statistics = self.statistics if x.dtype == self.grid.low.dtype else self.arrays.like(x)
        parts = self._parts(x).truncated()
        return parts.log_prob(statistics.locate(x), self.units).to(self.outputs.dtype)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        return log_sum(self._restricted(low, high).log_masses, [0]).to(self.outputs.dtype)

    def icdf(self, q: Tensor) -> Tensor:
        return self.grid.nearest(widened(super().icdf(q))).to(self.outputs.dtype)

    def search(self, reaches: Condition, like: Tensor, tries: int) -> Tensor:
        if self.variable.count > 1 / torch.finfo(like.dtype).eps:
            return super().search(reaches, like, tries)
        before = torch.full_like(like, -1, dtype=torch.long)
        bits = int(self.variable.count - 1).bit_length()
        short = last_short(lambda steps: reaches(self.grid.numbered(steps)), before, bits, tries)
        return self.grid.numbered(short + 1)

    def moments(self) -> tuple[Tensor, Tensor]:
        like = widened(self.like)
        few = self.variable.count <= SUMMED
        mean, variance = self._summed_moments(like) if few else self._integrated_moments(like)
        return mean.to(self.outputs.dtype), variance.to(self.outputs.dtype)

    def _summed_moments(self, like: Tensor) -> tuple[Tensor, Tensor]:
        values = self.grid.numbered(torch.arange(self.variable.count, device=like.device))
        values = values.reshape(-1, *[1] * like.dim())
        blocks = values.split(chunk_size(like.numel() * self.variable.outputs))
        log_probs = torch.cat([self.log_prob(block) for block in blocks])
        weights = (log_probs + self.statistics.locate(values).point_width.log()).softmax(0)
        return pooled(weights, values, 0.0)

    def _integrated_moments(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """By the trapezoid rule over each component's quantiles."""
        whole = self._unrestricted()
        levels, shares = quadrature(NODES, like)
        means = list(whole.parts.points.nan_to_num().expand(-1, *like.shape))
        variances = [torch.zeros_like(like)] * len(means)
        for index in range(2 * self.variable.components):
            component = torch.full_like(like, index, dtype=torch.long)
            values = self._component_quantile(whole, component, levels)
            mean, variance = pooled(shares, values, 0.0)
            means.append(mean)
            variances.append(variance)
        return pooled(whole.log_masses.softmax(0), torch.stack(means), torch.stack(variances))

    def _draw_in_range(self, uniforms: Uniforms, region: Region | None) -> Tensor:
        part = self._unrestricted() if region is None else self._restricted(region.low, region.high)
        index = pick(part.log_masses.movedim(0, -1), uniforms.choice)
        points = part.parts.points
        x = self._component_quantile(part, (index - len(points)).clamp(min=0), uniforms.place)
        if len(points):
            point = entry(points.movedim(0, -1), index.clamp(max=len(points) - 1))
            x = point.where(index < len(points), x)
        return x.to(self.outputs.dtype)

    def _component_quantile(self, part: Restricted, component: Tensor, q: Tensor) -> Tensor:
        """The quantile ``q`` of one component (...) of each mixture, within a range."""
        linear = component < self.variable.components
        interval = Interval(*(end[0, 0].where(linear, end[1, 0]) for end in part.interval))
        by_row = (tensor.flatten(0, 1).movedim(0, -1) for tensor in part.parts.components)
        own = Components(*(entry(tensor, component) for tensor in by_row))
        z = own.locations + own.scales * LOGISTIC.draw_within(own.measure(interval), q)
        x = self.units.restore(z).where(linear, self.statistics.unrank(z)[0])
        return self.grid.nearest(x.to(part.first.dtype)).clamp(part.first, part.last)

    def _unrestricted(self) -> Restricted:
        parts = self._parts(self.like)
        log_masses = torch.cat([parts.point_weights, parts.components.log_weights.flatten(0, 1)])
        log_masses = log_masses.expand(-1, *self.like.shape)
        return Restricted(parts, parts.whole, log_masses, self.grid.low, self.grid.high)

    def _restricted(self, low: Tensor, high: Tensor) -> Restricted:
        like = widened(self.like)
        low, high = torch.broadcast_tensors(low.to(like), high.to(like), like)[:2]
        first, last, empty = self.grid.within(low, high)
        if not self.variable.rounded:
            empty = empty | (first == last)
        span = self.statistics.span(first, last.maximum(first))
        interval = span.on_both_scales(self.units, like.dtype)
        parts = self._parts(low).truncated()
        spiked = parts.point_weights.where(
            (low <= parts.points) & (parts.points <= high), -math.inf
        )
        spread = parts.log_masses(interval).masked_fill(empty, -math.inf)
        return Restricted(parts, interval, torch.cat([spiked, spread]), first, last)

    def _parts(self, like: Tensor) -> Parameters:
        """The parameters, ready to broadcast against an argument."""
        outputs = widened(self.outputs[(None,) * (like.dim() + 1 - self.outputs.dim())])
        outputs = outputs.movedim(-1, 0)
        slots = len(self.variable.partners)
        rest = outputs[slots:].contiguous()
        points = self.statistics.points(outputs[:slots])
        return Parameters.of(self.statistics, points, rest, self.units)
