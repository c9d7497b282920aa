"""The rows that a search scores, with a guess in each hole."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .columns import Column


@dataclass(frozen=True)
class Cells:
    """Values (N,) of one column, and the forms in which the local models read them."""

    column: Column
    values: np.ndarray
    blur: np.ndarray

    @property
    def blurred(self) -> np.ndarray:
        return self.values + self.blur

    @cached_property
    def features(self) -> np.ndarray:
        return self.column.features(self.values)

    @cached_property
    def codes(self) -> np.ndarray:
        return self.column.codes(self.values)

    def __getitem__(self, rows: np.ndarray) -> "Cells":
        return Cells(self.column, self.values[rows], self.blur[rows])


@dataclass(frozen=True)
class Family:
    """A child and its parents in the same N rows, and how often (N,) each row counts."""

    child: Cells
    parents: Sequence[Cells]
    weights: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Family":
        parents = [parent[rows] for parent in self.parents]
        return Family(self.child[rows], parents, self.weights[rows])


@dataclass(frozen=True)
class Rows:
    """Complete cells for each of D columns, and the weight (D, N) of each cell as a child."""

    cells: Sequence[Cells]
    weights: np.ndarray

    def family(self, child: int, parents: Sequence[int]) -> Family:
        return Family(self.cells[child], [self.cells[p] for p in parents], self.weights[child])
