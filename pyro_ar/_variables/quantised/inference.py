"""Type inference: the range, rounding, spikes and ranks of a column, from its values."""

import dataclasses
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch

from ..scales import FREQUENT, fit_scale
from ..variable import Variable
from .description import count_of_steps
from .grid import DUST, edges_between
from .modes import find_modes
from .tapered import NORMAL_TAPER
from .variable import Quantised

MAX_DIGITS = 9
CANCELLED = 2.0**-36  # of a typical value: the error that a difference of larger numbers may have
FEW = 16  # values, up to which a column is taken to have no others
MAX_LISTED = 256  # and so it is up to here, if they leave most of their steps empty
SEEN_ONCE = 0.03  # the share of cells with a value of their own, above which more values may come
OWN_LOGIT = 100  # cells, from which one of so few values has a logit of its own
LOGIT_SHARE = 0.2  # of such a value's mass, which starts on that logit
MAX_SPIKES = 32
MAX_SOURCES = 6
COMPARED_CELLS = 2**28  # in the search for copy sources
NOVEL = -4.0  # nats, for any number beyond the range
REACH = 1e6  # spreads beyond the data, which stand for an open end
KNEE = 12.0  # deviations: a logistic has so little mass beyond that hardly a draw is stretched

NORMAL = NormalDist()


class Tally(NamedTuple):
    """A column's distinct values (V,), ascending, and how often each occurs."""

    values: np.ndarray
    counts: np.ndarray


class Rounding(NamedTuple):
    """How a column's values were rounded. The step is 0 if they were not."""

    step: float = 0.0
    digits: int = 0


def infer_quantised(cells: np.ndarray, bounds: tuple[float, float] | None = None) -> Quantised:
    """The type of finite float64 ``cells`` (N,), within their own range or within ``bounds``."""
    rounding = _rounding(np.unique(cells))
    if rounding.step:
        cells = cells.round(rounding.digits) + 0.0
    tally = Tally(*np.unique(cells, return_counts=True))
    values = tally.values
    spread = _spread(cells)
    listed = bounds is None and _is_complete(tally, rounding.step)
    low, high = values[0], values[-1]
    first, last = _widened(low, high, bounds or (low, high), rounding, spread)
    excess = _excess(tally, listed, rounding.step)
    spikes = np.argsort(-excess, kind="stable")[: min(np.count_nonzero(excess), MAX_SPIKES)]
    rest = tally.counts.astype(float)
    rest[spikes] -= excess[spikes]
    if listed:
        knots, below = edges_between(values.tolist()), np.append(0, rest.cumsum())
    else:
        knots, below = _knots(Tally(values, rest), rounding.step, spread)

    scores = _normal_scores(below)
    shares = excess / (len(cells) + 1)
    centre, deviation, *_ = fit_scale(torch.tensor(cells, device="cpu"))
    others = cells[~np.isin(cells, values[spikes])]
    modes = [] if listed else find_modes(others, rounding.step, deviation)
    # Probabilities and densities meet in a column with spikes, so nothing there may hang on a unit.
    unit = 1.0
    has_density = not listed and bool(rounding.digits or not rounding.step)
    if len(spikes):
        has_density = not listed and count_of_steps(first, last, rounding.step) > MAX_LISTED
        unit = deviation if has_density else 1.0
    width = rounding.step / unit if has_density and rounding.step else 1.0
    widths = np.full(len(values), width)
    if has_density:
        smooth = (1 - shares.sum()) * _density(values[spikes], knots, np.array(scores))
        lengths = _lengths(shares[spikes], smooth, rounding.step, spread)
        widths[spikes] = np.where(shares[spikes] > FREQUENT, 1.0, lengths / unit)

    def beyond(end: int) -> float:
        """Well below half a cell's share, spread as thinly as the whole range."""
        length = widths[end] * (rounding.step or unit) / width
        extent = values[-1] - values[0] + (rounding.step or spread)
        thinning = 1 / len(values) if listed else min(length / extent, 1.0)
        heaped = listed or excess[end] > 0 or tally.counts[end] > 1
        return NOVEL + math.log(0.5 / tally.counts[end] * (thinning if heaped else 1.0))

    variable = Quantised(
        low=float(low),
        high=float(high),
        knots=tuple(knots.tolist()),
        scores=scores,
        listed=tuple(values.tolist()) if listed else (),
        step=0.0 if listed else rounding.step,
        origin=_origin(values, rounding),
        digits=rounding.digits,
        spikes=tuple(values[spikes].tolist()),
        shares=tuple(shares[spikes].tolist()),
        below=beyond(0),
        above=beyond(-1),
        between=math.log(0.5 / len(cells)),
        spread=spread,
        width=width,
        widths=tuple(widths[spikes].tolist()),
        unit=unit,
        taper=NORMAL_TAPER,
        knee=KNEE,
        modes=tuple((*mode, share * len(others) / len(cells)) for *mode, share in modes),
        marginal=(centre, deviation),
    )
    return with_bounds(variable, *bounds) if bounds else variable


