"""A scalar torch distribution as a ``Conditional``, with a listed CDF where torch has none."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, biject_to

from .. import _checks as checks
from .._tensors import entry, precise
from .._variables import Conditional, Region, Uniforms

CELLS = 2048  # of a density's grid
REACH = 16.0  # the grid is even in asinh(z), from -REACH to REACH


class Listing(NamedTuple):
    """A CDF at the edges of K cells: a count's values, or a grid on a density's free scale."""

    cumulative: Tensor  # (..., 1 + K)
    origin: Tensor  # (...), a count's first value, or the middle of the grid
    spread: Tensor  # (...), the unit of the grid


class Foreign(Conditional):
    """``distribution``, in the dtype of ``anchor`` (...), and unfussy about its support."""

    def __init__(self, distribution: Distribution, anchor: Tensor, listing: Listing | None) -> None:
        self.distribution = distribution
        self.anchor = anchor
        self.listing = listing

    @property
    def like(self) -> Tensor:
        return self.anchor

    def log_prob(self, x: Tensor) -> Tensor:
        return log_prob(self.distribution, x).to(self.like.dtype)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        before = low.ceil() - 1 if support_of(self.distribution).is_discrete else low
        mass = self._cdf(precise(high)) - self._cdf(precise(before))
        log_mass = mass.where(mass > 0, 1).log().where(mass > 0, -math.inf)
        return log_mass.to(self.like.dtype)

    def moments(self) -> tuple[Tensor, Tensor]:
        return self.distribution.mean.to(self.like), self.distribution.variance.to(self.like)

    def ends(self) -> tuple[Tensor, Tensor]:
        return bounds(self.distribution, self.like)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        choice, _ = torch.broadcast_tensors(uniforms.choice, self.like)
        choice = choice.clamp(min=torch.finfo(choice.dtype).eps / 4)  # 0 may stand for -inf
        if region is not None:
            return super().draw(Uniforms(choice, choice), region)
        try:
            return self.distribution.icdf(precise(choice)).to(self.like.dtype)
        except NotImplementedError:
            return self.icdf(choice)  # by bisection

    def _cdf(self, x: Tensor) -> Tensor:
        if self.listing is not None and support_of(self.distribution).is_discrete:
            return _read(self.listing.cumulative, x.floor() - self.listing.origin + 1)
        inside, safe = _within_support(self.distribution, x)
        if self.listing is None:
            cdf = self.distribution.cdf(safe)
        else:
            free = biject_to(support_of(self.distribution)).inv(safe)
            step = ((free - self.listing.origin) / self.listing.spread).asinh()
            cdf = _read(self.listing.cumulative, (step / REACH + 1) * CELLS / 2)
        return cdf.where(inside, (x > safe).to(cdf.dtype))


def log_prob(distribution: Distribution, x: Tensor) -> Tensor:
    """``log_prob``, but -inf rather than an error or NaN outside the support."""
    inside, safe = _within_support(distribution, x)
    return distribution.log_prob(safe).where(inside, -math.inf)


def support_of(distribution: Distribution) -> Any:
    if distribution.support is None:
        raise TypeError(f"do needs a distribution with a support, found {distribution!r}")
    return distribution.support


def bounds(distribution: Distribution, like: Tensor) -> tuple[Tensor, Tensor]:
    """The ends of the support, infinite where there is none."""
    low = getattr(support_of(distribution), "lower_bound", -math.inf)
    high = getattr(support_of(distribution), "upper_bound", math.inf)
    return (
        torch.as_tensor(low, dtype=like.dtype, device=like.device),
        torch.as_tensor(high, dtype=like.dtype, device=like.device),
    )


def has_cdf(distribution: Distribution, anchor: Tensor) -> bool:
    try:
        distribution.cdf(_within_support(distribution, anchor)[1])
    except NotImplementedError:
        return False
    return True


def accumulate(log_masses: Tensor) -> Tensor:
    """The CDF (..., 1 + K) at the edges of K cells."""
    return F.pad(log_masses.softmax(-1).cumsum(-1), (1, 0))


def integrate(distribution: Distribution, anchor: Tensor) -> tuple[Listing, Tensor]:
    """A density's CDF by the midpoint rule, and the cells' log-masses (..., K).

    Each pass centres the grid on the last one's quartiles, so it finds the mass wherever that is.
    """
    to_support = biject_to(support_of(distribution))
    origin = precise(anchor)
    spread = origin + 1
    edges = torch.linspace(-REACH, REACH, CELLS + 1, dtype=origin.dtype, device=origin.device)
    middles = ((edges[1:] + edges[:-1]) / 2).reshape(-1, *[1] * anchor.dim())
    for _ in range(6):
        free = origin + spread * middles.sinh()
        x = to_support(free)
        log_widths = (spread * middles.cosh() * 2 * REACH / CELLS).log()
        log_widths = log_widths + to_support.log_abs_det_jacobian(free, x)
        log_masses = (log_prob(distribution, x) + log_widths).movedim(0, -1)
        listing = Listing(accumulate(log_masses), origin, spread)
        low = edges[(listing.cumulative < 0.25).sum(-1) - 1].sinh()
        high = edges[(listing.cumulative < 0.75).sum(-1)].sinh()
        origin = origin + spread * (low + high) / 2
        spread = spread * (high - low) / 2
    return listing, log_masses


def _read(cumulative: Tensor, place: Tensor) -> Tensor:
    """Interpolate a listed CDF at a fractional edge."""
    last = cumulative.shape[-1] - 1
    place = place.nan_to_num(0).clamp(0, last)
    below = place.long().clamp(max=last - 1)
    share = place - below
    return (1 - share) * entry(cumulative, below) + share * entry(cumulative, below + 1)


def _within_support(distribution: Distribution, x: Tensor) -> tuple[Tensor, Tensor]:
    """Where ``x`` is in the support, and ``x`` with a value from the support elsewhere."""
    inside = support_of(distribution).check(x) & x.isfinite()
    if checks.holds(inside):
        return inside, x
    low, high = bounds(distribution, x)
    spare = ((low + high) / 2).nan_to_num(0, math.inf, -math.inf)
    spare = spare.where(spare.isfinite(), (low + 1).where(low.isfinite(), high - 1))
    if support_of(distribution).is_discrete:
        spare = spare.floor()
    return inside, x.where(inside, spare.detach())
