"""The particle filter: sequential importance sampling along a row, with resampling."""

import math

import torch
from torch import Tensor

from ..._tensors import choose, take
from ..._variables import Noise, Uniforms
from ..query import Query
from .effective_size import effective_count
from .metropolis import ScoredPoints
from .population import KEPT, Population, normalized
from .proposal import LabelProposal


def particle_filter(
    query: Query,
    count: int,
    stride: int,
    noise: Noise,
    proposal: LabelProposal | None = None,
    reference: Tensor | None = None,
) -> Population:
    """Draw each hidden cell from its conditional, and weigh the particles by the evidence.

    Args:
        query: The rows.
        count: Of particles for each row.
        stride: The positions after which uneven weights are resampled.
        noise: The source of randomness.
        proposal: Draws some labels in place of their conditionals.
        reference: Completions (R, D) that the first particle follows and that survive resampling,
            as in conditional SMC (Andrieu, Doucet and Holenstein, 2010).
    """
    schema = query.schema
    x = query.padded(query.essential).detach().repeat(count, 1, 1)
    if reference is not None:
        x[0] = reference.where(query.hidden, x[0])
    particles = Population.of(ScoredPoints.unscored(x))

    constrained = (query.known | query.restricted).any(0)
    end = int(torch.nonzero(take(constrained, schema.order)).max()) + 1
    for start in range(0, end, stride):
        own = noise.branch(start)
        if start:
            _resample_uneven(particles, own.branch(-1), keep_first=reference is not None)
        stop = min(start + stride, len(schema))
        uniforms = schema.uniforms(x[..., start:stop], own)
        if proposal is not None:
            columns = schema.order[start:stop]
            particles.x = proposal.fill_columns(particles.x, columns, own.branch(-2))
        for first, last in query.pieces(start, min(stop, end)):
            part = uniforms.at(slice(first - start, last - start))
            _advance(query, particles, first, last, part, proposal)
    return particles


def _resample_uneven(particles: Population, noise: Noise, keep_first: bool) -> None:
    effective = effective_count(particles.log_weight)
    uneven = (effective > 0) & (effective < KEPT * len(particles.x))
    if not len(row := torch.nonzero(uneven)[:, 0]):
        return
    weight = normalized(particles.log_weight[:, row])
    if keep_first:  # only independent choices stay valid if one is overridden
        parent = choose(weight, noise.uniform(weight))
        parent[0] = 0
    else:
        parent = noise.systematic(weight)
    particles.resample(row, parent)


def _advance(
    query: Query,
    particles: Population,
    start: int,
    stop: int,
    uniforms: Uniforms,
    proposal: LabelProposal | None,
) -> None:
    """Pass one of the query's pieces. A hidden cell in a range or set brings that one's mass."""
    columns = query.schema.order[start:stop]
    x, conditionals = query.sweep_piece(particles.x, start, stop, uniforms)
    terms = query.terms(conditionals, x, query.essential, columns)
    log_mass = query.log_masses(conditionals, terms, columns)
    log_likelihood = log_mass.where(take(query.hidden, columns), terms).sum(-1)
    log_weight = particles.log_weight + log_likelihood
    if proposal is not None:
        log_weight -= proposal.log_ratio_of_columns(x, terms - log_mass, columns)
        log_weight.masked_fill_(log_weight.isnan(), -math.inf)  # after an impossible label
    particles.x = x
    particles.log_weight = log_weight
