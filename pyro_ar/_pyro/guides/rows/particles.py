"""Importance sampling of each row's latents. The mean weight estimates the row's likelihood.

Some of the particles come from the model's own prior, which bounds the weights wherever the
proposal is wrong (defensive sampling; Hesterberg, 1995). A few labels are simply enumerated.
"""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...._inference.particles.effective_size import effective_count
from ...._tensors import log_mean, precise
from ...._variables import Noise
from ...batching import Tensors, map_particles
from .model import RowBatch, RowModel
from .newton import newton_step
from .proposals import RowProposals
from .runs import Anchor, terms_key

DEFENSIVE = 0.25  # the share of the particles that come from the prior
ENUMERATED = 64  # the most joint values of a row's labels that are listed, not drawn
NEWTON_RATE = 0.7


class RowParticles(NamedTuple):
    """K particles for each of n rows. An impossible one holds the cells of its row's best."""

    batch: RowBatch
    cells: Tensor  # (K, n, D)
    log_weights: Tensor  # (K, n)
    log_density: Tensor  # (K, n), of drawing them; inf for an impossible one
    latent: Tensor  # (n, D), whether a cell is latent in its row
    anchor: Anchor
    constant: Tensors  # the terms (K, ...) that no global latent changes
    rest: Tensor  # (), the terms outside the plate

    @property
    def known(self) -> Tensors:
        """What a run under other global latents takes over from this one."""
        return self.anchor._asdict() | self.constant

    @property
    def log_likelihood(self) -> Tensor:
        """That (n,) of each row."""
        return log_mean(self.log_weights)

    @property
    def served(self) -> Tensor:
        """Which rows (n,) count, and have a possible particle."""
        return self.batch.counted & self.log_weights.isfinite().any(0)

    @property
    def effective(self) -> Tensor:
        """How many particles (n,) count in each row."""
        return effective_count(self.log_weights)

    def resampled(self, count: int) -> Tensor:
        """Cells (count, n, D) from each row's posterior, in a random order."""
        chosen = Noise().systematic(self.log_weights.softmax(0).nan_to_num(1), count)
        chosen = chosen.gather(0, torch.rand(chosen.shape, device=chosen.device).argsort(0))
        return take_particles(self.cells, chosen)


