"""The values that a table's numeric columns can take, and the bin that each stands for."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant

ROUNDING = 2.0**-22  # the relative error of a number that has been through float32
DUST = 1e-6  # of the last digit: the most that arithmetic leaves, as in 0.1 + 0.2 - 0.3
SLACK = 0.02  # of a step, beyond which no error passes for rounding

Flags = Tensor | bool  # (C,), or what holds in every column


class Grid(NamedTuple):
    """The values of C columns: listed ones, whole steps, or every number in a range.

    Its methods take numbers (..., C), or of any shape if there is one column. The fields (C,) then
    have no dimension.
    """

    low: Tensor
    high: Tensor
    origin: Tensor  # one of the values
    step: Tensor  # 0 unless the values are whole steps from the origin
    power: Tensor  # of ten, which makes such a value whole
    tolerance: Tensor  # within which a number is a listed value
    values: Tensor  # (C, V), ascending, and then infinite
    edges: Tensor  # (C, V + 1), of their bins, likewise
    stepped: Flags  # whether the values are whole steps
    listed: Flags
    rounded: Flags  # either of those

    def nearest(self, x: Tensor) -> Tensor:
        """The value that is closest to each number."""
        x = x.clamp(self.low, self.high)
        if self.stepped is not False:
            steps = ((x.detach() - self.origin) / self.step).round()
            written = ((self.origin + steps * self.step) * self.power).round() / self.power
            x = either(self.stepped, written + 0.0, x)  # never -0.0
        if self.listed is not False:
            x = either(self.listed, at(self.values, self._index(x)), x)
        return x

    def meant(self, x: Tensor) -> Tensor:
        """The value that each number is but for float32's rounding error, or else NaN."""
        nearest = self.nearest(x)
        allowed = either(self.listed, self.tolerance, SLACK * self.step)
        error = ROUNDING * x.abs() + ROUNDING * allowed
        return nearest.where((x - nearest).abs() <= error.minimum(allowed), math.nan)

    def moved(self, values: Tensor, steps: Tensor) -> Tensor:
        """The values so many places further on, stopping at the ends."""
        moved = self.nearest(values + steps * self.step)
        if self.listed is False:
            return moved
        index = (self._index(values) + steps).clamp(0, self.values.shape[-1] - 1)
        return either(self.listed, at(self.values, index).minimum(self.high), moved)

    def numbered(self, places: Tensor) -> Tensor:
        """The values of one column that lie so many places above its lowest."""
        if self.listed:
            return at(self.values, places.clamp(0, self.values.shape[-1] - 1))
        return self.nearest(self.low + places * self.step)

    def bins(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest number that round to each value."""
        start = values - self.step / 2
        end = values + self.step / 2
        if self.listed is False:
            return start, end
        index = self._index(values)
        start = either(self.listed, at(self.edges, index), start)
        end = either(self.listed, at(self.edges, index + 1), end)
        return start, end

    def strays(self, x: Tensor, nearest: Tensor) -> Tensor:
        """Whether a number within the range is something other than a value with extra digits."""
        fraction = ((x - x.round()).abs() > DUST) & ((self.power == 1) & self.stepped)
        return either(self.listed, (x - nearest).abs() > self.tolerance, fraction)

    def within(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first and the last value in an inclusive range, and where it holds none."""
        first = self.nearest(low)
        first = self.moved(first, (first < low).long())
        last = self.nearest(high)
        last = self.moved(last, -(last > high).long())
        return first, last, (first < low) | (last > high) | (first > last)

    def _index(self, x: Tensor) -> Tensor:
        return search(self.edges[:, 1:-1], x)


def edges_between(values: Sequence[float]) -> np.ndarray:
    """The edges (V + 1,) of the bins of ascending values, which meet half way between them."""
    gaps = np.diff(values) if len(values) > 1 else np.ones(1)
    starts = np.array(values) - np.append(gaps[0], gaps)[: len(values)] / 2
    return np.append(starts, values[-1] + gaps[-1] / 2)


def flags(values: np.ndarray, like: Tensor) -> Flags:
    """Those (C,) of some columns. If all agree, the work for the other kind can be left out."""
    return bool(values[0]) if (values == values[0]).all() else constant(values, like)


def either(condition: Flags, yes: Tensor, no: Tensor) -> Tensor:
    """``torch.where``, by column."""
    if isinstance(condition, bool):
        return yes if condition else no
    return yes.where(condition, no)


def search(table: Tensor, x: Tensor, right: bool = False) -> Tensor:
    """Where each number (..., C) falls in its column's ascending row of a table (C, K)."""
    table = table.contiguous()
    return _by_column(
        lambda own: torch.searchsorted(table, own, right=right), len(table), x.detach()
    )


def at(table: Tensor, index: Tensor) -> Tensor:
    """The entries (..., C) of each column's row of a table (C, K)."""
    return _by_column(lambda own: table.gather(1, own), len(table), index)


def _by_column(function: Callable[[Tensor], Tensor], columns: int, x: Tensor) -> Tensor:
    """Apply a function of (C, N). Numbers (..., C) that lie column by column are not copied."""
    if columns == 1:
        return function(x.reshape(1, -1).contiguous()).reshape(x.shape)
    x = x.movedim(-1, 0)
    return function(x.reshape(columns, -1).contiguous()).reshape(x.shape).movedim(0, -1)


def stacked(rows: Sequence[Sequence[float] | np.ndarray], fill: float = math.nan) -> np.ndarray:
    """Rows of any lengths as a table (C, K), of whole numbers if ``fill`` is one."""
    table = np.full((len(rows), max(map(len, rows))), fill)
    for own, row in zip(table, rows, strict=True):
        own[: len(row)] = row
    return table
