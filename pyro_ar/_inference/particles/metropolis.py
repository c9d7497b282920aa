"""Metropolis-Hastings moves for rows of discrete and continuous cells, tuned by a population.

Differential evolution (ter Braak, 2006) follows ridges and jumps between modes. A preconditioned
Crank-Nicolson step (Cotter et al., 2013) stays quick in many dimensions. A change of one label
reaches values that no particle holds. Everything is laid out as (particles, problems, cells).
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..._tensors import choose, precise
from ..._variables import Noise
from ..._variables.families import GAUSSIAN

ACCEPTANCE = 0.3  # between the best rates for one dimension (0.44) and for many (0.23)
JUMPS = 0.2  # the share of differential steps taken at full length, to reach another mode


class ScoredPoints(NamedTuple):
    """P points for each of R problems, with their scores."""

    x: Tensor  # (P, R, D)
    log_prior: Tensor  # (P, R), -inf outside the support
    log_likelihood: Tensor  # (P, R)
    terms: Tensor | None = None  # (P, R, D), whatever a target keeps for moves of its own

    @classmethod
    def unscored(cls, x: Tensor) -> "ScoredPoints":
        """Points that no move is about to compare, with scores of 0."""
        zero = x.new_zeros(x.shape[:-1])
        return cls(x, zero, zero)

    def map(self, function: Callable[..., Tensor], *others: "ScoredPoints") -> "ScoredPoints":
        """Apply a function to each tensor, together with the same one of any other states."""
        fields = zip(self, *others, strict=True)
        mapped: list[Any] = [None if own[0] is None else function(*own) for own in fields]
        return ScoredPoints(*mapped)

    def select(self, index: Tensor) -> "ScoredPoints":
        """Those of some of the problems."""
        return self.map(lambda tensor: tensor[:, index])

    def updated(self, index: Tensor, new: "ScoredPoints") -> "ScoredPoints":
        """A copy with those of some of the problems replaced."""
        return self.map(lambda tensor, part: tensor.index_copy(1, index, part), new)


class Candidate(NamedTuple):
    """What a move proposes."""

    state: ScoredPoints
    log_proposal_ratio: Tensor | float = 0.0  # (P, R), log q(old | new) - log q(new | old)


class Target(ABC):
    """R independent problems, each a prior and a likelihood over a row of D cells.

    A cell is a label, a multiple of its ``resolution``, or continuous.
    """

    free: Tensor  # (R, D), the cells that vary
    states: Tensor  # (D,), the number of a label's values, which are whole; otherwise 0
    first: Tensor | int = 0  # (D,), the lowest value of each label
    resolution: Tensor  # (D,), 1 for a whole number, and 0 for a continuous cell

    @abstractmethod
    def score(self, x: Tensor) -> ScoredPoints:
        """Score points (P, R, D). Numbers may lie outside the support. NaN counts as -inf."""

    def select(self, index: Tensor) -> Self:
        """Some of the problems. A target that has more than one must override this."""
        return self

    def propose(self, state: ScoredPoints, noise: Noise) -> Candidate | None:
        """A move of the target's own, if it has one, to take turns with the general ones."""
        return None


class Whitening(NamedTuple):
    """A fit to the C columns that may be continuous. A cell that is not free is standard normal."""

    mean: Tensor  # (R, C)
    factor: Tensor  # (R, C, C), the Cholesky factor of the covariance

    @classmethod
    def of(cls, x: Tensor) -> "Whitening":
        """From points (K, R, C)."""
        mean = x.mean(0)
        covariance = torch.einsum("kri,krj->rij", x - mean, x - mean) / len(x)
        return cls(mean, cholesky(covariance))

    def whiten(self, x: Tensor) -> Tensor:
        offset = (x - self.mean).permute(1, 2, 0)
        return torch.linalg.solve_triangular(self.factor, offset, upper=False).permute(2, 0, 1)

    def restore(self, white: Tensor) -> Tensor:
        return self.mean + torch.einsum("rij,prj->pri", self.factor, white)


