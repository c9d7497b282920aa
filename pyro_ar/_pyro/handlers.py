"""Small ways to steer a run of a Pyro program, and to read its trace."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from .._models.handlers import Replaying
from .._variables import Noise

Program = Callable[..., Any]
Run = Callable[[], Any]  # a program that has been given its arguments


class Given(Replaying):
    """Gives latent sites their values, without making them observed."""

    def __init__(self, values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values and not msg["is_observed"]:
            msg["value"] = self.values[msg["name"]]


class _AllDrawn(Exception):
    """Ends a run of the model."""


class UntilDrawn(Messenger):
    """Ends a run at the last of some sites, sparing the likelihood, and keeps their ``values``."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names
        self.values: dict[str, Tensor] = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.names:
            self.values[msg["name"]] = msg["value"]
            if len(self.values) == len(self.names):
                raise _AllDrawn

    def __exit__(self, kind: Any, *details: Any) -> Any:
        super().__exit__(kind, *details)
        return kind is _AllDrawn


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run with fixed random numbers. Unlike ``torch.random.fork_rng``, it wakes no device."""
    for_devices = Noise().next_seed()
    state = pyro.util.get_rng_state()
    pyro.set_rng_seed(seed)
    try:
        yield
    finally:
        torch.manual_seed(for_devices)
        pyro.util.set_rng_state(state)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """For training: Ctrl-C between two of its lines leaves no handler running and no switch moved.

    A handler that exits by an exception also removes those that began after it.
    """
    validating = pyro.distributions.is_validation_enabled()
    with Messenger(), pyro.validation_enabled(validating), torch.enable_grad():
        yield


def near_origin(prior: Any, device: torch.device | None) -> Tensor:
    """A value of a continuous site whose unconstrained coordinates are standard normal.

    An improper prior without bounds holds no tensor, so its value goes on ``device``.
    """
    try:
        like = prior.sample()
    except NotImplementedError:
        support = prior.support
        while hasattr(support, "base_constraint"):
            support = support.base_constraint
        bounds = [bound for bound in vars(support).values() if isinstance(bound, Tensor)]
        like = bounds[0] if bounds else torch.empty(0, device=device)
    transform = biject_to(prior.support)
    return transform(torch.randn_like(like.new_empty(transform.inverse_shape(prior.shape()))))


def sample_sites(trace: Trace) -> list[Any]:
    """The sites of a trace that are neither parameters nor the subsamples of plates."""
    sites = trace.nodes.values()
    return [site for site in sites if site["type"] == "sample" and not site_is_subsample(site)]


def plate_nesting(*traces: Trace) -> int:
    """How many batch dimensions the sites of some runs use, in plates or not."""
    sites = [site for trace in traces for site in sample_sites(trace)]
    frames = [frame for site in sites for frame in site["cond_indep_stack"] if frame.vectorized]
    ranks = [len(getattr(site["fn"], "batch_shape", ())) for site in sites]
    return max([0, *ranks, *(-frame.dim for frame in frames)])
