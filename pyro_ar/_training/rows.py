"""The training rows or the held-out ones: their weights, their split and their batches."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .. import _checks as checks
from .. import _weights
from .._chunks import chunk_size
from .._evidence import Cells, Evidence, cells_of
from .._models.inputs import checked_rows
from .._models.objective import Batch
from .._tensors import thinned
from .._variables import Noise
from .process_group import ProcessGroup
from .sources import Raw, RowFormat, Source

COPIES = 4  # of a chunk that exist at once while it is cast and checked

Change = Callable[[Iterator[Batch]], Iterator[Batch]]


class Rows:
    """Some rows of a source. One of weight 0 is left out."""

    def __init__(self, name: str, form: RowFormat, source: Source, weights: Any = None) -> None:
        self.name = name
        self.form = form
        self.source = source
        self.weights: Tensor | None = None  # (N,) or (N, D), for all of the source
        self.shares: Tensor | None = None  # (N, M), of each row's weight that each member has
        self.rates: Tensor | None = None  # (N,), how often an epoch draws each row, if not once
        self.index = source.index
        if weights is not None:
            if self.index is None:
                raise ValueError(
                    "weights cannot follow the rows of a DataLoader with an iterable dataset or a "
                    "custom sampler"
                )
            given = _weights.checked(weights, source.length, form.schema)
            self.index = self.index[_weights.by_row(given)[self.index] > 0]
            some = thinned(self.index, form.sample_size)
            self.weights = _weights.as_counts(given, some, self._patterns)
        self.count = 0 if self.index is None else len(self.index)  # validation counts a stream
        self.has_holes = False  # unknown cells without a range or a set
        self.has_regions = False
        self.change: Change = iter

    @functools.cached_property
    def mean_weight(self) -> float:
        if self.index is None or (self.weights is None and self.shares is None):
            return 1.0
        return float(self.row_weights(self.index).mean())

    @property
    def effective_count(self) -> float:
        """The N that divides penalties. Weights count as repeats."""
        return self.count * self.mean_weight

    def row_weights(self, index: Tensor) -> Tensor:
        """The weights (n,) of some rows, as far as these rows hold them."""
        whole = self._whole_weights(index)
        return whole if self.shares is None else whole * self.shares[index].mean(-1)

    def split(self, fraction: float, noise: Noise, members: int = 1) -> tuple[Self, Self]:
        """A random split into training and validation rows, with another fold for each member.

        A row of weight w counts as w rows, which are dealt out by systematic sampling.
        """
        if self.index is None:
            raise ValueError(
                "a fraction cannot be held out of a DataLoader with an iterable dataset or a "
                "custom sampler; pass validation rows, another DataLoader, or validation=None"
            )
        if self.count < 2:
            raise ValueError(f"too few rows to fit: found {self.count}, expected at least 2")
        held = min(max(round(fraction * self.count), 1), self.count - 1)
        shuffled = self.index[noise.permutation(self.count)]
        if members == 1 and self.weights is None:
            return self._subset(shuffled[held:]), self._subset(shuffled[:held])
        copies = self._whole_weights(shuffled).round().clamp(min=1)[:, None]
        offsets = torch.arange(self.count, 0, -1, device="cpu")[:, None] - 0.5
        edges = offsets + copies * held * torch.arange(members + 1, device="cpu")
        held_out = copies.new_zeros(self.source.length, members)
        held_out[shuffled] = (edges / self.count).floor().diff() / copies
        return self._shared(1 - held_out), self._shared(held_out)

    def changed(self, change: Change) -> Self:
        """The same rows, with a function applied to the batches of each pass."""
        new = copy.copy(self)
        new.change = change
        return new

    def shuffled(
        self, size: int, repeats: int, group: ProcessGroup, noise: Noise
    ) -> Iterator[Batch]:
        """This rank's share of each batch of an epoch. ``noise`` is the same on every rank."""
        if self.index is None:
            return (batch for _ in range(repeats) for batch in self._batches(None, group))
        # Equal sizes, since Adam would take a full step on a last batch of one row.
        count = self.count * repeats
        steps = max(min(math.ceil(count / size), count // group.size), 1)
        order = torch.cat([self._drawn(noise) for _ in range(repeats)])
        batches = self._batches(order.tensor_split(steps), group)
        return batches if self.rates is None else map(self._discounted, batches)

    def in_order(self, group: ProcessGroup) -> Iterator[Batch]:
        """This rank's share of each chunk."""
        return self._batches(self.chunks(), group)

    def chunks(self) -> Sequence[Tensor] | None:
        """The index, in parts of bounded memory."""
        if self.index is None:
            return None
        return self.index.split(chunk_size(COPIES * self.form.width)) if self.count else []

    def read(self, parts: Sequence[Tensor] | None) -> Iterator[tuple[Raw, Tensor | None]]:
        """Each batch as the user holds it, with its part of the index."""
        for number, raw in enumerate(self.source.read(parts)):
            yield raw, None if parts is None else parts[number]

    def checked_cells(self, raw: Raw) -> Tensor:
        """The known cells (n, D) of some rows, if the module can take them."""
        known = raw.data.known if isinstance(raw.data, Evidence) else raw.data
        return checked_rows(self.name, known, self.form.schema, self.form.like)

    def batch(self, raw: Raw, index: Tensor | None) -> Batch:
        """Rows that have been checked, ready for the module."""
        like = self.form.like
        if isinstance(raw.data, Evidence):
            with torch.no_grad():
                cells = cells_of(self.name, raw.data, self.form.schema, like)
        else:
            cells = Cells(checks.array(self.name, raw.data).detach().to(like))
        weight = members = None
        if index is not None and (self.weights is not None or self.shares is not None):
            weight = (self.row_weights(index) / self.mean_weight).to(like.dtype).to(like.device)
        if index is not None and self.shares is not None and self.shares.shape[-1] > 1:
            members = self.shares[index] / self.shares[index].sum(-1, keepdim=True)
            members = members.to(like.dtype).to(like.device)
        if index is not None and self.weights is not None and self.weights.dim() == 2:
            by_cell = self.weights[index] / self._whole_weights(index)[:, None]
            by_cell = by_cell.to(like.dtype).to(like.device)
            cells.weights = by_cell.where(~cells.known.isnan() | cells.restricted(), 1)
        return Batch(cells, self.form.contexts(raw.context), weight, index, members, self.count)

    def _drawn(self, noise: Noise) -> Tensor:
        """As many rows as there are, in a random order, by systematic sampling at any rates."""
        assert self.index is not None
        shuffled = self.index[noise.permutation(self.count)]
        if self.rates is None:
            return shuffled
        return shuffled[systematic(self.rates[shuffled])][noise.permutation(self.count)]

    def _discounted(self, batch: Batch) -> Batch:
        """With each row's weight divided by its rate."""
        assert self.rates is not None
        discount = self.rates[batch.rows].reciprocal().to(batch.cells.known)
        return batch._replace(weight=discount if batch.weight is None else discount * batch.weight)

    def _whole_weights(self, index: Tensor) -> Tensor:
        """Weights by cell are relative to their row's highest."""
        if self.weights is None:
            return torch.ones(len(index), dtype=torch.float64, device="cpu")
        return _weights.by_row(self.weights[index])

    def _patterns(self, index: Tensor) -> Tensor:
        """All that is given (n, P) of some rows: their cells, ranges, sets and contexts."""
        (raw,) = self.source.read([index])
        x = self.checked_cells(raw)
        parts = [x, self.form.checked_contexts(self.name, raw.context, x)]
        if isinstance(raw.data, Evidence):
            masks = [own for own in raw.data.allowed.values() if own.dim() > 1]
            parts += [raw.data.low, raw.data.high, *masks]
        given = [part.detach().cpu().double() for part in parts if part is not None]
        return torch.cat([part.reshape(len(x), -1) for part in given], -1)

    def _shared(self, shares: Tensor) -> Self:
        """The rows of which some member has a share."""
        assert self.index is not None
        part = self._subset(self.index[shares[self.index].any(-1)])
        part.shares = shares
        return part

    def _batches(self, parts: Sequence[Tensor] | None, group: ProcessGroup) -> Iterator[Batch]:
        if parts is not None:
            parts = [part[group.rank :: group.size] for part in parts if len(part) > group.rank]
        return self.change(self.batch(raw, index) for raw, index in self.read(parts))

    def _subset(self, index: Tensor) -> Self:
        part = copy.copy(self)
        part.index = index.sort().values
        part.count = len(index)
        part.__dict__.pop("mean_weight", None)
        return part


def systematic(weights: Tensor) -> Tensor:
    """As many places (n,) as there are weights (n,), each repeated in proportion to its weight."""
    total = weights.double().cumsum(0)
    levels = (torch.arange(len(total), device="cpu") + 0.5).double() / len(total)
    return torch.searchsorted(total, levels * total[-1])
