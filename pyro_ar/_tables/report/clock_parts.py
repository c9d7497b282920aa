"""The hours and weekdays of a table's times, as further columns to compare."""

import math

import numpy as np

from ..._variables import Real
from ..columns.column import TableColumn
from ..columns.numbers import Numbers
from ..times.column import Times
from ..times.rates import DAY, WEEK

MONDAY = 4 * DAY  # the first of 1970
PARTS = {"hour": (3600, DAY), "weekday": (DAY, WEEK)}  # the seconds in each, and in its cycle
REPEATS = 3  # of a cycle, which later times must span for each part to have about its share


def later_cells(columns: list[TableColumn], x: np.ndarray) -> np.ndarray:
    """The cells (N, D) that are times soon after the training span, which no draw can be."""
    later = np.zeros(x.shape, bool)
    for k, column in enumerate(columns):
        if isinstance(column, Times):
            later[:, k] = column.is_soon(x[:, k])
    return later


def clock_parts(
    columns: list[TableColumn], real: np.ndarray, synthetic: np.ndarray
) -> tuple[list[TableColumn], np.ndarray, np.ndarray]:
    """P further columns, and their cells (N, P) and (M, P) in rows (N, D) and (M, D)."""
    x = np.vstack([real, synthetic])
    parts: list[TableColumn] = []
    cells = [x[:, :0]]
    for k, column in enumerate(columns):
        if not (isinstance(column, Times) and column.is_dated and np.isfinite(real[:, k]).any()):
            continue
        known = ~np.isnan(x[:, k])
        seconds = np.full(len(x), math.nan)
        seconds[known] = column.wall_seconds(column.ticks(x[known, k])) - MONDAY
        later = seconds[: len(real)][column.is_soon(real[:, k])]
        for name, (length, cycle) in PARTS.items():
            own = seconds % cycle // length
            too_short = len(later) and np.ptp(later) < REPEATS * cycle
            if column.seconds < WEEK and np.nanmin(own) < np.nanmax(own) and not too_short:
                parts.append(Numbers(f"{name} of {column.name}", float, Real(), Real(), 0, False))
                cells.append(own[:, None])
    both = np.hstack(cells)
    return parts, both[: len(real)], both[len(real) :]
