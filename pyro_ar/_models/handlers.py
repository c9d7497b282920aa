"""What the handlers around a Pyro model are doing, which Pyro itself does not tell the model."""

from typing import Any, NamedTuple

import torch
from pyro.distributions import TorchDistribution
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.replay_messenger import ReplayMessenger

from .. import _pyro_internals as internals


def starting() -> bool:
    """Whether Pyro is choosing starting values."""
    return any(isinstance(handler, InitMessenger) for handler in internals.handlers())


def enumerated_dims(shape: torch.Size) -> list[int]:
    """The dimensions of a batch shape that run over the values of enumerated sites."""
    if not any(isinstance(handler, EnumMessenger) for handler in internals.handlers()):
        return []
    return [dim for dim in internals.enumeration_dims() if -dim <= len(shape)]


class Replaying(Messenger):
    """A handler of this library's own that gives latent sites values, as ``replay`` does."""


class Supply(NamedTuple):
    """A value for a site, and the ``condition`` or ``replay`` that gives it."""

    value: Any
    handler: Messenger


def supply(name: str, site: TorchDistribution, *, observed: bool) -> Supply | None:
    """What handlers would give a site, without running it.

    The last one wins, as in Pyro. A replay leaves an ``observed`` site alone.
    """
    message: Any = {"type": "sample", "name": name, "fn": site, "is_observed": observed}
    message |= {"value": None, "infer": {}, "cond_indep_stack": (), "stop": False}
    found = None
    for handler in reversed(internals.handlers()):
        if _passes_values(handler):
            message["value"] = None
            internals.show(message, handler)
            found = found if message["value"] is None else Supply(message["value"], handler)
        if message["stop"]:
            break
    return found


def _passes_values(handler: Messenger) -> bool:
    """Whether it supplies, hides or renames sites, and keeps no record of those that it sees."""
    renames = type(handler).__name__ == "ScopeMessenger"  # whose import brings all of pyro.contrib
    kinds = ConditionMessenger, ReplayMessenger, Replaying, BlockMessenger
    return renames or isinstance(handler, kinds)
