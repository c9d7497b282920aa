"""An orderless network as a chain: one pass for each position, with any evidence shown first."""

import functools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ... import _checks as checks
from ..._chunks import chunk_size
from ..._scan import runtime
from ..._tensors import constant, joined, mapped, take
from ..._variables import Conditional, Noise, Region, Uniforms
from ..._variables.columnar import columnar, join_columns, take_rows
from ..._variables.conditional import Point
from ..._variables.mixture import NODES
from ..._variables.row import Conditionals, Listed
from ..any_order import Drawer
from ..chain import Swept
from .network import OrderlessNetwork
from .predicted import Picked, Predicted

SEGMENT = 32  # positions whose activations are held at once for a gradient
KEPT_UNITS = 2**20  # hidden units, over all rows and positions, that are not worth recomputing


class OrderlessChain(OrderlessNetwork):
    """Each column given the earlier ones and the known cells of ``evidence`` (..., D).

    Every row takes its unknown cells in the schema's order, so the rows of a batch can know
    different cells and still step through the columns together. A subclass says what its network
    keeps of the cells that it has been shown, and how it predicts a column from that state.
    """

    @abstractmethod
    def read(self, x: Tensor, shown: Tensor) -> Any:
        """The state after some cells (..., D) of rows (..., D) are shown. Others may be NaN."""

    @abstractmethod
    def read_also(self, state: Any, cell: Tensor, new: Tensor, column: int) -> Any:
        """The state once a column's cells (...) are shown in the ``new`` rows (...) too."""

    @abstractmethod
    def one(self, state: Any, column: int) -> Predicted:
        """One hidden column's conditional."""

    @abstractmethod
    def hidden(self, x: Tensor) -> Tensor:
        """Features (..., H) of rows (..., D)."""

    def read_before(self, x: Tensor, position: int) -> Any:
        """``read`` the cells that the conditional at a position may see."""
        if not position and self.evidence is not None:  # whose batch may be far smaller
            x = self.evidence
        return self.read(x, self.shown_at(position))

    def draw(self, state: Any, column: int, uniforms: Uniforms) -> Tensor:
        """One hidden column's cells (...)."""
        return self.one(state, column)[0].draw(uniforms)

    def one_in(self, state: Any, column: int, rows: Tensor, member: Tensor) -> Conditional:
        """``one`` in some rows (n,) of a batch (P, N). It may be that of one ``member`` (P, n)."""
        whole = self.one(state, column)
        select = functools.partial(of_rows, rows)
        outputs = select(whole.outputs.flatten(-2)).unflatten(-1, whole.outputs.shape[-2:])
        return Predicted(whole.schema, outputs, whole.units.map(select), select(whole.copied))[0]

    def predict(self, x: Tensor, shown: Tensor, column: int) -> Conditional:
        return self.one(self.read(x, shown), column)[0]

    def predictions(self, x: Tensor) -> Callable[[int, Tensor], Conditional]:
        known = ~x.isnan()
        state = self.read(x, known[:1] if (known == known[:1]).all() else known)

        def predict(column: int, rows: Tensor) -> Conditional:
            if len(rows) == len(x):
                return self.one(state, column)[0]
            own = mapped(lambda part: take_rows(part, rows) if len(part) > 1 else part, state)
            return self.one(own, column)[0]

        return predict

    def complete(self, x: Tensor, noise: Noise) -> Tensor:
        return self._walk(x, 0, len(self.schema), self.schema.uniforms(x, noise), kept=False).rows

    def complete_by(self, x: Tensor, draw: Drawer, members: Tensor) -> Tensor:
        holes = x[0].isnan()
        shown = ~holes[:1] if (holes == holes[:1]).all() else ~holes
        state = self.read(x[0] if x.stride(0) == 0 else x, shown)  # copies are read once
        x = x.clone()
        for column in self.schema.order.tolist():
            if len(rows := holes[:, column].nonzero()[:, 0]):
                conditional = self.one_in(state, column, rows, members[:, rows, column])
                x[:, rows, column] = draw(x, column, rows, conditional)
                state = self.read_also(state, x[..., column].clone(), ~shown[:, column], column)
        return x

    def conditionals(self, x: Tensor) -> Conditionals:
        by_position = self._walk(x, 0, len(self.schema)).conditionals
        return Listed([by_position[position] for position in self.schema.rank.tolist()])

    def log_conditionals(self, x: Tensor) -> Tensor:
        size = len(self.schema)
        rows = math.prod(checks.broadcast("the value", x.shape[:-1], self.batch_shape()))
        units = self.output_weight.shape[-3] * self.output_weight.shape[-1]
        large = runtime.can_recompute() and rows * size * units > KEPT_UNITS
        terms = []
        for start in range(0, size, SEGMENT):
            score = functools.partial(self._score, x, start, min(start + SEGMENT, size))
            terms.append(recomputed(score) if large else score())
        return take(joined(terms), self.schema.rank)

    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        return self._walk(x, start, stop, uniforms)

    def marginal(self, column: int) -> Predicted:
        """One column given the evidence alone, where it is unknown."""
        return self.one(self.read(self.settle(self._blank), self.shown_at(0)), column)

    def means(self, blank: Tensor) -> Tensor:
        """The mean of each cell given the evidence alone, for NaN rows of the whole batch shape."""
        x = self.settle(blank)
        means = x.reshape(-1, x.shape[-1]).clone()
        ordered = constant([variable.ordered for variable in self.schema], x)
        predicted = self.predict_all(x, self.shown_at(0))
        limit = chunk_size(
            NODES * predicted.outputs.shape[-2] * max(v.outputs for v in self.schema)
        )
        for cells in predicted.picked(x.isnan() & ordered, limit):
            means[cells.rows, cells.columns] = recomputed(functools.partial(_mean, cells))
        return means.reshape(x.shape)

    def pinned(self, free: Conditional, column: int) -> Conditional:
        """A column's conditional, with all its mass on the evidence where there is any."""
        return free if self.evidence is None else Pinned(self.evidence[..., column], free)

    def refuse_nan(self) -> None:
        weights = self.map(lambda tensor, _: tensor)
        weights.evidence = None
        OrderlessNetwork.refuse_nan(weights)

    def _score(self, x: Tensor, start: int, stop: int) -> Tensor:
        cells = take(x, self.schema.order[start:stop])
        return self._walk(x, start, stop).conditionals.log_prob(cells)

    def _walk(
        self, x: Tensor, start: int, stop: int, uniforms: Uniforms | None = None, kept: bool = True
    ) -> Swept:
        """Pass some positions. With ``uniforms``, NaN cells are drawn on the way.

        Unless the conditionals are to be ``kept``, the result lists none.
        """
        fixed = self._fixed()
        seen = self.overruled(x)
        cells = list(columnar(seen).unbind(-1))
        hidden = ~self.shown_at(start)
        state = self.read_before(seen, start)
        conditionals: list[Conditional] = []
        for step, column in enumerate(self.schema.order[start:stop].tolist()):
            if column in fixed:
                conditionals += [Point(self.settle(self._blank)[..., column])] * kept
                continue
            if kept:
                free = self.one(state, column)[0]
                conditionals.append(self.pinned(free, column))
            if uniforms is not None:
                noise = uniforms.at(step)
                drawn = free.draw(noise) if kept else self.draw(state, column, noise)
                cells[column] = drawn.where(cells[column].isnan(), cells[column])
            if start + step + 1 < stop:
                state = self.read_also(state, cells[column], hidden[..., column], column)
        if uniforms is not None:
            passed = constant(self.schema.rank < stop, x)
            x = join_columns([cell[..., None] for cell in cells]).where(passed & x.isnan(), x)
        return Swept(x, Listed(conditionals))

    def shown_at(self, position: int) -> Tensor:
        """The cells (..., D) that the conditional at a position may read."""
        earlier = constant(self.schema.rank < position, self.like)
        return earlier if self.evidence is None else earlier | ~self.evidence.isnan()

    def overruled(self, x: Tensor) -> Tensor:
        """Rows with the evidence in place of their own cells."""
        return x if self.evidence is None else x.where(self.evidence.isnan(), self.evidence)

    def _fixed(self) -> set[int]:
        """The columns that every row knows, and which therefore need no pass."""
        if self.evidence is None or runtime.is_transformed():
            return set()
        unknown = self.evidence.isnan().reshape(-1, len(self.schema)).any(0)
        return {column for column, needed in enumerate(unknown.tolist()) if not needed}

    @property
    def _blank(self) -> Tensor:
        return self.like.new_full((len(self.schema),), math.nan)


