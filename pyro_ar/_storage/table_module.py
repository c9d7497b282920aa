"""The orderless module in the tables of version 1 files. Nothing but ``load`` builds one.

It keeps their scores as they were. A quantised column's step counted in the units of its
conditional only where all the cells of a complete row were predicted at once. And the Gaussian of
commit f3f69c9's shared network also has an indicator for each of some labels.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._models.orderless import OrderlessNADEModule, start
from .._models.orderless.chain import OrderlessChain
from .._models.orderless.gaussians import full
from .._models.orderless.gaussians.full import FullGaussian
from .._models.orderless.gaussians.indicators import indicator_values
from .._models.orderless.gaussians.row import RowGaussian
from .._models.orderless.network import Selection
from .._models.orderless.separate.chain import SeparateChain
from .._models.orderless.separate.weights import SeparateWeights
from .._models.orderless.shared.chain import SharedChain
from .._models.orderless.shared.weights import SharedWeights
from .._models.orderless.weights import Tensors
from .._tensors import joined, take
from .._variables import Schema, Variable


@dataclass(eq=False, kw_only=True)
class ReleasedChain(OrderlessChain):
    one_by_one: bool = False

    def steps(self, columns: Selection) -> np.ndarray:
        discrete = columns.schema.discrete
        return super().steps(columns) * (discrete if self.one_by_one else discrete.any())


@dataclass(eq=False, kw_only=True)
class ReleasedSeparateChain(ReleasedChain, SeparateChain):
    def shown_log_probs(self, x: Tensor, shown: Tensor, in_order: bool) -> Tensor:
        own = dataclasses.replace(self, one_by_one=not (in_order and shown.all()))
        return SeparateChain.shown_log_probs(own, x, shown, in_order)


class ReleasedSeparateWeights(SeparateWeights):
    def chain(self, tensors: Tensors, context: Tensor | None) -> ReleasedSeparateChain:
        return ReleasedSeparateChain(**vars(super().chain(tensors, context)))


@dataclass(eq=False, kw_only=True)
class GroupedChain(ReleasedChain, SharedChain):
    groups: np.ndarray  # (2, J), a column and a code for each indicator
    grouped_loc: Tensor  # (G + J,), of the Gaussian over the numbers and the indicators
    grouped_tril: Tensor

    event_dims: ClassVar = SharedChain.event_dims | {"grouped_loc": 1, "grouped_tril": 2}

    @property
    def gaussian(self) -> RowGaussian:
        own = FullGaussian(self.grouped_loc, self.grouped_tril)
        return RowGaussian(own, self.own_units(self.columns()), self.linked, self.groups)


class GroupedWeights(SharedWeights):
    def __init__(self, schema: Schema, contexts: int, groups: np.ndarray) -> None:
        super().__init__(schema, 1, contexts)
        self.groups = groups
        if groups.size and not len(self.linked):  # a lone number has a Gaussian too
            self.linked = np.flatnonzero(schema.scaled)

    def buffers(self) -> dict[str, Tensor]:
        size = len(self.linked) + self.groups.shape[-1]
        grouped = {"grouped_loc": torch.zeros(size), "grouped_tril": torch.eye(size)}
        return super().buffers() | (grouped if self.groups.size else {})

    def chain(self, tensors: Tensors, context: Tensor | None) -> GroupedChain:
        chain = super().chain(tensors, context)
        return GroupedChain(
            **vars(chain),
            groups=self.groups,
            grouped_loc=tensors.get("grouped_loc", chain.gaussian_loc),
            grouped_tril=tensors.get("grouped_tril", chain.gaussian_tril),
        )

    def start_gaussian(self, tensors: Tensors, x: Tensor) -> None:
        super().start_gaussian(tensors, x)
        if not self.groups.size:
            return
        z = take(start.standardised(tensors, x), self.linked)
        loc, covariance = full.fit(joined([z, indicator_values(x, self.groups)]))
        tensors["grouped_loc"].copy_(loc)
        tensors["grouped_tril"].copy_(torch.linalg.cholesky(covariance))


class TableModule(OrderlessNADEModule):
    """``groups`` are the pairs of a column and a code that join its Gaussian."""

    def __init__(
        self, variables: Sequence[Variable], *, groups: Sequence[Sequence[int]] = (), **options: Any
    ) -> None:
        super().__init__(variables, **options)
        self._groups = np.array(groups, np.int64).reshape(-1, 2).T
        if self.shared:
            self._build(GroupedWeights(self._schema, self.context_features, self._groups))
        else:
            self._build(ReleasedSeparateWeights(self._schema, self.members, self.context_features))

    def _config(self) -> dict[str, Any]:
        return super()._config() | {"groups": self._groups.T.tolist()}
