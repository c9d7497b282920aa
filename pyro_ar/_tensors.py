"""Small tensor operations that several packages share."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from . import _checks as checks

KEPT_CONSTANTS = 4096  # on devices: a few for each column of a wide row


def constant(values: ArrayLike, like: Tensor) -> Tensor:
    """Indices, flags or floats on the device of ``like``, and the floats in its dtype.

    A device gets each array once, since an upload would make it wait. Never write to the result.
    """
    array = np.asarray(values)
    if like.is_meta or torch.compiler.is_compiling():  # which cannot trace an array's dtype
        tensor = torch.as_tensor(array, device="cpu")
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)
    dtype = like.dtype if array.dtype.kind == "f" else None
    if like.is_cpu:
        return torch.from_numpy(array) if dtype is None else torch.from_numpy(array).to(dtype)
    return _uploaded(array.tobytes(), array.shape, array.dtype, dtype, like.device)


@functools.lru_cache(maxsize=KEPT_CONSTANTS)
@torch.inference_mode(False)
def _uploaded(
    data: bytes,
    shape: tuple[int, ...],
    kind: np.dtype,
    dtype: torch.dtype | None,
    device: torch.device,
) -> Tensor:
    return torch.tensor(np.frombuffer(data, kind).reshape(shape), dtype=dtype, device=device)


def take(x: Tensor, index: np.ndarray, dim: int = -1) -> Tensor:
    """Select along ``dim`` by a NumPy index."""
    where = constant(index, x)
    if dim == -1 and x.dim() > 1:  # several times faster than index_select on the last dimension
        return x.gather(-1, where.expand(*x.shape[:-1], -1))
    return x.index_select(dim, where)


def mapped(function: Callable[[Tensor], Tensor], record: Any) -> Any:
    """A tensor or nested named tuples, with a function applied to each tensor."""
    if isinstance(record, Tensor):
        return function(record)
    if isinstance(record, tuple):
        return type(record)(*(mapped(function, field) for field in record))
    return record


def thinned(rows: Tensor, most: int) -> Tensor:
    """At most so many of the rows, evenly spaced."""
    return rows[:: math.ceil(len(rows) / most) or 1]


def entry(values: Tensor, index: Tensor) -> Tensor:
    """``values[..., index]`` (...), with the leading dimensions broadcast."""
    shape = checks.broadcast("parameters and values", values.shape[:-1], index.shape)
    index = index.expand(shape).unsqueeze(-1)
    return values.expand(*shape, -1).gather(-1, index).squeeze(-1)


def joined(parts: list[Tensor]) -> Tensor:
    """Concatenate along the last dimension, and broadcast the others."""
    shape = torch.broadcast_tensors(*(part[..., :0] for part in parts))[0].shape[:-1]
    return torch.cat([part.expand(*shape, -1) for part in parts], -1)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x`` (..., I) times ``weight`` (..., I, O), never copying a batched weight for each row."""
    return x @ weight if weight.dim() == 2 else torch.einsum("...i,...io->...o", x, weight)


def widened(x: Tensor) -> Tensor:
    """``x`` in at least float32."""
    return x if x.dtype == torch.float64 else x.float()


def precise(x: Tensor) -> Tensor:
    """``x`` in the dtype of long sums: float64 on the CPU, which other devices may lack."""
    return x.double() if x.is_cpu else widened(x)


def log_sum(x: Tensor, dims: list[int]) -> Tensor:
    """``logsumexp``, whose gradient is 0 rather than NaN where all terms are impossible."""
    return normalize(x, dims)[0]


def normalize(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """``logsumexp`` and ``softmax``. Where all terms are impossible, shares and gradients are 0."""
    top = x.detach().amax(dims, keepdim=True)
    terms = (x - top.nan_to_num(neginf=0)).exp_()
    total = terms.sum(dims, keepdim=True) + top.isneginf()
    return (total.log() + top).squeeze(dims), terms.detach() / total.detach()


def log_mean(log_probs: Tensor) -> Tensor:
    """The log of the mean over the first dimension."""
    return log_sum(log_probs, [0]) - math.log(len(log_probs))


def responsibility(log_probs: Tensor) -> Tensor:
    """Softmax over the first dimension. Where all are impossible, all share alike."""
    return log_probs.masked_fill((log_probs == -math.inf).all(0), 0).softmax(0)


def pick(logits: Tensor, uniform: Tensor, dim: int = -1) -> Tensor:
    """Invert the CDF of the softmax along ``dim``. An impossible category is never picked."""
    total = widened(logits).softmax(dim).cumsum(dim)
    below, whole = total.tensor_split([-1], dim)
    return (below <= uniform.unsqueeze(dim) * whole).sum(dim)


def choose(weights: Tensor, uniform: Tensor) -> Tensor:
    """Indices (n, R) at the quantiles ``uniform`` (n, R) of ``weights`` (K, R)."""
    total = weights.T.cumsum(-1).contiguous()
    target = (uniform.T * total[:, -1:]).contiguous()
    return torch.searchsorted(total, target, right=True).clamp(max=len(weights) - 1).T
