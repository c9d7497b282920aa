"""The most probable completion of each row, by max-product, listing or hill climbing."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tensors import log_mean, widened
from ..._variables import Noise
from ..exact.elimination import Elimination, Eliminator
from ..exact.enumeration import Enumeration, Enumerator
from ..query import Query
from ..solver import Solver, solve
from .mixture import MixturePosterior

DRAWS = 512  # from which the climb starts: enough to meet any mode with a percent of the mass
CANDIDATES = 128  # in each round, or two for each unknown cell. Fewer would take no less time
MAX_ROUNDS = 200  # bounds the time on a ridge that keeps rising
PATIENCE = 8  # rounds without progress that end a climb, since one round can be unlucky
PROGRESS = 1e-5  # nats, about the rounding error of a score in float32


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
        best[rows] = HillClimb([query.select(rows) for query in queries], draws).run(noise)
    return best


class HillClimb:
    """Hill climbing from the best of some posterior draws (n, R, D), which also set its steps."""

    def __init__(self, queries: Sequence[Query], draws: Tensor) -> None:
        self.queries = queries
        self.query = queries[0]
        self.x = self.query.padded(self.query.known)
        self.score = torch.full_like(widened(self.x[:, 0]), -math.inf)
        draws = draws.where(~draws.isnan(), self.x)  # those of a member without a share
        self._try(draws)
        self.draws = draws

    def run(self, noise: Noise) -> Tensor:
        waited = torch.zeros_like(self.query.rows)
        for _ in range(MAX_ROUNDS):
            before = self.score
            frozen = self.x
            self._round(noise)
            active = waited < PATIENCE
            self.x = self.x.where(active[:, None], frozen)
            self.score = self.score.where(active, before)
            waited = (waited + 1).masked_fill(self.score > before + PROGRESS, 0)
            if (waited >= PATIENCE).all():
                break
        return self.x

    def _round(self, noise: Noise) -> None:
        """Try changing single cells, then the best of those changes together, then whole rows."""
        unknown = ~self.query.known
        count = max(CANDIDATES, 2 * unknown.shape[1])
        turn = torch.arange(count, device=unknown.device)[:, None] % unknown.sum(-1).clamp(min=1)
        single = unknown & (unknown.cumsum(-1) - 1 == turn.unsqueeze(-1))  # (count, R, D)
        start = self.x
        baseline = self.score
        candidates = self._neighbours(count, noise).where(single, start)
        gains = (self._try(candidates) - baseline).unsqueeze(-1).where(single, 0)

        gain, winner = gains.nan_to_num(0).max(0, keepdim=True)  # (1, R, D)
        place = gain.argsort(-1, descending=True).argsort(-1)
        sizes = 2 ** torch.arange(1, unknown.shape[1].bit_length() + 1, device=unknown.device)
        together = (gain > 0) & (place < sizes[:, None, None])
        self._try(candidates.gather(0, winner).where(together, start))
        self._try(self._neighbours(CANDIDATES // 2, noise).where(unknown, self.x))

    def _neighbours(self, count: int, noise: Noise) -> Tensor:
        """Rows (count, R, D): a step along the difference of two draws, or else a draw itself."""
        query = self.query
        like = self.x[None, :, :1].expand(count, -1, 4)
        one, other, size, coin = noise.uniform(like).unbind(-1)
        drawn = self.draws[(one * len(self.draws)).long(), query.index]
        direction = drawn - self.draws[(other * len(self.draws)).long(), query.index]
        stepped = self.x + (direction * 1e-3 ** size.unsqueeze(-1)).to(self.x.dtype)
        discrete = torch.as_tensor(query.schema.discrete, device=like.device)
        low, high = self.x.new_tensor([variable.bounds for variable in query.schema]).T
        stepped = stepped.round().where(discrete, stepped).clamp(low, high)
        for column, region in query.cells.regions.items():  # a mode often lies on a bound
            stepped[..., column] = stepped[..., column].clamp(region.low, region.high)
        numeric = query.schema.scaled | (query.schema.states == 0)
        stepped = stepped.where(torch.as_tensor(numeric, device=like.device), self.x)
        return stepped.where(coin.unsqueeze(-1) < (0.6 if numeric.any() else 0), drawn)

    def _try(self, candidates: Tensor) -> Tensor:
        """Score completions (n, R, D), and move to the best if it is better."""
        everything = torch.ones_like(self.query.known)
        by_member = [query.score(candidates, everything).sum(-1) for query in self.queries]
        scores = log_mean(widened(torch.stack(by_member)))
        valid = self.query.schema.contains(candidates).all(-1) & ~scores.isnan()
        scores = scores.where(valid, -math.inf)
        top, index = scores.max(0)
        better = top > self.score
        self.x = candidates[index, self.query.index].where(better[:, None], self.x)
        self.score = top.where(better, self.score)
        return scores
