"""One run of descent: its rows, and the options of ``fit`` with their defaults filled in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import _checks as checks
from .._variables import Noise
from .learner import Learner
from .losses import RobustLoss
from .process_group import ProcessGroup
from .rows import Rows


class Task(NamedTuple):
    """``fit`` describes the options."""

    learner: Learner
    train: Rows
    valid: Rows | None
    group: ProcessGroup
    noise: Noise  # the same on every rank
    epochs: int
    batch_size: int
    repeats: int  # of each row in an epoch
    lr: float
    weight_decay: float
    l1: float
    patience: int
    progress: bool
    robust_loss: RobustLoss | None = None


def tasks_of(
    learner: Learner,
    train: Rows,
    valid: Rows | None,
    group: ProcessGroup,
    noise: Noise,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    weight_decay: float = 0.0,
    l1: float | Sequence[float] | None = None,
    patience: int | None = None,
    progress: bool = False,
) -> list[Task]:
    """Check the options and fill in the defaults: one task for each value of ``l1``."""
    objective = learner.objective()
    rows = train.count
    batch_size = _count("batch_size", batch_size, objective.batch_size(rows))
    repeats = max(round(objective.least_rows_in_an_epoch / rows), 1)
    steps = math.ceil(rows * repeats / batch_size)
    affordable = min(objective.max_epochs, math.ceil(objective.steps(rows) / steps))
    lr = learner.default_lr() if lr is None else checks.non_negative("lr", lr)
    if lr == 0:
        raise ValueError("lr must be positive, found 0")
    task = Task(
        learner,
        train,
        valid,
        group,
        noise,
        epochs=_count("epochs", epochs, affordable),
        batch_size=batch_size,
        repeats=repeats,
        lr=lr,
        weight_decay=checks.non_negative("weight_decay", weight_decay),
        l1=0.0,
        patience=_count("patience", patience, max(2, math.ceil(objective.patience_steps / steps))),
        progress=progress,
    )

    penalties = objective.l1(rows) if l1 is None else l1
    penalties = penalties if isinstance(penalties, Sequence) else [penalties]
    if not penalties:
        raise ValueError("l1 is empty, expected a number or some numbers to choose from")
    tasks = [task._replace(l1=checks.non_negative("l1", penalty)) for penalty in penalties]
    if valid is None and l1 is not None and len(tasks) > 1:
        raise ValueError("choosing among several values of l1 needs validation rows")
    return tasks[:1] if valid is None else tasks


def _count(name: str, value: int | None, default: int) -> int:
    return default if value is None else checks.whole(name, value, 1)
