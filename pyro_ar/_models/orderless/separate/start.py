"""What the separate networks take from the training rows: bins, neighbours and spreads."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...._chunks import chunk_size
from ...._tensors import take, thinned
from ...._variables.quantised.grid import edges_between
from ...start import inliers
from ...terms import GaussianMoments, Terms, find_terms, searched_rows
from ..start import encodable_rows
from .chain import SeparateChain
from .wiring import columns_read

REGRESSED_ROWS = 512  # enough for a median, and each column's solve costs their cube
RIDGE = 3.0  # a few rows' worth, on standardised inputs


def quantile_knots(z: Tensor, like: Tensor) -> Tensor:
    """Rising quantiles between a column's distinct values (N,), or ``like`` without two."""
    distinct = z[~z.isnan()].cpu().double().unique()
    if len(distinct) < 2:
        return like
    edges = torch.from_numpy(edges_between(distinct.tolist()))
    knots = edges.quantile(torch.linspace(0, 1, len(like), dtype=torch.float64, device="cpu"))
    knots = knots.to(like)
    return knots if (knots.diff() > 0).all() else like


def unexplained_shares(chain: SeparateChain, x: Tensor) -> dict[int, float]:
    """For each numeric column, about the share of its variance that its network's inputs leave.

    It compares the median leave-one-out error of a ridge regression with that of the median.
    """
    x = encodable_rows(chain, thinned(x, REGRESSED_ROWS))
    known = ~x.isnan()
    z = chain.own_units(chain.columns()).standardize(x).cpu().double()
    features = F.pad(chain.digest(x, known, in_order=False).features.cpu().double(), (0, 1))
    shares = {}
    for column in np.flatnonzero(chain.schema.scaled).tolist():
        rows = ~z[:, column].isnan()
        target = z[rows, column] - z[:, column].nanmedian()
        design = take(features, chain.wiring.features[column])[rows]
        kernel = design @ design.T + 1
        kernel.diagonal().add_(RIDGE)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(kernel).L)
        errors = inverse @ target / inverse.diagonal()
        ratio = errors.square().median() / target.square().median()
        shares[column] = float(ratio.nan_to_num(1).clamp(max=1))
    return shares


def clear_terms(chain: SeparateChain, x: Tensor, design_effect: float) -> Terms:
    """What rows (N, D) clearly show beyond the Gaussian, among the columns that a network reads."""
    x = searched_rows(x)
    units = chain.own_units(chain.columns())
    sources = dict(enumerate(chain.wiring.read.tolist()))
    if not len(chain.linked):
        return find_terms(chain.schema, x, units, sources, design_effect)
    means, deviations = [], []
    for rows in x.split(chunk_size(chain.column_width)):
        shown = ~inliers(rows, units).isnan()
        normals = chain.by_column(chain.gaussian.normals(rows, shown), chain.columns())
        assert normals is not None
        means.append(normals.mean)
        deviations.append(normals.deviation.expand_as(rows))
    gaussian = GaussianMoments(torch.cat(means), torch.cat(deviations))
    return find_terms(chain.schema, x, units, sources, design_effect, gaussian)


def screened(chain: SeparateChain, x: Tensor) -> Tensor:
    """The columns (D, K) on which each depends most, by sure independence screening (Fan and Lv,
    2008) of the centred inputs of rows (N, D).

    The score of a pair is the sum of the squared correlations between their inputs, less what
    chance gives. For two labels that is close to Pearson's chi-square.
    """
    size = len(chain.schema)
    columns = chain.columns()
    x = encodable_rows(chain, x)
    inputs = chain.inputs(x, ~x.isnan(), columns)
    inputs = torch.nn.functional.normalize(inputs.float().cpu(), dim=0)
    owners = torch.from_numpy(np.arange(size).repeat(columns.widths))
    varies = inputs.any(0).float()
    scores = []
    for own in inputs.split(columns.widths.tolist(), -1):
        excess = (own.T @ inputs).square().sum(0) - own.any(0).sum() * varies / len(inputs)
        scores.append(inputs.new_zeros(size).index_add(0, owners, excess))
    others = torch.stack(scores).fill_diagonal_(-torch.inf)
    return others.topk(columns_read(size)).indices.sort().values
