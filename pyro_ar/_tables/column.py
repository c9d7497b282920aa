"""One column of a table: its variable type, and how its cells become numbers and back."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from .._variables import Variable
from . import values


@dataclass(frozen=True)
class Column:
    name: Any
    variable: Variable
    dtype: Any  # as it was in training
    labels: list[Any] | None  # the value of each code; None for a numeric column

    def encode(self, series: pd.Series) -> np.ndarray:
        """The cells as float64 (N,), with NaN where they are missing."""
        codes, found = values.distinct(series)
        numbers = self._codes(found) if self.labels is not None else self._numbers(found)
        return np.append(numbers, math.nan)[codes]

    def decode(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        """Numbers (N,) as objects that fit ``dtype``, with None for NaN."""
        cells, known = np.full(len(x), None), ~np.isnan(x)
        if self.labels is not None:
            cells[known] = np.fromiter(self.labels, object)[x[known].astype(int)]
        elif (limits := values.limits(dtype)) or self.variable.discrete:
            cells[known] = [int(n) for n in x[known].round().clip(*limits or (-math.inf, math.inf))]
        else:
            cells[known] = x[known].tolist()
        return cells

    def fill(self, series: pd.Series, x: np.ndarray) -> pd.Series:
        """The series, on a fresh index, with its missing cells taken from ``x`` (N,)."""
        cells = series.to_numpy(dtype=object, copy=True)
        if not (missing := pd.isna(cells)).any():
            return series.reset_index(drop=True)
        # The dtype of an empty column is an accident, unless it can hold what the column means.
        numeric = self.labels is None or all(map(values.is_number, self.labels))
        holds = (
            pd.api.types.is_float_dtype(series.dtype)
            if numeric
            else isinstance(series.dtype, type(self.dtype)) and series.dtype == self.dtype
        )
        dtype = series.dtype if holds or not missing.all() else self.dtype
        cells[missing] = self.decode(x[missing], dtype)
        return values.to_dtype(cells, dtype)

    def _codes(self, found: list[Any]) -> list[float]:
        code = {label: float(k) for k, label in enumerate(self.labels or ())}
        for value in found:
            if value not in code:
                known = ", ".join(map(repr, list(code)[:8])) + ", ..." * (len(code) > 8)
                raise ValueError(
                    f"column {self.name!r} has the unseen label {value!r}, where fit saw {known}; "
                    "correct it, set it to NaN, or refit with it among the categories of a "
                    "categorical dtype or with types="
                )
        return [code[value] for value in found]

    def _numbers(self, found: list[Any]) -> np.ndarray:
        for value in found:
            if not values.is_number(value):
                raise ValueError(
                    f"column {self.name!r} is numeric but holds {value!r}; convert text with "
                    "pd.to_numeric, and write missing cells as NaN"
                )
        numbers = np.array(found, dtype=float)
        if not (valid := self.variable.contains(torch.from_numpy(numbers)).numpy()).all():
            raise ValueError(
                f"column {self.name!r} holds {numbers[~valid][0]:.15g}, expected "
                f"{self.variable.expects()}; correct it, set it to NaN, or fit with a wider type "
                "in types="
            )
        return numbers

    def dump(self) -> dict[str, Any]:
        labels = (
            None if self.labels is None else [values.dump_label(label) for label in self.labels]
        )
        return {"name": self.name, "dtype": values.dump_dtype(self.dtype), "labels": labels}

    @classmethod
    def load(cls, data: dict[str, Any], variable: Variable) -> Self:
        labels = (
            None
            if data["labels"] is None
            else [values.load_label(label) for label in data["labels"]]
        )
        if len(labels or ()) != (0 if variable.scaled else variable.states):
            raise ValueError(
                f"the labels of column {data['name']!r} do not match its type, {variable}"
            )
        return cls(data["name"], variable, values.load_dtype(data["dtype"]), labels)
