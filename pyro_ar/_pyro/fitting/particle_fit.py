"""Fits an ``AutoNADE`` to tempered particles by maximum likelihood, and then by the ELBO."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..guides.row import RowDensity, RowModule
from ..handlers import interruptible
from ..objectives.elbo import leave_one_out_surrogate
from ..objectives.subsamples import covering, covering_size
from .descent import Descent, Rollback, Schedule, minimize
from .diagnostics import are_trusted
from .draws import DRAWS, Draws, Particles, Trained
from .maximum_likelihood import maximize_likelihood
from .particles import MANY_COLUMNS, posterior_chains, unmixed_columns
from .svi import training_schedule
from .target import ModelTarget

HELD_OUT = 7  # one particle in so many judges the guide
MAX_SUBSAMPLES = 16  # that each score of a particle sums over
# The share of a step for the weights into the outputs, at each start. Short ones find narrow modes,
# and long ones the sharp gates that tell many modes apart.
STARTS = (0.05, 1.0, 0.2)
CLOSE = 1.0  # nats of divergence from the particles, below which no further start is tried
POLISH_STEPS = 300  # after maximum likelihood, little is left to gain
BRIEF_STEPS = 100  # and next to nothing, within
VERY_CLOSE = 0.05  # nats
MAX_NARROWING = 0.1  # nats that it may lose on the particles, as by avoiding a funnel's neck
POLISH_RATE = 0.002  # low, since the guide is nearly right
TRAINING_RATE = 0.01  # where the ELBO has more to do than polish
POLISH_DRAWS = 64  # in a step
SLOW_POLISH_DRAWS = 16  # where each costs a run of the model
GRADIENT_FLOOR = 20  # nats below the median log-weight, and as many median deviations more
VERDICT_FLOOR = 1000  # lower, so that a few draws between modes count about as in the true loss


@interruptible()
def fit_to_particles(
    row: RowModule, target: ModelTarget, steps: int | None, progress: bool
) -> Trained:
    """Train a guide's row, and the model's own parameters."""
    with Rollback([*row.parameters(), *target.parameters]) as rollback:
        fitter = _Fitter(row, target, rollback, progress)
        sees_all_data = covering_size(target.seen) <= MAX_SUBSAMPLES
        if sees_all_data and not target.parameters:
            return fitter.fit(steps)
        trained = fitter.train_together(steps)
        log_weights = trained.draws.log_weights
        if not sees_all_data or log_weights is None or are_trusted(log_weights):
            return trained
        # The guide fell behind the parameters, which have now arrived.
        return fitter.fit(steps)._replace(losses=trained.losses, converged=trained.converged)


class _Fit(NamedTuple):
    """How close a guide q is to the posterior p."""

    miss: float  # KL(p, q) plus the log-evidence, from held-out particles
    divergence: float  # KL(p, q) + KL(q, p). The ELBO alone would forgive a lost mode
    draws: Draws


class _Fitter:
    """The stages of a fit. Each guide that is the best so far goes into the ``rollback``."""

    def __init__(
        self, row: RowModule, target: ModelTarget, rollback: Rollback, progress: bool
    ) -> None:
        self.row = row
        self.target = target
        self.rollback = rollback
        self.progress = progress

    def fit(self, steps: int | None) -> Trained:
        """Fit the guide to particles, and polish it if that helps."""
        chains = self._chains()
        training, held_out = _split(chains)
        best = None
        for output_share in STARTS:
            maximize_likelihood(self.row, training, held_out, output_share, self.progress)
            best = self._keep_better(best, self._judge(held_out))
            if best.divergence < CLOSE or chains.shape[-1] > MANY_COLUMNS:  # which are never close
                break
        assert best is not None
        steps = steps or (POLISH_STEPS if best.divergence > VERY_CLOSE else BRIEF_STEPS)
        parameters: list[Tensor] = list(self.row.parameters())
        losses, _ = self._descend(Schedule(POLISH_RATE, steps), parameters, MAX_SUBSAMPLES)
        best = self._keep_better(best, self._judge(held_out), MAX_NARROWING)

        layout = self.target.layout
        unmixed = unmixed_columns(chains)
        names = [site.name for site, own in layout if unmixed[own].any()]
        particles = Particles(layout.draws(chains.flatten(0, 1)), names)
        return Trained(losses, best.draws, self._sampler(), is_nade=True, particles=particles)

    def train_together(self, steps: int | None) -> Trained:
        """Train by the ELBO, with particles as a start: the model changes, or has too many data."""
        maximize_likelihood(self.row, *_split(self._chains()), STARTS[0], self.progress)
        parameters = [*self.row.parameters(), *self.target.parameters]
        losses, converged = self._descend(training_schedule(TRAINING_RATE, steps), parameters, 1)
        self.rollback.keep()
        draw = self._sampler()
        return Trained(losses, draw(DRAWS), draw, converged, is_nade=True)

    def _keep_better(self, old: _Fit | None, new: _Fit, slack: float = math.inf) -> _Fit:
        """Leave the guide as the closer one. The new may miss the particles by ``slack`` more."""
        if old is None or (new.divergence < old.divergence and new.miss < old.miss + slack):
            self.rollback.keep()
            return new
        self.rollback.restore()
        return old

    def _chains(self) -> Tensor:
        self.target.subsamples = covering(self.target.seen, MAX_SUBSAMPLES)
        with tqdm(desc="fit_guide: tempering", unit="stage", disable=not self.progress) as bar:
            return posterior_chains(self.target, bar)

    def _descend(self, schedule: Schedule, parameters: list[Tensor], subsamples: int) -> Descent:
        """``LeaveOneOutELBO``'s gradient, over whole rows, so that the model need not broadcast."""
        target = self.target

        def loss_and_grads(_: int) -> float:
            target.subsamples = covering(target.seen, subsamples)
            density = self.row.density()
            rows = density.sample((POLISH_DRAWS if target.is_batched else SLOW_POLISH_DRAWS,))
            log_q = density.log_prob(rows)
            log_weights = target.log_joint(rows) - log_q.detach()
            if log_weights.isfinite().any():
                signal = _winsorized(log_weights, GRADIENT_FLOOR)
                surrogate = signal.sum() + leave_one_out_surrogate(signal, log_q)
                (-surrogate / len(signal)).backward(inputs=parameters)
            return -float(log_weights.detach().mean())

        with tqdm(desc="fit_guide: ELBO", unit="step", disable=not self.progress) as bar:
            return minimize(loss_and_grads, lambda _: parameters, schedule, bar)

    @torch.no_grad()
    def _judge(self, held_out: Tensor) -> _Fit:
        density = self.row.density()
        draws = _draw(density, self.target, DRAWS)
        assert draws.log_weights is not None
        elbo = _winsorized(draws.log_weights, VERDICT_FLOOR).mean()
        miss = _log_weights(density, self.target, held_out).mean()
        return _Fit(float(miss), float(miss - elbo), draws)

    def _sampler(self) -> "functools.partial[Draws]":
        return functools.partial(_draw, self.row.density().frozen(), self.target)


