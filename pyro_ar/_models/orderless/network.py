"""The equations that both orderless networks share: inputs, gated layers and output units."""

import copy
import functools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._scan import has_bfloat16
from ..._tensors import constant, linear, take
from ..._variables import Schema, Units
from ..._variables.quantised.batched import quantised_columns
from ..._variables.units import UNSCALED
from ..any_order import AnyOrderChain
from .gaussians.full import Normals
from .predicted import Predicted

SOFT_LIMIT = 3.0  # inputs grow as a logarithm from about here, so no draw can run away
KNEE = 4.0  # the Gaussian's deviations, beyond which a residual is compressed
BFLOAT16_WIDTH = 256  # hidden units, from which a step is mostly matrix products

Dropout = Callable[[Tensor], Tensor]


class Selection(NamedTuple):
    """All of a row's columns, or one of them."""

    schema: Schema  # of these alone
    cells: slice
    inputs: slice
    outputs: slice
    widths: np.ndarray  # how many inputs each has


@dataclass(eq=False, kw_only=True)
class OrderlessNetwork(AnyOrderChain):
    """The tensors of an ``OrderlessNADE``. Weights have an axis of M members after any batch.

    A pass starts from hidden units ``h`` that are linear in the shown inputs. Each of L layers adds
    ``(silu(a) b) R`` to them, where ``a, b = g + G h / sqrt(1 + mean(h**2))``. Column i has the
    outputs ``b_i + V_i h``.
    """

    schema: Schema
    input_weight: Tensor  # W
    hidden_bias: Tensor  # c
    gate_weight: Tensor  # G (..., L, H, 2K)
    gate_bias: Tensor  # g (..., L, 2K)
    merge_weight: Tensor  # R (..., L, K, H)
    output_weight: Tensor  # V (M, O, H)
    output_bias: Tensor  # b (M, O)
    input_loc: Tensor  # (I,), subtracted from the inputs
    input_scale: Tensor  # (I,), by which they are then divided
    loc: Tensor  # (D,), each column's own ``Units``
    scale: Tensor
    tails: Tensor | None
    linked: np.ndarray  # (G,), the numeric columns whose standardised values have a joint Gaussian
    gaussian_loc: Tensor  # (G,), its mean
    shifted: Tensor  # (D,), 1 where a mixture takes its units; for a label, a share of its log-odds
    evidence: Tensor | None = None
    precision: torch.dtype | None = None  # of the matrix products, if less than the weights'

    bins: ClassVar = 0  # further inputs of each numeric column
    weight_dims: ClassVar[dict[str, int]]  # of each weight, from its axis of members on
    buffer_dims: ClassVar = {
        "input_loc": 1,
        "input_scale": 1,
        "loc": 1,
        "scale": 1,
        "tails": 2,
        "gaussian_loc": 1,
        "shifted": 1,
        "evidence": 1,
    }

    @abstractmethod
    def predict_all(self, x: Tensor, shown: Tensor, dropout: Dropout | None = None) -> Predicted:
        """Each hidden cell's distribution given the ``shown`` cells (..., D) of rows (..., D)."""

    def check_shared_shapes(self) -> None:
        size = len(self.schema)
        members, _, hidden = map(int, self.output_weight.shape[-3:])
        inputs = int(input_starts(self.schema, self.bins)[-1])
        self.check_shapes(
            output_weight=(members, self.schema.outputs, hidden),
            output_bias=(members, self.schema.outputs),
            input_loc=(inputs,),
            input_scale=(inputs,),
            loc=(size,),
            scale=(size,),
            tails=(size, 2),
            shifted=(size,),
        )

    def members(self) -> Sequence[Self]:
        found = [copy.copy(self) for _ in range(self.output_bias.shape[-2])]
        for name, dims in self.weight_dims.items():
            for member, weight in zip(found, getattr(self, name).split(1, -dims), strict=True):
                setattr(member, name, weight)
        return found

    def by_member(self, rows: Tensor) -> Self:
        """Each member on its own, as a batch (n, M), at its ``rows`` (n, M) of this batch."""
        new = copy.copy(self)
        members = torch.arange(rows.shape[-1], device=rows.device)
        for name, dims in self.weight_dims.items():
            weight = getattr(self, name)
            if weight.shape[:-dims].numel() > 1:
                weight = weight[rows, members]
            setattr(new, name, weight.unsqueeze(-dims))
        return new

    def rounded(self) -> Self:
        """A mixture's locations need more than bfloat16's three digits, and logits do not."""
        new = copy.copy(self)
        wide = self.hidden_bias.shape[-1] >= BFLOAT16_WIDTH
        if self.like.dtype == torch.float64:
            new.precision = torch.float32
        elif self.like.dtype == torch.float32 and self.like.is_cpu and not self.schema.any_scaled:
            new.precision = torch.bfloat16 if wide and has_bfloat16() else None
        return new

    def inputs(self, x: Tensor, shown: Tensor, columns: Selection) -> Tensor:
        """The standardised inputs (..., I) of some columns, which are 0 unless ``shown``."""
        centred = self.encoded(x, shown, columns) - self.input_loc[..., columns.inputs]
        inputs = self.lowered(centred / self.input_scale[..., columns.inputs])
        if self.schema.any_scaled:
            inputs = softened(inputs)
        mask = shown.to(inputs.dtype)
        owners = np.arange(len(columns.schema)).repeat(columns.widths)
        return inputs * (take(mask, owners) if len(owners) > len(columns.schema) > 1 else mask)

    def encoded(self, x: Tensor, shown: Tensor, columns: Selection) -> Tensor:
        """The same before they are standardised, and with any finite number unless ``shown``."""
        x = x[..., columns.cells]
        if not columns.schema.any_scaled:
            return columns.schema.encode(x.nan_to_num())
        units = self.own_units(columns)
        x = x.where(shown, units.loc)
        return self.encode(columns, x, units.standardize(x))

    def encode(self, columns: Selection, x: Tensor, z: Tensor) -> Tensor:
        """The inputs (..., I) of cells (..., S), given in the user's units and standardised."""
        schema = columns.schema
        quantised = quantised_columns(schema)
        return quantised.encode(x, z) if len(quantised.columns) else schema.encode(z)

    def linked_cells(self, x: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """The standardised values (..., G) of the Gaussian's columns, and which are shown."""
        units = Units(self.loc, self.scale, self.tails).columns(self.linked)
        shown = take(shown, self.linked)
        return units.standardize(take(x, self.linked).where(shown, units.loc)), shown

    def layers(self, hidden: Tensor, *weights: Tensor, dropout: Dropout | None = None) -> Tensor:
        """Pass hidden units (..., H) through the layers with the weights G, g and R."""
        gate_weights, gate_biases, merge_weights = weights
        by_layer = (
            gate_weights.unbind(-3),
            self.lowered(gate_biases).unbind(-2),
            merge_weights.unbind(-3),
        )
        for gate_weight, gate_bias, merge_weight in zip(*by_layer, strict=True):
            # Unlike a layer norm this leaves small values small, so penalties keep their meaning.
            bounded = hidden * (1 + hidden.square().mean(-1, keepdim=True)).rsqrt()
            gate, value = (gate_bias + self.product(bounded, gate_weight)).chunk(2, -1)
            gated = F.silu(gate.clone()) * value  # on a short slice, silu is ten times slower
            if dropout is not None:
                gated = dropout(gated)
            hidden = hidden + self.product(gated, merge_weight)
        return hidden

    def outputs(self, features: Tensor, columns: Selection) -> Tensor:
        """The outputs (..., M, O) of some columns that read the same hidden units (..., M, H)."""
        weight = self.output_weight[..., columns.outputs, :]
        bias = self.lowered(self.output_bias[..., columns.outputs])
        return bias + self.product(features, weight.mT)

    def predicted(
        self, outputs: Tensor, normals: Normals | None, cells: Tensor, columns: Selection
    ) -> Predicted:
        """No network can repeat a number to its last digit, so copies come from ``cells``."""
        sources = quantised_columns(columns.schema).sources
        copied = take(cells, np.maximum(sources, 0)) if (sources >= 0).any() else None
        units = self.output_units(normals, columns)
        return Predicted(columns.schema, outputs, units, copied, self.like.dtype)

    def output_units(self, normals: Normals | None, columns: Selection) -> Units:
        """The units of the conditionals: the Gaussian's in a shifted column, or else its own."""
        if not columns.schema.any_scaled:
            return UNSCALED
        own = self.own_units(columns)
        if normals is None:
            return own
        slots = self.slots[columns.cells]
        loc = own.restore(take(normals.mean, slots))
        scale = own.stretch(loc) * take(normals.deviation, slots)
        if columns.schema.discrete.any():  # whole numbers are never known to less than a step
            resolutions = [variable.resolution for variable in columns.schema]
            steps = constant(resolutions, loc)
            scale = scale.hypot(steps / math.sqrt(12))
        no_tails = constant([math.inf, 0], loc)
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

    def own_units(self, columns: Selection) -> Units:
        """Each column's own units, which are the identity in those that ignore them."""
        cells = columns.cells
        tails = None if self.tails is None else self.tails[..., cells, :]
        units = Units(self.loc[..., cells], self.scale[..., cells], tails)
        if columns.schema.scaled.all():
            return units
        scaled = constant(columns.schema.scaled, self.loc)
        if tails is not None:
            tails = tails.where(scaled[:, None], constant([math.inf, 0], tails))
        return Units(units.loc.where(scaled, 0), units.scale.where(scaled, 1), tails)

    def columns(self, column: int | None = None) -> Selection:
        """One column or, by default, all."""
        schema = self.schema
        starts = input_starts(schema, self.bins)
        if column is None:
            return Selection(schema, slice(None), slice(None), slice(None), np.diff(starts))
        first, last = starts[column : column + 2].tolist()
        position = int(schema.rank[column])
        return Selection(
            schema=schema.span(position, position + 1).schema,
            cells=slice(column, column + 1),
            inputs=slice(first, last),
            outputs=schema.output_slice(column),
            widths=np.array([last - first]),
        )

    @property
    def slots(self) -> np.ndarray:
        """Each column's place (D,) in the Gaussian, or 0 if it has none."""
        slots = np.zeros(len(self.schema), np.int64)
        slots[self.linked] = range(len(self.linked))
        return slots

    @property
    def typical(self) -> Tensor:
        return self.own_units(self.columns()).loc

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        if self.precision is None:
            return linear(x, weight)
        return linear(x.to(self.precision), weight.to(self.precision))

    def lowered(self, x: Tensor) -> Tensor:
        """``x`` in float32 if products are rounded, as sums in float64 then gain nothing."""
        return x if self.precision is None else x.float()


@functools.lru_cache(maxsize=1024)
def input_starts(schema: Schema, bins: int = 0) -> np.ndarray:
    """Where (D + 1,) each column's inputs begin: its encoding, its features and any bins."""
    widths = np.diff(schema.input_start) + bins * schema.scaled
    for variable, columns in schema.groups.items():
        widths[columns] += variable.feature_count
    return np.concatenate([[0], widths.cumsum()])


def softened(z: Tensor) -> Tensor:
    return SOFT_LIMIT * (z / SOFT_LIMIT).asinh()
