"""Bayes' rule for a row's hidden labels, where predicting them directly is least to be trusted.

Labels come first in a table's order, and the model is trained most in that order. What later cells
say about them is therefore better had from a sum over their joint values. For penguins without a
species, the direct estimate is 0.7 nats off on average. And from one or two shown cells, the direct
predictions of different columns need not belong to any one distribution.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._chunks import chunk_size
from .._evidence import Cells
from .._models.any_order import AnyOrderChain, WeightedRows
from .._variables import Schema

# The most passes, as joint values times columns, that a row may take.
PASSES = 32
SEVERAL_LABELS = 128  # whose direct predictions may contradict each other
SEVERAL_LABELS_CAREFUL = 2048  # in a single question

MOST_EXCESS = 100  # times its direct prediction, that a label's summed probability may be


class LabelGroup(NamedTuple):
    """Rows whose hidden labels are treated alike."""

    rows: Tensor  # (n,), ascending
    cells: Cells
    labels: list[int]  # the columns that are summed over, if any, in the chain's order
    start: WeightedRows  # each of their joint values, with its probability given the known cells


def lone_labels(schema: Schema) -> np.ndarray:
    """The columns (D,) that are summed over where they are a row's only hole."""
    return _is_label(schema) & (schema.states * len(schema) <= PASSES)


def grouped(chain: AnyOrderChain, cells: Cells, careful: bool) -> list[LabelGroup]:
    """All the rows, by the labels that are summed over. There is at least one group."""
    stated = ~cells.known.isnan() | cells.restricted()
    summed = _summed(chain.schema, stated.numpy(force=True), careful)
    if not summed.any():
        rows = torch.arange(len(cells), device=cells.known.device)
        return [_group(chain, rows, cells, [])]
    as_bytes = np.ascontiguousarray(summed).view(f"V{summed.shape[1]}")[:, 0]
    groups = []
    for first in np.unique(as_bytes, return_index=True)[1]:
        labels = [k for k in chain.schema.order.tolist() if summed[first, k]]
        rows = torch.from_numpy(np.flatnonzero(as_bytes == as_bytes[first]))
        size = chunk_size(int(chain.schema.states[labels].prod()) * chain.column_width)
        groups += [_group(chain, part, cells.select(part), labels) for part in rows.split(size)]
    return groups


def completed(chain: AnyOrderChain, x: Tensor, labels: list[int]) -> tuple[Tensor, Tensor]:
    """Rows (N, D) with each of C joint values of some labels, and their terms; both (C, N, D)."""
    codes = torch.cartesian_prod(*(chain.schema.variables[k].values(x) for k in labels))
    rows = x.repeat(len(codes), 1, 1)
    rows[..., labels] = codes.reshape(len(codes), 1, -1)
    return rows, chain.given_earlier(rows.flatten(0, 1)).view_as(rows)


def _group(chain: AnyOrderChain, rows: Tensor, cells: Cells, labels: list[int]) -> LabelGroup:
    if not labels:
        return LabelGroup(rows, cells, labels, WeightedRows.copies(cells.known, 1))
    x, terms = completed(chain, cells.known, labels)
    log_probs = terms.sum(-1).log_softmax(0)
    if cells.known.isnan().sum(-1).max() > 1:  # a lone hole's sum is exact
        log_probs = _sharpened(chain, cells.known, labels, x, log_probs)
    return LabelGroup(rows, cells, labels, WeightedRows(x, log_probs, torch.zeros_like(log_probs)))


def _sharpened(
    chain: AnyOrderChain, known: Tensor, labels: list[int], x: Tensor, log_probs: Tensor
) -> Tensor:
    """Those (C, n) of completed rows (C, n, D), less what a direct prediction rules out.

    A label that a number decides, as by a threshold, is sharp when predicted from that number. The
    number's distributions given the label have soft edges, so Bayes' rule would blur it.
    """
    predict = chain.rounded().predictions(known)
    rows = torch.arange(len(known), device=known.device)
    for column in labels:
        codes = x[:, :1, column]
        marginal = (codes == codes.T).to(x.dtype) @ log_probs.exp()
        excess = marginal.log() - predict(column, rows).log_prob(codes) - math.log(MOST_EXCESS)
        log_probs = (log_probs - excess.nan_to_num().relu()).log_softmax(0)
    return log_probs


def _summed(schema: Schema, stated: np.ndarray, careful: bool) -> np.ndarray:
    """The cells (N, D) to sum over, in rows of which something is ``stated`` (N, D)."""
    size = len(schema)
    labels = ~stated & _is_label(schema)
    holes = (~stated).sum(-1)
    is_hard = (holes == 1) | (2 * holes > size)
    several = SEVERAL_LABELS_CAREFUL if careful else SEVERAL_LABELS
    most = np.where(labels.sum(-1) > 1, several, PASSES)
    is_cheap = labels @ np.log2(schema.states.clip(min=1)) <= np.log2(most / size)
    return labels & (is_hard & is_cheap)[:, None]


def _is_label(schema: Schema) -> np.ndarray:
    return ~schema.scaled & (schema.states > 0)
