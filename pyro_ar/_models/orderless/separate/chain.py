"""The separate networks: each column has a small one of its own, and all run as one batch.

No network reads its own column, so one pass predicts every cell from the others. With the later
columns masked too, one pass gives a row's conditionals in the chain's order.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...._tensors import constant, joined, take
from ...._variables.quantised.batched import quantised_columns
from ...._variables.row import Conditionals
from ..chain import OrderlessChain
from ..gaussians.factors import FactorGaussian
from ..gaussians.full import FullGaussian, Normals
from ..gaussians.indicators import MAX_LOG_ODDS, indicator_values, logit_signs
from ..network import Dropout, Selection, softened
from ..predicted import Predicted
from .wiring import Wiring


class SeparateState(NamedTuple):
    """What the networks have been shown."""

    inputs: dict[int, Tensor]  # of each column that any row may have shown
    normals: Normals | None  # the Gaussian's, if there is one
    cells: Tensor  # (..., D), with NaN where hidden


@dataclass(eq=False, kw_only=True)
class SeparateChain(OrderlessChain):
    """Column i starts from ``h_i = c_i + W_i f_i``, for the features that ``Wiring`` gives it.

    A number also enters through piecewise-linear bins (Gorishniy, Rubachev and Babenko, 2022), in
    which a curve or a threshold is nearly linear.
    """

    wiring: Wiring
    indicators: np.ndarray  # (2, J), the columns and codes that follow the numbers in the Gaussian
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
        weight_dims
        | OrderlessChain.buffer_dims
        | {"knots": 2, "gaussian_tril": 2, "gaussian_loadings": 2, "gaussian_noise": 1}
    )

    def __post_init__(self) -> None:
        self.check_shared_shapes()
        size = len(self.schema)
        hidden = int(self.output_weight.shape[-1])
        depth, gates = map(int, self.merge_weight.shape[-3:-1])
        self.check_shapes(
            input_weight=(size, self.wiring.width, hidden),
            hidden_bias=(size, hidden),
            gate_weight=(size, depth, hidden, 2 * gates),
            gate_bias=(size, depth, 2 * gates),
            merge_weight=(size, depth, gates, hidden),
            gaussian_loc=(len(self._gaussian_columns),),
            knots=(size, self.bins + 1),
        )

    def conditionals(self, x: Tensor) -> Conditionals:
        if self.evidence is not None:
            return super().conditionals(x)
        return self.predict_in_order(x, self.shown_at(len(self.schema)))

    def log_conditionals(self, x: Tensor) -> Tensor:
        if self.evidence is not None:
            return super().log_conditionals(x)
        return self.conditionals(x).log_prob(x)

    def predict_all(self, x: Tensor, shown: Tensor, dropout: Dropout | None = None) -> Predicted:
        """The shown cells too, each given the others."""
        normals = self.normals(x, shown)
        outputs = self._outputs(self._hidden(self.features(x, shown, normals), dropout))
        return self.predicted(outputs, normals, x.where(shown, math.nan), self.columns())

    def predict_in_order(
        self, x: Tensor, shown: Tensor, dropout: Dropout | None = None
    ) -> Predicted:
        """Each shown cell's distribution given the shown cells before it."""
        rank = self.schema.rank
        normals = self.normals(x, shown, in_order=True)
        earlier = constant(self.wiring.earlier(rank), x)
        features = self.features(x, shown, normals).where(earlier, 0)
        outputs = self._outputs(self._hidden(features, dropout))
        predicted = self.predicted(outputs, normals, x.where(shown, math.nan), self.columns())
        later = rank[quantised_columns(self.schema).sources] > rank[self.wiring.output_columns]
        return predicted.without_copies(later)

    def hidden(self, x: Tensor) -> Tensor:
        """The last hidden layer given all the other cells, averaged over all the networks."""
        x = self.overruled(x)
        shown = self.shown_at(len(self.schema))
        return self._hidden(self.features(x, shown, self.normals(x, shown))).mean([-3, -2])

    def read(self, x: Tensor, shown: Tensor) -> SeparateState:
        columns = self.columns()
        inputs = self.inputs(x, shown, columns).split(columns.widths.tolist(), -1)
        return SeparateState(
            dict(enumerate(inputs)), self.normals(x, shown), x.where(shown, math.nan)
        )

    def read_before(self, x: Tensor, position: int) -> SeparateState:
        if position or self.evidence is not None:
            return super().read_before(x, position)
        nothing = self.shown_at(0)
        return SeparateState({}, self.normals(x, nothing), x.where(nothing, math.nan))

    def read_also(
        self, state: SeparateState, x: Tensor, shown: Tensor, new: Tensor, column: int
    ) -> SeparateState:
        own = self.inputs(x, new.unsqueeze(-1), self.columns(column))
        inputs = state.inputs | {column: own + state.inputs.get(column, 0)}
        normals = self.normals(x, shown) if column in self._gaussian_columns else state.normals
        return SeparateState(inputs, normals, x.where(shown, math.nan))

    def one(self, state: SeparateState, column: int) -> Predicted:
        read = self.wiring.read[column]
        mask = self.lowered((~take(state.cells, read).isnan()).to(self.like.dtype))
        hints = self._hints(state.normals, np.array([column]))
        present = np.isin(read, list(state.inputs))
        features = joined([hints, mask, *(state.inputs[other] for other in read[present].tolist())])
        weight = take(self.input_weight[..., column, :, :], self.wiring.used(column, present), -2)
        hidden = self.lowered(self.hidden_bias[..., column, :])
        hidden = hidden + self.product(features.unsqueeze(-2), weight)
        hidden = self.layers(
            hidden,
            self.gate_weight[..., column, :, :, :],
            self.gate_bias[..., column, :, :],
            self.merge_weight[..., column, :, :, :],
        )
        columns = self.columns(column)
        return self.predicted(self.outputs(hidden, columns), state.normals, state.cells, columns)

    def normals(self, x: Tensor, shown: Tensor, in_order: bool = False) -> Normals | None:
        """The Gaussian's, for each cell given the other shown ones, or only the earlier ones.

        The ``log_odds`` are what the numbers add to those given the labels, which by Bayes' rule is
        the numbers' likelihood ratio. This is the general location model (Olkin and Tate, 1961).
        """
        if not len(self.linked):
            return None
        z, shown = self.linked_cells(x, shown)
        rank = self.schema.rank[self._gaussian_columns]

        def given(gaussian: FullGaussian | FactorGaussian, cells: slice) -> Normals:
            if not in_order:
                return gaussian.given_others(z[..., cells], shown[..., cells])
            order = np.argsort(rank[cells], kind="stable")
            return gaussian.given_earlier(z[..., cells], shown[..., cells], order)

        gaussian = self.gaussian
        found = given(gaussian, slice(None))
        if not isinstance(gaussian, FullGaussian) or found.log_odds is None:
            return found
        labels = slice(len(self.linked), None)
        marginal = gaussian._replace(
            loc=gaussian.loc[..., labels], tril=gaussian.tril[..., labels, :]
        )
        return found._replace(
            log_odds=found.log_odds - cast(Tensor, given(marginal, labels).log_odds)
        )

    def linked_cells(self, x: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers, and then the indicators."""
        z = super().linked_cells(x, shown)[0]
        labels = indicator_values(x, self.indicators).where(take(shown, self.indicators[0]), 0)
        return joined([z, labels]), take(shown, self._gaussian_columns)

    @property
    def _gaussian_columns(self) -> np.ndarray:
        return np.append(self.linked, self.indicators[0])

    @property
    def gaussian(self) -> FullGaussian | FactorGaussian:
        if self.gaussian_tril is not None:
            columns = self.indicators[0]
            siblings = constant(columns[:, None] == columns, self.like)
            return FullGaussian(
                self.gaussian_loc, self.gaussian_tril, siblings if len(columns) else None
            )
        assert self.gaussian_loadings is not None and self.gaussian_noise is not None
        return FactorGaussian(self.gaussian_loc, self.gaussian_loadings, self.gaussian_noise)

    def predicted(
        self, outputs: Tensor, normals: Normals | None, cells: Tensor, columns: Selection
    ) -> Predicted:
        """The logits of a shifted label are measured from the Gaussian's discriminant."""
        signs = logit_signs(self.schema, self.indicators)[:, columns.outputs]
        if normals is not None and normals.log_odds is not None and signs.any():
            log_odds = self.lowered(normals.log_odds)
            labels = self.indicators[0]
            siblings = constant(labels[:, None] == labels, log_odds)
            best = log_odds.unsqueeze(-2).where(siblings, 0).amax(-1).relu()
            bounded = (log_odds - best).clamp(min=-MAX_LOG_ODDS) + best.clamp(max=MAX_LOG_ODDS)
            shifts = bounded * take(self.shifted, labels)
            outputs = outputs + (shifts.to(outputs.dtype) @ constant(signs, outputs)).unsqueeze(-2)
        return super().predicted(outputs, normals, cells, columns)

    def encode(self, columns: Selection, x: Tensor, z: Tensor) -> Tensor:
        encoded = super().encode(columns, x, z)
        scaled = np.flatnonzero(columns.schema.scaled)
        knots = take(self.knots[..., columns.cells, :], scaled, -2)
        bins = ((take(z, scaled).unsqueeze(-1) - knots[..., :-1]) / knots.diff()).clamp(0, 1)
        places = np.arange(columns.widths.sum())
        binned = (columns.widths.cumsum()[scaled, None] - self.bins + range(self.bins)).ravel()
        order = np.argsort(np.append(np.delete(places, binned), binned))
        return take(joined([encoded, bins.flatten(-2)]), order)

    @property
    def width(self) -> int:
        members, outputs, hidden = self.output_weight.shape[-3:]
        by_column = self.wiring.width + 2 * members * hidden
        solve = 4 * self.gaussian[1].shape[-2:].numel()
        return len(self.schema) * by_column + members * outputs + solve

    def _hints(self, normals: Normals | None, columns: np.ndarray) -> Tensor:
        """The Gaussian's means and then log-deviations (..., 2S) of some columns; 0 for a label."""
        if normals is None:
            return self.lowered(self.like.new_zeros(2 * len(columns)))
        slots = self.slots[columns]
        hints = joined([take(normals.mean, slots), take(normals.deviation, slots).log()])
        numeric = constant(np.tile(self.schema.scaled[columns], 2), hints)
        return softened(self.lowered(hints)).where(numeric, 0)

    def features(self, x: Tensor, shown: Tensor, normals: Normals | None) -> Tensor:
        """What each network reads (..., D, W)."""
        inputs = self.inputs(x, shown, self.columns())
        hints = self._hints(normals, np.arange(len(self.schema)))
        row = F.pad(joined([hints, shown.to(inputs.dtype), inputs]), (0, 1))
        return take(row, self.wiring.features.ravel()).unflatten(-1, self.wiring.features.shape)

    def _hidden(self, features: Tensor, dropout: Dropout | None = None) -> Tensor:
        """The last hidden layer (..., M, D, H)."""
        # All the members in one product for each column, from one copy of the largest weight.
        weight = self.input_weight.movedim(-4, -2)  # (..., D, W, M, H)
        weight = weight.to(features.dtype, memory_format=torch.contiguous_format)
        first = self.product(features, weight.flatten(-2)).unflatten(-1, weight.shape[-2:])
        weights = self.gate_weight, self.gate_bias, self.merge_weight
        return self.layers(
            first.transpose(-3, -2) + self.lowered(self.hidden_bias), *weights, dropout=dropout
        )

    def _outputs(self, hidden: Tensor) -> Tensor:
        """All the outputs (..., M, O). Columns have different numbers, so they go in blocks."""
        wiring = self.wiring
        weight = take(self.output_weight, wiring.blocks.ravel(), -2)
        weight = weight.unflatten(-2, wiring.blocks.shape)
        blocks = self.product(take(hidden, wiring.block_columns, -2), weight.mT)
        return self.lowered(self.output_bias) + take(blocks.flatten(-2), wiring.unblock)
