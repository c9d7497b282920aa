"""How often to draw each row, so that a rare group in a large table is in every batch.

A batch seldom holds such a group. Its weights then follow the last few of its rows that they met,
and Adam, which scales a lone gradient down, favours its commoner outcomes. So its rows are drawn
more often and count for less, as in a case-control study (Manski and Lerman, 1977). The expected
loss stays the same.
"""

import torch
from torch import Tensor

from .rows import Rows

LEAST_SHARE = 0.02  # of a batch, to which a group is raised: five rows of 256
LEAST_ROWS = 20  # with one value, below which they are no group
FEW_ROWS = 4000  # No row is drawn more often than it would be among so many, or it would be learned
MOST_ADDED = 0.5  # for each row, by one column, which may have thousands of rare values


def draw_rates(rows: Rows, sample: Tensor) -> Tensor | None:
    """Those (N,) of the source's rows, which average 1 over ``rows``, or None if they are equal.

    A group is the rows with one value in some column of a uniform ``sample`` (n, D) of them.
    """
    if rows.index is None or rows.count <= FEW_ROWS:
        return None
    by_column = [_raised(cells, rows.count) for cells in sample.cpu().T]
    if not any(len(values) for values, _ in by_column):
        return None
    rates = torch.ones(rows.source.length, device="cpu")
    for raw, index in rows.read(rows.chunks()):
        x = rows.checked_cells(raw).cpu()
        for cells, (values, raised) in zip(x.T, by_column, strict=True):
            if len(values):
                place = torch.searchsorted(values, cells.contiguous()).clamp(max=len(values) - 1)
                rates[index] = rates[index].maximum(raised[place].where(values[place] == cells, 1))
    return rates / rates[rows.index].mean()


def _raised(cells: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The rare values (K,) in a sample (n,) of so many cells, and the rate (K,) of each."""
    values, counts = cells[~cells.isnan()].unique(return_counts=True)
    shares = counts / len(cells)
    rare = (shares < LEAST_SHARE) & (shares * count >= LEAST_ROWS) & (counts > 1)
    added = (LEAST_SHARE / shares[rare]).clamp(max=count / FEW_ROWS) - 1
    total = float(added @ shares[rare])
    return values[rare], 1 + added * (MOST_ADDED / max(total, MOST_ADDED))
