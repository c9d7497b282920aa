"""The equations of the orderless network: from any shown cells to the others' conditionals."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._tensors import linear, take
from ..._variables import Schema, Units
from ..._variables.row import Outputs
from ..._variables.units import UNSCALED
from ..chain import Chain
from .gaussian import Forecast, forecast

SOFT_LIMIT = 3.0  # inputs grow as a logarithm from about here, so no draw can run away
KNEE = 4.0  # the Gaussian's deviations, beyond which a residual is compressed

Dropout = Callable[[Tensor], Tensor]


class Columns(NamedTuple):
    """All of a row's columns, or one of them."""

    schema: Schema  # of these alone
    cells: slice
    inputs: slice
    outputs: slice
    widths: np.ndarray  # how many inputs each has


class State(NamedTuple):
    """What the network has been shown."""

    total: Tensor  # (..., H), the first layer's sum over the shown cells
    forecast: Forecast | None  # the Gaussian's, if there is one


@dataclass(eq=False)
class Network(Chain):
    """The tensors of an ``OrderlessNADE``, and one pass through them.

    With the inputs ``v`` and the mask ``m``, a pass starts from ``h = c + W (m v) + M m``. Each of
    L layers adds ``(silu(a) b) R`` to that, where ``a, b = g + G h / sqrt(1 + mean(h**2))``, and
    column i has the outputs ``b_i + V_i h``. Every tensor may have batch dimensions.
    """

    schema: Schema
    input_weight: Tensor  # W (I, H)
    mask_weight: Tensor  # M (D, H)
    hidden_bias: Tensor  # c (H,)
    gate_weight: Tensor  # G (L, H, 2K)
    gate_bias: Tensor  # g (L, 2K)
    merge_weight: Tensor  # R (L, K, H)
    output_weight: Tensor  # V (O, H)
    output_bias: Tensor  # b (O,)
    input_loc: Tensor  # (I,), subtracted from the inputs
    input_scale: Tensor  # (I,), by which they are then divided
    loc: Tensor  # (D,), each column's own ``Units``
    scale: Tensor
    tails: Tensor | None
    linked: np.ndarray  # (G,), the numeric columns whose standardised values have a joint Gaussian
    gaussian_loc: Tensor  # (G,), its mean
    gaussian_tril: Tensor  # (G, G), the Cholesky factor of its covariance
    gaussian_weight: Tensor  # (2G, H), adds to h its means of hidden cells and residuals of shown
    shifted: Tensor  # (D,), 1 where a mixture is measured from its mean and in its deviation
    precision: torch.dtype | None = None  # of the matrix products, if less than the weights'
    input_start: np.ndarray = field(init=False)  # (D + 1,)

    event_dims: ClassVar = {
        "input_weight": 2,
        "mask_weight": 2,
        "hidden_bias": 1,
        "gate_weight": 3,
        "gate_bias": 2,
        "merge_weight": 3,
        "output_weight": 2,
        "output_bias": 1,
        "input_loc": 1,
        "input_scale": 1,
        "loc": 1,
        "scale": 1,
        "tails": 2,
        "gaussian_loc": 1,
        "gaussian_tril": 2,
        "gaussian_weight": 2,
        "shifted": 1,
    }

    def __post_init__(self) -> None:
        schema = self.schema
        hidden = int(self.input_weight.shape[-1])
        depth, gates = map(int, self.merge_weight.shape[-3:-1])
        linked = len(self.linked)
        self.input_start = input_starts(schema)
        inputs = int(self.input_start[-1])
        self.check_shapes(
            input_weight=(inputs, hidden),
            mask_weight=(len(schema), hidden),
            hidden_bias=(hidden,),
            gate_weight=(depth, hidden, 2 * gates),
            gate_bias=(depth, 2 * gates),
            merge_weight=(depth, gates, hidden),
            output_weight=(schema.outputs, hidden),
            output_bias=(schema.outputs,),
            input_loc=(inputs,),
            input_scale=(inputs,),
            loc=(len(schema),),
            scale=(len(schema),),
            tails=(len(schema), 2),
            gaussian_loc=(linked,),
            gaussian_tril=(linked, linked),
            gaussian_weight=(2 * linked, hidden),
            shifted=(len(schema),),
        )

    def predict(self, x: Tensor, shown: Tensor, dropout: Dropout | None = None) -> Outputs:
        """Each hidden cell's distribution given the ``shown`` cells (..., D) of rows (..., D)."""
        state = self.read(x, shown)
        return self.heads(self.features(state, dropout), state, self.columns())

    def read(self, x: Tensor, shown: Tensor) -> State:
        """Show the network some cells (..., D) of rows (..., D). The others may be NaN."""
        total = self._lowered(self.hidden_bias) + self._embed(x, shown, self.columns())
        return State(total, self.forecast(x, shown))

    def read_also(self, state: State, x: Tensor, shown: Tensor, new: Tensor, column: int) -> State:
        """``read``, from the ``state`` before one column was shown in the ``new`` rows (...)."""
        total = state.total + self._embed(x, new.unsqueeze(-1), self.columns(column))
        return State(total, self.forecast(x, shown) if column in self.linked else state.forecast)

    def forecast(self, x: Tensor, shown: Tensor) -> Forecast | None:
        """The Gaussian's forecast, with a mean of 0 in the shown cells."""
        if not len(self.linked):
            return None
        units = Units(self.loc, self.scale, self.tails).columns(self.linked)
        shown = take(shown, self.linked)
        z = units.standardize(take(x, self.linked).where(shown, units.loc))
        found = forecast(self.gaussian_loc, self.gaussian_tril, z, shown)
        return Forecast(
            found.mean.where(~shown, 0), found.deviation.where(~shown, 1), found.residual
        )

    def features(self, state: State, dropout: Dropout | None = None) -> Tensor:
        """The last hidden layer (..., H)."""
        hidden = state.total
        if state.forecast is not None:
            hints = torch.cat([state.forecast.mean, state.forecast.residual], -1)
            hidden = hidden + self._product(_softened(hints), self.gaussian_weight)
        layers = (
            self.gate_weight.unbind(-3),
            self._lowered(self.gate_bias).unbind(-2),
            self.merge_weight.unbind(-3),
        )
        for gate_weight, gate_bias, merge_weight in zip(*layers, strict=True):
            # Unlike a layer norm this leaves small values small, so penalties keep their meaning.
            bounded = hidden * (1 + hidden.square().mean(-1, keepdim=True)).rsqrt()
            gate, value = (gate_bias + self._product(bounded, gate_weight)).chunk(2, -1)
            gated = F.silu(gate) * value
            if dropout is not None:
                gated = dropout(gated)
            hidden = hidden + self._product(gated, merge_weight)
        return hidden

    def heads(self, features: Tensor, state: State, columns: Columns) -> Outputs:
        """The conditionals of some columns."""
        weight = self.output_weight[..., columns.outputs, :]
        outputs = self.output_bias[..., columns.outputs] + self._product(features, weight.mT)
        return Outputs(columns.schema, outputs, self.output_units(state.forecast, columns))

    def output_units(self, forecast: Forecast | None, columns: Columns) -> Units:
        """The units of the conditionals: the Gaussian's in a shifted column, or else its own."""
        if not columns.schema.any_scaled:
            return UNSCALED
        own = self._units(columns)
        if forecast is None:
            return own
        slots = np.zeros(len(self.schema), np.int64)
        slots[self.linked] = range(len(self.linked))
        loc = own.restore(take(forecast.mean, slots[columns.cells]))
        scale = own.stretch(loc) * take(forecast.deviation, slots[columns.cells])
        if columns.schema.discrete.any():  # whole numbers are never known to less than a step
            resolutions = [variable.resolution for variable in columns.schema]
            steps = torch.tensor(resolutions, dtype=loc.dtype, device=loc.device)
            scale = scale.hypot(steps / math.sqrt(12))
        no_tails = torch.tensor([math.inf, 0], dtype=loc.dtype, device=loc.device)
        own_tails = no_tails if own.tails is None else own.tails
        # The compression ends where a unit is as long as the column's own ever gets.
        reach = (own.scale * (1 + own_tails[..., 1]) / scale - 1).relu()
        tails = torch.stack([torch.full_like(reach, KNEE), reach], -1)
        shifted = self.shifted[..., columns.cells] > 0
        return Units(
            loc.where(shifted, own.loc),
            scale.where(shifted, own.scale),
            tails.where(shifted.unsqueeze(-1), own_tails),
        )

    def encode(self, columns: Columns, x: Tensor, z: Tensor) -> Tensor:
        """The inputs (..., I) of cells (..., S), given in the user's units and standardised."""
        if columns.widths.sum() == columns.schema.inputs:
            return columns.schema.encode(z)
        parts = []
        cells = zip(columns.schema, x.unbind(-1), z.unbind(-1), strict=True)
        for variable, cell, standard in cells:
            parts.append(variable.encode(standard))
            if variable.feature_count:
                parts.append(variable.features(cell).to(z.dtype).expand(*standard.shape, -1))
        return torch.cat(parts, -1)

    def columns(self, column: int | None = None) -> Columns:
        """One column or, by default, all."""
        schema = self.schema
        if column is None:
            return Columns(schema, slice(None), slice(None), slice(None), np.diff(self.input_start))
        first, last = self.input_start[column : column + 2].tolist()
        position = int(schema.rank[column])
        return Columns(
            schema=schema.span(position, position + 1).schema,
            cells=slice(column, column + 1),
            inputs=slice(first, last),
            outputs=schema.output_slice(column),
            widths=np.array([last - first]),
        )

    @property
    def units(self) -> Units:
        """Each column's own units, which are the identity in those that ignore them."""
        return self._units(self.columns())

    def _units(self, columns: Columns) -> Units:
        cells = columns.cells
        tails = None if self.tails is None else self.tails[..., cells, :]
        units = Units(self.loc[..., cells], self.scale[..., cells], tails)
        if columns.schema.scaled.all():
            return units
        scaled = torch.as_tensor(columns.schema.scaled, device=self.loc.device)
        if tails is not None:
            tails = tails.where(scaled[:, None], tails.new_tensor([math.inf, 0]))
        return Units(units.loc.where(scaled, 0), units.scale.where(scaled, 1), tails)

    def _embed(self, x: Tensor, shown: Tensor, columns: Columns) -> Tensor:
        """What the ``shown`` cells (..., S) of some columns add (..., H) to the first layer."""
        schema = columns.schema
        x = x[..., columns.cells]
        if schema.any_scaled:
            units = self._units(columns)
            x = x.where(shown, units.loc)
            encoded = self.encode(columns, x, units.standardize(x))
        else:
            encoded = schema.encode(x.nan_to_num())
        centred = encoded - self.input_loc[..., columns.inputs]
        inputs = centred / self.input_scale[..., columns.inputs]
        if self.schema.any_scaled:
            inputs = _softened(inputs)
        mask = shown.to(inputs.dtype)
        owners = np.arange(len(schema)).repeat(columns.widths)
        inputs = inputs * (take(mask, owners) if len(owners) > len(schema) > 1 else mask)
        values = self._product(inputs, self.input_weight[..., columns.inputs, :])
        return values + self._product(mask, self.mask_weight[..., columns.cells, :])

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.precision is None:
            return linear(x, weight)
        return linear(x.to(self.precision), weight.to(self.precision))

    def _lowered(self, x: Tensor) -> Tensor:
        """``x`` in float32 if products are rounded, as sums in float64 then gain nothing."""
        return x if self.precision is None else x.float()


def input_starts(schema: Schema) -> np.ndarray:
    """Where (D + 1,) each column's inputs begin. A type may add ``features`` to its encoding."""
    widths = np.diff(schema.input_start)
    for variable, columns in schema.groups.items():
        widths[columns] += variable.feature_count
    return np.concatenate([[0], widths.cumsum()])


def _softened(z: Tensor) -> Tensor:
    return SOFT_LIMIT * (z / SOFT_LIMIT).asinh()
