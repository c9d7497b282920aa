"""A module's likelihood of some rows, as the weights, batches and losses that the loop takes."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._chunks import chunk_size
from .._evidence import Cells
from .._inference.marginal import evidence_solvers, log_marginal
from .._inference.particles.solver import Group, Sampler
from .._inference.solver import Solver
from .._models.joint import Joint
from .._models.objective import Batch, ColumnwiseObjective, Marginal, Objective
from .._variables import Noise
from .loop import Loss, Score, Weight
from .process_group import ProcessGroup
from .robust import SOFTNESS, RobustLoss
from .rows import Rows
from .settings import Settings

PARTICLES = 32  # for a row with unknown cells. Few will do, since each row keeps one between steps
EXACT_IN_TRAINING = 64  # completions, which cost about as much to list as those particles
EXACT_IN_VALIDATION = 512  # more, since validation has fewer rows and its noise decides the stop
REMEMBERED = 2**27  # numbers, of the rows' last completions or of their plans: half a gigabyte
# Nats by which a column's later weights may trail its best, and still be kept. The score is that of
# single members, and their mean gains from training a little longer (Sollich and Krogh, 1996).
SLACK = 0.01
AHEAD = 4  # epochs of few rows that are prepared at once, in little more than the time of one


class Task(NamedTuple):
    """What is fitted to what."""

    objective: Objective
    train: Rows
    valid: Rows | None
    group: ProcessGroup
    noise: Noise  # the same on every rank
    robust_loss: RobustLoss | None = None


class Likelihood:
    """The ``TrainingProblem`` of one run."""

    def __init__(self, task: Task, settings: Settings) -> None:
        objective = task.objective
        self.task = task
        self.settings = settings
        self.rows_in_an_epoch = task.train.count * settings.repeats
        self.count = task.train.effective_count * objective.members  # which divides the penalties
        self.weights = weights_of(objective, settings, self.count)
        self.slack = SLACK if objective.members > 1 and by_column(objective) else 0.0
        # Each rank draws its own particles, and all shuffle alike.
        self.own_noise = Noise(task.noise.next_seed() + task.group.rank)
        self.sums = task.group.parallel(TrainingSums(task, self.own_noise))
        self.validator = Validator(objective, task.robust_loss)
        self.waiting: deque[Batch] = deque()

    def batches(self) -> Iterator[Batch]:
        has_few_rows = self.settings.repeats > 1 and self.task.train.index is not None
        if not (has_few_rows and by_column(self.task.objective)):
            return self._prepared(self.settings.repeats)
        steps = math.ceil(self.rows_in_an_epoch / self.settings.batch_size)
        while len(self.waiting) < steps:
            self.waiting.extend(self._prepared(AHEAD * self.settings.repeats))
        return (self.waiting.popleft() for _ in range(steps))

    def _prepared(self, repeats: int) -> Iterator[Batch]:
        objective, train, _, group, noise, _ = self.task
        shuffled = train.shuffled(self.settings.batch_size, repeats, group, noise)
        batch = None
        for batch in objective.prepared(shuffled, self.own_noise, held_out=False):
            yield batch
        if batch is None:
            raise ValueError("the DataLoader ran dry; it must yield its rows again for each epoch")

    def training_loss(self, batch: Batch) -> Loss:
        group = self.task.group
        plain, robust = self.sums(batch)
        total, weight, rows = group.total(plain.item(), _total_weight(batch), len(batch.cells))
        log_prior = self.task.objective.log_prior(self.count)
        return Loss(robust * (group.size / rows) - log_prior / self.count, total, weight, rows)

    def held_out_loss(self) -> Score | None:
        valid = self.task.valid
        return None if valid is None else self.validator.evaluate(valid, self.task.group)


def by_column(objective: Objective) -> bool:
    return isinstance(objective, ColumnwiseObjective)


def weights_of(objective: Objective, settings: Settings, rows: float) -> list[Weight]:
    """A module's tensors, with the penalties that go with a mean loss over so many rows."""
    penalised = set(objective.penalised())
    step_sizes = objective.step_sizes(rows)
    columns = {}
    if isinstance(objective, ColumnwiseObjective):
        columns = objective.columns_of_parameters()
    weights = []
    for parameter in objective.module.parameters():
        if parameter.requires_grad:
            share = (parameter in penalised) / rows
            penalties = share * settings.l1, share * settings.weight_decay
            weights.append(
                Weight(parameter, *penalties, step_sizes.get(parameter), columns.get(parameter))
            )
    return weights


