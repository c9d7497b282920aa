"""The loss of a table's orderless network."""

import copy
import functools

import torch
from torch import Tensor, nn

from ..._evidence import Cells
from ..._variables import Noise
from ..._variables.quantity import log_probs_of_rows
from ..joint import Joint
from ..objective import Marginal, Objective
from ..orderless.chain import OrderlessChain
from ..orderless.distribution import chain_of
from ..orderless.holes import fill
from ..orderless.objective import OrderlessObjective, masks, training_precision

NEXT = 0.5  # the share of the loss on the next cell, in a row that is shown in the own order
WIDE = 256  # hidden units, below which a network takes longer steps
PASSES = 4  # in which a row's holes are drawn
HELD_OUT_MASKS = 768  # which few held-out rows make up by having several each
MAX_REPEATS = 16


class TableObjective(Objective):
    """The orderless loss, with holes neither shown nor scored unless it ``fills_holes``.

    That takes one pass a row, and is unbiased if the holes do not depend on the values. Filling
    them with the model's own draws takes several, and is unbiased if they depend on known ones.
    """

    max_epochs = 1000
    max_steps = 3000
    patience_steps = 100

    def __init__(self, module: nn.Module, usual: OrderlessObjective, fills_holes: bool) -> None:
        narrowness = min(max(WIDE / len(module.get_parameter("hidden_bias")), 1), 4)
        super().__init__(module, lr=usual.lr * narrowness)
        self.usual = usual
        self.fills_holes = fills_holes

    def l1(self, rows: int) -> float:
        return min(3 * (self.usual.sources / rows) ** 0.75, 4.0)

    def batch_size(self, rows: int) -> int:
        return 128 if rows < 4000 else 256

    def losses(self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise) -> Tensor:
        if _is_special(cells):
            return self.usual.losses(joint, cells, marginal, noise)
        return self._losses(chain_of(joint), cells.known, noise, training=True)

    def held_out_losses(
        self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise
    ) -> Tensor:
        if _is_special(cells):
            return self.usual.held_out_losses(joint, cells, marginal, noise)
        repeats = min(max(HELD_OUT_MASKS // len(cells), 1), MAX_REPEATS)
        losses = self._losses(chain_of(joint), cells.known.repeat(repeats, 1), noise, False)
        return losses.view(repeats, -1).mean(0)

    def _losses(self, chain: OrderlessChain, x: Tensor, noise: Noise, training: bool) -> Tensor:
        chain = copy.copy(chain)
        chain.precision = training_precision(chain)
        size = x.shape[-1]
        shown = masks(chain, x, 0.0, noise)
        count = shown.sum(-1, keepdim=True)
        rank = torch.as_tensor(chain.schema.rank, device=x.device)
        in_order = noise.uniform(x[:, :1]) < self.usual.own_order
        shown = (rank < count).where(in_order, shown)
        shares = (~shown).to(x.dtype) / (size - count)
        dropout = None
        if training:
            shares = shares.lerp((rank == count).to(x.dtype), NEXT * in_order.to(x.dtype))
            dropout = functools.partial(self._drop, noise)
        if self.fills_holes:
            x = fill(chain, Cells(x), shown, PASSES, noise).x
        known = ~x.isnan()
        x = x.where(known, chain.typical)
        log_probs = log_probs_of_rows(chain.predict(x, shown & known, dropout), x)
        scored = known & ~shown
        losses = -size * (shares * log_probs.where(scored, 0)).sum(-1)
        if not training:
            return losses
        # ``fit`` mutes rows with a wild loss, and a large share must not make a row look wild. So
        # the value counts each cell once, at its column's mean where it is shown.
        usual = log_probs.where(scored, torch.nan).nanmean(0).nan_to_num()
        plain = -log_probs.where(scored, usual).where(known, 0).sum(-1)
        return losses + (plain - losses).detach()

    def _drop(self, noise: Noise, units: Tensor) -> Tensor:
        share = self.usual.dropout
        return units * (noise.uniform(units) >= share) / (1 - share)


def _is_special(cells: Cells) -> bool:
    """Whether there are ranges, sets or weights by cell, as only a user's own ``fit`` brings."""
    return bool(cells.regions) or cells.power is not None
