"""Finding a model's terms, column by column."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._tensors import thinned
from ..._variables import Schema, Units, Variable
from ..._variables.quantised import Quantised
from ..start import inliers
from .selection import LEAST_ROWS, Factors, Selected, of_label, of_number
from .table import NUMBER, WEIGHTS, Terms, TermTable, factors_in

MAX_ROWS = 2**15
MAX_LABELS = 8  # of one column, the commonest


class GaussianMoments(NamedTuple):
    """The standardised mean and deviation (N, D) of each number, given the others in its row."""

    mean: Tensor
    deviation: Tensor


def searched_rows(x: Tensor) -> Tensor:
    """Those of some rows (N, D) that ``find_terms`` has time for."""
    return thinned(x, MAX_ROWS)


def find_terms(
    schema: Schema,
    x: Tensor,
    units: Units,
    sources: Mapping[int, Sequence[int]],
    design_effect: float,
    gaussian: GaussianMoments | None = None,
) -> Terms:
    """The terms that rows (N, D) with holes clearly show.

    Args:
        schema: Of the rows.
        x: In the user's units.
        units: The rows' own.
        sources: For each column that may have terms, the columns of their factors.
        design_effect: See ``Sample``.
        gaussian: What the numbers' terms add to. Without it they add to a line, and leave the
            spread alone.
    """
    z = inliers(x, units).cpu().double()
    codes = [_codes(variable, cells) for variable, cells in zip(schema, z.numpy().T, strict=True)]
    # The commonest label of a column is implied by the others.
    named = [(k, code) for k, own in enumerate(codes) for code in own[not schema.scaled[k] :]]
    names = np.array(named, np.int64).reshape(-1, 2).T
    values = factors_in(z, names).numpy()
    table, weights = [], []
    for column, others in sources.items():
        own = np.isin(names[0], others)
        factors = Factors(values[:, own], names[:, own], design_effect)
        y = z[:, column].numpy()
        mean, deviation = np.zeros_like(y), None
        if not schema.scaled[column]:
            found = _of_labels(y, codes[column], factors)
        else:
            if gaussian is not None:
                mean, deviation = (part[:, column].cpu().double().numpy() for part in gaussian)
            usable = ~np.isnan(y) & ~_on_spike(schema.variables[column], x[:, column])
            found = _of_numbers(y, usable, mean, deviation, factors)
        variance = 0 if deviation is None else deviation.min() ** 2
        for code, term in found:
            table.append([(column, code), term.first, term.second])
            weights.append([*term.quadratics.flat, variance])
    by_term = np.array(table, np.int64).reshape(-1, 3, 2)
    by_weight = x.new_tensor(weights).reshape(-1, WEIGHTS).T.contiguous()
    return Terms(TermTable(*by_term.transpose(1, 2, 0).copy()), by_weight)


def _of_labels(y: np.ndarray, codes: list[int], factors: Factors) -> Iterator[tuple[int, Selected]]:
    """Each label is compared with its column's commonest one (Begg and Gray, 1984)."""
    for code in codes[1:]:
        rows = (y == code) | (y == codes[0])
        chosen = (y[rows] == code).astype(float)
        yield from ((code, term) for term in of_label(chosen, factors.best_for(chosen, rows)))


def _of_numbers(
    y: np.ndarray,
    rows: np.ndarray,
    mean: np.ndarray,
    deviation: np.ndarray | None,
    factors: Factors,
) -> Iterator[tuple[int, Selected]]:
    if rows.sum() >= LEAST_ROWS:
        own = None if deviation is None else deviation[rows]
        terms = of_number((y - mean)[rows], own, factors.best_for(y[rows], rows))
        yield from ((NUMBER, term) for term in terms)


def _codes(variable: Variable, cells: np.ndarray) -> list[int]:
    """A column's common labels, the commonest first."""
    if variable.scaled:
        return [NUMBER]
    if not (variable.one_hot or variable.states == 2):
        return []
    with_logit = cells < (variable.outputs if variable.one_hot else 2)
    codes, counts = np.unique(cells[with_logit], return_counts=True)
    common = np.argsort(-counts, kind="stable")[: min((counts >= LEAST_ROWS).sum(), MAX_LABELS)]
    return codes[common].astype(int).tolist()


def _on_spike(variable: Variable, cells: Tensor) -> np.ndarray:
    """Which cells (N,) lie outside the mixture that a term moves."""
    spikes = variable.spikes if isinstance(variable, Quantised) else ()
    return np.isin(cells.cpu().double().numpy(), spikes)
