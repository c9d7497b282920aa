"""Between a user's units and a network's."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .columnar import join_columns, take_columns


class Units(NamedTuple):
    """A monotone map from values x to what a network sees and models.

    It is z = (x - loc) / scale, unless there are ``tails``, a pair (knee, reach) for each cell.
    Then the part of |z| beyond the knee is compressed: by log1p for the length ``reach``, and from
    there along the tangent. An outlier stays a modest input, yet can be fitted and drawn, and no
    draw lands exponentially far beyond the data.
    """

    loc: Tensor  # (...)
    scale: Tensor  # (...)
    tails: Tensor | None = None  # (..., 2); an infinite knee leaves a cell linear

    def standardize(self, x: Tensor) -> Tensor:
        """User's units to network units."""
        z = (x - self.loc) / self.scale
        if self.tails is None:
            return z
        knee, reach = self.tails.unbind(-1)
        beyond = (z.abs() - knee).relu()
        curved = beyond.minimum(reach)
        tail = curved.log1p() + (beyond - curved) / (1 + reach)
        return (z.sign() * (knee + tail)).where(beyond > 0, z)

    def restore(self, z: Tensor) -> Tensor:
        """Network units to user's units."""
        if self.tails is not None:
            knee, reach = self.tails.unbind(-1)
            beyond = (z.abs() - knee).relu()
            curved = beyond.minimum(reach.log1p())
            tail = curved.expm1() + (beyond - curved) * (1 + reach)
            z = (z.sign() * (knee + tail)).where(beyond > 0, z)
        return self.loc + self.scale * z

    def beyond_knee(self, z: Tensor) -> Tensor:
        """Whether standardised values lie in a compressed tail."""
        return z.abs() > (math.inf if self.tails is None else self.tails[..., 0])

    def stretch(self, x: Tensor) -> Tensor:
        """The user's units in one network unit, around ``x``."""
        if self.tails is None:
            return self.scale
        knee, reach = self.tails.unbind(-1)
        beyond = ((x - self.loc).abs() / self.scale - knee).relu()
        return self.scale * (1 + beyond.minimum(reach))

    def width(self, low: Tensor, length: Tensor) -> Tensor:
        """The network units that ``length`` spans from ``low`` on, without cancellation."""
        local = length / self.stretch(low + length / 2)
        if self.tails is None:
            return local
        difference = self.standardize(low + length) - self.standardize(low)
        return local.where(local < torch.finfo(local.dtype).eps ** (1 / 3), difference)

    def unsqueeze(self, dim: int) -> "Units":
        """With a further dimension of length 1, at a place counted from the end."""
        tails = None if self.tails is None else self.tails.unsqueeze(dim - 1)
        return Units(self.loc.unsqueeze(dim), self.scale.unsqueeze(dim), tails)

    def column(self, column: int) -> "Units":
        """The units (...) of one column of rows (..., D)."""
        tails = None if self.tails is None else self.tails[..., column, :]
        return Units(self.loc[..., column], self.scale[..., column], tails)

    def columns(self, columns: np.ndarray) -> "Units":
        """The units of some columns of rows (..., D)."""
        return self.map(lambda part: take_columns(part, columns))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Units":
        """With a function applied to the loc, the scale, the knee and the reach."""
        tails = self.tails
        if tails is not None:
            tails = join_columns([function(part).unsqueeze(-1) for part in tails.unbind(-1)])
        return Units(function(self.loc), function(self.scale), tails)


# For variables that ignore their units. Scalars on the CPU combine with tensors on any device.
UNSCALED = Units(torch.zeros((), device="cpu"), torch.ones((), device="cpu"))
