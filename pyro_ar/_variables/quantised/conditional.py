"""The conditional of a ``Quantised`` variable: point masses and a discretised logistic mixture."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._chunks import chunk_size
from ..._tensors import constant, entry, log_sum, pick, widened
from ..conditional import AT_ONCE, Condition, Conditional, last_short, pooled
from ..families import LOGISTIC, Interval
from ..mixture import Components, quadrature
from ..noise import Uniforms
from ..region import Region
from ..units import Units
from .description import Description
from .landmarks import Landmarks, as_components
from .statistics import Bins, Statistics
from .tapered import CutComponents, in_logits

SCALE_FLOOR = 5e-4  # of a component, on its own scale
LEAST_INSIDE = -1.0  # the log-mass in range of a component that lies just beyond its end
FADE = 4  # the power by which a component's weight falls below the least that counts
MOST_FADED = 9.0  # nats, which is all that a cell that such a component explains can lose
SUMMED = 256  # the most values over which moments are summed, rather than integrated
NODES = 33  # for each component, where they are integrated
NEGLIGIBLE = 1e-3  # the mass beyond the summed values that may count as if it lay on their ends
WIDENING = 8  # of a search's margin around the observed range, each time that it falls short


class Parameters(NamedTuple):
    """Those of some conditionals (...)."""

    point_weights: Tensor  # (P, ...), logs
    components: Components  # (2, K, ...), linear and ranked
    whole: Interval  # (2, 1, ...), the variable's range on those two scales
    taper: Tensor  # (2, 1, ...), of the components' tails

    @classmethod
    def read(cls, outputs: Tensor, absent: Tensor, whole: Interval, taper: Tensor) -> "Parameters":
        """From the outputs (P + 6K, ...) that begin with the points' logits.

        ``absent`` (P + 2K, ...) is added to the logits: minus infinity where a point is missing.
        """
        count = (len(outputs) - len(absent)) // 2
        logits, locations, raw = outputs.split([len(absent), count, count])
        log_weights = (logits + absent).log_softmax(0)
        point_weights, weights = log_weights.split([len(absent) - count, count])
        parts = weights, locations, F.softplus(raw) + SCALE_FLOOR
        components = Components(*(part.unflatten(0, (2, count // 2)) for part in parts))
        return cls(point_weights, components, whole, taper)

    def pruned(self, least: Tensor) -> "Parameters":
        """With the components that have under a share ``least`` of their weight faded out."""
        log_weights = self.components.log_weights
        total = log_weights.logsumexp([0, 1])
        shortfall = FADE * (least.log() + total - log_weights)
        faded = log_weights - F.softplus(shortfall).clamp(max=MOST_FADED)
        log_weights = faded + (total - faded.logsumexp([0, 1]))
        return self._replace(components=self.components._replace(log_weights=log_weights))

    def shares(self, interval: Interval) -> Tensor:
        """The log of each uncut component's mass (2, K, ...) in an interval."""
        return LOGISTIC.log_mass(in_logits(self.components.measure(interval), self.taper))

    def cut(self) -> CutComponents:
        """The components (2, K, ...), cut to the range."""
        return CutComponents.of(*self.components[1:], self.taper, self.whole)

    def truncated(self, training: bool = False) -> "Parameters":
        """With each component's weight divided by its mass within the range, as masses need.

        A component far outside the range is an exponential tail within it, wherever it lies, so no
        gradient would bring it back. In ``training`` it therefore loses most of its mass outside.
        """
        within = self.shares(self.whole)
        if training:
            within = within.clamp(min=LEAST_INSIDE)
        log_weights = self.components.log_weights - within
        return self._replace(components=self.components._replace(log_weights=log_weights))

    def log_masses(self, point_weights: Tensor, interval: Interval) -> Tensor:
        """The shares (J + 2K, ...) of an interval's mass: those of its J points, and the rest."""
        log_masses = self.components.log_weights + self.shares(interval)
        return torch.cat([point_weights, log_masses.flatten(0, 1)])


