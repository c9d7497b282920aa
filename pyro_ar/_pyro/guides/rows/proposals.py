"""Each row's own proposal: a Student's t over its numbers, and a table for each of its labels.

It is adapted by population Monte Carlo (Cappé et al., 2008): weighted particles move its moments.
Uneven weights are tempered first (Koblents and Míguez, 2015), so that it can narrow step by step.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...._inference.particles.effective_size import effective_count
from ...._inference.particles.tempering import next_power
from ...._tensors import entry, pick, precise
from ...._variables import Variable
from .newton import Gaussians

FREEDOM = 4  # degrees, plus one for each dimension: heavy tails, at little cost in even weights
KEPT = 0.15  # the share of the particles that tempering leaves effective
FASTEST = 0.5  # the share of the way that one step may go
EXPLORATION = 0.2  # labels of a particle that are drawn uniformly, on average
NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal


class RowProposals:
    """Those of N rows of D cells. A count is a number that is rounded.

    Attributes:
        numbers: The columns (C,) that are no labels.
        labels: The other columns (L,).
        state: ``mean`` (N, C) and ``factor`` (N, C, C) of the t, and the labels' ``shares``
            (N, L, most states).
    """

    def __init__(self, variables: Sequence[Variable], rows: int, like: Tensor) -> None:
        def flags(values: list[bool]) -> Tensor:
            return torch.tensor(values, dtype=torch.bool, device=like.device)

        states = [0 if variable.scaled else variable.states or 0 for variable in variables]
        is_label = flags([count > 0 for count in states])
        self.labels = is_label.nonzero()[:, 0]
        self.numbers = (~is_label).nonzero()[:, 0]
        self.is_count = flags([variable.discrete for variable in variables])[self.numbers]
        self.states = torch.tensor(states, dtype=torch.long, device=like.device)[self.labels]
        self.like = precise(like)
        most = torch.arange(max([1, *states]), device=like.device)
        self.uniform = (most < self.states[:, None]).to(self.like) / self.states[:, None]
        self.freedom = FREEDOM + len(self.numbers)
        size = len(self.numbers)
        self.state = {
            "mean": self.like.new_zeros(rows, size),
            "factor": self.like.new_ones(rows, size).diag_embed(),
            "shares": self.uniform.repeat(rows, 1, 1),
        }

    def gaussians(self, index: Tensor) -> Gaussians:
        return Gaussians(self.state["mean"][index], self.state["factor"][index])

    def keep(self, index: Tensor, gaussians: Gaussians) -> None:
        self.state["mean"][index] = gaussians.mean
        self.state["factor"][index] = gaussians.factor

    def start(self, index: Tensor, cells: Tensor) -> None:
        """Give some rows the centre and the spread of draws (K, n, D) from their prior."""
        numbers = precise(cells[..., self.numbers]).nan_to_num(0)
        median, spread = median_and_spread(numbers)
        self.keep(index, Gaussians(median, spread.where(spread > 0, 1).diag_embed()))
        self.state["shares"][index] = (self._one_hot(cells).mean(0) + self.uniform) / 2

    def draw(self, index: Tensor, count: int) -> Tensor:
        """Cells (count, n, D), in mirrored pairs. Each label's draws are stratified."""
        gaussians = self.gaussians(index)
        white = torch.randn_like(gaussians.mean.expand(math.ceil(count / 2), -1, -1))
        half = white.new_full((*white.shape[:-1], 1), self.freedom / 2)
        white = white * torch.distributions.Gamma(half, half, validate_args=False).sample().rsqrt()
        numbers = gaussians.at(torch.cat([white, -white])[:count])
        return self.joined(numbers, self.draw_labels(index, count))

    def draw_labels(self, index: Tensor, count: int) -> Tensor:
        shares = self._shares(index)
        return pick(shares.log(), stratified(count, shares[..., 0]))

    def joined(self, numbers: Tensor, labels: Tensor) -> Tensor:
        """Cells (K, n, D)."""
        cells = torch.cat([numbers, labels.to(numbers)], -1)
        return cells[..., torch.cat([self.numbers, self.labels]).argsort()]

    def log_prob(self, index: Tensor, cells: Tensor, latent: Tensor) -> Tensor:
        """The log-density (K, n) of those cells (K, n, D) that are ``latent`` (n, D)."""
        gaussians = self.gaussians(index)
        counted = latent[:, self.numbers].to(self.like)
        size = counted.sum(-1)
        distance = (self._white(gaussians, cells, latent).square()).sum(-1)
        log_volume = (gaussians.factor.diagonal(dim1=-2, dim2=-1).log() * counted).sum(-1)
        power = (self.freedom + size) / 2
        constant = power.lgamma() - math.lgamma(self.freedom / 2)
        constant = constant - size / 2 * math.log(self.freedom * math.pi) - log_volume
        labels = entry(self._shares(index).log(), cells[..., self.labels].long())
        labels = labels.where(latent[:, self.labels], 0).sum(-1)
        return constant - power * (distance / self.freedom).log1p() + labels

    def adapt(self, index: Tensor, cells: Tensor, log_weights: Tensor, latent: Tensor) -> None:
        """Move towards weighted particles (K, n, D), no faster than their number can justify."""
        power = next_power(log_weights, torch.zeros_like(log_weights[0]), KEPT)
        weights = (log_weights * power).softmax(0).nan_to_num(0)
        effective = effective_count(weights.log())

        def rate(unknowns: Tensor) -> Tensor:
            return (effective / (effective + 2 * unknowns)).nan_to_num(0).clamp(max=FASTEST)

        gaussians = self.gaussians(index)
        counted = latent[:, self.numbers]
        size = counted.sum(-1)
        white = self._white(gaussians, cells, latent).permute(1, 0, 2)  # (n, K, C)
        weighted = white * weights.T.unsqueeze(-1)
        # About the old mean, so that a proposal widens while it has far to go.
        moment = weighted.mT @ white + (~counted).to(white).diag_embed()
        identity = torch.ones_like(gaussians.mean).diag_embed()
        covariance = identity.lerp(moment, rate(size * (size + 1) / 2)[:, None, None])
        self.keep(index, gaussians.changed(rate(size)[:, None] * weighted.sum(1), covariance))

        shares = (self._one_hot(cells) * weights[..., None, None]).sum(0)
        label_rate = rate((latent[:, self.labels] * self.states).sum(-1))[:, None, None]
        self.state["shares"][index] = self.state["shares"][index].lerp(shares, label_rate)

    def _white(self, gaussians: Gaussians, cells: Tensor, latent: Tensor) -> Tensor:
        """The numbers (K, n, C) in white units, and 0 where they are not latent."""
        numbers = cells[..., self.numbers].to(self.like)
        return gaussians.whiten(numbers.where(latent[:, self.numbers], gaussians.mean))

    def _shares(self, index: Tensor) -> Tensor:
        return self.state["shares"][index].lerp(self.uniform, EXPLORATION / (len(self.labels) + 3))

    def _one_hot(self, cells: Tensor) -> Tensor:
        return F.one_hot(cells[..., self.labels].long(), self.uniform.shape[-1]).to(self.like)


def median_and_spread(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Those (...) of draws (K, ...). The spread is a deviation that heavy tails leave alone."""
    median = draws.median(0).values
    return median, (draws - median).abs().median(0).values / NORMAL_MAD


def stratified(count: int, like: Tensor) -> Tensor:
    """Levels (count, ...): for each entry of ``like``, one in each stratum of [0, 1), shuffled."""
    keys = torch.rand_like(like.expand(count, *like.shape))
    return (keys.argsort(0) + torch.rand_like(keys)) / count
