"""A table's report: its figures, and what they mean in plain lines."""

import math
import textwrap
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..asking.answers import Answers
from ..columns.column import TableColumn
from ..columns.values import shortened
from ..reading.layout import Layout
from ..reading.orders import ColumnOrder
from .clock_parts import clock_parts, later_cells
from .groups import GroupGap, Groups
from .predictions import Predictions, is_network, predict
from .two_samples import ColumnGap, PairGap, column_gaps, detector_auc, worst_pairs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_ROWS = 10  # of which each fold of the detector gets a few
MAX_ROWS = 2000  # which give a coverage and an AUC to about 0.01
WIDE_ROWS = 500  # the fewest to which a wide table is cut
MAX_CELLS = 50_000  # that are predicted, which takes seconds
NETWORK_CELLS = 2000  # the same with edges, where a cell may take hundreds of particles
NETWORK_ROWS = 100  # the fewest then
GROUP_CELLS = 500_000  # that are searched for the rows of rare labels, and drawn for them
SYNTHETIC_ROWS = 3  # for each real one, so that chance lies mostly with the real ones
FEWEST_SYNTHETIC = 1500  # which give a smooth histogram
PAIRS = 4  # that are kept, and drawn
NAMED = 4  # columns or pairs in a line
LONGEST_NAME = 40

# A fault must be large enough to matter, and too large for chance even among 100 columns.
ERRORS = 3.5  # standard errors
PAIR_ERRORS = 5  # more, since pairs are many and their error is a rough estimate
KS_ERRORS = 4.5  # the same chance for the largest gap between two CDFs
GROUP_CHANCE = 0.001  # of any false alarm among all the labels and columns
LOSS = 0.05  # nats
GROUP_LOSS = 0.02  # as when a share of 27% is taken for 19%
MISCOVERAGE = 0.05
GAP = 0.1  # between the CDFs of a column's real and synthetic cells
MISPLACED = 0.05  # of the rows
CLOSE_AUC = 0.65  # a few thousand rows of a real table reach about this
POOR_AUC = 0.8

Sampler = Callable[[int, bool], pd.DataFrame]  # of so many rows, with or without holes

# pandas and scikit-learn save and restore the warning filters, which two threads cannot do at once.
_one_at_a_time = threading.Lock()


