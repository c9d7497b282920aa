"""Whether the rows with some label are predicted or drawn worse than by counting them.

Counting means a histogram of a column within the label's rows. The nats by which the model trails
it are judged by a G-test, which allows for chance in the training rows as well as in these.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtrc, rel_entr, xlogy

from ..asking.answers import Answers
from ..columns.column import TableColumn, surprise
from .predictions import CELLS_PER_BIN, evaluate

FEWEST_ROWS = 2 * CELLS_PER_BIN  # of a label that is checked
MAX_LABELS = 100  # of one column, the commonest
BINS = 24  # of a number, which each label merges into the classes of its own histogram
CLASSES = 6


class GroupGap(NamedTuple):
    """How far the model trails counting, for one column in the rows with one label."""

    by: int  # the label's column
    code: float
    column: int  # which is ``by`` itself for the label's share of the rows
    loss: float  # nats a row
    chance: float  # of so large a loss, times the number of those that were looked at


class Members(NamedTuple):
    """The P pairs of a group and one of its rows, sorted by both."""

    group: np.ndarray
    row: np.ndarray
    groups: int

    def select(self, pairs: np.ndarray) -> Self:
        return self._replace(group=self.group[pairs], row=self.row[pairs])

    def sizes(self) -> np.ndarray:
        return np.bincount(self.group, minlength=self.groups)

    def places(self) -> np.ndarray:
        """How many rows of its group come before each (P,)."""
        return np.arange(len(self.group)) - np.searchsorted(self.group, self.group)

    def counts(self, bins: np.ndarray, size: int) -> np.ndarray:
        """Each group's histogram (G, size) of the rows' bins (N,), where -1 is a hole."""
        cells = self.group * (size + 1) + bins[self.row] + 1
        return np.bincount(cells, minlength=self.groups * (size + 1)).reshape(-1, size + 1)[:, 1:]


class Partition(NamedTuple):
    """A number's ranges, or the commonest labels. One more bin holds the rest."""

    points: np.ndarray  # the closed ends of the ranges, or the labels' codes, ascending
    is_label: bool

    @classmethod
    def of(cls, column: TableColumn, cells: np.ndarray) -> Self:
        if not column.variable.scaled:
            return cls(_commonest(cells), True)
        known = np.sort(cells[np.isfinite(cells)])
        size = max(math.ceil(len(known) / BINS), 1)
        return cls(np.unique(known[size - 1 :: size]), False)

    @property
    def size(self) -> int:
        return len(self.points) + 1

    def locate(self, cells: np.ndarray) -> np.ndarray:
        """The bin (N,) of each cell, or -1 for a hole."""
        index = np.searchsorted(self.points, cells)
        if self.is_label:
            index[~np.isin(cells, self.points)] = len(self.points)
        return np.where(np.isnan(cells), -1, index)

    def predicted(self, answers: Answers, x: np.ndarray, k: int) -> np.ndarray:
        """Each one's probability (N, B) in column ``k``, given the other cells of rows (N, D)."""
        found = evaluate(answers, x, k, self.points[:, None].repeat(len(x), 1)).T
        return np.diff(found.cumsum(-1) if self.is_label else found, prepend=0, append=1)

    def classes(self, counts: np.ndarray) -> np.ndarray:
        """Each bin's class (G, B, C), one-hot, such that a group's counts (G, B) fill them."""
        if self.is_label:
            rank = (-counts).argsort(kind="stable").argsort()
            own = np.where(counts >= CELLS_PER_BIN, rank.clip(max=CLASSES - 1), CLASSES - 1)
        else:
            total = counts.sum(-1, keepdims=True).clip(min=1)
            wanted = (total // CELLS_PER_BIN).clip(1, CLASSES)
            own = np.minimum(wanted * (counts.cumsum(-1) - counts / 2) // total, wanted - 1)
        return own[..., None] == np.arange(CLASSES)


class Groups:
    """The G labels that enough of the held-out rows (N, D) have, with their true cells."""

    def __init__(self, columns: Sequence[TableColumn], real: np.ndarray) -> None:
        self.columns = columns
        self.real = real
        self.labels = [
            (k, code)
            for k, column in enumerate(columns)
            if not column.variable.scaled
            for code in _commonest(real[:, k], FEWEST_ROWS).tolist()
        ]
        self.members = self._members(real)
        self.by = np.array([k for k, _ in self.labels], int)
        counts = self._against_the_rest(real, self.members)
        self.shares = counts[:, 0] / counts.sum(-1)
        self.trained = self.shares * np.array([column.seen for column in columns])[self.by]

    def balanced(self, most: int) -> tuple[np.ndarray, Members]:
        """At most so many rows, made of the first few of each group, and their places in them."""
        places = self.members.places()
        needed_from = np.full(len(self.real), math.inf)
        np.minimum.at(needed_from, self.members.row, places)
        limit = np.sort(needed_from)[most] if most < len(self.real) else math.inf
        members = self.members.select(places < limit)
        rows, index = np.unique(members.row, return_inverse=True)
        return rows, members._replace(row=index)

    def predicted_gaps(
        self, answers: Answers, x: np.ndarray, cells: np.ndarray, members: Members
    ) -> list[GroupGap]:
        """From rows (n, D) that the model can read, their true ``cells``, and their groups."""
        gaps = []
        for k, column in enumerate(self.columns):
            own = members.select(~np.isnan(cells[members.row, k]) & (self.by[members.group] != k))
            meant = column.meant(cells[:, k])
            bins = Partition.of(column, meant)
            if not len(own.row) or bins.size == 1:
                continue
            index = bins.locate(meant)
            counts = own.counts(index, bins.size)
            classes = bins.classes(counts)
            probs = np.zeros((len(x), bins.size))
            probs[index >= 0] = bins.predicted(answers, x[index >= 0], k)
            together = classes.argmax(-1)[own.group]  # (P, B)
            together = together == together[np.arange(len(own.row)), index[own.row], None]
            mass = (probs[own.row] * together).sum(-1).clip(min=math.exp(surprise(len(x))))
            by_model = np.bincount(own.group, np.log(mass), own.groups)
            observed = _merged(counts, classes)
            size = observed.sum(-1).clip(min=1)
            loss = (xlogy(observed, observed / size[:, None]).sum(-1) - by_model) / size
            statistic = 2 * loss.clip(min=0) / (1 / size + 1 / self.trained)
            gaps += self._gaps(np.full_like(self.by, k), observed, loss, statistic)
        return _corrected(gaps)

    def drawn_gaps(self, synthetic: np.ndarray, rows: np.ndarray) -> list[GroupGap]:
        """From synthetic rows (M, D). Some ``rows`` of the real ones set the bins."""
        drawn = self._members(synthetic)
        observed = self._against_the_rest(self.real, self.members)
        found = self._against_the_rest(synthetic, drawn)
        loss, statistic = _compared(observed, found, self.trained / self.shares)
        gaps = self._gaps(self.by, observed, loss / self.shares, statistic)
        for k, column in enumerate(self.columns):
            bins = Partition.of(column, self.real[rows, k])
            counts = self.members.counts(bins.locate(self.real[:, k]), bins.size)
            classes = bins.classes(counts)
            observed = _merged(counts, classes)
            found = _merged(drawn.counts(bins.locate(synthetic[:, k]), bins.size), classes)
            loss, statistic = _compared(observed, found, self.trained)
            gaps += self._gaps(np.full_like(self.by, k), observed, loss, statistic)
        return _corrected(gaps)

    def _members(self, x: np.ndarray) -> Members:
        rows = [np.flatnonzero(x[:, k] == code) for k, code in self.labels]
        group = np.arange(len(rows)).repeat([len(own) for own in rows])
        return Members(group, np.concatenate([group[:0], *rows]), len(rows))

    def _against_the_rest(self, x: np.ndarray, members: Members) -> np.ndarray:
        """How many rows (G, 2) have each label, and how many have another in its column."""
        known = (~np.isnan(x)).sum(0)[self.by]
        return np.stack([members.sizes(), known - members.sizes()], -1)

    def _gaps(
        self, columns: np.ndarray, observed: np.ndarray, loss: np.ndarray, statistic: np.ndarray
    ) -> list[GroupGap]:
        """Those of the groups with enough cells in their histograms (G, C) of some columns (G,)."""
        freedom = ((observed > 0).sum(-1) - 1).clip(min=1)
        chance = chdtrc(freedom, statistic)
        return [
            GroupGap(*self.labels[group], columns[group], loss[group], chance[group])
            for group in np.flatnonzero(observed.sum(-1) >= FEWEST_ROWS)
        ]


def _compared(
    real: np.ndarray, drawn: np.ndarray, trained: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The divergence and the G-statistic (G,) between histograms (G, C).

    However many the draws, they are worth no more than the rows (G,) that trained their model.
    """
    real_shares = real / real.sum(-1, keepdims=True).clip(min=1)
    drawn = drawn + real_shares  # one more draw, so that no class is impossible
    draws = drawn.sum(-1, keepdims=True).clip(min=1)
    loss = rel_entr(real_shares, drawn / draws).sum(-1)
    both = np.stack([real, drawn / (1 + draws / trained[:, None])])
    expected = both.sum(0) * both.sum(-1, keepdims=True) / both.sum((0, 2))[:, None].clip(min=1)
    return loss, 2 * rel_entr(both, expected).sum((0, 2)).clip(min=0)


def _commonest(cells: np.ndarray, fewest: int = 1) -> np.ndarray:
    """The ascending codes of the commonest labels that training showed, among some cells (N,)."""
    codes, counts = np.unique(cells[cells >= 0], return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:MAX_LABELS]
    return np.sort(codes[kept[counts[kept] >= fewest]])


def _merged(counts: np.ndarray, classes: np.ndarray) -> np.ndarray:
    return (counts[..., None] * classes).sum(1)


def _corrected(gaps: list[GroupGap]) -> list[GroupGap]:
    """By Bonferroni's rule, and from the largest loss down."""
    corrected = [gap._replace(chance=gap.chance * len(gaps)) for gap in gaps]
    return sorted(corrected, key=lambda gap: -gap.loss)
