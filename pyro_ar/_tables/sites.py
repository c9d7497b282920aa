"""A table's columns as Pyro sites: finite ones to sum out, and smooth ones to move."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import pandas as pd
import torch
from pyro.distributions import Categorical, TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .._models import handlers
from .._models.any_order import AnyOrderChain
from .._models.base import joint_of, validating
from .._models.cell import OnValues, as_number, listed_value
from .._models.deferred import Deferred, Drawable, Terms
from .._models.joint import Joint
from .._models.module import AutoregressiveModule
from .._models.observations import lies_in_plates
from .._models.retyped import retyped
from .._models.sites import ByColumn, RowSites, sample_in_holes
from .._models.supports import Near, Standardized, Values
from .._scan import runtime
from .._variables import Nominal, Units, Variable
from .._variables.finite import Softmax
from .._variables.quantised import Quantised
from .._variables.quantised.inference import FEW
from .._variables.quantised.number_line import NumberLine, unrounded
from .._variables.quantised.smoothed import PointMass, WithPoints, smoothed
from .columns.column import TableColumn
from .reading.layout import Layout
from .reading.rounding import constant_numbers

REMEMBERED = 2**14  # the most cells of a column whose conditionals are kept from run to run


class ConstantValue(Values):
    """The one number of a constant column, for which its code in ``encode``, 0, may stand."""

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) | (value == 0)


class SiteColumns:
    """A number with few values is a choice among them, and any other lies on a ``NumberLine``."""

    @torch.inference_mode(False)
    def __init__(self, module: AutoregressiveModule, layout: Layout) -> None:
        like = module.scale
        self.state = [tensor.detach().clone() for tensor in _tensors(module)]
        self.joint = _unrounded(module)
        self.units = Units(module.loc.clone(), module.scale.clone())
        self.remembered: dict[int, tuple[list[Tensor], Drawable]] = {}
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

    def follows(self, module: AutoregressiveModule) -> bool:
        """Whether the module still has the weights that this was made from."""
        return all(map(_is_equal, _tensors(module), self.state))


_columns: weakref.WeakKeyDictionary[AutoregressiveModule, SiteColumns] = weakref.WeakKeyDictionary()


def sample_table(
    module: AutoregressiveModule, layout: Layout, obs: Mapping[Any, Any] | None
) -> dict[Any, Tensor]:
    """Run a table's sites. Returns each cell by its column's name."""
    if module not in _columns or not _columns[module].follows(module):
        _columns[module] = SiteColumns(module, layout)
    names = [str(name) for name in layout.modelled]
    sites = TableSites(_columns[module], names)
    if isinstance(obs, Mapping):
        given = {layout.position("obs", name): value for name, value in obs.items()}
        obs = {names[k]: _encoded(layout.columns[k], value) for k, value in given.items()}
    return dict(zip(layout.modelled, sites.sample(obs).values(), strict=True))


class TableSites(RowSites):
    """One run of a table's sites."""

    def __init__(self, columns: SiteColumns, names: Sequence[str]) -> None:
        super().__init__(columns.joint._replace(validate=validating()), names)
        self.variables = columns.variables
        self.units = columns.units
        self.remembered = columns.remembered
        self.constants = columns.constants
        self.listed = columns.listed
        self.lines = columns.lines

    def conditional(self, column: int, earlier: ByColumn) -> Drawable:
        """Labels and observed cells come alike in each step of NUTS, and so does what they give."""
        cells = list(earlier.values())
        repeatable = _are_constants(cells)
        if repeatable and column in self.remembered:
            before, conditional = self.remembered[column]
            if all(map(_is_equal, cells, before)):
                return conditional
        conditional = self._adapted(
            column, super().conditional(column, self._coded(earlier)), earlier
        )
        if repeatable and conditional.like.numel() <= REMEMBERED:
            self.remembered[column] = [cell.clone() for cell in cells], conditional
        return conditional

    def terms(self, cells: ByColumn) -> Terms:
        conditionals = self.joint.chains[0].conditionals(self.rows(self._coded(cells)))
        return lambda k: self._adapted(k, conditionals[k], cells).log_prob(cells[k])

    def needs_helpers(self, column: int) -> bool:
        return column in self.lines and bool(self.lines[column].kept or self._sources(column))

    def sample_helpers(self, column: int, conditional: Deferred, holes: Tensor | None) -> Tensor:
        """A finite site says whether the cell is on a point, and otherwise it is the number."""
        if not self.needs_helpers(column):
            return super().sample_helpers(column, conditional, holes)
        parts: WithPoints = conditional.resolved()
        logits = parts.log_shares.expand(*conditional.shape, -1)
        if holes is not None:
            logits = logits.where(holes.unsqueeze(-1), 0)
        choice = Categorical(logits=logits)
        point = sample_in_holes(self.helper_name(column, "point"), choice, holes)
        number = self.sample_unobserved(column, parts.number, conditional.shape, holes)
        return parts.cell(torch.as_tensor(point, device=number.device), number)

    def support(self, column: int) -> constraints.Constraint:
        if column in self.lines:
            units = self.units.column(column)
            return Standardized(self.lines[column].variable.line, units.loc, units.scale)
        return self.listed[column] if column in self.listed else super().support(column)

    def start(self, column: int, site: TorchDistribution) -> constraints.Constraint:
        """The source of an observed copy starts on that copy."""
        for copier in (k for k in self.lines if column in self._sources(k)):
            values = self.observed[copier].values if copier in self.observed else None
            if given := handlers.supply(self.names[copier], site, observed=True):
                values = as_number(self.label(copier), given.value, self.joint.like)
            if values is not None and lies_in_plates(values):
                return Near(self.support(column), values)
        return self.support(column)

    def checked(self, column: int, value: Any, validate: bool) -> Tensor:
        if column in self.listed:
            support = self.listed[column]
            return support.values[support.index(listed_value(self.label(column), support, value))]
        value = super().checked(column, value, validate)
        return self.lines[column].snapped(value)[0] if column in self.lines else value

    def _adapted(self, column: int, conditional: Any, cells: ByColumn) -> Drawable:
        """The frozen copy's conditional as the column's site has it."""
        if column in self.lines:
            copies = {source: self._copy(source, cells[source]) for source in self._sources(column)}
            return smoothed(self.lines[column], conditional, copies)
        if column not in self.listed:
            return conditional
        if column not in self.constants:
            values = self.listed[column].values.reshape(-1, *[1] * conditional.like.dim())
            conditional = Softmax(conditional.log_mass_between(values, values).movedim(0, -1))
        return OnValues(self.listed[column], conditional)

    def _coded(self, cells: ByColumn) -> ByColumn:
        """With each constant as the code that the network takes."""
        return cells | {k: torch.zeros_like(cells[k]) for k in self.constants if k in cells}

    def _sources(self, column: int) -> list[int]:
        """The earlier columns that a column on a line often copies."""
        rank = self.schema.rank
        return [k for k in self.lines[column].variable.partners if rank[k] < rank[column]]

    def _copy(self, source: int, value: Tensor) -> PointMass:
        if source in self.lines:
            return PointMass(*self.lines[source].snapped(value))
        return PointMass(value, torch.ones_like(value, dtype=torch.bool))


def _encoded(column: TableColumn, value: Any) -> Any:
    """A Series holds cells as a frame does. Anything else is already in the module's units."""
    return column.encode(value.rename(column.name)) if isinstance(value, pd.Series) else value


def _are_constants(cells: list[Tensor]) -> bool:
    """Whether they are plain numbers, which nothing differentiates, traces or batches."""
    watched = runtime.is_transformed() or torch.is_inference_mode_enabled()
    return not watched and all(type(cell) is Tensor and not cell.requires_grad for cell in cells)


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


def _tensors(module: AutoregressiveModule) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _has_many_values(variable: Variable) -> TypeGuard[Quantised]:
    return isinstance(variable, Quantised) and variable.count > FEW


def _unrounded(module: AutoregressiveModule) -> Joint:
    """A frozen copy that reads numbers without rounding them first. Its layers may be float32."""

    def relaxed(variable: Variable) -> Variable:
        return unrounded(variable) if _has_many_values(variable) else variable

    joint = joint_of(retyped(module, relaxed).requires_grad_(False)())
    (chain,) = joint.chains
    return joint._replace(chains=(chain.rounded(),)) if isinstance(chain, AnyOrderChain) else joint
