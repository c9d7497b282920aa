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
from .._layout import Layout
from .._variables import BIN_FLOOR, SCALE_FLOOR, Integer, Nominal, Real, Variable
from . import blocked, runtime
from .kernels import gradient, sampling, scoring, simd
from .kernels.threads import run
from .network import Hidden, Sweep

MIN_THREADED_WORK = 2**19  # multiply-adds below which waking a thread costs more than it saves
# A fork leaves OpenMP's threads behind, and torch would wait for them forever in the child.
if os.name == "posix":
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def scan(layout: Layout, activation: str, z: Tensor, layer: Hidden) -> Tensor:
    """See ``blocked.scan``."""
    return _Scan.apply(layout, activation, z, *layer)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, activation: str, z: Tensor, *layer: Tensor) -> Tensor:
        batch, args = _arguments(layout, activation, z, Hidden(*layer))
        ctx.layout, ctx.activation, ctx.args = layout, activation, args
        ctx.save_for_backward(z, *layer)
        out = z.new_zeros(*batch, layout.outputs)
        groups = -(-math.prod(batch) // scoring.GROUP)
        tasks = min(groups, _threads(out.numel() * layer[0].shape[-1]))
        run(scoring.forward, tasks, *args, out.numpy().reshape(-1, layout.outputs))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, W, c, V = ctx.saved_tensors
        if torch.is_grad_enabled() or not runtime.is_plain(grad):
            return None, None, *_differentiable_backward(ctx, grad)
        batch, args, H = grad.shape[:-1], ctx.args, W.shape[-1]
        rows, threads = math.prod(batch), _threads(grad.numel() * H)
        unit_tasks = min(threads, -(-H * W.element_size() // simd.BYTES))
        row_tasks = min(threads // unit_tasks, -(-rows // gradient.GROUP))
        wanted = ctx.needs_input_grad[2]
        shapes = [(row_tasks, *array.shape) for array in args[4:7]]
        shapes.append((unit_tasks, rows * wanted, len(ctx.layout)))
        results = [W.new_zeros(shape).numpy() for shape in shapes]  # aligned, unlike NumPy's
        run(gradient.backward, unit_tasks * row_tasks, *args, _rows(grad, batch), *results)
        dW, dc, dV, dz = (parts[0] if len(parts) == 1 else parts.sum(0) for parts in results)
        if wanted:
            dz[:, ctx.layout.one_hot] = 0
        # Autograd sums a gradient over the dimensions in which its input was broadcast.
        return (
            None,
            None,
            torch.from_numpy(dz.reshape(*batch, -1)) if wanted else None,
            torch.from_numpy(dW.reshape(W.shape)),
            torch.from_numpy(dc.reshape(c.shape if dc.size == c.numel() else (*batch, H))),
            torch.from_numpy(dV.reshape(V.shape)),
        )


def _differentiable_backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    """The gradients by the torch path, for second derivatives and batched cotangents."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these partial derivatives when one input is, or depends on, another.
        z, *layer = inputs = [t.view_as(t) for t in ctx.saved_tensors]
        out = blocked.scan(ctx.layout, ctx.activation, z, Hidden(*layer))
        wanted = [t for t in inputs if t.requires_grad]
        grads = iter(
            torch.autograd.grad(out, wanted, grad, create_graph=create_graph, allow_unused=True)
        )
    return [next(grads) if t.requires_grad else None for t in inputs]


def sweep(
    layout: Layout, activation: str, start: int, stop: int, x: Tensor, layer: Hidden, extra: Sweep
) -> tuple[Tensor, Tensor]:
    """See ``blocked.sweep``."""
    (part, index), batch = layout.span(start, stop), x.shape[:-1]
    x = x.clone(memory_format=torch.contiguous_format)
    out = extra.bias.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
    W, c, V = _weights(layout, layer, batch)
    tables = layout.order[:stop], layout.input_start, layout.one_hot, part.output_start, index
    by_row = extra.loc, extra.scale, extra.uniform, extra.deviate, x, out
    groups = -(-math.prod(batch) // scoring.GROUP)
    run(
        sampling.sweep,
        min(groups, _threads(out.numel() * (W.shape[1] + len(layout)))),
        *(*tables, _rules(part), W, c, V, _matrix(extra.direct), activation == "relu"),
        *(_rows(t, batch) for t in by_row),
    )
    return x, out


@functools.lru_cache(maxsize=256)
def _rules(layout: Layout) -> np.ndarray:
    return np.array([_rule(variable) for variable in layout], dtype=float)


def _rule(variable: Variable) -> tuple[float, ...]:
    """A variable as ``sampling.draw`` reads it: kind, logits, components, floor and bounds."""
    if isinstance(variable, Real):
        return sampling.REAL, variable.logits, variable.components, SCALE_FLOOR, 0, 0
    if isinstance(variable, Integer):
        return sampling.INTEGER, variable.logits, variable.components, BIN_FLOOR, *variable.bounds
    kind = sampling.NOMINAL if isinstance(variable, Nominal) else sampling.BINARY
    return kind, variable.outputs, 0, 0, 0, 0


def _arguments(
    layout: Layout, activation: str, z: Tensor, layer: Hidden
) -> tuple[torch.Size, tuple[Any, ...]]:
    batch = checks.broadcast(
        "the value and hidden_bias", z.shape[:-1], layer.hidden_bias.shape[:-1]
    )
    slots, values = (
        layout.input_start[None, :-1],
        z.expand(*batch, -1) if z.shape[:-1] != batch else z,
    )
    if layout.any_one_hot:
        index, values = layout.sparse(values)
        slots = _rows(index, batch)
    data = slots, _rows(values, batch), *_weights(layout, layer, batch)
    return batch, (layout.order, layout.output_start, *data, activation == "relu")


def _weights(layout: Layout, layer: Hidden, batch: torch.Size) -> tuple[np.ndarray, ...]:
    W, c, V = _matrix(layer[0]), _rows(layer[1], batch), _matrix(layer[2])
    if (W.shape, V.shape) != ((layout.inputs, c.shape[1]), (layout.outputs, c.shape[1])):
        raise ValueError("a weight changed its shape after the distribution was built")
    return W, c, V


def _matrix(weight: Tensor) -> np.ndarray:
    return np.ascontiguousarray(weight.numpy(force=True).reshape(weight.shape[-2:]))


def _rows(tensor: Tensor, batch: torch.Size) -> np.ndarray:
    """A matrix of B rows, of which row ``n % B`` belongs to row n of the flattened batch."""
    array = tensor.numpy(force=True)
    rows = math.prod(array.shape[:-1])
    if rows > 1 and array.shape[:-1] != batch[len(batch) - array.ndim + 1 :]:
        array, rows = np.broadcast_to(array, (*batch, array.shape[-1])).copy(), math.prod(batch)
    return np.ascontiguousarray(array.reshape(rows, array.shape[-1]))


def _threads(work: int) -> int:
    if work < MIN_THREADED_WORK or runtime.was_forked():
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
