"""FVSBN: a logistic regression for each variable on those before it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._layout import Layout, Order
from .._scan.network import linear
from . import start
from .base import Autoregressive
from .module import AutoregressiveModule, weight
from .nade import MATRIX, NADE, direct_terms, matrix_shape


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
    _triangular = "weight"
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
        D = matrix_shape("weight", weight)[0]
        self._like = weight
        batch_shape = self._keep(weight=(weight, (D, D)), bias=(bias, (D,)))
        super().__init__(Layout.of(D, order), batch_shape, validate_args)
        self._refuse_nan()

    def _log_conditionals(self, x: Tensor) -> Tensor:
        logits = self.bias + direct_terms(self._layout, self.weight, x)
        return self._layout.log_prob(logits, x, x, x)  # Binary ignores loc and scale

    def _sweep(self, x: Tensor, start: int, stop: int) -> tuple[Tensor, Callable[[], Tensor]]:
        none = self.bias.new_zeros(len(self._layout), 0)  # a NADE without hidden units
        options: dict[str, Any] = {"order": self._layout, "validate_args": False}
        nade = NADE(none, none[0], none, self.bias, direct_weight=self.weight, **options)
        return nade._sweep(x, start, stop)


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

    _default_l1 = 0.3

    def __init__(self, features: int, *, context_features: int = 0, order: Order = None) -> None:
        D = checks.whole("features", features, 1)
        super().__init__(Layout.of(D, order), context_features)
        self.weight = weight(D, D)
        self.bias = weight(D)
        self.context_weight = weight(self.context_features, D) if self.context_features else None
        self._seal()

    def forward(self, context: Tensor | None = None) -> FVSBN:
        """The distribution, given a context (..., C) if the module takes one."""
        bias: Tensor = self.bias
        if (context := self._context(context)) is not None:
            assert self.context_weight is not None
            bias = bias + linear(context, self.context_weight)
        return FVSBN(self.weight, bias, order=self._layout, validate_args=False)._validating()

    def _start(self, x: Tensor, context: Tensor | None) -> None:
        for column, variable in enumerate(self._layout):
            self.bias[column] = start.marginal(variable, x[:, column])[0]

    def _config(self) -> dict[str, Any]:
        return {
            "features": len(self._layout),
            "context_features": self.context_features,
            "order": self._layout.order.tolist(),
        }
