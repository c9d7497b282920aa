"""A quantised conditional as a few point masses and a smooth density, by kernel smoothing.

NUTS and reparameterised guides follow gradients, which see neither a step nor a spike. So the
rounding is dropped, and a logistic kernel stands for each small spike. The components on the rank
scale, whose density steps at every knot, become a histogram with a kernel for each bin. The linear
components, which carry the tight relations, stay as they are.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import entry, log_sum, pick
from ..families import LOGISTIC, Interval
from ..mixture import Components
from ..noise import Uniforms
from ..scales import FREQUENT
from ..units import Units
from .conditional import Parameters, QuantisedMixture
from .grid import edges_between
from .variable import Quantised

BINS = 48  # evenly spaced in normal scores, which blurs by under a tenth of one
KERNEL_SCALE = 0.35  # of the distance between kernels, at which a flat row of them ripples by 3%


class Smoothed(NamedTuple):
    """A batch (...) of conditionals. The components (..., C) are in network units."""

    points: list[Tensor]  # J values (...) that keep their mass
    log_shares: Tensor  # (..., 1 + J), of the density and of each point
    components: Components  # each cut to the range, with weights that sum to 1
    units: Units  # (...)
    low: float
    high: float

    @property
    def like(self) -> Tensor:
        return self.log_shares[..., 0]

    def log_prob(self, x: Tensor) -> Tensor:
        """Beyond the range it goes on as the uncut components do, so any reading can be scored."""
        log_weights, locations, scales = self.components
        distance = (self.units.standardize(x).unsqueeze(-1) - locations) / scales
        log_densities = LOGISTIC.log_density(distance) - scales.log()
        within = LOGISTIC.log_mass(self._range())
        return log_sum(log_weights - within + log_densities, [-1]) - self.units.stretch(x).log()

    def draw(self, uniforms: Uniforms) -> Tensor:
        """From the density."""
        index = pick(self.components.log_weights, uniforms.choice)
        within = Interval(*(entry(part, index) for part in self._range()))
        _, location, scale = (entry(part, index) for part in self.components)
        z = location + scale * LOGISTIC.draw_within(within, uniforms.place)
        return self.units.restore(z).clamp(self.low, self.high)

    def _range(self) -> Interval:
        return self.components.measure(_interval(self.units, self.low, self.high))


@functools.lru_cache(maxsize=1024)
def unrounded(variable: Quantised) -> Quantised:
    """The type of the same numbers before rounding, whose range reaches to the ends of the bins."""
    low, high = variable.low - variable.step / 2, variable.high + variable.step / 2
    if variable.listed:
        low, *_, high = edges_between(variable.listed).tolist()
    return dataclasses.replace(variable, low=low, high=high, step=0.0, listed=())


def smoothed(variable: Quantised, conditional: Any, copies: Mapping[int, Tensor]) -> Smoothed:
    """From the conditional of the ``unrounded`` type, or the mean of some members' ones.

    ``copies`` are the values of those copy sources that come earlier, by column.
    """
    wide = unrounded(variable)
    units = conditional.units
    outputs = conditional.outputs
    if isinstance(conditional, QuantisedMixture):  # one member
        outputs = outputs.unsqueeze(-2)
    outputs = outputs.expand(*conditional.like.shape, -1, -1).movedim(-1, 0)  # (O, ..., M)
    slots = len(variable.partners)
    statistics = wide.statistics(outputs)
    values = statistics.points(outputs[:slots])
    own = Parameters.of(statistics, values, outputs[slots:], units.unsqueeze(-1)).truncated()
    members = math.log(outputs.shape[-1])
    point_weights = log_sum(own.point_weights, [-1]) - members  # (P, ...)
    linear, ranked = (
        Components(*(part[scale].movedim(0, -1).flatten(-2) for part in own.components))
        for scale in (0, 1)
    )  # (..., M * K)

    kernels = _kernels(variable)
    edges = outputs.new_tensor(kernels.edges).reshape(-1, *[1] * ranked.scales.dim())
    bins = ranked.measure(Interval(edges[:-1], edges[1:], edges.diff(dim=0)))
    binned = log_sum(ranked.log_weights + LOGISTIC.log_mass(bins), [-1]) - members  # (BINS, ...)
    uncut = LOGISTIC.log_mass(linear.measure(_interval(units, wide.low, wide.high)))
    log_weights = torch.cat([binned, point_weights[kernels.spikes]]).movedim(0, -1)
    log_weights = torch.cat([linear.log_weights + uncut - members, log_weights], -1)
    total = log_sum(log_weights, [-1])

    centres, widths = outputs.new_tensor(kernels.centres), outputs.new_tensor(kernels.widths)
    by_kernel = units.unsqueeze(-1)
    shape = *total.shape, -1
    locations = by_kernel.standardize(centres).expand(shape)
    scales = (KERNEL_SCALE * widths / by_kernel.stretch(centres)).expand(shape)
    components = Components(
        log_weights - total.unsqueeze(-1),
        torch.cat([linear.locations, locations], -1),
        torch.cat([linear.scales, scales], -1),
    )

    points = {k: outputs.new_tensor(variable.spikes[k]) for k in kernels.kept}
    for k, source in enumerate(variable.partners, len(variable.spikes)):
        if source in copies:
            points[k] = copies[source].clamp(*variable.bounds)
    log_shares = torch.stack([total, *(point_weights[k] for k in points)], -1)
    return Smoothed(list(points.values()), log_shares, components, units, *variable.bounds)


class _Kernels(NamedTuple):
    """Those of the bins and then those of the small spikes, in the user's units."""

    edges: np.ndarray  # (BINS + 1,), in normal scores
    spikes: list[int]  # the small ones
    kept: list[int]  # the others
    centres: np.ndarray
    widths: np.ndarray


@functools.lru_cache(maxsize=1024)
def _kernels(variable: Quantised) -> _Kernels:
    wide = unrounded(variable)
    statistics = wide.statistics(torch.zeros((), dtype=torch.float64, device="cpu"))
    whole = statistics.whole
    lowest, highest = float(whole.ranked_start), float(whole.ranked_start + whole.ranked_length)
    # A range may reach far beyond the data, where the outer bins take the mass but do not widen.
    edges = np.linspace(max(lowest, wide.scores[0]), min(highest, wide.scores[-1]), BINS + 1)
    numbers = np.interp(edges, wide.scores, wide.knots)
    edges[[0, -1]] = lowest, highest

    kept = [k for k, share in enumerate(variable.shares) if share > FREQUENT]
    small = [k for k, share in enumerate(variable.shares) if share <= FREQUENT]
    spikes = np.array(variable.spikes)
    gaps = np.abs(spikes[small, None] - spikes)
    gaps = np.where(gaps > 0, gaps, math.inf).min(-1, initial=variable.spread / 2)
    centres = np.append((numbers[:-1] + numbers[1:]) / 2, spikes[small]).clip(*variable.bounds)
    widths = np.append(np.diff(numbers), gaps).clip(min=variable.step)
    return _Kernels(edges, small, kept, centres, widths)


def _interval(units: Units, low: float, high: float) -> Interval:
    """A range in network units (..., 1)."""
    lower, upper = (units.standardize(units.loc.new_tensor(end))[..., None] for end in (low, high))
    return Interval(lower, upper, upper - lower)
