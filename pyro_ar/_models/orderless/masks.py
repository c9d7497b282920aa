"""Random sets of cells to show an orderless network in training."""

from torch import Tensor

from ..._tensors import constant
from ..._variables import Noise, Schema


def prefix_masks(schema: Schema, x: Tensor, own_order: float, noise: Noise) -> Tensor:
    """The cells (N, D) to show: the first k of a random order, for k uniform from 0 to D - 1.

    Showing each cell at a uniform rate, but for one that stays hidden, does that without a sort.
    A share ``own_order`` of the rows take the schema's order instead.
    """
    size = x.shape[-1]
    rate = _uniform_rates(x, noise)
    keys = noise.uniform(x)
    withheld = (noise.uniform(x[:, :1]) * size).long().clamp(max=size - 1)
    shown = (keys < rate).scatter(-1, withheld, False)
    if not own_order:
        return shown
    rank = constant(schema.rank, x)
    prefix = rank < (rate * size).long().clamp(max=size - 1)
    return prefix.where(noise.uniform(x[:, :1]) < own_order, shown)


def mostly_shown_masks(x: Tensor, noise: Noise) -> Tensor:
    """The cells (N, D) to show, where a row hides any share of them, but usually a small one.

    Most questions know most of a row, and the sharpest relations show only then.
    """
    hidden_share = _uniform_rates(x, noise) ** 1.5
    return noise.uniform(x) >= hidden_share


def _uniform_rates(x: Tensor, noise: Noise) -> Tensor:
    """A number (N, 1) for each row, stratified so that the rows have every rate."""
    strata = noise.permutation(len(x)).to(x.device)[:, None]
    return (strata + noise.uniform(x[:, :1])) / len(x)
