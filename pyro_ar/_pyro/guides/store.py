"""How a guide that owns its tensors still uses Pyro's parameter store.

Every ``AutoNADE`` has the same names there, and a ``PyroModule`` would take whatever the store
holds under its names. Here a guide takes only what was loaded, never what another guide put there.
"""

import weakref
from typing import Any

import pyro
from pyro.poutine.runtime import effectful
from pyro.poutine.trace_messenger import TraceMessenger
from torch import Tensor
from torch.distributions import constraints

from ..._pyro_internals import handlers, stored_tensors

# For each prefix, the store's dict when a guide last put its tensors in, and those tensors.
_published: dict[str, tuple[dict[str, Tensor], dict[str, Tensor]]] = {}


def is_training() -> bool:
    """Whether an optimiser is collecting the parameters of this run, as ``SVI.step`` does."""
    return any(isinstance(own, TraceMessenger) and own.param_only for own in handlers())


def held(prefix: str) -> dict[str, Tensor]:
    """What the store holds under a prefix, by the rest of its name."""
    items = stored_tensors().items()
    return {key.removeprefix(prefix): value for key, value in items if key.startswith(prefix)}


def loaded(prefix: str) -> dict[str, Tensor]:
    """The part of that which no guide has put there since the store was last cleared."""
    store, published = _published.get(prefix, ({}, {}))
    published = published if store is stored_tensors() else {}
    return {name: value for name, value in held(prefix).items() if published.get(name) is not value}


def publish(prefix: str, tensors: dict[str, Tensor]) -> None:
    """Make the store hold these very tensors under a prefix, and no others."""
    store = pyro.get_param_store()
    for name in held(prefix):
        del store[prefix + name]
    params = {prefix + name: tensor for name, tensor in tensors.items()}
    store.set_state({"params": params, "constraints": dict.fromkeys(params, constraints.real)})
    _published[prefix] = stored_tensors(), tensors


def read(name: str, tensor: Any) -> Tensor:
    """A ``pyro.param`` statement, which handlers see, for a tensor in or out of the store."""
    tensor.unconstrained = weakref.ref(tensor)
    return effectful(lambda *_, **__: tensor, type="param")(name, name=name)
