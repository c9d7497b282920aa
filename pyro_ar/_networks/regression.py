"""Linear and neural nodes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._models import start
from .._models.parameters import shifted_bias, weight
from .._models.terms import NO_TERMS, Terms, TermTable, find_terms, searched_rows, stored_terms
from .._tensors import constant, linear, take
from .._variables import Conditional, Schema, Units
from .node import Node, NodeModule


@dataclass(frozen=True, eq=False)
class RegressionNode(Node):
    """The variable's outputs as a linear function of the parents, plus any hidden layer."""

    loc: Tensor  # (1 + parents,), the node's own first
    scale: Tensor
    tails: Tensor | None  # (1 + parents, 2)
    bias: Tensor  # (..., O)
    weight: Tensor  # (..., I, O)
    input_weight: Tensor | None  # (..., I, H)
    hidden_bias: Tensor | None  # (..., H)
    output_weight: Tensor | None  # (..., H, O)
    term_table: TermTable  # whose factors are counted among the parents
    term_weights: Tensor | None  # (10, P), if there are any terms

    event_dims: ClassVar = {
        **dict.fromkeys(["loc", "scale", "bias", "hidden_bias"], 1),
        **dict.fromkeys(["tails", "weight", "input_weight", "output_weight", "term_weights"], 2),
    }

    def conditional(self, parents: Sequence[Tensor]) -> Conditional:
        units = Units(self.loc, self.scale, self.tails)
        return self.family.variable.conditional(self._outputs(parents, units), units.column(0))

    def _outputs(self, parents: Sequence[Tensor], units: Units) -> Tensor:
        z = [units.column(k).standardize(x) for k, x in enumerate(parents, 1)]
        z = torch.broadcast_tensors(*z)
        pairs = zip(self.family.parent_variables, z, strict=True)
        encoded = [variable.encode(cells) for variable, cells in pairs]
        inputs = torch.cat(encoded, -1) if encoded else self.bias.new_zeros(0)
        outputs = self.bias + linear(inputs, self.weight)
        if self.term_weights is not None:
            values = Terms(self.term_table, self.term_weights).values(torch.stack(z, -1))
            outputs = outputs + values @ constant(self._directions(), values)
        if self.input_weight is None or self.hidden_bias is None or self.output_weight is None:
            return outputs
        hidden = (self.hidden_bias + linear(inputs, self.input_weight)).relu()
        return outputs + linear(hidden, self.output_weight)

    def _directions(self) -> np.ndarray:
        """How far (P, O) each term moves each output."""
        variable = self.family.variable
        _, codes = self.term_table.target
        directions = np.zeros((len(codes), variable.outputs))
        if variable.one_hot:
            directions[range(len(codes)), codes] = 1
        else:
            directions[:, variable.regressed] = np.where(codes == 0, -1, 1)[:, None]
        return directions


