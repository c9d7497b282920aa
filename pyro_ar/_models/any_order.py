"""What a solver may ask of a model that predicts any hidden cell from any shown ones."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._tensors import constant
from .._variables import Conditional, Region, Uniforms
from .chain import Chain

# Of one column, from copies (P, n, D) of some rows (n,), whose unknown cells are NaN.
Predictor = Callable[[Tensor, int, Tensor], Conditional]
# One column's cells (P, n), from all the rows (P, N, D), some of them (n,), and their conditionals.
Drawer = Callable[[Tensor, int, Tensor, Conditional], Tensor]


class AnyOrderChain(Chain):
    """A chain in which each row takes the known cells of ``evidence`` (..., D) first."""

    evidence: Tensor | None

    @abstractmethod
    def predict(self, x: Tensor, shown: Tensor, column: int) -> Conditional:
        """A hidden column's distribution (...) given the ``shown`` cells of rows (..., D)."""

    @abstractmethod
    def predictions(self, x: Tensor) -> Callable[[int, Tensor], Conditional]:
        """``predict`` for a column and ascending rows (n,) of many (N, D), in which it is NaN.

        Each is shown its known cells, which are read only once.
        """

    @abstractmethod
    def complete_by(self, x: Tensor, draw: Drawer, members: Tensor) -> Tensor:
        """Fill in copies (P, N, D) of some rows, which have the same holes, column by column.

        Where a conditional is the mean of several, ``members`` (P, N, D), in [0, 1), picks one.
        """

    @abstractmethod
    def rounded(self) -> Self:
        """A faster copy, whose rounding error is lost in the noise of a draw or a gradient."""

    @property
    def column_width(self) -> int:
        """How many numbers a row needs at once while its columns are predicted one by one."""
        return self.width

    def given_earlier(self, x: Tensor) -> Tensor:
        """Each known cell's log-probability (N, D) given the known ones before it; 0 for a hole."""
        rank = constant(self.schema.rank, x)
        holed = x.isnan().any(-1)
        terms = torch.zeros_like(x)
        terms[~holed] = self.log_conditionals(x[~holed])
        terms[holed] = self._terms(x[holed], rank < rank[:, None])
        return terms

    def given_others(self, x: Tensor) -> Tensor:
        """The same, given all the row's other known cells."""
        return self._terms(x, ~torch.eye(x.shape[-1], dtype=torch.bool, device=x.device))

    def given(self, evidence: Tensor) -> Self:
        """A copy with this evidence."""
        new = copy.copy(self)
        new.evidence = evidence
        return new

    def settle(self, known: Tensor) -> Tensor:
        return known if self.evidence is None else self.evidence.where(known.isnan(), known)

    def _terms(self, x: Tensor, visible: Tensor) -> Tensor:
        """Each known cell's log-probability (N, D), given its row of ``visible`` (D, D)."""
        terms = torch.zeros_like(x)
        for column, known in enumerate(~x.isnan().T):
            if known.any():
                rows = x[known]
                predicted = self.predict(rows, ~rows.isnan() & visible[column], column)
                terms[known, column] = predicted.log_prob(rows[:, column])
        return terms


class WeightedRows(NamedTuple):
    """P copies of N rows, in which the same cells are still unknown."""

    x: Tensor  # (P, N, D)
    log_weights: Tensor  # (P, N), the masses of the ranges and sets that were drawn within
    log_probs: Tensor  # (P, N), of those draws, before they were restricted

    @classmethod
    def copies(cls, x: Tensor, count: int) -> "WeightedRows":
        """Of rows (N, D), with equal weights."""
        zeros = x.new_zeros(count, len(x))
        return cls(x.expand(count, -1, -1), zeros, zeros)

    def repeated(self, count: int) -> "WeightedRows":
        """At least ``count`` copies, with as many of each of these."""
        times = -(-count // len(self.x))
        return WeightedRows._make(own.repeat_interleave(times, 0) for own in self)

    def within(
        self, regions: Mapping[int, Region], predict: Predictor, uniforms: Uniforms
    ) -> "WeightedRows":
        """Draw each restricted cell within its region, and weigh by the region's mass.

        This is the progressive sampling of Yang et al. (2019). Columns take the order of
        ``regions``, and ``uniforms`` are (P, N, D).
        """
        x = self.x.clone()
        log_weights = self.log_weights.clone()
        log_probs = self.log_probs.clone()
        for column, region in regions.items():
            region = region.flatten(x.shape[1:2])
            cell = x[..., column]
            log_weights += (cell.isnan() | region.contains(cell)).to(x.dtype).log()
            rows = (cell[0].isnan() & region.restricts()).nonzero()[:, 0]
            if not len(rows):
                continue
            own = region.select(rows)
            conditional = predict(x[:, rows], column, rows)
            drawn = conditional.draw(Uniforms(*(u[:, rows, column] for u in uniforms)), own)
            x[:, rows, column] = drawn
            log_weights[:, rows] += conditional.log_mass(own)
            log_probs[:, rows] += conditional.log_prob(drawn)
        return WeightedRows(x, log_weights, log_probs)
