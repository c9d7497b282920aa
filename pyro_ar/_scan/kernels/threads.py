"""Run a kernel's tasks side by side, on Numba's threads where those are safe.

Python's own threads serve elsewhere. They are safe everywhere, but must compete with torch's, which
spin between operations: on two cores, a gradient or a fit then takes up to 1.8 times as long.
"""

import functools
import math
import multiprocessing
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic

from . import cache
from .language import INDEX
from .numba_internals import COMPILER_LOCK, parallel_function

SIGNATURE = numba.int64(numba.int64, numba.int64, numba.int64)
MIN_THREADED_WORK = 2**19  # multiply-adds below which waking a thread costs more than it saves

_pool = threading.Lock()


def _start_method() -> str | None:
    """How ``multiprocessing`` started this process, if it did."""
    if multiprocessing.parent_process() is None:
        return None
    return multiprocessing.get_start_method(allow_none=True)


_forked = _start_method() in ("fork", "forkserver")  # so it has none of its parent's threads


def _after_a_fork() -> None:
    global _forked
    _forked = True
    COMPILER_LOCK.release()
    _worker.cache_clear()
    torch.set_num_threads(1)


# A fork leaves OpenMP's threads behind, and torch would wait for them forever in the child. It also
# waits for a thread that is compiling, since nothing in the child would free that thread's lock.
if os.name == "posix":
    os.register_at_fork(
        before=COMPILER_LOCK.acquire,
        after_in_parent=COMPILER_LOCK.release,
        after_in_child=_after_a_fork,
    )
# A fork from before that hook was in place needs the same. A fork server has done no work, though.
if _start_method() == "fork":
    torch.set_num_threads(1)


class Code(NamedTuple):
    """A compiled kernel. Given a task's number, their count and a frame, it returns 1 to fail."""

    call: Callable[[int, int, int], int]
    address: int
    owner: Any  # which keeps it in memory


def tasks_for(work: int, pieces: float) -> int:
    """Into how many tasks to cut so many multiply-adds, which come in so many pieces."""
    if work < MIN_THREADED_WORK:
        return 1
    return math.ceil(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS, pieces))


def run(code: Code, tasks: int, frame: int, arguments: Any) -> None:
    """Run every task, on this thread alone if another caller is keeping the processors busy.

    ``frame`` is an address, and ``arguments`` own all the memory that the kernel uses.
    """
    if tasks > 1 and _pool.acquire(blocking=False):
        try:
            if _numba_threads_are_safe():
                failures = _on_numba_threads(code, tasks, frame)
            else:
                failures = _on_python_threads(code, tasks, frame, arguments)
        finally:
            _pool.release()
    else:
        failures = 0
        for task in range(tasks):
            failures += code.call(task, tasks, frame)
    if failures:  # nothing else in a kernel can fail
        raise MemoryError(f"{failures} of {tasks} threads could not allocate their scratch memory")


def _numba_threads_are_safe() -> bool:
    """The omp layer ends a forked child, and workqueue aborts beside other parallel Numba code."""
    if _forked or numba.config.DISABLE_JIT:
        return False
    return _layer() in ("omp", "tbb")


@functools.cache
def _layer() -> str | None:
    """Start Numba's threading layer, undo the two settings that this changes, and name it."""
    threads = torch.get_num_threads()
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        numba.get_num_threads()
    except ValueError:  # NUMBA_THREADING_LAYER names one that is not installed
        return None
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        multiprocessing.set_start_method(start_method, force=True)
    return numba.threading_layer()


def _on_python_threads(code: Code, tasks: int, frame: int, arguments: Any) -> int:
    """Each job holds the ``arguments``, since Ctrl-C could otherwise free them under it."""
    outcomes: SimpleQueue[int] = SimpleQueue()
    for task in range(1, tasks):
        _worker(task).put((functools.partial(code.call, task, tasks, frame), outcomes, arguments))
    return code.call(0, tasks, frame) + sum(outcomes.get() for _ in range(1, tasks))


@functools.cache
def _worker(task: int) -> SimpleQueue[Any]:
    """The queue of a lasting thread. An executor would refuse work once the main thread ends."""
    jobs: SimpleQueue[Any] = SimpleQueue()

    def do(job: Callable[[], int], outcomes: SimpleQueue[int], arguments: Any) -> None:
        outcomes.put(job())

    def serve() -> None:
        while True:
            do(*jobs.get())

    threading.Thread(target=serve, name=f"pyro_ar-{task}", daemon=True).start()
    return jobs


def _on_numba_threads(code: Code, tasks: int, frame: int) -> int:
    if tasks == numba.config.NUMBA_NUM_THREADS:  # so no thread would be woken for nothing
        return _in_parallel(code.address, tasks, frame)
    before = numba.get_num_threads()
    numba.set_num_threads(tasks)
    try:
        return _in_parallel(code.address, tasks, frame)
    finally:
        numba.set_num_threads(before)


@intrinsic
def _call(typing: Any, address: Any, task: Any, tasks: Any, frame: Any) -> Any:
    """Call a kernel by its address, so that one parallel loop serves them all."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = ir.FunctionType(INDEX, [INDEX] * 3).as_pointer()
        return builder.call(builder.inttoptr(values[0], pointer), values[1:])

    return numba.int64(numba.int64, *SIGNATURE.args), generate


def _loop(address: int, tasks: int, frame: int) -> int:
    failures = 0
    for task in numba.prange(tasks):
        failures += _call(address, task, tasks, frame)
    return failures


cache.rename(_loop, "in_parallel")
_in_parallel = parallel_function(_loop)
