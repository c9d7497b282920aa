"""All the quantities of a row, in a few large operations rather than many small ones."""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._tensors import take
from .grid import stacked
from .quantity import Quantity
from .row import Outputs
from .schema import Schema
from .shape import Shapes
from .spiked import Parts
from .units import UNSCALED


class Quantities:
    """Where the C quantities of a schema have their cells and their outputs."""

    def __init__(self, schema: Schema) -> None:
        own = {k: v for k, v in enumerate(schema) if isinstance(v, Quantity)}
        self.schema = schema
        self.columns = np.array(list(own), int)
        self.others = [column for column in range(len(schema)) if column not in own]
        self.partners_by_output = np.full(schema.outputs, -1)  # (O,), whose value belongs there
        if not own:
            return
        spikes, partners, mixtures = [], [], []
        for column, variable in own.items():
            lengths = np.cumsum([len(variable.partners), len(variable.spikes)])
            outputs = schema.output_index(np.array([column]))
            slots, spiked, rest = np.split(outputs, lengths)
            self.partners_by_output[slots] = variable.partners
            spikes.append(spiked.tolist())
            partners.append(rest[: len(slots)].tolist())
            mixtures.append(rest[len(slots) :].tolist())
        self.shapes = Shapes(list(own.values()))
        self.partners = stacked([v.partners for v in own.values()], -1).T.astype(int)  # (P, C)
        padded = [stacked(part, 0) for part in (spikes, partners, mixtures)]
        self.outputs = np.hstack(padded).T.astype(int)  # (M, C)
        self.inputs = self._inputs()

    def encode(self, x: Tensor, z: Tensor) -> Tensor:
        """Each column's encoding and features (..., I), for rows and their standardised form."""
        encoded = self.schema.encode(z)
        if not len(self.columns):
            return encoded
        features = self.shapes.like(x).features(take(x, self.columns)).flatten(-2)
        features = features.to(z.dtype).expand(*z.shape[:-1], -1)
        return take(torch.cat([encoded, features], -1), self.inputs)

    def log_probs(self, predicted: Outputs, x: Tensor, shown: Tensor) -> Tensor:
        """``predicted.log_prob`` of rows (N, D), in the outputs' own precision.

        The partners' values come from the ``shown`` cells, so the outputs need not hold them.
        """
        terms = [self._other(predicted, x, column) for column in self.others]
        if len(self.columns):
            terms.append(self._own(predicted, x, shown))
        place = np.argsort([*self.others, *self.columns])
        return take(torch.cat([term.to(x.dtype) for term in terms], -1), place)

    def _own(self, predicted: Outputs, x: Tensor, shown: Tensor) -> Tensor:
        shape = self.shapes.like(x)
        seen = F.pad(x.where(shown, math.nan), (1, 0), value=math.nan)
        copied = _gathered(seen, self.partners + 1)
        units = predicted.units.columns(self.columns)
        parts = Parts.of(shape, copied, _gathered(predicted.outputs, self.outputs), units)
        return parts.log_prob(shape.locate(take(x, self.columns)), units)

    def _other(self, predicted: Outputs, x: Tensor, column: int) -> Tensor:
        variable = self.schema.variables[column]
        outputs = predicted.outputs[:, self.schema.output_slice(column)]
        if variable.scaled:
            conditional = variable.conditional(outputs.to(x.dtype), predicted.units.column(column))
        else:
            conditional = variable.conditional(outputs, UNSCALED)
        return conditional.log_prob(x[:, column]).unsqueeze(-1)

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
def quantities_of(schema: Schema) -> Quantities:
    """Kept, since a network asks for those of the row and of each column at every step."""
    return Quantities(schema)


def _gathered(rows: Tensor, index: np.ndarray) -> Tensor:
    """The entries (M, N, C) of rows (N, O) at an index (M, C)."""
    return take(rows, index.ravel()).unflatten(-1, index.shape).transpose(0, 1).contiguous()
