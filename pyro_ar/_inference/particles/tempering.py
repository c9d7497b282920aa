"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006).

Particles pass from the prior to the posterior through prior * likelihood ** power. Each stage
raises the power, weighs the particles by the rise, resamples them and makes Metropolis moves. The
mean weight at the end estimates the evidence. It knows nothing of models but their ``Target``.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors import log_mean, precise
from ..._variables import Noise
from .metropolis import ScoredPoints, Target, Tuning, move

KEPT = 0.5  # the effective share at which particles are resampled, as is usual
MIXED = 0.5  # the correlation with a stage's start that ends its moves. Less gains little
LOG_LEAST_RISE = -80.0  # of the power, enough for any log-likelihood that float32 holds


@dataclass
class Population:
    """P weighted particles for each of R problems. Their mean weight estimates the evidence."""

    state: ScoredPoints
    log_weight: Tensor  # (P, R)
    ancestor: Tensor  # (P, R), the first particle from which each descends

    @classmethod
    def of(cls, state: ScoredPoints) -> "Population":
        """Independent points of equal weight."""
        log_weight = torch.zeros_like(precise(state.log_prior))
        ancestor = torch.arange(len(log_weight), device=log_weight.device)
        return cls(state, log_weight, ancestor[:, None].repeat(1, log_weight.shape[1]))

    @property
    def x(self) -> Tensor:
        """The particles (P, R, D)."""
        return self.state.x

    @property
    def weight(self) -> Tensor:
        """Normalised weights (P, R); all 0 where no particle is possible."""
        return normalized(self.log_weight)

    @property
    def log_evidence(self) -> Tensor:
        """(R,)."""
        return log_mean(self.log_weight)

    def resample(self, index: Tensor, noise: Noise) -> None:
        """Give some problems equal weights with the same mean, by systematic resampling."""
        parent = noise.systematic(self.weight[:, index])
        self.state = self.state.updated(index, self.state.map(lambda part: part[parent, index]))
        self.ancestor[:, index] = self.ancestor[parent, index]
        self.log_weight[:, index] = self.log_evidence[index]


class TemperingStage(NamedTuple):
    """What an adaptive run chose at one stage, for the r problems that were still below power 1."""

    problems: Tensor  # (r,)
    power: Tensor  # (r,)
    tuning: Tuning
    rounds: Tensor  # (r,), of moves


@torch.no_grad()
def temper(
    target: Target,
    x: Tensor,
    noise: Noise,
    *,
    max_stages: int,
    max_rounds: int,
    schedule: list[TemperingStage] | None = None,
    report: Callable[[Tensor], object] = lambda power: None,
) -> Population:
    """Carry draws from the prior to the posterior. ``rejuvenate`` then evens out their weights.

    The particles choose their own powers and moves, which biases the evidence by O(1 / P).

    Args:
        target: The prior and the likelihood.
        x: Independent draws (P, R, D) from the prior.
        noise: The source of randomness.
        max_stages: The last of so many stages goes straight to power 1, whatever the weights.
        max_rounds: Of moves in one stage. A round scores the particles up to four times.
        schedule: A list that receives the stages, for ``replay``. Each holds its particles.
        report: Told the powers (R,) after each stage.
    """
    population = Population.of(target.score(x))
    power = torch.zeros_like(population.log_weight[0])
    step_sizes = power.new_ones(len(power), 2)
    for number in range(1, max_stages + 1):
        log_likelihood = _log_likelihood(population)
        raised = next_power(log_likelihood, power) if number < max_stages else 1 + 0 * power
        population.log_weight += (log_likelihood * (raised - power)).where(power < 1, 0)
        power = raised
        report(power)
        if not len(index := torch.nonzero(power < 1)[:, 0]):
            break
        own = noise.branch(number)
        stage = _mix(target, population, index, power[index], step_sizes[index], max_rounds, own)
        step_sizes[index] = stage.tuning.step_sizes
        if schedule is not None:
            schedule.append(stage)
    return population


@torch.no_grad()
def replay(
    target: Target, x: Tensor, schedule: Sequence[TemperingStage], noise: Noise
) -> Population:
    """``temper`` new draws (P, R, D) by an earlier run's schedule. The evidence is unbiased."""
    population = Population.of(target.score(x))
    power = torch.zeros_like(population.log_weight[0])
    for number, stage in enumerate(schedule):
        own = noise.branch(number)
        rise = stage.power - power[stage.problems]
        population.log_weight[:, stage.problems] += (
            _log_likelihood(population)[:, stage.problems] * rise
        )
        power[stage.problems] = stage.power
        population.resample(stage.problems, own.branch(-1))
        for done in range(int(stage.rounds.max())):
            moving = torch.nonzero(stage.rounds > done)[:, 0]
            _move_some(target, population, stage, moving, own.branch(done))
    population.log_weight += _log_likelihood(population) * (1 - power)
    return population


