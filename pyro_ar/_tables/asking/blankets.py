"""One cell of a Bayesian network given the rest of its row, from its Markov blanket alone.

Where the blanket is known, the cell's distribution is its own conditional times the likelihood of
its children, which takes one sum over one dimension. Where it has holes, a solver is needed, but
only for the few nodes that those holes link to the cell.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..._chunks import chunk_size
from ..._networks.chain import NetworkChain
from ..._networks.node import FixedNode, NodeFamily
from ..._variables import Conditional, Schema, Uniforms
from ..._variables.quantised.nearest import drawable

DRAWS = 24  # from the cell's own conditional, which put bins where that has its mass
# Bins also narrow towards the true cell, where a tight child puts a peak: in units of its spread.
OFFSETS = 2 ** torch.linspace(2, -12, 22, dtype=torch.float64, device="cpu")


class Blanket(NamedTuple):
    """What bears on one column in rows (N, D), whose own cells are left out."""

    chain: NetworkChain
    x: Tensor
    column: int
    factors: Tensor  # (N, D), the nodes whose conditionals matter
    unknown: Tensor  # (N, D), the cell itself and the holes that must be summed out with it

    @classmethod
    def of(cls, chain: NetworkChain, x: Tensor, column: int) -> Self:
        families = torch.eye(len(chain.nodes), device=x.device, dtype=x.dtype)
        for child, node in enumerate(chain.nodes):
            families[child, list(node.parents)] = 1
        own = torch.arange(len(chain.nodes), device=x.device) == column
        stated = ~x.isnan() | own
        essential = stated | chain.upstream(stated)  # any other hole sums to 1
        unknown = own.expand(x.shape)
        while True:
            factors = (unknown.to(x) @ families.T > 0) & essential
            reached = (factors.to(x) @ families > 0) & (x.isnan() | own)
            if torch.equal(reached, unknown):
                return cls(chain, x, column, factors, unknown)
            unknown = reached

    @property
    def is_known(self) -> Tensor:
        """The rows (N,) in which no hole bears on the cell."""
        return self.unknown.sum(-1) == 1

    def select(self, rows: Tensor) -> Self:
        return self._replace(x=self.x[rows], factors=self.factors[rows], unknown=self.unknown[rows])

    def log_prob(self) -> Tensor:
        """That (N,) of each row's own cell, if its blanket is known."""
        cell = self.x[:, self.column]
        own = self._conditional(self.column, cell).log_prob(cell)
        total = [rows._log_masses()[1].logsumexp(0) for rows in self._chunks()]
        return own + self._log_likelihood(cell) - torch.cat(total)

    def masses(self, points: Tensor) -> Tensor:
        """If the blankets are known, a number's CDF at points (P, N), or those labels' masses."""
        results = []
        chunks = self._chunks()
        for rows, own in zip(chunks, points.split([len(c.x) for c in chunks], -1), strict=True):
            ends, log_masses = rows._log_masses(own)
            counted = ends <= own[:, None] if self._is_number else ends == own[:, None]
            results.append((log_masses.softmax(0).nan_to_num() * counted).sum(1))
        return torch.cat(results, -1)

    def subnetwork(self) -> tuple[NetworkChain, Tensor, int]:
        """The nodes that matter in any row, their cells (N, K), and the column's place in them."""
        nodes = self.chain.nodes
        scored = self.factors.any(0).nonzero()[:, 0].tolist()
        kept = sorted({*scored, *(parent for k in scored for parent in nodes[k].parents)})
        x = self._padded().masked_fill(self.unknown, math.nan)
        barren = self.x.isnan() & ~self.chain.upstream(~self.x.isnan() | self.unknown)
        parts = []
        for k in kept:
            variable, parents, parent_variables = nodes[k].family
            if k in scored:
                family = NodeFamily(variable, tuple(map(kept.index, parents)), parent_variables)
                parts.append(dataclasses.replace(nodes[k], family=family))
                x[barren[:, k], k] = math.nan
            else:
                parts.append(FixedNode(NodeFamily(variable), x[:, k]))
        variables = [self.chain.schema.variables[k] for k in kept]
        schema = Schema.of(variables, np.argsort(self.chain.schema.rank[kept]).tolist())
        chain = NetworkChain(schema, tuple(parts), self.chain.loc[kept])
        return chain, x[:, kept], kept.index(self.column)

    @property
    def _is_number(self) -> bool:
        return self.chain.schema.variables[self.column].scaled

    def _chunks(self) -> list[Self]:
        states = self.chain.schema.variables[self.column].states or 0
        bins = 2 * (DRAWS + len(OFFSETS)) if self._is_number else states
        size = chunk_size(bins * max(variable.outputs for variable in self.chain.schema))
        return [self.select(rows) for rows in torch.arange(len(self.x), device="cpu").split(size)]

    def _log_masses(self, points: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The closed ends (B, N) of some bins, or the labels, and their unnormalised log-masses."""
        variable = self.chain.schema.variables[self.column]
        own = self._conditional(self.column, self.x[:, self.column])
        if not self._is_number:
            codes = variable.values(self.x)[:, None].expand(-1, len(self.x))
            return codes, own.log_prob(codes) + self._log_likelihood(codes)
        edges = self._edges(own, points)
        infinity = torch.full_like(edges[:1], math.inf)
        starts = torch.cat([-infinity, edges.nextafter(infinity)])
        ends = torch.cat([edges, infinity])
        middles = edges[:-1].lerp(edges[1:], 0.501)  # which round into their own bins
        values = drawable(variable, torch.cat([edges[:1], middles, edges[-1:]]))
        return ends, own.log_mass_between(starts, ends) + self._log_likelihood(values)

    def _edges(self, own: Conditional, points: Tensor | None) -> Tensor:
        """Ascending numbers (B - 1, N). A value with a point mass gets a bin to itself."""
        cell = self.x[:, self.column]
        levels = (torch.arange(DRAWS).to(cell)[:, None].expand(-1, len(cell)) + 0.5) / DRAWS
        draws = own.draw(Uniforms(levels * 7 % 1, levels))  # a lattice, as 7 and 24 are coprime
        mean, variance = own.moments()
        offsets = OFFSETS.to(cell)[:, None] * (variance.sqrt() + (mean - cell).abs())
        edges = [draws, cell - offsets, cell + offsets]
        if self.chain.schema.variables[self.column].has_point_masses:
            edges.append(draws.nextafter(torch.full_like(draws, -math.inf)))
        if points is not None:
            edges.append(points.where(points.isfinite(), cell))
        return torch.cat(edges).sort(0).values

    def _log_likelihood(self, values: Tensor) -> Tensor:
        """That of the known children, with each of some values (..., N) in the cell."""
        total = torch.zeros_like(values)
        x = self._padded()
        for child in self.factors.any(0).nonzero()[:, 0].tolist():
            if child != self.column:
                log_prob = self._conditional(child, values).log_prob(x[:, child])
                total += log_prob.where(self.factors[:, child], 0)
        return total

    def _conditional(self, child: int, values: Tensor) -> Conditional:
        node = self.chain.nodes[child]
        x = self._padded()
        return node.conditional([values if k == self.column else x[:, k] for k in node.parents])

    def _padded(self) -> Tensor:
        """The rows, with a harmless value in each hole."""
        return self.x.where(~self.x.isnan(), self.chain.typical)
