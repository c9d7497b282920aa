"""How a latent site in the plate of rows becomes some cells of each row, and back."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch import distributions as standard
from torch.distributions import biject_to

from ..sites import ContinuousSite, base_support, read_site

LOCATION_SCALE = (
    standard.Normal,
    standard.LogNormal,
    standard.StudentT,
    standard.Cauchy,
    standard.Laplace,
    standard.Gumbel,
)


class RowSite:
    """A site with m cells in each of n rows, which include those of any inner plates.

    By row, cells are (..., n, m). By site they are (..., *batch_shape, width), where the batch has
    all ``nesting`` dimensions of the model. Continuous cells are unconstrained coordinates.
    """

    def __init__(self, message: Any, dim: int, nesting: int) -> None:
        self.site = read_site(message | {"mask": None}, components=1)
        self.name = self.site.name
        own = self.site.batch_shape
        self.batch_shape = (*[1] * (nesting - len(own)), *own)
        self.shape = (*self.batch_shape, *self.site.event_shape)
        self.key = f"value of {self.name}"
        self.width = len(self.site.variables) // math.prod(own)
        self.axis = dim - 1  # of the rows, by site
        self.value_axis = dim - len(self.site.event_shape)
        positions = np.arange(len(self.site.variables)).reshape(*self.batch_shape, -1)
        self.variables = [self.site.variables[k] for k in positions.take(0, self.axis).flat]
        self.valid_value = message["value"]  # for a model that indexes by an impossible count
        discrete = [variable.discrete for variable in self.site.variables[: self.width]]
        self.is_whole = torch.tensor(discrete, device=self.site.device)
        ordered = [variable.ordered for variable in self.site.variables[: self.width]]
        self.is_ordered = torch.tensor(ordered, device=self.site.device)

    def by_row(self, cells: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(cells.shape, (*self.batch_shape, self.width))
        first = len(shape) - len(self.batch_shape) - 1
        return cells.expand(shape).movedim(self.axis, first).flatten(first + 1)

    def by_site(self, cells: Tensor) -> Tensor:
        inner = [*self.batch_shape, self.width]
        del inner[self.axis]
        return cells.unflatten(-1, inner).movedim(cells.dim() - 2, self.axis)

    def cells(self, message: Any) -> Tensor:
        """Those (..., n, m) of a site's value."""
        fn = message["fn"]
        if isinstance(self.site, ContinuousSite):
            cells = _transform(message).inv(message["value"])
        else:
            cells = self.site.cells(message["value"])
        return self.by_row(cells.reshape(*fn.batch_shape, self.width))

    def value(self, cells: Tensor, message: Any) -> tuple[Tensor, Tensor]:
        """The value of cells (..., n, m), and each one's share of that map's log-determinant.

        Counts are rounded. Where that gives no value of the support, the share is -inf.
        """
        own = self.by_site(cells).to(self.site.device)
        if cells.dim() == 2:  # without particles, a value has the site's own shape
            own = own.reshape(*self.site.batch_shape, self.width)
        if not isinstance(self.site, ContinuousSite):
            value = self.site.value(own.round().where(self.is_whole, own))
            valid = message["fn"].support.check(value)
            events = (None,) * len(self.site.event_shape)
            log_valid = self.by_row(valid.unsqueeze(-1)).to(cells).log()
            return value.where(valid[(..., *events)], self.valid_value), log_valid
        transform = _transform(message)
        free = own.reshape(own.shape[:-1] + self.site.free_shape).to(self.site.dtype)
        value = transform(free)
        terms = transform.log_abs_det_jacobian(free, value)
        terms = terms.reshape(*own.shape[:-1], -1).sum(-1, keepdim=True) / self.width
        return value, self.by_row(terms).to(cells.device)

    def chosen(self, values: Tensor, particles: Tensor) -> Tensor:
        """The site's own value, of each row's chosen particle (n,) among values (K, *shape)."""
        index = particles.reshape(-1, *[1] * (-1 - self.value_axis)).expand(1, *self.shape)
        value = values.gather(0, index.to(values.device))
        return value.reshape(self.site.batch_shape + self.site.event_shape)

    def median(self, values: Tensor) -> Tensor:
        """That of each entry of draws (S, *shape). A label has no order, so gets its likeliest."""
        if not any(variable.discrete and not variable.ordered for variable in self.variables):
            return values.median(0).values
        if self.site.event_shape and self.width == 1:  # one-hot
            return F.one_hot(values.sum(0).argmax(-1), values.shape[-1]).to(values)
        is_label = self.is_whole & ~self.is_ordered
        return values.mode(0).values.where(
            is_label.reshape(self.site.event_shape), values.median(0).values
        )

    def prior_moments(self, message: Any) -> tuple[Tensor, Tensor] | None:
        """The centre and the spread (..., n, m) of the cells' prior, in the usual families."""
        fn = message["fn"]
        while isinstance(fn, standard.Independent):
            fn = fn.base_dist
        if isinstance(fn, LOCATION_SCALE):
            moments = fn.loc, fn.scale
        elif isinstance(fn, standard.MultivariateNormal):
            moments = fn.loc, fn.stddev
        elif isinstance(fn, standard.Gamma):
            a = fn.concentration
            moments = a.digamma() - fn.rate.log(), a.polygamma(1).sqrt()
        elif isinstance(fn, standard.Beta):
            a, b = fn.concentration1, fn.concentration0
            moments = a.digamma() - b.digamma(), (a.polygamma(1) + b.polygamma(1)).sqrt()
        else:
            return None
        shape = *message["fn"].batch_shape, self.width
        centre, spread = (self.by_row(moment.reshape(shape)) for moment in moments)
        return centre, spread


def _transform(message: Any) -> standard.Transform:
    """From the site's present support, which may follow other sites, but not a module's units."""
    support = base_support(message)
    return biject_to(getattr(support, "plain", support))
