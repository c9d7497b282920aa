"""Stochastic variational inference with a tempered likelihood, for any guide."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions import Delta
from torch import Tensor
from tqdm.auto import tqdm

from ..batching import Tensors, broadcasts, joined, selected
from ..handlers import Given, Program, interruptible, plate_nesting
from ..objectives.elbo import LeaveOneOutELBO
from ..objectives.enumeration import SumOut, is_enumerated
from ..objectives.signals import TracePair
from ..objectives.subsamples import FixedSubsamples, PlateSize, covering, covering_size
from .descent import Schedule, minimize, parameters_in
from .diagnostics import are_trusted
from .draws import DRAWS, Draws, Trained

STEPS = 2000  # and more while the loss falls, up to
MOST_STEPS = 10_000
LEARNING_RATE = 0.02
FIRST_POWER = 0.01  # of the likelihood, at which a guide still spans separate modes
WARM_SHARE = 0.6  # of the steps, over which the power rises to 1
PARTICLES = 32  # in a step, which cost little more than one if they share a run
SLOW_PARTICLES = 4  # where each is a run of its own
DRAWS_IN_A_RUN = 200  # which bounds the memory
SLOW_DRAWS = 1000  # by which a guide is judged, where each costs a run of the model
MAX_RUNS = 20_000  # of the model for those draws, about a minute's worth


class Problem(NamedTuple):
    """What ``fit_guide`` was given."""

    model: Program
    guide: Program
    args: tuple[Any, ...]


def training_schedule(rate: float, steps: int | None) -> Schedule:
    """Exactly so many ``steps``, or by default as many as it takes."""
    planned = steps or STEPS
    return Schedule(rate, planned, int(WARM_SHARE * planned), steps or MOST_STEPS)


@interruptible()
def fit_by_svi(problem: Problem, steps: int | None, progress: bool) -> Trained:
    """Train the guide and the model's own parameters."""
    nesting = vectorized_nesting(problem)
    elbo = TemperedELBO(problem, SLOW_PARTICLES if nesting is None else PARTICLES, nesting)
    schedule = training_schedule(LEARNING_RATE, steps)
    with tqdm(desc="fit_guide", unit="step", disable=not progress) as bar:
        losses, converged = minimize(
            lambda step: elbo.step(_power_at(step, schedule.warm_up)),
            lambda read: parameters_in(read, problem.model, problem.guide),
            schedule,
            bar,
        )
    sampler = _GuideSampler(problem, nesting)
    draws = sampler.draw(sampler.judged_draws) if sampler.has_weights else Draws({}, None)
    if draws.log_weights is not None and not sampler.model_has_parameters:
        converged = converged or are_trusted(draws.log_weights)
    return Trained(losses, draws, sampler.draw_stacked, converged)


def _power_at(step: int, warm_up: int) -> float:
    """The power of the likelihood, which rises geometrically and then stays at 1."""
    return FIRST_POWER ** (1 - step / warm_up) if step < warm_up else 1.0


class TemperedELBO(LeaveOneOutELBO):
    """The ELBO of one problem, with a power on its likelihood and a view of its runs."""

    def __init__(self, problem: Problem, particles: int, nesting: int | None) -> None:
        """The particles share a run if there is a ``vectorized_nesting``."""
        super().__init__(
            vectorize_particles=nesting is not None,
            max_plate_nesting=math.inf if nesting is None else nesting,
        )
        self.num_particles = particles  # one will do for a run that gives no gradient
        self.problem = problem
        self.given: Mapping[PlateSize, Tensor] = {}  # subsamples; other plates draw their own
        self.latest = FixedSubsamples()

    def step(self, power: float) -> float:
        """Add the gradient at a power of the likelihood, and return the loss at the power 1."""
        self._power = power
        return self.loss_and_grads(self.problem.model, self.problem.guide, *self.problem.args)

    def first_run(self) -> TracePair:
        """That of the first particle, or of all if they share one."""
        return self._runs(self.problem.model, self.problem.guide, self.problem.args, {})[0]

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


class _GuideSampler:
    """Draws from any guide, one subsample after another.

    A point estimate has no importance weights, nor has a guide with latents in a subsampled plate.
    """

    @torch.no_grad()
    def __init__(self, problem: Problem, nesting: int | None) -> None:
        self.elbo = TemperedELBO(problem, 1 if nesting is None else DRAWS_IN_A_RUN, nesting)
        alone = TemperedELBO(problem, 1, None)
        run = alone.first_run()
        self.seen = alone.latest.indices
        self.ranks = {site["name"]: site["value"].dim() for site in _latents(run)}
        self.model_has_parameters = run.model_has_parameters
        self.branches = False  # whether its sites have been seen to change
        self.judged_draws = SLOW_DRAWS if nesting is None else DRAWS

        runs = covering_size(self.seen) * self.judged_draws / self.elbo.num_particles
        is_point = run.guide_sites and all(isinstance(s["fn"], Delta) for s in run.guide_sites)
        has_local = any(map(_is_subsampled, run.guide_sites))
        self.has_weights = not (is_point or has_local) and runs <= MAX_RUNS
        self.covers = self.has_weights or (has_local and math.isfinite(runs))

    @torch.no_grad()
    def draw(self, count: int) -> Draws:
        rounds = [self._round() for _ in range(math.ceil(count / self.elbo.num_particles))]
        shapes = [{name: value.shape for name, value in own.items()} for own, _ in rounds]
        self.branches |= any(own != shapes[0] for own in shapes)
        values = {} if self.branches else joined([own for own, _ in rounds])
        log_weights = torch.cat([own for _, own in rounds])[:count]
        log_weights = log_weights.masked_fill(log_weights.isnan(), -math.inf)
        return Draws(selected(values, slice(count)), log_weights if self.has_weights else None)

    def draw_stacked(self, count: int) -> Draws:
        """``draw``, for a caller who needs the values."""
        draws = self.draw(count)
        if self.branches:
            raise ValueError(
                "the guide's sites or their shapes change between runs, so its draws cannot be "
                "stacked; call the guide for one draw at a time"
            )
        return draws

    def _round(self) -> tuple[Tensors, Tensor]:
        """The values and the log-weights of one run's particles."""
        count = self.elbo.num_particles
        shared: Tensors = {}  # the sites that every subsample has
        values: Tensors = {}
        log_weights = torch.zeros(count, dtype=torch.float64, device="cpu")
        for subsample in covering(self.seen, math.inf if self.covers else 1):
            self.elbo.given = subsample.indices
            with Given(shared):
                run = self.elbo.first_run()
            shared = {s["name"]: s["value"] for s in run.guide_sites if not _is_subsampled(s)}
            terms = [term.value.reshape(count, -1).sum(-1) for term in run.terms]
            log_weights += subsample.weight * sum(terms)
            for site in _latents(run):
                name, value = site["name"], site["value"]
                own = value.shape[value.dim() - self.ranks.get(name, value.dim()) :]
                values[name] = subsample.placed(site, value.reshape(count, *own), values.get(name))
        return values, log_weights


def _latents(run: TracePair) -> list[Any]:
    return [site for site in run.model_sites if not (site["is_observed"] or is_enumerated(site))]


def _is_subsampled(site: Any) -> bool:
    return any(frame.size != frame.full_size for frame in site["cond_indep_stack"])