class TrainingSums(nn.Module):
    """Called with a batch, it gives the sums of the losses and of the robust losses."""

    def __init__(self, task: Task, noise: Noise) -> None:
        super().__init__()
        self.module = task.objective.module  # for DistributedDataParallel to find
        self.task = task
        self.noise = noise
        self.memory: Tensor | None = None
        rows = task.train
        shape = rows.source.length, len(rows.form.schema)
        has_unknown = rows.has_holes or rows.has_regions
        if has_unknown and rows.index is not None and math.prod(shape) <= REMEMBERED:
            self.memory = rows.form.like.new_full(shape, math.nan)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        memory = None if self.memory is None else self.memory[batch.rows]
        solvers = evidence_solvers(Sampler(PARTICLES, memory=memory), EXACT_IN_TRAINING)
        losses = self.task.objective.losses(batch, _marginal(solvers, self.noise), self.noise)
        if self.memory is not None and memory is not None:
            self.memory[batch.rows] = memory
        return _sums(_over_members(losses, batch), batch, self.task.robust_loss, SOFTNESS)


class Validator:
    """Scores one set of held-out rows. Where that is an estimate, the noise repeats."""

    def __init__(self, objective: Objective, robust_loss: RobustLoss | None = None) -> None:
        self.objective = objective
        self.robust_loss = robust_loss
        self.plans: dict[int, list[Group]] = {}
        self.calls = 0
        self.batches: list[Batch] | None = None  # if the rows are few enough to keep

    @torch.no_grad()
    def evaluate(self, rows: Rows, group: ProcessGroup) -> Score:
        self.calls += 1
        if self.calls.bit_count() == 1:  # new proposals ever more rarely, as the model settles
            self.plans.clear()
        schema = rows.form.schema
        keep = rows.index is not None and rows.count * schema.outputs <= REMEMBERED
        noise = Noise(0)
        parts = len(schema) if by_column(self.objective) else 1
        sums = torch.zeros(2, parts, dtype=torch.float64, device="cpu")
        weight = 0.0
        for batch in self._batches(rows, group):
            losses = self.losses(batch, noise, self.plans if keep else None)
            sums += torch.stack(_sums(losses, batch, self.robust_loss, 1.0)).view(2, -1).cpu()
            weight += _total_weight(batch)
        weight, *totals = group.total(weight, *sums.flatten().tolist())
        return Score(*sums.new_tensor(totals).view_as(sums) / weight)

    def _batches(self, rows: Rows, group: ProcessGroup) -> Iterable[Batch]:
        if self.batches is not None:
            return self.batches
        batches = self.objective.prepared(rows.in_order(group), Noise(0), held_out=True)
        if rows.index is None or rows.count > chunk_size(rows.form.width):
            return batches
        self.batches = list(batches)
        return self.batches

    @torch.no_grad()
    def losses(
        self, batch: Batch, noise: Noise, plans: dict[int, list[Group]] | None = None
    ) -> Tensor:
        """The loss (n,) of each row, or (n, D) by column."""
        solvers = evidence_solvers(Sampler(PARTICLES, plans=plans), EXACT_IN_VALIDATION)
        losses = self.objective.held_out_losses(batch, _marginal(solvers, noise), noise)
        return _over_members(losses, batch)


def _marginal(solvers: Sequence[Solver], noise: Noise) -> Marginal:
    def marginal(joint: Joint, cells: Cells) -> Tensor:
        return log_marginal(joint, cells, solvers, noise)

    return marginal


def _over_members(losses: Tensor, batch: Batch) -> Tensor:
    """The mean (n, ...) of losses (n, M, ...) by member. Those (n,) by row stay as they are."""
    if losses.dim() == 1:
        return losses
    if batch.members is None:
        return losses.mean(1)
    shares = batch.members.reshape(*batch.members.shape, *[1] * (losses.dim() - 2))
    return (shares * losses.where(shares > 0, 0)).sum(1)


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


def _total_weight(batch: Batch) -> float:
    return len(batch.cells) if batch.weight is None else float(batch.weight.sum())
