"""The forward and the backward pass of the kernels, as one operation for autograd."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Schema
from . import runtime
from .arguments import as_matrix, as_rows, every_row, hidden_of, like_rows, require_shapes
from .backend import Layer, Shift
from .kernels import dense, densities, direct, gradient, grouping, scoring
from .kernels.arrays import REGISTER_BYTES
from .kernels.events import Events, list_events
from .kernels.language import ceiling
from .kernels.records import ROWS, Hidden, plan_of
from .kernels.strips import REGISTERS
from .kernels.threads import tasks_for
from .torch_backend import TorchBackend

CELL_WORK = 32  # multiply-adds that take about as long as copying or scoring one output
DENSE_SHARE = 0.2  # of ones, from which skipping the zeros no longer pays
DENSE_ROWS, DENSE_CELLS = 24, 2**12  # the fewest that fill vectors, and are worth counting


class Job(NamedTuple):
    schema: Schema
    relu: bool
    scored: bool  # whether the result is the cells' log-densities, rather than the outputs
    training: bool  # whether gradients are on

    @property
    def wide(self) -> bool:
        """Whether any column has several outputs."""
        return self.schema.outputs > len(self.schema)


class Passes(torch.autograd.Function):
    """Takes a ``Job``, standardised rows, and the fields of a ``Layer`` and of a ``Shift``."""

    @staticmethod
    def forward(ctx: Any, job: Job, z: Tensor, *weights: Any) -> Tensor:
        schema = job.schema
        plan = plan_of(schema)
        W, c, V, bias, U = weights
        shapes = z.shape[:-1], c.shape[:-1], bias.shape[:-1]
        batch = checks.broadcast("the value and the biases", *shapes)
        rows = every_row(z, batch)
        require_shapes(rows.shape[1] == len(schema) and bias.shape[-1] == schema.outputs)
        out = z.new_empty(ceiling(rows.shape[0], ROWS), schema.outputs, ROWS)

        hidden = hidden_of(schema, Layer(W, c, V), batch)
        may_be_dense = job.training and W.requires_grad and not z.requires_grad
        kept = _hidden_forward(job, hidden, as_rows(bias, batch), rows, out, may_be_dense)
        events = Events(None, None)
        if U is not None:
            require_shapes(U.shape[-2:] == (schema.outputs, schema.inputs))
            events = _events(schema, rows)
            direct.forward(_direct_tasks(schema, out), plan, events, as_matrix(U), out)

        tasks = tasks_for(out.numel() * CELL_WORK, out.shape[0])
        result = z.new_empty(*batch, len(schema) if job.scored else schema.outputs)
        cell_slopes = torch.empty_like(rows) if job.scored and z.requires_grad else None
        if job.scored:
            terms = as_rows(result, batch)
            densities.score(tasks, plan, rows, out, terms, cell_slopes, wide=job.wide)
        else:
            grouping.ungroup(tasks, plan, out, as_rows(result, batch))
        ctx.job = job
        ctx.save_for_backward(z, *weights, out if job.scored else None, cell_slopes, *events, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        job: Job = ctx.job
        z, W, c, V, bias, U, slopes, cell_slopes, *others = ctx.saved_tensors
        if torch.is_grad_enabled() or not runtime.is_plain(grad):
            return None, *_differentiable_backward(job, grad, [z, W, c, V, bias, U])
        schema = job.schema
        plan = plan_of(schema)
        events, kept = Events(*others[:2]), dense.SavedStates(*others[2:])
        _, wants_z, *wants_layer, _, wants_direct = ctx.needs_input_grad
        batch = grad.shape[:-1]

        g = grad.new_empty(ceiling(batch.numel(), ROWS), schema.outputs, ROWS)
        dbias = torch.zeros_like(as_rows(bias, batch))
        require_shapes(dbias.shape[1] == schema.outputs)
        tasks = tasks_for(g.numel() * CELL_WORK, len(schema))
        grouping.group_gradient(tasks, plan, as_rows(grad, batch), slopes, g, dbias)

        dz = dW = dc = dV = dU = None
        if wants_z:
            dz = grad.new_zeros(batch.numel(), len(schema))
            if cell_slopes is not None:
                dz.addcmul_(as_rows(grad, batch), cell_slopes)
            if U is not None:
                tasks = tasks_for(g.numel() * len(schema), len(g))
                direct.to_cells(tasks, plan, as_matrix(U), g, dz)
        if wants_direct:
            dU = grad.new_empty(schema.outputs, schema.inputs)
            direct.backward(_direct_tasks(schema, g), plan, events, g, dU)
            dU = dU.view(U.shape)
        if W.shape[-1] and (wants_z or any(wants_layer)):
            hidden = hidden_of(schema, Layer(W, c, V), batch)
            found = None if kept.final is None else _by_subtraction(job, hidden, g, kept)
            if found is None:
                events = _events(schema, every_row(z, batch)) if U is None else events
                found = _by_replay(job, hidden, g, events, batch.numel(), wants_z)
            dW = _total(found.W).view(W.shape)
            dc = like_rows(_total(found.c), c, batch)
            dV = _total(found.V).view(V.shape)
            dz = None if dz is None else dz + found.z.sum(0)
        dz = None if dz is None else dz.view(*batch, -1)
        return None, dz, dW, dc, dV, like_rows(dbias, bias, batch), dU


def _hidden_forward(
    job: Job, hidden: Hidden, bias: Tensor, rows: Tensor, out: Tensor, may_be_dense: bool
) -> dense.SavedStates:
    """Write the grouped outputs, all but their direct terms."""
    count = rows.shape[0]
    units = hidden.W.shape[1]
    work = count * job.schema.outputs * units
    arguments = plan_of(job.schema), hidden, bias, rows, out
    if may_be_dense and units and _is_dense(job, rows):
        kept = dense.SavedStates(torch.empty_like(out), rows.new_empty(count, units))
        dense.forward(tasks_for(work, out.shape[0]), *arguments, kept)
        return kept
    tasks = tasks_for(work, count / (2 * scoring.SET))
    scoring.forward(tasks, *arguments, relu=job.relu, wide=job.wide)
    return dense.SavedStates(None, None)


def _is_dense(job: Job, rows: Tensor) -> bool:
    """Whether the ``dense`` kernels can serve, and would be the faster."""
    if not job.relu or job.wide or job.schema.any_one_hot:
        return False
    if rows.shape[0] < DENSE_ROWS or rows.numel() < DENSE_CELLS:
        return False
    return float(rows[:ROWS].mean()) > DENSE_SHARE


def _by_subtraction(
    job: Job, hidden: Hidden, g: Tensor, kept: dense.SavedStates
) -> gradient.Gradients | None:
    """The layer's gradients, unless rounding has kept the states from coming back to the bias.

    A bias of exactly 0 sits on the ReLU's kink, where the least rounding would matter.
    """
    if not hidden.c.all():
        return None
    tasks, gradients = _blank_gradients(hidden, g, kept.final.shape[0], 0)
    arrived = torch.empty_like(kept.final)
    dense.backward(tasks, plan_of(job.schema), hidden, kept, g, gradients, arrived)
    drift = arrived.view(-1, *hidden.c.shape).sub_(hidden.c).abs_().amax()
    allowed = torch.finfo(g.dtype).eps ** 0.6 * hidden.c.abs().amax()
    return gradients if drift <= allowed else None


def _by_replay(
    job: Job, hidden: Hidden, g: Tensor, events: Events, rows: int, wants_z: bool
) -> gradient.Gradients:
    tasks, gradients = _blank_gradients(hidden, g, rows, len(job.schema) if wants_z else 0)
    plan = plan_of(job.schema)
    gradient.backward(tasks, plan, hidden, events, g, gradients, relu=job.relu, wide=job.wide)
    return gradients


def _blank_gradients(
    hidden: Hidden, g: Tensor, rows: int, columns: int
) -> tuple[int, gradient.Gradients]:
    """The number of tasks, and the memory for their results."""
    units = hidden.W.shape[1]
    threads = tasks_for(g.numel() * units, math.inf)
    unit_tasks = min(threads, _strips(units, g))
    row_tasks = min(threads // unit_tasks, g.shape[0])
    return unit_tasks * row_tasks, gradient.Gradients(
        W=g.new_empty(row_tasks, *hidden.W.shape),
        c=g.new_zeros(row_tasks, *hidden.c.shape),
        V=g.new_empty(row_tasks, *hidden.V.shape),
        z=g.new_zeros(unit_tasks, rows, columns),
    )


def _total(parts: Tensor) -> Tensor:
    """The tasks' results added up. A lone one keeps its first dimension, and is not copied."""
    return parts.sum(0) if parts.shape[0] > 1 else parts


