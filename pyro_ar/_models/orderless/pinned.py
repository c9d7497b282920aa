"""The conditional of a cell that some rows of a batch already know."""

import torch
from torch import Tensor

from ..._variables import Conditional, Region, Uniforms
from ..._variables.conditional import Point


class Pinned(Conditional):
    """All the mass on ``value`` (...), and the conditional ``free`` where that is NaN."""

    def __init__(self, value: Tensor, free: Conditional) -> None:
        self.unknown = value.isnan()
        self.point = Point(value.nan_to_num())
        self.free = free

    @property
    def like(self) -> Tensor:
        return torch.broadcast_tensors(self.free.like, self.point.like)[0]

    def log_prob(self, x: Tensor) -> Tensor:
        return self.free.log_prob(x).where(self.unknown, self.point.log_prob(x))

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        free = self.free.log_mass_between(low, high)
        return free.where(self.unknown, self.point.log_mass_between(low, high))

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.free.moments()
        return mean.where(self.unknown, self.point.value), variance.where(self.unknown, 0)

    def icdf(self, q: Tensor) -> Tensor:
        return self.free.icdf(q).where(self.unknown, self.point.value)

    def ends(self) -> tuple[Tensor, Tensor] | None:
        if (free := self.free.ends()) is None:
            return None
        low, high = (end.where(self.unknown, self.point.value) for end in free)
        return low, high

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        return self.free.draw(uniforms, region).where(self.unknown, self.point.value)
