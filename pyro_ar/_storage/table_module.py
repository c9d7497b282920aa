"""The module in tables that were saved by commit f3f69c9. Nothing but ``load`` builds one.

It is a shared orderless network whose Gaussian also has an indicator for each of some labels.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._models import start
from .._models.orderless import OrderlessNADEModule
from .._models.orderless.chain import OrderlessChain
from .._models.orderless.gaussians import full as gaussian
from .._models.orderless.gaussians.full import FullGaussian, Normals
from .._models.orderless.gaussians.indicators import indicator_values
from .._models.orderless.shared.chain import SharedChain, of_hidden_cells
from .._models.parameters import weight
from .._tensors import joined, take
from .._variables import Variable


@dataclass(eq=False, kw_only=True)
class GroupedChain(SharedChain):
    groups: np.ndarray  # (2, J), a column and a code for each indicator
    grouped_loc: Tensor  # (G + J,), of the Gaussian over the numbers and the indicators
    grouped_tril: Tensor

    event_dims: ClassVar = SharedChain.event_dims | {"grouped_loc": 1, "grouped_tril": 2}

    def normals(self, x: Tensor, shown: Tensor) -> Normals:
        columns = self.groups[0]
        z, numbers_shown = self.linked_cells(x, shown)
        z = joined([z, indicator_values(x, self.groups).where(take(shown, columns), 0)])
        shown = joined([numbers_shown, take(shown, columns)])
        found = FullGaussian(self.grouped_loc, self.grouped_tril).given_others(z, shown)
        parts = of_hidden_cells(found, shown)[:3]
        return Normals(*(part[..., : len(self.linked)] for part in parts))

    def moves_gaussian(self, column: int) -> bool:
        return column in self.linked or column in self.groups[0]


class TableModule(OrderlessNADEModule):
    """``groups`` are the pairs of a column and a code that join its Gaussian."""

    grouped_loc: Tensor | None
    grouped_tril: Tensor | None

    def __init__(
        self, variables: Sequence[Variable], *, groups: Sequence[Sequence[int]] = (), **options: Any
    ) -> None:
        super().__init__(variables, **options)
        self._groups = np.array(groups, np.int64).reshape(-1, 2).T
        if len(groups) and not len(self._linked):  # a lone number has a Gaussian too
            self._linked = self._schema.scaled.nonzero()[0]
            self.linked = torch.tensor(self._linked)
            self.gaussian_loc = torch.zeros(1)
            self.gaussian_tril = torch.eye(1)
            self.gaussian_weight = weight(2, len(self.hidden_bias))
        size = len(self._linked) + len(groups)
        self.register_buffer("grouped_loc", torch.zeros(size) if len(groups) else None)
        self.register_buffer("grouped_tril", torch.eye(size) if len(groups) else None)

    def _chain(self, context: Tensor | None) -> OrderlessChain:
        chain = super()._chain(context)
        if self.grouped_loc is None or self.grouped_tril is None:
            return chain
        return GroupedChain(
            **{field.name: getattr(chain, field.name) for field in dataclasses.fields(chain)},
            groups=self._groups,
            grouped_loc=self.grouped_loc,
            grouped_tril=self.grouped_tril,
        )

    def _start_gaussian(self, x: Tensor) -> None:
        super()._start_gaussian(x)
        if self.grouped_loc is not None and self.grouped_tril is not None:
            z = take(start.inliers(x, self._units), self._linked)
            loc, covariance = gaussian.fit(joined([z, indicator_values(x, self._groups)]))
            self.grouped_loc.copy_(loc)
            self.grouped_tril.copy_(torch.linalg.cholesky(covariance))

    def _config(self) -> dict[str, Any]:
        return super()._config() | {"groups": self._groups.T.tolist()}
