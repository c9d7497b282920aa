"""Exact posteriors of Bayesian networks by variable elimination.

A factor is a float64 tensor of logs, with a dimension for each column of its sorted scope and
then one for the rows. Sums stay in log space, so no amount of evidence underflows.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import opt_einsum
import torch
from torch import Tensor

from .._models.ensemble import normalize
from .._models.network import BayesianNetwork
from .._models.nodes import states_of
from .query import CHUNK_CELLS, Query, Solution, choose, moment_start

MAX_CONTRACTION = 2**22  # cells in all the factors of one row

Scope = tuple[int, ...]


class Step(NamedTuple):
    """Multiply some factors, sum out what no other factor needs, and append the result."""

    operands: tuple[int, ...]
    scope: Scope
    kept: Scope

    @property
    def summed(self) -> Scope:
        return tuple(column for column in self.scope if column not in self.kept)


def eliminations(query: Query, rows: Tensor, marginals: bool) -> Iterator["Elimination"]:
    """Solve those of the rows in which no known cell descends from an unknown infinite one.

    With ``marginals``, also solve the unknowns that have no bearing on the evidence, if that fits.
    """
    d = query.d
    if not isinstance(d, BayesianNetwork) or not len(rows):
        return
    blocked = ~query.known & torch.as_tensor(query.layout.states == 0, device=rows.device)
    if blocked.any():
        for column in query.layout.order.tolist():
            blocked[:, column] |= blocked[:, list(d._nodes[column].parents)].any(-1)
    rows = rows[~(blocked & query.known).any(-1)[rows]]

    def attempt(group: Tensor, solved: Tensor) -> Iterator[Elimination] | None:
        columns = solved[group].any(0)
        free = set((columns & ~query.known[group].all(0)).nonzero()[:, 0].tolist())
        scopes = {
            c: tuple(sorted(free & {c, *d._nodes[c].parents}))
            for c in columns.nonzero()[:, 0].tolist()
        }
        steps, size = _plan(tuple(scopes.values()), tuple(query.layout.states.tolist()))
        if size > MAX_CONTRACTION:
            return None
        parts = group.split(max(CHUNK_CELLS // (size + query.width), 1))
        return (Elimination(query, part, scopes, steps) for part in parts)

    # Rows share one contraction, with evidence as indicators, or failing that one for each pattern.
    for group in _alike(rows, blocked):
        wanted = ~blocked if marginals else query.relevant
        if together := attempt(group, wanted):
            yield from together
            continue
        for same in _alike(group, query.known):
            yield from attempt(same, wanted) or attempt(same, query.relevant) or ()


def _alike(rows: Tensor, pattern: Tensor) -> tuple[Tensor, ...]:
    """Split rows into groups that have the same ``pattern`` (N, D)."""
    if not len(rows) or (pattern[rows] == pattern[rows[0]]).all():
        return (rows,) if len(rows) else ()
    _, group, counts = pattern[rows].unique(dim=0, return_inverse=True, return_counts=True)
    return rows[group.argsort(stable=True)].split(counts.tolist())


@functools.lru_cache(maxsize=256)
def _plan(scopes: tuple[Scope, ...], states: tuple[int, ...]) -> tuple[list[Step], int]:
    """The steps that sum out everything, in opt_einsum's order, and the cells they take."""
    if not scopes:
        return [], 0
    equation = ",".join("".join(map(opt_einsum.get_symbol, scope)) for scope in scopes) + "->"
    shapes = [tuple(states[column] for column in scope) for scope in scopes]
    path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="greedy")
    live = list(enumerate(scopes))
    steps: list[Step] = []
    for positions in path:
        operands = [live.pop(k) for k in sorted(positions, reverse=True)]
        scope = {column for _, own in operands for column in own}
        kept = tuple(sorted(scope & {column for _, own in live for column in own}))
        live.append((len(scopes) + len(steps), kept))
        steps.append(Step(tuple(k for k, _ in operands), tuple(sorted(scope)), kept))
    return steps, sum(
        math.prod(states[c] for c in scope) for scope in [*scopes, *(s.scope for s in steps)]
    )


