"""A numerical CDF from log-probabilities alone, over a whole support or any range of it.

Counts are summed, and a density is integrated by double-exponential quadrature (Takahasi and Mori,
1974): a logarithm or a logit maps the range onto the real line, where the midpoint rule is applied
in the asinh of that. All sums are in log space, so a range far out in a tail keeps its digits.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution

from .._tensors import entry, log_sum
from .._variables.conditional import last_short, pooled
from . import scalar

CELLS = 2048  # which makes the interpolated CDF good to about 1e-5
COARSE_CELLS = 256  # of the passes that only look for the mass
MAX_PASSES = 40  # each can narrow the grid about tenfold
REACH = 16.0  # in asinh units: 4 million spreads, beyond which a Cauchy has 1e-7 of its mass
NEGLIGIBLE = 80.0  # nats below the heaviest cell
RESOLVED = 1024  # floats between a value and an end of the support, so 3 digits of their distance


class CountCDF(NamedTuple):
    """The distribution of K consecutive counts, given that the value is one of them."""

    cumulative: Tensor  # (..., 1 + K), from 0 to 1
    log_mass: Tensor  # (...), of all K
    first: Tensor  # (...)

    def cdf(self, x: Tensor) -> Tensor:
        counted = (x.floor() - self.first + 1).nan_to_num(0)
        return entry(self.cumulative, counted.clamp(0, self.cumulative.shape[-1] - 1).long())

    def icdf(self, q: Tensor) -> Tensor:
        return self.first + _cell_of(self.cumulative, q)

    def moments(self) -> tuple[Tensor, Tensor]:
        masses = self.cumulative.diff().movedim(-1, 0)
        return pooled(masses, self.first + _steps(len(masses), self.first), 0.0)


class DensityCDF(NamedTuple):
    """A density within a range, on K cells that are even in asinh((free - origin) / spread)."""

    cumulative: Tensor  # (..., 1 + K), from 0 to 1
    log_mass: Tensor  # (...), of the range
    low: Tensor  # (...)
    high: Tensor
    origin: Tensor
    spread: Tensor

    def cdf(self, x: Tensor) -> Tensor:
        inside = (self.low < x) & (x < self.high)
        safe = x.where(inside, _from_free(self.origin, self.low, self.high).x.detach())
        angle = ((_to_free(safe, self.low, self.high) - self.origin) / self.spread).asinh()
        place = ((angle / REACH + 1) * CELLS / 2).nan_to_num(0).clamp(0, CELLS)
        cell = place.long().clamp(max=CELLS - 1)
        found = entry(self.cumulative, cell).lerp(entry(self.cumulative, cell + 1), place - cell)
        return found.where(inside, (x >= self.high).to(found.dtype))

    def icdf(self, q: Tensor) -> Tensor:
        cell = _cell_of(self.cumulative, q)
        before = entry(self.cumulative, cell)
        share = (q - before) / (entry(self.cumulative, cell + 1) - before)
        return self._value_at(cell + share.nan_to_num(0.5).clamp(0, 1))

    def moments(self) -> tuple[Tensor, Tensor]:
        masses = self.cumulative.diff().movedim(-1, 0)
        places = _steps(CELLS, self.origin) + 0.5
        return pooled(masses, self._value_at(places.where(masses > 0, CELLS / 2)), 0.0)

    def _value_at(self, place: Tensor) -> Tensor:
        free = self.origin + self.spread * _angle(place, CELLS).sinh()
        return _from_free(free, self.low, self.high).x


NumericalCDF = CountCDF | DensityCDF


def add_up(distribution: Distribution, first: Tensor, last: Tensor, count: int) -> CountCDF:
    """The CDF of the ``count`` values from ``first`` (...) on, less those above ``last``."""
    values = first + _steps(count, first)
    log_masses = scalar.log_prob(distribution, values).where(values <= last, -math.inf)
    return CountCDF(*_accumulate(log_masses), first)


def integrate(distribution: Distribution, low: Tensor, high: Tensor) -> DensityCDF:
    """The CDF of a density between ``low`` and ``high`` (...), which are within its support."""
    origin, spread = _find_the_mass(distribution, low, high)
    free, log_widths = _midpoints(origin, spread, CELLS)
    log_masses = _log_density(distribution, free, low, high) + log_widths
    if log_masses.requires_grad:  # an overflow in a negligible cell would make the gradient NaN
        heaviest = log_masses.detach().max(0, keepdim=True)
        matters = log_masses > heaviest.values - NEGLIGIBLE
        free = free.where(matters, free.gather(0, heaviest.indices))
        log_masses = _log_density(distribution, free, low, high) + log_widths
        log_masses = log_masses.where(matters, -math.inf)
    return DensityCDF(*_accumulate(log_masses), low, high, origin, spread)


@torch.no_grad()
def _find_the_mass(distribution: Distribution, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """A grid's origin and spread. Each pass centres it on the last one's quartiles."""
    origin = torch.zeros_like(low)
    spread = torch.ones_like(low)
    for _ in range(MAX_PASSES):
        free, log_widths = _midpoints(origin, spread, COARSE_CELLS)
        log_masses = _log_density(distribution, free, low, high) + log_widths
        cumulative, log_mass = _accumulate(log_masses)
        first = _cell_of(cumulative, torch.full_like(origin, 0.25))
        last = _cell_of(cumulative, torch.full_like(origin, 0.75))
        left = _angle(first.to(origin), COARSE_CELLS).sinh().where(log_mass.isfinite(), -1)
        right = _angle(last.to(origin) + 1, COARSE_CELLS).sinh().where(log_mass.isfinite(), 1)
        origin = origin + spread * (left + right) / 2
        spread = spread * (right - left) / 2
        if ((last - first >= 4) | ~log_mass.isfinite()).all():  # the quartiles are told apart
            break
    return origin, spread


def _log_density(distribution: Distribution, free: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The log-density (K, ...) on the free scale.

    A U-shaped Beta has percents of its mass nearer to 1 than any float is. That close to an end of
    the support, a density is continued as a power of the distance.
    """
    point = _from_free(free, low, high)
    ends = scalar.bounds(distribution, low)
    at_an_end = ((point.end == ends[0]) | (point.end == ends[1])) & (point.inward != 0)
    info = torch.finfo(free.dtype)
    gap = RESOLVED * info.eps * point.end.detach().abs() + math.sqrt(info.tiny)
    unresolved = at_an_end & (point.log_distance < gap.log())
    near = (point.end + point.inward * gap).where(unresolved, point.x)
    farther = (point.end + point.inward * gap * 16).where(unresolved, point.x)
    log_density = scalar.log_prob(distribution, near)
    power = (scalar.log_prob(distribution, farther) - log_density) / math.log(16)
    power = power.where(unresolved & power.isfinite(), 0)
    beyond = (point.log_distance - gap.log()).where(unresolved, 0)
    return log_density + power * beyond + point.log_slope


