"""How the separate networks are trained: every cell from the others, under a group lasso."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ...._chunks import chunk_size, reuse_freed_memory
from ...._evidence import Cells
from ...._tensors import constant, mapped, thinned
from ...._variables import Noise
from ...._variables.columnar import ahead, behind
from ...._variables.quantised.batched import quantised_columns
from ...objective import Batch, ColumnwiseObjective, Defaults, Marginal, in_groups, together
from ..distribution import chain_of
from ..holes import Filled, fill_regions
from ..masks import mostly_shown_masks
from ..network import Dropout
from ..objective import MAX_EPOCHS, Counted, OrderlessObjective, dropping, held_out_copies
from ..predicted import Targets
from .calibration import widenings
from .chain import SeparateChain
from .rows import rows_of

GROUP_LASSO = 0.018  # over the root of the rows, for each row; more shrinks real effects too
AMPLE_ROWS = 20_000  # beyond which it grows no more, since a rare group has no more rows to resist
FEWEST_STEPS = 300
MOST_STEPS = 2500


class Examples(NamedTuple):
    """Masked rows, with all that does not depend on the weights worked out.

    Each tensor ends in (m, N), for m members, or 1 if they have the same N rows.
    """

    in_order: bool  # whether a cell is predicted from the earlier shown cells, or from the others
    features: Tensor
    log_odds: Tensor
    targets: Targets
    counted: Counted

    @classmethod
    def of(
        cls, chain: SeparateChain, cells: Cells, filled: Filled, in_order: bool, noise: Noise
    ) -> "Examples":
        known = ~filled.x.isnan()
        x = filled.x.where(known, chain.typical)
        if not in_order:
            shown = known & mostly_shown_masks(x, noise)
        else:
            shown = known[0] if cells.complete else known
        features, log_odds, units, copied = chain.digest(x, shown, in_order)
        targets = Targets.of(chain.schema, x, units, copied, features.dtype)
        counted = Counted.of(chain, cells, filled, torch.ones_like(x))
        counted = mapped(_rows_last, counted)
        return cls(in_order, _rows_last(features), _rows_last(log_odds), targets, counted)

    def dealt_to(self, members: int) -> "Examples":
        """With an equal run of the rows for each member."""
        shape = members, self.features.shape[-1] // members
        return mapped(lambda tensor: tensor.squeeze(-2).unflatten(-1, shape), self)

    def losses(self, chain: SeparateChain, dropout: Dropout | None = None) -> Tensor:
        """Each member's loss (N, M, D) in each cell."""
        features, log_odds = behind(self.features), behind(self.log_odds)
        outputs = chain.outputs(features, log_odds, self.in_order, dropout)
        log_probs = self.targets.log_probs(ahead(outputs), training=torch.is_grad_enabled())
        return behind(self.counted.losses(log_probs))


