"""Which cells of a row are missing, given what the row holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from .._variables import Variable

MAX_ROWS = 10_000
MIN_ROWS = 500
WORK = 2**24  # rows x columns x trees, which sets the rows of a wide table
MAX_LABELS = 30  # of one column that a tree may ask about
MAX_LEAVES = 64
BITS = 9  # that a split must save, beyond those that name its tree and its feature


class Probe(NamedTuple):
    """A feature of a row: whether a cell is a label, or how far it is above a number."""

    column: int
    value: float
    is_label: bool


class Tree(NamedTuple):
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


@dataclass(frozen=True)
class Holes:
    """A chain of small trees, each of which sees the row and the holes of the trees before it."""

    probes: list[Probe]
    trees: list[Tree]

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
        probes = []
        for column, cells in enumerate(x.T):
            known = cells[~np.isnan(cells)]
            # Values from other rows cannot give away which cells were missing.
            filled[missing[:, column], column] = rng.choice(known, missing[:, column].sum())
            probes += _probes(column, known, not variables[column].scaled)
        features = np.hstack([_features(probes, filled), missing[:, holed]], dtype=np.float32)
        bits = BITS + np.log2(features.shape[1] * len(holed))
        trees = []
        for step, column in enumerate(holed):
            tree = DecisionTreeClassifier(
                criterion="entropy",
                max_leaf_nodes=MAX_LEAVES,
                min_impurity_decrease=bits / len(rows),
                random_state=0,
            )
            seen = features[:, : len(probes) + step]
            tree.fit(seen, missing[:, column], None if weights is None else weights[rows])
            trees.append(_plain_tree(int(column), tree))
        return cls(probes, trees)

    @property
    def informative(self) -> bool:
        """Whether some cells' values bear on which cells are missing."""
        return any(
            0 <= feature < len(self.probes) for tree in self.trees for feature in tree.feature
        )

    def draw(self, x: np.ndarray, seed: int) -> np.ndarray:
        """Which cells (N, D) of complete rows to leave out."""
        rng = np.random.default_rng(seed)
        missing = np.zeros(x.shape, bool)
        room = np.zeros((len(x), len(self.trees)), np.float32)
        features = np.hstack([_features(self.probes, x), room])
        for step, tree in enumerate(self.trees):
            missing[:, tree.column] = rng.random(len(x)) < tree.predict(features)
            features[:, len(self.probes) + step] = missing[:, tree.column]
        return missing

    def dump(self) -> list[Any]:
        return [self.probes, self.trees]

    @classmethod
    def load(cls, probes: list[Any], trees: list[Any]) -> Self:
        return cls([Probe(*probe) for probe in probes], [Tree(*tree) for tree in trees])


def _probes(column: int, known: np.ndarray, is_label: bool) -> list[Probe]:
    if not is_label:
        return [Probe(column, float(np.median(known)), False)]
    codes, counts = np.unique(known, return_counts=True)
    commonest = codes[np.argsort(-counts, kind="stable")[:MAX_LABELS]]
    return [Probe(column, code, True) for code in commonest.tolist()]


def _features(probes: list[Probe], x: np.ndarray) -> np.ndarray:
    """In float32, as the trees need them, which ``arcsinh`` keeps any number within."""
    features = np.empty((len(x), len(probes)), np.float32)
    for k, probe in enumerate(probes):
        offset = x[:, probe.column] - probe.value
        features[:, k] = offset == 0 if probe.is_label else np.arcsinh(offset)
    return features


def _plain_tree(column: int, fitted: DecisionTreeClassifier) -> Tree:
    tree = fitted.tree_
    return Tree(
        column=column,
        feature=tree.feature.tolist(),
        threshold=tree.threshold.tolist(),
        left=tree.children_left.tolist(),
        right=tree.children_right.tolist(),
        chance=tree.value[:, 0, -1].tolist(),
    )
