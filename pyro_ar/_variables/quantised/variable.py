"""The variable type of a table's numeric column: a quantised mixture with point masses."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from ..._tensors import precise, widened
from ..mixture import starting_components
from ..real import Real
from ..units import Units
from ..variable import Variable
from .conditional import QuantisedMixture
from .description import Description
from .statistics import StatisticArrays, Statistics
from .tapered import LOGISTIC_DEVIATION, NORMAL_DEVIATION

RANKED_SHARE = 0.2  # of the weight at the start, since straight lines explain most relations
LEAST_RANKED_SHARE = 1e-5  # from which training can still raise it
LEAST_SPACING = 0.2  # of the usual one between components: just enough to tell them apart
MODES_SHARE = 0.9  # of a cluster's cells, which start in its own component
COPIED_SHARE = 0.03  # of each copy source at the start: enough for a gradient to find it


@dataclass(frozen=True, repr=False)
class Quantised(Description, Variable):
    """Point masses on some spikes, plus a logistic mixture that is cut to a range and rounded.

    Half of the components live in the network's units, where straight lines stay straight. The
    others live on the normal scores of the column's ranks, where any shape is a bell. There is
    also a point mass on the value of each copy source, and a fixed component on each tight cluster.

    The outputs are the copy sources' values, or NaN; the logits of the spikes, of the copy sources,
    of the modes and of the components; and the components' locations and raw scales.

    Its ``support`` holds what it can draw. It still ``contains`` any finite number, and gives one
    outside the support the score of the nearest value inside, plus a penalty.
    """

    discrete = False
    scaled = True

    def statistics(self, like: Tensor) -> Statistics:
        """Its fields as tensors of the same dtype and device."""
        return self._arrays.like(like)

    @property
    def outputs(self) -> int:
        return len(self.spikes) + 2 * len(self.partners) + len(self.modes) + 6 * self.components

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
        return slice(self.outputs - 4 * self.components, self.outputs - 3 * self.components)

    @property
    def support(self) -> constraints.Constraint:
        return GridSupport(self) if self.rounded else self.line

    @property
    def line(self) -> constraints.Constraint:
        """The numbers between its ends, whether or not rounding allows them."""
        return Real(low=self.ends[0], high=self.ends[1]).support

    def conditional(self, outputs: Tensor, units: Units) -> QuantisedMixture:
        return self.mean_of_members(outputs.unsqueeze(-2), units)

    def mean_of_members(self, outputs: Tensor, units: Units) -> QuantisedMixture:
        """The mean (...) of the conditionals of M members' ``outputs`` (..., M, O)."""
        return QuantisedMixture(self, self.statistics(widened(outputs)), outputs, units)

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite()

    def can_draw(self, x: Tensor) -> Tensor:
        """A value that has been through float32 still counts."""
        wide = precise(x)
        if self.rounded:
            return ~self.statistics(wide).grid.meant(wide).isnan() & x.isfinite()
        return (self.low <= x) & (x <= self.high)

    def expects(self) -> str:
        return "a finite number"

    def start(self, z: Tensor) -> Tensor:
        """The spikes at their shares, and each scale's components on evenly spaced quantiles."""
        count = self.components
        in_modes = [MODES_SHARE * share for _, _, share in self.modes]
        rest = (1 - sum(self.shares) - sum(in_modes)) / count
        weights = [*self.shares, *[COPIED_SHARE] * len(self.partners), *in_modes]
        weights += [rest * (1 - RANKED_SHARE)] * count + [rest * RANKED_SHARE] * count
        linear, linear_scales = starting_components(z, count)
        ranked, ranked_scales = starting_components(z[:0], count)
        scales = torch.cat([linear_scales / LOGISTIC_DEVIATION, ranked_scales / NORMAL_DEVIATION])
        slots = z.new_zeros(len(self.partners))
        return torch.cat([slots, z.new_tensor(weights).log(), linear, ranked, scales.expm1().log()])

    def for_regression(self, outputs: Tensor, unexplained: float) -> Tensor:
        """The less is unexplained, the nearer to one broad mode on the linear scale.

        A ranked component keeps some weight on the whole range, and its tails reach across the gaps
        between groups. Even a thousandth of the mass there would blur a narrow conditional.
        """
        outputs = outputs.clone()
        rows = outputs[-6 * self.components :].view(6, -1)
        linear_logits, ranked_logits, locations, _, raw_scales, _ = rows
        share = max(RANKED_SHARE * unexplained**3, LEAST_RANKED_SHARE)
        linear_logits += math.log((1 - share) / (1 - RANKED_SHARE))
        ranked_logits += math.log(share / RANKED_SHARE)
        locations.copy_(locations.mean().lerp(locations, max(unexplained, LEAST_SPACING)))
        wider = self.components ** (0.4 * (1 - unexplained))  # they no longer lie side by side
        raw_scales.copy_((F.softplus(raw_scales) * wider).expm1().log())
        return outputs

    @functools.cached_property
    def _arrays(self) -> StatisticArrays:
        return StatisticArrays([self])

    def __repr__(self) -> str:
        values = f"values={len(self.listed)}" if self.listed else f"step={self.step:g}"
        low, high = self.ends
        return f"Quantised(low={low:g}, high={high:g}, {values}, spikes={len(self.spikes)})"


class GridSupport(constraints.Constraint):
    """The values of a rounded ``Quantised`` variable."""

    is_discrete = True

    def __init__(self, variable: Quantised) -> None:
        self.variable = variable

    def check(self, value: Tensor) -> Tensor:
        return self.variable.can_draw(value)

    def __repr__(self) -> str:
        return f"GridSupport({self.variable})"
