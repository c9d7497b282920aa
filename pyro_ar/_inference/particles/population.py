"""The record of weighted particles, which the filter and tempering share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._tensors import log_mean, precise
from .metropolis import ScoredPoints

KEPT = 0.5  # the effective share at which particles are resampled, as is usual


@dataclass
class Population:
    """P weighted particles for each of R problems. Their mean weight estimates the evidence."""

    state: ScoredPoints
    log_weight: Tensor  # (P, R)
    ancestor: Tensor  # (P, R), the first particle from which each descends

    @classmethod
    def of(cls, state: ScoredPoints) -> "Population":
        """Independent points of equal weight."""
        log_weight = torch.zeros_like(precise(state.log_prior))
        ancestor = torch.arange(len(log_weight), device=log_weight.device)
        return cls(state, log_weight, ancestor[:, None].repeat(1, log_weight.shape[1]))

    @property
    def x(self) -> Tensor:
        """The particles (P, R, D). New ones count as unscored."""
        return self.state.x

    @x.setter
    def x(self, x: Tensor) -> None:
        self.state = ScoredPoints.unscored(x)

    @property
    def weight(self) -> Tensor:
        """Normalised weights (P, R); all 0 where no particle is possible."""
        return normalized(self.log_weight)

    @property
    def log_evidence(self) -> Tensor:
        """(R,)."""
        return log_mean(self.log_weight)

    def select(self, index: Tensor) -> "Population":
        """That of some of the problems."""
        state = self.state.select(index)
        return Population(state, self.log_weight[:, index], self.ancestor[:, index])

    def resample(self, index: Tensor, parent: Tensor) -> None:
        """In some problems (r,), keep equally weighted copies of particles ``parent`` (P, r)."""
        self.state = self.state.updated(index, self.state.map(lambda part: part[parent, index]))
        self.ancestor[:, index] = self.ancestor[parent, index]
        self.log_weight[:, index] = self.log_evidence[index]


def normalized(log_weight: Tensor) -> Tensor:
    """Weights (P, ...) that sum to 1, or are all 0."""
    return log_weight.softmax(0).nan_to_num(0)
