"""Which columns of times are modelled in open time, as business days are counted.

Skipping the closed stretches gives them no probability at no cost. But it bends a straight line
between columns, such as an end that follows its start by an hour, even at night. Such columns stay
on the ordinary clock, and ``sample`` rejects their closed times.
"""

import numpy as np
import pandas as pd
import torch

from ..._variables.scales import is_outlier
from ..columns.column import TableColumn
from .column import Times

MAX_ROWS = 2000  # which measure the scatter about a line to a few percent
LOOSER = 1.1  # times the scatter on the ordinary clock, above which a line counts as bent
ROWS_PER_TERM = 4  # below which a regression fits noise
ROUNDING = 1e-9  # of a column's spread: the scatter about an exact line


def skip_closed_times(columns: list[TableColumn], df: pd.DataFrame) -> list[TableColumn]:
    """The columns of a training frame, in open time where that bends no line between them."""
    skipping = {
        k: own
        for k, column in enumerate(columns)
        if isinstance(column, Times) and (own := column.in_open_time(df[column.name]))
    }
    if not skipping:
        return columns
    rows = df.iloc[np.random.default_rng(0).permutation(len(df))[:MAX_ROWS]]
    plain = {k: _standardised(c, rows) for k, c in enumerate(columns) if c.variable.scaled}
    skipped = {k: _standardised(column, rows) for k, column in skipping.items()}
    while bent := [k for k in skipped if _is_bent(k, plain, plain | skipped)]:
        skipped = {k: own for k, own in skipped.items() if k not in bent}
    return [skipping[k] if k in skipped else column for k, column in enumerate(columns)]


def _standardised(column: TableColumn, rows: pd.DataFrame) -> np.ndarray:
    """The cells (N,) in standard units, with NaN for holes and for outliers such as 9999-12-31."""
    x = pd.Series(column.encode(rows[column.name]))
    distinct = x.dropna().unique()
    x = x.mask(x.isin(distinct[is_outlier(torch.from_numpy(distinct)).numpy()]))
    return ((x - x.mean()) / x.std()).to_numpy()


def _is_bent(target: int, plain: dict[int, np.ndarray], skipped: dict[int, np.ndarray]) -> bool:
    """Whether one other column, or all together, predict this one less well after skipping."""
    others = [k for k in plain if k != target]
    for inputs in [others, *([k] for k in others)]:
        before = np.stack([plain[k] for k in (target, *inputs)], -1)
        after = np.stack([skipped[k] for k in (target, *inputs)], -1)
        complete = np.isfinite(before + after).all(-1)
        enough = inputs and complete.sum() >= ROWS_PER_TERM * (len(inputs) + 1)
        if enough and _scatter(after[complete]) > LOOSER * _scatter(before[complete]):
            return True
    return False


def _scatter(x: np.ndarray) -> float:
    """The mean residual of the first column of rows (N, K) on the others, over its own spread."""
    centred = x - x.mean(0)
    target, inputs = centred[:, 0], centred[:, 1:]
    residual = target - inputs @ np.linalg.lstsq(inputs, target, rcond=None)[0]
    return float(np.abs(residual).mean() / (np.abs(target).mean() + ROUNDING)) + ROUNDING
