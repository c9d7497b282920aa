"""The module that owns an orderless network, and where its training starts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _checks as checks
from ..._tensors import take
from ..._variables import Noise, Schema, Variable
from ..._variables.orders import Order
from .. import start
from ..base import present
from ..module import AutoregressiveModule
from ..parameters import shifted_bias, weight
from . import gaussian
from .chain import OrderlessChain
from .distribution import OrderlessNADE
from .network import input_starts
from .objective import OrderlessObjective, masks

COMMONPLACE = 0.05  # the share of a column on one value that makes it a spike
TIGHT = 0.02  # the share of a column's variance that the others leave, below which it is tied
RARE_VARIANCE = 0.02  # added to an indicator's own, so that a rare one is not a huge input


class OrderlessNADEModule(AutoregressiveModule):
    """Owns the weights of an ``OrderlessNADE``; ``module(context=None)`` returns the distribution.

    ``fit`` trains it for all orders at once, with one pass a row. Its ``validation_nll`` estimates
    the negative log-likelihood averaged over all orders, and ``train_nll`` is the training loss.

    Args:
        variables: The type of each column, or a number of ``Binary`` columns.
        hidden: H, the width of the network.
        depth: L, its number of gated layers, each with H / 2 gates.
        context_features: C. A context (..., C) shifts the hidden and the output biases, and its
            leading dimensions become the ``batch_shape``.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        dropout: The share of the gates that ``fit`` drops from each row. The distribution never
            drops any. The default is 0.1 in a fit to fewer than 15 rows a column, and otherwise 0.
        own_order: The share of the training rows that are shown a prefix of ``order``, rather
            than random cells. More suits ``log_prob`` and ``sample``, and less suits other orders.

    Examples:
        >>> x = torch.randint(2, (300, 1)).expand(300, 4)  # one fair coin, copied four times
        >>> module = ar.OrderlessNADEModule(4, hidden=32)
        >>> _ = ar.fit(module, x, epochs=50, progress=False)
        >>> module().given(torch.tensor([torch.nan, torch.nan, torch.nan, 1])).mean.round().tolist()
        [1.0, 1.0, 1.0, 1.0]
    """

    input_loc: Tensor
    input_scale: Tensor
    linked: Tensor
    gaussian_loc: Tensor
    gaussian_tril: Tensor
    shifted: Tensor

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        hidden: int = 192,
        depth: int = 4,
        context_features: int = 0,
        order: Order = None,
        dropout: float | None = None,
        own_order: float = 0.1,
    ) -> None:
        schema = Schema.of(variables, order)
        super().__init__(schema, context_features)
        hidden = checks.size("hidden", hidden)
        depth = checks.whole("depth", depth, 1)
        self.dropout = None if dropout is None else _share("dropout", dropout)
        self.own_order = _share("own_order", own_order)
        gates = -(-hidden // 2)
        contexts = self.context_features
        checks.fits("a weight", schema.outputs, max(hidden, contexts))  # before any is drawn
        checks.fits("a weight", depth, hidden, 2 * gates)
        numeric = schema.scaled.nonzero()[0]
        self._linked = numeric[: gaussian.MAX_LINKED if len(numeric) > 1 else 0]
        linked = len(self._linked)

        inputs = int(input_starts(schema)[-1])
        std = 0.4 / math.sqrt(len(schema) + contexts)
        self.input_weight = weight(inputs, hidden, std=std)
        self.mask_weight = weight(len(schema), hidden, std=std)
        self.hidden_bias = weight(hidden)
        self.gate_weight = weight(depth, hidden, 2 * gates, std=0.6 / math.sqrt(hidden))
        self.gate_bias = weight(depth, 2 * gates)
        self.merge_weight = weight(depth, gates, hidden, std=0.6 / math.sqrt(gates))
        self.output_weight = weight(schema.outputs, hidden, std=0.01 / math.sqrt(hidden))
        self.output_bias = weight(schema.outputs)
        self.gaussian_weight = weight(2 * linked, hidden, std=std) if linked else None
        self.context_hidden_weight = weight(contexts, hidden, std=std) if contexts else None
        self.context_output_weight = weight(contexts, schema.outputs) if contexts else None
        self.output_bias.data = torch.cat([v.start(torch.zeros(0)) for v in schema])
        self.register_buffer("input_loc", torch.zeros(inputs))
        self.register_buffer("input_scale", torch.ones(inputs))
        self.register_buffer("linked", torch.tensor(self._linked))
        self.register_buffer("gaussian_loc", torch.zeros(linked))
        self.register_buffer("gaussian_tril", torch.eye(linked))
        self.register_buffer("shifted", torch.zeros(len(schema)))
        self._seal()

    def forward(self, context: Tensor | None = None) -> OrderlessNADE:
        """The distribution, given a context (..., C) if the module takes one."""
        return present(OrderlessNADE, self._chain(self._context(context)))

    def _chain(self, context: Tensor | None) -> OrderlessChain:
        hidden_bias = shifted_bias(self.hidden_bias, context, self.context_hidden_weight)
        output_bias = shifted_bias(self.output_bias, context, self.context_output_weight)
        unlinked = self.hidden_bias.new_zeros(0, self.hidden_bias.shape[-1])
        return OrderlessChain(
            schema=self._schema,
            input_weight=self.input_weight,
            # A mask's cells rise and fall together, so a step in their mean would count D times.
            mask_weight=self.mask_weight - 0.9 * self.mask_weight.mean(-2, keepdim=True),
            hidden_bias=hidden_bias,
            gate_weight=self.gate_weight,
            gate_bias=self.gate_bias,
            merge_weight=self.merge_weight,
            output_weight=self.output_weight,
            output_bias=output_bias,
            input_loc=self.input_loc,
            input_scale=self.input_scale,
            loc=self.loc,
            scale=self.scale,
            tails=self.tails,
            linked=self._linked,
            gaussian_loc=self.gaussian_loc,
            gaussian_tril=self.gaussian_tril,
            gaussian_weight=unlinked if self.gaussian_weight is None else self.gaussian_weight,
            shifted=self.shifted,
        )

    def _start(self, x: Tensor, context: Tensor | None) -> None:
        self._start_inputs(x)
        if len(self._linked):
            self._start_gaussian(x)
        z = self._units.standardize(x)
        wild = self._units.beyond_knee(z)
        if len(self._linked):
            z = self._residuals(x, wild).where(self.shifted > 0, z)
        for column, variable in enumerate(self._schema):
            known = ~z[:, column].isnan()
            outputs = variable.start(z[known & ~wild[:, column], column])
            if len(far := z[wild[:, column], column]):
                outputs = variable.cover(outputs, far, len(far) / (int(known.sum()) + 1))
            self.output_bias[self._schema.output_slice(column)] = outputs

    def _residuals(self, x: Tensor, wild: Tensor) -> Tensor:
        """Rows (N, D) as the loss will see them: under random masks, and NaN where shown."""
        chain = self._chain(None)
        shown = masks(chain, x, 0.0, Noise(0)) & ~x.isnan() & ~wild
        parts = []
        for rows, own in zip(
            x.split(gaussian.MAX_ROWS), shown.split(gaussian.MAX_ROWS), strict=True
        ):
            units = chain.output_units(chain.forecast(rows, own), chain.columns())
            parts.append(units.standardize(rows))
        return torch.cat(parts).masked_fill(shown, math.nan)

    def _start_inputs(self, x: Tensor) -> None:
        """Standardise the inputs of the columns that have no units to do so."""
        schema = self._schema
        starts = input_starts(schema)
        for column in (~schema.scaled).nonzero()[0]:
            known = x[:, column][~x[:, column].isnan()]
            if len(known):
                inputs = schema.variables[column].encode(known[:: -(-len(known) // start.MAX_ROWS)])
                own = slice(*starts[column : column + 2])
                self.input_loc[own] = inputs.mean(0)
                self.input_scale[own] = (inputs.var(0, correction=0) + RARE_VARIANCE).sqrt()

    def _start_gaussian(self, x: Tensor) -> None:
        z = start.ordinary(x, self._units)
        numeric = self._schema.scaled.nonzero()[0]
        if len(numeric) > gaussian.MAX_LINKED:
            self._linked = numeric[gaussian.tightest(take(z, numeric)).numpy()]
            self.linked.copy_(torch.as_tensor(self._linked))
        loc, covariance = gaussian.fit(take(z, self._linked))
        self.gaussian_loc.copy_(loc)
        self.gaussian_tril.copy_(torch.linalg.cholesky(covariance))
        left = gaussian.unexplained(covariance) / covariance.diagonal()
        self.shifted.zero_()
        for column, share in zip(self._linked, left.tolist(), strict=True):
            # A spike stays put, so it would move about in the Gaussian's units.
            self.shifted[column] = float(share < TIGHT or not _has_spike(x[:, column]))

    def _floor_inputs(self, column: int) -> np.ndarray:
        """None: the Gaussian's units have no floor, so only a context can meet one."""
        return np.zeros(0, np.int64)

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        super()._adopt(state)
        if "linked" in state and state["linked"].shape == self.linked.shape:
            self._linked = _linked_columns(state["linked"], self._schema)

    def _objective(self) -> OrderlessObjective:
        sources = len(self._schema) + self.context_features
        lr = min(0.003, 0.8 / len(self.hidden_bias), 0.04 / math.sqrt(sources))
        lr *= min(math.sqrt(2 / len(self.gate_bias)), 1)  # every layer adds its step to the stream
        return OrderlessObjective(
            self, lr=lr, sources=sources, dropout=self.dropout, own_order=self.own_order
        )

    def _config(self) -> dict[str, Any]:
        return {
            "variables": list(self.variables),
            "hidden": len(self.hidden_bias),
            "depth": len(self.gate_bias),
            "context_features": self.context_features,
            "order": self._schema.order.tolist(),
            "dropout": self.dropout,
            "own_order": self.own_order,
        }


def _share(name: str, value: Any) -> float:
    if (share := checks.non_negative(name, value)) >= 1:
        raise ValueError(f"{name} must be below 1, found {value}")
    return share


def _linked_columns(linked: Tensor, schema: Schema) -> np.ndarray:
    """Check the Gaussian's columns in a ``state_dict``."""
    columns = np.array([schema.column(column) for column in linked.tolist()], np.int64)
    if len(set(columns)) < len(columns) or not schema.scaled[columns].all():
        raise ValueError(f"linked must list different numeric columns, found {columns.tolist()}")
    return columns


def _has_spike(column: Tensor) -> bool:
    known = column[~column.isnan()]
    if not len(known):
        return False
    return int(known.unique(return_counts=True)[1].max()) > max(COMMONPLACE * len(known), 1)
