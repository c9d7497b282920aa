"""``fit``: the split of the data, and the loops over members and penalties."""

import copy
import numbers
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from .._models.module import Sample
from .._models.series import SeriesModule
from .._progress import shows_progress
from .._variables import Noise
from .data_validation import validate
from .descent import FitResult, descend
from .imputation import in_two_stages
from .learner import Learner, learner_of
from .losses import RobustLoss, Validator
from .process_group import ProcessGroup
from .rows import Rows, checked_fraction
from .sequences import sequence_tasks
from .sources import source_of
from .task import Task, tasks_of


def fit(
    module: nn.Module,
    data: Any,
    *,
    context: Any = None,
    weights: Any = None,
    validation: Any = 0.1,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    weight_decay: float = 0.0,
    l1: float | Sequence[float] | None = None,
    patience: int | None = None,
    progress: bool | None = True,
) -> FitResult:
    """Fit a module in place by minibatch maximum likelihood, and leave it with its best weights.

    The loss is the mean negative log-likelihood plus ``(l1 |w| + weight_decay w**2 / 2) / N``,
    summed over the standardised weights but not the biases, for N training rows. An untouched
    module is first initialised from the data; any other continues from its weights. Unknown cells
    are integrated out, within any range or set. Ctrl-C leaves the best weights so far. Under
    ``torchrun``, every process passes the same data and takes a share of each batch.

    Args:
        module: Any module of this library; an ensemble's members are fitted one by one. Or any
            torch module that maps a context to one of its distributions, such as
            ``nn.Sequential(encoder, module)``, which is trained whole and left in eval mode.
        data: Rows (N, D) with NaN in the missing cells, as a tensor or a NumPy array, which may be
            memory-mapped; an ``Evidence``; or a ``DataLoader`` of rows or of ``(rows, context)``.
            A ``SequenceModule`` takes a list of sequences (T_i, D), or (N, T, D) with trailing rows
            of NaN as padding, and so does its ``validation``. Each of its steps counts as a row,
            and the manual's page on sequences has its defaults.
        context: (N, C), if the module takes one. An encoder's may have any shape (N, ...). Each
            sequence has its own, (C,) or (T_i, C).
        weights: (N,), where a weight of 2 counts a row twice; or (N, D), with 0 for a cell that an
            experiment set, which then informs the later cells but is not scored itself. Whole
            numbers are counts, and any other weights are relative.
        validation: A fraction to hold out, rows, ``(rows, context)``, a ``DataLoader``, or None
            to run every epoch. Each of an orderless NADE's ``members`` holds out another fraction.
        epochs: The most passes over the data. By default 500, or as many as make 100,000 steps. For
            an orderless NADE 3,000, or 20,000 steps. With ``shared=False`` few rows are repeated
            to about 2,048 an epoch, and the default makes 300 steps for 1,000 rows, up to 5,000.
        batch_size: The default is a loader's own, or about sqrt(N), from 32 to 1,024. For an
            orderless NADE it is 128, or 256 from 10,000 rows or with ``shared=False``.
        lr: Adam's peak learning rate. The default is 0.01, but for a NADE or an RNADE at most
            0.1 / sqrt(D), tripled up to 0.015 for sigmoid units. It is at most 0.003 for a shared
            orderless NADE and with an encoder.
        weight_decay: The L2 penalty.
        l1: The L1 penalty, or several to choose from on the validation rows. The default is 1, or
            0.3 for an FVSBN. For an orderless NADE it is 12 D / N, at most 3.5, and above 0.15 a
            sixth of that is tried too; or 0 with ``shared=False``, which has a group lasso.
        patience: Epochs without progress that make a plateau. The first two plateaus lower the
            learning rate and the third stops. The default is at least 2, and makes 150 steps. For
            an orderless NADE it makes 10 D, from 400 to 1,200, or 200 with ``shared=False``.
        progress: Whether to show a progress bar. None shows one on a terminal or in a notebook.

    Examples:
        >>> x = torch.randint(2, (300, 1)).expand(300, 4)  # one fair coin, copied four times
        >>> result = ar.fit(ar.NADEModule(4, hidden=16), x, progress=False)
        >>> round(min(result.validation_nll), 1)
        0.7
    """
    if batch_size is None and isinstance(data, DataLoader):
        batch_size = data.batch_size
    return train(
        module,
        data,
        Noise.private(),
        context=context,
        weights=weights,
        validation=validation,
        epochs=epochs,
        batch_size=batch_size,
        lr=lr,
        weight_decay=weight_decay,
        l1=l1,
        patience=patience,
        progress=shows_progress(progress),
    )