class Mapped(NamedTuple):
    """A value of a range, with what a float of it would lose near an end."""

    x: Tensor
    log_slope: Tensor  # of x against the free scale
    end: Tensor  # the nearer finite one, or 0 if there is none
    inward: Tensor  # 1 from the lower end, -1 from the upper, or 0 if there is none
    log_distance: Tensor  # from that end


def _from_free(free: Tensor, low: Tensor, high: Tensor) -> Mapped:
    """Map the real line onto a range: by a sigmoid, an exponential, or not at all."""
    has_low, has_high = low.isfinite(), high.isfinite()
    both = has_low & has_high
    from_low = has_low & (~has_high | (free < 0))
    inward = from_low.to(free.dtype) - (has_high & ~from_low).to(free.dtype)
    end = low.where(from_low, high).where(inward != 0, 0)
    log_width = (high.where(both, 1) - low.where(both, 0)).log()
    log_distance = (log_width + F.logsigmoid(inward * free)).where(both, inward * free)
    log_slope = log_distance + F.logsigmoid(-inward * free).where(both, 0)
    x = (end + inward * log_distance.exp()).where(inward != 0, free)
    return Mapped(x, log_slope, end, inward, log_distance)


def _to_free(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The inverse of ``_from_free``."""
    above = (x - low).where(low.isfinite(), 1).log()
    below = (high - x).where(high.isfinite(), 1).log()
    return (above - below).where(low.isfinite() | high.isfinite(), x)


def _midpoints(origin: Tensor, spread: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The middle and the log-width (K, ...) of each cell on the free scale."""
    angles = _angle(_steps(cells, origin) + 0.5, cells)
    return origin + spread * angles.sinh(), (spread * angles.cosh() * 2 * REACH / cells).log()


def _angle(place: Tensor, cells: int) -> Tensor:
    return (2 * place / cells - 1) * REACH


def _steps(count: int, like: Tensor) -> Tensor:
    """0 to ``count - 1``, along a new first dimension of ``like``."""
    return torch.arange(count, dtype=like.dtype, device=like.device).view(-1, *[1] * like.dim())


def _accumulate(log_masses: Tensor) -> tuple[Tensor, Tensor]:
    """The CDF (..., 1 + K) at the edges of cells (K, ...), and their total log-mass."""
    log_mass = log_sum(log_masses, [0])
    running = (log_masses - log_mass.nan_to_num(neginf=0)).exp().movedim(0, -1).cumsum(-1)
    total = running[..., -1:]
    return F.pad(running / total.where(total > 0, 1), (1, 0)), log_mass


def _cell_of(cumulative: Tensor, q: Tensor) -> Tensor:
    """The first cell at whose end the CDF reaches ``q``.

    This bisects, since ``searchsorted`` would copy a batch of CDFs for each ``q``.
    """
    cells = cumulative.shape[-1] - 1

    def reaches(edge: Tensor) -> Tensor:
        return ~(entry(cumulative, edge.clamp(max=cells)) < q)

    first = torch.zeros_like(q + cumulative[..., 0], dtype=torch.long)
    return last_short(reaches, first, (cells - 1).bit_length()).clamp(max=cells - 1)
