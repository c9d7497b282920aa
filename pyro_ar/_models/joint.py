"""Any distribution of this library, as the other packages see it: a uniform mixture of chains."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks as checks
from .._chunks import chunk_size
from .._scan import runtime
from .._tensors import constant, log_mean, responsibility
from .._variables import Conditional, Noise, Schema
from .._variables.averaged import Averaged, Stacked
from .chain import Chain, TensorMap

MIN_CHUNK = 128  # rows, since each chunk pays for a pass over the weights


class Joint(NamedTuple):
    """One chain, or an ensemble's several."""

    chains: tuple[Chain, ...]
    batch_shape: torch.Size
    validate: bool  # whether to check values and weights

    @property
    def schema(self) -> Schema:
        return self.chains[0].schema

    @property
    def like(self) -> Tensor:
        """Any parameter, for its dtype and device."""
        return self.chains[0].like

    def shape_with(self, x: Tensor) -> torch.Size:
        """The batch shape together with that of rows (..., D)."""
        return checks.broadcast("the value and the distribution", x.shape[:-1], self.batch_shape)

    def map(self, function: TensorMap) -> "Joint":
        """A copy with ``function`` applied to every tensor."""
        chains = tuple(chain.map(function) for chain in self.chains)
        return Joint(chains, self.batch_shape, self.validate)

    def checked(self, x: Tensor) -> Tensor:
        """Rows (..., D) in the dtype of the parameters."""
        x = x.to(self.like.dtype)
        if self.validate:
            self.schema.check("value", x)
        return x

    def refuse_nan(self) -> None:
        """A NaN weight shows in ``log_prob`` by itself, but sampling and inference must ask."""
        for chain in self.chains if self.validate else ():
            chain.refuse_nan()

    def log_prob(self, x: Tensor) -> Tensor:
        """The log-density (...) of complete rows (..., D)."""
        return self.by_chunks(Joint._log_prob, x)

    def log_conditionals(self, x: Tensor) -> Tensor:
        """Each cell's share (..., D) of ``log_prob``."""
        return self.by_chunks(Joint._log_conditionals, x)

    def sample(self, sample_shape: torch.Size, noise: Noise) -> Tensor:
        """Rows (*sample_shape, *batch_shape, D), by ancestral sampling."""
        self.refuse_nan()
        shape = (*sample_shape, *self.batch_shape, len(self.schema))
        with torch.no_grad():
            blank = self.like.new_full((), math.nan).expand(shape)
            x = self.by_chunks(functools.partial(Joint._complete, noise=noise), blank)
            return x.detach()  # tracing ignores no_grad

    def conditional(self, x: Tensor, column: int) -> Conditional:
        """One column's distribution given the earlier cells of complete rows (..., D)."""
        rows = [chain.conditionals(x) for chain in self.chains]
        if len(rows) == 1:
            return rows[0][column]
        earlier = constant(self.schema.rank < self.schema.rank[column], x)
        shape = self.shape_with(x)
        seen = [row.log_prob(x).where(earlier, 0).sum(-1).expand(shape) for row in rows]
        members = Stacked([row[column] for row in rows])
        return Averaged(members, torch.stack(seen, -1).log_softmax(-1))

    def _log_prob(self, x: Tensor) -> Tensor:
        x = self.checked(x)
        shape = self.shape_with(x)
        totals = [chain.log_conditionals(x).sum(-1) for chain in self.chains]
        totals = [total if total.shape == shape else total.expand(shape) for total in totals]
        return totals[0] if len(totals) == 1 else log_mean(torch.stack(totals))

    def _log_conditionals(self, x: Tensor) -> Tensor:
        x = self.checked(x)
        shape = self.shape_with(x)
        terms = [chain.log_conditionals(x).expand(*shape, -1) for chain in self.chains]
        return terms[0] if len(terms) == 1 else _attribute(torch.stack(terms))

    def _complete(self, blank: Tensor, noise: Noise) -> Tensor:
        x = self.chains[0].complete(blank, noise)
        if len(self.chains) > 1:
            picked = (noise.uniform(blank[..., :1]) * len(self.chains)).long()
            # Every member draws every row: a split by member could be neither traced nor batched.
            for k, chain in enumerate(self.chains[1:], 1):
                x = chain.complete(blank, noise).where(picked == k, x)
        return x

    def by_chunks(self, function: Callable[["Joint", Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply a function to pieces of the batch, cut along its longest dimension."""
        shape = self.shape_with(x)
        if runtime.is_transformed() or (rows := shape.numel()) <= MIN_CHUNK:
            return function(self, x)
        limit = max(min(map(rows_in_a_chunk, self.chains)), MIN_CHUNK)
        if rows <= limit:
            return function(self, x)
        dim = shape.index(max(shape))
        length = max(limit * shape[dim] // rows, 1)
        firsts = range(0, shape[dim], length)

        @functools.cache
        def pieces(tensor: Tensor, event_dim: int) -> tuple[Tensor, ...]:
            own = dim - len(shape) - event_dim
            if tensor.dim() < -own or tensor.shape[own] == 1:
                return (tensor,) * len(firsts)
            return tensor.split(length, own)

        def result(k: int) -> Tensor:
            chains = self.map(lambda tensor, event_dim: pieces(tensor, event_dim)[k]).chains
            size = min(length, shape[dim] - firsts[k])
            part = Joint(chains, torch.Size((*shape[:dim], size, *shape[dim + 1 :])), self.validate)
            return Joint.by_chunks(part, function, pieces(x, 1)[k])

        first = result(0)
        if first.requires_grad or not runtime.is_plain(first):
            return torch.cat([first, *map(result, range(1, len(firsts)))], dim)
        # Small results that outlive each chunk's large arrays would keep the heap from shrinking.
        whole = first.new_empty(*shape, *first.shape[len(shape) :])
        for k, place in enumerate(whole.split(length, dim)):
            place.copy_(result(k) if k else first)
        return whole


def rows_in_a_chunk(chain: Chain, extra: int = 0) -> int:
    """How many rows to score at once, if each takes ``extra`` numbers besides the model's own."""
    return chunk_size(chain.width + extra, chain.cost)


def _attribute(terms: Tensor) -> Tensor:
    """The members' terms (M, ..., D), each by its responsibility, shifted to sum to the mixture."""
    totals = terms.sum(-1, keepdim=True)
    share = responsibility(totals)
    shares = (share * terms.where(share > 0, 0)).sum(0)
    choice = (log_mean(totals) - shares.sum(-1, keepdim=True)).nan_to_num()
    return shares + choice / terms.shape[-1]