def with_copy_sources(
    variables: Sequence[Variable], x: np.ndarray, components: int
) -> list[Variable]:
    """The types of rows (N, D), with each quantised one told which columns it often equals."""
    quantised = {k: v for k, v in enumerate(variables) if isinstance(v, Quantised)}
    columns = np.array(list(quantised), int)
    rows = min(COMPARED_CELLS // max(len(columns), 1) ** 2, 10_000)
    x = x[np.random.default_rng(0).permutation(len(x))[: max(rows, 1)]]
    others = x[:, columns]
    strangers = np.roll(others, 1, 0)  # which show how often cells are equal by chance
    result = list(variables)
    for column, variable in quantised.items():
        cells = np.where(np.isin(x[:, column], variable.spikes), np.nan, x[:, column])[:, None]
        equal = (cells == others).sum(0) * (columns != column)
        often = equal >= 5 * (cells == strangers).sum(0) + max(10, 0.01 * len(x))
        best = np.argsort(-equal * often, kind="stable")[: min(often.sum(), MAX_SOURCES)]
        sources = tuple(columns[best].tolist())
        if sources and not (variable.rounded or variable.spikes):  # a copy scores its probability
            variable = dataclasses.replace(variable, unit=_deviation(cells[~np.isnan(cells)]))
        result[column] = dataclasses.replace(variable, partners=sources, components=components)
    return result


def with_range(variable: Quantised, low: float, high: float) -> Quantised:
    """With a slightly wider range, to whose ends its outer knots move."""
    first, *inner, last = variable.knots
    knots = min(low, first), *inner, max(high, last)
    return dataclasses.replace(variable, low=low, high=high, knots=knots)


def with_bounds(variable: Quantised, low: float, high: float) -> Quantised:
    """With its values continued out to two bounds, which may be infinite."""
    rounding = Rounding(variable.step, variable.digits)
    first, last = _widened(*variable.bounds, (low, high), rounding, variable.spread)
    endless = math.isinf(low), math.isinf(high)
    return dataclasses.replace(variable, low=float(first), high=float(last), endless=endless)


def stands_out(counts: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Which of a column's values (V,) have many more cells than is ``usual`` where they lie."""
    return counts >= 2 * usual + 3 * np.sqrt(usual) + max(5, 1e-3 * counts.sum())


def _rounding(values: np.ndarray) -> Rounding:
    """The fewest digits that write every value, and the greatest step that joins them."""
    with np.errstate(over="ignore"):
        single = bool((values.astype(np.float32) == values).all())
    noise = 2.0**-23 if single else 2.0**-48  # relative
    for digits in range(MAX_DIGITS + 1):
        scaled = values * 10.0**digits
        whole = scaled.round()
        largest = np.abs(scaled).max()
        exact = digits == 0 and largest < 2**52 and (scaled == whole).all()
        if not exact and largest * noise > 0.01:  # any number would pass for a rounded one
            break
        dust = min(CANCELLED * np.median(np.abs(scaled)), DUST)
        if (np.abs(scaled - whole) <= noise * np.abs(scaled) + dust).all():
            steps = np.diff(np.unique(whole).astype(np.int64))
            stride = int(np.gcd.reduce(steps)) if len(steps) > 2 else 1
            return Rounding(max(stride, 1) / 10**digits, digits)
    return Rounding()


def _origin(values: np.ndarray, rounding: Rounding) -> float:
    """A step amid the values, which is one of them only by chance."""
    middle = np.quantile(values, [0.4, 0.6]).mean()
    if not rounding.step:
        return float(middle)
    nearby = values[len(values) // 2]
    steps = round((middle - nearby) / rounding.step)
    return float(np.round(nearby + steps * rounding.step, rounding.digits))


def _spread(cells: np.ndarray) -> float:
    """A typical distance from the median, among the cells that have any."""
    distances = np.abs(cells - np.median(cells))
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def _deviation(cells: np.ndarray) -> float:
    """The standard deviation, without any outliers that would set it."""
    return fit_scale(torch.from_numpy(cells)).scale


def _is_complete(tally: Tally, step: float) -> bool:
    """Whether the column seems to have shown every value that it can take (Good 1953)."""
    values, counts = tally
    if len(values) == 1:
        return True
    seen_once = (counts == 1).sum()
    if len(values) <= FEW:
        return bool(seen_once <= SEEN_ONCE * counts.sum())
    sparse = not step or np.ptp(values) / step >= 2 * len(values)
    covered = seen_once <= SEEN_ONCE * (counts.sum() - counts.max())
    return bool(len(values) <= MAX_LISTED and sparse and covered)


def _widened(
    low: float, high: float, bounds: tuple[float, float], rounding: Rounding, spread: float
) -> tuple[float, float]:
    """The outermost values within ``bounds``, if those from ``low`` to ``high`` go on."""
    below = min(low - bounds[0], REACH * spread)
    above = min(bounds[1] - high, REACH * spread)
    if not rounding.step:
        return max(low - below, bounds[0]), min(high + above, bounds[1])
    below, above = np.floor(np.array([below, above]) / rounding.step + 1e-6) * rounding.step
    return round(low - below, rounding.digits) + 0.0, round(high + above, rounding.digits) + 0.0


def _excess(tally: Tally, listed: bool, step: float) -> np.ndarray:
    """The cells (V,) by which each value stands out from its neighbours; 0 unless it is a spike."""
    values, counts = tally
    if listed and len(values) <= FEW:
        return np.where(counts >= OWN_LOGIT, LOGIT_SHARE * counts, 0.0)
    adjacent = np.ones(len(values) - 1, bool) if listed else np.diff(values) < 1.5 * step
    before = np.append(0, counts[:-1] * adjacent)
    after = np.append(counts[1:] * adjacent, 0)
    is_spike = stands_out(counts, np.maximum(before, after))
    return np.where(is_spike, counts - (before + after) / 2 - 0.5, 0.0)


def _lengths(shares: np.ndarray, smooth: np.ndarray, step: float, spread: float) -> np.ndarray:
    """The length that each spike stands for, where the other cells have the density ``smooth``.

    A small heap is mostly rounding, and should score about as the numbers around it do.
    """
    return step + shares / (smooth + shares / spread)


def _density(x: np.ndarray, knots: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """That of numbers whose normal scores are standard normal."""
    piece = np.searchsorted(knots[1:-1], x, side="right")
    heights = [NORMAL.pdf(score) for score in np.interp(x, knots, scores)]
    return heights * (np.diff(scores) / np.diff(knots))[piece]


def _knots(tally: Tally, step: float, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Numbers at evenly spaced normal scores, and how many cells lie below each.

    All but the ends lie between two values, so that a saved file gives away no cell.
    """
    values, counts = tally
    if len(values) == 1:
        return values[0] + np.array([-spread, spread]), np.array([0, counts[0]])
    total = counts.sum()
    through = counts.cumsum()
    outermost = NORMAL.inv_cdf(max(1 - 3 / total, 0.5))
    levels = [NORMAL.cdf(z) for z in np.linspace(-outermost, outermost, int(2 * total ** (1 / 3)))]
    chosen = np.unique(np.searchsorted(through, total * np.array(levels)).clip(max=len(values) - 2))
    common = np.flatnonzero((counts >= max(20, total / 200)) & (step > 0))
    ends = np.setdiff1d([0, len(values) - 1], common)
    knots = [values[ends], (values[chosen] + values[chosen + 1]) / 2]
    below = [through[ends] - counts[ends] / 2, through[chosen]]
    if step:  # knots lie on the edges of bins, and a common value gets a bin of its own width
        places = ((values - values[0]) / step).round()
        inner = (places[chosen] + places[chosen + 1] - 1) // 2
        knots[1:] = [
            values[0] + (own + 0.5) * step for own in (inner, places[common] - 1, places[common])
        ]
        below += [(through - counts)[common], through[common]]
    distinct, index = np.unique(np.concatenate(knots), return_index=True)
    return distinct, np.concatenate(below)[index]


def _normal_scores(below: np.ndarray) -> tuple[float, ...]:
    """Half a cell more in each piece keeps the scores rising, and finite at the ends."""
    below = below + 0.5 * np.arange(1, len(below) + 1)
    return tuple(NORMAL.inv_cdf(level) for level in below / (below[-1] + below[0]))
