"""Columns of dates, times and durations, which the model sees as numbers of steps."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from ..._variables.quantised import Quantised
from ..._variables.quantised.nearest import drawable
from ..columns import values
from ..columns.column import ColumnDistribution, Limits, Reading, surprise
from ..columns.numbers import Numbers
from .calendars import Calendar, OperationalTime
from .clocks import CLOCKS, SECOND, Clock, counts_of

LEVELS = ((np.arange(16) + 0.5) / 16).tolist()  # at which a distribution is turned into ticks


class Horizon(NamedTuple):
    """The steps soon after the training span, which are moved back to a recent one."""

    start: float
    end: float
    recent: float


@dataclass(frozen=True)
class Times(Numbers):
    """A cell is a number of ticks, such as days, since 1970 or since zero.

    Where ticks are too many for a float, they count from an hour amid the training cells. The
    module sees steps: with a calendar those of operational time, and otherwise the ticks.
    """

    clock: Clock
    origin: int  # the clock's count at tick 0
    tick: int  # the clock's counts in a tick
    calendar: Calendar | None = None
    opening: Calendar | None = None  # whose closed times the module can draw, but no row may have
    horizon: Horizon | None = None

    @property
    def is_numeric(self) -> bool:
        return False

    @property
    def is_dated(self) -> bool:
        """Whether its cells have dates, as durations and times of day have not."""
        return self.clock.seconds is not None

    @property
    def seconds(self) -> float:
        """The length of a tick."""
        return self.tick * (self.clock.seconds or 1 / SECOND)

    @property
    def slope(self) -> float:
        """The steps in a tick, on average."""
        return self._time.slope if self._time else 1.0

    @property
    def stride(self) -> float:
        """The steps from one time that the module can draw to the next, if they are even."""
        return max(self.variable.resolution, 1.0)

    def numbers(self, series: pd.Series) -> np.ndarray:
        return self.steps(self.ticks_in(series))

    def read(self, series: pd.Series) -> Reading:
        """The column by itself. A ``Timeline`` reads it with the others, and after training too."""
        ticks = self.ticks_in(series)
        return self.weighed(self.steps(ticks), self.widths(ticks))

    def ticks_in(self, series: pd.Series) -> np.ndarray:
        """The cells as ticks (N,), with NaN where they are missing."""
        index, found = values.distinct(series)
        return np.append(self._ticks_of(found), math.nan)[index]

    def steps(self, ticks: np.ndarray) -> np.ndarray:
        """Ticks (N,) as the module's numbers."""
        return _of_known(self._time.steps, ticks) if self._time else ticks

    def ticks(self, x: np.ndarray) -> np.ndarray:
        """The inverse of ``steps``."""
        return _of_known(self._time.ticks, x) if self._time else x

    def widths(self, ticks: np.ndarray) -> np.ndarray:
        """How many steps (N,) some ticks take, which is 0 if they are closed."""
        if time := self._time:
            return _of_known(lambda known: time.span(np.floor(known))[1], ticks)
        return np.ones(len(ticks))

    def is_marker(self, x: np.ndarray) -> np.ndarray:
        """Which cells (N,) hold a frequent time, such as 9999-12-31 for "never"."""
        if self.calendar:
            return np.isin(x, self.steps(np.array(self.calendar.markers)))
        return np.isin(x, self.variable.spikes if isinstance(self.variable, Quantised) else ())

    def is_soon(self, x: np.ndarray) -> np.ndarray:
        """Which cells (N,) come soon after the training span."""
        if self.horizon is None:
            return np.zeros(len(x), bool)
        return (self.horizon.start < x) & (x <= self.horizon.end) & ~self.is_marker(x)

    def is_closed(self, x: np.ndarray) -> np.ndarray:
        """Which cells (N,) break the ``opening`` times."""
        if not (time := self._opening):
            return np.zeros(len(x), bool)
        return _of_known(lambda ticks: time.span(ticks.round())[1], self.ticks(x)) == 0

    def opened(self, x: np.ndarray) -> np.ndarray:
        """Cells (N,) without NaN, moved to the nearest of the ``opening`` times."""
        time = self._opening
        return self.steps(time.ticks(time.steps(self.ticks(x)).round())) if time else x

    def wall_seconds(self, ticks: np.ndarray) -> np.ndarray:
        """Ticks (N,) without NaN, in whole seconds since 1970 on the wall clock."""
        return self.clock.wall_seconds(self._counts(ticks))

    def dequantised(self, x: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Cells (N,), each at a place from 0 to 1 among the steps of its tick."""
        if not (time := self._time):
            return x
        known = ~np.isnan(x)
        start, width = time.span(time.ticks(x[known].round()))
        spread = x.copy()
        spread[known] = start + np.minimum(np.floor(places[known] * width), width - 1)
        return spread

    def settled(self, shown: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """Cells (N,), of which the ``moved`` ones within the range take the nearest value."""
        low, high = self.variable.bounds
        rows = moved & (low <= shown) & (shown <= high)
        settled = shown.copy()
        if rows.any():
            settled[rows] = drawable(self.variable, torch.from_numpy(shown[rows])).numpy()
        return settled

    def weighed(self, shown: np.ndarray, widths: np.ndarray) -> Reading:
        """Cells (N,) that the module is ``shown`` as one of so many equally likely steps.

        The module itself scores a closed time with a penalty, if it is shown one as a fraction.
        """
        inside, penalty = self.scorable(shown)
        counts_steps = isinstance(self.variable, Quantised) and self.variable.rounded
        is_noticed = (shown % 1 > 0) & counts_steps
        penalty = penalty + np.where((widths == 0) & ~is_noticed, surprise(self.seen), 0)
        return Reading(inside, penalty + np.log(np.where(widths > 0, widths, 1)))

    def objects(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        distinct, index = np.unique(self.ticks(x), return_inverse=True)
        cells = (self.clock.value(self._count(ticks)) for ticks in distinct.tolist())
        return np.fromiter(cells, object)[index]

    @property
    def is_lossy(self) -> bool:
        """Whether a float may be too short for its ticks, or for a closed time's part of a step."""
        return self.seconds < 60

    def as_cells(self, series: pd.Series) -> np.ndarray:
        """The user's cells (N,) as objects of this column, with None for holes."""
        index, found = values.distinct(series)
        counts = counts_of(self.name, self.clock, found)
        return np.array([*map(self.clock.value, counts), None], object)[index]

    def limits(self, cell: Any) -> Limits | None:
        """A set of times allows every step of each, and those of one time are a range."""
        limits = super().limits(cell)
        if not (self._time and limits and limits.allowed):
            return limits
        if len(limits.allowed) == 1:
            return self._within(*self._ticks_of(list(cell)[:1] * 2))
        starts, widths = self._time.span(np.floor(ticks := self._ticks_of(list(cell))))
        spans = zip(starts, widths * (ticks % 1 == 0), strict=True)
        return Limits(allowed=[start + k for start, width in spans for k in range(int(width))])

    def between(self, interval: pd.Interval) -> Limits:
        if not self._time:
            return super().between(interval)
        low, high = self._ticks_of([interval.left, interval.right])
        if low == high and interval.closed != "both":
            raise ValueError(f"column {self.name!r} was given the empty interval {interval}")
        low = math.floor(low) + 1 if interval.open_left else low
        high = math.ceil(high) - 1 if interval.open_right else high
        return self._within(low, high)

    def magnitudes(self, x: np.ndarray) -> np.ndarray:
        return _of_known(lambda ticks: self.clock.instants(self._counts(ticks)), self.ticks(x))

    @property
    def axis(self) -> Any:
        return self.clock.axis

    def reaching(self, bounds: np.ndarray, side: int) -> np.ndarray:
        ticks = (self.clock.counts_at(bounds) - float(self.origin)) / self.tick
        steps = self.steps(side * np.ceil(side * ticks.round(3)))
        return super().reaching(side * np.ceil(side * steps), side)

    def summary(self, marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
        """Steps are not linear in ticks, so quantiles carry the moments from one to the other."""
        frame = super().summary(marginal, levels)
        mean, deviation = frame["mean"].to_numpy(), frame["std"].to_numpy()
        quantiles = {name: self.ticks(frame[name].to_numpy()) for name in frame.columns[2:]}
        if self._time:
            steps = marginal.quantiles(LEVELS).numpy(force=True)
            ticks = self.ticks(steps.ravel()).reshape(steps.shape)
            varies = np.ptp(steps, axis=-1) > 0
            stretch = np.where(varies, ticks.std(-1) / steps.std(-1).clip(min=1e-9), 1 / self.slope)
            mean = ticks.mean(-1) + stretch * (mean - steps.mean(-1))
            deviation = stretch * deviation
        return self.in_time(pd.DataFrame({"mean": mean, "std": deviation} | quantiles))

    def in_time(self, ticks: pd.DataFrame) -> pd.DataFrame:
        """A ``summary`` in ticks as one in times, with a duration for the deviation."""
        plain = replace(self, calendar=None)
        times = {name: plain.decode(ticks[name].round().to_numpy()) for name in ticks}
        lengths = [self.clock.length(own * self.tick) for own in ticks["std"]]
        return pd.DataFrame(times | {"std": lengths})

    def as_written(self, x: np.ndarray) -> np.ndarray:
        """In whole seconds, or in the column's own finer unit."""
        unit = max(unit for unit in (1, 1000, 10**6, SECOND) if unit <= self.tick)
        parts = self.tick / unit
        return self.steps((self.ticks(x) * parts).round() / parts)

    def dump(self) -> dict[str, Any]:
        calendars = {name: getattr(self, name) for name in ("calendar", "opening")}
        data = {name: own and asdict(own) for name, own in calendars.items()}
        return super().dump() | data | {"clock": self.clock.dump()}

    @classmethod
    def load(cls, **data: Any) -> Self:
        clock = dict(data["clock"])
        data["clock"] = CLOCKS[clock.pop("kind")](**clock)
        for name in ("calendar", "opening"):
            data[name] = data[name] and Calendar(**data[name])
        data["horizon"] = data["horizon"] and Horizon(*data["horizon"])
        return cls(**data)

    @functools.cached_property
    def _time(self) -> OperationalTime | None:
        return OperationalTime(self.calendar, self.wall_seconds) if self.calendar else None

    @functools.cached_property
    def _opening(self) -> OperationalTime | None:
        if self.opening == self.calendar:
            return self._time
        return OperationalTime(self.opening, self.wall_seconds) if self.opening else None

    def _within(self, low: float, high: float) -> Limits:
        """The steps of the whole ticks in an inclusive range, or else a range between two steps."""
        assert self._time
        start, stop = self._time.span(np.array([math.ceil(low), math.floor(high) + 1], float))[0]
        return Limits(start, stop - 1) if start < stop else Limits(start - 0.6, start - 0.4)

    def _ticks_of(self, cells: list[Any]) -> np.ndarray:
        counts = counts_of(self.name, self.clock, cells)
        return np.array([(count - self.origin) / self.tick for count in counts])

    def _counts(self, ticks: np.ndarray) -> np.ndarray:
        return float(self.origin) + ticks * self.tick

    def _count(self, ticks: float) -> int:
        whole = math.floor(ticks)
        grain = 1000 if self.tick > 1000 else 1  # finer parts of a long tick are rounding error
        grain = SECOND if self.calendar and self.tick >= SECOND else grain
        return self.origin + whole * self.tick + round((ticks - whole) * self.tick / grain) * grain


def _of_known(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> np.ndarray:
    """A function of the known cells (N,), with NaN for the others."""
    result = np.full(len(x), math.nan)
    known = ~np.isnan(x)
    if known.any():
        result[known] = function(x[known])
    return result
