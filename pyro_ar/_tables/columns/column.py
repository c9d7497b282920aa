"""What every kind of column offers: its types, and its cells as numbers and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from torch import Tensor

from ..._variables import Variable
from . import values
from .plain_data import dump_dtype


class Reading(NamedTuple):
    """Cells, some perhaps unlike any in training, as the model can score them."""

    x: np.ndarray  # with the end of the range for a number beyond it, and NaN for a new label
    penalty: np.ndarray  # of the same shape, to add to the score; 0 unless the cell was replaced


class Limits(NamedTuple):
    """What a question says of a cell: an inclusive range, or some allowed values."""

    low: float = math.nan
    high: float = math.nan
    allowed: list[float] | None = None


class ColumnDistribution(Protocol):
    """One column's distribution in each of N rows."""

    def probs(self) -> Tensor:
        """Of each code (N, K)."""

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance (N,)."""

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(N, Q)."""


@dataclass(frozen=True)
class TableColumn(ABC):
    """One column of a fitted table. A saved file holds a subclass's name and fields."""

    name: Any
    dtype: Any  # as it was in training
    type: Variable  # as ``types_`` shows it
    variable: Variable  # as the module has it, which may be finer
    seen: int  # known cells in training

    @abstractmethod
    def encode(self, series: pd.Series) -> np.ndarray:
        """The cells as float64 (N,), with NaN where they are missing. A novel cell may raise."""

    @abstractmethod
    def read(self, series: pd.Series) -> Reading:
        """The cells (N,) for scoring, which takes new labels and numbers beyond the range."""

    @abstractmethod
    def objects(self, x: np.ndarray, dtype: Any) -> Sequence[Any] | np.ndarray:
        """Numbers (N,) without NaN as cells that fit ``dtype``."""

    @abstractmethod
    def between(self, interval: pd.Interval) -> Limits:
        """What it means for a cell to lie in an interval."""

    @abstractmethod
    def guess(self, marginal: ColumnDistribution) -> Tensor:
        """The value (N,) with which to fill each hole."""

    @abstractmethod
    def summary(self, marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
        """The answer to a query, with a row for each of N questions."""

    @property
    def is_numeric(self) -> bool:
        """Whether floats can hold its cells."""
        return False

    @property
    def axis(self) -> Any:
        """The same for two columns whose ``magnitudes`` can be compared. None if it has none."""
        return None

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        """Encoded cells (N,) on their ``axis``."""
        raise NotImplementedError

    def reaching(self, bounds: np.ndarray, side: int) -> np.ndarray:
        """The nearest cells (N,) whose magnitudes are at least (1) or at most (-1) some bounds."""
        raise NotImplementedError

    def meant(self, x: np.ndarray) -> np.ndarray:
        """Encoded cells (N,) without rounding error, for a question that hangs on equality."""
        return x

    def decode(self, x: np.ndarray) -> pd.Series:
        """Numbers (N,) as a series of the training dtype, or the nearest that has missing cells."""
        index, distinct = pd.factorize(x, use_na_sentinel=False)
        cells = np.full(len(distinct), None)
        known = ~np.isnan(distinct)
        cells[known] = self.objects(distinct[known], self.dtype)
        return values.to_dtype(cells, self.dtype).take(index).reset_index(drop=True)

    def fill(self, series: pd.Series, x: np.ndarray) -> pd.Series:
        """The series, on a fresh index, with its missing cells taken from ``x`` (N,)."""
        missing = series.isna().to_numpy()
        if not missing.any():
            return series.reset_index(drop=True)
        dtype = self._filled_dtype(series.dtype, empty=bool(missing.all()))
        cells = series.to_numpy(dtype=object, copy=True)
        cells[missing] = self.objects(x[missing], dtype)
        if self.is_numeric and (digits := values.decimal_digits(cells[~missing])) is not None:
            cells[missing] = [values.to_decimal(cell, digits) for cell in cells[missing]]
        return values.to_dtype(cells, dtype)

    def limits(self, cell: Any) -> Limits | None:
        """What an interval, a list or a set says of this column. None for a plain value."""
        if isinstance(cell, pd.Interval):
            return self.between(cell)
        if not pd.api.types.is_list_like(cell):
            return None
        allowed = self.meant(self.encode(self.series(*cell)))
        if not len(allowed) or np.isnan(allowed).any():
            raise ValueError(
                f"column {self.name!r} was given {cell!r}, expected at least one value, and none "
                "that is missing"
            )
        return Limits(allowed=allowed.tolist())

    def require_point_masses(self) -> None:
        """Refuse to ask for the probability of a single value where none has any."""
        if not self.variable.has_point_masses:
            raise ValueError(
                f"no single value of column {self.name!r} has any probability, since its numbers "
                "are not rounded; give a pd.Interval"
            )

    def series(self, *cells: Any) -> pd.Series:
        """Single values as a series of this column."""
        return pd.Series(cells, dtype=object, name=self.name)

    def dump(self) -> dict[str, Any]:
        """What a saved file holds beside the module's variable."""
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        del data["variable"]
        return data | {"kind": type(self).__name__, "dtype": dump_dtype(self.dtype)}

    @classmethod
    def load(cls, **data: Any) -> Self:
        """From the fields that ``dump`` wrote, with the dtype and the variable put back."""
        return cls(**data)

    def _filled_dtype(self, dtype: Any, empty: bool) -> Any:
        if isinstance(dtype, pd.CategoricalDtype) and isinstance(self.dtype, pd.CategoricalDtype):
            return values.merged_categories(self.dtype, dtype)
        # The dtype of an empty column is an accident, unless it can hold what the column means.
        if empty and not (self.is_numeric and pd.api.types.is_float_dtype(dtype)):
            return self.dtype
        return dtype


def surprise(seen: int) -> float:
    """The log-probability of a value absent from ``seen`` cells, as if half a cell had it."""
    return math.log(0.5 / (seen + 1))
