"""A table's numeric column, with the range, rounding, spikes and shape that its values show."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._tensors import take
from .grid import Continuum, Grid, Listed, Steps
from .mixture import NARROWEST_START
from .row import Outputs
from .schema import Schema
from .spiked import COMPONENTS, Cell, Span, SpikedMixture, log_probs_together
from .units import UNSCALED, Units
from .variable import Variable

RANKED_SHARE = 0.2  # of the mixture's weight at the start
PARTNER_SHARE = 0.03  # of each partner's weight at the start
FLAGGED = 16  # the most spikes that are inputs of their own
HAIR = 1e-10  # of the spread: the length of the bin whose mass gives a density
HUGE = 1e30  # a number that every type can still score
DECAY = 4  # the power of the distance by which a score falls beyond the range


@dataclass(frozen=True, repr=False)
class Quantity(Variable):
    """Point masses on some spikes, plus a logistic mixture that is cut to a range and rounded.

    Half of the components live in the network's units, where straight lines stay straight. The
    others live on the normal scores of the column's ranks, where any shape is a bell. There is
    also a point mass on the value of each partner: a column that this one often equals.

    The outputs are the partners' values, or NaN; the logits of the spikes, of the partners and of
    the components; and the components' locations and raw scales.

    Any finite number can be scored. One that cannot be drawn gets the score of the nearest that
    can, plus a ``penalty``.

    Attributes:
        low: The lowest value.
        high: The highest value.
        knots: Ascending numbers, between which the rank scale is linear.
        scores: The normal score of each knot.
        listed: Every value, if they are few.
        step: Otherwise the distance between values, or 0 if they are not rounded.
        origin: One of those values.
        digits: Their decimal digits.
        spikes: Values with a logit of their own, the commonest first.
        shares: The probability of each spike at the start.
        partners: The columns whose value it may copy.
        below: The penalty for a number just below the range.
        above: The penalty for one just above it.
        between: The penalty for one that lies between values.
        spread: The distance that counts as far from the range.
    """

    low: float
    high: float
    knots: tuple[float, ...]
    scores: tuple[float, ...]
    listed: tuple[float, ...] = ()
    step: float = 0.0
    origin: float = 0.0
    digits: int = 0
    spikes: tuple[float, ...] = ()
    shares: tuple[float, ...] = ()
    partners: tuple[int, ...] = ()
    below: float = 0.0
    above: float = 0.0
    between: float = 0.0
    spread: float = 1.0

    discrete = False
    scaled = True

    @functools.cached_property
    def grid(self) -> Grid:
        """The values that can be drawn."""
        if self.listed:
            return Listed(self.listed)
        if self.step:
            return Steps(self.low, self.high, self.origin, self.step, self.digits)
        return Continuum(self.low, self.high)

    @functools.cached_property
    def whole(self) -> tuple[float, ...]:
        """The ``Span`` of all the values, as numbers."""
        low, high = torch.tensor(self.bounds, dtype=torch.float64, device="cpu")
        return tuple(map(float, self.span(low, high)))

    @property
    def rounded(self) -> bool:
        return self.grid.count < math.inf

    @property
    def outputs(self) -> int:
        return len(self.spikes) + 2 * len(self.partners) + 6 * COMPONENTS

    @property
    def bounds(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def has_point_masses(self) -> bool:
        return self.rounded or bool(self.spikes or self.partners)

    @property
    def resolution(self) -> float:
        return self.step

    @property
    def regressed(self) -> slice:
        return slice(self.outputs - 4 * COMPONENTS, self.outputs - 3 * COMPONENTS)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.real

    @property
    def feature_count(self) -> int:
        return 2 + min(len(self.spikes), FLAGGED)

    def features(self, x: Tensor) -> Tensor:
        """Further inputs (..., F) for numbers (...): the rank, and flags for the spikes."""
        value = self.grid.nearest(x).unsqueeze(-1)
        flags = value == x.new_tensor(self.spikes)
        return torch.cat([self.rank(value)[0], flags.any(-1, True), flags[..., :FLAGGED]], -1)

    def conditional(self, outputs: Tensor, units: Units) -> SpikedMixture:
        return SpikedMixture(self, outputs, units)

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite()

    def expects(self) -> str:
        return "a finite number"

    def span(self, first: Tensor, last: Tensor) -> Span:
        """Where the bins of the values from ``first`` to ``last`` lie."""
        start, end = self.grid.bins(first)
        if last is not first:
            end = self.grid.bins(last)[1]
        length = (end - start).clamp(min=self.step or HAIR * self.spread)
        (lower, upper), (slope, _) = self.rank(torch.stack([start, end]))
        cancels = upper - lower < torch.finfo(lower.dtype).eps ** (1 / 3)
        return Span(start, length, lower, (slope * length).where(cancels, upper - lower))

    def locate(self, x: Tensor) -> Cell:
        """All that the score of some numbers needs, apart from a network's outputs."""
        value = self.grid.nearest(x)
        per_length = 0.0 if self.rounded else -math.log(HAIR * self.spread)
        return Cell(
            value, self.span(value, value), self.penalty(x, value), torch.full_like(x, per_length)
        )

    def unpack(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The values (..., P) that have a point mass, and the outputs from their logits on."""
        spikes = outputs.new_tensor(self.spikes).expand(*outputs.shape[:-1], -1)
        if not self.partners:
            return spikes, outputs
        copied, rest = outputs.split([len(self.partners), self.outputs - len(self.partners)], -1)
        copied = copied.detach()
        unusable = self.grid.nearest(copied) != copied
        points = torch.cat([spikes, copied.masked_fill(unusable, math.nan)], -1)
        return points, rest.masked_fill(F.pad(points.isnan(), (0, 6 * COMPONENTS)), -math.inf)

    def penalty(self, x: Tensor, nearest: Tensor) -> Tensor:
        """What is added to the score of the ``nearest`` values to score the numbers ``x``."""
        inside = x.clamp(self.low, self.high)
        distance = (x - inside).abs()
        penalty = self.between * self.grid.strays(x, nearest).to(x.dtype)
        beyond = distance > 1e-6 * self.spread * self.rounded  # extra digits are not beyond it
        if not torch.jit.is_tracing() and checks.holds(~beyond):
            return penalty
        edge = torch.full_like(x, self.below).masked_fill(x > inside, self.above)
        return (edge + falloff(distance, self.spread)).where(beyond, penalty)

    def rank(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normal scores of numbers, and their slope."""
        return _interpolate(x, *x.new_tensor(self._line))

    def unrank(self, scores: Tensor) -> Tensor:
        """The numbers that have these normal scores."""
        return _interpolate(scores, *scores.new_tensor(self._line).flip(0))[0]

    def start(self, z: Tensor) -> Tensor:
        """The spikes at their shares, and each scale's components on evenly spaced quantiles."""
        count = COMPONENTS
        levels = (torch.arange(count, dtype=z.dtype, device=z.device) + 0.5) / count
        ranked = torch.special.ndtri(levels)
        linear = ranked
        spread = 1.0
        if len(z) > 1:
            spread = min(max(float(z.std()), NARROWEST_START), 1.0)
            linear = 0.9 * z.sort().values[(levels * len(z)).long()] + 0.1 * spread * ranked
        rest = (1 - sum(self.shares)) / count
        weights = [*self.shares, *[PARTNER_SHARE] * len(self.partners)]
        weights += [rest * (1 - RANKED_SHARE)] * count + [rest * RANKED_SHARE] * count
        scales = z.new_tensor([spread] * count + [1.0] * count) * 0.5 * count**-0.4
        slots = z.new_zeros(len(self.partners))
        return torch.cat([slots, z.new_tensor(weights).log(), linear, ranked, scales.expm1().log()])

    @functools.cached_property
    def _line(self) -> np.ndarray:
        return np.array([self.knots, self.scores])

    def __repr__(self) -> str:
        values = f"values={len(self.listed)}" if self.listed else f"step={self.step:g}"
        return (
            f"Quantity(low={self.low:g}, high={self.high:g}, {values}, spikes={len(self.spikes)})"
        )


def falloff(distance: Tensor, spread: float) -> Tensor:
    """How a score falls with the distance from what is possible. It is finite for any float."""
    finite = (distance + spread).clamp(max=torch.finfo(distance.dtype).max)
    return -DECAY * (finite.log() - math.log(spread))


def log_probs_of_rows(predicted: Outputs, x: Tensor) -> Tensor:
    """``predicted.log_prob`` of rows (N, D), sooner where many columns are quantities."""
    schema = predicted.schema
    outputs = predicted.outputs.split([variable.outputs for variable in schema], -1)
    terms = {}
    quantities = {k: v for k, v in enumerate(schema) if isinstance(v, Quantity)}
    if quantities:
        columns = np.array(list(quantities))
        own = [outputs[column] for column in columns]
        units = predicted.units.columns(columns)
        together = log_probs_together(list(quantities.values()), own, units, take(x, columns))
        terms = dict(zip(quantities, together.unbind(-1), strict=True))
    for column, variable in enumerate(schema):
        if column not in terms:
            units = predicted.units.column(column) if variable.scaled else UNSCALED
            terms[column] = variable.conditional(outputs[column], units).log_prob(x[:, column])
    return torch.stack([terms[column].to(x.dtype) for column in range(len(schema))], -1)


def partners_by_output(schema: Schema) -> np.ndarray:
    """For each output (O,), the column whose value belongs there, or -1."""
    partners = np.full(schema.outputs, -1)
    for variable, start in zip(schema, schema.output_start, strict=False):
        if isinstance(variable, Quantity):
            partners[start : start + len(variable.partners)] = variable.partners
    return partners


def nearest_known(variable: Variable, x: Tensor, surprise: float) -> tuple[Tensor, Tensor]:
    """The nearest values that any numeric type can draw, and the penalty for each that differs.

    ``surprise`` is the least penalty, for a type that has none of its own.
    """
    if isinstance(variable, Quantity):
        nearest = variable.grid.nearest(x)
        return nearest, variable.penalty(x, nearest)
    nearest = (x.round() if variable.discrete else x).clamp(*variable.bounds).clamp(-HUGE, HUGE)
    return nearest, (surprise + falloff((x - nearest).abs(), 1.0)).where(x != nearest, 0)


def _interpolate(x: Tensor, across: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """A rising broken line, continued straight beyond its ends, and its slope."""
    index = torch.bucketize(x.detach().contiguous(), across[1:-1], right=True)
    slope = (up.diff() / across.diff().clamp(min=torch.finfo(x.dtype).tiny ** 0.5))[index]
    return up[index] + slope * (x - across[index]), slope
