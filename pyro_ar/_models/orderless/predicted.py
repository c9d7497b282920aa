"""The conditionals that one pass of an orderless network gives, with its members' outputs."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant, log_sum
from ..._variables import Conditional, Schema, Units, Variable
from ..._variables.averaged import mean_of_members
from ..._variables.quantised.batched import quantised_columns
from ..._variables.row import Conditionals, Outputs
from ..._variables.units import UNSCALED


class Picked(NamedTuple):
    """Some cells of one type among N rows."""

    rows: Tensor  # (n,)
    columns: Tensor  # (n,)
    variable: Variable
    outputs: Tensor  # (n, M, O)
    units: Units  # (n,)

    @property
    def conditional(self) -> Conditional:
        return mean_of_members(self.variable, self.outputs, self.units)


@dataclass(frozen=True)
class Predicted(Conditionals):
    """Each of S cells has the mean of M members' conditionals."""

    schema: Schema
    outputs: Tensor  # (..., M, O), perhaps in a lower precision than the rows
    units: Units  # (..., S)
    copied: Tensor | None  # (..., O), the values that belong in the copy sources' outputs
    dtype: torch.dtype  # of the rows

    def __getitem__(self, cell: int) -> Conditional:
        variable = self.schema.variables[cell]
        outputs = self.whole_outputs()[..., self.schema.output_slice(cell)]
        units = self.units.column(cell) if variable.scaled else UNSCALED
        return mean_of_members(variable, outputs, units)

    def log_prob(self, x: Tensor) -> Tensor:
        members = self.outputs.shape[-2]
        return log_sum(self.member_log_probs(x), [-2]) - math.log(members)

    def member_log_probs(self, x: Tensor, training: bool = False) -> Tensor:
        """Each member's log-probability (..., M, S) of the cells (..., S)."""
        quantised = quantised_columns(self.schema)
        x = x.unsqueeze(-2)
        units = self.units.unsqueeze(-2) if self.schema.any_scaled else UNSCALED
        if not len(quantised.columns):
            return Outputs(self.schema, self.outputs.to(self.dtype), units).log_prob(x)
        batch = torch.broadcast_tensors(self.outputs[..., :1], units.loc[..., :1], x[..., :1])[0]
        rows = *batch.shape[:-2], 1, -1
        outputs = Outputs(self.schema, self.outputs.expand(*batch.shape[:-1], -1), units)
        copied = None if self.copied is None else self.copied.unsqueeze(-2).expand(rows)
        return quantised.log_probs(outputs, copied, x.expand(rows), training)

    def without_copies(self, slots: np.ndarray) -> "Predicted":
        """With the copy sources hidden from some of the outputs (O,)."""
        if self.copied is None:
            return self
        hidden = constant(slots, self.copied)
        return dataclasses.replace(self, copied=self.copied.masked_fill(hidden, math.nan))

    def whole_outputs(self) -> Tensor:
        """The outputs (..., M, O) as the variables take them."""
        outputs = self.outputs.to(self.dtype)
        if self.copied is None:
            return outputs
        slots = constant(quantised_columns(self.schema).sources >= 0, outputs)
        return self.copied.unsqueeze(-2).where(slots, outputs)

    def picked(self, cells: Tensor, limit: int | None = None) -> Iterator[Picked]:
        """The conditionals of some ``cells`` (..., S), which have the whole batch shape.

        They come type by type, with at most ``limit`` scaled ones at a time. Rows are counted flat.
        """
        schema = self.schema
        shape = cells.shape
        outputs = self.whole_outputs()
        outputs = outputs.expand(*shape[:-1], -1, -1).reshape(-1, *outputs.shape[-2:]).mT
        starts = constant(schema.output_start, cells)
        for variable, group in schema.groups.items():
            found = schema.cells(cells, variable).reshape(-1, len(group)).nonzero()
            own = torch.arange(variable.outputs, device=cells.device)
            size = limit if limit and variable.scaled else max(len(found), 1)
            for part in found.split(size) if len(found) else ():
                rows = part[:, 0]
                columns = constant(group, cells)[part[:, 1]]
                units = _at(self.units, shape, rows, columns) if variable.scaled else UNSCALED
                values = outputs[rows[:, None], starts[columns, None] + own].mT
                yield Picked(rows, columns, variable, values, units)


def _at(units: Units, shape: torch.Size, rows: Tensor, columns: Tensor) -> Units:
    loc = units.loc.expand(shape).reshape(-1, shape[-1])[rows, columns]
    scale = units.scale.expand(shape).reshape(-1, shape[-1])[rows, columns]
    if units.tails is None:
        return Units(loc, scale)
    return Units(loc, scale, units.tails.expand(*shape, 2).reshape(-1, shape[-1], 2)[rows, columns])
