"""Columns of labels."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._variables import Binary, Nominal, Variable
from ..._variables.pooled import Pooled
from ..._variables.quantised.penalty import falloff
from ..._variables.variable import MAX_STATES
from . import values
from .column import ColumnDistribution, Limits, Reading, TableColumn, surprise

MANY = 100  # labels, up to which a few that occur once are taken for typos
MAX_COMMON = 1000  # labels with weights of their own, which bounds the networks' size


@dataclass(frozen=True)
class Labels(TableColumn):
    """Each label has a code."""

    labels: list[Any]  # by code

    @functools.cached_property
    def codes(self) -> dict[Any, float]:
        return {label: float(code) for code, label in enumerate(self.labels)}

    @property
    def is_numeric(self) -> bool:
        return all(map(values.is_number, self.labels))

    def encode(self, series: pd.Series) -> np.ndarray:
        index, found = values.distinct(series)
        if unseen := [value for value in found if value not in self.codes]:
            known = ", ".join(map(repr, self.labels[:8])) + ", ..." * (len(self.labels) > 8)
            raise ValueError(
                f"column {self.name!r} has the unseen label {unseen[0]!r}, where fit saw {known}; "
                "correct it, set it to NaN, or refit with it among the categories of a "
                "categorical dtype or with types="
            )
        return np.append([self.codes[value] for value in found], math.nan)[index]

    def read(self, series: pd.Series) -> Reading:
        """An unseen label counts as a hole."""
        index, found = values.distinct(series)
        unknown = 0.0 if len(self.labels) == 1 else math.nan
        x = [self.codes.get(value, unknown) for value in found]
        penalty = [0.0 if value in self.codes else self._penalty(value) for value in found]
        return Reading(np.append(x, math.nan)[index], np.append(penalty, 0.0)[index])

    def objects(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        return np.fromiter(self.labels, object)[x.astype(int)]

    def limits(self, cell: Any) -> Limits | None:
        is_label = isinstance(cell, pd.Interval) and cell in self.codes
        return None if is_label else super().limits(cell)

    def between(self, interval: pd.Interval) -> Limits:
        try:
            allowed = [code for label, code in self.codes.items() if label in interval]
        except TypeError:
            allowed = []
        if not allowed:
            raise ValueError(
                f"no label of column {self.name!r} lies in {interval}; give a list of labels"
            )
        return Limits(allowed=allowed)

    def guess(self, marginal: ColumnDistribution) -> Tensor:
        return marginal.probs().argmax(-1)

    def summary(self, marginal: ColumnDistribution, levels: Sequence[float]) -> pd.DataFrame:
        probs = marginal.probs().numpy(force=True)
        shown = self.labels
        if isinstance(self.dtype, pd.CategoricalDtype) and self.dtype.ordered:
            declared = [values.plain(label) for label in self.dtype.categories]
            shown = declared if set(declared) == set(shown) else shown
        order = [int(self.codes[label]) for label in shown]
        return pd.DataFrame(probs[:, order], columns=pd.Index(shown))

    def _penalty(self, value: Any) -> float:
        """Among labels that are numbers, such as a constant, a further number is less likely."""
        if not (values.is_number(value) and all(isinstance(v, int | float) for v in self.labels)):
            return surprise(self.seen)
        distance = min(abs(value - label) for label in self.labels)
        spread = max(self.labels) - min(self.labels) or abs(self.labels[0]) or 1
        far = falloff(torch.tensor(float(distance), dtype=torch.float64, device="cpu"), spread)
        return surprise(self.seen) + float(far)


def fit_labels(series: pd.Series, asked: Variable | None) -> Labels:
    """The column for a training series, of the type ``asked`` or of one that fits its labels."""
    index, found = values.distinct(series)
    counts = dict(zip(found, np.bincount(index[index >= 0]).tolist(), strict=True))
    labels = found
    if isinstance(series.dtype, pd.CategoricalDtype):
        labels = [values.plain(label) for label in series.dtype.categories]
    states = None if asked is None else asked.states
    if all(isinstance(label, bool) for label in labels) and states in (None, 2):
        labels = [False, True]
    elif states and all(map(values.is_number, found)) and set(labels) <= set(range(states)):
        labels = list(range(states))
    if states and states != len(labels):
        raise ValueError(
            f"types makes column {series.name!r} {asked}, but it has {len(labels)} labels; use "
            "'nominal' to count them"
        )
    labels = sorted(labels, key=lambda v: ("" if values.is_number(v) else type(v).__name__, v))
    variable = shown = asked or (Binary() if len(labels) == 2 else Nominal(len(labels)))
    if len(labels) > (MAX_COMMON + 1 if asked is None else MAX_STATES):
        labels, variable = _pooled(labels, counts)
    return Labels(series.name, series.dtype, shown, variable, sum(counts.values()), labels)


def _pooled(labels: list[Any], counts: dict[Any, int]) -> tuple[list[Any], Variable]:
    """The labels with the rare ones last, and a type in which those share their weights."""
    by_count = sorted(labels, key=lambda label: -counts.get(label, 0))
    common = set(by_count[:MAX_COMMON])
    rare = [label for label in labels if label not in common]
    variable = Pooled(len(common), tuple(counts.get(label, 0.5) for label in rare))
    return [label for label in labels if label in common] + rare, variable
