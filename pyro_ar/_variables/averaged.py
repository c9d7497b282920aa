"""Mixtures of the conditionals in one batch."""

from torch import Tensor

from .._tensors import log_sum, pick, widened
from .conditional import Condition, Conditional, pooled
from .noise import Uniforms
from .region import Region
from .units import Units
from .variable import Variable


class Averaged(Conditional):
    """The mean (...) of ``parts`` (..., K), with ``log_weights`` (..., K) that sum to 1."""

    def __init__(self, parts: Conditional, log_weights: Tensor) -> None:
        self.parts = parts
        self.log_weights = log_weights

    @property
    def like(self) -> Tensor:
        return self.parts.like[..., 0]

    def log_prob(self, x: Tensor) -> Tensor:
        return log_sum(self.log_weights + self.parts.log_prob(x.unsqueeze(-1)), [-1])

    def log_mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        own = self.parts.log_mass_between(low.unsqueeze(-1), high.unsqueeze(-1))
        return log_sum(self.log_weights + own, [-1])

    def moments(self) -> tuple[Tensor, Tensor]:
        means, variances = self.parts.moments()
        weights = self.log_weights.exp().expand_as(means)
        return pooled(*(part.movedim(-1, 0) for part in (weights, means, variances)))

    def ends(self) -> tuple[Tensor, Tensor] | None:
        ends = self.parts.ends()
        return ends if ends is not None and not ends[0].dim() else None

    def search(self, reaches: Condition, like: Tensor, tries: int) -> Tensor:
        return self.parts.search(reaches, like, tries // self.log_weights.shape[-1])


class MemberMean(Averaged):
    """The plain mean of the conditionals that M members' ``outputs`` (..., M, O) stand for."""

    def __init__(self, variable: Variable, outputs: Tensor, units: Units) -> None:
        self.variable = variable
        self.outputs = outputs
        self.units = units
        equal = outputs.new_zeros(outputs.shape[-2]).log_softmax(0)
        super().__init__(variable.conditional(outputs, units.unsqueeze(-1)), equal)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        """Pick a member, and draw from it with what is left of the uniform that picked it."""
        log_weights = self.log_weights
        if region is not None:
            log_weights = self.parts.log_mass(region.unsqueeze()).nan_to_num()
        choice = uniforms.choice.unsqueeze(-1)
        member = pick(log_weights, uniforms.choice).unsqueeze(-1)
        shares = widened(log_weights).softmax(-1).expand(*member.shape[:-1], -1)
        left = (shares.cumsum(-1) - choice).gather(-1, member) / shares.gather(-1, member)
        rest = Uniforms((1 - left[..., 0]).clamp(0, 1 - 2**-24), uniforms.place)
        outputs = self.outputs[(None,) * (member.dim() + 1 - self.outputs.dim())]
        own = outputs.take_along_dim(member.unsqueeze(-1), -2).squeeze(-2)
        return self.variable.conditional(own, self.units).draw(rest, region)


def mean_of_members(variable: Variable, outputs: Tensor, units: Units) -> Conditional:
    """The conditionals (...) of one or more members' ``outputs`` (..., M, O)."""
    if outputs.shape[-2] == 1:
        return variable.conditional(outputs.squeeze(-2), units)
    return MemberMean(variable, outputs, units)
