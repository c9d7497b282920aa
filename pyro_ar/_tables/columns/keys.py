"""Columns of whole numbers that name things, such as customers, shops and postcodes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._variables import Integer
from ..._variables.conditional import pooled
from . import values
from .column import ColumnDistribution, Limits, Reading
from .labels import Labels, fit_labels
from .numbers import Numbers, refuse_pair, require_within, summary_of, to_floats


@dataclass(frozen=True)
class Keys(Labels):
    """The module sees labels. To the user they stay numbers, and a new one is a hole."""

    @classmethod
    def of(cls, column: Numbers, series: pd.Series) -> Self:
        """In place of a training series' column of numbers."""
        labels = fit_labels(pd.Series(to_floats(series)), None)
        return cls(
            column.name, column.dtype, column.type, labels.variable, column.seen, labels.labels
        )

    def encode(self, series: pd.Series) -> np.ndarray:
        numbers = to_floats(series)
        require_within(self.name, numbers, Integer())
        codes = self._numbers.get_indexer(numbers)
        return np.where(codes < 0, math.nan, codes)

    def read(self, series: pd.Series) -> Reading:
        return super().read(pd.Series(to_floats(series), name=self.name))

    @property
    def is_lossy(self) -> bool:
        """Whether ``encode`` can lose a cell, as it does a new key."""
        return True

    def as_cells(self, series: pd.Series) -> np.ndarray:
        """The user's cells (N,) as objects of this column, with None for holes."""
        index, found = values.distinct(series)
        return np.array([*found, None], object)[index]

    def limits(self, cell: Any) -> Limits | None:
        """A number that training never showed has no probability."""
        if isinstance(cell, pd.Interval):
            return Limits(allowed=[code for key, code in self.codes.items() if key in cell])
        if not pd.api.types.is_list_like(cell):
            return None
        refuse_pair(self.name, cell)
        if not len(cell) or self.series(*cell).isna().any():
            return super().limits(cell)  # which refuses it
        codes = self.encode(self.series(*cell))
        return Limits(allowed=codes[~np.isnan(codes)].tolist())

    def summary(self, marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
        probs = marginal.probs()
        numbers, order = probs.new_tensor(self.labels).sort()
        return summary_of(Histogram(numbers, probs[:, order]), levels)

    @property
    def axis(self) -> Any:
        return "numbers"

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        codes = np.where(x >= 0, x, -1).astype(int)
        return np.append(self._numbers, math.nan)[codes]

    def reaching(self, bounds: np.ndarray, side: int) -> np.ndarray:
        codes = np.argsort(side * self._numbers)
        places = np.searchsorted(side * self._numbers[codes], side * bounds)
        return codes[places.clip(max=len(codes) - 1)]

    @functools.cached_property
    def _numbers(self) -> pd.Index:
        return pd.Index(self.labels, dtype=float)


class Histogram(NamedTuple):
    """A ``ColumnDistribution`` over a few numbers."""

    numbers: Tensor  # (K,), ascending
    shares: Tensor  # (N, K)

    def probs(self) -> Tensor:
        return self.shares

    def moments(self) -> tuple[Tensor, Tensor]:
        return pooled(self.shares.T, self.numbers[:, None], 0.0)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        cumulative = self.shares.cumsum(-1).contiguous()
        wanted = cumulative[:, -1:] * cumulative.new_tensor(levels).clamp(min=1e-300)
        return self.numbers[torch.searchsorted(cumulative, wanted)]
