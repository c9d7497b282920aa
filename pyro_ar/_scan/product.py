"""Many small linear maps that each read some of the same inputs, as one matrix product.

Torch would first copy each map's inputs, and multiply the unused ones too. The kernels do neither,
and sum each row's terms in one order, whichever rows lie beside it.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._tensors import constant, take
from . import runtime


def gathered_product(
    weight: Tensor, x: Tensor, sources: np.ndarray, bias: Tensor | None = None
) -> Tensor:
    """``out[m, b, o, n]`` is the sum over k of ``weight[m, b, k, o] * x[m, sources[b, k], n]``.

    Args:
        weight: (..., M, B, K, O), for B maps of each of M members.
        x: (..., M, F, N), or (..., 1, F, N) if the members have the same inputs.
        sources: (B, K), where an index of F or more stands for an input of 0.
        bias: (..., M, B, O), which is added.
    """
    if bias is None:
        bias = weight.new_zeros(*weight.shape[-4:-2], weight.shape[-1])
    if _suits_the_kernels(weight, x, sources, bias):
        return _Compiled.apply(weight.contiguous(), x.contiguous(), sources, bias.contiguous())
    return torch.einsum("...ko,...kn->...on", weight, _gathered(x, sources)) + bias.unsqueeze(-1)


def _gradients_in_torch(
    weight: Tensor, x: Tensor, sources: np.ndarray, grad: Tensor
) -> tuple[Tensor, Tensor]:
    index = constant(sources.clip(max=x.shape[-2]).ravel(), x)
    each = (weight @ grad).reshape(len(weight), len(index), x.shape[-1])
    dx = each.new_zeros(len(weight), x.shape[-2] + 1, x.shape[-1]).index_add(-2, index, each)
    return _gathered(x, sources) @ grad.mT, dx[:, :-1].sum_to_size(x.shape)


def _gathered(x: Tensor, sources: np.ndarray) -> Tensor:
    """Each map's inputs (..., M, B, K, N)."""
    padded = torch.cat([x, x.new_zeros(*x.shape[:-2], 1, x.shape[-1])], -2)
    gathered = take(padded, sources.clip(max=int(x.shape[-2])).ravel(), -2)
    return gathered.unflatten(-2, sources.shape)


def _suits_the_kernels(weight: Tensor, x: Tensor, sources: np.ndarray, bias: Tensor) -> bool:
    if runtime.is_transformed() or (weight.dim(), x.dim()) != (4, 3):
        return False
    members, blocks, slots, outputs = weight.shape
    if (sources.shape, bias.shape) != ((blocks, slots), (members, blocks, outputs)):
        return False
    if x.shape[0] not in (1, members) or x.dtype not in (torch.float32, torch.float64):
        return False
    suit = (t.dtype == x.dtype and t.numel() > 0 and runtime.is_plain(t) for t in (weight, x, bias))
    return all(suit) and runtime.kernels_work()


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, sources: np.ndarray, bias: Tensor) -> Tensor:
        from .kernels import product, threads  # on first use, since they import Numba

        members, blocks, _, outputs = weight.shape
        out = x.new_empty(members, blocks, outputs, x.shape[-1])
        ctx.tasks = threads.tasks_for(weight.numel() * x.shape[-1], math.inf)
        ctx.sources = sources
        ctx.save_for_backward(weight, x)
        product.forward(ctx.tasks, weight, bias, x, constant(sources, x), out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from .kernels import product

        weight, x = ctx.saved_tensors
        dbias = grad.sum(-1) if ctx.needs_input_grad[3] else None
        if torch.is_grad_enabled() or not runtime.is_plain(grad):  # it is differentiated again
            return *_gradients_in_torch(weight, x, ctx.sources, grad), None, dbias
        grad = grad.contiguous()
        sources = constant(ctx.sources, x)
        dweight = dx = None
        if ctx.needs_input_grad[0]:
            dweight = torch.empty_like(weight)
            product.to_weights(ctx.tasks, x, grad, sources, dweight)
        if ctx.needs_input_grad[1]:
            dx = x.new_zeros(len(weight), *x.shape[1:])
            product.to_inputs(ctx.tasks, weight, grad, sources, dx)
            dx = dx.sum_to_size(x.shape)
        return dweight, dx, None, dbias
