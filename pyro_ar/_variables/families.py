"""The symmetric distributions that mixtures are made of, at location 0 and scale 1.

Masses and quantiles stay in log space, so that a range far out in a tail is as good as any.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOG_2 = math.log(2)


class Interval(NamedTuple):
    """Finite bounds, and their difference as it is known without cancellation."""

    lower: Tensor
    upper: Tensor
    width: Tensor


class Family(ABC):
    """A standard distribution that is symmetric about 0."""

    variance: float

    @abstractmethod
    def log_density(self, z: Tensor) -> Tensor:
        """The log-density at ``z``."""

    @abstractmethod
    def log_cdf(self, z: Tensor) -> Tensor:
        """The log of the mass below ``z``."""

    @abstractmethod
    def quantile(self, log_p: Tensor) -> Tensor:
        """The inverse of ``log_cdf``."""

    def deviate(self, uniform: Tensor) -> Tensor:
        """A draw."""
        return self.quantile(_inside(uniform).log())

    def log_mass(self, interval: Interval) -> Tensor:
        """The log of the mass of an interval."""
        lower, upper, _ = _mirrored(interval)
        log_upper = self.log_cdf(upper)
        info = torch.finfo(upper.dtype)
        gap = (self.log_cdf(lower) - log_upper).clamp(max=-info.eps)
        wide = log_upper + (-gap.expm1()).log()
        middle = (lower + upper) / 2
        narrow = self.log_density(middle) + interval.width.clamp(min=info.tiny).log()
        return narrow.where(interval.width * (1 - middle) < info.eps ** (1 / 3), wide)

    def draw_within(self, interval: Interval, uniform: Tensor) -> Tensor:
        """The quantile ``uniform`` of the part of the distribution in an interval."""
        lower, upper, mirrored = _mirrored(interval)
        share = _inside((1 - uniform).where(mirrored, uniform))
        from_lower = self.log_cdf(lower) + (-share).log1p()
        from_upper = self.log_cdf(upper) + share.log()
        log_p = from_lower.logaddexp(from_upper).clamp(max=-torch.finfo(share.dtype).eps / 2)
        z = self.quantile(log_p).clamp(lower, upper)
        return (-z).where(mirrored, z)


class Gaussian(Family):
    variance = 1.0

    def log_density(self, z: Tensor) -> Tensor:
        return -0.5 * z * z - 0.5 * math.log(2 * math.pi)

    def log_cdf(self, z: Tensor) -> Tensor:
        # Torch's log_ndtr has the same value, but far out its gradient overflows.
        distance = z.where(z > 0, -z) / math.sqrt(2)
        log_tail = torch.special.erfcx(distance).log() - distance * distance - LOG_2
        return (-log_tail.exp()).log1p().where(z > 0, log_tail)

    def quantile(self, log_p: Tensor) -> Tensor:
        near = math.sqrt(2) * (2 * log_p.exp() - 1).erfinv()  # ndtri has no kernel on Apple's MPS
        far = -(-2 * log_p).sqrt()
        for _ in range(4):  # Newton's method, in the tail, where 2 p - 1 would lose p's digits
            slope = math.sqrt(2 / math.pi) / torch.special.erfcx(-far / math.sqrt(2))
            far = far - (self.log_cdf(far) - log_p) / slope
        return near.where(log_p > -4, far)

    def deviate(self, uniform: Tensor) -> Tensor:
        return math.sqrt(2) * (2 * _inside(uniform) - 1).erfinv()


class Laplace(Family):
    variance = 2.0

    def log_density(self, z: Tensor) -> Tensor:
        return -z.abs() - LOG_2

    def log_cdf(self, z: Tensor) -> Tensor:
        log_tail = (-z).where(z > 0, z) - LOG_2
        return (-log_tail.exp()).log1p().where(z > 0, log_tail)

    def quantile(self, log_p: Tensor) -> Tensor:
        above = -(-log_p.expm1()).log() - LOG_2
        return above.where(log_p > -LOG_2, log_p + LOG_2)


class Logistic(Family):
    variance = math.pi**2 / 3

    def log_density(self, z: Tensor) -> Tensor:
        return F.logsigmoid(z) + F.logsigmoid(-z)

    def log_cdf(self, z: Tensor) -> Tensor:
        return F.logsigmoid(z)

    def quantile(self, log_p: Tensor) -> Tensor:
        return log_p - (-log_p.expm1()).log()

    def deviate(self, uniform: Tensor) -> Tensor:
        return uniform.logit(eps=torch.finfo(uniform.dtype).eps / 4)

    def log_mass(self, interval: Interval) -> Tensor:
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)) never cancels.
        sides = F.logsigmoid(interval.upper) + F.logsigmoid(-interval.lower)
        return sides + (-torch.expm1(-interval.width)).log()


GAUSSIAN = Gaussian()
LAPLACE = Laplace()
LOGISTIC = Logistic()


def _inside(uniform: Tensor) -> Tensor:
    margin = torch.finfo(uniform.dtype).eps / 2
    return uniform.clamp(margin, 1 - margin)


def _mirrored(interval: Interval) -> tuple[Tensor, Tensor, Tensor]:
    """The bounds of an interval or its mirror image, whichever is lower, and where it is that."""
    mirrored = interval.lower + interval.upper > 0
    lower = (-interval.upper).where(mirrored, interval.lower)
    upper = (-interval.lower).where(mirrored, interval.upper)
    return lower, upper, mirrored
