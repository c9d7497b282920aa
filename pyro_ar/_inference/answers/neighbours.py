"""Entropy and mutual information from draws, by nearest neighbours, for cells of any type.

Each estimator takes two independent samples on the CPU, and looks for the neighbours of each draw
in the other. Within one sample, the copies that resampling leaves would pass for point masses.
"""

import itertools
import math

import scipy
import torch
from torch import Tensor
from torch.special import digamma

from ..._variables import Noise, Variable

NEIGHBOURS = 10  # more would blur a tight relation, and fewer would be noisier
MIN_TIES = 40  # draws with one value that make it a point mass, rather than copies of a particle


def entropy(first: Tensor, second: Tensor, noise: Noise, variable: Variable) -> float:
    """From samples (n, 1): the mean of -log density, or of -log mass where there is one.

    The density comes from the distance to the k-th neighbour (Kozachenko and Leonenko, 1987). A
    value on a grid is first spread over its bin, which turns its mass into a density. So is any
    other over its rounding error, or large floats would tie.
    """
    pooled = torch.cat([first, second])[:, 0]
    rounding = pooled.abs() * torch.finfo(pooled.dtype).eps
    x = pooled.double()
    spread = x + rounding.clamp(min=variable.resolution) * noise.uniform(x)
    log_probs = []
    for own, other in itertools.permutations([slice(len(first)), slice(len(first), None)]):
        radius = _distance_to_neighbour(spread[own, None], spread[other, None])
        log_count = (
            digamma(x.new_tensor(NEIGHBOURS)) - (2 * radius / (variable.resolution or 1)).log()
        )
        if variable.has_point_masses:
            ties = _count_within(x[other].sort().values, x[own], 0.0)
            is_point = ties >= (MIN_TIES if variable.resolution else NEIGHBOURS)
            log_count = digamma(ties + 1).where(is_point, log_count)
        log_probs.append(log_count - math.log(len(x[other])))
    return -float(torch.cat(log_probs).mean())


def mutual_information(first: Tensor, second: Tensor, noise: Noise) -> float:
    """From samples (n, 2), by the estimator of Kraskov, Stögbauer and Grassberger (2004).

    It works on ranks, which keep the information and need no scale. Where all draws lie on a few
    point masses, counting them is more accurate.
    """
    pooled = torch.cat([first, second])
    groups = [x.unique(return_inverse=True, return_counts=True)[1:] for x in pooled.unbind(-1)]
    (a, a_counts), (b, b_counts) = groups
    if len(a_counts) * len(b_counts) * MIN_TIES <= len(pooled):
        both = a * len(b_counts) + b
        return _counted_entropy(a) + _counted_entropy(b) - _counted_entropy(both)
    ranks = torch.stack([_ranks(group, counts, noise) for group, counts in groups], -1)
    one, other = ranks.split([len(first), len(second)])
    return (_kraskov(one, other) + _kraskov(other, one)) / 2


def _counted_entropy(codes: Tensor) -> float:
    """With the correction of Miller and Madow."""
    counts = codes.unique(return_counts=True)[1].double()
    plain = float(torch.special.entr(counts / len(codes)).sum())
    return plain + (len(counts) - 1) / (2 * len(codes))


def _ranks(group: Tensor, counts: Tensor, noise: Noise) -> Tensor:
    """Ranks (n,) with ties broken at random, and a gap that keeps each point mass apart."""
    gap = (counts >= MIN_TIES) * len(group)
    start = (counts + 2 * gap).cumsum(0) - counts - gap
    return start[group] + counts[group] * noise.uniform(group.double())


def _kraskov(points: Tensor, others: Tensor) -> float:
    radius = _distance_to_neighbour(points, others)
    total = digamma(points.new_tensor(NEIGHBOURS)) + math.log(len(others))
    for own, theirs in zip(points.unbind(-1), others.unbind(-1), strict=True):
        closer = _count_within(theirs.sort().values, own, radius * (1 - 1e-9))
        total = total - digamma(closer + 1).mean()
    return float(total)


def _distance_to_neighbour(points: Tensor, others: Tensor) -> Tensor:
    """In the maximum norm, from each of some points (n, C) to the k-th nearest of the others."""
    tree = scipy.spatial.cKDTree(others.numpy())  # SciPy loads the submodule only now
    distances, _ = tree.query(points.numpy(), k=[NEIGHBOURS], p=math.inf)
    return torch.from_numpy(distances[:, 0])


def _count_within(ascending: Tensor, centres: Tensor, radius: Tensor | float) -> Tensor:
    """How many values lie within a radius of each centre, as floats."""
    last = torch.searchsorted(ascending, centres + radius, right=True)
    return (last - torch.searchsorted(ascending, centres - radius)).to(centres.dtype)
