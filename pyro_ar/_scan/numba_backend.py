"""The kernels as torch operations: shapes, threads and autograd."""

import functools
import math
import os
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Schema
from . import runtime
from .backend import Backend, Layer, Steps
from .kernels import gradient, sampling, scoring, simd
from .kernels.threads import run
from .torch_backend import TorchBackend

MIN_THREADED_WORK = 2**19  # multiply-adds below which waking a thread costs more than it saves
# A fork leaves OpenMP's threads behind, and torch would wait for them forever in the child.
if os.name == "posix":
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
if runtime.was_forked():  # before this module could ask to be told
    torch.set_num_threads(1)


class NumbaBackend(Backend):
    def scan(self, schema: Schema, activation: str, layer: Layer, z: Tensor) -> Tensor:
        return _Scan.apply(schema, activation, z, *layer)

    def sweep(
        self, schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
    ) -> tuple[Tensor, Tensor]:
        span = schema.span(steps.start, steps.stop)
        batch = x.shape[:-1]
        x = x.clone(memory_format=torch.contiguous_format)
        out = steps.bias.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
        plan = sampling.Plan(
            order=schema.order[: steps.stop],
            input_start=schema.input_start,
            one_hot=schema.one_hot,
            output_start=span.schema.output_start,
            output_rows=span.outputs,
            rules=_rules(span.schema),
        )
        W, c, V = _weights(schema, layer, batch)
        network = sampling.Network(W, c, V, _matrix(steps.direct), relu=activation == "relu")
        tails = steps.units.tails
        rows = sampling.Rows(
            loc=_rows(steps.units.loc, batch),
            scale=_rows(steps.units.scale, batch),
            tails=np.empty((1, 0), W.dtype) if tails is None else _rows(tails.flatten(-2), batch),
            choice=_rows(steps.uniforms.choice, batch),
            deviate=_rows(span.schema.deviates(steps.uniforms), batch),
            x=_rows(x, batch),
            out=_rows(out, batch),
        )
        assert len(rows.choice) == len(rows.deviate) == len(rows.x)
        tasks = _row_tasks(batch, out.numel() * (W.shape[1] + len(schema)))
        run(sampling.sweep, tasks, *plan, *network, *rows)
        return x, out


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schema: Schema, activation: str, z: Tensor, *weights: Tensor) -> Tensor:
        layer = Layer(*weights)
        shapes = z.shape[:-1], layer.hidden_bias.shape[:-1]
        batch = checks.broadcast("the value and hidden_bias", *shapes)
        ctx.schema = schema
        ctx.activation = activation
        ctx.known = _known(schema, activation, layer, z, batch)
        ctx.save_for_backward(z, *layer)
        out = z.new_zeros(*batch, schema.outputs)
        tasks = _row_tasks(batch, out.numel() * layer.hidden_bias.shape[-1])
        run(scoring.forward, tasks, *ctx.known, out.numpy().reshape(-1, schema.outputs))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, W, c, V = ctx.saved_tensors
        if torch.is_grad_enabled() or not runtime.is_plain(grad):
            return None, None, *_differentiable_backward(ctx, grad)
        known: scoring.Known = ctx.known
        batch = grad.shape[:-1]
        rows = math.prod(batch)
        hidden = W.shape[-1]
        threads = _threads(grad.numel() * hidden)
        unit_tasks = min(threads, -(-hidden * W.element_size() // simd.BYTES))
        row_tasks = min(threads // unit_tasks, -(-rows // gradient.GROUP))
        wants_z = ctx.needs_input_grad[2]
        parts = gradient.Gradients(  # torch's zeros are aligned, unlike NumPy's
            W=W.new_zeros(row_tasks, *known.W.shape).numpy(),
            c=W.new_zeros(row_tasks, *known.c.shape).numpy(),
            V=W.new_zeros(row_tasks, *known.V.shape).numpy(),
            values=W.new_zeros(unit_tasks, rows if wants_z else 0, len(ctx.schema)).numpy(),
        )
        run(gradient.backward, unit_tasks * row_tasks, *known, _rows(grad, batch), *parts)
        dW, dc, dV, dz = (part[0] if len(part) == 1 else part.sum(0) for part in parts)
        if wants_z:
            dz[:, ctx.schema.one_hot] = 0
        # Autograd sums a gradient over the dimensions in which its input was broadcast.
        return (
            None,
            None,
            torch.from_numpy(dz.reshape(*batch, -1)) if wants_z else None,
            torch.from_numpy(dW.reshape(W.shape)),
            torch.from_numpy(dc.reshape(c.shape if dc.size == c.numel() else (*batch, hidden))),
            torch.from_numpy(dV.reshape(V.shape)),
        )


def _differentiable_backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The gradients by the torch backend, for second derivatives and batched cotangents."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these partial derivatives when one input is, or depends on, another.
        z, *weights = inputs = [t.view_as(t) for t in ctx.saved_tensors]
        out = TorchBackend().scan(ctx.schema, ctx.activation, Layer(*weights), z)
        wanted = [t for t in inputs if t.requires_grad]
        grads = iter(
            torch.autograd.grad(out, wanted, grad, create_graph=create_graph, allow_unused=True)
        )
    return [next(grads) if t.requires_grad else None for t in inputs]


@functools.lru_cache(maxsize=256)
def _rules(schema: Schema) -> np.ndarray:
    return np.array([variable.rule for variable in schema], dtype=float)


def _known(
    schema: Schema, activation: str, layer: Layer, z: Tensor, batch: torch.Size
) -> scoring.Known:
    slots = schema.input_start[None, :-1]
    values = z if z.shape[:-1] == batch else z.expand(*batch, -1)
    if schema.any_one_hot:
        index, values = schema.sparse(values)
        slots = _rows(index, batch)
    W, c, V = _weights(schema, layer, batch)
    relu = activation == "relu"
    return scoring.Known(
        schema.order, schema.output_start, slots, _rows(values, batch), W, c, V, relu
    )


def _weights(schema: Schema, layer: Layer, batch: torch.Size) -> tuple[np.ndarray, ...]:
    W = _matrix(layer.input_weight)
    c = _rows(layer.hidden_bias, batch)
    V = _matrix(layer.output_weight)
    if (W.shape, V.shape) != ((schema.inputs, c.shape[1]), (schema.outputs, c.shape[1])):
        raise ValueError("a weight changed its shape after the distribution was built")
    return W, c, V


def _matrix(weight: Tensor) -> np.ndarray:
    return np.ascontiguousarray(weight.numpy(force=True).reshape(weight.shape[-2:]))


def _rows(tensor: Tensor, batch: torch.Size) -> np.ndarray:
    """A matrix of B rows, of which row ``n % B`` belongs to row n of the flattened batch."""
    array = tensor.numpy(force=True)
    rows = math.prod(array.shape[:-1])
    if rows > 1 and array.shape[:-1] != batch[len(batch) - array.ndim + 1 :]:
        array = np.broadcast_to(array, (*batch, array.shape[-1])).copy()
        rows = math.prod(batch)
    return np.ascontiguousarray(array.reshape(rows, array.shape[-1]))


def _row_tasks(batch: torch.Size, work: int) -> int:
    groups = -(-math.prod(batch) // scoring.GROUP)
    return min(groups, _threads(work))


def _threads(work: int) -> int:
    if work < MIN_THREADED_WORK or runtime.was_forked():
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