class RowSampler:
    """Draws, weighs and adapts the particles of a model's rows.

    Attributes:
        centre: The global latents (G,) that the proposals suit.
        listed: Every joint value (K, D) of a row's latents, if they are few labels.
    """

    def __init__(self, model: RowModel) -> None:
        self.model = model
        self.proposals = RowProposals(model.variables, model.size, model.like)
        self.centre = model.starts.median(0).values
        self.listed: Tensor | None = None
        states = self.proposals.states
        if not len(self.proposals.numbers) and math.prod(states.tolist()) <= ENUMERATED:
            values = list(itertools.product(*map(range, states.tolist())))
            self.listed = model.like.new_tensor(values).reshape(len(values), len(states))

    def start(self, count: int) -> None:
        """Start every row's proposal at its prior."""
        for index, _ in self.model.batches() if self.listed is None else ():
            self.proposals.start(index, self.model.draw_prior(self.centre, index, count))

    @torch.no_grad()
    def draw(
        self, point: Tensor, batch: RowBatch, count: int, kept: Tensor | None = None
    ) -> RowParticles:
        """Particles under the global latents ``point`` (G,), with any ``kept`` (n, D) as one."""
        index = batch.rows
        from_prior = math.ceil(DEFENSIVE * count)
        if self.listed is None:
            cells = self._draw_cells(point, index, from_prior, count - from_prior)
            cells[-1] = cells[-1] if kept is None else kept.where(~kept.isnan(), cells[-1])
        else:
            cells = self.listed[:, None].expand(-1, len(index), -1)
        scores = self.model.score(point, index, cells, describe=True)
        latent = scores["latent"][0]
        if self.listed is None:
            share = from_prior / count
            own = self.proposals.log_prob(index, cells, latent) + math.log(1 - share)
            log_density = own.logaddexp(scores["prior"] + math.log(share))
        else:
            log_states = (latent * self.proposals.states.to(scores["rows"]).log()).sum(-1)
            log_density = -log_states.expand_as(scores["rows"])
        log_weights = (scores["rows"] - log_density).nan_to_num(-math.inf, -math.inf, -math.inf)

        possible = log_weights > -math.inf
        own_places = torch.arange(len(cells), device=cells.device)[:, None]
        places = own_places.where(possible, log_weights.argmax(0))
        centre, spread = (take_particles(scores[name], places) for name in ("centre", "spread"))
        keys = map(terms_key, self.model.constant_sites)
        return RowParticles(
            batch,
            cells=take_particles(cells, places),
            log_weights=log_weights,
            log_density=log_density.where(possible, math.inf),
            latent=latent,
            anchor=self._anchor(index, centre, spread),
            constant={key: scores[key] for key in keys if key in scores},
            rest=scores["rest"][0],
        )

    def reweigh(self, particles: RowParticles, point: Tensor) -> tuple[Tensor, Tensor]:
        """The rows' log-likelihoods (n,) under other global latents (G,), and the other terms."""
        scores = self.model.score(
            point, particles.batch.rows, particles.cells, known=particles.known
        )
        log_weights = scores["rows"] - particles.log_density
        return log_mean(log_weights.masked_fill(log_weights.isnan(), -math.inf)), scores["rest"][0]

    def log_joint(self, particles: RowParticles, points: Tensor, with_rest: bool) -> Tensor:
        """A batch's part (S,) of the log joint at other global latents (S, G)."""
        served = particles.served

        def score(given: Tensors) -> Tensors:
            log_likelihood, rest = self.reweigh(particles, given["point"])
            total = log_likelihood.where(served, 0).sum()
            return {"total": total + rest if with_rest else total}

        return map_particles(score, {"point": points}, self.width(particles))["total"]

    def width(self, particles: RowParticles) -> int:
        """The numbers in the largest site of a run with all these particles."""
        return len(particles.cells) * self.model.width

    @torch.no_grad()
    def adapt(self, particles: RowParticles, point: Tensor) -> None:
        """Improve the proposals. Where too few particles count, gradients show the way."""
        if self.listed is not None:
            return
        index = particles.batch.rows
        before = self.proposals.gaussians(index)
        self.proposals.adapt(index, particles.cells, particles.log_weights, particles.latent)
        smooth = particles.latent[:, self.proposals.numbers] & ~self.proposals.is_count
        lost = particles.served & (particles.effective < smooth.sum(-1) / 2)
        if not lost.any():
            return
        white = before.mirrored_noise()
        labels = particles.resampled(len(white) // 2)[..., self.proposals.labels].repeat(2, 1, 1)
        with torch.enable_grad():
            numbers = before.at(white).requires_grad_()
            cells = self.proposals.joined(numbers, labels).to(particles.cells)
            total = self.model.score(point, index, cells)["rows"].sum()
            (gradients,) = torch.autograd.grad(total, numbers)
        # A cell without a gradient is left where it is, as if its density were the Gaussian.
        white = white.where(smooth, 0)
        after, _ = newton_step(before, white, gradients.where(smooth, 0), NEWTON_RATE)
        self.proposals.keep(index, after.where(lost, self.proposals.gaussians(index)))

    def _draw_cells(self, point: Tensor, index: Tensor, from_prior: int, own: int) -> Tensor:
        """Counts from the prior are spread over the numbers that round to them."""
        cells = self.model.draw_prior(point, index, from_prior)
        counts = self.proposals.numbers[self.proposals.is_count]
        cells = cells.index_add(-1, counts, torch.rand_like(cells[..., counts]) - 0.5)
        return torch.cat([cells, self.proposals.draw(index, own).to(cells)])

    def _anchor(self, index: Tensor, centre: Tensor, spread: Tensor) -> Anchor:
        gaussians = self.proposals.gaussians(index)
        labels = precise(centre[0][:, self.proposals.labels])
        mean = self.proposals.joined(gaussians.mean, labels).to(centre)
        variance = self.proposals.joined(gaussians.factor.square().sum(-1), labels).to(centre)
        pull = (variance / spread.square()).clamp(max=1)
        return Anchor(centre, spread, mean.expand_as(centre), pull)


def take_particles(cells: Tensor, chosen: Tensor) -> Tensor:
    """For each row, its ``chosen`` (M, n) among its particles (K, n, D)."""
    return cells.gather(0, chosen.unsqueeze(-1).expand(-1, -1, cells.shape[-1]))
