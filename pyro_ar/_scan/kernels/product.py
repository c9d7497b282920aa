"""The kernels of ``_scan.product``: a tile of sums stays in registers while the inputs go by."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .arrays import REGISTER_BYTES, Array, totals, vectors
from .compiler import Kernel, KernelTask
from .language import INDEX, Mutable, Value, ceiling, loop, maximum, minimum, tiles, when

WIDTH = 2  # vectors of rows in a strip
HEIGHT = REGISTER_BYTES // 8  # sums of each row in a tile, which then fills half of the registers
WHOLE = [None] * WIDTH  # the valid lanes of a strip that has no others
AHEAD = 2  # strips to prefetch: a line is too short for the processor to guess


@Kernel
def forward(
    task: KernelTask, weight: Array, bias: Array, x: Array, sources: Array, out: Array
) -> None:
    """Write ``out`` (M, B, O, N)."""
    members, blocks, outputs, rows = out.shape
    readers = members // x.shape[0]  # the members that have the same inputs
    length = WIDTH * x.lanes
    strips = ceiling(rows, length)
    slots = task.scratch(INDEX, sources.shape[1])
    packed = task.scratch(x.dtype, sources.shape[1], length)
    for piece in loop(*task.share(x.shape[0] * blocks * strips)):
        group, block = piece // strips // blocks, piece // strips % blocks
        first = piece % strips * length
        count = _list_used(slots, sources.part(block), x)
        for valid in _valid_lanes(rows - first, x.lanes):
            for k in loop(count):
                source = x.part(group, sources[block, slots[k]])
                _store(packed.part(k), 0, _load(source, first, valid, ahead=True), WHOLE)
            for member in loop(group * readers, (group + 1) * readers):
                own = weight.part(member, block)
                for start, height in tiles(0, outputs, (HEIGHT, 1)):
                    lines = [own.moved(0, start + i) for i in range(height)]
                    sums = _tile(packed, count, lines, lambda line, k: line[slots[k], 0])
                    for i, strip in enumerate(sums):
                        shifted = [total + bias[member, block, start + i] for total in strip]
                        target = out.part(member, block, start + i)
                        target.prefetch(first + AHEAD * length, length - 1)
                        _store(target, first, shifted, valid)


@Kernel
def to_inputs(task: KernelTask, weight: Array, grad: Array, sources: Array, dx: Array) -> None:
    """Add each member's gradient to ``dx`` (M, F, N)."""
    members, blocks, outputs, rows = grad.shape
    length = WIDTH * grad.lanes
    strips = ceiling(rows, length)
    slots = task.scratch(INDEX, sources.shape[1])
    packed = task.scratch(grad.dtype, outputs, length)
    start, stop = task.share(members * strips)
    for block in loop(blocks):
        count = _list_used(slots, sources.part(block), dx)
        for piece in loop(start, stop):
            member, first = piece // strips, piece % strips * length
            for valid in _valid_lanes(rows - first, grad.lanes):
                for o in loop(outputs):
                    strip = _load(grad.part(member, block, o), first, valid, ahead=True)
                    _store(packed.part(o), 0, strip, WHOLE)
                for k, height in tiles(0, count, (HEIGHT, 1)):
                    lines = [weight.part(member, block, slots[k + i]) for i in range(height)]
                    for i, sums in enumerate(_tile(packed, outputs, lines, Array.__getitem__)):
                        target = dx.part(member, sources[block, slots[k + i]])
                        pairs = zip(_load(target, first, valid, ahead=True), sums, strict=True)
                        _store(target, first, [old + new for old, new in pairs], valid)


@Kernel
def to_weights(task: KernelTask, x: Array, grad: Array, sources: Array, dweight: Array) -> None:
    """Write ``dweight`` (M, B, K, O)."""
    members, blocks, outputs, rows = grad.shape
    slots = task.scratch(INDEX, sources.shape[1])
    for piece in loop(*task.share(blocks * members)):
        block, member = piece % blocks, piece // blocks
        count = _list_used(slots, sources.part(block), x)
        inputs, own = x.serving(member), dweight.part(member, block)
        with when(count < slots.size):
            own.clear()
        for start, height in tiles(0, count, (HEIGHT // 2, 1)):
            lines = [inputs.part(sources[block, slots[start + i]]) for i in range(height)]
            for first, width in tiles(0, outputs, (4, 1)):
                slopes = [grad.part(member, block, first + j) for j in range(width)]
                sums = [[Mutable(x.zeros()) for _ in slopes] for _ in lines]
                for row, valid in vectors(0, rows, x.lanes):
                    across = [slope.load(row, valid=valid) for slope in slopes]
                    for line, own_sums in zip(lines, sums, strict=True):
                        down = line.load(row, valid=valid)
                        for total, slope in zip(own_sums, across, strict=True):
                            total += down * slope
                for i, own_sums in enumerate(sums):
                    own[slots[start + i], first] = totals(own_sums)


def _list_used(slots: Array, sources: Array, x: Array) -> Value:
    """List the slots whose source is one of the inputs, and count them."""
    count = Mutable(0)
    for slot in loop(sources.size):
        slots[count] = slot
        count += (sources[slot] < x.shape[1]).to(INDEX)
    return Value(count.code)


def _tile(
    packed: Array, count: Value, lines: Sequence[Array], factor: Callable[[Array, Value], Value]
) -> list[list[Mutable]]:
    """For each line of weights, the sum over k of its k-th ``factor`` times the k-th strip."""
    sums = [[Mutable(packed.zeros()) for _ in range(WIDTH)] for _ in lines]
    for k in loop(count):
        strip = _load(packed.part(k), 0, WHOLE)
        for line, own_sums in zip(lines, sums, strict=True):
            scalar = factor(line, k)
            for total, vector in zip(own_sums, strip, strict=True):
                total += scalar * vector
    return sums


def _valid_lanes(left: Value, lanes: int) -> Iterator[Sequence[Value | None]]:
    """Those of each vector of a strip. A whole strip has code of its own, since a mask is slow."""
    with when(left >= WIDTH * lanes):
        yield WHOLE
    with when(left < WIDTH * lanes):
        yield [minimum(maximum(left - k * lanes, 0), lanes) for k in range(WIDTH)]


def _load(
    line: Array, first: Any, valid: Sequence[Value | None], ahead: bool = False
) -> list[Value]:
    if ahead:
        line.prefetch(first + AHEAD * WIDTH * line.lanes, WIDTH * line.lanes - 1)
    return [line.load(first + k * line.lanes, valid=own) for k, own in enumerate(valid)]


def _store(line: Array, first: Any, strip: Sequence[Value], valid: Sequence[Value | None]) -> None:
    for k, (vector, own) in enumerate(zip(strip, valid, strict=True)):
        line.store(first + k * line.lanes, vector, own)