def _differentiable_backward(job: Job, grad: Tensor, saved: list[Any]) -> list[Tensor | None]:
    """The gradients by the torch backend, for second derivatives and batched cotangents."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these partial derivatives when one input is, or depends on, another.
        inputs: list[Any] = [None if t is None else t.view_as(t) for t in saved]
        z, W, c, V, bias, U = inputs
        function = TorchBackend().score if job.scored else TorchBackend().scan
        activation = "relu" if job.relu else "sigmoid"
        out = function(job.schema, activation, Layer(W, c, V), Shift(bias, U), z)
        needed = [t is not None and t.requires_grad for t in inputs]
        wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
        grads = iter(
            torch.autograd.grad(out, wanted, grad, create_graph=create_graph, allow_unused=True)
        )
    return [next(grads) if need else None for need in needed]


def _events(schema: Schema, rows: Tensor) -> Events:
    groups = ceiling(rows.shape[0], ROWS)
    room = ROWS * len(schema) + 1
    events = Events(
        rows.new_empty(groups, 4, room, dtype=torch.int32), rows.new_empty(groups, room)
    )
    list_events(tasks_for(rows.numel() * CELL_WORK, groups), plan_of(schema), rows, events)
    return events


def _direct_tasks(schema: Schema, grouped: Tensor) -> int:
    return tasks_for(grouped.numel() * len(schema), _strips(schema.outputs, grouped))


def _strips(count: int, like: Tensor) -> int:
    return ceiling(count * like.element_size(), REGISTERS * REGISTER_BYTES)
