"""One cell's conditional as a Pyro distribution."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._tensors import widened
from .._variables import Conditional, Noise, Variable


class CellDistribution(TorchDistribution):
    """A scalar distribution in the user's units. ``label`` is how errors name the cell."""

    arg_constraints: ClassVar = {}

    def __init__(
        self,
        label: str,
        variable: Variable,
        conditional: Conditional,
        batch_shape: torch.Size,
        support: constraints.Constraint | None = None,
    ) -> None:
        self._support = variable.support if support is None else support
        self._label = label
        self._variable = variable
        self._conditional = conditional
        self._like = conditional.like
        self.has_enumerate_support = variable.states is not None
        super().__init__(batch_shape)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._support

    @property
    def mean(self) -> Tensor:
        return self._moment(0)

    @property
    def variance(self) -> Tensor:
        return self._moment(1)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        new = copy.copy(self)
        new._batch_shape = checks.expanded(self.batch_shape, batch_shape)
        return new

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            like = self._like.new_empty(self._extended_shape(torch.Size(sample_shape)))
            return self._conditional.draw(Noise().uniforms(like)).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        value = cell_value(self._label, self._variable, value, self._like, self._validate_args)
        shape = self._shape_with(value)
        return self._conditional.log_prob(value).expand(shape)

    def cdf(self, value: Tensor) -> Tensor:
        value = as_number(self._label, value, self._like)
        shape = self._shape_with(value)
        return self._conditional.cdf(value).where(~value.isnan(), math.nan).expand(shape)

    def icdf(self, value: Tensor) -> Tensor:
        q = probabilities("value", as_number(self._label, value, widened(self._like)))
        shape = self._shape_with(q)
        return self._conditional.icdf(q).expand(shape)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self._variable.values(self._like).reshape(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values

    def _moment(self, which: int) -> Tensor:
        """NaN for unordered codes, which have none."""
        moment = self._conditional.moments()[which].expand(self.batch_shape)
        return moment if self._variable.ordered else moment * math.nan

    def _shape_with(self, value: Tensor) -> torch.Size:
        return checks.broadcast(f"{self._label} and its value", value.shape, self.batch_shape)

    def __repr__(self) -> str:
        return f"Conditional({self._label}, batch_shape={tuple(self.batch_shape)})"


def cell_value(
    label: str, variable: Variable, value: Any, like: Tensor, validate: bool = True
) -> Tensor:
    """A user's number or tensor for one cell, checked against its support."""
    value = as_number(label, value, like)
    if validate and not checks.holds(valid := variable.contains(value)):
        found = value[~valid][0].item()
        hint = "; NanMasked and posterior take missing cells" if math.isnan(found) else ""
        raise ValueError(f"{label} was given {found:.9g}, expected {variable.expects()}{hint}")
    return value


def as_number(label: str, value: Any, like: Tensor) -> Tensor:
    """A user's number or tensor, in the dtype and on the device of ``like``."""
    if isinstance(value, Tensor):
        return value.to(like.device, like.dtype)
    try:
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{label} takes a number or a tensor, found {value!r}") from None


def probabilities(name: str, q: Tensor) -> Tensor:
    """Return ``q`` if it lies between 0 and 1."""
    if not checks.holds(valid := (q >= 0) & (q <= 1)):
        raise ValueError(f"{name} must be between 0 and 1, found {q[~valid][0].item():.9g}")
    return q
