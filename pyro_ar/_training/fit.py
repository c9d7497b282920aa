"""``fit``: it reads and splits the data, starts the module, and hands each run to the loop."""

import copy
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .._chunks import chunk_size
from .._models.module import DensityModule, Sample, fit_units, internals, models_in
from .._models.objective import Batch, ColumnwiseObjective, Objective, in_groups, together
from .._models.series import SeriesModule
from .._progress import shows_progress
from .._tensors import thinned
from .._variables import Noise
from .encoders import EncoderFormat, EncoderLikelihood, EncoderObjective
from .likelihood import Likelihood, Task, Validator
from .loop import FitResult, Run, descend
from .process_group import ProcessGroup
from .rare import draw_rates
from .reading import RowReader
from .robust import RobustLoss
from .rows import Rows
from .sequences import SequenceReader
from .settings import Settings, candidates
from .sources import RowFormat

CALIBRATED = 1024  # held-out rows, which know a coverage to 1%

Reader = RowReader | SequenceReader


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
        weights: (N,), where a weight of 2 counts twice a weight of 1; or (N, D), with 0 for a cell
            that an experiment set, which then informs the later cells but is not scored itself.
            They are relative, but for whole numbers in a table of counts, whose rows are distinct
            patterns of discrete cells.
        validation: A fraction to hold out, rows, ``(rows, context)``, a ``DataLoader``, or None
            to run every epoch. Each of an orderless NADE's ``members`` holds out another fraction.
        epochs: The most passes over the data. By default 500, or as many as make 100,000 steps. For
            an orderless NADE 3,000, or 20,000 steps. With ``shared=False`` few rows are repeated
            to about 2,048 an epoch, and the default makes 300 steps for 1,000 rows, up to 2,500.
        batch_size: The default is a loader's own, or about sqrt(N), from 32 to 1,024. For an
            orderless NADE it is 128, or 256 from 10,000 rows; with ``shared=False`` it is about
            5 sqrt(N), from 160, or 256 with holes, to 512.
        lr: Adam's peak learning rate. The default is 0.01, but for a NADE or an RNADE at most
            0.1 / sqrt(D), tripled up to 0.015 for sigmoid units. It is at most 0.003 for a shared
            orderless NADE and with an encoder. With ``shared=False`` it falls as the rows grow.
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
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"fit needs a pyro_ar module, such as NADEModule, found {type(module).__name__}"
        )
    group = ProcessGroup(module)
    if isinstance(module, DensityModule):
        own = internals(module)
        objective = own.objective()
        parts = [internals(part).objective() for part in own.parts]
        context_shape = (module.context_features,) if module.context_features else None
        form = RowFormat(own.schema, objective.like, context_shape)
        folds = objective.members
    else:
        objective = EncoderObjective(module)
        parts = [objective]
        form = EncoderFormat(module, data, context)
        folds = 1  # since an encoder would pass on the rows that a member holds out
    if not _is_trainable(module):
        raise ValueError("the module has no parameter to fit: all are frozen")
    noise = Noise(int(group.first(noise.next_seed())))
    reader: Reader = (
        SequenceReader(module, form, parts[0])
        if isinstance(module, SeriesModule)
        else RowReader(form, noise)
    )

    rows = reader.read("data", data, context, weights)
    rows, valid, sample = _split(reader, rows, validation, folds, noise)
    _require_shared(reader, rows, valid, sample, group)
    if parts[0].favours_rare_groups:
        rows.rates = draw_rates(rows, sample.x)
    options["progress"] = options.get("progress") and group.rank == 0
    for part in parts:
        part.has_holes |= rows.has_holes
    plans = [candidates(options, p.defaults(rows.count), rows.count, bool(valid)) for p in parts]

    results: list[FitResult] = []
    for part, plan in zip(parts, plans, strict=True):
        if results and options.get("l1") is not None:  # the first member chooses for all
            plan = [plan[0]._replace(l1=results[0].l1)]
        _start(part.module, reader, sample, group)
        if _is_trainable(part.module):
            task = _made_robust(Task(part, rows, valid, group, noise), reader, sample)
            needs_completions = part.skips_holes and rows.has_holes and not skip_holes
            results.append((_in_two_stages if needs_completions else _best_run)(task, plan))
            if not needs_completions:  # or the known cells are no fair sample to check against
                _calibrate(task)
    if parts[0].module is module:
        return results[0]
    train_nll = Validator(objective).evaluate(rows, group).losses.tolist()
    validation_nll = Validator(objective).evaluate(valid, group).losses.tolist() if valid else []
    return FitResult(train_nll, validation_nll, 0, results[0].l1, tuple(results))


def _split(
    reader: Reader, rows: Rows, validation: Any, folds: int, noise: Noise
) -> tuple[Rows, Rows | None, Sample]:
    """The training rows and any held-out ones, both checked, and a sample to start from."""
    if validation is None:
        return rows, None, reader.check(rows, None, held_out=False)
    if not isinstance(validation, numbers.Real):
        valid = reader.read("validation", *_with_context(reader, validation))
        return rows, valid, reader.check(rows, valid, held_out=False)
    fraction = float(validation)
    if not 0 < fraction < 1:
        raise ValueError(
            f"a validation fraction must be between 0 and 1, found {validation}; None holds "
            "nothing out"
        )
    if folds > 1:  # every row trains some member, so all of them set the start
        sample = reader.check(rows, None, held_out=True)
        return *rows.split(fraction, noise, folds), sample
    rows, valid = rows.split(fraction, noise)
    return rows, valid, reader.check(rows, valid, held_out=True)


