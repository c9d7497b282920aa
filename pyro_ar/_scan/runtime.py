"""Whether a kernel can serve: on this installation, under torch's transforms, for a tensor."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _torch_internals as internals

_failed = False


def kernels_work() -> bool:
    """Whether the Numba backend may be used. The first call imports Numba and tries it."""
    _try_numba()
    return not _failed


def _give_up_kernels(library: str, error: Exception) -> None:
    """Use the torch backend from now on."""
    global _failed
    if not _failed:
        _failed = True
        warnings.warn(
            f"pyro_ar cannot use its compiled kernels with this installation of {library} "
            f"({type(error).__name__}: {error}). It goes on in plain torch, which is slower",
            RuntimeWarning,
            stacklevel=2,
        )


def has_bfloat16() -> bool:
    """Whether the processor is known to multiply bfloat16 matrices itself, not by emulation."""
    if not kernels_work():
        return False
    from .kernels import numba_internals

    return "+avx512bf16" in numba_internals.HOST_FEATURES


@functools.cache
def _try_numba() -> None:
    try:
        from .kernels import compiler

        compiler.self_test()
    except Exception as error:  # a mismatch of versions can surface as any kind of error
        _give_up_kernels("Numba", error)


def _false_if_torch_has_changed(question: Callable[..., bool]) -> Callable[..., bool]:
    """Without an answer a kernel could silently lose gradients, so the kernels are given up."""

    @functools.wraps(question)
    def ask(*tensors: Tensor) -> bool:
        try:
            return question(*tensors)
        except (AttributeError, TypeError) as error:
            _give_up_kernels("torch", error)
            return False

    return ask


@_false_if_torch_has_changed
def can_recompute() -> bool:
    """Whether checkpoints work, which they do not under tracing and ``torch.func``.

    Nor do they under forward-mode differentiation in older versions of torch.
    """
    return not (torch.jit.is_tracing() or internals.in_function_transform())


@_false_if_torch_has_changed
def is_transformed() -> bool:
    """Whether something is recording or rewriting torch operations, and would miss a kernel."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or internals.in_function_transform()
        or internals.in_dispatch_mode()
    )


@_false_if_torch_has_changed
def is_plain(*tensors: Tensor) -> bool:
    """Whether each tensor is just numbers in this processor's memory."""
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
            return False
        if not internals.has_memory(tensor) or tensor.is_neg():
            return False
    return True
