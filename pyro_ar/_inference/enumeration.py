"""Exact posteriors by listing every completion of a row."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .query import CHUNK_CELLS, Query, Solution, tally


def completions(query: Query, cells: Tensor) -> Tensor:
    """The number (N,) of joint values of the unknowns among ``cells`` (N, D), or infinity."""
    states = torch.as_tensor(query.layout.states, dtype=torch.float64, device=cells.device)
    return states.where(states > 0, math.inf).where(cells & ~query.known, 1).prod(-1)


def enumerations(query: Query, rows: Tensor, solved: Tensor) -> Iterator["Enumeration"]:
    """Solve the cells ``solved`` (N, D) of these rows, a chunk at a time."""
    counts = completions(query, solved)[rows]
    chunk = (counts.cumsum(0) * query.width / CHUNK_CELLS).long()
    for part in (
        rows.split(chunk.unique_consecutive(return_counts=True)[1].tolist()) if len(rows) else ()
    ):
        yield Enumeration(query, part, solved[part])


class Enumeration(Solution):
    """Rows with different patterns share one flat list of completions, and one model call."""

    def __init__(self, query: Query, rows: Tensor, solved: Tensor) -> None:
        self.layout, self.rows, self.solved = query.layout, rows, solved
        unknown = solved & ~query.known[rows]
        radix = torch.as_tensor(self.layout.states, device=rows.device).where(unknown, 1)
        self.counts = radix.prod(-1)
        self.owner = owner = torch.repeat_interleave(self.counts)
        self.first = self.counts.cumsum(0) - self.counts
        values = self.layout.unravel(
            torch.arange(len(owner), device=rows.device) - self.first[owner], radix[owner]
        )
        self.x = values.to(query.evidence.dtype).where(
            unknown[owner], query.padded(rows, solved)[owner]
        )

        size = max(CHUNK_CELLS // query.width, 1)
        pieces = zip(self.x.split(size), owner.split(size), strict=True)
        joint = torch.cat(
            [
                query.model(rows[o])._log_conditionals(x).where(solved[o], 0).sum(-1)
                for x, o in pieces
            ]
        ).double()

        zero = joint.new_zeros(len(rows))
        top = zero.scatter_reduce(0, owner, joint.detach(), "amax", include_self=False)
        impossible = top == -math.inf
        weight = (joint - top.masked_fill(impossible, 0)[owner]).exp()
        total = zero.index_add(0, owner, weight).masked_fill(impossible, 1)
        self.log_evidence = top + total.log()
        self.weight = weight.detach() / total.detach()[owner]

    def moments(self) -> Tensor:
        return tally(self.layout, self.x, self.weight, self.owner, len(self.rows))

    def draw(self, count: int) -> Tensor:
        total = torch.cat([self.weight.new_zeros(1), self.weight.cumsum(0)])
        last = self.first + self.counts - 1
        low, high = total[self.first], total[last + 1]
        target = low + (high - low) * torch.rand(
            count, len(low), dtype=low.dtype, device=low.device
        )
        return self.x[(torch.searchsorted(total, target, right=True) - 1).clamp(self.first, last)]
