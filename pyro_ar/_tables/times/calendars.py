"""Operational time: a column's time measured by the integral of its rate, in whole steps.

A busy tick takes many steps, a quiet one few and a closed one none. A model that is smooth in steps
so follows the rate, as one that counts business days skips the weekends.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from ..._variables.quantised import infer_quantised
from ..._variables.quantised.inference import MAX_SPIKES, stands_out
from ..._variables.scales import is_outlier
from .rates import DAY, WEEK, Rates, fit_rates, rate_at

SLOTS = (48, 24, *range(47, 0, -1))  # in a day, by preference: shops open on the half hour
YEAR = 52 * WEEK
MAX_SLOTS = 200 * 52 * 7 * 48  # in a table, which are 200 years of half hours
STEPS = (16, 1024)  # the fewest and the most in a typical tick, if rates differ
EXACT = 2**53  # steps, up to which a float counts them

WallClock = Callable[[np.ndarray], np.ndarray]  # from ticks to seconds since 1970


@dataclass(frozen=True)
class Calendar:
    """A column's rates, and how they become steps. A saved file holds these fields."""

    rates: Rates
    slot: int  # the seconds in a part of the day
    ticks_in_slot: int
    zero: float  # the tick at which slot 0 begins
    slots: tuple[int, int]  # the range that is tabulated; beyond it, the table repeats
    markers: list[float]  # ascending ticks, such as 9999-12-31, each of which takes one step
    scale: float = 1.0  # the steps in a tick whose rate is 1
    offset: float = 0.0  # the step at which slot 0 begins

    @classmethod
    def flat(cls, ticks: np.ndarray, length: float, wall: WallClock) -> Self:
        """One without a pattern, for the years about some ticks (N,) of ``length`` seconds."""
        per_day = max(round(DAY / length), 1)
        slots = next(n for n in SLOTS if per_day % n == 0 == DAY % n)
        ticks_in_slot = per_day // slots
        zero = (ticks.min() + ticks.max()) // (2 * ticks_in_slot) * ticks_in_slot
        zero -= int(wall(np.array([zero]))[0]) % DAY * per_day // DAY  # to midnight
        years = math.ceil(np.ptp(ticks) * length / YEAR / 2) + 2
        reach = min(math.ceil(years * YEAR / max(length, DAY)) * slots, MAX_SLOTS // 2)
        return cls({}, DAY // slots, ticks_in_slot, float(zero), (-reach, reach), [])

    @classmethod
    def fit(cls, ticks: np.ndarray, weights: np.ndarray, length: float, wall: WallClock) -> Self:
        """From ticks (N,) of ``length`` seconds, and their weights. It may find no ``rates``."""
        distinct, index, counts = np.unique(ticks, return_inverse=True, return_counts=True)
        far = is_outlier(torch.from_numpy(distinct)).numpy()
        is_marker = _is_marker(counts, far)
        is_usual = ~(far | is_marker)[index]
        usual, weights = ticks[is_usual], weights[is_usual]
        calendar = replace(cls.flat(usual, length, wall), markers=distinct[is_marker].tolist())

        slots = calendar.slot_of(usual)
        passed = np.arange(slots.min(), slots[slots < slots.min() + MAX_SLOTS].max() + 1)
        effective = weights * weights.sum() / (weights @ weights)  # Kish's
        in_slot = np.bincount((slots - passed[0]).clip(max=len(passed)), effective)[: len(passed)]
        watched = ~np.isin(passed, calendar.slot_of(distinct[is_marker])) | (in_slot > 0)
        seconds = wall(calendar.zero + passed * float(calendar.ticks_in_slot))
        rates = fit_rates(seconds, in_slot, watched, calendar.slot)
        if not rates:
            return calendar

        is_open = {name: np.sign(factors).tolist() for name, factors in rates.items()}
        open_only = replace(calendar, rates=is_open)
        if is_open == rates or _are_sparse(OperationalTime(open_only, wall).steps(usual)):
            return open_only if min(map(min, is_open.values())) == 0 else calendar
        rate = rate_at(rates, calendar.slot, seconds)
        typical = np.average(rate, weights=in_slot)
        wanted = np.clip(2 * typical / rate[rate > 0].min(), *STEPS) / typical
        room = EXACT / (rate.sum() * calendar.ticks_in_slot)
        can_be_exact = np.count_nonzero(rate) * calendar.ticks_in_slot < EXACT
        return replace(calendar, rates=rates, scale=min(wanted, room) if can_be_exact else wanted)

    def slot_of(self, ticks: np.ndarray) -> np.ndarray:
        return ((ticks - self.zero) // self.ticks_in_slot).astype(np.int64)


class OperationalTime:
    """A calendar as a table. Ticks and steps are floats (N,), without NaN.

    Attributes:
        slope: The steps in a tick, on average.
    """

    def __init__(self, calendar: Calendar, wall: WallClock) -> None:
        self._calendar = calendar
        first, last = calendar.slots
        starts = calendar.zero + np.arange(first, last) * float(calendar.ticks_in_slot)
        widths = calendar.scale * rate_at(calendar.rates, calendar.slot, wall(starts))
        # Rounding the running sum keeps the mean of each rate, though every width is whole.
        through = np.floor(widths.clip(min=widths > 0).cumsum() + 0.5)
        self.slope = float(through[-1] / len(through))
        self._before = np.append(0, through)
        self._before -= self._before[-first]
        self._markers = np.array(calendar.markers)
        start, width = self._by_rate(self._markers)
        self._gained = np.append(0, (1 - width).cumsum())  # by so many markers taking one step
        self._marker_steps = start + self._gained[:-1]

    def span(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first step of each whole tick, or the next if it is closed, and how many it has."""
        start, width = self._by_rate(ticks)
        start += self._gained[np.searchsorted(self._markers, ticks)]
        return start, np.where(np.isin(ticks, self._markers), 1.0, width)

    def steps(self, ticks: np.ndarray) -> np.ndarray:
        """Each tick's middle step. Any other time lies between two steps, in proportion."""
        whole = np.floor(ticks)
        start, width = self.span(whole)
        steps = start + (width - 1) // 2
        between = (width == 0) | (ticks != whole)
        last = (start + width - 1)[between]
        earlier = self._tick_of(last)
        gap = (self._tick_of(last + 1) - earlier).clip(min=1)
        steps[between] = last + (ticks[between] - earlier) / gap
        return steps

    def ticks(self, steps: np.ndarray) -> np.ndarray:
        """The inverse of ``steps``. Every step of a tick gives that tick."""
        whole = np.floor(steps)
        ticks = self._tick_of(whole)
        between = steps != whole
        gap = self._tick_of(whole[between] + 1) - ticks[between]
        ticks[between] += (steps - whole)[between] * gap
        return ticks

    def _by_rate(self, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ``span`` if there were no markers."""
        calendar = self._calendar
        slots, into = np.divmod(ticks - calendar.zero, calendar.ticks_in_slot)
        laps, slot = np.divmod(slots.astype(np.int64) - calendar.slots[0], len(self._before) - 1)
        width = self._before[slot + 1] - self._before[slot]
        before = laps * (self._before[-1] - self._before[0]) + self._before[slot]
        return calendar.offset + before * calendar.ticks_in_slot + into * width, width

    def _tick_of(self, steps: np.ndarray) -> np.ndarray:
        """The tick that has each whole step."""
        calendar = self._calendar
        passed = np.searchsorted(self._marker_steps, steps)
        own = steps - self._gained[passed] - calendar.offset
        lap = self._before[-1] - self._before[0]
        laps, place = np.divmod(own // calendar.ticks_in_slot - self._before[0], lap)
        slot = np.searchsorted(self._before, place + self._before[0], "right") - 1
        into = own - (laps * lap + self._before[slot]) * calendar.ticks_in_slot
        slots = laps * (len(self._before) - 1) + slot + calendar.slots[0]
        width = self._before[slot + 1] - self._before[slot]
        ticks = calendar.zero + slots * calendar.ticks_in_slot + into // width
        is_marker = np.isin(steps, self._marker_steps)
        ticks[is_marker] = self._markers[passed[is_marker]]
        return ticks


def _is_marker(counts: np.ndarray, far: np.ndarray) -> np.ndarray:
    """The distinct times (V,) that are far more frequent than a busy one, or than none if far."""
    busy = np.where(far, 0, np.quantile(counts[~far], 0.9, method="lower"))
    commonest = np.argsort(-counts, kind="stable").argsort() < MAX_SPIKES
    return stands_out(counts, busy) & commonest


def _are_sparse(steps: np.ndarray) -> bool:
    """Whether the times take only some of the open ticks, as snapshots and fortnights do.

    The model then knows each one that can come, and needs no rate.
    """
    variable = infer_quantised(steps)
    return bool(variable.listed) or variable.step > 1
