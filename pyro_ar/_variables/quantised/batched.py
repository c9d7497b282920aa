"""All the quantised columns of a row, in a few large operations rather than many small ones."""

import functools
import math
from collections.abc import Sequence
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


class ColumnModes:
    """The T modes of C columns, of which a column has at most R."""

    def __init__(self, variables: Sequence[Quantised]) -> None:
        counts = np.array([len(variable.modes) for variable in variables], int)
        self.variables = variables
        self.owners = np.arange(len(variables)).repeat(counts)  # (T,), among the C
        self.numbers = np.arange(counts.sum()) - (counts.cumsum() - counts)[self.owners]  # in those
        self.table = np.array([mode for variable in variables for mode in variable.modes]).T

    def flags(self, x: Tensor) -> Tensor:
        """Whether each mode (..., T) is the nearest to its column's cell (..., C)."""
        nearest = search(constant(self._borders, x), x)
        return take_columns(nearest, self.owners) == constant(self.numbers, x)

    def log_masses(self, units: Units, own: Interval, whole: Interval) -> Tensor:
        """Those (R, C, m, ...) of the cells' ``own`` bins, under each mode within the range."""
        if not len(self.owners):
            return own.lower[0, :0]
        owners = constant(self.owners, units.loc)
        table = constant(self.table, units.loc)[..., *[None] * (units.loc.dim() - 1)]
        means, deviations, shares = table
        modes = as_components(shares.log(), means, deviations, units.map(lambda part: part[owners]))
        inside, within = (
            LOGISTIC.log_mass(modes.measure(Interval(*(end[0, 0, owners] for end in interval))))
            for interval in (own, whole)
        )
        padded = own.lower.new_zeros(self.numbers.max() + 1, *own.lower.shape[2:])
        places = constant(self.numbers, owners), owners
        return padded.index_put(places, (inside - within).to(padded.dtype))

    @functools.cached_property
    def _borders(self) -> np.ndarray:
        """Half way between each column's neighbouring modes (C, R - 1), and then infinite."""
        means = ([mean for mean, _, _ in variable.modes] or [0] for variable in self.variables)
        return stacked([edges_between(own)[1:-1] for own in means], math.inf)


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
        self.modes = ColumnModes(list(own.values()))
        owners = self.columns[np.append(self.flagged, self.modes.owners)]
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
        _, *tables = (stacked(part, -1).T for part in zip(*rows, strict=True))
        spikes, logits, _, mixtures = tables
        outputs = np.vstack(tables)  # (J + 4K, C), padded to the most points and modes
        self.outputs = outputs.clip(min=0)
        self.padding = np.where(outputs[: -2 * len(mixtures) // 3] < 0, -math.inf, 0)  # (J, C)
        self.spikes = len(spikes)
        # Where each of the Q copies lies among the padded ones (P, C).
        self.copies = np.arange(logits.size).reshape(logits.shape).T[logits.T >= 0]
        self.most_copies = len(logits)

        self.landmarks = Landmarks.of(list(own.values()), self.spikes + self.most_copies)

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
        if len(self.modes.owners):
            parts.append(self.modes.flags(value))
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
            places = constant(self.landmarks.places, x)
            owners = places % len(self.columns)
            tilts = self.landmarks.tilts(by_column.loc[owners], by_column.scale[owners]).to(dtype)
            absent = absent.flatten(0, 1).index_add(0, places, tilts).view(absent.shape)
        on_copy = on_copy.unflatten(0, (self.most_copies, len(self.columns)))
        return Placed(
            bin=own,
            whole=whole,
            absent=absent,
            spike=(spike - 1).clamp(min=0),
            elsewhere=ruled_out(torch.cat([spike == 0, ~on_copy]), dtype),
            in_modes=self.modes.log_masses(by_column, own, whole),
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


@functools.lru_cache(maxsize=1024)
def quantised_columns(schema: Schema) -> QuantisedColumns:
    """Kept, since a network asks for those of the row and of each column at every step."""
    return QuantisedColumns(schema)
