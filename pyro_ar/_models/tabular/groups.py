"""The labels that shift a table's numbers. The Gaussian start takes them as 0s and 1s.

So each group has its own means before training begins, where a network would take thousands of
steps to clear one group's numbers out of another's.
"""

from collections.abc import Sequence

import numpy as np

from ..._variables import Variable

MAX_GROUPS = 16  # since each row's solve costs the cube of the Gaussian's size
MAX_ROWS = 4096
MIN_CELLS = 5
TELLING = 0.1  # the least share of some number's variance that a column's labels must explain


def telling_groups(variables: Sequence[Variable], x: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of a column and a code, from rows (N, D). Each column's commonest code is implied."""
    x = x[np.random.default_rng(0).permutation(len(x))[:MAX_ROWS]]
    scaled = np.array([variable.scaled for variable in variables])
    candidates = []
    for column in np.flatnonzero(~scaled).tolist() if scaled.any() else ():
        cells = x[:, column]
        codes, counts = np.unique(cells[~np.isnan(cells)], return_counts=True)
        codes = codes[np.argsort(-counts, kind="stable")][: (counts >= MIN_CELLS).sum()]
        if 1 < len(codes) <= MAX_GROUPS + 1:
            share = _explained(cells[:, None] == codes, x[:, scaled])
            candidates.append((share, [(column, int(code)) for code in codes[1:]]))
    groups: list[tuple[int, int]] = []
    for share, own in sorted(candidates, reverse=True):
        if share > TELLING and len(groups) + len(own) <= MAX_GROUPS:
            groups += own
    return groups


def _explained(members: np.ndarray, numbers: np.ndarray) -> float:
    """The greatest share of the variance of numbers (N, C) that groups (N, K) truly explain."""
    numbers = np.ma.masked_invalid(numbers[members.any(-1)])
    members = members[members.any(-1)].astype(float)
    centred = (numbers - numbers.mean(0)).filled(0)
    counts = members.T @ ~np.ma.getmaskarray(numbers)  # (K, C)
    between = ((members.T @ centred) ** 2 / counts.clip(min=1)).sum(0)
    total = (centred**2).sum(0).clip(min=np.finfo(float).tiny)
    return float((between / total - 3 * len(counts) / counts.sum(0).clip(min=1)).max())
