"""The forward pass over known rows. It keeps each row's pre-activation and hidden units."""

from typing import Any, NamedTuple

from .common import Array, U, activate, cycle, helper, kernel, scratch, share
from .simd import dots, get, lanes, load, put, totals, zeros

TILE, GROUP = 64, 8  # rows; a group is what ``totals`` sums at once
BLOCK_BYTES = 2**17


class Known(NamedTuple):
    """N known rows, and the layer that reads them."""

    order: Array  # (D,)
    output_start: Array  # (D + 1,)
    slots: Array  # (B, D), each cell's active input
    values: Array  # (N, D), and its value
    W: Array  # (I, H)
    c: Array  # (B, H)
    V: Array  # (O, H)
    relu: bool


@kernel
def forward(task: int, tasks: int, args: tuple[Any, ...]) -> None:
    """Given ``Known`` rows, add every output to ``out`` (N, O). Tasks share out the rows."""
    order, output_start, slots, values, W, c, V, relu, out = args
    D, block = len(order), block_size(len(order), V.nbytes)
    state, hidden = scratch(TILE * vectors(W), W), scratch(TILE * vectors(W), W)
    low, high = share(len(values), GROUP, task, tasks)
    for first in range(low, high, TILE):
        rows = min(TILE, high - first)
        reset(state, rows, c, first)
        refresh(hidden, state, rows, W, relu)
        for start in range(0, D, block):
            for group in range(0, rows, GROUP):
                n, count = first + group, min(GROUP, rows - group)
                for k in range(start, min(start + block, D)):
                    column = order[U(k)]
                    for o in range(output_start[U(column)], output_start[U(column + 1)]):
                        emit(out, n, count, o, hidden, group, V, o)
                    for r in range(count):
                        value = values[U(n + r), U(column)]
                        if value != 0:  # a zero leaves the state, and so the activation, as it was
                            slot = slots[cycle(slots, n + r), U(column)]
                            advance(hidden, state, group + r, W, slot, value, relu)


@helper
def block_size(positions: int, weight_bytes: int) -> int:
    return max(BLOCK_BYTES * positions // max(weight_bytes, 1), 1)


@helper
def vectors(weight: Array) -> int:
    """How many vectors hold a row's hidden units."""
    return -(-weight.shape[1] // lanes(weight))


@helper
def place(r: int, k: int, weight: Array) -> int:
    """Where vector ``k`` of tile row ``r`` is kept: beside those of the other rows of its group."""
    return (r // GROUP * vectors(weight) + k) * GROUP + r % GROUP


@helper
def reset(state: Array, rows: int, c: Array, first: int) -> None:
    """Start a tile at the hidden bias. Rows that pad its last group are computed and dropped."""
    for r in range(rows + -rows % GROUP):
        for k in range(vectors(c)):
            put(state, place(r, k, c), load(c, cycle(c, first + r), k * lanes(c)))


@helper
def refresh(hidden: Array, state: Array, rows: int, W: Array, relu: bool) -> None:
    """Bring the hidden units of a tile up to date."""
    for at in range((rows + -rows % GROUP) * vectors(W)):
        put(hidden, at, activate(get(state, at), relu))


@helper
def absorb(state: Array, r: int, W: Array, slot: int, value: float) -> None:
    """Add one input to the pre-activation of tile row ``r``."""
    for k in range(vectors(W)):
        at = place(r, k, W)
        put(state, at, get(state, at) + value * load(W, slot, k * lanes(W)))


@helper
def advance(
    hidden: Array, state: Array, r: int, W: Array, slot: int, value: float, relu: bool
) -> None:
    """``absorb`` and ``refresh`` one row in one pass."""
    for k in range(vectors(W)):
        at = place(r, k, W)
        a = get(state, at) + value * load(W, slot, k * lanes(W))
        put(state, at, a)
        put(hidden, at, activate(a, relu))


@helper
def emit(
    out: Array, n: int, count: int, o: int, hidden: Array, group: int, V: Array, weights: int
) -> None:
    """Add to ``out[n : n + count, o]`` from a group's rows, which share one read of the weights."""
    low = high = zeros(V)
    for k in range(vectors(V)):
        v, at = load(V, weights, k * lanes(V)), place(group, k, V)
        low, high = dots(low, v, hidden, at), dots(high, v, hidden, at + 4)
    outputs = totals(low, high)
    for r in range(GROUP):
        if r < count:
            out[U(n + r), U(o)] += outputs[r]
