"""``Chain``: a model as the chain rule's conditionals, which is all that a solver may ask of it."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from .. import _checks as checks
from .._tensors import take
from .._variables import Conditional, Noise, Schema, Uniforms, Units
from .._variables.row import Conditionals

TensorMap = Callable[[Tensor, int], Tensor]  # of a tensor and its number of event dimensions


class Swept(NamedTuple):
    """The result of a sweep."""

    rows: Tensor  # (..., D)
    conditionals: Conditionals  # of the positions that it passed


class Factor(Protocol):
    """One column's conditional, where that depends on a few parents alone."""

    @property
    def parents(self) -> tuple[int, ...]:
        """Their columns."""

    def conditional(self, parents: Sequence[Tensor]) -> Conditional:
        """Given their values, as tensors (...) that broadcast."""

    def map(self, function: TensorMap) -> Self:
        """The same factor, with a function applied to each of its tensors."""


class Chain(ABC):
    """p(x) as the product of p(x_i | the columns before i), for a batch of models.

    A model supplies two primitives: ``conditionals``, for all the cells of a known row at once, and
    ``sweep``, for some steps of a sequential pass. It checks no values, and is never changed.
    """

    schema: Schema
    event_dims: ClassVar[dict[str, int]]  # of each attribute that holds a tensor, or None
    triangular: ClassVar[str] = ""  # the one that counts only where an input precedes an output
    watcher: Callable[[Tensor], None] | None = None  # told of the rows (..., D) that users score

    @abstractmethod
    def conditionals(self, x: Tensor) -> Conditionals:
        """Each column's distribution given the earlier cells of complete rows (..., D)."""

    @abstractmethod
    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        """Draw the NaN cells in positions ``start`` to ``stop``, each given the cells before it.

        ``x`` (..., D) has no NaN before ``start``, and ``uniforms`` (..., stop - start) are by
        position. Both have the whole batch shape. Call it without gradients.
        """

    @property
    def like(self) -> Tensor:
        """Any parameter, for its dtype and device."""
        return getattr(self, next(iter(self.event_dims)))

    @property
    def typical(self) -> Tensor:
        """A row (..., D) of values that are safe to compute with."""
        return self.like.new_zeros(len(self.schema))

    @property
    def units(self) -> Units:
        """Where each column's values lie (..., D), and how far they spread if that is known."""
        return Units(self.typical, torch.ones_like(self.typical))

    @property
    def width(self) -> int:
        """How many numbers a row needs at once while it is scored."""
        return self.schema.outputs

    @property
    def cost(self) -> int:
        """Roughly the multiply-adds that score one row."""
        return sum(math.prod(event) for _, event in self.shapes())

    @property
    def factors(self) -> Sequence[Factor] | None:
        """Each column's factor, if the model is a graph of small ones."""
        return None

    def conditional(self, x: Tensor, column: int) -> Conditional:
        """One column's distribution, given rows (..., D) as ``sweep`` takes them."""
        position = int(self.schema.rank[column])
        unused = torch.full_like(x[..., :1], 0.5)
        return self.sweep(x, position, position + 1, Uniforms(unused, unused)).conditionals[0]

    def log_conditionals(self, x: Tensor) -> Tensor:
        """Each cell's log-probability (..., D). The result broadcasts to the batch shape."""
        return self.conditionals(x).log_prob(x)

    def complete(self, x: Tensor, noise: Noise) -> Tensor:
        """Rows (..., D) of the whole batch shape, with their NaN cells drawn in order."""
        return self.sweep(x, 0, len(self.schema), self.schema.uniforms(x, noise)).rows

    def upstream(self, cells: Tensor) -> Tensor:
        """The cells (..., D) on which the conditional of one of ``cells`` (..., D) depends."""
        ordered = take(cells, self.schema.order).long()
        later = ordered.sum(-1, keepdim=True) - ordered.cumsum(-1)
        return take(later > 0, self.schema.rank)

    def settle(self, known: Tensor) -> Tensor:
        """Fill in the NaN cells that the model itself fixes."""
        return known

    def map(self, function: TensorMap) -> Self:
        """A copy with ``function`` applied to every tensor."""
        new = copy.copy(self)
        for name, event_dim in self.event_dims.items():
            if (tensor := getattr(self, name)) is not None:
                setattr(new, name, function(tensor, event_dim))
        return new

    def tensors(self) -> list[tuple[Tensor, int]]:
        """Every tensor, with its number of event dimensions."""
        found = ((getattr(self, name), event_dim) for name, event_dim in self.event_dims.items())
        return [(tensor, event_dim) for tensor, event_dim in found if tensor is not None]

    def shapes(self) -> list[tuple[torch.Size, torch.Size]]:
        """The batch shape and the event shape of every tensor."""
        return [split_shape(tensor, event_dim) for tensor, event_dim in self.tensors()]

    def batch_shape(self) -> torch.Size:
        """The shape to which the tensors' batch shapes broadcast."""
        batched = [pair for pair in self.tensors() if pair[0].dim() > pair[1]]
        return checks.broadcast("the parameters", (), *(split_shape(*pair)[0] for pair in batched))

    def select(self, batch_shape: torch.Size, rows: Tensor) -> Self:
        """The models at the flat positions ``rows`` of ``batch_shape``."""

        def select(tensor: Tensor, event_dim: int) -> Tensor:
            batch, event = split_shape(tensor, event_dim)
            if math.prod(batch) == 1:
                return tensor.reshape(event) if batch else tensor
            own = torch.arange(math.prod(batch), device=rows.device).reshape(batch)
            return tensor.reshape(own.numel(), *event)[own.expand(batch_shape).take(rows)]

        return self.map(select)

    def check_shapes(self, **event_shapes: Sequence[int]) -> None:
        """Require tensors of one float dtype that end in these shapes."""
        dtype = self.like.dtype
        for name, event_shape in event_shapes.items():
            if (tensor := getattr(self, name)) is None:
                continue
            checks.ends_with(name, checks.tensor(name, tensor), event_shape)
            if not tensor.is_floating_point() or tensor.dtype != dtype:
                raise TypeError(
                    f"the parameters must share one float dtype, but {name} is {tensor.dtype} "
                    f"and {next(iter(self.event_dims))} is {dtype}"
                )

    def refuse_nan(self) -> None:
        """Refuse NaN in a parameter, bar the ignored entries of a triangular one."""
        for name in self.event_dims:
            if (tensor := getattr(self, name)) is None or not checks.has_nan(tensor):
                continue
            if name == self.triangular:
                tensor = tensor.where(self.schema.precedes(tensor), 0)
            if checks.has_nan(tensor):
                raise ValueError(f"{name} holds NaN")


def split_shape(tensor: Tensor, event_dim: int) -> tuple[torch.Size, torch.Size]:
    """A tensor's batch shape and event shape."""
    cut = tensor.dim() - event_dim
    return tensor.shape[:cut], tensor.shape[cut:]
