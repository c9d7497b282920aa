"""What is known about some rows: values, ranges and sets."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from . import _checks as checks
from ._variables import Region, Schema


class Evidence:
    """Rows whose unknown cells may be known to lie in a range, or in a set of values.

    ``posterior``, ``fit`` and ``NanMasked`` take it wherever they take rows with NaN, and
    ``Posterior.probability`` takes it as an event. ``evidence[rows]`` selects rows. A known cell
    outside its own range or set makes its row impossible. A range from a value to itself is that
    value.

    Args:
        known: Rows (..., D), with NaN in the unknown cells.
        low: Inclusive lower bounds that broadcast with ``known``. NaN and infinity say nothing.
        high: Inclusive upper bounds, likewise.
        allowed: For some discrete columns, each by its index or the name of its node, a list of
            values. For a finite one it may be a bool tensor (..., K), from the lowest value up.

    Attributes:
        known: (..., D), broadcast with the other arguments.
        low: (..., D), or None.
        high: (..., D), or None.
        allowed: Each column's values (M,), or its bool tensor (..., K).

    Examples:
        >>> d = ar.NADEModule([ar.Nominal(4), ar.Real()])()
        >>> unknown = torch.full((2,), torch.nan)
        >>> evidence = ar.Evidence(unknown, low=[torch.nan, 3.0], allowed={0: [1, 2]})
        >>> rows = ar.posterior(d, evidence).sample((100,))
        >>> rows[:, 0].unique(), bool(rows[:, 1].min() >= 3)
        (tensor([1., 2.]), True)
    """

    def __init__(
        self,
        known: Tensor | np.ndarray,
        *,
        low: Any = None,
        high: Any = None,
        allowed: Mapping[int | str, Any] | None = None,
    ) -> None:
        known = checks.array("known", known)
        if not known.dim():
            raise ValueError("known must have shape (..., columns), found ()")
        if not isinstance(allowed, Mapping | None):
            raise TypeError(f"allowed must map columns to values, found {type(allowed).__name__}")
        lows = _numbers("low", math.nan if low is None else low)
        highs = _numbers("high", math.nan if high is None else high)
        sets = {key: _set(key, values) for key, values in (allowed or {}).items()}

        masks = [(*mask.shape[:-1], 1) for mask in sets.values() if _is_mask(mask)]
        shapes = known.shape, lows.shape, highs.shape, *masks
        shape = checks.broadcast("known, low, high and allowed", *shapes)
        if shape[-1] != known.shape[-1]:
            raise ValueError(f"low and high must broadcast to {tuple(known.shape)}, found {shape}")
        self.known = known.expand(shape)
        self.low = None if low is None else lows.expand(shape)
        self.high = None if high is None else highs.expand(shape)
        self.allowed = {
            key: own.expand(*shape[:-1], own.shape[-1]) if _is_mask(own) else own
            for key, own in sets.items()
        }

    @property
    def shape(self) -> torch.Size:
        """(..., D)."""
        return self.known.shape

    def __len__(self) -> int:
        return len(self.known)

    def __getitem__(self, rows: Any) -> "Evidence":
        index = (*rows, slice(None)) if isinstance(rows, tuple) else (rows, slice(None))
        return Evidence(
            self.known[index],
            low=None if self.low is None else self.low[index],
            high=None if self.high is None else self.high[index],
            allowed={k: own[index] if _is_mask(own) else own for k, own in self.allowed.items()},
        )

    def __repr__(self) -> str:
        return f"Evidence(shape={tuple(self.shape)})"

    # Pyro takes any observation for a tensor. Its enumeration reads the first two of these, and
    # render_model calls the third for a copy to write on. They are not for users.

    @property
    def data(self) -> Tensor:
        return self.known

    def dim(self) -> int:
        return self.known.dim()

    def as_subclass(self, kind: type) -> Self:
        return copy.copy(self)


@dataclass
class Cells:
    """Evidence as one model reads it: checked, in its dtype, and on its device."""

    known: Tensor  # (..., D), NaN where unknown
    regions: dict[int, Region] = field(default_factory=dict)  # (...), of the columns that have any
    weights: Tensor | None = None  # (..., D), the weight of each known cell's log-probability

    def __len__(self) -> int:
        return len(self.known)

    @property
    def complete(self) -> bool:
        """Whether these are plain rows without a hole."""
        return not self.regions and not checks.has_nan(self.known)

    def restricted(self) -> Tensor:
        """The unknown cells (..., D) that have a range or a set."""
        restricted = torch.zeros_like(self.known, dtype=torch.bool)
        for column, region in self.regions.items():
            restricted[..., column] = region.restricts()
        return restricted & self.known.isnan()

    def possible(self) -> Tensor:
        """The rows (...) in which no known cell lies outside its own range or set."""
        possible = torch.ones_like(self.known[..., 0], dtype=torch.bool)
        for column, region in self.regions.items():
            cell = self.known[..., column]
            possible = possible & (cell.isnan() | region.contains(cell))
        return possible

    def flatten(self, shape: torch.Size) -> "Cells":
        """Broadcast to a batch shape, as N rows."""
        width = self.known.shape[-1]
        regions = {c: region.flatten(shape) for c, region in self.regions.items()}
        weights = (
            None if self.weights is None else self.weights.expand(*shape, -1).reshape(-1, width)
        )
        return Cells(self.known.expand(*shape, -1).reshape(-1, width), regions, weights)

    def select(self, rows: Tensor) -> "Cells":
        """Some of N rows."""
        regions = {column: region.select(rows) for column, region in self.regions.items()}
        return Cells(
            self.known[rows], regions, None if self.weights is None else self.weights[rows]
        )

    def within(self, regions: Mapping[int, Region]) -> Self:
        """These cells, restricted further."""
        merged = dict(self.regions)
        for column, region in regions.items():
            merged[column] = merged[column].intersection(region) if column in merged else region
        return dataclasses.replace(self, regions=merged)


def as_evidence(name: str, value: Any) -> Evidence:
    """An ``Evidence``, or rows with NaN as one."""
    return value if isinstance(value, Evidence) else Evidence(checks.array(name, value))


def cells_of(name: str, evidence: Evidence, schema: Schema, like: Tensor) -> Cells:
    """Read a user's evidence. The values of the known cells are left for the caller to check."""
    checks.ends_with(name, evidence.known, [len(schema)])
    known = evidence.known.to(like)
    regions = _regions(name, evidence, schema, like)
    for column, region in regions.items():
        pinned = (region.low == region.high) & schema.variables[column].contains(region.low)
        if pinned.any():
            own = torch.arange(len(schema), device=like.device) == column
            known = region.low[..., None].where(known.isnan() & own & pinned[..., None], known)
    return Cells(known, regions)


