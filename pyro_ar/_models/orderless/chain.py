"""The orderless network as a chain: one pass for each position, with any evidence shown first."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ... import _checks as checks
from ..._scan import runtime
from ..._tensors import take
from ..._variables import Conditional, Uniforms, Units, Variable
from ..._variables.conditional import Point
from ..._variables.row import Listed, Outputs
from ..._variables.units import UNSCALED
from ..chain import Swept
from .network import Network
from .pinned import Pinned

SEGMENT = 32  # positions whose activations are held at once for a gradient
KEPT_UNITS = 2**20  # hidden units, over all rows and positions, that are not worth recomputing
INTEGRATED_CELLS = 256  # at a time, since a mixture's mean may take thousands of nodes


class Picked(NamedTuple):
    """Some cells of one type among N rows."""

    rows: Tensor  # (n,)
    columns: Tensor  # (n,)
    variable: Variable
    outputs: Tensor  # (n, O)
    units: Units  # (n,)

    @property
    def conditional(self) -> Conditional:
        return self.variable.conditional(self.outputs, self.units)


@dataclass(eq=False)
class OrderlessChain(Network):
    """Each column given the earlier ones and the known cells of ``evidence`` (..., D).

    Every row takes its unknown cells in the schema's order, so the rows of a batch can know
    different cells and still step through the columns together.
    """

    evidence: Tensor | None = None

    event_dims: ClassVar = Network.event_dims | {"evidence": 1}

    def conditionals(self, x: Tensor) -> Listed:
        by_position = self._walk(x, 0, len(self.schema)).conditionals
        return Listed([by_position[position] for position in self.schema.rank.tolist()])

    def log_conditionals(self, x: Tensor) -> Tensor:
        size = len(self.schema)
        rows = math.prod(checks.broadcast("the value", x.shape[:-1], self.batch_shape()))
        large = runtime.can_recompute() and rows * size * self.hidden_bias.shape[-1] > KEPT_UNITS
        terms = []
        for start in range(0, size, SEGMENT):
            score = functools.partial(self._score, x, start, min(start + SEGMENT, size))
            terms.append(recomputed(score) if large else score())
        return take(_joined(terms), self.schema.rank)

    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        return self._walk(x, start, stop, uniforms)

    def hidden(self, x: Tensor) -> Tensor:
        """The hidden units (..., H) that predict the last variable of rows (..., D)."""
        return self.features(self.read(self._overruled(x), self._shown(len(self.schema) - 1)))

    def marginal(self, column: int) -> Outputs:
        """One column given the evidence alone, where it is unknown."""
        state = self.read(self.settle(self._blank), self._shown(0))
        return self.heads(self.features(state), state, self.columns(column))

    def means(self, blank: Tensor) -> Tensor:
        """The mean of each cell given the evidence alone, for NaN rows of the whole batch shape."""
        x = self.settle(blank)
        means = x.reshape(-1, x.shape[-1]).clone()
        ordered = torch.tensor([variable.ordered for variable in self.schema], device=x.device)
        predicted = self.predict(x, self._shown(0))
        for cells in picked_cells(predicted, x.isnan() & ordered, INTEGRATED_CELLS):
            means[cells.rows, cells.columns] = recomputed(functools.partial(_mean, cells))
        return means.reshape(x.shape)

    def pinned(self, free: Conditional, column: int) -> Conditional:
        """A column's conditional, with all its mass on the evidence where there is any."""
        return free if self.evidence is None else Pinned(self.evidence[..., column], free)

    def settle(self, known: Tensor) -> Tensor:
        return known if self.evidence is None else self.evidence.where(known.isnan(), known)

    def refuse_nan(self) -> None:
        weights = self.map(lambda tensor, _: tensor)
        weights.evidence = None
        Network.refuse_nan(weights)

    @property
    def typical(self) -> Tensor:
        return self.units.loc

    @property
    def width(self) -> int:
        return max(self.schema.outputs, 4 * self.hidden_bias.shape[-1], 4 * len(self.linked) ** 2)

    @property
    def cost(self) -> int:
        layers = self.gate_weight.shape[-3:].numel() + self.merge_weight.shape[-3:].numel()
        return super().cost + len(self.schema) * layers

    def _score(self, x: Tensor, start: int, stop: int) -> Tensor:
        cells = take(x, self.schema.order[start:stop])
        return self._walk(x, start, stop).conditionals.log_prob(cells)

    def _walk(self, x: Tensor, start: int, stop: int, uniforms: Uniforms | None = None) -> Swept:
        """The conditionals of some positions. With ``uniforms``, NaN cells are drawn on the way."""
        fixed = self._fixed()
        indices = torch.arange(len(self.schema), device=x.device)
        seen = self._overruled(x)
        shown = self._shown(start)
        state = self.read(seen, shown)
        conditionals: list[Conditional] = []
        for step, column in enumerate(self.schema.order[start:stop].tolist()):
            if column in fixed:
                conditionals.append(Point(self.settle(self._blank)[..., column]))
                continue
            free = self.heads(self.features(state), state, self.columns(column))[0]
            conditionals.append(self.pinned(free, column))
            if uniforms is not None:
                drawn = free.draw(uniforms.at(step)).unsqueeze(-1)
                seen = drawn.where((indices == column) & seen[..., column, None].isnan(), seen)
            if start + step + 1 < stop:
                new = ~shown[..., column]
                shown = shown | (indices == column)
                state = self.read_also(state, seen, shown, new, column)
        if uniforms is not None:
            passed = torch.as_tensor(self.schema.rank < stop, device=x.device)
            x = seen.where(passed & x.isnan(), x)
        return Swept(x, Listed(conditionals))

    def _shown(self, position: int) -> Tensor:
        """The cells (..., D) that the conditional at a position may read."""
        earlier = torch.as_tensor(self.schema.rank < position, device=self.like.device)
        return earlier if self.evidence is None else earlier | ~self.evidence.isnan()

    def _overruled(self, x: Tensor) -> Tensor:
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


