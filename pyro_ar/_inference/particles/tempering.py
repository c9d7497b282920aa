"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006).

Particles pass from the prior to the posterior through prior * likelihood ** power. Each stage
raises the power, weighs the particles by the rise, resamples them and makes Metropolis moves. The
mean weight at the end estimates the evidence. It knows nothing of models but their ``Target``.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors import precise
from ..._variables import Noise
from .effective_size import effective_count
from .metropolis import Moves, ScoredPoints, Target, Tuning
from .population import KEPT, Population

MIXED = 0.5  # the correlation with a stage's start that ends its moves. Less gains little
LOG_LEAST_RISE = -80.0  # of the power, enough for any log-likelihood that float32 holds


class TemperingStage(NamedTuple):
    """What an adaptive run chose at one stage, for the r problems that were still below power 1."""

    problems: Tensor  # (r,)
    moves: Moves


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
        step_sizes[index] = stage.moves.tuning.step_sizes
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
    for number, (index, moves) in enumerate(schedule):
        own = noise.branch(number)
        rise = moves.power - power[index]
        population.log_weight[:, index] += _log_likelihood(population)[:, index] * rise
        power[index] = moves.power
        population.resample(index, own.branch(-1).systematic(population.weight[:, index]))
        moved = moves.run(target.select(index), population.state.select(index), own)
        population.state = population.state.updated(index, moved)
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
    population.resample(index, noise.branch(-1).systematic(population.weight[:, index]))
    target = target.select(index)
    start = population.state.select(index)

    def is_mixed(some: Tensor, now: ScoredPoints) -> Tensor:
        return _memory(start.select(some), now, target.free[some]) <= MIXED

    tuning = Tuning.of(target, start.x, step_sizes)
    moves = Moves(power, tuning, torch.full_like(index, max_rounds))
    moved = moves.run(target, start, noise, adapt=True, is_mixed=is_mixed)
    population.state = population.state.updated(index, moved)
    return TemperingStage(index, moves)


def _memory(start: ScoredPoints, now: ScoredPoints, free: Tensor) -> Tensor:
    """The correlation (R,) with the start: the likelihood's, or the cells' mean if it is more."""

    def correlation(a: Tensor, b: Tensor) -> Tensor:
        a = a - a.mean(0)
        b = b - b.mean(0)
        return ((a * b).sum(0) / (a.square().sum(0) * b.square().sum(0)).sqrt()).nan_to_num(0)

    by_cell = correlation(precise(start.x), precise(now.x)).where(free, 0)
    of_likelihood = correlation(precise(start.log_likelihood), precise(now.log_likelihood))
    return of_likelihood.maximum(by_cell.sum(-1) / free.sum(-1).clamp(min=1))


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
