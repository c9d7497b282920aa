"""Run a kernel's tasks side by side.

Numba's threads do that where they are safe. Its parallel loop calls the kernel by its address.
Calling it by name would make Numba optimise the whole kernel three more times, which doubles the
wait for a cold cache.
"""

import functools
import multiprocessing
import os
import threading
from queue import SimpleQueue
from typing import Any

import numba
import numpy as np
import torch
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from .common import kernel

_pool = threading.Lock()
_addresses: dict[tuple[Any, ...], int] = {}

# A fork waits for a thread that is compiling, since nothing in the child would free its lock.
if os.name == "posix":
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def run(function: Any, tasks: int, *args: Any) -> None:
    """Run every task, on this thread alone if another caller is keeping the processors busy."""
    if tasks > 1 and _pool.acquire(blocking=False):
        try:
            # Workqueue aborts the process if the program's own Numba code uses it at the same time.
            if _layer() == "workqueue":
                _on_python_threads(function, tasks, args)
            else:
                _on_numba_threads(function, tasks, args)
        finally:
            _pool.release()
    else:
        for task in range(tasks):
            function(task, tasks, args)


@functools.cache
def _layer() -> str:
    """Start Numba's threading layer, undo the two settings that this changes, and name it."""
    threads = torch.get_num_threads()
    start_method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(start_method, force=True)
    return numba.threading_layer()


def _on_python_threads(function: Any, tasks: int, args: tuple[Any, ...]) -> None:
    outcomes: SimpleQueue[Exception | None] = SimpleQueue()
    for task in range(1, tasks):
        _worker(task).put((functools.partial(function, task, tasks, args), outcomes))
    function(0, tasks, args)
    for _ in range(1, tasks):
        if error := outcomes.get():
            raise error


@functools.cache
def _worker(task: int) -> SimpleQueue[Any]:
    """The queue of a lasting thread. An executor would refuse work once the main thread ends."""
    jobs: SimpleQueue[Any] = SimpleQueue()

    def do(job: Any, outcomes: SimpleQueue[Exception | None]) -> None:
        try:
            outcomes.put(job())
        except Exception as error:
            outcomes.put(error)

    def serve() -> None:
        while True:
            do(*jobs.get())

    threading.Thread(target=serve, name=f"pyro_ar-{task}", daemon=True).start()
    return jobs


def _on_numba_threads(function: Any, tasks: int, args: tuple[Any, ...]) -> None:
    before = numba.get_num_threads()
    numba.set_num_threads(tasks)
    try:
        failures = _in_parallel(_address(function, args), tasks, args)
    finally:
        numba.set_num_threads(before)
    if failures:  # nothing else in a kernel can raise
        raise MemoryError(f"{failures} of {tasks} threads could not allocate their scratch memory")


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
    """Run one task, and say whether it failed: Numba would drop an error raised on its threads."""
    types = numba.int64, numba.int64, args

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        pointer = convention.get_function_type(numba.none, types).as_pointer()
        callee = builder.inttoptr(values[0], pointer)
        status, _ = convention.call_function(builder, callee, numba.none, types, values[1:])
        return status.is_error

    return numba.boolean(address, *types), generate


def _loop(address: int, tasks: int, args: tuple[Any, ...]) -> int:
    failures = 0
    for task in numba.prange(tasks):
        failures += _call(address, task, tasks, args)
    return failures


_in_parallel = kernel(_loop, parallel=True)
