"""How far weighted, related particles can be trusted.

Families are nearly independent while their members are not, so the variance of an estimate is that
of the families' summed errors. This charges for copies, and credits moves.
"""

import torch
from torch import Tensor

from .population import Population

DRAWS_PER_FAMILY = 100  # the most that moves are trusted to add: they may never leave a mode
DISCRETE_FLOOR = 0.01  # a cell that is almost always the same says little about mixing


def evidence_variance(population: Population) -> Tensor:
    """The variance (R,) of the log of the estimated evidence."""
    concentration = _by_family(population.weight, population.family).square().sum(0)
    return (concentration - 1 / len(population.x)).clamp(min=0)


def effective_size(population: Population, row: Tensor) -> Tensor:
    """How many independent draws would estimate the worst hidden cell's mean as well."""
    family = population.family[:, row]
    weight = population.weight[:, row].unsqueeze(-1)  # (P, r, 1)
    plain = weight.square().sum(0)  # 1 / the effective number of particles
    related = _by_family(weight, family).square().sum(0)  # 1 / that of families

    x = population.x[:, row].to(weight.dtype).where(weight > 0, 0)
    error = x - (weight * x).sum(0)
    spread = (weight * error.square()).sum(0)  # (r, D)
    summed_errors = _by_family(weight * error, family)
    variance = summed_errors.square().sum(0) / (1 - related).clamp(min=1e-12)

    discrete = weight.new_tensor(population.query.schema.discrete)
    floor = DISCRETE_FLOOR * discrete + torch.finfo(weight.dtype).tiny ** 0.5
    relative = (variance + floor * plain) / (spread + floor)
    worst = relative.where(population.query.hidden[row], 0).amax(-1, keepdim=True)
    size = 1 / worst.maximum(plain)
    trusted = 1 + DRAWS_PER_FAMILY * (1 / related - 1)
    return size.minimum(trusted).clamp(min=1).squeeze(-1)


def _by_family(values: Tensor, family: Tensor) -> Tensor:
    index = family if values.dim() == 2 else family.unsqueeze(-1).expand_as(values)
    return torch.zeros_like(values).scatter_add_(0, index, values)
