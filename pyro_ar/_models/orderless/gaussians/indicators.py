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


def logit_signs(schema: Schema, indicators: np.ndarray) -> np.ndarray:
    """The change (J, O) in the outputs that raises the log-odds of each indicator's label by 1."""
    signs = np.zeros((indicators.shape[-1], schema.outputs))
    for row, (column, code) in zip(signs, indicators.T, strict=True):
        own = row[schema.output_slice(column)]
        if not schema.one_hot[column]:
            own[0] = 2 * code - 1
        elif code < len(own):  # or it is a rare label, without an output of its own
            own[code] = 1
    return signs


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
