"""Variable types: support, input encoding, conditional log-density and sampling.

Throughout, ``outputs`` (..., O) are the parameters of one conditional, and ``x``, ``loc`` and
``scale`` (...) are in the user's units. The leading dimensions broadcast.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _checks as checks

MAX_STATES = 4096  # the most values of a "finite" variable, and of an enumerated Pyro site
SCALE_FLOOR = 1e-3  # of a Real component, in units of its column's scale
BIN_FLOOR = 0.02  # of an Integer component, in bins: all but 3e-11 of its mass then fits in one

Noise = tuple[Tensor, Tensor]  # a uniform that picks a category or component, and a deviate


class Variable(ABC):
    """The type of one column."""

    discrete = True
    scaled = False  # whether the column is standardised by a loc and a scale

    @property
    def inputs(self) -> int:
        """How many network inputs encode a value."""
        return 1

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many network outputs make a conditional."""

    @property
    def states(self) -> int | None:
        """The number of values, or None unless the variable is finite."""
        return None

    @property
    def first(self) -> int:
        """The lowest value of a finite variable."""
        return 0

    @abstractmethod
    def contains(self, x: Tensor) -> Tensor:
        """Whether each value is in the support."""

    @abstractmethod
    def expects(self) -> str:
        """The support in words."""

    def encode(self, z: Tensor) -> Tensor:
        """Standardised values (...) as network inputs (..., I)."""
        return z.unsqueeze(-1)

    @abstractmethod
    def log_prob(self, outputs: Tensor, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        """The conditional log-density (...)."""

    def noise(self, like: Tensor) -> Noise:
        """All the randomness of one draw for each cell of ``like``."""
        uniform = torch.rand_like(like)
        return uniform, uniform

    @abstractmethod
    def draw(self, outputs: Tensor, noise: Noise, loc: Tensor, scale: Tensor) -> Tensor:
        """Turn noise into a value (...). ``_scan.kernels.sampling.draw`` is the compiled twin."""

    @abstractmethod
    def start(self, z: Tensor) -> Tensor:
        """Outputs (O,) that roughly match standardised values (N,), of which there may be none."""

    def _set(self, **fields: object) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@dataclass(frozen=True)
class Binary(Variable):
    """A column of 0s and 1s. It has one input and one output, the logit of a 1.

    Examples:
        >>> ar.NADEModule([ar.Binary(), ar.Binary()])().sample((5,)).shape
        torch.Size([5, 2])
    """

    @property
    def outputs(self) -> int:
        return 1

    @property
    def states(self) -> int:
        return 2

    def contains(self, x: Tensor) -> Tensor:
        return x.addcmul(x, x, value=-1).logical_not()  # x - x**2 == 0: comparisons are slow

    def expects(self) -> str:
        return "0 or 1"

    def log_prob(self, outputs: Tensor, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        sign = torch.rsub(x, -1, alpha=-2)  # 2x - 1, in one pass
        return F.logsigmoid(sign * outputs.squeeze(-1))

    def noise(self, like: Tensor) -> Noise:
        deviate = _logistic(like)
        return deviate, deviate

    def draw(self, outputs: Tensor, noise: Noise, loc: Tensor, scale: Tensor) -> Tensor:
        return (outputs.squeeze(-1) + noise[1] > 0).to(outputs.dtype)

    def start(self, z: Tensor) -> Tensor:
        return ((z.sum() + 0.5) / (len(z) + 1)).logit().reshape(1)


@dataclass(frozen=True)
class Nominal(Variable):
    """A column of unordered codes 0 .. categories - 1, with a one-hot input and a softmax output.

    Args:
        categories: The number of codes, which is also the number of inputs and of outputs.

    Examples:
        >>> ar.NADEModule([ar.Nominal(3), ar.Binary()])().enumerate_support().shape
        torch.Size([6, 2])
    """

    categories: int

    def __post_init__(self) -> None:
        self._set(categories=checks.whole("categories", self.categories, 1))

    @property
    def inputs(self) -> int:
        return self.categories

    @property
    def outputs(self) -> int:
        return self.categories

    @property
    def states(self) -> int:
        return self.categories

    def contains(self, x: Tensor) -> Tensor:
        return x == x.floor().clamp(0, self.categories - 1)

    def expects(self) -> str:
        return f"a code from 0 to {self.categories - 1}"

    def encode(self, z: Tensor) -> Tensor:
        return (z.unsqueeze(-1) == torch.arange(self.categories, device=z.device)).to(z.dtype)

    def log_prob(self, outputs: Tensor, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        code = x.long().clamp(0, self.categories - 1)
        return _take(outputs.log_softmax(-1), code).where(code == x, -math.inf)

    def draw(self, outputs: Tensor, noise: Noise, loc: Tensor, scale: Tensor) -> Tensor:
        return _pick(outputs, noise[0]).to(outputs.dtype)

    def start(self, z: Tensor) -> Tensor:
        if not len(z):
            return z.new_zeros(self.categories)
        logits = (z.long().bincount(minlength=self.categories).to(z.dtype) + 0.5).log()
        return logits - logits.mean()


class Mixture(Variable):
    """A location-scale mixture. Its outputs are logits, then locations, then raw scales."""

    scaled = True
    components: int

    @property
    def logits(self) -> int:
        """How many of the outputs are logits."""
        return self.components

    @property
    def outputs(self) -> int:
        return self.logits + 2 * self.components

    @property
    def locations(self) -> slice:
        """Which of the outputs are locations."""
        return slice(self.logits, self.logits + self.components)

    def parts(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, locations and positive scales (before any floor), each (K, ...)."""
        # Torch is several times faster along a long last dimension than along a short one.
        sizes = [self.logits, self.components, self.components]
        logits, locations, raw = outputs.movedim(-1, 0).contiguous().split(sizes)
        return logits if self.logits else torch.zeros_like(raw), locations, F.softplus(raw)

    def start(self, z: Tensor) -> Tensor:
        """Equal weights, with the components on evenly spaced quantiles."""
        k = self.components
        levels = (torch.arange(k, dtype=z.dtype, device=z.device) + 0.5) / k
        normal = torch.special.ndtri(levels)
        if len(z) > 1:  # the normal part keeps components apart where quantiles tie
            locations = 0.9 * z.sort().values[(levels * len(z)).long()] + 0.1 * normal
            spread = min(max(float(z.std()), 10 * SCALE_FLOOR), 1.0)
        else:
            locations, spread = normal, 1.0
        raw = math.log(math.expm1(spread * k**-0.4))
        return torch.cat([z.new_zeros(self.logits), locations, z.new_full((k,), raw)])


@dataclass(frozen=True)
class Real(Mixture):
    """A column of real numbers, whose conditional is a mixture.

    It has one input, and 3K outputs (2K with equal weights): logits, locations and raw scales.
    A component's scale is ``softplus(raw) + 0.001``, in units of the column's scale.

    Args:
        components: K, the number of mixture components.
        family: ``"gaussian"`` or ``"laplace"``.
        equal_weights: Fix the mixture weights at 1/K.

    Examples:
        >>> module = ar.NADEModule([ar.Binary(), ar.Real(components=3, family="laplace")])
        >>> module.output_bias.shape
        torch.Size([10])
    """

    _: KW_ONLY
    components: int = 10
    family: str = "gaussian"
    equal_weights: bool = False

    discrete = False

    def __post_init__(self) -> None:
        self._set(
            components=checks.whole("components", self.components, 1),
            family=checks.choice("family", self.family, ("gaussian", "laplace")),
            equal_weights=checks.flag("equal_weights", self.equal_weights),
        )

    @property
    def logits(self) -> int:
        return 0 if self.equal_weights else self.components

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite()

    def expects(self) -> str:
        return "a finite number"

    def log_prob(self, outputs: Tensor, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        z = standardize(x, loc, scale)
        logits, locations, scales = self.parts(_align(outputs, z))
        scales = scales + SCALE_FLOOR
        distance = (z - locations) / scales
        if self.family == "gaussian":
            energy, constant = 0.5 * distance * distance, math.sqrt(2 * math.pi)
        else:
            energy, constant = distance.abs(), 2.0
        return _mix(logits, -(energy + scales.log())) - (constant * scale).log()

    def noise(self, like: Tensor) -> Noise:
        uniform = torch.rand_like(like)
        if self.family == "gaussian":
            return uniform, torch.randn_like(like)
        return uniform, torch.log1p(-torch.rand_like(like)) - torch.log1p(-torch.rand_like(like))

    def draw(self, outputs: Tensor, noise: Noise, loc: Tensor, scale: Tensor) -> Tensor:
        _, location, spread = _component(self.parts(outputs), noise[0])
        return loc + scale * (location + (spread + SCALE_FLOOR) * noise[1])


@dataclass(frozen=True)
class Integer(Mixture):
    """A column of counts, ages or ratings: a logistic mixture integrated over unit bins.

    It has one input and 3K outputs: logits, locations and raw scales. Mass beyond a bound falls
    on that bound. Where K > 1, the first component is measured in bins rather than in the
    column's scale, so it can sit on a single value however widely the others spread. With both
    bounds and at most 4,096 values the variable is finite: it can be enumerated and summed over.

    Args:
        low: The lowest value, if there is one.
        high: The highest value, if there is one.
        components: K, the number of mixture components.

    Examples:
        >>> rating = ar.NADEModule([ar.Integer(low=1, high=5)])()
        >>> round(rating.log_prob(torch.arange(1, 6)[:, None]).exp().sum().item(), 4)
        1.0
    """

    _: KW_ONLY
    low: int | None = None
    high: int | None = None
    components: int = 10

    def __post_init__(self) -> None:
        low = None if self.low is None else checks.whole("low", self.low)
        high = None if self.high is None else checks.whole("high", self.high, low)
        self._set(low=low, high=high, components=checks.whole("components", self.components, 1))

    @property
    def bounds(self) -> tuple[float, float]:
        """The bounds, infinite where there is none."""
        return (
            -math.inf if self.low is None else float(self.low),
            math.inf if self.high is None else float(self.high),
        )

    @property
    def states(self) -> int | None:
        low, high = self.bounds
        return int(high - low) + 1 if high - low < MAX_STATES else None

    @property
    def first(self) -> int:
        return self.low or 0

    def contains(self, x: Tensor) -> Tensor:
        return (x == x.floor().clamp(*self.bounds)) & x.isfinite()

    def expects(self) -> str:
        return "a whole number from {:.0f} to {:.0f}".format(*self.bounds)

    def log_prob(self, outputs: Tensor, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        offset = x - loc
        logits, locations, scales = self.parts(_align(outputs, offset))
        k = torch.arange(self.components, device=x.device).reshape(-1, *[1] * (logits.dim() - 1))
        unit = self._unit(k, scale)
        width = 1 / (unit * scales + BIN_FLOOR)  # of a bin, in units of the component's scale
        centre = (offset - unit * locations) * width
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)) never cancels.
        bottom, top = x <= self.bounds[0], x >= self.bounds[1]
        mass = (
            F.logsigmoid(centre + width / 2).masked_fill(top, 0)
            + F.logsigmoid(width / 2 - centre).masked_fill(bottom, 0)
            + (-torch.expm1(-width)).log().masked_fill(bottom.logical_or(top), 0)
        )
        return _mix(logits, mass).where(self.contains(x), -math.inf)

    def noise(self, like: Tensor) -> Noise:
        return torch.rand_like(like), _logistic(like)

    def draw(self, outputs: Tensor, noise: Noise, loc: Tensor, scale: Tensor) -> Tensor:
        k, location, spread = _component(self.parts(outputs), noise[0])
        unit = self._unit(k, scale)
        offset = unit * location + (unit * spread + BIN_FLOOR) * noise[1]
        return (loc.double() + offset).round().clamp(*self.bounds).to(outputs.dtype)

    def start(self, z: Tensor) -> Tensor:
        outputs = super().start(z)
        _, locations, raw = outputs.chunk(3)
        raw -= 0.7  # a logistic is 1.8 times as wide as a Gaussian of the same scale
        if self.components > 1:  # the first component starts on loc, with the share of rows there
            share = ((z == 0).to(z.dtype).sum() + 1) / (len(z) + self.components)
            outputs[0], locations[0], raw[0] = share.logit() + math.log(len(raw) - 1), 0.0, -2.0
        return outputs

    def _unit(self, component: Tensor, scale: Tensor) -> Tensor:
        return scale if self.components == 1 else scale.where(component > 0, 1.0)


def standardize(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """User's units to network units."""
    return (x - loc) / scale


def _logistic(like: Tensor) -> Tensor:
    return torch.rand_like(like).logit(eps=torch.finfo(like.dtype).eps / 4)


def _align(outputs: Tensor, x: Tensor) -> Tensor:
    """Give ``outputs`` (..., O) at least as many leading dimensions as ``x`` has."""
    return outputs[(None,) * (x.dim() + 1 - outputs.dim())]


def _take(values: Tensor, index: Tensor) -> Tensor:
    """``values[..., index]``, with the leading dimensions broadcast."""
    shape = checks.broadcast("parameters and values", values.shape[:-1], index.shape)
    return values.expand(*shape, -1).gather(-1, index.expand(shape).unsqueeze(-1)).squeeze(-1)


def _pick(logits: Tensor, uniform: Tensor) -> Tensor:
    """Invert the CDF of softmax(logits). A category of probability zero is never picked."""
    total = logits.softmax(-1).cumsum(-1)
    return (total[..., :-1] <= uniform.unsqueeze(-1) * total[..., -1:]).sum(-1)


def _component(parts: tuple[Tensor, ...], uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pick a component, and return its index, location and scale."""
    logits, locations, scales = (part.movedim(0, -1) for part in parts)
    k = _pick(logits, uniform)
    return k, _take(locations, k), _take(scales, k)


def _mix(logits: Tensor, log_densities: Tensor) -> Tensor:
    return (logits.log_softmax(0) + log_densities).logsumexp(0)
