"""How the shared network is trained: the loss of Uria, Murray and Larochelle (2014)."""

import math

import torch
from torch import Tensor, nn

from ...._evidence import Cells
from ...._variables import Noise
from ...objective import Batch, Defaults, Marginal
from ..chain import OrderlessChain
from ..distribution import chain_of
from ..masks import prefix_masks
from ..network import Dropout
from ..objective import (
    HELD_OUT_MASKS,
    MAX_EPOCHS,
    OrderlessObjective,
    cell_losses,
    dropping,
    held_out_copies,
)
from ..stochastic_em import Filled

PASSES_IN_TRAINING = 8  # the most in which a row's holes are drawn one after another
PASSES_HELD_OUT = 32  # more, since that is rarer and decides when to stop
MASKS_OF_A_COMPLETION = 8  # since drawing one costs many passes
FEW_ROWS = 15  # for each column, below which dropout helps more than it slows
DROPOUT = 0.1
HARMLESS_L1 = 0.15  # a penalty that leaves even near-exact rules sharp


class SharedObjective(OrderlessObjective):
    """D times the mean loss of the hidden cells.

    Under a random mask, that is an unbiased estimate of the negative log-likelihood averaged over
    all orders.
    """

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
        chain = chain_of(self.joint(batch)).rounded()
        cells = batch.cells
        dropout = self.dropout
        if dropout is None and batch.out_of < FEW_ROWS * self.sources:
            dropout = DROPOUT
        shown = prefix_masks(chain.schema, cells.known, self.own_order, noise)
        filled = self.completed(chain, cells, shown, PASSES_IN_TRAINING, noise)
        return self._losses(chain, cells, filled, shown, dropping(dropout, noise))

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        """Without dropout or favour, and with all the holes of a row drawn jointly."""
        joint = self.joint(batch)
        cells = batch.cells
        count = len(cells)
        # Completions change from one epoch to the next, and several masks for each calm that noise.
        masks_each = 1 if cells.complete else MASKS_OF_A_COMPLETION
        copies = max(held_out_copies(count) // masks_each, 1)
        losses = []
        rows = torch.arange(count, device=cells.known.device).repeat(copies)
        for part in rows.split(HELD_OUT_MASKS):
            chain = chain_of(joint).select(torch.Size([count]), part)
            losses.append(self._held_out(chain, cells.select(part), masks_each, noise))
        return torch.cat(losses).unflatten(0, (copies, count)).mean(0)

    def _held_out(self, chain: OrderlessChain, cells: Cells, count: int, noise: Noise) -> Tensor:
        filled = self.completed(chain, cells, cells.known.isnan(), PASSES_HELD_OUT, noise)
        masks = [prefix_masks(chain.schema, filled.x, 0.0, noise) for _ in range(count)]
        losses = [self._losses(chain, cells, filled, shown, None) for shown in masks]
        return torch.stack(losses).mean(0)

    def _losses(
        self,
        chain: OrderlessChain,
        cells: Cells,
        filled: Filled,
        shown: Tensor,
        dropout: Dropout | None,
    ) -> Tensor:
        hidden = (~shown).to(filled.x.dtype)
        predicted = chain.predict_all(filled.x, shown & ~filled.x.isnan(), dropout)
        weights = hidden / hidden.mean(-1, keepdim=True)
        return cell_losses(chain, predicted, cells, filled, weights).sum(-1)
