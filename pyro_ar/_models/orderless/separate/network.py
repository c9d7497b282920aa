"""The separate networks: each column has a small one of its own, and all run as one batch.

No network reads its own column, so one pass predicts every cell from the others. With the later
columns left out too, one pass gives a row's conditionals in the chain's order.
"""

import copy
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .... import _checks as checks
from ...._tensors import constant
from ...._variables import Units
from ...._variables.columnar import columnar, join_columns, take_columns
from ...._variables.quantised.batched import quantised_columns
from ...terms import Terms, TermTable
from ..gaussians.factors import FactorGaussian
from ..gaussians.full import FullGaussian, Normals
from ..gaussians.indicators import bounded_log_odds, shifted_logits
from ..gaussians.row import RowGaussian
from ..network import Dropout, OrderlessNetwork, Selection, softened
from ..predicted import Predicted
from .rows import RowAxis
from .wiring import Wiring


class Digest(NamedTuple):
    """What some networks take from rows (...). None of it depends on the weights."""

    features: Tensor  # (..., F)
    log_odds: Tensor  # (..., J), by which the Gaussian and then the terms shift some logits
    units: Units  # (..., S), of the conditionals
    copied: Tensor  # (..., Q)


@dataclass(eq=False, kw_only=True)
class SeparateNetwork(OrderlessNetwork):
    """Column i starts from ``h_i = c_i + W_i f_i``, for the features that ``Wiring`` gives it.

    A number also enters through piecewise-linear bins (Gorishniy, Rubachev and Babenko, 2022), in
    which a curve or a threshold is nearly linear.
    """

    wiring: Wiring
    indicators: np.ndarray  # (2, J), the columns and codes that follow the numbers in the Gaussian
    term_table: TermTable
    term_weights: Tensor | None = None  # (10, P), if there are any terms
    knots: Tensor  # (D, bins + 1), in standardised units
    gaussian_tril: Tensor | None = None  # (G, G), the Cholesky factor of a full covariance
    gaussian_loadings: Tensor | None = None  # (G, R), or else these two
    gaussian_noise: Tensor | None = None  # (G,)

    bins: ClassVar = 8
    weight_dims: ClassVar = {
        "input_weight": 4,
        "hidden_bias": 3,
        "gate_weight": 5,
        "gate_bias": 4,
        "merge_weight": 5,
        "output_weight": 3,
        "output_bias": 2,
    }
    event_dims: ClassVar = (
        OrderlessNetwork.buffer_dims
        | {"knots": 2, "gaussian_tril": 2, "gaussian_loadings": 2, "gaussian_noise": 1}
        | {"term_weights": 2}
        | weight_dims
    )

    def __post_init__(self) -> None:
        size = len(self.schema)
        hidden = int(self.output_weight.shape[-1])
        depth, gates = map(int, self.merge_weight.shape[-3:-1])
        self.check_weights(
            input_weight=(size, self.wiring.width, hidden),
            hidden_bias=(size, hidden),
            gate_weight=(size, depth, hidden, 2 * gates),
            gate_bias=(size, depth, 2 * gates),
            merge_weight=(size, depth, gates, hidden),
        )

    def predict_all(self, x: Tensor, shown: Tensor, in_order: bool = False) -> Predicted:
        """The shown cells too, each given the other shown ones, or only the earlier ones."""
        features, log_odds, units, copied = self.digest(x, shown, in_order)
        outputs = self.outputs(features.unsqueeze(-2), log_odds.unsqueeze(-2), in_order)
        return Predicted(self.schema, outputs, units, copied)

    def digest(self, x: Tensor, shown: Tensor, in_order: bool) -> Digest:
        """The features are the hints (2D), the mask (D) and the inputs (I)."""
        columns = self.columns()
        rank = self.schema.rank
        order = rank if in_order else None
        normals = self.by_column(self.normals(x, shown, order), columns)
        inputs = self.inputs(x, shown, columns)
        features = join_columns([self.hints(normals, columns), self.lowered(shown), inputs])
        log_odds = x[..., :0] if normals is None or normals.log_odds is None else normals.log_odds
        quantised = quantised_columns(self.schema)
        copied = take_columns(x.where(shown, math.nan), quantised.sources)
        if in_order:
            later = rank[quantised.sources] > rank[quantised.copiers]
            copied = copied.masked_fill(constant(later, x), math.nan)
        units = self.output_units(normals, columns)
        shifts = self.shifts(log_odds, self.indicators)
        return Digest(features, self.with_label_terms(shifts, x, shown, order), units, copied)

    def outputs(
        self, features: Tensor, log_odds: Tensor, in_order: bool, dropout: Dropout | None = None
    ) -> Tensor:
        """Those (..., M, O) of every network, from a digest (..., m, F) for 1 or M members."""
        wiring = self.wiring
        sources = wiring.earlier(self.schema.rank) if in_order else wiring.features
        rows = self._row_axis(features)
        hidden = self._hidden(rows, features, sources, slice(None), dropout)
        # Columns have different numbers of outputs, so those go in blocks.
        blocks = constant(wiring.blocks.ravel(), hidden)
        weight = self.output_weight.index_select(-2, blocks).unflatten(-2, wiring.blocks.shape)
        bias = self.output_bias.index_select(-1, blocks).unflatten(-1, wiring.blocks.shape)
        outputs = rows.affine(hidden, weight.mT, bias, wiring.block_columns).flatten(-3, -2)
        outputs = rows.first(outputs.index_select(-2, constant(wiring.unblock, hidden)))
        return shifted_logits(self.schema, outputs, log_odds, self.shifted_labels)

    def outputs_of(self, features: Tensor, sources: np.ndarray, column: int) -> Tensor:
        """One column's outputs (..., M, O), from its features (..., m, F)."""
        columns = self.columns(column)
        rows = self._row_axis(features)
        hidden = self._hidden(rows, features, sources, columns.cells)
        weight = self.output_weight[..., None, columns.outputs, :].mT
        bias = self.output_bias[..., None, columns.outputs]
        return rows.first(rows.affine(hidden, weight, bias).squeeze(-3))

    def mean_hidden(self, features: Tensor) -> Tensor:
        """The last hidden layer (..., H) from features (..., 1, F), averaged over the networks."""
        rows = self._row_axis(features)
        hidden = self._hidden(rows, features, self.wiring.features, slice(None))
        return rows.first(hidden.mean([-4, -3]))

    def by_member(self, rows: Tensor) -> Self:
        """The batch (n,) in which each member is at its own ``rows`` (n, M) of this batch."""
        new = copy.copy(self)
        members = torch.arange(rows.shape[-1], device=rows.device)
        for name, dims in self.weight_dims.items():
            if (weight := getattr(self, name)).shape[:-dims].numel() > 1:
                setattr(new, name, weight[rows, members])
        return new

    def normals(self, x: Tensor, shown: Tensor, rank: np.ndarray | None = None) -> Normals | None:
        if not len(self.linked):
            return None
        return self.with_number_terms(self.gaussian.normals(x, shown, rank), x, shown, rank)

    def with_number_terms(
        self,
        normals: Normals,
        x: Tensor,
        shown: Tensor,
        rank: np.ndarray | None,
        column: int | None = None,
    ) -> Normals:
        """The Gaussian's predictions (..., G), or those of one column, moved by their terms."""
        columns = self.linked if column is None else np.array([column])
        if (terms := self._terms_of(columns)) is None:
            return normals
        slots = (terms.table.target[0][:, None] == columns).argmax(-1)
        z, active = self._standardised(x, shown), terms.active(shown, rank)
        mean, deviation = terms.moved(normals.mean, normals.deviation, slots, z, active)
        return normals._replace(mean=mean, deviation=deviation)

    def with_label_terms(
        self,
        shifts: Tensor,
        x: Tensor,
        shown: Tensor,
        rank: np.ndarray | None,
        column: int | None = None,
    ) -> Tensor:
        """The Gaussian's ``shifts`` (..., J) and then the terms', of all the labels or of one."""
        columns = np.flatnonzero(~self.schema.scaled) if column is None else np.array([column])
        if (terms := self._terms_of(columns)) is None:
            return shifts
        values = terms.values(self._standardised(x, shown)).where(terms.active(shown, rank), 0)
        return join_columns([shifts, self.lowered(values)])

    @property
    def shifted_labels(self) -> np.ndarray:
        """The column and the code (2, J) of each of a digest's ``log_odds``."""
        target = self.term_table.target
        return np.hstack([self.indicators, target[:, target[1] >= 0]])

    @property
    def gaussian(self) -> RowGaussian:
        own: FullGaussian | FactorGaussian
        if self.gaussian_tril is not None:
            own = FullGaussian(self.gaussian_loc, self.gaussian_tril)
        else:
            assert self.gaussian_loadings is not None and self.gaussian_noise is not None
            own = FactorGaussian(self.gaussian_loc, self.gaussian_loadings, self.gaussian_noise)
        return RowGaussian(own, self.own_units(self.columns()), self.linked, self.indicators)

    def binned(self, z: Tensor, columns: Selection) -> list[Tensor]:
        numeric = np.flatnonzero(columns.schema.scaled)
        knots = self.knots[columns.cells][constant(numeric, z)].T  # (bins + 1, G)
        knots = knots.reshape(*knots.shape, *[1] * (z.dim() - 1))
        beyond = self.lowered(take_columns(z, numeric).movedim(-1, 0) - knots[:-1])
        return [(beyond / self.lowered(knots.diff(dim=0))).clamp(0, 1).flatten(0, 1).movedim(0, -1)]

    @property
    def width(self) -> int:
        members, outputs, hidden = self.output_weight.shape[-3:]
        return max(members * len(self.schema) * hidden, members * outputs, self.column_width)

    @property
    def column_width(self) -> int:
        members, _, hidden = self.output_weight.shape[-3:]
        outputs = int(np.diff(self.schema.output_start).max())
        solve = self.gaussian.gaussian[1].numel()
        return max(members * max(hidden, outputs), len(self.schema) + len(self.input_loc), solve)

    def hints(self, normals: Normals | None, columns: Selection) -> Tensor:
        """The Gaussian's means and then log-deviations (..., 2S) of some columns; 0 for a label."""
        numeric = np.tile(columns.schema.scaled, 2)
        if normals is None:
            return self.lowered(self.like.new_zeros(len(numeric)))
        hints = softened(self.lowered(join_columns([normals.mean, normals.deviation.log()])))
        return hints if numeric.all() else hints.where(constant(numeric, hints), 0)

    def shifts(self, log_odds: Tensor, indicators: np.ndarray) -> Tensor:
        """The share of the log-odds (..., J) of some indicators (2, J) that counts."""
        if not indicators.size:
            return self.lowered(log_odds)
        shares = take_columns(self.shifted, indicators[0])
        return self.lowered(bounded_log_odds(columnar(log_odds), indicators) * shares)

    def weights_batch(self) -> torch.Size:
        """The batch shape without that of any evidence."""
        shapes = (getattr(self, name).shape[:-dims] for name, dims in self.weight_dims.items())
        return checks.broadcast("the parameters", *shapes)

    def _terms_of(self, columns: np.ndarray) -> Terms | None:
        own = np.isin(self.term_table.target[0], columns)
        if self.term_weights is None or not own.any():
            return None
        return Terms(self.term_table, self.term_weights).only(own)

    def _standardised(self, x: Tensor, shown: Tensor) -> Tensor:
        units = self.own_units(self.columns())
        return units.standardize(columnar(x.where(shown, units.loc)))

    def _row_axis(self, features: Tensor) -> RowAxis:
        matrices = [name for name in self.weight_dims if name.endswith("weight")]
        flat = all(getattr(self, name).dim() == self.weight_dims[name] for name in matrices)
        batch = checks.broadcast("rows and parameters", features.shape[:-2], self.weights_batch())
        return RowAxis(batch, flat)

    def _hidden(
        self,
        rows: RowAxis,
        features: Tensor,
        sources: np.ndarray,
        networks: slice,
        dropout: Dropout | None = None,
    ) -> Tensor:
        """The last hidden layer (M, B, H, N) of B networks, from features (..., m, F)."""
        weight = self.input_weight[..., networks, :, :]
        bias = self.hidden_bias[..., networks, :]
        return self.layers(
            rows.gathered_affine(rows.last(features, 2), sources, weight, bias),
            -2,
            rows.affine,
            self.gate_weight[..., networks, :, :, :],
            self.gate_bias[..., networks, :, :],
            self.merge_weight[..., networks, :, :, :],
            dropout=dropout,
        )
