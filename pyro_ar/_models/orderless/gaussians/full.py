"""The Gaussian from which an orderless network starts: its conditionals, and its fit by EM.

A network cannot learn a near-exact linear identity from every side. A Gaussian has it in closed
form for any set of shown cells, and leaves the network only the rest. Such identities make its
covariance nearly singular, so the algebra is in float64.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._tensors import linear, take, thinned

MAX_LINKED = 32  # columns of a shared network: each row's solve costs the cube of their number
MAX_CANDIDATES = 2048  # the columns among which those are chosen
MAX_ROWS = 4096
MAX_ROUNDS = 100
TOLERANCE = 0.01  # the change in every log-variance at which the rounds end
NUGGET = 1e-12  # the least variance in any direction, as a share of a column's own


class Normals(NamedTuple):
    """A normal distribution (..., G) for each cell, in standardised units."""

    mean: Tensor
    deviation: Tensor
    residual: Tensor  # of a shown cell from its mean, in deviations; 0 if it is hidden
    log_odds: Tensor | None = None  # (..., J), of each indicator's label to the one without any

    def to(self, like: Tensor) -> "Normals":
        return Normals._make(p if p is None else p.to(like.dtype).to(like.device) for p in self)


class Belief(NamedTuple):
    """A Gaussian's state, given some cells: in float64, and on the CPU if a device lacks that."""

    mean: Tensor  # (..., R)
    covariance: Tensor  # (..., R, R), whose batch is that of the masks

    def log_odds(self, cells: np.ndarray) -> Tensor:
        """The log-density (..., j) where one of a label's indicators is 1, less where none is."""
        return _log_odds(take(self.mean, cells), take(take(self.covariance, cells), cells, -2))


class Forecast(NamedTuple):
    """Of one hidden cell (...)."""

    mean: Tensor
    variance: Tensor
    shared: Tensor  # (..., R), its covariance with the state


def updated(belief: Belief, forecast: Forecast, z: Tensor, new: Tensor) -> Belief:
    """The step of a Kalman filter, in those ``new`` rows (...) that now show a cell ``z`` (...)."""
    (z,) = in_float64(z)
    gain = forecast.shared * (new.to(z.device) / forecast.variance).unsqueeze(-1)
    mean = belief.mean.addcmul(gain, (z - forecast.mean).unsqueeze(-1))
    outer = gain.unsqueeze(-1), forecast.shared.unsqueeze(-2)
    return Belief(mean, belief.covariance.addcmul(*outer, value=-1))


class FullGaussian(NamedTuple):
    """N(loc, tril tril'). Its methods take finite values ``z`` (..., G), and a mask."""

    loc: Tensor  # (G,)
    tril: Tensor  # (G, G), or some rows of a larger one
    siblings: Tensor | None = None  # (J, J), if the last J cells are indicators: those of one label

    def belief(self, z: Tensor, shown: Tensor) -> Belief:
        """The state is the cells themselves. A shown one has the variance 1, to keep it regular."""
        loc, tril, values = in_float64(self.loc, self.tril, z)
        mask = shown.to(loc.device).to(loc.dtype)
        covariance = tril @ tril.mT
        whiten, explained = _whitened(covariance, mask)
        mean = loc + linear(linear((values - loc) * mask, whiten.mT), explained)
        left = (explained.mT @ explained).neg_().add_(covariance)
        left.diagonal(0, -2, -1).add_(mask)
        return Belief(mean, left)

    def forecast(self, belief: Belief, cell: int) -> Forecast:
        shared = belief.covariance[..., cell, :]
        return Forecast(belief.mean[..., cell], shared[..., cell].clamp(min=NUGGET), shared)

    def given_others(self, z: Tensor, shown: Tensor) -> Normals:
        """Each cell given the shown cells other than itself."""
        loc, tril, values = in_float64(self.loc, self.tril, z)
        shown = shown.to(loc.device)
        covariance = tril @ tril.mT
        whiten, explained = _whitened(covariance, shown)
        white = linear((values - loc).where(shown, 0), whiten.mT)
        variance = covariance.diagonal(0, -2, -1) - explained.square().sum(-2)
        left_out = whiten.square().sum(-2).rsqrt()  # a shown cell's deviation, from its precision
        residual = linear(white, whiten) * left_out
        mean = (values - residual * left_out).where(shown, loc + linear(white, explained))
        deviation = left_out.where(shown, variance.clamp(min=NUGGET).sqrt())
        if self.siblings is None:
            return Normals(mean, deviation, residual).to(z)
        last = slice(-len(self.siblings), None)
        left = covariance[..., last, last] - explained[..., last].mT @ explained[..., last]
        left = (left + shown[..., last].diag_embed()) * self.siblings.to(mean.device)
        if_hidden = _log_odds(mean[..., last], left)
        if_shown = self._from_whitened(values[..., last], white, whiten[..., last])
        log_odds = if_shown.where(shown[..., last], if_hidden)
        return Normals(mean, deviation, residual, log_odds).to(z)

    def given_earlier(self, z: Tensor, shown: Tensor, order: np.ndarray) -> Normals:
        """Each shown cell given the shown cells before it."""
        loc, tril, values = in_float64(self.loc, self.tril, z)
        shown = take(shown.to(loc.device), order)
        tril = take(tril, order, -2)
        factor = _factor(tril @ tril.mT, shown)
        centred = take(values - loc, order).where(shown, 0)
        whiten = _inverse(factor)
        white = linear(centred, whiten.mT)
        mean = take(loc, order) + linear(white, factor.tril(-1).mT)
        place = np.argsort(order)
        found = Normals(*(take(part, place) for part in (mean, factor.diagonal(0, -2, -1), white)))
        if self.siblings is None:
            return found.to(z)
        last = slice(-len(self.siblings), None)
        own = take(take(whiten, place[last]), place[last], -2) * self.siblings.to(whiten.device)
        log_odds = self._from_whitened(values[..., last], found.residual[..., last], own)
        return found._replace(log_odds=log_odds).to(z)

    def _from_whitened(self, values: Tensor, white: Tensor, whiten: Tensor) -> Tensor:
        """The log-odds of shown indicators, from the columns (..., G, J) that whiten them."""
        assert self.siblings is not None
        precision = whiten.mT @ whiten * self.siblings.to(whiten.device)
        slope = linear(values, precision) - linear(white, whiten)
        return slope - precision.diagonal(0, -2, -1) / 2


