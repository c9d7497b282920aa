"""Rows (..., D) whose memory holds one column after another.

Torch is several times faster along the many rows of a batch than along the few cells of a row.
Arithmetic keeps the layout of its operands, so only selecting and joining need to know of it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._tensors import constant


def take_columns(x: Tensor, index: np.ndarray) -> Tensor:
    """``x[..., index]``."""
    return x.movedim(-1, 0).index_select(0, constant(index, x)).movedim(0, -1)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """``x[rows]``, in the layout that ``x`` has."""
    if x.dim() == 2 and x.stride(0) == 1:
        return x.T.gather(1, rows.expand(x.shape[1], -1)).T
    return x.index_select(0, rows)


def join_columns(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate along the last dimension, and broadcast the others."""
    shapes = [part.shape[:-1] for part in parts]
    if any(shape != shapes[0] for shape in shapes):
        shape = checks.broadcast("the rows", *shapes)
        parts = [part.expand(*shape, -1) for part in parts]
    return torch.cat([part.movedim(-1, 0) for part in parts]).movedim(0, -1)


def columnar(x: Tensor) -> Tensor:
    """The same rows, in this layout."""
    return x.movedim(-1, 0).contiguous().movedim(0, -1)


def ahead(x: Tensor) -> Tensor:
    """From members' rows (..., M, D) to (D, M, ...)."""
    return x.movedim((-1, -2), (0, 1))


def behind(x: Tensor) -> Tensor:
    """The reverse of ``ahead``."""
    return x.movedim((0, 1), (-1, -2))
