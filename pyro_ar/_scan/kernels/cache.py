"""Keeping compiled code on disk, by Numba's cache."""

import functools
import hashlib
import importlib.resources
import sys
from collections.abc import Callable
from typing import Any


def _sources() -> bytes:
    """Every file that a kernel may include."""
    package = importlib.resources.files("pyro_ar")
    files = [f for f in (package / "_scan" / "kernels").iterdir() if f.name.endswith(".py")]
    files.append(package / "_variables" / "variable.py")  # which numbers the kinds of rule
    return b"".join(file.read_bytes() for file in sorted(files, key=lambda file: file.name))


SOURCES = hashlib.sha256(_sources()).hexdigest()


def rename(function: Any, name: str, variant: str = "") -> None:
    """Numba watches only a function's own file, but it names the cache after the function."""
    digest = hashlib.sha256((SOURCES + variant).encode()).hexdigest()
    function.__qualname__ = f"{name}_{digest[:16]}"


@functools.cache
def announce_a_miss() -> None:
    """Tell a person at a terminal or a notebook, once, why they have to wait."""
    if "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty()):
        print("pyro_ar is compiling for this processor; later runs skip this", file=sys.stderr)


def if_possible(decorator: Callable[..., Any], function: Any) -> Any:
    """Apply one of Numba's decorators, with a cache if any folder is writable."""
    try:
        return decorator(cache=True)(function)
    except RuntimeError:
        return decorator(cache=False)(function)
