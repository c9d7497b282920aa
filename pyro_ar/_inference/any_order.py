"""Answers from a model that is shown a row's known cells, and predicts the others."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._evidence import Cells
from .._models.any_order import AnyOrderChain, Drawer, WeightedRows
from .._models.joint import Joint
from .._tensors import choose, log_sum, take
from .._variables import Conditional, Noise, Region, Uniforms, Variable
from .._variables.averaged import Averaged
from .._variables.conditional import Point
from .._variables.finite import Softmax
from .._variables.noise import EvenNoise
from .._variables.tilt import Tilts, label_log_probs
from .label_sums import LabelGroup, completed, grouped, lone_labels
from .particles.effective_size import effective_count
from .posterior import warn_of_low_ess

CAREFUL = 4096  # particles for one question
FEWEST = 64  # and for each row of a frame, whatever ``particles`` says


class AnyOrderSolver:
    """Answers about N rows (N, D), with NaN in their unknown cells. Only draws are random.

    A hole is simply not shown, which estimates what summing it out would give. For some hidden
    labels the sum is done: see ``label_sums``. Only ranges and sets take particles.
    """

    def __init__(self, chain: AnyOrderChain, particles: int) -> None:
        self.chain = chain
        self.joint = Joint((chain,), torch.Size(), validate=False)
        self.particles = particles
        self.summed = np.flatnonzero(lone_labels(chain.schema)).tolist()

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
            labels = Softmax(completed(self.chain, rows, [column])[1].sum(-1).T)
            terms[complete, column] = labels.log_prob(rows[:, column])
        return terms

    def marginals(self, cells: Cells, careful: bool) -> Callable[[int, Tensor], "CellAnswer"]:
        """A function from a column and a mask of rows (N,) to that column's distribution.

        A ``careful`` answer may take more than ``particles``.
        """
        groups = grouped(self.chain, cells, careful)
        predictors = [self._marginals(group, careful) for group in groups]

        def answer(column: int, rows: Tensor) -> CellAnswer:
            places = rows.cumsum(0) - 1
            parts = [
                (places[group.rows[own]], predict(column, own.nonzero()[:, 0]))
                for group, predict in zip(groups, predictors, strict=True)
                if (own := rows[group.rows]).any() or not rows.any()
            ]
            return CellAnswer(self.joint.schema.variables[column], parts)

        return answer

    def marginal(self, cells: Cells, column: int, careful: bool) -> "CellAnswer":
        """One column's in all the rows."""
        rows = torch.ones_like(cells.known[:, 0], dtype=torch.bool)
        return self.marginals(cells, careful)(column, rows)

    def probability(self, cells: Cells, event: Mapping[int, Region], careful: bool) -> Tensor:
        """The probability (N,) that each row's cells lie in these regions."""
        count = self._count(careful) if cells.regions or len(event) > 1 else 1
        result = torch.empty_like(cells.known[:, 0])
        for group in grouped(self.chain, cells, careful):
            noise = EvenNoise(0)
            given = self._given(group, count, noise)
            both = self._within(given, event, noise)
            result[group.rows] = log_sum(both.log_weights, [0]) - log_sum(given.log_weights, [0])
        return result.exp().clamp(max=1)

    def sample(
        self, cells: Cells, count: int, noise: Noise, careful: bool, tilts: Tilts | None
    ) -> Tensor:
        """Complete rows (count, N, D), from the fitted model or from so many tilted ones."""
        x = cells.known.expand(count, -1, -1)
        chain = self.chain.rounded()
        if not x.numel():
            return x
        if careful and not cells.regions and cells.known.isnan().all():
            return chain.complete(x, noise)
        uniforms = noise.uniforms(x)

        def draw(x: Tensor, column: int, rows: Tensor, conditional: Conditional) -> Tensor:
            own = Uniforms(*(part[:, rows, column] for part in uniforms))
            if tilts is None:
                return conditional.draw(own)
            variable = chain.schema.variables[column]
            return tilts(x[:, rows], column).draw(variable, conditional, own.choice)

        for group in grouped(self.chain, cells, careful):
            if cells.regions:
                x = self._drawn_within(group, count, noise)
            elif group.labels:
                x = _with_labels(chain, x, group, draw)
        return chain.complete_by(x, draw, noise.uniform(x))

    def _drawn_within(self, group: LabelGroup, count: int, noise: Noise) -> Tensor:
        """Copies (count, N, D) with their ranges, sets and summed labels drawn."""
        regions = group.cells.regions
        if not group.labels and len(regions) == 1:  # which needs no weights
            return self._given(group, count, noise).x
        given = self._given(group, CAREFUL, noise)
        weights = given.log_weights.softmax(0)
        chosen = choose(weights, noise.uniform(weights[:1].expand(count, -1)))
        x = given.x.take_along_dim(chosen.unsqueeze(-1), 0)
        if len(regions) > 1:
            return x
        x[..., list(regions)] = group.cells.known[:, list(regions)]  # so that no value repeats
        zeros = torch.zeros_like(x[..., 0])
        return self._within(WeightedRows(x, zeros, zeros), regions, noise).x

    def _count(self, careful: bool) -> int:
        return max(self.particles, CAREFUL if careful else FEWEST)

    def _summed_terms(self, x: Tensor, column: int) -> Tensor:
        """How much each known cell (N, D) adds to the log of the sum over the labels."""
        schema = self.joint.schema
        terms = completed(self.chain, x, [column])[1]
        so_far = take(terms, schema.order).cumsum(-1).logsumexp(0)
        before_any = torch.full_like(x[:, :1], math.log(schema.states[column]))
        return take(so_far.diff(prepend=before_any), schema.rank).where(~x.isnan(), 0)

    def _given(self, group: LabelGroup, count: int, noise: Noise) -> WeightedRows:
        regions = group.cells.regions
        given = self._within(group.start.repeated(count), regions, noise)
        if given.log_weights.isneginf().all(0).any():
            raise ValueError(
                "given has probability zero: a range or a set in it holds no value that the model "
                "can draw; types= can widen a column's range"
            )
        if len(regions) > 1:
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
            lambda x, column, _: self.chain.predict(x, ~x[0].isnan(), column),
            schema.uniforms(rows.x, noise),
        )

    def _marginals(self, group: LabelGroup, careful: bool) -> Callable[[int, Tensor], Conditional]:
        """From a column and some of a group's rows (n,) to that column's distribution."""
        if group.cells.regions:
            given = self._given(group, self._count(careful), EvenNoise(0))
            return functools.partial(self._from_particles, given)
        if group.labels:
            return functools.partial(self._from_particles, group.start)
        x = group.cells.known
        predict = self.chain.rounded().predictions(x)
        return lambda column, rows: (
            predict(column, rows) if x[rows, column].isnan().any() else Point(x[rows, column])
        )

    def _from_particles(self, given: WeightedRows, column: int, rows: Tensor) -> Conditional:
        x = given.x[:, rows].transpose(0, 1)
        cell = x[..., column]
        shown = ~x[:, :1].isnan()
        parts = self.chain.predict(x, shown, column) if cell.isnan().any() else Point(cell)
        return Averaged(parts, given.log_weights[:, rows].T.log_softmax(-1))


