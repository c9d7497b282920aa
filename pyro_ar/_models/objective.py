"""What a module tells ``fit`` about its own training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._evidence import Cells
from .._variables import Noise
from .base import joint_of
from .joint import Joint

Marginal = Callable[[Joint, Cells], Tensor]  # the log-probability (N,) of what is known of N rows


class Batch(NamedTuple):
    """Some checked rows, ready for a module."""

    cells: Cells  # (n, D)
    context: Any = None  # (n, ...), or the ``Windows`` in which the steps of sequences lie
    weight: Tensor | None = None  # (n,), relative to the mean over all the rows
    rows: Tensor | None = None  # (n,), in the source, unless that is a stream
    members: Tensor | None = None  # (n, M), how each row's weight is divided among the members
    out_of: int = 0  # how many rows it was taken from
    prepared: Any = None  # whatever its objective has worked out ahead


def in_groups(batches: Iterable[Batch], rows: int) -> Iterator[list[Batch]]:
    """Runs of batches with about so many rows in all. One with ranges or sets stays alone."""
    group: list[Batch] = []
    for batch in batches:
        if group and (batch.cells.regions or group[0].cells.regions):
            yield group
            group = []
        group.append(batch)
        if sum(len(own.cells) for own in group) >= rows:
            yield group
            group = []
    if group:
        yield group


def together(group: Sequence[Batch]) -> Batch:
    """The cells and contexts of such a group, as one batch."""
    if len(group) == 1:
        return group[0]
    fields = zip(*((own.cells.known, own.cells.weights, own.context) for own in group), strict=True)
    known, weights, context = (None if parts[0] is None else torch.cat(parts) for parts in fields)
    assert known is not None
    return Batch(Cells(known, weights=weights), context)


class Defaults(NamedTuple):
    """The settings that suit a model, where the user gives none."""

    batch_size: int
    lr: float
    l1: tuple[float, ...]  # to choose from; the first serves without validation
    max_epochs: int = 500
    max_steps: int = 100_000
    patience_steps: int = 150
    beta2: float = 0.999  # how slowly Adam forgets the size of earlier gradients
    least_rows_in_an_epoch: int = 1  # fewer are repeated


class Objective:
    """Maximum likelihood, and the defaults that suit it. A model may bring a loss of its own."""

    members = 1  # networks that learn side by side, each with its own held-out rows
    favours_rare_groups = False  # whether their rows are drawn more often, and count for less
    has_holes = False  # whether the training rows do, once ``fit`` has read them
    skips_holes = False  # whether its losses leave holes out, rather than integrate them out

    def __init__(self, module: nn.Module, *, lr: float = 0.01, l1: float = 1.0) -> None:
        self.module = module
        self.outer = module  # what is called with a context: the module, or an encoder around it
        self.lr = lr
        self.l1 = l1

    @property
    def like(self) -> Tensor:
        """A tensor with the dtype and the device that rows should have."""
        return next(self.module.parameters())

    def defaults(self, rows: int) -> Defaults:
        """Those for so many training rows. A batch has about their square root."""
        batch_size = min(max(2 ** round(math.log2(rows) / 2), 32), 1024)
        return Defaults(batch_size, self.lr, (self.l1,))

    def joint(self, batch: Batch) -> Joint:
        """The distribution of a batch, without the checks that its rows have passed already."""
        joint = joint_of(self.outer(batch.context))
        return Joint(joint.chains, joint.batch_shape, validate=False)

    def prepared(self, batches: Iterable[Batch], noise: Noise, held_out: bool) -> Iterator[Batch]:
        """The same batches, which may now carry what their losses need and no weight bears on.

        That is cheaper for several at once, and a held-out one can keep it from epoch to epoch.
        """
        return iter(batches)

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        """The training loss (n,) of each row, or (n, M) by member.

        ``marginal`` integrates out whatever is unknown, and applies any weights by cell.
        """
        return -marginal(self.joint(batch), batch.cells)

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        """The loss by which epochs are compared. ``noise`` is the same in each of them."""
        return self.losses(batch, marginal, noise)

    def completion(self, batch: Batch, noise: Noise) -> Tensor:
        """The rows (n, D), with a draw in each hole that the losses would skip."""
        return batch.cells.known

    def log_prior(self, rows: float) -> Tensor | float:
        """A term that is added to the total log-likelihood of so many rows, over all members."""
        return 0.0

    def step_sizes(self, rows: float) -> dict[nn.Parameter, Tensor]:
        """For parameters that must move slowly, the share of each step that their entries take."""
        return {}

    def penalised(self) -> list[nn.Parameter]:
        """The parameters that ``l1`` and ``weight_decay`` apply to."""
        return [p for name, p in self.module.named_parameters() if name.endswith("weight")]


class ColumnwiseObjective(Objective, ABC):
    """That of a model with a network for each column.

    Its held-out losses are (n, M, D), so that each column can keep its own best epoch. A member
    need not score a row of which it has no share.
    """

    @abstractmethod
    def columns_of_parameters(self) -> dict[nn.Parameter, Tensor]:
        """The column that each entry of each parameter serves."""

    @abstractmethod
    def calibrate(self, held_out: Batch, noise: Noise) -> None:
        """Adjust the weights once they are fitted, from some held-out ones."""
