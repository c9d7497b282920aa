"""A model's terms: how a module stores them, and what they add to a row's conditionals."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant
from ..._variables import Schema
from ..._variables.columnar import take_columns

NUMBER = -1  # in place of a label's code
LIMIT = 2.5  # deviations, beyond which a number counts as no larger, so that every term is bounded
MAX_LOG_RATIO = 2.5  # by which a column's terms together may change its deviation
WEIGHTS = 10  # of a term


class TermTable(NamedTuple):
    """What each of P terms adds to, and its factors a and b, as columns and codes."""

    target: np.ndarray  # (2, P)
    first: np.ndarray  # (2, P)
    second: np.ndarray  # (2, P)


NO_TERMS = TermTable(*np.zeros((3, 2, 0), np.int64))


class Terms(NamedTuple):
    """Varying coefficients (Hastie and Tibshirani, 1993), which count where both factors are shown.

    A factor is a standardised number or a label's indicator. With three quadratics in b, a term
    adds ``f(b) + a g(b)`` to a label's log-odds or a number's standardised mean, and ``h(b)`` to
    the log of that number's deviation. An interaction in one column's mean gives the other two
    columns just such conditionals.
    """

    table: TermTable
    weights: Tensor  # (10, P): f, g and h, then the least variance of the column without its terms

    @classmethod
    def blank(cls, table: TermTable, like: Tensor) -> "Terms":
        """With weights that are yet to be loaded."""
        return cls(table, like.new_zeros(WEIGHTS, table.target.shape[-1]))

    def buffers(self) -> dict[str, Tensor | None]:
        """What a module stores, which is nothing unless there is a term."""
        table = torch.as_tensor(np.stack(self.table), device=self.weights.device)
        stored = {"terms": table, "term_weights": self.weights}
        return {name: tensor if tensor.numel() else None for name, tensor in stored.items()}

    def only(self, which: np.ndarray) -> "Terms":
        """Some (P,) of the terms."""
        table = TermTable(*(part[:, which] for part in self.table))
        return Terms(table, take_columns(self.weights, np.flatnonzero(which)))

    def values(self, z: Tensor) -> Tensor:
        """What they add (..., P) to means or log-odds, in standardised rows (..., D)."""
        a, b = self._factor(z, self.table.first), self._factor(z, self.table.second)
        return self._quadratic(0, b) + a * self._quadratic(1, b)

    def active(self, shown: Tensor, rank: np.ndarray | None) -> Tensor:
        """Whether (..., P) both factors are ``shown`` (..., D), and earlier in any order."""
        target, first, second = (columns for columns, _ in self.table)
        active = take_columns(shown, first) & take_columns(shown, second)
        if rank is None:
            return active
        return active & constant(np.maximum(rank[first], rank[second]) < rank[target], shown)

    def moved(
        self, mean: Tensor, deviation: Tensor, slots: np.ndarray, z: Tensor, active: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Normal distributions (..., G), with each ``active`` term added in its one of the slots.

        Only the variance that all the other cells leave is rescaled. What hidden cells add stays.
        """
        size = mean.shape[-1]
        shift = _summed(self.values(z).where(active, 0), slots, size)
        log_ratios = self._quadratic(2, self._factor(z, self.table.second)).where(active, 0)
        log_ratio = _summed(log_ratios, slots, size).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        left = self.weights.new_zeros(size).scatter(0, constant(slots, z), self.weights[-1])
        share = (left / deviation.square()).clamp(max=1)
        return mean + shift, deviation * (1 - share + share * (2 * log_ratio).exp()).sqrt()

    def _factor(self, z: Tensor, names: np.ndarray) -> Tensor:
        return factors_in(z, names).clamp(-LIMIT, LIMIT)

    def _quadratic(self, which: int, b: Tensor) -> Tensor:
        intercept, slope, curvature = self.weights[3 * which : 3 * which + 3]
        return intercept + b * (slope + b * curvature)


def factors_in(z: Tensor, names: np.ndarray) -> Tensor:
    """Those (..., K) with some columns and codes (2, K) in standardised rows (..., D), or NaN."""
    columns, codes = names
    cells = take_columns(z, columns)
    indicators = 1 - (cells - constant(codes, z)).abs().clamp(max=1)
    return cells.where(constant(codes == NUMBER, z), indicators)


def stored_terms(state: Mapping[str, Tensor], schema: Schema) -> TermTable:
    """Check the table of the terms in a ``state_dict``, which need have none."""
    if (stored := state.get("terms")) is None:
        return NO_TERMS
    if stored.dim() != 3 or stored.shape[:2] != (3, 2):
        raise ValueError(f"terms must have the shape (3, 2, P), found {tuple(stored.shape)}")
    table = TermTable(*stored.numpy(force=True).astype(np.int64))
    for columns, codes in table:
        known = np.isin(columns, range(len(schema))).all()
        if not known or (codes >= np.where(schema.scaled, 0, schema.states)[columns]).any():
            raise ValueError("terms must name columns of the row, and codes of their labels")
    return table


def _summed(values: Tensor, slots: np.ndarray, size: int) -> Tensor:
    """From (..., P) to so many slots."""
    by_term = values.movedim(-1, 0)
    total = by_term.new_zeros(size, *by_term.shape[1:])
    return total.index_add(0, constant(slots, values), by_term).movedim(0, -1)
