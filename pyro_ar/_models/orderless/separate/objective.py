"""How the separate networks are trained: every cell from the others, under a group lasso."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from ...._evidence import Cells
from ...._tensors import constant
from ...._variables import Noise
from ...joint import Joint
from ...objective import Batch, ColumnwiseObjective, Defaults, Marginal
from ..distribution import chain_of
from ..holes import Filled, fill_regions
from ..masks import mostly_shown_masks
from ..objective import (
    HELD_OUT_MASKS,
    MAX_EPOCHS,
    OrderlessObjective,
    cell_losses,
    dropping,
    held_out_copies,
)
from .chain import SeparateChain
from .wiring import Wiring

GROUP_LASSO = 0.018  # over the root of the rows, for each row; more shrinks real effects too


class SeparateObjective(OrderlessObjective, ColumnwiseObjective):
    """The loss of every cell, given the other shown cells or, in some steps, the earlier ones.

    A group lasso (Yuan and Lin, 2006) draws each network to read few columns.
    """

    passes = 3  # since each runs every network

    def __init__(
        self,
        module: nn.Module,
        *,
        wiring: Wiring,
        members: int,
        dropout: float | None,
        own_order: float,
    ) -> None:
        super().__init__(module, lr=0.01, members=members, dropout=dropout, own_order=own_order)
        self.wiring = wiring

    def defaults(self, rows: int) -> Defaults:
        """More rows have finer detail to learn, and in a wide row the Gaussian does most of it."""
        steps = min(300 * max(rows / 1000, 1) ** 0.75, 5000)
        return Defaults(
            batch_size=256,
            lr=self.lr,
            l1=(0.0,),
            max_epochs=MAX_EPOCHS,
            max_steps=math.ceil(steps * min(64 / len(self.wiring.read), 1)),
            patience_steps=200,  # since a curve starts on a plateau
            beta2=0.9,  # so that the small gradients that sharpen a good answer get full steps
            least_rows_in_an_epoch=2048,  # each under a new mask, so validation takes little time
        )

    def log_prior(self, rows: float) -> Tensor:
        """The group lasso. The Gaussian's hints are in a last group, which is not penalised."""
        weight = self.module.get_parameter("input_weight")
        squares = torch.linalg.vecdot(weight, weight)  # (M, D, W)
        groups = constant(self.wiring.groups, weight).expand_as(squares)
        shape = *squares.shape[:-1], self.wiring.read.shape[-1] + 1
        totals = squares.new_full(shape, 1e-12).scatter_add(-1, groups, squares)  # a finite slope
        return -GROUP_LASSO * math.sqrt(rows / self.members) * totals[..., :-1].sqrt().sum()

    def columns_of_parameters(self) -> dict[nn.Parameter, Tensor]:
        """After the axis of members comes that of the networks, except in the output layer."""
        device = self.module.get_parameter("output_bias").device
        networks = torch.arange(len(self.wiring.read), device=device)
        outputs = torch.as_tensor(self.wiring.output_columns, device=device)
        of_outputs = {
            "output_weight": outputs[:, None],
            "output_bias": outputs,
            "context_output_weight": outputs,
        }
        return {
            weight: of_outputs.get(name, networks.reshape(-1, *[1] * (weight.dim() - 2)))
            for name, weight in self.module.named_parameters()
        }

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        in_order = bool(noise.uniform(torch.empty((), device="cpu")) < self.own_order)
        chain = _separate_chain(self.joint(batch))
        cells = batch.cells
        filled, shown = self._masked(chain, cells, in_order, noise)
        predict = chain.predict_in_order if in_order else chain.predict_all
        predicted = predict(filled.x, shown, dropping(self.dropout, noise))
        return cell_losses(chain, predicted, cells, filled, torch.ones_like(filled.x)).sum(-1)

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        chain = _separate_chain(self.joint(batch))
        cells = batch.cells
        shares = batch.members
        total = cells.known.new_zeros(len(cells), self.members, len(chain.schema))
        held = total[..., 0] == 0 if shares is None else shares > 0
        own = held.argsort(dim=0, descending=True, stable=True)[: int(held.sum(0).max())]
        copies = held_out_copies(len(cells))
        rows = own.repeat(copies, 1)  # (n, M)
        in_order = noise.uniform(rows[:, 0]) < self.own_order
        for ordered in (True, False):
            for part in rows[in_order == ordered].split(HELD_OUT_MASKS // self.members + 1):
                if len(part):
                    losses = self._own_losses(chain, cells, part, ordered, noise)
                    total.scatter_add_(0, part.unsqueeze(-1).expand_as(losses), losses)
        return total / copies

    def _own_losses(
        self, chain: SeparateChain, cells: Cells, rows: Tensor, in_order: bool, noise: Noise
    ) -> Tensor:
        """Each member's losses (n, M, D) in its own ``rows`` (n, M)."""
        flat = rows.flatten()
        whole = chain.select(cells.known.shape[:1], flat)
        filled, shown = self._masked(whole, cells.select(flat), in_order, noise)
        filled = Filled(*(part.unflatten(0, rows.shape) for part in filled))
        members = chain.by_member(rows)
        predict = members.predict_in_order if in_order else members.predict_all
        predicted = predict(filled.x, shown.unflatten(0, rows.shape))
        every = torch.ones_like(filled.x)
        return cell_losses(members, predicted, cells.select(rows), filled, every).squeeze(-2)

    def _masked(
        self, chain: SeparateChain, cells: Cells, in_order: bool, noise: Noise
    ) -> tuple[Filled, Tensor]:
        """The rows, with any holes drawn, and the cells (N, D) to show."""
        every = torch.ones_like(cells.known, dtype=torch.bool)
        shown = every if in_order else mostly_shown_masks(cells.known, noise)
        filled = fill_regions(chain, cells, noise)
        return filled, shown & ~filled.x.isnan()


def _separate_chain(joint: Joint) -> SeparateChain:
    return cast(SeparateChain, chain_of(joint)).rounded()
