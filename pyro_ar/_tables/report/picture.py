"""The picture of a table's report, in Matplotlib."""

import math
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from ..columns.column import TableColumn
from ..columns.labels import Labels
from ..columns.values import shortened
from ..times.column import Times
from .predictions import LEVELS, Predictions
from .two_samples import ColumnGap, PairGap

# These sizes are what a page holds legibly.
ACROSS = 4  # panels
SHOWN_COLUMNS = 8
SHOWN_GAINS = 14
SHOWN_LABELS = 6
NAMED_CURVES = 3
BINS = 24
POINTS = 400  # of each kind, in a scatter
TRIMMED = 0.005  # of the cells at each end of an axis, lest an outlier flatten the rest
REAL = "#0072B2"  # these two are told apart with any colour vision
SYNTHETIC = "#E69F00"
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}  # a user's "$" is no formula


class Positions(NamedTuple):
    """One column's cells along an axis, with NaN for holes."""

    name: str
    real: np.ndarray
    synthetic: np.ndarray
    edges: np.ndarray  # of the histogram's bins
    ticks: dict[float, str]  # empty for plain numbers
    is_label: bool

    def shares(self) -> list[np.ndarray]:
        """The real and the synthetic histogram. The end bins take in the cells beyond them."""
        known = [cells[~np.isnan(cells)] for cells in (self.real, self.synthetic)]
        inside = [cells.clip(self.edges[0], self.edges[-1]) for cells in known]
        return [np.histogram(cells, self.edges)[0] / max(len(cells), 1) for cells in inside]


def draw(
    columns: list[TableColumn],
    real: np.ndarray,
    synthetic: np.ndarray,
    predictions: list[Predictions],
    gaps: list[ColumnGap],
    pairs: list[PairGap],
) -> Figure:
    """The figure for rows (N, D) and (M, D), as ``assess`` encodes them.

    The last columns may be hours and weekdays, which have no ``predictions``.
    """
    placed = [_place(column, real[:, k], synthetic[:, k]) for k, column in enumerate(columns)]
    shown, title = placed, "Each column"
    if len(placed) > SHOWN_COLUMNS:
        shown = [placed[gap.column] for gap in gaps[:SHOWN_COLUMNS]]
        title = f"The {len(shown)} of {len(placed)} columns that differ most"
    lines = math.ceil(len(shown) / ACROSS)
    heights = [0.5 + 2.2 * lines, *[3.1] * bool(pairs), 3.8]  # inches
    figure = plt.figure(
        figsize=(12, sum(heights)), layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08)
    )
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    top, *middle, bottom = [figure.add_subfigure(grid[k]) for k in range(len(heights))]

    top.suptitle(title, fontweight="bold")
    keys = [Patch(color=REAL, label="real"), Patch(color=SYNTHETIC, label="synthetic")]
    top.legend(handles=keys, loc="upper right", ncols=2, frameon=False, borderaxespad=0.2)
    for k, own in enumerate(shown):
        _histograms(top.add_subplot(lines, ACROSS, k + 1), own)
    for part in middle:
        part.suptitle("The pairs whose dependence is kept worst", fontweight="bold")
        for k, pair in enumerate(pairs):
            _scatter(part.add_subplot(1, ACROSS, k + 1), placed[pair.first], placed[pair.second])
    bottom.suptitle("Each cell, predicted from the rest of its row", fontweight="bold")
    named = [(own.name, found) for own, found in zip(placed, predictions, strict=False)]
    _gains(bottom.add_subplot(1, 2, 1), [entry for entry in named if entry[1].cells])
    _calibration(bottom.add_subplot(1, 2, 2), [e for e in named if not math.isnan(e[1].coverage)])
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
    return figure


