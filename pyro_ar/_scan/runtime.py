"""What is watching or sharing this process, as far as an opaque kernel must care."""

import multiprocessing
import os

import torch
from torch import Tensor

_PID = os.getpid()
_IMPORTED_AFTER_FORK = (
    multiprocessing.parent_process() is not None
    and multiprocessing.get_start_method(allow_none=True) == "fork"
)


def was_forked() -> bool:
    """Whether this is a forked child, where the parent's OpenMP threads hang or abort."""
    return _IMPORTED_AFTER_FORK or os.getpid() != _PID


def can_recompute() -> bool:
    """Whether checkpoints work, which they do not under tracing and ``torch.func``.

    Nor do they under forward-mode differentiation in older versions of torch.
    """
    return not (
        torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_transformed() -> bool:
    """Whether something is recording or rewriting torch operations, and would miss a kernel."""
    return (
        torch.compiler.is_compiling()
        or not can_recompute()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is just numbers in this processor's memory."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and torch._C._has_storage(tensor)
        and not tensor._is_zerotensor()
        and not tensor.is_neg()
    )
