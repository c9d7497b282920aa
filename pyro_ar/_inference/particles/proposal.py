"""Importance sampling proposals for hidden cells, which their own conditionals would serve badly.

All are defensive mixtures (Hesterberg, 1995): they fill in some cells and leave the others to the
model, so that they never make a value much rarer than the model has it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..._tensors import choose, take
from ..._variables import Noise, Schema
from ..moments import moment_columns, moment_start, slots, tally
from ..query import Query
from .metropolis import ScoredPoints, uniforms
from .student import StudentMixture

MAX_LABELS = 64  # the values of an ordered cell, past which too few particles would try each
# The shares of the exploring particles that follow the model alone, and that take half of their
# labels at random. The rest try one value each, and need the most since the values are many.
UNCHANGED = SCRAMBLED = 0.25
DEFENSIVE = 0.1  # the least share left to the model, so a poor fit raises a weight at most tenfold
EM_STEPS = 10  # for each share, which need not be precise


def label_states(schema: Schema) -> np.ndarray:
    """The number (D,) of values of each column that is treated as a label, and otherwise 0."""
    ordered = np.array([variable.ordered for variable in schema])
    return schema.states * (~ordered | (schema.states <= MAX_LABELS))


class Proposal(ABC):
    """A way to draw the hidden cells of R rows."""

    @abstractmethod
    def fill(self, x: Tensor, noise: Noise) -> Tensor:
        """Fill in some of the NaN cells of rows (P, R, D). The model then draws the others."""

    @abstractmethod
    def log_ratio(self, x: Tensor, own: Tensor) -> Tensor:
        """The log (P, R) of this density over the model's, which is ``own`` (P, R, D) by cell."""

    @abstractmethod
    def select(self, index: Tensor) -> "Proposal":
        """That of some of the rows."""


@dataclass(frozen=True)
class ExploringProposal(Proposal):
    """Tries every value of every hidden label, however rare, and random combinations of them."""

    schema: Schema
    labels: Tensor  # (R, D), the hidden ones

    @classmethod
    def of(cls, query: Query) -> Self:
        is_label = torch.as_tensor(label_states(query.schema) > 0, device=query.hidden.device)
        return cls(query.schema, query.hidden & is_label)

    def fill(self, x: Tensor, noise: Noise) -> Tensor:
        if not self.labels.any():
            return x
        schema = self.schema
        unchanged = int(UNCHANGED * len(x))
        plain, scrambled, single = x.tensor_split([unchanged, unchanged + int(SCRAMBLED * len(x))])

        at_random = (noise.uniform(scrambled) * x.new_tensor(schema.states)).floor()
        chosen = self.labels & (noise.uniform(scrambled) < 0.5)
        scrambled = (at_random + x.new_tensor(schema.first)).where(chosen, scrambled)

        owners = moment_columns(schema)
        values = np.arange(len(owners)) - moment_start(schema)[owners] + schema.first[owners]
        levels = (torch.arange(len(single), device=x.device)[:, None] + 0.5) / len(single)
        slot = choose(take(self.labels, owners).T.float(), levels.expand(-1, x.shape[1]))
        column = torch.as_tensor(owners, device=x.device)[slot].unsqueeze(-1)
        tried = single.scatter(-1, column, x.new_tensor(values)[slot].unsqueeze(-1))
        return torch.cat([plain, scrambled, tried.where(self.labels, single)])

    def log_ratio(self, x: Tensor, own: Tensor) -> Tensor:
        if not self.labels.any():
            return torch.zeros_like(own[..., 0])
        states = own.new_tensor(self.schema.states) * self.labels
        single = (-own).where(self.labels, -math.inf).logsumexp(-1) - states.sum(-1).log()
        scrambled = _log_mix(0.5, -states.log() - own).where(self.labels, 0).sum(-1)
        shares = own.new_tensor([UNCHANGED, SCRAMBLED, 1 - UNCHANGED - SCRAMBLED])
        parts = torch.stack([torch.zeros_like(single), scrambled, single], -1)
        return (parts + shares.log()).logsumexp(-1).where(self.labels.any(-1), 0)

    def select(self, index: Tensor) -> "ExploringProposal":
        return ExploringProposal(self.schema, self.labels[index])

    def unchanged(self, count: int) -> Tensor:
        """Which (count, R) of so many particles follow the model alone."""
        number = torch.arange(count, device=self.labels.device)[:, None]
        return (number < int(UNCHANGED * count)) | ~self.labels.any(-1)


