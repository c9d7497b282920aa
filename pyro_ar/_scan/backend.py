"""The shared-weight recurrence, and what an implementation of it must do."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .._variables import Schema, Uniforms, Units

ACTIVATIONS = {"sigmoid": torch.sigmoid, "relu": torch.relu}


class Layer(NamedTuple):
    """A NADE's hidden layer."""

    input_weight: Tensor  # (..., I, H)
    hidden_bias: Tensor  # (..., H)
    output_weight: Tensor  # (..., O, H)


class Steps(NamedTuple):
    """A sequential pass over S positions, which have O outputs."""

    start: int
    stop: int
    bias: Tensor  # (..., O)
    direct: Tensor  # (..., I, O), zero where an input is not earlier; or (I, 0) for none
    units: Units  # (..., D), the identity where a variable is not scaled
    uniforms: Uniforms  # (..., S), of the whole batch shape


class Backend(ABC):
    """Scores, differentiates and samples the recurrence."""

    @abstractmethod
    def scan(self, schema: Schema, activation: str, layer: Layer, z: Tensor) -> Tensor:
        """Every output (..., O), before its bias, for standardised rows ``z`` (..., D).

        It is differentiable in the layer and in ``z``, to any order.
        """

    @abstractmethod
    def sweep(
        self, schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
    ) -> tuple[Tensor, Tensor]:
        """Draw the NaN cells of ``x`` (..., D) in some steps. Return the rows and those outputs."""
