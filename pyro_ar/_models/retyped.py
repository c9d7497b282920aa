"""A module with the same weights, whose columns have other types."""

from collections.abc import Callable, Mapping

import torch

from .._variables import Noise, Variable
from .module import AutoregressiveModule, internals
from .parameters import drawing_from


def retyped(
    module: AutoregressiveModule, change: Callable[[Variable], Variable]
) -> AutoregressiveModule:
    """A copy. Each new type must have the inputs and the outputs of the old one."""
    config = internals(module).config()
    if isinstance(variables := config["variables"], Mapping):
        config["variables"] = {name: change(variable) for name, variable in variables.items()}
    else:
        config["variables"] = [change(variable) for variable in variables]
    with drawing_from(Noise(0)), torch.device("cpu"):  # on the meta device it is far slower
        twin = type(module)(**config)
    twin.load_state_dict({k: v.clone() for k, v in module.state_dict().items()}, assign=True)
    return twin.train(module.training)
