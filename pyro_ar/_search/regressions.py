"""A child given any parents: logistic regressions for labels, and Student's t for numbers."""

import math

import numpy as np

from .columns import Warp
from .ridge import Block, Ridge, effects, gram, main_effects
from .rows import Family

MAX_STEPS = 15
TOLERANCE = 0.3  # nats
FREEDOMS = (2.0, 4.0, 8.0, 20.0, 100.0)  # the degrees of freedom on offer


class Logistic:
    """For each level in turn, a regression of "this level" against "a later one"."""

    def __init__(self, family: Family) -> None:
        block = effects(family.parents, len(family.weights))
        codes = family.child.codes
        self.slopes = np.zeros((family.child.column.levels - 1, len(block.groups)))
        self.evidence = 0.0
        for level in range(len(self.slopes)):
            rows = (codes >= level) & (family.weights > 0)
            own = Block(block.features.compress(rows, 1), block.groups, block.variances)
            self.slopes[level], evidence = _binary(own, codes[rows] == level, family.weights[rows])
            self.evidence += evidence

    def log_prob(self, family: Family) -> np.ndarray:
        logits = self.slopes @ effects(family.parents, len(family.weights)).features
        levels = np.arange(len(logits))[:, None]
        terms = (family.child.codes == levels) * logits - _softplus(logits)
        return terms.sum(0, where=family.child.codes >= levels)

    def residuals(self, family: Family) -> np.ndarray:
        logits = self.slopes @ effects(family.parents, len(family.weights)).features
        levels = np.arange(len(logits))[:, None]
        return ((family.child.codes == levels) - _sigmoid(logits)) * (family.child.codes >= levels)


class Student:
    """``warp(child) = centre(parents) + spread(parents) × noise``, with Student's t as the noise.

    A Gaussian of one spread would link any two columns whose outliers fall in the same rows.
    """

    def __init__(self, family: Family, warp: Warp) -> None:
        self.warp = warp
        weights = family.weights
        y = warp(family.child.values)
        log_slopes = warp.log_slope(family.child.values)
        wide = effects(family.parents, len(y))
        narrow = main_effects(family.parents, len(y))
        narrow_gram = gram(narrow.features, weights)
        self.centre = Ridge(wide)
        self.spread = Ridge(narrow)
        self.freedom = FREEDOMS[-1]
        self.evidence = -math.inf

        trust = weights  # each row's precision
        for step in range(MAX_STEPS):
            self.centre.solve(gram(wide.features, trust), wide.features @ (trust * y))
            errors = y - self.centre.slopes @ wide.features
            if not step:
                typical = weights @ np.abs(errors) / weights.sum()
                self.spread.slopes[0] = math.log(1.25 * typical + 1e-9)
            log_spread = self._log_spread(narrow)
            squares = (errors * np.exp(-log_spread)) ** 2
            self.freedom = max(FREEDOMS, key=lambda own: weights @ _log_t(squares, own))

            # One step of Fisher scoring. Far from the optimum it overshoots, so it is held back.
            information = 2 * self.freedom / (self.freedom + 3)
            target = log_spread + (self._reliance(squares) * squares - 1) / information
            start = self.spread.slopes
            self.spread.solve(
                information * narrow_gram, information * narrow.features @ (weights * target)
            )
            stride = np.abs((self.spread.slopes - start) @ narrow.features).max()
            self.spread.slopes = start + (self.spread.slopes - start) / max(stride, 1)

            log_spread = self._log_spread(narrow)
            squares = (errors * np.exp(-log_spread)) ** 2
            trust = weights * self._reliance(squares) * np.exp(-2 * log_spread)
            previous = self.evidence
            self.evidence = weights @ (_log_t(squares, self.freedom) - log_spread + log_slopes)
            self.evidence -= self.centre.occam + self.spread.occam
            if abs(self.evidence - previous) < TOLERANCE:
                break

    def log_prob(self, family: Family) -> np.ndarray:
        noise, log_spread = self._noise(family)
        log_slopes = self.warp.log_slope(family.child.values)
        return _log_t(noise**2, self.freedom) - log_spread + log_slopes

    def residuals(self, family: Family) -> np.ndarray:
        noise, _ = self._noise(family)
        pull = self._reliance(noise**2) * noise
        return np.stack([pull, pull * noise - 1])

    def _noise(self, family: Family) -> tuple[np.ndarray, np.ndarray]:
        values = family.child.values
        centre = self.centre.slopes @ effects(family.parents, len(values)).features
        narrow = main_effects(family.parents, len(values))
        log_spread = self._log_spread(narrow)
        return (self.warp(values) - centre) * np.exp(-log_spread), log_spread

    def _log_spread(self, narrow: Block) -> np.ndarray:
        return (self.spread.slopes @ narrow.features).clip(-12, 5)

    def _reliance(self, squares: np.ndarray) -> np.ndarray:
        """The weight that Student's t gives a row, from its squared noise."""
        return (self.freedom + 1) / (self.freedom + squares)


def _binary(block: Block, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """The slopes and log-evidence of a logistic regression, by Newton's method."""
    ridge = Ridge(block)
    logits = np.where(y, 1.0, -1.0)
    best, evidence = (ridge.slopes, -math.inf), -math.inf
    for _ in range(MAX_STEPS):
        p = _sigmoid(logits)
        variance = p * (1 - p)
        pull = block.features @ (weights * (variance * logits + y - p))
        ridge.solve(gram(block.features, weights * variance), pull)
        logits = ridge.slopes @ block.features
        previous = evidence
        evidence = weights @ (y * logits - _softplus(logits)) - ridge.occam
        if evidence > best[1]:
            best = ridge.slopes, evidence
        if evidence < previous + TOLERANCE:
            break
    return best


def _log_t(squares: np.ndarray, freedom: float) -> np.ndarray:
    half = (freedom + 1) / 2
    constant = math.lgamma(half) - math.lgamma(freedom / 2) - math.log(math.pi * freedom) / 2
    return constant - half * np.log(1 + squares / freedom)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x.clip(-40, 40)))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x)))
