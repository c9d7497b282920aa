"""A Hamiltonian move for tempered particles (Neal, 2011; Buchholz, Chopin and Jacob, 2021).

A random walk needs about D times as many steps to cross a posterior in D dimensions, and falls
behind where a regression's noise and its coefficients shrink together. Gradients keep up.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._inference.particles.metropolis import Candidate, ScoredPoints, Whitening
from ..._tensors import precise
from ..._variables import Noise
from ..._variables.families import GAUSSIAN

LEAPFROG_STEPS = 5
ACCEPTANCE = 0.65  # the best rate in many dimensions (Beskos et al., 2013)

# From points (P, 1, D) and a power to their scores, and the tempered density's gradient (P, 1, D).
Gradient = Callable[[Tensor, float], tuple[ScoredPoints, Tensor]]


class Hamiltonian:
    """Moves the continuous ``columns`` of one problem, whitened by the particles' covariance."""

    def __init__(self, gradient: Gradient, columns: Tensor) -> None:
        self.gradient = gradient
        self.columns = columns
        self.power = 0.0  # of the likelihood, which the caller keeps up to date
        self.step_size = len(columns) ** -0.25

    def propose(self, state: ScoredPoints, noise: Noise) -> Candidate:
        """The end of a short trajectory from each particle. It also tunes the step size."""
        position = precise(state.x[..., self.columns])
        # Each half moves in the other's units, since its own would depend on where it is.
        factors = [Whitening.of(half).factor[0] for half in reversed(position.tensor_split(2))]

        def times(vectors: Tensor, matrices: list[Tensor]) -> Tensor:
            halves = zip(vectors.tensor_split(2), matrices, strict=True)
            return torch.cat([half @ matrix for half, matrix in halves])

        def score(position: Tensor) -> tuple[ScoredPoints, Tensor]:
            x = state.x.index_copy(-1, self.columns, position.to(state.x.dtype))
            scored, gradient = self.gradient(x, self.power)
            return scored, times(precise(gradient[..., self.columns]).nan_to_num(0), factors)

        size = self.step_size * 2 * noise.uniform(position[..., :1])  # some suit a narrow neck
        momentum = first = GAUSSIAN.deviate(noise.uniform(position))
        new, force = score(position)
        for _ in range(LEAPFROG_STEPS):
            momentum = momentum + size / 2 * force
            position = position + size * times(momentum, [factor.T for factor in factors])
            new, force = score(position)
            momentum = momentum + size / 2 * force
        log_ratio = (first.square() - momentum.square()).sum(-1) / 2

        rise = new.log_prior - state.log_prior
        rise = rise + self.power * (new.log_likelihood - state.log_likelihood)
        rate = float((rise + log_ratio).clamp(max=0).exp().nan_to_num(0).mean())
        self.step_size *= math.exp(2 * (rate - ACCEPTANCE))
        return Candidate(new, log_ratio)
