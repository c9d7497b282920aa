"""The backward pass, which recomputes the hidden units.

An *event* is an input that changes a row's state. A first pass over the events keeps the state at
the start of each block. Then, from the last block, the events are replayed onto a tape that is
read in reverse. Subtracting them instead would let one huge input corrupt every earlier state.
"""

from typing import Any, NamedTuple

import numpy as np

from .common import Array, U, activate, cycle, helper, kernel, scratch, share, through
from .simd import add, get, lanes, load, prefetch, put, total, zeros

TILE, GROUP = 128, 32  # rows
BLOCK_OUTPUTS, MIN_BLOCK = 64, 4
AHEAD = 4  # how far weights are prefetched: their rows lie too far apart for the processor to guess

# Each event's tile row, slot and value; and stop[q, k], where those of group q at position k begin.
Events = tuple[Array, Array, Array, Array]


class Gradients(NamedTuple):
    """Partial sums, one for each task that shares out the rows or, for the last, the units."""

    W: Array  # (row tasks, I, H)
    c: Array  # (row tasks, B, H)
    V: Array  # (row tasks, O, H)
    values: Array  # (unit tasks, N, D), with N = 0 if they are not wanted


@kernel
def backward(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Given ``Known`` rows and their outputs' ``grad`` (N, O), add up the ``Gradients``.

    Hidden units do not interact, so tasks share them out, a vector at a time, and need no
    gradient of their own; only spare tasks share out the rows.
    """
    order, output_start, slots, values, W, c, V, relu, grad, dW, dc, dV, dvalues = args
    row_task, unit_task = task % len(dW), task // len(dW)
    low, high = share(len(values), GROUP, row_task, len(dW))
    units = share(W.shape[1], lanes(W), unit_task, tasks // len(dW))
    dW, dc, dV, dvalues = dW[row_task], dc[row_task], dV[row_task], dvalues[unit_task]

    D, block = len(order), max(BLOCK_OUTPUTS * len(order) // len(V), MIN_BLOCK)
    blocks, size = -(-D // block), min(TILE, high - low) * D + 1
    stop = np.empty((TILE // GROUP, D + 1), np.int64)
    events = np.empty(size, np.uint8), np.empty(size, np.uint32), np.empty(size, W.dtype), stop
    g = np.empty((TILE // GROUP, len(V), GROUP), W.dtype)
    states, tape = scratch((blocks + 1) * TILE, W), scratch(block * GROUP, W)
    h, dh, da = scratch(TILE, W), scratch(TILE, W), scratch(TILE, W)

    for first in range(low, high, TILE):
        rows = min(TILE, high - first)
        groups = -(-rows // GROUP)
        list_events(events, order, slots, values, first, rows, dvalues.size > 0)
        for q in range(groups):
            for o in range(len(V)):
                for r in range(min(GROUP, rows - q * GROUP)):
                    g[U(q), U(o), U(r)] = grad[U(first + q * GROUP + r), U(o)]

        for unit in range(units[0], units[1], lanes(W)):
            for r in range(rows):
                put(states, r, load(c, cycle(c, first + r), unit))
            checkpoint(states, rows, block, events, W, unit)
            for r in range(rows):
                put(h, r, activate(get(states, blocks * TILE + r), relu))
                put(dh, r, zeros(W))
                put(da, r, zeros(W))

            for b in range(blocks - 1, -1, -1):
                start, end = b * block, min((b + 1) * block, D)
                for q in range(groups):
                    origin, count = stop[q, start], min(GROUP, rows - q * GROUP)
                    replay(tape, states, b, origin, stop[q, end], events, W, unit, relu)
                    for k in range(end - 1, start - 1, -1):
                        if q == 0:
                            ahead = order[U(max(k - AHEAD, 0))]
                            prefetch(V, output_start[U(ahead)], unit)
                            prefetch(dV, output_start[U(ahead)], unit)
                            prefetch(dW, slots[0, U(ahead)], unit)
                        column, span = order[U(k)], (stop[U(q), U(k)], stop[U(q), U(k + 1)])
                        undo(h, dh, da, dW, unit, tape, origin, span, events, relu)
                        for e in range(span[0], span[1] if dvalues.size else 0):
                            r, slot = events[0][U(e)], events[1][U(e)]
                            dvalues[first + r, column] += total(get(da, r) * load(W, slot, unit))
                        outputs = output_start[U(column)], output_start[U(column + 1)]
                        unemit(dh, dV, unit, outputs, g, q, count, h, V)

            for r in range(rows):
                delta = get(da, r) + through(get(dh, r), get(h, r), relu)
                add(dc, cycle(dc, first + r), unit, delta)


@helper
def list_events(
    events: Events, order: Array, slots: Array, values: Array, first: int, rows: int, zeros: bool
) -> None:
    """List a tile's events. Zeros count too where the values need their own gradient."""
    (row, slot, value, stop), end = events, 0
    for q in range(-(-rows // GROUP)):
        stop[q, 0] = end
        for k in range(len(order)):
            column = U(order[U(k)])
            for r in range(q * GROUP, min((q + 1) * GROUP, rows)):
                row[U(end)] = r
                end += zeros | (values[U(first + r), column] != 0)
            for e in range(stop[q, k], end):
                n = first + row[U(e)]
                slot[U(e)], value[U(e)] = slots[cycle(slots, n), column], values[U(n), column]
            stop[q, k + 1] = end


@helper
def checkpoint(states: Array, rows: int, block: int, events: Events, W: Array, unit: int) -> None:
    """Fill in each block's final state, at ``(b + 1) * TILE``, from the one before."""
    row, slot, value, stop = events
    D = stop.shape[1] - 1
    for b in range(-(-D // block)):
        for r in range(rows):
            put(states, (b + 1) * TILE + r, get(states, b * TILE + r))
        for q in range(-(-rows // GROUP)):
            for e in range(stop[q, b * block], stop[q, min((b + 1) * block, D)]):
                at = (b + 1) * TILE + row[U(e)]
                put(states, at, get(states, at) + value[U(e)] * load(W, slot[U(e)], unit))


@helper
def replay(
    tape: Array,
    states: Array,
    b: int,
    origin: int,
    end: int,
    events: Events,
    W: Array,
    unit: int,
    relu: bool,
) -> None:
    """Write the hidden units that each event found onto the tape, using up checkpoint ``b``."""
    row, slot, value, _ = events
    for e in range(origin, end):
        at = b * TILE + row[U(e)]
        a = get(states, at)
        put(states, at, a + value[U(e)] * load(W, slot[U(e)], unit))
        put(tape, e - origin, activate(a, relu))


@helper
def undo(
    h: Array,
    dh: Array,
    da: Array,
    dW: Array,
    unit: int,
    tape: Array,
    origin: int,
    span: tuple[int, int],
    events: Events,
    relu: bool,
) -> None:
    """Step back over one position's events: settle ``dh`` into ``da`` and ``dW``, restore ``h``."""
    (row, slot, value, _), dw = events, zeros(dW)
    for e in range(span[0], span[1]):
        r = row[U(e)]
        delta = get(da, r) + through(get(dh, r), get(h, r), relu)
        put(da, r, delta)
        put(dh, r, zeros(dW))
        put(h, r, get(tape, e - origin))
        dw = dw + value[U(e)] * delta
        if e + 1 == span[1] or slot[U(e + 1)] != slot[U(e)]:
            add(dW, slot[U(e)], unit, dw)
            dw = zeros(dW)


@helper
def unemit(
    dh: Array,
    dV: Array,
    unit: int,
    outputs: tuple[int, int],
    g: Array,
    q: int,
    count: int,
    h: Array,
    V: Array,
) -> None:
    """Pass the gradients ``g[q]`` of one position's outputs back to ``dV`` and ``dh``."""
    (o, end), group = outputs, q * GROUP
    while o + 1 < end:  # in pairs, which halves the reads and writes of the hidden units
        for later in range(o + AHEAD, min(o + AHEAD + 2, end) if q == 0 else 0):
            prefetch(V, later, unit)
            prefetch(dV, later, unit)
        u, v, du, dv = load(V, o, unit), load(V, o + 1, unit), zeros(V), zeros(V)
        for r in range(count):
            gu, gv, hidden = g[U(q), U(o), U(r)], g[U(q), U(o + 1), U(r)], get(h, group + r)
            du, dv = du + gu * hidden, dv + gv * hidden
            put(dh, group + r, get(dh, group + r) + gu * u + gv * v)
        add(dV, o, unit, du)
        add(dV, o + 1, unit, dv)
        o += 2
    if o < end:
        v, dv = load(V, o, unit), zeros(V)
        for r in range(count):
            gv = g[U(q), U(o), U(r)]
            dv = dv + gv * get(h, group + r)
            put(dh, group + r, get(dh, group + r) + gv * v)
        add(dV, o, unit, dv)
