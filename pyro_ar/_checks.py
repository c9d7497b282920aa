"""Argument checks whose errors name the argument, what was found and what was expected."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._torch_internals import all_true

# Far above real use, and past what memory holds. "numbers" is for any one array.
LIMITS = {
    "columns": 2**24,
    "categories": 2**26,
    "components": 2**24,
    "hidden": 2**28,
    "particles": 2**28,
    "numbers": 2**32,
}


def whole(name: str, value: Any, minimum: int | None = None) -> int:
    """Return ``value`` as an ``int`` of at least ``minimum``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, found {value!r}")
    if minimum is not None and int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, found {value}")
    return int(value)


def size(name: str, value: Any, minimum: int = 1) -> int:
    """Return ``value`` as an ``int`` from ``minimum`` to the limit on ``name``."""
    count = whole(name, value, minimum)
    if count > LIMITS[name] and _allocates():
        raise ValueError(f"{name} must be at most {LIMITS[name]:,}, found {count:,}")
    return count


def fits(what: str, *shape: int) -> None:
    """Refuse an array that no machine should be asked to hold."""
    if math.prod(shape) > LIMITS["numbers"] and _allocates():
        sizes = " x ".join(f"{length:,}" for length in shape)
        raise ValueError(
            f"{what} would hold {sizes} numbers, more than the limit of {LIMITS['numbers']:,}"
        )


def _allocates() -> bool:
    """False on the meta device, where ``load`` builds a model before its own check of sizes."""
    return not torch.empty(0).is_meta


def bound(name: str, value: Any, unbounded: float) -> float | None:
    """Return ``value`` as a finite ``float``, or None for None and for ``unbounded``."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, found {value!r}")
    if value == unbounded:
        return None
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite or None, found {value}")
    return float(value)


def non_negative(name: str, value: Any) -> float:
    """Return ``value`` as a finite ``float`` of at least 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, found {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, found {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Return ``value`` as a ``bool``, refusing things that are merely truthy."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, found {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    """Return ``value`` if it is one of ``options``."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {list(options)}, found {value!r}")
    return value


def tensor(name: str, value: Any) -> Tensor:
    """Return ``value`` if it is a tensor of real numbers."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, found {type(value).__name__}")
    if value.is_complex():
        raise TypeError(f"{name} must hold real numbers, found {value.dtype}")
    return value


def array(name: str, value: Any) -> Tensor:
    """Return a tensor, or a NumPy array of any strides and byte order, as a tensor."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, found dtype {value.dtype}")
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(float), np.nan)
        return torch.from_numpy(np.array(value, dtype=value.dtype.newbyteorder("="), order="C"))
    if not isinstance(value, Tensor):
        found = type(value).__name__
        raise TypeError(f"{name} must be a torch.Tensor or a NumPy array, found {found}")
    return tensor(name, value)


def matrix_rows(name: str, matrix: Any) -> int:
    """The last size but one of a tensor that must have it."""
    if tensor(name, matrix).dim() < 2 or not matrix.shape[-2]:
        raise ValueError(
            f"{name} must be a matrix with at least one row, found shape {tuple(matrix.shape)}"
        )
    return int(matrix.shape[-2])


def ends_with(name: str, value: Tensor, shape: Sequence[int]) -> None:
    """Require the last dimensions of ``value`` to be ``shape``, without broadcasting."""
    if tuple(value.shape[-len(shape) :]) != tuple(shape):
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape (..., {expected}), found {tuple(value.shape)}")


def broadcast(what: str, *shapes: Sequence[int]) -> torch.Size:
    """Broadcast batch shapes."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # only torch can combine such sizes
        return torch.broadcast_shapes(*shapes)
    if not any(shapes[1:]):
        return torch.Size(shapes[0])
    try:
        # torch.broadcast_shapes imports SymPy, which would double the time of a first call.
        return torch.Size(np.broadcast_shapes(*map(tuple, shapes)))
    except ValueError:
        found = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ValueError(f"the batch shapes of {what} do not broadcast: {found}") from None


def expanded(old: Sequence[int], new: Sequence[int]) -> torch.Size:
    """Return the batch shape ``new`` if ``old`` can be expanded to it."""
    pairs = zip(reversed(old), reversed(new), strict=False)
    if len(new) < len(old) or any(b < 0 or a not in (1, b) for a, b in pairs):
        raise ValueError(f"cannot expand batch_shape {tuple(old)} to {tuple(new)}")
    return torch.Size(new)


def holds(condition: Tensor) -> bool:
    """Whether ``condition`` is true everywhere. Unlike ``all``, this works under ``vmap``."""
    return torch.jit.is_tracing() or bool(all_true(condition))


def has_nan(value: Tensor) -> bool:
    """Whether any entry is NaN. A maximum finds out far sooner than ``isnan`` would."""
    if not value.numel() or torch.jit.is_tracing():
        return False
    top = value.detach().amax()
    return not holds(top == top)


def first_failure(condition: Tensor, value: Tensor) -> tuple[int, float]:
    """The column and the value of the first cell where ``condition`` is false."""
    index = tuple((~condition).nonzero()[0].tolist())
    return index[-1], value[index].item()
