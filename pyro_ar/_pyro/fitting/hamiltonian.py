"""A Hamiltonian move for tempered particles (Neal, 2011; Buchholz, Chopin and Jacob, 2021).

A random walk needs about D times as many steps to cross a posterior in D dimensions, and falls
behind where a regression's noise and its coefficients shrink together. Gradients keep up.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._inference.particles.metropolis import Candidate, ScoredPoints
from ..._tensors import precise
from ..._variables import Noise
from ..._variables.families import GAUSSIAN
from .noncentring import NonCentring

LEAPFROG_STEPS = 5
ACCEPTANCE = 0.65  # the best rate in many dimensions (Beskos et al., 2013)
RIDGE = 0.1  # on the covariances behind the metric, for as many particles as columns


class _Point(NamedTuple):
    state: ScoredPoints
    log_jacobian: Tensor | float  # (P, 1), of the map from the coordinates to the rows
    gradient: Tensor  # (P, 1, C), of the tempered density of the coordinates


class Hamiltonian:
    """Moves the continuous columns of one problem, as they stand or in non-centred coordinates.

    Args:
        score: From rows (P, 1, D) to their scores.
        columns: Those (C,) that are continuous.
        chunk: How many rows to differentiate at once.
        noncentring: The coordinates, if they are not the rows.
    """

    def __init__(
        self,
        score: Callable[[Tensor], ScoredPoints],
        columns: Tensor,
        chunk: int,
        noncentring: NonCentring | None = None,
    ) -> None:
        self.score = score
        self.columns = columns
        self.chunk = chunk
        self.noncentring = noncentring
        self.step_size = len(columns) ** -0.25

    def propose(self, state: ScoredPoints, power: float, noise: Noise) -> Candidate:
        """The end of a short trajectory from each particle. It also tunes the step size."""
        x = state.x
        if self.noncentring is not None:
            x = self.noncentring.noise(x[:, 0])[:, None]
        position = precise(x[..., self.columns])
        first = last = self.at(x, power)
        # Each half moves in the other's units, since its own would depend on where it is.
        halves = zip(position.tensor_split(2), first.gradient.tensor_split(2), strict=True)
        factors = [metric_factor(own[:, 0], gradient[:, 0]) for own, gradient in halves][::-1]
        transposed = [factor.T for factor in factors]

        def times(vectors: Tensor, matrices: list[Tensor]) -> Tensor:
            halves = zip(vectors.tensor_split(2), matrices, strict=True)
            return torch.cat([half @ matrix for half, matrix in halves])

        size = self.step_size * 2 * noise.uniform(position[..., :1])  # some suit a narrow neck
        momentum = first_momentum = GAUSSIAN.deviate(noise.uniform(position))
        force = times(first.gradient, factors)
        for _ in range(LEAPFROG_STEPS):
            momentum = momentum + size / 2 * force
            position = position + size * times(momentum, transposed)
            last = self.at(x.index_copy(-1, self.columns, position.to(x.dtype)), power)
            force = times(last.gradient, factors)
            momentum = momentum + size / 2 * force
        log_ratio = (first_momentum.square() - momentum.square()).sum(-1) / 2
        log_ratio = log_ratio + last.log_jacobian - first.log_jacobian

        rise = last.state.log_prior - state.log_prior
        rise = rise + power * (last.state.log_likelihood - state.log_likelihood)
        rate = float((rise + log_ratio).clamp(max=0).exp().nan_to_num(0).mean())
        self.step_size *= math.exp(2 * (rate - ACCEPTANCE))
        return Candidate(last.state, log_ratio)

    @torch.enable_grad()
    def at(self, x: Tensor, power: float) -> _Point:
        """The scores and the gradient at coordinates (P, 1, D)."""
        x = x.detach().requires_grad_()
        rows, log_jacobian = x, x.new_zeros(len(x), 1)
        if self.noncentring is not None:
            rows, log_jacobian = (own[:, None] for own in self.noncentring.rows(x[:, 0]))
        states, gradients = [], []
        for chunk in rows.detach().split(self.chunk):
            state = self.score(chunk.requires_grad_())
            tempered = state.log_prior + power * state.log_likelihood
            gradients.append(torch.autograd.grad(tempered.sum(), chunk)[0].nan_to_num(0, 0, 0))
            states.append(state.map(Tensor.detach))
        through_rows = (rows * torch.cat(gradients)).sum() + log_jacobian.sum()
        (gradient,) = torch.autograd.grad(through_rows, x)
        state = states[0].map(lambda *parts: torch.cat(parts), *states[1:])
        gradient = precise(gradient[..., self.columns]).nan_to_num(0, 0, 0)
        return _Point(state, log_jacobian.detach(), gradient)


def metric_factor(points: Tensor, gradients: Tensor) -> Tensor:
    """L (C, C), such that L L' is the covariance of a Gaussian with these points (n, C).

    It solves S Cov(gradients) S = Cov(points), which minimises the Fisher divergence, as in
    nutpie. Unlike Cov(points) alone, that is not singular or noisy where n is below C.
    """
    x, g = (own.cpu().double().nan_to_num(0, 0, 0) for own in (points, gradients))
    x, g = ((own - own.mean(0)) / math.sqrt(len(own)) for own in (x, g))
    spread = x.norm(dim=0)
    unit = (spread / g.norm(dim=0)).sqrt()
    unit = unit.where(unit.isfinite() & (unit > 0), spread.where(spread > 0, 1))
    x, g = x / unit, g * unit
    basis = torch.linalg.qr(torch.cat([x, g]).T).Q  # (C, r): across it the two are level
    identity = torch.eye(basis.shape[1], dtype=x.dtype, device="cpu")
    ridge = RIDGE * x.shape[1] / len(x) * identity
    of_points, of_gradients = ((own @ basis).T @ (own @ basis) + ridge for own in (x, g))
    root = torch.linalg.cholesky_ex(of_gradients).L
    values, vectors = torch.linalg.eigh((root.T @ of_points @ root).nan_to_num(0, 0, 0))
    within = torch.linalg.solve_triangular(root.T, vectors * values.abs() ** 0.25, upper=True)
    factor = basis @ (within - identity) @ basis.T
    factor.diagonal().add_(1)
    return (unit[:, None] * factor).to(points)
