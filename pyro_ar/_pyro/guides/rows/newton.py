"""Fitting Gaussians to densities by Newton's method, from gradients alone and in any units.

Gradients at mirrored pairs of draws give secants of the Hessian. The new covariance is the
geometric mean of the draws' covariance and the inverse of the secants' (Cai et al., 2024, "Batch
and match"), which is exact for a Gaussian density and always positive.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MOST_PAIRS = 24  # with more dimensions, each step learns some of the directions
INERTIA = 0.25  # the weight of the old covariance, which serves in the directions not drawn
REACH = 3.0  # deviations, in each dimension, that one step may move the mean
LEAST_VARIANCE = 0.01  # relative to the old, since a far secant may overstate the curvature


class Gaussians(NamedTuple):
    """n Gaussians of C dimensions."""

    mean: Tensor  # (n, C)
    factor: Tensor  # (n, C, C), of the covariance, and lower triangular

    def at(self, white: Tensor) -> Tensor:
        """The points (K, n, C) that standard normal ones stand for."""
        return self.mean + (self.factor @ white.permute(1, 2, 0)).permute(2, 0, 1)

    def whiten(self, points: Tensor) -> Tensor:
        offsets = (points - self.mean).permute(1, 2, 0)
        return torch.linalg.solve_triangular(self.factor, offsets, upper=False).permute(2, 0, 1)

    def changed(self, shift: Tensor, covariance: Tensor) -> "Gaussians":
        """Those with this mean (n, C) and covariance (n, C, C) in the old ones' white units."""
        factor, failed = torch.linalg.cholesky_ex(covariance)
        new = Gaussians(self.at(shift[None])[0], self.factor @ factor)
        return new.where((failed == 0) & (new.mean + new.factor.sum(-1)).isfinite().all(-1), self)

    def where(self, chosen: Tensor, others: "Gaussians") -> "Gaussians":
        mean = self.mean.where(chosen[:, None], others.mean)
        return Gaussians(mean, self.factor.where(chosen[:, None, None], others.factor))

    def mirrored_noise(self) -> Tensor:
        """Standard normal draws (2 P, n, C), of which the second half mirrors the first."""
        pairs = min(self.mean.shape[-1] + 3, MOST_PAIRS)
        white = torch.randn_like(self.mean.expand(pairs, -1, -1))
        return torch.cat([white, -white])


def newton_step(
    gaussians: Gaussians, white: Tensor, gradients: Tensor, rate: float
) -> tuple[Gaussians, Tensor]:
    """Go part of the way, by the log-densities' gradients (2 P, n, C) at ``mirrored_noise``.

    Returns:
        The new Gaussians, and the length (n,) of the full step, in deviations a dimension.
    """
    size = white.shape[-1]
    identity = torch.eye(size, dtype=white.dtype, device=white.device)
    slopes = (gradients.permute(1, 0, 2) @ gaussians.factor).nan_to_num(0, 0, 0)  # (n, 2 P, C)
    forwards, backwards = slopes.chunk(2, 1)
    draws = white.permute(1, 0, 2).chunk(2, 1)[0]
    root = torch.linalg.cholesky(_second_moment(draws) + INERTIA * identity)
    secants = (forwards - backwards) / 2 @ root
    values, vectors = torch.linalg.eigh(_second_moment(secants) + INERTIA * root.mT @ root)
    variances = values.clamp(min=INERTIA**2).rsqrt().unsqueeze(-2)
    directions = root @ vectors

    step = ((directions * variances) @ directions.mT @ slopes.mean(1).unsqueeze(-1)).squeeze(-1)
    length = step.norm(dim=-1) / math.sqrt(size)
    shift = rate * step * (REACH / length).clamp(max=1).unsqueeze(-1)
    covariance = (directions * variances.clamp(min=LEAST_VARIANCE)) @ directions.mT
    # Stretching along a step that was cut short lets the next one reach further.
    stretch = _second_moment(shift.unsqueeze(1)) * (length > REACH)[:, None, None]
    return gaussians.changed(shift, identity.lerp(covariance, rate) + stretch), length


def _second_moment(points: Tensor) -> Tensor:
    """That (n, C, C) of points (n, P, C)."""
    return points.mT @ points / points.shape[1]