class TableReport:
    """How well a table describes held-out rows. Printed, it says so in a few lines.

    Attributes:
        columns: A frame with a row for each modelled column. ``gain`` is the nats by which the
            model, given the row's other cells, beats the column's own histogram. ``coverage`` is
            the share of cells in their 90% intervals, and NaN for labels.
        detector_auc: How well boosted trees tell synthetic rows from the held-out ones, from 0.5
            for not at all to 1 for always.
    """

    def __init__(
        self,
        columns: list[TableColumn],
        real: np.ndarray,
        synthetic: np.ndarray,
        predictions: list[Predictions],
        orders: list[ColumnOrder],
        has_later: bool,
        group_gaps: tuple[list[GroupGap], list[GroupGap]],
    ) -> None:
        self._predicted_groups, self._drawn_groups = group_gaps
        self._orders = orders
        self._has_later = has_later
        self._columns = columns
        self._real = real
        self._synthetic = synthetic
        self._predictions = predictions
        is_label = [not column.variable.scaled for column in columns]
        self._gaps = column_gaps(real, synthetic)
        self._pairs = worst_pairs(real, synthetic, is_label, PAIRS)
        self.detector_auc = detector_auc(real, synthetic)
        self.columns = pd.DataFrame(
            [(own.gain, own.coverage) for own in predictions],
            index=pd.Index([column.name for column in columns[: len(predictions)]]),
            columns=["gain", "coverage"],
        )

    def plot(self) -> "Figure":
        """Real beside synthetic columns, the pairs that are kept worst, gains and calibration.

        Of many columns it shows those that differ most. It needs Matplotlib.
        """
        from .picture import draw  # Matplotlib is optional

        rows = self._real, self._synthetic
        return draw(self._columns, *rows, self._predictions, self._gaps, self._pairs)

    def __repr__(self) -> str:
        faults = self._faults()
        verdict = "The fit has faults" if faults else "No fault found"
        gains = self.columns.gain
        lines = [
            f"{verdict} on {len(self._real):,} held-out rows.",
            f"Given the rest of its row, a cell gains {gains.mean():.2f} nats over its histogram.",
        ]
        if self.columns.coverage.notna().any():
            lines.append(f"90% intervals hold {self.columns.coverage.mean():.0%} of the numbers.")
        if self.detector_auc < POOR_AUC:
            how = "hard to tell" if self.detector_auc < CLOSE_AUC else "sometimes told"
            lines.append(f"Synthetic rows are {how} from real ones (AUC {self.detector_auc:.2f}).")
        names = [_name(column) for column in self._columns]
        if orders := [f"{names[lower]} ≤ {names[upper]}" for lower, upper in self._orders]:
            lines.append(_listing("Orders that every training row kept, as samples do", orders))
        if self._has_later:
            lines.append("Times soon after the training span are checked only for their calendar.")
        if unchecked := [names[k] for k in np.flatnonzero(gains.isna())]:
            lines.append(_listing("Not checked, for lack of known cells", unchecked))
        lines += [f"- {fault}" for fault in faults]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)

    def _faults(self) -> list[str]:
        pairs = zip(map(_name, self._columns), self._predictions, strict=False)
        checked = [(name, own) for name, own in pairs if own.cells > 1]
        by_gain = sorted(checked, key=lambda entry: entry[1].gain)
        off = [(name, own) for name, own in checked if _is_miscovered(own)]
        off.sort(key=lambda entry: -abs(entry[1].coverage - 0.9))
        shifted = [gap.column for gap in self._gaps if _differs(gap)]
        losing = [k for k, own in enumerate(self._predictions) if _loses(own)]
        found = {
            "Predicted worse than by a histogram": [
                f"{name} ({own.gain:.2f})" for name, own in by_gain if _loses(own)
            ],
            "Intervals hold too few": [
                f"{name} ({own.coverage:.0%})" for name, own in off if own.coverage < 0.9
            ],
            "Intervals are too wide": [
                f"{name} ({own.coverage:.0%})" for name, own in off if own.coverage > 0.9
            ],
            "Synthetic values differ from real ones": [_name(self._columns[k]) for k in shifted],
            "Dependence is kept badly, worst in": [
                f"{_name(self._columns[pair.first])} with {_name(self._columns[pair.second])}"
                for pair in self._pairs
                if _is_lost(pair) and not {pair.first, pair.second} & set(shifted)
            ],
            "Predicted worse than by counting, for rows where": self._groups(
                self._predicted_groups, losing + shifted
            ),
            "Drawn worse than by counting, for rows where": self._groups(
                self._drawn_groups, shifted
            ),
        }
        faults = [_listing(fault, names) for fault, names in found.items() if names]
        if self.detector_auc >= POOR_AUC:
            auc = f"AUC {self.detector_auc:.2f}"
            faults.append(f"Synthetic rows are easily told from real ones ({auc}).")
        return faults

    def _groups(self, gaps: list[GroupGap], named: list[int]) -> list[str]:
        """Each label with a fault, and its worst column of those that are not ``named`` already."""
        worst: dict[tuple[int, float], str] = {}
        for gap in gaps:
            if gap.loss > GROUP_LOSS and gap.chance < GROUP_CHANCE and gap.column not in named:
                what = "its share" if gap.column == gap.by else _name(self._columns[gap.column])
                worst.setdefault((gap.by, gap.code), what)
        return [f"{_label(self._columns[k], code)} ({what})" for (k, code), what in worst.items()]


def assess(layout: Layout, answers: Answers, df: pd.DataFrame, sample: Sampler) -> TableReport:
    """The report on a held-out frame."""
    df = df[df[layout.modelled].notna().any(axis=1).to_numpy()]
    if len(df) < MIN_ROWS:
        raise ValueError(
            f"held_out has {len(df)} rows with a known cell, expected {MIN_ROWS} or more"
        )
    order = np.random.default_rng(0).permutation(len(df))
    with _one_at_a_time:
        return _assess(layout, answers, df.iloc[order[: _rows_for_groups(layout)]], sample)


