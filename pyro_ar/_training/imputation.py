"""One step of Monte Carlo EM: fit the known cells, and then rows that this first fit completes.

The known cells alone teach a cell's distribution given all the others, if those decide what is
missing. The completed rows then correct the distributions given fewer cells. A flexible model that
completed its own rows at every step would drift wherever most cells are missing.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable

from .._variables import Noise
from .descent import FitResult
from .learner import Learner
from .rows import Batch
from .task import Task


def in_two_stages(search: Callable[[list[Task]], FitResult], tasks: list[Task]) -> FitResult:
    """The second stage has half the epochs, and its losses are those of completed rows."""
    task = tasks[0]
    learner = copy.copy(task.learner)
    learner.skips_holes = True
    first = search([own._replace(learner=learner) for own in tasks])

    completing = functools.partial(_completed, copy.deepcopy(learner))
    train = task.train.changed(functools.partial(completing, Noise(task.noise.next_seed())))
    valid = task.valid and task.valid.changed(lambda batch: completing(Noise(0), batch))
    epochs = math.ceil(task.epochs / 2)
    second = search([task._replace(train=train, valid=valid, l1=first.l1, epochs=epochs)])
    return FitResult(
        train_nll=first.train_nll + second.train_nll,
        validation_nll=first.validation_nll + second.validation_nll,
        best_epoch=len(first.train_nll) + second.best_epoch,
        l1=first.l1,
    )


def _completed(learner: Learner, noise: Noise, batch: Batch) -> Batch:
    x = learner.objective().completion(learner(batch.context), batch.cells, noise)
    return batch._replace(cells=dataclasses.replace(batch.cells, known=x))
