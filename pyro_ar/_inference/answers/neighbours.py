"""Entropy and mutual information from draws, by nearest neighbours, for cells of any type.

Each estimator takes two independent samples on the CPU, and looks for the neighbours of each draw
in the other. Within one sample, the copies that resampling leaves would pass for point masses.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import scipy
import torch
from torch import Tensor
from torch.special import digamma

from ..._variables import Noise, Variable

NEIGHBOURS = 10  # more would blur a tight relation, and fewer would be noisier
MIN_TIES = 40  # draws with one value that make it a point mass, rather than copies of a particle
DRAWS_PER_NEIGHBOUR = 16  # of a label, in both samples together
DRAWS_PER_LABEL = 20  # in each sample, so that labels too rare to be met hold under 5% of the mass


def draws_for(variables: Iterable[Variable]) -> int:
    """How many draws each sample needs for the labels of some columns, and one for each pair."""
    labels = [int(variable.bounds[1]) + 1 for variable in variables if not variable.ordered]
    second, most = sorted([0, 0, *labels])[-2:]
    return most * max(second, DRAWS_PER_LABEL)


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


def mutual_information(
    first: Tensor, second: Tensor, noise: Noise, variables: Sequence[Variable]
) -> float:
    """From samples (n, 2), by the estimator of Kraskov, Stögbauer and Grassberger (2004).

    It works on ranks, which keep the information and need no scale. A label has neighbours only
    among its own draws (Ross, 2014). Where each column has labels or few values, they are counted.
    """
    pooled = torch.cat([first, second])
    a, b = map(_Values.of, pooled.unbind(-1), variables)
    halves = itertools.permutations([slice(len(first)), slice(len(first), None)])
    if a.can_be_counted and b.can_be_counted:
        return statistics.fmean(_counted(a, b, own, other) for own, other in halves)
    ranks = torch.stack([a.ranks(noise), b.ranks(noise)], -1)
    k = a.neighbours().minimum(b.neighbours())
    return statistics.fmean(_kraskov(ranks[own], ranks[other], k[own]) for own, other in halves)


class _Values(NamedTuple):
    """One column of both samples, which has K distinct values."""

    codes: Tensor  # (n,), each draw's value among them
    counts: Tensor  # (K,)
    are_labels: bool

    @classmethod
    def of(cls, x: Tensor, variable: Variable) -> Self:
        _, codes, counts = x.unique(return_inverse=True, return_counts=True)
        return cls(codes, counts, not variable.ordered)

    @property
    def can_be_counted(self) -> bool:
        return self.are_labels or len(self.counts) ** 2 * MIN_TIES <= len(self.codes)

    def ranks(self, noise: Noise) -> Tensor:
        """(n,), with ties broken at random, and a gap that keeps each point mass apart."""
        gap = ((self.counts >= MIN_TIES) | self.are_labels) * len(self.codes)
        start = (self.counts + 2 * gap).cumsum(0) - self.counts - gap
        return start[self.codes] + self.counts[self.codes] * noise.uniform(self.codes.double())

    def neighbours(self) -> Tensor:
        """How many (n,) to look for. A rare label's must be a small part of its draws."""
        if not self.are_labels:
            return torch.full_like(self.codes, NEIGHBOURS)
        return (self.counts[self.codes] // DRAWS_PER_NEIGHBOUR).clamp(1, NEIGHBOURS)


def _counted(a: _Values, b: _Values, own: slice, other: slice) -> float:
    """The information from how often each draw's values, and their pair, are in the other sample.

    If a count has the mean m, then digamma(count + 1) has the mean log m + E1(m) (Grassberger,
    1988). The second term matters only for rare pairs, of which there may be very many. They are
    taken to be independent but for one factor, which is the mass of the pairs that the other sample
    lacks over the mass that independence would give them (Katz, 1987).
    """
    size = len(a.codes[other])
    pairs = (a.codes * len(b.counts) + b.codes).unique(return_inverse=True)[1]
    in_a, in_b, in_both = (
        codes[other].bincount(minlength=len(codes))[codes].double()
        for codes in (a.codes, b.codes, pairs)
    )
    log_ratios = digamma(in_both + 1) - digamma(in_a + 1) - digamma(in_b + 1) + math.log(size)

    if_independent = a.counts[a.codes] * b.counts[b.codes] / in_a.new_tensor(len(pairs) ** 2)
    unmet = 1 - float((if_independent / in_both)[other].sum())
    factor = float((in_both[own] == 0).double().mean()) / max(unmet, 1 / size)
    (a_shares, a_times), (b_shares, b_times) = _by_frequency(a), _by_frequency(b)
    bias = _digamma_bias(factor * a_shares.outer(b_shares), a_times.outer(b_times), size)
    bias -= _digamma_bias(a_shares, a_times, size) + _digamma_bias(b_shares, b_times, size)
    return float(log_ratios[own].mean()) - bias


def _by_frequency(values: _Values) -> tuple[Tensor, Tensor]:
    """The distinct shares (F,) of the draws that values have, and how many values have each."""
    counts, times = values.counts.unique(return_counts=True)
    return counts.double() / len(values.codes), times


def _digamma_bias(shares: Tensor, times: Tensor, size: int) -> float:
    """The mean of E1 over draws, where so many values have each share of a sample of some size."""
    excess = scipy.special.exp1((size * shares).numpy())
    return float((times * shares * torch.from_numpy(excess)).nansum())


def _kraskov(points: Tensor, others: Tensor, k: Tensor) -> float:
    radius = _distance_to_neighbour(points, others, k)
    total = digamma(k.double()).mean() + math.log(len(others))
    for own, theirs in zip(points.unbind(-1), others.unbind(-1), strict=True):
        closer = _count_within(theirs.sort().values, own, radius * (1 - 1e-9))
        total = total - digamma(closer + 1).mean()
    return float(total)


def _distance_to_neighbour(points: Tensor, others: Tensor, k: Tensor | int = NEIGHBOURS) -> Tensor:
    """In the maximum norm, from each of some points (n, C) to the k-th nearest of the others."""
    tree = scipy.spatial.cKDTree(others.numpy())  # SciPy loads the submodule only now
    distances, _ = tree.query(points.numpy(), k=NEIGHBOURS, p=math.inf)
    return torch.from_numpy(distances)[torch.arange(len(points), device="cpu"), k - 1]


def _count_within(ascending: Tensor, centres: Tensor, radius: Tensor | float) -> Tensor:
    """How many values lie within a radius of each centre, as floats."""
    last = torch.searchsorted(ascending, centres + radius, right=True)
    return (last - torch.searchsorted(ascending, centres - radius)).to(centres.dtype)
