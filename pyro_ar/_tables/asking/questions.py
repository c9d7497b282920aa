"""A user's ``given``, ``event`` and ``do``, as a model reads them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from ..._evidence import Evidence
from ..._models.base import Density
from ..._networks.distribution import BayesianNetwork
from ..columns.column import TableColumn
from ..reading.frames import as_frame, is_frame, keyed_by_column
from ..reading.layout import Layout

Given: TypeAlias = Mapping[Any, Any] | pd.Series | pd.DataFrame | None


@dataclass(frozen=True)
class Question:
    """What is known of N rows."""

    evidence: Evidence  # (N, D)
    index: pd.Index | None  # of a frame; None for one row

    @property
    def known(self) -> np.ndarray:
        """The rows (N, D), with NaN in each cell that has no single value."""
        return self.evidence.known.numpy(force=True)

    @property
    def restricted(self) -> np.ndarray:
        """The cells (N, D) that have a range or a set."""
        restricted = np.zeros(self.evidence.shape, bool)
        if self.evidence.low is not None:
            restricted |= ~self.evidence.low.isnan().numpy(force=True)
        restricted[:, np.array(list(self.evidence.allowed), int)] = True
        return restricted

    @property
    def stated(self) -> np.ndarray:
        """The cells (N, D) that have a value, a range or a set."""
        return ~np.isnan(self.known) | self.restricted

    def select(self, rows: np.ndarray) -> "Question":
        return Question(self.evidence[rows], None if self.index is None else self.index[rows])


def read_given(layout: Layout, given: Given, without: Any = None) -> Question:
    """One row or, for a frame, a row for each of its own, ``without`` the column asked for."""
    if not is_frame(given):
        return Question(read_row(layout, "given", given), None)
    df = as_frame(given)
    if not set(layout.modelled) <= set(df.columns):  # an extra one may be a misspelt one
        keyed_by_column("given", dict.fromkeys(df.columns), layout.names)
    present = df.drop(columns=[without], errors="ignore")
    known = layout.encode(present.reindex(columns=layout.modelled))
    return Question(Evidence(torch.from_numpy(known)), df.index)


def read_row(layout: Layout, argument: str, cells: Any) -> Evidence:
    """One row (1, D) of values, intervals and sets."""
    if isinstance(cells, pd.Series):
        cells = cells.drop(layout.ignored, errors="ignore").dropna().to_dict()
    cells = keyed_by_column(argument, cells, layout.names)
    known, low, high = np.full((3, 1, len(layout.columns)), math.nan)
    allowed: dict[int | str, list[float]] = {}
    for name, cell in cells.items():
        k = layout.position(argument, name)
        column = layout.columns[k]
        if (limits := column.limits(cell)) is None:
            value = column.encode(column.series(cell))
            known[0, k] = (_in_event(column, value) if argument == "event" else value)[0]
        elif argument == "do":
            raise ValueError(f"do must set column {name!r} to one value, found {cell!r}")
        elif limits.allowed:
            column.require_point_masses()
            allowed[k] = limits.allowed
        else:
            low[0, k], high[0, k] = limits.low, limits.high
    return Evidence(known, low=low, high=high, allowed=allowed)


def _in_event(column: TableColumn, value: np.ndarray) -> np.ndarray:
    if np.isnan(value).any():
        raise ValueError(
            f"event holds a missing value for column {column.name!r}, but the model's rows are "
            "complete; leave the column out"
        )
    column.require_point_masses()
    return column.meant(value)


def intervened(d: Density, layout: Layout, do: Given, question: Question) -> Density:
    """The distribution under an intervention that must not contradict a question."""
    if do is None:
        return d
    forced = read_row(layout, "do", do).known[0]
    if forced.isnan().all():
        return d
    if not isinstance(d, BayesianNetwork):
        raise ValueError("do needs a causal graph; fit with edges=[(cause, effect), ...]")
    if len(clashes := ((question.evidence.known - forced).abs() > 0).nonzero()):
        name = layout.modelled[int(clashes[0, 1])]
        raise ValueError(f"column {name!r} has one value in given and another in do")
    pairs = zip(d.names, forced.tolist(), strict=True)
    return d.do({name: value for name, value in pairs if not math.isnan(value)})


def read_levels(quantiles: Any) -> list[float]:
    """One probability or several, as a list."""
    levels = np.ravel(quantiles)
    if levels.dtype.kind not in "iuf" or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles must be numbers from 0 to 1, found {quantiles!r}")
    return levels.astype(float).tolist()
