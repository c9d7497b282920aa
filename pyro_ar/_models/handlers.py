"""What the handlers around a Pyro model are doing, which Pyro itself does not tell the model."""

import torch
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine import runtime
from pyro.poutine.enum_messenger import EnumMessenger


def starting() -> bool:
    """Whether Pyro is choosing starting values."""
    return any(isinstance(handler, InitMessenger) for handler in runtime._PYRO_STACK)


def enumerated_dims(shape: torch.Size) -> list[int]:
    """The dimensions of a batch shape that run over the values of enumerated sites."""
    if not any(isinstance(handler, EnumMessenger) for handler in runtime._PYRO_STACK):
        return []
    return [dim for dim in runtime._ENUM_ALLOCATOR.dim_to_id if -dim <= len(shape)]
