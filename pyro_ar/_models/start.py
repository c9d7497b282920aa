"""Starting values that put training near a good fit."""

import torch
from torch import Tensor

from .._variables import Real, Variable

MAX_REGRESSORS, MAX_ROWS = 64, 8192  # each column's least squares costs rows x regressors**2


def marginal(variable: Variable, z: Tensor) -> Tensor:
    """Outputs (O,) that match the known cells of a standardised column (N,)."""
    return variable.start(z[~z.isnan()])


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
    chosen = known.nonzero()[:: -(-rows // MAX_ROWS), 0]
    design, target = inputs[chosen].double(), z[chosen].double()
    mean = design.nanmean(0).nan_to_num()
    design = (design - mean).nan_to_num()  # an unknown cell counts as its column's mean
    ridge = torch.eye(width, dtype=design.dtype, device=z.device)
    gram, pull = design.T @ design, design.T @ target
    slope = torch.linalg.solve(gram + ridge, pull)
    # Solve again with a ridge in proportion to the noise, so near-exact relations stay exact.
    noise = (target - design @ slope).var().clamp(min=1e-6)
    slope = torch.linalg.solve(gram + width * noise * ridge, pull)
    weight[variable.locations] = slope.to(z.dtype)
    return variable.start((target - (design + mean) @ slope).to(z.dtype)), weight
