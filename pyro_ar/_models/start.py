"""Starting values that put training near a good fit."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._tensors import thinned
from .._variables import Schema, Units, Variable
from .._variables.units import UNSCALED

MAX_REGRESSORS = 64  # each column's least squares costs rows x regressors**2
MAX_ROWS = 8192
ROWS_PER_REGRESSOR = 4  # the fewest with which to regress at all
AMPLE_ROWS_PER_REGRESSOR = 10  # complete ones, with which the others are left out


class Column(NamedTuple):
    """One column of the rows that a module starts from."""

    variable: Variable
    z: Tensor  # (N,), standardised, with NaN in the missing cells
    units: Units = UNSCALED


class Line(NamedTuple):
    """A least-squares fit, in float64 on the CPU."""

    slope: Tensor  # (I,)
    residuals: Tensor  # (n,), which keep the intercept


def inliers(x: Tensor, units: Units) -> Tensor:
    """Standardised values, with NaN for the outliers, which would tilt any line."""
    z = units.standardize(x)
    return z.masked_fill(units.beyond_knee(z), math.nan)


def earlier_inputs(schema: Schema, column: int) -> np.ndarray:
    """The inputs on which a column of a NADE is regressed."""
    return schema.input_index(schema.order[: schema.rank[column]])[-MAX_REGRESSORS:]


def marginal(column: Column) -> Tensor:
    """Outputs (O,) that match the known cells of a column."""
    if column.units.tails is None and not checks.has_nan(column.z):
        return column.variable.start(column.z)
    outliers = column.units.beyond_knee(column.z)
    return _covering(column, column.variable.start(column.z[~column.z.isnan() & ~outliers]))


def regression(column: Column, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A bias (O,) and linear weights (O, I) for a column, from the inputs (N, I) that it may see.

    A real column starts at ridge regression, with its mixture laid over the residuals. Any other
    starts at its marginal.
    """
    variable = column.variable
    weight = column.z.new_zeros(variable.outputs, inputs.shape[1])
    line = None if variable.discrete else least_squares(column, inputs)
    if line is None:
        return marginal(column), weight
    weight[variable.regressed] = line.slope.to(weight)
    outputs = variable.start(line.residuals.to(weight))
    unexplained = min(float(line.residuals.var()), 1)  # of a standardised column
    return _covering(column, variable.for_regression(outputs, unexplained)), weight


def least_squares(column: Column, inputs: Tensor) -> Line | None:
    """Ridge regression of a column's inliers on inputs (N, I), if there are enough rows."""
    width = inputs.shape[1]
    usable = ~column.z.isnan() & ~column.units.beyond_knee(column.z)
    if not 0 < width <= min(MAX_REGRESSORS, int(usable.sum()) // ROWS_PER_REGRESSOR):
        return None
    complete = usable & ~inputs.isnan().any(-1)
    if complete.sum() >= AMPLE_ROWS_PER_REGRESSOR * (width + 2):
        usable = complete
    chosen = thinned(usable.nonzero()[:, 0], MAX_ROWS)
    design = inputs[chosen].cpu().double()
    target = column.z[chosen].cpu().double()
    mean = design.nanmean(0).nan_to_num()
    design = (design - mean).nan_to_num()  # an unknown cell counts as its column's mean
    ridge = torch.eye(width, dtype=design.dtype, device=design.device)
    gram = design.T @ design
    pull = design.T @ target
    slope = torch.linalg.solve(gram + ridge, pull)
    # Solve again with a ridge in proportion to the noise, so near-exact relations stay exact.
    noise = (target - design @ slope).var().clamp(min=1e-6)
    slope = torch.linalg.solve(gram + width * noise * ridge, pull)
    return Line(slope, target - (design + mean) @ slope)


def warn_of_floor(label: str, column: Column, inputs: Tensor, floor: float) -> None:
    """Warn if a line through the inputs (N, I) fits a column more tightly than its model can."""
    line = least_squares(column, inputs[:, -MAX_REGRESSORS:])
    known = column.z[~column.z.isnan()]
    if line is None or known.min() == known.max():
        return
    if (spread := float(line.residuals.std())) < floor:
        scale = float(column.units.scale)
        warnings.warn(
            f"{label} is determined to within {spread * scale:.2g} by the columns before it or by "
            f"the context, but its conditional has a floor of {floor * scale:.2g} "
            "on its spread, so its samples and scores will be too loose; model its difference from "
            "what determines it, such as a duration for an end time, or drop it if it is derived",
            stacklevel=2,
        )


def _covering(column: Column, outputs: Tensor) -> Tensor:
    """Starting outputs that give the column's outliers their share."""
    outliers = column.z[column.units.beyond_knee(column.z)]
    if not len(outliers):
        return outputs
    return column.variable.cover(outputs, outliers, len(outliers) / int((~column.z.isnan()).sum()))
