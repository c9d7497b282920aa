"""Widening a table's numbers until their intervals cover the held-out rows.

Networks that learn from few rows are too sure, even at their best epoch. The remedy is that of
split conformal prediction (Lei et al., 2018). But a row is held out of one member only, whose
interval covers less than that of the members' mean. So a member need cover only as much of its
held-out rows as it does of draws from that mean.
"""

import operator
from typing import NamedTuple

from torch import Tensor

from ...._tensors import constant
from ...._variables import Conditional, Noise, Units
from ...._variables.quantised import Quantised
from .chain import SeparateChain

TAIL = 0.05  # on each side of the interval that is checked
WIDENINGS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5)  # of the components' raw scales
CHANCE = 1.5  # standard errors, by which a coverage may fall short
DRAWS = 8  # for each row


class HeldOut(NamedTuple):
    """N known cells of one number, and what the networks predict of them from the other cells."""

    variable: Quantised
    cells: Tensor  # (N,)
    held: Tensor  # (N, M), the weight of each row that each member has held out
    outputs: Tensor  # (N, M, O)
    units: Units  # (N,)

    def widening(self, noise: Noise) -> Tensor:
        """What to add (O,) to the outputs: nothing unless they cover clearly too little.

        Between far modes no width helps, so it goes only as far as the cells get likelier.
        """
        variable, cells, held, outputs, units = self
        weights = held.sum(-1) / held.sum()
        own = outputs.take_along_dim(held.argmax(-1).view(-1, 1, 1), -2)
        steps = own.new_zeros(len(WIDENINGS), variable.outputs)
        steps[:, -2 * variable.components :] = constant(WIDENINGS, own).unsqueeze(-1)

        def coverage(conditional: Conditional, x: Tensor) -> Tensor:
            inside = (conditional.cdf(x) - 0.5).abs() < 0.5 - TAIL
            return inside.to(weights.dtype) @ weights

        member = variable.mean_of_members(own, units)
        mean = variable.mean_of_members(outputs, units)
        expected = coverage(member, mean.draw(noise.uniforms(cells.expand(DRAWS, -1)))).mean()
        error = (expected * (1 - expected) * weights.square().sum()).sqrt()
        if coverage(member, cells) >= expected - CHANCE * error:
            return steps[0]
        wider = variable.mean_of_members(own + steps[:, None, None], units)
        scores = wider.log_prob(cells) @ weights
        further = (coverage(wider, cells)[:-1] < expected) & (scores[1:] > scores[0])
        return steps[further.cumprod(0).sum()]


def widenings(chain: SeparateChain, x: Tensor, held: Tensor, noise: Noise) -> Tensor:
    """What to add (O,) to the output biases, for rows (N, D) and their held-out weights (N, M)."""
    known = ~x.isnan()
    predicted = chain.predict_all(x, known)
    units = predicted.units.map(lambda part: part.expand_as(x))
    added = x.new_zeros(chain.schema.outputs)
    for column, variable in enumerate(chain.schema):
        if isinstance(variable, Quantised) and (rows := known[:, column]).any():
            own = units.column(column).map(operator.itemgetter(rows))
            outputs = predicted.outputs_of(column)[rows]
            cells = HeldOut(variable, x[rows, column], held[rows], outputs, own)
            added[chain.schema.output_slice(column)] = cells.widening(noise)
    return added
