"""A batch of evidence on one model."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._evidence import Cells
from .._models import joint
from .._models.chain import Chain, Factor, Swept
from .._tensors import take
from .._variables import Conditional, Noise, Schema, Uniforms
from .._variables.row import Conditionals


@dataclass(eq=False)
class Query:
    """R rows of evidence, each with its own model.

    A row's *constrained* cells are the known ones and those *restricted* to a range or a set. Only
    their ancestors, the *upstream* cells, must be summed over. A restricted cell that is not
    upstream brings its mass, and any other sums to 1.
    """

    chain: Chain
    batch_shape: torch.Size  # of all the rows that there were
    rows: Tensor  # (R,), the flat positions of these among them
    cells: Cells
    typical: Tensor  # (R, D)
    known: Tensor  # (R, D)
    restricted: Tensor  # (R, D)
    upstream: Tensor  # (R, D)

    @classmethod
    def of(cls, chain: Chain, cells: Cells, batch_shape: torch.Size) -> "Query":
        """Flatten evidence that broadcasts to ``batch_shape``."""
        cells = Cells(chain.settle(cells.known), cells.regions, cells.weights).flatten(batch_shape)
        known = ~cells.known.isnan()
        restricted = cells.restricted()
        return cls(
            chain=chain,
            batch_shape=batch_shape,
            rows=torch.arange(len(cells), device=known.device),
            cells=cells,
            typical=chain.typical.detach().expand(*batch_shape, -1).reshape(known.shape),
            known=known,
            restricted=restricted,
            upstream=chain.upstream(known | restricted),
        )

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, index: Tensor) -> "Query":
        """Some of the rows, by their indices here."""
        return Query(
            chain=self.chain,
            batch_shape=self.batch_shape,
            rows=self.rows[index],
            cells=self.cells.select(index),
            typical=self.typical[index],
            known=self.known[index],
            restricted=self.restricted[index],
            upstream=self.upstream[index],
        )

    @property
    def schema(self) -> Schema:
        return self.chain.schema

    @property
    def index(self) -> Tensor:
        """0 to R - 1."""
        return torch.arange(len(self), device=self.rows.device)

    @functools.cached_property
    def model(self) -> Chain:
        """The models (R,) of these rows."""
        return self.chain.select(self.batch_shape, self.rows)

    @functools.cached_property
    def essential(self) -> Tensor:
        """The cells (R, D) without whose values the evidence cannot be scored."""
        return self.known | self.upstream

    @functools.cached_property
    def hidden(self) -> Tensor:
        """The unknown ones among them."""
        return self.upstream & ~self.known

    @functools.cached_property
    def restricted_columns(self) -> set[int]:
        """The columns in which any row is restricted."""
        return {column for column in self.cells.regions if self.restricted[:, column].any()}

    def padded(self, kept: Tensor) -> Tensor:
        """The rows (R, D), with a harmless value in each cell that is not ``kept``."""
        return self.cells.known.where(kept, self.typical)

    def capacity(self, extra: int = 0) -> int:
        """How many completions fit in a chunk of work, if each takes ``extra`` numbers more."""
        shapes = self.chain.shapes()
        copied = sum(math.prod(event) for batch, event in shapes if math.prod(batch) > 1)
        return joint.rows_in_a_chunk(self.chain, copied + extra)

    def chunks(self, copies: int) -> tuple[Tensor, ...]:
        """Indices of rows, so that ``copies`` completions of each fit in a chunk."""
        return self.index.split(max(self.capacity() // copies, 1)) if len(self) else ()

    def score(self, x: Tensor, solved: Tensor) -> Tensor:
        """The ``terms`` (..., R, D) of completions (..., R, D)."""
        return self.terms(self.model.conditionals(x), x, solved)

    def terms(
        self,
        conditionals: Conditionals,
        x: Tensor,
        solved: Tensor,
        columns: np.ndarray | None = None,
    ) -> Tensor:
        """Each cell's share of the log-probability of the evidence and the ``solved`` cells.

        ``conditionals``, like the result, are those of ``columns``, by default all of them.
        """

        def own(cells: Tensor) -> Tensor:
            return cells if columns is None else take(cells, columns)

        terms = conditionals.log_prob(own(x)).where(own(solved), 0)
        if self.cells.weights is not None:
            weights = own(self.cells.weights)
            terms = weights * terms.where(weights > 0, 0)
        if not self.restricted_columns:
            return terms

        by_cell = list(terms.unbind(-1))
        for cell, column in enumerate(range(len(self.schema)) if columns is None else columns):
            if column not in self.restricted_columns:
                continue
            region = self.cells.regions[column]
            restricted = self.restricted[:, column]
            value = x[..., column]
            term = by_cell[cell]
            if region.values is not None and not self.schema.discrete[column]:
                term = conditionals[cell].log_mass_between(value, value)  # never a density
            term = term.where(region.contains(value), -math.inf)
            if not solved[restricted, column].all():
                term = term.where(solved[:, column], conditionals[cell].log_mass(region))
            by_cell[cell] = term.where(restricted, by_cell[cell])
        return torch.stack(by_cell, -1)

    def log_masses(self, conditionals: Conditionals, like: Tensor, columns: np.ndarray) -> Tensor:
        """The log-mass (..., R, S) of each hidden cell's range or set, in some ``columns``."""
        log_masses = torch.zeros_like(like)
        for cell, column in enumerate(columns.tolist()):
            if column in self.restricted_columns and self.hidden[:, column].any():
                own = conditionals[cell].log_mass(self.cells.regions[column])
                log_masses[..., cell] = own.where((self.restricted & self.hidden)[:, column], 0)
        return log_masses

    def pieces(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Cut some positions after each restricted column, whose cells must be drawn inside."""
        cuts = {int(self.schema.rank[column]) + 1 for column in self.restricted_columns}
        inner = sorted(cut for cut in cuts if start < cut < stop)
        return list(itertools.pairwise([start, *inner, stop]))

    def sweep_piece(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        """``Chain.sweep`` over one of the ``pieces``, for completions (P, R, D)."""
        swept = self.model.sweep(x, start, stop, uniforms)
        column = int(self.schema.order[stop - 1])
        if column in self.restricted_columns:
            conditional = swept.conditionals[stop - start - 1]
            inside = conditional.draw(uniforms.at(-1), self.cells.regions[column])
            redrawn = self.restricted[:, column] & x[..., column].isnan()
            swept.rows[..., column] = inside.where(redrawn, swept.rows[..., column])
        return swept

    def complete(self, x: Tensor, noise: Noise) -> Tensor:
        """Draw the NaN cells of rows (P, R, D) in order, each given the earlier cells alone."""
        uniforms = self.schema.uniforms(x, noise)
        if self.chain.factors and not self.restricted_columns:
            return self._complete_by_factor(x, uniforms)
        for start, stop in self.pieces(0, len(self.schema)):
            x = self.sweep_piece(x, start, stop, uniforms.at(slice(start, stop))).rows
        return x

    def factor_terms(self, x: Tensor, cells: Tensor) -> Tensor:
        """On a graph, the log-probabilities (P, R, D) of some ``cells`` (R, D), and otherwise 0."""
        terms = torch.zeros_like(x)
        for column, rows, conditional in self._factors(x, cells):
            own = x[:1] if self.known[rows, column].all() else x
            terms[:, rows, column] = conditional.log_prob(own[:, rows, column])
        return terms

    def _complete_by_factor(self, x: Tensor, uniforms: Uniforms) -> Tensor:
        x = x.clone()
        for column, rows, conditional in self._factors(x, x.isnan().any(0)):
            own = Uniforms(*(part[:, rows] for part in uniforms.at(int(self.schema.rank[column]))))
            cells = x[:, rows, column]
            x[:, rows, column] = conditional.draw(own).where(cells.isnan(), cells)
        return x

    def _factors(self, x: Tensor, cells: Tensor) -> Iterator[tuple[int, Tensor, Conditional]]:
        """In order, each column with some rows (r,) of its ``cells`` (R, D), and its conditionals.

        They are those (P, r) of completions (P, R, D), or (1, r) where the parents are known.
        """
        wanted = cells.any(0).tolist()
        for column in filter(wanted.__getitem__, self.schema.order.tolist()):
            factor = (self.model.factors or ())[column]
            settled = self.known[:, list(factor.parents)].all(-1)
            for chosen, own in ((settled, x[:1]), (~settled, x)):
                if len(rows := torch.nonzero(cells[:, column] & chosen)[:, 0]):
                    parents = [own[:, rows, parent] for parent in factor.parents]
                    yield column, rows, _selected(factor, rows).conditional(parents)


def _selected(factor: Factor, rows: Tensor) -> Factor:
    """That of some rows, from one that has a batch (R,) or none."""
    return factor.map(lambda tensor, dims: tensor[rows] if tensor.dim() > dims else tensor)
