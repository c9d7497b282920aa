"""A quantised column's numbers before rounding: its smooth scales, its bins and its kernels."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..families import LOGISTIC, Interval
from ..scales import FREQUENT
from .grid import edges_between
from .spline import Spline
from .statistics import HAIR, Bins
from .variable import Quantised

SHARP = 1 / 8  # of a bin: the scale of a kernel that keeps 96% of its mass in that bin
EDGE = 1 / 32  # of a bin: the scale of a copy's kernel, which keeps 96% of its sources in that bin
NARROWEST = 1 / 200  # of a column's spread: the least scale of a kernel, which NUTS must step into
BROAD = 0.35  # of the distance between kernels, at which a flat row of them ripples by 3%


class Window(NamedTuple):
    """Around some numbers (...): the bin of one that is a value, and otherwise a hair's breadth."""

    x: Tensor
    is_value: Tensor
    bins: Bins  # before rounding, on both scales
    length: Tensor  # which turns its mass into a score

    def log_share(self, point: Tensor, scale: Tensor | float, exact: Tensor) -> Tensor:
        """How much of a point's mass it holds: all or none if ``exact``, or else a kernel's."""
        lower = (self.bins.start - point) / scale
        width = self.bins.length / scale
        blurred = LOGISTIC.log_mass(Interval(lower, lower + width, width))
        return blurred.masked_fill(exact, -math.inf).masked_fill(self.x == point, 0)


class NumberLine:
    """The numbers from a column's lowest value to its highest, and its two scales along them.

    Only half of each end's bin lies on the line, so that half is stretched over the whole bin.
    """

    def __init__(self, variable: Quantised) -> None:
        self.variable = variable
        self.wide = unrounded(variable)
        knots = _knots(variable)
        wide_knots = np.array([self.wide.low, *knots[1:-1], self.wide.high])
        as_tensor = torch.from_numpy(wide_knots)
        scores = self.wide.statistics(as_tensor).rank(as_tensor).numpy()
        self.to_wide = Spline.through(knots, wide_knots, np.ones_like(knots))
        self.to_score = Spline.through(knots, scores)

        self.kept = [k for k, share in enumerate(variable.shares) if share > FREQUENT]
        self.heaped = [k for k, share in enumerate(variable.shares) if share <= FREQUENT]
        self.heaps = np.array(variable.spikes)[self.heaped]
        self.heap_scales = np.array([self._heap_scale(heap) for heap in self.heaps])
        self.copy_scale = max(EDGE * variable.step, NARROWEST * variable.spread)

    def snapped(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Numbers without rounding error, and whether each is one of the column's values.

        That error is a few last bits, or exactly float32's. A latent never falls so close.
        """
        statistics = self.variable.statistics(x)
        given = x.detach()
        if self.variable.rounded:
            nearest = statistics.grid.nearest(given)
        elif self.variable.spikes:
            nearest = statistics.spikes[
                0, (given[..., None] - statistics.spikes[0]).abs().argmin(-1)
            ]
        else:
            return x, torch.zeros_like(x, dtype=torch.bool)
        error = nearest - given
        is_value = error.abs() <= 4 * torch.finfo(x.dtype).eps * given.abs()
        is_value = is_value | (given == nearest.float())
        return x + error.where(is_value, 0), is_value

    def window(self, x: Tensor) -> Window:
        x, is_value = self.snapped(x)
        given = x.detach()
        edges = torch.stack(self.variable.statistics(x).grid.bins(given))
        hair = HAIR * self.variable.spread
        length = (edges[1] - edges[0]).where(is_value, 0).clamp(min=hair)
        ends = x + (edges.clamp(*self.variable.bounds) - given).where(is_value, 0)
        spans: list[Tensor] = []
        for spline in (self.to_wide, self.to_score):
            (start, end), (slope, _) = spline(ends)
            spans += [start, (end - start).maximum(hair * slope)]
        return Window(x, is_value, Bins(*spans), length)

    def _heap_scale(self, heap: float) -> float:
        """Within its own bin if that is wide enough, and otherwise out to the next spike."""
        variable = self.variable
        value = torch.tensor(heap, dtype=torch.float64, device="cpu")
        start, end = variable.statistics(value).grid.bins(value)
        sharp = SHARP * 2 * float(min(value - start, end - value))
        if sharp >= NARROWEST * variable.spread:
            return sharp
        gaps = [abs(heap - spike) for spike in variable.spikes if spike != heap]
        return BROAD * max(min([variable.spread / 2, *gaps]), variable.step)


@functools.lru_cache(maxsize=1024)
def unrounded(variable: Quantised) -> Quantised:
    """The type of the same numbers before rounding, whose range reaches to the ends of the bins."""
    low, high = variable.low - variable.step / 2, variable.high + variable.step / 2
    if variable.listed:
        low, *_, high = edges_between(variable.listed).tolist()
    return dataclasses.replace(variable, low=low, high=high, step=0.0, listed=())


def _knots(variable: Quantised) -> np.ndarray:
    """The ends of the line, the inner edges of their bins, and the rank scale's knots between."""
    low, high = variable.bounds
    if variable.listed:
        return np.array([low, *edges_between(variable.listed)[1:-1], high])
    half = variable.step / 2
    inner = [knot for knot in variable.knots if low + 1.5 * half < knot < high - 1.5 * half]
    return np.unique([low, low + half, *inner, high - half, high])
