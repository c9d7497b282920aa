"""Training with ReLU units on binary columns, where there are too many ones to gain by skipping.

These kernels visit every cell, with a few states held in registers. The backward pass starts from
the final states and subtracts the inputs again. A huge weight would spoil the earlier states, so
it leaves the states that it arrives at for the caller to compare with the bias.

On rows that are half ones, a gradient by the sparse kernels takes 1.9 times as long.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .arrays import Array
from .compiler import Kernel, KernelTask
from .gradient import Gradients, Sums, through
from .language import Mutable, Value, backwards, ceiling, in_order, loop, minimum
from .records import ROWS, Hidden, KernelPlan, grouped
from .scoring import activated, write_biases
from .strips import strips, vectors_for

BLOCK = 32  # positions, whose weights and cells stay in the first-level cache

Span = tuple[Value, Value]  # where some positions start and stop


class SavedStates(NamedTuple):
    """What the backward pass needs."""

    cells: Any  # (G, D, ROWS)
    final: Any  # (N, H), the states after the last position


@Kernel
def forward(
    task: KernelTask,
    plan: KernelPlan,
    layer: Hidden,
    bias: Array,
    z: Array,
    out: Array,
    kept: SavedStates,
) -> None:
    """As ``scoring.forward``."""
    cells, final = grouped(kept.cells), kept.final
    out = grouped(out)
    groups = task.share(out.shape[0])
    write_biases(plan, bias, out, groups[0] * ROWS, minimum(groups[1] * ROWS, z.shape[0]))
    for group, first, count in _groups(groups, z):
        cells.part(group).clear()
        for position in loop(z.shape[1]):
            column = plan.columns[position]
            for r in loop(count):
                cells[group, position, r] = z[first + r, column]
    W, V = vectors_for(task, z, z.shape[1]), vectors_for(task, z, z.shape[1])
    states = task.scratch(z.dtype, W.shape[1], ROWS)  # here a vector holds several rows
    for units in strips(layer.W):
        units.gather(W, layer.W, plan.columns)
        units.gather(V, layer.V, plan.columns)
        for group, first, count in _groups(groups, z):
            states.clear()
            for r in loop(count):
                own = layer.c.serving(first + r)
                for k in loop(units.size):
                    states[k, r] = own[units.start + k]
            for start in loop(z.shape[1], step=BLOCK):
                span = start, minimum(start + BLOCK, z.shape[1])
                for unit in loop(units.size, step=4):
                    weights = W.moved(0, unit), V.moved(0, unit)
                    for r in loop(count, step=2 * z.lanes):
                        by_row = cells.part(group).moved(0, r), out.part(group).moved(0, r)
                        _advance(states.moved(unit, r), *weights, *by_row, span)
            for r in loop(count):
                for k in loop(units.size):
                    final[first + r, units.start + k] = states[k, r]


def _advance(states: Array, W: Array, V: Array, cells: Array, out: Array, span: Span) -> None:
    """Take the first four units of two registers of rows through some positions."""
    rows = 0, states.lanes
    tile = {(unit, r): Mutable(states.load((unit, r))) for unit in range(4) for r in rows}
    for position in loop(*span):
        sums = {r: out.load((position, r)) for r in rows}
        x = {r: cells.load((position, r)) for r in rows}
        for unit in range(4):
            for r in rows:
                sums[r] += activated(tile[unit, r], relu=True) * V[position, unit]
        in_order()
        for unit in range(4):
            for r in rows:
                tile[unit, r] += x[r] * W[position, unit]
        for r in rows:
            out[position, r] = sums[r]
    for at, state in tile.items():
        states[at] = state


@Kernel
def backward(
    task: KernelTask,
    plan: KernelPlan,
    layer: Hidden,
    kept: SavedStates,
    g: Array,
    gradients: Gradients,
    arrived: Array,
) -> None:
    """As ``gradient.backward``, and it fills in ``arrived`` (N, H)."""
    cells, final = grouped(kept.cells), kept.final
    g = grouped(g)
    sums = Sums(task, plan, layer, gradients)
    states = vectors_for(task, g, ROWS)
    positions = plan.columns.size
    for units, group, first, count in sums.visits():
        states.clear()
        for r in loop(count):
            states[r] = units.of(final.part(first + r))
        for block in backwards(0, ceiling(positions, BLOCK)):
            span = block * BLOCK, minimum((block + 1) * BLOCK, positions)
            for lane in loop(units.size, step=g.lanes):
                for r in loop(count, step=4):
                    by_row = cells.part(group).moved(0, r), g.part(group).moved(0, r)
                    _retreat(sums, states, *by_row, lane, r, span)
        for r in loop(count):
            arrived.store((first + r, units.start), states.load(r, units.lanes), units.size)


def _retreat(
    sums: Sums,
    states: Array,
    cells: Array,
    g: Array,
    lane: Value,
    r: Value,
    span: Span,
) -> None:
    """Take one register of units of four rows back through some positions."""
    tile = [Mutable(states.load((r + k, lane))) for k in range(4)]
    da = [Mutable(sums.da.load((r + k, lane))) for k in range(4)]
    for position in backwards(*span):
        at = position, lane
        w, dw = sums.W.load(at), sums.dW.load(at)
        for k in range(4):
            x = cells[position, k]
            dw += x * da[k]
            tile[k].set(tile[k] - x * w)
        sums.dW[at] = dw
        in_order()
        v, dv = sums.V.load(at), sums.dV.load(at)
        for k in range(4):
            passed = through(g[position, k], tile[k], relu=True)
            dv += passed * tile[k]
            da[k] += passed * v
        sums.dV[at] = dv
    for k in range(4):
        states[r + k, lane], sums.da[r + k, lane] = tile[k], da[k]


def _groups(groups: tuple[Value, Value], z: Array) -> Iterator[tuple[Value, Value, Value]]:
    for group in loop(*groups):
        yield group, group * ROWS, minimum(ROWS, z.shape[0] - group * ROWS)
