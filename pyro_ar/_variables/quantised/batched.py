"""All the quantised columns of a row, in a few large operations rather than many small ones."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant
from ..columnar import ahead, behind, join_columns, take_columns
from ..families import LOGISTIC, Interval
from ..schema import Schema
from ..units import Units
from ..variable import Variable
from .conditional import Parameters, ruled_out
from .grid import edges_between, search, stacked
from .landmarks import Landmarks, as_components
from .statistics import Bins, StatisticArrays
from .variable import Quantised

FLAGGED = 16  # the most spikes that are inputs of their own


class Placed(NamedTuple):
    """All that the scores of C columns' cells need, apart from a network's outputs.

    Each tensor ends in (C, m, ...), for m members, or 1 if they have the same rows (...).
    """

    bin: Interval  # (2, 1, C, m, ...), on both scales
    whole: Interval  # the column's range, likewise
    absent: Tensor  # (J, C, m, ...), to add to the logits
    spike: Tensor  # (1, C, m, ...), the one spike that may lie on the cell
    elsewhere: Tensor  # (1 + P, C, m, ...), minus infinity for it and each copy if it does not
    in_modes: Tensor  # (R, C, m, ...), the log of each mode's mass in the bin
    offset: Tensor  # (C, m, ...), which turns the log of a mass into a score


class TypeGroup(NamedTuple):
    """The S columns of one type."""

    variable: Variable
    columns: np.ndarray  # (S,)
    outputs: np.ndarray  # (O, S)


class QuantisedColumns:
    """Where the C quantised columns of a schema have their cells, inputs and outputs."""

    def __init__(self, schema: Schema) -> None:
        own = {k: v for k, v in enumerate(schema) if isinstance(v, Quantised)}
        self.columns = np.array(list(own), int)
        self.other_groups = [
            TypeGroup(variable, group, schema.output_index(group).reshape(len(group), -1).T)
            for variable, group in schema.groups.items()
            if not isinstance(variable, Quantised)
        ]
        scored = [*(group.columns for group in self.other_groups), self.columns]
        self.places = np.argsort(np.concatenate(scored))  # of each column, if these come last

        copies = [len(variable.partners) for variable in own.values()]
        self.sources = np.array([k for v in own.values() for k in v.partners], int)  # (Q,)
        self.copiers = self.columns.repeat(copies)  # (Q,), the column that may copy each
        flags = [min(len(variable.spikes), FLAGGED) for variable in own.values()]
        self.flagged = np.arange(len(own)).repeat(flags)  # the owner of each flag, among the C
        modes = [len(variable.modes) for variable in own.values()]
        self.clustered = np.arange(len(own)).repeat(modes)  # the owner of each mode, likewise
        owners = self.columns[np.append(self.flagged, self.clustered)]
        self.feature_columns = np.concatenate([self.columns, self.columns, owners])
        if not own:
            return
        self.arrays = StatisticArrays(list(own.values()))
        self.least_weights = np.array([variable.least_weight for variable in own.values()])
        self.flag_numbers = np.concatenate([np.arange(count) + 1 for count in flags])

        copying = [own[column] for column in self.copiers.tolist()]
        self.copy_arrays = StatisticArrays(copying) if copying else None

        rows = []
        for column, variable in own.items():
            kinds = variable.partners, variable.spikes, variable.partners, variable.modes
            lengths = [len(kind) for kind in kinds]
            rows.append(np.split(schema.output_index(np.array([column])), np.cumsum(lengths)))
        _, spikes, logits, *rest, mixtures = (stacked(p, -1).T for p in zip(*rows, strict=True))
        outputs = np.vstack(
            [spikes, logits, *rest, mixtures]
        )  # (J + 4K, C), padded to the most points
        self.outputs = outputs.clip(min=0)
        self.padding = np.where(outputs[: -2 * len(mixtures) // 3] < 0, -math.inf, 0)  # (J, C)
        self.spikes = len(spikes)
        # Where each of the Q copies lies among the padded ones (P, C).
        self.copies = np.arange(logits.size).reshape(logits.shape).T[logits.T >= 0]
        self.most_copies = len(logits)

        variables = list(own.values())
        self.mode_numbers = np.concatenate([np.arange(count) for count in modes])
        self.means, self.deviations = (  # (C, R)
            stacked([[mode[k] for mode in v.modes] for v in variables], 1.0) for k in range(2)
        )
        borders = [edges_between([mode[0] for mode in v.modes] or [0])[1:-1] for v in variables]
        self.borders = stacked(borders, math.inf)
        self.landmarks = Landmarks.of(variables, self.spikes + self.most_copies)

    def features(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """A network's further inputs (..., F) from rows (..., D), for the ``feature_columns``.

        They are the ranks, whether each cell is on a spike, and a flag for each common spike
        and each mode.
        """
        statistics = self.arrays.like(x)
        value = statistics.grid.nearest(take_columns(x, self.columns))
        spike = statistics.spike(value)
        flags = take_columns(spike, self.flagged) == constant(self.flag_numbers, x)
        parts = [statistics.rank(value), spike > 0, flags]
        if len(self.clustered):
            mode = take_columns(search(constant(self.borders, x), value), self.clustered)
            parts.append(mode == constant(self.mode_numbers, x))
        return join_columns([part.to(dtype) for part in parts])

    def place(self, x: Tensor, units: Units, copied: Tensor, dtype: torch.dtype) -> Placed:
        """For rows (..., m, D), their conditionals' units, and their ``sources`` (..., m, Q).

        The units are applied before the numbers are rounded to ``dtype``.
        """
        statistics = self.arrays.like(x)
        cell = statistics.locate(take_columns(x, self.columns))
        shape = cell.value.shape
        by_column = units.columns(self.columns).map(lambda part: ahead(part.expand(shape)))
        own, whole = (
            Bins(*(ahead(part.expand(shape)) for part in bins)).on_both_scales(by_column, dtype)
            for bins in (cell.bin, statistics.whole)
        )
        spike = ahead(cell.spike)[None][: self.spikes]  # (1, C, m, ...), unless none has spikes
        rows = spike.shape[2:]
        absent = constant(self.padding, own.lower)[(..., *[None] * len(rows))].expand(-1, -1, *rows)
        on_copy = spike.new_zeros(self.most_copies * len(self.columns), *rows, dtype=torch.bool)
        if self.copy_arrays is not None:
            copies = ahead(self.copy_arrays.like(x).grid.meant(copied.detach()))  # (Q, m, ...)
            places = constant(self.copies, x)
            values = ahead(take_columns(cell.value, self.copies % len(self.columns)))
            on_copy = on_copy.index_copy(0, places, copies == values)
            places = places + self.spikes * len(self.columns)
            unknown = ruled_out(copies.isnan(), dtype)
            absent = absent.flatten(0, 1).index_copy(0, places, unknown).view(absent.shape)
        if len(self.landmarks.places):
            owners = constant(self.landmarks.places % len(self.columns), x)
            tilts = self.landmarks.tilts(by_column.loc[owners], by_column.scale[owners]).to(dtype)
            tilted = constant(self.landmarks.places, x)
            absent = absent.flatten(0, 1).index_add(0, tilted, tilts).view(absent.shape)
        on_copy = on_copy.unflatten(0, (self.most_copies, len(self.columns)))
        return Placed(
            bin=own,
            whole=whole,
            absent=absent,
            spike=(spike - 1).clamp(min=0),
            elsewhere=ruled_out(torch.cat([spike == 0, ~on_copy]), dtype),
            in_modes=self._in_modes(by_column, own, whole),
            offset=ahead(cell.offset(behind(on_copy.any(0)))),
        )

    def log_probs(self, placed: Placed, outputs: Tensor, training: bool = False) -> Tensor:
        """The scores (C, M, ...) of cells, under those (J + 4K, C, M, ...) of ``self.outputs``."""
        by_column = len(self.columns), *[1] * (outputs.dim() - 2)
        taper = self.arrays.like(outputs).taper.reshape(2, 1, *by_column)
        parts = Parameters.read(outputs, placed.absent, placed.whole, taper)
        if self.least_weights.any():
            parts = parts.pruned(constant(self.least_weights, outputs).reshape(by_column))
        sizes = [self.spikes, self.most_copies, len(placed.in_modes)]
        spikes, copies, modes = parts.point_weights.split(sizes)
        own_spike = spikes.gather(0, placed.spike.expand(-1, *spikes.shape[1:]))
        on_cell = torch.cat([own_spike, copies]) + placed.elsewhere
        if len(modes):
            on_cell = torch.cat([on_cell, modes + placed.in_modes])
        log_masses = parts.truncated(training).log_masses(on_cell, placed.bin)
        return log_masses.logsumexp(0) + placed.offset

    def _in_modes(self, units: Units, own: Interval, whole: Interval) -> Tensor:
        """The log of each mode's mass (R, C, m, ...) in the cells' ``own`` bins."""
        if not len(self.clustered):
            return own.lower[0, :0]
        added = (..., *[None] * (units.loc.dim() - 1))
        means, deviations = (constant(a.T, units.loc)[added] for a in (self.means, self.deviations))
        modes = as_components(means, means, deviations, units)
        inside, within = (
            LOGISTIC.log_mass(modes.measure(Interval(*(end[0] for end in interval))))
            for interval in (own, whole)
        )
        return (inside - within).to(own.lower.dtype)


@functools.lru_cache(maxsize=1024)
def quantised_columns(schema: Schema) -> QuantisedColumns:
    """Kept, since a network asks for those of the row and of each column at every step."""
    return QuantisedColumns(schema)
