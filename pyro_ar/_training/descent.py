"""One run of minibatch descent on one model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._inference.marginal import log_marginal
from .._models.module import AutoregressiveModule, DensityModule
from .rows import Batch, Rows
from .team import Team, seeded

PARTICLES = 32  # for a row with missing cells, unless its completions are few enough to list:
EXACT_IN_TRAINING, EXACT_IN_VALIDATION = 64, 512
WARM_UP, AVERAGE = 20, 100  # steps
CUTS, CUT = 2, 0.3  # how often, and by what, a plateau lowers the learning rate before the end
PROGRESS = 1e-4  # nats a row, below which an epoch is part of a plateau


@dataclass(frozen=True)
class Settings:
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    l1: float
    patience: int
    progress: bool


@dataclass(frozen=True)
class FitResult:
    """What ``fit`` did. Losses are in nats a row, in the user's units, without the penalty.

    Attributes:
        train_nll: The mean loss over the minibatches of each epoch.
        validation_nll: The held-out loss after each epoch; empty with ``validation=None``.
        best_epoch: The index, in those lists, of the epoch whose weights the module now has.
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


class _Loss(nn.Module):
    """The summed negative log-likelihood of a batch."""

    def __init__(self, module: DensityModule, has_missing: bool) -> None:
        super().__init__()
        self.module, self.has_missing = module, has_missing

    def forward(self, x: Tensor, context: Tensor | None) -> Tensor:
        d = self.module(context)
        d._validate_args = False  # the survey has checked every row
        if self.has_missing:
            states = EXACT_IN_TRAINING if torch.is_grad_enabled() else EXACT_IN_VALIDATION
            return -log_marginal(d, x, PARTICLES, states)[0].sum()
        return -d.log_prob(x).sum()


def mean_nll(module: DensityModule, rows: Rows, team: Team) -> float:
    """The mean loss, with a fixed seed where missing cells make it an estimate."""
    loss, total, count = _Loss(module, rows.has_missing), 0.0, 0
    with torch.no_grad(), seeded(0, module._like):
        for batch in rows.batches(None, team):
            total, count = total + float(loss(*batch)), count + len(batch[0])
    total, rows_seen = team.total(total, count)
    return total / rows_seen


def descend(
    module: AutoregressiveModule, train: Rows, valid: Rows | None, settings: Settings, team: Team
) -> FitResult:
    """Adam, scored and kept through a moving average of its weights.

    However this ends, even by an exception, the module is left with the best weights so far.
    """
    parameters = [p for p in module.parameters() if p.requires_grad]
    stepper = _Stepper(module, parameters, train, settings, team)
    best, best_epoch, best_score = [p.detach().clone() for p in parameters], 0, math.inf
    train_nll: list[float] = []
    validation_nll: list[float] = []
    waited, cuts = 0, 0
    hidden = not settings.progress or team.rank > 0
    try:
        with tqdm(total=settings.epochs, desc="fit", unit="epoch", disable=hidden) as bar:
            for epoch in range(settings.epochs):
                train_nll.append(stepper.epoch(epoch, CUT**cuts))
                if valid is not None:
                    stepper.swap()
                    validation_nll.append(
                        _finite(mean_nll(module, valid, team), "validation", epoch)
                    )
                    stepper.swap()
                score = validation_nll[-1] if validation_nll else -epoch
                waited = 0 if score < best_score - PROGRESS else waited + 1
                if score < best_score:
                    best, best_epoch, best_score = (
                        [a.clone() for a in stepper.average],
                        epoch,
                        score,
                    )
                bar.set_postfix(nll=f"{(validation_nll or train_nll)[-1]:.4f}", refresh=False)
                bar.update()
                if waited >= settings.patience:
                    if cuts == CUTS:
                        break
                    waited, cuts = 0, cuts + 1
                    stepper.restart(best)
    finally:
        _assign(parameters, best)
        stepper.optimizer.zero_grad()
    return FitResult(train_nll, validation_nll, best_epoch, settings.l1)


class _Stepper:
    """The optimiser and the moving average."""

    def __init__(
        self,
        module: AutoregressiveModule,
        parameters: list[nn.Parameter],
        rows: Rows,
        settings: Settings,
        team: Team,
    ) -> None:
        self.module, self.parameters, self.rows = module, parameters, rows
        self.settings, self.team = settings, team
        self.loss = team.parallel(_Loss(module, rows.has_missing))
        self.weights = [p for p in module._weights() if p.requires_grad]
        penalised = set(self.weights)
        groups: list[dict[str, Any]] = [
            {"params": self.weights, "weight_decay": settings.weight_decay / rows.count},
            {"params": [p for p in parameters if p not in penalised]},
        ]
        self.optimizer = torch.optim.Adam(groups, lr=settings.lr, fused=True)
        self.average = [p.detach().clone() for p in parameters]
        self.steps = 0

    def epoch(self, epoch: int, rate: float) -> float:
        """Pass once over the rows at this share of the learning rate, and return the mean loss."""
        total, seen, team = 0.0, 0.0, self.team
        for batch in self.rows.batches(self.settings.batch_size, team):
            done = (epoch + min(seen / self.rows.count, 1)) / self.settings.epochs
            self.steps += 1
            # Warm up, since Adam's first steps are full-sized; cool down before the epochs run out.
            share = min(self.steps / WARM_UP, rate, 2 * (1 - done))
            nll, rows = self._step(batch, self.settings.lr * share, epoch)
            total, seen = total + nll, seen + rows
        if not seen:
            raise ValueError("the DataLoader ran dry; it must yield its rows again for each epoch")
        return total / seen

    def _step(self, batch: Batch, lr: float, epoch: int) -> tuple[float, float]:
        self.optimizer.zero_grad()
        with torch.enable_grad():
            nll = self.loss(*batch)
            total, rows = self.team.total(nll.item(), len(batch[0]))
            _finite(total, "training", epoch)
            (nll * (self.team.size / rows) - self.module._log_prior() / self.rows.count).backward()
        with torch.no_grad():
            for weight in self.weights if self.settings.l1 else ():
                if weight.grad is not None:
                    weight.grad.add_(weight.sign(), alpha=self.settings.l1 / self.rows.count)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
            # Early on, average over the latest tenth of the steps, so as not to lag behind.
            for average, parameter in zip(self.average, self.parameters, strict=True):
                average.lerp_(parameter, max(1 / AVERAGE, 9 / (8 + self.steps)))
        return total, rows

    def swap(self) -> None:
        """Exchange the module's weights with their average."""
        current = [p.detach().clone() for p in self.parameters]
        _assign(self.parameters, self.average)
        self.average = current

    def restart(self, weights: list[Tensor]) -> None:
        _assign(self.parameters, weights)
        _assign(self.average, weights)


def _assign(targets: list[nn.Parameter] | list[Tensor], values: list[Tensor]) -> None:
    with torch.no_grad():
        for target, value in zip(targets, values, strict=True):
            target.copy_(value)


def _finite(loss: float, which: str, epoch: int) -> float:
    if not math.isfinite(loss):
        raise ValueError(
            f"the {which} loss became non-finite ({loss}) in epoch {epoch}, and the module keeps "
            "its last good weights; try a lower lr, and look for extreme values or rows that the "
            "model rules out"
        )
    return loss
