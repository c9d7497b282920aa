"""Answers from a model that is shown a row's known cells, and predicts the others."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from .._chunks import chunk_size
from .._evidence import Cells
from .._models.any_order import AnyOrderChain, WeightedRows
from .._models.joint import Joint
from .._tensors import choose, log_sum, take
from .._variables import Conditional, Noise, Region, Variable
from .._variables.averaged import Averaged
from .._variables.conditional import Point
from .._variables.finite import Softmax
from .._variables.noise import EvenNoise
from .particles.effective_size import effective_count
from .posterior import warn_of_low_ess

CAREFUL = 4096  # particles for one question
FEWEST = 64  # and for each row of a frame, whatever ``particles`` says
SUMMED_PASSES = 32  # the most, as labels times columns, that a row's only hole may take


class AnyOrderSolver:
    """Answers about N rows (N, D), with NaN in their unknown cells. Only draws are random.

    A hole is simply not shown, which estimates what summing it out would give. Where the sum is
    cheap, it is done. Only ranges and sets take particles.
    """

    def __init__(self, chain: AnyOrderChain, particles: int) -> None:
        self.chain = chain
        self.joint = Joint((chain,), torch.Size(), validate=False)
        self.particles = particles

    def scores(self, x: Tensor) -> Tensor:
        """The log-probability (N,) of each row's known cells."""
        return self.given_earlier(x).sum(-1)

    def given_earlier(self, x: Tensor) -> Tensor:
        """Each known cell's share (N, D) of that, and 0 for the others."""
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
        """Each known cell's log-probability (N, D) given all the other known ones."""
        return self._terms(x, ~torch.eye(x.shape[-1], dtype=torch.bool, device=x.device))

    def marginals(self, cells: Cells, careful: bool) -> Callable[[int, Tensor], "ParticleMean"]:
        """A function from a column and a mask of rows (N,) to that column's distribution.

        A ``careful`` answer may take more than ``particles``.
        """
        given = self._given(cells, self._count(careful) if cells.regions else 1, EvenNoise(0))
        return functools.partial(self._marginal, given)

    def probability(self, cells: Cells, event: Mapping[int, Region], careful: bool) -> Tensor:
        """The probability (N,) that each row's cells lie in these regions."""
        count = self._count(careful) if cells.regions or len(event) > 1 else 1
        noise = EvenNoise(0)
        given = self._given(cells, count, noise)
        both = self._within(given, event, noise)
        return (log_sum(both.log_weights, [0]) - log_sum(given.log_weights, [0])).exp().clamp(max=1)

    def sample(self, cells: Cells, count: int, noise: Noise) -> Tensor:
        """Complete rows (count, N, D)."""
        block = chunk_size(len(cells) * self.chain.width)
        sizes = [block] * (count // block) + [count % block]
        return torch.cat([self._sample(cells, size, noise) for size in sizes])

    def members(self) -> list["AnyOrderSolver"]:
        """A solver for each of the networks that the model averages."""
        return [AnyOrderSolver(member, self.particles) for member in self.chain.members()]

    def _sample(self, cells: Cells, count: int, noise: Noise) -> Tensor:
        if not count * len(cells):
            return cells.known.expand(count, -1, -1)
        if len(cells.regions) > 1:  # the first range alone is drawn without weights
            given = self._given(cells, CAREFUL, noise)
            weights = given.log_weights.softmax(0)
            chosen = choose(weights, noise.uniform(weights[:count]))
            x = given.x.take_along_dim(chosen.unsqueeze(-1), 0)
        else:
            x = self._given(cells, count, noise).x
        chain = self.chain.rounded()
        if not x.isnan().all():
            chain = chain.given(x if cells.regions else cells.known)
        return chain.complete(x, noise)

    def _count(self, careful: bool) -> int:
        return max(self.particles, CAREFUL if careful else FEWEST)

    def _terms(self, x: Tensor, visible: Tensor) -> Tensor:
        """Each known cell's log-probability (N, D), given its row of ``visible`` (D, D)."""
        terms = torch.zeros_like(x)
        for column, known in enumerate(~x.isnan().T):
            if known.any():
                shown = x[known].where(visible[column], math.nan)
                predicted = self._predict(shown, ~shown.isnan(), column)
                terms[known, column] = predicted.log_prob(x[known, column])
        return terms

    def _predict(self, x: Tensor, shown: Tensor, column: int) -> Conditional:
        """A column's distribution (...) given the ``shown`` cells, which are all the known ones."""
        predicted = self.chain.predict(x, shown, column)
        summed = self._summable(x, column)
        if not summed.any():
            return predicted
        codes = self.joint.schema.variables[column].values(x)
        logits = predicted.log_prob(codes.reshape(-1, *[1] * summed.dim())).movedim(0, -1)
        logits[summed] = self._completed(x[summed], column).sum(-1).T
        return Softmax(logits)

    def _summable(self, x: Tensor, column: int) -> Tensor:
        """The rows (...) whose only hole is in this column, if that has few labels.

        The network's own estimate of their sum is too rough: for penguins without a species, it is
        0.7 nats off on average.
        """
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

    def _given(self, cells: Cells, count: int, noise: Noise) -> WeightedRows:
        given = self._within(WeightedRows.copies(cells.known, count), cells.regions, noise)
        if given.log_weights.isneginf().all(0).any():
            raise ValueError(
                "given has probability zero: a range or a set in it holds no value that the model "
                "can draw; types= can widen a column's range"
            )
        if len(cells.regions) > 1:
            warn_of_low_ess(effective_count(given.log_weights))
        return given

    def _within(
        self, rows: WeightedRows, regions: Mapping[int, Region], noise: Noise
    ) -> WeightedRows:
        if not regions:
            return rows
        schema = self.joint.schema
        in_order = {c: regions[c] for c in sorted(regions, key=lambda column: schema.rank[column])}
        return rows.within(
            in_order,
            lambda x, column, _: self._predict(x, ~x[0].isnan(), column),
            schema.uniforms(rows.x, noise),
        )

    def _marginal(self, given: WeightedRows, column: int, rows: Tensor) -> "ParticleMean":
        x = given.x[:, rows].transpose(0, 1)
        cell = x[..., column]
        shown = ~x[:, :1].isnan()
        parts = self._predict(x, shown, column) if cell.isnan().any() else Point(cell)
        variable = self.joint.schema.variables[column]
        return ParticleMean(variable, parts, given.log_weights[:, rows].T.log_softmax(-1))


class ParticleMean(Averaged):
    """One column's distribution (N,), from the conditionals (N, P) of some weighted particles."""

    def __init__(self, variable: Variable, parts: Conditional, log_weights: Tensor) -> None:
        super().__init__(parts, log_weights)
        self.variable = variable

    def probs(self) -> Tensor:
        """Of each code (N, K)."""
        return self.log_prob(self.variable.values(self.like)[:, None]).exp().T

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(N, Q)."""
        return self.icdf(self.like.new_tensor(levels)[:, None]).T
