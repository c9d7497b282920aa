"""What every node of a Bayesian network has."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from .._models.chain import TensorMap
from .._variables import Conditional, Schema, Units, Variable
from .._variables.conditional import Point


class NodeFamily(NamedTuple):
    """A node and its parents."""

    variable: Variable
    parents: tuple[int, ...] = ()  # their columns
    parent_variables: tuple[Variable, ...] = ()


@dataclass(frozen=True, eq=False)
class Node(ABC):
    """The tensors of one node's conditional. It is a ``Factor``."""

    family: NodeFamily

    event_dims: ClassVar[dict[str, int]]  # of each field that holds a tensor, or None

    @abstractmethod
    def conditional(self, parents: Sequence[Tensor]) -> Conditional:
        """Given the parents' values, as tensors (...) that broadcast, in the user's units."""

    @property
    def parents(self) -> tuple[int, ...]:
        return self.family.parents

    def settle(self, cell: Tensor) -> Tensor:
        """Fill in an unknown value if the node itself fixes it."""
        return cell

    def tensors(self) -> list[tuple[Tensor, int]]:
        found = ((getattr(self, name), event_dim) for name, event_dim in self.event_dims.items())
        return [(tensor, event_dim) for tensor, event_dim in found if tensor is not None]

    def map(self, function: TensorMap) -> Self:
        mapped: dict[str, Any] = {
            name: function(tensor, event_dim)
            for name, event_dim in self.event_dims.items()
            if (tensor := getattr(self, name)) is not None
        }
        return dataclasses.replace(self, **mapped)

    def copy(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Like ``map``, for a function that keeps shapes, and so can reach any tensor."""
        return self.map(lambda tensor, _: function(tensor))


@dataclass(frozen=True, eq=False)
class FixedNode(Node):
    """An intervened node: certain of its value, and without parents."""

    value: Tensor  # (...)

    event_dims: ClassVar = {"value": 0}

    def conditional(self, parents: Sequence[Tensor]) -> Point:
        return Point(self.value)

    def settle(self, cell: Tensor) -> Tensor:
        return self.value.where(cell.isnan(), cell)


class NodeModule(nn.Module):
    """Owns one node's parameters. A call with a context and the row's units gives the node."""

    def __init__(self, schema: Schema, column: int, parents: Sequence[int]) -> None:
        super().__init__()
        parent_variables = tuple(schema.variables[parent] for parent in parents)
        self.family = NodeFamily(schema.variables[column], tuple(parents), parent_variables)
        self.columns = [column, *parents]

    def start(self, x: Tensor, units: Units, design_effect: float) -> None:
        """Set starting weights from whole rows (N, D) in the user's units."""
        raise NotImplementedError

    def make_room(self, state: Mapping[str, Tensor]) -> None:
        """For any buffers in the node's own ``state_dict`` whose size the rows decided."""

    def step_sizes(self) -> dict[nn.Parameter, Tensor]:
        """See ``Objective.step_sizes``."""
        return {}

    def log_prior(self) -> Tensor | float:
        """A term that ``fit`` adds to the total log-likelihood."""
        return 0.0
