"""Stochastic variational inference with a tempered likelihood, for any guide."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.util import zero_grads
from torch import Tensor, nn

from ..batching import broadcasts
from ..handlers import Program, plate_nesting
from ..objectives.elbo import LeaveOneOutELBO
from ..objectives.enumeration import SumOut
from ..objectives.signals import TracePair
from ..objectives.subsamples import FixedSubsamples, PlateSize

STEPS = 2000
LEARNING_RATE = 0.02
FINAL_RATE = 0.1  # as a share of the first
BETAS = (0.9, 0.99)  # Adam's default would remember one huge gradient for thousands of steps
FIRST_POWER = 0.01  # of the likelihood, at which a guide still spans separate modes
TEMPERED_SHARE = 0.6  # of the steps, over which the power rises to 1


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
    """The nesting of the plates if one of particles can go outside them, and otherwise None."""
    guide_trace = poutine.trace(problem.guide).get_trace(*problem.args)
    model_trace = poutine.trace(poutine.replay(problem.model, guide_trace)).get_trace(*problem.args)
    nesting = plate_nesting(guide_trace, model_trace)

    def guide_and_model() -> None:
        trace = poutine.trace(problem.guide).get_trace(*problem.args)
        poutine.replay(SumOut(nesting + 1, trace.nodes)(problem.model), trace)(*problem.args)

    return nesting if broadcasts(guide_and_model, nesting) else None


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
