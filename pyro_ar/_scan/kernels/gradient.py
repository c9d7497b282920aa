"""The backward pass of the hidden layer, which recomputes its states.

Hidden units do not interact, so it takes a *strip* of them, one vector wide, and a group of rows
at a time. A first pass over the events keeps each row's state at the start of each block of
positions. Then, from the last block, the events are replayed onto a tape that is read in reverse.
Subtracting them instead would let one huge input corrupt every earlier state.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .arrays import Array, totals
from .compiler import Kernel, KernelTask
from .events import Events, Listing
from .functions import PRECISIONS
from .language import (
    INDEX,
    Mutable,
    Value,
    backwards,
    bits,
    ceiling,
    intrinsic,
    loop,
    maximum,
    minimum,
    tiles,
    when,
    where,
)
from .records import ROWS, Hidden, KernelPlan, grouped
from .scoring import activated
from .strips import UnitRange, strips, vectors_for

BLOCK_EVENTS = 160  # about as many as keep the tape in the first-level cache
MIN_BLOCK, MAX_BLOCK, MAX_BLOCKS = 4, 64, 256


class Gradients(NamedTuple):
    """Partial sums, one for each task that shares out the rows or, for the last, the units."""

    W: Any  # (row tasks, I, H); None, as V is then, if the weights are frozen
    c: Any  # (row tasks, B, H), zeros
    V: Any  # (row tasks, O, H)
    z: Any  # (unit tasks, N, D), zeros, with D = 0 if it is not wanted


class Sums:
    """A task's weights and their gradients, for one strip at a time.

    Tasks share out the strips, and need no gradient of their own. Only spare ones share the rows.
    """

    def __init__(
        self, task: KernelTask, plan: KernelPlan, layer: Hidden, gradients: Gradients
    ) -> None:
        self.plan = plan
        self.layer = layer
        self.frozen = gradients.W is None
        row_tasks = gradients.c.shape[0]
        self.by_rows = KernelTask(task.number % row_tasks, row_tasks)
        self.by_units = KernelTask(task.number // row_tasks, task.count // row_tasks)
        dW, dc, dV = (
            None if own is None else own.part(self.by_rows.number) for own in gradients[:3]
        )
        self.gradients = Gradients(dW, dc, dV, gradients.z.part(self.by_units.number))
        self.W, self.dW = (vectors_for(task, layer.W, plan.input_rows.size) for _ in range(2))
        self.V, self.dV = (vectors_for(task, layer.W, plan.output_rows.size) for _ in range(2))
        self.da = vectors_for(task, layer.W, ROWS)  # the gradient of each row's state

    def visits(self) -> Iterator[tuple[UnitRange, Value, Value, Value]]:
        """Each strip with each group, its first row and its size. The caller adds up the sums."""
        plan = self.plan
        rows = self.gradients.z.shape[0]
        for units in strips(self.layer.W, self.by_units):
            units.gather(self.W, self.layer.W, plan.input_rows)
            units.gather(self.V, self.layer.V, plan.output_rows)
            self.dW.clear()
            self.dV.clear()
            for group in loop(*self.by_rows.share(ceiling(rows, ROWS))):
                first = group * ROWS
                count = minimum(ROWS, rows - first)
                self.da.clear()
                yield units, group, first, count
                for r in loop(count):
                    units.add_to(self.gradients.c.serving(first + r), self.da.load(r, units.lanes))
            if not self.frozen:
                units.scatter(self.dW, self.gradients.W, plan.input_rows)
                units.scatter(self.dV, self.gradients.V, plan.output_rows)


@Kernel
def backward(
    task: KernelTask,
    plan: KernelPlan,
    layer: Hidden,
    events: Events,
    g: Array,
    gradients: Gradients,
    relu: bool,
    wide: bool,
) -> None:
    """Compute the ``Gradients`` from ``g``, that of the grouped outputs."""
    strip = Strip(task, plan, layer, gradients, relu, wide)
    for units, group, first, count in strip.visits():
        for r in loop(count):
            strip.tape[r] = units.of(layer.c.serving(first + r))
        Group(strip, events.of_group(group), g.part(group), first, count).run()


class Strip(Sums):
    """The sums, and the memory in which states are replayed."""

    def __init__(
        self,
        task: KernelTask,
        plan: KernelPlan,
        layer: Hidden,
        gradients: Gradients,
        relu: bool,
        wide: bool,
    ) -> None:
        super().__init__(task, plan, layer, gradients)
        self.relu = relu
        self.wide = wide
        positions = plan.columns.size
        self.min_block = maximum(MIN_BLOCK, positions // MAX_BLOCKS)
        # The tape holds the states at the start of each block, and then those of one block.
        self.replayed = (ceiling(positions, self.min_block) + 1) * ROWS
        length = self.replayed + maximum(self.min_block, minimum(positions, MAX_BLOCK)) * ROWS
        self.tape = vectors_for(task, layer.W, length)
        self.sigmoids = self.tape if relu else vectors_for(task, layer.W, length)
        self.at = task.scratch(INDEX, ROWS)  # each row's current place on the tape
        self.hidden = vectors_for(task, layer.W, ROWS)


class Group:
    """The pass of one group of rows through a strip, whose tape begins with their biases."""

    def __init__(self, strip: Strip, events: Listing, g: Array, first: Value, count: Value) -> None:
        self.strip = strip
        self.plan = strip.plan
        self.lanes = strip.W.shape[1]
        self.events = events
        self.g = grouped(g)  # (O, ROWS)
        self.dz = strip.gradients.z
        self.first = first
        self.count = count
        self.positions = self.plan.columns.size
        wanted = BLOCK_EVENTS * self.positions // (events.start[self.positions] + 1)
        self.block = maximum(strip.min_block, minimum(wanted, MAX_BLOCK))

    def run(self) -> None:
        strip = self.strip
        blocks = ceiling(self.positions, self.block)
        for block in loop(blocks):
            self._checkpoint(block)
        self._activate_checkpoint(blocks)
        for r in loop(self.count):
            strip.at[r] = blocks * ROWS + r
        for block in backwards(0, blocks):
            self._activate_checkpoint(block)
            self._replay(block)
            for position in backwards(*self._positions(block)):
                self._undo(block, position)
                start, stop = self.plan.outputs(position)
                with when(stop - start == 1):
                    self._one_output(start)
                if strip.wide:
                    with when(stop - start > 1):
                        self._several_outputs(start, stop)

    def _positions(self, block: Value) -> tuple[Value, Value]:
        return block * self.block, minimum((block + 1) * self.block, self.positions)

    def _events(self, block: Value) -> list[Value]:
        return [self.events.start[position] for position in self._positions(block)]

    def _term(self, event: Value) -> Value:
        return self.events.values[event] * self.strip.W.load(self.events.slots[event], self.lanes)

    def _checkpoint(self, block: Value) -> None:
        """Fill in the states after a block from those before it."""
        tape = self.strip.tape
        after = (block + 1) * ROWS
        for r in loop(self.count):
            tape[after + r] = tape.load(block * ROWS + r, self.lanes)
        for event in loop(*self._events(block)):
            at = after + self.events.rows[event]
            tape[at] = tape.load(at, self.lanes) + self._term(event)

    def _activate_checkpoint(self, block: Value) -> None:
        if not self.strip.relu:
            for at in loop(block * ROWS, block * ROWS + self.count):
                self.strip.sigmoids[at] = activated(self.strip.tape.load(at, self.lanes), False)

    def _before(self, event: Value, block: Value, origin: Value) -> Value:
        """The place on the tape of the state that an event finds. Its block's begin at origin."""
        earlier = self.events.earlier[event] - 1
        in_block = self.strip.replayed + earlier - origin
        return where(earlier >= origin, in_block, block * ROWS + self.events.rows[event])

    def _replay(self, block: Value) -> None:
        """Write the state after each of a block's events onto the tape."""
        strip = self.strip
        origin, end = self._events(block)
        for event in loop(origin, end):
            found = strip.tape.load(self._before(event, block, origin), self.lanes)
            strip.tape[strip.replayed + event - origin] = found + self._term(event)
        if not strip.relu:
            for at in loop(strip.replayed, strip.replayed + end - origin):
                strip.sigmoids[at] = activated(strip.tape.load(at, self.lanes), False)

    def _undo(self, block: Value, position: Value) -> None:
        """Step back over one position's events."""
        strip = self.strip
        events = self.events
        origin = self._events(block)[0]

        def go_back(event: Value) -> None:
            strip.at[events.rows[event]] = self._before(event, block, origin)

        if strip.frozen:
            for event in loop(events.start[position], events.start[position + 1]):
                go_back(event)
        else:
            events.add_products(self.plan, position, strip.da, strip.dW, also=go_back)
        with when((self.dz.shape[1] > 0) & (self.plan.one_hot[position] == 0)):
            weights = strip.W.load(self.plan.input_start[position], self.lanes)
            for r in loop(self.count):
                found = totals([strip.da.load(r, self.lanes) * weights])
                self.dz[self.first + r, self.plan.columns[position]] += found[0]

    def _one_output(self, output: Value) -> None:
        strip = self.strip
        registers = range(0, self.lanes, strip.V.lanes)  # one at a time, so that none spills
        weights = [strip.V.load((output, lane)) for lane in registers]
        sums = [Mutable(strip.dV.load((output, lane))) for lane in registers]
        for r in loop(self.count):
            g = self.g[output, r]
            own = strip.sigmoids.part(strip.at[r])
            for k, lane in enumerate(registers):
                found = own.load(lane)
                passed = through(g, found, strip.relu)
                sums[k] += (passed if strip.relu else g) * found
                strip.da[r, lane] = strip.da.load((r, lane)) + passed * weights[k]
        if not strip.frozen:  # or else LLVM drops the sums
            for k, lane in enumerate(registers):
                strip.dV[output, lane] = sums[k]

    def _several_outputs(self, start: Value, stop: Value) -> None:
        """Two matrix products, in tiles of six rows by two registers."""
        strip = self.strip
        for r in loop(self.count):
            found = strip.sigmoids.load(strip.at[r], self.lanes)
            strip.hidden[r] = activated(found, True) if strip.relu else found
        for lane in loop(self.lanes, step=self.lanes // 2):
            if not strip.frozen:
                self._to_weights(start, stop, lane)
            self._to_states(start, stop, lane)

    def _to_weights(self, start: Value, stop: Value, lane: Value) -> None:
        strip = self.strip
        half = self.lanes // 2
        for output, size in tiles(start, stop, (6, 2, 1)):
            g, dV = self.g.moved(output), strip.dV.moved(output, lane)
            sums = [Mutable(dV.load(k, half)) for k in range(size)]
            for r in loop(self.count):
                hidden = strip.hidden.load((r, lane), half)
                for k in range(size):
                    sums[k] += g[k, r] * hidden
            for k in range(size):
                dV[k] = sums[k]

    def _to_states(self, start: Value, stop: Value, lane: Value) -> None:
        strip = self.strip
        half = self.lanes // 2
        for r, size in tiles(0, self.count, (6, 2, 1)):
            g, da = self.g.moved(0, r), strip.da.moved(r, lane)
            sums = [Mutable(da.zeros(half)) for _ in range(size)]
            for output in loop(start, stop):
                weights = strip.V.load((output, lane), half)
                for k in range(size):
                    sums[k] += g[output, k] * weights
            for k in range(size):
                hidden = strip.hidden.load((r + k, lane), half)
                da[k] = da.load(k, half) + through(sums[k], hidden, strip.relu)


def through(gradient: Value, hidden: Value, relu: bool) -> Value:
    """Pass a gradient back through the activation. A ReLU's state serves as well as its result."""
    if not relu:
        return gradient * (hidden - hidden * hidden)
    # Comparing the bits as whole numbers leaves the floating-point units to the products.
    positive = hidden.viewed_as(PRECISIONS[bits(hidden.type)].whole) > 0
    # The fence lets LLVM fill the lanes straight from memory, which saves an instruction.
    return where(positive, intrinsic("arithmetic.fence", gradient.to(hidden.type)), 0)
