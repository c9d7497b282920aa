"""What a method of inference must do, and how several share out the rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .._variables import Noise
from .query import Query


class Solution(ABC):
    """The posterior of a query's R rows over their ``solved`` cells, on which no other bears."""

    query: Query
    solved: Tensor  # (R, D), which include the essential cells
    log_evidence: Tensor  # (R,), differentiable
    particles = 0  # for each row, if this is an estimate
    ess: Tensor | float = math.inf
    evidence_variance: Tensor | float = 0.0  # of log_evidence

    @abstractmethod
    def moments(self, centre: Tensor) -> Tensor:
        """See ``tally``: (R, M), meaningful for the solved cells."""

    @abstractmethod
    def draw(self, count: int, index: Tensor, noise: Noise) -> Tensor:
        """Posterior draws (count, r, D) for some of the rows, meaningful in the solved cells."""

    @property
    @abstractmethod
    def size(self) -> int:
        """Roughly how many numbers it holds."""


class Solver(ABC):
    """A method of inference."""

    @abstractmethod
    def solutions(self, query: Query, noise: Noise) -> Iterator[Solution]:
        """Solve those of the rows that it can serve, each once, in chunks of bounded memory."""


def solve(query: Query, solvers: Sequence[Solver], noise: Noise) -> Iterator[Solution]:
    """Give each row to the first solver that can serve it."""
    served = query.known.new_zeros(query.batch_shape.numel())
    for solver in solvers:
        if not len(query):
            return
        for solution in solver.solutions(query, noise):
            if query.cells.regions:
                possible = solution.query.cells.possible()
                solution.log_evidence = solution.log_evidence.where(possible, -math.inf)
            served[solution.query.rows] = True
            yield solution
        left = ~served[query.rows]
        if not left.any():
            return
        if not left.all():
            query = query.select(torch.nonzero(left)[:, 0])
