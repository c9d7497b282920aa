"""MCMC moves that leave the posterior as it is, and let copies of one particle part ways."""

import math

import torch
from torch import Tensor

from .._layout import take
from .._models.base import Autoregressive


class Chains:
    """P chains for each of R rows, over the cells that are ``solved`` but not ``known``."""

    def __init__(self, d: Autoregressive, x: Tensor, solved: Tensor, known: Tensor) -> None:
        self.d, self.layout, self.x, self.solved = d, d._layout, x, solved
        unknown = solved & ~known
        self.unknowns = unknown.sum(-1)  # (R,)
        number = take(take(unknown, self.layout.order).cumsum(-1), self.layout.rank) - 1
        self.number = number.where(unknown, -len(self.layout) - 1).to(
            x.dtype
        )  # of each unknown, in order
        self.terms = d._log_conditionals(x).where(solved, 0)

    def redraw_block(self) -> None:
        """Propose a run of unknowns from their own conditionals, which cancel in the ratio.

        A run moves strongly coupled cells together, where no one of them could move alone.
        """
        a, b = torch.rand(2, *self.x.shape[:-1], 1, device=self.x.device)
        unknowns = self.unknowns[:, None]
        length = ((unknowns + 1) ** a).floor()  # log-uniform
        first = (b * (unknowns + length - 1)).floor() - length + 1
        block = (self.number >= first) & (self.number < first + length)
        x, score = self.d._sweep(self.x.masked_fill(block, math.nan), 0, len(self.layout))
        terms = take(score(), self.layout.rank).where(self.solved, 0)
        ratio = (terms - self.terms).masked_fill(block, 0).sum(-1)
        self._accept(x, terms, torch.rand_like(ratio).log() < ratio)

    def nudge_cell(self, step: int) -> None:
        """Make a symmetric proposal for one unknown, taking them in turn.

        A finite cell takes any other value, which for a binary one is Gibbs sampling. Any other
        takes a step of the size of the particles' spread.
        """
        count, device = len(self.x), self.x.device
        column = (self.number == (step % self.unknowns)[:, None]).long().argmax(-1)  # (R,)
        row = torch.arange(len(column), device=device)
        tables = self.layout.states, self.layout.first, [v.discrete for v in self.layout]
        states, first, discrete = (
            torch.as_tensor(table, device=device)[column] for table in tables
        )
        old = self.x[:, row, column]
        other = (old - first + 1 + (torch.rand_like(old) * (states - 1)).floor()) % states.clamp(
            min=1
        ) + first
        spread = (
            old.std(0, correction=0) + discrete + 1e-3 * old.abs().mean(0) * (old == old[0]).all(0)
        )
        stride = torch.randn_like(old) * spread * 3 * 0.03 ** torch.rand(count, 1, device=device)
        x = self.x.clone()
        x[:, row, column] = other.where(
            states > 0, old + stride.round().where(discrete, stride)
        ).to(x.dtype)
        terms = self.d._log_conditionals(x).where(self.solved, 0)
        ratio = (terms - self.terms).sum(-1)
        self._accept(x, terms, torch.rand_like(ratio) < ratio.sigmoid())

    def _accept(self, x: Tensor, terms: Tensor, accepted: Tensor) -> None:
        self.x, self.terms = (
            x.where(accepted[..., None], self.x),
            terms.where(accepted[..., None], self.terms),
        )
