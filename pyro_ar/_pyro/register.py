"""Putting a module's parameters into Pyro's store."""

import weakref
from typing import TypeVar

import pyro
from pyro.params import param_with_module_name
from torch import Tensor, nn
from torch.distributions import constraints

from .._models.module import AutoregressiveModule
from .._pyro_internals import stored_tensors
from .._torch_internals import buffer_names

M = TypeVar("M", bound=nn.Module)

# What each module has put in the store for its buffers. Any other entry for them was loaded.
_entries: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def register(name: str, module: M) -> M:
    """``pyro.module``, but raising where training would silently leave the module untouched.

    That happens when the parameter store already holds other tensors under ``name``, as after
    re-running a notebook cell. Frozen parameters are left out of the store. The scales of this
    library's modules go there too, and come back from a store that has been loaded.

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
    buffers = _buffer_names(module, prefix)
    for key, held in stored_tensors().items():
        mine = own.get(key)
        frozen = mine is not None and not mine.requires_grad
        if key.startswith(prefix) and mine is not held and not frozen and key not in buffers:
            raise ValueError(
                f"Pyro's parameter store already holds another module named {name!r}, whose "
                "weights SVI would train instead; use another name, or call "
                "pyro.clear_param_store(). To take over a loaded store's weights, first call "
                f"pyro.module({name!r}, module, update_module_params=True)"
            )
    if any(parameter.requires_grad for parameter in own.values()):
        _share_buffers(module, prefix, buffers)
    for key, parameter in own.items():
        if parameter.requires_grad:
            pyro.param(key, parameter)
    return module


def _buffer_names(module: nn.Module, prefix: str) -> set[str]:
    """The store's names for the buffers that our modules within this one have, or may gain."""
    return {
        f"{prefix}{path}{'.' * bool(path)}{key}"
        for path, part in module.named_modules()
        if isinstance(part, AutoregressiveModule)
        for key in buffer_names(part)
    }


def _share_buffers(module: nn.Module, prefix: str, names: set[str]) -> None:
    """Take on any scales and orders that were loaded into the store, and put the module's there."""
    store = pyro.get_param_store()
    held = {key: value for key, value in stored_tensors().items() if key in names}
    ours = _entries.setdefault(module, {})
    buffers = {prefix + key: buffer for key, buffer in module.named_buffers()}
    if any(ours.get(key) is not value for key, value in held.items()):
        loaded = {
            key.removeprefix(prefix): value.detach().to(buffers.get(key, value).dtype)
            for key, value in held.items()
        }
        module.load_state_dict(dict(module.named_parameters()) | loaded, strict=False)
        buffers = {prefix + key: buffer for key, buffer in module.named_buffers()}
    # As floats that require gradients, which programs expect of all that the store holds.
    entries: dict[str, Tensor] = {
        key: nn.Parameter(buffer.detach() if buffer.is_floating_point() else buffer.float())
        for key, buffer in buffers.items()
        if key in names
    }
    for key in held.keys() - entries.keys():
        del store[key]
    store.set_state({"params": entries, "constraints": dict.fromkeys(entries, constraints.real)})
    ours.update(entries)
