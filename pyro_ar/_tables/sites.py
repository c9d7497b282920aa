"""A table's columns as Pyro sites: finite ones to sum out, and smooth ones to move."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch
from pyro.distributions import Categorical
from torch import Tensor
from torch.distributions import constraints

from .._models.base import joint_of
from .._models.cell import Drawable, position_among
from .._models.module import AutoregressiveModule, internals
from .._models.parameters import drawing_from
from .._models.sites import RowSites, sample_in_holes
from .._models.supports import Standardized, Values
from .._variables import Noise, Nominal, Units, Variable
from .._variables.finite import Softmax
from .._variables.quantised import Quantised
from .._variables.quantised.inference import FEW
from .._variables.quantised.smoothed import NumberLine, PointMass, WithPoints, smoothed, unrounded
from .reading.layout import Layout
from .reading.rounding import constant_numbers


class ConstantValue(Values):
    """The one number of a constant column, for which its code in ``encode``, 0, may stand."""

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) | (value == 0)


class SiteColumns:
    """A number with few values is a choice among them, and any other lies on a ``NumberLine``."""

    def __init__(self, module: AutoregressiveModule, layout: Layout) -> None:
        like = module.scale
        self.twin = _unrounded(module)
        self.constants = constant_numbers(layout)
        self.listed: dict[int, Values] = {}
        self.lines: dict[int, NumberLine] = {}
        variables = list(module.variables)
        for column, variable in enumerate(module.variables):
            if column in self.constants:
                self.listed[column] = ConstantValue(like.new_tensor([self.constants[column]]))
            elif _has_many_values(variable):
                self.lines[column] = NumberLine(variable)
            elif isinstance(variable, Quantised):
                places = torch.arange(variable.count, device=like.device)
                self.listed[column] = Values(variable.statistics(like).grid.numbered(places))
                variables[column] = Nominal(len(places))
        self.variables = tuple(variables)


_columns: weakref.WeakKeyDictionary[AutoregressiveModule, SiteColumns] = weakref.WeakKeyDictionary()


def sample_table(
    module: AutoregressiveModule, layout: Layout, obs: Mapping[Any, Any] | None
) -> dict[Any, Tensor]:
    """Run a table's sites. Returns each cell by its column's name."""
    if module not in _columns:
        _columns[module] = SiteColumns(module, layout)
    names = [str(name) for name in layout.modelled]
    sites = TableSites(_columns[module], names, Units(module.loc, module.scale))
    if isinstance(obs, Mapping):
        obs = {names[layout.position("obs", name)]: value for name, value in obs.items()}
    return dict(zip(layout.modelled, sites.sample(obs).values(), strict=True))


class TableSites(RowSites):
    """One run of a table's sites."""

    def __init__(self, columns: SiteColumns, names: Sequence[str], units: Units) -> None:
        super().__init__(joint_of(columns.twin()), names)
        self.variables = columns.variables
        self.units = units
        self.constants = columns.constants
        self.listed = columns.listed
        self.lines = columns.lines

    def conditional(self, column: int, earlier: dict[int, Tensor]) -> tuple[Drawable, torch.Size]:
        codes = {k: torch.zeros_like(earlier[k]) for k in self.constants if k in earlier}
        conditional: Any
        conditional, shape = super().conditional(column, earlier | codes)
        if column in self.lines:
            line = self.lines[column]
            sources = [source for source in line.variable.partners if source in earlier]
            copies = {source: self._copy(source, earlier[source]) for source in sources}
            return smoothed(line, conditional, copies), shape
        if column in self.listed and column not in self.constants:
            values = self.listed[column].values.reshape(-1, *[1] * len(shape))
            return Softmax(conditional.log_mass_between(values, values).movedim(0, -1)), shape
        return conditional, shape

    def needs_helpers(self, conditional: Drawable) -> bool:
        return isinstance(conditional, WithPoints)

    def sample_helpers(
        self, column: int, conditional: Drawable, shape: torch.Size, holes: Tensor | None
    ) -> Tensor:
        """A finite site says whether the cell is on a point, and otherwise it is the number."""
        if not isinstance(conditional, WithPoints):
            return super().sample_helpers(column, conditional, shape, holes)
        logits = conditional.log_shares
        if holes is not None:
            logits = logits.where(holes.unsqueeze(-1), 0)
        choice = Categorical(logits=logits).expand(shape)
        point = sample_in_holes(self.helper_name(column, "point"), choice, holes)
        number = super().sample_helpers(column, conditional.number, shape, holes)
        return conditional.cell(torch.as_tensor(point, device=number.device), number)

    def support(self, column: int) -> constraints.Constraint:
        if column in self.lines:
            units = self.units.column(column)
            plain = constraints.interval(*self.variables[column].bounds)
            return Standardized(plain, units.loc, units.scale)
        return self.listed[column] if column in self.listed else super().support(column)

    def checked(self, column: int, value: Any, validate: bool) -> Tensor:
        if column in self.listed:
            support = self.listed[column]
            return support.values[position_among(self.label(column), support, value)]
        value = super().checked(column, value, validate)
        return self.lines[column].snapped(value)[0] if column in self.lines else value

    def _copy(self, source: int, value: Tensor) -> PointMass:
        if source in self.lines:
            return PointMass(*self.lines[source].snapped(value))
        return PointMass(value, torch.ones_like(value, dtype=torch.bool))


def _has_many_values(variable: Variable) -> TypeGuard[Quantised]:
    return isinstance(variable, Quantised) and variable.count > FEW


def _unrounded(module: AutoregressiveModule) -> AutoregressiveModule:
    """The same weights, frozen, in a network that reads numbers without rounding them first."""

    def relaxed(variable: Variable) -> Variable:
        return unrounded(variable) if _has_many_values(variable) else variable

    config = internals(module).config()
    if isinstance(variables := config.get("variables"), Mapping):
        config["variables"] = {name: relaxed(variable) for name, variable in variables.items()}
    elif variables is not None:
        config["variables"] = [relaxed(variable) for variable in variables]
    with drawing_from(Noise(0)), torch.device("cpu"):
        twin = type(module)(**config).to(module.scale)
    twin.load_state_dict(module.state_dict(), assign=True)
    return twin.requires_grad_(False).eval()
