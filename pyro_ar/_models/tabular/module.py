"""A table's orderless network, in which a cell can copy another exactly."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import take
from ..._variables.quantity import partners_by_output
from ..._variables.row import Outputs
from ..orderless import OrderlessNADEModule
from ..orderless.chain import OrderlessChain
from ..orderless.gaussian import Forecast
from ..orderless.network import Columns
from .objective import TableObjective


class Seen(NamedTuple):
    """The network's state, and the cells (..., D) that it was shown, with NaN for the others."""

    total: Tensor
    forecast: Forecast | None
    cells: Tensor


class CopyingChain(OrderlessChain):
    """No network can repeat a number to its last digit, so partners' values go round it."""

    def read(self, x: Tensor, shown: Tensor) -> Any:
        return Seen(*super().read(x, shown), cells=x.where(shown, math.nan))

    def read_also(self, state: Any, x: Tensor, shown: Tensor, new: Tensor, column: int) -> Any:
        return Seen(
            *super().read_also(state, x, shown, new, column), cells=x.where(shown, math.nan)
        )

    def heads(self, features: Tensor, state: Any, columns: Columns) -> Outputs:
        heads = super().heads(features, state, columns)
        partners = partners_by_output(columns.schema)
        if (partners < 0).all():
            return heads
        copied = take(state.cells, np.maximum(partners, 0))
        outputs = copied.where(torch.as_tensor(partners >= 0, device=copied.device), heads.outputs)
        return Outputs(heads.schema, outputs, heads.units)


class TableModule(OrderlessNADEModule):
    """The ``module_`` of a table without edges."""

    _fills_holes = True

    @contextlib.contextmanager
    def skipping_holes(self) -> Iterator[None]:
        """Let ``fit`` learn from the known cells alone."""
        self._fills_holes = False
        try:
            yield
        finally:
            self._fills_holes = True

    def _chain(self, context: Tensor | None) -> CopyingChain:
        chain = super()._chain(context)
        arguments = (field.name for field in dataclasses.fields(chain) if field.init)
        return CopyingChain(**{name: getattr(chain, name) for name in arguments})

    def _objective(self) -> TableObjective:  # type: ignore[override]
        return TableObjective(self, super()._objective(), self._fills_holes)
