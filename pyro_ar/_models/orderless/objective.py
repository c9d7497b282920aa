"""The orderless loss: show a random set of a row's cells, and score many cells in one pass."""

import functools
import math
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from ..._evidence import Cells
from ..._variables import Noise
from ..objective import Batch, Objective
from .chain import OrderlessChain
from .distribution import chain_of
from .holes import Filled, fill_holes, fill_regions
from .network import Dropout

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

    @property
    def like(self) -> Tensor:
        return self.module.get_buffer("scale")

    def completion(self, batch: Batch, noise: Noise) -> Tensor:
        chain = chain_of(self.joint(batch)).rounded()
        x = fill_regions(chain, batch.cells, noise).x
        return fill_holes(chain, x, self.passes, noise).where(~batch.cells.restricted(), math.nan)


class Counted(NamedTuple):
    """How each cell's log-probability enters the loss."""

    weights: Tensor
    fixed: Tensor  # the part of its loss that no weight of the network moves

    @classmethod
    def of(cls, chain: OrderlessChain, cells: Cells, filled: Filled, weights: Tensor) -> "Counted":
        """For N rows, with ``weights`` (N, D) that average 1 over the masks.

        The log of a column's scale counts once under any mask, so that a row's loss does not swing
        with the units.
        """
        counted = weights.new_ones(()) if cells.complete else (~filled.x.isnan()).to(weights.dtype)
        if cells.weights is not None:
            counted = counted * cells.weights.where(~cells.known.isnan(), 1)
        weights = weights * counted
        fixed = filled.log_probs
        if chain.schema.any_scaled:
            fixed = fixed + (counted - weights) * chain.scale.log()
        if cells.regions:
            fixed = fixed.where(cells.possible().unsqueeze(-1), math.inf)
        return cls(weights, fixed)

    def losses(self, log_probs: Tensor, finite: bool = False) -> Tensor:
        """Unless all are ``finite``, the log-probability of a cell of weight 0 may not be."""
        if not finite:
            log_probs = log_probs.where(self.weights > 0, 0)
        return self.fixed.addcmul(self.weights, log_probs, value=-1)


def dropping(share: float | None, noise: Noise) -> Dropout | None:
    return functools.partial(drop, share, noise) if share else None


def drop(share: float, noise: Noise, units: Tensor) -> Tensor:
    kept = (noise.uniform(units) + (1 - share)).floor_().div_(1 - share)
    return units * kept.to(units.dtype)


def held_out_copies(rows: int) -> int:
    """How many masks each of so many held-out rows gets."""
    return min(max(round(HELD_OUT_MASKS / rows), 1), MAX_MASKS)
