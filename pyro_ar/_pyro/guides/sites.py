"""How a model's latent site becomes some columns of a row, and back."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from pyro.distributions import constraints
from pyro.distributions.torch_distribution import MaskedDistribution
from torch import Tensor
from torch.distributions import Independent, biject_to

from ..._models.supports import Codes, Values
from ..._variables import Binary, Integer, Nominal, Real, Variable
from ..._variables.support import BoundedRows, RowSupport

SIDES = ("lower_bound", "upper_bound")


class Site:
    """A latent site whose values are its cells as they stand.

    Cells have the shape (..., *batch_shape, width), and values (..., *batch_shape, *event_shape).

    Attributes:
        variables: The type of each of its n columns.
        padding: The entries (*batch_shape) that a mask switches off, if it has one. Their cells
            are constants, and have no columns.
    """

    constrained = False  # whether a curved transform lies between cells and values
    _kept: Tensor  # (n,), with padding: where its columns are among all its cells
    _filler: Tensor  # a valid value for each of those cells

    def __init__(self, message: Any, variables: list[Variable]) -> None:
        self.name: str = message["name"]
        self.batch_shape: torch.Size = message["fn"].batch_shape
        self.event_shape: torch.Size = message["fn"].event_shape
        self.dtype: torch.dtype = message["value"].dtype
        self.device: torch.device = message["value"].device
        self.plates = [frame for frame in message["cond_indep_stack"] if frame.vectorized]
        self.variables = self.all_variables = variables
        self.support = message["fn"].support
        self.is_padded = is_padded(message)
        self.padding: Tensor | None = None
        support = base_support(message)
        self.bounds = [_bound(support, side).tolist() for side in SIDES]

    @property
    def keeps_padding(self) -> bool:
        """Whether its masked entries have columns all the same."""
        return self.is_padded and self.padding is None

    def with_padding(self, padding: Tensor | None) -> Self:
        """A copy in which some entries (*batch_shape), or none, have no columns."""
        new = copy.copy(self)
        new.padding = padding
        new.variables = self.all_variables
        if padding is not None:
            width = len(self.all_variables) // padding.numel()
            new._kept = torch.nonzero(~padding.flatten().repeat_interleave(width))[:, 0]
            new.variables = [self.all_variables[column] for column in new._kept.tolist()]
            valid = [min(max(0, own.bounds[0]), own.bounds[1]) for own in self.all_variables]
            new._filler = torch.tensor(valid, device=padding.device)
        return new

    @property
    def labels(self) -> list[int]:
        """Those of its columns whose values have no order."""
        return [k for k, variable in enumerate(self.variables) if isinstance(variable, Nominal)]

    def cells(self, value: Tensor) -> Tensor:
        """N values, with any outer dimensions, as this site's columns (N, n) of rows."""
        return self.columns_of(value)

    def columns_of(self, cells: Tensor) -> Tensor:
        """The columns (N, n) among N sets of cells."""
        flat = cells.reshape(-1, len(self.all_variables))
        return flat if self.padding is None else flat[:, self._kept.to(flat.device)]

    def value(self, cells: Tensor) -> Tensor:
        return cells.reshape(cells.shape[:-1] + self.event_shape).to(self.dtype)

    def log_jacobian(self, cells: Tensor) -> Tensor | float:
        """The log-determinant (..., *batch_shape) of the map from cells to values."""
        return 0.0

    def draws(self, flat: Tensor) -> Tensor:
        """This site's columns (N, n) of rows as values (N, *batch_shape, *event_shape)."""
        return self.value(self.apart(flat))

    def apart(self, flat: Tensor) -> Tensor:
        """This site's columns (N, n) of rows as cells (N, *batch_shape, width)."""
        return self.spread(flat[:, *[None] * len(self.batch_shape)])

    def total(self, terms: Tensor) -> Tensor:
        """Each entry's sum (..., *batch_shape) of terms (..., n) for its columns."""
        return self._unpadded(self.spread(terms).sum(-1))

    def _unpadded(self, terms: Tensor) -> Tensor:
        return terms if self.padding is None else terms.masked_fill(self.padding, 0)

    def spread(self, flat: Tensor) -> Tensor:
        """This site's columns (..., n) of rows drawn in outer plates, as cells on its device.

        The outer plates' dimensions broadcast against those of the site's own plates.
        """
        flat = flat.to(self.device)
        if self.padding is not None:
            flat = (
                self._filler.to(flat).expand(*flat.shape[:-1], -1).index_copy(-1, self._kept, flat)
            )
        rank = max(flat.dim() - 1, len(self.batch_shape))
        outer = (1,) * (rank - flat.dim() + 1) + flat.shape[:-1]
        own = (1,) * (rank - len(self.batch_shape)) + self.batch_shape
        if any(a > 1 and b > 1 for a, b in zip(outer, own, strict=True)):
            raise ValueError(
                f"site {self.name!r} has batch shape {tuple(self.batch_shape)}, which collides "
                f"with the shape {outer} of the plates around the guide; give those a lower dim"
            )
        in_pairs = [dim + side for dim in range(rank) for side in (0, rank)]
        cells = flat.reshape(*outer, *own, -1).permute(*in_pairs, -1)
        return cells.reshape(*map(max, outer, own), -1)


