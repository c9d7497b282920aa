"""Real rows against synthetic ones: two-sample tests of whole rows, columns and pairs."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score

FOLDS = 3  # each model then learns from two thirds of the rows, at twice the cost of one fit
GROUPS = 6  # of a column's values: enough for a curve, and few enough for a hundred rows
FEWEST_MATCHES = 30  # rows whose value in a column recurs, below which it says nothing of others
CLEAR = 3  # standard errors, from which a mismatch of exact values counts
REPLICATES = 12  # which give the spread of a distance by chance to about a fifth


class ColumnGap(NamedTuple):
    """How far a column's synthetic cells are from its real ones."""

    column: int
    distance: float  # Kolmogorov and Smirnov's; labels count in the order of their codes
    error: float  # the standard deviation of the gap at the median, by chance


class PairGap(NamedTuple):
    """How far two columns' dependence in synthetic rows is from that in real ones."""

    first: int
    second: int
    excess: float  # the share of rows in the wrong groups, beyond what chance would put there
    error: float  # the standard deviation of that share by chance


def detector_auc(real: np.ndarray, synthetic: np.ndarray) -> float:
    """The cross-validated AUC of boosted trees on rows (N, D) and as many synthetic ones."""
    both = pd.DataFrame(np.vstack([real, synthetic[: len(real)]]))
    ranks = both.rank(method="dense").fillna(0).to_numpy()  # finite, whatever the cells
    is_real = np.arange(len(both)) < len(real)
    leaf = min(20, len(real) // 5)  # scikit-learn's default would never split a few rows
    trees = HistGradientBoostingClassifier(min_samples_leaf=leaf, random_state=0)
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    with warnings.catch_warnings():  # the trees' own threads leave the filters changed
        return float(cross_val_score(trees, ranks, is_real, cv=folds, scoring="roc_auc").mean())


def column_gaps(real: np.ndarray, synthetic: np.ndarray) -> list[ColumnGap]:
    """Of each column that has known cells in rows (N, D) and (M, D), from the widest down."""
    gaps = []
    for column, both in enumerate(zip(real.T, synthetic.T, strict=True)):
        first, second = (cells[~np.isnan(cells)] for cells in both)
        if len(first) and len(second):
            distance = ks_2samp(first, second, method="asymp").statistic
            gaps.append(ColumnGap(column, distance, np.sqrt(1 / len(first) + 1 / len(second)) / 2))
    return sorted(gaps, key=lambda gap: -gap.distance)


def worst_pairs(
    real: np.ndarray, synthetic: np.ndarray, is_label: list[bool], count: int
) -> list[PairGap]:
    """The ``count`` pairs of columns that differ most, from rows (N, D) and (M, D) with M > N."""
    pairs = zip(np.vstack([real, synthetic]).T, is_label, strict=True)
    groups = np.stack([_groups(cells, own) for cells, own in pairs], -1)
    rows = len(real)
    distance = _distance(groups[:rows], groups[rows:])
    rng = np.random.default_rng(0)
    shuffles = (rng.permutation(groups[rows:]) for _ in range(REPLICATES))
    by_chance = np.stack([_distance(own[:rows], own[rows:]) for own in shuffles])
    excess = distance - by_chance.mean(0)
    error = by_chance.std(0, ddof=1)
    for k in range(len(is_label)):  # six groups cannot show which store each customer has
        own, own_error = _mismatch(real, synthetic, k)
        for other in np.flatnonzero(own - CLEAR * own_error > 0):
            pair = min(k, other), max(k, other)
            if own[other] > excess[pair]:
                excess[pair], error[pair] = own[other], own_error[other]
    first, second = np.triu_indices(len(is_label), 1)
    worst = np.argsort(-excess[first, second], kind="stable")[:count]
    found = zip(first[worst].tolist(), second[worst].tolist(), strict=True)
    return [PairGap(a, b, float(excess[a, b]), float(error[a, b])) for a, b in found]


def _mismatch(real: np.ndarray, synthetic: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """How differently one column's exact value goes with each other's (D,), and the error.

    Among rows that share the value, it is how much more often two of one kind agree in the other
    column than a real and a synthetic one do.
    """
    ordered = [rows[~np.isnan(rows[:, k])] for rows in (real, synthetic)]
    ordered = [rows[rows[:, k].argsort(kind="stable")] for rows in ordered]
    values = ordered[0][:, k]
    starts = [np.searchsorted(rows[:, k], values) for rows in ordered]
    ends = [np.searchsorted(rows[:, k], values, "right") for rows in ordered]
    place = np.arange(len(values)) - starts[0]
    used = (place % 2 == 0) & (starts[0] + place + 1 < ends[0]) & (starts[1] + place + 1 < ends[1])
    if len(np.unique(values[used])) <= GROUPS or 2 * used.sum() < FEWEST_MATCHES:
        return np.zeros(real.shape[1]), np.ones(real.shape[1])

    (a, b), (c, d) = (
        [rows[(start + place)[used] + step] for step in (0, 1)]
        for rows, start in zip(ordered, starts, strict=True)
    )
    within = np.mean([a == b, c == d], 0)
    across = np.mean([a == c, a == d, b == c, b == d], 0)
    differences = np.ma.masked_where(np.isnan(a + b + c + d), within - across)
    count = differences.count(0).clip(min=1)
    return differences.mean(0).filled(0), np.sqrt(
        (differences.var(0).filled(0) + 1 / count) / count
    )


def _groups(cells: np.ndarray, is_label: bool) -> np.ndarray:
    """Each cell's (N,) quantile group, or its label's rank by frequency; -1 for a hole."""
    series = pd.Series(cells)
    if is_label:
        commonest = series.value_counts().index
        return np.minimum(commonest.get_indexer(series), GROUPS - 1)
    middle = (series.rank() - 0.5) / series.count()
    return np.floor(GROUPS * middle).fillna(-1).to_numpy(int)


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The total variation (D, D) between the dependence in two sets of grouped rows."""
    return np.abs(_dependence(first) - _dependence(second)).sum((1, 3)) / 2


def _dependence(groups: np.ndarray) -> np.ndarray:
    """Each pair's joint shares (D, G, D, G) where both are known, less those if independent."""
    rows, columns = groups.shape
    one_hot = (groups[..., None] == np.arange(GROUPS)).reshape(rows, -1).astype(np.float32)
    counts = (one_hot.T @ one_hot).reshape(columns, GROUPS, columns, GROUPS)
    joint = counts / counts.sum((1, 3), keepdims=True).clip(min=1)
    return joint - joint.sum(1, keepdims=True) * joint.sum(3, keepdims=True)
