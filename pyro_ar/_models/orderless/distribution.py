"""The public distribution of the orderless network."""

import dataclasses
import math
import warnings
from typing import Any, Self, cast

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from ... import _checks as checks
from ..._evidence import as_evidence, cells_of
from ..._scan import runtime
from ..._variables import Schema, Units
from ..._variables.averaged import mean_of_members
from ..._variables.orders import Order
from ..base import Autoregressive
from ..cell import CellDistribution
from ..joint import Joint
from .chain import OrderlessChain

FAR = 0.1  # of a column's scale, by which a mean may lie outside the bulk of its marginal
STRAY = 0.01  # the mass beyond each end of that bulk


class OrderlessNADE(Autoregressive):
    """The distribution that an ``OrderlessNADEModule`` returns: a NADE for every order.

    It is shown any set of a row's cells, and predicts each of the others (Uria, Murray and
    Larochelle, 2014). ``log_prob`` and ``sample`` are exact for ``order``, and take one pass for
    each column. With ``shared=False``, ``log_prob`` takes one in all.
    ``given`` puts known cells first, and ``mean`` and ``marginal`` take one pass.

    Examples:
        >>> d = ar.OrderlessNADEModule([ar.Real(), ar.Nominal(3), ar.Binary()], hidden=16)()
        >>> x = d.sample((5,))
        >>> d.log_prob(x).shape, d.reorder([2, 0, 1]).log_prob(x).shape, d.hidden(x).shape
        (torch.Size([5]), torch.Size([5]), torch.Size([5, 16]))
    """

    _chains: tuple[OrderlessChain]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("an OrderlessNADE comes from its module: call OrderlessNADEModule(...)()")

    def hidden(self, value: Tensor) -> Tensor:
        """Features (..., H) of rows (..., D): the hidden units that predict the last variable.

        With ``shared=False``, they are the mean of every column's, given all the other cells.
        """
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
        members = self._chains[0].output_bias.shape[-2]
        outputs, rest = packed.tensor_split([members * variable.outputs], -1)
        outputs = outputs.unflatten(-1, (members, variable.outputs))
        units = Units(rest[..., 0], rest[..., 1], rest[..., 2:] if rest.shape[-1] > 2 else None)
        conditional = self._chains[0].pinned(mean_of_members(variable, outputs, units), column)
        return CellDistribution(self._schema.label(column), variable, conditional, self.batch_shape)

    @property
    def mean(self) -> Tensor:
        """The mean (..., D) of every cell's ``marginal``, from one pass of the network.

        A known cell keeps its value, and an unknown ``Nominal`` one is NaN. Outliers among the
        training rows, such as typos, count as the rare values that they are. With validation on,
        it warns where they carry a mean far from nearly all of its cell's values.
        """
        joint = self._joint
        joint.refuse_nan()
        mean = joint.by_chunks(lambda part, x: chain_of(part).means(x), self._blank())
        if self._validate_args and not runtime.is_transformed():
            self._warn_of_outlying_means(mean)
        return mean

    @torch.no_grad()
    def _warn_of_outlying_means(self, mean: Tensor) -> None:
        chain = self._chains[0]
        units = chain.own_units(chain.columns())
        if units.tails is None:
            return
        has_outliers = units.tails[..., 0].isfinite().reshape(-1, len(self._schema)).any(0)
        for column in has_outliers.nonzero()[:, 0].tolist():
            marginal = self.marginal(column)
            margin = FAR * units.scale[..., column]
            above = marginal.cdf(mean[..., column] - margin) > 1 - STRAY
            below = marginal.cdf(mean[..., column] + margin) < STRAY
            if (above | below).any():
                warnings.warn(
                    f"the mean of {self._schema.label(column)} lies beyond {1 - STRAY:.0%} of its "
                    "values, because a few outliers were among the training rows; if they are "
                    "typos, set them to NaN and fit again, or take the median, "
                    f"marginal({column}).icdf(0.5)",
                    stacklevel=3,
                )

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


def _hidden(joint: Joint, x: Tensor) -> Tensor:
    return chain_of(joint).hidden(x).expand(*joint.shape_with(x), -1)


def _packed(joint: Joint, blank: Tensor, column: int) -> Tensor:
    """A marginal's outputs, loc, scale and any tails, side by side, so that chunks can join."""
    marginal = chain_of(joint).marginal(column)
    units = marginal.units
    parts = [marginal.outputs_of(0).flatten(-2), units.loc, units.scale]
    if units.tails is not None:
        parts.append(units.tails[..., 0, :])
    parts = [torch.atleast_1d(part).to(blank) for part in parts]
    return torch.cat([part.expand(*blank.shape[:-1], -1) for part in parts], -1)