@torch.no_grad()
def rejuvenate(target: Target, population: Population, noise: Noise, *, max_rounds: int) -> None:
    """Resample particles of the posterior, and move them until their copies have parted."""
    index = torch.nonzero(population.log_evidence > -math.inf)[:, 0]
    if len(index):
        power = torch.ones_like(population.log_evidence[index])
        _mix(target, population, index, power, None, max_rounds, noise)


def _mix(
    target: Target,
    population: Population,
    index: Tensor,
    power: Tensor,
    step_sizes: Tensor | None,
    max_rounds: int,
    noise: Noise,
) -> TemperingStage:
    """Resample some problems, and move each until it has forgotten where it was."""
    population.resample(index, noise.branch(-1))
    start = population.state.select(index)
    tuning = Tuning.of(target.select(index), start.x, step_sizes)
    stage = TemperingStage(index, power, tuning, torch.zeros_like(index))
    moving = torch.arange(len(index), device=index.device)
    for done in range(max_rounds):
        step_sizes = _move_some(target, population, stage, moving, noise.branch(done))
        tuning.step_sizes[moving] = step_sizes
        stage.rounds[moving] += 1
        now = population.state.select(index[moving])
        moving = moving[_memory(start.select(moving), now, target.free[index[moving]]) > MIXED]
        if not len(moving):
            break
    return stage


def _move_some(
    target: Target, population: Population, stage: TemperingStage, moving: Tensor, noise: Noise
) -> Tensor:
    """One round for some of a stage's problems. Returns better step sizes for them."""
    index = stage.problems[moving]
    state = population.state.select(index)
    tuning = stage.tuning.select(moving)
    state, step_sizes = move(target.select(index), state, stage.power[moving], tuning, noise)
    population.state = population.state.updated(index, state)
    return step_sizes


def _memory(start: ScoredPoints, now: ScoredPoints, free: Tensor) -> Tensor:
    """The correlation (R,) with the start: the likelihood's, or the cells' mean if it is more."""

    def correlation(a: Tensor, b: Tensor) -> Tensor:
        a = a - a.mean(0)
        b = b - b.mean(0)
        return ((a * b).sum(0) / (a.square().sum(0) * b.square().sum(0)).sqrt()).nan_to_num(0)

    by_cell = correlation(precise(start.x), precise(now.x)).where(free, 0)
    of_likelihood = correlation(precise(start.log_likelihood), precise(now.log_likelihood))
    return of_likelihood.maximum(by_cell.sum(-1) / free.sum(-1))


def _log_likelihood(population: Population) -> Tensor:
    state = population.state
    possible = (state.log_prior + state.log_likelihood).isfinite()
    return precise(state.log_likelihood).where(possible, -math.inf)


def next_power(log_likelihood: Tensor, power: Tensor, kept: float = KEPT) -> Tensor:
    """The highest power (R,) that leaves a share of the possible particles effective."""
    wanted = kept * log_likelihood.isfinite().sum(0)
    finished = effective_count(log_likelihood * (1 - power)) >= wanted
    if (finished := finished | (power == 1)).all():
        return torch.ones_like(power)
    log_share = torch.full_like(power, LOG_LEAST_RISE)  # of the way that is left
    for halvings in range(1, 11):  # bisection, to within 8%
        higher = log_share - LOG_LEAST_RISE / 2**halvings
        enough = effective_count(log_likelihood * ((1 - power) * higher.exp())) >= wanted
        log_share = higher.where(enough, log_share)
    raised = (power + (1 - power) * log_share.exp()).maximum(power.nextafter(power + 1))
    return raised.masked_fill(finished, 1)


def normalized(log_weight: Tensor) -> Tensor:
    """Weights (P, ...) that sum to 1, or are all 0."""
    return log_weight.softmax(0).nan_to_num(0)


def effective_count(log_weight: Tensor) -> Tensor:
    """Kish's effective number (...) of weighted particles (P, ...); 0 if none is possible."""
    return log_weight.softmax(0).square().sum(0).reciprocal().nan_to_num(0)
