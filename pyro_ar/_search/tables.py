"""Labels given labels: a table whose rows have a Dirichlet prior of unknown strength."""

import math
from dataclasses import replace

import numpy as np
import scipy

from .rows import FamilyData

MAX_CELLS = 2**16
STRENGTHS = np.array([0.1, 0.5, 2.0, 8.0, 32.0, 128.0, 1024.0])[:, None]  # of the prior, in rows
NESTED_STRENGTHS = np.array([2.0, 8.0, 32.0, 128.0, 512.0])[:, None]


class TableModel:
    """The counts of a family.

    A weak prior suits a child that its parents all but fix, and a strong one suits faint effects.
    ``evidence`` averages the marginal likelihood over the strengths, so the data choose.
    """

    def __init__(self, family: FamilyData) -> None:
        self.counts = _counts(family)
        marginal = self.counts.sum(0) + 1
        mean = (1 / len(marginal) + marginal / marginal.sum()) / 2
        seen = np.flatnonzero(self.counts)
        evidences = _log_marginals(self.counts, seen, mean.take(seen, mode="wrap"), STRENGTHS)
        self.prior = STRENGTHS[evidences.argmax()] * mean
        self.evidence = float(np.logaddexp.reduce(evidences))

    @property
    def probs(self) -> np.ndarray:
        """The posterior mean (C, K) for each combination of the parents."""
        smoothed = self.counts + self.prior
        return smoothed / smoothed.sum(1, keepdims=True)

    def log_prob(self, family: FamilyData) -> np.ndarray:
        return np.log(self.probs.take(_cell(family)))

    def residuals(self, family: FamilyData) -> np.ndarray:
        row, code = np.divmod(_cell(family), len(self.prior))
        return (code == np.arange(len(self.prior))[:, None]) - self.probs[row].T


def nested_evidence(family: FamilyData) -> float:
    """The log-evidence for a table that one of the parents, whichever fits best, only nudges.

    A plain table pays for every row anew when a parent splits it. Here each row's prior is centred
    on the table without that parent, and the evidence is that table's plus what the split gains.
    """
    best = -math.inf
    for place, parent in enumerate(family.parents):
        others = [*family.parents[:place], *family.parents[place + 1 :]]
        coarse = TableModel(replace(family, parents=others))
        counts = _counts(replace(family, parents=[*others, parent]))
        seen = np.flatnonzero(counts)
        means = coarse.probs.take(seen, mode="wrap")  # the last parent changes slowest
        split = _log_marginals(counts, seen, means, NESTED_STRENGTHS).max()
        best = max(best, coarse.evidence + split - counts.take(seen) @ np.log(means))
    return best


def pooled(family: FamilyData) -> FamilyData:
    """The family with its equal rows merged, and their weights added."""
    _, first, index = np.unique(_cell(family), return_index=True, return_inverse=True)
    return replace(family[first], weights=np.bincount(index, family.weights))


def suits(family: FamilyData) -> bool:
    """Whether the family has a table of a bearable size."""
    return all(p.column.tabular for p in family.parents) and 0 < cells(family) <= MAX_CELLS


def cells(family: FamilyData) -> int:
    return math.prod(member.column.levels for member in (*family.parents, family.child))


def _cell(family: FamilyData) -> np.ndarray:
    """Each row's place (N,) in the flattened table."""
    index = family.child.codes
    stride = family.child.column.levels
    for parent in family.parents:
        index = index + stride * parent.codes
        stride *= parent.column.levels
    return index


def _counts(family: FamilyData) -> np.ndarray:
    """The table (C, K) of summed weights."""
    counts = np.bincount(_cell(family), family.weights, cells(family))
    return counts.reshape(-1, family.child.column.levels)


def _log_marginals(
    counts: np.ndarray, seen: np.ndarray, means: np.ndarray, strengths: np.ndarray
) -> np.ndarray:
    """The Dirichlet-multinomial log-probability (S,) of the counts, for each strength (S, 1).

    ``seen`` lists the cells that are not empty, and ``means`` gives their prior means. Each such
    cell adds log Γ(prior + count) - log Γ(prior), and each table row takes the same away.
    """
    totals = counts.sum(1)
    totals = totals[totals > 0]
    priors = strengths * np.concatenate([means, np.ones(len(totals))])
    posteriors = priors + np.concatenate([counts.take(seen), totals])
    terms = scipy.special.gammaln(posteriors) - scipy.special.gammaln(priors)
    return terms[:, : len(seen)].sum(1) - terms[:, len(seen) :].sum(1)
