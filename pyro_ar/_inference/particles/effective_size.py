"""Effective sample sizes: how many independent draws some weighted particles are worth.

Those of resampled particles come from their ancestors (Chan and Lai, 2013). A family, the
descendants of one first particle, is nearly independent of the others, while its members are not.
So the variance of an estimate is that of the families' summed errors. Copies then count as one
draw, until moves have parted them.
"""

import torch
from torch import Tensor

from ..query import Query
from .population import Population, normalized

DRAWS_PER_FAMILY = 100  # the most that moves are trusted to add: they may never leave a mode
DISCRETE_FLOOR = 0.01  # a cell that is almost always the same says little about mixing
COIN_VARIANCE = 0.25  # of one draw of an event of probability 1/2, the hardest to estimate


def effective_count(log_weight: Tensor) -> Tensor:
    """Kish's effective number (...) of independent particles (P, ...); 0 if none is possible."""
    return log_weight.softmax(0).square().sum(0).reciprocal().nan_to_num(0)


def effective_share(log_weight: Tensor, log_ratio: Tensor) -> Tensor:
    """Kish's share (R,) for draws from the model, estimated by P weighted draws from a proposal.

    It is 1 / E[posterior / model], under the posterior. ``log_ratio`` (P, R) is the proposal's
    density over the model's, so P * weight * ratio estimates posterior / model.
    """
    return 1 / (len(log_weight) * (2 * normalized(log_weight).log() + log_ratio).exp().nansum(0))


def distinct_count(ancestor: Tensor, ancestors: int) -> Tensor:
    """The effective number (R,) of so many ``ancestors`` among equally weighted copies (P, R)."""
    copies = ancestor.new_zeros(ancestors, ancestor.shape[1])
    copies.scatter_add_(0, ancestor, torch.ones_like(ancestor))
    return len(ancestor) ** 2 / copies.square().sum(0)


def evidence_variance(weight: Tensor, ancestor: Tensor) -> Tensor:
    """The variance (R,) of the log of the estimated evidence, from normalised weights (P, R)."""
    return (_concentration(weight, ancestor) - 1 / len(weight)).clamp(min=0)


def trusted_size(weight: Tensor, ancestor: Tensor) -> Tensor:
    """The most draws (R,) that particles of so few families are taken to be worth."""
    return 1 + DRAWS_PER_FAMILY * (1 / _concentration(weight, ancestor) - 1).clamp(min=0)


def effective_size(query: Query, found: Population, row: Tensor) -> Tensor:
    """How many independent draws would estimate the worst hidden cell's mean as well."""
    family = found.ancestor[:, row]
    weight = found.weight[:, row].unsqueeze(-1)  # (P, r, 1)
    plain = weight.square().sum(0)  # 1 / the effective number of particles
    related = _concentration(weight, family)  # 1 / that of families

    x = found.x[:, row].to(weight.dtype).where(weight > 0, 0)
    error = x - (weight * x).sum(0)
    spread = (weight * error.square()).sum(0)  # (r, D)
    summed_errors = _by_family(weight * error, family)
    variance = summed_errors.square().sum(0) / (1 - related).clamp(min=1e-12)

    discrete = weight.new_tensor(query.schema.discrete)
    floor = DISCRETE_FLOOR * discrete + torch.finfo(weight.dtype).tiny ** 0.5
    relative = (variance + floor * plain) / (spread + floor)
    worst = relative.where(query.hidden[row], 0).amax(-1, keepdim=True)
    size = 1 / worst.maximum(plain)
    return size.minimum(trusted_size(weight, family)).clamp(min=1).squeeze(-1)


def mixed_size(shares: Tensor, sizes: Tensor, variances: Tensor) -> Tensor:
    """That (R,) of a mixture of M estimated posteriors, whose ``shares`` are estimates too.

    A probability p = sum(share * p_m) has two errors. Each p_m has a variance of at most
    ``COIN_VARIANCE / size``. And an error e in a member's log-evidence moves p by
    share * (1 - share) * (p_m - p_others) * e, where that difference is at most 1. The effective
    size is the number of coins whose mean has the same variance.

    Args:
        shares: (M, R), in proportion to the members' evidence.
        sizes: (M, R), the members' own effective sizes.
        variances: (M, R), of their log-evidence.
    """
    variance = shares.square() * (COIN_VARIANCE / sizes + (1 - shares).square() * variances)
    return COIN_VARIANCE / variance.where(shares > 0, 0).sum(0)


def _concentration(weight: Tensor, family: Tensor) -> Tensor:
    return _by_family(weight, family).square().sum(0)


def _by_family(values: Tensor, family: Tensor) -> Tensor:
    index = family if values.dim() == 2 else family.unsqueeze(-1).expand_as(values)
    return torch.zeros_like(values).scatter_add_(0, index, values)