class OneHotSite(Site):
    """A one-hot vector is one ``Nominal`` cell."""

    def cells(self, value: Tensor) -> Tensor:
        return super().cells(value.argmax(-1))

    def value(self, cells: Tensor) -> Tensor:
        return super().value(F.one_hot(cells.long(), self.event_shape[-1]).flatten(-2))


class ValuesSite(Site):
    """One of a few numbers is one ``Nominal`` cell."""

    def __init__(self, message: Any, support: Values) -> None:
        super().__init__(message, [Nominal(len(support.values))] * math.prod(message["fn"].shape()))
        self.numbers = support

    @property
    def labels(self) -> list[int]:
        return []

    def cells(self, value: Tensor) -> Tensor:
        return super().cells(self.numbers.index(value))

    def value(self, cells: Tensor) -> Tensor:
        return super().value(self.numbers.values[cells.long()])


class ContinuousSite(Site):
    """A continuous site, whose cells are its unconstrained coordinates."""

    def __init__(self, message: Any, support: constraints.Constraint, components: int) -> None:
        self.transform = biject_to(support)
        self.constrained = support is not constraints.real
        shape = self.transform.inverse_shape(message["fn"].shape())
        super().__init__(message, [Real(components=components)] * math.prod(shape))
        self.free_shape = shape[len(self.batch_shape) :]  # of one event's coordinates

    def cells(self, value: Tensor) -> Tensor:
        return super().cells(self.transform.inv(value))

    def value(self, cells: Tensor) -> Tensor:
        return self.transform(self.free(cells))

    def log_jacobian(self, cells: Tensor) -> Tensor | float:
        if not self.constrained:
            return 0.0
        terms = self.transform.log_abs_det_jacobian(self.free(cells), self.value(cells))
        return self._unpadded(terms.reshape(*cells.shape[:-1], -1).sum(-1))

    def free(self, cells: Tensor) -> Tensor:
        """Cells in the shape and the dtype that the ``transform`` takes."""
        return cells.reshape(cells.shape[:-1] + self.free_shape).to(self.dtype)


class SiteLayout:
    """A model's latent sites, side by side in a row of D columns."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = {site.name: site for site in sites}
        self.variables = [variable for site in sites for variable in site.variables]
        self.columns = side_by_side(sites)
        # A site whose parameters are plain numbers is on the CPU, wherever the others are.
        devices = [site.device for site in sites if site.device.type != "cpu"]
        self.device = devices[0] if devices else torch.device("cpu")

    def __iter__(self) -> Iterator[tuple[Site, slice]]:
        """Each site, and where it lies in the row."""
        return zip(self.sites.values(), self.columns.values(), strict=True)

    def values(self, rows: Tensor) -> dict[str, Tensor]:
        """The values that a model takes for one row (D,), or for rows laid along outer plates."""
        return {site.name: site.value(site.spread(rows[..., own])) for site, own in self}

    def draws(self, rows: Tensor) -> dict[str, Tensor]:
        """Each site's values (N, *shape) in rows (N, D)."""
        return {site.name: site.draws(rows[:, own]) for site, own in self}

    def rows(self, values: Mapping[str, Tensor]) -> Tensor:
        """The rows (N, D) of N values of each site, with any outer dimensions."""
        rows = torch.cat([site.cells(values[site.name]).to(self.device) for site, _ in self], -1)
        return rows if rows.is_floating_point() else rows.to(torch.get_default_dtype())


