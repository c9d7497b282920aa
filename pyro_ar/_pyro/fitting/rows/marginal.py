"""Fitting a guide's row to the posterior of the global latents, with the rows' own summed out.

The guide starts at the settled Gaussian. Where the rows are few enough for the posterior to be far
from Gaussian, particles are tempered from that start to the posterior, and it learns from those.
"""

import functools
import math

import torch
from torch import Tensor

from ...._chunks import chunk_size
from ...._inference.particles.metropolis import ScoredPoints, Target
from ...._inference.particles.tempering import rejuvenate, temper
from ...._tensors import log_mean, precise
from ...._variables import Noise
from ...guides.row import RowDensity, RowModule
from ...guides.rows.particles import RowParticles
from ...handlers import seeded
from ..draws import DRAWS, Draws, Particles, Trained
from ..maximum_likelihood import maximize_likelihood
from .settling import Settling

PARTICLES = 48  # in each row
MOST_SETS = 20  # of as many, by which their error is corrected; fewer where one fills a chunk
LINEAR = 4.0  # deviations from the centre, within which that error is taken to be linear
BUDGET = 2**28  # terms of the model that the chains may compute, which is some ten seconds
CHAINS = 1000
LEAST_CHAINS = 150
SNAPSHOTS = 8
ROUNDS = 2  # of moves between snapshots
SCORES = 40  # about how often each chain is scored, tempering included
STAGES = 10
GAUSSIAN_ROWS = 8000  # from which the guide learns the Gaussian
LEAST_DRAWS = 400  # by which it is judged
HELD_OUT = 7  # one chain in so many


class Marginal:
    """The log joint of the global latents.

    A seed fixes each row's particles, so this is a smooth function (Monte Carlo likelihood; Geyer
    and Thompson, 1992). Its error is nearly linear, and so is corrected by the value and the slope
    that many more particles give at the centre.
    """

    def __init__(self, settling: Settling) -> None:
        self.sampler = settling.sampler
        self.point = settling.point
        self.smooth = settling.smooth
        self.gaussian = settling.gaussian
        self.seed = Noise().next_seed()
        self.batches = settling.model.batches()
        self.first = self._particles(0)
        self.cost = len(self.batches) * self.sampler.width(self.first)
        errors = [self._error(number) for number in range(len(self.batches))]
        self.offset = sum(offset for offset, _ in errors)
        self.slope = sum(slope for _, slope in errors)

    @torch.no_grad()
    def __call__(self, points: Tensor) -> Tensor:
        """(S,), at global latents (S, G)."""
        total = self.sampler.log_joint(self.first, points, with_rest=True)
        for number in range(1, len(self.batches)):
            total += self.sampler.log_joint(self._particles(number), points, with_rest=False)
        white = self.gaussian.whiten(precise(points[:, None, self.smooth]))[:, 0]
        total += self.offset + (white.clamp(-LINEAR, LINEAR) * self.slope).sum(-1)
        return total.nan_to_num(-math.inf, -math.inf, -math.inf)

    @torch.enable_grad()
    def _error(self, number: int) -> tuple[float, Tensor]:
        """What a batch's fixed particles miss of the value, and of the white slope (C,)."""
        fixed = self._particles(number)
        count = min(MOST_SETS, 4 * chunk_size(self.sampler.width(fixed)))
        sets = [self.sampler.draw(self.point, fixed.batch, PARTICLES) for _ in range(count)]
        pooled = log_mean(torch.stack([own.log_likelihood for own in sets]))
        offset = float((pooled - fixed.log_likelihood)[fixed.served & pooled.isfinite()].sum())
        point = self.point.clone().requires_grad_()
        point.grad = torch.zeros_like(point)
        terms = [(own, (own.log_likelihood - pooled).exp() / count) for own in sets]
        terms.append((fixed, -torch.ones_like(pooled)))
        for own, share in terms if len(self.smooth) else ():
            log_likelihood, _ = self.sampler.reweigh(own, point)
            total = (share * log_likelihood)[own.served].sum()
            if total.requires_grad:
                total.backward(inputs=[point])
        return offset, precise(point.grad[self.smooth]).nan_to_num(0) @ self.gaussian.factor[0]

    def _particles(self, number: int) -> RowParticles:
        """Drawn again when they are needed, so that memory is that of one batch."""
        with seeded(self.seed + number):
            return self.sampler.draw(self.point, self.batches[number], PARTICLES)