@dataclass(frozen=True)
class CellAnswer:
    """One column's distribution in each of N rows."""

    variable: Variable
    parts: Sequence[tuple[Tensor, Conditional]]  # each for some of the rows (n,)

    def probs(self) -> Tensor:
        """Of each code (N, K)."""
        return self._joined(lambda _, own: label_log_probs(self.variable, own).exp())

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._joined(lambda _, own: torch.stack(own.moments(), -1)).unbind(-1)
        return mean, variance

    def cdf(self, x: Tensor) -> Tensor:
        """At values (P, N)."""
        return self._joined(lambda rows, own: own.cdf(x[:, rows]).T).T

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """(N, Q)."""
        return self._joined(lambda _, own: own.icdf(own.like.new_tensor(levels)[:, None]).T)

    def _joined(self, function: Callable[[Tensor, Conditional], Tensor]) -> Tensor:
        """The parts' results (n, K), each in its own rows."""
        results = [function(rows, own).expand(len(rows), -1) for rows, own in self.parts]
        if len(results) == 1:
            return results[0]
        return torch.cat(results)[torch.cat([rows for rows, _ in self.parts]).argsort()]


def _with_labels(chain: AnyOrderChain, x: Tensor, group: LabelGroup, draw: Drawer) -> Tensor:
    """Copies (P, N, D) of rows, with a group's labels drawn in turn from their sum."""
    x = x.clone()
    weights = group.start.log_weights.T.exp().expand(len(x), -1, -1)  # (P, n, C)
    for column in group.labels:
        variable = chain.schema.variables[column]
        codes = group.start.x[:, 0, column]
        probs = weights @ (codes[:, None] == variable.values(x)).to(x.dtype)
        cells = draw(x, column, group.rows, Softmax(probs.log(), variable.first))
        x[:, group.rows, column] = cells
        weights = weights * (cells.unsqueeze(-1) == codes)
    return x


def _only_hole(x: Tensor, column: int) -> Tensor:
    """The rows (...) that lack this column and no other."""
    return x[..., column].isnan() & (x.isnan().sum(-1) == 1)
