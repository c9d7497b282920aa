"""The values of any numeric type that are nearest to some numbers."""

import torch
from torch import Tensor

from ..variable import Variable
from .penalty import falloff
from .variable import Quantised

HUGE = 1e30  # a number that every type can still score


def scorable(variable: Variable, x: Tensor, least_penalty: float) -> tuple[Tensor, Tensor]:
    """The nearest numbers within the range, and the penalty for each that differs.

    ``least_penalty`` serves a type that has none of its own.
    """
    if isinstance(variable, Quantised):
        inside = x.clamp(*variable.bounds)
        if torch.equal(inside, x):
            return x, torch.zeros_like(x)
        outside = x != inside
        penalties = variable.statistics(x).locate(x[outside]).penalty
        return inside, torch.zeros_like(x).masked_scatter(outside, penalties)
    nearest = drawable(variable, x)
    return nearest, (least_penalty + falloff((x - nearest).abs(), 1.0)).where(x != nearest, 0)


def drawable(variable: Variable, x: Tensor) -> Tensor:
    """The nearest values that can be drawn."""
    if isinstance(variable, Quantised):
        return variable.statistics(x).grid.nearest(x)
    return (x.round() if variable.discrete else x).clamp(*variable.bounds).clamp(-HUGE, HUGE)


def meant(variable: Variable, x: Tensor) -> Tensor:
    """The numbers, with the rounding error taken off those that stand for one of the values."""
    if not isinstance(variable, Quantised):
        return x
    values = variable.statistics(x).grid.meant(x)
    return x.where(values.isnan(), values)
