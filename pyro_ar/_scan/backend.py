"""The shared-weight recurrence, and what an implementation of it must do."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import linear
from .._variables import Schema, Uniforms, Units
from .._variables.row import Outputs
from .._variables.variable import BERNOULLI, MIXTURE, SOFTMAX

ACTIVATIONS = {"sigmoid": torch.sigmoid, "relu": torch.relu}


class Layer(NamedTuple):
    """A NADE's hidden layer, which may have no units."""

    input_weight: Tensor  # (..., I, H)
    hidden_bias: Tensor  # (..., H)
    output_weight: Tensor  # (..., O, H)


class Shift(NamedTuple):
    """What is added to the hidden layer's outputs."""

    bias: Tensor  # (..., O)
    direct_weight: Tensor | None  # (..., O, I), ignored where an input is not earlier


class Drift(NamedTuple):
    """What is added to each column's ``loc``: a line in the earlier cells' inputs without it."""

    intercept: Tensor  # (..., D)
    slopes: Tensor  # (..., I, D), which are 0 unless the input is earlier


class Steps(NamedTuple):
    """A sequential pass over S positions, which have O outputs."""

    start: int
    stop: int
    bias: Tensor  # (..., O)
    direct: Tensor  # (..., I, O), ignored where an input is not earlier; or (I, 0) for none
    units: Units  # (..., D), the identity where a variable is not scaled
    uniforms: Uniforms  # (..., S), of the whole batch shape
    drift: Drift | None


class Backend(ABC):
    """Scores, differentiates and samples the recurrence."""

    @abstractmethod
    def scan(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        """Every output (..., O) for standardised rows ``z`` (..., D).

        It is differentiable in the weights and in ``z``, to any order.
        """

    def score(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        """The log-density (..., D) of each cell of ``z``, for a schema that ``scores_in_units``."""
        outputs = self.scan(schema, activation, layer, shift, z)
        identity = Units(z.new_zeros(len(schema)), z.new_ones(len(schema)))
        return Outputs(schema, outputs, identity).log_prob(z)

    @abstractmethod
    def sweep(
        self, schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
    ) -> tuple[Tensor, Tensor]:
        """Draw the NaN cells of ``x`` (..., D) in some steps. Return the rows and those outputs."""


def scores_in_units(schema: Schema) -> bool:
    """Whether every cell's density follows from its standardised value alone, by a plain rule."""
    rules = [variable.rule for variable in schema.groups]
    return all(rule and rule.kind in (BERNOULLI, SOFTMAX, MIXTURE) for rule in rules)


def direct_terms(schema: Schema, weight: Tensor, z: Tensor) -> Tensor:
    """Each output's linear terms (..., O) in the earlier cells of standardised rows (..., D)."""
    return linear(schema.encode(z), torch.where(schema.precedes(weight), weight, 0).mT)