def _assess(layout: Layout, answers: Answers, df: pd.DataFrame, sample: Sampler) -> TableReport:
    rows = np.clip(MAX_CELLS // len(layout.columns), WIDE_ROWS, MAX_ROWS)
    predicted = max(NETWORK_CELLS // len(layout.columns), NETWORK_ROWS)
    predicted = min(predicted, rows) if is_network(answers) else rows
    group_gaps = _group_gaps(layout, answers, df, sample, predicted)
    df = df.iloc[:rows]
    rng = np.random.default_rng(0)
    real = layout.true_cells(df, range(len(layout.columns)))
    holes = np.isnan(real)
    count = max(SYNTHETIC_ROWS * len(df), FEWEST_SYNTHETIC)
    synthetic = layout.encode(sample(count, bool(holes.any())))
    # It is no fault of the model if a column is empty here, or had no holes in training.
    copied = holes.all(0) | ~np.isnan(synthetic).any(0)
    synthetic[rng.choice(holes, count) & copied] = math.nan

    parts, real_parts, synthetic_parts = clock_parts(layout.columns, real, synthetic)
    later = later_cells(layout.columns, real)
    synthetic[rng.random((count, 1)) < later.sum(0) / (~holes).sum(0).clip(min=1)] = math.nan
    real[later] = math.nan

    x = layout.read(df.iloc[:predicted]).x
    cells = layout.timeline.dequantised(real[: len(x)])
    predictions = [predict(answers, x, k, own) for k, own in enumerate(cells.T)]
    for k in np.flatnonzero(later.any(0)):
        if not predictions[k].cells:  # the model takes a later time as given, and so gains nothing
            predictions[k] = predictions[k]._replace(gain=0.0)
    both = np.hstack([real, real_parts]), np.hstack([synthetic, synthetic_parts])
    columns = layout.columns + parts
    return TableReport(columns, *both, predictions, layout.orders, bool(later.any()), group_gaps)


def _group_gaps(
    layout: Layout, answers: Answers, df: pd.DataFrame, sample: Sampler, predicted: int
) -> tuple[list[GroupGap], list[GroupGap]]:
    """Those of the predictions, of which so many rows may be made, and those of the draws."""
    real = layout.true_cells(df, range(len(layout.columns)))
    has_holes = bool(np.isnan(real).any())
    real[later_cells(layout.columns, real)] = math.nan
    groups = Groups(layout.columns, real)
    if not groups.labels:
        return [], []
    rows, members = groups.balanced(predicted)
    x = layout.read(df.iloc[rows]).x
    cells = layout.timeline.dequantised(real[rows])
    count = min(SYNTHETIC_ROWS * len(df), _rows_for_groups(layout))
    synthetic = layout.encode(sample(count, has_holes))
    return groups.predicted_gaps(answers, x, cells, members), groups.drawn_gaps(synthetic, rows)


def _rows_for_groups(layout: Layout) -> int:
    return max(GROUP_CELLS // len(layout.columns), MAX_ROWS)


def _loses(own: Predictions) -> bool:
    return own.cells >= MIN_ROWS and -own.gain > max(LOSS, ERRORS * own.gain_error)


def _is_miscovered(own: Predictions) -> bool:
    error = math.sqrt(0.9 * 0.1 / own.cells)
    return abs(own.coverage - 0.9) > max(MISCOVERAGE, ERRORS * error)


def _differs(gap: ColumnGap) -> bool:
    return gap.distance > max(GAP, KS_ERRORS * gap.error)


def _is_lost(pair: PairGap) -> bool:
    return pair.excess > max(MISPLACED, PAIR_ERRORS * pair.error)


def _name(column: TableColumn) -> str:
    return shortened(column.name, LONGEST_NAME)


def _label(column: TableColumn, code: float) -> str:
    return f"{_name(column)} is {shortened(column.decode(np.array([code]))[0], LONGEST_NAME)}"


def _listing(heading: str, names: list[str]) -> str:
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return f"{heading}: {', '.join(names[:NAMED])}{more}."
