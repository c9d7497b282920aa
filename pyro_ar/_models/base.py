"""What every distribution shares: shapes, validation, scoring, sampling and enumeration."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._layout import Layout, take
from .._variables import MAX_STATES

MAX_ENUMERATED = 2**20

TensorMap = Callable[[Tensor, int], Tensor]  # a tensor and its number of event dimensions


class RowDistribution(TorchDistribution):
    """An immutable distribution over rows of D typed cells."""

    has_rsample = False
    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    _like: Tensor  # any parameter, for its dtype and device

    def __init__(self, layout: Layout, batch_shape: torch.Size, validate_args: bool | None) -> None:
        self._layout = layout
        super().__init__(batch_shape, torch.Size([len(layout)]), validate_args=False)
        self._validate_args = type(self)._validate_args if validate_args is None else validate_args

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        return self._layout.support

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        """True up to 4,096 distinct rows, so that Pyro enumerates only what it can afford."""
        return self._layout.joint_states <= MAX_STATES

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible row, with shape (states, *batch_shape, D), or 1s for the batch."""
        states = self._layout.joint_states
        if states > MAX_ENUMERATED:
            found = "a column is not finite" if states == math.inf else "this model has more"
            raise ValueError(f"enumerate_support lists at most 2**20 rows, but {found}")
        index = torch.arange(int(states), device=self._like.device)
        radix = torch.as_tensor(self._layout.states, device=index.device)
        values = self._layout.unravel(index, radix).to(self._like.dtype)
        values = values.reshape(-1, *[1] * len(self.batch_shape), len(radix))
        return values.expand(-1, *self.batch_shape, -1) if expand else values

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        """A copy with a larger ``batch_shape``. It shares the weights, and does not expand them."""
        new, old = copy.copy(self), self.batch_shape
        new._batch_shape = torch.Size(batch_shape)
        pairs = zip(reversed(old), reversed(new.batch_shape), strict=False)
        if len(batch_shape) < len(old) or any(b < 0 or a not in (1, b) for a, b in pairs):
            raise ValueError(f"cannot expand batch_shape {tuple(old)} to {tuple(batch_shape)}")
        return new

    def _value(self, value: Tensor, *, missing: bool = False, name: str = "value") -> Tensor:
        """Check a user's rows, and give them the dtype of the parameters."""
        checks.ends_with(name, checks.tensor(name, value), self.event_shape)
        value = value.to(self._like.dtype)
        if self._validate_args:
            self._layout.check(name, value, missing=missing)
        return value

    def _shape(self, value: Tensor) -> torch.Size:
        return checks.broadcast(
            "the value and the distribution", value.shape[:-1], self.batch_shape
        )

    def __copy__(self) -> Self:
        new = object.__new__(type(self))
        new.__dict__.update(self.__dict__)
        return new

    def __repr__(self) -> str:
        shapes = f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)}"
        return f"{type(self).__name__}({shapes})"


class Density(RowDistribution):
    """A model: a distribution that can score complete rows cell by cell."""

    def log_prob(self, value: Tensor) -> Tensor:
        """The exact log-density (...) of rows (..., D), in nats and in the user's units."""
        return self.log_prob_by_variable(value).sum(-1)

    def log_prob_by_variable(self, value: Tensor) -> Tensor:
        """Each cell's share (..., D) of ``log_prob``: its log-density given the earlier cells."""
        value = self._value(value)
        shape = self._shape(value)
        terms = self._log_conditionals(value)
        return terms if terms.shape[:-1] == shape else terms.expand(*shape, -1)

    @abstractmethod
    def _log_conditionals(self, x: Tensor) -> Tensor:
        """``log_prob_by_variable`` without checks. The result broadcasts to the batch shape."""

    def _map(self, function: TensorMap) -> Self:
        """A copy with ``function`` applied to every tensor."""
        new = copy.copy(self)
        for name, constraint in self.arg_constraints.items():
            if (tensor := getattr(self, name)) is not None:
                setattr(new, name, function(tensor, constraint.event_dim))
        new._like = getattr(new, next(iter(self.arg_constraints)))
        return new

    def _select(self, batch_shape: torch.Size, rows: Tensor) -> Self:
        """The distributions at the flat positions ``rows`` of ``batch_shape``."""

        def select(tensor: Tensor, event_dim: int) -> Tensor:
            batch, event = (
                tensor.shape[: tensor.dim() - event_dim],
                tensor.shape[tensor.dim() - event_dim :],
            )
            if math.prod(batch) == 1:
                return tensor.reshape(event) if batch else tensor
            own = torch.arange(math.prod(batch), device=rows.device).reshape(batch)
            return tensor.reshape(own.numel(), *event)[own.expand(batch_shape).take(rows)]

        new = self._map(select)
        new._batch_shape = rows.shape
        return new

    def _tensors(self) -> list[tuple[Tensor, int]]:
        found: list[tuple[Tensor, int]] = []

        def note(tensor: Tensor, event_dim: int) -> Tensor:
            found.append((tensor, event_dim))
            return tensor

        self._map(note)
        return found

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(tensor for tensor, _ in self._tensors())
        return self.__dict__


