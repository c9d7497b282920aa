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
from ..._variables.columnar import ahead, behind, join_columns
from ..._variables.quantised.batched import Placed, quantised_columns
from ..._variables.row import Conditionals
from ..._variables.units import UNSCALED


class Targets(NamedTuple):
    """Cells that are ready to be scored under any outputs.

    Each tensor ends in (m, ...), for m members, or 1 if they have the same rows (...).
    """

    schema: Schema
    placed: Placed | None  # the quantised cells
    cells: Tensor  # (D, m, ...)
    units: Tensor | None  # (2 or 4, D, m, ...), stacked, if a scaled cell is not quantised

    @classmethod
    def of(
        cls, schema: Schema, x: Tensor, units: Units, copied: Tensor, dtype: torch.dtype
    ) -> "Targets":
        """For rows (..., D) of the whole batch shape, and outputs of this ``dtype``."""
        quantised = quantised_columns(schema)
        x = x.unsqueeze(-2)
        placed = stacked = None
        if len(quantised.columns):
            copied = copied.unsqueeze(-2).expand(*x.shape[:-1], -1)
            precision = torch.promote_types(dtype, torch.float32)
            placed = quantised.place(x, units.unsqueeze(-2), copied, precision)
        if schema.scaled.sum() > len(quantised.columns):
            loc, scale, tails = units.unsqueeze(-2)
            parts = loc, scale, *(() if tails is None else tails.unbind(-1))
            stacked = torch.stack([ahead(part.expand_as(x)) for part in parts])
        return cls(schema, placed, ahead(x), stacked)

    def log_probs(self, outputs: Tensor, training: bool = False) -> Tensor:
        """Each member's log-probability (D, M, ...) of each cell, under outputs (O, M, ...)."""
        quantised = quantised_columns(self.schema)
        if self.placed is None and len(quantised.other_groups) == 1:  # with nothing to sort
            by_column = outputs.unflatten(0, (len(self.schema), -1)).transpose(0, 1)
            return self._of_one_type(self.schema.variables[0], by_column, slice(None))
        tables = [group.outputs for group in quantised.other_groups]
        tables += [] if self.placed is None else [quantised.outputs]
        index = constant(np.concatenate([table.ravel() for table in tables]), outputs)
        parts = outputs.index_select(0, index).split([table.size for table in tables])
        own = [part.unflatten(0, table.shape) for part, table in zip(parts, tables, strict=True)]
        terms = [
            self._of_one_type(group.variable, part, constant(group.columns, outputs))
            for group, part in zip(quantised.other_groups, own, strict=False)
        ]
        if self.placed is not None:
            terms.append(quantised.log_probs(self.placed, widened(own[-1]), training))
        return torch.cat(terms).index_select(0, constant(quantised.places, outputs))

    def _of_one_type(self, variable: Variable, outputs: Tensor, columns: Tensor | slice) -> Tensor:
        """The terms (S, M, ...) of some columns, from their outputs (O, S, M, ...)."""
        x = self.cells[columns]
        units = UNSCALED
        if variable.scaled and self.units is not None:
            own = self.units[:, columns]
            units = Units(own[0], own[1], own[2:].movedim(0, -1) if len(own) > 2 else None)
        return variable.conditional(outputs.to(x.dtype).movedim(0, -1), units).log_prob(x)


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
        return behind(targets.log_probs(ahead(self.outputs.expand(*batch, -1, -1)), training))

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
