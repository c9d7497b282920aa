"""The units of a step, and its inputs from the steps before. Numbers that drift are differenced."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._models import start
from .._models.module import fit_units
from .._tensors import take
from .._variables import Schema, Units
from .._variables.scales import Scale

ENOUGH_STARTS = 20  # first steps, whose deviation is then known to within about a sixth
MARGIN = 2  # how far an input that does not drift is followed, over its range in training


class Past(NamedTuple):
    """What comes just before each of some steps (...). A row that does not exist is ignored."""

    previous: Tensor  # (..., D)
    before_previous: Tensor  # (..., D)
    position: Tensor  # (...), the number of earlier steps


class Differencing(nn.Module):
    """Each table (D, 4) holds a ``Scale`` for every column.

    A random walk moves little in a step, compared with how far it ranges. So a column whose changes
    vary less than its levels is modelled around its previous value, in the units of its changes.
    """

    level: Tensor
    change: Tensor
    first: Tensor
    differenced: Tensor  # (D,)
    level_limits: Tensor  # (2, D), the lowest and highest standardised input
    change_limits: Tensor

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.numeric = np.flatnonzero(schema.scaled)
        self.features = schema.inputs + len(self.numeric) + 1
        for name in ("level", "change", "first"):
            self.register_buffer(name, torch.tensor(Scale()).repeat(len(schema), 1))
        self.register_buffer("differenced", torch.zeros(len(schema), dtype=torch.bool))
        unlimited = torch.tensor([[-math.inf], [math.inf]])
        for name in ("level_limits", "change_limits"):
            self.register_buffer(name, unlimited.repeat(1, len(schema)))

    def inputs(self, past: Past) -> Tensor:
        """The previous row, the latest change of each number, and a flag for a first step."""
        position = past.position.unsqueeze(-1)
        first = (position == 0).to(past.previous.dtype)
        if not self.schema.any_scaled:
            return torch.cat([self.schema.encode(past.previous) * (1 - first), first], -1)
        level = _units(self.level).standardize(past.previous).clamp(*self.level_limits)
        change = _units(self.change).standardize(past.previous - past.before_previous)
        change = take(change.clamp(*self.change_limits), self.numeric)
        parts = [self.schema.encode(level).where(position > 0, 0), change.where(position > 1, 0)]
        return torch.cat([*parts, first], -1)

    def units(self, past: Past) -> Units:
        """The units (..., D) in which the steps are modelled."""
        if not self.schema.any_scaled:
            return Units(self.level[:, 0], self.level[:, 1])
        later = past.position.unsqueeze(-1) > 0
        table = self.change.where(self.differenced.unsqueeze(-1), self.level)
        units = _units(table.where(later.unsqueeze(-1), self.first))
        origin = past.previous.where(later & self.differenced, 0)
        return Units(origin + units.loc, units.scale, units.tails)

    def fit(self, x: Tensor, past: Past) -> None:
        """Measure steps (S, D), with NaN in their holes."""
        if not self.schema.any_scaled:
            return
        later = past.position > 0
        changes = (x - past.previous)[later]
        self.level[:] = self._table(x)
        self.change[:] = self._table(changes)
        enough = (~x[~later].isnan()).sum(0) >= ENOUGH_STARTS
        self.first[:] = self._table(x[~later]).where(enough.unsqueeze(-1), self.level)

        z = start.inliers(x, _units(self.level))
        moves = (z - start.inliers(past.previous, _units(self.level)))[later]
        spread = (z - z.nanmean(0)).square().nanmean(0)
        scaled = torch.as_tensor(self.schema.scaled, device=x.device)
        self.differenced[:] = scaled & (moves.square().nanmean(0) < spread)
        # Changes that are all alike have no scale of their own.
        self.change[:, 1] = self.change[:, 1].minimum(self.level[:, 1])

        # A drifting level leaves the range that the network has seen, and is then read as its edge.
        wide = MARGIN * _range(_units(self.level).standardize(x))
        limits = _range(z).where(self.differenced, wide)
        self.level_limits[:] = limits.where(scaled, self.level_limits)
        self.change_limits[:] = MARGIN * _range(_units(self.change).standardize(changes))

    def _table(self, x: Tensor) -> Tensor:
        loc, scale, tails = fit_units(x, self.schema.variables)
        tails = x.new_tensor(Scale()[2:]).expand(len(loc), 2) if tails is None else tails
        return torch.column_stack([loc, scale, tails])


def _units(table: Tensor) -> Units:
    return Units(table[..., 0], table[..., 1], table[..., 2:])


def _range(z: Tensor) -> Tensor:
    """The lowest and highest (2, D) of standardised values (S, D), at least from -1 to 1."""
    least = z.new_tensor([[-1], [1]]).expand(2, z.shape[1])
    return torch.stack(torch.cat([z.nan_to_num(), least]).aminmax(dim=0))
