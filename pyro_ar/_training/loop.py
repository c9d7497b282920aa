"""The one training loop: shuffle, step, validate, keep the best, stop. It knows no model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._scan.adam import Adam
from .settings import Settings

WARM_UP = 20  # steps, by which Adam has seen the size of the gradients
AVERAGE = 100  # steps that the moving average spans, which removes most of their noise
CUTS = 2  # how often a plateau lowers the learning rate before the end
CUT = 0.3  # and by what
PROGRESS = 1e-4  # nats a row, below which an epoch is part of a plateau


class Weight(NamedTuple):
    """A tensor to train, and to keep as it was in the best epoch."""

    tensor: Tensor  # Without gradients, as for a running statistic, it is only kept
    l1: float = 0.0  # The loss gains l1 |w| + l2 w**2 / 2
    l2: float = 0.0
    step_sizes: Tensor | None = None  # the share of each step that its entries take
    parts: Tensor | None = None  # the entry of the held-out score that judges each of its entries


class Loss(NamedTuple):
    """That of one batch."""

    objective: Tensor  # (), to descend on
    total: float  # the weighted sum of its rows' losses, for the record
    weight: float
    rows: float


class Score(NamedTuple):
    """Means (P,) over the held-out rows, for each part of the model, on the CPU."""

    losses: Tensor
    robust: Tensor  # with the losses of outliers compressed; epochs are compared by this


class TrainingProblem(Protocol):
    """What the loop is handed."""

    weights: list[Weight]
    rows_in_an_epoch: int
    slack: float  # nats by which a part's later weights may trail its best, and still be kept

    def batches(self) -> Iterable[Any]:
        """One epoch, shuffled."""

    def training_loss(self, batch: Any) -> Loss: ...

    def held_out_loss(self) -> Score | None:
        """None if no rows are held out. The latest weights are then the best."""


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


def descend(problem: TrainingProblem, settings: Settings) -> Run:
    """Adam, scored and kept through a moving average of its weights.

    However this ends, even by an exception, the tensors are left with the best weights so far.
    """
    optimizer = AveragedAdam(problem.weights, settings.beta2)
    best = Checkpoint(problem.weights, problem.slack)
    train_nll: list[float] = []
    waited = cuts = 0
    bar = tqdm(total=settings.epochs, desc="fit", unit="epoch", disable=not settings.progress)
    try:
        for epoch in range(settings.epochs):
            total = weight = rows = 0.0
            for batch in problem.batches():
                with torch.enable_grad():
                    loss = problem.training_loss(batch)
                    require_finite(loss.total, "training", epoch)
                    loss.objective.backward()
                done = (epoch + min(rows / problem.rows_in_an_epoch, 1)) / settings.epochs
                warming = (optimizer.steps + 1) / WARM_UP  # since Adam's first steps are full-sized
                cooling = 2 * (1 - done)  # before the epochs run out
                optimizer.step(settings.lr * min(warming, CUT**cuts, cooling))
                total += loss.total
                weight += loss.weight
                rows += loss.rows
            train_nll.append(total / weight)

            before = best.score
            with optimizer.averaged(), torch.no_grad():
                best.update(problem.held_out_loss(), epoch)
            bar.set_postfix(nll=f"{(best.history or train_nll)[-1]:.4f}", refresh=False)
            bar.update()

            waited = 0 if best.score < before - PROGRESS else waited + 1
            if waited >= settings.patience:
                if cuts == CUTS:
                    break
                waited = 0
                cuts += 1
                best.restore()
                optimizer.forget_average()
    finally:
        bar.close()
        best.restore()
        optimizer.zero_grad()
    return Run(FitResult(train_nll, best.history, best.epoch, settings.l1), best.score)


class AveragedAdam:
    """Adam on each trainable tensor, with a moving average of its values."""

    def __init__(self, weights: Sequence[Weight], beta2: float) -> None:
        trained = [weight for weight in weights if weight.tensor.requires_grad]
        self.tensors = [weight.tensor for weight in trained]
        self.adams = [Adam(w.tensor, w.l1, w.l2, w.step_sizes, beta2) for w in trained]
        self.averages = [adam.average for adam in self.adams]
        self.steps = 0
        self.zero_grad()

    def step(self, lr: float) -> None:
        self.steps += 1
        # Early on, average over the latest tenth of the steps, so as not to lag behind.
        averaging = max(1 / AVERAGE, 9 / (8 + self.steps))
        for adam in self.adams:
            adam.step(lr, averaging)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Let the tensors hold their averages for a while."""
        current = snapshot(self.tensors)
        assign(self.tensors, self.averages)
        yield
        assign(self.tensors, current)

    def forget_average(self) -> None:
        assign(self.averages, self.tensors)

    def zero_grad(self) -> None:
        for tensor in self.tensors:
            tensor.grad = None


class Checkpoint:
    """Keeps the values with the best held-out score.

    Where the score has parts, each part's weights keep their own best epoch. A noisy column
    overfits long before a look-up or a tight relation has been learned.
    """

    def __init__(self, weights: Sequence[Weight], slack: float) -> None:
        whole = torch.zeros((), dtype=torch.long, device="cpu")
        self.tensors = [weight.tensor for weight in weights]
        self.parts = [whole if weight.parts is None else weight.parts for weight in weights]
        self.has_parts = any(weight.parts is not None for weight in weights)
        self.slack = slack
        self.kept = snapshot(self.tensors)
        self.scores = torch.full((1,), math.inf, dtype=torch.float64, device="cpu")
        self.losses = self.scores
        self.history: list[float] = []  # each epoch's loss; with parts, that of the kept weights
        self.epoch = 0  # the last from which any weights were kept

    @property
    def score(self) -> float:
        """The best so far."""
        return float(self.scores.sum())

    def update(self, score: Score | None, epoch: int) -> None:
        """Keep whatever is better now."""
        if score is None:
            self.scores = torch.full_like(self.scores, -epoch)
            self.kept = snapshot(self.tensors)
            self.epoch = epoch
            return
        require_finite(float(score.losses.sum()), "validation", epoch)
        better = score.robust < self.scores + self.slack
        self.scores = score.robust.minimum(self.scores)
        self.losses = score.losses.where(better, self.losses) if self.has_parts else score.losses
        self.history.append(float(self.losses.sum()))
        if better.any():
            self.epoch = epoch
            triples = zip(self.tensors, self.kept, self.parts, strict=True)
            self.kept = [now.where(better.to(now.device)[at], old) for now, old, at in triples]

    def restore(self) -> None:
        assign(self.tensors, self.kept)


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
