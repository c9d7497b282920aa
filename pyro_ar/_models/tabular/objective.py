"""The loss of a table's orderless network."""

import functools
from typing import cast

import torch
from torch import Tensor

from ..._evidence import Cells
from ..._variables import Noise
from ..joint import Joint
from ..objective import Marginal
from ..orderless.distribution import chain_of
from ..orderless.holes import fill
from ..orderless.objective import OrderlessObjective, drop, masks, muted
from .chain import TableChain

NEXT = 0.5  # the share of the loss on the next cell, in a row that is shown in the own order
WIDE = 256  # hidden units, below which a network takes longer steps
PASSES = 4  # in which a row's holes are drawn
HELD_OUT_MASKS = 768  # which few held-out rows make up by having several each
MAX_REPEATS = 16
L1 = 8.0  # the penalty, if there were as many columns as rows
WORK = 140_000  # steps times columns, where a step also costs as much as ten columns by itself


class TableObjective(OrderlessObjective):
    """The orderless loss, with holes neither shown nor scored unless it ``fills_holes``.

    That takes one pass a row, and is unbiased if the holes do not depend on the values. Filling
    them with the model's own draws takes several, and is unbiased if they depend on known ones.
    """

    max_epochs = 1000

    def __init__(self, usual: OrderlessObjective, fills_holes: bool) -> None:
        hidden = len(usual.module.get_parameter("hidden_bias"))
        super().__init__(
            usual.module,
            lr=usual.lr * min(max(WIDE / hidden, 1), 4),
            sources=usual.sources,
            dropout=usual.dropout,
            own_order=usual.own_order,
        )
        self.patience_steps = min(max(12 * self.sources, 60), 150)
        self.max_steps = min(max(WORK // (self.sources + 10), 3000), 5000)
        self.fills_holes = fills_holes

    def l1(self, rows: int) -> float:
        return min(L1 * self.sources / rows, 4.0)

    def batch_size(self, rows: int) -> int:
        return 128 if rows < 4000 else 256

    def losses(self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise) -> Tensor:
        if _is_special(cells):
            return super().losses(joint, cells, marginal, noise)
        return self._losses(joint, cells.known, noise, training=True)

    def held_out_losses(
        self, joint: Joint, cells: Cells, marginal: Marginal, noise: Noise
    ) -> Tensor:
        if _is_special(cells):
            return super().held_out_losses(joint, cells, marginal, noise)
        repeats = min(max(HELD_OUT_MASKS // len(cells), 1), MAX_REPEATS)
        losses = self._losses(joint, cells.known.repeat(repeats, 1), noise, training=False)
        return losses.view(repeats, -1).mean(0)

    def _losses(self, joint: Joint, x: Tensor, noise: Noise, training: bool) -> Tensor:
        chain = cast(TableChain, chain_of(joint))
        size = x.shape[-1]
        shown = masks(chain, x, 0.0, noise)
        count = shown.sum(-1, keepdim=True)
        rank = torch.as_tensor(chain.schema.rank, device=x.device)
        in_order = noise.uniform(x[:, :1]) < self.own_order
        shown = (rank < count).where(in_order, _fuller(shown, x, noise))
        shares = (~shown).to(x.dtype) / (~shown).sum(-1, keepdim=True)
        dropout = None
        if training:
            shares = shares.lerp((rank == count).to(x.dtype), NEXT * in_order.to(x.dtype))
            dropout = functools.partial(drop, self.dropout, noise)
        if self.fills_holes:
            x = fill(chain, Cells(x), shown, PASSES, noise).x
        known = ~x.isnan()
        log_probs = chain.rough_log_probs(x.where(known, chain.typical), shown & known, dropout)
        scored = muted(log_probs.where(known & ~shown, 0), chain.scale.log())
        return -size * (shares * scored).sum(-1)


def _fuller(shown: Tensor, x: Tensor, noise: Noise) -> Tensor:
    """Holes hide cells too, so as many rows as have any also show what another row does."""
    more = shown | shown.roll(1, 0)
    chosen = noise.uniform(x[:, :1]) < x.isnan().any(-1).float().mean()
    return more.where(chosen & ~more.all(-1, keepdim=True), shown)


def _is_special(cells: Cells) -> bool:
    """Whether there are ranges, sets or weights by cell, as only a user's own ``fit`` brings."""
    return bool(cells.regions) or cells.power is not None
