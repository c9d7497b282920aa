"""Local scores: the log-evidence for a child given its parents, less a cost for each edge."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from . import tables
from .regressions import CountModel, LogisticModel, StudentModel, TobitModel
from .ridge import GROUP_COST, gram
from .rows import CompletedData, FamilyData

Parents = frozenset[int]

LINEAR_FEATURES = 7  # of a column of numbers, in the least-squares score
SLOPE_COST = 1.5  # nats for each of its slopes, a little more than AIC's 1
ROWS_PER_CELL = 5  # a table with more needs no regression beside it
MISFIT = 0.1  # nats more for an edge of a number, times the root of the number of rows
SIGNIFICANT = 3.5  # standard deviations of a residual's correlation, which chance seldom reaches
EDGE_COST = 1.5  # nats, besides the logarithm of the number of nodes


class LocalModel(Protocol):
    """A child's conditional, fitted to a family."""

    evidence: float

    def log_prob(self, family: FamilyData) -> np.ndarray:
        """The log-density (N,) of each row's child."""

    def residuals(self, family: FamilyData) -> np.ndarray:
        """What the model leaves unexplained (R, N), with zero mean if it is right."""


class TwoPartModel:
    """Whether a number lies off its point mass and, if so, where (Cragg 1971)."""

    def __init__(self, family: FamilyData) -> None:
        self.whether = _best_for_codes(family)
        self.where = _best_density(family[family.child.codes == 1])
        self.evidence = self.whether.evidence + self.where.evidence

    def log_prob(self, family: FamilyData) -> np.ndarray:
        return self.whether.log_prob(family) + family.child.codes * self.where.log_prob(family)

    def residuals(self, family: FamilyData) -> np.ndarray:
        where = family.child.codes * self.where.residuals(family)
        return np.concatenate([self.whether.residuals(family), where])


def best_model(family: FamilyData) -> LocalModel:
    """Fit each kind of conditional that suits the family, and keep the most evident."""
    column = family.child.column
    if column.tabular:
        return _best_for_codes(family)
    if not family.weights @ family.child.codes:  # no row shows anything but a point mass
        return _best_for_codes(family)
    models = [TwoPartModel(family) if column.levels else _best_density(family)]
    if column.censored:
        models += [TobitModel(family, warp) for warp in column.warps]
    if column.lowest is not None:
        models.append(CountModel(family))
    return max(models, key=lambda model: model.evidence)


def _best_density(family: FamilyData) -> LocalModel:
    models = [StudentModel(family, warp) for warp in family.child.column.warps]
    return max(models, key=lambda model: model.evidence)


def _best_for_codes(family: FamilyData) -> LocalModel:
    if not tables.suits(family):
        return LogisticModel(family)
    models: list[LocalModel] = [tables.TableModel(family)]
    if len(family.parents) > 1 and tables.cells(family) * ROWS_PER_CELL > family.weights.sum():
        models.append(LogisticModel(tables.pooled(family)))
    return max(models, key=lambda model: model.evidence)


def best_evidence(family: FamilyData) -> float:
    """The log-evidence of the best account of the child."""
    if not (family.child.column.tabular and tables.suits(family)):
        return best_model(family).evidence
    family = tables.pooled(family)
    return max(best_model(family).evidence, tables.nested_evidence(family))


class GraphScore(ABC):
    """A graph's score is the sum of its families' scores, each of which is computed once."""

    def __init__(self, rows: CompletedData) -> None:
        self.rows = rows
        # The more pairs there are, the more of them look linked by chance.
        chance = EDGE_COST + math.log(len(rows.cells))
        # A regression is never quite right, and with enough rows any neighbour mends it a little.
        # What the edge pays for its first group of features counts towards this.
        misfit = MISFIT * math.sqrt(rows.weights.max(0).sum()) - GROUP_COST
        tabular = np.array([cells.column.tabular for cells in rows.cells])
        self.edge_costs = np.where(tabular & tabular[:, None], chance, chance + misfit).tolist()
        self.work = 0  # a measure of the time spent, which unlike a clock repeats
        self._cache: dict[tuple[int, Parents], float] = {}

    def __call__(self, child: int, parents: Parents) -> float:
        if (child, parents) not in self._cache:
            self.work += (1 + len(parents)) ** 3
            scored = self.rows.weights[child].any()
            evidence = self.evidence(child, sorted(parents)) if scored else 0.0
            self._cache[child, parents] = evidence - self.cost(child, parents)
        return self._cache[child, parents]

    def cost(self, child: int, parents: Iterable[int]) -> float:
        """The evidence that these edges must bring."""
        return sum(self.edge_costs[child][parent] for parent in parents)

    @abstractmethod
    def evidence(self, child: int, parents: Sequence[int]) -> float:
        """The log-evidence, up to a constant for each child."""

    @abstractmethod
    def suggest(self, child: int, parents: Parents, others: Sequence[int]) -> list[int]:
        """Those of ``others`` that may be worth adding as a parent, the most promising first."""


