"""A trained guide as the prior of another model: each site, given those before it."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to, transforms

from ... import _checks as checks
from ..._models.base import joint_of
from ..._models.handlers import enumerated_dims, starting
from ..._tensors import joined
from ..._variables import Noise
from ..._variables.variable import MAX_STATES
from .row import RowDensity
from .sites import ContinuousSite, Site, SiteLayout

UNIT_DRAWS = 1000  # behind the centre and the spread of each column


class GuidePrior:
    """Called inside a model, it makes the guide's sites, and returns their values by name."""

    def __init__(self, layout: SiteLayout, density: RowDensity) -> None:
        self.density = density
        self.sites = [(site, columns) for site, columns in layout if site.variables]
        # The holes in the old data are nothing to the new, which may have sites of these names.
        while len(self.sites) > 1 and self.sites[-1][0].name.endswith("_unobserved"):
            self.sites.pop()
        rows = density.draws(UNIT_DRAWS, seed=0)
        self.valid_row = rows[0]
        self.supports = {site.name: _support(site, rows[:, own]) for site, own in self.sites}

    def __call__(self) -> dict[str, Tensor]:
        earlier = self.valid_row[:0]
        values = {}
        for site, columns in self.sites:
            conditional = _SiteConditional(self, site, columns, earlier)
            value = torch.as_tensor(pyro.sample(site.name, conditional))
            earlier = joined([earlier, conditional.cells(value)])
            values[site.name] = _as_in_plates(site, value)
        return values


class _SiteConditional(TorchDistribution):
    """One site, given the ``earlier`` columns (..., n).

    The rows of its plates depend on each other now, so they are all one event.
    """

    arg_constraints: ClassVar = {}

    def __init__(self, prior: GuidePrior, site: Site, columns: slice, earlier: Tensor) -> None:
        self.prior = prior
        self.site = site
        self.columns = columns
        self.joint = joint_of(prior.density)._replace(validate=False)
        self.earlier = self.drawn_from = earlier
        # NUTS would move a separate number for each combination of the enumerated labels.
        is_starting = starting() and isinstance(site, ContinuousSite)
        if is_starting and (enumerated := enumerated_dims(earlier.shape[:-1])):
            self.drawn_from = earlier[(0,) * (earlier.dim() + max(enumerated))]
            if self.drawn_from.shape[:-1].numel() == 1:  # the dimensions that were kept for plates
                self.drawn_from = self.drawn_from.flatten()
        states = math.prod(variable.states or math.inf for variable in site.variables)
        self.has_enumerate_support = states <= MAX_STATES
        super().__init__(self.drawn_from.shape[:-1], site.batch_shape + site.event_shape)

    @property
    def support(self) -> Any:
        return self.prior.supports[self.site.name]

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        new = copy.copy(self)
        new._batch_shape = checks.expanded(self.batch_shape, batch_shape)
        return new

    def cells(self, value: Tensor) -> Tensor:
        """The columns (..., n) of values (..., *event_shape)."""
        if self.event_shape:
            checks.ends_with(f"site {self.site.name!r}", value, self.event_shape)
        outer = value.shape[: value.dim() - self.event_dim]
        return self.site.cells(value).reshape(*outer, -1).to(self.earlier)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        cells = self.cells(value)
        rows = self._padded(joined([self.earlier, cells]))
        log_prob = self.joint.log_conditionals(rows)[..., self.columns].sum(-1)
        if self.site.constrained:
            terms: Any = self.site.log_jacobian(self.site.apart(cells.reshape(-1, cells.shape[-1])))
            log_prob = log_prob - terms.reshape(*cells.shape[:-1], -1).sum(-1).to(log_prob)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape)
        rows = self._padded(self.drawn_from).expand(*shape, -1)
        rows = rows.reshape(math.prod(shape), -1).clone()
        rows[:, self.columns.start :] = math.nan
        rows = self.joint.chains[0].complete(rows, Noise())
        return self.site.draws(rows[:, self.columns]).reshape(shape + self.event_shape)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if not self.has_enumerate_support:
            raise ValueError(f"site {self.site.name!r} has too many values to enumerate")
        states = [variable.values(self.earlier) for variable in self.site.variables]
        values = self.site.draws(torch.cartesian_prod(*states).reshape(-1, len(states)))
        values = values.reshape(-1, *[1] * len(self.batch_shape), *self.event_shape)
        return values.expand(-1, *self.batch_shape, *self.event_shape) if expand else values

    def _padded(self, first: Tensor) -> Tensor:
        """Rows (..., D) that begin with these columns. The others have no effect."""
        return joined([first, self.prior.valid_row[first.shape[-1] :]])


def _as_in_plates(site: Site, value: Tensor) -> Tensor:
    """A value with its plates' dimensions where the old model had them, if those are free."""
    own = site.batch_shape + site.event_shape
    outer = value.shape[: value.dim() - len(own)]
    kept = outer[: max(len(outer) - len(site.batch_shape), 0)]
    is_enumerated = any(dim >= -len(site.batch_shape) for dim in enumerated_dims(outer))
    return (
        value.reshape(kept + own) if kept.numel() == outer.numel() and not is_enumerated else value
    )


class _Centred(constraints.Constraint):
    """A site's support, in coordinates in which the prior has about a mean 0 and a deviation 1."""

    def __init__(self, plain: constraints.Constraint, transform: transforms.Transform) -> None:
        self.plain = plain
        self.transform = transform
        self.event_dim = plain.event_dim

    def check(self, value: Tensor) -> Tensor:
        return self.plain.check(value)


@biject_to.register(_Centred)
@transform_to.register(_Centred)
def _to_centred(support: _Centred) -> transforms.Transform:
    return support.transform


def _support(site: Site, cells: Tensor) -> constraints.Constraint:
    """That of a site as one event, given draws (N, n) of its columns."""
    support = site.support
    if isinstance(site, ContinuousSite):
        free = site.free(site.apart(cells))
        spread = free.std(0)
        affine = transforms.AffineTransform(free.mean(0), spread.where(spread > 0, 1))
        transform: Any = transforms.ComposeTransform([affine, site.transform])
        if extra := support.event_dim - transform.codomain.event_dim:
            transform = transforms.IndependentTransform(transform, extra)
        support = _Centred(support, transform)
    return constraints.independent(support, len(site.batch_shape)) if site.batch_shape else support