def fit_globals(row: RowModule | None, settling: Settling, progress: bool) -> Trained:
    """Train a guide's row, if there are global latents."""
    marginal = Marginal(settling)
    if row is None:
        evidence = marginal(settling.point[None]).cpu().double()

        def constant(count: int) -> Draws:
            return Draws({}, evidence.expand(count))

        return Trained(settling.losses, constant(LEAST_DRAWS), constant, is_nade=True)

    rows = _gaussian_rows(settling)
    chains = min(BUDGET // (SCORES * marginal.cost), CHAINS)
    if chains >= LEAST_CHAINS:
        row.adopt(row.new_module(rows))
        rows = _chains(_Bridge(row.density().frozen(), marginal, row), chains)
    is_held = torch.arange(len(rows), device=rows.device) % HELD_OUT == 0
    training, held_out = (
        part.reshape(-1, len(row.variables)) for part in (rows[~is_held], rows[is_held])
    )
    maximize_likelihood(row, training, held_out, 1.0, progress)

    draw = functools.partial(_draw, row.density().frozen(), marginal)
    judged = draw(min(max(BUDGET // (4 * marginal.cost), LEAST_DRAWS), DRAWS))
    particles = None
    if chains >= LEAST_CHAINS:
        particles = Particles(settling.model.layout.draws(training), [])
    return Trained(settling.losses, judged, draw, is_nade=True, particles=particles)


def _gaussian_rows(settling: Settling) -> Tensor:
    """Draws (N, G) from the Gaussian. Discrete cells are the likeliest, or else the prior's."""
    mean = settling.gaussian.mean
    rows = settling.points_at(torch.randn_like(mean.expand(GAUSSIAN_ROWS, -1, -1)))
    starts = settling.model.starts
    drawn = starts[torch.randint(len(starts), (GAUSSIAN_ROWS,), device=starts.device)]
    is_discrete = torch.ones_like(rows[0], dtype=torch.bool).index_fill(0, settling.smooth, False)
    return drawn.where(is_discrete & (torch.rand_like(rows) < 0.5), rows)


class _Bridge(Target):
    """From a guide, as the prior, to the posterior."""

    def __init__(self, start: RowDensity, marginal: Marginal, row: RowModule) -> None:
        self.start = start
        self.marginal = marginal
        self.schema = row.schema
        like = marginal.point
        states = [0 if variable.scaled else variable.states for variable in row.variables]
        self.states = torch.tensor(states, device=like.device)
        self.resolution = like.new_tensor([variable.resolution for variable in row.variables])
        self.free = torch.ones_like(like[None], dtype=torch.bool)

    def score(self, x: Tensor) -> ScoredPoints:
        valid = self.schema.contains(x[:, 0]).all(-1)
        points = x[:, 0].where(valid[:, None], self.marginal.point)
        log_start = self.start.log_prob(points).where(valid, -math.inf)
        return ScoredPoints(x, log_start[:, None], (self.marginal(points) - log_start)[:, None])


@torch.no_grad()
def _chains(bridge: _Bridge, count: int) -> Tensor:
    """Positions (count, SNAPSHOTS, G) in the posterior."""
    noise = Noise.private()
    start = bridge.start.sample((count,))[:, None]
    population = temper(bridge, start, noise, max_stages=STAGES, max_rounds=ROUNDS)
    snapshots = []
    for _ in range(SNAPSHOTS):
        rejuvenate(bridge, population, noise, max_rounds=ROUNDS)
        snapshots.append(population.x)
    return torch.cat(snapshots, 1)


@torch.no_grad()
def _draw(density: RowDensity, marginal: Marginal, count: int) -> Draws:
    points = density.sample((count,))
    log_weights = marginal(points) - density.log_prob(points)
    return Draws(marginal.sampler.model.layout.draws(points), log_weights.cpu().double())
