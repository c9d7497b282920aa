"""The descriptions of some quantised columns as tensors, and where numbers lie in them."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import KEPT_CONSTANTS, constant
from ..families import Interval
from ..mixture import FAR
from ..units import Units
from .description import Description
from .grid import Grid, at, edges_between, either, flags, search, stacked
from .penalty import Penalty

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
    spike: Tensor  # the number, from 1, of the spike on it, or 0
    bin: Bins
    penalty: Tensor
    width: Tensor  # which turns the bin's mass into a score
    point_width: Tensor  # the same, if a point mass lies on the value

    def offset(self, on_copy: Tensor) -> Tensor:
        """What turns the log of the mass of the bin and its points into a score."""
        return self.penalty - self.point_width.where(on_copy | (self.spike > 0), self.width).log()


class BrokenLine(NamedTuple):
    """A rising broken line for each of C columns, continued straight beyond its ends."""

    bends: Tensor  # (C, K - 2), then infinite
    across: Tensor  # (C, K)
    up: Tensor  # (C, K)
    slopes: Tensor  # (C, K - 1)

    @classmethod
    def through(cls, bends: Tensor, across: Tensor, up: Tensor) -> "BrokenLine":
        runs = across.diff().clamp(min=torch.finfo(across.dtype).tiny ** 0.5)
        return cls(bends, across, up, up.diff() / runs)

    def __call__(self, x: Tensor) -> Tensor:
        return self.with_slope(x)[0]

    def with_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its height and its slope."""
        index = search(self.bends, x, right=True)
        slope = at(self.slopes, index)
        return at(self.up, index).addcmul(slope, x - at(self.across, index)), slope


class Statistics(NamedTuple):
    """The fields of C columns. Like its ``grid``, it takes numbers (..., C)."""

    grid: Grid
    rank: BrokenLine  # from numbers to their normal scores
    unrank: BrokenLine
    spikes: Tensor  # (C, S), then infinite
    ascending: Tensor  # (C, S + 1), the same in order
    numbers: Tensor  # (C, S + 1), of those among the ``spikes``, from 1
    widths: Tensor  # (C, 1 + S), of a copy and then of each spike
    width: Tensor
    unit: Tensor
    taper: Tensor  # (2, C), of the linear and the ranked components
    penalty: Penalty
    whole: Bins  # of all the values

    def spike(self, value: Tensor) -> Tensor:
        """The number, from 1, of the spike on each of the columns' values, or 0."""
        index = search(self.ascending[:, :-1], value)
        return at(self.numbers, index) * (at(self.ascending, index) == value)

    def span(self, first: Tensor, last: Tensor) -> Bins:
        """Where the bins of the values from ``first`` to ``last`` lie."""
        start, end = self.grid.bins(first)
        if last is not first:
            end = self.grid.bins(last)[1]
        lower, slope = self.rank.with_slope(start)
        upper = self.rank(end)
        hair = HAIR * self.penalty.spread.minimum(1 / slope)  # where values crowd, ranks are steep
        length = (end - start).maximum(either(self.grid.stepped, self.grid.step, hair))
        cancels = upper - lower < torch.finfo(lower.dtype).eps ** (1 / 3)
        return Bins(start, length, lower, (slope * length).where(cancels, upper - lower))

    def locate(self, x: Tensor) -> Located:
        """All that the score of some numbers needs, apart from a network's outputs."""
        value = self.grid.nearest(x)
        own = self.span(value, value)
        width = either(self.grid.rounded, self.width, own.length / self.unit)
        spike = self.spike(value)
        penalty = self.penalty.of(self.grid, x, value)
        return Located(value, spike, own, penalty, width, at(self.widths, spike))

    def points(self, copied: Tensor) -> Tensor:
        """One column's spikes, and its copied values (P, ...) or NaN, together (S + P, ...)."""
        spikes = self.spikes[0].expand(*copied.shape[1:], -1).movedim(-1, 0)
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
        self.spikes = stacked([(*v.spikes, math.inf) for v in variables], math.inf)
        self.widths = stacked([(v.width, *v.widths) for v in variables])
        self.stepped = np.array([v.step > 0 for v in variables])
        self.listed = np.array([bool(v.listed) for v in variables])
        self.whole = np.zeros((len(Bins._fields), len(variables)))
        own = self.tensors(torch.float64, torch.device("cpu"))
        for row, part in zip(self.whole, own.span(own.grid.low, own.grid.high), strict=True):
            row[:] = part.tolist()

    def like(self, x: Tensor) -> Statistics:
        """With the dtype and the device of ``x``."""
        tensors = StatisticArrays.tensors if x.is_meta or torch.compiler.is_compiling() else _kept
        return tensors(self, x.dtype, x.device)

    def tensors(self, dtype: torch.dtype, device: torch.device) -> Statistics:
        x = torch.empty((), dtype=dtype, device=device)
        *grid, width, unit, taper, below, above, between, spread = constant(
            self.numbers, x
        ).squeeze(-1)
        kinds = self.stepped, self.listed, self.stepped | self.listed
        tables = constant(self.values, x), constant(self.edges, x)
        knots, scores = constant(self.lines, x)
        bends = constant(self.bends, x)
        return Statistics(
            grid=Grid._make([*grid, *tables, *(flags(kind, x) for kind in kinds)]),
            rank=BrokenLine.through(bends[0], knots, scores),
            unrank=BrokenLine.through(bends[1], scores, knots),
            spikes=constant(self.spikes[:, :-1], x),
            ascending=constant(np.sort(self.spikes), x),
            numbers=constant(np.argsort(self.spikes) + 1, x),
            widths=constant(self.widths, x),
            width=width,
            unit=unit,
            taper=torch.stack([torch.zeros_like(taper), taper]),
            penalty=Penalty(below, above, between, spread),
            whole=Bins(*constant(self.whole, x).squeeze(-1)),
        )


_kept = functools.lru_cache(maxsize=KEPT_CONSTANTS)(
    torch.inference_mode(False)(StatisticArrays.tensors)
)


def _numbers(v: Description) -> list[float]:
    tolerance = 1e-3 * min(np.diff(v.listed), default=1.0)
    grid = [v.low, v.high, v.origin, v.step, 10.0**v.digits, tolerance]
    return [*grid, v.width, v.unit, v.taper, v.below, v.above, v.between, v.spread]


def _paired(linear: Tensor, ranked: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(linear, ranked)).unsqueeze(1)
