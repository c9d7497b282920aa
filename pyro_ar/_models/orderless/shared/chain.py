"""The shared network: one deep net predicts every column (Uria, Murray and Larochelle, 2014)."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..chain import OrderlessChain
from ..gaussians.full import FullGaussian, Normals
from ..network import Dropout, Selection, softened
from ..predicted import Predicted


class SharedState(NamedTuple):
    """What the network has been shown."""

    total: Tensor  # (..., M, H), the first layer's sum over the shown cells
    normals: Normals | None  # the Gaussian's, if there is one
    cells: Tensor  # (..., D), with NaN where hidden


@dataclass(eq=False, kw_only=True)
class SharedChain(OrderlessChain):
    """With the inputs ``v`` and the mask ``m``, a pass starts from ``h = c + W (m v) + U m``."""

    mask_weight: Tensor  # U (M, D, H)
    gaussian_tril: Tensor  # (G, G), the Cholesky factor of the Gaussian's covariance
    gaussian_weight: Tensor  # (M, 2G, H), adds its means of hidden cells and residuals of shown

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
    event_dims: ClassVar = weight_dims | OrderlessChain.buffer_dims | {"gaussian_tril": 2}

    def __post_init__(self) -> None:
        self.check_shared_shapes()
        hidden = int(self.output_weight.shape[-1])
        depth, gates = map(int, self.merge_weight.shape[-3:-1])
        linked = len(self.linked)
        self.check_shapes(
            input_weight=(int(self.input_loc.shape[-1]), hidden),
            mask_weight=(len(self.schema), hidden),
            hidden_bias=(hidden,),
            gate_weight=(depth, hidden, 2 * gates),
            gate_bias=(depth, 2 * gates),
            merge_weight=(depth, gates, hidden),
            gaussian_loc=(linked,),
            gaussian_tril=(linked, linked),
            gaussian_weight=(2 * linked, hidden),
        )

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
        return SharedState(total, self.normals(x, shown), x.where(shown, math.nan))

    def read_also(
        self, state: SharedState, x: Tensor, shown: Tensor, new: Tensor, column: int
    ) -> SharedState:
        total = state.total + self._embed(x, new.unsqueeze(-1), self.columns(column))
        normals = self.normals(x, shown) if self.moves_gaussian(column) else state.normals
        return SharedState(total, normals, x.where(shown, math.nan))

    def normals(self, x: Tensor, shown: Tensor) -> Normals | None:
        """The Gaussian's, but standard in the shown cells, which are not to be predicted."""
        if not len(self.linked):
            return None
        z, shown = self.linked_cells(x, shown)
        found = FullGaussian(self.gaussian_loc, self.gaussian_tril).given_others(z, shown)
        return of_hidden_cells(found, shown)

    def moves_gaussian(self, column: int) -> bool:
        return column in self.linked

    @property
    def width(self) -> int:
        members, outputs, hidden = self.output_weight.shape[-3:]
        return max(members * outputs, 4 * members * hidden, 4 * len(self.linked) ** 2)

    @property
    def cost(self) -> int:
        layers = self.gate_weight.shape[-4:].numel() + self.merge_weight.shape[-4:].numel()
        return super().cost + len(self.schema) * layers

    def _embed(self, x: Tensor, shown: Tensor, columns: Selection) -> Tensor:
        """What the ``shown`` cells (..., S) of some columns add (..., M, H) to the first layer."""
        inputs = self.inputs(x, shown, columns).unsqueeze(-2)
        mask = shown.to(inputs.dtype).unsqueeze(-2)
        values = self.product(inputs, self.input_weight[..., columns.inputs, :])
        return values + self.product(mask, self.mask_weight[..., columns.cells, :])

    def _features(self, state: SharedState, dropout: Dropout | None = None) -> Tensor:
        hidden = state.total
        if state.normals is not None:
            hints = torch.cat([state.normals.mean, state.normals.residual], -1).unsqueeze(-2)
            hidden = hidden + self.product(softened(hints), self.gaussian_weight)
        weights = self.gate_weight, self.gate_bias, self.merge_weight
        return self.layers(hidden, *weights, dropout=dropout)

    def _heads(
        self, state: SharedState, columns: Selection, dropout: Dropout | None = None
    ) -> Predicted:
        outputs = self.outputs(self._features(state, dropout), columns)
        return self.predicted(outputs, state.normals, state.cells, columns)


def of_hidden_cells(normals: Normals, shown: Tensor) -> Normals:
    """With a mean of 0 and a deviation of 1 in the shown cells."""
    mean = normals.mean.where(~shown, 0)
    return Normals(mean, normals.deviation.where(~shown, 1), normals.residual)
