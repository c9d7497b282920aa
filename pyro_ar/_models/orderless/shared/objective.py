"""How the shared network is trained: the loss of Uria, Murray and Larochelle (2014)."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from ...._chunks import chunk_size
from ...._evidence import Cells
from ...._variables import Noise
from ...objective import Batch, Defaults, Marginal
from ..distribution import chain_of
from ..holes import Filled, fill_regions
from ..masks import prefix_masks
from ..network import Dropout
from ..objective import (
    MAX_EPOCHS,
    Counted,
    OrderlessObjective,
    dropping,
    held_out_copies,
)
from .chain import SharedChain

FEW_ROWS = 15  # for each column, below which dropout helps more than it slows
DROPOUT = 0.1
HARMLESS_L1 = 0.15  # a penalty that leaves even near-exact rules sharp


class SharedObjective(OrderlessObjective):
    """D times the mean loss of the hidden cells.

    Under a random mask, that is an unbiased estimate of the negative log-likelihood averaged over
    all orders.
    """

    passes = 8

    def __init__(
        self,
        module: nn.Module,
        *,
        sources: int,
        members: int,
        dropout: float | None,
        own_order: float,
    ) -> None:
        depth, _, hidden = module.get_parameter("merge_weight").shape[-3:]
        lr = min(0.003, 0.8 / hidden, 0.04 / math.sqrt(sources))
        lr *= min(math.sqrt(2 / depth), 1)  # every layer adds its step to the stream
        super().__init__(module, lr=lr, members=members, dropout=dropout, own_order=own_order)
        self.sources = sources  # columns and context features

    def defaults(self, rows: int) -> Defaults:
        """Noisy columns need a penalty that would blur near-exact rules, so few rows try both."""
        strong = min(12 * self.sources / rows, 3.5)
        return Defaults(
            batch_size=128 if rows < 10_000 else 256,
            lr=self.lr,
            l1=(strong, strong / 6) if strong > HARMLESS_L1 else (strong,),
            max_epochs=MAX_EPOCHS,
            max_steps=20_000,
            patience_steps=min(max(10 * self.sources, 400), 1200),  # more columns, more masks
        )

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        chain = cast(SharedChain, chain_of(self.joint(batch))).rounded()
        cells = batch.cells
        dropout = self.dropout
        if dropout is None and batch.out_of < FEW_ROWS * self.sources:
            dropout = DROPOUT
        shown = prefix_masks(chain.schema, cells.known, self.own_order, noise)
        filled = fill_regions(chain, cells, noise)
        return self._losses(chain, cells, filled, shown, dropping(dropout, noise))

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        """Without dropout, and without favour for the module's order."""
        whole = cast(SharedChain, chain_of(self.joint(batch)))
        count = len(batch.cells)
        rows = torch.arange(count, device=whole.like.device).repeat(held_out_copies(count))
        losses = []
        for part in rows.split(chunk_size(whole.width)):
            chain = whole.select(torch.Size([count]), part)
            cells = batch.cells.select(part)
            shown = prefix_masks(chain.schema, cells.known, 0.0, noise)
            filled = fill_regions(chain, cells, noise)
            losses.append(self._losses(chain, cells, filled, shown, None))
        return torch.cat(losses).unflatten(0, (-1, count)).mean(0)

    def _losses(
        self,
        chain: SharedChain,
        cells: Cells,
        filled: Filled,
        shown: Tensor,
        dropout: Dropout | None,
    ) -> Tensor:
        x = filled.x
        hidden = (~shown).to(x.dtype)
        counted = Counted.of(chain, cells, filled, hidden / hidden.mean(-1, keepdim=True))
        if not cells.complete:
            shown = shown & ~x.isnan()
            x = x.where(~x.isnan(), chain.typical)
        predicted = chain.predict_all(x, shown, dropout)
        log_probs = predicted.member_log_probs(x, training=torch.is_grad_enabled())
        by_member = Counted(*(part.unsqueeze(-2) for part in counted))
        return by_member.losses(log_probs, finite=not chain.schema.any_scaled).sum(-1)
