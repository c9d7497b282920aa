"""The hours, weekdays, days of the month and seasons in which a column's times fall.

Each cycle is searched for stretches that are nearly empty, with a scan statistic: the likelihood
ratio of Poisson counts over every arc. Those stretches are closed, and the rest is open. Times are
whole seconds since 1970 on the wall clock.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

DAY = 86_400
HALF_HOUR = 1800  # opening hours seldom change at a finer time
GREGORIAN_DAYS = 146_097  # 400 years, after which weekdays and dates repeat together
FARTHEST = 2**40  # seconds, which is beyond any date of four digits
COUNTED_DAYS = 28 * 366  # in which every date has fallen on every weekday
FALSE_ALARM = 0.01  # bounds the chance that times without a calendar get one from a cycle
CLOSED_RATE = 1e-4  # of the mean rate; an arc then counts as empty below a ninth of that rate
MAX_STRAYS = 0.03  # of the cells, which may fall in closed stretches: overtime, typos, markers


class Cycle(NamedTuple):
    """Something that repeats, cut into parts."""

    parts: int
    part_of: Callable[[np.ndarray], np.ndarray]  # of each time
    unit: int  # seconds, within which times count as one observation
    min_days: int  # that the times must span, lest a trend within one cycle pass for a habit


def _day_of_month(seconds: np.ndarray) -> np.ndarray:
    """From 0, with 30 for the last day of any month."""
    days = (seconds // DAY).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    is_last = (days + 1).astype("datetime64[M]") != months
    return np.where(is_last, 30, (days - months).astype(int))


def _day_of_year(seconds: np.ndarray) -> np.ndarray:
    """From 0, with 31 days for each month, so that a leap year moves no date."""
    months = (seconds // DAY).astype("datetime64[D]").astype("datetime64[M]")
    return 31 * (months.astype(int) % 12) + _day_of_month(seconds)


@functools.cache
def _cycles(slot: int) -> dict[str, Cycle]:
    """In the order of the search: a closed weekend must not take the end of Friday with it."""
    daily = DAY // slot
    return {
        "weekday": Cycle(7, lambda seconds: seconds // DAY % 7, slot, 0),
        "time_of_day": Cycle(daily, lambda seconds: seconds // slot % daily, slot, 0),
        "time_of_week": Cycle(7 * daily, lambda seconds: seconds // slot % (7 * daily), slot, 7),
        "day_of_month": Cycle(31, _day_of_month, DAY, 31),
        "day_of_year": Cycle(12 * 31, _day_of_year, DAY, 365),
    }


@dataclass(frozen=True)
class Calendar:
    """Which times are open. It also numbers the open steps, as business days are numbered."""

    step: int  # seconds between possible times, which divide a day
    closed: dict[str, list[int]]  # the closed parts of some cycles
    strays: list[int]  # ascending training times in those parts, which stay possible

    @classmethod
    def fit(cls, seconds: np.ndarray) -> Self | None:
        """The calendar of some times (N,), or None if they show none."""
        times, counts = np.unique(seconds, return_counts=True)
        counts = np.minimum(counts, np.median(counts))  # a marker such as 9999-12-31 is no habit
        calendar = cls(math.gcd(DAY, int(np.gcd.reduce(times - times[0]))), {}, [])
        end = min(times[-1] + 1, times[0] + COUNTED_DAYS * DAY)
        passed = np.arange(times[0], end, calendar.slot)
        for name, cycle in _cycles(calendar.slot).items():
            if times[-1] - times[0] < cycle.min_days * DAY:
                continue
            is_open = calendar.is_open(times)
            observations = len(np.unique(times[is_open] // cycle.unit))
            shares = np.bincount(cycle.part_of(times), counts * is_open, cycle.parts) / counts.sum()
            exposure = np.bincount(cycle.part_of(passed), calendar.is_open(passed), cycle.parts)
            if closed := _empty_parts(shares, exposure, observations):
                calendar = replace(calendar, closed=calendar.closed | {name: closed})
        strays = times[~calendar.is_open(times)].tolist()
        return replace(calendar, strays=strays) if calendar.closed else None

    @functools.cached_property
    def slot(self) -> int:
        """The seconds in a part of a day: the fewest whole steps that last half an hour."""
        lengths = range(self.step, DAY + 1, self.step)
        return next(length for length in lengths if length >= HALF_HOUR and DAY % length == 0)

    @property
    def open_share(self) -> float:
        return self._steps_before_day[-1] * self.step / (GREGORIAN_DAYS * DAY)

    def is_open(self, seconds: np.ndarray) -> np.ndarray:
        """Whether each time is open by the cycles, which a stray is not."""
        return self._is_open_in(list(self.closed), seconds)

    def to_open_time(self, steps: np.ndarray) -> np.ndarray:
        """Steps since 1970 as open steps. A closed time lies between two, in proportion."""
        whole = np.floor(steps).astype(np.int64)
        number = self._open_before(whole + 1) - 1
        closed = self._open_before(whole) > number
        between = closed | (steps != whole)
        earlier = self._step_of(number[between])
        later = self._step_of(number[between] + 1)
        result = number.astype(float)
        result[between] += (steps[between] - earlier) / (later - earlier)
        return result

    def from_open_time(self, x: np.ndarray) -> np.ndarray:
        """The inverse of ``to_open_time``."""
        number = np.floor(x).astype(np.int64)
        steps = self._step_of(number).astype(float)
        between = x != number
        gaps = self._step_of(number[between] + 1) - steps[between]
        steps[between] += (x - number)[between] * gaps
        return steps

    def dump(self) -> dict[str, Any]:
        return {"step": self.step, "closed": self.closed, "strays": self.strays}

    def _is_open_in(self, cycles: list[str], seconds: np.ndarray) -> np.ndarray:
        is_open = np.ones(seconds.shape, bool)
        for name in self.closed.keys() & cycles:
            is_open &= ~np.isin(_cycles(self.slot)[name].part_of(seconds), self.closed[name])
        return is_open

    @functools.cached_property
    def _open_slots(self) -> np.ndarray:
        """(7, slots in a day)."""
        starts = np.arange(0, 7 * DAY, self.slot).reshape(7, -1)
        return self._is_open_in(["weekday", "time_of_day", "time_of_week"], starts)

    @functools.cached_property
    def _steps_before_day(self) -> np.ndarray:
        """The open steps (GREGORIAN_DAYS + 1,) before each day from 1970 on, without strays."""
        days = np.arange(GREGORIAN_DAYS)
        is_open = self._is_open_in(["day_of_month", "day_of_year"], days * DAY)
        slots = self._open_slots.sum(-1)[days % 7] * is_open
        return np.append(0, slots.cumsum()) * (self.slot // self.step)

    @functools.cached_property
    def _stray_steps(self) -> np.ndarray:
        return np.array(self.strays, np.int64) // self.step

    def _open_before(self, steps: np.ndarray) -> np.ndarray:
        """How many open steps come before each step, counted from 1970."""
        per_slot = self.slot // self.step
        days, into_day = np.divmod(steps, DAY // self.step)
        eras, day = np.divmod(days, GREGORIAN_DAYS)
        slot, into_slot = np.divmod(into_day, per_slot)
        slots_before = self._open_slots.cumsum(-1) - self._open_slots
        today = slots_before[day % 7, slot] * per_slot + self._open_slots[day % 7, slot] * into_slot
        before = self._steps_before_day
        today *= before[day + 1] > before[day]
        return eras * before[-1] + before[day] + today + np.searchsorted(self._stray_steps, steps)

    def _step_of(self, numbers: np.ndarray) -> np.ndarray:
        """The open step with each number, by bisection."""
        low = np.full(numbers.shape, -FARTHEST // self.step)
        high = -low
        while (high - low > 1).any():
            middle = (low + high) // 2
            beyond = self._open_before(middle) > numbers
            low = np.where(beyond, low, middle)
            high = np.where(beyond, middle, high)
        return low


def _empty_parts(shares: np.ndarray, exposure: np.ndarray, observations: int) -> list[int]:
    """The parts of a cycle that lie in arcs with clearly too few times.

    Args:
        shares: The share of the cells in each part (K,).
        exposure: How much open time has passed in each part (K,).
        observations: How many independent times the cells amount to.
    """
    parts = np.flatnonzero(exposure)
    closed: list[int] = []
    allowance = MAX_STRAYS - (1 - shares.sum())
    while len(parts) > 1:
        found = observations * shares[parts]
        expected = found.sum() * exposure[parts] / exposure[parts].sum()
        log_ratio = (1 - CLOSED_RATE) * expected + math.log(CLOSED_RATE) * found
        arcs = (np.arange(len(parts))[:, None] + np.arange(len(parts) - 1)) % len(parts)
        strays = shares[parts][arcs].cumsum(-1)  # (first part, length - 1)
        evidence = np.where(strays <= allowance, log_ratio[arcs].cumsum(-1), -math.inf)
        first, last = np.unravel_index(evidence.argmax(), evidence.shape)
        if evidence[first, last] < math.log(len(parts) / FALSE_ALARM):
            break
        allowance -= strays[first, last]
        arc = parts[arcs[first, : last + 1]]
        length = (arc[-1] - arc[0]) % len(shares) + 1  # with the parts that had no exposure
        closed += np.roll(np.arange(len(shares)), -arc[0])[:length].tolist()
        parts = np.setdiff1d(parts, arc)
    return sorted(set(closed))
