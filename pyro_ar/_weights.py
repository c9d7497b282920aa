"""Weights of rows or of cells: their check, and how many observations they stand for."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _checks as checks
from ._variables import Schema

FEW_VALUES = 16  # that make a column discrete though they are not whole, as doses are
FEW_ROWS = 100  # below which no rows are taken for a survey's
SEEN_ONCE = 0.1  # of the patterns, at least, wherever a count found few of the possible ones


def checked(value: Any, rows: int, schema: Schema) -> Tensor:
    """Weights by row (N,) or by cell (N, D), in float64 on the CPU."""
    found = checks.array("weights", value).detach().cpu().double()
    if found.shape not in ((rows,), (rows, len(schema))):
        raise ValueError(
            f"weights must have shape ({rows},) or ({rows}, {len(schema)}), found "
            f"{tuple(found.shape)}"
        )
    if len(wrong := (~(found.isfinite() & (found >= 0))).nonzero()):
        index = wrong[0].tolist()
        place = f"row {index[0]}" + "".join(f", {schema.label(column)}" for column in index[1:])
        raise ValueError(
            f"weights holds {float(found[tuple(index)]):.9g} in {place}, expected a finite number "
            "of at least 0"
        )
    if rows and not found.any():
        raise ValueError("weights is 0 everywhere, expected some above 0")
    return found


def by_row(weights: Tensor) -> Tensor:
    """Each row's weight (N,), which is the highest of its cells'."""
    return weights if weights.dim() == 1 else weights.amax(-1)


def as_counts(weights: Tensor, rows: Tensor, patterns: Callable[[Tensor], Tensor]) -> Tensor:
    """How many observations each of some checked weights stands for.

    Whole numbers in a table of counts are counts already. Any other weights are relative, and are
    scaled to add up to the number of equal rows that would be as precise (Kish, 1965).

    Args:
        weights: (N,) or (N, D).
        rows: The index of those rows, with weights above 0, that show whether it is such a table.
        patterns: From that index to the rows' cells (n, P), with anything else that tells one row
            from another, such as a context. It is called only if the answer depends on them.
    """
    if not len(rows):
        return weights
    if weights.max() > 1 and (weights == weights.round()).all():
        own = weights[rows]
        experiments = (own == 0).reshape(len(rows), -1)
        cells = torch.cat([patterns(rows).cpu().double(), experiments], -1)
        if _is_table_of_counts(cells, by_row(own)):
            return weights
    relative = weights / weights.max()
    return relative * by_row(relative).sum() / by_row(relative).square().sum()


def _is_table_of_counts(cells: Tensor, counts: Tensor) -> bool:
    """Whether rows (N, P) are distinct patterns of discrete cells, as counting leaves them.

    The respondents of a survey are distinct too, once there are more possible patterns than pairs
    of rows. But a count that had met so few of the patterns would have met many of them only once
    (Good, 1953).
    """
    cells = cells.nan_to_num(math.inf)  # a hole is one more value
    log_patterns = 0.0
    for column in cells.T:
        values = column.unique()
        are_few = len(values) <= FEW_VALUES and len(values) < len(cells)
        if not (are_few or (values == values.round()).all()):
            return False
        log_patterns += math.log(len(values))
    if len(cells.unique(dim=0)) < len(cells):
        return False
    is_sparse = len(cells) >= FEW_ROWS and log_patterns > math.log(math.comb(len(cells), 2))
    return not is_sparse or float((counts == 1).double().mean()) >= SEEN_ONCE
