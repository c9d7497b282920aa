"""Plain importance sampling, with evenly spread draws and more of them where few count.

Nothing is resampled or adapted, since either makes an estimate jump. So with a fixed seed it is a
nearly smooth function of the parameters, a simulated likelihood, as Hamiltonian Monte Carlo needs.
It also takes far fewer calls into torch than a trial and tempering do.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import _checks as checks
from ..._variables import Noise
from ..._variables.noise import EvenNoise
from ..query import Query
from ..solver import Solution, Solver
from .effective_size import effective_count
from .filtering import particle_filter
from .population import Population
from .solver import ParticleSolution, Sampler

MULTIPLES = (1, 8, 64)  # of the particles, which a row is given in turn until enough of them count
ENOUGH = 0.25  # effective ones, as a share of the first number
LEAST = 2  # in the last turn. With fewer, one draw decides the score, and tempering takes over


class ShiftedNoise(EvenNoise):
    """Stratified numbers, which each row shifts modulo 1 (Cranley and Patterson, 1976).

    The rows' errors are then independent, and none depends on which other rows are solved with it.
    """

    def __init__(self, seed: int, query: Query) -> None:
        super().__init__(seed)
        self.query = query

    def branch(self, step: int) -> "ShiftedNoise":
        return self

    def uniform(self, like: Tensor) -> Tensor:
        every_row = like.new_empty(self.query.batch_shape.numel(), *like.shape[2:])
        shift = Noise(self.next_seed()).uniform(every_row)[self.query.rows]
        return (super().uniform(like) + shift) % 1


@dataclass(frozen=True)
class ImportanceSampler(Solver):
    """Serves every row, by plain importance sampling wherever that meets its evidence."""

    particles: int

    def solutions(self, query: Query, noise: Noise) -> Iterator[Solution]:
        checks.fits("one row's particles", MULTIPLES[-1] * self.particles, query.chain.width)
        seed = noise.next_seed()
        for multiple in MULTIPLES:
            count = multiple * self.particles
            wanted = LEAST if multiple == MULTIPLES[-1] else ENOUGH * self.particles
            met = torch.zeros_like(query.known[:, 0])
            for rows in query.chunks(count):
                part = query.select(rows)
                with torch.no_grad():
                    found = particle_filter(part, count, len(part.schema), ShiftedNoise(seed, part))
                met[rows] = effective_count(found.log_weight) >= wanted
                if len(index := torch.nonzero(met[rows])[:, 0]):
                    yield self._solution(part.select(index), found.select(index))
            query = query.select(torch.nonzero(~met)[:, 0])
        if len(query):
            with torch.no_grad():
                tempered = list(Sampler(self.particles).solutions(query, Noise(seed, shared=True)))
            yield from (self._solution(own.query, own.found) for own in tempered)

    def _solution(self, query: Query, found: Population) -> Solution:
        solution = ParticleSolution(query, found)
        if torch.is_grad_enabled():
            drawn = solution.draw(self.particles, query.index, ShiftedNoise(0, query))
            solution.differentiate(drawn)
        return solution
