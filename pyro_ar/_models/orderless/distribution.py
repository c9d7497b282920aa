"""The public distribution of the orderless network."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from ... import _checks as checks
from ..._evidence import as_evidence, cells_of
from ..._variables import Schema, Units, Variable
from ..._variables.orders import Order
from ..base import MATRIX, Autoregressive
from ..cell import CellDistribution
from ..joint import Joint
from ..nade import check_units
from .chain import OrderlessChain

LAYERS = constraints.independent(constraints.real, 3)
POSITIVE = constraints.independent(constraints.positive, 1)


class OrderlessNADE(Autoregressive):
    """A deep NADE that has a conditional for every order (Uria, Murray and Larochelle, 2014).

    The network is shown any set of a row's cells, and predicts each of the others. With the inputs
    ``v`` and the mask ``m``, it starts from ``h = c + W (m v) + M m``. Each of L layers adds
    ``(silu(a) b) R`` to that, where ``a, b = g + G h / sqrt(1 + mean(h**2))``, and column i has the
    outputs ``b_i + V_i h``. ``log_prob`` and ``sample`` are exact for ``order``, and take one pass
    for each column. Every tensor may have batch dimensions.

    Args:
        input_weight: W, (..., I, H).
        mask_weight: M, (..., D, H).
        hidden_bias: c, (..., H).
        gate_weight: G, (..., L, H, 2K).
        gate_bias: g, (..., L, 2K).
        merge_weight: R, (..., L, K, H).
        output_weight: V, (..., O, H).
        output_bias: b, (..., O).
        variables: The type of each column. The default is all ``Binary``, where I = O = D.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        loc: (..., D), as for a ``NADE``.
        scale: (..., D), as for a ``NADE``.
        tails: (..., D, 2), as for a ``NADE``.
        input_loc: (..., I), subtracted from the inputs.
        input_scale: (..., I), positive, by which they are then divided.
        linked: The G numeric columns, if any, whose standardised values have a joint Gaussian.
        gaussian_loc: (..., G), its mean.
        gaussian_tril: (..., G, G), the Cholesky factor of its covariance.
        gaussian_weight: (..., 2G, H). It adds to ``h`` that Gaussian's mean of each hidden cell,
            and its residual for each shown one.
        shifted: (..., D). 1 for a linked column whose mixture is centred on the Gaussian's mean,
            and measured in its deviation; 0 for any other.
        validate_args: Whether to check values. The default follows Pyro's setting.

    Examples:
        >>> d = ar.OrderlessNADEModule([ar.Real(), ar.Nominal(3), ar.Binary()], hidden=16)()
        >>> x = d.sample((5,))
        >>> d.log_prob(x).shape, d.reorder([2, 0, 1]).log_prob(x).shape, d.hidden(x).shape
        (torch.Size([5]), torch.Size([5]), torch.Size([5, 16]))
    """

    arg_constraints = {  # noqa: RUF012
        "input_weight": MATRIX,
        "mask_weight": MATRIX,
        "hidden_bias": constraints.real_vector,
        "gate_weight": LAYERS,
        "gate_bias": MATRIX,
        "merge_weight": LAYERS,
        "output_weight": MATRIX,
        "output_bias": constraints.real_vector,
        "loc": constraints.real_vector,
        "scale": POSITIVE,
        "tails": constraints.independent(constraints.nonnegative, 2),
        "input_loc": constraints.real_vector,
        "input_scale": POSITIVE,
        "gaussian_loc": constraints.real_vector,
        "gaussian_tril": MATRIX,
        "gaussian_weight": MATRIX,
        "shifted": constraints.real_vector,
    }
    _chains: tuple[OrderlessChain]

    def __init__(
        self,
        input_weight: Tensor,
        mask_weight: Tensor,
        hidden_bias: Tensor,
        gate_weight: Tensor,
        gate_bias: Tensor,
        merge_weight: Tensor,
        output_weight: Tensor,
        output_bias: Tensor,
        *,
        variables: Sequence[Variable] | None = None,
        order: Order = None,
        loc: Tensor | None = None,
        scale: Tensor | None = None,
        tails: Tensor | None = None,
        input_loc: Tensor | None = None,
        input_scale: Tensor | None = None,
        linked: Sequence[int] = (),
        gaussian_loc: Tensor | None = None,
        gaussian_tril: Tensor | None = None,
        gaussian_weight: Tensor | None = None,
        shifted: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        inputs = checks.matrix_rows("input_weight", input_weight)
        if checks.tensor("merge_weight", merge_weight).dim() < 3:
            found = tuple(merge_weight.shape)
            raise ValueError(f"merge_weight must have shape (..., L, K, H), found {found}")
        schema = Schema.of(inputs if variables is None else variables, order)
        columns = linked_columns(linked, schema)
        size = len(columns)

        def filled(tensor: Tensor | None, value: float, *shape: int) -> Tensor:
            return input_weight.new_full(shape, value) if tensor is None else tensor

        chain = OrderlessChain(
            schema=schema,
            input_weight=input_weight,
            mask_weight=mask_weight,
            hidden_bias=hidden_bias,
            gate_weight=gate_weight,
            gate_bias=gate_bias,
            merge_weight=merge_weight,
            output_weight=output_weight,
            output_bias=output_bias,
            input_loc=filled(input_loc, 0, inputs),
            input_scale=filled(input_scale, 1, inputs),
            loc=filled(loc, 0, len(schema)),
            scale=filled(scale, 1, len(schema)),
            tails=tails,
            linked=columns,
            gaussian_loc=filled(gaussian_loc, 0, size),
            gaussian_tril=filled(None, 1, size).diag() if gaussian_tril is None else gaussian_tril,
            gaussian_weight=filled(gaussian_weight, 0, 2 * size, input_weight.shape[-1]),
            shifted=filled(shifted, 0, len(schema)),
        )
        super().__init__(chain, validate_args)
        self._joint.refuse_nan()
        if self._validate_args:
            _check_ranges(chain)

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The type of each column."""
        return self._schema.variables

    def hidden(self, value: Tensor) -> Tensor:
        """The hidden units (..., H) that predict the last variable: features of rows (..., D)."""
        joint = self._joint
        return joint.by_chunks(_hidden, joint.checked(self._rows(value)))

    def reorder(self, order: Order) -> Self:
        """The same weights as a model in another order, where ``order[k]`` is generated k-th.

        Examples:
            >>> d = ar.OrderlessNADEModule(6, hidden=16)()
            >>> ensemble = ar.Ensemble([d.reorder(torch.randperm(6)) for _ in range(4)])
            >>> round(ensemble.log_prob(d.enumerate_support()).exp().sum().item(), 4)
            1.0
        """
        return self._with(schema=Schema.of(self.variables, order))

    def given(self, evidence: Any) -> Self:
        """The distribution over whole rows in which the known cells of ``evidence`` come first.

        The unknown cells follow in this distribution's order. A known cell is drawn as it is, and
        scores 0, or minus infinity at any other value. Each row may know different cells.

        Args:
            evidence: Rows (..., D) with NaN in the unknown cells. Their leading dimensions
                broadcast with the ``batch_shape``.

        Examples:
            >>> d = ar.OrderlessNADEModule(3, hidden=16)()
            >>> g = d.given(torch.tensor([[1, torch.nan, 0], [torch.nan, torch.nan, 1]]))
            >>> g.sample()[:, 2], g.log_prob(torch.ones(3))[0].item()
            (tensor([0., 1.]), -inf)
        """
        chain = self._chains[0]
        cells = cells_of("evidence", as_evidence("evidence", evidence), self._schema, chain.like)
        if cells.regions and (cells.restricted().any() or not cells.possible().all()):
            raise ValueError(
                "given takes known cells, but evidence also holds ranges or sets; "
                "posterior takes those"
            )
        if self._validate_args:
            self._schema.check("evidence", cells.known, missing=True)
        self._joint.shape_with(cells.known)
        known = chain.settle(cells.known)
        if chain.evidence is not None:
            agrees = chain.evidence.isnan() | (chain.evidence == known)
            if not checks.holds(agrees):
                column, found = checks.first_failure(agrees, known)
                raise ValueError(
                    f"column {column} of evidence holds {found:.9g}, but this distribution was "
                    "already given another value for it"
                )
        return self._with(evidence=known)

    def marginal(self, column: int) -> TorchDistribution:
        """One cell's distribution given the known cells alone, from one pass of the network.

        It is a scalar Pyro distribution in the user's units, like that of ``conditional``. It is
        exact for an order that takes this cell straight after the known ones.

        Examples:
            >>> d = ar.OrderlessNADEModule([ar.Real(), ar.Real()], hidden=16)()
            >>> first = d.given(torch.tensor([torch.nan, 0.5])).marginal(0)
            >>> first.icdf(torch.tensor([0.05, 0.95])).shape  # a 90% interval
            torch.Size([2])
        """
        column = self._schema.column(column)
        variable = self.variables[column]
        joint = self._joint
        joint.refuse_nan()
        packed = joint.by_chunks(lambda part, x: _packed(part, x, column), self._blank())
        outputs, rest = packed[..., : variable.outputs], packed[..., variable.outputs :]
        units = Units(rest[..., 0], rest[..., 1], rest[..., 2:] if rest.shape[-1] > 2 else None)
        conditional = self._chains[0].pinned(variable.conditional(outputs, units), column)
        return CellDistribution(self._schema.label(column), variable, conditional, self.batch_shape)

    @property
    def mean(self) -> Tensor:
        """The mean (..., D) of every cell's ``marginal``, from one pass of the network.

        A known cell keeps its value, and an unknown ``Nominal`` one is NaN.
        """
        joint = self._joint
        joint.refuse_nan()
        return joint.by_chunks(lambda part, x: chain_of(part).means(x), self._blank())

    @classmethod
    def infer_shapes(cls, **arg_shapes: Any) -> tuple[torch.Size, torch.Size]:
        """The batch and event shapes for arguments of these shapes."""
        batch_shape, _ = super().infer_shapes(**arg_shapes)
        return batch_shape, torch.Size(arg_shapes["mask_weight"][-2:-1])

    def _blank(self) -> Tensor:
        return self._joint.like.new_full((), math.nan).expand(self._extended_shape())

    def _with(self, **changes: Any) -> Self:
        chain = dataclasses.replace(self._chains[0], **changes)
        new = object.__new__(type(self))
        Autoregressive.__init__(new, chain, self._validate_args)
        return new.expand(checks.broadcast("the evidence", self.batch_shape, new.batch_shape))


