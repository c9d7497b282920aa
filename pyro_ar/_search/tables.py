"""Labels given labels: a table whose rows have a Dirichlet prior of unknown strength."""

import dataclasses
import math

import numpy as np
import torch

from .rows import Family

MAX_CELLS = 2**16
STRENGTHS = np.array([0.1, 0.5, 2.0, 8.0, 32.0, 128.0, 1024.0])[:, None]  # of the prior, in rows
LOG_GAMMA_STRENGTHS = np.array([math.lgamma(strength) for (strength,) in STRENGTHS])


class Table:
    """The counts of a family.

    A weak prior suits a child that its parents all but fix, and a strong one suits faint effects.
    ``evidence`` averages the marginal likelihood over the strengths, so the data choose.
    """

    def __init__(self, family: Family) -> None:
        levels = family.child.column.levels
        counts = np.bincount(_cell(family), family.weights, cells(family))
        self.counts = counts.reshape(-1, levels)
        marginal = self.counts.sum(0) + 1
        priors = STRENGTHS * (0.5 / levels + 0.5 * marginal / marginal.sum())  # (S, K)

        totals = self.counts.sum(1)
        seen = counts.nonzero()[0]
        totals = totals[totals > 0]
        codes = seen % levels
        evidences = _log_gamma(priors.take(codes, 1) + counts[seen]).sum(1)
        evidences -= _log_gamma(priors) @ np.bincount(codes, minlength=levels)
        evidences -= _log_gamma(STRENGTHS + totals).sum(1) - len(totals) * LOG_GAMMA_STRENGTHS
        self.prior = priors[evidences.argmax()]
        self.evidence = float(np.logaddexp.reduce(evidences))

    @property
    def probs(self) -> np.ndarray:
        """The posterior mean (C, K) for each combination of the parents."""
        smoothed = self.counts + self.prior
        return smoothed / smoothed.sum(1, keepdims=True)

    def log_prob(self, family: Family) -> np.ndarray:
        return np.log(self.probs.take(_cell(family)))

    def residuals(self, family: Family) -> np.ndarray:
        row, code = np.divmod(_cell(family), len(self.prior))
        return (code == np.arange(len(self.prior))[:, None]) - self.probs[row].T


def pooled(family: Family) -> Family:
    """The family with its equal rows merged, and their weights added."""
    _, first, index = np.unique(_cell(family), return_index=True, return_inverse=True)
    return dataclasses.replace(family[first], weights=np.bincount(index, family.weights))


def suits(family: Family) -> bool:
    """Whether the family has a table of a bearable size."""
    return all(p.column.tabular for p in family.parents) and 0 < cells(family) <= MAX_CELLS


def cells(family: Family) -> int:
    return math.prod(member.column.levels for member in (*family.parents, family.child))


def _cell(family: Family) -> np.ndarray:
    """Each row's place (N,) in the flattened table."""
    index = family.child.codes
    stride = family.child.column.levels
    for parent in family.parents:
        index = index + stride * parent.codes
        stride *= parent.column.levels
    return index


def _log_gamma(x: np.ndarray) -> np.ndarray:
    return torch.from_numpy(x).lgamma().numpy()
