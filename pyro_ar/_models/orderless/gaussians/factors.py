"""The Gaussian of a wide table: a few common factors, plus each column's own noise.

A row then costs in proportion to its columns, rather than to their cube.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._chunks import chunk_size
from ...._tensors import linear, take
from .full import MAX_ROUNDS, TOLERANCE, Belief, Forecast, Normals, in_float64, some_rows, updated

MAX_FACTORS = 32  # each row's solve costs the square of their number for each column
LEAST_NOISE = 1e-6  # as a share of a column's variance, so that a leverage never rounds to 1


class FactorGaussian(NamedTuple):
    """N(loc, loadings loadings' + diag(noise**2)), with the methods of ``FullGaussian``."""

    loc: Tensor  # (G,)
    loadings: Tensor  # (G, R)
    noise: Tensor  # (G,)

    def belief(self, z: Tensor, shown: Tensor) -> Belief:
        """The state is the factors."""
        scaled, centred, factor = self._in_units_of_noise(z, shown)
        covariance = torch.cholesky_inverse(factor)
        return Belief(linear(centred @ scaled, covariance), covariance)

    def forecast(self, belief: Belief, cell: int) -> Forecast:
        loc, loading, noise = in_float64(self.loc[cell], self.loadings[cell], self.noise[cell])
        shared = belief.covariance @ loading
        return Forecast(loc + belief.mean @ loading, shared @ loading + noise**2, shared)

    def given_others(self, z: Tensor, shown: Tensor) -> Normals:
        """By the posterior of the factors. A shown cell's own pull is undone by its leverage."""
        scaled, centred, factor = self._in_units_of_noise(z, shown)
        loc, noise = in_float64(self.loc, self.noise)
        shown = shown.to(loc.device)
        white = torch.linalg.solve_triangular(factor, scaled.mT, upper=False)  # (..., R, G)
        fitted = linear(linear(centred, white.mT), white)
        leverage = white.square().sum(-2)
        variance = 1 / (1 - leverage.where(shown, 0)) + leverage.where(~shown, 0)
        error = ((centred - fitted) * variance).where(shown, 0)
        mean = loc + noise * (centred - error).where(shown, fitted)
        return Normals(mean, noise * variance.sqrt(), error / variance.sqrt()).to(z)

    def given_earlier(self, z: Tensor, shown: Tensor, order: np.ndarray) -> Normals:
        """By a Kalman filter on the factors."""
        belief = self.belief(z, torch.zeros_like(shown))
        means, variances = [], []
        for cell in order.tolist():
            forecast = self.forecast(belief, cell)
            means.append(forecast.mean)
            variances.append(forecast.variance)
            belief = updated(belief, forecast, z[..., cell], shown[..., cell])
        mean = take(torch.stack(means, -1), np.argsort(order))
        deviation = take(torch.stack(variances, -1), np.argsort(order)).sqrt()
        residual = ((in_float64(z)[0] - mean) / deviation).where(shown.to(mean.device), 0)
        return Normals(mean, deviation, residual).to(z)

    def _in_units_of_noise(self, z: Tensor, shown: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The loadings, the centred shown cells, and the root of the factors' precision."""
        loc, loadings, noise, values = in_float64(self.loc, self.loadings, self.noise, z)
        shown = shown.to(loc.device)
        scaled = loadings / noise.unsqueeze(-1)
        identity = torch.eye(scaled.shape[-1], dtype=loc.dtype, device=loc.device)
        each = (scaled.unsqueeze(-1) * scaled.unsqueeze(-2)).flatten(-2)  # cell's share, (G, R R)
        precision = identity + (shown.to(loc.dtype) @ each).unflatten(-1, identity.shape)
        centred = ((values - loc) / noise).where(shown, 0)
        return scaled, centred, torch.linalg.cholesky_ex(precision).L


def fit(z: Tensor) -> FactorGaussian:
    """Factor analysis of standardised rows (N, G) with holes, by EM.

    The M step is Lawley's, by the eigenvectors of the scatter in units of the noise. It keeps the
    factors that stand above the largest eigenvalue of pure noise (Marchenko and Pastur, 1967).
    """
    z = some_rows(z)
    rows, size = z.shape
    shown = ~z.isnan()
    edge = (1 + math.sqrt(size / rows)) ** 2
    model = FactorGaussian(z.nanmean(0).nan_to_num(), z.new_zeros(size, 1), z.new_ones(size))
    for _ in range(MAX_ROUNDS):
        chunks = z.split(chunk_size(model.loadings.numel()))
        parts = [model.given_others(chunk, ~chunk.isnan()) for chunk in chunks]
        filled = z.where(shown, torch.cat([part.mean for part in parts]))
        doubt = torch.cat([part.deviation for part in parts]).where(~shown, 0).square().mean(0)
        scatter = filled.T.cov(correction=0) + doubt.diag()
        heights, directions = torch.linalg.eigh(scatter / model.noise.outer(model.noise))
        heights = heights[-MAX_FACTORS:].flip(0)
        directions = directions[:, -MAX_FACTORS:].flip(1)
        kept = max(int((heights > edge).sum()), 1)
        strengths = (heights - 1).where(heights > edge, 0).sqrt()
        loadings = (model.noise[:, None] * directions * strengths)[:, :kept]
        noise = (scatter.diagonal() - loadings.square().sum(-1)).clamp(min=LEAST_NOISE).sqrt()
        change = 2 * (noise / model.noise).log().abs().max()
        model = FactorGaussian(filled.mean(0), loadings, noise)
        if change < TOLERANCE:
            break
    return model
