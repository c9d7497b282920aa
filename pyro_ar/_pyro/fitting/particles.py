"""Draws from a model's posterior: particles are tempered to it, and then go on as Markov chains."""

from collections import deque

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._inference.particles.metropolis import ScoredPoints
from ..._inference.particles.tempering import MIXED, rejuvenate, temper
from ..._variables import Noise
from .hamiltonian import LEAPFROG_STEPS
from .target import ModelTarget

PARTICLES = 2000  # a mode's share then errs by about 0.02
LEAST_PARTICLES = 400  # where each costs a run of the model, or the data are many
LEAST_CHAINS = 160  # where tempering takes very many stages, as it does beyond
MANY_COLUMNS = 50
MAX_TERMS = 2**21  # log-probabilities over all the particles, beyond which they are fewer
MAX_STAGES = 400  # a regression with vague priors takes about 40, and 400 group effects 100
LEAST_ROUNDS = 3  # the limit on a stage's rounds of moves, plus half for each random-walk column
MAX_ROUNDS = 20  # a limit is always reached where particles keep to separate modes
LEAST_SNAPSHOTS = 8  # of the moving particles, which together are the guide's training rows
MAX_SNAPSHOTS = 64  # and as many again may be burn-in
ROWS_PER_COLUMN = 100  # that the snapshots should make


def posterior_chains(target: ModelTarget, bar: tqdm) -> Tensor:
    """The last T positions (P, T, D) of each of P particles."""

    def report(power: Tensor) -> None:
        target.power = float(power)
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
    kept = min(max(ROWS_PER_COLUMN * len(target.schema) // count, LEAST_SNAPSHOTS), MAX_SNAPSHOTS)
    snapshots: deque[ScoredPoints] = deque(maxlen=kept)
    for _ in range(kept + MAX_SNAPSHOTS):
        rejuvenate(target, population, noise, max_rounds=rounds)
        snapshots.append(population.state)
        bar.update()
        if len(snapshots) == kept and not _is_climbing(snapshots[0], snapshots[-1]):
            break
    return torch.cat([snapshot.x for snapshot in snapshots], 1)


def unmixed_columns(chains: Tensor) -> Tensor:
    """The columns (D,) in which chains (P, T, D) end near to where they began.

    That is by their side of the median, since a few in a long tail would rule a correlation.
    """
    first, last = ((ends > ends.median(0).values).float() for ends in (chains[:, 0], chains[:, -1]))
    covariance = (first * last).mean(0) - first.mean(0) * last.mean(0)
    return covariance > MIXED * first.std(0) * last.std(0)


def _effort(target: ModelTarget) -> tuple[int, int]:
    """How many particles, and the most rounds of moves in a stage."""
    terms = target.terms * len(target.subsamples)
    walking = len(target.schema)  # the columns that move by a random walk
    if target.hamiltonians:
        terms *= LEAPFROG_STEPS
        walking -= len(target.hamiltonians[0].columns)
    least = LEAST_CHAINS if len(target.schema) - walking > MANY_COLUMNS else LEAST_PARTICLES
    affordable = MAX_TERMS // terms if target.is_batched else 0
    count = min(max(affordable, least), PARTICLES)
    return count, min(LEAST_ROUNDS + walking // 2, MAX_ROUNDS)


def _is_climbing(earlier: ScoredPoints, later: ScoredPoints) -> bool:
    """Whether the log joint rose by over three standard errors, as in Geweke's test of burn-in.

    Tempering falls short where the prior that it started from hid the posterior until late.
    """
    before, after = (state.log_prior + state.log_likelihood for state in (earlier, later))
    error = ((before.var() + after.var()) / len(before)).sqrt()
    return bool(after.mean() - before.mean() > 3 * error)
