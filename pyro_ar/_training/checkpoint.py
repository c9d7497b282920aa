"""Early stopping: the weights with the best held-out loss, for a whole model or for each column."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .losses import Validator
from .stepper import assign, require_finite, snapshot
from .task import Task

# Nats by which a column's later weights may trail its best, and still be kept. The score is that of
# single members, and their mean gains from training a little longer (Sollich and Krogh, 1996).
SLACK = 0.01


class Checkpoint:
    """Keeps the best values of some tensors.

    Where each column has weights of its own, each keeps those of its own best epoch. A noisy column
    overfits long before a look-up or a tight relation has been learned.
    """

    def __init__(self, task: Task, state: Sequence[Tensor]) -> None:
        self.task = task
        self.state = state
        self.kept = snapshot(state)
        objective = task.learner.objective()
        columns: dict[Tensor, Tensor] = dict(objective.columns_of_parameters().items())
        self.by_column = task.valid is not None and task.learner.has_separate_columns()
        self.validator = Validator(task.learner, task.robust_loss, self.by_column)
        whole = torch.zeros((), dtype=torch.long, device="cpu")
        self.parts = [columns[tensor] if self.by_column else whole for tensor in state]
        count = len(task.learner.schema) if self.by_column else 1
        self.scores = torch.full((count,), math.inf, dtype=torch.float64, device="cpu")
        self.losses = self.scores.clone()
        self.slack = SLACK if self.by_column and objective.members > 1 else 0.0
        self.epoch = 0  # the last from which any weights were kept

    @property
    def score(self) -> float:
        """The best so far."""
        return float(self.scores.sum())

    @torch.no_grad()
    def update(self, epoch: int) -> float | None:
        """Keep whatever is better now, and return the held-out loss, if there are such rows.

        By column, that is the loss of the kept weights. Without such rows, the latest are best.
        """
        valid = self.task.valid
        if valid is None:
            losses = scores = torch.full_like(self.scores, -epoch)
        else:
            losses, scores = self.validator.evaluate(valid, self.task.group)
        require_finite(float(losses.sum()), "validation", epoch)
        better = scores < self.scores + self.slack
        self.scores = scores.minimum(self.scores)
        self.losses = losses.where(better | (not self.by_column), self.losses)
        if better.any():
            self.epoch = epoch
            pairs = zip(self.state, self.kept, self.parts, strict=True)
            self.kept = [now.where(better.to(now.device)[at], old) for now, old, at in pairs]
        return None if valid is None else float(self.losses.sum())

    def restore(self) -> None:
        assign(self.state, self.kept)
