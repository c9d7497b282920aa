"""Times that follow each other closely, such as a start and its end.

Each in its own operational time, an hour between them would be many steps by day and none by night.
So the module sees the first of a row's tied times in operational time, and each other one as that
plus the time between them, at a fixed number of steps a second. Their calendars have that slope on
average, so a time that is the only one known lies about where it would have lain.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from ..._variables.scales import is_outlier
from ..columns.column import TableColumn
from .clocks import HOUR
from .column import Times
from .fitting import with_calendar, with_type

FEWEST_STEPS = 4  # in a tick, so that a cell can step aside from a marker and stay in its tick
MAX_ROWS = 2000  # which measure a scatter to a few percent
LOOSER = 1.1  # times the scatter of the time between two columns, from which they are tied
CLOSE = 0.5  # of either column's own scatter, up to which that of the time between them is small
ROWS_PER_TERM = 4  # below which a regression fits noise


@dataclass(frozen=True)
class Tie:
    """G tied columns. ``x`` (N, G) has each cell in its own operational time, or NaN."""

    positions: list[int]  # in the layout
    columns: list[Times]

    @property
    def slope(self) -> float:
        """The steps in one count of the clocks."""
        return self.columns[0].slope / self.columns[0].tick

    def tied(self, x: np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
        """The cells as the module sees them: in the middle of their ticks, or at ``places``."""
        own = x
        if places is not None:
            cells = zip(self.columns, x.T, places.T, strict=True)
            own = np.stack([column.dequantised(*pair) for column, *pair in cells], -1)
        base, follows = self._base(x)
        elapsed = self._elapsed(x, base)
        within = 0 if places is None else (places - 0.5) * (self._widths(elapsed) - 1)
        steps = (_at(own, base) + self.slope * elapsed + within).round()
        return np.where(follows, steps + self._is_marker(steps), own)

    def widths(self, x: np.ndarray, alone: np.ndarray) -> np.ndarray:
        """The steps in each cell's tick, given those that it has ``alone``: 0 if it is closed."""
        base, follows = self._base(x)
        return np.where(follows & (alone > 0), self._widths(self._elapsed(x, base)), alone)

    def untied(self, shown: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The cells ``x``, with their holes filled from what the module was ``shown`` or drew."""
        known = ~np.isnan(x)
        cells = np.where(known, x, shown)
        ticks, follows = self.ticks(shown, cells, known)
        steps = [
            column.steps(own) for column, own in zip(self.columns, ticks.round().T, strict=True)
        ]
        return np.where(follows & ~known, np.stack(steps, -1), cells)

    def follows(self, x: np.ndarray, place: int) -> np.ndarray:
        """The rows (N,) in which one column is unknown, and another holds a true time."""
        return np.isnan(x[:, place]) & self._is_time(x).any(-1)

    def following(self, x: np.ndarray, place: int, cells: np.ndarray) -> np.ndarray:
        """What the module would see in one unknown column of a row (1, G), for some cells (M,)."""
        base, _ = self._base(x[:1])
        column = self.columns[place]
        counts = self._origins[place] + column.ticks(cells) * column.tick
        steps = _at(x[:1], base)[0] + self.slope * (counts - _at(self._counts(x[:1]), base)[0])
        return np.where(column.is_marker(cells), cells, steps.round())

    def ticks(
        self, shown: np.ndarray, x: np.ndarray, preferred: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ticks that ``shown`` cells mean, and which follow a base: a preferred one if any."""
        base, follows = self._base(x, preferred)
        counts = _at(self._counts(x), base) + (shown - _at(shown, base)) / self.slope
        return (counts - self._origins) / self._ticks, follows

    @property
    def _ticks(self) -> np.ndarray:
        return np.array([column.tick for column in self.columns], float)

    @property
    def _origins(self) -> np.ndarray:
        return np.array([column.origin - self.columns[0].origin for column in self.columns], float)

    def _counts(self, x: np.ndarray) -> np.ndarray:
        ticks = [column.ticks(cells) for column, cells in zip(self.columns, x.T, strict=True)]
        return self._origins + np.stack(ticks, -1) * self._ticks

    def _is_marker(self, x: np.ndarray) -> np.ndarray:
        return np.stack([c.is_marker(own) for c, own in zip(self.columns, x.T, strict=True)], -1)

    def _is_time(self, x: np.ndarray) -> np.ndarray:
        return ~np.isnan(x) & ~self._is_marker(x)

    def _base(
        self, x: np.ndarray, preferred: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first cell (N, 1) that is a true time, and the others that are (N, G)."""
        is_time = self._is_time(x)
        base = (is_time * (1 + preferred)).argmax(-1)[:, None]
        return base, is_time & (np.arange(len(self.columns)) != base)

    def _elapsed(self, x: np.ndarray, base: np.ndarray) -> np.ndarray:
        counts = self._counts(x)
        return counts - _at(counts, base)

    def _widths(self, elapsed: np.ndarray) -> np.ndarray:
        """Times that are equal to the minute are a copy, for which the module has a point mass."""
        return np.where((elapsed == 0) & (self._ticks < HOUR), 1, self.slope * self._ticks)


def find_ties(columns: Sequence[TableColumn], x: np.ndarray) -> tuple[list[list[int]], list[Tie]]:
    """From training rows (N, D): the groups of close times, and the ties within them."""
    times = {k: c for k, c in enumerate(columns) if isinstance(c, Times) and c.is_dated}
    rows = x[np.random.default_rng(0).permutation(len(x))[:MAX_ROWS]]
    numbers = rows[:, [c.variable.scaled and k not in times for k, c in enumerate(columns)]]
    close, loosened = np.zeros((2, len(columns), len(columns)), bool)
    for pair in itertools.combinations(times, 2):
        first, second = (times[k] for k in pair)
        used, plain, warped = _in_seconds([first, second], rows[:, pair])
        if len(plain) < ROWS_PER_TERM:
            continue
        between = np.hstack([np.diff(plain), np.diff(warped)])
        close[pair] = _scatter(between)[0] <= CLOSE * _scatter(plain).min()
        is_even = first.clock.is_even and second.clock.is_even and first.axis == second.axis
        if close[pair] and is_even and (first.calendar or second.calendar):
            loosened[pair] = _is_loosened(between, numbers[used])
    return _groups(close), [_fit_tie({k: times[k] for k in own}, x) for own in _groups(loosened)]


def _groups(linked: np.ndarray) -> list[list[int]]:
    """The columns that some links (D, D) join."""
    _, labels = connected_components(linked, directed=False)
    return [np.flatnonzero(labels == k).tolist() for k in np.flatnonzero(np.bincount(labels) > 1)]


def _in_seconds(pair: list[Times], x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows (N,) of two columns (N, 2) with usual times, and those (M, 2) on both scales."""
    used = ~np.isnan(x).any(-1)
    for cells in x.T:
        if len(distinct := np.unique(cells[used])):
            used &= ~np.isin(cells, distinct[is_outlier(torch.from_numpy(distinct)).numpy()])
    both = list(zip(pair, x[used].T, strict=True))
    plain = [column.ticks(cells) * column.seconds for column, cells in both]
    warped = [cells / column.slope * column.seconds for column, cells in both]
    return used, np.stack(plain, -1), np.stack(warped, -1)


def _is_loosened(between: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether the time between two columns, or what numbers (N, K) leave of it, would blur.

    ``between`` (N, 2) has it on the ordinary clock, and in operational time.
    """
    inputs = np.nan_to_num(numbers - np.ma.masked_invalid(numbers).mean(0).filled(0))
    left = [between - between.mean(0)]
    if 0 < ROWS_PER_TERM * inputs.shape[1] <= len(inputs):
        left.append(left[0] - inputs @ np.linalg.lstsq(inputs, left[0], rcond=None)[0])
    return any(after > LOOSER * before for before, after in map(_scatter, left))


def _scatter(x: np.ndarray) -> np.ndarray:
    """The mean distance (K,) between two rows of (N, K), less the longest tenth."""
    distances = np.sort(np.abs(x - np.roll(x, 1, 0)), 0)
    return distances[: len(x) - len(x) // 10].mean(0)


def _fit_tie(members: dict[int, Times], x: np.ndarray) -> Tie:
    """The columns with calendars of one slope, and first the earliest that has a pattern."""
    positions = sorted(
        members,
        key=lambda k: (not members[k].calendar, np.nanmedian(members[k].magnitudes(x[:, k]))),
    )
    found = [(members[k], members[k].ticks(x[:, k])) for k in positions]
    found = [pair if pair[0].calendar else with_calendar(*pair) for pair in found]
    slope = max(max(column.slope, FEWEST_STEPS) / column.tick for column, _ in found)
    rescaled = [(_with_slope(column, slope), ticks) for column, ticks in found]
    origin = rescaled[0][0].origin
    lags = [
        np.nanmedian(column.steps(ticks) - slope * (column.origin - origin + ticks * column.tick))
        for column, ticks in rescaled
    ]
    columns = [
        _shifted(column, lags[0] - lag) for (column, _), lag in zip(rescaled, lags, strict=True)
    ]
    cells = [column.steps(ticks) for column, (_, ticks) in zip(columns, found, strict=True)]
    tie = Tie(positions, columns)
    own = np.stack(cells, -1)

    def seen_as(k: int, places: np.ndarray) -> np.ndarray:
        return tie.tied(own, np.broadcast_to(places[:, None], own.shape))[:, k]

    fitted = [with_type(c, own[:, k], functools.partial(seen_as, k)) for k, c in enumerate(columns)]
    return Tie(positions, fitted)


def _with_slope(column: Times, slope: float) -> Times:
    assert column.calendar
    scale = column.calendar.scale * slope * column.tick / column.slope
    return replace(column, calendar=replace(column.calendar, scale=scale))


def _shifted(column: Times, steps: float) -> Times:
    """With any closed times as a rule too, since it may follow another time into them."""
    assert column.calendar
    calendar = replace(column.calendar, offset=float(round(steps)))
    closes = any(0 in factors for factors in calendar.rates.values())
    return replace(column, calendar=calendar, opening=calendar if closes else None)


def _at(cells: np.ndarray, base: np.ndarray) -> np.ndarray:
    return np.take_along_axis(cells, base, -1)