def train(
    module: nn.Module,
    data: Any,
    noise: Noise,
    *,
    context: Any = None,
    weights: Any = None,
    validation: Any = 0.1,
    skip_holes: bool = False,
    **options: Any,
) -> FitResult:
    """``fit``, with its randomness handed in. It may ``skip_holes`` that depend on nothing."""
    group = ProcessGroup(module)
    learner = learner_of(module, data, context)
    learner.skips_holes = skip_holes
    if not any(p.requires_grad for p in module.parameters()):
        raise ValueError("the module has no parameter to fit: all are frozen")
    noise = Noise(int(group.first(noise.next_seed())))
    if isinstance(module, SeriesModule):
        if weights is not None:
            raise ValueError("fit takes no weights for sequences; repeat one to count it twice")
        return _search(sequence_tasks(module, data, context, validation, group, noise, options))

    for_workers = Noise(noise.next_seed())
    rows = Rows("data", learner, source_of("data", learner, data, context, for_workers), weights)
    held_out = isinstance(validation, numbers.Real)
    valid: Rows | None = None
    folds = learner.folds() if held_out else 1
    if held_out and folds == 1:
        rows, valid = rows.split(checked_fraction(validation), noise)
    elif not held_out and validation is not None:
        valid = _validation_rows(learner, validation, for_workers)
    sample = validate(rows, valid, group, held_out)
    if folds > 1:  # every row trains some member, so all of them set the start
        rows, valid = rows.split(checked_fraction(validation), noise, folds)

    results: list[FitResult] = []
    for tasks in [tasks_of(part, rows, valid, group, noise, **options) for part in learner.parts()]:
        part = tasks[0].learner
        if results and options.get("l1") is not None:  # the first member chooses for all
            tasks = [tasks[0]._replace(l1=results[0].l1)]
        part.prepare(sample, group)
        if any(p.requires_grad for p in part.module.parameters()):
            results.append(_fit_part(tasks, sample))
    if part.module is module:
        return results[0]
    train_nll = Validator(learner).evaluate(rows, group).losses.tolist()
    validation_nll = (
        [] if valid is None else Validator(learner).evaluate(valid, group).losses.tolist()
    )
    return FitResult(train_nll, validation_nll, 0, results[0].l1, tuple(results))


def _fit_part(tasks: list[Task], sample: Sample) -> FitResult:
    learner = tasks[0].learner
    rows = tasks[0].train
    if not learner.has_separate_columns():  # those compress each cell's residual themselves
        robust_loss = RobustLoss.of(learner, sample)
        return _search([task._replace(robust_loss=robust_loss) for task in tasks])
    if rows.complete or rows.has_regions or learner.skips_holes:
        return _search(tasks)
    return in_two_stages(_search, tasks)


def _validation_rows(learner: Learner, validation: Any, noise: Noise) -> Rows:
    data = validation
    context = None
    if isinstance(validation, tuple) and len(validation) == 2:
        data, context = validation
    if learner.context_shape is not None and context is None and not isinstance(data, DataLoader):
        raise ValueError("this module needs a context, so validation must be (rows, context)")
    return Rows("validation", learner, source_of("validation", learner, data, context, noise))


def _search(tasks: list[Task]) -> FitResult:
    """Descend from the same start in each task, and keep the best on validation."""
    if len(tasks) == 1:
        return descend(tasks[0]).result
    module = tasks[0].learner.module
    start = best_state = copy.deepcopy(module.state_dict())
    runs = []
    try:
        for task in tasks:
            module.load_state_dict(start)
            runs.append(descend(task))
            best = min(runs, key=lambda run: run.score)
            if best is runs[-1]:
                best_state = copy.deepcopy(module.state_dict())
    finally:
        if runs:
            module.load_state_dict(best_state)
    return best.result
