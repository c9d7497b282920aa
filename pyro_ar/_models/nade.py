"""The neural autoregressive distribution estimator, NADE: the distribution and its module."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import constraints

from .. import _checks as checks
from .._scan.backend import ACTIVATIONS
from .._variables import Schema, Units, Variable
from .._variables.orders import Order
from . import start
from .base import MATRIX, Autoregressive, from_chain
from .module import OptionalBuffers
from .nade_chain import NADEChain
from .nade_weights import NADEWeights, has_direct_by_default
from .objective import Defaults, Objective
from .parameters import shifted_bias
from .residuals import Lines, fit_lines

FULL_STEP_ROWS = 40_000  # with more, the weights into the outputs take shorter steps
LEAST_STEP = 0.2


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
        tails: (..., D, 2), a knee and a reach. Standardised values beyond a column's knee are
            compressed by a logarithm for that reach. The default, like an infinite knee, is linear.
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
        "tails": constraints.independent(constraints.nonnegative, 2),
    }
    input_weight: Tensor
    hidden_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    direct_weight: Tensor | None
    loc: Tensor
    scale: Tensor
    tails: Tensor | None
    _chains: tuple[NADEChain]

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
        tails: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        inputs = checks.matrix_rows("input_weight", input_weight)
        schema = Schema.of(inputs if variables is None else variables, order)
        chain = NADEChain(
            schema=schema,
            activation=checks.choice("activation", activation, ACTIVATIONS),
            input_weight=input_weight,
            hidden_bias=hidden_bias,
            output_weight=output_weight,
            output_bias=output_bias,
            direct_weight=direct_weight,
            loc=input_weight.new_zeros(len(schema)) if loc is None else loc,
            scale=input_weight.new_ones(len(schema)) if scale is None else scale,
            tails=tails,
        )
        super().__init__(chain, validate_args)
        self._joint.refuse_nan()
        if self._validate_args and not (scale is None and tails is None):
            check_units(chain.units)

    @property
    def activation(self) -> str:
        """``"sigmoid"`` or ``"relu"``."""
        return self._chains[0].activation

    def hidden(self, value: Tensor) -> Tensor:
        """The hidden units (..., H) that predict the last variable: features of rows (..., D)."""
        x = self._joint.checked(self._rows(value))
        shape = self._joint.shape_with(x)
        return self._chains[0].hidden(x).expand(*shape, -1)


def check_units(units: Units) -> None:
    if not checks.holds(units.scale > 0):
        column, found = checks.first_failure(units.scale > 0, units.scale)
        raise ValueError(f"column {column} of scale holds {found}, expected a positive number")
    if units.tails is not None and not checks.holds(units.tails >= 0):
        column, found = checks.first_failure(units.tails.mT >= 0, units.tails.mT)
        raise ValueError(f"column {column} of tails holds {found}, expected at least 0")


class NADEModule(NADEWeights):
    """Owns the weights of a ``NADE``; ``module(context=None)`` returns the distribution.

    ``initialize`` gives a ``Real`` column a fixed line through the context and the earlier columns,
    where that helps. The network then reads and predicts the column's residual from its line.

    Args:
        variables: The type of each column, or a number of ``Binary`` columns.
        hidden: H, the number of hidden units.
        context_features: C. A context (..., C) shifts the hidden and the output biases, and its
            leading dimensions become the ``batch_shape``.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        activation: ``"sigmoid"`` or ``"relu"``.
        direct: Whether to add learned linear terms to the outputs. The default is to add them
            unless they would take more than 2**22 weights.

    Examples:
        >>> module = ar.NADEModule([ar.Binary(), ar.Nominal(4), ar.Real()], context_features=2)
        >>> module(torch.randn(7, 2)).sample().shape
        torch.Size([7, 3])
    """

    line_intercept: Tensor | None
    line_slopes: Tensor | None
    line_spread: Tensor | None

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
        schema = Schema.of(variables, order)
        super().__init__(schema, context_features)
        self.activation = checks.choice("activation", activation, ACTIVATIONS)
        hidden = checks.size("hidden", hidden)
        direct = has_direct_by_default(schema) if direct is None else checks.flag("direct", direct)
        std = 1 / math.sqrt(len(schema) + self.context_features)
        self._add_weights(hidden, self.context_features, direct, input_std=std, feature_std=std)
        for name in self._line_shapes():
            self.register_buffer(name, None)
        self._seal()

    def forward(self, context: Tensor | None = None) -> NADE:
        """The distribution, given a context (..., C) if the module takes one."""
        return from_chain(NADE, self._chain(context))

    def _chain(self, context: Tensor | None) -> NADEChain:
        context = self._context(context)
        hidden_bias = shifted_bias(self.hidden_bias, context, self.context_hidden_weight)
        output_bias = shifted_bias(self.output_bias, context, self.context_output_weight)
        chain = self._nade(self.activation, hidden_bias, output_bias)
        lines = lines_of(self)
        return chain if lines is None else lines.around(chain, context)

    def _start(self, x: Tensor, context: Tensor | None, design_effect: float) -> None:
        schema = self._schema
        z = self._units.standardize(x) if schema.any_scaled else x
        inputs = schema.encode(start.inliers(x, self._units)) if schema.any_scaled else x[:, :0]
        if context is None:
            context = x.new_zeros(len(x), self.context_features)
        sources = torch.cat([context, inputs], -1)
        lines = self._fit_lines(sources) if len(schema.real) else None
        self.line_intercept, self.line_slopes, self.line_spread = lines or (None, None, None)
        if lines is not None:
            z = lines.residuals(z, sources)
            inputs = schema.encode(z.masked_fill(self._units.beyond_knee(z), math.nan))
        by_column = z.T.contiguous()
        for column, variable in enumerate(schema):
            cells = start.Column(variable, by_column[column], self._units.column(column))
            self._start_column(column, cells, inputs, x[:, :0])

    def _fit_lines(self, sources: Tensor) -> Lines | None:
        """None where a weight is frozen, since lines would change what it means."""
        is_free = all(parameter.requires_grad for parameter in self.parameters())
        return fit_lines(self._schema, self._units, sources) if is_free else None

    def _floor(self, column: int) -> float:
        spread = self.line_spread
        return super()._floor(column) * (1 if spread is None else float(spread[column]))

    def _optional_buffers(self) -> list[OptionalBuffers]:
        return [*super()._optional_buffers(), OptionalBuffers("scale", self._line_shapes())]

    def _line_shapes(self) -> dict[str, tuple[int, ...]]:
        schema = self._schema
        return {
            "line_intercept": (len(schema),),
            "line_slopes": (len(schema), self.context_features + schema.inputs),
            "line_spread": (len(schema),),
        }

    def _objective(self) -> Objective:
        # A pre-activation sums D steps, and a sigmoid passes on a quarter of that at most.
        lr = min(0.01, 0.1 / math.sqrt(len(self._schema) + self.context_features))
        kind = RealObjective if len(self._schema.real) else NADEObjective
        return kind(self, lr=lr if self.activation == "relu" else min(3 * lr, 0.015))

    def _config(self) -> dict[str, Any]:
        return {
            "variables": list(self.variables),
            "hidden": self.hidden_bias.shape[-1],
            "context_features": self.context_features,
            "order": self._schema.order.tolist(),
            "activation": self.activation,
            "direct": self.direct_weight is not None,
        }


def lines_of(module: NADEModule) -> Lines | None:
    """Those that a module's first rows gave it."""
    found: Any = module.line_intercept, module.line_slopes, module.line_spread
    return None if found[0] is None else Lines(*found)


