"""A torch distribution of one number as a ``Conditional``, which draws by inverting its CDF."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, VonMises

from .. import _checks as checks
from .._chunks import chunk_size
from .._tensors import precise
from .._variables import Conditional, Region, Uniforms
from .._variables.conditional import least
from . import quadrature, scalar
from .quadrature import CountCDF, NumericalCDF

SMALL_MASS = 1e-3  # below which a difference of two CDFs keeps too few digits
CDF_ERROR = 1e-6  # the most by which torch's own CDFs are off, since some clip at float32's limits


class ClippedRange(NamedTuple):
    """The part (...) of a range that is in the support, as the CDF measures it."""

    low: Tensor
    high: Tensor
    below: Tensor  # the mass before it
    mass: Tensor
    small: Tensor  # where it is not empty, but ``mass`` is too small to be trusted


class TorchConditional(Conditional):
    """``distribution`` in the dtype of ``anchor`` (...), with a ``numerical`` CDF if it has none.

    A range with little mass, such as a far tail, is integrated on its own, in log space.
    """

    def __init__(
        self, distribution: Distribution, anchor: Tensor, numerical: NumericalCDF | None
    ) -> None:
        self.distribution = scalar.relaxed(distribution, anchor)
        self.anchor = anchor
        self.numerical = numerical
        self.low, self.high = scalar.bounds(self.distribution, precise(anchor))

    @property
    def like(self) -> Tensor:
        return self.anchor

    def log_prob(self, x: Tensor) -> Tensor:
        x, _ = torch.broadcast_tensors(precise(x), self.anchor)
        return scalar.log_prob(self.distribution, x).to(self.like.dtype)

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        span = self._clipped(low, high)
        log_mass = span.mass.where(span.mass > 0, 1).log().where(span.mass > 0, -math.inf)
        flat = log_mass.flatten()
        for index, local, trusted in self._integrated(span):
            flat = flat.index_put((index[trusted],), local.log_mass[trusted])
        return flat.view(log_mass.shape).to(self.like.dtype)

    def cdf(self, x: Tensor) -> Tensor:
        return self._cdf(precise(x)).to(self.like.dtype)

    def icdf(self, q: Tensor) -> Tensor:
        low, high = self.ends()
        return self._rounded(self._icdf(precise(q))).where(q > 0, low).where(q < 1, high)

    def ends(self) -> tuple[Tensor, Tensor]:
        return self.low.to(self.like.dtype), self.high.to(self.like.dtype)

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = self._moments()
        return mean.to(self.like.dtype), variance.to(self.like.dtype)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        if region is not None and region.values is not None:
            return super().draw(uniforms, region)
        q = precise(uniforms.choice.clamp(min=torch.finfo(uniforms.choice.dtype).eps / 4))
        if region is None:
            return self._rounded(self._icdf(q))
        span = self._clipped(region.low, region.high)
        x = self._icdf((span.below + q * span.mass).clamp(max=1 - torch.finfo(q.dtype).eps))
        if not checks.holds(~span.small):
            x = self._redraw_small(span, q.expand(x.shape), x)
        return self._rounded(x).clamp(span.low.to(self.like.dtype), span.high.to(self.like.dtype))

    def _cdf(self, x: Tensor) -> Tensor:
        x, _ = torch.broadcast_tensors(x, self.anchor)
        return scalar.cdf(self.distribution, x) if self.numerical is None else self.numerical.cdf(x)

    def _icdf(self, q: Tensor) -> Tensor:
        q, _ = torch.broadcast_tensors(q, self.anchor)
        if self.numerical is not None:
            return self.numerical.icdf(q)
        with contextlib.suppress(NotImplementedError):
            return self.distribution.icdf(q)
        with torch.no_grad():
            return least(lambda x: self._cdf(x) >= q, q)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Torch's own, but for a count's, which may be NaN, and an angle's, which are circular."""
        if not isinstance(self.numerical, CountCDF) and not isinstance(self.distribution, VonMises):
            with contextlib.suppress(NotImplementedError):
                return self.distribution.mean, self.distribution.variance
        if self.numerical is not None:
            return self.numerical.moments()
        low, high, _ = torch.broadcast_tensors(self.low, self.high, self.anchor)
        return quadrature.integrate(self.distribution, low, high).moments()

    def _rounded(self, x: Tensor) -> Tensor:
        """``x`` in the model's dtype, and off the ends of a density, where that may be infinite."""
        x = x.to(self.like.dtype)
        if isinstance(self.numerical, CountCDF):
            return x
        low, high = (end.detach() for end in self.ends())
        return x.clamp(low.nextafter(high), high.nextafter(low))

    def _clipped(self, low: Tensor, high: Tensor) -> ClippedRange:
        low, high, _ = torch.broadcast_tensors(precise(low), precise(high), self.anchor)
        low = low.where(low > self.low, self.low)
        high = high.where(high < self.high, self.high)
        before = low
        if isinstance(self.numerical, CountCDF):
            low, high = low.ceil(), high.floor()
            before = low - 1
        below = self._cdf(before)
        mass = (self._cdf(high) - below).where(before < high, 0)
        return ClippedRange(low, high, below, mass, (before < high) & (mass < SMALL_MASS))

    def _integrated(self, span: ClippedRange) -> Iterator[tuple[Tensor, NumericalCDF, Tensor]]:
        """For the small ranges, some at a time: their flat indices, CDFs, and which to trust."""
        if checks.holds(~span.small):
            return
        cells = quadrature.CELLS if self.numerical is None else self.numerical.cumulative.shape[-1]
        small = span.small.flatten().nonzero()[:, 0]
        for index in small.split(chunk_size(4 * cells)):  # quadrature keeps many arrays that wide
            local = self._integrate(span, index)
            # Quadrature can miss a narrow peak, which shows against torch's own CDF.
            error = (local.log_mass.exp() - span.mass.flatten()[index]).abs()
            yield index, local, (error <= CDF_ERROR) | (self.numerical is not None)

    def _integrate(self, span: ClippedRange, index: Tensor) -> NumericalCDF:
        position = torch.unravel_index(index, span.low.shape or (1,))

        def select(tensor: Tensor, event_dim: int = 0) -> Tensor:
            event = tensor.shape[tensor.dim() - event_dim :]
            return tensor.expand(*(span.low.shape or (1,)), *event)[position]

        distribution = scalar.relaxed(scalar.rebuilt(self.distribution, select), self.anchor)
        low, high = select(span.low), select(span.high)
        if not isinstance(self.numerical, CountCDF):
            return quadrature.integrate(distribution, low, high)
        # As many counts as hold the whole mass, as near to those as the range allows.
        count = int((high - low + 1).max().clamp(max=self.numerical.cumulative.shape[-1] - 1))
        first = select(self.numerical.first).minimum(high - count + 1).maximum(low)
        return quadrature.add_up(distribution, first, high, count)

    def _redraw_small(self, span: ClippedRange, q: Tensor, x: Tensor) -> Tensor:
        """Replace the draws ``x`` at the quantiles ``q`` of small ranges, which they may share."""
        ranges = torch.arange(span.low.numel(), device=x.device).view(span.low.shape)
        by_range = ranges.expand(x.shape).flatten().argsort().view(ranges.numel(), -1)
        flat = x.flatten()
        for index, local, trusted in self._integrated(span):
            draws = by_range[index].T  # (draws of each range, ranges)
            redrawn = local.icdf(q.flatten()[draws]).where(trusted, flat[draws])
            flat = flat.index_put((draws,), redrawn)
        return flat.view(x.shape)
