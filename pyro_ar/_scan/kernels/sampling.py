"""The sequential pass, which draws each unknown cell before it goes on."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._variables.variable import BERNOULLI
from .common import Array, U, cycle, helper, kernel, scratch, share
from .draws import CellUnits, draw, standardize
from .scoring import GROUP, TILE, absorb, advance, block_size, emit, refresh, reset, vectors
from .simd import add, lanes, load


class Plan(NamedTuple):
    """A pass over the positions of ``order``, of which the last S are drawn and have O outputs."""

    order: Array
    input_start: Array  # (D + 1,)
    one_hot: Array  # (D,)
    output_start: Array  # (S + 1,)
    output_rows: Array  # (O,), each output's row of V
    rules: Array  # (S, 6)


class Network(NamedTuple):
    W: Array  # (I, H)
    c: Array  # (B, H)
    V: Array  # (all outputs, H)
    direct: Array  # (I, O), or (I, 0)
    relu: bool


class Rows(NamedTuple):
    loc: Array  # (B, D)
    scale: Array  # (B, D)
    tails: Array  # (B, 2D), or (1, 0)
    choice: Array  # (N, S)
    deviate: Array  # (N, S)
    x: Array  # (N, D), whose NaN cells are drawn
    out: Array  # (N, O), which holds the biases and receives the outputs


@kernel
def sweep(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Follow a ``Plan`` with a ``Network`` over ``Rows``. Tasks share out the rows."""
    order, input_start, one_hot, output_start, output_rows, rules = args[:6]
    W, c, V, direct, relu = args[6:11]
    loc, scale, tails, choice, deviate, x, out = args[11:]
    cells = x, input_start, one_hot, loc, scale, tails
    skipped = len(order) - len(rules)
    block = block_size(x.shape[1], V.nbytes + direct.nbytes)
    state, hidden = scratch(TILE * vectors(W), W), scratch(TILE * vectors(W), W)
    low, high = share(len(x), GROUP, task, tasks)
    for first in range(low, high, TILE):
        rows = min(TILE, high - first)
        reset(state, rows, c, first)
        for r in range(rows):
            for k in range(skipped):
                slot, value = encode(first + r, order[U(k)], cells)
                if value != 0:
                    absorb(state, r, W, slot, value)
                    add_direct(out, first + r, 0, direct, slot, value)
        refresh(hidden, state, rows, W, relu)
        for start in range(0, len(rules), block):
            for group in range(0, rows, GROUP):
                n, count = first + group, min(GROUP, rows - group)
                for k in range(start, min(start + block, len(rules))):
                    column, binary = order[U(skipped + k)], rules[U(k), 0] == BERNOULLI
                    own, later = output_start[U(k)], output_start[U(k + 1)]
                    for o in range(own, later if vectors(W) else own):
                        emit(out, n, count, o, hidden, group, V, output_rows[U(o)])
                    for r in range(n, n + count):
                        cell = x[U(r), U(column)]
                        if binary:  # without a branch, which the processor could not predict
                            drawn = x.dtype.type(out[U(r), U(own)] + deviate[U(r), U(k)] > 0)
                            x[U(r), U(column)] = drawn if math.isnan(cell) else cell
                        elif math.isnan(cell):
                            noise = np.float64(choice[r, k]), np.float64(deviate[r, k])
                            units = units_of(r, column, loc, scale, tails)
                            x[r, column] = draw(rules[k], out[r, own:later], noise, units)
                    for r in range(count):
                        if not binary or x[U(n + r), U(column)] != 0:
                            slot, value = encode(n + r, column, cells)
                            advance(hidden, state, group + r, W, slot, value, relu)
                            add_direct(out, n + r, later, direct, slot, value)


@helper
def encode(n: int, column: int, cells: tuple[Array, ...]) -> tuple[int, float]:
    """A cell's one active input: its index, which is always in range, and its value."""
    x, input_start, one_hot, loc, scale, tails = cells
    slot, cell = input_start[U(column)], x[U(n), U(column)]
    if one_hot[U(column)]:
        code = int(cell) if 0 <= cell < input_start[U(column + 1)] - slot else 0
        return slot + code, x.dtype.type(1)
    if tails.size:
        return slot, x.dtype.type(standardize(cell, units_of(n, column, loc, scale, tails)))
    return slot, (cell - loc[cycle(loc, n), U(column)]) / scale[cycle(scale, n), U(column)]


@helper
def units_of(n: int, column: int, loc: Array, scale: Array, tails: Array) -> CellUnits:
    knee = math.inf
    reach = 0.0
    if tails.size:
        knee = tails[cycle(tails, n), U(2 * column)]
        reach = tails[cycle(tails, n), U(2 * column + 1)]
    own_loc = np.float64(loc[cycle(loc, n), U(column)])
    return own_loc, np.float64(scale[cycle(scale, n), U(column)]), knee, reach


@helper
def add_direct(out: Array, n: int, later: int, direct: Array, slot: int, value: float) -> None:
    """Add an input's direct terms to the outputs from ``later`` on. Earlier ones get zeros."""
    for o in range(later // lanes(out) * lanes(out), direct.shape[1], lanes(out)):
        add(out, n, o, value * load(direct, slot, o))
