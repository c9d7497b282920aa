"""What an orderless module takes from its training rows before the first step."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant, take, thinned
from ..._variables import Schema
from ..._variables.quantised import Quantised
from ..._variables.scales import frequent_value
from ..joint import rows_in_a_chunk
from .chain import OrderlessChain
from .separate.chain import SeparateChain

TIGHT = 0.02  # the share of a column's variance that the others leave, below which it is tied
RARE_VARIANCE = 0.02  # added to an indicator's own, so that a rare one is not a huge input
MAX_INPUTS = 2**23  # over all the rows that are encoded at once
MIN_ROWS = 256
REGRESSED_ROWS = 512  # enough for a median, and each column's solve costs their cube
RIDGE = 3.0  # a few rows' worth, on standardised inputs


def encodable_rows(chain: OrderlessChain, x: Tensor) -> Tensor:
    """Evenly spaced rows, whose inputs fit in memory."""
    limit = max(MAX_INPUTS // chain.input_loc.shape[-1], MIN_ROWS)
    return thinned(x, limit)


def input_units(chain: OrderlessChain, x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation (I,) of each input, over the known cells of rows (N, D)."""
    x = encodable_rows(chain, x)
    columns = chain.columns()
    known = take(~x.isnan(), np.arange(x.shape[-1]).repeat(columns.widths))
    inputs = chain.encoded(x, ~x.isnan(), columns).where(known, math.nan)
    mean = inputs.nanmean(0)
    variance = (inputs - mean).square().nanmean(0)
    return mean.nan_to_num(), (variance + RARE_VARIANCE).sqrt().nan_to_num(1)


def quantile_knots(z: Tensor, like: Tensor) -> Tensor:
    """Rising knots at quantiles of a column's distinct values (N,), or ``like`` without two."""
    distinct = z[~z.isnan()].cpu().double().unique()
    if len(distinct) < 2:
        return like
    knots = distinct.quantile(torch.linspace(0, 1, len(like), dtype=torch.float64, device="cpu"))
    knots = knots.to(like)
    return knots if (knots.diff() > 0).all() else like


def follows_gaussian(schema: Schema, x: Tensor, column: int, unexplained: float) -> bool:
    """Whether a column's mixture should take the Gaussian's units, in which a spike moves about.

    ``unexplained`` is the share of its variance that the other columns leave.
    """
    if unexplained < TIGHT or isinstance(schema.variables[column], Quantised):
        return True  # a quantised type's spikes lie outside its mixture
    return frequent_value(x[:, column][~x[:, column].isnan()]) is None


def unexplained_shares(chain: SeparateChain, x: Tensor) -> dict[int, float]:
    """For each numeric column, about the share of its variance that its network's inputs leave.

    It compares the median leave-one-out error of a ridge regression with that of the median.
    """
    x = encodable_rows(chain, thinned(x, REGRESSED_ROWS))
    known = ~x.isnan()
    z = chain.own_units(chain.columns()).standardize(x).cpu().double()
    features = chain.features(x, known, chain.normals(x, known)).cpu()
    shares = {}
    for column in np.flatnonzero(chain.schema.scaled).tolist():
        rows = ~z[:, column].isnan()
        target = z[rows, column] - z[:, column].nanmedian()
        design = features[rows, column].double()
        kernel = design @ design.T + 1
        kernel.diagonal().add_(RIDGE)
        inverse = torch.linalg.inv(kernel)
        errors = inverse @ target / inverse.diagonal()
        ratio = errors.square().median() / target.square().median()
        shares[column] = float(ratio.nan_to_num(1).clamp(max=1))
    return shares


def output_bias(
    chain: OrderlessChain, x: Tensor, shown: Tensor, scored: Tensor, shares: Mapping[int, float]
) -> Tensor:
    """Outputs (O,) that match each column, in the units in which the loss will see it.

    There the ``scored`` cells (N, D) are predicted from the ``shown`` ones. ``shares`` are any
    ``unexplained_shares``.
    """
    own = chain.own_units(chain.columns())
    z = own.standardize(x)
    outliers = own.beyond_knee(z)
    if len(chain.linked):
        shifted = (chain.shifted > 0) & constant(chain.schema.scaled, z)
        residuals = _residuals(chain, x, shown & ~x.isnan() & ~outliers)
        z = residuals.where(scored | outliers, math.nan).where(shifted, z)
    parts = []
    for column, variable in enumerate(chain.schema):
        cells = z[:, column]
        far = outliers[:, column]
        known = ~cells.isnan()
        outputs = variable.start(cells[known & ~far])
        if column in shares:
            outputs = variable.for_regression(outputs, shares[column])
        if far.any():
            outputs = variable.cover(outputs, cells[far], int(far.sum()) / (int(known.sum()) + 1))
        parts.append(outputs)
    return torch.cat(parts)


def _residuals(chain: OrderlessChain, x: Tensor, shown: Tensor) -> Tensor:
    """Rows (N, D) in the Gaussian's units, given their other ``shown`` cells."""
    size = max(rows_in_a_chunk(chain), MIN_ROWS)
    parts = []
    for rows, own in zip(x.split(size), shown.split(size), strict=True):
        units = chain.output_units(chain.normals(rows, own), chain.columns())
        parts.append(units.standardize(rows))
    return torch.cat(parts)
