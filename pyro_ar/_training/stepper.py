"""Adam's steps, and the moving average of the weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._scan.adam import Adam
from .._variables import Noise
from .losses import TrainingLoss, total_weight
from .rows import Batch
from .task import Task

WARM_UP = 20  # steps, by which Adam has seen the size of the gradients
AVERAGE = 100  # steps that the moving average spans, which removes most of their noise


class Stepper:
    """Takes the steps of one task."""

    def __init__(self, task: Task) -> None:
        self.task = task
        learner = task.learner
        self.parameters = [p for p in learner.module.parameters() if p.requires_grad]
        self.objective = learner.objective()
        # Each rank draws its own particles, and all shuffle alike.
        own_noise = Noise(task.noise.next_seed() + task.group.rank)
        self.loss = task.group.parallel(
            TrainingLoss(learner, task.train, task.robust_loss, own_noise)
        )
        self.count = task.train.effective_count * self.objective.members
        step_sizes = self.objective.step_sizes()
        penalised = set(learner.penalised())
        self.optimizers = []
        for parameter in self.parameters:
            share = (parameter in penalised) / self.count
            penalties = share * task.l1, share * task.weight_decay
            sizes = step_sizes.get(parameter)
            self.optimizers.append(Adam(parameter, *penalties, sizes, self.objective.beta2))
        self.average = [optimizer.average for optimizer in self.optimizers]
        learner.module.zero_grad()
        self.steps = 0

    def epoch(self, epoch: int, rate: float) -> float:
        """Pass once over the rows at this share of the learning rate, and return the mean loss."""
        task = self.task
        task.learner.set_mode(training=True)
        total = weight = seen = 0.0
        repeats = task.repeats
        for batch in task.train.shuffled(task.batch_size, repeats, task.group, task.noise):
            done = (epoch + min(seen / (task.train.count * repeats), 1)) / task.epochs
            self.steps += 1
            # Warm up, since Adam's first steps are full-sized; cool down before the epochs run out.
            share = min(self.steps / WARM_UP, rate, 2 * (1 - done))
            loss, its_weight, rows = self.step(batch, task.lr * share, epoch)
            total += loss
            weight += its_weight
            seen += rows
        if not seen:
            raise ValueError("the DataLoader ran dry; it must yield its rows again for each epoch")
        return total / weight

    def step(self, batch: Batch, lr: float, epoch: int) -> list[float]:
        """Return the batch's summed loss, its weight and its rows, over all the ranks."""
        group = self.task.group
        with torch.enable_grad():
            loss, robust = self.loss(batch)
            totals = group.total(loss.item(), total_weight(batch), len(batch.cells))
            require_finite(totals[0], "training", epoch)
            (robust * (group.size / totals[2]) - self.objective.log_prior() / self.count).backward()
        self.objective.add_penalty_gradients(self.count)
        # Early on, average over the latest tenth of the steps, so as not to lag behind.
        averaging = max(1 / AVERAGE, 9 / (8 + self.steps))
        for optimizer in self.optimizers:
            optimizer.step(lr, averaging)
        return totals

    def swap(self) -> None:
        """Exchange the module's weights with their average."""
        current = snapshot(self.parameters)
        assign(self.parameters, self.average)
        assign(self.average, current)

    def restart(self) -> None:
        """Forget the average, after the module's weights have been replaced."""
        assign(self.average, self.parameters)


def snapshot(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def assign(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def require_finite(loss: float, which: str, epoch: int) -> None:
    if not math.isfinite(loss):
        raise ValueError(
            f"the {which} loss became non-finite ({loss}) in epoch {epoch}, and the module keeps "
            "its last good weights; try a lower lr, and look for extreme values or rows that the "
            "model rules out"
        )
