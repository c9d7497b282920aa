"""Columns of unordered codes."""

from dataclasses import dataclass

from torch import Tensor

from .. import _checks as checks
from .finite import Softmax
from .units import Units
from .variable import SOFTMAX, Rule, Variable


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

    ordered = False
    one_hot = True

    def __post_init__(self) -> None:
        self._set(categories=checks.size("categories", self.categories))

    @property
    def outputs(self) -> int:
        return self.categories

    @property
    def bounds(self) -> tuple[float, float]:
        return 0, self.categories - 1

    @property
    def states(self) -> int:
        return self.categories

    @property
    def rule(self) -> Rule:
        return Rule(SOFTMAX, logits=self.categories)

    def conditional(self, outputs: Tensor, units: Units) -> Softmax:
        return Softmax(outputs)

    def contains(self, x: Tensor) -> Tensor:
        return x == x.floor().clamp(*self.bounds)

    def expects(self) -> str:
        return f"a code from 0 to {self.categories - 1}"

    def start(self, z: Tensor) -> Tensor:
        if not len(z):
            return z.new_zeros(self.categories)
        logits = (z.long().bincount(minlength=self.categories).to(z.dtype) + 0.5).log()
        return logits - logits.mean()
