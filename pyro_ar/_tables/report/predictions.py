"""How well each held-out cell is predicted from the rest of its row: log score and calibration.

Calibration uses the probability integral transform, in which a value with a point mass counts
evenly over the levels that it covers (Czado, Gneiting and Held 2009).
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import digamma
from torch import Tensor

from ..._evidence import Cells
from ..._networks.chain import NetworkChain
from ..asking.answers import Answers
from ..asking.blankets import Blanket
from ..asking.engines import Inference
from ..columns.column import TableColumn, surprise

LEVELS = np.linspace(0, 1, 21)  # which include the ends of the 90% interval
CELLS_PER_BIN = 5  # in a histogram; with fewer, the correction of its score is less exact
MAX_BINS = 100  # which can show a gain of 4.6 nats
MAX_NETWORK_BINS = 25  # so that enough of a network's particles fall into each


class Predictions(NamedTuple):
    """Of one column's known cells. The figures are NaN if it has none."""

    cells: int
    gain: float  # mean nats over the column's histogram
    gain_error: float  # its standard error
    below: np.ndarray  # the share of cells below each of the predicted ``LEVELS``; NaN for labels

    @property
    def coverage(self) -> float:
        """The share of cells between the 5% and 95% quantiles."""
        return float(np.diff(np.interp([0.05, 0.95], LEVELS, self.below))[0])


def predict(answers: Answers, x: np.ndarray, k: int, cells: np.ndarray) -> Predictions:
    """For column ``k`` of rows (N, D) that the model can read, whose true ``cells`` are (N,)."""
    column: TableColumn = answers.columns[k]
    known = ~np.isnan(cells)
    below = np.full(len(LEVELS), math.nan)
    if not known.any():
        return Predictions(0, math.nan, math.nan, below)
    x, cells = x[known], column.meant(cells[known])
    if column.variable.scaled:
        start, bins = _bins(cells, MAX_NETWORK_BINS if is_network(answers) else MAX_BINS)
        points = np.stack([start, bins, np.nextafter(cells, -math.inf), cells])
        to_start, to_end, under, up_to = evaluate(answers, x, k, points)
        mass = to_end - to_start
        below = _shares_below(under, up_to)
    else:
        bins = cells
        mass = evaluate(answers, x, k, cells[None])[0]
    least = math.exp(surprise(len(cells)))  # lest one cell that the model rules out set the mean
    gains = np.log(mass.clip(min=least)) - _histogram_scores(bins)
    return Predictions(len(cells), gains.mean(), gains.std() / math.sqrt(len(cells)), below)


def is_network(answers: Answers) -> bool:
    """Whether the table has edges, so that a cell's children weigh its conditional."""
    return isinstance(answers.engine.joint.chains[0], NetworkChain)


def _bins(cells: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The open start and the closed end (N,) of each cell's bin, where bins hold equally many."""
    size = max(CELLS_PER_BIN, math.ceil(len(cells) / most))
    edges = np.unique(np.sort(cells)[size - 1 :: size])
    edges = np.concatenate([[-math.inf], edges[edges < cells.max()], [math.inf]])
    index = np.searchsorted(edges, cells).clip(min=1)
    return edges[index - 1], edges[index]


def _histogram_scores(bins: np.ndarray) -> np.ndarray:
    """The log-probability (N,) of each cell's bin.

    The digamma function in place of the logarithm takes out the advantage that a histogram has on
    the very cells that it counts.
    """
    _, index, counts = np.unique(bins, return_inverse=True, return_counts=True)
    return digamma(counts[index]) - digamma(len(bins))


def _shares_below(under: np.ndarray, up_to: np.ndarray) -> np.ndarray:
    """For each of ``LEVELS``, from the mass (N,) under each cell and the mass up to it."""
    width = np.maximum(up_to - under, np.finfo(float).eps)
    shares = ((LEVELS[:, None] - under) / width).clip(0, 1).mean(-1)
    return np.append(shares[:-1], 1.0)


@torch.no_grad()
def evaluate(answers: Answers, x: np.ndarray, k: int, points: np.ndarray) -> np.ndarray:
    """At points (P, N), the CDF of number ``k`` given the rest of each row, or a label's mass."""
    rows = torch.from_numpy(x).to(answers.like).split(answers.chunk)
    parts = torch.from_numpy(points).to(answers.like).split(answers.chunk, -1)
    method = _by_blanket if is_network(answers) else _by_engine
    results = [method(answers.engine, own, k, part) for own, part in zip(rows, parts, strict=True)]
    return torch.cat(results, -1).numpy(force=True)


def _by_engine(engine: Any, x: Tensor, k: int, points: Tensor) -> Tensor:
    if isinstance(engine, Inference):  # a rough answer does no harm, as the rows are averaged
        engine = Inference(engine.joint, engine.particles, warns=False)
    others = x.clone()
    others[:, k] = math.nan
    marginal = engine.marginal(Cells(others), k, careful=False)
    if engine.joint.schema.scaled[k]:
        return marginal.cdf(points)
    return marginal.probs().T.gather(0, points.long().clamp(min=0)) * (points >= 0)


def _by_blanket(engine: Any, x: Tensor, k: int, points: Tensor) -> Tensor:
    blanket = Blanket.of(engine.joint.chains[0], x, k)
    known = blanket.is_known
    result = torch.empty_like(points)
    if known.any():
        result[:, known] = blanket.select(known).masses(points[:, known])
    if not known.all():
        result[:, ~known] = _by_engine(engine, x[~known], k, points[:, ~known]).to(result)
    return result