def _place(column: TableColumn, real: np.ndarray, synthetic: np.ndarray) -> Positions:
    name = shortened(column.name, 28)
    if isinstance(column, Labels):
        return _place_labels(name, column.labels, real, synthetic)
    both = np.concatenate([real, synthetic])
    both = both[np.isfinite(both)]
    low, high = np.quantile(both, [TRIMMED, 1 - TRIMMED], method="nearest") if len(both) else (0, 0)
    distinct = np.unique(both.clip(low, high))
    step = np.diff(distinct).min() if len(distinct) > 1 else max(1.0, abs(low) / BINS)
    width = step * max(math.ceil((high - low) / step / BINS), 1)  # whole steps, or bars alternate
    edges = low - step / 2 + width * np.arange((high - low + step / 2) // width + 2)
    ticks = {}
    if isinstance(column, Times):
        places = np.unique(np.round(low + (high - low) * np.array([0.15, 0.85])))
        texts = [str(time).removesuffix(" 00:00:00")[:19] for time in column.decode(places)]
        ticks = {at: text.replace(" ", "\n", 1) for at, text in zip(places, texts, strict=True)}
    return Positions(name, real, synthetic, edges, ticks, is_label=False)


def _place_labels(
    name: str, labels: list[Any], real: np.ndarray, synthetic: np.ndarray
) -> Positions:
    """The commonest labels get a place each, and the others share the last."""
    counts = pd.Series(np.concatenate([real, synthetic[: len(real)]])).value_counts()
    seen = np.unique(np.concatenate([real, synthetic]))
    codes = sorted(seen[~np.isnan(seen)], key=lambda code: -counts.get(code, 0))
    shown = sorted(codes[: SHOWN_LABELS - (len(codes) > SHOWN_LABELS)])
    texts = ["(unseen)" if code < 0 else shortened(labels[int(code)], 14) for code in shown]
    texts += ["(other)"] * (len(shown) < len(codes))
    places = {code: shown.index(code) if code in shown else len(shown) for code in codes}
    moved = [pd.Series(cells).map(places).to_numpy(float) for cells in (real, synthetic)]
    edges = np.arange(max(len(texts), 1) + 1) - 0.5
    return Positions(name, moved[0], moved[1], edges, dict(enumerate(texts)), is_label=True)


def _histograms(axes: Axes, own: Positions) -> None:
    real, synthetic = own.shares()
    if own.is_label:
        axes.bar(own.edges[:-1] + 0.3, real, 0.4, color=REAL)
        axes.bar(own.edges[:-1] + 0.7, synthetic, 0.4, color=SYNTHETIC)
    else:
        axes.stairs(real, own.edges, fill=True, color=REAL, alpha=0.6)
        axes.stairs(synthetic, own.edges, color=SYNTHETIC, linewidth=2)
    axes.set_title(own.name, fontsize=10, **PLAIN)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    _mark(axes.xaxis, own)


def _scatter(axes: Axes, across: Positions, up: Positions) -> None:
    """As many synthetic points as real ones, with labels and coarse numbers jittered."""
    rng = np.random.default_rng(0)
    count = min(len(across.real), POINTS)
    kinds = (across.real, up.real, REAL), (across.synthetic, up.synthetic, SYNTHETIC)
    for x, y, colour in kinds:
        spread = [_jitter(own) * rng.uniform(-1, 1, count) for own in (across, up)]
        axes.plot(x[:count] + spread[0], y[:count] + spread[1], ".", color=colour, alpha=0.6, ms=4)
    axes.set_xlabel(across.name, **PLAIN)
    axes.set_ylabel(up.name, **PLAIN)
    _mark(axes.xaxis, across)
    _mark(axes.yaxis, up)
    axes.set(xlim=across.edges[[0, -1]], ylim=up.edges[[0, -1]])


def _jitter(own: Positions) -> float:
    coarse = own.is_label or pd.Series(own.synthetic).nunique() <= BINS
    return 0.35 * (own.edges[1] - own.edges[0]) if coarse else 0.0


def _gains(axes: Axes, named: list[tuple[str, Predictions]]) -> None:
    lowest = sorted(named, key=lambda entry: entry[1].gain)[:SHOWN_GAINS]
    gains = [own.gain for _, own in lowest]
    errors = [2 * own.gain_error for _, own in lowest]
    axes.barh(range(len(lowest)), gains, xerr=errors, color="0.7", ecolor="0.3")
    axes.set_yticks(range(len(lowest)), [name for name, _ in lowest], **PLAIN)
    axes.invert_yaxis()
    axes.axvline(0, color="black", linewidth=0.8)
    which = (
        f"The lowest {len(lowest)} of {len(named)} gains" if len(lowest) < len(named) else "Gain"
    )
    axes.set_title(which, fontsize=10)
    axes.set_xlabel("nats over the column's histogram, ± 2 standard errors")


def _calibration(axes: Axes, named: list[tuple[str, Predictions]]) -> None:
    named = sorted(named, key=lambda entry: -np.abs(entry[1].below - LEVELS).max())
    for _, own in named[NAMED_CURVES:]:
        axes.plot(LEVELS, own.below, color="0.8", linewidth=0.8)
    styles = zip(named, ["#D55E00", "#009E73", "#CC79A7"], strict=False)
    worst = [axes.plot(LEVELS, own.below, color=colour)[0] for (_, own), colour in styles]
    axes.plot([0, 1], [0, 1], "k--", linewidth=0.8)
    if worst:
        legend = axes.legend(worst, ["?"] * len(worst), title="furthest off", fontsize=8)
        for text, (name, _) in zip(legend.get_texts(), named, strict=False):
            text.set(
                text=name, **PLAIN
            )  # as a label, a name that starts with "_" would be left out
    axes.set_title("Calibration" if named else "Calibration: no numbers to check", fontsize=10)
    axes.set(xlabel="predicted quantile", ylabel="share of cells below it")


def _mark(axis: Axis, own: Positions) -> None:
    if not own.ticks:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        return
    crowded = own.is_label and isinstance(axis, XAxis) and sum(map(len, own.ticks.values())) > 24
    slant: dict[str, Any] = (
        {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    )
    axis.set_ticks(list(own.ticks), list(own.ticks.values()), **PLAIN, **slant)
