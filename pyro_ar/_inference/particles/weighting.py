"""Likelihood weighting on a graph (Fung and Chang, 1990), with as many draws as the evidence needs.

Hidden cells that no factor links are independent, so each cluster of linked ones has weights of its
own. A draw visits only its cluster's few factors. That makes a hundred draws cheaper than one
particle that is tempered and moved, so only the sharpest evidence is left to those.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import scipy
import torch
from torch import Tensor

from ..._chunks import chunk_size
from ..._tensors import precise
from ..._variables import Noise
from ..._variables.noise import EvenNoise
from ..query import Query
from .adaptation import MIN_TRIAL
from .metropolis import ScoredPoints
from .population import KEPT, Population, normalized
from .proposal import ExploringProposal
from .solver import ParticleSolution, Sampler

ENOUGH = 0.25  # effective draws for each particle
CHEAP = 4  # draws for each particle, within which marginals aim as high as moves would
TEMPERING = 100  # about the passes over all the factors that a tempered particle takes
HIDDEN = 64  # about the numbers that a factor needs for one draw, besides its outputs


class HiddenClusters(NamedTuple):
    """C sets of linked hidden cells, each with the known cells whose factors involve them."""

    row: Tensor  # (C,)
    cells: Tensor  # (C, D)

    @classmethod
    def of(cls, query: Query) -> Self:
        families = [(k, *factor.parents) for k, factor in enumerate(query.chain.factors or ())]
        pairs = [(family[0], member) for family in families for member in family]
        child, member = torch.tensor(pairs, device="cpu").T
        hidden = query.hidden.cpu()
        row, pair = (hidden[:, member] & query.essential.cpu()[:, child]).nonzero().T
        columns = len(query.schema)
        ends = row * columns + child[pair], row * columns + member[pair]
        links = scipy.sparse.coo_array((torch.ones_like(row), ends), (hidden.numel(),) * 2)
        component = torch.from_numpy(scipy.sparse.csgraph.connected_components(links, False)[1])
        components, cluster = component[ends[0]].unique(return_inverse=True)
        cells = hidden.new_zeros(len(components), columns)
        cells[cluster, child[pair]] = True
        rows = row.new_zeros(len(components)).index_put_((cluster,), row)
        return cls(rows.to(query.rows.device), cells.to(query.rows.device))

    def select(self, index: Tensor) -> "HiddenClusters":
        return HiddenClusters(self.row[index], self.cells[index])


class WeightedDraws:
    """All the draws so far of C clusters, of which P are kept in each row, with equal weights."""

    def __init__(self, query: Query, particles: int) -> None:
        self.query = query
        self.clusters = HiddenClusters.of(query)
        self.x = query.padded(query.known).repeat(particles, 1, 1)  # (P, R, D)
        self.counts = precise(self.x.new_zeros(len(self.clusters.row)))
        self.log_sums = self.counts.log()  # of the weights
        self.log_squares = self.counts.log()

    @property
    def ess(self) -> Tensor:
        """Kish's (C,)."""
        return (2 * self.log_sums - self.log_squares).exp().nan_to_num(0)

    def extend(self, index: Tensor, count: int, noise: Noise) -> None:
        """Draw more for some clusters. They replace the kept draws by their share of the weight."""
        clusters = self.clusters.select(index)
        drawn, log_weight = _draw(self.query, clusters, count, noise)
        log_sum = log_weight.logsumexp(0)
        self.counts[index] += count
        self.log_sums[index] = self.log_sums[index].logaddexp(log_sum)
        self.log_squares[index] = self.log_squares[index].logaddexp((2 * log_weight).logsumexp(0))

        parent = noise.systematic(normalized(log_weight), len(self.x))  # (P, c)
        # Clusters try their labels in the same order, so each shuffles by its first column's keys.
        keys = noise.uniform(self.x[:, :1])[:, 0, clusters.cells.long().argmax(-1)]
        parent = parent.gather(0, keys.argsort(0))
        is_new = noise.uniform(log_sum.expand_as(parent)) < (log_sum - self.log_sums[index]).exp()
        cluster, column = (clusters.cells & self.query.hidden[clusters.row]).nonzero().T
        row = clusters.row[cluster]
        new = drawn[parent[:, cluster], cluster, column]
        self.x[:, row, column] = new.where(is_new[:, cluster], self.x[:, row, column])

    def population(self) -> Population:
        """The kept draws, whose weight is their row's evidence."""
        query = self.query
        rows, cells = self.clusters
        involved = torch.zeros_like(query.known).index_put_((rows,), cells, accumulate=True)
        fixed = precise(query.score(self.x[0], query.known & ~involved).sum(-1))
        found = Population.of(ScoredPoints.unscored(self.x))
        found.log_weight += fixed.index_add(0, rows, self.log_sums - self.counts.log())
        return found

    def ess_by_row(self) -> Tensor:
        """That (R,) of each row's worst cluster."""
        unlimited = self.counts.new_full((len(self.query),), math.inf)
        return unlimited.scatter_reduce(0, self.clusters.row, self.ess, "amin")


