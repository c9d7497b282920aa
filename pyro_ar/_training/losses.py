"""The loss of a batch: the module's objective, with holes integrated out, as a robust loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._evidence import Cells
from .._inference.marginal import evidence_solvers, log_marginal
from .._inference.particles.solver import Group, Sampler
from .._inference.solver import Solver
from .._models.joint import Joint
from .._models.module import Sample, fit_units
from .._models.objective import Marginal
from .._tensors import thinned
from .._variables import Noise
from .learner import Learner
from .process_group import ProcessGroup
from .rows import Batch, Rows

PARTICLES = 32  # for a row with unknown cells. Few will do, since each row keeps one between steps
EXACT_IN_TRAINING = 64  # completions, which cost about as much to list as those particles
EXACT_IN_VALIDATION = 512  # more, since validation has fewer rows and its noise decides the stop
REMEMBERED = 2**27  # numbers, of the rows' last completions or of their plans: half a gigabyte
OUTLYING = 30  # nats beyond a usual loss, or nearly 8 deviations of a Gaussian
SOFTNESS = 30  # in training, so that a real tail still pulls hard enough to be learned
SPREAD_ROWS = 128  # enough to find the median and the lowest tenth of the losses


class Score(NamedTuple):
    """Weighted means (P,) over some rows, for each column or for the whole row, on the CPU."""

    losses: Tensor
    robust: Tensor  # with the losses of outliers compressed


class RobustLoss(NamedTuple):
    """A robust loss: beyond some level a row is an outlier, and counts by the log of its excess.

    A typo can cost millions of nats. It would swamp every gradient, and decide when to stop.
    """

    level: float  # for a row in standard units
    log_scales: Tensor  # (D,)

    @classmethod
    @torch.no_grad()
    def of(cls, learner: Learner, sample: Sample) -> "RobustLoss | None":
        """Measure it on the module as it starts. Only a scaled cell can be that improbable."""
        if not learner.schema.any_scaled:
            return None
        log_scales = fit_units(sample.x, learner.schema.variables).scale.log()
        cells = Cells(thinned(sample.x, SPREAD_ROWS))
        context = None if sample.context is None else thinned(sample.context, SPREAD_ROWS)
        losses = Validator(learner).losses(Batch(cells, context, None, None), Noise(0), None)
        return cls.above(losses, cells, log_scales)

    @classmethod
    def above(cls, losses: Tensor, cells: Cells, log_scales: Tensor) -> "RobustLoss | None":
        """From the losses (n,) of some rows."""
        standard = (losses - _jacobian(cells, log_scales)).nan_to_num(math.inf).sort().values
        low = float(standard[len(standard) // 10])
        middle = float(standard[len(standard) // 2])
        level = middle + 5 * (middle - low) + OUTLYING
        return cls(level, log_scales) if math.isfinite(level) else None

    def compress(self, losses: Tensor, cells: Cells, softness: float) -> Tensor:
        """The rows' losses (n,), with an excess e counted as ``softness * log1p(e / softness)``."""
        level = self.level + _jacobian(cells, self.log_scales)
        excess = (losses - level).relu()
        return (level + softness * (excess / softness).log1p()).where(losses > level, losses)


class TrainingLoss(nn.Module):
    """Called with a batch, it gives the sums of the losses and of the robust losses."""

    def __init__(
        self, learner: Learner, rows: Rows, robust_loss: RobustLoss | None, noise: Noise
    ) -> None:
        super().__init__()
        self.module = learner.module  # for DistributedDataParallel to find
        self.learner = learner
        self.objective = learner.objective()
        self.objective.expect(rows.count)
        self.robust_loss = robust_loss
        self.noise = noise
        self.memory: Tensor | None = None
        shape = rows.source.length, len(learner.schema)
        if not rows.complete and rows.index is not None and math.prod(shape) <= REMEMBERED:
            self.memory = learner.like.new_full(shape, math.nan)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        memory = None if self.memory is None else self.memory[batch.rows]
        solvers = evidence_solvers(Sampler(PARTICLES, memory=memory), EXACT_IN_TRAINING)
        joint = self.learner(batch.context)
        losses = self.objective.losses(
            joint, batch.cells, _marginal(solvers, self.noise), self.noise
        )
        if self.memory is not None and memory is not None:
            self.memory[batch.rows] = memory
        return _sums(batch.over_members(losses), batch, self.robust_loss, SOFTNESS)


