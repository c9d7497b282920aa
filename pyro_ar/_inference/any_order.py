"""Answers from a model that is shown a row's known cells, and predicts the others."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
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

    A hole is simply not shown, which estimates what summing it out would give. If it is a row's
    only one and has few labels, the sum is done: for penguins without a species, the estimate is
    0.7 nats off on average. Only ranges and sets take particles.
    """

    def __init__(self, chain: AnyOrderChain, particles: int) -> None:
        self.chain = chain
        self.joint = Joint((chain,), torch.Size(), validate=False)
        self.particles = particles
        schema = chain.schema
        passes = schema.states * len(schema)
        self.summed = np.flatnonzero(
            ~schema.scaled & (passes > 0) & (passes <= SUMMED_PASSES)
        ).tolist()

    def scores(self, x: Tensor) -> Tensor:
        """The log-probability (N,) of each row's known cells."""
        return self.given_earlier(x).sum(-1)

    def given_earlier(self, x: Tensor) -> Tensor:
        """Each known cell's share (N, D) of that, and 0 for the others."""
        terms = torch.zeros_like(x)
        plain = torch.ones_like(x[:, 0], dtype=torch.bool)
        for column in self.summed:
            if (rows := _only_hole(x, column)).any():
                terms[rows] = self._summed_terms(x[rows], column)
                plain &= ~rows
        terms[plain] = self.chain.given_earlier(x[plain])
        return terms

    def given_others(self, x: Tensor) -> Tensor:
        """Each known cell's log-probability (N, D) given all the other known ones."""
        terms = self.chain.given_others(x)
        complete = ~x.isnan().any(-1)
        for column in self.summed if complete.any() else ():
            rows = x[complete]
            labels = Softmax(self._completed(rows, column).sum(-1).T)
            terms[complete, column] = labels.log_prob(rows[:, column])
        return terms

    def marginals(self, cells: Cells, careful: bool) -> Callable[[int, Tensor], "CellAnswer"]:
        """A function from a column and a mask of rows (N,) to that column's distribution.

        A ``careful`` answer may take more than ``particles``.
        """
        if cells.regions:
            given = self._given(cells, self._count(careful), EvenNoise(0))
            return functools.partial(self._from_particles, given)
        predict = self.chain.rounded().predictions(cells.known)
        return functools.partial(self._directly, cells.known, predict)

    def marginal(self, cells: Cells, column: int, careful: bool) -> "CellAnswer":
        """One column's in all the rows."""
        rows = torch.ones_like(cells.known[:, 0], dtype=torch.bool)
        return self.marginals(cells, careful)(column, rows)

    def probability(self, cells: Cells, event: Mapping[int, Region], careful: bool) -> Tensor:
        """The probability (N,) that each row's cells lie in these regions."""
        count = self._count(careful) if cells.regions or len(event) > 1 else 1
        noise = EvenNoise(0)
        given = self._given(cells, count, noise)
        both = self._within(given, event, noise)
        return (log_sum(both.log_weights, [0]) - log_sum(given.log_weights, [0])).exp().clamp(max=1)

    def sample(self, cells: Cells, count: int, noise: Noise) -> Tensor:
        """Complete rows (count, N, D)."""
        block = chunk_size(len(cells) * self.chain.column_width)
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

    def _predict(self, x: Tensor, shown: Tensor, column: int) -> Conditional:
        """A column's distribution (...) given the ``shown`` cells, which are all the known ones."""
        return self._with_sums(self.chain.predict(x, shown, column), x, column)

    def _with_sums(self, predicted: Conditional, x: Tensor, column: int) -> Conditional:
        """The same, but exact in those rows (..., D) where this column is summed out."""
        if column not in self.summed or not (rows := _only_hole(x, column)).any():
            return predicted
        codes = self.joint.schema.variables[column].values(x)
        logits = predicted.log_prob(codes.reshape(-1, *[1] * rows.dim())).movedim(0, -1)
        logits[rows] = self._completed(x[rows], column).sum(-1).T
        return Softmax(logits)

    def _completed(self, x: Tensor, column: int) -> Tensor:
        """Each cell's term (K, N, D) in rows (N, D), with each of K labels in one column."""
        codes = self.joint.schema.variables[column].values(x)
        rows = x.repeat(len(codes), 1, 1)
        rows[..., column] = codes[:, None]
        return self.chain.given_earlier(rows.flatten(0, 1)).view_as(rows)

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

    def _directly(
        self, x: Tensor, predict: Callable[[int, Tensor], Conditional], column: int, rows: Tensor
    ) -> "CellAnswer":
        rows = rows.nonzero()[:, 0]
        cell = x[rows, column]
        found: Conditional = Point(cell)
        if cell.isnan().any():
            found = self._with_sums(predict(column, rows), x[rows], column)
        return CellAnswer(self.joint.schema.variables[column], found)

    def _from_particles(self, given: WeightedRows, column: int, rows: Tensor) -> "CellAnswer":
        x = given.x[:, rows].transpose(0, 1)
        cell = x[..., column]
        shown = ~x[:, :1].isnan()
        parts = self._predict(x, shown, column) if cell.isnan().any() else Point(cell)
        mean = Averaged(parts, given.log_weights[:, rows].T.log_softmax(-1))
        return CellAnswer(self.joint.schema.variables[column], mean)


@dataclass(frozen=True)
class CellAnswer:
    """One column's distribution in each of N rows."""

    variable: Variable
    conditional: Conditional

    def probs(self) -> Tensor:
        """Of each code (N, K)."""
        codes = self.variable.values(self.conditional.like)
        return self.conditional.log_prob(codes[:, None]).exp().T

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.conditional.moments()

    def cdf(self, x: Tensor) -> Tensor:
        return self.conditional.cdf(x)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(N, Q)."""
        return self.conditional.icdf(self.conditional.like.new_tensor(levels)[:, None]).T


def _only_hole(x: Tensor, column: int) -> Tensor:
    """The rows (...) that lack this column and no other."""
    return x[..., column].isnan() & (x.isnan().sum(-1) == 1)
