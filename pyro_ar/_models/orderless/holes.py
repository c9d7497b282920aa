"""Filling the holes of training rows with the model's own draws, which is stochastic EM.

Training on the known cells alone would be biased where one cell decides whether another is missing.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._evidence import Cells
from ..._tensors import choose, log_mean, responsibility
from ..._variables import Noise, Uniforms
from .chain import OrderlessChain, picked_cells

COPIES = 16  # of a row with several ranges or sets, among which one is chosen


class Filled(NamedTuple):
    """Rows with some of their holes drawn."""

    x: Tensor  # (N, D)
    log_prob: Tensor  # (N,), of those draws


@torch.no_grad()
def fill(chain: OrderlessChain, cells: Cells, joint: Tensor, passes: int, noise: Noise) -> Filled:
    """Draw every hole of N rows.

    The holes among the ``joint`` cells (N, D) are drawn one after another, in a random order. A row
    with more of them than ``passes`` has several drawn in each pass. One last pass draws each of
    the other holes given all of those, which is enough for a cell that is only ever predicted.
    """
    x, log_prob = _fill_regions(chain, cells, noise)
    holes = x.isnan()
    if not holes.any():
        return Filled(x, log_prob)
    in_turn = holes & joint
    place = noise.uniform(x).where(in_turn, 2).argsort(-1).argsort(-1)
    last = in_turn.sum(-1, keepdim=True).clamp(max=passes)
    turn = (place % passes).where(in_turn, last).where(holes, -1)
    for current in range(int(turn.max()) + 1):
        rows = (turn == current).any(-1).nonzero()[:, 0]
        part = x[rows]
        predicted = chain.select(x.shape[:1], rows).predict(part, ~part.isnan())
        for picked in picked_cells(predicted, turn[rows] == current):
            conditional = picked.conditional
            drawn = conditional.draw(_uniforms(conditional.like, noise))
            x[rows[picked.rows], picked.columns] = drawn
            log_prob.index_add_(0, rows[picked.rows], conditional.log_prob(drawn))
    return Filled(x, log_prob)


def _fill_regions(chain: OrderlessChain, cells: Cells, noise: Noise) -> Filled:
    """Draw the cells that have a range or a set, given the known ones."""
    count = len(cells)
    restricted = cells.restricted()
    if not restricted.any():
        return Filled(cells.known.clone(), cells.known.new_zeros(count))
    # One such cell is drawn exactly. With more, a later range is evidence on an earlier cell.
    copies = COPIES if restricted.sum(-1).max() > 1 else 1
    x = cells.known.repeat(copies, 1, 1)
    log_prob = x.new_zeros(copies, count)
    log_weight = x.new_zeros(copies, count)
    for column, region in cells.regions.items():
        rows = restricted[:, column].nonzero()[:, 0]
        part = x[:, rows]
        own = region.select(rows)
        conditional = chain.select(x.shape[1:2], rows).predict(part, ~part[0].isnan())[column]
        drawn = conditional.draw(_uniforms(part[..., column], noise), own)
        x[:, rows, column] = drawn
        log_prob[:, rows] += conditional.log_prob(drawn)
        log_weight[:, rows] += conditional.log_mass(own)
    chosen = choose(responsibility(log_weight), noise.uniform(log_weight[:1]))[0]
    rows = torch.arange(count, device=x.device)
    within = log_prob[chosen, rows] - log_mean(log_weight)
    return Filled(x[chosen, rows], within.nan_to_num(math.inf, math.inf))


def _uniforms(like: Tensor, noise: Noise) -> Uniforms:
    return Uniforms(noise.uniform(like), noise.uniform(like))