def in_float64(*tensors: Tensor) -> list[Tensor]:
    """On the CPU, if their device may lack float64."""
    return [(t if t.is_cuda or t.is_meta else t.cpu()).double() for t in tensors]


def _log_odds(mean: Tensor, covariance: Tensor) -> Tensor:
    """The log-density (..., J) where one cell is 1 and the others are 0, less where all are 0."""
    precision = torch.linalg.inv_ex(covariance).inverse
    return linear(mean, precision) - precision.diagonal(0, -2, -1) / 2


def _whitened(covariance: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix that whitens the shown cells, and the covariance of its result with every cell."""
    whiten = _inverse(_factor(covariance, shown))
    return whiten, (whiten @ covariance).mul_(shown.to(covariance.dtype).unsqueeze(-1))


def _factor(covariance: Tensor, shown: Tensor) -> Tensor:
    """The Cholesky factor of the shown cells' covariance, with the identity for the others."""
    mask = shown.to(covariance.dtype)
    among_shown = (mask.unsqueeze(-1) * mask.unsqueeze(-2)).mul_(covariance)
    among_shown.diagonal(0, -2, -1).add_(1 - mask)
    return torch.linalg.cholesky_ex(among_shown).L  # a NaN shows in the result, and never raises


def _inverse(factor: Tensor) -> Tensor:
    """Through its transpose, so that it lies row by row, and a batch multiplies as one matrix."""
    identity = torch.eye(factor.shape[-1], dtype=torch.float64, device=factor.device)
    return torch.linalg.solve_triangular(factor.mT, identity, upper=True).mT


def fit(z: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (G,) and covariance (G, G) of standardised rows (N, G) with holes, by EM."""
    z = some_rows(z)
    rows, size = z.shape
    shown = ~z.isnan()
    patterns, pattern_of = shown.unique(dim=0, return_inverse=True)
    loc = z.nanmean(0).nan_to_num()
    identity = torch.eye(size, dtype=torch.float64, device="cpu")
    covariance = identity
    for _ in range(MAX_ROUNDS):
        whiten, explained = _whitened(covariance, patterns)
        white = linear((z - loc).nan_to_num(), whiten[pattern_of].mT)
        filled = z.where(shown, loc + linear(white, explained[pattern_of]))
        # A row far off the others' line counts as if it were only several deviations off.
        weights = (3 * (size + 10) / white.square().sum(-1)).clamp(max=1)
        weights = weights / weights.sum()
        by_pattern = z.new_zeros(len(patterns)).index_add(0, pattern_of, weights)
        accounted = (explained * by_pattern.sqrt()[:, None, None]).flatten(0, 1)
        loc = weights @ filled
        centred = filled - loc
        scatter = (centred.T * weights) @ centred + covariance - accounted.T @ accounted
        previous = unexplained(covariance)
        covariance = _loosened(scatter + NUGGET * identity, min(2 / rows, 0.5))
        if (unexplained(covariance) / previous).log().abs().max() < TOLERANCE:
            break
    if rows < 3 * size:  # so few rows lie close to some plane by chance alone
        covariance = covariance.lerp(covariance * identity, size / (rows + size))
    return loc, covariance


def unexplained(covariance: Tensor) -> Tensor:
    """Each column's variance (G,) given all the others."""
    return 1 / torch.linalg.inv(covariance).diagonal()


def tightest(z: Tensor) -> Tensor:
    """The columns, at most ``MAX_LINKED`` of rows (N, S), that the others explain best."""
    z = some_rows(z[:, :MAX_CANDIDATES])
    centred = (z - z.nanmean(0)).nan_to_num()
    centred = centred / centred.norm(dim=0).clamp(min=NUGGET)
    rows, size = z.shape
    ridge = 0.01 + size / rows  # keeps chance fits among many columns from looking tight
    correlation = (centred.T @ centred).fill_diagonal_(1 + ridge)
    return unexplained(correlation).argsort(stable=True)[:MAX_LINKED].sort().values


def _loosened(covariance: Tensor, share: float) -> Tensor:
    """Add a share of each column's own noise, and keep the variances.

    A relation that only a few complete rows attest would otherwise tighten without end.
    """
    looser = covariance + (share * unexplained(covariance)).diag()
    shrink = (covariance.diagonal() / looser.diagonal()).sqrt()
    return looser * shrink.outer(shrink)


def some_rows(z: Tensor) -> Tensor:
    return thinned(z, MAX_ROWS).cpu().double()
