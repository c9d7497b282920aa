"""Refusing to train an untouched module in Pyro on data that lie far outside its units."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors import constant

FAR = 10.0  # units from the origin, which a few thousand steps of Adam do not cover
NARROW = 0.01  # of a unit: ten times the floor on a component's scale


def require_near(what: str, values: Tensor, scaled: Sequence[bool]) -> None:
    """Raise if a scaled column of data (..., D) is far from 0, or far narrower than 1."""
    if values.requires_grad or not values.numel():  # a latent, which may yet move
        return
    cells = values.reshape(-1, values.shape[-1]).float()
    size = cells.abs().nanmedian(0).values
    reach = (cells - cells.nanmedian(0).values).abs().nan_to_num(0).amax(0)
    is_narrow = (reach > 0) & (reach < NARROW) & (len(cells) >= 10)
    unsuited = torch.nonzero(((size > FAR) | is_narrow) & constant(scaled, cells))[:, 0].tolist()
    if unsuited:
        column = unsuited[0]
        raise ValueError(
            f"column {column} of {what} has values of about {float(size[column]):.3g} that vary by "
            f"up to {float(reach[column]):.3g}, but this module is untouched and expects values "
            "like a standard normal's; call module.initialize(data) before SVI, or use fit_guide"
        )