class Tuning(NamedTuple):
    """What shapes the moves of R problems. While it is held fixed, they keep their target."""

    pool: Tensor  # (K, R, D), points that are spread like the target
    # Of the pool's second half and of its first, for the first and the second half of the
    # particles. One that was fitted to a particle or its copies would draw it inwards.
    gaussians: tuple[Whitening, ...]
    step_sizes: Tensor  # (R, 2), up to 1: of differential and of Crank-Nicolson steps

    @classmethod
    def of(cls, target: Target, pool: Tensor, step_sizes: Tensor | None = None) -> "Tuning":
        """From equally weighted points (K, R, D), among which copies are neighbours."""
        x = precise(pool.where(target.free, 0)[..., _continuous(target)])
        gaussians = tuple(Whitening.of(half) for half in reversed(x.tensor_split(2)))
        if step_sizes is None:
            step_sizes = x.new_ones(pool.shape[1], 2)
        return cls(pool, gaussians, step_sizes)

    def select(self, index: Tensor) -> "Tuning":
        """That of some of the problems."""
        gaussians = tuple(Whitening(mean[index], factor[index]) for mean, factor in self.gaussians)
        return Tuning(self.pool[:, index], gaussians, self.step_sizes[index])


class Moves(NamedTuple):
    """Some rounds of moves for each of R problems, which keep prior * likelihood ** ``power``."""

    power: Tensor  # (R,)
    tuning: Tuning
    rounds: Tensor  # (R,)

    def run(
        self,
        target: Target,
        state: ScoredPoints,
        noise: Noise,
        *,
        adapt: bool = False,
        is_mixed: Callable[[Tensor, ScoredPoints], Tensor] | None = None,
    ) -> ScoredPoints:
        """Move the points. The two options write what they choose into this record.

        Args:
            target: The prior and the likelihood.
            state: The points, scored by it.
            noise: The source of randomness.
            adapt: Whether to improve the step sizes after each round.
            is_mixed: From some problems (r,) and their points, those (r,) that need no more rounds.
        """
        for done in itertools.count():
            if not len(index := torch.nonzero(self.rounds > done)[:, 0]):
                break
            part = state.select(index)
            tuning = self.tuning.select(index)
            own = noise.branch(done)
            part, step_sizes = move(target.select(index), part, self.power[index], tuning, own)
            state = state.updated(index, part)
            if adapt:
                self.tuning.step_sizes[index] = step_sizes
            if is_mixed is not None:
                self.rounds[index[is_mixed(index, part)]] = done + 1
        return state


def move(
    target: Target, state: ScoredPoints, power: Tensor, tuning: Tuning, noise: Noise
) -> tuple[ScoredPoints, Tensor]:
    """One round, of each kind of move in turn, that keeps prior * likelihood ** ``power`` (R,).

    Returns:
        The new state, and step sizes (R, 2) that would come nearer to the best acceptance rate.
    """
    rates = torch.full_like(tuning.step_sizes, ACCEPTANCE)
    if (own := target.propose(state, noise.branch(0))) is not None:
        state, _ = _accept(state, own, power, noise.branch(1))
    if (target.free & (target.states > 1)).any():
        candidate = _change_label(target, state, noise.branch(2))
        state, _ = _accept(state, candidate, power, noise.branch(3))
    candidate = _differential_step(target, state, tuning, noise.branch(4))
    state, rates[:, 0] = _accept(state, candidate, power, noise.branch(5))
    if target.free[:, _continuous(target)].any():
        candidate = _crank_nicolson_step(target, state, tuning, noise.branch(6))
        state, rates[:, 1] = _accept(state, candidate, power, noise.branch(7))
    return state, (tuning.step_sizes * (2 * (rates - ACCEPTANCE)).exp()).clamp(max=1)


def _accept(
    state: ScoredPoints, candidate: Candidate, power: Tensor, noise: Noise
) -> tuple[ScoredPoints, Tensor]:
    """The Metropolis-Hastings rule. Returns the new state and the share (R,) accepted."""
    new = candidate.state
    log_ratio = new.log_prior - state.log_prior + candidate.log_proposal_ratio
    log_ratio = log_ratio + power * (new.log_likelihood - state.log_likelihood)
    accepted = noise.uniform(log_ratio).log() < log_ratio
    accepted &= (new.log_prior + new.log_likelihood).isfinite()

    def merge(old: Tensor, proposed: Tensor) -> Tensor:
        return proposed.where(accepted if old.dim() == 2 else accepted.unsqueeze(-1), old)

    return state.map(merge, new), accepted.float().mean(0)


