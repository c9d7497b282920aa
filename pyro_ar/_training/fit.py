"""``fit``: its arguments, their defaults, and the loops over members and penalties."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from .. import _checks as checks
from .._models.ensemble import EnsembleModule
from .._models.module import AutoregressiveModule, DensityModule
from .descent import FitResult, Settings, descend, mean_nll
from .rows import Rows
from .team import Team, seeded


def fit(
    module: DensityModule,
    data: Any,
    *,
    context: Any = None,
    validation: Any = 0.1,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    weight_decay: float = 0.0,
    l1: float | Sequence[float] | None = None,
    patience: int | None = None,
    progress: bool = True,
) -> FitResult:
    """Fit a module in place by minibatch maximum likelihood, and leave it with its best weights.

    The loss is the mean negative log-likelihood plus ``(l1 |w| + weight_decay w**2 / 2) / N``,
    summed over the standardised weights but not the biases, for N training rows. An untouched
    module is first initialised from the data; any other continues from its weights. NaN cells are
    integrated out. Ctrl-C leaves the best weights so far. Under ``torchrun``, every process
    passes the same data and takes a share of each batch.

    Args:
        module: Any module of this library. An ensemble's members are fitted one by one.
        data: Rows (N, D) as a tensor or NumPy array, which may be memory-mapped; or a
            ``DataLoader`` of rows or of ``(rows, context)``.
        context: (N, C), if the module takes one.
        validation: A fraction to hold out, rows, ``(rows, context)``, a ``DataLoader``, or None
            to run every epoch.
        epochs: The most passes over the data. The default is 500, or fewer if that would take
            over 100,000 steps.
        batch_size: The default is a loader's own, or about sqrt(N), from 32 to 1,024.
        lr: Adam's peak learning rate. The default is near 0.01, and lower for a wide NADE.
        weight_decay: The L2 penalty.
        l1: The L1 penalty, or several to choose from on the validation rows. The default is 1,
            or 0.3 for an FVSBN.
        patience: Epochs without progress that make a plateau. The first two plateaus lower the
            learning rate and the third stops. The default is about 150 steps, and at least 2.
        progress: Whether to show a progress bar.

    Examples:
        >>> x = torch.randint(2, (300, 1)).expand(300, 4)  # one fair coin, copied four times
        >>> result = ar.fit(ar.NADEModule(4, hidden=16), x, progress=False)
        >>> round(min(result.validation_nll), 1)
        0.7
    """
    if not isinstance(module, DensityModule):
        raise TypeError(
            f"fit needs a pyro_ar module, such as NADEModule, found {type(module).__name__}"
        )
    members: list[Any] = list(module.members) if isinstance(module, EnsembleModule) else [module]
    if not any(p.requires_grad for p in module.parameters()):
        raise ValueError("the module has no parameter to fit: all are frozen")
    team = Team(module._like.device)
    with seeded(team.seed(), module._like):
        train, valid = _split(module, data, context, validation)
        sample = _survey(train, valid, team, held_out=isinstance(validation, numbers.Real))
        if batch_size is None and isinstance(data, DataLoader):
            batch_size = data.batch_size
        options = train.count, epochs, batch_size, lr, weight_decay, l1, patience, progress
        grids = [_settings(member, *options) for member in members]
        if len(grids[0]) > 1 and valid is None:
            raise ValueError("choosing among several values of l1 needs validation rows")
        results: list[FitResult] = []
        for member, grid in zip(members, grids, strict=True):
            if results and len(grid) > 1:  # the first member chooses for all
                grid = [dataclasses.replace(grid[0], l1=results[0].l1)]
            fresh = team.first(member._is_fresh())
            team.share(member)
            if fresh:
                with torch.no_grad():
                    member._initialize(*sample)
            if any(p.requires_grad for p in member.parameters()):
                results.append(_search(member, train, valid, grid, team))
    if not isinstance(module, EnsembleModule):
        return results[0]
    held_out = [] if valid is None else [mean_nll(module, valid, team)]
    return FitResult([mean_nll(module, train, team)], held_out, 0, results[0].l1, tuple(results))


def _split(
    module: DensityModule, data: Any, context: Any, validation: Any
) -> tuple[Rows, Rows | None]:
    rows = Rows("data", module, data, context)
    if validation is None:
        return rows, None
    if isinstance(validation, numbers.Real):
        if not 0 < float(validation) < 1:
            raise ValueError(
                f"a validation fraction must be between 0 and 1, found {validation}; None holds "
                "nothing out"
            )
        return rows.split(float(validation))
    pair = (
        validation if isinstance(validation, tuple) and len(validation) == 2 else (validation, None)
    )
    if module.context_features and pair[1] is None and not isinstance(validation, DataLoader):
        raise ValueError("this module needs a context, so validation must be (rows, context)")
    return rows, Rows("validation", module, *pair)


def _survey(train: Rows, valid: Rows | None, team: Team, held_out: bool) -> tuple[Any, Any, int]:
    """Check every row, and return the arguments of ``_initialize``.

    Rows held out of ``data`` count towards the scales, so that an outlier is tamed in either part.
    """
    x, context = train.survey()
    training = len(x)
    if valid is not None:
        more, more_context = valid.survey()
        if held_out:
            x = torch.cat([x, more])
            context = (
                None
                if context is None or more_context is None
                else torch.cat([context, more_context])
            )
    if train.count + (valid.count if valid and held_out else 0) < 2:
        raise ValueError(f"too few rows to fit: found {train.count}, expected at least 2")
    if x.isnan().all():
        raise ValueError("every cell of data is NaN, so there is nothing to fit")
    if team.size > 1:
        if train.index is None or (valid is not None and valid.index is None):
            raise ValueError(
                "several processes cannot share an iterable dataset or a custom sampler"
            )
        if not (team.agree(train.count) and team.agree(float(x.double().nansum()))):
            raise ValueError("every process must pass the same data to fit, which shards it itself")
        if train.count < team.size:
            raise ValueError(f"too few rows to fit: found {train.count} for {team.size} processes")
    return x, context, training


def _settings(
    module: AutoregressiveModule,
    rows: int,
    epochs: Any,
    batch_size: Any,
    lr: Any,
    weight_decay: Any,
    l1: Any,
    patience: Any,
    progress: bool,
) -> list[Settings]:
    """Check the options and resolve the defaults: one ``Settings`` for each value of ``l1``."""
    if batch_size is None:
        batch_size = min(max(2 ** round(math.log2(rows) / 2), 32), 1024)
    steps = -(-rows // checks.whole("batch_size", batch_size, 1))
    epochs = min(500, -(-100_000 // steps)) if epochs is None else checks.whole("epochs", epochs, 1)
    patience = (
        max(2, -(-150 // steps)) if patience is None else checks.whole("patience", patience, 1)
    )
    lr = module._default_lr() if lr is None else checks.non_negative("lr", lr)
    if lr == 0:
        raise ValueError("lr must be positive, found 0")
    penalties = (
        [module._default_l1] if l1 is None else list(l1) if isinstance(l1, Sequence) else [l1]
    )
    if not penalties:
        raise ValueError("l1 is empty, expected a number or some numbers to choose from")
    weight_decay = checks.non_negative("weight_decay", weight_decay)
    return [
        Settings(
            epochs,
            batch_size,
            lr,
            weight_decay,
            checks.non_negative("l1", penalty),
            patience,
            progress,
        )
        for penalty in penalties
    ]


def _search(
    module: AutoregressiveModule, train: Rows, valid: Rows | None, grid: list[Settings], team: Team
) -> FitResult:
    """Descend from the same start with each of the settings, and keep the best on validation."""
    if len(grid) == 1:
        return descend(module, train, valid, grid[0], team)
    start = best_state = copy.deepcopy(module.state_dict())
    results = []
    try:
        for settings in grid:
            module.load_state_dict(start)
            results.append(descend(module, train, valid, settings, team))
            best = min(results, key=lambda result: min(result.validation_nll))
            if best is results[-1]:
                best_state = copy.deepcopy(module.state_dict())
    finally:
        if results:
            module.load_state_dict(best_state)
    return best
