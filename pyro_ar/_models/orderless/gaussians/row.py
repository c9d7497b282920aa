"""A Gaussian over some of a row's cells: its numbers, and indicators of some of its labels.

What the numbers add to a label's log-odds given the other labels is, by Bayes' rule, their
likelihood ratio. This is the general location model (Olkin and Tate, 1961).
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ...._tensors import constant, joined, take
from ...._variables import Units
from .factors import FactorGaussian
from .full import Belief, FullGaussian, Normals, updated
from .indicators import indicator_values

NO_INDICATORS = np.zeros((2, 0), np.int64)


class Beliefs(NamedTuple):
    """What some shown cells say about the others."""

    whole: Belief
    of_labels: Belief | None  # what the shown labels alone say, if there are indicators


@dataclass(frozen=True)
class RowGaussian:
    """Its methods take rows (..., D) in the user's units, and which cells (..., D) are shown."""

    gaussian: FullGaussian | FactorGaussian
    units: Units  # (D,)
    linked: np.ndarray  # (G,), the numeric columns, whose standardised values come first
    indicators: np.ndarray  # (2, J), the column and the code of each cell that follows them

    def normals(self, x: Tensor, shown: Tensor, rank: np.ndarray | None = None) -> Normals:
        """Each cell given the other shown ones, or given the earlier ones in an order."""
        z, shown = self._cells(x, shown)

        def given(gaussian: FullGaussian | FactorGaussian, cells: slice) -> Normals:
            if rank is None:
                return gaussian.given_others(z[..., cells], shown[..., cells])
            order = np.argsort(rank[self._columns[cells]], kind="stable")
            return gaussian.given_earlier(z[..., cells], shown[..., cells], order)

        if not self._has_labels:
            return given(self.gaussian, slice(None))
        found = given(self._whole, slice(None))
        prior = given(self._of_labels, self._labels).log_odds
        return found._replace(log_odds=cast(Tensor, found.log_odds) - cast(Tensor, prior))

    def reads(self, column: int) -> bool:
        return column in self._columns

    def beliefs(self, x: Tensor, shown: Tensor) -> Beliefs:
        """The start of a walk through the hidden cells."""
        z, shown = self._cells(x, shown)
        whole = self.gaussian.belief(z, shown)
        if not self._has_labels:
            return Beliefs(whole, None)
        labels = self._labels
        return Beliefs(whole, self._of_labels.belief(z[..., labels], shown[..., labels]))

    def also(self, beliefs: Beliefs, cell: Tensor, new: Tensor, column: int) -> Beliefs:
        """After one column's cells (...) are shown in the ``new`` rows (...) too."""
        whole, of_labels = beliefs
        for slot in np.flatnonzero(self._columns == column).tolist():
            if (label := slot - len(self.linked)) < 0:
                z = self.units.column(column).standardize(cell)
            else:
                assert of_labels is not None
                z = (cell == int(self.indicators[1, label])).to(cell.dtype)
                of_labels = updated(of_labels, self._of_labels.forecast(of_labels, label), z, new)
            whole = updated(whole, self.gaussian.forecast(whole, slot), z, new)
        return Beliefs(whole, of_labels)

    def normal(self, beliefs: Beliefs, column: int, like: Tensor) -> Normals:
        """One hidden number's (..., 1)."""
        slot = int(np.flatnonzero(self.linked == column)[0])
        mean, variance, _ = self.gaussian.forecast(beliefs.whole, slot)
        mean, deviation = mean.unsqueeze(-1), variance.sqrt().unsqueeze(-1)
        return Normals(mean, deviation, torch.zeros_like(deviation)).to(like)

    def log_odds(self, beliefs: Beliefs, own: np.ndarray, like: Tensor) -> Tensor:
        """Those (..., j) of the indicators, among the J, that belong to one hidden label."""
        assert beliefs.of_labels is not None
        posterior = beliefs.whole.log_odds(own + len(self.linked))
        return (posterior - beliefs.of_labels.log_odds(own)).to(like.dtype).to(like.device)

    def _cells(self, x: Tensor, shown: Tensor) -> tuple[Tensor, Tensor]:
        """The Gaussian's cells (..., G + J), which are finite, and which of them are shown."""
        x = x.where(shown, self.units.loc)
        z = self.units.columns(self.linked).standardize(take(x, self.linked))
        if self._has_labels:
            z = joined([z, indicator_values(x, self.indicators)])
        return z, take(shown, self._columns)

    @property
    def _columns(self) -> np.ndarray:
        return np.append(self.linked, self.indicators[0])

    @property
    def _has_labels(self) -> bool:
        return self.indicators.shape[-1] > 0

    @property
    def _labels(self) -> slice:
        return slice(len(self.linked), None)

    @property
    def _whole(self) -> FullGaussian:
        columns = self.indicators[0]
        siblings = constant(columns[:, None] == columns, self.gaussian.loc)
        return cast(FullGaussian, self.gaussian)._replace(siblings=siblings)

    @property
    def _of_labels(self) -> FullGaussian:
        loc, tril, siblings = self._whole
        return FullGaussian(loc[self._labels], tril[self._labels], siblings)
