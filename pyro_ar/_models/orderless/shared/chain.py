"""The shared network: one deep net predicts every column (Uria, Murray and Larochelle, 2014)."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ...._scan import has_bfloat16
from ...._tensors import linear, take
from ...._variables.quantised.batched import quantised_columns
from ..chain import OrderlessChain
from ..gaussians.full import FullGaussian, Normals
from ..gaussians.row import NO_INDICATORS, RowGaussian
from ..network import Dropout, Selection, softened
from ..predicted import Predicted

BFLOAT16_WIDTH = 256  # hidden units, from which a step is mostly matrix products


class SharedState(NamedTuple):
    """What the network has been shown."""

    total: Tensor  # (..., M, H), the first layer's sum over the shown cells
    normals: Normals | None  # the Gaussian's, if there is one
    cells: Tensor  # (..., D), with NaN where hidden
    shown: Tensor  # (..., D), which may have a smaller batch


@dataclass(eq=False, kw_only=True)
class SharedChain(OrderlessChain):
    """With the inputs ``v`` and the mask ``m``, a pass starts from ``h = c + W (m v) + U m``."""

    mask_weight: Tensor  # U (M, D, H)
    gaussian_tril: Tensor  # (G, G), the Cholesky factor of the Gaussian's covariance
    gaussian_weight: Tensor  # (M, 2G, H), adds its means of hidden cells and residuals of shown
    in_bfloat16: bool = False  # whether the matrix products are

    weight_dims: ClassVar = {
        "input_weight": 3,
        "mask_weight": 3,
        "hidden_bias": 2,
        "gate_weight": 4,
        "gate_bias": 3,
        "merge_weight": 4,
        "output_weight": 3,
        "output_bias": 2,
        "gaussian_weight": 3,
    }
    event_dims: ClassVar = OrderlessChain.buffer_dims | {"gaussian_tril": 2} | weight_dims

    def __post_init__(self) -> None:
        hidden = int(self.output_weight.shape[-1])
        depth, gates = map(int, self.merge_weight.shape[-3:-1])
        self.check_weights(
            input_weight=(len(self.columns().order), hidden),
            mask_weight=(len(self.schema), hidden),
            hidden_bias=(hidden,),
            gate_weight=(depth, hidden, 2 * gates),
            gate_bias=(depth, 2 * gates),
            merge_weight=(depth, gates, hidden),
            gaussian_weight=(2 * len(self.linked), hidden),
        )

    def rounded(self) -> Self:
        """A mixture's locations need more than bfloat16's three digits, and logits do not."""
        new = super().rounded()
        suits = self.like.dtype == torch.float32 and self.like.is_cpu and not self.schema.any_scaled
        new.in_bfloat16 = suits and self.hidden_bias.shape[-1] >= BFLOAT16_WIDTH and has_bfloat16()
        return new

    def predict_all(self, x: Tensor, shown: Tensor, dropout: Dropout | None = None) -> Predicted:
        return self._heads(self.read(x, shown), self.columns(), dropout)

    def one(self, state: SharedState, column: int) -> Predicted:
        return self._heads(state, self.columns(column))

    def hidden(self, x: Tensor) -> Tensor:
        """The last hidden layer as it predicts the last variable, averaged over the members."""
        shown = self.shown_at(len(self.schema) - 1)
        return self._features(self.read(self.overruled(x), shown)).mean(-2)

    def read(self, x: Tensor, shown: Tensor) -> SharedState:
        total = self.lowered(self.hidden_bias) + self._embed(x, shown, self.columns())
        return SharedState(total, self.normals(x, shown), x.where(shown, math.nan), shown)

    def read_also(self, state: SharedState, cell: Tensor, new: Tensor, column: int) -> SharedState:
        cell = cell.unsqueeze(-1)
        total = state.total + self._embed(cell, new.unsqueeze(-1), self.columns(column))
        if not self.schema.any_scaled:  # only numbers have a Gaussian, or copy other cells
            return state._replace(total=total)
        here = torch.arange(len(self.schema), device=cell.device) == column
        cells = cell.where(here, state.cells)
        shown = state.shown | here
        normals = self.normals(cells, shown) if self.gaussian.reads(column) else state.normals
        return SharedState(total, normals, cells, shown)

    def normals(self, x: Tensor, shown: Tensor) -> Normals | None:
        """Standard in the shown cells, which are not to be predicted."""
        if not len(self.linked):
            return None
        found = self.gaussian.normals(x, shown)[:3]
        mean, deviation, residual = (part[..., : len(self.linked)] for part in found)
        hidden = ~take(shown, self.linked)
        return Normals(mean.where(hidden, 0), deviation.where(hidden, 1), residual)

    @property
    def gaussian(self) -> RowGaussian:
        full = FullGaussian(self.gaussian_loc, self.gaussian_tril)
        return RowGaussian(full, self.own_units(self.columns()), self.linked, NO_INDICATORS)

    @property
    def width(self) -> int:
        members, outputs, hidden = self.output_weight.shape[-3:]
        return max(members * outputs, 4 * members * hidden, 4 * len(self.linked) ** 2)

    @property
    def cost(self) -> int:
        layers = self.gate_weight.shape[-4:].numel() + self.merge_weight.shape[-4:].numel()
        return super().cost + len(self.schema) * layers

    def _embed(self, x: Tensor, shown: Tensor, columns: Selection) -> Tensor:
        """What the ``shown`` ones of some cells (..., S) add (..., M, H) to the first layer."""
        inputs = self.inputs(x, shown, columns).unsqueeze(-2)
        mask = shown.to(inputs.dtype).unsqueeze(-2)
        values = self._affine(inputs, self.input_weight[..., columns.inputs, :])
        return values + self._affine(mask, self.mask_weight[..., columns.cells, :])

    def _features(self, state: SharedState, dropout: Dropout | None = None) -> Tensor:
        hidden = state.total
        if state.normals is not None:
            hints = torch.cat([state.normals.mean, state.normals.residual], -1).unsqueeze(-2)
            hidden = hidden + self._affine(self.lowered(softened(hints)), self.gaussian_weight)
        weights = self.gate_weight, self.gate_bias, self.merge_weight
        return self.layers(hidden, -1, self._affine, *weights, dropout=dropout)

    def _heads(
        self, state: SharedState, columns: Selection, dropout: Dropout | None = None
    ) -> Predicted:
        weight = self.output_weight[..., columns.outputs, :].mT
        bias = self.output_bias[..., columns.outputs]
        outputs = self._affine(self._features(state, dropout), weight, bias)
        units = self.output_units(self.by_column(state.normals, columns), columns)
        copied = take(state.cells, quantised_columns(columns.schema).sources)
        return Predicted(columns.schema, outputs, units, copied)

    def _affine(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.bfloat16() if self.in_bfloat16 else x
        product = linear(x, weight.to(x.dtype))
        return product if bias is None else self.lowered(bias) + product
