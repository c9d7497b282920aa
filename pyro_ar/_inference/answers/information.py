"""The entropy and the mutual information of a posterior's columns: summed, or else estimated."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ... import _checks as checks
from ..._tensors import widened
from ..._variables import Noise, Region
from ..exact.enumeration import Domains
from ..particles.proposal import label_states
from . import events, neighbours
from .mixture import MixturePosterior

MIN_DRAWS = 1000  # in each of the two samples, so that they have near neighbours at all
MAX_DRAWS = 2**14  # which bounds the time. The error is then about 0.01 nats


@torch.no_grad()
def entropy(mixture: MixturePosterior, column: int) -> Tensor:
    """That (N,) of one column; 0 where it is known, and in an impossible row."""
    variable = mixture.schema.variables[column]
    wanted = mixture.possible & mixture.known[:, column].isnan()
    if label_states(mixture.schema)[column]:
        return _summed_entropy(mixture.probs(column)).where(wanted, 0)
    result = mixture.shares.new_zeros(len(mixture))
    if (exact := wanted & mixture.exact).any():
        if variable.states is None:
            result = _summed_entropy(_exact_probs(mixture, [column], exact))
        else:
            result = _summed_entropy(mixture.probs(column)).where(exact, 0)
    estimator = functools.partial(neighbours.entropy, variable=variable)
    return _estimated(mixture, [column], wanted & ~exact, estimator).where(~exact, result)


@torch.no_grad()
def mutual_information(mixture: MixturePosterior, a: int, b: int) -> Tensor:
    """That (N,) of two columns; 0 where either is known, and in an impossible row."""
    wanted = mixture.possible & mixture.known[:, [a, b]].isnan().all(-1)
    if a == b:
        variable = mixture.schema.variables[a]
        if variable.discrete or variable.support.is_discrete:
            return entropy(mixture, a)
        return mixture.shares.new_zeros(len(mixture)).masked_fill(wanted, math.inf)
    result = mixture.shares.new_zeros(len(mixture))
    if (exact := wanted & mixture.exact).any():
        probs = _exact_probs(mixture, [a, b], exact)  # (N, Ka, Kb)
        apart = _summed_entropy(probs.sum(1)) + _summed_entropy(probs.sum(2))
        result = apart - _summed_entropy(probs.flatten(1))
    pair = sorted([a, b])
    variables = [mixture.schema.variables[column] for column in pair]
    estimator = functools.partial(neighbours.mutual_information, variables=variables)
    estimate = _estimated(mixture, pair, wanted & ~exact, estimator)
    return estimate.where(~exact, result).clamp(min=0)


def _summed_entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def _exact_probs(mixture: MixturePosterior, columns: Sequence[int], rows: Tensor) -> Tensor:
    """The probabilities (N, Ka, ...) of the values that some exact ``rows`` (N,) allow.

    A range or a set can leave few values even in an unbounded column.
    """
    query = mixture.members[0].query
    domains = Domains(query)
    counts = domains.count[:, columns].where(rows[:, None], 1).long()  # (N, C)
    sizes = counts.amax(0).tolist()
    checks.fits("the joint probabilities", len(mixture), *sizes)
    numbers = [torch.arange(size, device=rows.device) for size in sizes]
    digits = torch.stack(torch.meshgrid(numbers, indexing="ij"), -1).view(-1, 1, len(columns))
    listed = (digits < counts).all(-1) & rows  # (V, N)
    event = {}
    for column, digit in zip(columns, (digits % counts).unbind(-1), strict=True):
        point = domains.column_values(column, digit, query.index).to(query.typical.dtype)
        point = point.view(-1, *mixture.shape)
        event[column] = Region(point, point)
    probs = events.exact_probability(mixture, event, listed)
    return probs.T.reshape(len(mixture), *sizes)


def _estimated(
    mixture: MixturePosterior,
    columns: Sequence[int],
    rows: Tensor,
    estimator: Callable[[Tensor, Tensor, Noise], float],
) -> Tensor:
    """Apply an estimator to two independent samples of each of some ``rows`` (N,)."""
    result = mixture.shares.new_zeros(len(mixture))
    for_labels = neighbours.draws_for(mixture.schema.variables[column] for column in columns)
    count = min(max(2 * mixture.particles, MIN_DRAWS, for_labels), MAX_DRAWS)
    noise = Noise(mixture.seed)
    for chunk in mixture.chunks(torch.nonzero(rows)[:, 0], count):
        first, second = (mixture.draw(chunk, count, noise, fresh=True) for _ in range(2))
        for number, row in enumerate(chunk.tolist()):
            one, other = (widened(x[:, number, columns].cpu()) for x in (first, second))
            result[row] = estimator(one, other, noise)
    return result
