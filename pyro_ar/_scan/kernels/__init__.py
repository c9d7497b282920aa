"""The recurrence, compiled by Numba: ``a += value * W[slot]``, ``output = V[o] . act(a)``.

Each kernel does share ``task`` of ``tasks``. A bias with B rows serves row n from ``n % B``, and
so do ``slots``, ``loc`` and ``scale``. Nothing here checks an index: ``Layout.sparse`` clamps the
slots, and ``fused`` checks the shapes.

All work on a *tile* of rows and a *block* of positions at a time. The block's weights then stay in
the second-level cache, while each *group* of the tile's rows takes its turn in the first.
"""

from typing import Any

import numba
import numpy as np

from .common import kernel
from .gradient import backward
from .sampling import sweep
from .scoring import forward


def _forward(tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        forward(np.int64(task), tasks, args)


def _backward(tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        backward(np.int64(task), tasks, args)


def _sweep(tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        sweep(np.int64(task), tasks, args)


# Numba cannot cache a function that takes a kernel as an argument, hence one wrapper for each.
THREADED = {
    forward: kernel(_forward, parallel=True),
    backward: kernel(_backward, parallel=True),
    sweep: kernel(_sweep, parallel=True),
}
