"""Fits an ``AutoNADE`` to tempered particles by maximum likelihood, and then by the ELBO."""

import functools
import math
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._inference.particles.metropolis import ScoredPoints
from ..._inference.particles.tempering import rejuvenate, temper
from ..._models.nade import NADEModule
from ..._training.fit import fit
from ..._variables import Noise
from ..guides.row import RowModule
from ..objectives.elbo import leave_one_out_surrogate
from ..objectives.subsamples import covering, covering_size
from .diagnostics import DRAWS
from .hamiltonian import LEAPFROG_STEPS
from .svi import STEPS, minimize
from .target import ModelTarget

PARTICLES = 2000  # a mode's share then errs by about 0.02
LEAST_PARTICLES = 400  # where each costs a run of the model, or the data are many
MAX_TERMS = 2**21  # log-probabilities over all the particles, beyond which they are fewer
MAX_STAGES = 200  # a regression with vague priors takes about 40
LEAST_ROUNDS = 3  # the limit on a stage's rounds of moves, plus half for each random-walk column
MAX_ROUNDS = 20  # a limit is always reached where particles keep to separate modes
SNAPSHOTS = 8  # of the moving particles, which together are the guide's training rows
MAX_SNAPSHOTS = 64  # of which the early ones are burn-in
HELD_OUT = 7  # one particle in so many judges the guide
MAX_SUBSAMPLES = 16  # that each score of a particle sums over
BATCH_SIZE = 256  # a small network's step is mostly overhead, so it is larger than fit's default
# Separate modes need sharp gates, which take larger weights and longer than fit's defaults allow.
FIT_RATE = 0.03
L1 = 0.01
PATIENCE_STEPS = 300
MAX_FIT_STEPS = 6000
STARTS = 3  # the most, since about one fit in five to separate modes ends in a local optimum
CLOSE = 1.0  # nats of divergence from the particles, below which no further start is tried
POLISH_STEPS = 300  # after maximum likelihood, little is left to gain
POLISH_RATE = 0.002  # low, since the guide is nearly right
TRAINING_RATE = 0.01  # where the ELBO has more to do than polish
POLISH_DRAWS = 64  # in a step
SLOW_POLISH_DRAWS = 16  # where each costs a run of the model
GRADIENT_FLOOR = 20  # nats below the median log-weight, and as many median deviations more
VERDICT_FLOOR = 1000  # lower, so that a few draws between modes count about as in the true loss


class _Verdict(NamedTuple):
    # KL(p, q) + KL(q, p), in which the evidence cancels. The ELBO alone would forgive a lost mode.
    divergence: float
    log_weights: Tensor  # (S,), of draws from the guide


def fit_to_particles(
    row: RowModule, target: ModelTarget, steps: int | None, progress: bool
) -> tuple[list[float], Tensor]:
    """Train a guide's row. Returns the losses of the polish, and log-weights (S,) of new draws."""
    target.subsamples = covering(target.seen, MAX_SUBSAMPLES)
    with tqdm(desc="fit_guide: tempering", unit="stage", disable=not progress) as bar:
        training, held_out = _posterior_rows(target, bar)
    row.fit_whitening(training)
    restart = functools.partial(
        _maximize_likelihood, row, row.whiten(training), row.whiten(held_out), progress
    )

    if target.has_parameters or covering_size(target.seen) > MAX_SUBSAMPLES:
        # The particles were only a start: the model changes, or they saw only some of the data.
        row.adopt(restart())
        losses = _polish(row, target, steps or STEPS, TRAINING_RATE, 1, progress)
        target.subsamples = covering(target.seen)
        return losses, _log_weights(row, target)
    tried = []
    for _ in range(STARTS):
        row.adopt(module := restart())
        tried.append((_judge(row, target, held_out), module))
        if tried[-1][0].divergence < CLOSE:
            break
    before, module = min(tried, key=lambda pair: pair[0].divergence)
    row.adopt(module)
    losses = _polish(row, target, steps or POLISH_STEPS, POLISH_RATE, MAX_SUBSAMPLES, progress)
    after = _judge(row, target, held_out)
    if after.divergence < before.divergence:
        return losses, after.log_weights
    row.adopt(module)
    return losses, before.log_weights