@dataclass(frozen=True)
class LabelProposal(Proposal):
    """Takes each label from a table of its posterior probabilities, in a share of the draws."""

    schema: Schema
    share: Tensor  # (R, D)
    table: Tensor  # (R, M), laid out as moments are

    @classmethod
    def fit(cls, schema: Schema, points: ScoredPoints, weight: Tensor, labels: Tensor) -> Self:
        """Fit the cells ``labels`` (R, D) of points with normalised weights (P, R)."""
        assert points.terms is not None
        x = points.x
        moments = tally(schema, x, weight, torch.arange(x.shape[1], device=x.device), x[0])
        table = moments.where(take(labels, moment_columns(schema)), 0)
        weight = weight.unsqueeze(-1)
        log_ratio = _table_log_probs(schema, table, x, np.arange(len(schema))) - points.terms
        log_ratio = log_ratio.where(labels & (weight > 0), 0)

        share = _fit_share(log_ratio, weight).where(labels, 0)
        # Akaike's criterion: a table gains this much by chance on the points it was fitted to.
        by_chance = x.new_tensor(schema.states) * weight.square().sum(0)
        gain = (weight * _log_mix(share, log_ratio)).sum(0)
        return cls(schema, share.where(gain > by_chance, 0), table)

    def fill(self, x: Tensor, noise: Noise) -> Tensor:
        return self.fill_columns(x, np.arange(len(self.schema)), noise)

    def fill_columns(self, x: Tensor, columns: np.ndarray, noise: Noise) -> Tensor:
        """``fill`` some columns alone, by one search along the tables' running total."""
        share = take(self.share, columns)
        if not share.any():
            return x
        cells = take(x, columns)
        start = torch.as_tensor(moment_start(self.schema)[columns], device=x.device)
        end = torch.as_tensor(moment_start(self.schema)[columns + 1], device=x.device)
        total = torch.nn.functional.pad(self.table.cumsum(-1), (1, 0))
        level = total[:, start] + (total[:, end] - total[:, start]) * noise.uniform(cells)
        by_row = level.transpose(0, 1).flatten(1).contiguous()
        slot = torch.searchsorted(total, by_row, right=True) - 1
        slot = slot.view(len(total), len(x), -1).transpose(0, 1).clamp(start, end - 1)
        drawn = slot - start + torch.as_tensor(self.schema.first[columns], device=x.device)
        cells = drawn.to(x.dtype).where(noise.uniform(cells) < share, cells)
        return x.index_copy(-1, torch.as_tensor(columns, device=x.device), cells)

    def log_ratio(self, x: Tensor, own: Tensor) -> Tensor:
        return self.log_ratio_of_columns(x, own, np.arange(len(self.schema)))

    def log_ratio_of_columns(self, x: Tensor, own: Tensor, columns: np.ndarray) -> Tensor:
        """The part of ``log_ratio`` that some columns bring, whose ``own`` is (P, R, S)."""
        share = take(self.share, columns)
        if not share.any():
            return torch.zeros_like(own[..., 0])
        by_table = _table_log_probs(self.schema, self.table, x, columns)
        return _log_mix(share, by_table - own).where(share > 0, 0).sum(-1)

    def select(self, index: Tensor) -> "LabelProposal":
        return LabelProposal(self.schema, self.share[index], self.table[index])


@dataclass(frozen=True)
class FittedProposal(Proposal):
    """Tables for the labels, and one mixture for all the numbers together."""

    labels: LabelProposal
    numbers: StudentMixture
    columns: np.ndarray  # those of the numbers
    share: Tensor  # (R,), with which they come from the mixture. Point masses need the model

    @classmethod
    def fit(cls, schema: Schema, points: ScoredPoints, cells: Tensor) -> Self:
        """Fit some ``cells`` (R, D) of equally weighted points."""
        states = label_states(schema)
        weight = torch.full_like(points.log_prior, 1 / len(points.x))
        is_label = torch.as_tensor(states > 0, device=cells.device)
        labels = LabelProposal.fit(schema, points, weight, cells & is_label)
        columns = np.flatnonzero(states == 0)
        numbers = StudentMixture.fit(take(points.x, columns), take(cells, columns))
        assert points.terms is not None
        log_ratio = _mixture_over_model(numbers, columns, points.x, points.terms)
        return cls(labels, numbers, columns, _fit_share(log_ratio, weight).nan_to_num(0))

    def fill(self, x: Tensor, noise: Noise) -> Tensor:
        x = self.labels.fill(x, noise.branch(0))
        if not self.numbers.free.any():
            return x
        cells = take(x, self.columns)
        (coin,) = uniforms(x, 1, noise.branch(1))
        chosen = self.numbers.free & (coin < self.share).unsqueeze(-1)
        cells = self.numbers.draw(cells, noise.branch(2)).where(chosen, cells)
        return x.index_copy(-1, torch.as_tensor(self.columns, device=x.device), cells)

    def log_ratio(self, x: Tensor, own: Tensor) -> Tensor:
        of_labels = self.labels.log_ratio(x, own)
        if not self.numbers.free.any():
            return of_labels
        return of_labels + _log_mix(
            self.share, _mixture_over_model(self.numbers, self.columns, x, own)
        )

    def select(self, index: Tensor) -> "FittedProposal":
        numbers = self.numbers.select(index)
        return FittedProposal(self.labels.select(index), numbers, self.columns, self.share[index])


def _mixture_over_model(
    numbers: StudentMixture, columns: np.ndarray, x: Tensor, own: Tensor
) -> Tensor:
    return numbers.log_prob(take(x, columns)) - take(own, columns).where(numbers.free, 0).sum(-1)


def _fit_share(log_ratio: Tensor, weight: Tensor) -> Tensor:
    """By EM, the share (...) of a density in its mixture with the model, from points (P, ...)."""
    share = torch.full_like(log_ratio[0], 0.5)
    for _ in range(EM_STEPS):
        share = (weight * (share.logit() + log_ratio).sigmoid()).sum(0).clamp(max=1 - DEFENSIVE)
    return share


def _table_log_probs(schema: Schema, table: Tensor, x: Tensor, columns: np.ndarray) -> Tensor:
    return table.log().expand(len(x), -1, -1).gather(-1, slots(schema, take(x, columns), columns))


def _log_mix(share: Tensor | float, log_ratio: Tensor) -> Tensor:
    """log(1 - share + share * ratio)."""
    share = torch.as_tensor(share, dtype=log_ratio.dtype, device=log_ratio.device)
    return (-share).log1p().logaddexp(share.log() + log_ratio)