class WeightingSampler(Sampler):
    """Tries likelihood weighting first, on a graph whose evidence has no range or set.

    It gives no gradients. Its evidence has a slight bias, since the weights set their own number.
    """

    def solutions(self, query: Query, noise: Noise) -> Iterator[ParticleSolution]:
        left = torch.ones_like(query.known[:, 0])
        if self.particles and query.chain.factors and not query.cells.regions:
            for rows in query.index.split(chunk_size(self.particles * len(query.schema))):
                draws = self._enough_draws(query.select(rows), noise.branch(2))
                ess = draws.ess_by_row()
                left[rows] = ess < ENOUGH * self.particles
                if len(index := torch.nonzero(~left[rows])[:, 0]):
                    found = draws.population().select(index)
                    solution = ParticleSolution(draws.query.select(index), found)
                    solution.ess = ess[index].clamp(max=self.particles)
                    yield solution
        if left.any():
            yield from super().solutions(query.select(torch.nonzero(left)[:, 0]), noise)

    def _enough_draws(self, query: Query, noise: Noise) -> WeightedDraws:
        """Double each cluster's draws until they are enough, or are plainly not going to be."""
        draws = WeightedDraws(query, self.particles if self.marginals else 1)
        width = len(query.schema) + max(variable.outputs for variable in query.schema) + HIDDEN
        pending = torch.arange(len(draws.counts), device=query.rows.device)
        most = TEMPERING * self.particles * len(query.schema) / draws.clusters.cells.sum(-1)
        first = max(self.particles if self.marginals else self.particles // 2, MIN_TRIAL)
        done = 0
        while len(pending):
            count = min(max(done, first), chunk_size(width))
            for index in pending.split(chunk_size(count * width)):
                own = noise.branch(done)
                if noise.shared and not done:  # later, its sort would cost as much as the draws
                    own = EvenNoise(own.next_seed())
                draws.extend(index, count, own)
            done += count
            aims_high = self.marginals and done < CHEAP * self.particles
            wanted = (KEPT if aims_high else ENOUGH) * self.particles
            is_short = draws.ess < wanted
            can_reach = draws.ess * most > wanted * done
            pending = pending[(is_short & can_reach)[pending]]
        return draws


def _draw(
    query: Query, clusters: HiddenClusters, count: int, noise: Noise
) -> tuple[Tensor, Tensor]:
    """Draws (count, C, D) of each cluster's hidden cells, and their log-weights (count, C)."""
    query = query.select(clusters.row)
    hidden = clusters.cells & query.hidden
    explorer = ExploringProposal.of(query)
    explorer = replace(explorer, labels=explorer.labels & hidden)
    x = query.padded(query.known).masked_fill(hidden, math.nan).repeat(count, 1, 1)
    x = query.complete(explorer.fill(x, noise.branch(0)), noise.branch(1))
    terms = query.factor_terms(x, (clusters.cells & query.known) | explorer.labels)
    log_weight = terms.where(query.known, 0).sum(-1) - explorer.log_ratio(x, terms)
    return x, precise(log_weight).nan_to_num(-math.inf, neginf=-math.inf)
