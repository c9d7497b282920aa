"""The recurrence, compiled by Numba: ``a += value * W[slot]``, ``output = V[o] . act(a)``.

Each kernel does share ``task`` of ``tasks``. A bias with B rows serves row n from ``n % B``, and
so do ``slots``, ``loc`` and ``scale``. Nothing here checks an index: ``Layout.sparse`` clamps the
slots, and ``fused`` checks the shapes.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from .simd import BYTES, exp2, gate, get, load, prefetch, put, store, total, zeros

Array = np.ndarray
Vector = Any
FORWARD_TILE = 8  # rows that share each read of the weights; a multiple of 4
BACKWARD_TILE = 32
BINARY, NOMINAL, REAL, INTEGER = range(4)

# Helpers only borrow their arrays, so they skip reference counting, which would dominate them.
helper = numba.njit(forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile on first use, and keep the result on disk if there is anywhere to keep it."""
    compiled = numba.njit(nogil=True, error_model="numpy", parallel=parallel)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: each process compiles anew
        compiled.enable_caching()
    return compiled


@numba.njit(no_cpython_wrapper=True)
def scratch(vectors: int, like: Array) -> Array:
    """Room for so many vectors, aligned to a cache line."""
    lanes = BYTES // like.itemsize
    memory = np.empty((vectors + 1) * lanes, like.dtype)
    skip = (-np.int64(memory.ctypes.data) % 64) // like.itemsize
    return memory[skip : skip + vectors * lanes].reshape(vectors, lanes)


@helper
def cycle(array: Array, n: int) -> int:
    """The row of ``array`` that serves row ``n``."""
    return 0 if len(array) == 1 else n if n < len(array) else n % len(array)


@helper
def add(matrix: Array, row: int, start: int, vector: Vector) -> None:
    store(matrix, row, start, load(matrix, row, start) + vector)


@helper
def activate(a: Vector, relu: bool) -> Vector:
    return gate(a, a) if relu else 1 / (1 + exp2(a * -math.log2(math.e)))


@helper
def absorb(state: Array, r: int, chunks: int, W: Array, slot: int, value: float) -> None:
    """Add one input to the pre-activation of tile row ``r``."""
    for k in range(chunks):
        at = r * chunks + k
        put(state, at, get(state, at) + value * load(W, slot, k * state.shape[1]))


@helper
def advance(
    hidden: Array, state: Array, r: int, chunks: int, W: Array, slot: int, value: float, relu: bool
) -> None:
    """``absorb`` and ``refresh`` in one pass."""
    for k in range(chunks):
        at = r * chunks + k
        a = get(state, at) + value * load(W, slot, k * state.shape[1])
        put(state, at, a)
        put(hidden, at, activate(a, relu))


@helper
def refresh(hidden: Array, state: Array, r: int, chunks: int, relu: bool) -> None:
    """Bring the hidden units of tile row ``r`` up to date."""
    for at in range(r * chunks, (r + 1) * chunks):
        put(hidden, at, activate(get(state, at), relu))


@helper
def reset(state: Array, chunks: int, c: Array, first: int) -> None:
    """Start a tile at the hidden bias. Rows past the end of the data are computed and dropped."""
    for r in range(FORWARD_TILE):
        for k in range(chunks):
            put(state, r * chunks + k, load(c, cycle(c, first + r), k * state.shape[1]))


@helper
def emit(hidden: Array, r: int, chunks: int, V: Array, o: int) -> tuple[float, ...]:
    """Output ``o`` of four tile rows, which share one read of its weights."""
    s0 = s1 = s2 = s3 = zeros(V)
    for k in range(chunks):
        v, at = load(V, o, k * hidden.shape[1]), r * chunks + k
        s0 = s0 + v * get(hidden, at)
        s1 = s1 + v * get(hidden, at + chunks)
        s2 = s2 + v * get(hidden, at + 2 * chunks)
        s3 = s3 + v * get(hidden, at + 3 * chunks)
    return total(s0), total(s1), total(s2), total(s3)


