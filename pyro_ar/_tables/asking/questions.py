"""A user's ``given``, ``event`` and ``do``, as a model reads them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from ..._evidence import Evidence
from ..._models.base import Density
from ..._networks.distribution import BayesianNetwork
from ..columns import values
from ..columns.column import Limits, TableColumn
from ..columns.keys import Keys
from ..columns.numbers import Numbers
from ..reading.frames import as_frame, is_frame, keyed_by_column
from ..reading.layout import Layout
from ..times.column import Times
from .doubt import Models

Given: TypeAlias = Mapping[Any, Any] | pd.Series | pd.DataFrame | None


@dataclass(frozen=True)
class Question:
    """What is known of N rows."""

    evidence: Evidence  # (N, D)
    index: pd.Index | None  # of a frame; None for one row
    models: Models | None = None  # of the draws, unless all are the fitted model's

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
        index = None if self.index is None else self.index[rows]
        return replace(self, evidence=self.evidence[rows], index=index)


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
        if type(column) is Numbers and values.is_number(cell) and argument != "event":
            known[:, k] = column.checked(np.array([cell], float))  # as below, without a Series
            continue
        limits = column.limits(cell)
        if limits is None and argument == "event":
            limits = _as_event(column, cell)
        if limits is None:
            known[0, k] = column.encode(column.series(cell))[0]
            if argument == "do":
                require_seen(column, column.series(cell), known[:, k])
        elif argument == "do":
            raise ValueError(f"do must set column {name!r} to one value, found {cell!r}")
        elif limits.allowed is not None:
            column.require_point_masses()
            allowed[k] = limits.allowed
        else:
            low[0, k], high[0, k] = limits.low, limits.high
    return Evidence(known, low=low, high=high, allowed=allowed)


def with_given_cells(layout: Layout, rows: pd.DataFrame, given: Given) -> pd.DataFrame:
    """S draws of N rows, with those given cells put back that their encoding may have lost."""
    lossy = [
        column for column in layout.columns if isinstance(column, Keys | Times) and column.is_lossy
    ]
    if given is None or not lossy or not len(rows):
        return rows
    df = as_frame(given) if is_frame(given) else None
    for column in lossy:
        if df is None and column.name in given and column.limits(given[column.name]) is None:
            cells = column.series(given[column.name])
        elif df is not None and column.name in df:
            cells = df[column.name]
        else:
            continue
        stated = np.resize(column.as_cells(cells), len(rows))
        drawn = rows[column.name].to_numpy(dtype=object)
        rows[column.name] = values.to_dtype(np.where(pd.isna(stated), drawn, stated), column.dtype)
    return rows


def with_tied_series(layout: Layout, obs: Any) -> Any:
    """The ``obs`` of a table's sites, with Series of tied times encoded together."""
    for tie in layout.timeline.ties if isinstance(obs, Mapping) else ():
        series = {
            c.name: obs[c.name] for c in tie.columns if isinstance(obs.get(c.name), pd.Series)
        }
        if len(series) > 1:
            df = pd.DataFrame({name: own.array for name, own in series.items()})
            x = layout.true_cells(df.reindex(columns=layout.modelled), tie.positions)
            cells = dict(
                zip(layout.modelled, torch.from_numpy(layout.timeline.tied(x)).T, strict=True)
            )
            obs = {**obs, **{name: cells[name] for name in series}}
    return obs


def require_seen(column: TableColumn, series: pd.Series, x: np.ndarray) -> None:
    """Refuse an intervention whose cells (N,) hold a new key, which the model reads as a hole."""
    if len(new := series[series.notna().to_numpy() & np.isnan(x)]):
        raise ValueError(
            f"do sets column {column.name!r} to {new.iloc[0]}, which fit never saw, and its "
            "numbers act as labels; to model them as a quantity, give it the type 'integer'"
        )


def _as_event(column: TableColumn, cell: Any) -> Limits | None:
    if pd.isna(cell):
        raise ValueError(
            f"event holds a missing value for column {column.name!r}, but the model's rows are "
            "complete; leave the column out"
        )
    column.require_point_masses()
    return column.limits([cell])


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
