"""A child given any parents: regressions for labels, numbers, censored numbers and counts."""

import math
from dataclasses import replace

import numpy as np
import scipy

from .columns import Warp
from .noise_density import NoiseDensity
from .ridge import (
    MAX_SCALE,
    MAX_STEPS,
    TOLERANCE,
    FeatureBlock,
    Ridge,
    Slopes,
    effects,
    spread_effects,
)
from .rows import ColumnData, FamilyData
from .tables import TableModel

LOG_SPREADS = (-12.0, 5.0)  # bounds on the logarithm of a spread, against overflow
FREEDOMS = (2.0, 5.0, 15.0, 100.0)  # from very heavy tails to nearly Gaussian ones
SHAPES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 20.0, 60.0, 1e3)  # from uneven counts to Poisson ones
LEAST_EXCESS = 0.01  # so that one step narrows a Tobit model's spread at most tenfold


class LogisticModel:
    """For each level in turn, a regression of "this level" against "a later one"."""

    def __init__(self, family: FamilyData) -> None:
        block = effects(family.parents, len(family.weights))
        codes = family.child.codes
        self.lines: list[Slopes] = []
        # Only the gain over a constant is this model's own, so that it compares with a table.
        self.evidence = TableModel(replace(family, parents=())).evidence
        for level in range(family.child.column.levels - 1):
            rows = codes >= level
            own = block if rows.all() else replace(block, features=block.features.compress(rows, 1))
            line, gain = _binary(own, codes[rows] == level, family.weights[rows])
            self.lines.append(line)
            self.evidence += gain

    def log_prob(self, family: FamilyData) -> np.ndarray:
        logits, this, reached = self._choices(family)
        return (this * logits + scipy.special.log_expit(-logits)).sum(0, where=reached)

    def residuals(self, family: FamilyData) -> np.ndarray:
        logits, this, reached = self._choices(family)
        return (this - scipy.special.expit(logits)) * reached

    def _choices(self, family: FamilyData) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each level's logit (K - 1, N), whether the child has it, and whether it gets that far."""
        block = effects(family.parents, len(family.weights))
        levels = np.arange(len(self.lines))[:, None]
        codes = family.child.codes
        return np.stack([line(block) for line in self.lines]), codes == levels, codes >= levels


class StudentModel:
    """``warp(child) = centre(parents) + spread(parents) × noise``, with Student's t as the noise.

    A Gaussian of one spread would link any two columns whose outliers fall in the same rows.
    """

    def __init__(self, family: FamilyData, warp: Warp) -> None:
        self.warp = warp
        weights = family.weights
        y = warp(family.child.jittered)
        log_slope = weights @ warp.log_slope(family.child.jittered)
        centre = Ridge(effects(family.parents, len(y)), np.zeros(len(y)))
        centre.step(weights * y, weights)
        typical = weights @ np.abs(y - centre.fitted) / weights.sum()
        start = np.full(len(y), math.log(1.25 * typical + 1e-9))
        spread = Ridge(spread_effects(family.parents, len(y)), start)

        self.evidence = -math.inf
        for _ in range(MAX_STEPS):
            squares = _noise(y, centre.fitted, spread.fitted) ** 2
            self.freedom = max(FREEDOMS, key=lambda own: weights @ _log_t(squares, own))

            slope = self._row_weight(squares) * squares - 1  # in the logarithm of the spread
            information = 2 * self.freedom / (self.freedom + 3)  # for a step of Fisher scoring
            spread.step(weights * slope, weights * information)

            log_spread = spread.fitted.clip(*LOG_SPREADS)
            noise = _noise(y, centre.fitted, log_spread)
            precision = weights * self._row_weight(noise**2) * np.exp(-2 * log_spread)
            centre.step(precision * (y - centre.fitted), precision)

            noise = _noise(y, centre.fitted, log_spread)
            previous = self.evidence
            self.evidence = weights @ (_log_t(noise**2, self.freedom) - log_spread) + log_slope
            self.evidence -= centre.occam + spread.occam
            if abs(self.evidence - previous) < TOLERANCE:
                break
        self.shape = NoiseDensity(noise, weights, lambda own: _log_t(own**2, self.freedom))
        self.evidence += self.shape.gain
        self.centre = centre.line
        self.spread = spread.line

    def log_prob(self, family: FamilyData) -> np.ndarray:
        noise, log_spread = self._standardize(family)
        log_slopes = self.warp.log_slope(family.child.jittered)
        return _log_t(noise**2, self.freedom) + self.shape(noise) - log_spread + log_slopes

    def residuals(self, family: FamilyData) -> np.ndarray:
        noise, _ = self._standardize(family)
        pull = self._row_weight(noise**2) * noise
        return np.stack([pull, pull * noise - 1])

    def _standardize(self, family: FamilyData) -> tuple[np.ndarray, np.ndarray]:
        """Each row's noise (N,) and the logarithm of its spread."""
        y = self.warp(family.child.jittered)
        centre = self.centre(effects(family.parents, len(y)))
        log_spread = self.spread(spread_effects(family.parents, len(y))).clip(*LOG_SPREADS)
        return _noise(y, centre, log_spread), log_spread

    def _row_weight(self, squares: np.ndarray) -> np.ndarray:
        """The weight that Student's t gives a row, from its squared noise."""
        return (self.freedom + 1) / (self.freedom + squares)


