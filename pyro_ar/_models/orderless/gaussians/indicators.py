"""The labels that join the separate networks' Gaussian as 0s and 1s, as in a linear model.

A label moves a number's mean far when no other number is shown, and hardly at all when one is. The
Gaussian has that in closed form, where a network would overfit before it had learned it. The same
holds for what the numbers say about the label.
"""

import numpy as np
import torch
from torch import Tensor

from ...._tensors import constant, take
from ...._variables import Schema
from ...._variables.columnar import ahead, behind

MAX_INDICATORS = 16  # since each row's solve costs the cube of the Gaussian's size
MIN_CELLS = 5  # of a label, since the Gaussian does not shrink its mean as a network does
TELLING = 0.1  # the least share of some number's variance that a column's labels must explain
DISCRIMINANT_SHARE = 0.7  # at most: real numbers are not Gaussian, so the whole is too sure
MAX_LOG_ODDS = 5.0  # between two labels, since a number that breaks an exact rule gives millions


def room_for_indicators(schema: Schema) -> int:
    """How many a row may have. One label of each column is implied by the others."""
    codes = (schema.states[~schema.scaled] - 1).clip(min=0).sum()
    return min(int(codes), MAX_INDICATORS) if schema.any_scaled else 0


def indicator_values(x: Tensor, indicators: np.ndarray) -> Tensor:
    """Whether rows (..., D) have each (..., J) of some columns' codes (2, J), or NaN."""
    columns, codes = indicators
    return 1 - (take(x, columns) - constant(codes, x)).abs().clamp(max=1)


def discriminant_share(cells: Tensor, size: int) -> float:
    """How much of what a Gaussian of this ``size`` says of a column of labels (N,) is to count.

    Its error for a label grows with its size over that label's cells, so the rarest one decides.
    """
    rarest = int(cells[~cells.isnan()].unique(return_counts=True)[1].min())
    return DISCRIMINANT_SHARE * rarest / (rarest + size)


def bounded_log_odds(log_odds: Tensor, indicators: np.ndarray) -> Tensor:
    """Those (..., J) of some indicators (2, J), at most so far from their column's likeliest."""
    columns = indicators[0]
    siblings = constant(columns[:, None] == columns, log_odds)
    best = log_odds.unsqueeze(-2).where(siblings, 0).amax(-1).relu()
    return (log_odds - best).clamp(min=-MAX_LOG_ODDS) + best.clamp(max=MAX_LOG_ODDS)


def shifted_logits(
    schema: Schema, outputs: Tensor, log_odds: Tensor, indicators: np.ndarray
) -> Tensor:
    """Outputs (..., M, O), with the log-odds of each indicator's label raised (..., m, J)."""
    if not indicators.size:
        return outputs
    columns, codes = indicators
    one_hot = schema.one_hot[columns]
    slots = schema.output_start[columns] + codes * one_hot
    has_logit = slots < schema.output_start[columns + 1]  # which a rare label has not
    shifts = log_odds * constant(np.where(one_hot, has_logit, 2.0 * codes - 1), log_odds)
    shifts = ahead(shifts.expand(*outputs.shape[:-1], -1))
    return behind(ahead(outputs).index_add(0, constant(slots * has_logit, outputs), shifts))


def telling_indicators(schema: Schema, x: Tensor, z: Tensor) -> np.ndarray:
    """The columns and codes (2, J) that explain most, for rows (N, D) and their numbers (N, G)."""
    candidates = []
    for column in np.flatnonzero(~schema.scaled).tolist():
        cells = x[:, column]
        codes, counts = cells[~cells.isnan()].unique(return_counts=True)
        codes = codes[counts.argsort(descending=True, stable=True)][: (counts >= MIN_CELLS).sum()]
        if 1 < len(codes) <= MAX_INDICATORS + 1:
            share = _explained(cells[:, None] == codes, z)
            candidates.append((share, [(column, int(code)) for code in codes[1:]]))
    chosen: list[tuple[int, int]] = []
    for share, own in sorted(candidates, reverse=True):
        if share > TELLING and len(chosen) + len(own) <= room_for_indicators(schema):
            chosen += own
    return np.array(chosen, np.int64).reshape(-1, 2).T


def _explained(groups: Tensor, z: Tensor) -> float:
    """The most of any number's variance (N, G) that groups (N, K) explain, beyond chance."""
    z = z[groups.any(-1)]
    groups = groups[groups.any(-1)].to(z.dtype)
    centred = (z - z.nanmean(0)).nan_to_num()
    counts = groups.T @ (~z.isnan()).to(z.dtype)  # (K, G)
    between = ((groups.T @ centred).square() / counts.clamp(min=1)).sum(0)
    total = centred.square().sum(0).clamp(min=torch.finfo(z.dtype).tiny)
    return float((between / total - 3 * len(counts) / counts.sum(0).clamp(min=1)).max())
