"""The direct terms, over the triangle of their weights and the inputs that are not zero.

Tasks take turns at *strips* of outputs, each one vector wide. A strip's weights are copied so that
an input's lie side by side.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .arrays import Array
from .compiler import Kernel, KernelTask
from .events import Events
from .language import Mutable, Value, loop, maximum, minimum, when
from .records import ROWS, KernelPlan, grouped
from .strips import vectors_for


class OutputStrip(NamedTuple):
    start: Value  # its first output
    size: Value
    position: Value  # of its last output, before which the inputs count


@Kernel
def forward(task: KernelTask, plan: KernelPlan, events: Events, weight: Array, out: Array) -> None:
    """Add the terms of ``weight`` (O, I) to the grouped outputs."""
    out = grouped(out)
    by_slot = vectors_for(task, weight, weight.shape[1])
    by_row = vectors_for(task, weight, ROWS)
    lanes = by_row.shape[1]
    for strip in _strips(task, plan, by_slot):
        for slot, lane, at in _triangle(plan, strip):
            by_slot[slot, lane] = weight[at]
        for group in loop(out.shape[0]):
            own = events.of_group(group)
            by_row.clear()
            for event in loop(own.start[strip.position]):
                r = own.rows[event]
                term = own.values[event] * by_slot.load(own.slots[event], lanes)
                by_row[r] = by_row.load(r, lanes) + term
            for lane in loop(strip.size):
                outputs = out.part(group, strip.start + lane)
                for k in range(ROWS):
                    outputs[k] += by_row[k, lane]


@Kernel
def backward(task: KernelTask, plan: KernelPlan, events: Events, g: Array, gradient: Array) -> None:
    """Write the weights' ``gradient`` (O, I), from that of the grouped outputs."""
    g = grouped(g)
    by_slot = vectors_for(task, g, gradient.shape[1])
    by_row = vectors_for(task, g, ROWS)
    by_row.clear()
    for strip in _strips(task, plan, by_slot):
        for group in loop(g.shape[0]):
            for lane in loop(strip.size):
                outputs = g.part(group, strip.start + lane)
                for r in range(ROWS):
                    by_row[r, lane] = outputs[r]
            for position in loop(strip.position):
                events.of_group(group).add_products(plan, position, by_row, by_slot)
        for output in loop(strip.start, strip.start + strip.size):
            gradient.part(plan.output_rows[output]).clear()
        for slot, lane, at in _triangle(plan, strip):
            gradient[at] = by_slot[slot, lane]


@Kernel
def to_cells(task: KernelTask, plan: KernelPlan, weight: Array, g: Array, dz: Array) -> None:
    """Add what passes back through ``weight`` (O, I) to the gradient (N, D) of the cells."""
    g = grouped(g)
    by_row = task.scratch(g.dtype, ROWS)
    for group in loop(*task.share(g.shape[0])):
        first = group * ROWS
        for position in loop(plan.columns.size):
            with when(plan.one_hot[position] == 0):
                column = plan.input_rows[plan.input_start[position]]
                total = Mutable(g.zeros(ROWS))
                for output in loop(plan.output_start[position + 1], plan.output_rows.size):
                    total += (
                        g.load((group, output), ROWS) * weight[plan.output_rows[output], column]
                    )
                by_row[0] = total
                for r in loop(minimum(ROWS, dz.shape[0] - first)):
                    dz[first + r, plan.columns[position]] += by_row[r]


def _strips(task: KernelTask, plan: KernelPlan, by_slot: Array) -> Iterator[OutputStrip]:
    """This task's strips. Each finds zeros in the slots that it reads."""
    lanes = by_slot.shape[1]
    outputs = plan.output_rows.size
    for start in loop(task.number * lanes, outputs, step=task.count * lanes):
        count = minimum(lanes, outputs - start)
        position = plan.output_positions[start + count - 1]
        Array(by_slot.address, by_slot.dtype, (plan.input_start[position], lanes)).clear()
        yield OutputStrip(start, count, position)


def _triangle(
    plan: KernelPlan, strip: OutputStrip
) -> Iterator[tuple[Value, Value, tuple[Value, Value]]]:
    """Each slot and lane where the input precedes the output, with their index in the weights."""
    for position in loop(strip.position):
        later = maximum(plan.output_start[position + 1] - strip.start, 0)
        for slot in loop(plan.input_start[position], plan.input_start[position + 1]):
            column = plan.input_rows[slot]
            for lane in loop(later, strip.size):
                yield slot, lane, (plan.output_rows[strip.start + lane], column)
