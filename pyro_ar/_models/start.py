"""Starting values that put training near a good fit."""

import torch
from torch import Tensor

from .._variables import Real, Variable

MAX_REGRESSORS = 512  # least squares costs their cube


def marginal(variable: Variable, z: Tensor) -> Tensor:
    """Outputs (O,) that match the known cells of a standardised column (N,)."""
    return variable.start(z[~z.isnan()])


def moments(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs (N, I) in float64, with unknown cells at their column's mean, and the means."""
    inputs = inputs.double()
    mean = inputs.nanmean(0).nan_to_num()
    return inputs.where(~inputs.isnan(), mean), mean


def regression(variable: Variable, z: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """A bias (O,) and linear weights (O, I) for a column (N,), from the inputs (N, I) it may see.

    A ``Real`` column starts at ridge regression, with its mixture laid over the residuals. Any
    other starts at its marginal.
    """
    weight = z.new_zeros(variable.outputs, inputs.shape[1])
    known = ~z.isnan()
    rows, width = int(known.sum()), inputs.shape[1]
    if not isinstance(variable, Real) or not 0 < width <= min(MAX_REGRESSORS, rows // 4):
        return marginal(variable, z), weight
    design, mean = moments(inputs[known])
    design, target = design - mean, z[known].double()
    ridge = torch.eye(width, dtype=design.dtype, device=z.device)
    gram, pull = design.T @ design, design.T @ target
    slope = torch.linalg.solve(gram + ridge, pull)
    # Solve again with a ridge in proportion to the noise, so near-exact relations stay exact.
    noise = (target - design @ slope).var().clamp(min=1e-6)
    slope = torch.linalg.solve(gram + width * noise * ridge, pull)
    weight[variable.locations] = slope.to(z.dtype)
    return variable.start((target - (design + mean) @ slope).to(z.dtype)), weight