def side_by_side(sites: Sequence[Any]) -> dict[str, slice]:
    """Where the ``variables`` of each site lie in a row of them all."""
    ends = itertools.accumulate(len(site.variables) for site in sites)
    pairs = zip(sites, ends, strict=True)
    return {site.name: slice(end - len(site.variables), end) for site, end in pairs}


def is_padded(message: Any) -> bool:
    """Whether a mask switches off entries of a latent site, which then stand for nothing.

    ``obs_mask`` does so where there are data. A mask of a plain False is Pyro's flat prior instead.
    """
    mask = message["mask"]
    return isinstance(mask, Tensor) and (mask.dim() > 0 or message["name"].endswith("_unobserved"))


def is_improper(message: Any) -> bool:
    """Whether a site's prior cannot be drawn from, or is masked, which makes it flat."""
    prior = message["fn"]
    while isinstance(prior, Independent):
        prior = prior.base_dist
    try:
        prior.sample()
    except NotImplementedError:
        return True
    is_switched_off = message["mask"] is not None and not is_padded(message)
    return is_switched_off or isinstance(prior, MaskedDistribution)


def read_site(message: Any, components: int) -> Site:
    """The columns for a site of a trace."""
    site = _unpadded_site(message, components)
    if not site.is_padded:
        return site
    return site.with_padding(~message["mask"].to(site.device).expand(site.batch_shape))


def _unpadded_site(message: Any, components: int) -> Site:
    support = base_support(message)
    shape = message["fn"].shape()
    if not math.prod(shape):
        raise ValueError(
            f"site {message['name']!r} has the empty shape {tuple(shape)}, so AutoNADE has no "
            "column for it; leave it out of the model"
        )
    if isinstance(support, RowSupport) and not isinstance(support, BoundedRows):  # our own prior
        row = [_with_components(variable, components) for variable in support.schema]
        return Site(message, row * math.prod(shape[:-1]))
    if support is constraints.boolean:
        return Site(message, [Binary()] * math.prod(shape))
    if support is constraints.one_hot:
        return OneHotSite(message, [Nominal(shape[-1])] * math.prod(shape[:-1]))
    if isinstance(support, Values):
        return ValuesSite(message, support)
    if support.is_discrete and support.event_dim == 0:
        return Site(message, _whole_numbers(message, support, components))
    try:
        return ContinuousSite(message, support, components)
    except NotImplementedError:
        raise _unsupported(message) from None


def base_support(message: Any) -> Any:
    """A site's constraint, without the wrappers that ``to_event`` and mixtures put around it."""
    support = message["fn"].support
    mixed = False
    while hasattr(support, "base_constraint"):
        mixed = mixed or not isinstance(support, constraints.independent)
        support = support.base_constraint
    by_component = mixed and any(isinstance(v, Tensor) and v.dim() for v in vars(support).values())
    if by_component or constraints.is_dependent(support):
        raise _unsupported(message)
    return support


def _whole_numbers(message: Any, support: Any, components: int) -> list[Variable]:
    """Categories where the site draws indices, and otherwise counts within each cell's bounds."""

    def bounds(side: str) -> list[int | None]:
        bound = _bound(support, side).expand(message["fn"].shape())
        return [int(b) if math.isfinite(b) else None for b in bound.flatten().tolist()]

    draws_indices = isinstance(support, Codes) or not message["value"].is_floating_point()
    variables: list[Variable] = []
    for low, high in zip(*map(bounds, SIDES), strict=True):
        if draws_indices and low == 0 and high is not None:
            variables.append(Nominal(high + 1))
        else:
            variables.append(Integer(low=low, high=high, components=components))
    return variables


def _bound(support: Any, side: str) -> Tensor:
    return torch.as_tensor(getattr(support, side, math.inf), device="cpu")


def _with_components(variable: Any, components: int) -> Variable:
    if not hasattr(variable, "components"):
        return variable
    return dataclasses.replace(variable, components=components)


def _unsupported(message: Any) -> ValueError:
    return ValueError(
        f"AutoNADE has no column for site {message['name']!r}, whose support is "
        f"{message['fn'].support}; reparameterise it, or hide it with poutine.block and give it "
        "a guide of its own in an AutoGuideList"
    )
