"""The most probable completion of each row, by max-product, listing or simulated annealing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tensors import log_mean, precise
from ..._variables import Noise
from ..exact.elimination import Elimination, Eliminator
from ..exact.enumeration import Enumeration, Enumerator
from ..particles.metropolis import ScoredPoints, Target
from ..particles.proposal import label_states
from ..particles.tempering import rejuvenate, temper
from ..query import Query
from ..solver import Solver, solve
from .mixture import MixturePosterior

DRAWS = 512  # from which annealing starts: enough to meet any mode with a percent of the mass
SHARPNESS = 1e5  # the last power of the density, at which float32 hardly tells particles apart
MAX_STAGES = 200  # bounds the time, where hundreds of cells are unknown


@torch.no_grad()
def mode(mixture: MixturePosterior) -> Tensor:
    """The completions (N, D): exact where they can be listed or eliminated, or else a search."""
    mixture.require_possible("find the mode")
    queries = [member.query for member in mixture.members]
    best = torch.full_like(mixture.centre, math.nan)
    # Max-product serves one network, but the best of a mixture need be no member's own.
    solvers: list[Solver] = [Eliminator(marginals=True)] if len(queries) == 1 else []
    solvers.append(Enumerator(mixture.members[0].max_states, marginals=True))
    exact = queries[0].select(torch.nonzero(mixture.exact)[:, 0])
    for solution in solve(exact, solvers, Noise(mixture.seed)):
        rows = solution.query.rows
        if isinstance(solution, Enumeration):
            scores = torch.stack([solution.scores(query.select(rows)) for query in queries])
            best[rows] = solution.best(log_mean(scores)).where(solution.solved, math.nan)
        elif isinstance(solution, Elimination):
            best[rows] = solution.best().where(solution.solved, math.nan)

    count = min(mixture.particles, DRAWS) or DRAWS
    for rows in mixture.chunks(torch.nonzero(best.isnan().any(-1))[:, 0], count):
        noise = Noise(mixture.seed, shared=True)
        draws = torch.cat([member.draw(rows, count, noise) for member in mixture.members])
        drawn = ~draws.isnan()  # not by a member without a share
        draws = draws.where(drawn, draws.take_along_dim(drawn.byte().argmax(0, keepdim=True), 0))
        best[rows] = _anneal(Peaks(queries).select(rows), draws, noise)
    return best


class Peaks(Target):
    """Whole rows under an ensemble's members. Tempering raises their density to a high power."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.queries = queries
        self.schema = schema = queries[0].schema
        like = queries[0].typical
        self.free = ~queries[0].known
        self.states = torch.as_tensor(label_states(schema), device=like.device)
        self.first = like.new_tensor(schema.first)
        self.resolution = like.new_tensor(schema.discrete)

    def select(self, index: Tensor) -> "Peaks":
        return Peaks([query.select(index) for query in self.queries])

    def score(self, x: Tensor) -> ScoredPoints:
        everything = torch.ones_like(self.free)
        by_member = torch.stack([query.score(x, everything).sum(-1) for query in self.queries])
        log_prob = log_mean(precise(by_member))
        valid = self.schema.contains(x).all(-1) & ~log_prob.isnan()
        log_prob = log_prob.where(valid, -math.inf)
        return ScoredPoints(x, log_prob, SHARPNESS * log_prob)


def _anneal(peaks: Peaks, draws: Tensor, noise: Noise) -> Tensor:
    """The best completion (R, D) among some posterior draws (n, R, D) and where they end."""
    population = temper(peaks, draws, noise, max_stages=MAX_STAGES, max_rounds=1)
    rejuvenate(peaks, population, noise.branch(-1), max_rounds=1)
    candidates = torch.cat([draws, population.x])
    best = peaks.score(candidates).log_prior.argmax(0)
    return candidates[best, torch.arange(len(best), device=best.device)]
