"""What a module tells ``fit`` about its own training."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from .._evidence import Cells
from .._variables import Noise
from .joint import Joint

Marginal = Callable[[Joint, Cells], Tensor]  # the log-probability (N,) of what is known of N rows


class Objective:
    """Maximum likelihood, and the defaults that suit it. A model may bring a loss of its own."""

    max_epochs = 500
    max_steps = 100_000
    patience_steps = 150
    beta2 = 0.999  # how slowly Adam forgets the size of earlier gradients
    least_rows_in_an_epoch = 1  # fewer are repeated
    members = 1  # networks that learn side by side, each with its own held-out rows
    skips_holes = False  # whether it may take holes to be missing completely at random

    def __init__(self, module: nn.Module, *, lr: float = 0.01, l1: float = 1.0) -> None:
        self.module = module
        self.lr = lr
        self._l1 = l1

    def l1(self, rows: int) -> float | Sequence[float]:
        """The default penalty for so many rows. Of several, the first serves without validation."""
        return self._l1

    def expect(self, rows: int) -> None:
        """Hear how many training rows there are, before the first step."""

    def steps(self, rows: int) -> int:
        """The most steps that so many training rows get by default."""
        return self.max_steps

    def batch_size(self, rows: int) -> int:
        """The default for so many training rows: about their square root."""
        return min(max(2 ** round(math.log2(rows) / 2), 32), 1024)

    def losses(self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise) -> Tensor:
        """The training loss (N,) of each row, or (N, M) by member, under the module's distribution.

        ``marginal`` integrates out whatever is unknown, and applies any weights by cell.
        """
        return -marginal(joint, cells)

    def held_out_losses(
        self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise
    ) -> Tensor:
        """The loss (N,) by which epochs are compared. ``noise`` is the same in each of them."""
        return self.losses(joint, cells, marginal, noise)

    def columns_of_parameters(self) -> dict[nn.Parameter, Tensor]:
        """For each parameter whose entries each serve one column alone, those columns."""
        return {}

    def held_out_by_column(
        self, joint: Joint, cells: Cells, shares: Tensor | None, noise: Noise
    ) -> Tensor:
        """Where all are such: the held-out losses (N, M, D).

        A member need not score a row of which its share (N, M) is 0.
        """
        raise NotImplementedError

    def completion(self, joint: Joint, cells: Cells, noise: Noise) -> Tensor:
        """Where all are such: the rows (N, D), with a draw in each hole."""
        raise NotImplementedError

    def log_prior(self) -> Tensor | float:
        """A term that is added to the total log-likelihood."""
        return 0.0

    def add_penalty_gradients(self, rows: float) -> None:
        """Add the gradient of any further penalty to that of a mean over all the members' rows."""

    def step_sizes(self) -> dict[nn.Parameter, Tensor]:
        """For parameters that must move slowly, the share of each step that their entries take."""
        return {}

    def penalised(self) -> list[nn.Parameter]:
        """The parameters that ``l1`` and ``weight_decay`` apply to."""
        return [p for name, p in self.module.named_parameters() if name.endswith("weight")]
