"""What a type of column must provide."""

import dataclasses
import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from .conditional import Conditional
from .noise import Uniforms
from .scales import Scale, fit_scale
from .units import Units

MAX_STATES = 4096  # the most values of a "finite" variable, and of an enumerated Pyro site

# The kinds of conditional that the kernels know.
BERNOULLI, SOFTMAX, MIXTURE, BINNED, TRUNCATED_GAUSSIAN, TRUNCATED_LAPLACE = range(6)


class Rule(NamedTuple):
    """A variable as the kernels read it."""

    kind: int
    logits: int = 0
    components: int = 0
    floor: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    laplace: bool = False  # whether a mixture's components are


class Variable(ABC):
    """The type of one column. A subclass is a frozen dataclass, so equal types share their work."""

    discrete = True  # whether it takes only whole numbers
    ordered = True  # whether ranges and means make sense
    scaled = False  # whether it reaches a network through its ``Units``
    one_hot = False  # whether its inputs are an indicator for each value, rather than the value

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many network outputs make a conditional."""

    @abstractmethod
    def conditional(self, outputs: Tensor, units: Units) -> Conditional:
        """The distributions (...) that a network's ``outputs`` (..., O) stand for."""

    @property
    @abstractmethod
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value, infinite where there is none."""

    @abstractmethod
    def start(self, z: Tensor) -> Tensor:
        """Outputs (O,) that roughly match standardised values (N,), of which there may be none."""

    @property
    def inputs(self) -> int:
        """How many network inputs encode a value."""
        return self.outputs if self.one_hot else 1

    @property
    def states(self) -> int | None:
        """The number of values, or None unless the variable is finite."""
        low, high = self.bounds
        return int(high - low) + 1 if self.discrete and high - low < MAX_STATES else None

    @property
    def first(self) -> int:
        """The lowest value of a finite variable."""
        return int(self.bounds[0]) if self.states else 0

    @property
    def has_point_masses(self) -> bool:
        """Whether a single value can have a probability."""
        return self.discrete

    @property
    def resolution(self) -> float:
        """The step between neighbouring values, or 0 where there is none."""
        return float(self.discrete)

    @property
    def regressed(self) -> slice:
        """The outputs that a linear model lets vary."""
        return slice(0, self.outputs)

    def gathered(self, outputs: Tensor, share: float) -> Tensor:
        """Starting outputs (O,) whose mixture components, if there are any, overlap more."""
        return outputs

    @property
    def floor(self) -> float:
        """The least spread of a continuous conditional, in network units; 0 for any other."""
        return 0.0

    @property
    def support(self) -> constraints.Constraint:
        """The support as torch describes it."""
        return constraints.integer_interval(*self.bounds)

    @property
    def rule(self) -> Rule | None:
        """What the kernels need to know of it. Without a rule, torch serves it."""
        return None

    def deviate(self, uniforms: Uniforms) -> Tensor:
        """The noise (...) that ``rule`` takes beside ``uniforms.choice``."""
        return uniforms.place

    def contains(self, x: Tensor) -> Tensor:
        """Whether each value is valid input."""
        nearest = x.floor() if self.discrete else x
        return (x == nearest.clamp(*self.bounds)) & x.isfinite()

    def can_draw(self, x: Tensor) -> Tensor:
        """Whether each value is in the support, which for most types is all valid input."""
        return self.contains(x)

    def expects(self) -> str:
        """The support in words."""
        return "a whole number from {:.0f} to {:.0f}".format(*self.bounds)

    def values(self, like: Tensor) -> Tensor:
        """Every value (K,) of a finite variable."""
        if self.states is None:
            raise ValueError(f"{self} is not finite, so its values cannot be listed")
        return torch.arange(self.states, dtype=like.dtype, device=like.device) + self.first

    def encode(self, z: Tensor) -> Tensor:
        """Standardised values (...) as network inputs (..., I)."""
        if self.one_hot:
            return (z.unsqueeze(-1) == self.values(z)).to(z.dtype)
        return z.unsqueeze(-1)

    def fit_scale(self, known: Tensor) -> Scale:
        """The units of a column with these known values (N,), which are float64 on the CPU."""
        return fit_scale(known) if self.scaled else Scale()

    def for_regression(self, outputs: Tensor, unexplained: float) -> Tensor:
        """Starting outputs (O,), changed to suit inputs that leave this share of the variance."""
        return outputs

    def cover(self, outputs: Tensor, outliers: Tensor, share: float) -> Tensor:
        """Starting outputs (O,), changed to give a share of the mass to ``outliers`` (N,)."""
        return outputs

    def step_sizes(self, outputs: Tensor) -> Tensor:
        """The share (O,) of the learning rate that suits each output, given typical ones (O,)."""
        return torch.ones_like(outputs)

    def config(self) -> dict[str, Any]:
        """The constructor's arguments."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields}

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)