class NADEObjective(Objective):
    """Maximum likelihood, with short steps for the locations of narrow conditionals."""

    module: NADEWeights

    @torch.no_grad()
    def step_sizes(self, rows: float) -> dict[nn.Parameter, Tensor]:
        module = self.module
        biases = module.output_bias.split([variable.outputs for variable in module.variables])
        pairs = zip(module.variables, biases, strict=True)
        sizes = torch.cat([variable.step_sizes(bias) for variable, bias in pairs])
        if sizes.min() == 1:
            return {}
        by_parameter = [
            (module.output_bias, sizes),
            (module.output_weight, sizes[:, None]),
            (module.direct_weight, sizes[:, None]),
            (module.context_output_weight, sizes),
        ]
        return {parameter: own for parameter, own in by_parameter if parameter is not None}


class RealObjective(NADEObjective):
    """With ``Real`` columns, whose densities lose more to the noise of a step than masses do."""

    def defaults(self, rows: int) -> Defaults:
        defaults = super().defaults(rows)
        return defaults._replace(batch_size=min(defaults.batch_size, 512), beta2=0.99)

    def step_sizes(self, rows: float) -> dict[nn.Parameter, Tensor]:
        """The steps of all the weights into an output add up, and many rows deserve finer ones."""
        sizes = super().step_sizes(rows)
        share = max(math.sqrt(FULL_STEP_ROWS / rows), LEAST_STEP)
        module = self.module
        for weight, own in (module.output_weight, share), (module.direct_weight, share**0.5):
            if weight is not None and share < 1:
                sizes[weight] = own * sizes.get(weight, weight.new_ones(()))
        return sizes
