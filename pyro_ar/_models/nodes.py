"""The conditional of one node of a Bayesian network, as tensors."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._scan.network import linear
from .._variables import Binary, Integer, Mixture, Nominal, Variable, standardize
from .base import TensorMap


@dataclass(frozen=True, eq=False)
class Node(ABC):
    """Methods take the parents' values as tensors (...) that broadcast, in the user's units."""

    variable: Variable
    parents: tuple[int, ...]  # their columns
    parent_variables: tuple[Variable, ...]

    event_dims: ClassVar[dict[str, int]]  # of each tensor field

    @abstractmethod
    def log_prob(self, x: Tensor, parents: Sequence[Tensor]) -> Tensor:
        """log p(x | parents)."""

    @abstractmethod
    def draw(self, like: Tensor, parents: Sequence[Tensor]) -> Tensor:
        """A value for each cell of ``like``."""

    def map(self, function: TensorMap) -> Self:
        tensors = ((name, getattr(self, name), dim) for name, dim in self.event_dims.items())
        mapped: Any = {name: function(t, dim) for name, t, dim in tensors if t is not None}
        return dataclasses.replace(self, **mapped)


@dataclass(frozen=True, eq=False)
class Table(Node):
    """A softmax over the node's K values for each of the parents' C combinations."""

    logits: Tensor  # (..., C, K), and -inf where a value is ruled out
    shift: Tensor | None  # (..., K), from a context

    event_dims: ClassVar = {"logits": 2, "shift": 1}

    def log_prob(self, x: Tensor, parents: Sequence[Tensor]) -> Tensor:
        return self._codes.log_prob(self._logits(parents), x - self.variable.first, x, x)

    def draw(self, like: Tensor, parents: Sequence[Tensor]) -> Tensor:
        codes = self._codes.draw(self._logits(parents), self._codes.noise(like), like, like)
        return codes + self.variable.first

    @property
    def _codes(self) -> Nominal:
        return Nominal(int(self.logits.shape[-1]))

    def _logits(self, parents: Sequence[Tensor]) -> Tensor:
        row = combination(self.parent_variables, parents, self.logits.device)
        if self.logits.dim() == 2:
            logits = F.embedding(row, self.logits)
        else:
            shape = checks.broadcast("the table and the parents", self.logits.shape[:-2], row.shape)
            logits = self.logits.expand(*shape, -1, -1).take_along_dim(
                row.expand(shape)[..., None, None], -2
            )[..., 0, :]
        return logits if self.shift is None else logits + self.shift


@dataclass(frozen=True, eq=False)
class Regression(Node):
    """The variable's outputs as a linear function of the parents, plus any hidden layer."""

    loc: Tensor  # (1 + parents,), the node's own first
    scale: Tensor
    bias: Tensor  # (..., O)
    weight: Tensor  # (..., I, O)
    input_weight: Tensor | None  # (..., I, H)
    hidden_bias: Tensor | None  # (..., H)
    output_weight: Tensor | None  # (..., H, O)

    event_dims: ClassVar = {
        **dict.fromkeys(["loc", "scale", "bias", "hidden_bias"], 1),
        **dict.fromkeys(["weight", "input_weight", "output_weight"], 2),
    }

    def log_prob(self, x: Tensor, parents: Sequence[Tensor]) -> Tensor:
        return self.variable.log_prob(self._outputs(parents), x, self.loc[0], self.scale[0])

    def draw(self, like: Tensor, parents: Sequence[Tensor]) -> Tensor:
        noise = self.variable.noise(like)
        return self.variable.draw(self._outputs(parents), noise, self.loc[0], self.scale[0])

    def inputs(self, parents: Sequence[Tensor]) -> Tensor:
        """The parents, standardised and encoded side by side: (..., I)."""
        units = zip(
            self.parent_variables,
            torch.broadcast_tensors(*parents),
            self.loc[1:],
            self.scale[1:],
            strict=True,
        )
        encoded = [variable.encode(standardize(x, loc, scale)) for variable, x, loc, scale in units]
        return torch.cat(encoded, -1) if encoded else self.bias.new_zeros(0)

    def _outputs(self, parents: Sequence[Tensor]) -> Tensor:
        inputs = self.inputs(parents)
        outputs = self.bias + linear(inputs, self.weight)
        if self.input_weight is None or self.hidden_bias is None or self.output_weight is None:
            return outputs
        hidden = (self.hidden_bias + linear(inputs, self.input_weight)).relu()
        return outputs + linear(hidden, self.output_weight)


