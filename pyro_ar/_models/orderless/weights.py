"""What the public module asks of either kind of network: its tensors, their start, and a chain."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ... import _checks as checks
from ..._tensors import constant
from ..._variables import Schema
from ..parameters import weight
from .chain import OrderlessChain
from .objective import OrderlessObjective

Tensors = Mapping[str, Tensor]  # a module's parameters and buffers, by name
Resized = Mapping[str, Tensor | None]  # those of its buffers whose size the training rows decide


class Weights(ABC):
    """Describes one kind of network. The module holds the tensors, and hands them in."""

    hidden: ClassVar[int]  # the defaults of the module's arguments
    depth: ClassVar[int]
    own_order: ClassVar[float]

    starts: np.ndarray  # (D + 1,), where each column's inputs begin
    linked: np.ndarray  # (G,), the numeric columns that have a joint Gaussian

    def __init__(self, schema: Schema, members: int, contexts: int) -> None:
        self.schema = schema
        self.members = members
        self.contexts = contexts

    @abstractmethod
    def parameters(self, hidden: int, depth: int) -> dict[str, nn.Parameter]:
        """New random weights."""

    @abstractmethod
    def chain(self, tensors: Tensors, context: Tensor | None) -> OrderlessChain:
        """The model, given any standardised context (..., C)."""

    @abstractmethod
    def start(self, tensors: Tensors, x: Tensor, design_effect: float) -> Resized:
        """Set the buffers and the output biases in place, from rows (N, D) with holes."""

    @abstractmethod
    def objective(
        self, module: nn.Module, tensors: Callable[[], Tensors], **options: Any
    ) -> OrderlessObjective:
        """How the module is trained, with its ``dropout`` and ``own_order``."""

    def buffers(self) -> dict[str, Tensor]:
        """What ``start`` sets, as it is before any data is seen."""
        return {
            "input_loc": torch.zeros(self.starts[-1]),
            "input_scale": torch.ones(self.starts[-1]),
            "linked": torch.tensor(self.linked),
            "gaussian_loc": torch.zeros(len(self.linked)),
            "shifted": torch.zeros(len(self.schema)),
        }

    def room_for(self, state: Tensors, like: Tensor) -> Resized:
        """Buffers into which a ``state_dict`` can be loaded."""
        return {}

    def adopt(self, schema: Schema, state: Tensors) -> None:
        """Take on an order, and the structure that is recorded in a ``state_dict``."""
        self.schema = schema
        if "linked" in state and state["linked"].shape == self.linked.shape:
            self.linked = _linked_columns(state["linked"], schema)

    def fields(self, tensors: Tensors, kind: type[OrderlessChain]) -> dict[str, Any]:
        """The tensors of a chain, in which a column that ignores its units has the identity."""
        fields: dict[str, Any] = {name: tensors.get(name) for name in kind.event_dims}
        if not self.schema.scaled.all():
            scaled = constant(self.schema.scaled, tensors["loc"])
            fields["loc"] = tensors["loc"].where(scaled, 0)
            fields["scale"] = tensors["scale"].where(scaled, 1)
            if (tails := fields["tails"]) is not None:
                fields["tails"] = tails.where(scaled[:, None], constant([math.inf, 0], tails))
        return fields

    def require_room(
        self, members: tuple[int, ...], networks: tuple[int, ...], hidden: int, depth: int
    ) -> None:
        """Refuse absurd sizes before anything is drawn."""
        checks.fits("a weight", *members, self.schema.outputs, max(hidden, self.contexts))
        checks.fits("a weight", *networks, depth, hidden, 2 * math.ceil(hidden / 2))

    def layers(
        self, members: tuple[int, ...], networks: tuple[int, ...], hidden: int, depth: int
    ) -> dict[str, nn.Parameter]:
        """From the hidden bias on. ``networks`` leads the hidden layers' shapes."""
        gates = math.ceil(hidden / 2)
        outputs = self.schema.outputs
        found = {
            "hidden_bias": weight(*networks, hidden),
            "gate_weight": weight(*networks, depth, hidden, 2 * gates, std=0.6 / math.sqrt(hidden)),
            "gate_bias": weight(*networks, depth, 2 * gates),
            "merge_weight": weight(*networks, depth, gates, hidden, std=0.6 / math.sqrt(gates)),
            "output_weight": weight(*members, outputs, hidden, std=0.01 / math.sqrt(hidden)),
            "output_bias": weight(*members, outputs),
        }
        found["output_bias"].data[...] = torch.cat([v.start(torch.zeros(0)) for v in self.schema])
        return found

    def context_weights(
        self, members: tuple[int, ...], networks: tuple[int, ...], hidden: int, std: float
    ) -> dict[str, nn.Parameter]:
        """Those by which a context, if there is one, shifts the hidden and the output biases."""
        if not self.contexts:
            return {}
        return {
            "context_hidden_weight": weight(*networks, self.contexts, hidden, std=std),
            "context_output_weight": weight(*members, self.contexts, self.schema.outputs),
        }


def _linked_columns(linked: Tensor, schema: Schema) -> np.ndarray:
    columns = np.array([schema.column(column) for column in linked.tolist()], np.int64)
    if len(set(columns)) < len(columns) or not schema.scaled[columns].all():
        raise ValueError(f"linked must list different numeric columns, found {columns.tolist()}")
    return columns
