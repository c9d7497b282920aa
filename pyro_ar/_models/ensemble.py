"""Ensembles: uniform mixtures of models, usually in different orders."""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._variables import Integer, Real, Variable
from .base import Autoregressive, Density, TensorMap
from .module import AutoregressiveModule, DensityModule


class Ensemble(Density):
    """The uniform mixture of FVSBNs, NADEs, RNADEs or Bayesian networks over the same columns.

    Members in different orders share no chain rule, so ``log_prob_by_variable`` is an attribution
    that still sums to ``log_prob``: the members' terms, weighted by their responsibility for the
    row, less an equal share for each cell of the cost of choosing among them.

    Args:
        members: Distributions that agree on each column's support. Their batch shapes broadcast.

    Examples:
        >>> d = ar.Ensemble([ar.NADEModule(3)(), ar.FVSBNModule(3, order=[2, 0, 1])()])
        >>> round(d.log_prob(d.enumerate_support()).exp().sum().item(), 4)
        1.0
    """

    def __init__(self, members: Iterable[Autoregressive]) -> None:
        self.members: tuple[Autoregressive, ...] = _agreeing(
            members, Autoregressive, "distribution"
        )
        self._like = self.members[0]._like
        batch_shape = checks.broadcast("the members", *(m.batch_shape for m in self.members))
        super().__init__(
            self.members[0]._layout, batch_shape, any(m._validate_args for m in self.members)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        """The exact log-density (...) of rows (..., D)."""
        value = self._value(value)
        shape = self._shape(value)
        return mix(
            torch.stack([m._log_conditionals(value).sum(-1).expand(shape) for m in self.members])
        )

    def _log_conditionals(self, x: Tensor) -> Tensor:
        terms = torch.stack(
            torch.broadcast_tensors(*(m._log_conditionals(x) for m in self.members))
        )
        totals = terms.sum(-1, keepdim=True)
        share = responsibility(totals)
        shares = (share * terms.where(share > 0, 0)).sum(0)
        choice = (mix(totals) - shares.sum(-1, keepdim=True)).nan_to_num()
        return shares + choice / x.shape[-1]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw rows (*sample_shape, *batch_shape, D), each from a member picked at random."""
        shape = self._extended_shape(torch.Size(sample_shape))
        picked = torch.randint(len(self.members), (*shape[:-1], 1), device=self._like.device)
        # Every member draws every row: a split by member could be neither traced nor batched.
        x = self.members[0].expand(shape[:-1]).sample()
        for k, member in enumerate(self.members[1:], 1):
            x = member.expand(shape[:-1]).sample().where(picked == k, x)
        return x

    def _map(self, function: TensorMap) -> Self:
        new = copy.copy(self)
        new.members = tuple(member._map(function) for member in self.members)
        new._like = new.members[0]._like
        return new


class EnsembleModule(DensityModule):
    """Owns the members of an ``Ensemble``. ``fit`` trains them one by one on the same split.

    Args:
        members: Modules that agree on each column's support and on ``context_features``.

    Examples:
        >>> members = [ar.NADEModule(5, order=torch.randperm(5)) for _ in range(4)]
        >>> ar.EnsembleModule(members)().sample((2,)).shape
        torch.Size([2, 5])
    """

    def __init__(self, members: Iterable[AutoregressiveModule]) -> None:
        super().__init__()
        modules = _agreeing(members, AutoregressiveModule, "module")
        if len(widths := {module.context_features for module in modules}) > 1:
            raise ValueError(f"members must agree on context_features, found {sorted(widths)}")
        if len(set(modules)) < len(modules):
            raise ValueError("members holds the same module twice; build each member anew")
        self.members: Any = nn.ModuleList(modules)
        self._layout, self.context_features = modules[0]._layout, modules[0].context_features

    def forward(self, context: Tensor | None = None) -> Ensemble:
        """The distribution, given a context (..., C) if the members take one."""
        return Ensemble([member(context) for member in self.members])

    @property
    def _like(self) -> Tensor:
        return self.members[0]._like

    def _initialize(self, x: Tensor, context: Tensor | None, training: int) -> None:
        for member in self.members:
            member._initialize(x, context, training)

    def _config(self) -> dict[str, Any]:
        return {"members": list(self.members)}


def members_of(d: Density) -> tuple[Autoregressive, ...]:
    """An ensemble's members, or a single model as its own only member."""
    if not isinstance(d, Ensemble | Autoregressive):
        hint = "; call the module to get its distribution" if isinstance(d, nn.Module) else ""
        raise TypeError(f"expected a pyro_ar distribution, found {type(d).__name__}{hint}")
    return d.members if isinstance(d, Ensemble) else (d,)


def mix(log_probs: Tensor) -> Tensor:
    """The log of the mean over the members, which run along the first dimension."""
    return normalize(log_probs, [0])[0] - math.log(len(log_probs))


def responsibility(log_probs: Tensor) -> Tensor:
    """Softmax over the first dimension. Where all are impossible, all share alike."""
    return log_probs.masked_fill((log_probs == -math.inf).all(0), 0).softmax(0)


def normalize(x: Tensor, dims: list[int]) -> tuple[Tensor, Tensor]:
    """``logsumexp`` and ``softmax``. Where all terms are impossible, shares and gradients are 0."""
    top = x.detach().amax(dims, keepdim=True)
    terms = (x - top.nan_to_num(neginf=0)).exp_()
    total = terms.sum(dims, keepdim=True) + top.isneginf()
    return (total.log() + top).squeeze(dims), terms.detach() / total.detach()


def _support(variable: Variable) -> object:
    if isinstance(variable, Integer):
        return variable.bounds
    return Real if isinstance(variable, Real) else variable


def _agreeing(members: Iterable[Any], kind: Any, noun: str) -> tuple[Any, ...]:
    if not isinstance(members, Iterable):
        raise TypeError(f"members must be a list of {noun}s, found {type(members).__name__}")
    if not (members := tuple(members)):
        raise ValueError("members is empty, expected at least one")
    for k, member in enumerate(members):
        if not isinstance(member, kind):
            raise TypeError(
                f"member {k} must be a single model's {noun}, found {type(member).__name__}"
            )
        own, first = member._layout, members[0]._layout
        if len(own) != len(first) or member._like.dtype != members[0]._like.dtype:
            raise ValueError(
                f"member {k} has {len(own)} columns of {member._like.dtype}, "
                f"but member 0 has {len(first)} of {members[0]._like.dtype}"
            )
        if own.names and first.names and own.names != first.names:
            raise ValueError(
                f"member {k} has the nodes {own.names}, but member 0 has {first.names}"
            )
        for column in range(len(own)) if own.variables != first.variables else ():
            if _support(own.variables[column]) != _support(first.variables[column]):
                raise ValueError(
                    f"{first.label(column)} is {own.variables[column]} in member {k}, "
                    f"but {first.variables[column]} in member 0"
                )
    return members
