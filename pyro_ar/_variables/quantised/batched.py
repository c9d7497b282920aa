"""All the quantised columns of a row, in a few large operations rather than many small ones."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._tensors import constant, log_sum_by_group, take
from ..row import Outputs
from ..schema import Schema
from .conditional import Parameters
from .grid import stacked
from .statistics import StatisticArrays
from .variable import Quantised


class QuantisedColumns:
    """Where the C quantised columns of a schema have their cells, inputs and outputs."""

    def __init__(self, schema: Schema) -> None:
        own = {k: v for k, v in enumerate(schema) if isinstance(v, Quantised)}
        self.schema = schema
        self.columns = np.array(list(own), int)
        self.others = np.setdiff1d(range(len(schema)), self.columns)
        self.sources = np.full(schema.outputs, -1)  # (O,), the column whose value belongs there
        if not own:
            return
        rows = []
        for column, variable in own.items():
            lengths = [len(variable.partners), len(variable.spikes), len(variable.partners)]
            parts = np.split(schema.output_index(np.array([column])), np.cumsum(lengths))
            self.sources[parts[0]] = variable.partners
            rows.append([part.tolist() for part in parts])
        slots, spikes, copies, mixtures = zip(*rows, strict=True)
        self.arrays = StatisticArrays(list(own.values()))
        self.slots = stacked(slots, schema.outputs).T.astype(int)  # (P, C), padded past the end
        self.spike_outputs = np.concatenate(spikes).astype(int)  # (S,), of all the columns
        self.spike_owners = np.arange(len(own)).repeat(list(map(len, spikes)))
        self.spike_values = np.concatenate([variable.spikes for variable in own.values()])
        padded = [stacked(part, 0) for part in (copies, mixtures)]
        self.outputs = np.hstack(padded).T.astype(int)  # (M, C)
        self.inputs = self._inputs()
        other_types = [schema.variables[column] for column in self.others]
        self.other_schema = Schema(other_types, range(len(other_types))) if other_types else None

    def encode(self, x: Tensor, z: Tensor) -> Tensor:
        """Each column's encoding and features (..., I), for rows and their standardised form."""
        features = self.arrays.like(x).features(take(x, self.columns)).flatten(-2)
        features = features.to(z.dtype).expand(*z.shape[:-1], -1)
        return take(torch.cat([self.schema.encode(z), features], -1), self.inputs)

    def log_probs(
        self, predicted: Outputs, copied: Tensor | None, x: Tensor, training: bool = False
    ) -> Tensor:
        """``predicted.log_prob(x)``, in the outputs' own precision.

        The copy sources' values come from ``copied`` (..., O), so the outputs need not hold them.
        All the arguments have as many batch dimensions.
        """
        terms = [self._own(predicted, copied, x, training)]
        if self.other_schema is not None:
            outputs = take(predicted.outputs, self.schema.output_index(self.others))
            if self.other_schema.any_scaled:
                outputs = outputs.to(x.dtype)
            others = Outputs(self.other_schema, outputs, predicted.units.columns(self.others))
            terms.append(others.log_prob(take(x, self.others)).expand(*terms[0].shape[:-1], -1))
        place = np.argsort(np.append(self.columns, self.others))
        return take(torch.cat([term.to(x.dtype) for term in terms], -1), place)

    def _own(self, predicted: Outputs, copied: Tensor | None, x: Tensor, training: bool) -> Tensor:
        statistics = self.arrays.like(x)
        located = statistics.locate(take(x, self.columns))
        units = predicted.units.columns(self.columns)
        outputs = _gathered(predicted.outputs, self.outputs)
        copied = x[..., :0] if copied is None else F.pad(copied, (0, 1), value=math.nan)
        points = _gathered(copied, self.slots)
        if len(points):
            points = statistics.grid.meant(points.detach())
        if len(self.spike_owners):
            spikes, logits = self._two_spikes(predicted.outputs, located.value)
            points = torch.cat([spikes, points])
            outputs = torch.cat([logits, outputs])
        parameters = Parameters.of(statistics, points, outputs, units).truncated(training)
        return parameters.log_prob(located, units)

    def _two_spikes(self, outputs: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The points and logits (2, ..., C) of the spike on each value, and of all the others.

        That is all that a score needs, however many spikes a column has. An absent one is NaN.
        """
        count = len(self.columns)
        elsewhere = take(values, self.spike_owners) != constant(self.spike_values, values)
        groups = count * elsewhere + constant(self.spike_owners, values)
        present = groups.new_zeros(*groups.shape[:-1], 2 * count).scatter(-1, groups, 1) > 0
        points = torch.cat([values, torch.full_like(values, math.inf)], -1).where(present, math.nan)
        logits = log_sum_by_group(take(outputs, self.spike_outputs), groups, 2 * count)
        points, logits = (
            both.unflatten(-1, (2, count)).movedim(-2, 0) for both in (points, logits)
        )
        return points, logits

    def _inputs(self) -> np.ndarray:
        """The place (I,) of each input, among the encodings and then the padded features."""
        schema = self.schema
        most = max(variable.feature_count for variable in schema)
        places = [list(range(*schema.input_start[k : k + 2])) for k in range(len(schema))]
        for k, column in enumerate(self.columns):
            first = schema.inputs + k * most
            places[column] += range(first, first + schema.variables[column].feature_count)
        return np.concatenate(places)


@functools.lru_cache(maxsize=1024)
def quantised_columns(schema: Schema) -> QuantisedColumns:
    """Kept, since a network asks for those of the row and of each column at every step."""
    return QuantisedColumns(schema)


def _gathered(rows: Tensor, index: np.ndarray) -> Tensor:
    """The entries (M, ..., C) of rows (..., O) at an index (M, C)."""
    return take(rows, index.ravel()).unflatten(-1, index.shape).movedim(-2, 0).contiguous()
