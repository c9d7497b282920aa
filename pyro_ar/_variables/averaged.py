"""Mixtures of conditionals."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .._tensors import log_sum, pick, widened
from .conditional import Condition, Conditional, pooled
from .noise import Uniforms
from .quantised import Quantised
from .region import Region
from .units import Units
from .variable import Variable


class Averaged(Conditional):
    """A mixture of K ``parts``, with ``log_weights`` that sum to 1.

    In both, the parts run along ``dim``, which is negative. The result's batch lacks it.
    """

    def __init__(self, parts: Conditional, log_weights: Tensor, dim: int = -1) -> None:
        self.parts = parts
        self.log_weights = log_weights
        self.dim = dim

    @property
    def like(self) -> Tensor:
        return torch.broadcast_tensors(self.parts.like, self.log_weights)[0].select(self.dim, 0)

    def log_prob(self, x: Tensor) -> Tensor:
        return self._mix(self.parts.log_prob(self._for_each_part(x)))

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        own = self.parts.log_mass_between(self._for_each_part(low), self._for_each_part(high))
        return self._mix(own)

    def moments(self) -> tuple[Tensor, Tensor]:
        by_part = torch.broadcast_tensors(self.log_weights.exp(), *self.parts.moments())
        return pooled(*(own.movedim(self.dim, 0) for own in by_part))

    def ends(self) -> tuple[Tensor, Tensor] | None:
        if (ends := self.parts.ends()) is None:
            return None
        low, high = ends
        absent = self.log_weights.isneginf()
        lowest = low.where(~absent, math.inf).amin(self.dim)
        return lowest, high.where(~absent, -math.inf).amax(self.dim)

    def search(self, reaches: Condition, like: Tensor, tries: int) -> Tensor:
        return self.parts.search(reaches, like, tries // self.log_weights.shape[self.dim])

    def _for_each_part(self, x: Tensor) -> Tensor:
        return x.unsqueeze(max(self.dim, -1 - x.dim()))

    def _mix(self, log_probs: Tensor) -> Tensor:
        return log_sum(self.log_weights + log_probs, [self.dim])


class Stacked(Conditional):
    """K conditionals (...) of any classes as one batch (..., K). Arguments are (..., 1)."""

    def __init__(self, members: Sequence[Conditional]) -> None:
        self.members = members

    @property
    def like(self) -> Tensor:
        return _stack(member.like for member in self.members)

    def log_prob(self, x: Tensor) -> Tensor:
        return _stack(member.log_prob(x.squeeze(-1)) for member in self.members)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        bounds = low.squeeze(-1), high.squeeze(-1)
        return _stack(member.log_mass_between(*bounds) for member in self.members)

    def moments(self) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(member.moments() for member in self.members), strict=True)
        return _stack(means), _stack(variances)

    def ends(self) -> tuple[Tensor, Tensor] | None:
        known = [ends for member in self.members if (ends := member.ends()) is not None]
        if len(known) < len(self.members):
            return None
        lows, highs = zip(*known, strict=True)
        return _stack(lows), _stack(highs)


def _stack(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(torch.broadcast_tensors(*tensors), -1)


class MemberMean(Averaged):
    """The plain mean of the conditionals that M members' ``outputs`` (..., M, O) stand for."""

    def __init__(self, variable: Variable, outputs: Tensor, units: Units) -> None:
        self.variable = variable
        self.outputs = outputs
        self.units = units
        equal = outputs.new_zeros(outputs.shape[-2]).log_softmax(0)
        super().__init__(variable.conditional(outputs, units.unsqueeze(-1)), equal)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        """Pick a member, and draw from it with what is left of the uniform that picked it."""
        log_weights = self.log_weights
        if region is not None:
            log_weights = self.parts.log_mass(region.unsqueeze()).nan_to_num()
        choice = uniforms.choice.unsqueeze(-1)
        member = pick(log_weights, uniforms.choice).unsqueeze(-1)
        shares = widened(log_weights).softmax(-1).expand(*member.shape[:-1], -1)
        left = (shares.cumsum(-1) - choice).gather(-1, member) / shares.gather(-1, member)
        rest = Uniforms((1 - left[..., 0]).clamp(0, 1 - 2**-24), uniforms.place)
        outputs = self.outputs[(None,) * (member.dim() + 1 - self.outputs.dim())]
        own = outputs.take_along_dim(member.unsqueeze(-1), -2).squeeze(-2)
        return self.variable.conditional(own, self.units).draw(rest, region)


def mean_of_members(variable: Variable, outputs: Tensor, units: Units) -> Conditional:
    """The conditionals (...) of one or more members' ``outputs`` (..., M, O)."""
    if isinstance(variable, Quantised):
        return variable.mean_of_members(outputs, units)
    if outputs.shape[-2] == 1:
        return variable.conditional(outputs.squeeze(-2), units)
    return MemberMean(variable, outputs, units)