def chain_of(joint: Joint) -> OrderlessChain:
    """The one chain of an ``OrderlessNADE``."""
    return cast(OrderlessChain, joint.chains[0])


def linked_columns(linked: Sequence[int] | Tensor, schema: Schema) -> np.ndarray:
    """Check the columns of the Gaussian."""
    listed = linked.tolist() if isinstance(linked, Tensor) else linked
    columns = np.array([schema.column(column) for column in listed], np.int64)
    if len(set(columns)) < len(columns) or not schema.scaled[columns].all():
        raise ValueError(f"linked must list different numeric columns, found {columns.tolist()}")
    return columns


def _check_ranges(chain: OrderlessChain) -> None:
    check_units(chain.units)
    positive = {
        "input_scale": chain.input_scale,
        "the diagonal of gaussian_tril": chain.gaussian_tril.diagonal(0, -2, -1),
    }
    for name, tensor in positive.items():
        if not checks.holds(tensor > 0):
            index, found = checks.first_failure(tensor > 0, tensor)
            raise ValueError(f"entry {index} of {name} is {found}, expected a positive number")


def _hidden(joint: Joint, x: Tensor) -> Tensor:
    return chain_of(joint).hidden(x).expand(*joint.shape_with(x), -1)


def _packed(joint: Joint, blank: Tensor, column: int) -> Tensor:
    """A marginal's outputs, loc, scale and any tails, side by side, so that chunks can join."""
    marginal = chain_of(joint).marginal(column)
    units = marginal.units
    parts = [marginal.outputs, units.loc, units.scale]
    if units.tails is not None:
        parts.append(units.tails[..., 0, :])
    parts = [torch.atleast_1d(part).to(blank) for part in parts]
    return torch.cat([part.expand(*blank.shape[:-1], -1) for part in parts], -1)
