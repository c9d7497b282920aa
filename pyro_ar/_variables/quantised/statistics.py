"""The descriptions of some quantised columns as tensors, and where numbers lie in them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant
from ..families import Interval
from ..mixture import FAR
from ..units import Units
from .description import Description
from .grid import Grid, at, edges_between, search, stacked
from .penalty import Penalty

FLAGGED = 16  # the most spikes that are inputs of their own
HAIR = 1e-10  # on either scale: the length of the bin whose mass gives a density


class Bins(NamedTuple):
    """Some ranges (...), in the user's units and in normal scores of the ranks."""

    start: Tensor
    length: Tensor
    ranked_start: Tensor
    ranked_length: Tensor

    def on_both_scales(self, units: Units, dtype: torch.dtype) -> Interval:
        """As intervals (2, 1, ...): in network units, and then in normal scores."""
        start = units.standardize(self.start).clamp(-FAR, FAR)
        length = units.standardize(self.start + self.length).clamp(-FAR, FAR) - start
        cancels = length < torch.finfo(length.dtype).eps ** (1 / 3)
        length = (self.length / units.stretch(self.start)).where(cancels, length)
        ends = _paired(start, self.ranked_start), _paired(length, self.ranked_length)
        width = ends[1].to(dtype).clamp(min=torch.finfo(dtype).tiny ** 0.75)
        return Interval(ends[0].to(dtype), (ends[0] + ends[1]).to(dtype), width)


class Located(NamedTuple):
    """Some numbers (...), as their variables see them."""

    value: Tensor  # the nearest that can be drawn
    bin: Bins
    penalty: Tensor
    width: Tensor  # which turns the bin's mass into a score
    point_width: Tensor  # the same, if a point mass lies on the value


class BrokenLine(NamedTuple):
    """A rising broken line for each of C columns, continued straight beyond its ends."""

    bends: Tensor  # (C, K - 2), then infinite
    across: Tensor  # (C, K)
    up: Tensor  # (C, K)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its height and its slope."""
        index = search(self.bends, x, right=True)
        runs = self.across.diff().clamp(min=torch.finfo(x.dtype).tiny ** 0.5)
        slope = at(self.up.diff() / runs, index)
        return at(self.up, index) + slope * (x - at(self.across, index)), slope


class Statistics(NamedTuple):
    """The fields of C columns. Like its ``grid``, it takes numbers (..., C)."""

    grid: Grid
    rank: BrokenLine  # from numbers to their normal scores
    unrank: BrokenLine
    spikes: Tensor  # (C, S), then NaN
    widths: Tensor  # (C, S)
    width: Tensor
    unit: Tensor
    penalty: Penalty
    whole: Bins  # of all the values

    def features(self, x: Tensor) -> Tensor:
        """A network's further inputs (..., C, F): the rank, and flags for the spikes."""
        value = self.grid.nearest(x)
        flags = value.unsqueeze(-1) == self.spikes
        rank = self.rank(value)[0].unsqueeze(-1)
        return torch.cat([rank, flags.any(-1, True), flags[..., :FLAGGED]], -1)

    def span(self, first: Tensor, last: Tensor) -> Bins:
        """Where the bins of the values from ``first`` to ``last`` lie."""
        start, end = self.grid.bins(first)
        if last is not first:
            end = self.grid.bins(last)[1]
        step = self.grid.step
        (lower, upper), (slope, _) = self.rank(torch.stack([start, end]))
        hair = HAIR * self.penalty.spread.minimum(1 / slope)  # where values crowd, ranks are steep
        length = (end - start).maximum(step.where(step > 0, hair))
        cancels = upper - lower < torch.finfo(lower.dtype).eps ** (1 / 3)
        return Bins(start, length, lower, (slope * length).where(cancels, upper - lower))

    def locate(self, x: Tensor) -> Located:
        """All that the score of some numbers needs, apart from a network's outputs."""
        value = self.grid.nearest(x)
        own = self.span(value, value)
        width = self.width.where(self.grid.rounded, own.length / self.unit)
        on_spike = value.unsqueeze(-1) == self.spikes
        point_width = self.widths.where(on_spike, 0).sum(-1).where(on_spike.any(-1), self.width)
        return Located(value, own, self.penalty.of(self.grid, x, value), width, point_width)

    def points(self, copied: Tensor) -> Tensor:
        """The values (S + P, ...) with a point mass, or NaN, given the copied ones (P, ...)."""
        spikes = self.spikes.expand(*copied.shape[1:], -1).movedim(-1, 0)
        if not len(copied):
            return spikes
        return torch.cat([spikes, self.grid.meant(copied.detach())])


class StatisticArrays:
    """The same as NumPy arrays, which belong to no device, dtype or autograd mode."""

    def __init__(self, variables: Sequence[Description]) -> None:
        self.numbers = np.array([_numbers(variable) for variable in variables]).T
        self.values = stacked([v.listed for v in variables], math.inf)
        edges = [edges_between(v.listed).tolist() if v.listed else [0.0] for v in variables]
        self.edges = stacked(edges, math.inf)
        lines = [v.knots for v in variables], [v.scores for v in variables]
        self.lines = np.stack([stacked(rows) for rows in lines])
        self.bends = np.stack([stacked([row[1:-1] for row in rows], math.inf) for rows in lines])
        widths = [v.widths or [v.width] * len(v.spikes) for v in variables]
        self.spikes = np.stack([stacked([v.spikes for v in variables]), stacked(widths)])
        self.whole = np.zeros((len(Bins._fields), len(variables)))
        own = self.like(torch.zeros((), dtype=torch.float64, device="cpu"))
        for row, part in zip(self.whole, own.span(own.grid.low, own.grid.high), strict=True):
            row[:] = part.tolist()

    def like(self, x: Tensor) -> Statistics:
        """With the dtype and the device of ``x``."""
        numbers = constant(self.numbers, x).squeeze(-1)
        *grid, width, unit, below, above, between, spread = numbers
        spikes, widths = constant(self.spikes, x).squeeze(1)
        knots, scores = constant(self.lines, x)
        bends = constant(self.bends, x)
        values = constant(self.values, x)
        edges = constant(self.edges, x)
        return Statistics(
            grid=Grid._make([*grid, values, edges]),
            rank=BrokenLine(bends[0], knots, scores),
            unrank=BrokenLine(bends[1], scores, knots),
            spikes=spikes,
            widths=widths,
            width=width,
            unit=unit,
            penalty=Penalty(below, above, between, spread),
            whole=Bins(*constant(self.whole, x).squeeze(-1)),
        )


def _numbers(v: Description) -> list[float]:
    tolerance = 1e-3 * min(np.diff(v.listed), default=1.0)
    grid = [v.low, v.high, v.origin, v.step, 10.0**v.digits, bool(v.listed), tolerance]
    return [*grid, v.width, v.unit, v.below, v.above, v.between, v.spread]


def _paired(linear: Tensor, ranked: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(linear, ranked)).unsqueeze(1)