@dataclass(frozen=True, eq=False)
class Fixed(Node):
    """An intervened node: certain of its value, and without parents."""

    value: Tensor  # (...)

    event_dims: ClassVar = {"value": 0}

    def log_prob(self, x: Tensor, parents: Sequence[Tensor]) -> Tensor:
        return (x == self.value).to(x.dtype).log()

    def draw(self, like: Tensor, parents: Sequence[Tensor]) -> Tensor:
        return self.value.expand_as(like)


class NodeDistribution(TorchDistribution):
    """One node given its parents' values, as a scalar distribution for a Pyro site."""

    arg_constraints: ClassVar = {}

    def __init__(
        self,
        name: str,
        node: Node,
        parents: Sequence[Tensor],
        batch_shape: torch.Size,
        like: Tensor,
    ) -> None:
        self.name, self.node, self.parents, self._like = name, node, parents, like
        self.has_enumerate_support = node.variable.states is not None
        super().__init__(
            checks.broadcast(f"the parents of {name!r}", batch_shape, *(p.shape for p in parents))
        )

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        variable = self.node.variable
        if isinstance(variable, Binary):
            return constraints.boolean
        if isinstance(variable, Nominal):
            return constraints.integer_interval(0, variable.categories - 1)
        return (
            constraints.integer_interval(*variable.bounds)
            if isinstance(variable, Integer)
            else constraints.real
        )

    def expand(self, batch_shape: Any, _instance: Any = None) -> "NodeDistribution":
        return NodeDistribution(
            self.name, self.node, self.parents, torch.Size(batch_shape), self._like
        )

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            like = self._like.new_empty(self._extended_shape(torch.Size(sample_shape)))
            return self.node.draw(like, self.parents).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        value = node_value(self.name, self.node.variable, value, self._like, self._validate_args)
        shape = checks.broadcast(f"node {self.name!r} and its value", value.shape, self.batch_shape)
        return self.node.log_prob(value, self.parents).expand(shape)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = states_of(self.node.variable, self._like).reshape(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values


def node_value(
    name: str, variable: Variable, value: Any, like: Tensor, validate: bool = True
) -> Tensor:
    """A user's number or tensor for a node, checked against its support."""
    try:
        value = (
            torch.as_tensor(value, dtype=like.dtype, device=like.device)
            if not isinstance(value, Tensor)
            else value.to(like.dtype)
        )
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"node {name!r} takes a number or a tensor, found {value!r}") from None
    if validate and not checks.holds(valid := variable.contains(value)):
        found = value[~valid][0].item()
        hint = "; NanMasked and posterior take missing cells" if math.isnan(found) else ""
        raise ValueError(
            f"node {name!r} was given {found:.9g}, expected {variable.expects()}{hint}"
        )
    return value


def states_of(variable: Variable, like: Tensor) -> Tensor:
    """Every value (K,) of a finite variable."""
    if variable.states is None:
        raise ValueError(f"{variable} is not finite, so its values cannot be listed")
    return torch.arange(variable.states, dtype=like.dtype, device=like.device) + variable.first


def combination(
    variables: Sequence[Variable], values: Sequence[Tensor], device: torch.device
) -> Tensor:
    """Number the joint values of finite variables, the last one changing fastest."""
    index = torch.zeros((), dtype=torch.long, device=device)
    for variable, value in zip(variables, values, strict=True):
        states = variable.states or 1
        index = index * states + (value.long() - variable.first).clamp(0, states - 1)
    return index


def regressed(variable: Variable) -> slice:
    """The outputs that a linear node lets vary: a mixture's locations, or all of the logits."""
    return variable.locations if isinstance(variable, Mixture) else slice(0, variable.outputs)
