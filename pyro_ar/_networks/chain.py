"""The chain rule, with each variable conditioned on its parents only."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from .._models.chain import Chain, Swept, TensorMap
from .._tensors import constant
from .._variables import Conditional, Schema, Uniforms
from .._variables.row import Listed
from .node import Node


@dataclass(eq=False)
class NetworkChain(Chain):
    schema: Schema
    nodes: tuple[Node, ...]  # by column
    loc: Tensor  # (D,)

    event_dims: ClassVar = {"loc": 1}

    def conditionals(self, x: Tensor) -> Listed:
        cells = x.unbind(-1)
        return Listed([self._given(cells, column) for column in range(len(self.nodes))])

    def conditional(self, x: Tensor, column: int) -> Conditional:
        return self._given(x.unbind(-1), column)

    def sweep(self, x: Tensor, start: int, stop: int, uniforms: Uniforms) -> Swept:
        cells = list(x.unbind(-1))
        passed = []
        for step, column in enumerate(self.schema.order[start:stop].tolist()):
            passed.append(self._given(cells, column))
            drawn = passed[-1].draw(uniforms.at(step))
            cells[column] = drawn.where(cells[column].isnan(), cells[column])
        return Swept(torch.stack(cells, -1), Listed(passed))

    @property
    def factors(self) -> Sequence[Node]:
        return self.nodes

    @property
    def typical(self) -> Tensor:
        return self.loc

    @property
    def cost(self) -> int:
        return 1000 * len(self.nodes)  # each takes a few torch operations, whatever its size

    def upstream(self, cells: Tensor) -> Tensor:
        """Their ancestors."""
        own = cells.numpy(force=True).T
        ancestors = np.zeros_like(own)
        for column in self.schema.order[::-1]:
            ancestors[list(self.nodes[column].parents)] |= own[column] | ancestors[column]
        return constant(ancestors.T, cells)

    def settle(self, known: Tensor) -> Tensor:
        cells = [node.settle(cell) for node, cell in zip(self.nodes, known.unbind(-1), strict=True)]
        return torch.stack(torch.broadcast_tensors(*cells), -1)

    def map(self, function: TensorMap) -> Self:
        nodes = tuple(node.map(function) for node in self.nodes)
        return dataclasses.replace(self, nodes=nodes, loc=function(self.loc, 1))

    def tensors(self) -> list[tuple[Tensor, int]]:
        return [(self.loc, 1), *(pair for node in self.nodes for pair in node.tensors())]

    def _given(self, cells: Sequence[Tensor], column: int) -> Conditional:
        node = self.nodes[column]
        return node.conditional([cells[parent] for parent in node.parents])
