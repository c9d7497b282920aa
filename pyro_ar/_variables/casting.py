"""Giving a user's rows a model's dtype without blurring them."""

import torch
from torch import Tensor

from .. import _checks as checks
from .schema import Schema

TOLERATED = 0.01  # rounding error, as a share of a real column's spread
CONSTANT = 1e-13  # a spread below this share of the values is itself rounding error


def cast(schema: Schema, name: str, x: Tensor, dtype: torch.dtype) -> Tensor:
    """``x`` (..., D) in ``dtype``, unless rounding to it would blur a column."""
    result = x.to(dtype)
    spare_byte = 0 if x.is_floating_point() else 1  # a float holds fewer integers than its size
    narrows = x.element_size() + spare_byte > result.element_size()
    if not (narrows and schema.any_scaled and x.numel()):
        return result

    exact = x.detach().reshape(-1, len(schema)).cpu().double()
    rounded = result.detach().reshape(exact.shape).cpu()
    error = (rounded - exact).abs().nan_to_num(0, 0).amax(0)
    spread = (exact - exact.nanmean(0)).abs().nanmean(0)
    varies = spread > CONSTANT * exact.abs().nanmean(0)
    blurs_a_real = varies & (error > TOLERATED * spread)
    blurred = (error >= 0.5).where(torch.from_numpy(schema.discrete), blurs_a_real)
    blurred &= torch.from_numpy(schema.scaled)
    if blurred.any():
        column, found = checks.first_failure(~blurred, exact.nanmedian(0).values)
        raise ValueError(
            f"{schema.label(column)} of {name} varies around {found:.15g} more finely than "
            f"{dtype} can resolve; subtract an offset, or call module.double()"
        )
    return result
