"""The Gaussian from which the network starts.

A network cannot learn a near-exact linear identity from every side. A Gaussian has it in closed
form for any set of shown cells, and leaves the network only the rest. Such identities make its
covariance nearly singular, so the algebra is in float64.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors import linear

MAX_LINKED = 32  # columns: each row's solve costs the cube of their number
MAX_CANDIDATES = 2048  # the columns among which those are chosen
MAX_ROWS = 4096
MAX_ROUNDS = 100
TOLERANCE = 0.01  # the change in every log-variance at which the rounds end
NUGGET = 1e-12  # the least variance in any direction, as a share of a column's own


class Forecast(NamedTuple):
    """What a Gaussian makes of some shown cells. Each part is (..., G), in standardised units."""

    mean: Tensor  # of a hidden cell
    deviation: Tensor  # of a hidden cell
    residual: Tensor  # of a shown cell given the other shown ones, in deviations; 0 if hidden


def forecast(loc: Tensor, tril: Tensor, z: Tensor, shown: Tensor) -> Forecast:
    """Condition N(loc, tril tril') on the ``shown`` cells (..., G) of ``z`` (..., G)."""
    device = z.device if z.is_cuda or z.is_meta else "cpu"  # others may lack float64
    loc = loc.to(device).double()
    tril = tril.to(device).double()
    shown = shown.to(device)
    covariance = tril @ tril.mT
    whiten, explained = _whitened(covariance, shown)
    white = linear((z.to(device).double() - loc).where(shown, 0), whiten.mT)
    variance = covariance.diagonal(0, -2, -1) - explained.square().sum(-2)
    precision = whiten.square().sum(-2)
    parts = (
        loc + linear(white, explained),
        variance.clamp(min=NUGGET).sqrt(),
        linear(white, whiten) * precision.rsqrt(),
    )
    return Forecast(*(part.to(z.dtype).to(z.device) for part in parts))


def _whitened(covariance: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix that whitens the shown cells, and the covariance of its result with every cell."""
    identity = torch.eye(shown.shape[-1], dtype=torch.float64, device=shown.device)
    with_shown = covariance * shown.unsqueeze(-1)
    among_shown = with_shown.where(shown.unsqueeze(-1) & shown.unsqueeze(-2), identity)
    factor = torch.linalg.cholesky_ex(among_shown).L  # a NaN shows in the result, and never raises
    whiten = torch.linalg.solve_triangular(factor, identity, upper=False)
    return whiten, whiten @ with_shown


def fit(z: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (G,) and covariance (G, G) of standardised rows (N, G) with holes, by EM."""
    z = _some_rows(z)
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
    z = _some_rows(z[:, :MAX_CANDIDATES])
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


def _some_rows(z: Tensor) -> Tensor:
    return z[:: -(-len(z) // MAX_ROWS)].cpu().double()
