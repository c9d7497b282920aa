"""NADE: one hidden layer, shared by every conditional."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._layout import Layout, Order, take
from .._scan import scan, sweep
from .._scan.network import ACTIVATIONS, Hidden, Sweep, linear
from .._variables import Variable, standardize
from . import start
from .base import Autoregressive
from .module import AutoregressiveModule, weight

MATRIX = constraints.independent(constraints.real, 2)
MAX_DEFAULT_DIRECT = 2**22  # the most direct weights, I x O, that a module has unless asked


class NADE(Autoregressive):
    """The neural autoregressive distribution estimator (Larochelle and Murray, 2011).

    The conditional of column i has the parameters ``b_i + V_i h_i + U_i x_<i``, where
    ``h_i = activation(c + W_<i x_<i)``. Each column's inputs and outputs lie side by side in
    column order, making I and O in all. Every tensor may have batch dimensions.

    Args:
        input_weight: W, (..., I, H).
        hidden_bias: c, (..., H).
        output_weight: V, (..., O, H).
        output_bias: b, (..., O).
        variables: The type of each column. The default is all ``Binary``, where I = O = D.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        activation: ``"sigmoid"`` or ``"relu"``.
        direct_weight: U, (..., O, I). An entry is ignored unless its input comes earlier.
        loc: (..., D). ``Real`` and ``Integer`` columns reach the network as (x - loc) / scale.
        scale: (..., D), positive. Other columns ignore ``loc`` and ``scale``.
        validate_args: Whether to check values. The default follows Pyro's setting.

    Examples:
        >>> d = ar.NADE(torch.randn(5, 8), torch.zeros(8), torch.randn(5, 8), torch.zeros(5))
        >>> x = d.sample((3,))
        >>> d.log_prob(x).shape, d.log_prob_by_variable(x).shape, d.hidden(x).shape
        (torch.Size([3]), torch.Size([3, 5]), torch.Size([3, 8]))
    """

    arg_constraints = {  # noqa: RUF012
        "input_weight": MATRIX,
        "hidden_bias": constraints.real_vector,
        "output_weight": MATRIX,
        "output_bias": constraints.real_vector,
        "direct_weight": MATRIX,
        "loc": constraints.real_vector,
        "scale": constraints.independent(constraints.positive, 1),
    }
    _triangular = "direct_weight"
    input_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    direct_weight: Tensor | None
    loc: Tensor
    scale: Tensor

    def __init__(
        self,
        input_weight: Tensor,
        hidden_bias: Tensor,
        output_weight: Tensor,
        output_bias: Tensor,
        *,
        variables: Sequence[Variable] | None = None,
        order: Order = None,
        activation: str = "sigmoid",
        direct_weight: Tensor | None = None,
        loc: Tensor | None = None,
        scale: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        inputs, H = matrix_shape("input_weight", input_weight)
        layout = Layout.of(inputs if variables is None else variables, order)
        I, O, D = layout.inputs, layout.outputs, len(layout)  # noqa: E741
        self._like, self.activation = (
            input_weight,
            checks.choice("activation", activation, ACTIVATIONS),
        )
        batch_shape = self._keep(
            input_weight=(input_weight, (I, H)),
            hidden_bias=(hidden_bias, (H,)),
            output_weight=(output_weight, (O, H)),
            output_bias=(output_bias, (O,)),
            direct_weight=(direct_weight, (O, I)),
            loc=(input_weight.new_zeros(D) if loc is None else loc, (D,)),
            scale=(input_weight.new_ones(D) if scale is None else scale, (D,)),
        )
        super().__init__(layout, batch_shape, validate_args)
        self._refuse_nan()
        if self._validate_args and scale is not None and not checks.holds(self._units[1] > 0):
            column, found = checks.first_failure(self._units[1] > 0, self._units[1])
            raise ValueError(f"column {column} of scale holds {found}, expected a positive number")

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The type of each column."""
        return self._layout.variables

    def hidden(self, value: Tensor) -> Tensor:
        """The hidden units (..., H) that predict the last variable: features of rows (..., D)."""
        value, layout = self._value(value), self._layout
        shape = self._shape(value)
        last = torch.as_tensor(layout.rank.repeat(np.diff(layout.input_start)) == len(layout) - 1)
        inputs = layout.encode(self._standardize(value)).masked_fill(last.to(value.device), 0)
        state = self.hidden_bias + linear(inputs, self.input_weight)
        return ACTIVATIONS[self.activation](state).expand(*shape, -1)

    def _log_conditionals(self, x: Tensor) -> Tensor:
        layout, z = self._layout, self._standardize(x)
        outputs = self.output_bias + scan(layout, self.activation, z, self._layer)
        if self.direct_weight is not None:
            outputs = outputs + direct_terms(layout, self.direct_weight, z)
        return layout.log_prob(outputs, x, self.loc, self.scale)

    def _sweep(self, x: Tensor, start: int, stop: int) -> tuple[Tensor, Callable[[], Tensor]]:
        layout, units = self._layout, self._units
        (part, index), columns = layout.span(start, stop), layout.order[start:stop]
        direct = self.input_weight.new_zeros(layout.inputs, 0)
        if self.direct_weight is not None:
            earlier = take(layout.precedes(x.device), index, -2)
            direct = take(self.direct_weight, index, -2).where(earlier, 0).mT
        noise = part.noise(x[..., : len(part)])
        extra = Sweep(take(self.output_bias, index), direct, *units, *noise)
        x, outputs = sweep(layout, self.activation, start, stop, x, self._layer, extra)
        return x, lambda: part.log_prob(outputs, *(take(t, columns) for t in (x, *units)))

    @property
    def _layer(self) -> Hidden:
        return Hidden(self.input_weight, self.hidden_bias, self.output_weight)

    @property
    def _units(self) -> tuple[Tensor, Tensor]:
        """``loc`` and ``scale``, made the identity in the columns that ignore them."""
        if self._layout.scaled.all():
            return self.loc, self.scale
        scaled = torch.as_tensor(self._layout.scaled, device=self.loc.device)
        return self.loc.where(scaled, 0), self.scale.where(scaled, 1)

    @property
    def _typical(self) -> Tensor:
        return self._units[0]

    @property
    def _working_width(self) -> int:
        fused = self._like.is_cpu and self.input_weight.dim() == self.output_weight.dim() == 2
        return 0 if fused else self.hidden_bias.shape[-1] * math.isqrt(len(self._layout))

    def _standardize(self, x: Tensor) -> Tensor:
        return standardize(x, *self._units) if self._layout.any_scaled else x


