"""New parameters, where their random starting values come from, and a context's shift."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._tensors import linear
from .._variables import Noise

_generator: contextvars.ContextVar[torch.Generator | None] = contextvars.ContextVar(
    "generator", default=None
)


def weight(*shape: int, std: float = 0.0) -> nn.Parameter:
    """A parameter drawn from N(0, std**2)."""
    checks.fits("a weight", *shape)
    if not std:
        return nn.Parameter(torch.zeros(shape))
    if (generator := _generator.get()) is None:
        return nn.Parameter(std * torch.randn(shape))
    drawn = torch.randn(shape, generator=generator, device="cpu")
    return nn.Parameter(torch.empty(shape).copy_(std * drawn))


def shifted_bias(bias: Tensor, context: Tensor | None, context_weight: Tensor | None) -> Tensor:
    """A bias (O,), plus the linear terms (..., O) of any standardised context (..., C)."""
    if context is None:
        return bias
    assert context_weight is not None
    return bias + linear(context, context_weight)


@contextlib.contextmanager
def keeping_frozen(module: nn.Module) -> Iterator[None]:
    """Undo whatever is written to a module's frozen parameters."""
    frozen = [(p, p.clone()) for p in module.parameters() if not p.requires_grad]
    yield
    for parameter, value in frozen:
        parameter.copy_(value)


@contextlib.contextmanager
def drawing_from(noise: Noise) -> Iterator[None]:
    """Let the modules that this thread builds draw from ``noise``, and not the global stream."""
    token = _generator.set(noise.generator)
    try:
        yield
    finally:
        _generator.reset(token)
