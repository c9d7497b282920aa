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
from .full import MAX_ROUNDS, TOLERANCE, Normals, in_float64, some_rows

MAX_FACTORS = 32  # each row's solve costs the square of their number for each column
LEAST_NOISE = 1e-6  # as a share of a column's variance, so that a leverage never rounds to 1


class FactorGaussian(NamedTuple):
    """N(loc, loadings loadings' + diag(noise**2)), with the methods of ``FullGaussian``."""

    loc: Tensor  # (..., G)
    loadings: Tensor  # (..., G, R)
    noise: Tensor  # (..., G)

    def given_others(self, z: Tensor, shown: Tensor) -> Normals:
        """By the posterior of the factors. A shown cell's own pull is undone by its leverage."""
        loc, loadings, noise, values = in_float64(self.loc, self.loadings, self.noise, z)
        shown = shown.to(loc.device)
        scaled = loadings / noise.unsqueeze(-1)
        centred = ((values - loc) / noise).where(shown, 0)
        identity = torch.eye(scaled.shape[-1], dtype=loc.dtype, device=loc.device)
        precision = identity + scaled.mT @ (scaled * shown.unsqueeze(-1))
        factor = torch.linalg.cholesky_ex(precision).L
        white = torch.linalg.solve_triangular(factor, scaled.mT, upper=False)  # (..., R, G)
        fitted = linear(linear(centred, white.mT), white)
        leverage = white.square().sum(-2)
        variance = 1 / (1 - leverage.where(shown, 0)) + leverage.where(~shown, 0)
        error = ((centred - fitted) * variance).where(shown, 0)
        mean = loc + noise * (centred - error).where(shown, fitted)
        return Normals(mean, noise * variance.sqrt(), error / variance.sqrt()).to(z)

    def given_earlier(self, z: Tensor, shown: Tensor, order: np.ndarray) -> Normals:
        """By a Kalman filter on the factors."""
        loc, loadings, noise, values = in_float64(self.loc, self.loadings, self.noise, z)
        shown = shown.to(loc.device)
        centred = (values - loc).where(shown, 0)
        factors = centred.new_zeros(*centred.shape[:-1], loadings.shape[-1])
        covariance = torch.eye(loadings.shape[-1], dtype=loc.dtype, device=loc.device)
        means, variances = [], []
        for cell in order.tolist():
            loading = loadings[..., cell, :]
            shared = linear(loading, covariance)  # the covariance of the factors with the cell
            means.append((factors * loading).sum(-1))
            variance = (shared * loading).sum(-1) + noise[..., cell] ** 2
            variances.append(variance.expand_as(means[-1]))
            gain = shared * (shown[..., cell] / variance).unsqueeze(-1)
            factors = factors + gain * (centred[..., cell] - means[-1]).unsqueeze(-1)
            covariance = covariance - gain.unsqueeze(-1) * shared.unsqueeze(-2)
        mean = take(torch.stack(means, -1), np.argsort(order))
        deviation = take(torch.stack(variances, -1), np.argsort(order)).sqrt()
        return Normals(loc + mean, deviation, ((centred - mean) / deviation).where(shown, 0)).to(z)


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
