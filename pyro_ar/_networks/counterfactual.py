"""Counterfactual rows, by abduction, action and prediction (Pearl, 2009).

Each node is read as a function of its parents and of a noise of its own. The noise is inferred from
the row as it was, and the function is then applied to the parents as they would have been.
"""

import math

import torch
from torch import Tensor

from .._chunks import chunk_size
from .._tensors import precise
from .._variables import Conditional, Noise, Variable
from .._variables.conditional import least
from .chain import NetworkChain


@torch.no_grad()
def counterfactual(
    chain: NetworkChain, x: Tensor, assigned: Tensor, noise: Noise, end_quantile: float = 0.0
) -> Tensor:
    """What complete rows would have been. A row keeps one noise for all that is assigned to it.

    Args:
        chain: The network that the rows came from.
        x: The rows (..., D), with at least the chain's batch shape.
        assigned: The values (..., D) that an intervention sets, and NaN in the other cells.
        noise: For the part of a row's noise that its values do not fix.
        end_quantile: The tail probability of a number at or beyond an end of its density.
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
    widest = max(max(own.outputs, own.states or 0) for own in chain.schema.variables)
    for part in rows.split(chunk_size(len(places) * (widest + size))):
        own = chain.select(x.shape[:-1], part).map(lambda tensor, _: precise(tensor))
        values = precise(result[places[:, part]])
        values = _propagate(own, precise(factual[part]), values, noise, end_quantile)
        result[places[:, part]] = values.to(result.dtype)
    return result.view(shape)


def _propagate(
    chain: NetworkChain, x: Tensor, assigned: Tensor, noise: Noise, end_quantile: float
) -> Tensor:
    """The rows (A, N, D) that ``x`` (N, D) becomes. A cell stays unless a parent has changed."""
    result = x.where(assigned.isnan(), assigned)
    for column in chain.schema.order.tolist():
        parents = list(chain.nodes[column].parents)
        affected = (result[..., parents] != x[:, parents]).any(-1) & assigned[..., column].isnan()
        if not affected.any():
            continue
        variable = chain.schema.variables[column]
        before = chain.conditional(x, column)
        after = chain.conditional(result, column)
        # For two values the two mechanisms are the same, and this one needs no search.
        if not variable.ordered or variable.states == 2:
            value = same_gumbel_noise(variable, before, x[:, column], after, noise)
        else:
            value = same_quantile(before, x[:, column], after, noise, end_quantile)
        result[..., column] = value.clamp(*variable.bounds).where(affected, result[..., column])
    return result


def same_quantile(
    before: Conditional, x: Tensor, after: Conditional, noise: Noise, end_quantile: float
) -> Tensor:
    """The value (A, N) that has the quantile in ``after`` which ``x`` (N,) has in ``before``.

    A point mass covers a range of quantiles, and one is drawn within it. Each is measured from the
    nearer end, in log space, so that an outlier stays as far out as it was.
    """
    infinity = torch.full_like(x, math.inf)
    log_below = before.log_mass_between(-infinity, x.nextafter(-infinity))
    log_above = before.log_mass_between(x.nextafter(infinity), infinity)
    log_at = before.log_mass_between(x, x)
    share = noise.uniform(x)
    log_below = log_below.logaddexp(log_at + share.log())
    log_above = log_above.logaddexp(log_at + (-share).log1p())
    from_below = log_below <= log_above
    log_tail = log_below.minimum(log_above)
    log_tail = log_tail.where(log_tail > -math.inf, x.new_tensor(end_quantile).log())

    def reaches(y: Tensor) -> Tensor:
        low = (-infinity).where(from_below, y.nextafter(infinity))
        log_mass = after.log_mass_between(low, y.where(from_below, infinity))
        return (log_mass >= log_tail).where(from_below, log_mass <= log_tail)

    return least(reaches, after.like) + 0.0  # never -0.0


def same_gumbel_noise(
    variable: Variable, before: Conditional, x: Tensor, after: Conditional, noise: Noise
) -> Tensor:
    """The label (A, N) that ``after`` gives to Gumbel noise with which ``before`` gave ``x`` (N,).

    This is the Gumbel-max mechanism (Oberst and Sontag, 2019), written with E = exp(-Gumbel). The
    label is the one with the least E / p. That least ratio is itself exponential, and each other
    label's E exceeds its bound by a new exponential, since an exponential has no memory.
    """
    labels = variable.values(x)[:, None]  # (K, 1)
    log_before = before.log_prob(labels)  # (K, N)
    log_least = _log_exponential(x, noise)
    log_excess = _log_exponential(log_before, noise).masked_fill(labels == x, -math.inf)
    log_noise = (log_before + log_least).logaddexp(log_excess)
    scores = after.log_prob(labels[..., None]) - log_noise[:, None]  # (K, A, N)
    return labels[scores.argmax(0), 0]


def _log_exponential(like: Tensor, noise: Noise) -> Tensor:
    uniform = noise.uniform(like)
    return (-uniform.clamp(min=torch.finfo(uniform.dtype).tiny).log()).log()
