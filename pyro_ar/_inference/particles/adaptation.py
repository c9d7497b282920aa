"""Adaptive importance sampling: first runs that fix how a last, unbiased run will go.

A trial finds the rows that the particle filter cannot serve. Tempering finds their posterior, a
proposal is fitted to that, and a second tempering finds a schedule from the proposal to the
posterior. Where the proposal fits well, that schedule is a single step.

Replaying the first run's schedule would need neither the proposal nor the second run, but each of
its stages adds to the variance. On the benchmark's separate modes, the error of the log-evidence
would be 0.07 to 0.11 nats in place of 0.01 to 0.02, and the effective size a third to three
quarters lower.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._variables import Noise
from ..query import Query
from .completions import Completions
from .effective_size import effective_count, effective_share, trusted_size
from .population import Population, normalized
from .proposal import ExploringProposal, FittedProposal, LabelProposal, label_states
from .tempering import (
    TemperingStage,
    next_power,
    rejuvenate,
    replay,
    temper,
)

UNEVEN = 0.1  # the effective share of the particles, under which tempering repays its cost
PARTICLES_PER_CELL = 16  # tempering's work grows with the hidden cells, so the particles bound them
FEW_CELLS = 4  # hidden ones, which cost so little that any number of particles will do
MAX_CELLS = 64  # With more, moves mix too slowly to beat resampling along the row
SHARP = 30  # nats between the best and the median particle in one cell: no filter survives that
MIN_TRIAL = 16  # particles: with fewer, no weights could count as uneven
AMPLE_TRIAL = 64  # and with fewer than this, hardly any label's table passes for better than chance
MIN_PARTICLES = 128  # of a first run, so that it keeps every large mode
AMPLE_PARTICLES = 1024  # and past which more would hardly improve the proposal
MAX_STAGES = 40  # enough for evidence 20 deviations away, or a billion times sharper than the prior
MAX_ROUNDS = 4  # of moves in a stage. Separate modes never look mixed, and always take this many


class Trial:
    """A small run of importance sampling, which also tries every value of every hidden label."""

    def __init__(self, query: Query, particles: int, noise: Noise) -> None:
        self.query = query
        self.particles = particles
        self.explorer = ExploringProposal.of(query)
        target = Completions(query, self.explorer)
        count = max(particles // 2, min(particles, AMPLE_TRIAL), MIN_TRIAL)
        self.points = target.score(target.draw(count, noise))
        self.log_weight = self.points.log_likelihood.nan_to_num(-math.inf, neginf=-math.inf)

    def needs_tempering(self) -> Tensor:
        """The rows (R,) in which too few particles from the model would meet the evidence."""
        query = self.query
        terms = self.points.terms
        assert terms is not None
        count = len(terms)
        log_ratio = self.explorer.log_ratio(self.points.x, terms)
        plain = self.explorer.unchanged(count)  # (P, R)

        # The effective share of draws from the model: as those draws show it, and as all do.
        log_likelihood = (self.log_weight + log_ratio).where(plain, -math.inf)
        apparent = effective_count(log_likelihood) / plain.sum(0)
        share = effective_share(self.log_weight, log_ratio)
        rare_label = share < UNEVEN * apparent

        affordable = min(max(self.particles // PARTICLES_PER_CELL, FEW_CELLS), MAX_CELLS)
        uneven = (share < UNEVEN) & (query.hidden.sum(-1) <= affordable)

        by_cell = terms.where(plain.unsqueeze(-1), math.nan)
        gap = by_cell.nan_to_num(-math.inf).amax(0) - by_cell.nanmedian(0).values
        numbers = (query.hidden & ~self.explorer.labels).sum(-1)
        sharp = ((gap > SHARP) & ~query.hidden).any(-1) & (numbers > 0) & (numbers <= MAX_CELLS)
        return rare_label | uneven | sharp

    def label_proposal(self) -> LabelProposal | None:
        """One for the filter, fitted with the weights flattened until enough of them count."""
        if not self.explorer.labels.any():
            return None
        power = next_power(self.log_weight, torch.zeros_like(self.log_weight[0]), 2 * UNEVEN)
        weight = normalized(self.log_weight * power)
        return LabelProposal.fit(self.query.schema, self.points, weight, self.explorer.labels)


class TemperingPlan(NamedTuple):
    """All that is fixed before the last run on some rows."""

    proposal: FittedProposal
    schedule: list[TemperingStage]
    max_ess: Tensor  # (R,), since the last run seldom finds a mode that the first one lost

    @classmethod
    def of(cls, query: Query, particles: int, noise: Noise) -> "TemperingPlan":
        """For a last run of so many particles."""
        to_try_all = 2 * int(label_states(query.schema).sum())
        count = max(MIN_PARTICLES, min(particles // 2, max(AMPLE_PARTICLES, to_try_all)))

        target = Completions(query, ExploringProposal.of(query))
        x = target.draw(count, noise.branch(0))
        found = temper(target, x, noise.branch(1), max_stages=MAX_STAGES, max_rounds=MAX_ROUNDS)
        max_ess = trusted_size(found.weight, found.ancestor)
        rejuvenate(target, found, noise.branch(2), max_rounds=MAX_ROUNDS)
        cells = target.free & (found.log_evidence > -math.inf)[:, None]
        proposal = FittedProposal.fit(query.schema, found.state, cells)

        target = Completions(query, proposal)
        schedule: list[TemperingStage] = []
        x = target.draw(count, noise.branch(3))
        own = noise.branch(4)
        temper(target, x, own, max_stages=MAX_STAGES, max_rounds=MAX_ROUNDS, schedule=schedule)
        return cls(proposal, schedule, max_ess)

    def run(self, query: Query, particles: int, noise: Noise) -> Population:
        """The last run, which shares no particle with the others."""
        target = Completions(query, self.proposal)
        x = target.draw(particles, noise.branch(0))
        found = replay(target, x, self.schedule, noise.branch(1))
        found.x = target.values(found.x)
        return found
