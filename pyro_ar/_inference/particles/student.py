"""Mixtures of multivariate Student's t distributions, fitted to particles by EM.

They are the usual proposal of adaptive importance sampling (Cappé et al., 2008): the components
follow several modes or a curved ridge, and their heavy tails keep the weights bounded.
``adaptation`` says what they earn.
"""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..._tensors import choose
from ..._variables import Noise
from ..._variables.families import GAUSSIAN
from .metropolis import Whitening, cholesky, uniforms

MAX_COMPONENTS = 6  # further modes share a component, and tempering then parts them
POINTS_PER_CELL = 16  # that a component needs for its covariance to be worth having
EM_STEPS = 6  # the start already parts distant modes, so few are needed
FREEDOM = 6  # even, for a simple draw. It wastes 4% of the draws on a Gaussian


class StudentMixture(NamedTuple):
    """One mixture for each of R rows, over its ``free`` cells."""

    free: Tensor  # (R, C)
    log_weights: Tensor  # (R, K)
    mean: Tensor  # (R, K, C)
    factor: Tensor  # (R, K, C, C), the Cholesky factor of the scale matrix

    @classmethod
    def fit(cls, x: Tensor, free: Tensor) -> Self:
        """To equally weighted points (P, R, C). Each component has a Gaussian's estimates."""
        x = x.where(free, 0)
        cells = free.sum(-1)
        components = (len(x) // (POINTS_PER_CELL * (cells + 1))).clamp(1, MAX_COMPONENTS)
        membership = _clusters(x, components)
        for _ in range(EM_STEPS if components.max() > 1 else 0):
            log_joint = cls._matching(x, free, membership)._log_joint(x)
            membership = log_joint.softmax(-1).nan_to_num(0)
        return cls._matching(x, free, membership)

    def select(self, index: Tensor) -> "StudentMixture":
        """Those of some of the rows."""
        return StudentMixture(*(part[index] for part in self))

    def log_prob(self, x: Tensor) -> Tensor:
        """The log-density (P, R) of points (P, R, C)."""
        return self._log_joint(x.where(self.free, 0)).logsumexp(-1)

    def draw(self, like: Tensor, noise: Noise) -> Tensor:
        """Points with the shape (P, R, C) of ``like``."""
        for_component, *for_radius = uniforms(like, 1 + FREEDOM // 2, noise)
        chi_square = -2 * (1 - torch.stack(for_radius)).log().sum(0)
        white = GAUSSIAN.deviate(noise.uniform(like)) * (FREEDOM / chi_square).sqrt().unsqueeze(-1)
        every = self.mean + torch.einsum("rkij,prj->prki", self.factor, white.where(self.free, 0))
        component = choose(self.log_weights.exp().T, for_component)
        return every.take_along_dim(component[..., None, None], 2).squeeze(2)

    @classmethod
    def _matching(cls, x: Tensor, free: Tensor, membership: Tensor) -> Self:
        """The M step, from each point's share (P, R, K) in each component."""
        count = membership.sum(0)  # (R, K)
        share = membership / count.clamp(min=1e-9)
        mean = torch.einsum("prk,prc->rkc", share, x)
        offset = x.unsqueeze(2) - mean
        covariance = torch.einsum("prki,prkj->rkij", offset * share.unsqueeze(-1), offset)
        # The components' average counts as a few more points, so that none collapses on its own.
        weight = (count / len(x))[..., None, None]
        pooled = (weight * covariance).sum(1, keepdim=True)
        extra = (free.sum(-1) + 1)[:, None, None, None] / len(x)
        covariance = (weight * covariance + extra * pooled) / (weight + extra)
        return cls(free, count.log().log_softmax(-1), mean, cholesky(covariance))

    def _log_joint(self, x: Tensor) -> Tensor:
        """The log-density (P, R, K) of each point and each component."""
        offset = (x.unsqueeze(2) - self.mean).permute(1, 2, 3, 0)
        white = torch.linalg.solve_triangular(self.factor, offset, upper=False)
        distance = white.square().sum(2).permute(2, 0, 1)
        cells = self.free.sum(-1, keepdim=True).to(x.dtype)
        constant = ((FREEDOM + cells) / 2).lgamma() - math.lgamma(FREEDOM / 2)
        constant = constant - cells / 2 * math.log(FREEDOM * math.pi)
        log_volume = self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        log_shape = -(FREEDOM + cells) / 2 * (distance / FREEDOM).log1p()
        return self.log_weights + constant - log_volume + log_shape


def _clusters(x: Tensor, components: Tensor) -> Tensor:
    """Indicators (P, R, K) of the nearest of some centres, each the farthest from those before."""
    white = Whitening.of(x).whiten(x)
    row = torch.arange(x.shape[1], device=x.device)
    distances = [(white - white[0]).square().sum(-1)]
    for number in range(1, int(components.max())):
        farthest = torch.stack(distances).amin(0).argmax(0)
        distance = (white - white[farthest, row]).square().sum(-1)
        distances.append(distance.where(number < components, math.inf))
    nearest = torch.stack(distances, -1).argmin(-1, keepdim=True)
    return (nearest == torch.arange(len(distances), device=x.device)).to(x.dtype)
