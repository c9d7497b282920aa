"""One run of minibatch descent on one model."""

from dataclasses import dataclass
from typing import NamedTuple

from tqdm.auto import tqdm

from .checkpoint import Checkpoint
from .stepper import Stepper
from .task import Task

CUTS = 2  # how often a plateau lowers the learning rate before the end
CUT = 0.3  # and by what
PROGRESS = 1e-4  # nats a row, below which an epoch is part of a plateau


@dataclass(frozen=True)
class FitResult:
    """What ``fit`` did. Losses are in nats a row, in the user's units, without the penalty.

    Attributes:
        train_nll: The mean loss over the minibatches of each epoch.
        validation_nll: The held-out loss after each epoch; empty with ``validation=None``. Where
            each column has its own network, it is that of each one's kept weights so far.
        best_epoch: The index, in those lists, of the epoch whose weights the module now has. It has
            the lowest held-out loss, where an outlier counts only in part. Where each column has
            its own network, it is the last epoch from which any was kept.
        l1: The L1 penalty that was used.
        members: For an ensemble, each member's result. The lists then have one entry, for the
            finished mixture.

    Examples:
        >>> result = ar.fit(ar.FVSBNModule(3), torch.eye(3).repeat(20, 1), epochs=5, progress=False)
        >>> result.validation_nll[result.best_epoch] == min(result.validation_nll)
        True
    """

    train_nll: list[float]
    validation_nll: list[float]
    best_epoch: int
    l1: float
    members: tuple["FitResult", ...] = ()


class Run(NamedTuple):
    result: FitResult
    score: float  # of the best epoch, by which runs are compared


def descend(task: Task) -> Run:
    """Adam, scored and kept through a moving average of its weights.

    However this ends, even by an exception, the module is left with the best weights so far.
    """
    stepper = Stepper(task)
    statistics = task.learner.statistics()
    state = [*stepper.parameters, *statistics]
    best = Checkpoint(task, state)
    train_nll: list[float] = []
    validation_nll: list[float] = []
    waited = cuts = 0
    hidden = not task.progress or task.group.rank > 0
    try:
        with tqdm(total=task.epochs, desc="fit", unit="epoch", disable=hidden) as bar:
            for epoch in range(task.epochs):
                train_nll.append(stepper.epoch(epoch, CUT**cuts))
                task.group.share_tensors(statistics)
                before = best.score
                stepper.swap()
                try:
                    loss = best.update(epoch)
                finally:
                    stepper.swap()
                validation_nll += [] if loss is None else [loss]
                waited = 0 if best.score < before - PROGRESS else waited + 1
                bar.set_postfix(nll=f"{(validation_nll or train_nll)[-1]:.4f}", refresh=False)
                bar.update()
                if waited >= task.patience:
                    if cuts == CUTS:
                        break
                    waited = 0
                    cuts += 1
                    best.restore()
                    stepper.restart()
    finally:
        best.restore()
        task.learner.module.zero_grad()
        task.learner.set_mode(training=False)
    return Run(FitResult(train_nll, validation_nll, best.epoch, task.l1), best.score)
