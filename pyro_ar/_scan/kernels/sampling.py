"""The sequential pass, which draws each unknown cell before it goes on."""

import math
from typing import Any

import numpy as np

from .common import Array, U, cycle, helper, kernel, scratch, share
from .scoring import GROUP, TILE, absorb, advance, block_size, emit, refresh, reset, vectors
from .simd import add, lanes, load

BINARY, NOMINAL, REAL, INTEGER = range(4)


@kernel
def sweep(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Draw the NaN cells of ``x`` (N, D) in the last ``len(rules)`` positions of ``order``.

    ``out`` holds those positions' biases, side by side, and receives their outputs. Output ``o``
    of it has the weights ``V[index[o]]`` and ``direct[:, o]``. Tasks share out the rows.
    """
    order, input_start, one_hot, output_start, index, rules = args[:6]
    W, c, V, direct, relu, loc, scale, uniform, deviate, x, out = args[6:]
    cells, skipped = (x, input_start, one_hot, loc, scale), len(order) - len(rules)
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
                    column, binary = order[U(skipped + k)], rules[U(k), 0] == BINARY
                    own, later = output_start[U(k)], output_start[U(k + 1)]
                    for o in range(own, later if vectors(W) else own):
                        emit(out, n, count, o, hidden, group, V, index[U(o)])
                    for r in range(n, n + count):
                        cell = x[U(r), U(column)]
                        if binary:  # without a branch, which the processor could not predict
                            drawn = x.dtype.type(out[U(r), U(own)] + deviate[U(r), U(k)] > 0)
                            x[U(r), U(column)] = drawn if math.isnan(cell) else cell
                        elif math.isnan(cell):
                            noise = uniform[r, k], deviate[r, k]
                            units = loc[cycle(loc, r), column], scale[cycle(scale, r), column]
                            x[r, column] = draw(rules[k], out, r, own, noise, units)
                    for r in range(count):
                        if not binary or x[U(n + r), U(column)] != 0:
                            slot, value = encode(n + r, column, cells)
                            advance(hidden, state, group + r, W, slot, value, relu)
                            add_direct(out, n + r, later, direct, slot, value)


@helper
def encode(n: int, column: int, cells: tuple[Array, ...]) -> tuple[int, float]:
    """A cell's one active input: its index, which is always in range, and its value."""
    x, input_start, one_hot, loc, scale = cells
    slot, cell = input_start[U(column)], x[U(n), U(column)]
    if one_hot[U(column)]:
        code = int(cell) if 0 <= cell < input_start[U(column + 1)] - slot else 0
        return slot + code, x.dtype.type(1)
    return slot, (cell - loc[cycle(loc, n), U(column)]) / scale[cycle(scale, n), U(column)]


@helper
def add_direct(out: Array, n: int, later: int, direct: Array, slot: int, value: float) -> None:
    """Add an input's direct terms to the outputs from ``later`` on. Earlier ones get zeros."""
    for o in range(later // lanes(out) * lanes(out), direct.shape[1], lanes(out)):
        add(out, n, o, value * load(direct, slot, o))


@helper
def pick(logits: Array, n: int, start: int, count: int, uniform: float) -> int:
    """Invert the CDF of a softmax."""
    top, mass = -math.inf, 0.0
    for k in range(count):
        top = max(top, logits[n, start + k])
    for k in range(count):
        mass += math.exp(np.float32(logits[n, start + k] - top))
    left = uniform * mass
    for k in range(count - 1):
        left -= math.exp(np.float32(logits[n, start + k] - top))
        if left < 0:
            return k
    return count - 1


@helper
def draw(
    rule: Array, out: Array, n: int, o: int, noise: tuple[float, ...], units: tuple[float, ...]
) -> float:
    """``Variable.draw`` on the outputs from ``out[n, o]`` on. Tests hold the two equal."""
    kind, logits, components, floor = rule[0], int(rule[1]), int(rule[2]), rule[3]
    (uniform, deviate), (loc, scale) = noise, units
    equal = min(int(uniform * components), components - 1)
    k = pick(out, n, o, logits, uniform) if logits else equal
    if kind == NOMINAL:
        return float(k)
    location, raw = out[n, o + logits + k], np.float64(out[n, o + logits + components + k])
    spread = max(raw, 0.0) + math.log1p(math.exp(-abs(raw)))
    if kind == REAL:
        return loc + scale * (location + (spread + floor) * deviate)
    unit = np.float64(scale if k > 0 or components == 1 else 1.0)
    value = np.rint(loc + unit * location + (unit * spread + floor) * deviate)
    return min(max(value, rule[4]), rule[5])