def event_regions(event: Evidence, schema: Schema, like: Tensor) -> dict[int, Region]:
    """An event as a region for each column that it speaks of."""
    checks.ends_with("event", event.known, [len(schema)])
    values = event.known.to(like)
    schema.check("event", values, missing=True)
    points = {}
    for column in _columns_with_any(~values.isnan()):
        _require_point_masses("event gives a value", schema, column)
        value = values[..., column]
        points[column] = _range(value, value)
    return Cells(values, _regions("event", event, schema, like)).within(points).regions


def _regions(name: str, evidence: Evidence, schema: Schema, like: Tensor) -> dict[int, Region]:
    regions = {}
    nothing = like.new_full((), math.nan).expand(evidence.shape)
    if evidence.low is not None or evidence.high is not None:
        low = nothing if evidence.low is None else evidence.low.to(like)
        high = nothing if evidence.high is None else evidence.high.to(like)
        for column in _columns_with_any(low.isfinite() | high.isfinite()):
            regions[column] = _range(low[..., column], high[..., column])
            _check_range(name, regions[column], schema, column)
    for key, allowed in evidence.allowed.items():
        column = schema.column(key)
        whole = _range(nothing[..., 0], nothing[..., 0])
        own = _set_region(name, allowed, whole, schema, column)
        regions[column] = regions.get(column, whole).intersection(own)
    return regions


def _range(low: Tensor, high: Tensor) -> Region:
    return Region(low.where(low.isfinite(), -math.inf), high.where(high.isfinite(), math.inf))


def _check_range(name: str, region: Region, schema: Schema, column: int) -> None:
    label = schema.label(column)
    variable = schema.variables[column]
    if not variable.ordered:
        raise ValueError(
            f"{name} gives a range for {label}, but {variable} has no order; use allowed=, and "
            "leave its low and high NaN"
        )
    if (empty := region.low > region.high).any():
        raise ValueError(
            f"{name} gives {label} an empty range, from {float(region.low[empty][0]):.9g} to "
            f"{float(region.high[empty][0]):.9g}"
        )


def _set_region(name: str, allowed: Tensor, whole: Region, schema: Schema, column: int) -> Region:
    label = schema.label(column)
    variable = schema.variables[column]
    _require_point_masses(f"{name} gives a set of values", schema, column)
    if _is_mask(allowed):
        if allowed.shape[-1] != variable.states:
            raise ValueError(
                f"allowed has {allowed.shape[-1]} flags for {label}, expected one for each value "
                f"of a finite variable, and it is {variable}"
            )
        values = variable.values(whole.low)
        mask = allowed.to(values.device)
    else:
        values = allowed.to(whole.low).unique()
        if not (valid := variable.contains(values)).all():
            raise ValueError(
                f"allowed lists {float(values[~valid][0]):.9g} for {label}, expected "
                f"{variable.expects()}"
            )
        mask = torch.ones_like(values, dtype=torch.bool).expand(*whole.low.shape, -1)
    if not len(values) or not mask.any(-1).all():
        raise ValueError(f"{name} gives {label} a set with no allowed value")
    return Region(whole.low, whole.high, values, mask, len(values) == variable.states)


def _require_point_masses(what: str, schema: Schema, column: int) -> None:
    if not schema.variables[column].has_point_masses:
        raise ValueError(
            f"{what} for {schema.label(column)}, but no single value of a real variable has any "
            "probability; give a range"
        )


def _columns_with_any(cells: Tensor) -> list[int]:
    return cells.reshape(-1, cells.shape[-1]).any(0).nonzero()[:, 0].tolist()


def _numbers(name: str, value: Any) -> Tensor:
    """A tensor as it is, and anything else through NumPy, which keeps Python's precision."""
    return checks.array(name, value if isinstance(value, Tensor) else np.asanyarray(value))


def _set(key: Any, values: Any) -> Tensor:
    """A bool tensor (..., K), or the values (M,) as numbers."""
    name = f"allowed[{key!r}]"
    if isinstance(values, list | tuple | set | frozenset | range):
        found = _numbers(name, list(values)).double()
    else:
        found = checks.array(f"{name}, unless a list,", values)
    if not found.dim() or (found.dim() > 1 and not _is_mask(found)):
        raise ValueError(
            f"{name} must be a list of values or a bool tensor (..., K), found {found.dtype} of "
            f"shape {tuple(found.shape)}"
        )
    return found


def _is_mask(allowed: Tensor) -> bool:
    return allowed.dtype == torch.bool
