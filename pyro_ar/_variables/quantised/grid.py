"""The values that a table's numeric columns can take, and the bin that each stands for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

ROUNDING = 2.0**-22  # the relative error of a number that has been through float32
DUST = 1e-6  # of the last digit: the most that arithmetic leaves, as in 0.1 + 0.2 - 0.3
SLACK = 0.02  # of a step, beyond which no error passes for rounding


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
    listed: Tensor  # 1 if the values are listed, or 0
    tolerance: Tensor  # within which a number is a listed value
    values: Tensor  # (C, V), ascending, and then infinite
    edges: Tensor  # (C, V + 1), of their bins, likewise

    @property
    def rounded(self) -> Tensor:
        return (self.step > 0) | (self.listed > 0)

    def nearest(self, x: Tensor) -> Tensor:
        """The value that is closest to each number."""
        x = x.clamp(self.low, self.high)
        stepped = self.step > 0
        steps = ((x.detach() - self.origin) / self.step).round()
        written = ((self.origin + steps * self.step) * self.power).round() / self.power
        x = (written + 0.0).where(stepped, x)  # never -0.0
        return at(self.values, self._index(x)).where(self.listed > 0, x) if self._lists else x

    def meant(self, x: Tensor) -> Tensor:
        """The value that each number is but for float32's rounding error, or else NaN."""
        nearest = self.nearest(x)
        allowed = self.tolerance.where(self.listed > 0, SLACK * self.step)
        error = ROUNDING * x.abs() + ROUNDING * allowed
        return nearest.where((x - nearest).abs() <= error.minimum(allowed), math.nan)

    def moved(self, values: Tensor, steps: Tensor) -> Tensor:
        """The values so many places further on, stopping at the ends."""
        moved = self.nearest(values + steps * self.step)
        if not self._lists:
            return moved
        index = (self._index(values) + steps).clamp(0, self.values.shape[-1] - 1)
        return at(self.values, index).minimum(self.high).where(self.listed > 0, moved)

    def numbered(self, places: Tensor) -> Tensor:
        """The values of one column that lie so many places above its lowest."""
        return self.moved(self.low.expand(places.shape), places)

    def bins(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest number that round to each value."""
        start = values - self.step / 2
        end = values + self.step / 2
        if not self._lists:
            return start, end
        index = self._index(values)
        start = at(self.edges, index).where(self.listed > 0, start)
        end = at(self.edges, index + 1).where(self.listed > 0, end)
        return start, end

    def strays(self, x: Tensor, nearest: Tensor) -> Tensor:
        """Whether a number within the range is something other than a value with extra digits."""
        fraction = ((x - x.round()).abs() > DUST) & (self.step > 0) & (self.power == 1)
        return ((x - nearest).abs() > self.tolerance).where(self.listed > 0, fraction)

    def within(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first and the last value in an inclusive range, and where it holds none."""
        first = self.nearest(low)
        first = self.moved(first, (first < low).long())
        last = self.nearest(high)
        last = self.moved(last, -(last > high).long())
        return first, last, (first < low) | (last > high) | (first > last)

    @property
    def _lists(self) -> bool:
        return self.values.shape[-1] > 0

    def _index(self, x: Tensor) -> Tensor:
        return search(self.edges[:, 1:-1], x)


def edges_between(values: Sequence[float]) -> np.ndarray:
    """The edges (V + 1,) of the bins of ascending values, which meet half way between them."""
    gaps = np.diff(values) if len(values) > 1 else np.ones(1)
    starts = np.array(values) - np.append(gaps[0], gaps)[: len(values)] / 2
    return np.append(starts, values[-1] + gaps[-1] / 2)


def search(table: Tensor, x: Tensor, right: bool = False) -> Tensor:
    """Where each number (..., C) falls in its column's ascending row of a table (C, K)."""
    by_column = x.detach().reshape(-1, len(table)).T.contiguous()
    return torch.searchsorted(table.contiguous(), by_column, right=right).T.reshape(x.shape)


def at(table: Tensor, index: Tensor) -> Tensor:
    """The entries (..., C) of each column's row of a table (C, K)."""
    return table.T.gather(0, index.reshape(-1, len(table))).reshape(index.shape)


def stacked(rows: Sequence[Sequence[float]], fill: float = math.nan) -> np.ndarray:
    """Rows of any lengths as a table (C, K)."""
    table = np.full((len(rows), max(map(len, rows))), fill)
    for own, row in zip(table, rows, strict=True):
        own[: len(row)] = row
    return table
