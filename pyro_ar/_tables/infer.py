"""Choose a column's type from its values, so that the dtype it happens to have does not matter."""

import datetime
import re
import unicodedata
import warnings
from typing import Any

import numpy as np
import pandas as pd

from .. import _checks as checks
from .._variables import Binary, Integer, Nominal, Real, Variable
from .._variables.variable import MAX_STATES
from . import values
from .column import Column

MAX_LABELS = 100  # unless types= asks for more, up to MAX_STATES
MIN_IDENTIFIERS = 20  # so many labels that never repeat are an identifier
NUMBER = re.compile(r"[-+\u2212(]?[$€£]? ?-?[.,]?\d[\d.,' \xa0]*([eE][-+]?\d+)? ?[%$€£)]?")
DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([ T].*)?")
TIMES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64, pd.Period)


def infer(name: Any, series: pd.Series, asked: Variable | str | None) -> Column:
    """The column for a training series. ``asked`` is its entry in ``types``, if it has one."""
    codes, found = values.distinct(series)
    if not found:
        raise ValueError(f"column {name!r} is empty: every cell is missing; drop it")
    if asked is not None and not isinstance(asked, Variable):
        checks.choice(
            f"types[{name!r}], unless a variable type,",
            asked,
            ("binary", "nominal", "integer", "real"),
        )
    declared = isinstance(series.dtype, pd.CategoricalDtype)
    _refuse_unusable(name, found, guess=asked is None)

    numeric = all(map(values.is_number, found))
    if asked is None and numeric and not declared and len(found) > 1 and set(found) != {0, 1}:
        whole = all(isinstance(value, int) and abs(value) < 2**53 for value in found)
        asked = "integer" if whole else "real"
    if asked == "integer":
        asked = Integer(low=0 if numeric and min(found) >= 0 else None)
    if asked == "real":
        asked = Real()
    if isinstance(asked, Variable) and asked.scaled:
        return Column(name, asked, series.dtype, None)

    labels = [values.plain(label) for label in series.dtype.categories] if declared else found
    _refuse_identifier(name, len(labels), int((codes >= 0).sum()), guess=asked is None)
    _warn_of_near_twins(name, labels)
    asked = Binary() if asked == "binary" else asked
    count = asked.states if isinstance(asked, Variable) else None
    if all(isinstance(label, bool) for label in labels) and count in (None, 2):
        labels = [False, True]
    elif count and numeric and set(labels) <= set(range(count)):
        labels = list(range(count))
    if count and count != len(labels):
        raise ValueError(
            f"types makes column {name!r} {asked}, but it has {len(labels)} labels; use 'nominal' "
            "to count them"
        )
    variable = (
        asked
        if isinstance(asked, Variable)
        else Binary()
        if len(labels) == 2
        else Nominal(len(labels))
    )
    return Column(
        name,
        variable,
        series.dtype,
        sorted(labels, key=lambda v: ("" if values.is_number(v) else type(v).__name__, v)),
    )


def _refuse_unusable(name: Any, found: list[Any], guess: bool) -> None:
    text = [value for value in found if isinstance(value, str)]
    dates = [value for value in text if guess and DATE.fullmatch(value.strip())]
    if any(isinstance(value, TIMES) for value in found) or 2 * len(dates) > len(found):
        raise ValueError(
            f"column {name!r} holds dates or times, such as {(dates or found)[0]!r}; drop it, or "
            "turn it into numbers or labels such as the year or the weekday"
        )
    for value in found:
        if not isinstance(value, str | int | float | pd.Interval):
            raise ValueError(
                f"column {name!r} holds a {type(value).__name__}, {value!r}; convert it to numbers "
                "or strings"
            )
    other = [value for value in text if not NUMBER.fullmatch(value.strip())]
    numbers = sum(map(values.is_number, found)) + len(text) - len(other)
    if guess and text and numbers > max(len(other), 1):
        raise ValueError(
            f"column {name!r} holds numbers as text, such as {(other or text)[0]!r}; read it with "
            "na_values= or decimal=, or convert it with pd.to_numeric; if they are labels, pass "
            f"types={{{name!r}: 'nominal'}}"
        )


def _refuse_identifier(name: Any, labels: int, cells: int, guess: bool) -> None:
    limit = MAX_LABELS if guess else MAX_STATES
    if labels > limit or (guess and labels == cells >= MIN_IDENTIFIERS):
        why = f"more than the limit of {limit:,}" if labels > limit else "and none repeats"
        override = f", or pass types={{{name!r}: 'nominal'}}" if labels <= MAX_STATES else ""
        raise ValueError(
            f"column {name!r} has {labels:,} labels, {why}, like an identifier or free text; "
            f"drop it, or group its rare labels{override}"
        )


def _warn_of_near_twins(name: Any, labels: list[Any]) -> None:
    first: dict[str, str] = {}
    for label in (label for label in labels if isinstance(label, str)):
        twin = first.setdefault(unicodedata.normalize("NFKC", label).strip().casefold(), label)
        if twin != label:
            warnings.warn(
                f"column {name!r} has the labels {twin!r} and {label!r}, which differ only in "
                "case, spaces or Unicode form, and are kept apart; to merge them use "
                ".str.normalize('NFKC').str.strip().str.lower()",
                stacklevel=5,
            )
            return
