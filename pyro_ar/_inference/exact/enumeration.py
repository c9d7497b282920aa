"""Exact posteriors by listing every completion of a row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._tensors import precise
from ..._variables import Noise
from ..._variables.schema import unravel
from ..moments import tally
from ..query import Query
from ..solver import Solution, Solver


@dataclass(frozen=True)
class Enumerator(Solver):
    """Serves rows whose hidden cells have at most ``max_states`` joint values.

    With ``marginals`` it also solves the restricted cells, or all the unknown ones, if that fits.
    """

    max_states: int
    marginals: bool

    def solutions(self, query: Query, noise: Noise) -> Iterator["Enumeration"]:
        domains = Domains(query)
        solved = query.essential
        if self.marginals:
            for wider in (solved | query.restricted, torch.ones_like(solved)):
                solved = wider.where((domains.joint(wider) <= self.max_states)[:, None], solved)
        counts = domains.joint(solved)
        index = torch.nonzero(counts <= self.max_states)[:, 0]
        chunk = counts[index].long().cumsum(0) // query.capacity()
        sizes = chunk.cpu().unique_consecutive(return_counts=True)[1].tolist()
        for part in index.split(sizes) if sizes else ():
            yield Enumeration(query.select(part), solved[part])


class Domains:
    """The values that each unknown cell of a query may take."""

    def __init__(self, query: Query) -> None:
        self.query = query
        schema = query.schema
        like = precise(query.cells.known.detach()[:0])
        states = like.new_tensor(schema.states)
        self.count = states.where(states > 0, math.inf).repeat(len(query), 1)  # (R, D)
        self.lowest = like.new_tensor(schema.first).repeat(len(query), 1)
        self.listed: dict[int, Tensor] = {}  # (R, K), the allowed values of a set first
        for column in query.restricted_columns:
            self._restrict(column)

    def joint(self, solved: Tensor) -> Tensor:
        """The number (R,) of joint values of the unknown cells among ``solved``, or infinity."""
        return self.count.where(solved & ~self.query.known, 1).prod(-1)

    def values(self, digits: Tensor, owner: Tensor) -> Tensor:
        """The values (n, D) with these numbers, in the rows ``owner`` (n,)."""
        values = self.lowest[owner] + digits
        for column in self.listed:
            values[:, column] = self.column_values(column, digits[:, column], owner)
        return values

    def column_values(self, column: int, digits: Tensor, owner: Tensor) -> Tensor:
        """Those (..., n) of one column."""
        if column in self.listed:
            return self.listed[column][owner, digits]
        return self.lowest[owner, column] + digits

    def _restrict(self, column: int) -> None:
        """An empty region keeps one value, which then scores as impossible."""
        region = self.query.cells.regions[column]
        variable = self.query.schema.variables[column]
        if region.values is not None:
            members = region.members(region.values)
            self.listed[column] = region.values[(~members).long().argsort(dim=-1, stable=True)]
            self.count[:, column] = members.sum(-1).clamp(min=1)
        elif variable.discrete:
            lowest = region.low.ceil().clamp(min=variable.bounds[0])
            highest = region.high.floor().clamp(max=variable.bounds[1])
            self.lowest[:, column] = lowest
            self.count[:, column] = (precise(highest) - lowest + 1).clamp(min=1)


class Enumeration(Solution):
    """Rows with different patterns share one flat list of completions, and one model call."""

    def __init__(self, query: Query, solved: Tensor) -> None:
        self.query = query
        self.solved = solved
        domains = Domains(query)
        unknown = solved & ~query.known
        radix = domains.count.where(unknown, 1).long()
        self.counts = radix.prod(-1)  # (R,)
        self.first = self.counts.cumsum(0) - self.counts  # (R,), where each row's completions begin
        self.owner = owner = torch.repeat_interleave(self.counts)
        number = torch.arange(len(owner), device=owner.device) - self.first[owner]
        values = domains.values(unravel(number, radix[owner]), owner)
        self.x = values.to(query.typical.dtype).where(unknown[owner], query.padded(solved)[owner])

        joint = self.scores(query)
        zero = joint.new_zeros(len(query))
        top = zero.scatter_reduce(0, owner, joint.detach(), "amax", include_self=False)
        impossible = top == -math.inf
        weight = (joint - top.masked_fill(impossible, 0)[owner]).exp()
        total = zero.index_add(0, owner, weight).masked_fill(impossible, 1)
        self.log_evidence = top + total.log()
        self.weight = weight.detach() / total.detach()[owner]

    def scores(self, query: Query) -> Tensor:
        """The log-probability of each completion, under the models of a query on the same rows."""
        size = query.capacity()
        pieces = zip(self.x.split(size), self.owner.split(size), strict=True)
        totals = [query.select(owner).score(x, self.solved[owner]).sum(-1) for x, owner in pieces]
        return precise(torch.cat(totals))

    def best(self, scores: Tensor) -> Tensor:
        """The completion (R, D) of each row with the highest score."""
        ranked = scores.argsort(descending=True, stable=True)
        by_row = ranked[self.owner[ranked].argsort(stable=True)]
        return self.x[by_row[self.first]]

    def moments(self, centre: Tensor) -> Tensor:
        return tally(self.query.schema, self.x, self.weight, self.owner, centre)

    def draw(self, count: int, index: Tensor, noise: Noise) -> Tensor:
        # One running total over all the rows needs float64, and so the CPU.
        weight = self.weight.cpu().double()
        total = torch.cat([weight.new_zeros(1), weight.cumsum(0)])
        first = self.first[index].cpu()
        last = first + self.counts[index].cpu() - 1
        low = total[first]
        target = low + (total[last + 1] - low) * noise.uniform(low.expand(count, -1))
        picked = (torch.searchsorted(total, target, right=True) - 1).clamp(first, last)
        return self.x[picked.to(self.x.device)]

    @property
    def size(self) -> int:
        return self.x.numel() + 4 * len(self.x)