class Elimination(Solution):
    """One contraction for R rows. A pass back through its steps gives marginals or draws."""

    def __init__(
        self, query: Query, rows: Tensor, scopes: dict[int, Scope], steps: list[Step]
    ) -> None:
        self.layout, self.rows, self.steps = query.layout, rows, steps
        self.evidence = query.evidence[rows]
        self.solved = torch.zeros_like(query.known[rows])
        self.solved[:, list(scopes)] = True
        d = query.model(rows)
        assert isinstance(d, BayesianNetwork)
        self.scopes = [*scopes.values(), *(step.kept for step in steps)]
        factors = [self._factor(d, column, scope) for column, scope in scopes.items()]
        self.conditionals = []  # of each step's summed columns, given its kept ones
        for step in steps:
            joint = functools.reduce(
                torch.add,
                (self._spread(factors[k], self.scopes[k], step.scope) for k in step.operands),
            )
            summed = _dims(step.scope, step.kept)
            factor, conditional = (
                normalize(joint, summed) if summed else (joint, joint.new_ones(()))
            )
            factors.append(factor)
            self.conditionals.append(conditional)
        total = factors[-1] if factors else self.evidence.new_zeros(1).double()
        self.log_evidence = total.where(query.known[rows].any(-1), 0)

    def _factor(self, d: BayesianNetwork, column: int, scope: Scope) -> Tensor:
        def value(member: int) -> Tensor:
            if member not in scope:
                return self.evidence[:, member]
            return self._spread(
                states_of(self.layout.variables[member], self.evidence)[:, None], (member,), scope
            )

        node, own, seen = d._nodes[column], value(column), self.evidence[:, column]
        factor = node.log_prob(own, [value(parent) for parent in node.parents]).double()
        if column in scope and not seen.isnan().all():
            factor = factor.where(seen.isnan() | (seen == own), -math.inf)
        return factor.expand(*self._shape(scope), -1)

    def _shape(self, scope: Scope) -> list[int]:
        return [int(self.layout.states[column]) for column in scope]

    def _spread(self, factor: Tensor, scope: Scope, wider: Scope) -> Tensor:
        sizes = dict(zip(scope, factor.shape, strict=False))
        return factor.view(*(sizes.get(column, 1) for column in wider), -1)

    def _backwards(self) -> Iterator[tuple[int, Step, Tensor]]:
        """Each step from the last, with its factor's number and p(summed columns | kept ones)."""
        for k in reversed(range(len(self.steps))):
            yield len(self.scopes) - len(self.steps) + k, self.steps[k], self.conditionals[k]

    def moments(self) -> Tensor:
        start, ones = moment_start(self.layout), self.log_evidence.new_ones(len(self.rows))
        moments = ones.new_zeros(start[-1], len(ones))
        beliefs = {len(self.scopes) - 1: ones}
        for number, step, conditional in self._backwards():
            belief = conditional * self._spread(beliefs.pop(number), step.kept, step.scope)
            for k in step.operands:
                if k >= len(self.scopes) - len(self.steps):
                    beliefs[k] = _sum(belief, step.scope, self.scopes[k])
            if not (summed := step.summed):
                continue
            belief = _sum(belief, step.scope, summed)
            for column in summed:
                moments[start[column] : start[column + 1]] = _sum(belief, summed, (column,))
        return moments.T

    def draw(self, count: int) -> Tensor:
        x, R = self.evidence.repeat(count, 1, 1), len(self.rows)
        codes: dict[int, Tensor] = {}
        for _, step, conditional in self._backwards():
            if not (dims := _dims(step.scope, step.kept)):
                continue
            table = conditional.expand(*conditional.shape[:-1], R).movedim(
                dims, list(range(-len(dims), 0))
            )
            row = torch.arange(R, device=x.device).expand(count, R)
            weights = table.flatten(-len(dims))[
                (*(codes[column] for column in step.kept), row)
            ].flatten(0, 1)
            picked = choose(weights, torch.rand_like(weights[:, :1])).view(count, R)
            for column in reversed(step.summed):
                states = int(self.layout.states[column])
                codes[column], picked = picked % states, picked // states
                x[..., column] = codes[column] + int(self.layout.first[column])
        return x


def _dims(scope: Scope, kept: Scope) -> list[int]:
    return [k for k, column in enumerate(scope) if column not in kept]


def _sum(belief: Tensor, scope: Scope, kept: Scope) -> Tensor:
    # One dimension at a time: torch is several times slower over two that are not adjacent.
    for done, dim in enumerate(_dims(scope, kept)):
        belief = belief.sum(dim - done)
    return belief
