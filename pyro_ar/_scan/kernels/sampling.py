"""The sequential pass, which draws each unknown cell before it goes on."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._variables.variable import BERNOULLI
from .arrays import Array, vectors
from .compiler import Kernel, KernelTask
from .draws import CellUnits, draw
from .language import DOUBLE, INDEX, Mutable, Value, loop, minimum, when, where
from .records import Hidden, KernelPlan
from .scoring import SET, TILE, Tile


class SweepRows(NamedTuple):
    """N rows, and what it takes to draw S positions of them, which have O outputs."""

    loc: Any  # (B, D)
    scale: Any  # (B, D)
    tails: Any  # (B, 2D), or (1, 0)
    slopes: Any  # (I, D), or (I, 0) without a drift
    offsets: Any  # (N, D) or (N, 0), which hold its intercepts and receive its other terms
    choice: Any  # (N, S)
    deviate: Any  # (N, S)
    x: Any  # (N, D), whose NaN cells are drawn
    out: Any  # (N, O), which holds the biases and receives the outputs

    def units(self, n: Value, column: Value) -> CellUnits:
        """A cell's, once the earlier cells have been read."""
        fixed = self.fixed_units(n, column)
        loc = Mutable(fixed.loc)
        with when(self.slopes.size > 0):
            loc += self.offsets[n, column].to(DOUBLE)
        return fixed._replace(loc=loc)

    def fixed_units(self, n: Value, column: Value) -> CellUnits:
        knee = Mutable(math.inf, DOUBLE)
        reach = Mutable(0, DOUBLE)
        with when(self.tails.size > 0):
            knee.set(self.tails.serving(n)[2 * column])
            reach.set(self.tails.serving(n)[2 * column + 1])
        loc = self.loc.serving(n)[column].to(DOUBLE)
        return CellUnits(loc, self.scale.serving(n)[column].to(DOUBLE), knee, reach)


@Kernel
def sweep(
    task: KernelTask,
    plan: KernelPlan,
    layer: Hidden,
    direct: Array,
    rows: SweepRows,
    start: Value,
    relu: bool,
    last_kind: int,
) -> None:
    """Draw ``SweepRows`` from position ``start`` on, with ``direct`` weights (I, O) or (I, 0).

    No code is written for the kinds of rule after ``last_kind``.
    """
    x, out = rows.x, rows.out
    start = start.to(INDEX)
    first_output = plan.output_start[start]
    only_binary = last_kind == BERNOULLI
    tile = Tile(task, plan, layer, relu, wide=not only_binary)

    def read(r: Value, n: Value, position: Value, later: Any) -> None:
        """Show a row one of its cells, for the outputs from ``later`` on."""
        column = plan.columns[position]

        def active(units_of: Any) -> Iterator[tuple[Value, Value]]:
            """The cell's input in some units, unless that is zero."""
            cell = Mutable(x[n, column])
            if not only_binary:
                with when(plan.scaled[position] > 0):
                    cell.set(units_of(n, column).standardize(cell.to(DOUBLE)))
            with when((cell != 0) | (plan.one_hot[position] > 0)):
                yield plan.active(position, cell)

        for slot, value in active(rows.units):
            tile.advance(r, slot, value)
            _add_direct(out.part(n), later, direct.part(plan.input_rows[slot]), value)
        if not only_binary:
            with when(rows.slopes.size > 0):
                for slot, value in active(rows.fixed_units):
                    slopes = rows.slopes.part(plan.input_rows[slot])
                    _add_direct(rows.offsets.part(n), 0, slopes, value)

    low, high = task.share(x.shape[0], SET)
    for first in loop(low, high, step=TILE):
        tile.reset(first, minimum(TILE, high - first))
        stop = start + rows.choice.shape[1]
        for position, r, count in tile.visits(0, stop, minimum(TILE, high - first), direct.size):
            n = first + r

            def add(output: Value, row: Any, vector: Value, n: Any = n, count: Any = count) -> None:
                for k in range(vector.type.count):
                    with when(row + k < count):
                        out[n + row + k, output - first_output] += vector[k]

            with when(position >= start):
                with when(tile.units > 0):
                    tile.emit(r, position, add)
                _draw_cells(plan, rows, position, start, n, count, last_kind)
            later = where(position >= start, plan.output_start[position + 1] - first_output, 0)
            for k in loop(count):
                read(r + k, n + k, position, later)


def _draw_cells(
    plan: KernelPlan,
    rows: SweepRows,
    position: Value,
    start: Value,
    first: Value,
    count: Value,
    last: int,
) -> None:
    column = plan.columns[position]
    own = plan.output_start[position] - plan.output_start[start]
    step = position - start
    rule = plan.rule(position)
    for n in loop(first, first + count):
        cell = rows.x[n, column]
        missing = cell != cell
        with when(rule.kind == BERNOULLI):  # without a branch on the outcome, which is a guess
            one = rows.out[n, own] + rows.deviate[n, step] > 0
            rows.x[n, column] = where(missing, where(one, 1.0, 0.0).to(cell.type), cell)
        if last != BERNOULLI:
            with when((rule.kind != BERNOULLI) & missing):
                noise = rows.choice[n, step].to(DOUBLE), rows.deviate[n, step].to(DOUBLE)
                outputs = rows.out.part(n).moved(own)
                rows.x[n, column] = draw(rule, outputs, *noise, rows.units(n, column), last)


def _add_direct(out: Array, later: Any, weights: Array, value: Value) -> None:
    """Add an input's direct terms to the outputs from ``later`` on."""
    lanes = 2 * out.lanes
    for output, valid in vectors(minimum(later, weights.size), weights.size, lanes):
        term = value * weights.load(output, lanes, valid)
        out.store(output, out.load(output, lanes, valid) + term, valid)
