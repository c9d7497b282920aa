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

from ..._variables.scales import is_outlier
from ..columns.column import Reading, TableColumn
from .clocks import HOUR
from .column import Times
from .fitting import with_calendar, with_type

FEWEST_STEPS = 4  # in a tick, so that a cell can step aside from a marker and stay in its tick
MAX_ROWS = 2000  # which measure a scatter to a few percent
LOOSER = 1.1  # times the scatter of the time between two columns, from which they are tied
CLOSE = 0.5  # of either column's own scatter, below which that of the time between them must be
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
        if places is None:
            return self._following(x, x, np.full(x.shape, 0.5))[0]
        own = [c.dequantised(*pair) for c, *pair in zip(self.columns, x.T, places.T, strict=True)]
        return self._following(x, np.stack(own, -1), places)[0]

    def read(self, x: np.ndarray) -> Reading:
        """The cells for scoring."""
        own = [column.stand_ins(cells) for column, cells in zip(self.columns, x.T, strict=True)]
        shown, widths = self._following(x, np.stack(own, -1), np.full(x.shape, 0.5))
        readings = [
            column.weighed(shown[:, k], widths[:, k]) for k, column in enumerate(self.columns)
        ]
        return Reading(*(np.stack(parts, -1) for parts in zip(*readings, strict=True)))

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
        base, _ = self._base(x[:1], np.zeros(x[:1].shape, bool))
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

    def _base(self, x: np.ndarray, preferred: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's first cell (N, 1) that is a true time, and the others that are (N, G)."""
        is_time = self._is_time(x)
        base = (is_time * (1 + preferred)).argmax(-1)[:, None]
        return base, is_time & (np.arange(len(self.columns)) != base)

    def _following(
        self, x: np.ndarray, own: np.ndarray, places: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What the module sees, given what it would see of each alone, and each tick's steps."""
        base, follows = self._base(x, np.zeros(x.shape, bool))
        counts = self._counts(x)
        elapsed = counts - _at(counts, base)
        # Times that are equal to the minute are a copy, for which the module has a point mass.
        widths = np.where((elapsed == 0) & (self._ticks < HOUR), 1, self.slope * self._ticks)
        steps = (_at(own, base) + self.slope * elapsed + (places - 0.5) * (widths - 1)).round()
        steps += self._is_marker(steps)
        pairs = zip(self.columns, x.T, strict=True)
        alone = np.stack([column.widths(column.ticks(cells)) for column, cells in pairs], -1)
        return np.where(follows, steps, own), np.where(follows & (alone > 0), widths, alone)


def find_ties(columns: Sequence[TableColumn], x: np.ndarray) -> list[Tie]:
    """The groups of times in training rows (N, D) that their calendars would loosen."""
    times = {k: c for k, c in enumerate(columns) if isinstance(c, Times) and c.clock.is_even}
    rows = x[np.random.default_rng(0).permutation(len(x))[:MAX_ROWS]]
    numbers = rows[:, [c.variable.scaled and k not in times for k, c in enumerate(columns)]]
    groups = {k: {k} for k in times}
    for pair in itertools.combinations(times, 2):
        first, second = (times[k] for k in pair)
        can_bend = first.axis == second.axis and (first.calendar or second.calendar)
        if can_bend and _is_loosened([first, second], rows[:, pair], numbers):
            joined = groups[pair[0]] | groups[pair[1]]
            groups |= dict.fromkeys(joined, joined)
    distinct = {tuple(sorted(group)) for group in groups.values() if len(group) > 1}
    return [_fit_tie({k: times[k] for k in group}, x) for group in sorted(distinct)]


def _is_loosened(pair: list[Times], x: np.ndarray, numbers: np.ndarray) -> bool:
    """Whether the time between two columns (N, 2), or what numbers leave of it, would blur."""
    both = list(zip(pair, x.T, strict=True))
    plain = np.stack([column.ticks(cells) * column.seconds for column, cells in both])
    warped = np.stack([cells / column.slope * column.seconds for column, cells in both])
    used = ~np.isnan(x).any(-1)
    for own in plain if used.any() else ():
        distinct = np.unique(own[used])
        used &= ~np.isin(own, distinct[is_outlier(torch.from_numpy(distinct)).numpy()])
    if used.sum() < ROWS_PER_TERM:
        return False
    between = np.stack([np.diff(own[:, used], axis=0)[0] for own in (plain, warped)], -1)
    if _scatter(between)[0] > CLOSE * _scatter(plain[:, used].T).min():
        return False
    inputs = numbers[used]
    inputs = np.nan_to_num(inputs - np.ma.masked_invalid(inputs).mean(0).filled(0))
    centred = between - between.mean(0)
    scatters = [_scatter(centred)]
    if 0 < ROWS_PER_TERM * inputs.shape[1] <= len(inputs):
        scatters.append(
            _scatter(centred - inputs @ np.linalg.lstsq(inputs, centred, rcond=None)[0])
        )
    return any(after > LOOSER * before for before, after in scatters)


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
