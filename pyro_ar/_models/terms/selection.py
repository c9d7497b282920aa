"""Forward selection of the terms of one label, or of one number.

A number's spread is a log-linear regression of its absolute residuals, after Glejser (1969) and
Harvey (1976).
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .glm import IDENTITY, LOG, LOGIT, Regression, least_squares
from .table import LIMIT, NUMBER

MAX_TERMS = 4  # of one response: what is richer than that, a network learns well
MAX_FACTORS = 24  # of one regression, whose cost is their square
LEAST_ROWS = 20  # for each of those
ROWS_PER_TERM = 9 * LEAST_ROWS  # and so for each of its coefficients


class Selected(NamedTuple):
    first: np.ndarray  # (2,), the column and the code of the factor a
    second: np.ndarray  # and of b
    quadratics: np.ndarray  # (3, 3), as in ``Terms``


class Fit(NamedTuple):
    """A response with its terms so far."""

    mean: Regression
    deviation: np.ndarray | None = None  # (N,), by which a number's residuals are divided
    log_ratio: np.ndarray | float = 0.0  # (N,), of their spread to that

    @property
    def spread(self) -> Regression:
        assert self.deviation is not None
        sizes = _capped(np.abs(self.mean.residuals) / self.deviation) / np.exp(self.log_ratio)
        return Regression(LOG, sizes, np.zeros_like(sizes), self.mean.precision)

    @property
    def loss(self) -> float:
        """Up to a constant factor, by which fits with as many terms are compared."""
        if self.deviation is None:
            return self.mean.precision @ self.mean.residuals**2
        return self.mean.precision @ (self.log_ratio + self.spread.y)

    def extended(self, a: np.ndarray | None, b: np.ndarray) -> tuple["Fit", np.ndarray]:
        """With a term in the factors (N,), and its quadratics. Without ``a`` the mean stays."""
        powers = np.column_stack([np.ones_like(b), b, b * b])
        powers[np.isnan(b if a is None else a + b)] = 0
        quadratics = np.zeros((3, 3))
        fit = self
        if a is not None:
            design = np.hstack([powers, powers * np.nan_to_num(a)[:, None]])
            mean, quadratics.flat[:6] = self.mean.extended(design)
            fit = fit._replace(mean=mean)
        if self.deviation is not None:
            spread, quadratics[2] = fit.spread.extended(powers)
            fit = fit._replace(log_ratio=self.log_ratio + spread.offset)
        return fit, quadratics


class Factors(NamedTuple):
    """K standardised numbers and indicators of labels, in N rows."""

    values: np.ndarray  # (N, K), with NaN in the holes
    names: np.ndarray  # (2, K), their columns and codes
    design_effect: float

    def best_for(self, y: np.ndarray, rows: np.ndarray) -> "Factors":
        """In some rows, those that correlate most with the responses (n,) there."""
        own = self.values[rows]
        centred = _centred(own)
        squares = np.einsum("nk,nk->k", centred, centred)
        strength = (y @ centred) ** 2 / squares.clip(min=1e-9)
        count = min(MAX_FACTORS, len(y) // LEAST_ROWS, int((squares > 1e-9).sum()))
        best = np.sort(np.argsort(-strength, kind="stable")[:count])
        return self._replace(values=own[:, best], names=self.names[:, best])

    @property
    def main_effects(self) -> np.ndarray:
        """A design (N, 1 + K)."""
        return np.column_stack([np.ones(len(self.values)), _centred(self.values)])


def of_label(chosen: np.ndarray, factors: Factors) -> Iterator[Selected]:
    """The terms of the log-odds of some 0s and 1s (N,)."""
    ones = np.ones_like(chosen)
    # Least squares points the same way as logistic regression (Brillinger, 1983), and is quick.
    line = least_squares(factors.main_effects, chosen - chosen.mean(), ones) / chosen.var()
    constant = Regression(LOGIT, chosen, ones * np.log(chosen.mean() / (1 - chosen.mean())), ones)
    return _selected(Fit(constant.extended(np.column_stack([ones, line]))[0]), factors)


def of_number(y: np.ndarray, deviation: np.ndarray | None, factors: Factors) -> Iterator[Selected]:
    """The terms of numbers (N,), and of their spread if they have a ``deviation`` (N,) so far."""
    precision = np.ones_like(y) if deviation is None else (deviation.min() / deviation) ** 2
    mean = Regression(IDENTITY, y, least_squares(factors.main_effects, y, precision), precision)
    if deviation is None:
        return _selected(Fit(mean), factors)
    size = np.average(_capped(np.abs(mean.residuals) / deviation), weights=precision)
    return _selected(Fit(mean, size * deviation), factors) if size else iter(())


def _selected(fit: Fit, factors: Factors) -> Iterator[Selected]:
    """A significant product brings a term, and so does a factor on which the spread depends."""
    values = factors.values.clip(-LIMIT, LIMIT)
    centred = _centred(values)
    main_effects = factors.main_effects
    ones = main_effects[:, :1]
    columns, codes = factors.names
    pairs = np.triu((columns[:, None] != columns) | (codes == NUMBER))  # a number has a square
    singles = np.full((len(columns), 1), fit.deviation is not None)
    for _ in range(np.clip(len(values) // ROWS_PER_TERM, 1, MAX_TERMS)):
        if pair := fit.mean.clearest(centred, centred, pairs, main_effects, factors.design_effect):
            pairs[pair] = False
            ways = {(a, b): fit.extended(values[:, a], values[:, b]) for a, b in (pair, pair[::-1])}
        elif singles.any() and (
            single := fit.spread.clearest(centred, ones, singles, ones, factors.design_effect)
        ):
            b, _ = single
            ways = {(b, b): fit.extended(None, values[:, b])}
        else:
            return
        (a, b), (fit, quadratics) = min(ways.items(), key=lambda way: way[1][0].loss)
        singles[b] = False
        yield Selected(factors.names[:, a], factors.names[:, b], quadratics)


def _centred(values: np.ndarray) -> np.ndarray:
    """Columns (N, K) less their means, with 0 in the holes."""
    known = ~np.isnan(values)
    filled = np.where(known, values, 0)
    return (filled - filled.sum(0) / known.sum(0).clip(min=1)) * known


def _capped(sizes: np.ndarray) -> np.ndarray:
    """So that a few far cells do not decide a spread."""
    place = int(0.99 * len(sizes))
    return sizes.clip(max=np.partition(sizes, place)[place])