class SeparateObjective(OrderlessObjective, ColumnwiseObjective):
    """The loss of every cell, given the other shown cells or, in some steps, the earlier ones.

    A group lasso (Yuan and Lin, 2006) draws each network to read few columns.
    """

    passes = 3  # since each runs every network
    favours_rare_groups = True

    def __init__(
        self,
        module: nn.Module,
        *,
        reader: Callable[[], SeparateChain],
        members: int,
        dropout: float | None,
        own_order: float,
    ) -> None:
        super().__init__(module, lr=0.01, members=members, dropout=dropout, own_order=own_order)
        self.reader = reader  # of the chain without a context, for what no weight bears on

    def defaults(self, rows: int) -> Defaults:
        """More rows have finer detail to learn, and in a wide row the Gaussian does most of it.

        Noise is what limits a long descent, so its rate falls with the root of its steps.
        """
        growth = math.sqrt(max(rows / 1000, 1))
        steps = min(FEWEST_STEPS * growth, MOST_STEPS) * min(64 / len(self.reader().schema), 1)
        least = 256 if self.has_holes else 0  # since a row then teaches fewer networks
        return Defaults(
            batch_size=min(max(round(160 * growth), least), 512),
            lr=self.lr * math.sqrt(min(FEWEST_STEPS / steps, 1)),
            l1=(0.0,),
            max_epochs=MAX_EPOCHS,
            max_steps=math.ceil(steps),
            patience_steps=200,  # since a curve starts on a plateau
            beta2=0.9,  # so that the small gradients that sharpen a good answer get full steps
            least_rows_in_an_epoch=2048,  # each under a new mask, so validation takes little time
        )

    def log_prior(self, rows: float) -> Tensor:
        """The group lasso. The Gaussian's hints are in a last group, which is not penalised."""
        wiring = self.reader().wiring
        weight = self.module.get_parameter("input_weight")
        squares = _SquaredNorms.apply(weight)  # (M, D, W)
        groups = constant(wiring.groups, weight).expand_as(squares)
        shape = *squares.shape[:-1], wiring.read.shape[-1] + 1
        totals = squares.new_full(shape, 1e-12).scatter_add(-1, groups, squares)  # a finite slope
        strength = GROUP_LASSO * math.sqrt(min(rows / self.members, AMPLE_ROWS))
        return -strength * totals[..., :-1].sqrt().sum()

    def columns_of_parameters(self) -> dict[nn.Parameter, Tensor]:
        """After the axis of members comes that of the networks, except in the output layer."""
        wiring = self.reader().wiring
        device = self.like.device
        networks = torch.arange(len(wiring.read), device=device)
        outputs = torch.as_tensor(wiring.output_columns, device=device)
        of_outputs = {
            "output_weight": outputs[:, None],
            "output_bias": outputs,
            "context_output_weight": outputs,
        }
        return {
            weight: of_outputs.get(name, networks.reshape(-1, *[1] * (weight.dim() - 2)))
            for name, weight in self.module.named_parameters()
        }

    def prepared(self, batches: Iterable[Batch], noise: Noise, held_out: bool) -> Iterator[Batch]:
        """A cell with a range is drawn by the weights, so its batch has to wait for its step."""
        reuse_freed_memory()
        chain = self.reader().rounded()
        for group in in_groups(batches, 1 if held_out else chunk_size(chain.column_width)):
            cells = group[0].cells
            if cells.regions:
                yield from group
            elif held_out:
                filled = fill_regions(chain, cells, noise)
                yield group[0]._replace(prepared=self._held_out(chain, group[0], filled, noise))
            else:
                yield from self._for_steps(chain, group, noise)

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        chain = self._chain(batch)
        if (examples := batch.prepared) is None:
            filled = fill_regions(chain, batch.cells, noise)
            in_order = bool(self._in_order(1, noise))
            examples = Examples.of(chain, batch.cells, filled, in_order, noise)
        return examples.losses(chain, dropping(self.dropout, noise)).sum(-1)

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        chain = self._chain(batch)
        if (parts := batch.prepared) is None:
            parts = self._held_out(chain, batch, fill_regions(chain, batch.cells, noise), noise)
        total = self.like.new_zeros(len(batch.cells), self.members, len(chain.schema))
        for rows, examples in parts:
            losses = examples.losses(chain.by_member(rows))
            total.scatter_add_(0, rows.unsqueeze(-1).expand_as(losses), losses)
        return total / held_out_copies(len(batch.cells))

    @torch.no_grad()
    def calibrate(self, held_out: Batch, noise: Noise) -> None:
        chain = self._chain(held_out)
        bias = self.module.get_parameter("output_bias")
        if not (bias.requires_grad and len(quantised_columns(chain.schema).columns)):
            return
        x = held_out.cells.known
        held = x.new_ones(len(x), self.members) if held_out.members is None else held_out.members
        if held_out.weight is not None:
            held = held * held_out.weight[:, None]
        rows = thinned(torch.arange(len(x), device=x.device), chunk_size(chain.width))
        bias.add_(widenings(chain.select(x.shape[:1], rows), x[rows], held[rows], noise))

    def _for_steps(self, chain: SeparateChain, batches: list[Batch], noise: Noise) -> list[Batch]:
        """The batches with their examples. Those of one kind are worked out together."""
        kinds = self._in_order(len(batches), noise).tolist()
        for in_order in set(kinds):
            places = [k for k, kind in enumerate(kinds) if kind == in_order]
            cells = together([batches[k] for k in places]).cells
            examples = Examples.of(chain, cells, fill_regions(chain, cells, noise), in_order, noise)
            stops = itertools.accumulate(len(batches[k].cells) for k in places)
            for k, stop in zip(places, stops, strict=True):
                own = rows_of(examples, slice(stop - len(batches[k].cells), stop))
                batches[k] = batches[k]._replace(prepared=own)
        return batches

    def _held_out(
        self, chain: SeparateChain, batch: Batch, filled: Filled, noise: Noise
    ) -> list[tuple[Tensor, Examples]]:
        """In parts, the rows (n, M) that each member has held out, and their examples."""
        count = len(batch.cells)
        held = filled.x.new_ones(count, self.members) if batch.members is None else batch.members
        own = (held > 0).argsort(dim=0, descending=True, stable=True)[
            : int((held > 0).sum(0).max())
        ]
        rows = own.repeat(held_out_copies(count), 1)
        in_order = self._in_order(len(rows), noise).to(rows.device)
        size = chunk_size(max(chain.width, self.members * chain.column_width))
        parts = []
        for ordered in in_order.unique().tolist():
            for part in rows[in_order == ordered].split(size):
                flat = part.T.flatten()
                cells = batch.cells.select(flat)
                drawn = Filled(filled.x[flat], filled.log_probs[flat])
                examples = Examples.of(chain, cells, drawn, ordered, noise)
                parts.append((part, examples.dealt_to(self.members)))
        return parts

    def _in_order(self, count: int, noise: Noise) -> Tensor:
        return noise.uniform(torch.empty(count, device="cpu")) < self.own_order

    def _chain(self, batch: Batch) -> SeparateChain:
        return cast(SeparateChain, chain_of(self.joint(batch))).rounded()


def _rows_last(x: Tensor) -> Tensor:
    """From (N, K) to (K, 1, N)."""
    return x.T.unsqueeze(1).contiguous()


class _SquaredNorms(torch.autograd.Function):
    """Along the last dimension. Autograd's own would make five copies of the largest weight."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.linalg.vector_norm(weight, dim=-1).square()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * (2 * grad).unsqueeze(-1)
