"""The order in which a row's columns are generated."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor

from .. import _checks as checks

Order: TypeAlias = Sequence[int] | Tensor | np.ndarray | None


def permutation(order: Order, size: int) -> tuple[int, ...]:
    """Check a user's ``order`` of ``size`` columns. None is the identity."""
    if order is None:
        return tuple(range(size))
    listed = order.tolist() if isinstance(order, Tensor | np.ndarray) else order
    if not isinstance(listed, Sequence):
        raise TypeError(f"order must be a sequence or a tensor of columns, found {order!r}")
    columns = tuple(checks.whole("each entry of order", column) for column in listed)
    absent = sorted(set(range(size)) - set(columns))
    if absent or len(columns) != size:
        found = f"column {absent[0]} is absent" if absent else f"it has {len(columns)} entries"
        raise ValueError(f"order must be a permutation of 0 to {size - 1}, but {found}")
    return columns
