"""The units of a step, and its inputs from the steps before. Numbers that drift are differenced."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._models import start
from .._models.module import fit_units
from .._models.series import Series
from .._tensors import constant, take
from .._variables import Schema, Units
from .._variables.scales import Scale
from .error_correction import Design, fit_slopes

ENOUGH_STARTS = 20  # first steps, whose deviation is then known to within about a sixth
MARGIN = 2  # how far an input that does not drift is followed, over its range in training
MAX_LAGS = 24  # two years of months or a day of hours, and within a training window's burn-in
MAX_REGRESSORS = 256  # on lags, in all


class Past(NamedTuple):
    """What comes just before each of some steps (...). A row that does not exist is ignored."""

    rows: Tensor  # (..., L, D), from the previous one back
    position: Tensor  # (...), the number of earlier steps

    @classmethod
    def of(cls, series: Series, steps: Tensor, memory: int) -> "Past":
        """The last ``memory`` rows before some steps (n,) of a series."""
        back = torch.arange(1, memory + 1, device=steps.device)
        return cls(series.x[(steps[:, None] - back).clamp(min=0)], series.positions()[steps])

    @property
    def previous(self) -> Tensor:
        return self.rows[..., 0, :]

    def select(self, steps: Tensor) -> "Past":
        return Past(self.rows[steps], self.position[steps])


class Differencing(nn.Module):
    """Each table (D, 4) holds a ``Scale`` for every column.

    A random walk moves little in a step, compared with how far it ranges. So a column whose changes
    vary less than its levels is modelled around its previous value, in the units of its changes.

    A network learns nothing about where it has seen no data, and learns a long seasonal lag slowly.
    So each number is also centred on the forecast of a linear error-correction model, which holds
    everywhere, and the network models what that leaves.
    """

    level: Tensor
    change: Tensor
    first: Tensor
    differenced: Tensor  # (D,)
    level_limits: Tensor  # (2, D), the lowest and highest standardised input
    change_limits: Tensor
    slopes: Tensor | None  # (1 + p, N, N), of the N numbers on their levels and their p last steps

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
        self.register_buffer("slopes", None)

    @property
    def memory(self) -> int:
        """How many of the last rows a step's inputs and units depend on."""
        return 2 if self.slopes is None else max(len(self.slopes), 2)

    def inputs(self, past: Past) -> Tensor:
        """The previous row, the latest change of each number, and a flag for a first step."""
        position = past.position.unsqueeze(-1)
        first = (position == 0).to(past.previous.dtype)
        if not self.schema.any_scaled:
            return torch.cat([self.schema.encode(past.previous) * (1 - first), first], -1)
        level = _units(self.level).standardize(past.previous).clamp(*self.level_limits)
        change = _units(self.change).standardize(past.previous - past.rows[..., 1, :])
        change = take(change.clamp(*self.change_limits), self.numeric)
        parts = [self.schema.encode(level).where(position > 0, 0), change.where(position > 1, 0)]
        return torch.cat([*parts, first], -1)

    def units(self, past: Past) -> Units:
        """The units (..., D) in which the steps are modelled."""
        if not self.schema.any_scaled:
            return Units(self.level[:, 0], self.level[:, 1])
        later = past.position.unsqueeze(-1) > 0
        units = _units(self._modelled.where(later.unsqueeze(-1), self.first))
        origin = past.previous.where(later & self.differenced, 0)
        loc = origin + units.loc
        if self.slopes is not None:
            levels, lags = self._regressors(past, len(self.slopes) - 1)
            shift = torch.cat([levels, lags.flatten(-2)], -1) @ self.slopes.flatten(0, 1)
            shift = shift * take(units.scale, self.numeric)
            loc = loc.index_add(-1, constant(self.numeric, loc), shift)
        return Units(loc, units.scale, units.tails)

    def fit_units(self, series: Series) -> None:
        """Measure the steps, and choose which columns to difference."""
        self.slopes = None
        if not self.schema.any_scaled:
            return
        x = series.x
        later = series.positions() > 0
        before, gaps = _last_known(series)
        self.level[:] = self._table(x)
        self._admit_shifts(series, before)
        changes = self._step_by_step(x - before, gaps)
        self.change[:] = self._table(changes)
        enough = (~x[~later].isnan()).sum(0) >= ENOUGH_STARTS
        self.first[:] = self._table(x[~later]).where(enough.unsqueeze(-1), self.level)

        z = start.inliers(x, _units(self.level))
        moves = z - start.inliers(before, _units(self.level))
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

    def most_lags(self, series: Series) -> int:
        """So many that most steps have them all."""
        typical_length = int(series.lengths.repeat_interleave(series.lengths).median())
        affordable = MAX_REGRESSORS // len(self.numeric) if len(self.numeric) else 0
        return min(MAX_LAGS, typical_length // 4, affordable)

    def fit_slopes(self, x: Tensor, past: Past, context: Tensor) -> None:
        """Fit the linear model to steps (S, D), on as many lags as their past allows."""
        if not 0 < len(self.numeric) <= MAX_REGRESSORS:
            return
        step_on = Past(torch.cat([x.unsqueeze(-2), past.rows], -2), past.position + 1)
        _, steps = self._regressors(step_on, past.rows.shape[-2], absent=math.nan)
        outliers = _units(self._modelled).columns(self.numeric).beyond_knee(steps)
        steps = steps.masked_fill(outliers | (past.position == 0)[:, None, None], math.nan)
        labels = self.schema.input_index(np.flatnonzero(~self.schema.scaled))
        controls = torch.cat([take(self.inputs(past), labels), context], -1).nan_to_num()
        levels = start.inliers(past.previous, _units(self.level))
        design = Design(
            targets=steps[:, 0].cpu().double(),
            lags=steps[:, 1:].cpu().double(),
            levels=take(levels, self.numeric).cpu().double(),
            controls=controls[:, -start.MAX_REGRESSORS :].cpu().double(),
            drifts=take(self.differenced, self.numeric).cpu(),
            gain=take(self.change[:, 1] / self.level[:, 1], self.numeric).cpu().double(),
        )
        slopes = fit_slopes(design)
        self.slopes = None if slopes is None else slopes.to(self.level)

    @property
    def _modelled(self) -> Tensor:
        """The table of each column's changes if it is differenced, and otherwise of its levels."""
        return self.change.where(self.differenced.unsqueeze(-1), self.level)

    def _regressors(self, past: Past, order: int, absent: float = 0.0) -> tuple[Tensor, Tensor]:
        """The numbers' standardised levels (..., N) and last steps (..., order, N)."""
        rows = take(past.rows[..., : order + 1, :], self.numeric)
        differenced = take(self.differenced, self.numeric)
        levels = _units(self.level).columns(self.numeric).standardize(rows[..., 0, :])
        lags = rows[..., :-1, :] - rows[..., 1:, :].where(differenced, 0)
        lags = _units(self._modelled).columns(self.numeric).standardize(lags)
        reach = torch.arange(order, device=rows.device)[:, None] + differenced
        exist = reach < past.position[..., None, None]
        return levels.where(past.position.unsqueeze(-1) > 0, absent), lags.where(exist, absent)

    def _step_by_step(self, moves: Tensor, gaps: Tensor) -> Tensor:
        """Moves (S, D) over so many steps, as changes in one. A walk strays by a gap's root."""
        if not (gaps > 1).any():
            return moves
        drift = self._table(moves / gaps)[:, 0]
        return drift + (moves - drift * gaps) / gaps.sqrt()

    def _admit_shifts(self, series: Series, before: Tensor) -> None:
        """Outliers at which most sequences stay until their end are a new level, and no typos."""
        x = series.x
        units = _units(self.level)
        far = units.beyond_knee(units.standardize(x)) & units.beyond_knee(units.standardize(before))
        last = _latest_known(x)[series.lengths.cumsum(0).to(x.device) - 1].clamp(min=0)
        for column in torch.nonzero(far.gather(0, last).float().mean(0) > 0.5)[:, 0].tolist():
            known = x[~x[:, column].isnan(), column].cpu().double()
            self.level[column] = x.new_tensor(Scale(float(known.mean()), float(known.std())))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if prefix + "level" in state:  # the slopes go with the units, whatever this module had
            self.slopes = None
        if (slopes := state.get(prefix + "slopes")) is not None:
            width = len(self.numeric)
            self.slopes = self.level.new_zeros(min(len(slopes), 1 + MAX_LAGS), width, width)
        super()._load_from_state_dict(state, prefix, *args)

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


def _latest_known(x: Tensor) -> Tensor:
    """For each cell (S, D), the last row up to its own in which its column is known, or -1."""
    return torch.arange(len(x), device=x.device)[:, None].where(~x.isnan(), -1).cummax(0).values


def _last_known(series: Series) -> tuple[Tensor, Tensor]:
    """Each cell's (S, D) last known value earlier in its sequence, or NaN, and how far back."""
    x = series.x
    source = torch.nn.functional.pad(_latest_known(x)[:-1], (0, 0, 1, 0), value=-1)
    gaps = torch.arange(len(x), device=x.device)[:, None] - source
    within = gaps <= series.positions()[:, None]
    return x.gather(0, source.clamp(min=0)).where(within, math.nan), gaps.to(x.dtype)
