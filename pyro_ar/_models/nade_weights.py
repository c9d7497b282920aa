"""The weights of a NADE and their start, for the modules of rows and of sequences."""

import math

import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Schema
from . import start
from .module import AutoregressiveModule
from .nade_chain import NADEChain
from .parameters import weight

MAX_DEFAULT_DIRECT = 2**22  # the most direct weights, I x O, that a module has unless asked


def has_direct_by_default(schema: Schema) -> bool:
    return schema.inputs * schema.outputs <= MAX_DEFAULT_DIRECT


class NADEWeights(AutoregressiveModule):
    """A module that owns a NADE, whose biases some F features shift."""

    def _add_weights(
        self, hidden: int, features: int, direct: bool, *, input_std: float, feature_std: float
    ) -> None:
        schema = self._schema
        sources = max(hidden, features, schema.inputs if direct else 0)
        checks.fits("a weight", schema.outputs, sources)  # before the smaller ones are drawn
        self.input_weight = weight(schema.inputs, hidden, std=input_std)
        self.hidden_bias = weight(hidden, std=0.5)
        self.output_weight = weight(schema.outputs, hidden, std=0.01 / math.sqrt(hidden))
        self.output_bias = weight(schema.outputs)
        self.direct_weight = weight(schema.outputs, schema.inputs) if direct else None
        self.context_hidden_weight = weight(features, hidden, std=feature_std) if features else None
        self.context_output_weight = weight(features, schema.outputs) if features else None
        self.output_bias.data = torch.cat([v.start(torch.zeros(0)) for v in schema])

    def _nade(self, activation: str, hidden_bias: Tensor, output_bias: Tensor) -> NADEChain:
        return NADEChain(
            schema=self._schema,
            activation=activation,
            input_weight=self.input_weight,
            hidden_bias=hidden_bias,
            output_weight=self.output_weight,
            output_bias=output_bias,
            direct_weight=self.direct_weight,
            loc=self.loc,
            scale=self.scale,
            tails=self.tails,
        )

    def _start_column(
        self, column: int, cells: start.Column, inputs: Tensor, features: Tensor
    ) -> Tensor:
        """Start a number at its regression, and any other column at its marginal.

        Args:
            column: Its index.
            cells: Its cells (N,).
            inputs: The encoded rows (N, I), of which the direct weights read the earlier cells.
            features: Further regressors (N, F).

        Returns:
            The slopes (O, F) of the column's outputs on the ``features``.
        """
        own = self._schema.output_slice(column)
        slopes = features.new_zeros(cells.variable.outputs, features.shape[1])
        if cells.variable.discrete:
            self.output_bias[own] = start.marginal(cells)
            return slopes
        earlier = start.earlier_inputs(self._schema, column)
        earlier = earlier[:0] if self.direct_weight is None else earlier
        used = min(features.shape[1], start.MAX_REGRESSORS - len(earlier))  # the last, if not all
        first = features.shape[1] - used
        regressors = torch.cat([features[:, first:], inputs[:, earlier]], -1)
        self.output_bias[own], found = start.regression(cells, regressors)
        slopes[:, first:] = found[:, :used]
        if self.direct_weight is not None:
            self.direct_weight[own, earlier] = found[:, used:]
        step_sizes = cells.variable.step_sizes(self.output_bias[own])
        self.output_weight[own] *= step_sizes[:, None]  # or its noise blurs a narrow conditional
        return slopes