def _with_context(reader: Reader, validation: Any) -> tuple[Any, Any]:
    needs_context = reader.form.context_shape is not None
    is_pair = isinstance(validation, tuple) and len(validation) == 2
    if is_pair and (needs_context or isinstance(reader, RowReader)):  # or else, two sequences
        return validation
    if needs_context and not isinstance(validation, DataLoader):
        raise ValueError(
            f"this module needs a context, so validation must be ({reader.noun}, context)"
        )
    return validation, None


def _require_shared(
    reader: Reader, rows: Rows, valid: Rows | None, sample: Sample, group: ProcessGroup
) -> None:
    """Several processes must hold the same data, and enough for each to take a share."""
    if group.size == 1:
        return
    if rows.index is None or (valid is not None and valid.index is None):
        raise ValueError("several processes cannot share an iterable dataset or a custom sampler")
    checksum = float(sample.x.cpu().double().nansum()) + rows.mean_weight
    if not (group.agree(rows.count) and group.agree(checksum)):
        raise ValueError("every process must pass the same data to fit, which shards it itself")
    if len(rows.index) < group.size:
        raise ValueError(
            f"too few {reader.noun} to fit: found {len(rows.index)} for {group.size} processes"
        )


def _start(module: nn.Module, reader: Reader, sample: Sample, group: ProcessGroup) -> None:
    """Give all ranks one start, from the data wherever a model is untouched."""
    untouched = [model for model in models_in(module) if group.first(internals(model).is_fresh())]
    group.share(module)
    for model in untouched:
        reader.initialize(model, module, sample)


def _made_robust(task: Task, reader: Reader, sample: Sample) -> Task:
    """Only a scaled cell can be an outlier, and a column's own network compresses its residual."""
    schema = task.train.form.schema
    if isinstance(task.objective, ColumnwiseObjective) or not schema.any_scaled:
        return task
    batch = reader.typical_batch(sample)
    losses = Validator(task.objective).losses(batch, Noise(0))
    log_scales = fit_units(sample.x, schema.variables).scale.log()
    return task._replace(robust_loss=RobustLoss.above(losses, batch.cells, log_scales))


def _in_two_stages(task: Task, plan: list[Settings]) -> FitResult:
    """One step of Monte Carlo EM: fit the known cells, and then rows that this first fit completes.

    The known cells alone teach a cell's distribution given all the others, if those decide what is
    missing. The completed rows then correct the distributions given fewer cells, in half the
    epochs. A flexible model that completed its own rows at every step would drift wherever most
    cells are missing.
    """
    first = _best_run(task, plan)
    completing = functools.partial(_completed, copy.deepcopy(task.objective), task.train.form)
    train = task.train.changed(functools.partial(completing, Noise(task.noise.next_seed())))
    valid = task.valid and task.valid.changed(lambda batches: completing(Noise(0), batches))
    settings = plan[0]._replace(l1=first.l1, epochs=math.ceil(plan[0].epochs / 2))
    second = _best_run(task._replace(train=train, valid=valid), [settings])
    return FitResult(
        train_nll=first.train_nll + second.train_nll,
        validation_nll=first.validation_nll + second.validation_nll,
        best_epoch=len(first.train_nll) + second.best_epoch,
        l1=first.l1,
    )


@torch.no_grad()
def _completed(
    objective: Objective, form: RowFormat, noise: Noise, batches: Iterator[Batch]
) -> Iterator[Batch]:
    for group in in_groups(batches, chunk_size(objective.members * form.width)):
        rows = objective.completion(together(group), noise)
        for batch, x in zip(group, rows.split([len(own.cells) for own in group]), strict=True):
            yield batch._replace(cells=dataclasses.replace(batch.cells, known=x))


def _best_run(task: Task, plan: list[Settings]) -> FitResult:
    """Descend from the same start with each of the settings, and keep the best on validation."""
    module = task.objective.module
    problem = Likelihood if isinstance(module, DensityModule) else EncoderLikelihood
    if len(plan) == 1:
        return descend(problem(task, plan[0]), plan[0]).result
    start = best_state = copy.deepcopy(module.state_dict())
    runs: list[Run] = []
    try:
        for settings in plan:
            module.load_state_dict(start)
            runs.append(descend(problem(task, settings), settings))
            best = min(runs, key=lambda run: run.score)
            if best is runs[-1]:
                best_state = copy.deepcopy(module.state_dict())
    finally:
        if runs:
            module.load_state_dict(best_state)
    return best.result


def _calibrate(task: Task) -> None:
    """Every rank takes the same held-out rows, and so keeps the same weights."""
    objective, valid = task.objective, task.valid
    if isinstance(objective, ColumnwiseObjective) and valid and valid.index is not None:
        ((raw, index),) = valid.read([thinned(valid.index, CALIBRATED)])
        objective.calibrate(valid.batch(raw, index), task.noise)


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
