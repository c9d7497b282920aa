"""The kernels' forward and backward passes, planned once for each ``Job`` and then reused.

A plan holds all that does not depend on the numbers: which kernels run, on how many threads, and
the shapes of their arguments. A pass then only allocates memory and hands over addresses.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Schema
from .kernels import dense, densities, direct, gradient, grouping, scoring
from .kernels.arrays import REGISTER_BYTES
from .kernels.compiler import Blank, Launch
from .kernels.events import Events, list_events
from .kernels.language import ceiling
from .kernels.records import ROWS, Hidden, plan_of
from .kernels.strips import REGISTERS
from .kernels.threads import tasks_for

CELL_WORK = 32  # multiply-adds that take about as long as copying or scoring one output
DENSE_SHARE = 0.2  # of ones, from which skipping the zeros no longer pays
DENSE_ROWS, DENSE_CELLS = 24, 2**12  # the fewest that fill vectors, and are worth counting


class Inputs(NamedTuple):
    """The tensors of a scan, or something about each, such as its shape or its gradient."""

    z: Any  # (..., D), the standardised rows
    W: Any  # (..., I, H), with a batch of one, as V and U have
    c: Any  # (..., H)
    V: Any  # (..., O, H)
    bias: Any  # (..., O)
    U: Any  # (..., O, I), or None


class Job(NamedTuple):
    """All that a plan depends on."""

    schema: Schema
    relu: bool
    scored: bool  # whether the result is the cells' log-densities, rather than the outputs
    dtype: torch.dtype
    shapes: Inputs
    wanted: Inputs  # whether each gradient may be asked for
    threads: int  # torch's, by which ``tasks_for`` cuts the work


class ForBackward(NamedTuple):
    """What a forward pass leaves for the backward one. Each is None unless it was computed."""

    slopes: Any  # (G, O, ROWS), of the log-densities in the outputs
    cell_slopes: Any  # (N, D), and in the cells
    indices: Any  # the fields of ``Events``
    values: Any
    cells: Any  # the fields of ``dense.SavedStates``
    final: Any


class JobArrays:
    """A job's arrays as the kernels take them, with the batch flattened to N rows in G groups."""

    def __init__(self, job: Job) -> None:
        schema = job.schema
        shapes = job.shapes
        require_layer(schema, shapes.W, shapes.c, shapes.V)
        require_shapes(shapes.z[-1] == len(schema) and shapes.bias[-1] == schema.outputs)
        require_shapes(shapes.U is None or shapes.U[-2:] == (schema.outputs, schema.inputs))
        batches = shapes.z[:-1], shapes.c[:-1], shapes.bias[:-1]
        self.job = job
        self.batch = checks.broadcast("the value and the biases", *batches)
        self.rows = self.batch.numel()
        self.groups = ceiling(self.rows, ROWS)
        self.units = shapes.c[-1]
        self.outputs = self.groups * ROWS * schema.outputs  # of all the groups
        self.wide = schema.outputs > len(schema)  # whether any column has several outputs
        self.shapes = shapes._replace(  # to which each input is expanded
            z=(*self.batch, len(schema)),
            c=serving_shape(shapes.c, self.batch),
            bias=serving_shape(shapes.bias, self.batch),
        )

        self.z = self.blank(self.rows, len(schema))
        self.hidden = Hidden(
            W=self.blank(schema.inputs, self.units),
            c=self.blank(math.prod(self.shapes.c[:-1]), self.units),
            V=self.blank(schema.outputs, self.units),
        )
        self.bias = self.blank(math.prod(self.shapes.bias[:-1]), schema.outputs)
        self.U = self.blank(schema.outputs, schema.inputs)
        self.grouped = self.blank(self.groups, schema.outputs, ROWS)
        self.result = self.z if job.scored else self.blank(self.rows, schema.outputs)
        self.states = dense.SavedStates(self.grouped, self.blank(self.rows, self.units))
        room = ROWS * len(schema) + 1
        indices = Blank((self.groups, 4, room), torch.int32)
        self.events = Events(indices, self.blank(self.groups, room))

    def blank(self, *shape: int) -> Blank:
        return Blank(shape, self.job.dtype)

    def strips(self, count: int) -> int:
        """How many strips so many hidden units, or outputs, make."""
        return ceiling(count * self.job.dtype.itemsize, REGISTERS * REGISTER_BYTES)

    def direct_tasks(self) -> int:
        schema = self.job.schema
        return tasks_for(self.outputs * len(schema), self.strips(schema.outputs))

    def may_be_dense(self) -> bool:
        """Whether the ``dense`` kernels can serve, and would be the faster if ones are common."""
        job = self.job
        if not job.relu or not self.units or self.wide or job.schema.any_one_hot:
            return False
        if not job.wanted.W or job.wanted.z:
            return False
        return self.rows >= DENSE_ROWS and self.rows * len(job.schema) >= DENSE_CELLS

    def laid_out(self, inputs: Inputs) -> Inputs:
        """The inputs as both passes take them: contiguous, and broadcast where they must be."""
        if self.shapes != self.job.shapes:
            pairs = zip(inputs, self.shapes, strict=True)
            inputs = Inputs(*[None if t is None else t.expand(shape) for t, shape in pairs])
        return Inputs(*[None if t is None else t.contiguous() for t in inputs])


