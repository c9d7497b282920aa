"""Warnings about a column that can be fitted, but is probably not read as the user meant."""

import re
import unicodedata
from typing import Any

import pandas as pd

from ..._variables import Variable
from ..columns import values
from ..columns.column import TableColumn
from ..columns.labels import Labels
from ..times.clocks import DIGITS_ONLY, Text, spells_date
from ..times.column import Times
from .infer import FEWEST_DAYS

FEW_LABELS = 12  # such as "36 months", which may well be meant as labels
WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?([^\d\s.,-][^\d]*)")
EXACT = 2**53  # up to which float64 holds every whole number
FORMATS = (*DIGITS_ONLY.values(), "%d%m%Y", "%m%d%Y")
DATES = 0.8  # of the distinct numbers, which leaves room for markers such as 0 and 99999999
EXAMINED = 100  # distinct numbers, since other numbers pass for a date one time in eight at most


def doubt_about(column: TableColumn, series: pd.Series, asked: Variable | str | None) -> str | None:
    """A warning, if a column is probably not read as the user meant."""
    if isinstance(column, Labels):
        return _about_labels(column)
    if isinstance(column, Times) and isinstance(column.clock, Text) and column.clock.whole:
        return _about_days(series) if asked is None else None
    if not column.is_numeric or asked == "real":
        return None
    return _about_size(series) or (_about_digits(series) if asked is None else None)


def _about_labels(column: Labels) -> str | None:
    """Twins that differ only in their spelling, or numbers with a unit."""
    texts = [label for label in column.labels if isinstance(label, str)]
    first: dict[str, str] = {}
    for label in texts:
        twin = first.setdefault(unicodedata.normalize("NFKC", label).strip().casefold(), label)
        if twin != label:
            return (
                f"column {column.name!r} has the labels {twin!r} and {label!r}, which differ only "
                "in case, spaces or Unicode form, and are kept apart; to merge them use "
                ".str.normalize('NFKC').str.strip().str.lower()"
            )
    units = {match[1] if (match := WITH_UNIT.fullmatch(label)) else None for label in texts}
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    if len(texts) > FEW_LABELS and len(units) == 1 and None not in units and not declared:
        return (
            f"column {column.name!r} seems to hold numbers with a unit, like {texts[0]!r}, which "
            "are modelled as labels; strip the unit and use pd.to_numeric, or make it categorical"
        )
    return None


def _about_days(series: pd.Series) -> str:
    return (
        f"column {series.name!r} holds whole numbers that look like dates, such as "
        f"{int(series.dropna().iloc[0])}, and is read as dates; give it the type 'date' to silence "
        "this, or 'integer' to undo it"
    )


def _about_digits(series: pd.Series) -> str | None:
    """Whole numbers that look like dates."""
    name = series.name
    found = [values.plain(value) for value in series.dropna().drop_duplicates()[:EXAMINED]]
    if not (pattern := _date_format(found)):
        return None
    remedy = f"pass types={{{name!r}: 'date'}}"
    if pattern not in DIGITS_ONLY.values():
        remedy = f"make it text, padded with zeros, for pd.to_datetime(..., format={pattern!r})"
    return (
        f"column {name!r} holds whole numbers that look like dates, such as {found[0]}, but is "
        f"modelled as numbers; {remedy}, or give it the type 'integer' to silence this"
    )


def _about_size(series: pd.Series) -> str | None:
    """Whole numbers that float64 would round."""
    if series.dtype.kind == "f":
        return None
    known = series.dropna()
    large = known[abs(known.to_numpy(dtype=float)) >= EXACT].tolist()
    if rounded := [value for value in map(values.plain, large) if float(value) != value]:
        return (
            f"column {series.name!r} holds whole numbers such as {rounded[0]}, too large for a "
            "float to tell apart; subtract an offset, or give it the type 'nominal' in types= "
            "for labels, 'ignore' for identifiers or 'real' to accept the rounding"
        )
    return None


def _date_format(found: list[Any]) -> str | None:
    if len(found) < FEWEST_DAYS or not all(isinstance(value, int) for value in found):
        return None
    for pattern in FORMATS:
        if sum(spells_date(value, pattern) for value in found) >= DATES * len(found):
            return pattern
    return None
