"""Putting a module's parameters into Pyro's store."""

from typing import TypeVar

import pyro
from pyro.params import param_with_module_name
from torch import nn

M = TypeVar("M", bound=nn.Module)


def register(name: str, module: M) -> M:
    """``pyro.module``, but raising where training would silently leave the module untouched.

    That happens when the parameter store already holds other tensors under ``name``, as after
    re-running a notebook cell. Frozen parameters are left out of the store.

    Args:
        name: The prefix of the module's parameters in Pyro's store.
        module: Any ``torch.nn.Module``.

    Returns:
        The module.

    Examples:
        >>> nade = ar.NADEModule(4)
        >>> def model(x):
        ...     with pyro.plate("rows", len(x)):
        ...         pyro.sample("x", ar.register("nade", nade)(), obs=x)
        >>> elbo = pyro.infer.Trace_ELBO()
        >>> svi = pyro.infer.SVI(model, lambda x: None, pyro.optim.Adam({}), elbo)
        >>> svi.step(torch.ones(8, 4)) > svi.step(torch.ones(8, 4))
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"register needs a torch.nn.Module, found {type(module).__name__}")
    if not isinstance(name, str) or "$$$" in name:
        raise ValueError(f"name must be a string without '$$$', found {name!r}")
    prefix = param_with_module_name(name, "")
    own = {prefix + key: parameter for key, parameter in module.named_parameters()}
    for key, held in pyro.get_param_store()._params.items():
        mine = own.get(key)
        frozen = mine is not None and not mine.requires_grad
        if key.startswith(prefix) and mine is not held and not frozen:
            raise ValueError(
                f"Pyro's parameter store already holds another module named {name!r}, whose "
                "weights SVI would train instead; use another name, or call "
                "pyro.clear_param_store()"
            )
    for key, parameter in own.items():
        if parameter.requires_grad:
            pyro.param(key, parameter)
    return module
