"""A column of times from its training cells: its tick, its calendar, its type and its horizon."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from ..._variables import Real
from ..._variables.quantised import Quantised, infer_quantised
from ..._variables.quantised.ends import of_one_sign, opened
from ..._variables.quantised.inference import with_range
from ..._variables.quantised.nearest import drawable
from ..._variables.scales import is_outlier
from ..columns import values
from ..columns.numbers import has_outliers
from . import clocks
from .calendars import Calendar
from .column import Horizon, Times
from .rates import DAY

HOUR = 3600
EXACT = 2**45  # ticks, up to which float64 keeps eight bits for a fraction of one
SOON = (62 * DAY, 366 * DAY)  # the least and the most by which a time may follow the training span
FURTHEST = 250 * 365 * DAY  # from 1970 or from zero, which pandas can hold in nanoseconds
RECENT = (0.92, 0.96)  # the quantiles of the times whose mean stands in for later ones


def fit_times(series: pd.Series, weights: np.ndarray | None = None) -> Times:
    """The column for a training series (N,), with the coarsest tick that its cells allow."""
    index, found = values.distinct(series)
    clock = clocks.clock_for(series.name, found)
    counts = clocks.counts_of(series.name, clock, found)
    middle = sorted(counts)[len(counts) // 2]
    divisor = math.gcd(*(count - middle for count in counts))
    tick = next(tick for tick in clock.ticks if divisor % tick == 0)
    origin = middle % tick
    if max(map(abs, counts)) >= EXACT * tick:
        origin += middle - middle % max(clocks.HOUR, tick)
    ticks = np.array([*((count - origin) / tick for count in counts), math.nan])[index]
    declared = isinstance(series.dtype, pd.CategoricalDtype)  # which no new date would fit
    column = Times(
        name=series.name,
        dtype=series.dtype.categories.dtype if declared else series.dtype,
        type=Real(),
        variable=Real(),
        seen=int((index >= 0).sum()),
        has_outliers=False,
        clock=clock,
        origin=origin,
        tick=tick,
    )
    if column.is_dated:
        patterned, longer = with_calendar(column, ticks, weights)
        if patterned.calendar and patterned.calendar.rates:
            column, ticks = patterned, longer
    x = column.steps(ticks)
    return with_type(column, x, functools.partial(column.dequantised, x))


def with_calendar(
    column: Times, ticks: np.ndarray, weights: np.ndarray | None = None
) -> tuple[Times, np.ndarray]:
    """The column with a calendar, which may be flat, and its ticks (N,) as it then counts them.

    Its tick grows to the longest part of a day that joins the cells, such as five minutes.
    """
    known = ~np.isnan(ticks)
    distinct = np.unique(ticks[known])
    stride = 1
    if column.seconds < DAY and np.abs(distinct).max() < 2**53:
        gaps = np.diff(distinct).astype(np.int64)
        stride = math.gcd(round(DAY / column.seconds), int(np.gcd.reduce(gaps)))
    shift = int(distinct[0] % stride)
    column = replace(column, origin=column.origin + shift * column.tick, tick=stride * column.tick)
    ticks = (ticks - shift) / stride
    weights = np.ones(len(ticks)) if weights is None else weights
    calendar = Calendar.fit(ticks[known], weights[known], column.seconds, column.wall_seconds)
    return replace(column, calendar=calendar), ticks


def with_type(column: Times, x: np.ndarray, seen_as: Callable[[np.ndarray], np.ndarray]) -> Times:
    """The column with the type and the horizon of its training cells (N,).

    ``seen_as`` gives what the module sees of them, from each one's place (N,) within its tick.
    """
    known = ~np.isnan(x)
    cells = seen_as(np.random.default_rng(0).random(len(x)))[known]
    cells[cells.argmin()] = np.nanmin(seen_as(np.zeros(len(x))))
    cells[cells.argmax()] = np.nanmax(seen_as(np.ones(len(x))))
    variable = infer_quantised(cells)
    if variable.listed and column.seconds < DAY and pd.Series(cells).value_counts().min() == 1:
        variable = infer_quantised(cells, variable.bounds)  # which lists no time

    distinct = np.unique(x[known & ~column.is_marker(x)])
    usual = distinct[~is_outlier(torch.from_numpy(distinct)).numpy()]
    per_second = column.slope / column.seconds
    vague = min(HOUR * per_second, np.ptp(usual) / len(usual))
    low = _rounded_out(variable, variable.low, -1, vague)
    high = _rounded_out(variable, variable.high, 1, vague)
    variable = with_range(variable, low, high)
    if variable.unit != 1:  # beside a spike, a score is a density per deviation in a typical tick
        typical = float(column.widths(column.ticks(usual)).mean())
        variable = replace(variable, unit=variable.unit / typical, width=variable.width * typical)
    variable = replace(opened(variable, cells, _limits(column, variable)), observed=(low, high))
    column = replace(column, variable=variable, has_outliers=has_outliers(cells))
    if not column.is_dated:
        return column

    last = column.dequantised(usual[-1:], np.ones(1))[0]
    start = _rounded_out(variable, last, 1, vague)
    soon = np.clip(np.ptp(usual), *per_second * np.array(SOON))
    ranked = np.sort(cells[(usual[0] <= x[known]) & (x[known] <= usual[-1])])
    first, final = (int(level * len(ranked)) for level in RECENT)
    first = max(min(first, final - 1), 0)  # the mean of one would be a training time
    recent = drawable(variable, torch.from_numpy(ranked[first : final + 1].mean(keepdims=True)))
    end = start + max(soon, column.slope, variable.step)
    return replace(column, horizon=Horizon(start, end, recent.item()))


def _limits(column: Times, variable: Quantised) -> tuple[float, float]:
    """The steps out to which times may go on, and still be cells of their kind."""
    if isinstance(column.clock, clocks.TimesOfDay):
        return -column.origin / column.tick, (clocks.DAY - 1 - column.origin) // column.tick
    ends = np.array(variable.bounds)
    seconds = column.origin / clocks.SECOND + ends * column.seconds
    if column.is_dated:
        seconds = column.wall_seconds(column.ticks(ends))
    low, high = ends + (np.array([-FURTHEST, FURTHEST]) - seconds) * column.slope / column.seconds
    if column.is_dated:
        return low, high
    least, most = of_one_sign(variable)
    return max(low, least), min(high, most)


def _rounded_out(variable: Quantised, end: float, side: int, length: float) -> float:
    """An end of the times, rounded down (-1) or up (1) to about ``length`` unless it is frequent.

    A saved file then holds no time that occurs only once.
    """
    if variable.listed or end in variable.spikes:
        return float(end)
    stride = variable.step or 1
    grain = stride * max(length // stride, 1)
    return float(end + side * (side * (variable.origin % stride - end) % grain))
