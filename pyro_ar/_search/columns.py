"""Encodings of a column for the search: indicators for labels, and splines for numbers.

Arrays here keep the rows last, so that the features of one column lie together in memory.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from .._variables.scales import frequent_value, is_outlier

FEW_VALUES = 8  # numbers with no more distinct values are read as labels
MAX_LEVELS = 64  # the rarest labels beyond these share one level
POINT_MASS = 0.2  # the share of numbers on one value, from which it has a probability of its own
KNOTS = 11  # of a spline: enough for a few bends, and cheap in a Gram matrix
JITTER = 0.01  # the least noise added to a number, in interquartile ranges: exact laws need it
EXTREME = 1e3  # typical deviations; a line through values beyond that would drown the rest
WARP_GAIN = 0.1  # the nats a row by which a warp must make a column more Gaussian


@dataclass(frozen=True)
class Warp:
    """The scale ``asinh((z - centre) / width)``, standardised.

    It spans the logarithm, a scale that pulls in both tails and, when wide, the plain scale.
    """

    centre: float = 0.0
    width: float = 1e3 * EXTREME
    mean: float = 0.0
    deviation: float = 1.0

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return (np.arcsinh((z - self.centre) / self.width) - self.mean) / self.deviation

    def invert(self, y: np.ndarray) -> np.ndarray:
        return self.centre + self.width * np.sinh(self.mean + self.deviation * y)

    def log_slope(self, z: np.ndarray) -> np.ndarray:
        return -np.log(np.hypot(z - self.centre, self.width) * self.deviation)

    def fitted(self, z: np.ndarray) -> "Warp":
        warped = Warp(self.centre, self.width)(z)
        return Warp(self.centre, self.width, warped.mean(), warped.std())


class Encoding(ABC):
    """A column's role as a parent, through ``features``, and as a child, through ``codes``.

    Attributes:
        values: The column (N,) without its units, and with NaN for a hole.
        jitter: Noise (N,) that it gets as a child, so that a density cannot pile up on ties.
        step: The width of that noise, which fills the gaps between counts or rounded numbers.
        lowest: The value that counts as 0, if all the others lie whole steps above it.
        point_mass: A value on which many of a number's cells lie, if there is one.
        levels: How many codes it has as a child. A number has none, or 0 and 1 for on and off its
            point mass.
        warps: The scales on which a number's density may be fitted, apart from any point mass.
        censored: -1 or 1 if a point mass is its lowest or its highest value, and otherwise 0.
        tabular: Whether the codes say all there is, so that it can index a table as a parent.
        groups: The group (F,) of each feature. A regression shrinks each group as one.
        variances: The prior variance (F,) of each feature's slope, relative to its group.
        main: How many of the first features also act together with other parents.
    """

    values: np.ndarray
    jitter: np.ndarray
    step: float = 0.0
    lowest: float | None = None
    point_mass: float | None = None
    levels: int
    warps: tuple[Warp, ...] = ()
    censored: int = 0
    tabular: bool
    groups: np.ndarray
    variances: np.ndarray
    main: int

    @property
    def holes(self) -> np.ndarray:
        return np.isnan(self.values)

    def counts(self, values: np.ndarray | float) -> np.ndarray:
        """How many whole steps some values lie above ``lowest``."""
        assert self.lowest is not None
        return np.round((np.asarray(values) - self.lowest) / self.step)

    @abstractmethod
    def features(self, values: np.ndarray) -> np.ndarray:
        """Regression inputs (F, N), each of about zero mean and unit variance."""

    @abstractmethod
    def codes(self, values: np.ndarray) -> np.ndarray:
        """The level (N,) of each value."""


class LabelEncoding(Encoding):
    """Unordered values, numbered from the most frequent."""

    tabular = True

    def __init__(self, raw: np.ndarray) -> None:
        if np.isnan(raw).all():  # an empty column says as little as a constant one
            raw = np.zeros(len(raw))
        known = ~np.isnan(raw)
        _, first, index, counts = np.unique(
            raw[known], return_index=True, return_inverse=True, return_counts=True
        )
        rank = np.lexsort((first, -counts)).argsort().clip(max=MAX_LEVELS - 1)
        self.values = np.full(len(raw), np.nan)
        self.values[known] = rank[index]
        self.jitter = np.zeros(len(raw))
        self.shares = np.bincount(rank, counts)[1:, None] / counts.sum()
        self.levels = len(self.shares) + 1
        self.groups = np.zeros(self.levels - 1, int)
        self.variances = (self.shares * (1 - self.shares))[:, 0]
        self.main = min(self.levels - 1, 4)

    def features(self, values: np.ndarray) -> np.ndarray:
        indicators = values == np.arange(1, self.levels)[:, None]
        return (indicators - self.shares) / np.sqrt(self.variances[:, None])

    def codes(self, values: np.ndarray) -> np.ndarray:
        return values.astype(int)


class NumberEncoding(Encoding):
    """Ordered values. The features are a line, then ever more wiggly natural cubic splines."""

    tabular = False
    main = 2

    def __init__(self, raw: np.ndarray, scored: np.ndarray, rng: np.random.Generator) -> None:
        seen = ~np.isnan(raw)
        low, middle, high = np.quantile(np.unique(raw[seen]), [0.25, 0.5, 0.75])
        self.values = (raw - middle) / (high - low)
        known = self.values[seen]
        self.step = max(np.diff(np.unique(known)).min(), JITTER)
        steps = (known - known.min()) / self.step
        self.lowest = known.min() if np.allclose(steps, steps.round(), atol=0.01) else None
        self.jitter = seen * self.step * rng.uniform(-0.5, 0.5, len(raw))
        self.point_mass = frequent_value(torch.from_numpy(self.values[seen & scored]), POINT_MASS)
        self.levels = 0 if self.point_mass is None else 2
        smooth = seen & (self.values != self.point_mass)
        self.censored = int(self.point_mass == known.max()) - int(self.point_mass == known.min())
        self.warps = _warps(self.values[smooth], self.jitter[smooth])
        self._fit_features(known)

    def features(self, values: np.ndarray) -> np.ndarray:
        return self.rotation @ self._terms(values)

    def codes(self, values: np.ndarray) -> np.ndarray:
        return (values != self.point_mass).astype(int)

    def _terms(self, values: np.ndarray) -> np.ndarray:
        """A constant, the line on each scale, any point mass's indicator, and the cubics."""
        lines = [warp(values) for warp in self.warps]
        point_masses = [] if self.point_mass is None else [values == self.point_mass]
        distance = np.abs(lines[-1] - self.knots[:, None])
        return np.vstack(
            [np.ones(len(values)), *lines, *point_masses, distance * distance * distance]
        )

    def _fit_features(self, known: np.ndarray) -> None:
        """Make the splines uncorrelated and sort them by roughness (Demmler and Reinsch 1975)."""
        line = self.warps[-1](np.unique(known))
        steps = np.linspace(0, 1, KNOTS)
        ends = np.quantile(line, [0.002, 0.998])
        self.knots = (np.quantile(line, 0.002 + 0.996 * steps) + np.interp(steps, [0, 1], ends)) / 2
        terms = self._terms(known)
        plain = len(terms) - KNOTS

        # Mixes of the cubics that run straight beyond the knots, each with unit roughness.
        natural = np.linalg.svd(np.vander(self.knots, 2))[0][:, 2:]
        roughness = natural.T @ np.abs(self.knots - self.knots[:, None]) ** 3 @ natural
        curves = np.linalg.solve(np.linalg.cholesky(roughness), natural.T)
        curves = np.pad(curves, [(0, 0), (plain, 0)])
        basis = np.vstack([np.eye(plain, len(terms)), curves])

        def without(mixes: np.ndarray, others: np.ndarray) -> np.ndarray:
            """Mixes of the terms, less what the other mixes explain of them."""
            slopes = np.linalg.lstsq((others @ terms).T, (mixes @ terms).T, rcond=None)[0]
            return mixes - slopes.T @ others

        curves = without(curves, basis[[0, len(self.warps)]])
        axes, sizes, _ = np.linalg.svd(curves @ terms, full_matrices=False)
        kept = sizes > 1e-6 * sizes[0]
        curves = axes.T[kept] @ curves
        lines = without(basis[1:plain], basis[:1])
        first = lines[len(self.warps) - 1]  # on the scale of the knots
        extra = np.delete(lines, len(self.warps) - 1, 0)  # any other scale's, and any point mass's
        rotation = np.vstack([first, curves[:1], extra, curves[1:]])
        self.rotation = rotation / (rotation @ terms).std(1, keepdims=True)
        variances = (sizes[kept] / sizes[0]) ** 2
        self.variances = np.concatenate([np.ones(2 + len(extra)), variances[1:]])
        self.groups = np.array([0, 1, *range(2, 2 + len(extra)), *[1] * (len(curves) - 1)])


def encode(
    raw: np.ndarray, scored: np.ndarray, ordered: bool, rng: np.random.Generator
) -> Encoding:
    """The encoding of a column (N,) that is a child in the ``scored`` rows (N,)."""
    if ordered and len(np.unique(raw[~np.isnan(raw)])) > FEW_VALUES:
        return NumberEncoding(raw, scored, rng)
    return LabelEncoding(raw)


def _warps(values: np.ndarray, jitter: np.ndarray) -> tuple[Warp, ...]:
    """The plain scale, unless it has outliers, then the most Gaussian one, if that differs."""
    known = values + jitter
    plain = Warp().fitted(known)
    sample = np.quantile(known, np.linspace(0, 1, min(len(known), 500)))
    centres = np.quantile(known, [0, 0.1, 0.5, 0.9, 1])
    options = [Warp(centre, width) for centre in centres for width in (0.01, 0.1, 0.3, 1)]

    def fit(warp: Warp) -> float:
        return warp.fitted(sample).log_slope(sample).mean()

    best = max(options, key=fit)
    if is_outlier(torch.from_numpy(values), EXTREME).any():
        return (best.fitted(known),)
    return (plain, best.fitted(known)) if fit(best) > fit(plain) + WARP_GAIN else (plain,)
