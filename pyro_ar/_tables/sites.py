"""A table's columns as Pyro sites: finite ones to sum out, and smooth ones to move."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import Categorical
from torch import Tensor
from torch.distributions import constraints

from .._models.base import joint_of
from .._models.cell import CellDistribution, position_among
from .._models.joint import Joint
from .._models.module import AutoregressiveModule, internals
from .._models.parameters import drawing_from
from .._models.sites import RowSites
from .._models.supports import Standardized, Values, is_same
from .._tensors import log_sum
from .._variables import Noise, Nominal, Units, Variable
from .._variables.finite import Softmax
from .._variables.quantised import Quantised
from .._variables.quantised.inference import FEW
from .._variables.quantised.smoothed import smoothed, unrounded
from .reading.layout import Layout

_unrounded_modules: weakref.WeakKeyDictionary[Any, AutoregressiveModule]
_unrounded_modules = weakref.WeakKeyDictionary()


def sample_table(
    module: AutoregressiveModule, layout: Layout, obs: Mapping[Any, Any] | None
) -> dict[Any, Tensor]:
    """Run a table's sites. Returns each cell by its column's name."""
    if module not in _unrounded_modules:
        _unrounded_modules[module] = _unrounded(module)
    names = [str(name) for name in layout.modelled]
    sites = TableSites(joint_of(_unrounded_modules[module]()), names, module)
    if isinstance(obs, Mapping):
        obs = {names[layout.position("obs", name)]: value for name, value in obs.items()}
    return dict(zip(layout.modelled, sites.sample(obs).values(), strict=True))


def _unrounded(module: AutoregressiveModule) -> AutoregressiveModule:
    """The same weights, frozen, in a network that reads numbers without rounding them first."""

    def relaxed(variable: Variable) -> Variable:
        has_many_values = isinstance(variable, Quantised) and variable.count > FEW
        return unrounded(variable) if has_many_values else variable

    config = internals(module).config()
    if isinstance(variables := config.get("variables"), Mapping):
        config["variables"] = {name: relaxed(variable) for name, variable in variables.items()}
    elif variables is not None:
        config["variables"] = [relaxed(variable) for variable in variables]
    with drawing_from(Noise(0)), torch.device("cpu"):
        twin = type(module)(**config).to(module.scale)
    twin.load_state_dict(module.state_dict(), assign=True)
    return twin.requires_grad_(False).eval()


class TableSites(RowSites):
    """The ``joint`` has the weights of the table's ``module``, and its types unrounded."""

    def __init__(self, joint: Joint, names: Sequence[str], module: AutoregressiveModule) -> None:
        super().__init__(joint, names)
        self.variables = module.variables
        self.units = Units(module.loc, module.scale)

    def sample_cell(self, column: int, earlier: dict[int, Tensor], obs: Tensor | None) -> Tensor:
        variable = self.variables[column]
        if not isinstance(variable, Quantised):
            return super().sample_cell(column, earlier, obs)
        if variable.count > FEW:
            return self._sample_number(column, variable, earlier, obs)
        conditional, shape = self.conditional(column, earlier)
        grid = variable.statistics(self.joint.like).grid
        values = grid.numbered(torch.arange(variable.count, device=grid.low.device))
        points = values.reshape(-1, *[1] * len(shape))
        logits = conditional.log_mass_between(points, points).movedim(0, -1).expand(*shape, -1)
        label, support = self.label(column), Values(values)
        site = CellDistribution(label, Nominal(len(values)), Softmax(logits), shape, support)
        value = pyro.sample(self.names[column], site, obs=obs)
        return values[position_among(label, support, value)]

    def _sample_number(
        self, column: int, variable: Quantised, earlier: dict[int, Tensor], obs: Tensor | None
    ) -> Tensor:
        name = self.names[column]
        conditional, shape = self.conditional(column, earlier)
        copies = {source: earlier[source] for source in variable.partners if source in earlier}
        parts = smoothed(variable, conditional, copies)
        units = self.units.column(column)
        support = Standardized(constraints.interval(*variable.bounds), units.loc, units.scale)
        site = CellDistribution(self.label(column), variable, parts, shape, support)
        site = site.startable(support)
        if not parts.points:
            return self.checked(column, pyro.sample(name, site, obs=obs), self.joint.validate)

        if obs is not None:
            matches = torch.broadcast_tensors(*(is_same(value, obs) for value in parts.points))
            off_points = ~torch.stack(matches).any(0)
            possible = torch.stack([off_points, *matches], -1)
            pyro.factor(f"{name}_point", log_sum(parts.log_shares.where(possible, -math.inf), [-1]))
            return pyro.sample(name, site.mask(off_points), obs=obs)
        point = pyro.sample(f"{name}_point", Categorical(logits=parts.log_shares).expand(shape))
        cell = self.checked(column, pyro.sample(name, site), self.joint.validate)
        for k, value in enumerate(parts.points, 1):
            cell = torch.where(torch.as_tensor(point, device=cell.device) == k, value, cell)
        return cell