class LeastSquaresScore(GraphScore):
    """Tables among labels, and otherwise least squares on splines, from one Gram matrix.

    It takes microseconds, but sees no interactions of numbers and takes all noise as Gaussian.
    """

    def __init__(self, rows: CompletedData) -> None:
        super().__init__(rows)
        self.inputs: list[np.ndarray] = []
        self.targets: list[list[tuple[np.ndarray, float]]] = []
        stack = [np.ones(rows.weights.shape[1])]

        def place(features: np.ndarray) -> np.ndarray:
            stack.extend(features)
            return np.arange(len(stack) - len(features), len(stack))

        for cells, weights in zip(rows.cells, rows.weights, strict=True):
            column = cells.column
            self.inputs.append(place(cells.features[: None if column.tabular else LINEAR_FEATURES]))
            if column.tabular:
                targets = [(self.inputs[-1], 0.0)]
            else:
                targets = [
                    (place(warp(cells.jittered)[None]), weights @ warp.log_slope(cells.jittered))
                    for warp in column.warps
                ]
            self.targets.append(targets)
        self.features = np.stack(stack)
        # A child's own Gram matrix differs from the shared one only in its experiments' rows.
        shared = rows.weights.max(0)
        self.gram = gram(self.features, shared)
        self.surplus = [(shared - own)[shared > own] for own in rows.weights]
        self.surplus_rows = [np.flatnonzero(shared > own) for own in rows.weights]

    def evidence(self, child: int, parents: Sequence[int]) -> float:
        if not self.rows.cells[child].column.tabular:
            return self._least_squares(child, parents)
        if tables.suits(family := self.rows.family(child, parents)):
            return tables.TableModel(family).evidence
        labels = [p for p in parents if self.rows.cells[p].column.tabular]
        while not tables.suits(self.rows.family(child, labels)):
            labels.pop()
        table = self(child, frozenset(labels)) + self.cost(child, labels)
        return table + self._least_squares(child, parents) - self._least_squares(child, labels)

    def suggest(self, child: int, parents: Parents, others: Sequence[int]) -> list[int]:
        return sorted(others, key=lambda other: -self(child, parents | {other}))

    def _least_squares(self, child: int, parents: Sequence[int]) -> float:
        inputs = np.concatenate([[0], *(self.inputs[parent] for parent in parents)])
        best = -math.inf
        for target, log_slope in self.targets[child]:
            index = np.concatenate([inputs, target])
            products = self.gram[index[:, None], index]
            if len(self.surplus[child]):
                features = self.features[index[:, None], self.surplus_rows[child]]
                products -= gram(features, self.surplus[child])
            count = products[0, 0]
            products.flat[:: len(index) + 1] += 1e-6 * self.gram[0, 0]
            # The last pivots are the root sums of squares of the targets' residuals.
            pivots = np.linalg.cholesky(products).diagonal()[len(inputs) :]
            # As in the corrected AIC, slopes cost more as they use up the rows.
            crowding = count / max(count - len(index), 0.1)
            cost = SLOPE_COST * len(inputs) * len(target) * crowding
            best = max(best, log_slope - count * np.log(pivots).sum() - cost)
        return best


class EvidenceScore(GraphScore):
    """Fits the models themselves, which takes milliseconds."""

    def evidence(self, child: int, parents: Sequence[int]) -> float:
        return best_evidence(self.rows.family(child, parents))

    def suggest(self, child: int, parents: Parents, others: Sequence[int]) -> list[int]:
        """The columns that correlate with the child's residuals well beyond chance."""
        family = self.rows.family(child, sorted(parents))
        residuals = best_model(family).residuals(family) * np.sqrt(family.weights)
        residuals /= np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-9
        residuals *= np.sqrt(family.weights)
        excess = {}  # of a chi-squared statistic over its mean, in standard deviations
        for other in others:
            squares = (self.rows.cells[other].features @ residuals.T) ** 2
            excess[other] = (squares.sum() - squares.size) / math.sqrt(2 * squares.size)
        return sorted((o for o in others if excess[o] > SIGNIFICANT), key=lambda o: -excess[o])
