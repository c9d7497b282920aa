"""What every training row kept, but the model keeps only nearly: orders, and some opening times.

A drawn row that breaks one is drawn again. Where that is hopeless, and in an imputed row, the cells
move to the nearest values that keep it.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from ..._variables import Noise
from ..columns.column import TableColumn
from ..reading.layout import Layout
from ..reading.orders import ColumnOrder
from ..times.column import Times
from .questions import Question

Draw: TypeAlias = Callable[[Question, int, Noise], np.ndarray]  # complete rows (S, R, D)

RAREST = 0.05  # the least share of draws that must keep the rules, for drawing again to pay
FEWEST_DRAWS = 256  # in a round, since fewer take as long and measure no share


@dataclass(frozen=True)
class RowRules:
    """A table's rules, for rows (..., D) in which each cell is encoded by itself."""

    columns: dict[int, TableColumn]  # those that a rule speaks of
    orders: list[ColumnOrder]

    @classmethod
    def of(cls, layout: Layout, forced: Collection[int] = ()) -> Self:
        """Without those of ``forced`` columns: an intervention must not move its causes."""
        orders = [order for order in layout.orders if not set(order) & set(forced)]
        closing = [k for k, c in enumerate(layout.columns) if isinstance(c, Times) and c.opening]
        used = {k for order in orders for k in order} | set(closing) - set(forced)
        return cls({k: layout.columns[k] for k in sorted(used)}, orders)

    def drawn(self, draw: Draw, question: Question, count: int, noise: Noise) -> np.ndarray:
        """Rows (count, N, D) that keep the rules, unless their given cells break them."""
        x = draw(question, count, noise)
        if not self.columns:
            return x
        unknown = np.isnan(question.known)
        broken = self._broken(x, unknown)
        has_marker = self._has_marker(x)
        while len(rows := np.flatnonzero(broken.any(0))):
            size = max(broken.sum(0).max(), FEWEST_DRAWS // len(rows))
            fresh = draw(replace(question, models=None).select(rows), int(size), noise)
            kept = ~self._broken(fresh, unknown[rows])
            before = broken.sum()
            for marked in (False, True):  # like for like, lest a marker gain by never being closed
                places = broken[:, rows] & (has_marker[:, rows] == marked)
                spare = kept & (self._has_marker(fresh) == marked)
                places &= places.cumsum(0) <= spare.sum(0)
                spare &= spare.cumsum(0) <= places.sum(0)
                row, place = places.T.nonzero()
                x[place, rows[row]] = fresh.swapaxes(0, 1)[spare.T]
                broken[place, rows[row]] = False
            if kept.mean() < RAREST or broken.sum() == before:
                break
        x[broken] = self.mended(x[broken], np.broadcast_to(~question.stated, x.shape)[broken])
        return x

    def mended(self, x: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Rows (N, D), with their ``free`` cells (N, D) moved as little as the rules ask."""
        x = x.copy()
        for k, column in self._times.items():
            rows = free[:, k] & column.is_closed(x[:, k])
            x[rows, k] = column.opened(x[rows, k])

        magnitudes = self._magnitudes(x)

        def move(k: int, bounds: np.ndarray, side: int) -> None:
            if (rows := free[:, k] & (side * magnitudes[k] < side * bounds)).any():
                x[rows, k] = self.columns[k].reaching(bounds[rows], side)
                magnitudes[k][rows] = self.columns[k].magnitudes(x[rows, k])

        ceilings = {k: np.where(free[:, k], math.inf, own) for k, own in magnitudes.items()}
        for lower, upper in reversed(self.orders):
            ceilings[lower] = np.minimum(ceilings[lower], ceilings[upper])
            move(lower, ceilings[lower], -1)
        for lower, upper in self.orders:
            move(upper, magnitudes[lower], 1)
        return x

    @property
    def _times(self) -> dict[int, Times]:
        return {k: column for k, column in self.columns.items() if isinstance(column, Times)}

    def _magnitudes(self, x: np.ndarray) -> dict[int, np.ndarray]:
        return {k: column.magnitudes(x[:, k].copy()) for k, column in self.columns.items()}

    def _broken(self, x: np.ndarray, unknown: np.ndarray) -> np.ndarray:
        """The draws (S, R) that break a rule in a cell that was ``unknown`` (R, D)."""
        rows = x.reshape(-1, x.shape[-1])
        magnitudes = self._magnitudes(rows)
        broken = np.zeros(x.shape[:-1], bool)
        for lower, upper in self.orders:
            above = (magnitudes[lower] > magnitudes[upper]).reshape(broken.shape)
            broken |= above & (unknown[:, lower] | unknown[:, upper])
        for k, column in self._times.items():
            broken |= column.is_closed(rows[:, k]).reshape(broken.shape) & unknown[:, k]
        return broken

    def _has_marker(self, x: np.ndarray) -> np.ndarray:
        found = np.zeros(x.shape[:-1], bool)
        for k, column in self._times.items():
            found |= column.is_marker(x[..., k])
        return found
