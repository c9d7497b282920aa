"""The orderless loss: show a random set of a row's cells, and score many cells in one pass."""

import functools
import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from ..._evidence import Cells
from ..._variables import Noise
from ..objective import Batch, Objective
from .chain import OrderlessChain
from .distribution import chain_of
from .holes import Filled, fill_holes, fill_regions
from .network import Dropout
from .predicted import Predicted

MAX_EPOCHS = 3000
HELD_OUT_MASKS = 1024  # which few held-out rows make up by having several each
MAX_MASKS = 16  # of one row, beyond which the rows' own noise is the greater


class OrderlessObjective(Objective):
    """A weighted sum of the losses of cells, for each member.

    A hole is neither shown nor scored. A cell with a range or a set is scored as drawn by the
    model, plus the log-probability of that draw, which bounds the loss of what is known.
    """

    skips_holes = True
    passes: ClassVar[int]  # the most in which a row's holes are drawn one after another

    def __init__(
        self, module: nn.Module, *, lr: float, members: int, dropout: float | None, own_order: float
    ) -> None:
        super().__init__(module, lr=lr)
        self.members = members
        self.dropout = dropout
        self.own_order = own_order

    def completion(self, batch: Batch, noise: Noise) -> Tensor:
        chain = chain_of(self.joint(batch)).rounded()
        x = fill_regions(chain, batch.cells, noise).x
        return fill_holes(chain, x, self.passes, noise).where(~batch.cells.restricted(), math.nan)


def dropping(share: float | None, noise: Noise) -> Dropout | None:
    return functools.partial(drop, share, noise) if share else None


def cell_losses(
    chain: OrderlessChain, predicted: Predicted, cells: Cells, filled: Filled, weights: Tensor
) -> Tensor:
    """Each member's loss (..., M, D) in each cell, times its ``weights`` (..., D).

    Those average 1 over the masks. The log of a column's scale counts once under any mask, so that
    a row's loss does not swing with the units.
    """
    x, counted = filled.x, weights.new_ones(())
    if not cells.complete:
        known = ~x.isnan()
        x, counted = x.where(known, chain.typical), known.to(weights.dtype)
    if cells.weights is not None:
        counted = counted * cells.weights.where(~cells.known.isnan(), 1)
    weights = weights * counted
    fixed = filled.log_probs
    log_probs = predicted.member_log_probs(x, training=torch.is_grad_enabled())
    if chain.schema.any_scaled:
        fixed = fixed + (counted - weights) * chain.own_units(chain.columns()).scale.log()
        log_probs = log_probs.where(weights.unsqueeze(-2) > 0, 0)  # a shown cell's may be infinite
    losses = fixed.unsqueeze(-2) - weights.unsqueeze(-2) * log_probs
    return losses.where(cells.possible()[..., None, None], math.inf) if cells.regions else losses


def drop(share: float, noise: Noise, units: Tensor) -> Tensor:
    kept = (noise.uniform(units) + (1 - share)).floor_().div_(1 - share)
    return units * kept.to(units.dtype)


def held_out_copies(rows: int) -> int:
    """How many masks each of so many held-out rows gets."""
    return min(max(round(HELD_OUT_MASKS / rows), 1), MAX_MASKS)
