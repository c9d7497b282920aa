"""Conditionals that list their values."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from .._tensors import entry, log_sum, pick, widened
from .conditional import Conditional, pooled
from .noise import Uniforms
from .region import Region


class Finite(Conditional):
    """A distribution over the K whole numbers from ``first`` on."""

    first = 0

    @abstractmethod
    def log_probs(self) -> Tensor:
        """The log-probability (..., K) of each value."""

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        return self.log_mass(Region(*torch.broadcast_tensors(low, high)))

    def log_mass(self, region: Region) -> Tensor:
        return log_sum(self._log_probs_in(region), [-1])

    def moments(self) -> tuple[Tensor, Tensor]:
        probs = self.log_probs().exp()
        values = self._values(probs).expand_as(probs)
        return pooled(probs.movedim(-1, 0), values.movedim(-1, 0), 0.0)

    def icdf(self, q: Tensor) -> Tensor:
        total = widened(self.log_probs()).exp().cumsum(-1)
        target = q.clamp(min=torch.finfo(q.dtype).tiny).unsqueeze(-1) * total[..., -1:]
        return self.first + (total < target).sum(-1).to(self.like.dtype)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        log_probs = self.log_probs() if region is None else self._log_probs_in(region)
        return self.first + pick(log_probs, uniforms.choice).to(self.like.dtype)

    def _log_probs_in(self, region: Region) -> Tensor:
        log_probs = self.log_probs()
        return log_probs.where(region.members(self._values(log_probs)), -math.inf)

    def _values(self, like: Tensor) -> Tensor:
        return self.first + torch.arange(like.shape[-1], dtype=like.dtype, device=like.device)


class Softmax(Finite):
    """The softmax of ``logits`` (..., K)."""

    def __init__(self, logits: Tensor, first: int = 0) -> None:
        self.logits = logits
        self.first = first

    @property
    def like(self) -> Tensor:
        return self.logits[..., 0]

    def log_probs(self) -> Tensor:
        if self.logits.movedim(-1, 0).is_contiguous():  # then that way is several times faster
            return self.logits.movedim(-1, 0).log_softmax(0).movedim(0, -1)
        return self.logits.log_softmax(-1)

    def log_prob(self, x: Tensor) -> Tensor:
        offset = x - self.first if self.first else x
        code = offset.long().clamp(0, self.logits.shape[-1] - 1)
        return entry(self.log_probs(), code).where(code == offset, -math.inf)
