"""The values that a table's numeric column can take, and the bin that each stands for."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor


class Grid(ABC):
    """Some numbers from ``low`` to ``high``. Its methods work in the dtype of their arguments."""

    low: float
    high: float
    count: float  # of the values; infinite for a continuum

    @abstractmethod
    def nearest(self, x: Tensor) -> Tensor:
        """The value that is closest to each number."""

    @abstractmethod
    def moved(self, values: Tensor, steps: Tensor) -> Tensor:
        """The values so many places further on, stopping at the ends."""

    @abstractmethod
    def bins(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest number that round to each value."""

    @abstractmethod
    def strays(self, x: Tensor, nearest: Tensor) -> Tensor:
        """Whether a number within the range is something other than a value with extra digits."""

    def within(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first and the last value in an inclusive range, and where it holds none."""
        first = self.nearest(low)
        first = self.moved(first, (first < low).long())
        last = self.nearest(high)
        last = self.moved(last, -(last > high).long())
        return first, last, (first < low) | (last > high) | (first > last)


class Continuum(Grid):
    """Every number in the range."""

    count = math.inf

    def __init__(self, low: float, high: float) -> None:
        self.low = low
        self.high = high

    def nearest(self, x: Tensor) -> Tensor:
        return x.clamp(self.low, self.high)

    def moved(self, values: Tensor, steps: Tensor) -> Tensor:
        return values

    def bins(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values, values

    def strays(self, x: Tensor, nearest: Tensor) -> Tensor:
        return torch.zeros_like(x, dtype=torch.bool)


class Steps(Grid):
    """The numbers that are whole steps from ``origin``, written with so many decimal ``digits``."""

    def __init__(self, low: float, high: float, origin: float, step: float, digits: int) -> None:
        self.low = low
        self.high = high
        self.origin = origin
        self.step = step
        self.digits = digits
        self.count = round((high - low) / step) + 1

    def nearest(self, x: Tensor) -> Tensor:
        steps = ((x.clamp(self.low, self.high) - self.origin) / self.step).round()
        return (self.origin + steps * self.step).round(decimals=self.digits) + 0.0  # never -0.0

    def moved(self, values: Tensor, steps: Tensor) -> Tensor:
        return self.nearest(values + steps.to(values.dtype) * self.step)

    def bins(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values - self.step / 2, values + self.step / 2

    def strays(self, x: Tensor, nearest: Tensor) -> Tensor:
        return (x != x.round()) & (self.digits == 0)


class Listed(Grid):
    """A few values at any distances, whose bins meet half way between them."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self.low = values[0]
        self.high = values[-1]
        self.count = len(values)
        gaps = [after - before for before, after in itertools.pairwise(values)] or [1.0]
        self.tolerance = 1e-3 * min(gaps)
        self.edges = [value - gap / 2 for value, gap in zip(values, gaps[:1] + gaps, strict=False)]
        self.edges.append(self.high + gaps[-1] / 2)

    def nearest(self, x: Tensor) -> Tensor:
        return x.new_tensor(self.values)[self._index(x)]

    def moved(self, values: Tensor, steps: Tensor) -> Tensor:
        index = (self._index(values) + steps).clamp(0, len(self.values) - 1)
        return values.new_tensor(self.values)[index]

    def bins(self, values: Tensor) -> tuple[Tensor, Tensor]:
        edges = values.new_tensor(self.edges)
        index = self._index(values)
        return edges[index], edges[index + 1]

    def strays(self, x: Tensor, nearest: Tensor) -> Tensor:
        return (x - nearest).abs() > self.tolerance

    def _index(self, x: Tensor) -> Tensor:
        return torch.bucketize(x.contiguous(), x.new_tensor(self.edges[1:-1]))
