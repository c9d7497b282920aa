"""Stochastic variational inference with a tempered likelihood, for any guide."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta
from pyro.infer.util import zero_grads
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ..guides.prior_traces import plate_nesting
from ..objectives.elbo import LeaveOneOutELBO, Program
from ..objectives.signals import TracePair
from ..objectives.subsamples import FixedSubsamples, PlateSize

STEPS = 2000
LEARNING_RATE = 0.02
FINAL_RATE = 0.1  # as a share of the first
BETAS = (0.9, 0.99)  # Adam's default would remember one huge gradient for thousands of steps
FIRST_POWER = 0.01  # of the likelihood, at which a guide still spans separate modes
TEMPERED_SHARE = 0.6  # of the steps, over which the power rises to 1
PROBES = 7  # particles in the check of broadcasting


class Problem(NamedTuple):
    """What ``fit_guide`` was given."""

    model: Program
    guide: Program
    args: tuple[Any, ...]


class TemperedELBO(LeaveOneOutELBO):
    """The ELBO of one problem, with a power on its likelihood and a view of each particle."""

    def __init__(self, problem: Problem, particles: int, nesting: int | None) -> None:
        """The particles share a run if there is a ``vectorized_nesting``."""
        super().__init__(
            num_particles=particles,
            vectorize_particles=nesting is not None,
            max_plate_nesting=math.inf if nesting is None else nesting,
        )
        self.problem = problem
        self.given: Mapping[PlateSize, Tensor] = {}  # subsamples; other plates draw their own
        self.latest = FixedSubsamples()

    def step(self, power: float) -> float:
        """Add the gradient at a power of the likelihood, and return the loss at the power 1."""
        self._power = power
        return self.loss_and_grads(self.problem.model, self.problem.guide, *self.problem.args)

    @torch.no_grad()
    def trace_pairs(self) -> list[TracePair]:
        """A run for each particle, or one for all."""
        return self._runs(self.problem.model, self.problem.guide, self.problem.args, {})

    def log_weights(self) -> Tensor:
        """log p(x, z) - log q(z) for each of K draws from the guide, (K,)."""
        return torch.cat([self.terms(pair).sum(0) for pair in self.trace_pairs()])

    def terms(self, pair: TracePair) -> Tensor:
        """Each term's share (T, k) of the log-weights of a run's particles."""
        count = self.num_particles if self.vectorize_particles else 1
        return torch.stack([term.value.reshape(count, -1).sum(-1) for term in pair.terms])

    def _subsamples(self) -> FixedSubsamples:
        self.latest = FixedSubsamples(self.given)
        return self.latest


@torch.no_grad()
def vectorized_nesting(problem: Problem) -> int | None:
    """The nesting of the plates if one of particles can go outside them, and otherwise None.

    A model may broadcast wrongly without an error, so a particle is scored again by itself.
    """
    guide_trace = poutine.trace(problem.guide).get_trace(*problem.args)
    model_trace = poutine.trace(poutine.replay(problem.model, guide_trace)).get_trace(*problem.args)
    nesting = plate_nesting(guide_trace, model_trace)
    together = TemperedELBO(problem, PROBES, nesting)
    alone = TemperedELBO(problem, 2, None)
    alone.max_plate_nesting = nesting
    try:
        with warnings.catch_warnings(action="ignore"), pyro.validation_enabled(True):
            (pair,) = together.trace_pairs()
            alone.given = together.latest.indices
            with _LastParticle(pair, -1 - nesting):
                expected = alone.terms(alone.trace_pairs()[0])[:, 0]
        agree = torch.allclose(together.terms(pair)[:, -1], expected, rtol=1e-4, atol=1e-3)
    except Exception:  # a model may fail in any way on shapes that it was not written for
        return None
    return nesting if agree else None


class _LastParticle(Messenger):
    """Gives a guide's sites the values that the last particle had in a vectorised run."""

    def __init__(self, pair: TracePair, dim: int) -> None:
        super().__init__()
        drawn = [site for site in pair.guide_sites if not isinstance(site["fn"], Delta)]
        self.values = {s["name"]: s["value"].select(dim - s["fn"].event_dim, -1) for s in drawn}

    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and msg["name"] in self.values:
            msg["value"] = self.values[msg["name"]].reshape(msg["fn"].shape())


def power_at(step: int, steps: int) -> float:
    """The power of the likelihood, which rises geometrically and then stays at 1."""
    return min(1.0, FIRST_POWER ** (1 - step / (TEMPERED_SHARE * steps)))


def minimize(
    problem: Problem, loss_and_grads: Callable[[int], float], steps: Any, lr: float
) -> list[float]:
    """Adam with a falling rate, on every parameter that a step reads. Returns the losses.

    ``steps`` is a range, or a progress bar over one.
    """
    # Clipping would cut off the rare large gradients that keep a guide wide.
    decay = FINAL_RATE ** (1 / max(len(steps), 1))
    optimizer = pyro.optim.ClippedAdam({"lr": lr, "lrd": decay, "betas": BETAS, "clip_norm": 1e9})
    losses = []
    for step in steps:
        with poutine.trace(param_only=True) as read:
            losses.append(loss_and_grads(step))
        parameters = parameters_in(read.trace, problem.model, problem.guide)
        optimizer([parameter for parameter in parameters if parameter.grad is not None])
        zero_grads(parameters)
    return losses


def parameters_in(trace: poutine.Trace, *programs: Program) -> list[Tensor]:
    """The trainable tensors that a run read from Pyro's store, or that stand in for the store."""
    if pyro.settings.get("module_local_params"):
        modules = [program for program in programs if isinstance(program, nn.Module)]
        found = list(nn.ModuleList(modules).parameters())
    else:
        sites: list[Any] = [site for site in trace.nodes.values() if site["type"] == "param"]
        found = list(dict.fromkeys(site["value"].unconstrained() for site in sites))
    return [parameter for parameter in found if parameter.requires_grad]
