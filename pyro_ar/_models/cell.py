"""One cell's conditional as a Pyro distribution."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._tensors import widened
from .._variables import Conditional, Noise, Uniforms, Variable
from . import handlers
from .deferred import Deferred, Drawable
from .supports import Values

MISSING_HINT = "; NanMasked, posterior and the obs of sample_sites take missing cells"


class OnValues(NamedTuple):
    """A few numbers, whose positions follow a conditional."""

    support: Values
    positions: Drawable

    @property
    def like(self) -> Tensor:
        return self.positions.like

    def log_prob(self, x: Tensor) -> Tensor:
        return self.positions.log_prob(self.support.index(x).to(x.dtype))

    def draw(self, uniforms: Uniforms) -> Tensor:
        return self.support.values[self.positions.draw(uniforms).long()]


class CellDistribution(TorchDistribution):
    """A scalar distribution in the user's units. ``label`` is how errors name the cell."""

    arg_constraints: ClassVar = {}

    def __init__(
        self,
        label: str,
        variable: Variable,
        conditional: Drawable,
        batch_shape: torch.Size,
        support: constraints.Constraint | None = None,
    ) -> None:
        self._support = variable.support if support is None else support
        self._start_support = self._support
        self._label = label
        self._variable = variable
        self._conditional = conditional
        self._like = conditional.like
        self._enumerated_shape = torch.Size()  # what a start leaves out of the batch shape
        self.has_enumerate_support = variable.states is not None
        super().__init__(batch_shape)

    def startable(self, centred: constraints.Constraint) -> Self:
        """A continuous site as Pyro's ``init_to_*`` strategies should see it.

        NUTS takes the shape of a latent from a run in which the labels are already enumerated, and
        would move a separate number for each combination of them. So the batch shape and the draws
        leave those dimensions out, while ``log_prob`` keeps them. The start is chosen in the
        coordinates of ``centred``, whatever the site's own support.
        """
        new = copy.copy(self)
        new._start_support = centred
        if enumerated := handlers.enumerated_dims(self.batch_shape):
            cut = len(self.batch_shape) + max(enumerated) + 1
            new._enumerated_shape = self.batch_shape[:cut]
            new._batch_shape = self.batch_shape[cut:]
        return new

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._start_support if handlers.starting() else self._support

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

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        like = self._like.new_empty((*sample_shape, *self._whole_shape))
        drawn = self._conditional.draw(Noise().uniforms(like)).detach()
        return self._unenumerated(drawn, len(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if isinstance(self._support, Values):
            value = listed_value(self._label, self._support, value, self._validate_args)
        else:
            value = cell_value(self._label, self._variable, value, self._like, self._validate_args)
        shape = self._shape_with(value)
        return self._conditional.log_prob(value).expand(shape)

    def cdf(self, value: Tensor) -> Tensor:
        value = as_number(self._label, value, self._like)
        shape = self._shape_with(value)
        return self._complete().cdf(value).where(~value.isnan(), math.nan).expand(shape)

    def icdf(self, value: Tensor) -> Tensor:
        q = probabilities("value", as_number(self._label, value, widened(self._like)))
        shape = self._shape_with(q)
        return self._complete().icdf(q).expand(shape)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if isinstance(self._support, Values):
            values = self._support.values
        else:
            values = self._variable.values(self._like)
        values = values.reshape(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values

    def _moment(self, which: int) -> Tensor:
        """NaN for unordered codes, which have none."""
        moment = self._complete().moments()[which].expand(self._whole_shape)
        return self._unenumerated(moment if self._variable.ordered else moment * math.nan, 0)

    def _complete(self) -> Conditional:
        """The conditional, if it has moments and quantiles. Pyro's starts catch the error."""
        own = self._conditional
        conditional = own.resolved() if isinstance(own, Deferred) else own
        if not isinstance(conditional, Conditional):
            raise NotImplementedError(f"{self._label} has only log_prob and sample")
        return conditional

    @property
    def _whole_shape(self) -> torch.Size:
        return self._enumerated_shape + self.batch_shape

    def _unenumerated(self, values: Tensor, sample_dims: int) -> Tensor:
        """The values that go with the first combination of the enumerated labels."""
        return values[(slice(None),) * sample_dims + (0,) * len(self._enumerated_shape)]

    def _shape_with(self, value: Tensor) -> torch.Size:
        return checks.broadcast(f"{self._label} and its value", value.shape, self._whole_shape)

    def __repr__(self) -> str:
        return f"Conditional({self._label}, batch_shape={tuple(self.batch_shape)})"


def cell_value(
    label: str, variable: Variable, value: Any, like: Tensor, validate: bool = True
) -> Tensor:
    """A user's number or tensor for one cell, checked against its support."""
    value = as_number(label, value, like)
    if validate and not checks.holds(valid := variable.contains(value)):
        found = value[~valid][0].item()
        hint = MISSING_HINT if math.isnan(found) else ""
        raise ValueError(f"{label} was given {found:.9g}, expected {variable.expects()}{hint}")
    return value


def listed_value(label: str, support: Values, value: Any, validate: bool = True) -> Tensor:
    """A user's number or tensor for a cell that takes one of a few numbers."""
    value = as_number(label, value, support.values)
    if validate and not checks.holds(valid := support.check(value)):
        raise ValueError(
            f"{label} was given {value[~valid][0].item():.9g}, expected one of "
            f"{support.values.tolist()}"
        )
    return value


def as_number(label: str, value: Any, like: Tensor) -> Tensor:
    """A user's number or tensor, in the dtype and on the device of ``like``."""
    if isinstance(value, Tensor):
        return value.to(like.device, like.dtype)
    if isinstance(value, np.ndarray):
        value = checks.array(label, value)
    try:
        return torch.as_tensor(value, dtype=like.dtype, device=like.device)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"{label} takes a number or a tensor, found {value!r}") from None


def probabilities(name: str, q: Tensor) -> Tensor:
    """Return ``q`` if it lies between 0 and 1."""
    if not checks.holds(valid := (q >= 0) & (q <= 1)):
        raise ValueError(f"{name} must be between 0 and 1, found {q[~valid][0].item():.9g}")
    return q
