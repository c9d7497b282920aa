"""Ensembles: uniform mixtures of models, usually in different orders."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._variables import Schema
from .base import Autoregressive, Density, joint_of
from .module import AutoregressiveModule, DensityModule, Sample, internals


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
        self.members: tuple[Autoregressive, ...] = _listed(members, Autoregressive, "distribution")
        joints = [joint_of(member) for member in self.members]
        _require_agreement([(joint.schema, joint.like.dtype) for joint in joints])
        super().__init__(
            [chain for joint in joints for chain in joint.chains],
            checks.broadcast("the members", *(joint.batch_shape for joint in joints)),
            any(joint.validate for joint in joints),
        )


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
        modules = _listed(members, AutoregressiveModule, "module")
        _require_agreement([(internals(module).schema, module.scale.dtype) for module in modules])
        if len(widths := {module.context_features for module in modules}) > 1:
            raise ValueError(f"members must agree on context_features, found {sorted(widths)}")
        if len(set(modules)) < len(modules):
            raise ValueError("members holds the same module twice; build each member anew")
        self.members: Any = nn.ModuleList(modules)
        self._schema = internals(modules[0]).schema
        self.context_features = modules[0].context_features

    def forward(self, context: Tensor | None = None) -> Ensemble:
        """The distribution, given a context (..., C) if the members take one."""
        return Ensemble([member(context) for member in self.members])

    def _parts(self) -> Sequence[DensityModule]:
        return list(self.members)

    def _initialize(self, sample: Sample) -> None:
        for member in self.members:
            internals(member).initialize(sample)

    def _config(self) -> dict[str, Any]:
        return {"members": list(self.members)}


def _listed(members: Iterable[Any], kind: type, noun: str) -> tuple[Any, ...]:
    if not isinstance(members, Iterable):
        raise TypeError(f"members must be a list of {noun}s, found {type(members).__name__}")
    if not (members := tuple(members)):
        raise ValueError("members is empty, expected at least one")
    for k, member in enumerate(members):
        if not isinstance(member, kind):
            raise TypeError(
                f"member {k} must be a single model's {noun}, found {type(member).__name__}"
            )
    return members


def _require_agreement(members: list[tuple[Schema, torch.dtype]]) -> None:
    first, first_dtype = members[0]
    for k, (own, dtype) in enumerate(members):
        if len(own) != len(first) or dtype != first_dtype:
            raise ValueError(
                f"member {k} has {len(own)} columns of {dtype}, "
                f"but member 0 has {len(first)} of {first_dtype}"
            )
        if own.names and first.names and own.names != first.names:
            raise ValueError(
                f"member {k} has the nodes {own.names}, but member 0 has {first.names}"
            )
        for column in range(len(own)) if own.variables != first.variables else ():
            variable, expected = own.variables[column], first.variables[column]
            if type(variable) is not type(expected) or variable.bounds != expected.bounds:
                raise ValueError(
                    f"{first.label(column)} is {variable} in member {k}, but {expected} in member 0"
                )
