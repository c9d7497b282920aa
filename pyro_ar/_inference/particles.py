"""Estimated posteriors: pilots, sequential Monte Carlo, and MCMC moves where they are needed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _checks as checks
from .._tensors import choose
from .._variables import Noise
from .effective_size import effective_size, evidence_variance
from .moments import tally
from .moves import Walkers
from .pilots import Piloted, pilot
from .population import Population
from .query import Query
from .solver import Solution, Solver

MAX_MOVES = 256
PARTICLES_PER_MOVE = 40
MOVES_PER_CHECK = 8
MISSED = 4  # nats by which a pilot's evidence may exceed the final run's before that is distrusted


@dataclass(frozen=True)
class Sampler(Solver):
    """Serves every row, with so many particles."""

    particles: int
    marginals: bool = False  # whether to move the particles and measure them
    # The last completion (N, D) of each row, or NaN. It is one of the particles and is then
    # replaced, so over many calls the gradient is unbiased (Naesseth et al., 2020).
    memory: Tensor | None = None
    # What the pilots found for each chunk of rows, to be used again while the model changes little.
    pilots: dict[int, Piloted] | None = None
    report: Callable[[float], object] = lambda rows: None  # told how much of a chunk is done

    def solutions(self, query: Query, noise: Noise) -> Iterator["Particles"]:
        if not self.particles:
            raise ValueError(
                f"particles=0 allows only exact answers, but the unknown cells of row "
                f"{int(query.rows[0])} are not finite or have too many joint values"
            )
        checks.fits("one row's particles", self.particles, query.schema.outputs)
        for index in query.chunks(self.particles):
            yield Particles(query.select(index), self, noise)

    def last_completions(self, query: Query) -> Tensor | None:
        """Those (R, D) of a chunk of rows, if each has one."""
        last = None if self.memory is None else self.memory[query.rows]
        return None if last is None or (last.isnan() & query.hidden).any() else last

    def piloted(self, query: Query, noise: Noise) -> Piloted:
        """What pilots find for a chunk of rows. Any proposal leaves the estimate unbiased."""
        if self.pilots is None:
            return pilot(query, self.particles, noise, only_sharp=self.memory is not None)
        contents = (query.rows, query.hidden, query.cells.known.float())
        key = hash(tuple(tensor.numpy(force=True).tobytes() for tensor in contents))
        own = Noise(noise.next_seed())  # so that the run after it draws the same either way
        if key not in self.pilots:
            self.pilots[key] = pilot(query, self.particles, own)
        return self.pilots[key]


class Particles(Solution):
    """P weighted completions of each of R rows. ``exp(log_evidence)`` is unbiased."""

    def __init__(self, query: Query, sampler: Sampler, noise: Noise) -> None:
        self.query = query
        self.solved = query.essential
        self.particles = count = sampler.particles
        # Each stage replays the earlier inputs, so stages of about sqrt(D) balance the two costs.
        stride = math.ceil(math.sqrt(len(query.schema)) * (0.5 if sampler.marginals else 2))
        with torch.no_grad():
            last = sampler.last_completions(query)
            piloted = sampler.piloted(query, noise.branch(0)) if last is None else None
            self.population = Population(query, count, piloted.proposal if piloted else None)
            if last is not None:
                self.population.pin(last)
            self.population.run(noise.branch(1), stride)
            self.log_evidence = self.population.log_evidence
            self.evidence_variance = evidence_variance(self.population)
            if sampler.marginals:
                self.ess = self._refine(sampler.report, noise.branch(2))
                if piloted:  # mass that a pilot found, and these particles did not
                    missed = piloted.log_evidence > self.log_evidence + MISSED
                    self.ess = self.ess.clamp(max=1).where(missed, self.ess)
        if torch.is_grad_enabled():
            self._attach_gradient(sampler.memory, noise.branch(3))

    def moments(self, centre: Tensor) -> Tensor:
        population = self.population
        return tally(self.query.schema, population.x, population.weight, self.query.index, centre)

    def draw(self, count: int, index: Tensor, noise: Noise) -> Tensor:
        weight = self.population.weight[:, index]
        return self.population.x[choose(weight, noise.uniform(weight[:1].expand(count, -1))), index]

    @property
    def size(self) -> int:
        return self.population.x.numel() + 6 * self.population.family.numel()

    def _attach_gradient(self, memory: Tensor | None, noise: Noise) -> None:
        """Fisher's identity: the gradient is the posterior mean of the completions' gradients."""
        query = self.query
        drawn = self.draw(max(self.particles // 8, 1), query.index, noise)
        if memory is not None:
            memory[query.rows] = drawn[0].where(self.log_evidence.isfinite()[:, None], math.nan)
        x = query.cells.known.where(query.known, drawn)
        joint = query.score(x, self.solved).sum(-1).mean(0)
        self.log_evidence = self.log_evidence + (joint - joint.detach()).where(joint.isfinite(), 0)

    def _refine(self, report: Callable[[float], object], noise: Noise) -> Tensor:
        """Move each row's particles until half of them count, or the budget is spent."""
        population = self.population
        possible = self.log_evidence > -math.inf
        ess = effective_size(population, self.query.index).where(possible, 0)
        budget = min(self.particles // PARTICLES_PER_MOVE, MAX_MOVES)
        for done in range(0, budget, MOVES_PER_CHECK):
            report(len(self.query) * done / budget)
            wanting = possible & (ess < self.particles / 2)
            if not len(row := torch.nonzero(wanting)[:, 0]):
                break
            own = noise.branch(done)
            if not done:
                population.resample(wanting, own, evenly=True)
            walkers = Walkers(self.query.select(row), population.x[:, row])
            for turn in range(done // 2, (done + MOVES_PER_CHECK) // 2):
                walkers.redraw_block(own)
                walkers.nudge_cell(turn, own)
            population.x[:, row] = walkers.x
            ess[row] = effective_size(population, row)
        return ess
