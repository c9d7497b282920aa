"""A missingness model: a chain of decision trees for which cells of a row are missing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from ..._variables import Variable

MAX_ROWS = 10_000  # which give a share of missing cells to half a percent
MIN_ROWS = 500  # which still show a strong link, however wide the table
WORK = 2**24  # rows x columns x trees: a few seconds, which sets the rows of a wide table
MAX_LABELS = 30  # of one column; a rarer label has too few rows to earn a split
MAX_LEAVES = 64  # which bounds a saved file's size
BITS = 9  # that a split must save, beyond those that name it; chance does so about once in 2**BITS


class RowFeature(NamedTuple):
    """An input of the trees: whether a cell has a certain label, or its distance from a number."""

    column: int
    value: float
    is_label: bool


class MissingnessTree(NamedTuple):
    """The chance that one column is missing. Each list has an entry for each node."""

    column: int
    feature: list[int]
    threshold: list[float]
    left: list[int]  # below 0 in a leaf
    right: list[int]
    chance: list[float]

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The chance (N,) in each row of features (N, F)."""
        feature, threshold, left, right, chance = map(np.array, self[1:])
        node = np.zeros(len(features), int)
        for _ in range(len(left)):
            if not len(rows := np.flatnonzero(left[node] >= 0)):
                break
            at = node[rows]
            node[rows] = np.where(features[rows, feature[at]] <= threshold[at], left[at], right[at])
        return chance[node]

    def least_chance(self, features: np.ndarray) -> np.ndarray:
        """The lowest chance (N,) that any values in place of the NaN features (N, F) could give."""
        reached = {0: np.ones(len(features), bool)}
        least = np.ones(len(features))
        for node, left in enumerate(self.left):  # a parent comes before its children
            rows = reached.pop(node)
            if left < 0:
                least[rows] = np.minimum(least[rows], self.chance[node])
            else:
                feature = features[:, self.feature[node]].astype(float)
                reached[left] = rows & ~(feature > self.threshold[node])
                reached[self.right[node]] = rows & ~(feature <= self.threshold[node])
        return least


@dataclass(frozen=True)
class Missingness:
    """A tree for each column with holes. It sees the row, and the earlier trees' holes."""

    row_features: list[RowFeature]
    trees: list[MissingnessTree]

    @classmethod
    def fit(
        cls,
        x: np.ndarray,
        variables: Sequence[Variable],
        weights: np.ndarray | None,
        seed: int,
    ) -> Self:
        """From training rows (N, D) with NaN, and their weights (N,)."""
        rng = np.random.default_rng(seed)
        pairs = x.shape[1] * max(np.isnan(x).any(0).sum(), 1)
        rows = rng.permutation(len(x))[: np.clip(WORK // pairs, MIN_ROWS, MAX_ROWS)]
        missing = np.isnan(x[rows])
        holed = [c for c in np.argsort(missing.sum(0), kind="stable") if missing[:, c].any()]
        if not holed:
            return cls([], [])
        filled = x[rows]
        row_features = []
        for column, cells in enumerate(x.T):
            known = cells[~np.isnan(cells)]
            # Values from other rows cannot give away which cells were missing.
            filled[missing[:, column], column] = rng.choice(known, missing[:, column].sum())
            row_features += _column_features(column, known, not variables[column].scaled)
        features = np.hstack([_features(row_features, filled), missing[:, holed]], dtype=np.float32)
        bits = BITS + np.log2(features.shape[1] * len(holed))
        trees = []
        for step, column in enumerate(holed):
            tree = DecisionTreeClassifier(
                criterion="entropy",
                max_leaf_nodes=MAX_LEAVES,
                min_impurity_decrease=bits / len(rows),
                random_state=0,
            )
            seen = features[:, : len(row_features) + step]
            tree.fit(seen, missing[:, column], None if weights is None else weights[rows])
            trees.append(_plain_tree(int(column), tree))
        return cls(row_features, trees)

    @property
    def informative(self) -> bool:
        """Whether some cells' values bear on which cells are missing."""
        return any(
            0 <= feature < len(self.row_features) for tree in self.trees for feature in tree.feature
        )

    def draw(
        self, x: np.ndarray, known: np.ndarray, present: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which cells of complete rows to leave out, if some are known to be present.

        Args:
            x: S completions (S, R, D) of R rows.
            known: Those rows (R, D), with NaN where the completions differ.
            present: The cells (R, D) that are never left out.
            rng: The source of randomness.

        Returns:
            The missing cells (S, R, D), and the likelihood (S, R) that the ``present`` cells are
            so, as a share of the most that any completion could have. Keeping each completion
            with that chance conditions on their presence.
        """
        rows = x.reshape(-1, x.shape[-1])
        columns = [tree.column for tree in self.trees]
        undecided = np.where(present[:, columns], 0, np.nan)
        certain = np.hstack([_features(self.row_features, known), undecided])
        room = np.zeros((len(rows), len(columns)), np.float32)
        features = np.hstack([_features(self.row_features, rows), room])
        missing = np.zeros(x.shape, bool)
        likelihood = np.ones(x.shape[:-1])
        for step, tree in enumerate(self.trees):
            chance = tree.predict(features).reshape(likelihood.shape)
            stays = present[:, tree.column]
            missing[..., tree.column] = (rng.random(chance.shape) < chance) & ~stays
            features[:, len(self.row_features) + step] = missing[..., tree.column].ravel()
            most = 1 - tree.least_chance(certain)
            telling = stays & (most > 0)  # if no completion has the cell, all are as good
            likelihood[:, telling] *= (1 - chance[:, telling]) / most[telling]
        return missing, likelihood

    def dump(self) -> list[Any]:
        return [self.row_features, self.trees]

    @classmethod
    def load(cls, row_features: list[Any], trees: list[Any]) -> Self:
        return cls(
            [RowFeature(*feature) for feature in row_features],
            [MissingnessTree(*tree) for tree in trees],
        )


def _column_features(column: int, known: np.ndarray, is_label: bool) -> list[RowFeature]:
    if not is_label:
        centre = np.quantile(known, [0.4, 0.5, 0.6]).mean()  # the median is a training cell
        return [RowFeature(column, float(centre), False)]
    codes, counts = np.unique(known, return_counts=True)
    commonest = codes[np.argsort(-counts, kind="stable")[:MAX_LABELS]]
    return [RowFeature(column, code, True) for code in commonest.tolist()]


def _features(row_features: list[RowFeature], x: np.ndarray) -> np.ndarray:
    """(N, F), with NaN for unknown cells. Trees need float32, whose range ``arcsinh`` respects."""
    features = np.empty((len(x), len(row_features)), np.float32)
    for k, feature in enumerate(row_features):
        offset = x[:, feature.column] - feature.value
        features[:, k] = 1 - np.abs(np.sign(offset)) if feature.is_label else np.arcsinh(offset)
    return features


def _plain_tree(column: int, fitted: DecisionTreeClassifier) -> MissingnessTree:
    tree = fitted.tree_
    return MissingnessTree(
        column=column,
        feature=tree.feature.tolist(),
        threshold=tree.threshold.tolist(),
        left=tree.children_left.tolist(),
        right=tree.children_right.tolist(),
        chance=tree.value[:, 0, -1].tolist(),
    )
