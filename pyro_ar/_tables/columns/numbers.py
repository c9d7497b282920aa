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
from ..._variables.quantised import infer_quantised
from ..._variables.quantised.nearest import drawable, meant, scorable
from . import values
from .column import ColumnDistribution, Limits, Reading, TableColumn, surprise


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
        x = self.numbers(series)
        require_within(self.name, x, self.variable)
        if self.type.discrete:
            require_within(self.name, x, Integer())
        return x

    def read(self, series: pd.Series) -> Reading:
        """A number beyond the range counts as the end of the range."""
        x = torch.from_numpy(self.numbers(series))
        known = ~x.isnan()
        nearest, penalty = scorable(self.variable, x.nan_to_num(), surprise(self.seen))
        return Reading(nearest.where(known, x).numpy(), penalty.where(known, 0).numpy())

    def meant(self, x: np.ndarray) -> np.ndarray:
        return meant(self.variable, torch.from_numpy(x)).numpy()

    def limits(self, cell: Any) -> Limits | None:
        if isinstance(cell, tuple) and len(cell) == 2:
            raise ValueError(
                f"column {self.name!r} was given {cell!r}, which could be a range or two values; "
                "give a pd.Interval or a list"
            )
        return super().limits(cell)

    def objects(self, x: np.ndarray, dtype: Any) -> Sequence[Any] | np.ndarray:
        limits = values.limits(dtype)
        if limits is None and not self.type.discrete:
            return x
        whole = x.round().clip(*limits or (-math.inf, math.inf))
        return np.fromiter(map(int, whole), object)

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
        variable = infer_quantised(known)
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


def require_within(name: Any, x: np.ndarray, variable: Variable) -> None:
    """Raise unless each cell (N,) is missing or in the support of a type."""
    valid = variable.contains(torch.from_numpy(x)).numpy() | np.isnan(x)
    if not valid.all():
        raise ValueError(
            f"column {name!r} holds {x[~valid][0]:.15g}, expected {variable.expects()}; correct "
            "it, set it to NaN, or fit with a wider type in types="
        )