def ruled_out(impossible: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to a log-weight: minus infinity where ``impossible``, and otherwise 0."""
    return torch.zeros_like(impossible, dtype=dtype).masked_fill(impossible, -math.inf)


class Restricted(NamedTuple):
    """The part of some conditionals that lies in a range."""

    parts: Parameters
    points: Tensor  # (P, ...)
    interval: Interval  # (2, 1, ...), the range on both scales
    log_masses: Tensor  # (P + 2K, ...)
    first: Tensor  # the lowest value in the range
    last: Tensor


class QuantisedMixture(Conditional):
    """Point masses, plus truncated logistics on two scales, whose draws are rounded.

    It is the mean of what M members' ``outputs`` (..., M, O) stand for. They share their points, so
    that mean is one such mixture with all their components.
    """

    def __init__(
        self, variable: Description, statistics: Statistics, outputs: Tensor, units: Units
    ) -> None:
        self.variable = variable
        self.statistics = statistics
        self.grid = statistics.grid
        self.outputs = outputs
        self.units = units

    @property
    def like(self) -> Tensor:
        return torch.broadcast_tensors(self.outputs[..., 0, 0], self.units.loc, self.units.scale)[0]

    def parameters(self, dims: int) -> tuple[Tensor, Parameters]:
        """The points (P, ...), NaN for an absent copy, and the rest, for a batch of ``dims``."""
        outputs = widened(self.outputs[(None,) * (dims + 2 - self.outputs.dim())])
        outputs = outputs.movedim((-1, -2), (0, 1))  # (O, M, ...)
        slots = len(self.variable.partners)
        points = self.statistics.points(outputs[:slots, 0])
        absent = self._added_to_logits(points)
        whole = Bins(*(end[(None,) * dims] for end in self.statistics.whole))
        interval = whole.on_both_scales(self.units, outputs.dtype)
        taper = self.statistics.taper[:, None, *[None] * dims]
        own = Parameters.read(outputs[slots:].contiguous(), absent.unsqueeze(1), interval, taper)
        if self.variable.least_weight:
            own = own.pruned(outputs.new_tensor(self.variable.least_weight))
        components = Components(*(part.flatten(1, 2) for part in own.components))
        fixed = own.point_weights[:, 0]
        if (members := outputs.shape[1]) > 1:
            share = -math.log(members)
            components = components._replace(log_weights=components.log_weights + share)
            fixed = log_sum(own.point_weights, [1]) + share
        if self.variable.modes:
            components = self._with_modes(components, fixed[len(points) :])
        return points, Parameters(fixed[: len(points)], components, interval, taper)

    def _added_to_logits(self, points: Tensor) -> Tensor:
        """Minus infinity (P + R + 2K, ...) for an absent copy, and the tilts of the landmarks."""
        variable = self.variable
        absent = ruled_out(points.isnan(), points.dtype)
        others = absent.new_zeros(len(variable.modes) + 2 * variable.components, *absent.shape[1:])
        added = torch.cat([absent, others])
        landmarks = Landmarks.of([variable], first_mode=len(points))
        if not len(landmarks.places):
            return added
        loc, scale, _ = torch.broadcast_tensors(self.units.loc, self.units.scale, added[:1])
        tilts = landmarks.tilts(loc, scale).to(added.dtype)
        places = constant(landmarks.places, added)
        return added.expand(-1, *tilts.shape[1:]).index_add(0, places, tilts)

    def _with_modes(self, components: Components, log_weights: Tensor) -> Components:
        """With R more on the linear scale, and as many without weight on the ranked one."""
        table = constant(np.transpose(self.variable.modes), log_weights)
        means, deviations, _ = table[..., *[None] * (log_weights.dim() - 1)]
        linear = as_components(log_weights, means, deviations, self.units)
        parts = []
        for free, own, filler in zip(components, linear, (-math.inf, 0, 1), strict=True):
            own = own.to(free.dtype).expand_as(log_weights)
            both = torch.stack([own, torch.full_like(own, filler)])
            parts.append(torch.cat([free.expand(-1, -1, *own.shape[1:]), both], 1))
        return Components(*parts)

    def log_prob(self, x: Tensor) -> Tensor:
        shape = torch.broadcast_tensors(x, self.like)[0].shape
        x = x.to(self.grid.low.dtype)[(None,) * (len(shape) - x.dim())]
        cell = self.statistics.locate(x)  # once, however many conditionals score it
        points, parts = self.parameters(x.dim())
        matches = points == cell.value.expand(shape)
        log_masses = parts.truncated().log_masses(
            parts.point_weights.where(matches, -math.inf),
            cell.bin.on_both_scales(self.units, x.dtype),
        )
        return (log_masses.logsumexp(0) + cell.offset(matches.any(0))).to(self.outputs.dtype)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        return log_sum(self._restricted(low, high).log_masses, [0]).to(self.outputs.dtype)

    @torch.no_grad()
    def icdf(self, q: Tensor) -> Tensor:
        q = torch.broadcast_tensors(q.to(self.grid.low.dtype), self.like)[0]
        cumulative = self._cumulative(q.dim())
        tries = AT_ONCE // max(q.numel() * self.outputs.shape[-2], 1)
        x = self.search(lambda x: cumulative(x.reshape(-1, *q.shape)) >= q, q, tries)
        low, high = self.variable.ends
        return x.where(q > 0, low).where(q < 1, high).to(self.outputs.dtype)

    def search(self, reaches: Condition, like: Tensor, tries: int) -> Tensor:
        """Near the observed range first, since an open end is twenty halvings further away."""
        if self.variable.count > 1 / torch.finfo(like.dtype).eps:
            nearest = self.grid.nearest
            return nearest(super().search(lambda x: reaches(nearest(x)), like, tries))

        end = int(self.variable.count) - 1
        margin = len(self.variable.usual_places) // 2 + 1
        while True:
            first, last = self._around_observed(margin)
            before = torch.full_like(like, first - 1, dtype=torch.long)
            bits = (last - first).bit_length()
            places = last_short(lambda k: reaches(self.grid.numbered(k)), before, bits, tries) + 1
            if not ((places == first) & (first > 0) | (places >= last) & (last < end)).any():
                return self.grid.numbered(places)
            margin *= WIDENING

    def moments(self) -> tuple[Tensor, Tensor]:
        """Summed over few values, and otherwise integrated, as in a row that lies beyond those."""
        if not self.variable.rounded or len(self.variable.usual_places) > SUMMED:
            mean, variance = self._integrated_moments(NODES)
            return mean.to(self.outputs.dtype), variance.to(self.outputs.dtype)
        mean, variance, beyond = self._summed_moments()
        if (rows := beyond > NEGLIGIBLE).any():
            outputs = self.outputs.expand(*rows.shape, -1, -1)[rows]
            units = self.units.map(lambda part: part.expand_as(rows)[rows])
            far = QuantisedMixture(self.variable, self.statistics, outputs, units)
            far_mean, far_variance = far._integrated_moments(2 * NODES)  # for coarse steps
            mean = mean.masked_scatter(rows, far_mean)
            variance = variance.masked_scatter(rows, far_variance)
        return mean.to(self.outputs.dtype), variance.to(self.outputs.dtype)

    def _cumulative(self, dims: int) -> Callable[[Tensor], Tensor]:
        """The CDF at some of the variable's values (V, ...), for many calls.

        Unlike ``log_mass_between`` it is exact only to about the precision of a number near 1.
        """
        points, parts = self.parameters(dims + 1)
        point_masses = parts.point_weights.exp()
        cut = parts.cut()
        linear, ranked = (CutComponents(*(part[scale] for part in cut)) for scale in range(2))
        gains = parts.components.log_weights.exp() / cut.rise
        at_the_start = (gains * cut.start).sum([0, 1])

        def cumulative(values: Tensor) -> Tensor:
            end = self.grid.bins(values)[1]
            total = (gains[0] * linear.sigmoid(self.units.standardize(end), tapered=False)).sum(0)
            total = total + (gains[1] * ranked.sigmoid(self.statistics.rank(end))).sum(0)
            if len(points):
                total = total + (point_masses * (points <= values)).sum(0)
            return (total - at_the_start).clamp(0, 1)

        return cumulative

    def _summed_moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Over the values in and near the observed range. Also the mass beyond those."""
        like = widened(self.like)
        first, last = self._around_observed(len(self.variable.usual_places) // 4 + 1)
        places = torch.arange(max(first - 1, 0), last + 1, device=like.device)
        values = self.grid.numbered(places).reshape(-1, *[1] * like.dim())
        cumulative = self._cumulative(like.dim())
        size = chunk_size(like.numel() * self.outputs.shape[-2:].numel())
        levels = torch.cat([cumulative(block) for block in values.split(size)])
        zeros = torch.zeros_like(levels[:1])
        masses = torch.cat([zeros, levels[:-1], zeros + 1]).diff(dim=0)
        beyond = 1 - levels[-1] + levels[0] * (first > 0)
        return *pooled(masses.clamp(min=0), values, 0.0), beyond

    def _integrated_moments(self, nodes: int) -> tuple[Tensor, Tensor]:
        """By the trapezoid rule over each component's quantiles."""
        like = widened(self.like)
        points, parts = self.parameters(like.dim())
        cut = parts.cut()
        levels, shares = quadrature(nodes, like.new_zeros(()))
        means = [points.nan_to_num().expand(-1, *like.shape)]
        variances = [torch.zeros_like(means[0])]
        size = chunk_size(nodes * like.numel())
        for ranked in (False, True):
            for some in zip(*(part[int(ranked)].split(size) for part in cut), strict=True):
                # The nodes come last, since a search is faster through ascending numbers.
                z = CutComponents(*(part.unsqueeze(-1) for part in some)).quantile(levels, ranked)
                x = self.statistics.unrank(z) if ranked else self.units.unsqueeze(-1).restore(z)
                values = self.grid.nearest(x)
                means.append(values @ shares)
                variances.append((values - means[-1].unsqueeze(-1)).square() @ shares)
        weights = torch.cat([parts.point_weights, parts.components.log_weights.flatten(0, 1)]).exp()
        return pooled(weights, torch.cat(means), torch.cat(variances))

    def _around_observed(self, margin: int) -> tuple[int, int]:
        """The first and the last place within so many of the observed values."""
        usual = self.variable.usual_places
        return max(usual[0] - margin, 0), min(usual[-1] + margin, int(self.variable.count) - 1)

    def _draw_in_range(self, uniforms: Uniforms, region: Region | None) -> Tensor:
        choice = torch.broadcast_tensors(uniforms.choice, self.like)[0]
        if region is None:
            part = self._unrestricted(choice.dim())
        else:
            part = self._restricted(*torch.broadcast_tensors(region.low, region.high, choice)[:2])
        index = pick(part.log_masses, choice, dim=0)
        count = len(part.points)
        component = (index - count).clamp(min=0)
        linear = component < part.parts.components.scales.shape[1]
        interval = Interval(*(end[0, 0].where(linear, end[1, 0]) for end in part.interval))
        by_row = (tensor.flatten(0, 1).movedim(0, -1) for tensor in part.parts.components[1:])
        location, scale = (entry(tensor, component) for tensor in by_row)
        taper = self.statistics.taper[0].where(linear, self.statistics.taper[1])
        z = CutComponents.of(location, scale, taper, interval).quantile(
            uniforms.place.to(scale.dtype)
        )
        x = self.units.restore(z).where(linear, self.statistics.unrank(z))
        x = self.grid.nearest(x).clamp(part.first, part.last)
        if count:
            point = entry(part.points.movedim(0, -1), index.clamp(max=count - 1))
            x = point.where(index < count, x)
        return x.to(self.outputs.dtype)

    def _unrestricted(self, dims: int) -> Restricted:
        points, parts = self.parameters(dims)
        log_masses = torch.cat([parts.point_weights, parts.components.log_weights.flatten(0, 1)])
        return Restricted(parts, points, parts.whole, log_masses, self.grid.low, self.grid.high)

    def _restricted(self, low: Tensor, high: Tensor) -> Restricted:
        like = widened(self.like)
        low, high = torch.broadcast_tensors(low.to(like), high.to(like), like)[:2]
        first, last, empty = self.grid.within(low, high)
        span = self.statistics.span(first, last.maximum(first))
        interval = span.on_both_scales(self.units, like.dtype)
        points, parts = self.parameters(low.dim())
        inside = parts.point_weights.where((low <= points) & (points <= high), -math.inf)
        spiked, spread = parts.truncated().log_masses(inside, interval).tensor_split([len(points)])
        if not self.variable.rounded:
            empty = empty | (first == last)
        log_masses = torch.cat([spiked, spread.masked_fill(empty, -math.inf)])
        return Restricted(parts, points, interval, log_masses, first, last)
