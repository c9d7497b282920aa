"""The effective sample size of resampled particles, from their ancestors (Chan and Lai, 2013).

A family, the descendants of one first particle, is nearly independent of the others, while its
members are not. So the variance of an estimate is that of the families' summed errors. Copies then
count as one draw, until moves have parted them.
"""

import torch
from torch import Tensor

from ..query import Query
from .population import Population

DRAWS_PER_FAMILY = 100  # the most that moves are trusted to add: they may never leave a mode
DISCRETE_FLOOR = 0.01  # a cell that is almost always the same says little about mixing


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


def _concentration(weight: Tensor, family: Tensor) -> Tensor:
    return _by_family(weight, family).square().sum(0)


def _by_family(values: Tensor, family: Tensor) -> Tensor:
    index = family if values.dim() == 2 else family.unsqueeze(-1).expand_as(values)
    return torch.zeros_like(values).scatter_add_(0, index, values)
