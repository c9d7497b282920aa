"""Type inference: the kind of a column from its values, whatever dtype it happens to have."""

import contextlib
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ... import _checks as checks
from ..._variables import Binary, Variable
from ..columns import values
from ..columns.column import TableColumn
from ..columns.labels import MANY, fit_labels
from ..columns.numbers import fit_numbers
from ..times import clocks
from ..times.fitting import fit_times

KINDS = ("binary", "nominal", "integer", "real", "date", "ignore")
MIN_IDENTIFIERS = 20  # labels that occur once; a small table of real labels may have fewer
FEWEST_DAYS = 3  # distinct numbers that spell a date; two are modelled well whatever they mean
ONCE = 0.8  # of an identifier's labels occur once; of long-tailed labels, such as towns, about half
TYPOS = 0.1  # of the cells, below which labels that occur once are taken for typos
NUMBER = re.compile(r"[-+\u2212(]?[$€£]? ?-?[.,]?\d[\d.,' \xa0\u202f]*([eE][-+]?\d+)? ?[%$€£)-]?")
DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([ T]\d\d?:\d\d.*)?")
NAMED_MONTH = re.compile(r"(\d\d?[- ][A-Za-z]{3,9}|[A-Za-z]{3,9} \d\d?),?[- ]\d{4}")


class Ignored(NamedTuple):
    """A column that the model leaves out."""

    name: Any
    dtype: Any
    reason: str | None  # None if the user asked for it
    empty: bool  # whether it had no known cell in training


def infer(
    series: pd.Series, asked: Variable | str | None, weights: np.ndarray | None = None
) -> TableColumn | Ignored:
    """The column for a training series (N,). ``asked`` is its entry in ``types``, if it has one."""
    if asked is not None and not isinstance(asked, Variable):
        checks.choice(f"types[{series.name!r}], unless a variable type,", asked, KINDS)
    if asked == "ignore":
        return _ignored(series, None)
    if asked is None and _are_days_as_digits(series):
        return fit_times(series, weights)
    if asked is None and series.dtype.kind in "iuf" and series.nunique() > 2:
        return fit_numbers(series, None)  # as below, without looking at each value
    index, found = values.distinct(series)
    if not found:
        return _ignored(series, "empty")
    if asked == "date" or (asked is None and _holds_dates(series, found)):
        return fit_times(series, weights)
    _require_plain_values(series.name, found)
    if asked in ("integer", "real") or (isinstance(asked, Variable) and asked.scaled):
        return fit_numbers(series, asked)
    if asked is not None:
        kinds = {"binary": Binary(), "nominal": None}
        return fit_labels(series, asked if isinstance(asked, Variable) else kinds[asked])

    if not isinstance(series.dtype, pd.CategoricalDtype):
        are_labels = set(found) == {0, 1} or (len(found) == 1 and found[0] not in (np.inf, -np.inf))
        if all(map(values.is_number, found)) and not are_labels:
            return fit_numbers(series, None)
        _refuse_numbers_as_text(series.name, found)
    if _is_identifier(np.bincount(index[index >= 0])):
        if isinstance(found[0], str) and NAMED_MONTH.match(found[0].strip()):
            with contextlib.suppress(ValueError):
                return fit_times(series, weights)
        return _ignored(series, "nearly unique, like an identifier or free text")
    return fit_labels(series, None)


def _ignored(series: pd.Series, reason: str | None) -> Ignored:
    """A categorical dtype would carry the identifiers into samples and saved files."""
    declared = isinstance(series.dtype, pd.CategoricalDtype)
    dtype = np.dtype(object) if declared else series.dtype
    return Ignored(series.name, dtype, reason, bool(series.isna().all()))


def _holds_dates(series: pd.Series, found: list[Any]) -> bool:
    if any(isinstance(value, clocks.KINDS) for value in found):
        return True
    if isinstance(series.dtype, pd.CategoricalDtype):
        return False
    dates = sum(isinstance(value, str) and bool(DATE.fullmatch(value.strip())) for value in found)
    return 2 * dates > len(found)


def _are_days_as_digits(series: pd.Series) -> bool:
    """Whether a series holds only whole numbers such as 20240131."""
    if isinstance(series.dtype, pd.CategoricalDtype) or not series.notna().any():
        return False

    def is_day(value: Any) -> bool:
        return isinstance(value, int) and clocks.spells_date(value, clocks.DIGITS_ONLY[8])

    if not is_day(values.plain(series.dropna().iloc[0])):  # as in most columns
        return False
    found = values.distinct(series)[1]
    return len(found) >= FEWEST_DAYS and all(map(is_day, found))


def _is_identifier(counts: np.ndarray) -> bool:
    """Whether most labels occur once, and those are more than a few typos."""
    once = int((counts == 1).sum())
    plenty = once >= TYPOS * counts.sum() or len(counts) > MANY
    return bool(once >= max(MIN_IDENTIFIERS, ONCE * len(counts)) and plenty)


def _require_plain_values(name: Any, found: list[Any]) -> None:
    for value in found:
        if isinstance(value, clocks.KINDS):
            raise ValueError(
                f"column {name!r} holds dates or times, such as {value!r}; leave it out of types, "
                "or convert it to numbers or strings"
            )
        if not isinstance(value, str | int | float | pd.Interval):
            raise ValueError(
                f"column {name!r} holds a {type(value).__name__}, {value!r}; convert it to numbers "
                f"or strings, or pass types={{{name!r}: 'ignore'}}"
            )


def _refuse_numbers_as_text(name: Any, found: list[Any]) -> None:
    text = [value for value in found if isinstance(value, str)]
    other = [value for value in text if not NUMBER.fullmatch(value.strip())]
    numbers = sum(map(values.is_number, found)) + len(text) - len(other)
    if text and numbers > max(len(other), 1):
        unparsed = pd.Series(text)[pd.to_numeric(pd.Series(text), errors="coerce").isna()].tolist()
        example = (other or unparsed or text)[0]
        raise ValueError(
            f"column {name!r} holds numbers as text, such as {example!r}; read it with "
            "na_values=, decimal= or thousands=, or convert it with pd.to_numeric; if they are "
            f"labels, pass types={{{name!r}: 'nominal'}}, and if identifiers, 'ignore'"
        )
