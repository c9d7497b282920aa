"""Columns of counts and measurements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._variables import Integer, Real, Variable
from ..._variables.quantised import Quantised, infer_quantised
from ..._variables.quantised.ends import of_one_sign, opened
from ..._variables.quantised.nearest import HUGE, drawable, meant, scorable
from . import values
from .column import ColumnDistribution, Limits, Reading, TableColumn, surprise

FINER_DIGITS = 3  # than a column had in training, up to which a number counts as written by a user


@dataclass(frozen=True)
class Numbers(TableColumn):
    """The module sees the numbers as they are."""

    has_outliers: bool  # whether a few far cells would set the mean

    @property
    def is_numeric(self) -> bool:
        return True

    def numbers(self, series: pd.Series) -> np.ndarray:
        """The cells as float64 (N,), unchecked."""
        return to_floats(series)

    def encode(self, series: pd.Series) -> np.ndarray:
        return self.checked(self.numbers(series))

    def read(self, series: pd.Series) -> Reading:
        return self.scorable(self.numbers(series))

    def checked(self, x: np.ndarray) -> np.ndarray:
        """The ``numbers`` (N,), if the column's type can hold them."""
        if not self._are_ordinary(x):
            require_within(self.name, x, self.variable)
            if self.type.discrete:
                require_within(self.name, x, Integer())
        return x

    def scorable(self, x: np.ndarray) -> Reading:
        """The ``numbers`` (N,), of which one beyond the range counts as the end of the range."""
        if self._are_ordinary(x):
            return Reading(x, np.zeros(len(x)))
        cells = torch.from_numpy(x)
        known = ~cells.isnan()
        nearest, penalty = scorable(self.variable, cells.nan_to_num(), surprise(self.seen))
        return Reading(nearest.where(known, cells).numpy(), penalty.where(known, 0).numpy())

    def decode(self, x: np.ndarray) -> pd.Series:
        if self.is_numeric and values.is_plain(self.dtype):
            if self.dtype.kind == "f":
                return pd.Series(self._rounded(x, self.dtype), dtype=self.dtype)
            if not np.isnan(x).any():
                return pd.Series(self._rounded(x, self.dtype).astype(self.dtype), copy=False)
        return super().decode(x)

    def fill(self, series: pd.Series, x: np.ndarray) -> pd.Series:
        if self.is_numeric and series.dtype == np.float64:
            cells = series.to_numpy()
            return pd.Series(np.where(np.isnan(cells), self._rounded(x, series.dtype), cells))
        return super().fill(series, x)

    def meant(self, x: np.ndarray) -> np.ndarray:
        return meant(self.variable, torch.from_numpy(x)).numpy()

    def limits(self, cell: Any) -> Limits | None:
        refuse_pair(self.name, cell)
        return super().limits(cell)

    def objects(self, x: np.ndarray, dtype: Any) -> Sequence[Any] | np.ndarray:
        if self._is_whole(dtype):
            return np.fromiter(map(int, self._rounded(x, dtype)), object)
        return x

    def between(self, interval: pd.Interval) -> Limits:
        low, high = self.meant(self.numbers(self.series(interval.left, interval.right)))
        if interval.open_left:
            low = math.nextafter(low, math.inf) if math.isfinite(low) else low
        if interval.open_right:
            high = math.nextafter(high, -math.inf) if math.isfinite(high) else high
        if low > high:
            raise ValueError(f"column {self.name!r} was given the empty interval {interval}")
        return Limits(low, high)

    def guess(self, marginal: ColumnDistribution) -> Tensor:
        centre = marginal.quantiles([0.5])[:, 0] if self.has_outliers else marginal.moments()[0]
        return drawable(self.variable, centre)

    def summary(self, marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
        return summary_of(marginal, levels)

    @property
    def axis(self) -> Any:
        return "numbers"

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        return x

    def reaching(self, bounds: np.ndarray, side: int) -> np.ndarray:
        """They are values that the model can draw, unless a bound is beyond its range."""
        cells = side * np.ceil(side * bounds) if self.type.discrete else bounds
        if not isinstance(self.variable, Quantised):
            return cells
        x = torch.from_numpy(cells)
        far = torch.full_like(x, side * math.inf)
        first, last, empty = self.variable.statistics(x).grid.within(x.minimum(far), x.maximum(far))
        return x.where(empty, first if side > 0 else last).numpy()

    def as_written(self, x: np.ndarray) -> np.ndarray:
        """Encoded cells (N,) cut to the precision of data, which an unrounded draw exceeds."""
        assert isinstance(self.variable, Quantised)
        return x.round(self.variable.digits + FINER_DIGITS)

    def _are_ordinary(self, x: np.ndarray) -> bool:
        """Whether each known number is within the range, and whole if the type is. Most are."""
        low, high = self.variable.bounds
        odd = (x < max(low, -HUGE)) | (x > min(high, HUGE))
        return not (odd | (np.floor(x) < x) if self.type.discrete else odd).any()

    def _is_whole(self, dtype: Any) -> bool:
        return self.type.discrete or values.limits(dtype) is not None

    def _rounded(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        """Numbers (N,) as floats that both the column's type and ``dtype`` can hold."""
        if not self._is_whole(dtype):
            return x
        return x.round().clip(*values.limits(dtype) or (-math.inf, math.inf)) + 0.0  # never -0.0


def summary_of(marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
    """The mean, the deviation and some quantiles, with a row for each of N questions."""
    mean, variance = marginal.moments()
    parts = [mean[:, None], variance.sqrt()[:, None]]
    if levels:
        parts.append(marginal.quantiles(levels))
    names = ["mean", "std", *(f"{100 * level:.10g}%" for level in levels)]
    return pd.DataFrame(torch.cat(parts, -1).numpy(force=True), columns=names)


def fit_numbers(series: pd.Series, asked: Variable | str | None) -> Numbers:
    """The column for a training series. ``asked`` is a type, "integer", "real" or None."""
    x = to_floats(series)
    known = x[~np.isnan(x)]
    whole = bool(((known == known.round()) & (np.abs(known) < 2**53)).all())
    if isinstance(asked, Variable):
        shown = asked
    elif asked == "integer" or (asked is None and whole):
        shown = Integer(low=0 if known.min() >= 0 else None)
    else:
        shown = Real()
    require_within(series.name, known, shown)
    variable = shown
    if not isinstance(asked, Variable):
        closed = infer_quantised(known)
        variable = opened(closed, known, of_one_sign(closed))
    elif _only_sets_a_range(asked):
        variable = infer_quantised(known, asked.bounds)
    return Numbers(series.name, series.dtype, shown, variable, len(known), has_outliers(known))


def _only_sets_a_range(asked: Variable) -> bool:
    low, high = asked.bounds
    return not asked.discrete and asked != Real() and asked == Real(low=low, high=high)


def has_outliers(known: np.ndarray) -> bool:
    """Whether a few of the cells (N,) lie so far out that a network's units compress them."""
    return Real().fit_scale(torch.from_numpy(known)).knee < math.inf


def to_floats(series: pd.Series) -> np.ndarray:
    """A series of numbers as float64 (N,), with NaN in the missing cells."""
    if series.dtype.kind in "iuf":
        return series.to_numpy(dtype=float, na_value=math.nan, copy=True)
    index, found = values.distinct(series)
    for value in found:
        if not values.is_number(value):
            raise ValueError(
                f"column {series.name!r} is numeric but holds {value!r}; convert text with "
                "pd.to_numeric, and write missing cells as NaN"
            )
    return np.append(np.array(found, dtype=float), math.nan)[index]


def refuse_pair(name: Any, cell: Any) -> None:
    if isinstance(cell, tuple) and len(cell) == 2:
        raise ValueError(
            f"column {name!r} was given {cell!r}, which could be a range or two values; give a "
            "pd.Interval or a list"
        )


def require_within(name: Any, x: np.ndarray, variable: Variable) -> None:
    """Raise unless each cell (N,) is missing or in the support of a type."""
    valid = variable.contains(torch.from_numpy(x)).numpy() | np.isnan(x)
    if not valid.all():
        raise ValueError(
            f"column {name!r} holds {x[~valid][0]:.15g}, expected {variable.expects()}; correct "
            "it, set it to NaN, or fit with a wider type in types="
        )