@kernel
def forward(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Fill ``out`` (N, O). Tasks share out the rows."""
    order, output_start, slots, values, W, c, V, relu, out = args
    chunks = -(-W.shape[1] * W.itemsize // BYTES)
    state, hidden = scratch(FORWARD_TILE * chunks, W), scratch(FORWARD_TILE * chunks, W)
    for first in range(task * FORWARD_TILE, len(values), tasks * FORWARD_TILE):
        rows = min(FORWARD_TILE, len(values) - first)
        reset(state, chunks, c, first)
        for r in range(FORWARD_TILE):
            refresh(hidden, state, r, chunks, relu)
        for column in order:
            for r in range(0, rows, 4):
                for o in range(output_start[column], output_start[column + 1]):
                    four = emit(hidden, r, chunks, V, o)
                    for j in range(min(4, rows - r)):
                        out[first + r + j, o] = four[j]
            for r in range(rows):
                value = values[first + r, column]
                if value != 0:  # a zero leaves the state, and so the activation, as it was
                    slot = slots[cycle(slots, first + r), column]
                    advance(hidden, state, r, chunks, W, slot, value, relu)


@kernel
def backward(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Add up the gradients, given ``grad`` (N, O).

    Hidden units do not interact, so tasks share them out, a vector at a time, and need no
    gradient of their own; only spare tasks share out the rows. For each vector and tile of rows,
    the activations are recomputed onto a tape and read back in reverse. Undoing the additions
    instead would let one huge input corrupt every earlier state.
    """
    order, output_start, slots, values, W, c, V, relu, grad, dW, dc, dV, dvalues = args
    row_groups, lanes, D, T = len(dW), BYTES // W.itemsize, len(order), BACKWARD_TILE
    row_group, unit_group, unit_groups = task % row_groups, task // row_groups, tasks // row_groups
    dW, dc, dV = dW[row_group], dc[row_group], dV[row_group]
    chunks, dense = -(-W.shape[1] // lanes), dvalues.size > 0
    units = (
        chunks * unit_group // unit_groups * lanes,
        chunks * (unit_group + 1) // unit_groups * lanes,
    )

    # An event is an input that changes a row's state. Entry e of the tape is the activation after
    # event e, the first T entries are the initial ones, and position k's events end at stop[k + 1].
    size = T * (D + 1) + 1
    row, slot, before = np.zeros(size, np.int64), np.zeros(size, np.int64), np.empty(size, np.int64)
    value, stop, latest = np.empty(size, W.dtype), np.full(D + 1, T), np.empty(T, np.int64)
    tape, g = scratch(size, W), np.empty((grad.shape[1], T), W.dtype)
    a, dh, da = scratch(T, W), scratch(T, W), scratch(T, W)

    for first in range(row_group * T, len(values), row_groups * T):
        rows, end = min(T, len(values) - first), T
        for k in range(D):
            column = order[k]
            for r in range(rows):
                row[end] = r
                end += dense | (values[first + r, column] != 0)
            for e in range(stop[k], end):
                n = first + row[e]
                slot[e], value[e] = slots[cycle(slots, n), column], values[n, column]
            stop[k + 1] = end
        for r in range(rows):
            for o in range(len(g)):
                g[o, r] = grad[first + r, o]

        for unit in range(units[0], units[1], lanes):
            for r in range(rows):
                put(a, r, load(c, cycle(c, first + r), unit))
                put(tape, r, activate(get(a, r), relu))
                put(dh, r, zeros(W))
                put(da, r, zeros(W))
                latest[r] = r
            for e in range(T, end):
                prefetch(W, slot[min(e + 16, end - 1)], unit)
                r = row[e]
                state = get(a, r) + value[e] * load(W, slot[e], unit)
                put(a, r, state)
                put(tape, e, activate(state, relu))
                before[e], latest[r] = latest[r], e

            for k in range(D - 1, -1, -1):
                ahead = max(k - 3, 0)
                prefetch(V, output_start[order[ahead]], unit)
                prefetch(dV, output_start[order[ahead]], unit)
                prefetch(dW, slot[stop[ahead]], unit)
                dw = zeros(W)
                for e in range(stop[k], stop[k + 1]):
                    r = row[e]
                    prefetch(tape, before[e], 0)
                    delta = get(da, r) + through(get(dh, r), get(tape, e), relu)
                    put(da, r, delta)
                    put(dh, r, zeros(W))
                    latest[r], dw = before[e], dw + value[e] * delta
                    if e + 1 == stop[k + 1] or slot[e + 1] != slot[e]:
                        add(dW, slot[e], unit, dw)
                        dw = zeros(W)
                    if dense:
                        change = total(delta * load(W, slot[e], unit))
                        dvalues[unit_group, first + r, order[k]] += change
                outputs = output_start[order[k]], output_start[order[k] + 1]
                unemit(*outputs, rows, unit, g, tape, latest, V, dV, dh)

            for r in range(rows):
                delta = get(da, r) + through(get(dh, r), get(tape, r), relu)
                add(dc, cycle(dc, first + r), unit, delta)


@helper
def unemit(
    o: int,
    end: int,
    rows: int,
    unit: int,
    g: Array,
    tape: Array,
    latest: Array,
    V: Array,
    dV: Array,
    dh: Array,
) -> None:
    """Pass the gradients ``g`` of outputs ``o`` to ``end`` back to ``dV`` and ``dh``."""
    while o + 1 < end:  # in pairs, which halves the reads and writes of the hidden units
        for later in (min(o + 4, end - 1), min(o + 5, end - 1)):
            prefetch(V, later, unit)
            prefetch(dV, later, unit)
        u, v, du, dv = load(V, o, unit), load(V, o + 1, unit), zeros(V), zeros(V)
        for r in range(rows):
            gu, gv, hidden = g[o, r], g[o + 1, r], get(tape, latest[r])
            du, dv = du + gu * hidden, dv + gv * hidden
            put(dh, r, get(dh, r) + gu * u + gv * v)
        add(dV, o, unit, du)
        add(dV, o + 1, unit, dv)
        o += 2
    if o < end:
        v, dv = load(V, o, unit), zeros(V)
        for r in range(rows):
            gv = g[o, r]
            dv = dv + gv * get(tape, latest[r])
            put(dh, r, get(dh, r) + gv * v)
        add(dV, o, unit, dv)


@helper
def through(dh: Vector, h: Vector, relu: bool) -> Vector:
    """Pass a gradient back through the activation."""
    return gate(h, dh) if relu else dh * (h - h * h)


@helper
def pick(logits: Array, r: int, start: int, count: int, uniform: float) -> int:
    top, mass = -math.inf, 0.0
    for k in range(count):
        top = max(top, logits[r, start + k])
    for k in range(count):
        mass += math.exp(np.float32(logits[r, start + k] - top))
    left = uniform * mass
    for k in range(count - 1):
        left -= math.exp(np.float32(logits[r, start + k] - top))
        if left < 0:
            return k
    return count - 1


@helper
def draw(
    rule: Array,
    out: Array,
    n: int,
    o: int,
    uniform: float,
    deviate: float,
    loc: float,
    scale: float,
) -> float:
    """``Variable.draw`` on the outputs from ``out[n, o]`` on. Tests hold the two equal."""
    kind, logits, components = rule[0], int(rule[1]), int(rule[2])
    if kind == BINARY:
        return 1.0 if out[n, o] + deviate > 0 else 0.0
    k = (
        pick(out, n, o, logits, uniform)
        if logits
        else min(int(uniform * components), components - 1)
    )
    if kind == NOMINAL:
        return float(k)
    location, raw = out[n, o + logits + k], np.float64(out[n, o + logits + components + k])
    spread = max(raw, 0.0) + math.log1p(math.exp(-abs(raw)))
    if kind == REAL:
        return loc + scale * (location + (spread + rule[3]) * deviate)
    unit = np.float64(scale if k > 0 or components == 1 else 1.0)
    return min(
        max(np.rint(loc + unit * location + (unit * spread + rule[3]) * deviate), rule[4]), rule[5]
    )


@kernel
def sweep(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Draw the NaN cells of ``x`` (N, D) in the last ``len(rules)`` positions of ``order``.

    ``out`` holds those positions' biases, side by side, and receives their outputs. Output ``o``
    of it has the weights ``V[index[o]]`` and ``direct[:, o]``. Tasks share out the rows.
    """
    order, input_start, one_hot, output_start, index, rules = args[:6]
    W, c, V, direct, relu, loc, scale, uniform, deviate, x, out = args[6:]
    lanes, skipped = BYTES // W.itemsize, len(order) - len(rules)
    chunks = -(-W.shape[1] // lanes)
    state, hidden = scratch(FORWARD_TILE * chunks, W), scratch(FORWARD_TILE * chunks, W)
    for first in range(task * FORWARD_TILE, len(x), tasks * FORWARD_TILE):
        rows = min(FORWARD_TILE, len(x) - first)
        reset(state, chunks, c, first)
        for k in range(-skipped, len(rules)):
            column = order[skipped + k]
            if k == 0:
                for r in range(FORWARD_TILE):
                    refresh(hidden, state, r, chunks, relu)
            if k >= 0 and chunks:
                for r in range(0, rows, 4):
                    for o in range(output_start[k], output_start[k + 1]):
                        four = emit(hidden, r, chunks, V, index[o])
                        for j in range(min(4, rows - r)):
                            out[first + r + j, o] += four[j]
            later = output_start[max(k + 1, 0)] // lanes * lanes
            for r in range(rows):
                n = first + r
                shift, size = loc[cycle(loc, n), column], scale[cycle(scale, n), column]
                if k >= 0 and math.isnan(x[n, column]):
                    noise = uniform[n, k], deviate[n, k]
                    x[n, column] = draw(rules[k], out, n, output_start[k], *noise, shift, size)
                slot, value = input_start[column], (x[n, column] - shift) / size
                if one_hot[column]:
                    code = int(value) if 0 <= value < input_start[column + 1] - slot else 0
                    slot, value = slot + code, W.dtype.type(1)
                if value != 0:
                    if k >= 0:
                        advance(hidden, state, r, chunks, W, slot, value, relu)
                    else:
                        absorb(state, r, chunks, W, slot, value)
                    for o in range(later, direct.shape[1], lanes):
                        add(out, n, o, value * load(direct, slot, o))


def _forward(tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        forward(np.int64(task), tasks, args)


def _backward(tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        backward(np.int64(task), tasks, args)


def _sweep(tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        sweep(np.int64(task), tasks, args)


# Numba cannot cache a function that takes a kernel as an argument, hence one wrapper for each.
THREADED = {
    forward: kernel(_forward, parallel=True),
    backward: kernel(_backward, parallel=True),
    sweep: kernel(_sweep, parallel=True),
}
