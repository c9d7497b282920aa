"""The conditionals of all the cells of a row, or of a part of one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors import take
from .conditional import Conditional
from .schema import Schema
from .units import UNSCALED, Units


class Conditionals(ABC):
    """A ``Conditional`` for each of S cells."""

    @abstractmethod
    def __getitem__(self, cell: int) -> Conditional:
        """One cell's."""

    @abstractmethod
    def log_prob(self, x: Tensor) -> Tensor:
        """Each cell's log-probability (..., S) of its value in ``x`` (..., S)."""


class Outputs(Conditionals):
    """The conditionals that a network's outputs (..., O) stand for, in ``units`` (..., S)."""

    def __init__(self, schema: Schema, outputs: Tensor, units: Units = UNSCALED) -> None:
        self.schema = schema
        self.outputs = outputs
        self.units = units

    def __getitem__(self, cell: int) -> Conditional:
        variable = self.schema.variables[cell]
        units = self.units.column(cell) if variable.scaled else UNSCALED
        return variable.conditional(self.outputs[..., self.schema.output_slice(cell)], units)

    def log_prob(self, x: Tensor) -> Tensor:
        schema = self.schema
        terms = []
        for variable, columns in schema.groups.items():
            outputs = self.outputs
            units = self.units
            if len(schema.groups) > 1:
                outputs = take(outputs, schema.output_index(columns))
                units = units.columns(columns) if variable.scaled else UNSCALED
            outputs = outputs.unflatten(-1, (len(columns), variable.outputs))
            terms.append(variable.conditional(outputs, units).log_prob(schema.cells(x, variable)))
        return schema.join(terms)


class Listed(Conditionals):
    """Conditionals that were computed one by one."""

    def __init__(self, conditionals: Sequence[Conditional]) -> None:
        self.conditionals = conditionals

    def __getitem__(self, cell: int) -> Conditional:
        return self.conditionals[cell]

    def log_prob(self, x: Tensor) -> Tensor:
        pairs = zip(self.conditionals, x.unbind(-1), strict=True)
        terms = [conditional.log_prob(cell) for conditional, cell in pairs]
        return torch.stack(torch.broadcast_tensors(*terms), -1)
