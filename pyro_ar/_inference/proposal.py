"""Proposing hidden cells with the later evidence in view.

Each cell is steered in a share of the particles, and follows its own conditional in the others. A
cell with few values is steered by a table of them, and any other by ``Windows``.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._tensors import take
from .._variables import Noise, Schema
from .moments import moment_start, slots
from .query import Query
from .windows import Windows

MAX_TABULATED = 64  # values of an ordered variable


def tabulated(schema: Schema) -> np.ndarray:
    """The columns (D,) that are steered by tables."""
    ordered = np.array([variable.ordered for variable in schema])
    return (schema.states > 0) & (~ordered | (schema.states <= MAX_TABULATED))


@dataclass
class Proposal:
    """How to steer the hidden cells of a query's R rows."""

    share: Tensor  # (R, D), or (P, R, D); 0 for a cell that is never steered
    table: Tensor  # (R, M), laid out as moments are, and 0 outside the tabulated columns
    windows: Windows | None = None

    def select(self, index: Tensor) -> "Proposal":
        """That of some of the rows."""
        windows = self.windows and Windows(*(part[index] for part in self.windows))
        return Proposal(self.share[index], self.table[index], windows)

    def update(self, index: Tensor, other: "Proposal") -> None:
        """Replace that of some of the rows."""
        self.share[index] = other.share
        self.table[index] = other.table
        for part, new in zip(self.windows or (), other.windows or (), strict=True):
            part[index] = new

    def windowed_columns(self, schema: Schema) -> set[int]:
        """The columns in which windows steer any row."""
        steered = (self.share > 0).flatten(0, -2).any(0).numpy(force=True)
        return set(np.flatnonzero(steered & ~tabulated(schema)).tolist())

    def fill_tabulated(self, schema: Schema, x: Tensor, columns: np.ndarray, noise: Noise) -> None:
        """In some columns of ``x`` (P, R, D), fill in the unknown cells that tables steer."""
        columns = columns[tabulated(schema)[columns]]
        share = take(self.share, columns)
        if not share.any():
            return
        cells = take(x, columns)
        steered = (noise.uniform(cells) < share) & cells.isnan()
        first = torch.as_tensor(moment_start(schema)[columns], device=x.device)
        end = torch.as_tensor(moment_start(schema)[columns + 1], device=x.device)
        total = torch.nn.functional.pad(self.table.cumsum(-1), (1, 0))
        low = total[:, first]
        target = low + (total[:, end] - low) * noise.uniform(cells)  # (P, R, S)
        by_row = target.transpose(0, 1).flatten(1).contiguous()
        slot = torch.searchsorted(total, by_row, right=True) - 1
        slot = slot.view(len(total), len(x), -1).transpose(0, 1).clamp(first, end - 1)
        value = slot - first + torch.as_tensor(schema.first[columns], device=x.device)
        x[..., torch.as_tensor(columns, device=x.device)] = value.to(x.dtype).where(steered, cells)

    def fill_window(self, query: Query, x: Tensor, column: int, noise: Noise) -> Tensor:
        """Fill in one column of ``x`` (P, R, D) in the rows that steer it. Return its log-ratio."""
        assert self.windows is not None
        index = torch.nonzero(self.share[:, column])[:, 0]
        windows = Windows(*(part[index] for part in self.windows))
        share = self.share[index, column]
        value, own = windows.draw(query.select(index), x[:, index], column, share, noise)
        x[:, index, column] = value
        log_ratio = own.new_zeros(x.shape[:2])
        log_ratio[:, index] = own
        return log_ratio

    def table_log_probs(self, schema: Schema, x: Tensor, columns: np.ndarray) -> Tensor:
        """The tables' log-probabilities (P, R, S) of the values in some columns."""
        index = slots(schema, take(x, columns), columns)
        return self.table.log().expand(len(x), -1, -1).gather(-1, index)


def log_correction(share: Tensor, log_ratio: Tensor) -> Tensor:
    """The log of a cell's conditional over the proposal, from that of steering over it."""
    steered = (share.log() + log_ratio).where(share > 0, -math.inf)
    return -(-share).log1p().logaddexp(steered)
