"""A table's columns as Pyro sites: finite ones to sum out, and smooth ones to move."""

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import pyro
import torch
from pyro.distributions import Categorical, TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._models.base import joint_of
from .._models.cell import as_number
from .._models.joint import Joint
from .._models.module import AutoregressiveModule, internals
from .._models.parameters import drawing_from
from .._models.sites import RowSites, startable
from .._models.supports import Standardized, Values, is_same
from .._tensors import log_sum
from .._variables import Noise, Units, Variable
from .._variables.quantised import Quantised
from .._variables.quantised.inference import FEW
from .._variables.quantised.smoothed import Smoothed, smoothed, unrounded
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
        site = FewNumbers(self.label(column), Values(values), Categorical(logits=logits))
        return site.nearest(pyro.sample(self.names[column], site, obs=obs))

    def _sample_number(
        self, column: int, variable: Quantised, earlier: dict[int, Tensor], obs: Tensor | None
    ) -> Tensor:
        name = self.names[column]
        conditional, shape = self.conditional(column, earlier)
        copies = {source: earlier[source] for source in variable.partners if source in earlier}
        parts = smoothed(variable, conditional, copies)
        units = self.units.column(column)
        support = Standardized(constraints.interval(*variable.bounds), units.loc, units.scale)
        site = startable(SmoothNumber(self.label(column), parts, support, shape), support)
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


class SmoothNumber(TorchDistribution):
    """The density of a column's number, given that it is on none of the points."""

    arg_constraints: ClassVar = {}

    def __init__(
        self, label: str, parts: Smoothed, support: Standardized, batch_shape: torch.Size
    ) -> None:
        self._label = label
        self._parts = parts
        self._support = support
        super().__init__(batch_shape)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        shape = checks.expanded(self.batch_shape, batch_shape)
        return type(self)(self._label, self._parts, self._support, shape)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        like = self._parts.log_shares.new_empty(self._extended_shape(torch.Size(sample_shape)))
        return self._parts.draw(Noise().uniforms(like)).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        value = as_number(self._label, value, self._parts.log_shares)
        shape = checks.broadcast(f"{self._label} and its value", value.shape, self.batch_shape)
        return self._parts.log_density(value).expand(shape)


class FewNumbers(TorchDistribution):
    """One of a few numbers, whose position follows ``choice``."""

    arg_constraints: ClassVar = {}
    has_enumerate_support = True

    def __init__(self, label: str, support: Values, choice: Categorical) -> None:
        self._label = label
        self._support = support
        self._choice = choice
        super().__init__(choice.batch_shape)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        return type(self)(self._label, self._support, self._choice.expand(batch_shape))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._support.values[self._choice.enumerate_support(expand)]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._support.values[self._choice.sample(torch.Size(sample_shape))]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._choice.log_prob(self._support.index(self.nearest(value)))

    def nearest(self, value: Any) -> Tensor:
        """A user's value as the number that it stands for."""
        values = self._support.values
        value = as_number(self._label, value, values)
        if not checks.holds(valid := self._support.check(value)):
            raise ValueError(
                f"{self._label} was given {value[~valid][0].item():.9g}, expected one of "
                f"{values.tolist()}"
            )
        return values[self._support.index(value)]
