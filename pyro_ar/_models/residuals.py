"""A NADE that reads and predicts real columns as their residuals from lines through earlier ones.

Neighbouring pixels, or a start and an end time, differ by a small share of their spread. A network
that works in the columns' own units needs large weights that nearly cancel to see that share, and
descent finds them slowly. Whitening mends this (LeCun, Bottou, Orr and Müller, 1998). A triangular
one only moves each conditional by a function of the earlier cells, so the chain rule still holds.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._scan.backend import Drift
from .._tensors import linear, take, thinned
from .._variables import Schema, Units
from . import start
from .nade_chain import NADEChain

MAX_CELLS = 2**24  # that the lines are fitted to
JITTER = 1e-12  # a variance, with which copies and one-hot inputs have a Cholesky factor
LEAST_SPREAD = 1e4  # rounding errors, so that the floor on a component's scale stays above them
LEAST_GAIN = 0.05  # nats, for which a line is worth its time


class Lines(NamedTuple):
    """A line for each of D columns, in standardised units. It is 0 where the column has none."""

    intercept: Tensor  # (D,)
    slopes: Tensor  # (D, C + I), on the context and on the earlier columns' inputs
    spread: Tensor  # (D,), of the residuals, and 1 without a line

    def residuals(self, z: Tensor, sources: Tensor) -> Tensor:
        """Those of standardised rows (N, D), in their own units, given ``sources`` (N, C + I)."""
        left = (z - self.intercept - _filled(sources) @ self.slopes.T) / self.spread
        return left.where(self.slopes.any(-1), z)

    def around(self, chain: NADEChain, context: Tensor | None = None) -> "ResidualChain":
        """The NADE of rows whose residuals follow ``chain``, given any standardised context."""
        on_context, on_inputs = self.slopes.tensor_split([-chain.schema.inputs], -1)
        intercept = self.intercept if context is None else self.intercept + context @ on_context.T
        return ResidualChain(
            **vars(chain), intercept=intercept, slopes=on_inputs, spread=self.spread
        )


@dataclass(eq=False)
class ResidualChain(NADEChain):
    """Each cell is standardised about its line, and in units of its column's residuals."""

    intercept: Tensor
    slopes: Tensor  # (..., D, I), which are 0 unless the input is earlier
    spread: Tensor

    event_dims: ClassVar = NADEChain.event_dims | {"intercept": 1, "slopes": 2, "spread": 1}

    def _units_in(self, x: Tensor) -> Units:
        units = self.units
        inputs = self.schema.encode(units.standardize(x)).nan_to_num()  # a sweep leaves later holes
        line = self.intercept + linear(inputs, self.slopes.mT)
        return Units(units.loc + units.scale * line, units.scale * self.spread, units.tails)

    def _units_of_sweep(self) -> tuple[Units, Drift | None]:
        units = self.units
        by_input = take(self.spread, self.schema.column_of_input)
        slopes = self.slopes.mT * by_input.unsqueeze(-1) * units.scale.unsqueeze(-2)
        drift = Drift(units.scale * self.intercept, slopes)
        return units._replace(scale=units.scale * self.spread), drift


def fit_lines(schema: Schema, units: Units, sources: Tensor) -> Lines | None:
    """The lines that help to predict ``Real`` columns, or None if there are none.

    Args:
        schema: That of the rows.
        units: Theirs. A column with tails gets no line, since those lie about its own centre.
        sources: (N, C + I), the contexts and the inputs, with NaN in each hole or outlier.
    """
    width = sources.shape[1]
    columns = schema.real
    if units.tails is not None:
        columns = columns[units.tails[:, 0].isinf().cpu().numpy()[columns]]
    if not len(columns):
        return None
    sources = thinned(sources, MAX_CELLS // width + 1)
    if len(sources) < start.ROWS_PER_REGRESSOR * width:
        return None
    rows = _filled(sources.cpu().double())
    rows = rows[~rows.isnan().any(-1)]
    features = width - schema.inputs
    order = np.concatenate([np.arange(features), features + schema.input_index(schema.order)])
    own = features + schema.input_start[columns]
    slopes = _clear_slopes(rows, order)[own]
    left = rows[:, own] - rows @ slopes.T

    rounding = torch.finfo(sources.dtype).eps * (1 + units.loc.abs() / units.scale).cpu()[columns]
    helps = _entropy(left, rounding) < _entropy(rows[:, own], rounding) - LEAST_GAIN
    if not helps.any():
        return None
    spread = left.std(0).maximum(LEAST_SPREAD * rounding).clamp(max=1)
    chosen = columns[helps.numpy()]
    blank = rows.new_zeros(len(schema))
    lines = Lines(blank, rows.new_zeros(len(schema), width), torch.ones_like(blank))
    lines.intercept[chosen] = left.mean(0)[helps]
    lines.slopes[chosen] = slopes[helps]
    lines.spread[chosen] = spread[helps]
    return Lines(*(tensor.to(sources) for tensor in lines))


def _filled(rows: Tensor) -> Tensor:
    """With the column's mean in each hole, unless there are ample rows without any."""
    holes = rows.isnan()
    if (~holes.any(-1)).sum() >= start.AMPLE_ROWS_PER_REGRESSOR * rows.shape[1]:
        return rows
    return rows.where(~holes, rows.nanmean(0).nan_to_num())


def _clear_slopes(rows: Tensor, order: np.ndarray) -> Tensor:
    """Each column's slopes (n, n) on those before it, as far as the rows (N, n) clearly show them.

    A row of the Cholesky factor holds a column's slopes on the earlier columns' residuals. Those
    are orthogonal, so each can be judged alone, by the extended BIC (Chen and Chen, 2008).
    """
    centred = rows[:, order] - rows.mean(0)[order]
    identity = torch.eye(len(order), dtype=rows.dtype, device=rows.device)
    factor = torch.linalg.cholesky(centred.T @ centred / len(rows) + JITTER * identity)
    noise = factor.diagonal()[:, None] / math.sqrt(len(rows))
    is_clear = factor.abs() > math.sqrt(math.log(len(rows) * len(order) ** 2)) * noise
    clear = (is_clear * factor).tril(-1)
    slopes = torch.linalg.solve_triangular(factor, clear, upper=False, left=False).tril(-1)
    return slopes[order.argsort()][:, order.argsort()]


def _entropy(rows: Tensor, resolution: Tensor) -> Tensor:
    """That (n,) of each column of rows (N, n), up to a constant, from spacings (Vasicek, 1976).

    A line always lowers the variance, but it raises the entropy where it blurs a column's own
    sharp features, such as an edge, a heap or separate modes.
    """
    ordered = thinned(rows, start.MAX_ROWS).sort(0).values
    gap = math.isqrt(len(ordered))
    return (ordered[gap:] - ordered[:-gap]).maximum(resolution).log().mean(0)
