"""How an orderless network answers: it is shown the known cells, and predicts the others."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._evidence import Cells
from .._inference.posterior import warn_of_low_ess
from .._models.orderless import OrderlessNADE
from .._models.orderless.distribution import chain_of
from .._models.orderless.objective import training_precision
from .._tensors import choose, log_sum, take
from .._variables import Conditional, Noise, Region, Variable
from .._variables.conditional import Point, pooled
from .._variables.finite import Softmax
from .._variables.noise import EvenNoise
from .engines import Engine, Marginals

CAREFUL = 4096  # particles for one question
BLOCK = 2048  # draws at a time
SUMMED_PASSES = 32  # the most, as labels times columns, that a row's only hole may take
FEWEST = 64  # and for each row of a frame, whatever ``particles`` says


class Particles(NamedTuple):
    """P copies of N rows, whose cells with a range or a set have been drawn within it."""

    x: Tensor  # (P, N, D)
    log_weights: Tensor  # (P, N), the masses of those ranges and sets


class Direct(Engine):
    """A hole is simply not shown. Only ranges and sets take particles (Yang et al. 2019).

    That estimates what summing the holes out would give. Where the sum is cheap, it is done.
    """

    def __init__(self, d: OrderlessNADE, particles: int) -> None:
        super().__init__(d, particles)
        self.chain = chain_of(self.joint)

    def scores(self, x: Tensor) -> Tensor:
        return self.given_earlier(x).sum(-1)

    def given_earlier(self, x: Tensor) -> Tensor:
        terms = torch.zeros_like(x)
        holed = x.isnan().any(-1)
        terms[~holed] = self.joint.log_conditionals(x[~holed])
        rank = torch.as_tensor(self.joint.schema.rank, device=x.device)
        for column in range(x.shape[-1]):
            if (summed := self._summable(x, column)).any():
                terms[summed] = self._summed_terms(x[summed], column)
                holed = holed & ~summed
        terms[holed] = self._terms(x[holed], rank < rank[:, None])
        return terms

    def given_others(self, x: Tensor) -> Tensor:
        return self._terms(x, ~torch.eye(x.shape[-1], dtype=torch.bool, device=x.device))

    def marginals(self, cells: Cells, careful: bool) -> Marginals:
        particles = self._given(cells, self._count(careful) if cells.regions else 1, EvenNoise(0))
        return functools.partial(self._marginal, particles)

    def probability(self, cells: Cells, event: Mapping[int, Region], careful: bool) -> Tensor:
        count = self._count(careful) if cells.regions or len(event) > 1 else 1
        noise = EvenNoise(0)
        given = self._given(cells, count, noise)
        both = self._restrict(given, event, noise)
        return (log_sum(both.log_weights, [0]) - log_sum(given.log_weights, [0])).exp().clamp(max=1)

    def sample(self, cells: Cells, count: int, noise: Noise) -> Tensor:
        sizes = [BLOCK] * (count // BLOCK) + [count % BLOCK]
        return torch.cat([self._sample(cells, size, noise) for size in sizes])

    def _sample(self, cells: Cells, count: int, noise: Noise) -> Tensor:
        if not count * len(cells):
            return cells.known.expand(count, -1, -1)
        if len(cells.regions) > 1:  # the first range alone is drawn without weights
            particles = self._given(cells, CAREFUL, noise)
            weights = particles.log_weights.softmax(0)
            chosen = choose(weights, noise.uniform(weights[:count]))
            x = particles.x.take_along_dim(chosen.unsqueeze(-1), 0)
        else:
            x = self._given(cells, count, noise).x
        chain = copy.copy(self.chain)
        chain.precision = training_precision(chain)
        if x.isnan().all():  # all the rows then share the Gaussian's solves
            return chain.complete(x, noise)
        chain.evidence = x if cells.regions else cells.known
        return chain.complete(x, noise)

    def _count(self, careful: bool) -> int:
        return max(self.particles, CAREFUL if careful else FEWEST)

    def _terms(self, x: Tensor, visible: Tensor) -> Tensor:
        """Each known cell's log-probability (N, D), given its row of ``visible`` (D, D)."""
        terms = torch.zeros_like(x)
        for column, known in enumerate(~x.isnan().T):
            if known.any():
                shown = x[known].where(visible[column], math.nan)
                terms[known, column] = self._predict(shown, column).log_prob(x[known, column])
        return terms

    def _predict(self, x: Tensor, column: int) -> Conditional:
        """A column's distribution (...) given the known cells of rows (..., D)."""
        chain = self.chain
        state = chain.read(x, ~x.isnan())
        predicted = chain.heads(chain.features(state), state, chain.columns(column))[0]
        summed = self._summable(x, column)
        if not summed.any():
            return predicted
        codes = self.joint.schema.variables[column].values(x)
        logits = predicted.log_prob(codes.reshape(-1, *[1] * summed.dim())).movedim(0, -1)
        logits[summed] = self._completed(x[summed], column).sum(-1).T
        return Softmax(logits)

    def _summable(self, x: Tensor, column: int) -> Tensor:
        """The rows (...) whose only hole is in this column, if that has few labels."""
        schema = self.joint.schema
        few = not schema.scaled[column] and 0 < schema.states[column] * len(schema) <= SUMMED_PASSES
        return x[..., column].isnan() & (x.isnan().sum(-1) == 1) & bool(few)

    def _completed(self, x: Tensor, column: int) -> Tensor:
        """Each cell's term (K, N, D) in rows (N, D), with each of K labels in their only hole."""
        codes = self.joint.schema.variables[column].values(x)
        return self.joint.log_conditionals(codes[:, None, None].where(x.isnan(), x))

    def _summed_terms(self, x: Tensor, column: int) -> Tensor:
        """How much each known cell (N, D) adds to the log of the sum over the labels."""
        schema = self.joint.schema
        so_far = take(self._completed(x, column), schema.order).cumsum(-1).logsumexp(0)
        before_any = torch.full_like(x[:, :1], math.log(schema.states[column]))
        return take(so_far.diff(prepend=before_any), schema.rank).where(~x.isnan(), 0)

    def _given(self, cells: Cells, count: int, noise: Noise) -> Particles:
        x = cells.known.expand(count, -1, -1)
        particles = self._restrict(Particles(x, torch.zeros_like(x[..., 0])), cells.regions, noise)
        if particles.log_weights.isneginf().all(0).any():
            raise ValueError(
                "given has probability zero: a range or a set in it holds no value that the model "
                "can draw; types= can widen a column's range"
            )
        if len(cells.regions) > 1:
            warn_of_low_ess(1 / particles.log_weights.softmax(0).square().sum(0))
        return particles

    def _restrict(
        self, particles: Particles, regions: Mapping[int, Region], noise: Noise
    ) -> Particles:
        """Draw each unknown cell within its region, and weigh by the region's mass."""
        if not regions:
            return particles
        x = particles.x.clone()
        log_weights = particles.log_weights
        uniforms = self.joint.schema.uniforms(x, noise)
        for column in sorted(regions, key=lambda column: self.joint.schema.rank[column]):
            region = regions[column]
            cell = x[..., column]
            conditional = self._predict(x, column)
            inside = region.contains(cell).to(x.dtype).log()
            log_weights = log_weights + conditional.log_mass(region).where(cell.isnan(), inside)
            x[..., column] = conditional.draw(uniforms.at(column), region).where(cell.isnan(), cell)
        return Particles(x, log_weights)

    def _marginal(self, particles: Particles, column: int, rows: Tensor) -> "Averaged":
        x = particles.x[:, rows]
        cell = x[..., column]
        conditional = self._predict(x, column) if cell.isnan().any() else Point(cell)
        variable = self.joint.schema.variables[column]
        return Averaged(variable, conditional, particles.log_weights[:, rows])


class Averaged(Conditional):
    """The mean (N,) of the conditionals (P, N) of some particles. It is a ``Marginal`` too."""

    def __init__(self, variable: Variable, conditional: Conditional, log_weights: Tensor) -> None:
        self.variable = variable
        self.conditional = conditional
        self.log_weights = log_weights.log_softmax(0)

    @property
    def like(self) -> Tensor:
        return self.log_weights[0]

    def log_prob(self, x: Tensor) -> Tensor:
        return log_sum(self.log_weights + self.conditional.log_prob(self._each(x)), [-2])

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        own = self.conditional.log_mass_between(self._each(low), self._each(high))
        return log_sum(self.log_weights + own, [-2])

    def moments(self) -> tuple[Tensor, Tensor]:
        return pooled(self.log_weights.exp(), *self.conditional.moments())

    def probs(self) -> Tensor:
        return self.log_prob(self.variable.values(self.like)[:, None]).exp().T

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self.icdf(self.like.new_tensor(levels)[:, None]).T

    def _each(self, x: Tensor) -> Tensor:
        return torch.atleast_1d(x).unsqueeze(-2)
