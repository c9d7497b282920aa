"""The equations of a NADE: one hidden layer, shared by every conditional."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from .._scan import scan, score, sweep
from .._scan.backend import ACTIVATIONS, Drift, Layer, Shift, Steps, scores_in_units
from .._tensors import constant, linear, take
from .._variables import Noise, Schema, Uniforms, Units
from .._variables.row import Outputs
from .._variables.units import UNSCALED
from .chain import Chain, Swept


@dataclass(eq=False)
class NADEChain(Chain):
    """The tensors of a ``NADE``, which describes them."""

    schema: Schema
    activation: str
    input_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    direct_weight: Tensor | None
    loc: Tensor
    scale: Tensor
    tails: Tensor | None

    event_dims: ClassVar = {
        "input_weight": 2,
        "hidden_bias": 1,
        "output_weight": 2,
        "output_bias": 1,
        "direct_weight": 2,
        "loc": 1,
        "scale": 1,
        "tails": 2,
    }
    triangular: ClassVar = "direct_weight"

    def __post_init__(self) -> None:
        schema = self.schema
        hidden = int(self.input_weight.shape[-1])
        self.check_shapes(
            input_weight=(schema.inputs, hidden),
            hidden_bias=(hidden,),
            output_weight=(schema.outputs, hidden),
            output_bias=(schema.outputs,),
            direct_weight=(schema.outputs, schema.inputs),
            loc=(len(schema),),
            scale=(len(schema),),
            tails=(len(schema), 2),
        )

    def conditionals(self, x: Tensor) -> Outputs:
        z, units = self._standardized(x)
        outputs = scan(self.schema, self.activation, self._layer, self._shift, z)
        return Outputs(self.schema, outputs, units)

    def log_conditionals(self, x: Tensor) -> Tensor:
        if not scores_in_units(self.schema):
            return super().log_conditionals(x)
        z, units = self._standardized(x)
        terms = score(self.schema, self.activation, self._layer, self._shift, z)
        return terms - units.stretch(x).log() if self.schema.any_scaled else terms

    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        span = self.schema.span(start, stop)
        x, outputs = self._draw(x, start, stop, uniforms)
        units = self._units_in(x).columns(span.columns) if span.schema.any_scaled else UNSCALED
        return Swept(x, Outputs(span.schema, outputs, units))

    def complete(self, x: Tensor, noise: Noise) -> Tensor:
        """It spares the conditionals, whose units may take a pass over the rows."""
        return self._draw(x, 0, len(self.schema), self.schema.uniforms(x, noise))[0]

    def hidden(self, x: Tensor) -> Tensor:
        """The hidden units (..., H) that predict the last variable of rows (..., D)."""
        schema = self.schema
        last = schema.rank[schema.column_of_input] == len(schema) - 1
        z, _ = self._standardized(x)
        inputs = schema.encode(z).masked_fill(constant(last, x), 0)
        return ACTIVATIONS[self.activation](self.hidden_bias + linear(inputs, self.input_weight))

    @property
    def units(self) -> Units:
        """The identity in the columns that ignore their units."""
        if self.schema.scaled.all():
            return Units(self.loc, self.scale, self.tails)
        if not self.schema.any_scaled:
            return Units(torch.zeros_like(self.loc), torch.ones_like(self.scale))
        scaled = constant(self.schema.scaled, self.loc)
        tails = self.tails
        if tails is not None:
            tails = tails.where(scaled[:, None], constant([math.inf, 0], tails))
        return Units(self.loc.where(scaled, 0), self.scale.where(scaled, 1), tails)

    @property
    def typical(self) -> Tensor:
        return self.units.loc

    @property
    def width(self) -> int:
        if self.like.is_cpu and self.input_weight.dim() == self.output_weight.dim() == 2:
            return self.schema.outputs  # the kernels hold no hidden units for a whole batch
        block = self.hidden_bias.shape[-1] * math.isqrt(len(self.schema))
        return max(self.schema.outputs, block)

    @property
    def _layer(self) -> Layer:
        return Layer(self.input_weight, self.hidden_bias, self.output_weight)

    @property
    def _shift(self) -> Shift:
        return Shift(self.output_bias, self.direct_weight)

    def _draw(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> tuple[Tensor, Tensor]:
        """The rows of a sweep, and the outputs of its positions."""
        schema = self.schema
        outputs = schema.span(start, stop).outputs
        direct = self.input_weight.new_zeros(schema.inputs, 0)
        if self.direct_weight is not None:
            direct = take(self.direct_weight, outputs, -2).mT
        units, drift = self._units_of_sweep()
        steps = Steps(start, stop, take(self.output_bias, outputs), direct, units, uniforms, drift)
        return sweep(schema, self.activation, self._layer, x, steps)

    def _standardized(self, x: Tensor) -> tuple[Tensor, Units]:
        if not self.schema.any_scaled:
            return x, Units(self.loc, self.scale)
        units = self._units_in(x)
        return units.standardize(x), units

    def _units_in(self, x: Tensor) -> Units:
        """The units (..., D) in which the network reads and predicts the cells of rows (..., D)."""
        return self.units

    def _units_of_sweep(self) -> tuple[Units, Drift | None]:
        """The same, for rows that are yet to be drawn."""
        return self.units, None
