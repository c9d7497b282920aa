"""Columns of dates, times and durations, which the model sees as numbers of ticks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ..._variables import Real
from ..._variables.quantised import infer_quantised
from ..columns import values
from ..columns.column import ColumnDistribution
from ..columns.numbers import Numbers, has_outliers
from .calendars import Calendar
from .clocks import CLOCKS, SECOND, Clock, Moments, clock_for, counts_of

EXACT = 2**45  # ticks, up to which float64 keeps eight bits for a fraction of one


@dataclass(frozen=True)
class Times(Numbers):
    """The module sees how many ticks, such as days, have passed since 1970 or since zero.

    Where ticks are too many for a float, they count from the earliest training cell. Where the
    column ``skips``, only those that its calendar leaves open count, as business days do.
    """

    clock: Clock
    origin: int  # the clock's count at tick 0
    tick: int  # the clock's counts in a tick
    calendar: Calendar | None = None
    skips: bool = False  # whether only the calendar's open ticks are counted

    @property
    def is_numeric(self) -> bool:
        return False

    def numbers(self, series: pd.Series) -> np.ndarray:
        index, found = values.distinct(series)
        counts = counts_of(self.name, self.clock, found)
        ticks = np.array([(count - self.origin) / self.tick for count in counts])
        if self.calendar and self.skips:
            ticks = self.calendar.to_open_time(ticks)
        return np.append(ticks, math.nan)[index]

    def objects(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        distinct, index = np.unique(x, return_inverse=True)
        if self.calendar and self.skips:
            distinct = self.calendar.from_open_time(distinct)
        cells = (self.clock.value(self._count(ticks)) for ticks in distinct.tolist())
        return np.fromiter(cells, object)[index]

    def summary(self, marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
        frame = super().summary(marginal, levels)
        share = self.calendar.open_share if self.calendar and self.skips else 1
        lengths = [self.clock.length(ticks * self.tick / share) for ticks in frame["std"]]
        moments = {name: self.decode(frame[name].round().to_numpy()) for name in frame}
        return pd.DataFrame(moments | {"std": lengths})

    def dump(self) -> dict[str, Any]:
        calendar = self.calendar and self.calendar.dump()
        return super().dump() | {"clock": self.clock.dump(), "calendar": calendar}

    @classmethod
    def load(cls, **data: Any) -> Self:
        clock = dict(data.pop("clock"))
        calendar = data.pop("calendar")
        kind = CLOCKS[clock.pop("kind")]
        return cls(**data, clock=kind(**clock), calendar=calendar and Calendar(**calendar))

    def on_calendar(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of some ticks that skip nothing is open, and whether it is a stray."""
        seconds = self.clock.wall_seconds(float(self.origin) + x.ravel() * self.tick)
        assert self.calendar and seconds is not None
        seconds = seconds.reshape(x.shape)
        return self.calendar.is_open(seconds), np.isin(seconds, self.calendar.strays)

    def in_open_time(self, series: pd.Series) -> Self | None:
        """The column for a training series with its closed times skipped, if every cell allows it.

        A closed time becomes a fraction of a tick, for which a float has room only if ticks are
        seconds or longer. Months and periods are not evenly spaced in seconds.
        """
        clock, calendar = self.clock, self.calendar
        if not (calendar and isinstance(clock, Moments) and clock.months is None):
            return None
        ticks = self.numbers(series.dropna())
        seconds = clock.wall_seconds(float(self.origin) + ticks * self.tick)
        if self.tick < SECOND or (not clock.local and clock.is_ambiguous(seconds)):
            return None
        known = calendar.to_open_time(seconds // calendar.step)
        return replace(
            self,
            variable=infer_quantised(known),
            has_outliers=has_outliers(known),
            clock=replace(clock, local=True),
            origin=int(seconds[0]) % calendar.step * SECOND + self.origin % SECOND,
            tick=calendar.step * SECOND,
            skips=True,
        )

    def _count(self, ticks: float) -> int:
        whole = math.floor(ticks)
        grain = 1000 if self.tick > 1000 else 1  # finer parts of a long tick are rounding error
        grain = SECOND if self.skips else grain
        return self.origin + whole * self.tick + round((ticks - whole) * self.tick / grain) * grain


def fit_times(series: pd.Series) -> Times:
    """The column for a training series, with the coarsest tick that its cells allow."""
    index, found = values.distinct(series)
    clock = clock_for(series.name, found)
    counts = counts_of(series.name, clock, found)
    origin = min(counts)
    divisor = math.gcd(*(count - origin for count in counts))
    tick = next(tick for tick in clock.ticks if divisor % tick == 0)
    if max(map(abs, counts)) < EXACT * tick:
        origin %= tick
    known = np.array([(count - origin) / tick for count in counts])[index[index >= 0]]
    declared = isinstance(series.dtype, pd.CategoricalDtype)  # which no new date would fit
    seconds = clock.wall_seconds(float(origin) + known * tick)
    return Times(
        name=series.name,
        dtype=series.dtype.categories.dtype if declared else series.dtype,
        type=Real(),
        variable=infer_quantised(known),
        seen=len(known),
        has_outliers=has_outliers(known),
        clock=clock,
        origin=origin,
        tick=tick,
        calendar=None if seconds is None else Calendar.fit(seconds),
    )