class Validator:
    """Scores held-out rows. Where unknown cells make that an estimate, the noise repeats."""

    def __init__(
        self, learner: Learner, robust_loss: RobustLoss | None = None, by_column: bool = False
    ) -> None:
        self.learner = learner
        self.by_column = by_column
        self.objective = learner.objective()
        self.robust_loss = robust_loss
        self.plans: dict[int, list[Group]] = {}
        self.calls = 0

    @torch.no_grad()
    def evaluate(self, rows: Rows, group: ProcessGroup) -> Score:
        self.calls += 1
        if self.calls.bit_count() == 1:  # new proposals ever more rarely, as the model settles
            self.plans.clear()
        keep = rows.index is not None and rows.count * rows.learner.schema.outputs <= REMEMBERED
        noise = Noise(0)
        parts = len(self.learner.schema) if self.by_column else 1
        sums = torch.zeros(2, parts, dtype=torch.float64, device="cpu")
        weight = 0.0
        for batch in rows.in_order(group):
            sums += self._sums(batch, noise, self.plans if keep else None).cpu()
            weight += total_weight(batch)
        weight, *totals = group.total(weight, *sums.flatten().tolist())
        return Score(*sums.new_tensor(totals).view_as(sums) / weight)

    def _sums(self, batch: Batch, noise: Noise, plans: dict[int, list[Group]] | None) -> Tensor:
        """Those (2, P) of the losses and of the robust losses."""
        if not self.by_column:
            losses = self.losses(batch, noise, plans)
            return torch.stack(_sums(losses, batch, self.robust_loss, 1.0))[:, None]
        joint = self.learner(batch.context)
        losses = self.objective.held_out_by_column(joint, batch.cells, batch.members, noise)
        return _weighted_sum(batch.over_members(losses), batch).expand(2, -1)

    def losses(self, batch: Batch, noise: Noise, plans: dict[int, list[Group]] | None) -> Tensor:
        """The loss (n,) of each row."""
        self.learner.set_mode(training=False)
        solvers = evidence_solvers(Sampler(PARTICLES, plans=plans), EXACT_IN_VALIDATION)
        joint = self.learner(batch.context)
        marginal = _marginal(solvers, noise)
        return batch.over_members(
            self.objective.held_out_losses(joint, batch.cells, marginal, noise)
        )


def total_weight(batch: Batch) -> float:
    return len(batch.cells) if batch.weight is None else float(batch.weight.sum())


def _marginal(solvers: Sequence[Solver], noise: Noise) -> Marginal:
    def marginal(joint: Joint, cells: Cells) -> Tensor:
        return log_marginal(joint, cells, solvers, noise).log_prob

    return marginal


def _sums(
    losses: Tensor, batch: Batch, robust_loss: RobustLoss | None, softness: float
) -> tuple[Tensor, Tensor]:
    total = _weighted_sum(losses, batch)
    if robust_loss is None:
        return total, total
    return total, _weighted_sum(robust_loss.compress(losses, batch.cells, softness), batch)


def _weighted_sum(losses: Tensor, batch: Batch) -> Tensor:
    """Over the rows of losses (n, ...)."""
    return losses.sum(0) if batch.weight is None else batch.weight.to(losses.dtype) @ losses


def _jacobian(cells: Cells, log_scales: Tensor) -> Tensor:
    """What the units of the known cells add to each row's loss."""
    counted = log_scales if cells.weights is None else log_scales * cells.weights
    return counted.where(~cells.known.isnan(), 0).sum(-1)