def _change_label(target: Target, state: ScoredPoints, noise: Noise) -> Candidate:
    """Give one label, chosen at random, any other value."""
    x = state.x
    labels = target.free & (target.states > 1)
    for_cell, for_value = uniforms(x, 2, noise)
    column = choose(labels.T.to(for_cell.dtype), for_cell).unsqueeze(-1)  # (P, R, 1)
    states = target.states[column].clamp(min=1)
    old = (x - target.first).gather(-1, column)
    new = (old + 1 + (for_value.unsqueeze(-1) * (states - 1)).floor()) % states
    changed = x.scatter_add(-1, column, (new - old).to(x.dtype)).where(labels, x)
    return Candidate(target.score(changed))


def _differential_step(
    target: Target, state: ScoredPoints, tuning: Tuning, noise: Noise
) -> Candidate:
    """Step along the difference of two points of the pool. A label swaps their two values.

    The pair is as likely in either order, so the proposal is symmetric. Half of the steps change
    only some of the cells, from one to all, which serves cells that depend little on each other.
    """
    x = state.x
    for_first, for_second, for_jump, for_share = uniforms(x, 4, noise)
    problem = torch.arange(x.shape[1], device=x.device)
    first = tuning.pool[(for_first * len(tuning.pool)).long(), problem]
    second = tuning.pool[(for_second * len(tuning.pool)).long(), problem]

    share = target.free.sum(-1) ** (1 - 2 * for_share).clamp(max=0)
    changed = target.free & (noise.uniform(x) < share.unsqueeze(-1))
    dimensions = (changed & (target.states == 0)).sum(-1).clamp(min=1)
    length = tuning.step_sizes[:, 0].to(share.dtype) * 2.38 / (2 * dimensions).sqrt()  # ter Braak's
    step = length.masked_fill(for_jump < JUMPS, 1).unsqueeze(-1) * (second - first)
    if (on_grid := (target.resolution > 0) & (target.states == 0)).any():
        jitter = 2 * noise.uniform(x) - 1  # so that a cell can leave a value that all the pool has
        step = ((step / target.resolution + jitter).round() * target.resolution).where(
            on_grid, step
        )

    swapped = second.where(x == first, first.where(x == second, x))
    new = swapped.where(target.states > 0, (x + step).to(x.dtype))
    return Candidate(target.score(new.where(changed, x)))


def _crank_nicolson_step(
    target: Target, state: ScoredPoints, tuning: Tuning, noise: Noise
) -> Candidate:
    """Move the continuous cells so as to keep the pool's Gaussian. A step of 1 draws from it."""
    columns = _continuous(target)
    free = target.free[:, columns]
    old = state.x[..., columns]
    halves = zip(tuning.gaussians, precise(old.where(free, 0)).tensor_split(2), strict=True)
    white = torch.cat([gaussian.whiten(half) for gaussian, half in halves])  # (P, R, C)

    size = tuning.step_sizes[:, 1:]
    fresh = GAUSSIAN.deviate(noise.uniform(old)).where(free, 0)
    moved = (1 - size.square()).sqrt() * white + size * fresh
    halves = zip(tuning.gaussians, moved.tensor_split(2), strict=True)
    new = torch.cat([gaussian.restore(half) for gaussian, half in halves])

    x = state.x.index_copy(-1, columns, new.to(old.dtype).where(free, old))
    return Candidate(target.score(x), (moved.square() - white.square()).sum(-1) / 2)


def cholesky(covariance: Tensor) -> Tensor:
    """The factor of matrices (..., C, C) that may be singular. A constant cell gets variance 1."""
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    ridge = (variance * torch.finfo(variance.dtype).eps ** 0.75).where(variance > 0, 1)
    return torch.linalg.cholesky_ex(covariance + ridge.diag_embed()).L


def _continuous(target: Target) -> Tensor:
    return torch.nonzero((target.states == 0) & (target.resolution == 0))[:, 0]


def uniforms(x: Tensor, count: int, noise: Noise) -> tuple[Tensor, ...]:
    """``count`` uniform numbers (P, R) for each of the points (P, R, D)."""
    return noise.uniform(x[..., :1].expand(-1, -1, count)).unbind(-1)
