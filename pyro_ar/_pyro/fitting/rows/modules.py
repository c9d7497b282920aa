"""The networks and the other parameters that a model trains, and what its runs show to them."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...._models.base import watch
from ...._models.module import AutoregressiveModule, context_among
from ...guides.prior_traces import prior_trace
from ...handlers import Program
from ..descent import parameters_in


class Trainable(NamedTuple):
    """What a model has registered with Pyro.

    Attributes:
        models: This library's modules.
        layers: Other torch modules, such as those of a decoder.
        parameters: All else. A lone layer is a regression, and its weights are among these.
    """

    models: list[AutoregressiveModule]
    layers: list[nn.Module]
    parameters: list[Tensor]

    @property
    def weights(self) -> list[nn.Parameter]:
        """Those of the models and the layers."""
        networks = nn.ModuleList([*self.models, *self.layers])
        return [weight for weight in networks.parameters() if weight.requires_grad]


class Call(NamedTuple):
    """A module's context or a layer's input, and any rows that the module's distribution scored."""

    context: Tensor | None
    rows: Tensor


@torch.no_grad()
def find_trainable(program: Program, args: tuple[Any, ...]) -> Trainable:
    """Run a model or a guide once, and sort what it registers."""
    with calls_to_modules() as called:
        trace = prior_trace(functools.partial(program, *args))
    registered = parameters_in(trace, program)
    trained = [module for module in called if set(module.parameters()) & set(registered)]
    models = [module for module in trained if isinstance(module, AutoregressiveModule)]
    inner = set(nn.ModuleList(models).modules())
    layers = [m for m in trained if m is not program and m not in inner and not any(m.children())]
    if not models and len(layers) == 1:
        layers = []
    networks = Trainable(models, layers, [])
    weights = set(networks.weights)
    return networks._replace(parameters=[p for p in registered if p not in weights])


@contextlib.contextmanager
def calls_to_modules() -> Iterator[dict[nn.Module, list[Call]]]:
    """Collect the torch modules that this thread calls and, for ours, what they score."""
    called: dict[nn.Module, list[Call]] = {}
    thread = threading.get_ident()

    def note(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if threading.get_ident() != thread:
            return
        calls = called.setdefault(module, [])
        context = context_among(args, kwargs)
        if isinstance(module, AutoregressiveModule):
            watch(output, lambda rows: calls.append(Call(context, rows)))
        else:
            calls.append(Call(context, torch.empty(0)))

    hooked: set[nn.Module] = set()

    def hook(module: nn.Module, args: Any) -> None:
        """In torch 2.4 only a module's own hook is given the keyword arguments."""
        if threading.get_ident() == thread and module not in hooked:
            hooked.add(module)
            hooks.enter_context(module.register_forward_hook(note, with_kwargs=True, prepend=True))

    with contextlib.ExitStack() as hooks, nn.modules.module.register_module_forward_pre_hook(hook):
        yield called


@contextlib.contextmanager
def frozen(weights: Sequence[Tensor]) -> Iterator[None]:
    """Keep trained weights out of whatever is fitted next."""
    for weight in weights:
        weight.requires_grad_(False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* was not registered in the param store")
            yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
