"""Nodes that list a distribution for each combination of their parents' values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks as checks
from .._models.parameters import weight
from .._tensors import linear
from .._variables import Schema, Units, Variable
from .._variables.finite import Softmax
from .node import Node, NodeModule

MAX_TABLE = 2**20  # cells
PSEUDO_COUNT = 0.5  # added to each cell


@dataclass(frozen=True, eq=False)
class TableNode(Node):
    """A softmax over the node's K values for each of the parents' C combinations."""

    logits: Tensor  # (..., C, K), and -inf where a value is ruled out
    shift: Tensor | None  # (..., K), from a context

    event_dims: ClassVar = {"logits": 2, "shift": 1}

    def conditional(self, parents: Sequence[Tensor]) -> Softmax:
        row = combination(self.family.parent_variables, parents, self.logits.device)
        if self.logits.dim() == 2:
            logits = F.embedding(row, self.logits)
        else:
            shape = checks.broadcast("the table and the parents", self.logits.shape[:-2], row.shape)
            index = row.expand(shape)[..., None, None]
            logits = self.logits.expand(*shape, -1, -1).take_along_dim(index, -2).squeeze(-2)
        if self.shift is not None:
            logits = logits + self.shift
        return Softmax(logits, self.family.variable.first)


class TableNodeModule(NodeModule):
    possible: Tensor

    def __init__(
        self, schema: Schema, column: int, parents: Sequence[int], context_features: int
    ) -> None:
        super().__init__(schema, column, parents)
        for member in self.columns:
            if not schema.states[member]:
                raise ValueError(
                    f"{schema.label(column)} cannot be a table: {schema.label(member)} is "
                    f"{schema.variables[member]}, which is not finite; use 'linear' or 'neural'"
                )
        cells = checked_cells(schema, self.columns, remedy="; use 'linear' or 'neural'")
        states = int(schema.states[column])
        self.logits = weight(cells // states, states, std=0.1)  # uneven, so a hidden node can learn
        # Zeros are a mask because a parameter at -inf has an infinite gradient under a penalty.
        self.register_buffer("possible", torch.ones(self.logits.shape, dtype=torch.bool))
        self.context_weight = weight(context_features, states) if context_features else None

    def forward(self, context: Tensor | None, units: Units) -> TableNode:
        shift = None
        if context is not None and self.context_weight is not None:
            shift = linear(context, self.context_weight)
        return TableNode(self.family, self.logits.where(self.possible, -math.inf), shift)

    def start(self, x: Tensor, units: Units, design_effect: float) -> None:
        """Smoothed counts over the rows in which the node and its parents are all known."""
        family = x[:, self.columns]
        own, *parents = family[~family.isnan().any(-1)].unbind(-1)
        if len(own):
            variables = [*self.family.parent_variables, self.family.variable]
            cells = combination(variables, [*parents, own], x.device)
            counts = cells.bincount(minlength=self.logits.numel()).view_as(self.logits)
            self.logits.copy_((counts + PSEUDO_COUNT).log())

    def log_prior(self) -> Tensor:
        """The Dirichlet term whose optimum is the smoothed counts."""
        log_probs = self.logits.where(self.possible, -math.inf).log_softmax(-1)
        return PSEUDO_COUNT * log_probs.where(self.possible, 0).sum()


def table_cells(schema: Schema, columns: Sequence[int]) -> int:
    """The joint values of some columns, or 0 unless all are finite."""
    return math.prod(int(schema.states[column]) for column in columns)


def checked_cells(schema: Schema, family: Sequence[int], remedy: str = "") -> int:
    """The size of the table of a node and then its parents, if that is within the limit."""
    cells = table_cells(schema, family)
    if cells > MAX_TABLE:
        raise ValueError(
            f"the table of {schema.label(family[0])} would have {cells:,} cells, more than the "
            f"limit of {MAX_TABLE:,}{remedy}"
        )
    return cells


def combination(
    variables: Sequence[Variable], values: Sequence[Tensor], device: torch.device
) -> Tensor:
    """Number the joint values of finite variables, the last one changing fastest."""
    index = torch.zeros((), dtype=torch.long, device=device)
    for variable, value in zip(variables, values, strict=True):
        states = variable.states or 1
        index = index * states + (value.long() - variable.first).clamp(0, states - 1)
    return index
