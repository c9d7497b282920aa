"""A quantised conditional as a smooth density and a few point masses.

NUTS and reparameterised guides follow gradients, which see neither a step nor a spike. So the
rounding is dropped, a spline replaces the broken line of the rank scale, and a logistic kernel
stands for each heap, which is a spike too small to keep as a point. Rounding a draw gives back
the table's own distribution, but for what those kernels spread. A number that is one of the
column's values is data, and scores the mass of its bin.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant, entry, log_sum, pick
from ..families import LOGISTIC, Interval
from ..mixture import Components
from ..noise import Uniforms
from ..units import Units
from .conditional import QuantisedMixture
from .number_line import NumberLine, Window
from .tapered import from_logits, in_logits


class Smoothed(NamedTuple):
    """A batch (...) of densities on a ``line``, of numbers that are on none of the points."""

    line: NumberLine
    units: Units  # (...)
    components: Components  # (2, C, ...), linear and ranked
    whole: Interval  # (2, 1, ...), the range on both scales, to which they are cut
    taper: Tensor  # (2, 1, ...), of their tails
    heap_weights: Tensor  # (J, ...), logs

    @property
    def like(self) -> Tensor:
        return self.components.scales[0, 0]

    def log_prob(self, x: Tensor) -> Tensor:
        """Beyond the range it goes on as the uncut components do, so any reading can be scored."""
        window = self.window(x)
        return self.log_mass(window) - window.length.log()

    def window(self, x: Tensor) -> Window:
        """With at least as many dimensions as the batch."""
        return self.line.window(x[(None,) * (self.like.dim() - x.dim())])

    def log_mass(self, window: Window) -> Tensor:
        """The components are worked out in float32, as in a table's own scores."""
        added = (None,) * (window.x.dim() - self.like.dim())
        components = Components(*(part[:, :, *added].float() for part in self.components))
        whole = Interval(*(end[:, :, *added].float() for end in self.whole))
        interval = window.bins.on_both_scales(self.units, torch.float32)
        taper = self.taper[:, :, *added].float()
        inside, within = (
            LOGISTIC.log_mass(in_logits(components.measure(own), taper))
            for own in (interval, whole)
        )
        log_masses = (components.log_weights - within + inside).flatten(0, 1)
        if self.line.heaped:
            heaps, ranges = self._heaps(window.x)
            shares = window.log_share(heaps.locations, heaps.scales, window.is_value)
            shares = shares - LOGISTIC.log_mass(ranges).where(~window.is_value, 0)
            log_masses = torch.cat([log_masses, self.heap_weights[:, *added] + shares])
        return log_masses.logsumexp(0).to(window.x.dtype)

    def draw(self, uniforms: Uniforms) -> Tensor:
        # Each component is a logistic within an interval: the linear, the ranked, and the heaps.
        within = in_logits(self.components.measure(self.whole), self.taper)
        heaps, heap_ranges = self._heaps(self.like)
        own = *self.components, self.taper.expand_as(within.lower), *within
        of_heaps = self.heap_weights, *heaps[1:], self.taper.new_zeros(()), *heap_ranges
        log_weights, *parts = (
            torch.cat([a.flatten(0, 1), b.expand_as(self.heap_weights)]).movedim(0, -1)
            for a, b in zip(own, of_heaps, strict=True)
        )
        index = pick(log_weights, uniforms.choice)
        location, scale, taper, *ends = (entry(part, index) for part in parts)
        logits = LOGISTIC.draw_within(Interval(*ends), uniforms.place)
        z = location + scale * from_logits(logits, taper)

        count = self.components.scales.shape[1]
        linear = index < count
        ranked = ~linear & (index < 2 * count)
        x = self.line.to_wide.inverse(self.units.restore(z).where(linear, z))
        return self.line.to_score.inverse(z).where(ranked, x).clamp(*self.line.variable.bounds)

    def _heaps(self, like: Tensor) -> tuple[Components, Interval]:
        """Their kernels (J, 1, ...) in the user's units, and the range in each one's own."""
        line = self.line
        shape = len(line.heaps), *[1] * like.dim()
        places, scales = (constant(a, like).reshape(shape) for a in (line.heaps, line.heap_scales))
        kernels = Components(self.heap_weights, places, scales)
        low, high = constant(line.wide.bounds, like)
        return kernels, kernels.measure(Interval(low, high, high - low))


class PointMass(NamedTuple):
    """A value (...) that a cell may hold exactly."""

    value: Tensor
    exact: Tensor  # False where it is an unrounded latent, which no observation would ever equal


class WithPoints(NamedTuple):
    """A batch (...) of cells, which hold either a smooth ``number`` or one of J ``points``."""

    number: Smoothed
    points: list[PointMass]  # the kept spikes, and then the copies
    log_shares: Tensor  # (..., 1 + J), of the number and of each point

    @property
    def like(self) -> Tensor:
        return self.number.like

    def log_prob(self, x: Tensor) -> Tensor:
        """A probability on a spike, and a density elsewhere. A kernel stands for a latent copy."""
        line = self.number.line
        window = self.number.window(x)
        parts = [self.number.log_mass(window)]
        parts += [window.log_share(value, line.copy_scale, exact) for value, exact in self.points]
        log_mass = log_sum(self.log_shares + torch.stack(torch.broadcast_tensors(*parts), -1), [-1])
        spikes = constant(np.array(line.variable.spikes)[line.kept], x)
        on_spike = (window.x.unsqueeze(-1) == spikes).any(-1)
        return log_mass - window.length.masked_fill(on_spike, 1).log()

    def draw(self, uniforms: Uniforms) -> Tensor:
        point = pick(self.log_shares, torch.rand_like(uniforms.choice))
        return self.cell(point, self.number.draw(uniforms))

    def cell(self, point: Tensor, number: Tensor) -> Tensor:
        """The number where ``point`` is 0, and otherwise the point's value."""
        for k, (value, _) in enumerate(self.points, 1):
            number = value.where(point == k, number)
        return number


def smoothed(
    line: NumberLine, conditional: QuantisedMixture, copies: Mapping[int, PointMass]
) -> Smoothed | WithPoints:
    """From the conditional of the ``unrounded`` type.

    ``copies`` are the values of those copy sources that come earlier, by column.
    """
    variable = line.variable
    like = conditional.like
    outputs = conditional.outputs.expand(*like.shape, -1, -1)
    _, own = line.wide.mean_of_members(outputs, conditional.units).parameters(like.dim())
    point_weights = own.point_weights  # (P, ...)
    exact = outputs.new_ones((), dtype=torch.bool)
    points = {k: PointMass(outputs.new_tensor(variable.spikes[k]), exact) for k in line.kept}
    for k, source in enumerate(variable.partners, len(variable.spikes)):
        if source in copies:
            points[k] = copies[source]._replace(value=copies[source].value.clamp(*variable.bounds))

    heap_weights = point_weights[line.heaped]
    share: Any = 0.0
    if points:
        share = torch.cat([own.components.log_weights.flatten(0, 1), heap_weights])
        share = share.logsumexp(0)
    components = own.components._replace(log_weights=own.components.log_weights - share)
    number = Smoothed(
        line, conditional.units, components, own.whole, own.taper, heap_weights - share
    )
    if not points:
        return number
    log_shares = torch.stack([share, *(point_weights[k] for k in points)], -1)
    return WithPoints(number, list(points.values()), log_shares)