class Autoregressive(Density):
    """p(x) as the product of p(x_i | the variables before i).

    A model supplies two primitives: ``_log_conditionals``, for all the conditionals of a known row
    at once, and ``_sweep``, for some steps of a sequential pass.
    """

    _triangular = ""  # the parameter whose entries count only where an input precedes an output

    @abstractmethod
    def _sweep(self, x: Tensor, start: int, stop: int) -> tuple[Tensor, Callable[[], Tensor]]:
        """Draw the NaN cells in positions ``start`` to ``stop``, each given the cells before it.

        ``x`` (..., D) has the whole batch shape, and no NaN before ``start``. Returns the new rows
        and a function for the log-conditionals (..., stop - start) of those positions, which
        plain sampling has no need to pay for. Call it without gradients.
        """

    @property
    def order(self) -> Tensor:
        """The column (D,) that is generated at each position."""
        return torch.tensor(self._layout.order, device=self._like.device)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw rows (*sample_shape, *batch_shape, D) by ancestral sampling."""
        shape = self._extended_shape(torch.Size(sample_shape))
        self._refuse_nan()
        with torch.no_grad():
            blank = torch.full(shape, math.nan, dtype=self._like.dtype, device=self._like.device)
            return self._sweep(blank, 0, len(self._layout))[0].detach()  # tracing ignores no_grad

    def _relevant(self, known: Tensor) -> Tensor:
        """The cells (..., D) that are known or can affect one. The rest sum to 1 and drop out."""
        later = take(known, self._layout.order).flip(-1).cumsum(-1).flip(-1) > 0
        return take(later, self._layout.rank)

    def _settle(self, evidence: Tensor) -> Tensor:
        """Fill in the unknown cells that the model itself fixes."""
        return evidence

    @property
    def _typical(self) -> Tensor:
        """A row (..., D) of values that are safe to compute with."""
        return self._like.new_zeros(len(self._layout))

    @property
    def _working_width(self) -> int:
        """How many numbers, besides the outputs, a row needs while it is scored."""
        return 0

    @classmethod
    def infer_shapes(cls, **arg_shapes: Any) -> tuple[torch.Size, torch.Size]:
        """The batch and event shapes for arguments of these shapes; ``variables`` goes as (D,)."""
        shapes = {name: torch.Size(s) for name, s in arg_shapes.items() if s is not None}
        batches = [
            s[: -cls.arg_constraints[n].event_dim]
            for n, s in shapes.items()
            if n in cls.arg_constraints
        ]
        by_column = [
            shapes[n][-1:] for n in ("variables", "order", "bias", "loc", "scale") if shapes.get(n)
        ]
        event_shape = by_column[0] if by_column else shapes["input_weight"][-2:-1]
        return checks.broadcast("the parameters", *batches), event_shape

    def _keep(self, **parameters: tuple[Tensor | None, Sequence[int]]) -> torch.Size:
        """Check and store parameters, each given with its event shape. Return the batch shape."""
        batches = []
        for name, (tensor, event_shape) in parameters.items():
            setattr(self, name, tensor)
            if tensor is None:
                continue
            checks.ends_with(name, checks.tensor(name, tensor), event_shape)
            if not tensor.is_floating_point() or tensor.dtype != self._like.dtype:
                raise TypeError(
                    f"the parameters must share one float dtype, but {name} is {tensor.dtype} "
                    f"and {next(iter(parameters))} is {self._like.dtype}"
                )
            batches.append(tensor.shape[: -len(event_shape)])
        return checks.broadcast("the parameters", *batches)

    def _refuse_nan(self) -> None:
        """With validation on, refuse NaN in a parameter, bar the ignored entries of one."""
        for name in self.arg_constraints if self._validate_args else ():
            if (tensor := getattr(self, name)) is None or not checks.has_nan(tensor):
                continue
            if name == self._triangular:
                tensor = tensor.where(self._layout.precedes(tensor.device), 0)
            if checks.has_nan(tensor):
                raise ValueError(f"{name} holds NaN")

    def _validating(self) -> Self:
        """Follow Pyro's setting, for a module, which spares each call a pass over its weights.

        A NaN weight shows in ``log_prob`` by itself. Sampling and inference, where it would not,
        call ``_refuse_nan``.
        """
        self._validate_args = type(self)._validate_args
        return self


def make_picklable(tensors: Iterable[Tensor]) -> None:
    """Drop the weak reference that Pyro attaches to a parameter each time it is registered."""
    for tensor in tensors:
        tensor.__dict__.pop("unconstrained", None)
