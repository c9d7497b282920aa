"""The conditionals that one pass of an orderless network gives, with its members' outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _checks as checks
from ..._tensors import constant, log_sum, widened
from ..._variables import Conditional, Schema, Units, Variable
from ..._variables.averaged import mean_of_members
from ..._variables.columnar import ahead, behind, join_columns, take_columns
from ..._variables.quantised.batched import Placed, quantised_columns
from ..._variables.row import Conditionals, Outputs
from ..._variables.units import UNSCALED


class Targets(NamedTuple):
    """Cells that are ready to be scored under any outputs.

    Each tensor ends in (m, ...), for m members, or 1 if they have the same rows (...).
    """

    schema: Schema
    placed: Placed | None  # the quantised cells
    others: Tensor  # (S, m, ...)
    units: Units | None  # (S, m, ...), of the others if any is scaled, with the tails' pair first

    @classmethod
    def of(
        cls, schema: Schema, x: Tensor, units: Units, copied: Tensor, dtype: torch.dtype
    ) -> "Targets":
        """For rows (..., D) of the whole batch shape, and outputs of this ``dtype``."""
        quantised = quantised_columns(schema)
        x = x.unsqueeze(-2)
        units = units.unsqueeze(-2) if schema.any_scaled else units
        placed = None
        if len(quantised.columns):
            copied = copied.unsqueeze(-2).expand(*x.shape[:-1], -1)
            placed = quantised.place(x, units, copied, widened(x.new_empty(0, dtype=dtype)).dtype)
            x = take_columns(x, quantised.others)
        if not schema.scaled[quantised.others].any():
            return cls(schema, placed, ahead(x), None)
        loc, scale, tails = units.columns(quantised.others).map(
            lambda part: ahead(part.expand_as(x))
        )
        own = Units(loc, scale, None if tails is None else tails.movedim(-1, 0))
        return cls(schema, placed, ahead(x), own)

    def log_probs(self, outputs: Tensor, training: bool = False) -> Tensor:
        """Each member's log-probability (..., M, D) of each cell, under outputs (..., M, O)."""
        quantised = quantised_columns(self.schema)
        if self.placed is None:
            return self._of_others(self.schema, outputs)
        terms = behind(quantised.log_probs(self.placed, ahead(widened(outputs)), training))
        if quantised.other_schema is None:
            return terms
        others = self._of_others(
            quantised.other_schema, take_columns(outputs, quantised.other_outputs)
        )
        place = np.argsort(np.append(quantised.columns, quantised.others))
        return take_columns(join_columns([terms, others]), place)

    def _of_others(self, schema: Schema, outputs: Tensor) -> Tensor:
        x = behind(self.others)
        units = UNSCALED
        if self.units is not None:
            loc, scale, tails = self.units
            units = Units(loc, scale, None if tails is None else tails.movedim(0, -1)).map(behind)
        return Outputs(schema, outputs.to(x.dtype), units).log_prob(x)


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
    """Each of S cells has the mean of M members' conditionals.

    No network can repeat a number to its last digit, so the cells that a column may copy come
    beside its outputs.
    """

    schema: Schema
    outputs: Tensor  # (..., M, O), perhaps in a lower precision than the rows
    units: Units  # (..., S)
    copied: Tensor  # (..., Q), the cells of the copy sources, or NaN, in the dtype of the rows

    def __getitem__(self, cell: int) -> Conditional:
        variable = self.schema.variables[cell]
        units = self.units.column(cell) if variable.scaled else UNSCALED
        return mean_of_members(variable, self.outputs_of(cell), units)

    def log_prob(self, x: Tensor) -> Tensor:
        members = self.outputs.shape[-2]
        return log_sum(self.member_log_probs(x), [-2]) - math.log(members)

    def member_log_probs(self, x: Tensor, training: bool = False) -> Tensor:
        """Each member's log-probability (..., M, S) of the cells (..., S)."""
        shapes = x.shape[:-1], self.outputs.shape[:-2], self.units.loc.shape[:-1]
        batch = checks.broadcast("parameters and values", *shapes)
        x = x.expand(*batch, -1)
        targets = Targets.of(self.schema, x, self.units, self.copied, self.outputs.dtype)
        return targets.log_probs(self.outputs.expand(*batch, -1, -1), training)

    def outputs_of(self, cell: int) -> Tensor:
        """One cell's outputs (..., M, O) as its variable takes them, with any copies first."""
        outputs = self.outputs[..., self.schema.output_slice(cell)].to(self.copied.dtype)
        if not len(own := np.flatnonzero(quantised_columns(self.schema).copiers == cell)):
            return outputs
        copied = self.copied[..., None, own[0] : own[-1] + 1]
        return join_columns([copied, outputs[..., len(own) :]])

    def picked(self, cells: Tensor, limit: int | None = None) -> Iterator[Picked]:
        """The conditionals of some ``cells`` (..., S), which have the whole batch shape.

        They come type by type, with at most ``limit`` scaled ones at a time. Rows are counted flat.
        """
        schema = self.schema
        shape = cells.shape
        outputs = self.outputs.expand(*shape[:-1], -1, -1).reshape(-1, *self.outputs.shape[-2:]).mT
        copied = self.copied.expand(*shape[:-1], -1).reshape(len(outputs), self.copied.shape[-1])
        copiers = quantised_columns(schema).copiers
        starts = constant(schema.output_start, cells)
        first_copies = constant(copiers.searchsorted(range(len(schema))), cells)
        for variable, group in schema.groups.items():
            found = schema.cells(cells, variable).reshape(-1, len(group)).nonzero()
            own = torch.arange(variable.outputs, device=cells.device)
            size = limit if limit and variable.scaled else max(len(found), 1)
            for part in found.split(size) if len(found) else ():
                rows = part[:, 0]
                columns = constant(group, cells)[part[:, 1]]
                units = _at(self.units, shape, rows, columns) if variable.scaled else UNSCALED
                values = outputs[rows[:, None], starts[columns, None] + own].mT.to(copied.dtype)
                if count := int((copiers == group[0]).sum()):
                    copies = copied[rows[:, None], first_copies[columns, None] + own[:count]]
                    values = join_columns([copies.unsqueeze(-2), values[..., count:]])
                yield Picked(rows, columns, variable, values, units)


def _at(units: Units, shape: torch.Size, rows: Tensor, columns: Tensor) -> Units:
    return units.map(lambda part: part.expand(shape).reshape(-1, shape[-1])[rows, columns])
