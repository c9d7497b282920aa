"""Bayesian ridge regression that learns how far to shrink each group of features (MacKay 1992).

A group that explains nothing shrinks to zero and then costs nothing, so a family can be offered
curves and interactions and pay only for those that it needs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .rows import Cells

MIN_SCALE, MAX_SCALE = 1e-12, 1e3  # of a group's prior variance
GROUP_COST = 1.0  # nats for each group in use, since its scale is chosen from the data


@dataclass(frozen=True)
class Block:
    """Features (F, N), with their groups (F,) and their relative prior variances (F,)."""

    features: np.ndarray
    groups: np.ndarray
    variances: np.ndarray


def effects(parents: Sequence[Cells], rows: int) -> Block:
    """An intercept, a curve for each parent, and products for each pair of parents."""
    blocks = [Block(p.features, p.column.groups, p.column.variances) for p in parents]
    for one, other in itertools.combinations(map(_main, parents), 2):
        products = (one.features[:, None] * other.features).reshape(-1, rows)
        variances = np.outer(one.variances, other.variances).ravel()
        blocks.append(Block(products, np.zeros(len(products), int), variances))
    return _join(blocks, rows)


def main_effects(parents: Sequence[Cells], rows: int) -> Block:
    """An intercept and the smoothest features of each parent."""
    return _join([_main(parent) for parent in parents], rows)


class Ridge:
    """The slopes (F,) of a block's features. The first is an intercept, and is not shrunk."""

    def __init__(self, block: Block) -> None:
        self.groups = block.groups
        self.variances = block.variances
        self.scales = np.ones(block.groups.max() + 1)
        self.slopes = np.zeros(len(block.groups))
        self.occam = 0.0  # what the log-evidence loses to the slopes, by Laplace's approximation

    def solve(self, curvature: np.ndarray, pull: np.ndarray) -> None:
        """Fit the log-likelihood ``pull @ slopes - slopes @ curvature @ slopes / 2``."""
        for _ in range(3):
            self.scales[0] = MAX_SCALE
            deviations = np.sqrt(self.scales[self.groups] * self.variances)
            # In units of the prior, the posterior precision is the identity plus the curvature.
            precision = deviations[:, None] * curvature * deviations
            precision.flat[:: len(pull) + 1] += 1
            covariance = np.linalg.inv(precision)
            unit_slopes = covariance @ (deviations * pull)
            used = np.bincount(self.groups, 1 - covariance.diagonal())
            change = np.bincount(self.groups, unit_slopes**2) / used.clip(min=1e-12)
            self.scales = (self.scales * change).clip(MIN_SCALE, MAX_SCALE)
        self.slopes = deviations * unit_slopes
        self.occam = (unit_slopes @ unit_slopes + np.linalg.slogdet(precision)[1]) / 2
        self.occam += GROUP_COST * used[1:].clip(max=1).sum()


def gram(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Σ weight × feature × feature (F, F), over the rows."""
    scaled = features * np.sqrt(weights)
    return scaled @ scaled.T


def _main(parent: Cells) -> Block:
    main = parent.column.main
    return Block(parent.features[:main], np.zeros(main, int), parent.column.variances[:main])


def _join(blocks: Sequence[Block], rows: int) -> Block:
    groups = [np.zeros(1, int)]
    for block in blocks:
        if len(block.groups):  # a constant column has no features
            groups.append(block.groups + groups[-1].max() + 1)
    return Block(
        np.concatenate([np.ones((1, rows)), *(block.features for block in blocks)]),
        np.concatenate(groups),
        np.concatenate([np.ones(1), *(block.variances for block in blocks)]),
    )