def direct_terms(layout: Layout, weight: Tensor, z: Tensor) -> Tensor:
    """Each output's linear terms (..., O) in the earlier cells of standardised rows (..., D)."""
    return linear(layout.encode(z), weight.where(layout.precedes(weight.device), 0).mT)


def matrix_shape(name: str, matrix: Tensor) -> tuple[int, int]:
    """The last two sizes of a tensor that must have them."""
    if checks.tensor(name, matrix).dim() < 2 or not matrix.shape[-2]:
        raise ValueError(
            f"{name} must be a matrix with at least one row, found shape {tuple(matrix.shape)}"
        )
    return int(matrix.shape[-2]), int(matrix.shape[-1])


class NADEModule(AutoregressiveModule):
    """Owns the weights of a ``NADE``; ``module(context=None)`` returns the distribution.

    Args:
        variables: The type of each column, or a number of ``Binary`` columns.
        hidden: H, the number of hidden units.
        context_features: C. A context (..., C) shifts the hidden and the output biases, and its
            leading dimensions become the ``batch_shape``.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        activation: ``"sigmoid"`` or ``"relu"``.
        direct: Whether to add linear terms to the outputs. The default is to add them unless
            they would take more than 2**22 weights.

    Examples:
        >>> module = ar.NADEModule([ar.Binary(), ar.Nominal(4), ar.Real()], context_features=2)
        >>> module(torch.randn(7, 2)).sample().shape
        torch.Size([7, 3])
    """

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        hidden: int = 512,
        context_features: int = 0,
        order: Order = None,
        activation: str = "relu",
        direct: bool | None = None,
    ) -> None:
        layout = Layout.of(variables, order)
        super().__init__(layout, context_features)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        I, O, C = layout.inputs, layout.outputs, self.context_features  # noqa: E741
        H = checks.whole("hidden", hidden, 1)
        direct = I * O <= MAX_DEFAULT_DIRECT if direct is None else checks.flag("direct", direct)
        std = 1 / math.sqrt(len(layout) + C)
        self.input_weight = weight(I, H, std=std)
        self.hidden_bias = weight(H, std=0.5)
        self.output_weight = weight(O, H, std=0.01 / math.sqrt(H))
        self.output_bias = weight(O)
        self.direct_weight = weight(O, I) if direct else None
        self.context_hidden_weight = weight(C, H, std=std) if C else None
        self.context_output_weight = weight(C, O) if C else None
        self.output_bias.data = torch.cat([v.start(torch.zeros(0)) for v in layout])
        self._seal()

    def forward(self, context: Tensor | None = None) -> NADE:
        """The distribution, given a context (..., C) if the module takes one."""
        return NADE(*self._arguments(context), **self._options())._validating()

    def _arguments(self, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        hidden_bias: Tensor = self.hidden_bias
        output_bias: Tensor = self.output_bias
        if (context := self._context(context)) is not None:
            assert self.context_hidden_weight is not None and self.context_output_weight is not None
            hidden_bias = hidden_bias + linear(context, self.context_hidden_weight)
            output_bias = output_bias + linear(context, self.context_output_weight)
        return self.input_weight, hidden_bias, self.output_weight, output_bias

    def _options(self) -> dict[str, Any]:
        return {
            "order": self._layout,
            "activation": self.activation,
            "direct_weight": self.direct_weight,
            "loc": self.loc,
            "scale": self.scale,
            "validate_args": False,
        }

    def _start(self, x: Tensor, context: Tensor | None) -> None:
        layout, z = self._layout, standardize(x, self.loc, self.scale)
        regress = self.direct_weight is not None and layout.any_scaled
        inputs = layout.encode(z) if regress else None
        for column, variable in enumerate(layout):
            own = slice(*layout.output_start[column : column + 2])
            if inputs is None or self.direct_weight is None or variable.discrete:
                self.output_bias[own] = start.marginal(variable, z[:, column])
                continue
            earlier = layout.input_index(layout.order[: layout.rank[column]])[
                -start.MAX_REGRESSORS :
            ]
            self.output_bias[own], self.direct_weight[own, earlier] = start.regression(
                variable, z[:, column], inputs[:, earlier]
            )

    def _default_lr(self) -> float:
        # A pre-activation sums D steps, and a sigmoid passes on a quarter of that at most.
        lr = min(0.01, 0.1 / math.sqrt(len(self._layout) + self.context_features))
        return lr if self.activation == "relu" else min(3 * lr, 0.015)

    def _config(self) -> dict[str, Any]:
        return {
            "variables": list(self.variables),
            "hidden": self.hidden_bias.shape[-1],
            "context_features": self.context_features,
            "order": self._layout.order.tolist(),
            "activation": self.activation,
            "direct": self.direct_weight is not None,
        }