def _posterior_rows(target: ModelTarget, bar: tqdm) -> tuple[Tensor, Tensor]:
    """Rows (N, D) from the posterior: those to train on, and those of other particles."""

    def report(power: Tensor) -> None:
        target.set_power(float(power))
        bar.set_postfix(power=f"{float(power):.2g}", refresh=False)
        bar.update()

    noise = Noise.private()
    count, rounds = _effort(target)
    start = target.prior.draw(count)[:, None]
    population = temper(
        target, start, noise, max_stages=MAX_STAGES, max_rounds=rounds, report=report
    )
    target.validate(population.x[population.log_weight.argmax(), 0])
    if not population.log_evidence.isfinite():
        raise ValueError(
            f"the model's log joint is not finite at any of {count:,} draws from its prior; "
            "check the data for NaN or impossible values"
        )
    snapshots: deque[ScoredPoints] = deque(maxlen=SNAPSHOTS)
    for _ in range(MAX_SNAPSHOTS):
        rejuvenate(target, population, noise, max_rounds=rounds)
        snapshots.append(population.state)
        bar.update()
        if len(snapshots) == SNAPSHOTS and not _is_climbing(snapshots[0], snapshots[-1]):
            break
    rows = torch.cat([snapshot.x for snapshot in snapshots], 1)  # (P, SNAPSHOTS, D)
    is_held = torch.arange(count, device=rows.device) % HELD_OUT == 0
    return rows[~is_held].flatten(0, 1), rows[is_held].flatten(0, 1)


def _effort(target: ModelTarget) -> tuple[int, int]:
    """How many particles, and the most rounds of moves in a stage."""
    terms = target.terms * len(target.subsamples)
    walking = len(target.schema)  # the columns that move by a random walk
    if target.hamiltonian is not None:
        terms *= LEAPFROG_STEPS
        walking -= len(target.hamiltonian.columns)
    affordable = MAX_TERMS // terms if target.is_batched else 0
    count = min(max(affordable, LEAST_PARTICLES), PARTICLES)
    return count, min(LEAST_ROUNDS + walking // 2, MAX_ROUNDS)


def _is_climbing(earlier: ScoredPoints, later: ScoredPoints) -> bool:
    """Whether the log joint rose by over three standard errors, as in Geweke's test of burn-in.

    Tempering falls short where the prior that it started from hid the posterior until late.
    """
    before, after = (state.log_prior + state.log_likelihood for state in (earlier, later))
    error = ((before.var() + after.var()) / len(before)).sqrt()
    return bool(after.mean() - before.mean() > 3 * error)


def _maximize_likelihood(
    row: RowModule, training: Tensor, held_out: Tensor, progress: bool
) -> NADEModule:
    module = row.new_module(training)
    batches = math.ceil(len(training) / BATCH_SIZE)
    fit(
        module,
        training,
        validation=held_out,
        epochs=MAX_FIT_STEPS // batches,
        batch_size=BATCH_SIZE,
        lr=FIT_RATE,
        l1=L1,
        patience=PATIENCE_STEPS // batches,
        progress=progress,
    )
    return module


def _polish(
    row: RowModule, target: ModelTarget, steps: int, lr: float, subsamples: int, progress: bool
) -> list[float]:
    """``LeaveOneOutELBO``'s gradient, over whole rows, so that the model need not broadcast."""

    def loss_and_grads(_: int) -> float:
        target.subsamples = covering(target.seen, subsamples)
        nade = row()
        draws = nade.sample((POLISH_DRAWS if target.is_batched else SLOW_POLISH_DRAWS,))
        log_q = nade.log_prob(draws)
        log_weights = target.log_joint(row.unwhiten(draws)) - log_q.detach()
        if log_weights.isfinite().any():
            signal = _winsorized(log_weights, GRADIENT_FLOOR)
            surrogate = signal.sum() + leave_one_out_surrogate(signal, log_q)
            (-surrogate / len(signal)).backward()
        return -float(log_weights.detach().mean())

    with tqdm(range(steps), desc="fit_guide: ELBO", unit="step", disable=not progress) as bar:
        return minimize(target.problem, loss_and_grads, bar, lr)


def _judge(row: RowModule, target: ModelTarget, held_out: Tensor) -> _Verdict:
    log_weights = _log_weights(row, target)
    elbo = _winsorized(log_weights, VERDICT_FLOOR).mean()
    divergence = _log_weights(row, target, held_out).mean() - elbo
    return _Verdict(float(divergence), log_weights)


def _winsorized(log_weights: Tensor, floor: float) -> Tensor:
    """With a floor, since one draw in a funnel's neck can score a million nats below the rest."""
    finite = log_weights.detach()[log_weights.isfinite()]
    median = finite.median()
    return log_weights.clamp(min=median - floor * (1 + (finite - median).abs().median()))


@torch.no_grad()
def _log_weights(row: RowModule, target: ModelTarget, rows: Tensor | None = None) -> Tensor:
    """log p(x, z) - log q(z) at some rows (N, D), by default new draws from the guide."""
    nade = row()
    white = nade.sample((DRAWS,)) if rows is None else row.whiten(rows)
    return (target.log_joint(row.unwhiten(white)) - nade.log_prob(white)).cpu().double()
