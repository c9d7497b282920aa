"""The values of a table's Pyro sites as rows that the table itself could have drawn."""

import math
from typing import Any

import numpy as np
import torch

from ... import _checks as checks
from ..._models.inputs import checked_rows
from ..._models.module import AutoregressiveModule, internals
from ..._models.supports import is_same
from ..._variables.quantised import Quantised
from ..._variables.quantised.nearest import drawable
from ..columns.column import TableColumn
from ..columns.labels import Labels
from ..columns.numbers import Numbers
from .layout import Layout


def constant_numbers(layout: Layout) -> dict[int, float]:
    """The number in each column that holds only one, which the module sees as the code 0."""
    return {
        k: float(column.labels[0])
        for k, column in enumerate(layout.columns)
        if isinstance(column, Labels) and len(column.labels) == 1 and column.is_numeric
        if math.isfinite(column.labels[0])
    }


def rounded_rows(layout: Layout, module: AutoregressiveModule, x: Any) -> np.ndarray:
    """Checked rows (N, D), in which an unrounded draw is moved to its column's nearest value."""
    x = checks.array("x", x).detach()
    if x.shape[1:] == (len(layout.columns),):
        x = x.clone()
        for k, number in constant_numbers(layout).items():
            x[is_same(x[:, k], number), k] = 0
    rows = checked_rows("x", x, internals(module).schema, module.scale).cpu().double().numpy()
    return np.stack([_rounded(*pair) for pair in zip(layout.columns, rows.T, strict=True)], -1)


def _rounded(column: TableColumn, x: np.ndarray) -> np.ndarray:
    """Whatever ``encode`` gives stays as it is, even a cell that is unlike any in training."""
    variable = column.variable
    if not (isinstance(column, Numbers) and isinstance(variable, Quantised)):
        return x
    drawn = (variable.low <= x) & (x <= variable.high)
    drawn[drawn] = column.as_written(x[drawn]) != x[drawn]
    return np.where(drawn, drawable(variable, torch.tensor(x, device="cpu")).numpy(), x)
