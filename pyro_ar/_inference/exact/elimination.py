"""Exact posteriors of graphs of small factors, by variable elimination.

A factor is a tensor of logs, with a dimension for each column of its scope and then one for the
rows. Sums stay in log space, so no amount of evidence underflows.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._models.chain import Factor
from ..._tensors import choose, normalize, precise
from ..._variables import Noise
from ..moments import moment_start
from ..query import Query
from ..solver import Solution, Solver
from .contraction import ContractionPlan, Scope, dims_outside, plan

MAX_CONTRACTION = 2**22  # cells in all the factors of one row: 32 MB in float64

# Removes some dimensions of a product. Returns the new factor, and a table to trace back through.
Reduction = Callable[[Tensor, list[int]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Eliminator(Solver):
    """Serves rows in which no constrained cell descends from an unknown one that is not finite.

    With ``marginals`` it also solves the unknowns that do not bear on the evidence, if that fits.
    """

    marginals: bool

    def solutions(self, query: Query, noise: Noise) -> Iterator["Elimination"]:
        if (factors := query.chain.factors) is None:
            return
        blocked = _blocked(query, factors)
        served = ~(blocked & query.upstream).any(-1)
        if not self.marginals:  # a row with nothing to sum is cheaper to score as it is
            served &= query.hidden.any(-1)
        needed = query.essential | (query.restricted & ~blocked)
        wanted = ~blocked if self.marginals else needed

        # Rows share one contraction, with evidence as indicators, or else one for each pattern.
        for group in _alike(torch.nonzero(served)[:, 0], blocked):
            if together := _attempt(query.select(group), wanted[group]):
                yield from together
                continue
            for same in _alike(group, query.known):
                part = query.select(same)
                yield from _attempt(part, wanted[same]) or _attempt(part, needed[same]) or ()


def _blocked(query: Query, factors: Sequence[Factor]) -> Tensor:
    """The unknown cells (R, D) that are not finite, and their descendants."""
    infinite = torch.as_tensor(query.schema.states == 0, device=query.known.device)
    blocked = ~query.known & infinite
    if blocked.any():
        for column in query.schema.order.tolist():
            blocked[:, column] |= blocked[:, list(factors[column].parents)].any(-1)
    return blocked


def _alike(rows: Tensor, pattern: Tensor) -> tuple[Tensor, ...]:
    """Split rows into groups that have the same ``pattern`` (R, D)."""
    if not len(rows):
        return ()
    if (pattern[rows] == pattern[rows[0]]).all():
        return (rows,)
    _, group, counts = pattern[rows].unique(dim=0, return_inverse=True, return_counts=True)
    return rows[group.argsort(stable=True)].split(counts.tolist())


def _attempt(query: Query, wanted: Tensor) -> Iterator["Elimination"] | None:
    """Solutions for every column that a row wants, unless that takes too many cells."""
    factors = query.chain.factors or ()
    solved = wanted.any(0)
    free = set(torch.nonzero(solved & ~query.known.all(0))[:, 0].tolist())
    columns = torch.nonzero(solved | query.restricted.any(0))[:, 0].tolist()
    scopes = tuple(tuple(sorted(free & {column, *factors[column].parents})) for column in columns)
    contraction = plan(scopes, tuple(query.schema.states.tolist()))
    if contraction.cells > MAX_CONTRACTION:
        return None
    parts = query.index.split(query.capacity(contraction.cells))
    return (Elimination(query.select(part), solved, columns, contraction) for part in parts)


class Elimination(Solution):
    """One contraction for R rows. A pass back through its steps gives marginals or draws."""

    def __init__(
        self, query: Query, solved: Tensor, columns: list[int], plan: ContractionPlan
    ) -> None:
        self.query = query
        self.solved = solved.expand_as(query.known)
        self.columns = columns
        self.plan = plan
        self._is_solved = solved.tolist()
        # Each step's table is the distribution of its summed columns, given its kept ones.
        total, self.tables = self._contract(normalize)
        self.log_evidence = total.where((query.known | query.restricted).any(-1), 0)

    def moments(self, centre: Tensor) -> Tensor:
        scopes = self.plan.scopes
        start = moment_start(self.query.schema)
        ones = torch.ones_like(self.log_evidence)
        moments = ones.new_zeros(start[-1], len(ones))
        beliefs = {len(scopes) - 1: ones}
        for k, step in reversed(list(enumerate(self.plan.steps))):
            of_kept = beliefs.pop(len(self.columns) + k)
            belief = self.tables[k] * _spread(of_kept, step.kept, step.scope)
            for operand in step.operands:
                if operand >= len(self.columns):
                    beliefs[operand] = _sum(belief, step.scope, scopes[operand])
            if not (summed := step.summed):
                continue
            belief = _sum(belief, step.scope, summed)
            for column in summed:
                moments[start[column] : start[column + 1]] = _sum(belief, summed, (column,))
        return moments.T

    def draw(self, count: int, index: Tensor, noise: Noise) -> Tensor:
        def at_random(weights: Tensor) -> Tensor:
            uniform = noise.uniform(weights[..., 0]).reshape(1, -1)
            return choose(weights.flatten(0, 1).T, uniform).view(count, len(index))

        return self._trace(self.tables, index.expand(count, -1), at_random)

    def best(self) -> Tensor:
        """The most probable values (R, D) of the solved cells, by max-product."""
        _, tables = self._contract(lambda product, dims: (product.amax(dims), product))
        return self._trace(tables, self.query.index, lambda scores: scores.argmax(-1))

    @property
    def size(self) -> int:
        return 2 * sum(table.numel() for table in self.tables) + self.solved.numel()

    def _contract(self, reduce: Reduction) -> tuple[Tensor, list[Tensor]]:
        scopes = self.plan.scopes
        factors = [self._factor(column, scopes[k]) for k, column in enumerate(self.columns)]
        tables = []
        for step in self.plan.steps:
            operands = (_spread(factors[k], scopes[k], step.scope) for k in step.operands)
            factor = functools.reduce(torch.add, operands)
            table = factor.new_ones(())
            if step.summed:
                factor, table = reduce(factor, step.summed_dims)
            factors.append(factor)
            tables.append(table)
        return factors[-1] if factors else precise(self.query.typical.new_zeros(1)), tables

    def _factor(self, column: int, scope: Scope) -> Tensor:
        query = self.query
        cells = query.cells

        def value(member: int) -> Tensor:
            if member in scope:
                values = query.schema.variables[member].values(cells.known)
                return _spread(values[:, None], (member,), scope)
            return cells.known[:, member]

        node = (query.model.factors or ())[column]
        conditional = node.conditional([value(parent) for parent in node.parents])
        if not self._is_solved[column]:  # a restricted cell on which nothing depends
            factor = conditional.log_mass(cells.regions[column])
            factor = factor.where(query.restricted[:, column], 0)
        else:
            factor = conditional.log_prob(value(column))
        if cells.weights is not None:
            factor = cells.weights[:, column] * factor.where(cells.weights[:, column] > 0, 0)
        if column in scope and query.known[:, column].any():
            seen = cells.known[:, column]
            factor = factor.where(seen.isnan() | (seen == value(column)), -math.inf)
        if column in scope and column in cells.regions:
            factor = factor.where(cells.regions[column].contains(value(column)), -math.inf)
        return precise(factor).expand(*(int(query.schema.states[member]) for member in scope), -1)

    def _trace(self, tables: list[Tensor], row: Tensor, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """Complete rows (..., D), picking each step's summed columns given its kept ones."""
        schema = self.query.schema
        x = self.query.cells.known[row]
        codes: dict[int, Tensor] = {}
        for step, table in reversed(list(zip(self.plan.steps, tables, strict=True))):
            if not (dims := step.summed_dims):
                continue
            table = table.expand(*table.shape[:-1], len(self.query))
            table = table.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
            picked = pick(table[(*(codes[column] for column in step.kept), row)])
            for column in reversed(step.summed):
                states = int(schema.states[column])
                codes[column] = picked % states
                picked = picked // states
                x[..., column] = codes[column] + int(schema.first[column])
        return x


def _spread(factor: Tensor, scope: Scope, wider: Scope) -> Tensor:
    sizes = dict(zip(scope, factor.shape, strict=False))
    return factor.view(*(sizes.get(column, 1) for column in wider), -1)


def _sum(belief: Tensor, scope: Scope, kept: Scope) -> Tensor:
    # One dimension at a time: torch is several times slower over two that are not adjacent.
    for done, dim in enumerate(dims_outside(scope, kept)):
        belief = belief.sum(dim - done)
    return belief
