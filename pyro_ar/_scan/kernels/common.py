"""What the kernels share: how they are compiled, their scratch memory and the activation."""

import contextlib
import hashlib
import importlib.resources
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from .simd import decay, gate, lanes

Array = np.ndarray
Vector = Any
U = np.uint64  # an unsigned index spares Numba its test for a negative one

# Helpers only borrow their arrays, so they skip reference counting, which would dominate them.
helper = numba.njit(forceinline=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True)
# For scalar work that is called from several places, and would be slow to compile into each.
routine = numba.njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True)


def _digest_of_sources() -> str:
    """A short hash of every file that a kernel may include."""
    package = importlib.resources.files("pyro_ar")
    sources = [f for f in (package / "_scan" / "kernels").iterdir() if f.name.endswith(".py")]
    sources.append(package / "_variables" / "variable.py")  # which numbers the kinds of rule
    content = b"".join(source.read_bytes() for source in sorted(sources, key=lambda f: f.name))
    return hashlib.sha256(content).hexdigest()[:12]


SOURCES = _digest_of_sources()


def kernel(function: Callable[..., Any], parallel: bool = False) -> Any:
    """Compile on first use, and keep the result on disk if there is anywhere to keep it."""
    # Numba watches only a function's own file, but it names the cache after the function.
    function.__qualname__ += f"_{SOURCES}"
    compiled = numba.njit(nogil=True, error_model="numpy", parallel=parallel)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable: each process compiles anew
        compiled.enable_caching()
    return compiled


@numba.njit(no_cpython_wrapper=True)
def scratch(vectors: int, like: Array) -> Array:
    """Room for so many vectors, aligned to a cache line."""
    memory = np.empty((vectors + 1) * lanes(like), like.dtype)
    skip = (-np.int64(memory.ctypes.data) % 64) // like.itemsize
    return memory[skip : skip + vectors * lanes(like)].reshape(vectors, lanes(like))


@helper
def cycle(array: Array, n: int) -> Any:
    """The row of ``array`` that serves row ``n``."""
    return U(0 if len(array) == 1 else n if n < len(array) else n % len(array))


@helper
def share(size: int, step: int, task: int, tasks: int) -> tuple[int, int]:
    """One task's part of ``range(size)``, cut at multiples of ``step``."""
    steps = -(-size // step)
    return steps * task // tasks * step, min(steps * (task + 1) // tasks * step, size)


@helper
def activate(a: Vector, relu: bool) -> Vector:
    return gate(a, a) if relu else 1 / (1 + decay(a))


@helper
def through(dh: Vector, h: Vector, relu: bool) -> Vector:
    """Pass a gradient back through the activation."""
    return gate(h, dh) if relu else dh * (h - h * h)