def picked_cells(predicted: Outputs, cells: Tensor, limit: int | None = None) -> Iterator[Picked]:
    """The conditionals of some ``cells`` (..., D), which have the whole batch shape.

    They come type by type, with at most ``limit`` scaled ones at a time. Rows are counted flat.
    """
    schema = predicted.schema
    shape = cells.shape
    outputs = predicted.outputs.expand(*shape[:-1], -1).reshape(-1, schema.outputs)
    starts = torch.as_tensor(schema.output_start, device=cells.device)
    for variable, group in schema.groups.items():
        found = schema.cells(cells, variable).reshape(-1, len(group)).nonzero()
        own = torch.arange(variable.outputs, device=cells.device)
        size = limit if limit and variable.scaled else max(len(found), 1)
        for part in found.split(size) if len(found) else ():
            rows = part[:, 0]
            columns = torch.as_tensor(group, device=cells.device)[part[:, 1]]
            units = _at(predicted.units, shape, rows, columns) if variable.scaled else UNSCALED
            values = outputs[rows[:, None], starts[columns, None] + own]
            yield Picked(rows, columns, variable, values, units)


def recomputed(function: Callable[[], Tensor]) -> Tensor:
    """Call a function without keeping its activations, which a gradient then computes again."""
    if not (torch.is_grad_enabled() and runtime.can_recompute()):
        return function()
    return checkpoint(function, use_reentrant=False, preserve_rng_state=False)


def _at(units: Units, shape: torch.Size, rows: Tensor, columns: Tensor) -> Units:
    loc = units.loc.expand(shape).reshape(-1, shape[-1])[rows, columns]
    scale = units.scale.expand(shape).reshape(-1, shape[-1])[rows, columns]
    if units.tails is None:
        return Units(loc, scale)
    return Units(loc, scale, units.tails.expand(*shape, 2).reshape(-1, shape[-1], 2)[rows, columns])


def _mean(cells: Picked) -> Tensor:
    return cells.conditional.moments()[0]


def _joined(terms: list[Tensor]) -> Tensor:
    """Concatenate along the last dimension, and broadcast the others."""
    shape = torch.broadcast_tensors(*(term[..., :1] for term in terms))[0].shape[:-1]
    return torch.cat([term.expand(*shape, -1) for term in terms], -1)
