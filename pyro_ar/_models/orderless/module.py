"""The module that owns the weights of an orderless NADE."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ... import _checks as checks
from ..._variables import Schema, Variable
from ..._variables.orders import Order
from ..base import from_chain
from ..module import AutoregressiveModule
from .distribution import OrderlessNADE
from .objective import OrderlessObjective
from .separate.weights import SeparateWeights
from .shared.weights import SharedWeights
from .weights import Resized, Tensors, Weights


class OrderlessNADEModule(AutoregressiveModule):
    """Owns the weights of an ``OrderlessNADE``; ``module(context=None)`` returns the distribution.

    ``fit`` trains it for all orders at once, with one pass a row. With a shared network, its
    ``validation_nll`` estimates the negative log-likelihood averaged over all orders. With separate
    ones, it is the sum of the cells' losses under masks that hide few cells.

    Args:
        variables: The type of each column, or a number of ``Binary`` columns.
        shared: Whether one deep network serves every column, which suits images and other rows of
            like cells. Otherwise each of at most 1,024 columns has a small network of its own, and
            its own time to stop training, which suits tables.
        members: M. Each conditional is the mean of M networks' conditionals. ``fit`` holds other
            rows out of each.
        hidden: H, the width of a network: by default 192 if shared, and otherwise 32.
        depth: L, its number of gated layers, each with H / 2 gates: by default 4, or else 1.
        context_features: C. A context (..., C) shifts the hidden and the output biases, and its
            leading dimensions become the ``batch_shape``.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        dropout: The share of the gates that ``fit`` drops from each row. The distribution never
            drops any. The default is 0, but 0.1 for a shared network with under 15 rows a column.
        own_order: The share of training that shows a prefix of ``order``, rather than random
            cells: by default 0.1, or else 0.25. More suits ``log_prob`` and ``sample``, and less
            suits other orders.

    Examples:
        >>> x = torch.randint(2, (300, 1)).expand(300, 4)  # one fair coin, copied four times
        >>> module = ar.OrderlessNADEModule(4, shared=False, members=2)
        >>> _ = ar.fit(module, x, epochs=5, progress=False)
        >>> module().given(torch.tensor([torch.nan, torch.nan, torch.nan, 1])).mean.round().tolist()
        [1.0, 1.0, 1.0, 1.0]
    """

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        shared: bool = True,
        members: int = 1,
        hidden: int | None = None,
        depth: int | None = None,
        context_features: int = 0,
        order: Order = None,
        dropout: float | None = None,
        own_order: float | None = None,
    ) -> None:
        schema = Schema.of(variables, order)
        super().__init__(schema, context_features)
        self.shared = checks.flag("shared", shared)
        self.members = checks.whole("members", members, 1)
        kind = SharedWeights if shared else SeparateWeights
        self._hidden = checks.size("hidden", kind.hidden if hidden is None else hidden)
        self._depth = checks.whole("depth", kind.depth if depth is None else depth, 1)
        self.dropout = None if dropout is None else _share("dropout", dropout)
        self.own_order = _share("own_order", kind.own_order if own_order is None else own_order)
        self._build(kind(schema, self.members, self.context_features))

    def forward(self, context: Tensor | None = None) -> OrderlessNADE:
        """The distribution, given a context (..., C) if the module takes one."""
        chain = self._weights.chain(self._tensors(), self._context(context))
        return from_chain(OrderlessNADE, chain)

    def _build(self, weights: Weights) -> None:
        self._weights = weights
        parameters = weights.parameters(self._hidden, self._depth)
        buffers = {**weights.buffers(), **weights.room_for({}, self.scale)}
        for name, parameter in parameters.items():
            self.register_parameter(name, parameter)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)
        self._names = ["loc", "scale", "tails", *parameters, *buffers]
        self._seal()

    def _tensors(self) -> Tensors:
        return {name: getattr(self, name) for name in self._names}

    def _start(self, x: Tensor, context: Tensor | None, design_effect: float) -> None:
        self._resize(self._weights.start(self._tensors(), x, design_effect))

    def _floor_inputs(self, column: int) -> np.ndarray:
        """None: the Gaussian's units have no floor, so only a context can meet one."""
        return np.zeros(0, np.int64)

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        super()._adopt(state)
        self._weights.adopt(self._schema, state)
        if "scale" in state:  # which comes with all the other buffers
            self._resize(self._weights.room_for(state, self.scale))

    def _resize(self, buffers: Resized) -> None:
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def _objective(self) -> OrderlessObjective:
        return self._weights.objective(
            self, self._tensors, dropout=self.dropout, own_order=self.own_order
        )

    def _config(self) -> dict[str, Any]:
        return {
            "variables": list(self.variables),
            "shared": self.shared,
            "members": self.members,
            "hidden": self._hidden,
            "depth": self._depth,
            "context_features": self.context_features,
            "order": self._schema.order.tolist(),
            "dropout": self.dropout,
            "own_order": self.own_order,
        }


def _share(name: str, value: Any) -> float:
    if (share := checks.non_negative(name, value)) >= 1:
        raise ValueError(f"{name} must be below 1, found {value}")
    return share