class Forward:
    """The plan of a forward pass. Call it for the result, and for what the backward pass needs."""

    def __init__(self, job: Job) -> None:
        schema = job.schema
        plan = plan_of(schema)
        arrays = JobArrays(job)
        self.job = job
        self.arrays = arrays
        self.result_shape = (*arrays.batch, arrays.result.shape[1])
        self.may_be_dense = arrays.may_be_dense()
        self.has_cell_slopes = job.scored and job.wanted.z

        work = arrays.rows * schema.outputs * arrays.units
        layer = plan, arrays.hidden, arrays.bias, arrays.z, arrays.grouped
        tasks = tasks_for(work, arrays.rows / (2 * scoring.SET))
        self.sparse = Launch(scoring.forward, tasks, *layer, relu=job.relu, wide=arrays.wide)
        if self.may_be_dense:
            tasks = tasks_for(work, arrays.groups)
            self.dense = Launch(dense.forward, tasks, *layer, arrays.states)

        tasks = tasks_for(arrays.rows * len(schema) * CELL_WORK, arrays.groups)
        self.list_events = Launch(list_events, tasks, plan, arrays.z, arrays.events)
        if job.shapes.U is not None:
            terms = plan, arrays.events, arrays.U, arrays.grouped
            self.add_direct = Launch(direct.forward, arrays.direct_tasks(), *terms)

        tasks = tasks_for(arrays.outputs * CELL_WORK, arrays.groups)
        if job.scored:
            cell_slopes = arrays.z if self.has_cell_slopes else None
            cells = plan, arrays.z, arrays.grouped, arrays.result, cell_slopes
            self.score = Launch(densities.score, tasks, *cells, wide=arrays.wide)
        else:
            self.ungroup = Launch(grouping.ungroup, tasks, plan, arrays.grouped, arrays.result)

    def __call__(self, inputs: Inputs) -> tuple[Tensor, ForBackward]:
        arrays = self.arrays
        z, W, c, V, bias, U = inputs
        out = arrays.grouped.empty()

        states = dense.SavedStates(None, None)
        if self.may_be_dense and float(z.view(arrays.z.shape)[:ROWS].mean()) > DENSE_SHARE:
            states = dense.SavedStates(arrays.states.cells.empty(), arrays.states.final.empty())
            self.dense(W, c, V, bias, z, out, *states)
        else:
            self.sparse(W, c, V, bias, z, out)

        events = Events(None, None)
        if U is not None:
            events = self.events_of(z)
            self.add_direct(*events, U, out)

        result = z.new_empty(*self.result_shape)
        if not self.job.scored:
            self.ungroup(out, result)
            return result, ForBackward(None, None, *events, *states)
        cell_slopes = torch.empty_like(z) if self.has_cell_slopes else None
        self.score(z, out, result, cell_slopes)
        return result, ForBackward(out, cell_slopes, *events, *states)

    def events_of(self, z: Tensor) -> Events:
        events = Events(self.arrays.events.indices.empty(), self.arrays.events.values.empty())
        self.list_events(z, *events)
        return events

    @functools.cached_property
    def backward(self) -> "Backward":
        return Backward(self)


