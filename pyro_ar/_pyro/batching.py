"""Running a program for many particles at once.

``torch.vmap`` is preferred, since it cannot mix the particles. But it cannot draw from most
distributions, nor write into a tensor. An outer plate can do both, if the program ``broadcasts``.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._chunks import chunk_size
from .._variables import Noise
from .handlers import Run, near_origin, seeded

PROBES = 7  # particles in the test of broadcasting

Tensors = dict[str, Tensor]


def by_vmap(function: Callable[[Any], Any], particles: Any) -> Any:
    """A function of one particle, for all (P, ...). It raises if the function branches."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*performance")  # of what only vmap does
        return torch.vmap(function, randomness="same")(particles)


def map_particles(function: Callable[[Tensors], Tensors], values: Tensors, width: int) -> Tensors:
    """A function of one particle's values, for all (P, ...): by vmap, or else one by one.

    ``width`` is how many numbers the function's largest tensor holds.
    """
    count = len(next(iter(values.values())))
    if count == 1:  # outside vmap, this library's models keep their kernels
        return {name: result[None] for name, result in function(selected(values, 0)).items()}
    size = chunk_size(width)
    try:
        chunks = [slice(first, first + size) for first in range(0, count, size)]
        return joined([by_vmap(function, selected(values, chunk)) for chunk in chunks])
    except Exception:  # if the fault is not vmap's, it comes again
        results = [function(selected(values, particle)) for particle in range(count)]
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


def selected(values: Mapping[str, Tensor], index: Any) -> Tensors:
    """Some of the particles."""
    return {name: value[index] for name, value in values.items()}


def joined(parts: Sequence[Mapping[str, Tensor]]) -> Tensors:
    """The particles of all the parts."""
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def particle_plate(count: int, nesting: int) -> pyro.plate:
    """A plate of particles, outside the ``nesting`` dimensions of a program's own."""
    return pyro.plate("_particles", count, dim=-1 - nesting)


@torch.no_grad()
def broadcasts(program: Run, nesting: int, device: torch.device | None = None) -> bool:
    """Whether in a ``particle_plate`` a program scores each particle as it would alone.

    A program may mix its particles without an error, as ``a - a.mean()`` does, and by too little
    for any tolerance. So the last particle's scores must not change by one bit with the others.

    Args:
        program: A model, or a guide and then its model.
        nesting: How many batch dimensions it uses itself.
        device: Where its improper sites are.
    """
    dim = -1 - nesting
    seed = Noise().next_seed()

    def last_scores(probe: _Probe, count: int | None) -> Tensor:
        with poutine.block(), seeded(seed), _SafeIndexing(), probe:
            (program if count is None else particle_plate(count, nesting)(program))()
        last = [own.select(dim, -1) if own.dim() >= -dim else own for own in probe.scores]
        return torch.cat([own.flatten().cpu() for own in last])

    try:
        with warnings.catch_warnings(action="ignore"), pyro.validation_enabled(False):
            last_scores(drawn := _Probe({}, device), PROBES)
            last = drawn.last_values(dim)
            together = last_scores(_Probe(drawn.values), PROBES)
            with_copies = last_scores(_Probe(last), PROBES)
            alone = last_scores(_Probe(last), None)
    except Exception:  # a program may fail in any way on shapes that it was not written for
        return False
    return (
        together.shape == alone.shape
        and torch.allclose(together, with_copies, rtol=0, atol=0, equal_nan=True)
        and torch.allclose(together, alone, rtol=1e-4, atol=1e-3, equal_nan=True)
    )


class _Probe(Messenger):
    """Scores every site of a run, at given values or else at new ones.

    New numbers lie near the origin, since a vague prior's would drown the effect of any other.
    """

    def __init__(self, values: Tensors, device: torch.device | None = None) -> None:
        super().__init__()
        self.values = values
        self.device = device
        self.event_dims: dict[str, int] = {}
        self.scores: list[Tensor] = []

    def last_values(self, dim: int) -> Tensors:
        """The new values of the last particle along a batch dimension."""
        return {k: value.select(dim - self.event_dims[k], -1) for k, value in self.values.items()}

    def _pyro_sample(self, msg: Any) -> None:
        name, fn = msg["name"], msg["fn"]
        if msg["value"] is not None or site_is_subsample(msg) or isinstance(fn, Delta):
            return
        if name not in self.values:
            try:
                self.values[name] = near_origin(fn, self.device)
            except (NotImplementedError, ValueError):  # it is not continuous
                self.values[name] = fn.sample()
            self.event_dims[name] = fn.event_dim
        value = self.values[name]
        fits = value.numel() == fn.shape().numel()
        msg["value"] = (value.reshape if fits else value.expand)(fn.shape()).contiguous()

    def _pyro_post_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            self.scores.append(msg["fn"].log_prob(msg["value"]))


class _SafeIndexing(TorchFunctionMode):
    """Rehearses on the CPU each call that may index on a device.

    ``a[group]`` indexes the particles, perhaps out of range. That is an exception on the CPU, but
    on CUDA it ends the process.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([args, list(kwargs.values())])
        has_index = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors[1:])
        may_index = has_index or function in (Tensor.__getitem__, Tensor.__setitem__)
        if may_index and not all(tensor.is_cpu for tensor in tensors):
            function(*_on_cpu(args), **{key: _on_cpu(value) for key, value in kwargs.items()})
        return function(*args, **kwargs)


def tensors_in(item: Any) -> list[Tensor]:
    """The tensors in nested lists and tuples."""
    if isinstance(item, list | tuple):
        return [tensor for part in item for tensor in tensors_in(part)]
    return [item] if isinstance(item, Tensor) else []


def _on_cpu(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)(map(_on_cpu, item))
    return item.to("cpu", copy=True) if isinstance(item, Tensor) else item
