"""Estimated posteriors by sequential Monte Carlo: the particle filter, or else tempering."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ... import _checks as checks
from ..._tensors import choose, precise
from ..._variables import Noise
from ..moments import tally
from ..query import Query
from ..solver import Solution, Solver
from .adaptation import MIN_PARTICLES, MIN_TRIAL, TemperingPlan, Trial
from .completions import Completions
from .effective_size import effective_size, evidence_variance
from .filtering import particle_filter
from .metropolis import Moves, Tuning
from .population import KEPT, Population
from .proposal import LabelProposal

PARTICLES_PER_ROUND = 80  # so that one argument buys both more particles and more moves
MAX_ROUNDS = 128  # of moves, which the default number of particles about reaches
ROUNDS_PER_CHECK = 4  # of the effective size, which costs about as much as a move

Plan = TemperingPlan | LabelProposal | None  # the last two for the filter
Group = tuple[Tensor, Plan]  # a chunk of a query's rows, and how they are solved


@dataclass(frozen=True)
class Sampler(Solver):
    """Serves every row, with so many particles."""

    particles: int
    marginals: bool = False  # whether to move the particles and measure them
    # The last completion (N, D) of each row, or NaN. It is the filter's reference particle and is
    # then replaced, so over many calls the gradient is unbiased (Naesseth et al., 2020).
    memory: Tensor | None = None
    # The groups of each query, to be used again while the model changes little.
    plans: dict[int, list[Group]] | None = None
    report: Callable[[float], object] = lambda rows: None  # told how much of a chunk is done

    def solutions(self, query: Query, noise: Noise) -> Iterator["ParticleSolution"]:
        if not self.particles:
            raise ValueError(
                f"particles=0 allows only exact answers, but the unknown cells of row "
                f"{int(query.rows[0])} are not finite or have too many joint values"
            )
        checks.fits("one row's particles", self.particles, query.chain.width)
        reference = self._last_completions(query)
        if reference is None:
            for rows, plan in self._groups(query, noise.branch(0)):
                yield self._solve(query.select(rows), plan, None, noise.branch(1))
        else:
            for rows in query.chunks(self.particles):
                yield self._solve(query.select(rows), None, reference[rows], noise.branch(1))

    def _last_completions(self, query: Query) -> Tensor | None:
        """Those (R, D) of some rows, if each has one."""
        last = None if self.memory is None else self.memory[query.rows]
        return None if last is None or (last.isnan() & query.hidden).any() else last

    def _groups(self, query: Query, noise: Noise) -> Iterable[Group]:
        """Any plan leaves the estimate unbiased, even one that was made for an earlier model."""
        if self.plans is None:
            return self._new_groups(query, noise)
        contents = (query.rows, query.hidden, query.cells.known.float())
        key = hash(tuple(tensor.numpy(force=True).tobytes() for tensor in contents))
        own = Noise(noise.next_seed())  # so that the run after it draws the same either way
        if key not in self.plans:
            self.plans[key] = list(self._new_groups(query, own))
        return self.plans[key]

    @torch.no_grad()
    def _new_groups(self, query: Query, noise: Noise) -> Iterator[Group]:
        hard = torch.zeros_like(query.known[:, 0])
        for chunk in query.chunks(max(self.particles, MIN_TRIAL)):
            trial = Trial(query.select(chunk), self.particles, noise.branch(0))
            hard[chunk] = trial.needs_tempering()
            if len(easy := torch.nonzero(~hard[chunk])[:, 0]):
                proposal = trial.label_proposal()
                yield chunk[easy], proposal and proposal.select(easy)
        rows = torch.nonzero(hard)[:, 0]
        # A covariance matrix takes the room of a particle for each column.
        copies = max(self.particles, MIN_PARTICLES) + len(query.schema)
        for index in query.select(rows).chunks(copies):
            part = query.select(rows[index])
            yield rows[index], TemperingPlan.of(part, self.particles, noise.branch(1))

    def _solve(
        self, query: Query, plan: Plan, reference: Tensor | None, noise: Noise
    ) -> "ParticleSolution":
        # Each stride replays the earlier inputs, so strides of about sqrt(D) balance the two costs.
        stride = math.ceil(math.sqrt(len(query.schema)) * (0.5 if self.marginals else 2))
        own = noise.branch(0)
        with torch.no_grad():
            if isinstance(plan, TemperingPlan):
                found = plan.run(query, self.particles, own)
            else:
                found = particle_filter(query, self.particles, stride, own, plan, reference)
            solution = ParticleSolution(query, found)
            if self.marginals:
                ess = _move_until_effective(query, found, self.report, noise.branch(1))
                solution.ess = ess.minimum(plan.max_ess) if isinstance(plan, TemperingPlan) else ess
        if torch.is_grad_enabled():
            solution.attach_gradient(self.memory, noise.branch(2))
        return solution


class ParticleSolution(Solution):
    """P weighted completions of each of R rows. ``exp(log_evidence)`` is unbiased."""

    def __init__(self, query: Query, found: Population) -> None:
        self.query = query
        self.solved = query.essential
        self.found = found
        self.particles = len(found.x)
        self.log_evidence = found.log_evidence
        self.evidence_variance = evidence_variance(found.weight, found.ancestor)

    def moments(self, centre: Tensor) -> Tensor:
        return tally(self.query.schema, self.found.x, self.found.weight, self.query.index, centre)

    def draw(self, count: int, index: Tensor, noise: Noise) -> Tensor:
        weight = self.found.weight[:, index]
        return self.found.x[choose(weight, noise.uniform(weight[:1].expand(count, -1))), index]

    @property
    def size(self) -> int:
        return self.found.x.numel() + 4 * self.found.ancestor.numel()

    def attach_gradient(self, memory: Tensor | None, noise: Noise) -> None:
        """``differentiate`` by a few posterior draws, the first of which goes into ``memory``."""
        query = self.query
        count = max(self.particles // 8, 1)  # a gradient costs several times as much as a particle
        drawn = self.draw(count, query.index, noise)
        if memory is not None:
            memory[query.rows] = drawn[0].where(self.log_evidence.isfinite()[:, None], math.nan)
        self.differentiate(drawn)

    def differentiate(self, drawn: Tensor) -> None:
        """Give ``log_evidence`` its derivatives, from posterior draws (n, R, D).

        The mean of p(draw) / its present value is the evidence over its present value. The
        derivatives of its log are Fisher's identity for the gradient and Louis's for the Hessian.
        """
        query = replace(self.query)  # without the models that it selected while gradients were off
        x = query.cells.known.where(query.known, drawn)
        joint = precise(query.score(x, self.solved).sum(-1))
        change = (joint - joint.detach()).where(joint.isfinite(), 0)
        self.log_evidence = self.log_evidence + change.exp().mean(0).log()


def _move_until_effective(
    query: Query, found: Population, report: Callable[[float], object], noise: Noise
) -> Tensor:
    """Move each row's particles until half of them count or the budget is spent. Return the ess."""
    count = len(found.x)
    possible = found.log_evidence > -math.inf
    ess = effective_size(query, found, query.index).where(possible, 0)
    step_sizes = ess.new_ones(len(query), 2)
    budget = min((count + PARTICLES_PER_ROUND // 2) // PARTICLES_PER_ROUND, MAX_ROUNDS)  # rounded
    for done in range(0, budget, ROUNDS_PER_CHECK):
        report(len(query) * done / budget)
        if not len(row := torch.nonzero(possible & (ess < KEPT * count))[:, 0]):
            break
        own = noise.branch(done)
        if not done:
            found.resample(row, own.branch(-1).systematic(found.weight[:, row]))
        target = Completions(query.select(row))
        state = target.score(target.spread(found.x[:, row], own.branch(-2)))
        tuning = Tuning.of(target, state.x, step_sizes[row])
        moves = Moves(torch.ones_like(ess[row]), tuning, torch.full_like(row, ROUNDS_PER_CHECK))
        state = moves.run(target, state, own, adapt=True)
        step_sizes[row] = tuning.step_sizes
        found.x[:, row] = target.values(state.x)
        ess[row] = effective_size(query, found, row)
    return ess