class Pinned(Conditional):
    """All the mass on ``value`` (...), and the conditional ``free`` where that is NaN."""

    def __init__(self, value: Tensor, free: Conditional) -> None:
        self.unknown = value.isnan()
        self.point = Point(value.nan_to_num())
        self.free = free

    @property
    def like(self) -> Tensor:
        return torch.broadcast_tensors(self.free.like, self.point.like)[0]

    def log_prob(self, x: Tensor) -> Tensor:
        return self.free.log_prob(x).where(self.unknown, self.point.log_prob(x))

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        free = self.free.log_mass_between(low, high)
        return free.where(self.unknown, self.point.log_mass_between(low, high))

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.free.moments()
        return mean.where(self.unknown, self.point.value), variance.where(self.unknown, 0)

    def icdf(self, q: Tensor) -> Tensor:
        return self.free.icdf(q).where(self.unknown, self.point.value)

    def ends(self) -> tuple[Tensor, Tensor] | None:
        if (free := self.free.ends()) is None:
            return None
        low, high = (end.where(self.unknown, self.point.value) for end in free)
        return low, high

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        return self.free.draw(uniforms, region).where(self.unknown, self.point.value)


def of_rows(rows: Tensor, x: Tensor) -> Tensor:
    """Some rows (n,) of a tensor (..., N, K), unless it is the same for all."""
    if x.dim() < 2 or x.shape[-2] == 1:
        return x
    by_column = x.movedim(-1, 0)
    return by_column.gather(-1, rows.expand(*by_column.shape[:-1], -1)).movedim(0, -1)


def recomputed(function: Callable[[], Tensor]) -> Tensor:
    """Call a function without keeping its activations, which a gradient then computes again."""
    if not (torch.is_grad_enabled() and runtime.can_recompute()):
        return function()
    return checkpoint(function, use_reentrant=False, preserve_rng_state=False)


def _mean(cells: Picked) -> Tensor:
    return cells.conditional.moments()[0]
