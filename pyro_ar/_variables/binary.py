"""Columns of 0s and 1s."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import constraints

from .families import LOGISTIC
from .finite import Finite
from .noise import Uniforms
from .region import Region
from .units import Units
from .variable import BERNOULLI, Rule, Variable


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
    def bounds(self) -> tuple[float, float]:
        return 0, 1

    @property
    def support(self) -> constraints.Constraint:
        return constraints.boolean

    @property
    def rule(self) -> Rule:
        return Rule(BERNOULLI)

    def conditional(self, outputs: Tensor, units: Units) -> "Bernoulli":
        return Bernoulli(outputs.squeeze(-1))

    def deviate(self, uniforms: Uniforms) -> Tensor:
        return LOGISTIC.deviate(uniforms.choice)

    def contains(self, x: Tensor) -> Tensor:
        return x.addcmul(x, x, value=-1).logical_not()  # x - x**2 == 0: comparisons are slow

    def expects(self) -> str:
        return "0 or 1"

    def start(self, z: Tensor) -> Tensor:
        return ((z.sum() + 0.5) / (len(z) + 1)).logit().reshape(1)


class Bernoulli(Finite):
    """A 1 with the probability sigmoid(logit)."""

    def __init__(self, logit: Tensor) -> None:
        self.logit = logit

    @property
    def like(self) -> Tensor:
        return self.logit

    def log_probs(self) -> Tensor:
        return F.logsigmoid(torch.stack([-self.logit, self.logit], -1))

    def log_prob(self, x: Tensor) -> Tensor:
        sign = torch.rsub(x, -1, alpha=-2)  # 2x - 1, in one pass
        return F.logsigmoid(sign * self.logit)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        if region is not None:
            return super().draw(uniforms, region)
        return (self.logit + LOGISTIC.deviate(uniforms.choice) > 0).to(self.logit.dtype)
