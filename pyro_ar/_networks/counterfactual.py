"""Counterfactual rows, by abduction, action and prediction (Pearl, 2009).

Each node is read as a function of its parents and of a noise of its own. The noise is inferred from
the row as it was, and the function is then applied to the parents as they would have been.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._chunks import chunk_size
from .._tensors import precise
from .._variables import Conditional, Noise, Variable
from .._variables.conditional import least
from .._variables.tilt import Tilt, Tilts, is_label, label_log_probs
from .chain import NetworkChain


@torch.no_grad()
def counterfactual(chain: NetworkChain, x: Tensor, assigned: Tensor, noise: Noise) -> Tensor:
    """What complete rows would have been. A row keeps one noise for all that is assigned to it.

    Args:
        chain: The network that the rows came from.
        x: The rows (..., D), with at least the chain's batch shape.
        assigned: The values (..., D) that an intervention sets, and NaN in the other cells.
        noise: For the part of a row's noise that its values do not fix.
    """
    shape = torch.broadcast_shapes(x.shape, assigned.shape)
    size = shape[-1]
    result = assigned.expand(shape).reshape(-1, size).clone()
    if not len(result):
        return result.view(shape)
    rows = torch.arange(x.shape[:-1].numel(), device=x.device)
    places = rows.view(x.shape[:-1]).expand(shape[:-1]).flatten().argsort()
    places = places.view(len(rows), -1).T  # (assignments of each row, rows)
    factual = x.reshape(-1, size)
    for part in rows.split(rows_at_once(chain, len(places))):
        own = chain.select(x.shape[:-1], part).map(lambda tensor, _: precise(tensor))
        values = precise(result[places[:, part]])
        values = propagate(own, precise(factual[part]), values, noise)
        result[places[:, part]] = values.to(result.dtype)
    return result.view(shape)


def rows_at_once(chain: NetworkChain, copies: int) -> int:
    """How many rows to ``propagate`` together, if each has so many copies."""
    widest = max(max(own.outputs, own.states or 0) for own in chain.schema.variables)
    return chunk_size(copies * (widest + len(chain.schema)))


@torch.no_grad()
def propagate(
    chain: NetworkChain,
    x: Tensor,
    assigned: Tensor,
    noise: Noise,
    end_quantile: float = 0.0,
    tilts: Tilts | None = None,
) -> Tensor:
    """The rows that ``x`` (..., D) becomes. A cell stays unless a parent has changed.

    Args:
        chain, x, assigned, noise: As for ``counterfactual``.
        end_quantile: The tail probability of a number at or beyond an end of its density.
        tilts: For rows (S, N, D), those of the S models that both infer the noise and apply it.
    """
    result = x.where(assigned.isnan(), assigned)
    for column in chain.schema.order.tolist():
        parents = list(chain.nodes[column].parents)
        changed = (result[..., parents] != x[..., parents]).any(-1)
        affected = changed & assigned[..., column].isnan()
        if not affected.any():
            continue
        variable = chain.schema.variables[column]
        before = Mechanism.of(chain, x, column, tilts)
        after = Mechanism.of(chain, result, column, tilts)
        own = noise.branch(column)
        if is_label(variable):  # for two values the two ways are the same, and this needs no search
            value = same_gumbel_noise(variable, before, x[..., column], after, own)
        else:
            value = same_quantile(before, x[..., column], after, own, end_quantile)
        result[..., column] = value.clamp(*variable.bounds).where(affected, result[..., column])
    return result


class Mechanism(NamedTuple):
    """A node's fitted conditionals (...), and any tilt that makes them another model's."""

    fitted: Conditional
    tilt: Tilt | None

    @classmethod
    def of(cls, chain: NetworkChain, x: Tensor, column: int, tilts: Tilts | None) -> Self:
        """Given the parents in rows (..., D)."""
        return cls(chain.conditional(x, column), None if tilts is None else tilts(x, column))

    def log_probs(self, variable: Variable) -> Tensor:
        """Those (..., K) of the labels."""
        log_probs = label_log_probs(variable, self.fitted)
        return log_probs if self.tilt is None else self.tilt.log_masses(log_probs)

    def own_tail(self, log_tail: Tensor, from_below: Tensor) -> Tensor:
        """Its log-mass beyond the value beyond which the fitted conditional has this one."""
        if self.tilt is None:
            return log_tail
        return _in_logs(self.tilt.levels().mirrored(~from_below).to_tilted, log_tail)

    def fitted_tail(self, log_tail: Tensor, from_below: Tensor) -> Tensor:
        """The reverse of ``own_tail``."""
        if self.tilt is None:
            return log_tail
        return _in_logs(self.tilt.levels().mirrored(~from_below).to_fitted, log_tail)


def same_quantile(
    before: Mechanism, x: Tensor, after: Mechanism, noise: Noise, end_quantile: float
) -> Tensor:
    """The value that has the quantile in ``after`` which ``x`` (...) has in ``before``.

    A point mass covers a range of quantiles, and one is drawn within it. Each is measured from the
    nearer end, in log space, so that an outlier stays as far out as it was.
    """
    infinity = torch.full_like(x, math.inf)
    log_below = before.fitted.log_mass_between(-infinity, x.nextafter(-infinity))
    log_above = before.fitted.log_mass_between(x.nextafter(infinity), infinity)
    from_below = log_below <= log_above
    log_without = log_below.minimum(log_above)
    log_with = log_without.logaddexp(before.fitted.log_mass_between(x, x))
    share = noise.uniform(x)
    log_tail = torch.logaddexp(
        before.own_tail(log_without, from_below) + share.log(),
        before.own_tail(log_with, from_below) + (-share).log1p(),
    )
    log_tail = log_tail.where(log_tail > -math.inf, x.new_tensor(end_quantile).log())
    log_tail = after.fitted_tail(log_tail, from_below)

    def reaches(y: Tensor) -> Tensor:
        low = (-infinity).where(from_below, y.nextafter(infinity))
        log_mass = after.fitted.log_mass_between(low, y.where(from_below, infinity))
        return (log_mass >= log_tail).where(from_below, log_mass <= log_tail)

    return least(reaches, after.fitted.like) + 0.0  # never -0.0


def same_gumbel_noise(
    variable: Variable, before: Mechanism, x: Tensor, after: Mechanism, noise: Noise
) -> Tensor:
    """The label that ``after`` gives to Gumbel noise with which ``before`` gave ``x`` (...).

    This is the Gumbel-max mechanism (Oberst and Sontag, 2019), written with E = exp(-Gumbel). The
    label is the one with the least E / p. That least ratio is itself exponential, and each other
    label's E exceeds its bound by a new exponential, since an exponential has no memory.
    """
    labels = variable.values(x)
    x = x.unsqueeze(-1)
    log_before = before.log_probs(variable)  # (..., K)
    log_least = _log_exponential(x, noise)
    log_excess = _log_exponential(log_before, noise).masked_fill(labels == x, -math.inf)
    log_noise = (log_before + log_least).logaddexp(log_excess)
    return labels[(after.log_probs(variable) - log_noise).argmax(-1)]


def _in_logs(function: Callable[[Tensor], Tensor], log_x: Tensor) -> Tensor:
    """Apply a function that is linear near 0 to numbers too small for anything but their logs."""
    x = log_x.exp().clamp(min=1e-100)
    return log_x + (function(x) / x).log()


def _log_exponential(like: Tensor, noise: Noise) -> Tensor:
    uniform = noise.uniform(like)
    return (-uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()).log()
