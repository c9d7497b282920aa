"""Orders between columns, such as ``low <= high``, that every training row keeps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..columns.column import TableColumn

FALSE_ALARM = 0.01  # the chance that independent columns get any order
STAGES = (64, 1024)  # rows, after each of which most pairs are out


class ColumnOrder(NamedTuple):
    """The positions of two columns, of which the first is never above the second."""

    lower: int
    upper: int


def find_orders(columns: Sequence[TableColumn], x: np.ndarray) -> list[ColumnOrder]:
    """Those in training rows (N, D), from the lowest up, less those that others imply.

    Columns whose ranges do not overlap have none, since no draw could break it.
    """
    numbers = {k: column for k, column in enumerate(columns) if column.axis is not None}
    if len(numbers) < 2:
        return []
    positions = list(numbers)
    cells = np.stack([column.magnitudes(x[:, k]) for k, column in numbers.items()])
    stages = np.split(cells[:, np.random.default_rng(0).permutation(len(x))], STAGES, -1)
    axes = [column.axis for column in numbers.values()]
    kinds = np.array([axes.index(axis) for axis in axes])
    lowest, highest = np.nanmin(cells, -1), np.nanmax(cells, -1)
    evidence = math.log(len(cells) * (len(cells) - 1) / FALSE_ALARM)

    holds = np.zeros((len(cells), len(cells)), bool)
    for a in range(len(cells)):
        others = np.flatnonzero((kinds == kinds[a]) & (lowest < highest[a]))
        for stage in stages:
            others = others[~(stage[a] > stage[others]).any(-1)]
        for b in others[others != a]:
            holds[a, b] = _evidence(cells[a], cells[b]) > evidence

    one_way = (holds & ~holds.T).astype(np.float32)
    pairs = np.argwhere(holds & (one_way @ one_way == 0))
    level = np.nanmedian(cells, -1)
    pairs = pairs[np.lexsort((level[pairs[:, 1]], level[pairs[:, 0]]))]
    return [ColumnOrder(positions[a], positions[b]) for a, b in pairs.tolist()]


def _evidence(lower: np.ndarray, upper: np.ndarray) -> float:
    """Minus the log of the chance that no row (N,) breaks the order, were the cells shuffled."""
    both = ~np.isnan(lower + upper)
    if not both.any():
        return 0.0
    broken = np.searchsorted(np.sort(upper[both]), lower[both]).mean() / both.sum()
    return -both.sum() * math.log1p(-broken)