class TobitModel:
    """A Gaussian regression whose values beyond an end all fall on that end (Tobin 1958)."""

    def __init__(self, family: FamilyData, warp: Warp) -> None:
        self.warp = warp
        child = family.child
        weights = family.weights
        y = self._warped(child)
        centre = Ridge(effects(family.parents, len(y)), np.zeros(len(y)))
        centre.step(weights * y, weights)
        self.spread = math.sqrt(weights @ (y - centre.fitted) ** 2 / weights.sum() + 1e-9)

        self.evidence = -math.inf
        for _ in range(MAX_STEPS):
            mean, variance = _censored_moments(child, (y - centre.fitted) / self.spread)
            centre.step(weights * mean / self.spread, weights * (1 - variance) / self.spread**2)

            noise = (y - centre.fitted) / self.spread
            mean, _ = _censored_moments(child, noise)
            excess = weights @ (mean * noise) / (weights @ child.codes)  # 1 at the best spread
            self.spread *= math.sqrt(max(excess, LEAST_EXCESS))

            previous = self.evidence
            self.evidence = weights @ self._log_prob(child, centre.fitted) - centre.occam
            if abs(self.evidence - previous) < TOLERANCE:
                break
        self.centre = centre.line

    def log_prob(self, family: FamilyData) -> np.ndarray:
        centre = self.centre(effects(family.parents, len(family.weights)))
        return self._log_prob(family.child, centre)

    def residuals(self, family: FamilyData) -> np.ndarray:
        centre = self.centre(effects(family.parents, len(family.weights)))
        noise = (self._warped(family.child) - centre) / self.spread
        return _censored_moments(family.child, noise)[0][None]

    def _log_prob(self, child: ColumnData, centre: np.ndarray) -> np.ndarray:
        noise = (self._warped(child) - centre) / self.spread
        log_density = -(noise**2 + math.log(2 * math.pi)) / 2 - math.log(self.spread)
        log_beyond = scipy.special.log_ndtr(-child.column.censored * noise)
        return np.where(child.codes, log_density + self.warp.log_slope(child.jittered), log_beyond)

    def _warped(self, child: ColumnData) -> np.ndarray:
        """A cell on the end stands for all that lies beyond the inner edge of its step."""
        edge = child.values - child.column.censored * child.column.step / 2
        return self.warp(np.where(child.codes, child.jittered, edge))


