"""Signs that pandas read a file with the wrong separator or header, and the remedy for each."""

import math
import re
from typing import Any

import numpy as np
import pandas as pd

from .infer import DATE, NUMBER

SEPARATORS = ";\t|,"  # the last two occur in ordinary names, so they count only in a lone column
TOP_ROWS = 12  # more lines than a title, some notes, a header and its units take
ENOUGH_ROWS = 30  # below which a row of labels that occur once is no surprise
TOTAL = 2  # times any other cell, which an ordinary last row seldom is
ROUNDED_TOTAL = 1e-3  # the relative error of a total that was summed before its cells were rounded
UNNAMED = re.compile(r"Unnamed: \d+")  # pandas's name for a column with an empty header
SKIPROWS = (
    "read the file with skiprows=, which takes the number of lines above the header, or a list "
    "such as [1] for a line below it"
)
SKIPFOOTER = "drop it or read the file with skipfooter="


def refuse_unsplit_lines(df: pd.DataFrame) -> None:
    """Raise if the frame looks like a file that was read with the wrong separator."""
    for name in df.columns:
        for separator in SEPARATORS if df.shape[1] == 1 else SEPARATORS[:2]:
            if isinstance(name, str) and separator in name and _is_unsplit(df[name], separator):
                raise ValueError(
                    f"column {name!r} looks like several columns in one; read the file with "
                    f"sep={separator!r}, and with decimal=',' if its numbers have commas"
                )


def refuse_stray_lines(df: pd.DataFrame, name: Any, error: ValueError) -> None:
    """Raise a better ``error`` if a column is numbers or dates but for how its file was read."""
    known = df[name].reset_index(drop=True).dropna()
    words = known[known.map(_is_word).astype(bool)]
    if words.empty or 2 * len(words) >= len(known):
        return
    if not "".join(words).strip():
        raise ValueError(
            f"column {name!r} holds numbers or dates, but also cells of only spaces; read the file "
            "with skipinitialspace=True, or with na_values="
        ) from None
    if words.index[0] == len(df) - 1:
        raise ValueError(f"{error}. If the last row is a total or a note, {SKIPFOOTER}") from None
    last = words.index[-1]
    if last >= TOP_ROWS:
        return
    is_data = not all(map(_is_word, df.iloc[last].dropna()))  # then the word marks a missing cell
    if not is_data or _lacks_names(df):
        raise ValueError(
            f"column {name!r} holds numbers or dates, but its first rows hold {words.tolist()}, "
            f"like a title, a header or units; {SKIPROWS}. If such a word marks a missing cell, "
            "use na_values="
        ) from None


def doubt_about_header(df: pd.DataFrame) -> str | None:
    """A warning, if the first rows of a frame that can be fitted are probably not data."""
    if _lacks_names(df):
        return f"most columns have no name, as when a title stands above the header; {SKIPROWS}"
    first = df.head(1).astype(object).iloc[0].dropna()
    if len(df) < ENOUGH_ROWS or first.empty or not all(map(_is_word, first)):
        return None
    repeated = [df[name].astype(str).duplicated(keep=False).to_numpy() for name in first.index]
    all_unique = ~pd.DataFrame(repeated).any().to_numpy()
    if all_unique[0] and not all_unique[TOP_ROWS:].any():
        return (
            f"the first row, {first.tolist()}, shares no label with any other, like a header; if "
            f"it is one, {SKIPROWS}"
        )
    return None


def doubt_about_total(df: pd.DataFrame) -> str | None:
    """A warning, if the last row holds the sum of a column's other cells."""
    for name, series in df.items():
        if series.dtype.kind in "iuf" and len(series) >= ENOUGH_ROWS:
            cells = series.to_numpy(dtype=float, na_value=np.nan)
            others = np.nan_to_num(cells[:-1])
            stands_out = cells[-1] > TOTAL * np.abs(others).max()
            if stands_out and math.isclose(cells[-1], others.sum(), rel_tol=ROUNDED_TOTAL):
                return (
                    f"the last row holds the sum of column {name!r}; if it is a total, {SKIPFOOTER}"
                )
    return None


def _is_unsplit(series: pd.Series, separator: str) -> bool:
    """Where numbers have decimal commas, pandas moves the start of each line into the index."""
    lines = [f"{index} {cell}" for index, cell in series.head(100).items()]
    return 2 * sum(separator in line for line in lines) > len(lines)


def _is_word(cell: Any) -> bool:
    return isinstance(cell, str) and not any(
        kind.fullmatch(cell.strip()) for kind in (NUMBER, DATE)
    )


def _lacks_names(df: pd.DataFrame) -> bool:
    """Whether most columns after the first have no name, not counting empty ones."""
    names = df.columns[df.notna().any().to_numpy()][1:]
    return 2 * sum(bool(UNNAMED.fullmatch(str(name))) for name in names) > len(names)
