"""Soft interventions: a node that follows a distribution of the user's, and has no parents."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import _checks as checks
from .._models.chain import TensorMap
from .._tensors import precise
from .._variables import Variable
from . import foreign
from .foreign import Foreign, Listing
from .node import Family, Node
from .table import MAX_TABLE, Table

LOST_MASS = 1e-3  # the most that a distribution may put outside the values that are listed
REACH = 40  # the standard deviations around its mean within which a count's values are listed


@dataclass(frozen=True, eq=False)
class Soft(Node):
    """A real number or a count that follows ``distribution``."""

    distribution: Distribution
    parameters: dict[str, Tensor]  # (...) each; they rebuild a part of a batch
    anchor: Tensor  # (...), zeros with the model's dtype and device
    listing: Listing | None

    def conditional(self, parents: Sequence[Tensor]) -> Foreign:
        return Foreign(self.distribution, self.anchor, self.listing)

    def tensors(self) -> list[tuple[Tensor, int]]:
        found = [(tensor, 0) for tensor in (self.anchor, *self.parameters.values())]
        return found if self.listing is None else [*found, (self.listing.cumulative, 1)]

    def map(self, function: TensorMap) -> Self:
        parameters = {name: function(tensor, 0) for name, tensor in self.parameters.items()}
        kind: Any = type(self.distribution)
        listing = self.listing
        if listing is not None:
            cumulative, origin, spread = listing
            listing = Listing(function(cumulative, 1), function(origin, 0), function(spread, 0))
        return dataclasses.replace(
            self,
            distribution=kind(**parameters) if parameters else self.distribution,
            parameters=parameters,
            anchor=function(self.anchor, 0),
            listing=listing,
        )


def soft_node(label: str, variable: Variable, distribution: Distribution, like: Tensor) -> Node:
    """The node that follows a scalar distribution. A finite one is a table, so it stays exact."""
    if distribution.event_shape:
        raise ValueError(
            f"{label} takes a distribution of one number, found one with event_shape "
            f"{tuple(distribution.event_shape)}"
        )
    mismatch = f"{label} takes {variable.expects()}, but {type(distribution).__name__}"
    if foreign.support_of(distribution).is_discrete != variable.discrete:
        raise ValueError(f"{mismatch} is {'continuous' if variable.discrete else 'discrete'}")
    anchor = like.new_zeros(()).expand(distribution.batch_shape)
    listing = None
    if variable.discrete:
        first, count = _window(label, variable, distribution)
        origin = precise(anchor) + first
        steps = torch.arange(count, device=like.device).reshape(-1, *[1] * anchor.dim())
        log_masses = foreign.log_prob(distribution, origin + steps).movedim(0, -1)
        _check_mass(mismatch, log_masses)
        if variable.states:
            return Table(Family(variable), log_masses.to(like.dtype).unsqueeze(-2), None)
        listing = Listing(foreign.accumulate(log_masses), origin, torch.ones_like(origin))
    else:
        low, high = foreign.bounds(distribution, anchor)
        if not checks.holds((low >= variable.bounds[0]) & (high <= variable.bounds[1])):
            raise ValueError(f"{mismatch} reaches beyond that")
        if not foreign.has_cdf(distribution, anchor):
            listing, log_masses = foreign.integrate(distribution, anchor)
            _check_mass(f"{mismatch} has no cdf, and integrating it", log_masses)
    return Soft(Family(variable), distribution, _parameters(label, distribution), anchor, listing)


def _check_mass(subject: str, log_masses: Tensor) -> None:
    lost = (1 - log_masses.detach().exp().sum(-1)).abs()
    if not checks.holds(lost <= LOST_MASS):
        raise ValueError(f"{subject} puts {lost.max():.2g} of its mass elsewhere")


def _window(label: str, variable: Variable, distribution: Distribution) -> tuple[int, int]:
    """The first of the values that hold a discrete distribution's mass, and their number."""
    if variable.states:
        return variable.first, variable.states
    mean = distribution.mean.detach()
    reach = REACH * (distribution.stddev.detach() + 1)
    low = max(float((mean - reach).min().floor()), variable.bounds[0])
    high = min(float((mean + reach).max().ceil()), variable.bounds[1])
    if not high - low < MAX_TABLE:
        raise ValueError(
            f"{type(distribution).__name__} spreads {label} over more than {MAX_TABLE:,} values"
        )
    return int(low), max(int(high - low) + 1, 0)


def _parameters(label: str, distribution: Distribution) -> dict[str, Tensor]:
    """The arguments that rebuild a batched distribution, since rows are worked on in pieces."""
    if not distribution.batch_shape:
        return {}
    kind: Any = type(distribution)
    try:
        names = list(distribution.arg_constraints)
        if "probs" in names and "logits" in names:
            names.remove("probs")
        parameters = {name: getattr(distribution, name) for name in names}
        kind(**parameters)
    except (TypeError, ValueError, AttributeError, NotImplementedError):
        parameters = {}
    if not parameters or any(t.shape != distribution.batch_shape for t in parameters.values()):
        raise ValueError(
            f"{label} takes a batch of distributions only if its parameters are plain numbers, as "
            f"a Normal's are; found a {kind.__name__} of shape {tuple(distribution.batch_shape)}"
        )
    return parameters
