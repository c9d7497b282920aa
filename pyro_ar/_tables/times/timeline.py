"""A table's columns of times together, between each cell by itself and the module's rows.

The two differ for tied times, and in a row that comes soon after the training span. Such a row is
moved back to a recent time, and the times that are close to each other move together.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..columns.column import Reading
from .column import Times
from .ties import Tie


@dataclass(frozen=True)
class Timeline:
    """Rows (N, D) are ``x`` as each column encodes them, and ``shown`` as the module sees them."""

    columns: dict[int, Times]  # by position
    close: list[list[int]]  # groups of positions, whose times keep near each other in a row
    tied_positions: list[list[int]]  # groups within those

    @functools.cached_property
    def ties(self) -> list[Tie]:
        return [Tie(own, [self.columns[k] for k in own]) for own in self.tied_positions]

    def tied(self, x: np.ndarray) -> np.ndarray:
        shown = x.copy()
        for tie in self.ties:
            shown[:, tie.positions] = tie.tied(x[:, tie.positions])
        return shown

    def untied(self, shown: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
        """The inverse of ``tied``. Any ``known`` times (N, D) stay, and the others follow."""
        x = shown.copy()
        known = np.full(x.shape, math.nan) if known is None else known
        for tie in self.ties:
            x[:, tie.positions] = tie.untied(shown[:, tie.positions], known[:, tie.positions])
        return x

    def dequantised(self, x: np.ndarray) -> np.ndarray:
        """Rows to train on, with each time at a random one of its tick's steps."""
        rng = np.random.default_rng(0)
        shown = x.copy()
        for k, column in self.columns.items():
            shown[:, k] = column.dequantised(x[:, k], rng.random(len(x)))
        for tie in self.ties:
            own = x[:, tie.positions]
            shown[:, tie.positions] = tie.tied(own, rng.random(own.shape))
        return shown

    def lags(self, x: np.ndarray) -> np.ndarray:
        """The steps (N, D) by which each cell is moved back, be it known or not."""
        shown = self.tied(x)
        speeds = {k: column.slope / column.seconds for k, column in self.columns.items()}
        for first, *others in self.tied_positions:  # which must move by just as many steps
            speeds |= dict.fromkeys(others, speeds[first])
        lags = np.zeros(x.shape)
        for k, column in self.columns.items():
            seconds = np.zeros(len(x))
            for other in next((group for group in self.close if k in group), [k]):
                if horizon := self.columns[other].horizon:
                    ahead = (shown[:, other] - horizon.recent) / speeds[other]
                    is_soon = self.columns[other].is_soon(x[:, other])
                    seconds = np.maximum(seconds, np.where(is_soon, ahead, 0))
            lags[:, k] = column.stride * (seconds * speeds[k] / column.stride).round()
        return lags

    def moved(self, shown: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Rows (..., N, D), with each time so many steps (N, D) later, unless it is a marker."""
        moved = shown.copy()
        for k, column in self.columns.items():
            moved[..., k] += steps[:, k] * ~column.is_marker(shown[..., k])
        return moved

    def read(self, df: pd.DataFrame) -> dict[int, Reading]:
        """Each column's cells (N,) for scoring."""
        if not self.columns:
            return {}
        x, widths = np.full((2, len(df), max(self.columns) + 1), math.nan)
        for k, column in self.columns.items():
            ticks = column.ticks_in(df[column.name])
            x[:, k], widths[:, k] = column.steps(ticks), column.widths(ticks)
        for tie in self.ties:
            widths[:, tie.positions] = tie.widths(x[:, tie.positions], widths[:, tie.positions])
        lags = self.lags(x)
        shown = self.moved(self.tied(x), -lags)
        return {
            k: column.weighed(column.settled(shown[:, k], lags[:, k] > 0), widths[:, k])
            for k, column in self.columns.items()
        }
