"""A row as one scalar Pyro site for each column, drawn by ancestral sampling.

The site with a column's name always holds its cell. Where some rows know the cell and others do
not, that site is deterministic, and two helper sites carry the density, as with Pyro's
``obs_mask``: ``<name>_unobserved`` in the holes and ``<name>_observed`` elsewhere.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import pyro
import torch
from pyro import poutine
from pyro.distributions import Delta, TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._pyro_internals import as_deterministic
from .._scan import runtime
from .._tensors import constant
from . import handlers
from .any_order import AnyOrderChain
from .cell import CellDistribution, as_number, cell_value
from .deferred import Cached, Deferred, Drawable, Terms
from .joint import Joint
from .observations import Observation, has_holes, subsampled_plates
from .padding import Padded, pseudo_prior
from .supports import Codes, Counts, Standardized

# Of the earlier labels, whose every combination costs a row of each later pass through a network.
MAX_COMBINATIONS = 2**16
FEW_ROWS = 256  # which take less time in a pass than setting the pass up

ByColumn = dict[int, Tensor]  # the values (...) of some columns, in the model's order


class RowSites:
    """Makes the sites of a model with one order. A subclass may change what a column's site is."""

    def __init__(self, joint: Joint, names: Sequence[str] | None) -> None:
        self.joint = joint
        self.schema = joint.schema
        self.variables = joint.schema.variables  # as the sites have them
        self.names = _checked_names(names, joint)
        chain, *others = joint.chains
        self.units = chain.units
        self.observed: dict[int, Observation] = {}
        self._factors = None if others else chain.factors
        # Whether the model can work out one column's conditional and spare the others.
        self._predicts = isinstance(chain, AnyOrderChain) and not others and chain.evidence is None

    def sample(self, obs: Mapping[str, Any] | None) -> dict[str, Tensor]:
        """Run the sites in the model's order. Returns the values in column order."""
        self.observed = self._settled() | self._observed(obs)
        self.joint.refuse_nan()
        like = self.joint.like.new_zeros(())  # a trace should not keep a weight
        cells: ByColumn = {}
        conditionals: dict[int, Deferred] = {}
        for column in self.schema.order.tolist():
            compute = functools.partial(self.conditional, column, dict(cells))
            conditionals[column] = Deferred(compute, self._shape(column, cells), like)
            cells[column] = self._sample_cell(column, conditionals[column])
        terms = Cached(functools.partial(self.terms, cells))
        one_pass = self._is_one_pass(cells, conditionals)
        for column, conditional in conditionals.items():
            in_row = functools.partial(_term_of, terms, column)
            conditional.settle(cells[column], in_row if one_pass else None)
        return {name: cells[column] for column, name in enumerate(self.names)}

    def conditional(self, column: int, earlier: ByColumn) -> Drawable:
        """A column's conditional, which gradients pass through."""
        if self._factors:
            factor = self._factors[column]
            return factor.conditional([earlier[parent] for parent in factor.parents])
        x = self.rows(earlier)
        if self._predicts:
            shown = constant(self.schema.rank < self.schema.rank[column], x)
            return cast(AnyOrderChain, self.joint.chains[0]).predict(x, shown, column)
        return self.joint.conditional(x, column)

    def terms(self, cells: ByColumn) -> Terms:
        """Every cell's log-probability given the earlier ones, from one pass."""
        unchecked = self.joint._replace(validate=False)
        return unchecked.log_conditionals(self.rows(cells)).unbind(-1).__getitem__

    def rows(self, cells: ByColumn) -> Tensor:
        """Rows (..., D) for the model, with a harmless value in each other column."""
        if len(cells) < len(self.schema):
            cells = dict(enumerate(self.joint.chains[0].typical.unbind(-1))) | cells
        return torch.stack(torch.broadcast_tensors(*(cells[k] for k in sorted(cells))), -1)

    def distribution(self, column: int, conditional: Deferred) -> TorchDistribution:
        """The distribution of a column's cell, at its own site or where it is observed."""
        return self.site(column, conditional, conditional.shape, self.support(column))

    def site(
        self, column: int, conditional: Drawable, shape: torch.Size, support: constraints.Constraint
    ) -> CellDistribution:
        """A conditional as the distribution of a site."""
        variable = self.variables[column]
        site = CellDistribution(self.label(column), variable, conditional, shape, support)
        if variable.discrete or not handlers.starting():
            return site
        return site.startable(self.start(column, site))

    def needs_helpers(self, column: int) -> bool:
        """Whether a cell that no row knows is made of helper sites."""
        return False

    def sample_helpers(self, column: int, conditional: Deferred, holes: Tensor | None) -> Tensor:
        """Run the latent sites behind a cell. Outside any ``holes`` the result means nothing."""
        return self.sample_unobserved(column, conditional, conditional.shape, holes)

    def sample_unobserved(
        self, column: int, conditional: Drawable, shape: torch.Size, holes: Tensor | None
    ) -> Tensor:
        """Run the site ``<name>_unobserved``, which follows ``conditional`` in any ``holes``."""
        support = self.support(column)
        if holes is not None:
            shape = checks.broadcast(f"{self.label(column)} and its obs", shape, holes.shape)
            units = self.units.column(column)
            padding = pseudo_prior(self.variables[column], support, units, conditional.like)
            conditional = Padded(conditional, holes, padding)
        site = self.site(column, conditional, shape, support)
        value = sample_in_holes(self.helper_name(column, "unobserved"), site, holes)
        return as_number(self.label(column), value, conditional.like)

    def support(self, column: int) -> constraints.Constraint:
        """A column's support, which tells Pyro's algorithms how to move it or why they cannot."""
        variable = self.variables[column]
        if not variable.discrete:
            units = self.units.column(column)
            return Standardized(variable.support, units.loc, units.scale)
        if variable.states is None:
            return Counts(self.names[column], *variable.bounds)
        return variable.support if variable.ordered else Codes(*variable.bounds)

    def start(self, column: int, site: TorchDistribution) -> constraints.Constraint:
        """The support in whose coordinates Pyro should choose a start for a column's site."""
        return self.support(column)

    def checked(self, column: int, value: Any, validate: bool) -> Tensor:
        """A user's value for a column, as a tensor like the model's."""
        variable = self.variables[column]
        return cell_value(self.label(column), variable, value, self.joint.like, validate)

    def label(self, column: int) -> str:
        """How an error names a column."""
        own = self.names == self.schema.names
        return self.schema.label(column) if own else f"site {self.names[column]!r}"

    def helper_name(self, column: int, role: str) -> str:
        """The name of a helper site, with underscores added until it is no column's."""
        name = f"{self.names[column]}_{role}"
        while name in self.names:
            name += "_"
        return name

    def _sample_cell(self, column: int, conditional: Deferred) -> Tensor:
        """Run one column's sites."""
        name = self.names[column]
        obs = self.observed.get(column)
        site = self.distribution(column, conditional)
        if obs is not None and obs.holes is None and self._is_guided(column, site):
            obs = Observation(obs.values, obs.values.isnan())

        whole = not self.needs_helpers(column) if obs is None else obs.holes is None
        if whole or self._is_conditioned(column, site):
            value = pyro.sample(name, site, obs=None if obs is None else obs.values)
            conditional.holds(value)
        elif obs is None or obs.holes is None:
            value = _deterministic(name, self.sample_helpers(column, conditional, None))
        else:
            latent = self.sample_helpers(column, conditional, obs.holes)
            cell = latent.where(obs.holes, obs.values)
            with poutine.mask(mask=~obs.holes):  # type: ignore[call-overload]
                pyro.sample(self.helper_name(column, "observed"), site, obs=cell)
            value = _deterministic(name, cell)
            if value is cell:  # unless pyro.do has cut it off from its sites
                conditional.holds(latent, cell)
        # pyro.condition and pyro.do bring values that nothing has checked yet.
        return self.checked(column, value, self.joint.validate)

    def _is_one_pass(self, cells: ByColumn, conditionals: dict[int, Deferred]) -> bool:
        """Whether one pass can score all the cells, and costs less than a pass for each.

        A graph's factors and an ensemble's blend gain nothing. Pyro follows dependencies with a
        subclass of tensors, and would see each term depend on the later cells too.
        """
        tracked = any(type(cell) is not Tensor for cell in cells.values())
        if self._factors or len(self.joint.chains) > 1 or tracked:
            return False
        shapes = [cell.shape for cell in cells.values()]
        rows = checks.broadcast("the cells", self.joint.batch_shape, *shapes).numel()
        # A model that cannot predict one column passes over all of them for each site.
        repeated = 0 if self._predicts else sum(own.shape.numel() for own in conditionals.values())
        return rows <= repeated + (0 if runtime.is_transformed() else FEW_ROWS)  # vmap hides some

    def _is_conditioned(self, column: int, site: TorchDistribution) -> bool:
        """Whether ``pyro.condition`` observes the cell.

        ``Predictive`` conditions too, but on whole draws, which hold the helper sites as well.
        """
        cell = handlers.supply(self.names[column], site, observed=True)
        helper = handlers.supply(self.helper_name(column, "unobserved"), site, observed=True)
        return cell is not None and (helper is None or helper.handler is not cell.handler)

    def _is_guided(self, column: int, site: TorchDistribution) -> bool:
        """Whether a guide draws the column's holes, of which this subsample has none."""
        helper = self.helper_name(column, "unobserved")
        return bool(subsampled_plates()) and bool(handlers.supply(helper, site, observed=False))

    def _observed(self, obs: Mapping[str, Any] | None) -> dict[int, Observation]:
        if obs is None:
            return {}
        if not isinstance(obs, Mapping):
            raise TypeError(f"obs must map names to values, found {type(obs).__name__}")
        given = {self._column(key): value for key, value in obs.items()}
        return {c: self._observation(c, value) for c, value in given.items() if value is not None}

    def _observation(self, column: int, value: Any) -> Observation:
        values = as_number(self.label(column), value, self.joint.like)
        if has_holes(values):
            values = self._fixed_cells()[..., column].where(values.isnan(), values)
        return Observation.of(values, functools.partial(self.checked, column, validate=True))

    def _column(self, key: Any) -> int:
        if not isinstance(key, str) or self.names == self.schema.names:
            return self.schema.column(key)
        if key not in self.names:
            raise ValueError(f"obs names {key!r}, but the sites are {list(self.names)}")
        return self.names.index(key)

    def _settled(self) -> dict[int, Observation]:
        """While Pyro looks for latents to move, the real cells that ``do`` or ``given`` fixes."""
        if not handlers.starting():
            return {}
        cells = self._fixed_cells()
        unknown = cells.isnan().reshape(-1, len(self.schema)).any(0).tolist()
        real = (~self.schema.discrete).nonzero()[0].tolist()
        return {column: Observation(cells[..., column]) for column in real if not unknown[column]}

    def _fixed_cells(self) -> Tensor:
        """The cells (..., D) that the model itself fixes, and NaN for the others."""
        chain, *others = self.joint.chains
        blank = chain.like.new_full((len(self.schema),), math.nan)
        return blank if others else chain.settle(blank)

    def _shape(self, column: int, earlier: ByColumn) -> torch.Size:
        """The batch shape of a column's conditional."""
        factors = self._factors
        shapes = [earlier[k].shape for k in (factors[column].parents if factors else earlier)]
        what = f"the parents of {self.names[column]!r}"
        shape = checks.broadcast(what, self.joint.batch_shape, *shapes)
        if not factors:
            self._refuse_long_enumeration(column, shape)
        return shape

    def _refuse_long_enumeration(self, column: int, shape: torch.Size) -> None:
        combinations = math.prod(shape[dim] for dim in handlers.enumerated_dims(shape))
        if combinations > MAX_COMBINATIONS:
            raise ValueError(
                f"{self.label(column)} depends on {combinations:,} combinations of enumerated "
                f"values, and at most {MAX_COMBINATIONS:,} can be summed out; observe some of the "
                "earlier columns, or let AutoNADE draw them"
            )


def sample_in_holes(name: str, site: TorchDistribution, holes: Tensor | None) -> Tensor:
    """A latent site, whose ``infer["holes"]`` tells inference in which rows it matters."""
    infer: Any = {} if holes is None else {"holes": holes}
    return pyro.sample(name, site, infer=infer)


def _term_of(terms: Cached, column: int) -> Tensor:
    return terms()(column)


def _deterministic(name: str, cell: Tensor) -> Tensor:
    """``pyro.deterministic``, whose float32 zeros could not be summed out beside float64 terms."""
    site = Delta(cell, validate_args=False).mask(cell.new_zeros((), dtype=torch.bool))
    return pyro.sample(name, site, obs=cell, infer=as_deterministic())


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
