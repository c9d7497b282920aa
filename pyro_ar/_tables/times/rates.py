"""How the rate of a column's times varies over the day, the week, the month and the year.

The rate is a product with a factor for each cycle. A factor is constant on Bayesian blocks (Scargle
et al. 2013): the arcs that maximise the Poisson likelihood less a cost for each, so that it is flat
unless the times say otherwise. An arc without any time is closed. Times that come in bursts are
weaker evidence, so the likelihood is divided by their dispersion from one repeat to the next.

Times are whole seconds since 1970 on the wall clock.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import xlogy

DAY = 86_400
WEEK = 7 * DAY
YEAR = 365 * DAY
BLOCK_COST = 2.0  # nats, beyond those that place its edge: chance then makes a cycle once in 100
GROUPS = (2, 4, 12)  # of a cycle's parts, in which bursts of different lengths show

Rates: TypeAlias = dict[str, list[float]]  # for some cycles, the factor of each part


class Cycle(NamedTuple):
    """Something that repeats, cut into parts."""

    length: int  # seconds
    parts: int
    place: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # each time's repeat and part


def _in_month(seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Days count from 0, with 30 for the last of any month."""
    index = seconds // DAY
    first = index.min()
    days = np.arange(first, index.max() + 2).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    day = np.where(months[1:] > months[:-1], 30, (days - months).astype(int)[:-1])
    return months.astype(int)[index - first], day[index - first]


def _in_year(seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """With 31 days for each month, so that a leap year moves no date."""
    month, day = _in_month(seconds)
    return month // 12, 31 * (month % 12) + day


@functools.cache
def cycles(slot: int) -> dict[str, Cycle]:
    """In the order in which they are fitted, with so many seconds in a part of the day."""
    daily = DAY // slot
    return {
        "time_of_day": Cycle(DAY, daily, lambda seconds: np.divmod(seconds // slot, daily)),
        "weekday": Cycle(WEEK, 7, lambda seconds: np.divmod(seconds // DAY, 7)),
        "time_of_week": Cycle(
            WEEK, 7 * daily, lambda seconds: np.divmod(seconds // slot, 7 * daily)
        ),
        "day_of_month": Cycle(YEAR // 12, 31, _in_month),
        "day_of_year": Cycle(YEAR, 12 * 31, _in_year),
    }


def rate_at(rates: Rates, slot: int, seconds: np.ndarray) -> np.ndarray:
    """The product (N,) of the factors at some times (N,)."""
    rate = np.ones(len(seconds))
    for name, factors in rates.items():
        rate *= np.array(factors)[cycles(slot)[name].place(seconds)[1]]
    return rate


def fit_rates(seconds: np.ndarray, counts: np.ndarray, watched: np.ndarray, slot: int) -> Rates:
    """The factors of those cycles that show in some times.

    Args:
        seconds: The starts (S,) of evenly spaced slots, from the first time's to the last's.
        counts: The times (S,) in each.
        watched: Whether each slot (S,) counts at all.
        slot: The seconds in a part of the day.
    """
    rates: Rates = {}
    rate = watched.astype(float)
    span = float(seconds[-1] - seconds[0])
    dispersion = 1.0
    for name, cycle in cycles(slot).items():
        repeats = span / cycle.length
        window = round(len(seconds) / max(repeats, 1))
        is_long = cycle.length > WEEK
        if window < 2 or (is_long and repeats < 1):
            continue
        repeat, part = cycle.place(seconds)
        dispersion = max(dispersion, *(_dispersion(counts, rate, repeat, part, n) for n in GROUPS))
        exposure = rate * _trend(counts, rate, window) if repeats >= 2 else rate
        observed, expected = (np.bincount(part, own, cycle.parts) for own in (counts, exposure))
        factors = _block_rates(observed / dispersion, expected)
        if repeats < 2:  # what has not come twice may be a trend, or a month without records
            is_season = (factors == 0).mean() > 0.5
            factors = (factors > 0) | (is_long and not is_season)
        if factors.min() < factors.max():
            rates[name] = (factors / factors.max()).tolist()
            rate = rate * np.array(rates[name])[part]
    return rates


def _trend(counts: np.ndarray, rate: np.ndarray, window: int) -> np.ndarray:
    """The level (S,) about each slot, by the moving average over one cycle.

    Within half a cycle of either end it follows the mean growth, lest growth pass for a season.
    """
    found, possible = (np.append(0, own.cumsum()) for own in (counts, rate))
    level = (found[window:] - found[:-window]) / (possible[window:] - possible[:-window] + 1e-9)
    growth = math.log(level[-1] / level[0]) / len(level)
    start = np.arange(len(counts)) - window // 2
    inside = start.clip(0, len(level) - 1)
    return level[inside] * np.exp(growth * (start - inside))


def _dispersion(
    counts: np.ndarray, rate: np.ndarray, repeat: np.ndarray, part: np.ndarray, groups: int
) -> float:
    """Pearson's statistic over its degrees of freedom, for repeats against groups of parts.

    It is about 1 for independent times, and the size of a burst for bursts that fit in a group.
    """
    by_part = np.bincount(part, counts)
    group = (groups * (by_part.cumsum() - by_part) / by_part.sum()).astype(int).clip(max=groups - 1)
    cell = (repeat - repeat.min()) * groups + group[part]
    size = (np.ptp(repeat) + 1) * groups
    usual = rate * (by_part / (np.bincount(part, rate) + 1e-9))[part]
    observed, expected = (
        np.bincount(cell, own, size).reshape(-1, groups) for own in (counts, usual)
    )
    expected *= observed.sum(1, keepdims=True) / (expected.sum(1, keepdims=True) + 1e-9)
    used = expected > 0
    freedom = used.sum() - used.any(0).sum() - used.any(1).sum() + 1
    pearson = ((observed - expected)[used] ** 2 / expected[used]).sum()
    return float(pearson / freedom) if freedom > 0 else 1.0


def _block_rates(counts: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """The rate (K,) of each part's block. A part never passed takes its busier neighbour's."""
    passed = np.flatnonzero(exposure)
    starts = _block_starts(counts[passed], exposure[passed])
    if len(starts) > 1:  # a circle has no beginning, so begin again at a true edge
        passed = np.roll(passed, -starts[-1])
        starts = _block_starts(counts[passed], exposure[passed])
    by_block = np.add.reduceat(counts[passed], starts) / np.add.reduceat(exposure[passed], starts)
    rates = by_block.repeat(np.diff(starts, append=len(passed)))[passed.argsort()]
    passed = np.sort(passed)
    parts = np.arange(len(counts))
    earlier = np.searchsorted(passed, parts, "right") - 1
    later = np.searchsorted(passed, parts) % len(passed)
    return np.maximum(rates[earlier], rates[later])


def _block_starts(counts: np.ndarray, exposure: np.ndarray) -> list[int]:
    """Where the best blocks of some parts (K,) begin, by dynamic programming."""
    cost = math.log(len(counts)) + BLOCK_COST
    best = np.zeros(len(counts) + 1)  # for the first so many parts
    last_start = np.zeros(len(counts) + 1, int)
    for end in range(1, len(counts) + 1):
        found, passed = (own[end - 1 :: -1].cumsum()[::-1] for own in (counts, exposure))
        fitness = best[:end] + xlogy(found, found / passed) - cost
        if end == len(counts):
            fitness[0] += cost  # one block has no edge, where two have two
        last_start[end] = fitness.argmax()
        best[end] = fitness.max()
    starts = [int(last_start[-1])]
    while starts[0]:
        starts.insert(0, int(last_start[starts[0]]))
    return starts
