"""Run a kernel's tasks on Numba's threads.

The parallel loop calls the kernel by its address. Calling it by name would make Numba optimise the
whole kernel three more times, which doubles the wait for a cold cache.
"""

import threading
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from .common import kernel

_pool = threading.Lock()
_addresses: dict[tuple[Any, ...], int] = {}


def run(function: Any, tasks: int, *args: Any) -> None:
    """Run every task, on Numba's threads only if they are free: some pools are not reentrant."""
    if tasks > 1 and _pool.acquire(blocking=False):
        threads = torch.get_num_threads()
        try:
            before = numba.get_num_threads()
            numba.set_num_threads(tasks)
            try:
                _in_parallel(_address(function, args), tasks, args)
            finally:
                numba.set_num_threads(before)
        finally:
            if torch.get_num_threads() != threads:  # starting the pool resets OpenMP's count
                torch.set_num_threads(threads)
            _pool.release()
    else:
        for task in range(tasks):
            function(task, tasks, args)


def _address(function: Any, args: tuple[Any, ...]) -> int:
    """Where the kernel is, compiled for these arguments. The key holds all that decides a type."""
    key = function, *((a.dtype, a.ndim, a.flags.num) for a in map(np.asarray, args))
    if key not in _addresses:
        signature = numba.int64, numba.int64, numba.typeof(args)
        function.compile(signature)
        compiled = function.overloads[signature]
        _addresses[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    return _addresses[key]


@intrinsic
def _call(typing: Any, address: Any, task: Any, tasks: Any, args: Any) -> Any:
    types = numba.int64, numba.int64, args

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        pointer = convention.get_function_type(numba.none, types).as_pointer()
        callee = builder.inttoptr(values[0], pointer)
        status, _ = convention.call_function(builder, callee, numba.none, types, values[1:])
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value()

    return numba.none(address, *types), generate


def _loop(address: int, tasks: int, args: tuple[Any, ...]) -> None:
    for task in numba.prange(tasks):
        _call(address, task, tasks, args)


_in_parallel = kernel(_loop, parallel=True)