class CountModel:
    """A negative binomial regression, in which effects multiply. Each count fills its step."""

    def __init__(self, family: FamilyData) -> None:
        weights = family.weights
        child = family.child
        counts = child.column.counts(child.values).clip(min=0)
        log_mean = Ridge(effects(family.parents, len(counts)), np.log(counts + 0.5))
        log_steps = weights @ child.codes * math.log(child.column.step)
        self.shape = SHAPES[-1]
        self.evidence = -math.inf
        for _ in range(MAX_STEPS):
            mean = _mean(log_mean.fitted)
            damping = weights * self.shape / (self.shape + mean)
            log_mean.step(damping * (counts - mean), damping * mean)

            mean = _mean(log_mean.fitted)
            fits = {shape: weights @ _log_count(counts, mean, shape) for shape in SHAPES}
            self.shape = max(fits, key=fits.__getitem__)
            previous = self.evidence
            self.evidence = fits[self.shape] - log_steps - log_mean.occam
            if abs(self.evidence - previous) < TOLERANCE:
                break
        self.log_mean = log_mean.line

    def log_prob(self, family: FamilyData) -> np.ndarray:
        """A guess at a hole may lie below 0, or in a step whose whole mass is on its point."""
        child = family.child
        counts = child.column.counts(child.values)
        possible = counts >= 0
        if (point := child.column.point_mass) is not None:
            possible &= (counts != child.column.counts(point)) == child.codes
        log_mass = _log_count(counts.clip(min=0), self._mean(family), self.shape)
        return np.where(possible, log_mass - child.codes * math.log(child.column.step), -math.inf)

    def residuals(self, family: FamilyData) -> np.ndarray:
        mean = self._mean(family)
        counts = family.child.column.counts(family.child.values)
        return ((counts - mean) / (self.shape + mean))[None]

    def _mean(self, family: FamilyData) -> np.ndarray:
        return _mean(self.log_mean(effects(family.parents, len(family.weights))))


def _mean(log_mean: np.ndarray) -> np.ndarray:
    return np.exp(log_mean.clip(-30, 30))


def _log_count(counts: np.ndarray, mean: np.ndarray, shape: float) -> np.ndarray:
    """The negative binomial's log-probability."""
    ways = -scipy.special.betaln(counts + 1, shape) - np.log(counts + shape)
    return ways - shape * np.log1p(mean / shape) - counts * np.log1p(shape / mean)


def _censored_moments(child: ColumnData, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance (N,) of each row's true noise, which on the end lies beyond this."""
    side = child.column.censored
    mean = side * math.sqrt(2 / math.pi) / scipy.special.erfcx(side * noise / math.sqrt(2))
    variance = (1 - mean * (mean - noise)).clip(0, 1)
    return np.where(child.codes, noise, mean), np.where(child.codes, 0, variance)


def _binary(block: FeatureBlock, y: np.ndarray, weights: np.ndarray) -> tuple[Slopes, float]:
    """A logistic regression by Newton's method, and its log-evidence over that of a constant."""
    ridge = Ridge(block, np.where(y, 1.0, -1.0))
    line, evidence = ridge.line, -math.inf
    for _ in range(MAX_STEPS):
        p = scipy.special.expit(ridge.fitted)
        ridge.step(weights * (y - p), weights * p * (1 - p))
        reached = (
            weights @ (y * ridge.fitted + scipy.special.log_expit(-ridge.fitted)) - ridge.occam
        )
        gain = reached - evidence
        if gain > 0:
            line, evidence = ridge.line, reached
        if gain < TOLERANCE:
            break
    return line, evidence - _constant(weights @ y, weights @ ~y)


def _constant(ones: float, zeros: float) -> float:
    """The log-evidence of a logistic regression that has only its intercept."""
    p = (ones + 0.01) / (ones + zeros + 0.02)
    occam = math.log1p(MAX_SCALE * (ones + zeros) * p * (1 - p)) / 2
    return ones * math.log(p) + zeros * math.log1p(-p) - occam


def _noise(y: np.ndarray, centre: np.ndarray, log_spread: np.ndarray) -> np.ndarray:
    return (y - centre) * np.exp(-log_spread.clip(*LOG_SPREADS))


def _log_t(squares: np.ndarray, freedom: float) -> np.ndarray:
    half = (freedom + 1) / 2
    constant = math.lgamma(half) - math.lgamma(freedom / 2) - math.log(math.pi * freedom) / 2
    return constant - half * np.log(1 + squares / freedom)
