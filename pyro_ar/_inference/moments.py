"""Summaries of weighted rows, side by side in one vector of M numbers.

A finite column has a probability for each value, and any other has two moments about a centre.
"""

import numpy as np
import torch
from torch import Tensor

from .._tensors import take
from .._variables import Schema


def moment_start(schema: Schema) -> np.ndarray:
    """Where each column's numbers begin, and where the last one's end."""
    return np.cumsum([0, *np.where(schema.states > 0, schema.states, 2)])


def moment_columns(schema: Schema) -> np.ndarray:
    """The column (M,) that each number belongs to."""
    return np.arange(len(schema)).repeat(np.diff(moment_start(schema)))


def slots(schema: Schema, x: Tensor, columns: np.ndarray | slice = slice(None)) -> Tensor:
    """Where the probability of each value of some columns is, or a column's first moment."""
    start = torch.as_tensor(moment_start(schema)[:-1][columns], device=x.device)
    first = torch.as_tensor(schema.first[columns], device=x.device)
    last = torch.as_tensor((schema.states[columns] - 1).clip(min=0), device=x.device)
    return (x.long() - first).clamp_(min=0).clamp_(max=last).add_(start)


def tally(schema: Schema, x: Tensor, weight: Tensor, owner: Tensor, centre: Tensor) -> Tensor:
    """The moments (R, M) of rows (..., D), each with a weight and an owner (...) among R.

    ``centre`` (R, D) keeps the second moments from cancelling.
    """
    size = int(moment_start(schema)[-1])
    index = slots(schema, x).add_(size * owner.unsqueeze(-1))
    weight = weight.unsqueeze(-1).expand_as(x)
    moments = weight.new_zeros(len(centre) * size)

    def add(columns: np.ndarray, terms: Tensor, shift: int = 0) -> None:
        moments.index_add_(0, take(index, columns).flatten() + shift, terms.flatten())

    finite = np.flatnonzero(schema.states)
    others = np.flatnonzero(schema.states == 0)
    add(finite, weight[..., : len(finite)])
    weight = weight[..., : len(others)]
    offset = take(x, others).to(weight.dtype) - take(centre, others)[owner]
    offset = offset.where(weight > 0, 0)
    add(others, weight * offset)
    add(others, weight * offset.square(), shift=1)
    return moments.view(len(centre), size)


def mean_and_variance(schema: Schema, moments: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Those (R, D) of each cell, from its moments (R, M); NaN where values have no order."""
    start = moment_start(schema)
    means = []
    variances = []
    for column, variable in enumerate(schema):
        own = moments[:, start[column] : start[column + 1]]
        if variable.states is None:
            mean = centre[:, column] + own[:, 0]
            variance = (own[:, 1] - own[:, 0].square()).clamp(min=0)
        else:
            values = variable.values(own)
            mean = own @ values
            variance = (own * (values - mean[:, None]).square()).sum(-1)
        means.append(mean if variable.ordered else mean * torch.nan)
        variances.append(variance if variable.ordered else variance * torch.nan)
    return torch.stack(means, -1), torch.stack(variances, -1)
