"""Generalised linear models with an offset: their fit, and score tests of products (Rao, 1948)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy

LEVEL = 0.01  # the chance that plain noise passes a search, by Bonferroni's bound
MAX_NEWTON = 10
LARGEST_MOVE = 2.0  # of a linear predictor in one of Newton's steps, which overshoot from afar
LAST_MOVE = 0.1  # after which the next would be about its square
NO_RIDGE = 1e-9  # but for that which lets columns be collinear


class Link(NamedTuple):
    """A canonical link, under which a mean's slope is also its variance."""

    mean: Callable[[np.ndarray], np.ndarray]  # from the linear predictor
    slope: Callable[[np.ndarray], np.ndarray]  # from the mean
    dispersed: bool  # whether the variance has a further factor, which the residuals give
    ridge: float  # the information in a few rows


IDENTITY = Link(lambda eta: eta, np.ones_like, dispersed=True, ridge=3.0)
LOG = Link(np.exp, lambda mean: mean, dispersed=True, ridge=3.0)
LOGIT = Link(
    lambda eta: scipy.special.expit(eta), lambda mean: mean * (1 - mean), dispersed=False, ridge=0.3
)


class Regression(NamedTuple):
    """N responses, and their linear predictor so far."""

    link: Link
    y: np.ndarray  # (N,)
    offset: np.ndarray  # (N,)
    precision: np.ndarray  # (N,), at most 1

    @property
    def residuals(self) -> np.ndarray:
        return self.y - self.link.mean(self.offset)

    @property
    def information(self) -> np.ndarray:
        """Each row's (N,), about its linear predictor."""
        return self.precision * self.link.slope(self.link.mean(self.offset))

    def extended(self, design: np.ndarray) -> tuple["Regression", np.ndarray]:
        """With a design (N, K) fitted by Newton's method, and its coefficients (K,)."""
        ridge = self.link.ridge * self.precision.mean()
        coefficients = np.zeros(design.shape[1])
        current = self
        for _ in range(MAX_NEWTON):
            pull = design.T @ (self.precision * current.residuals) - ridge * coefficients
            step = _solve(design, current.information, pull, ridge)
            move = 0 if self.link is IDENTITY else np.abs(design @ step).max()
            coefficients += step * LARGEST_MOVE / max(move, LARGEST_MOVE)
            current = self._replace(offset=self.offset + design @ coefficients)
            if move < LAST_MOVE:
                break
        return current, coefficients

    def clearest(
        self,
        left: np.ndarray,
        right: np.ndarray,
        candidates: np.ndarray,
        nuisance: np.ndarray,
        design_effect: float,
    ) -> tuple[int, int] | None:
        """The most significant product of two centred columns, if any is significant.

        Args:
            left: (N, K).
            right: (N, L).
            candidates: (K, L), the products to try.
            nuisance: (N, J), columns whose effects are not in question.
            design_effect: How many rows are worth an independent one.
        """
        if not candidates.any():
            return None
        information = self.information
        working = self.precision * self.residuals / information.clip(min=1e-12)
        scores = information * (working - least_squares(nuisance, working, information))
        dispersion = scores @ scores / information.sum() if self.link.dispersed else 1

        def chi_square(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            """The sandwich's variance fails with few events, and the model's with uneven noise."""
            sandwich = (a**2).T @ (b**2 * scores[:, None] ** 2)
            modelled = (a**2).T @ (b**2 * information[:, None]) * dispersion
            total = a.T @ (b * scores[:, None])
            return total**2 / np.maximum(sandwich, modelled).clip(min=1e-300)

        # What the nuisance explains of a product adds to its variance, so only the best is exact.
        screened = np.where(candidates, chi_square(left, right), -1)
        first, second = divmod(int(screened.argmax()), screened.shape[1])
        product = left[:, first] * right[:, second]
        product -= least_squares(nuisance, product, information)
        statistic = chi_square(product[:, None], np.ones_like(product)[:, None]).item()
        threshold = design_effect * scipy.special.chdtri(1, LEVEL / candidates.sum())
        return (first, second) if statistic > threshold else None


def least_squares(design: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fitted values (N,) of a design (N, K)."""
    return design @ _solve(design, weights, design.T @ (weights * y), NO_RIDGE * len(y))


def _solve(design: np.ndarray, weights: np.ndarray, pull: np.ndarray, ridge: float) -> np.ndarray:
    gram = design.T @ (design * weights[:, None])
    return np.linalg.solve(gram + ridge * np.eye(len(gram)), pull)
