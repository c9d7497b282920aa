"""RNADE: a NADE whose columns are all real."""

from typing import Any

from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._variables import Real
from .._variables.orders import Order
from .base import from_chain
from .nade import NADE, NADEModule


class RNADE(NADE):
    """The real-valued NADE (Uria, Murray and Larochelle, 2013): each conditional is a mixture.

    It is a ``NADE`` whose D columns are all ``Real(components, family, equal_weights)``, so
    I = D and O = 3KD, or 2KD with equal weights.

    Args:
        input_weight: (..., D, H).
        hidden_bias: (..., H).
        output_weight: (..., O, H).
        output_bias: (..., O).
        components: K, the number of mixture components.
        family: ``"gaussian"`` or ``"laplace"``.
        equal_weights: Fix the mixture weights at 1/K.
        order: As for ``NADE``, like the options after it.
        activation: ``"sigmoid"`` or ``"relu"``.
        direct_weight: (..., O, D).
        loc: (..., D).
        scale: (..., D).
        tails: (..., D, 2).
        validate_args: Whether to check values.

    Examples:
        >>> weights = torch.randn(2, 8), torch.zeros(8), torch.randn(18, 8), torch.zeros(18)
        >>> ar.RNADE(*weights, components=3).sample((4,)).shape
        torch.Size([4, 2])
    """

    support = constraints.real_vector

    def __init__(
        self,
        input_weight: Tensor,
        hidden_bias: Tensor,
        output_weight: Tensor,
        output_bias: Tensor,
        *,
        components: int,
        family: str = "gaussian",
        equal_weights: bool = False,
        order: Order = None,
        activation: str = "sigmoid",
        direct_weight: Tensor | None = None,
        loc: Tensor | None = None,
        scale: Tensor | None = None,
        tails: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        variable = Real(components=components, family=family, equal_weights=equal_weights)
        super().__init__(
            input_weight,
            hidden_bias,
            output_weight,
            output_bias,
            variables=[variable] * checks.matrix_rows("input_weight", input_weight),
            order=order,
            activation=activation,
            direct_weight=direct_weight,
            loc=loc,
            scale=scale,
            tails=tails,
            validate_args=validate_args,
        )


class RNADEModule(NADEModule):
    """Owns the weights of an ``RNADE``; ``module(context=None)`` returns the distribution.

    Args:
        features: D, the number of columns.
        hidden: H, the number of hidden units.
        components: K, the number of mixture components.
        family: ``"gaussian"`` or ``"laplace"``.
        equal_weights: Fix the mixture weights at 1/K.
        context_features: As for ``NADEModule``, like the options after it.
        order: ``order[k]`` is the column generated k-th.
        activation: ``"sigmoid"`` or ``"relu"``.
        direct: Whether to add learned linear terms to the outputs.

    Examples:
        >>> module = ar.RNADEModule(2, components=3)
        >>> module.initialize(50 + torch.randn(500, 2))
        >>> module().sample((500,)).mean().round()
        tensor(50.)
    """

    def __init__(
        self,
        features: int,
        *,
        hidden: int = 256,
        components: int = Real.components,
        family: str = "gaussian",
        equal_weights: bool = False,
        context_features: int = 0,
        order: Order = None,
        activation: str = "relu",
        direct: bool | None = None,
    ) -> None:
        variable = Real(components=components, family=family, equal_weights=equal_weights)
        super().__init__(
            [variable] * checks.size("columns", checks.whole("features", features, 1)),
            hidden=hidden,
            context_features=context_features,
            order=order,
            activation=activation,
            direct=direct,
        )

    def forward(self, context: Tensor | None = None) -> RNADE:
        """The distribution, given a context (..., C) if the module takes one."""
        return from_chain(RNADE, self._chain(context))

    def _config(self) -> dict[str, Any]:
        config = super()._config()
        variables = config.pop("variables")
        return {"features": len(variables), **variables[0].config(), **config}
