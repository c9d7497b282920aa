"""A batch of evidence on one model, and what a method of inference returns for some of its rows."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from .._layout import Layout
from .._models.base import Autoregressive

CHUNK_CELLS = 2**21  # numbers in the widest array of one chunk of work


class Query:
    """Evidence flattened to N rows, each with its own distribution."""

    def __init__(self, d: Autoregressive, evidence: Tensor, batch_shape: torch.Size) -> None:
        d._refuse_nan()
        self.d, self.layout, self.batch_shape = d, d._layout, batch_shape
        self.evidence = self._flat(d._settle(evidence))  # (N, D)
        self.known = ~self.evidence.isnan()
        self.relevant = d._relevant(self.known)
        batched = (
            math.prod(t.shape[t.dim() - dim :])
            for t, dim in d._tensors()
            if math.prod(t.shape[: t.dim() - dim]) > 1
        )
        self.width = max(self.layout.outputs, d._working_width) + sum(
            batched
        )  # what one completion costs
        self._typical = self._flat(d._typical.detach())

    def model(self, rows: Tensor) -> Autoregressive:
        """The distributions of these rows."""
        return self.d._select(self.batch_shape, rows)

    def padded(self, rows: Tensor, keep: Tensor) -> Tensor:
        """These rows, with a harmless value in each cell that is not to be kept."""
        return self.evidence[rows].where(keep, self._typical[rows])

    def chunks(self, rows: Tensor, copies: int) -> tuple[Tensor, ...]:
        """Split rows so that ``copies`` completions of each fit in a chunk."""
        return rows.split(max(CHUNK_CELLS // (copies * self.width), 1)) if len(rows) else ()

    def _flat(self, x: Tensor) -> Tensor:
        return x.expand(*self.batch_shape, -1).reshape(-1, len(self.layout))


class Solution(ABC):
    """The posterior of R rows over their ``solved`` cells, on which no other cell bears."""

    rows: Tensor  # (R,)
    solved: Tensor  # (R, D), including the known cells
    log_evidence: Tensor  # (R,) in float64, differentiable
    ess: Tensor | float = math.inf
    evidence_variance: Tensor | float = 0.0  # of log_evidence, where that is an estimate

    @abstractmethod
    def moments(self) -> Tensor:
        """See ``tally``: (R, M), meaningful for the solved cells."""

    @abstractmethod
    def draw(self, count: int) -> Tensor:
        """Posterior draws (count, R, D), meaningful in the solved cells."""


def moment_start(layout: Layout) -> np.ndarray:
    """Where each column's moments begin: a finite column has a probability for each value."""
    return np.cumsum([0, *layout.states.clip(min=1)])


def tally(layout: Layout, x: Tensor, weight: Tensor, owner: Tensor, owners: int) -> Tensor:
    """The weighted moments (owners, M) of rows (..., D): probabilities if finite, else the mean."""
    start, first, states = (
        torch.as_tensor(a, device=x.device)
        for a in (moment_start(layout), layout.first, layout.states)
    )
    size = int(start[-1])
    index = (
        (x.long() + (start[:-1] - first))
        .clamp_(start[:-1], start[1:] - 1)
        .add_(size * owner.unsqueeze(-1))
    )
    weight = weight.unsqueeze(-1).expand_as(x)
    terms = weight if layout.states.all() else weight * x.where((states == 0) & (weight > 0), 1)
    return (
        weight.new_zeros(owners * size)
        .index_add_(0, index.flatten(), terms.flatten())
        .view(owners, size)
    )


def choose(weights: Tensor, uniform: Tensor) -> Tensor:
    """Indices (R, n) at the quantiles ``uniform`` (R, n) of ``weights`` (R, K)."""
    total = weights.cumsum(-1).contiguous()
    target = (uniform * total[:, -1:]).contiguous()
    return torch.searchsorted(total, target, right=True).clamp(max=weights.shape[-1] - 1)