class Backward:
    """The plan of a backward pass. Call it for the gradients of the inputs."""

    def __init__(self, forward: Forward) -> None:
        job = forward.job
        schema = job.schema
        plan = plan_of(schema)
        arrays = forward.arrays
        g = arrays.grouped  # the gradient of the outputs
        self.forward = forward
        self.arrays = arrays
        self.wanted = job.wanted

        tasks = tasks_for(arrays.outputs * CELL_WORK, len(schema))
        given = plan, arrays.result, arrays.grouped if job.scored else None
        self.group = Launch(grouping.group_gradient, tasks, *given, g, arrays.bias)
        if job.shapes.U is not None:
            tasks = tasks_for(arrays.outputs * len(schema), arrays.groups)
            self.direct_to_cells = Launch(direct.to_cells, tasks, plan, arrays.U, g, arrays.z)
            terms = plan, arrays.events, g, arrays.U
            self.direct_to_weight = Launch(direct.backward, arrays.direct_tasks(), *terms)

        threads = tasks_for(arrays.outputs * arrays.units, math.inf)
        unit_tasks = min(threads, max(arrays.strips(arrays.units), 1))
        self.row_tasks = min(threads // unit_tasks, arrays.groups)
        tasks = unit_tasks * self.row_tasks
        self.frozen = not (job.wanted.W or job.wanted.V)
        self.sums = gradient.Gradients(
            W=None if self.frozen else arrays.blank(self.row_tasks, *arrays.hidden.W.shape),
            c=arrays.blank(self.row_tasks, *arrays.hidden.c.shape),
            V=None if self.frozen else arrays.blank(self.row_tasks, *arrays.hidden.V.shape),
            z=arrays.blank(unit_tasks, arrays.rows, len(schema) if job.wanted.z else 0),
        )
        layer = plan, arrays.hidden, arrays.events, g, self.sums
        self.replay = Launch(gradient.backward, tasks, *layer, relu=job.relu, wide=arrays.wide)
        if forward.may_be_dense:
            saved = plan, arrays.hidden, arrays.states, g, self.sums, arrays.states.final
            self.subtract = Launch(dense.backward, tasks, *saved)

    def __call__(self, inputs: Inputs, kept: ForBackward, grad: Tensor) -> Inputs:
        arrays = self.arrays
        wanted = self.wanted
        z, W, c, V, _, U = inputs
        events = Events(kept.indices, kept.values)
        g = arrays.grouped.empty()
        dbias = g.new_zeros(*arrays.shapes.bias)
        self.group(grad.contiguous(), kept.slopes, g, dbias)

        dz = dW = dc = dV = dU = None
        if wanted.z:
            dz = g.new_zeros(*arrays.shapes.z)
            if kept.cell_slopes is not None:
                dz.addcmul_(grad, kept.cell_slopes)
            if U is not None:
                self.direct_to_cells(U, g, dz)
        if wanted.U:
            dU = g.new_empty(*arrays.shapes.U)
            self.direct_to_weight(*events, g, dU)
        if arrays.units and (wanted.z or wanted.W or wanted.c or wanted.V):
            hidden = Hidden(W, c, V)
            sums = None if kept.final is None else self._by_subtraction(hidden, kept, g)
            if sums is None:
                sums = self._new_sums(g)
                events = self.forward.events_of(z) if U is None else events
                self.replay(*hidden, *events, g, *sums)
            dW, dc, dV, _ = sums
            if self.row_tasks > 1:
                dW, dc, dV = (None if parts is None else parts.sum(0) for parts in (dW, dc, dV))
            if dz is not None:
                dz += sums.z.sum(0).view_as(dz)
        return Inputs(dz, dW, dc, dV, dbias, dU)

    def _by_subtraction(
        self, hidden: Hidden, kept: ForBackward, g: Tensor
    ) -> gradient.Gradients | None:
        """The layer's gradients, unless rounding has kept the states from coming back to the bias.

        A bias of exactly 0 sits on the ReLU's kink, where the least rounding would matter.
        """
        if not hidden.c.all():
            return None
        sums = self._new_sums(g)
        arrived = torch.empty_like(kept.final)
        self.subtract(*hidden, kept.cells, kept.final, g, *sums, arrived)
        drift = arrived.view(-1, *hidden.c.shape).sub_(hidden.c).abs_().amax()
        allowed = torch.finfo(g.dtype).eps ** 0.6 * hidden.c.abs().amax()
        return sums if drift <= allowed else None

    def _new_sums(self, g: Tensor) -> gradient.Gradients:
        """Memory for the tasks' results. A lone task's has the very shapes of the gradients."""
        shapes = self.arrays.shapes
        tasks = (self.row_tasks,) if self.row_tasks > 1 else ()
        return gradient.Gradients(
            W=None if self.frozen else g.new_empty(*tasks, *shapes.W),
            c=g.new_zeros(*tasks, *shapes.c),
            V=None if self.frozen else g.new_empty(*tasks, *shapes.V),
            z=g.new_zeros(*self.sums.z.shape),
        )


planned = functools.lru_cache(maxsize=256)(Forward)


def serving_shape(shape: torch.Size, batch: torch.Size) -> tuple[int, ...]:
    """The least expansion of a shape (..., K) to B rows, of which ``n % B`` serves row n."""
    trailing = batch[len(batch) - len(shape) + 1 :]
    if math.prod(shape[:-1]) == 1 or shape[:-1] == trailing:
        return shape
    return (*batch, shape[-1])


def require_layer(schema: Schema, W: torch.Size, c: torch.Size, V: torch.Size) -> None:
    require_shapes(W[-2:] == (schema.inputs, c[-1]) and V[-2:] == (schema.outputs, c[-1]))


def require_shapes(same_shapes: bool) -> None:
    """The kernels check no index, and a parameter's ``data`` can be replaced at any time."""
    if not same_shapes:
        raise ValueError("a weight changed its shape after the distribution was built")
