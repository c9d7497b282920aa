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
    mutes_wild_cells = False  # whether ``losses`` itself does what ``fit`` does for wild rows

    def __init__(self, module: nn.Module, *, lr: float = 0.01, l1: float = 1.0) -> None:
        self.module = module
        self.lr = lr
        self._l1 = l1

    def l1(self, rows: int) -> float | Sequence[float]:
        """The default penalty for so many rows. Of several, the first serves without validation."""
        return self._l1

    def expect(self, rows: int) -> None:
        """Hear how many training rows there are, before the first step."""

    def batch_size(self, rows: int) -> int:
        """The default for so many training rows: about their square root."""
        return min(max(2 ** round(math.log2(rows) / 2), 32), 1024)

    def losses(self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise) -> Tensor:
        """The training loss (N,) of each row, under the distribution that the module returned.

        ``marginal`` integrates out whatever is unknown, and applies any weights by cell.
        """
        return -marginal(joint, cells)

    def held_out_losses(
        self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise
    ) -> Tensor:
        """The loss (N,) by which epochs are compared. ``noise`` is the same in each of them."""
        return self.losses(joint, cells, marginal, noise)

    def log_prior(self) -> Tensor | float:
        """A term that is added to the total log-likelihood."""
        return 0.0

    def step_sizes(self) -> dict[nn.Parameter, Tensor]:
        """For parameters that must move slowly, the share of each step that their entries take."""
        return {}

    def penalised(self) -> list[nn.Parameter]:
        """The parameters that ``l1`` and ``weight_decay`` apply to."""
        return [p for name, p in self.module.named_parameters() if name.endswith("weight")]
