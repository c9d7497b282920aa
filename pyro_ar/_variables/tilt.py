"""How the conditionals of another plausible model differ from the fitted ones.

A conditional's mass is cut into parts: its labels, or fixed ranges of a number's quantiles. An
estimate from n rows misses a part's mass p by about sqrt(p / n), whatever the distribution is. So
each part is reweighted by a lognormal factor with that error and a mean of 1, as the Bayesian
bootstrap (Rubin, 1981) would reweight it. The support stays, and so does the mean over the models.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._tensors import constant, entry, pick
from .conditional import Conditional
from .variable import Variable

RANGES = 10  # of quantiles, which are finer in the tails, where a skewed column has its mean
LEVELS = np.array([0, *map(NormalDist().cdf, np.linspace(-2.4, 2.4, RANGES - 1)), 1])
MAX_PARTS = 64  # that have errors of their own; further labels take the same ones in turn
NARROW = 1e-9  # the range of quantiles that stands for a value without a point mass


def is_label(variable: Variable) -> bool:
    """Whether its values are best listed without an order. Two values have none to keep."""
    return bool(variable.states) and (not variable.ordered or variable.states == 2)


def parts_of(variable: Variable) -> int:
    """K, the number of errors that a conditional of this variable takes."""
    return min(variable.states or 0, MAX_PARTS) if is_label(variable) else RANGES


def label_log_probs(variable: Variable, conditional: Conditional) -> Tensor:
    """The log-probability (..., K) of each of a finite variable's values."""
    like = conditional.like
    return conditional.log_prob(variable.values(like).reshape(-1, *[1] * like.dim())).movedim(0, -1)


def residuals(variable: Variable, conditional: Conditional, x: Tensor) -> Tensor:
    """The Pearson residual (n, K) of each part in cells (n,), which is the score of its error."""
    if is_label(variable):
        masses = label_log_probs(variable, conditional).exp()
        found = (x[:, None] == variable.values(x)).to(x.dtype)
    else:
        levels = constant(LEVELS, x)
        masses = levels.diff()
        low, high = (own[:, None] for own in _levels_of(conditional, x))
        found = ((levels - low) / (high - low)).clamp(0, 1).diff()
    pearson = (found - masses) / masses.clamp(min=LEVELS[1]).sqrt()  # no cell counts without limit
    parts = constant(np.arange(pearson.shape[-1]) % MAX_PARTS, x)
    return x.new_zeros(len(x), parts_of(variable)).index_add(1, parts, pearson)


class Tilt(NamedTuple):
    """The errors of some conditionals (...) of one variable."""

    errors: Tensor  # (..., K), normal with a variance of 1, and alike in rows that are alike
    leverage: Tensor  # (..., 1), which is 1 / n for as many training rows as bear on each

    def log_masses(self, log_masses: Tensor) -> Tensor:
        """Those (..., K) of the parts, from the fitted ones."""
        errors = self.errors
        if (count := log_masses.shape[-1]) > errors.shape[-1]:
            errors = errors[..., np.arange(count) % errors.shape[-1]]
        # The variance of a log-mass is 1 / (n p). Where no row was to be expected it grows only
        # as a logarithm, so that what was all but impossible stays so.
        log_ratio = (self.leverage.log() - log_masses).nan_to_num(posinf=0)
        variance = log_ratio.clamp(max=0).exp() + log_ratio.relu()
        return (log_masses + variance.sqrt() * errors - variance / 2).log_softmax(-1)

    def levels(self) -> "Levels":
        """How a number's quantiles move."""
        fitted = constant(LEVELS, self.errors).double()
        masses = self.log_masses(fitted.diff().log()).exp()
        return Levels(fitted.expand(*masses.shape[:-1], -1), F.pad(masses.cumsum(-1), (1, 0)))

    def draw(self, variable: Variable, conditional: Conditional, uniform: Tensor) -> Tensor:
        """Values (...) from the tilted conditionals."""
        if not is_label(variable):
            return conditional.icdf(self.levels().to_fitted(uniform).clamp(NARROW, 1 - NARROW))
        log_probs = self.log_masses(label_log_probs(variable, conditional))
        return (variable.first + pick(log_probs, uniform)).to(uniform.dtype)

    def log_ratio(self, variable: Variable, conditional: Conditional, x: Tensor) -> Tensor:
        """How much likelier (...) values are than in the fitted conditionals."""
        if is_label(variable):
            fitted = label_log_probs(variable, conditional)
            return entry(self.log_masses(fitted) - fitted, x.long() - variable.first)
        low, high = _levels_of(conditional, x)
        levels = self.levels()
        return ((levels.to_tilted(high) - levels.to_tilted(low)) / (high - low)).log()


class Levels(NamedTuple):
    """The probabilities (..., K + 1) that two distributions have below the same values."""

    fitted: Tensor
    tilted: Tensor

    def to_fitted(self, level: Tensor) -> Tensor:
        return _interpolated(level, self.tilted, self.fitted)

    def to_tilted(self, level: Tensor) -> Tensor:
        return _interpolated(level, self.fitted, self.tilted)

    def mirrored(self, where: Tensor) -> "Levels":
        """With the probabilities above the values instead, in some (...) of the pairs."""
        flipped = where.unsqueeze(-1)
        return Levels._make((own[..., -1:] - own.flip(-1)).where(flipped, own) for own in self)


# One column's tilts (S, n) in S models, given the known cells of rows (S, n, D) or (1, n, D).
Tilts: TypeAlias = Callable[[Tensor, int], Tilt]


def _levels_of(conditional: Conditional, x: Tensor) -> tuple[Tensor, Tensor]:
    """The range of quantiles that each value covers."""
    low = conditional.cdf(x.nextafter(x.new_tensor(-math.inf))).clamp(max=1 - NARROW)
    return low, conditional.cdf(x).maximum(low + NARROW)


def _interpolated(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """At points (...), the piecewise-linear functions with rising knots (..., K + 1)."""
    piece = (knots[..., 1:-1] <= x.unsqueeze(-1)).sum(-1)
    left, right = entry(knots, piece), entry(knots, piece + 1)
    share = (x - left) / (right - left).clamp(min=torch.finfo(x.dtype).tiny)
    return entry(values, piece).lerp(entry(values, piece + 1), share.clamp(max=1))
