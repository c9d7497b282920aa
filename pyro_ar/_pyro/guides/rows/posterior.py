"""Draws of the rows' latents given the global ones, by sampling-importance-resampling."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...._tensors import log_mean, pick
from ...batching import Tensors, joined, map_particles
from .model import RowBatch
from .particles import RowParticles, RowSampler
from .proposals import stratified
from .sites import RowSite

PARTICLES = 64
MOST_PARTICLES = 512
EFFECTIVE = 16  # particles that nearly every row should have: the bias is about their inverse
LEAST_EFFECTIVE = 3  # with fewer, even of the most particles, a row is in doubt
DRAWS = 32  # that share one set of particles
NAMED = 8  # the most rows in a warning

Summary = Callable[[RowSite, Tensor], Tensor]  # of a site's draws (S, *shape)


class RowDraws(NamedTuple):
    """S draws for a batch of n rows."""

    values: Tensors  # (S, *shape) of each site
    # (S, n). With this as the guide's density, a draw's weight is its row's estimated likelihood,
    # which keeps importance sampling exact (nested importance sampling; Naesseth et al., 2015).
    log_density: Tensor


@torch.no_grad()
def draw_batch(sampler: RowSampler, points: Tensor, batch: RowBatch) -> RowDraws:
    """One draw of a batch's latents under each of some global latents (S, G)."""
    count = PARTICLES
    parts = []
    for group in points.split(DRAWS):
        particles = sampler.draw(sampler.centre, batch, count)
        while count < MOST_PARTICLES and _is_scarce(sampler, particles):
            count *= 2
            particles = sampler.draw(sampler.centre, batch, count)
        parts.append(_resampled(sampler, particles, group))
    values = joined(parts)
    log_density = values.pop("")
    return RowDraws(values, log_density)


def draw_rows(
    sampler: RowSampler, points: Tensor, summary: Summary = lambda site, draws: draws
) -> Tensors:
    """The sites' values (S, *shape) over the whole plate, under global latents (S, G).

    A ``summary`` takes the place of each batch's draws, so that they need not all be held.
    """
    sites = sampler.model.sites
    parts: dict[str, list[Tensor]] = {name: [] for name in sites}
    for batch in sampler.model.batches():
        count = int(batch.counted.sum())
        for name, draws in draw_batch(sampler, points, batch).values.items():
            site = sites[name]
            parts[name].append(summary(site, draws.narrow(site.value_axis, 0, count)))
    return {name: torch.cat(own, sites[name].value_axis) for name, own in parts.items()}


@torch.no_grad()
def doubt_about_rows(sampler: RowSampler) -> str | None:
    """Which rows the particles cannot serve, and why."""
    impossible, scarce = [], []
    for batch in sampler.model.batches():
        particles = sampler.draw(sampler.centre, batch, PARTICLES)
        if sampler.listed is None and (particles.effective < LEAST_EFFECTIVE).any():
            particles = sampler.draw(sampler.centre, batch, MOST_PARTICLES)
        impossible += batch.rows[batch.counted & ~particles.served].tolist()
        is_scarce = particles.served & (particles.effective < LEAST_EFFECTIVE)
        scarce += batch.rows[is_scarce].tolist() if sampler.listed is None else []
    reasons = []
    if impossible:
        reasons.append(
            f"no particle makes the data of {_listed(impossible)} possible, so the fit leaves them "
            "out; check them, and the supports of their sites"
        )
    if scarce:
        reasons.append(
            f"one or two particles outweigh all the others in {_listed(scarce)}, whose posterior "
            "has separate peaks, a thin curved ridge, or too many latents that depend on each "
            "other; their draws are too narrow, so reparameterise those latents or use NUTS"
        )
    return "; and ".join(reasons) or None


def _is_scarce(sampler: RowSampler, particles: RowParticles) -> bool:
    if sampler.listed is not None:
        return False
    return float((particles.effective < EFFECTIVE)[particles.served].float().mean()) > 0.05


def _resampled(sampler: RowSampler, particles: RowParticles, points: Tensor) -> Tensors:
    """Each site's values (S, *shape), and under the empty name their log-density (S, n)."""
    model = sampler.model

    def choose(given: Tensors) -> Tensors:
        scores = model.score(
            given["point"],
            particles.batch.rows,
            particles.cells,
            known=particles.known,
            reveal=True,
        )
        log_weights = (scores["rows"] - particles.log_density).nan_to_num(-math.inf)
        chosen = pick(log_weights.T, given["level"])
        values = {name: site.chosen(scores[site.key], chosen) for name, site in model.sites.items()}
        return values | {"": scores["report"].gather(0, chosen[None])[0] - log_mean(log_weights)}

    levels = stratified(len(points), particles.log_weights[0])
    return map_particles(choose, {"point": points, "level": levels}, sampler.width(particles))


def _listed(rows: list[int]) -> str:
    more = f" and {len(rows) - NAMED:,} more" if len(rows) > NAMED else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(str, sorted(rows)[:NAMED]))}{more}"
