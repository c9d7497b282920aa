"""Counterfactuals of a frame's rows, for a table that is a Bayesian network."""

import warnings
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd
import torch

from ..._models.base import Density, joint_of
from ..._networks.chain import NetworkChain
from ..._networks.counterfactual import propagate, rows_at_once
from ..._networks.distribution import BayesianNetwork
from ..._variables import Noise
from ..._variables.noise import RowNoise
from ..columns import values
from ..columns.column import TableColumn
from ..reading import frames
from ..reading.layout import Layout
from .completions import row_keys
from .doubt import Models
from .questions import Given, read_given, read_row, require_seen
from .rules import Draw


def counterfactual_frame(
    layout: Layout,
    d: Density,
    complete: Draw,
    df: pd.DataFrame,
    do: Given,
    count: int,
    models: Models | None,
    noise: Noise,
) -> pd.DataFrame:
    """``count`` draws of each row, indexed by (draw, index)."""
    if not isinstance(d, BayesianNetwork):
        raise ValueError(
            "counterfactual needs a causal graph; fit with edges=[(cause, effect), ...]"
        )
    assigned = _meant(layout, _read_do(layout, do, df))
    question = replace(read_given(layout, df), models=models)
    x = _meant(layout, complete(question, count, noise))
    # A closed end is at the column's most extreme training cell, which was one among so many.
    end_quantile = 1 / (1 + max(column.seen for column in layout.columns))
    chain = cast(NetworkChain, joint_of(d).chains[0])
    rows = x.reshape(-1, x.shape[-1])
    assigned = np.broadcast_to(assigned, x.shape).reshape(rows.shape)
    factual = layout.timeline.tied(rows)
    forced = layout.timeline.tied(np.where(np.isnan(assigned), rows, assigned))
    forced[np.isnan(assigned)] = np.nan
    before, after = (torch.from_numpy(own.reshape(x.shape)) for own in (factual, forced))
    keys = torch.from_numpy(row_keys(question.known, noise))
    tilts = None if models is None else models.tilts
    size = rows_at_once(chain, count)
    parts = zip(before.split(size, 1), after.split(size, 1), keys.split(size), strict=True)
    moved = [propagate(chain, a, b, RowNoise(own), end_quantile, tilts) for a, b, own in parts]
    shown = torch.cat(moved, 1).flatten(0, 1).numpy()
    kept = np.where(np.isnan(assigned), np.where(shown == factual, rows, np.nan), assigned)
    found = layout.timeline.untied(shown, kept)
    changed = found != rows
    _warn_of_extremes(
        layout, factual.reshape(x.shape), (changed & np.isnan(assigned)).reshape(x.shape)
    )

    result = df.iloc[np.tile(np.arange(len(df)), count)].reset_index(drop=True)
    for k, column in enumerate(layout.columns):
        cells = found[:, k]
        replaced = changed[:, k] | result[column.name].isna().to_numpy()
        if replaced.any():
            result[column.name] = _merged(column, result[column.name], cells, replaced)
    return result.set_axis(frames.by_draw(count, df.index))


def _read_do(layout: Layout, do: Given, df: pd.DataFrame) -> np.ndarray:
    """The values (1, D) or (N, D) that are set, with NaN in the other cells."""
    if not frames.is_frame(do):
        return read_row(layout, "do", do).known.numpy()
    by_row = frames.as_frame(do)
    if not by_row.index.equals(df.index):
        raise ValueError("a frame given as do must have the same index as the rows")
    positions = [layout.position("do", name) for name in by_row.columns]
    x = layout.encode(by_row.reindex(columns=layout.modelled))
    for k, name in zip(positions, by_row.columns, strict=True):
        require_seen(layout.columns[k], by_row[name], x[:, k])
    return x


def _meant(layout: Layout, x: np.ndarray) -> np.ndarray:
    """Rows (..., D) without rounding error, since a value's quantiles hang on equality."""
    cells = [column.meant(x[..., k].flatten()) for k, column in enumerate(layout.columns)]
    return np.stack(cells, -1).reshape(x.shape)


def _warn_of_extremes(layout: Layout, x: np.ndarray, moved: np.ndarray) -> None:
    """Warn of the cells (count, N, D) that were moved although the model cannot have made them."""
    for k, column in enumerate(layout.columns):
        low, high = column.variable.bounds
        beyond = (moved[..., k] & ((x[..., k] < low) | (x[..., k] > high))).any(0)
        if beyond.any():
            warnings.warn(
                f"column {column.name!r} is beyond its training range in {beyond.sum()} of "
                f"{len(beyond)} rows, whose counterfactuals are therefore too moderate; fit with "
                "a wider range in types=, such as Real(low=0)",
                stacklevel=4,
            )


def _merged(
    column: TableColumn, series: pd.Series, x: np.ndarray, replaced: np.ndarray
) -> pd.Series:
    """The series with some cells taken from ``x`` (N,), in a dtype that holds both kinds."""
    dtype = column.dtype  # that of the rows may be whole numbers by accident
    if pd.api.types.is_float_dtype(series.dtype) and column.is_numeric:
        dtype = series.dtype
    cells = series.to_numpy(dtype=object, copy=True)
    cells[replaced] = column.objects(x[replaced], dtype)
    return values.to_dtype(cells, dtype)
