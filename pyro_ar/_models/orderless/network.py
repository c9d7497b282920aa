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

from ... import _checks as checks
from ..._tensors import constant
from ..._variables import Schema, Units
from ..._variables.columnar import columnar, join_columns, take_columns
from ..._variables.quantised import Quantised
from ..._variables.quantised.batched import quantised_columns
from ..._variables.units import UNSCALED
from ..any_order import AnyOrderChain
from .gaussians.full import Normals
from .predicted import Predicted

SOFT_LIMIT = 3.0  # inputs grow as a logarithm from about here, so no draw can run away
KNEE = 4.0  # the Gaussian's deviations, beyond which a residual is compressed

Dropout = Callable[[Tensor], Tensor]
Affine = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of units, a weight and any bias


class Selection(NamedTuple):
    """All of a row's columns, or one of them."""

    schema: Schema  # of these alone
    cells: slice
    inputs: slice
    outputs: slice
    widths: np.ndarray  # how many inputs each has
    order: np.ndarray  # where each input is among the encodings, then the features, then the bins


@dataclass(eq=False, kw_only=True)
class OrderlessNetwork(AnyOrderChain):
    """The tensors of an ``OrderlessNADE``. Weights have an axis of M members after any batch.

    A pass starts from hidden units ``h`` that are linear in the shown inputs. Each of L layers adds
    ``(silu(a) b) R`` to them, where ``a, b = g + G h / sqrt(1 + mean(h**2))``. Column i has the
    outputs ``b_i + V_i h``.

    The layers run in the weights' dtype. Rows and units have that of the buffers, which may be
    wider, and which have no batch.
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
    loc: Tensor  # (D,), each column's own ``Units``, which are the identity for a label
    scale: Tensor
    tails: Tensor | None
    linked: np.ndarray  # (G,), the numeric columns whose standardised values have a joint Gaussian
    gaussian_loc: Tensor  # (G,), its mean
    shifted: Tensor  # (D,), 1 where a mixture takes its units; for a label, a share of its log-odds
    evidence: Tensor | None = None
    in_float32: bool = False  # whether the layers of float64 weights are

    bins: ClassVar = 0  # further inputs of each numeric column
    weight_dims: ClassVar[dict[str, int]]  # of each weight, from its axis of members on
    buffer_dims: ClassVar = {
        "loc": 1,
        "scale": 1,
        "tails": 2,
        "input_loc": 1,
        "input_scale": 1,
        "gaussian_loc": 1,
        "shifted": 1,
        "evidence": 1,
    }

    @abstractmethod
    def predict_all(self, x: Tensor, shown: Tensor) -> Predicted:
        """Each hidden cell's distribution given the ``shown`` cells (..., D) of rows (..., D)."""

    @abstractmethod
    def normals(self, x: Tensor, shown: Tensor) -> Normals | None:
        """The Gaussian's prediction (..., G) of each hidden cell, if there is a Gaussian."""

    def check_weights(self, **event_shapes: Sequence[int]) -> None:
        """Require weights of one dtype that end in these shapes, and suit the outputs."""
        members, _, hidden = map(int, self.output_weight.shape[-3:])
        outputs = members, self.schema.outputs
        event_shapes |= {"output_weight": (*outputs, hidden), "output_bias": outputs}
        for name, event_shape in event_shapes.items():
            weight = getattr(self, name)
            checks.ends_with(name, weight, event_shape)
            if weight.dtype != self.output_weight.dtype:
                raise TypeError(
                    f"the parameters must share one float dtype, but {name} is {weight.dtype} "
                    f"and output_weight is {self.output_weight.dtype}"
                )

    def rounded(self) -> Self:
        new = copy.copy(self)
        new.in_float32 = self.output_weight.dtype == torch.float64
        return new

    def inputs(self, x: Tensor, shown: Tensor, columns: Selection) -> Tensor:
        """The standardised inputs (..., I) of some cells (..., S), which are 0 unless ``shown``."""
        loc = self.lowered(self.input_loc[columns.inputs])
        scale = self.lowered(self.input_scale[columns.inputs])
        inputs = (self.encoded(x, shown, columns) - loc) / scale
        if self.schema.any_scaled:
            inputs = softened(inputs)
        mask = shown.to(inputs.dtype)
        if len(columns.order) > len(columns.schema) > 1:
            mask = take_columns(
                columnar(mask), np.arange(len(columns.schema)).repeat(columns.widths)
            )
        return inputs * mask

    def encoded(self, x: Tensor, shown: Tensor, columns: Selection) -> Tensor:
        """The same before they are standardised, and with any finite number unless ``shown``."""
        schema = columns.schema
        if not schema.any_scaled:
            return self.lowered(schema.encode(x.nan_to_num()))
        units = self.own_units(columns)
        x = columnar(x.where(shown, units.loc))
        z = units.standardize(x)
        parts = [self.lowered(schema.encode(z))]
        if len((quantised := quantised_columns(schema)).columns):
            parts.append(quantised.features(x, parts[0].dtype))
        parts += self.binned(z, columns)
        return take_columns(join_columns(parts), columns.order) if len(parts) > 1 else parts[0]

    def binned(self, z: Tensor, columns: Selection) -> list[Tensor]:
        """The numbers' further inputs, if there are ``bins``, from standardised cells (..., S)."""
        return []

    def layers(
        self, hidden: Tensor, dim: int, affine: Affine, *weights: Tensor, dropout: Dropout | None
    ) -> Tensor:
        """Pass hidden units, which run along ``dim``, through the layers of G, g and R."""
        gate_weights, gate_biases, merge_weights = weights
        by_layer = gate_weights.unbind(-3), gate_biases.unbind(-2), merge_weights.unbind(-3)
        for gate_weight, gate_bias, merge_weight in zip(*by_layer, strict=True):
            # Unlike a layer norm this leaves small values small, so penalties keep their meaning.
            mean_square = torch.linalg.vecdot(hidden, hidden, dim=dim) / hidden.shape[dim]
            bounded = hidden * (1 + mean_square).rsqrt().unsqueeze(dim)
            gate, value = affine(bounded, gate_weight, gate_bias).chunk(2, dim)
            if dim == -1:
                gate = gate.clone()  # on a short slice, silu is ten times slower
            gated = F.silu(gate) * value
            if dropout is not None:
                gated = dropout(gated)
            hidden = hidden + affine(gated, merge_weight, None)
        return hidden

    def output_units(self, normals: Normals | None, columns: Selection) -> Units:
        """The units of the conditionals: those of ``normals`` (..., S) in a shifted column."""
        if not columns.schema.any_scaled:
            return UNSCALED
        own = self.own_units(columns)
        if normals is None:
            return own
        loc = own.restore(normals.mean)
        scale = own.stretch(loc) * normals.deviation
        if (steps := self.steps(columns)).any():  # a number is never known to less than its step
            scale = scale.hypot(constant(steps / math.sqrt(12), loc))
        knee, reach = (math.inf, 0.0) if own.tails is None else own.tails.unbind(-1)
        shifted = self.shifted[columns.cells] > 0
        # The compression ends where a unit is as long as the column's own ever gets.
        reach = (own.scale * (1 + reach) / scale - 1).relu().where(shifted, reach)
        knees = [v.knee if isinstance(v, Quantised) else KNEE for v in columns.schema]
        knee = constant(knees, loc).where(shifted, knee)
        tails = join_columns([knee.unsqueeze(-1), reach.unsqueeze(-1)])
        return Units(loc.where(shifted, own.loc), scale.where(shifted, own.scale), tails)

    def steps(self, columns: Selection) -> np.ndarray:
        """The resolution (S,) of some columns. It counts only in a row with a discrete type."""
        resolutions = np.array([variable.resolution for variable in columns.schema], float)
        return resolutions * self.schema.discrete.any()

    def by_column(self, normals: Normals | None, columns: Selection) -> Normals | None:
        """The Gaussian's means and deviations (..., S). A column outside it has any numbers."""
        if normals is None:
            return None
        slots = np.zeros(len(self.schema), np.int64)
        slots[self.linked] = range(len(self.linked))
        mean, deviation = (take_columns(part, slots[columns.cells]) for part in normals[:2])
        return normals._replace(mean=mean, deviation=deviation)

    def own_units(self, columns: Selection) -> Units:
        """Each column's own units (S,)."""
        cells = columns.cells
        tails = None if self.tails is None else self.tails[cells]
        return Units(self.loc[cells], self.scale[cells], tails)

    def columns(self, column: int | None = None) -> Selection:
        """One column or, by default, all."""
        return _selection(self.schema, self.bins, column)

    @property
    def typical(self) -> Tensor:
        return self.loc

    def lowered(self, x: Tensor) -> Tensor:
        """``x`` in the dtype of the layers."""
        return x.float() if self.in_float32 else x.to(self.output_weight.dtype)


