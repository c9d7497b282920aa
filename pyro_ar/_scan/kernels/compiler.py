"""From a function that writes a kernel to a call with tensors.

A kernel's arguments are tensors on the CPU, numbers, and records of them. They reach it as one
*frame* of 64-bit words: each tensor's address and shape, and each number as a float. Its keyword
options, dtypes and numbers of dimensions are fixed when it is written, and each such variant is
compiled on first use.

Working out a frame and its variant takes longer than a small kernel runs. So a call can be planned
once, as a ``Launch``, with a ``Blank`` for each tensor that will change.
"""

import array
import ctypes
import dataclasses
import functools
import itertools
import math
import struct
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch
from llvmlite import ir
from numba.extending import intrinsic

from . import cache, numba_internals, threads
from .arrays import Array
from .language import DOUBLE, FLOAT, I32, INDEX, Value, bits, call, ceiling, minimum, when, writer

DTYPES = {torch.float32: FLOAT, torch.float64: DOUBLE, torch.int32: I32, torch.int64: INDEX}
BYTE_POINTER = ir.IntType(8).as_pointer()
Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
Gap = tuple[int, int]  # the word of a frame that a blank's address goes in, and its size in bytes


class KernelTask:
    """One of several runs of a kernel side by side, which each have their own scratch memory."""

    def __init__(self, number: Value, count: Value) -> None:
        self.number = number
        self.count = count
        self._allocated: list[Any] = []

    def share(self, size: Value, step: int = 1) -> tuple[Value, Value]:
        """This task's part of ``range(size)``, cut at multiples of ``step``."""
        steps = ceiling(size, step)
        start = steps * self.number // self.count * step
        return start, minimum(steps * (self.number + 1) // self.count * step, size)

    def scratch(self, dtype: Any, *shape: Any) -> Array:
        """Memory that is aligned to a cache line. Ask for it outside any loop or branch."""
        size = Array(Value(INDEX(0)), dtype, shape).size * Value(INDEX(bits(dtype) // 8))
        self._allocated.append(call("malloc", BYTE_POINTER, (size + 64).code))
        address = Value(writer.get().ptrtoint(self._allocated[-1], INDEX))
        with when(address == 0):
            self.end(failures=1)
        return Array((address + 63) & -64, dtype, shape)

    def end(self, failures: int) -> None:
        for pointer in self._allocated:
            call("free", ir.VoidType(), pointer)
        writer.get().ret(INDEX(failures))


class Packed:
    """An argument as a part of a frame, for one that many calls share."""

    def __init__(self, argument: Any) -> None:
        self.argument = argument  # which keeps the memory alive
        self.words: list[int] = []
        (self.layout,) = _layouts([argument], self.words, [])


@dataclasses.dataclass(frozen=True)
class Blank:
    """Stands for a tensor in a planned call. That may have any shape with the same memory."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> torch.Tensor:
        return torch.empty(*self.shape, dtype=self.dtype, device="cpu")


class Kernel:
    """Decorates ``write(task, *arguments, **options)``. Call it with a number of tasks instead."""

    def __init__(self, write: Callable[..., None]) -> None:
        self.write = write
        self.__doc__ = write.__doc__

    def __call__(self, tasks: int, *arguments: Any, **options: Hashable) -> None:
        Launch(self, tasks, *arguments, **options)()


class Launch:
    """A planned call of a kernel. Call it with a tensor for each ``Blank``, in their order.

    None may stand where the plan has None. A tensor of another size than its blank's is refused.
    """

    def __init__(self, kernel: Kernel, tasks: int, *arguments: Any, **options: Hashable) -> None:
        words: list[int] = []
        self._gaps: list[Gap] = []
        self._variant = kernel.write, _layouts(arguments, words, self._gaps), *options.items()
        self._frame = array.array("q", words)
        self._tasks = tasks
        self._arguments = arguments  # which keeps their memory alive
        self._code: threads.Code | None = None  # so that a call that is never made is not compiled

    def __call__(self, *given: torch.Tensor | None) -> None:
        tensors = [tensor for tensor in given if tensor is not None]
        frame = self._frame[:]  # since another thread may be making the same call
        for (word, size), tensor in zip(self._gaps, tensors, strict=True):
            if tensor.nbytes != size or not tensor.is_cpu or not tensor.is_contiguous():
                raise ValueError("a tensor changed its shape, dtype or device while it was in use")
            frame[word] = tensor.data_ptr()
        self._code = self._code or _compiled(*self._variant)
        owners = frame, tensors, self._arguments
        threads.run(self._code, self._tasks, frame.buffer_info()[0], owners)


def self_test() -> None:
    """Compile and run the smallest kernel. This raises if Numba or LLVM has changed too much."""
    out = torch.ones(2, dtype=torch.float32, device="cpu")
    Kernel(_clear)(1, out)
    if out.any():
        raise RuntimeError("a test kernel gave a wrong result")


def _clear(task: KernelTask, out: Array) -> None:
    out.clear()


def _layouts(arguments: Iterable[Any], words: list[int], gaps: list[Gap]) -> tuple[Hashable, ...]:
    """What decides each argument's type in a kernel. Their words and gaps are appended."""
    layouts: list[Hashable] = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            assert argument.is_contiguous() and argument.is_cpu
            shape = argument.shape
            words += (argument.data_ptr(), *shape)
            layouts.append((argument.dtype, len(shape)))
        elif isinstance(argument, tuple):
            layouts.append((type(argument), _layouts(argument, words, gaps)))
        elif isinstance(argument, Blank):
            gaps.append((len(words), math.prod(argument.shape) * argument.dtype.itemsize))
            words += (0, *argument.shape)
            layouts.append((argument.dtype, len(argument.shape)))
        elif isinstance(argument, Packed):
            words += argument.words
            layouts.append(argument.layout)
        elif argument is None:
            layouts.append(None)
        else:
            words += struct.unpack("q", struct.pack("d", argument))
            layouts.append(float)
    return tuple(layouts)


def _unpacked(layout: Any, words: Iterator[Value]) -> Any:
    if layout is None:
        return None
    if layout is float:
        return next(words).viewed_as(DOUBLE)
    kind, parts = layout
    if isinstance(kind, torch.dtype):
        return Array(next(words), DTYPES[kind], [next(words) for _ in range(parts)])
    return kind(*(_unpacked(part, words) for part in parts))


@functools.cache
def _compiled(write: Any, layouts: tuple[Any, ...], *options: Any) -> threads.Code:
    def define(module: Any) -> Any:
        cache.announce_a_miss()  # since this runs only if the cache has no such kernel
        function = ir.Function(module, ir.FunctionType(INDEX, [INDEX] * 3), "kernel")
        function.linkage = "internal"
        function.attributes.add("noinline")  # or each of Numba's wrappers would get a copy
        builder = ir.IRBuilder(function.append_basic_block())
        token = writer.set(builder)
        body = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        number, count, address = map(Value, function.args)
        words = map(Array(address, INDEX, [0]).__getitem__, itertools.count())
        task = KernelTask(number, count)
        write(task, *(_unpacked(layout, words) for layout in layouts), **dict(options))
        task.end(failures=0)
        writer.reset(token)
        return function

    @intrinsic
    def written(typing: Any, number: Any, count: Any, frame: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.call(define(builder.module), arguments)

        return threads.SIGNATURE, generate

    # Numba's cache is keyed on a function's closure, so the intrinsic has to be a global.
    entry = types.FunctionType(_entry.__code__, {"written": written, "__name__": __name__})
    cache.rename(entry, write.__name__, repr((write.__module__, layouts, options)))
    compiled = numba_internals.c_function(entry, threads.SIGNATURE)
    return threads.Code(Entry(compiled.address), compiled.address, compiled)


def _entry(number: int, count: int, frame: int) -> int:
    return written(number, count, frame)  # type: ignore[name-defined]  # noqa: F821
