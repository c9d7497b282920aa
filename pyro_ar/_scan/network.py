"""The weights that a scan runs on."""

from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATIONS = {"sigmoid": torch.sigmoid, "relu": torch.relu}


class Hidden(NamedTuple):
    """A NADE's hidden layer."""

    input_weight: Tensor  # (..., I, H)
    hidden_bias: Tensor  # (..., H)
    output_weight: Tensor  # (..., O, H)


class Sweep(NamedTuple):
    """What a sequential pass over S positions, which have O outputs, needs besides."""

    bias: Tensor  # (..., O)
    direct: Tensor  # (..., I, O), zero where an input is not earlier; or (I, 0) for none
    loc: Tensor  # (..., D)
    scale: Tensor  # (..., D)
    uniform: Tensor  # (..., S)
    deviate: Tensor  # (..., S)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x`` (..., I) times ``weight`` (..., I, O), never copying a batched weight for each row."""
    return x @ weight if weight.dim() == 2 else torch.einsum("...i,...io->...o", x, weight)