def _split(chains: Tensor) -> tuple[Tensor, Tensor]:
    """The rows (N, D) of some chains (P, T, D) to train on, and those of the others."""
    is_held = torch.arange(len(chains), device=chains.device) % HELD_OUT == 0
    return chains[~is_held].flatten(0, 1), chains[is_held].flatten(0, 1)


def _winsorized(log_weights: Tensor, floor: float) -> Tensor:
    """With a floor, since one draw in a funnel's neck can score a million nats below the rest."""
    finite = log_weights.detach()[log_weights.isfinite()]
    median = finite.median()
    return log_weights.clamp(min=median - floor * (1 + (finite - median).abs().median()))


@torch.no_grad()
def _draw(density: RowDensity, target: ModelTarget, count: int) -> Draws:
    rows = density.sample((count,))
    has_weights = math.isfinite(covering_size(target.seen))
    log_weights = _log_weights(density, target, rows) if has_weights else None
    return Draws(target.layout.draws(rows), log_weights)


def _log_weights(density: RowDensity, target: ModelTarget, rows: Tensor) -> Tensor:
    """log p(x, z) - log q(z) on all the data, at rows (N, D)."""
    target.subsamples = covering(target.seen)
    log_weights = target.log_joint(rows) - density.log_prob(rows)
    return log_weights.masked_fill(log_weights.isnan(), -math.inf).cpu().double()
