"""Every private name of torch that the library uses.

Any release of torch may move them. The functions then raise, and ``_scan.runtime`` does without.
"""

import torch
from torch import Tensor


def all_true(condition: Tensor) -> Tensor:
    """``condition.all()``, in a form that also reduces the hidden dimension of ``vmap``."""
    return getattr(torch, "_is_all_true", torch.all)(condition)


def in_function_transform() -> bool:
    """Whether a transform of ``torch.func``, or forward-mode differentiation, is running."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    """Whether a ``TorchDispatchMode``, such as the counter of operations, is running."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor's numbers are stored, unlike a batched tensor's or a lazy zero's."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def buffer_names(module: torch.nn.Module) -> list[str]:
    """Those of all the buffers within a module, including any that are None at present."""
    return [
        f"{path}.{name}" if path else name
        for path, part in module.named_modules()
        for name in part._buffers
    ]
