"""One step of a particle filter, as a question about a row that the rows' solvers answer.

Each of a sequence's K particles gives the step a distribution of its own. Their mixture is a model
of a longer row, whose first cell is the particle. The posterior of that row then resamples the
particles and draws the step's holes at once, given all of its known cells.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._evidence import Cells
from .._inference.query import Query
from .._inference.solver import Solver, solve
from .._models.chain import Chain, Swept
from .._models.joint import Joint
from .._tensors import joined, precise, widened
from .._variables import Conditional, Noise, Nominal, Schema, Uniforms
from .._variables.finite import Softmax
from .._variables.row import Conditionals, Listed


class Update(NamedTuple):
    """K equally weighted draws from the posterior of one step of B sequences."""

    parent: Tensor  # (B, K), the particle that each continues
    x: Tensor  # (B, K, D)
    log_evidence: Tensor  # (B,), of the known cells
    variance: Tensor  # (B,), what a solver's own weights add to 1 / the effective size


def update(joint: Joint, x: Tensor, solvers: Sequence[Solver], noise: Noise) -> Update:
    """Condition the particles' distributions (B, K, 1) on rows (B, D) with holes."""
    particles = joint.batch_shape[1]
    mixture = ParticleMixture.of(joint)
    rows = torch.nn.functional.pad(x.to(mixture.like.dtype), (1, 0), value=math.nan)
    query = Query.of(mixture, Cells(rows), torch.Size([len(rows)]))
    drawn = rows.repeat(particles, 1, 1)
    log_evidence, variance = precise(x.new_zeros(2, len(x)))
    noise = LatinHypercube(noise.next_seed())
    for solution in solve(query, solvers, noise):
        own = solution.draw(particles, solution.query.index, noise)
        possible = (solution.log_evidence > -math.inf)[:, None]
        sequences = solution.query.rows
        drawn[:, sequences] = own.where(solution.solved & possible, rows[sequences])
        log_evidence[sequences] = solution.log_evidence
        variance[sequences] = solution.evidence_variance
    if len(left := torch.nonzero(drawn[0].isnan().any(-1))[:, 0]):  # holes that no evidence follows
        drawn[:, left] = query.select(left).complete(drawn[:, left], noise)
    drawn = drawn.transpose(0, 1)
    return Update(drawn[..., 0].long(), drawn[..., 1:].to(x.dtype), log_evidence, variance)


class LatinHypercube(Noise):
    """The n copies of each cell of each row get one number from each n-th of [0, 1).

    Particles of equal weight then all survive, where independent draws would lose a third.
    """

    def uniform(self, like: Tensor) -> Tensor:
        strata = super().uniform(like).argsort(0)
        even = (strata + super().uniform(like)) / len(like)
        return even.clamp(max=1 - torch.finfo(even.dtype).eps / 2)


@dataclass(eq=False)
class ParticleMixture(Chain):
    """Rows (..., 1 + D): one of K particles at random, and then a step from its distribution."""

    schema: Schema
    steps: Joint  # (B, K, 1), which selecting rows leaves whole
    sequence: Tensor  # (...), which of the B each model is

    event_dims: ClassVar = {"sequence": 0}

    @classmethod
    def of(cls, steps: Joint) -> "ParticleMixture":
        sequences, particles, _ = steps.batch_shape
        variables = [Nominal(particles), *steps.schema]
        schema = Schema.of(variables, [0, *(steps.schema.order + 1).tolist()])
        steps = steps.map(lambda tensor, _: widened(tensor))  # or large labels would round
        return cls(schema, steps, torch.arange(sequences, device=steps.like.device))

    @property
    def like(self) -> Tensor:
        return self.steps.like

    @property
    def typical(self) -> Tensor:
        first = self._steps_of(self.like.new_zeros(self.sequence.shape)).typical
        return torch.nn.functional.pad(first, (1, 0))

    @property
    def width(self) -> int:
        chain = self.steps.chains[0]
        return chain.width + sum(math.prod(event) for batch, event in chain.shapes() if batch)

    def conditionals(self, x: Tensor) -> Conditionals:
        return AfterLabel(self._label, self._steps_of(x[..., 0]).conditionals(x[..., 1:]))

    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        label = x[..., :1]
        if start == 0:
            particles = self.steps.batch_shape[1]
            at_random = (uniforms.choice[..., :1] * particles).floor().clamp(max=particles - 1)
            label = at_random.where(label.isnan(), label)
            uniforms = uniforms.at(slice(1, None))
        if stop == 1:
            return Swept(torch.cat([label, x[..., 1:]], -1), Listed([self._label]))
        steps = self._steps_of(label[..., 0])
        rows, conditionals = steps.sweep(x[..., 1:], max(start - 1, 0), stop - 1, uniforms)
        if start == 0:
            conditionals = AfterLabel(self._label, conditionals)
        return Swept(torch.cat([label, rows], -1), conditionals)

    @property
    def _label(self) -> Conditional:
        return Softmax(self.like.new_zeros(self.steps.batch_shape[1]))

    def _steps_of(self, label: Tensor) -> Chain:
        """The distributions (...) of the particles ``label`` (...)."""
        shape = self.steps.batch_shape
        return self.steps.chains[0].select(shape, self.sequence * shape[1] + label.long())


class AfterLabel(Conditionals):
    """The conditional of a label, and then those of some more cells."""

    def __init__(self, label: Conditional, cells: Conditionals) -> None:
        self.label = label
        self.cells = cells

    def __getitem__(self, cell: int) -> Conditional:
        return self.cells[cell - 1] if cell else self.label

    def log_prob(self, x: Tensor) -> Tensor:
        return joined([self.label.log_prob(x[..., :1]), self.cells.log_prob(x[..., 1:])])
