"""What both networks take from the training rows before the first step."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant, take, thinned
from ..._variables import Schema, Units
from ..._variables.scales import frequent_value
from ..joint import rows_in_a_chunk
from ..start import inliers
from .chain import OrderlessChain
from .gaussians.full import unexplained

TIGHT = 0.02  # the share of a column's variance that the others leave, below which it is tied
RARE_VARIANCE = 0.02  # added to an indicator's own, so that a rare one is not a huge input
MAX_INPUTS = 2**23  # over all the rows that are encoded at once
MIN_ROWS = 256


def encodable_rows(chain: OrderlessChain, x: Tensor) -> Tensor:
    """Evenly spaced rows, whose inputs fit in memory."""
    limit = max(MAX_INPUTS // chain.input_loc.shape[-1], MIN_ROWS)
    return thinned(x, limit)


def standardised(tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """Rows (N, D) in a module's units, with NaN in place of outliers."""
    return inliers(x, Units(tensors["loc"], tensors["scale"], tensors.get("tails")))


def set_input_units(chain: OrderlessChain, x: Tensor, with_units: np.ndarray) -> None:
    """Standardise each input over the known cells of rows (N, D), bar those ``with_units``."""
    x = encodable_rows(chain, x)
    columns = chain.columns()
    known = take(~x.isnan(), np.arange(x.shape[-1]).repeat(columns.widths))
    inputs = chain.encoded(x, ~x.isnan(), columns).where(known, math.nan)
    mean = inputs.nanmean(0)
    variance = (inputs - mean).square().nanmean(0)
    chain.input_loc.copy_(mean.nan_to_num())[with_units] = 0
    chain.input_scale.copy_((variance + RARE_VARIANCE).sqrt().nan_to_num(1))[with_units] = 1


def shifted_numbers(schema: Schema, x: Tensor, linked: np.ndarray, covariance: Tensor) -> Tensor:
    """Whether each column's (D,) mixture should take the Gaussian's units.

    A frequent value would move about in those, unless its point mass lies outside the mixture.
    """
    shifted = x.new_zeros(len(schema))
    left = unexplained(covariance) / covariance.diagonal()
    for column, share in zip(linked.tolist(), left[: len(linked)].tolist(), strict=True):
        cells, variable = x[:, column], schema.variables[column]
        shifted[column] = (
            share < TIGHT
            or (variable.has_point_masses and not variable.discrete)
            or frequent_value(cells[~cells.isnan()]) is None
        )
    return shifted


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
    size = rows_in_a_chunk(chain)
    parts = []
    for rows, own in zip(x.split(size), shown.split(size), strict=True):
        normals = chain.by_column(chain.normals(rows, own), chain.columns())
        units = chain.output_units(normals, chain.columns())
        parts.append(units.standardize(rows))
    return torch.cat(parts)
