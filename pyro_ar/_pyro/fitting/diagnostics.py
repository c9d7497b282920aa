"""Judges a guide by its importance weights: Pareto's k (Yao et al., 2018; Vehtari et al., 2024)."""

import math

import torch
from pyro.distributions import Delta
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from ..._inference.particles.tempering import effective_count
from ..._variables import Noise
from ..objectives.subsamples import covering, covering_size
from .svi import Problem, TemperedELBO

DRAWS = 4000  # k then errs by about 0.1
DRAWS_IN_A_RUN = 200  # which bounds the memory
SLOW_DRAWS = 1000  # where each costs a run of the model
MAX_K_HAT = 0.7  # beyond which the paper finds that even reweighted draws mislead
EVEN_SHARE = 0.5  # of the draws: with more effective, a heavy tail is one of slight differences
LEAST_SHARE = 0.01  # with fewer, most draws lie where the posterior does not, whatever the tail
SHORTEST_TAIL = 5  # weights to which a distribution is fitted
MAX_RUNS = 20_000  # of the model, about a minute's worth


def draw_log_weights(problem: Problem, nesting: int | None) -> Tensor | None:
    """log p(x, z) - log q(z) on all the data, for draws (S,) from any guide that has them."""
    elbo = TemperedELBO(problem, 2 if nesting is None else DRAWS_IN_A_RUN, nesting)
    sites = elbo.trace_pairs()[0].guide_sites
    is_point = sites and all(isinstance(site["fn"], Delta) for site in sites)
    frames = [frame for site in sites for frame in site["cond_indep_stack"]]
    if is_point or any(frame.size != frame.full_size for frame in frames):
        return None
    seen = elbo.latest.indices
    rounds = (DRAWS if elbo.vectorize_particles else SLOW_DRAWS) // elbo.num_particles
    if covering_size(seen) * (rounds if elbo.vectorize_particles else SLOW_DRAWS) > MAX_RUNS:
        return None
    log_weights = torch.zeros(rounds, elbo.num_particles, dtype=torch.float64, device="cpu")
    seed = Noise().next_seed()
    for indices, weight in covering(seen):
        elbo.given = indices
        with torch.random.fork_rng():
            torch.manual_seed(seed)  # so that every subsample scores the same draws
            log_weights += weight * torch.stack([elbo.log_weights() for _ in range(rounds)])
    return log_weights.flatten()


def pareto_k(log_weights: Tensor) -> float:
    """The shape of the generalised Pareto distribution that fits the largest weights (S,)."""
    count = math.ceil(min(0.2 * len(log_weights), 3 * math.sqrt(len(log_weights))))
    largest = log_weights.topk(count + 1).values
    weights = (largest - largest[0]).exp()
    if not weights[-1] > 0:  # they span more than a float can hold
        return math.inf
    excess = (weights - weights[-1])[weights > weights[-1]]
    if len(excess) < SHORTEST_TAIL:  # the largest are tied, as a discrete guide's may be
        return -math.inf
    return float(fit_generalized_pareto(excess)[0])


def doubt_about(log_weights: Tensor, k_hat: float) -> str | None:
    """Why a guide with these weights (S,) cannot be trusted, if it cannot."""
    effective = float(effective_count(log_weights))
    share = effective / len(log_weights)
    if share >= LEAST_SHARE and (k_hat <= MAX_K_HAT or share >= EVEN_SHARE):
        return None
    return (
        f"Pareto's k is {k_hat:.2f}, where up to {MAX_K_HAT} is good, and {effective:,.0f} of "
        f"{len(log_weights):,} draws are effective"
    )
