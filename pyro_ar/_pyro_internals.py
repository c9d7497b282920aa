"""The private names of Pyro that the library uses, bar the hooks that its subclasses override."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyro
from pyro.poutine import runtime
from pyro.poutine.messenger import Messenger
from torch import Tensor


def handlers() -> list[Messenger]:
    """The effect handlers that are running, from the outermost in."""
    return runtime._PYRO_STACK


def show(message: Any, handler: Messenger) -> None:
    """Let one handler act on a message, as it would before the site gets its value."""
    handler._process_message(message)


@contextlib.contextmanager
def free_plate_dims() -> Iterator[None]:
    """Let plates take the dimensions of those around them, which ``poutine.block`` does not."""
    taken = runtime._DIM_ALLOCATOR._stack
    runtime._DIM_ALLOCATOR._stack = []
    try:
        yield
    finally:
        runtime._DIM_ALLOCATOR._stack = taken


def enumeration_dims() -> list[int]:
    """The batch dimensions that enumerated sites hold at present."""
    return list(runtime._ENUM_ALLOCATOR.dim_to_id)


def enumeration_dim(site: Any) -> int | None:
    """The batch dimension along which a site's values are enumerated, if they are."""
    return site["infer"].get("_enumerate_dim")


def enumeration_symbol(site: Any) -> str:
    """The letter of that dimension, after ``Trace.symbolize_dims``."""
    return site["infer"]["_enumerate_symbol"]


def symbols_by_dim(site: Any) -> dict[int, str]:
    """The letter of each of a site's batch dimensions, after ``Trace.symbolize_dims``."""
    return site["infer"]["_dim_to_symbol"]


def is_deterministic(site: Any) -> bool:
    """Whether ``pyro.deterministic`` made a site."""
    return site["infer"].get("_deterministic", False)


def as_deterministic() -> Any:
    """The ``infer`` argument with which ``pyro.deterministic`` marks its site."""
    return {"_deterministic": True}


def packed_dims(tensor: Any) -> str:
    """The letters of a packed tensor's dimensions."""
    return tensor._pyro_dims


def as_packed(tensor: Any, dims: str) -> Tensor:
    """The tensor, with a letter for each of its dimensions."""
    tensor._pyro_dims = dims
    return tensor


def module_name(module: Any) -> str:
    """The prefix of a ``PyroModule``'s sites and parameters."""
    return module._pyro_name


def stored_tensors() -> dict[str, Tensor]:
    """The parameter store's own dict of unconstrained tensors. Clearing it makes a new one."""
    return pyro.get_param_store()._params
