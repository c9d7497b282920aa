"""Columns of real numbers."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._tensors import widened
from .conditional import pooled
from .families import GAUSSIAN, LAPLACE, Interval
from .mixture import Components, Mixture, MixtureConditional, interval_of
from .noise import Uniforms
from .units import Units
from .variable import MIXTURE, TRUNCATED_GAUSSIAN, TRUNCATED_LAPLACE, Rule

SCALE_FLOOR = 1e-3  # of a component, in units of its column's scale
FULL_STEP_SPREAD = 0.1  # the narrowest component whose location learns at the full rate
FAMILIES = {"gaussian": GAUSSIAN, "laplace": LAPLACE}


@dataclass(frozen=True, repr=False)
class Real(Mixture):
    """A column of real numbers, whose conditional is a mixture.

    It has one input, and 3K outputs (2K with equal weights): logits, locations and raw scales.
    A component's scale is ``softplus(raw) + 0.001``, in units of the column's scale. With a bound,
    the mixture is cut off there and renormalised.

    Args:
        low: The lowest value, if there is one.
        high: The highest value, if there is one.
        components: K, the number of mixture components.
        family: ``"gaussian"`` or ``"laplace"``.
        equal_weights: Fix the mixture weights at 1/K.

    Examples:
        >>> module = ar.NADEModule([ar.Binary(), ar.Real(components=3, family="laplace")])
        >>> module.output_bias.shape
        torch.Size([10])
        >>> shares = ar.NADEModule([ar.Real(low=0, high=1)])().sample((1000,))
        >>> bool(0 <= shares.min() < shares.max() <= 1)
        True
    """

    _: KW_ONLY
    low: float | None = None
    high: float | None = None
    components: int = 10
    family: str = "gaussian"
    equal_weights: bool = False

    discrete = False

    def __post_init__(self) -> None:
        self._set(
            low=checks.bound("low", self.low, -math.inf),
            high=checks.bound("high", self.high, math.inf),
            components=checks.size("components", self.components),
            family=checks.choice("family", self.family, FAMILIES),
            equal_weights=checks.flag("equal_weights", self.equal_weights),
        )
        if self.bounds[0] >= self.bounds[1]:
            raise ValueError(f"high must be above low, found low={self.low} and high={self.high}")

    @property
    def logits(self) -> int:
        return 0 if self.equal_weights else self.components

    @property
    def bounded(self) -> bool:
        return self.low is not None or self.high is not None

    @property
    def floor(self) -> float:
        return SCALE_FLOOR

    @property
    def support(self) -> constraints.Constraint:
        if self.high is None:
            return constraints.real if self.low is None else constraints.greater_than_eq(self.low)
        if self.low is None:
            return constraints.less_than(self.high)
        return constraints.interval(self.low, self.high)

    @property
    def rule(self) -> Rule:
        laplace = self.family == "laplace"
        truncated = TRUNCATED_LAPLACE if laplace else TRUNCATED_GAUSSIAN
        kind = truncated if self.bounded else MIXTURE
        return Rule(kind, self.logits, self.components, SCALE_FLOOR, *self.bounds, laplace)

    def conditional(self, outputs: Tensor, units: Units) -> "RealMixture":
        return RealMixture(self, outputs, units)

    def deviate(self, uniforms: Uniforms) -> Tensor:
        return uniforms.place if self.bounded else FAMILIES[self.family].deviate(uniforms.place)

    def contains(self, x: Tensor) -> Tensor:
        return super().contains(x) if self.bounded else x.isfinite()

    def expects(self) -> str:
        within = " from {:.9g} to {:.9g}".format(*self.bounds) if self.bounded else ""
        return f"a finite number{within}"

    def step_sizes(self, outputs: Tensor) -> Tensor:
        """A full step would throw the location of a narrow component many of its widths away.

        The power gives the narrowest about the steps, in their own widths, of an ordinary column.
        """
        spread = F.softplus(outputs[self.regressed.stop :]).median() + SCALE_FLOOR
        sizes = torch.ones_like(outputs)
        sizes[self.regressed] = (spread / FULL_STEP_SPREAD).clamp(max=1) ** 1.5
        return sizes

    def config(self) -> dict[str, Any]:
        return {name: value for name, value in super().config().items() if value is not None}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.config().items())
        return f"{type(self).__name__}({arguments})"


class RealMixture(MixtureConditional):
    """A Gaussian or Laplace mixture, truncated to the variable's bounds."""

    def __init__(self, variable: Real, outputs: Tensor, units: Units) -> None:
        super().__init__(variable, FAMILIES[variable.family], outputs, units)
        self.truncated = variable.bounded

    def log_prob(self, x: Tensor) -> Tensor:
        parts = self._components(x)
        distance = (self.units.standardize(widened(x)) - parts.locations) / parts.scales
        log_densities = self.family.log_density(distance) - parts.scales.log()
        log_prob = (parts.log_weights + log_densities).logsumexp(0) - self.units.stretch(x).log()
        if self.truncated:
            log_prob = log_prob.where(self.variable.contains(x), -math.inf)
        return self._normalized(parts, log_prob)

    def moments(self) -> tuple[Tensor, Tensor]:
        if self.truncated or self.units.tails is not None:
            return super().moments()
        parts = self._components()
        variances = self.family.variance * parts.scales.square()
        mean, variance = pooled(parts.log_weights.exp(), parts.locations, variances)
        dtype = self.outputs.dtype
        return self.units.restore(mean).to(dtype), (variance * self.units.scale**2).to(dtype)

    def _floored(self, parts: Components) -> Components:
        return Components(parts.log_weights, parts.locations, parts.scales + SCALE_FLOOR)

    def _interval(self, low: Tensor, high: Tensor) -> tuple[Interval, Tensor]:
        low = low.clamp(min=self.variable.bounds[0])
        high = high.clamp(max=self.variable.bounds[1])
        return interval_of(self.units, low, high, low.isinf(), high.isinf(), 0.0), low >= high

    def _value(self, z: Tensor) -> Tensor:
        return self.units.restore(z)

    def _nodes(self, parts: Components, z: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        return self._value(z), shares
