"""The posterior under one member of an ensemble, or under a lone model, from the solvers."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..._tensors import precise, take
from ..._variables import Noise
from ..._variables.variable import MAX_STATES
from ..exact.elimination import Eliminator
from ..exact.enumeration import Enumerator
from ..moments import moment_columns, tally
from ..particles.solver import Sampler
from ..query import Query
from ..solver import Solution, Solver, solve

KEPT_NUMBERS = 2**25  # of solutions, by one posterior; the other rows are solved again when needed


def exact_states(particles: int, columns: int) -> int:
    """The most completions of a row that are listed, rather than left to so many particles.

    Listing eight for each particle is cheaper than moving it, while they fit in 2**23 cells.
    """
    return max(MAX_STATES, min(8 * particles, 2**23 // columns))


class MemberPosterior:
    """``log_evidence``, its ``variance``, ``ess`` (N,), and ``moments`` (N, M) about a centre.

    It solves every row at once, tells ``report`` how many are done, and keeps solutions of up to
    ``room`` numbers to draw from.
    """

    def __init__(
        self,
        query: Query,
        particles: int,
        max_states: int,
        centre: Tensor,
        noise: Noise,
        room: int,
        report: Callable[[float], object],
        sampler: type[Sampler],
    ) -> None:
        self.sampler = sampler
        self.query = query
        self.particles = particles
        self.max_states = max_states
        self.centre = centre
        self.log_evidence = torch.zeros_like(precise(query.typical[:, 0]))
        self.variance = torch.zeros_like(self.log_evidence)
        self.ess = torch.zeros_like(self.log_evidence)
        self.moments = self.ess.new_zeros(len(query), len(moment_columns(query.schema)))
        self._kept: list[Solution] = []
        self._holder = torch.full_like(query.rows, -1)  # each row's solution among those kept
        self._place = torch.zeros_like(query.rows)  # and its index there

        done = 0
        solvers = self._solvers(particles, lambda rows: report(done + rows))
        for solution in solve(self.query, solvers, noise):
            self._summarize(solution, noise.branch(-1))
            rows = solution.query.rows
            if solution.size <= room:
                room -= solution.size
                self._holder[rows] = len(self._kept)
                self._place[rows] = solution.query.index
                self._kept.append(solution)
            done += len(rows)
            report(done)

    def draw(self, rows: Tensor, count: int, noise: Noise, fresh: bool = False) -> Tensor:
        """Whole posterior draws (count, r, D) for some rows, which ascend. NaN if impossible.

        ``fresh`` ones come from new particles, and so are independent of all other draws.
        """
        x = self.query.typical.new_empty(count, len(rows), len(self.query.schema))
        for solution, index in self._solutions(rows, count, noise, fresh):
            place = torch.searchsorted(rows, solution.query.rows[index])
            drawn = torch.cat(list(_completions(solution, index, count, noise.branch(-1))))
            x[:, place] = drawn.where((solution.log_evidence[index] > -math.inf)[:, None], math.nan)
        return x

    def _solvers(self, particles: int, report: Callable[[float], object]) -> list[Solver]:
        sampler = self.sampler(particles, marginals=True, report=report)
        return [Eliminator(marginals=True), Enumerator(self.max_states, marginals=True), sampler]

    def _solutions(
        self, rows: Tensor, count: int, noise: Noise, fresh: bool
    ) -> Iterator[tuple[Solution, Tensor]]:
        """Solutions that cover some rows, with their indices there. None has too few particles."""
        holder = self._holder[rows]
        needed = math.inf if fresh else count
        for number in holder.unique().tolist():
            if number < 0 or 0 < self._kept[number].particles < needed:
                holder = holder.masked_fill(holder == number, -1)
            else:
                yield self._kept[number], self._place[rows[holder == number]]
        particles = max(self.particles, count) if self.particles else 0
        solvers = self._solvers(particles, lambda rows: None)
        for solution in solve(
            self.query.select(rows[holder < 0]), solvers, Noise(noise.next_seed())
        ):
            yield solution, solution.query.index

    def _summarize(self, solution: Solution, noise: Noise) -> None:
        rows = solution.query.rows
        possible = solution.log_evidence > -math.inf
        self.log_evidence[rows] = solution.log_evidence
        self.variance[rows] = solution.evidence_variance
        self.ess[rows] = solution.ess
        moments = solution.moments(self.centre[rows])
        unsolved = torch.nonzero(possible & ~solution.solved.all(-1))[:, 0]
        if len(unsolved):
            solved = take(solution.solved[unsolved], moment_columns(self.query.schema))
            estimate = self._estimate(solution, unsolved, noise)
            moments[unsolved] = moments[unsolved].where(solved, estimate)
            self.ess[rows[unsolved]] = self.ess[rows[unsolved]].clamp(max=self.particles)
        self.moments[rows] = moments.where(possible[:, None], 0)

    def _estimate(self, solution: Solution, index: Tensor, noise: Noise) -> Tensor:
        """The moments of some of a solution's rows, from ancestral draws of the unsolved cells."""
        if not self.particles:
            raise ValueError(
                "particles=0 allows only exact answers, but some unknown cells cannot be summed"
            )
        schema = self.query.schema
        weight = self.ess.new_tensor(1 / self.particles)
        parts = []
        for part in index.split(max(self.query.capacity() // self.particles, 1)):
            owner = torch.arange(len(part), device=part.device)
            centre = self.centre[solution.query.rows[part]]
            draws = _completions(solution, part, self.particles, noise)
            tallies = [tally(schema, x, weight, owner, centre) for x in draws]
            parts.append(torch.stack(tallies).sum(0))
        return torch.cat(parts)


def _completions(solution: Solution, index: Tensor, count: int, noise: Noise) -> Iterator[Tensor]:
    """``count`` whole rows for some of a solution's, as chunks (n, r, D)."""
    query = solution.query.select(index)
    solved = solution.solved[index]
    size = max(query.capacity() // len(index), 1)
    for first in range(0, count, size):
        own = noise.branch(first)
        x = solution.draw(min(size, count - first), index, own.branch(0)).where(solved, math.nan)
        yield x if solved.all() else query.complete(x, own.branch(1))
