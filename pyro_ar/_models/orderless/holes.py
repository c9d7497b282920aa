"""The model's own draws in the unknown cells of training rows, for Monte Carlo EM."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._evidence import Cells
from ..._tensors import choose, log_mean, responsibility
from ..._variables import Conditional, Noise
from ..any_order import WeightedRows
from .chain import OrderlessChain

COPIES = 16  # of a row with several ranges or sets, among which one is chosen


class Filled(NamedTuple):
    """Rows in which the cells with a range or a set are drawn."""

    x: Tensor  # (N, D)
    log_probs: Tensor  # (N, D), of those draws, which share their row's equally


@torch.no_grad()
def fill_holes(chain: OrderlessChain, x: Tensor, passes: int, noise: Noise) -> Tensor:
    """Draw the holes of each row (N, D) one after another, in a random order.

    A row with more of them than ``passes`` has several drawn in each pass.
    """
    x = x.clone()
    holes = x.isnan()
    place = noise.uniform(x).where(holes, 2).argsort(-1).argsort(-1)
    turn = (place % passes).where(holes, -1)
    for current in range(int(turn.max()) + 1):
        rows = (turn == current).any(-1).nonzero()[:, 0]
        part = x[rows]
        predicted = chain.select(x.shape[:1], rows).predict_all(part, ~part.isnan())
        for picked in predicted.picked(turn[rows] == current):
            conditional = picked.conditional
            drawn = conditional.draw(noise.uniforms(conditional.like))
            x[rows[picked.rows], picked.columns] = drawn
    return x


@torch.no_grad()
def fill_regions(chain: OrderlessChain, cells: Cells, noise: Noise) -> Filled:
    """Draw the cells that have a range or a set, given the known ones."""
    count = len(cells)
    if not cells.regions or not (restricted := cells.restricted()).any():
        return Filled(cells.known, torch.zeros_like(cells.known))

    def predict(x: Tensor, column: int, rows: Tensor) -> Conditional:
        return chain.select(torch.Size([count]), rows).predict(x, ~x[0].isnan(), column)

    # One such cell is drawn exactly. With more, a later range is evidence on an earlier cell.
    copies = WeightedRows.copies(cells.known, COPIES if restricted.sum(-1).max() > 1 else 1)
    drawn = copies.within(cells.regions, predict, noise.uniforms(copies.x))
    chosen = choose(responsibility(drawn.log_weights), noise.uniform(drawn.log_weights[:1]))[0]
    rows = torch.arange(count, device=chosen.device)
    within = drawn.log_probs[chosen, rows] - log_mean(drawn.log_weights)
    each = (within / restricted.sum(-1)).nan_to_num(math.inf, math.inf)
    return Filled(drawn.x[chosen, rows], each[:, None].where(restricted, 0))