class RegressionNodeModule(NodeModule):
    """A linear node if ``hidden`` is 0, and otherwise a neural one."""

    weight: Tensor
    input_weight: Tensor | None
    term_weights: Tensor | None

    def __init__(
        self,
        schema: Schema,
        column: int,
        parents: Sequence[int],
        context_features: int,
        hidden: int,
    ) -> None:
        super().__init__(schema, column, parents)
        variable = self.family.variable
        inputs = sum(parent.inputs for parent in self.family.parent_variables)
        self.varied = slice(0, variable.outputs) if hidden else variable.regressed
        varied = self.varied.stop - self.varied.start
        contexts = context_features
        sources = len(parents) + contexts
        std = 1 / math.sqrt(max(sources, 1))
        self.bias = nn.Parameter(variable.start(torch.zeros(0)))
        self._add_weight("weight", inputs, varied, std=0.01)
        self.context_weight = weight(contexts, varied) if contexts else None
        self.hidden_bias: nn.Parameter | None = None
        self.output_weight: nn.Parameter | None = None
        self.context_hidden_weight: nn.Parameter | None = None
        if hidden and sources:  # without any source, hidden units would be constants
            self._add_weight("input_weight", inputs, hidden, std=std)
            self.hidden_bias = weight(hidden, std=0.5)
            self.output_weight = weight(hidden, variable.outputs, std=0.01 / math.sqrt(hidden))
            self.context_hidden_weight = weight(contexts, hidden, std=std) if contexts else None
        else:
            self.input_weight = None
        self._keep(Terms.blank(NO_TERMS, self.bias))

    def _keep(self, terms: Terms) -> None:
        self.term_table = terms.table
        for name, buffer in terms.buffers().items():
            self.register_buffer(name, buffer)

    def make_room(self, state: Mapping[str, Tensor]) -> None:
        self._keep(Terms.blank(stored_terms(state, self._own_schema()), self.bias))

    def _own_schema(self) -> Schema:
        """That of the parents and then the node."""
        return Schema.of([*self.family.parent_variables, self.family.variable], None)

    def _add_weight(self, name: str, inputs: int, outputs: int, std: float) -> None:
        """A root's is empty, which Pyro cannot sample. As a buffer it keeps its key in a state."""
        if inputs:
            self.register_parameter(name, weight(inputs, outputs, std=std))
        else:
            self.register_buffer(name, torch.zeros(0, outputs))

    def forward(self, context: Tensor | None, units: Units) -> RegressionNode:
        padding = self.varied.start, self.family.variable.outputs - self.varied.stop
        bias: Tensor = self.bias
        if context is not None and self.context_weight is not None:
            bias = bias + F.pad(linear(context, self.context_weight), padding)
        hidden_bias = None
        if self.hidden_bias is not None:
            hidden_bias = shifted_bias(self.hidden_bias, context, self.context_hidden_weight)
        return RegressionNode(
            family=self.family,
            loc=units.loc[self.columns],
            scale=units.scale[self.columns],
            tails=None if units.tails is None else units.tails[self.columns],
            bias=bias,
            weight=F.pad(self.weight, padding),
            input_weight=self.input_weight,
            hidden_bias=hidden_bias,
            output_weight=self.output_weight,
            term_table=self.term_table,
            term_weights=self.term_weights,
        )

    def start(self, x: Tensor, units: Units, design_effect: float) -> None:
        column, *parents = self.columns
        own = units.column(column)
        z = own.standardize(x[:, column])
        if parents and self.output_weight is not None:
            z = z - self._start_terms(x, units, design_effect)
        cells = start.Column(self.family.variable, z, own)
        inputs = [
            variable.encode(start.inliers(x[:, parent], units.column(parent)))
            for parent, variable in zip(parents, self.family.parent_variables, strict=True)
        ]
        self.bias[:], slopes = start.regression(cells, torch.cat([x[:, :0], *inputs], -1))
        if slopes.any():
            self.weight.copy_(slopes[self.varied].T)
        if self.output_weight is not None:
            self.output_weight.mul_(self.family.variable.step_sizes(self.bias))  # its noise blurs

    def _start_terms(self, x: Tensor, units: Units, design_effect: float) -> Tensor | float:
        """Find and keep the terms. Returns what they add (N,) to a standardised number's mean."""
        column, *parents = self.columns
        family = np.array([*parents, column])
        x, units = take(x, family), units.columns(family)
        complete = searched_rows(x[~x.isnan().any(-1)])
        sources = {len(parents): range(len(parents))}
        terms = find_terms(self._own_schema(), complete, units, sources, design_effect)
        self._keep(terms)
        if not self.family.variable.scaled:
            return 0.0
        return terms.values(units.standardize(x)).nansum(-1)

    @torch.no_grad()
    def step_sizes(self) -> dict[nn.Parameter, Tensor]:
        sizes = self.family.variable.step_sizes(self.bias)
        if sizes.min() == 1:
            return {}
        by_parameter = [
            (self.bias, sizes),
            (self.weight, sizes[self.varied]),
            (self.context_weight, sizes[self.varied]),
            (self.output_weight, sizes),
        ]
        return {p: own for p, own in by_parameter if isinstance(p, nn.Parameter)}
