"""FVSBN: a logistic regression for each variable on those before it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._variables import Schema, Uniforms
from .._variables.orders import Order
from .._variables.row import Outputs
from . import start
from .base import MATRIX, Autoregressive, from_chain
from .chain import Chain, Swept
from .module import AutoregressiveModule
from .nade_chain import NADEChain
from .objective import Objective
from .parameters import shifted_bias, weight


@dataclass(eq=False)
class FVSBNChain(Chain):
    """The tensors of an ``FVSBN``, which describes them."""

    schema: Schema
    weight: Tensor
    bias: Tensor

    event_dims: ClassVar = {"weight": 2, "bias": 1}
    triangular: ClassVar = "weight"

    def __post_init__(self) -> None:
        columns = len(self.schema)
        self.check_shapes(weight=(columns, columns), bias=(columns,))

    def conditionals(self, x: Tensor) -> Outputs:
        return self._without_hidden_units().conditionals(x)

    def log_conditionals(self, x: Tensor) -> Tensor:
        return self._without_hidden_units().log_conditionals(x)

    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        return self._without_hidden_units().sweep(x, start, stop, uniforms)

    def _without_hidden_units(self) -> NADEChain:
        columns = len(self.schema)
        return NADEChain(
            schema=self.schema,
            activation="relu",
            input_weight=self.bias.new_zeros(columns, 0),
            hidden_bias=self.bias.new_zeros(0),
            output_weight=self.bias.new_zeros(columns, 0),
            output_bias=self.bias,
            direct_weight=self.weight,
            loc=self.bias.new_zeros(columns),
            scale=self.bias.new_ones(columns),
            tails=None,
        )


class FVSBN(Autoregressive):
    """The fully visible sigmoid belief network (Frey, Hinton and Dayan, 1995).

    Column i is Bernoulli with the logit ``b_i + w_i . x_<i``. Both tensors may have batch
    dimensions.

    Args:
        weight: (..., D, D). Entry [i, j] is the effect of column j on column i, and is ignored
            unless j comes before i.
        bias: (..., D).
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        validate_args: Whether to check values. The default follows Pyro's setting.

    Examples:
        >>> d = ar.FVSBN(torch.tensor([[0.0, 0.0], [2.0, 0.0]]), torch.zeros(2))
        >>> d.log_prob_by_variable(torch.ones(2)).exp()
        tensor([0.5000, 0.8808])
    """

    arg_constraints = {"weight": MATRIX, "bias": constraints.real_vector}  # noqa: RUF012
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        *,
        order: Order = None,
        validate_args: bool | None = None,
    ) -> None:
        schema = Schema.of(checks.matrix_rows("weight", weight), order)
        super().__init__(FVSBNChain(schema, weight, bias), validate_args)
        self._joint.refuse_nan()


class FVSBNModule(AutoregressiveModule):
    """Owns the weights of an ``FVSBN``; ``module(context=None)`` returns the distribution.

    Args:
        features: D, the number of columns.
        context_features: C. A context (..., C) shifts the biases, and its leading dimensions
            become the ``batch_shape``.
        order: ``order[k]`` is the column generated k-th. The default is the identity.

    Examples:
        >>> logistic_regression = ar.FVSBNModule(1, context_features=3)
        >>> logistic_regression(torch.randn(5, 3)).log_prob(torch.ones(5, 1)).shape
        torch.Size([5])
    """

    def __init__(self, features: int, *, context_features: int = 0, order: Order = None) -> None:
        D = checks.whole("features", features, 1)
        checks.fits("a weight", D, D)
        super().__init__(Schema.of(D, order), context_features)
        self.weight = weight(D, D)
        self.bias = weight(D)
        self.context_weight = weight(self.context_features, D) if self.context_features else None
        self._seal()

    def forward(self, context: Tensor | None = None) -> FVSBN:
        """The distribution, given a context (..., C) if the module takes one."""
        bias = shifted_bias(self.bias, self._context(context), self.context_weight)
        return from_chain(FVSBN, FVSBNChain(self._schema, self.weight, bias))

    def _start(self, x: Tensor, context: Tensor | None, design_effect: float) -> None:
        pairs = zip(self._schema, x.T.contiguous(), strict=True)
        self.bias[:] = torch.cat([start.marginal(start.Column(*pair)) for pair in pairs])

    def _objective(self) -> Objective:
        return Objective(self, l1=0.3)

    def _config(self) -> dict[str, Any]:
        return {
            "features": len(self._schema),
            "context_features": self.context_features,
            "order": self._schema.order.tolist(),
        }
