"""The distribution of one cell, given the cells before it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._tensors import log_sum, pick, widened
from .noise import Uniforms
from .region import Region

AT_ONCE = 8192  # evaluations of a conditional that take little longer than the calls for one

Condition = Callable[[Tensor], Tensor]  # of values, with one leading dimension or none


class Conditional(ABC):
    """A batch (...) of scalar distributions, in the user's units. Arguments broadcast with it.

    It may have point masses, a density, or both. A subclass gives its log-probability, the mass of
    a range and its moments. The rest follows from those, and may be overridden for speed.
    """

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """A tensor with the dtype and device of the values, and as many dimensions as the batch."""

    @abstractmethod
    def log_prob(self, x: Tensor) -> Tensor:
        """The log of the point mass at ``x`` where there is one, and otherwise of the density."""

    @abstractmethod
    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        """log P(low <= x <= high). The bounds may be infinite, fractional or crossed."""

    @abstractmethod
    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""

    def log_mass(self, region: Region) -> Tensor:
        """The log-probability of a range or a set."""
        if region.values is None:
            return self.log_mass_between(region.low, region.high)
        return log_sum(self._log_masses_in_set(region.values, region), [-1])

    def cdf(self, x: Tensor) -> Tensor:
        """The probability of a value of at most ``x``."""
        return self.log_mass(Region.below(x)).exp().clamp(max=1)

    def icdf(self, q: Tensor) -> Tensor:
        """The least value whose ``cdf`` reaches ``q``. At 0 and 1, an end of the support."""
        x = self._quantile(q, Region.below(torch.full_like(q, math.inf)))
        if (ends := self.ends()) is None:
            return x
        return x.where(q > 0, ends[0]).where(q < 1, ends[1])

    def ends(self) -> tuple[Tensor, Tensor] | None:
        """The ends of the support, if a tail may be too thin for a search to find them."""
        return None

    def search(self, reaches: Condition, like: Tensor, tries: int) -> Tensor:
        """``least``, which may skip the numbers that this conditional cannot take."""
        return least(reaches, like, tries)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        """Turn noise into a value, within ``region``. If that has no mass, any value may come."""
        if region is None or region.values is None:
            return self._draw_in_range(uniforms, region)
        log_masses = self._log_masses_in_set(region.values, region)
        return region.values[pick(log_masses, uniforms.choice)]

    def _draw_in_range(self, uniforms: Uniforms, region: Region | None) -> Tensor:
        if region is None:
            return self.icdf(uniforms.choice.clamp(min=torch.finfo(uniforms.choice.dtype).tiny))
        return self._quantile(uniforms.choice, region)

    def _log_masses_in_set(self, values: Tensor, region: Region) -> Tensor:
        """The point masses (..., K) of a set's values."""
        points = values.reshape(-1, *[1] * self.like.dim())
        log_masses = self.log_mass_between(points, points).movedim(0, -1)
        return log_masses.where(region.members(values), -math.inf)

    @torch.no_grad()
    def _quantile(self, q: Tensor, region: Region) -> Tensor:
        total = self.log_mass(region)
        target = total + q.clamp(min=torch.finfo(q.dtype).tiny).log()
        like = target.to(widened(self.like).dtype)
        tries = AT_ONCE // max(like.numel(), 1)
        x = self.search(lambda x: self.log_mass_between(region.low, x) >= target, like, tries)
        return x.minimum(region.high).to(self.like.dtype)


class Point(Conditional):
    """All the mass on one value."""

    def __init__(self, value: Tensor) -> None:
        self.value = value

    @property
    def like(self) -> Tensor:
        return self.value

    def log_prob(self, x: Tensor) -> Tensor:
        return self.log_mass_between(x, x)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        inside = (low <= self.value) & (self.value <= high)
        return inside.to(self.value.dtype).log()

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.value, torch.zeros_like(self.value)

    def ends(self) -> tuple[Tensor, Tensor]:
        return self.value, self.value

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        return torch.broadcast_tensors(self.value, uniforms.choice)[0]


class Blend(Conditional):
    """A mixture of M conditionals, with ``log_weights`` (M, ...) that sum to 1."""

    def __init__(self, members: Sequence[Conditional], log_weights: Tensor) -> None:
        self.members = members
        self.log_weights = log_weights

    @property
    def like(self) -> Tensor:
        return self.log_weights[0]

    def log_prob(self, x: Tensor) -> Tensor:
        return self._mix([member.log_prob(x) for member in self.members])

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        return self._mix([member.log_mass_between(low, high) for member in self.members])

    def moments(self) -> tuple[Tensor, Tensor]:
        own = [member.moments() for member in self.members]
        means = torch.stack([mean.expand_as(self.like) for mean, _ in own])
        variances = torch.stack([variance.expand_as(self.like) for _, variance in own])
        return pooled(self.log_weights.exp(), means, variances)

    def ends(self) -> tuple[Tensor, Tensor] | None:
        known = [ends for member in self.members if (ends := member.ends()) is not None]
        if len(known) < len(self.members):
            return None
        lows, highs = zip(*known, strict=True)
        return functools.reduce(torch.minimum, lows), functools.reduce(torch.maximum, highs)

    def _mix(self, log_probs: list[Tensor]) -> Tensor:
        terms = [weight + own for weight, own in zip(self.log_weights, log_probs, strict=True)]
        return log_sum(torch.stack(terms), [0])


def pooled(weights: Tensor, means: Tensor, variances: Tensor | float) -> tuple[Tensor, Tensor]:
    """The mean and variance of a mixture whose parts run along the first dimension."""
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + (means - mean).square())).sum(0)


def least(reaches: Condition, like: Tensor, tries: int = 1) -> Tensor:
    """The least finite float at which a rising condition holds, for each entry of ``like``.

    Floats sort as their bits do, so searching those needs no bracket and lands exactly on a jump.
    """
    info = torch.finfo(like.dtype)
    whole = torch.int64 if info.bits == 64 else torch.int32
    highest = torch.full_like(like, info.max).view(whole)

    def number(rank: Tensor) -> Tensor:
        rank = rank.clamp(-highest, highest)
        return rank.abs().view(like.dtype) * rank.sign()

    lowest = torch.full_like(highest, torch.iinfo(whole).min)
    short = last_short(lambda rank: reaches(number(rank)), lowest, info.bits, tries)
    return number(short.minimum(highest) + 1)


def last_short(reaches: Condition, short: Tensor, bits: int, tries: int = 1) -> Tensor:
    """The last of the ``2**bits`` whole numbers from ``short`` on that fails a rising condition.

    This is bisection, or a k-ary search if a round has three or more ``tries`` for each entry.
    """
    at_a_time = max((tries + 1).bit_length() - 1, 1)
    at_a_time = math.ceil(bits / math.ceil(bits / at_a_time)) if bits else 1  # in equal rounds
    for shift in reversed(range(0, bits, at_a_time)):
        count = 2 ** min(at_a_time, bits - shift)
        digits = torch.arange(1, count, dtype=short.dtype, device=short.device)
        tried = short + (digits.reshape(-1, *[1] * short.dim()) << shift)
        reached = reaches(tried.squeeze(0)).expand_as(tried)
        short = short + ((~reached).sum(0, dtype=short.dtype) << shift)
    return short
