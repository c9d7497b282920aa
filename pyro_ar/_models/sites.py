"""A row as one scalar Pyro site for each column, drawn by ancestral sampling."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._tensors import constant
from .._variables import Conditional
from . import handlers
from .any_order import AnyOrderChain
from .cell import CellDistribution, cell_value
from .joint import Joint
from .supports import Codes, Counts, Standardized

# Of the earlier labels, whose every combination costs a row of each later pass through a network.
MAX_COMBINATIONS = 2**16


class RowSites:
    """Makes the sites of a model with one order. A subclass may change what a column's site is."""

    def __init__(self, joint: Joint, names: Sequence[str] | None) -> None:
        self.joint = joint
        self.schema = joint.schema
        self.units = joint.chains[0].units
        self.names = _checked_names(names, joint)

    def sample(self, obs: Mapping[str, Any] | None) -> dict[str, Tensor]:
        """Run the sites in the model's order. Returns the values in column order."""
        observed = self._settled() | self._observed(obs)
        self.joint.refuse_nan()
        values: dict[int, Tensor] = {}
        for column in self.schema.order.tolist():
            values[column] = self.sample_cell(column, values, observed.get(column))
        return {name: values[column] for column, name in enumerate(self.names)}

    def sample_cell(self, column: int, earlier: dict[int, Tensor], obs: Tensor | None) -> Tensor:
        """Run one column's site, given the values of the earlier columns."""
        site = self.distribution(column, earlier)
        if isinstance(site, CellDistribution):
            site = site.startable(self.support(column))
        value = pyro.sample(self.names[column], site, obs=obs)
        # pyro.condition and pyro.do bring values that nothing has checked yet.
        return self.checked(column, value, self.joint.validate)

    def distribution(self, column: int, earlier: dict[int, Tensor]) -> TorchDistribution:
        """The distribution at a column's site."""
        conditional, shape = self.conditional(column, earlier)
        variable = self.schema.variables[column]
        return CellDistribution(
            self.label(column), variable, conditional, shape, self.support(column)
        )

    def conditional(
        self, column: int, earlier: dict[int, Tensor]
    ) -> tuple[Conditional, torch.Size]:
        """A column's conditional, which gradients pass through, and its batch shape."""
        chain, *others = self.joint.chains
        if chain.factors and not others:
            factor = chain.factors[column]
            parents = [earlier[parent] for parent in factor.parents]
            return factor.conditional(parents), self._shape_with(column, parents)
        shape = self._shape_with(column, list(earlier.values()))
        self._refuse_long_enumeration(column, shape)
        cells = [earlier.get(k, typical) for k, typical in enumerate(chain.typical.unbind(-1))]
        x = torch.stack(torch.broadcast_tensors(*cells), -1)
        if isinstance(chain, AnyOrderChain) and not others and chain.evidence is None:
            shown = constant(self.schema.rank < self.schema.rank[column], x)
            return chain.predict(x, shown, column), shape  # which spares the other columns
        return self.joint.conditional(x, column), shape

    def support(self, column: int) -> constraints.Constraint:
        """A column's support, which tells Pyro's algorithms how to move it or why they cannot."""
        variable = self.schema.variables[column]
        if not variable.discrete:
            units = self.units.column(column)
            return Standardized(variable.support, units.loc, units.scale)
        if variable.states is None:
            return Counts(self.names[column], *variable.bounds)
        return variable.support if variable.ordered else Codes(*variable.bounds)

    def checked(self, column: int, value: Any, validate: bool) -> Tensor:
        """A user's value for a column, as a tensor like the model's."""
        variable = self.schema.variables[column]
        return cell_value(self.label(column), variable, value, self.joint.like, validate)

    def label(self, column: int) -> str:
        """How an error names a column."""
        own = self.names == self.schema.names
        return self.schema.label(column) if own else f"site {self.names[column]!r}"

    def _observed(self, obs: Mapping[str, Any] | None) -> dict[int, Tensor]:
        if obs is None:
            return {}
        if not isinstance(obs, Mapping):
            raise TypeError(f"obs must map names to values, found {type(obs).__name__}")
        given = {self._column(key): value for key, value in obs.items()}
        return {c: self.checked(c, value, True) for c, value in given.items() if value is not None}

    def _column(self, key: Any) -> int:
        if not isinstance(key, str) or self.names == self.schema.names:
            return self.schema.column(key)
        if key not in self.names:
            raise ValueError(f"obs names {key!r}, but the sites are {list(self.names)}")
        return self.names.index(key)

    def _settled(self) -> dict[int, Tensor]:
        """While Pyro looks for latents to move, the real cells that ``do`` or ``given`` fixes."""
        chain, *others = self.joint.chains
        if others or not handlers.starting():
            return {}
        cells = chain.settle(chain.like.new_full((len(self.schema),), math.nan))
        unknown = cells.isnan().reshape(-1, len(self.schema)).any(0).tolist()
        real = (~self.schema.discrete).nonzero()[0].tolist()
        return {column: cells[..., column] for column in real if not unknown[column]}

    def _shape_with(self, column: int, values: list[Tensor]) -> torch.Size:
        shapes = [value.shape for value in values]
        what = f"the parents of {self.names[column]!r}"
        return checks.broadcast(what, self.joint.batch_shape, *shapes)

    def _refuse_long_enumeration(self, column: int, shape: torch.Size) -> None:
        combinations = math.prod(shape[dim] for dim in handlers.enumerated_dims(shape))
        if combinations > MAX_COMBINATIONS:
            raise ValueError(
                f"{self.label(column)} depends on {combinations:,} combinations of enumerated "
                f"values, and at most {MAX_COMBINATIONS:,} can be summed out; observe some of the "
                "earlier columns, or let AutoNADE draw them"
            )


def _checked_names(names: Sequence[str] | None, joint: Joint) -> tuple[str, ...]:
    size = len(joint.schema)
    if names is None:
        return joint.schema.names or tuple(f"x{column}" for column in range(size))
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        raise TypeError(f"names must be a list of strings, found {names!r}")
    if len(listed) != size or len(set(listed)) != size:
        raise ValueError(f"names must be {size} different strings, found {list(listed)}")
    return listed