@functools.lru_cache(maxsize=1024)
def input_starts(schema: Schema, bins: int = 0) -> np.ndarray:
    """Where (D + 1,) each column's inputs begin: its encoding, its features and any bins."""
    widths = np.bincount(_owners(schema, bins))
    return np.concatenate([[0], widths.cumsum()])


def softened(z: Tensor) -> Tensor:
    """``SOFT_LIMIT * asinh(z / SOFT_LIMIT)``, which torch's own takes ten times as long over."""
    largest = torch.finfo(z.dtype).max ** 0.5 / 2
    u = (z / SOFT_LIMIT).clamp(-largest, largest)
    sign = u.new_ones(()).copysign(u.detach())
    return (1 + u * u).sqrt().addcmul(u, sign).log() * (SOFT_LIMIT * sign)


@functools.lru_cache(maxsize=4096)
def _selection(schema: Schema, bins: int, column: int | None) -> Selection:
    starts = input_starts(schema, bins)
    if column is None:
        order = np.argsort(_owners(schema, bins), kind="stable")
        return Selection(schema, slice(None), slice(None), slice(None), np.diff(starts), order)
    position = int(schema.rank[column])
    return _selection(schema.span(position, position + 1).schema, bins, None)._replace(
        cells=slice(column, column + 1),
        inputs=slice(*starts[column : column + 2].tolist()),
        outputs=schema.output_slice(column),
    )


def _owners(schema: Schema, bins: int) -> np.ndarray:
    """The column of each of the encodings, then of the features, then of the bins."""
    encodings = np.arange(len(schema)).repeat(np.diff(schema.input_start))
    binned = np.tile(np.flatnonzero(schema.scaled), bins)
    return np.concatenate([encodings, quantised_columns(schema).feature_columns, binned])
