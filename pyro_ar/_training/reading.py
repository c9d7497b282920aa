"""Reading rows for ``fit``: one pass checks them all, and keeps a sample to start from."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._evidence import Cells, Evidence
from .._models.module import DensityModule, Sample, internals
from .._models.objective import Batch
from .._tensors import thinned
from .._variables import Noise, Schema
from .._variables.casting import cast
from .encoders import fixed_features
from .rows import Rows, systematic
from .sources import Raw, RowFormat, source_of

SPREAD_ROWS = 128  # enough to find the median and the lowest tenth of the losses


class Kept(NamedTuple):
    """Rows with random keys, of which the lowest make a uniform sample."""

    keys: Tensor
    x: Tensor
    context: Tensor  # with no columns, if there is none
    weight: Tensor


class RowReader:
    """Turns what a user passes into ``Rows``, and starts a module from them."""

    noun = "rows"

    def __init__(self, form: RowFormat, noise: Noise) -> None:
        self.form = form
        self.for_workers = Noise(noise.next_seed())

    def read(self, name: str, data: Any, context: Any, weights: Any = None) -> Rows:
        source = source_of(name, self.form, data, context, self.for_workers)
        return Rows(name, self.form, source, weights)

    @torch.enable_grad()  # so that a context shows whether it requires gradients
    def check(self, train: Rows, valid: Rows | None, held_out: bool) -> Sample:
        """Rows ``held_out`` of the data count towards the units, which must suit both parts."""
        kept = [_validate(train)]
        if valid is not None:
            others = _validate(valid)
            kept += [others] if held_out else []
        if train.count + (valid.count if valid and held_out else 0) < 2:
            raise ValueError(f"too few rows to fit: found {train.count}, expected at least 2")
        whole = _joined([_by_weight(part) for part in kept])
        if whole.x.isnan().all() and not any(rows.has_regions for rows in (train, valid) if rows):
            raise ValueError("every cell of data is NaN, so there is nothing to fit")
        context = None if self.form.context_shape is None else whole.context
        return Sample(whole.x, context, len(kept[0].x), _design_effect(train, kept[0].weight))

    def initialize(self, model: DensityModule, outer: nn.Module, sample: Sample) -> None:
        """Start a model, which is the ``outer`` module itself or lies behind an encoder in it."""
        if model is not outer and sample.context is not None:
            sample = sample._replace(context=fixed_features(outer, model, sample.context))
        internals(model).initialize(sample)

    def typical_batch(self, sample: Sample) -> Batch:
        context = None if sample.context is None else thinned(sample.context, SPREAD_ROWS)
        return Batch(Cells(thinned(sample.x, SPREAD_ROWS)), context)


def _validate(rows: Rows) -> Kept:
    form = rows.form
    limit = form.sample_size
    noise = Noise(0)
    kept: list[Kept] = []
    count = 0
    for raw, index in rows.read(rows.chunks()):
        if not count and isinstance(raw.context, Tensor) and raw.context.requires_grad:
            _warn_of_detached_context()
        x = _checked(rows, raw, index)
        context = form.checked_contexts(rows.name, raw.context, x)
        keys = noise.uniform(torch.empty(len(x), device="cpu"))
        weight = torch.ones_like(keys) if index is None else rows.row_weights(index)
        kept.append(Kept(keys, x, x[:, :0] if context is None else context, weight))
        count += len(x)
        if sum(len(part.x) for part in kept) > 2 * limit:
            kept = [_lowest(_joined(kept), limit)]
    if not count:
        raise ValueError(f"too few rows to fit: {rows.name} has none")
    rows.count = count
    return _lowest(_joined(kept), limit)


def _checked(rows: Rows, raw: Raw, index: Tensor | None) -> Tensor:
    """The rows (n, D), with a value from its range in each censored cell."""
    form = rows.form
    x = rows.checked_cells(raw)
    if not isinstance(raw.data, Evidence):
        rows.has_holes |= checks.has_nan(x)
        return x
    for bounds in (raw.data.low, raw.data.high):
        if bounds is not None:
            cast(form.schema, rows.name, bounds.where(bounds.isfinite(), math.nan), x.dtype)
    batch = rows.batch(raw, index)
    _refuse_contradictions(rows, batch)
    rows.has_holes |= bool((batch.cells.known.isnan() & ~batch.cells.restricted()).any())
    rows.has_regions |= bool(batch.cells.regions)
    return _filled(form.schema, batch.cells)


def _refuse_contradictions(rows: Rows, batch: Batch) -> None:
    cells = batch.cells
    restricted = cells.restricted()
    for column, region in cells.regions.items():
        label = rows.form.schema.label(column)
        cell = cells.known[:, column]
        if (outside := ~cell.isnan() & ~region.contains(cell)).any():
            raise ValueError(
                f"{label} of {rows.name} holds {float(cell[outside][0]):.9g}, which lies outside "
                "its own range or set; write NaN in a censored cell, and no bounds on a known one"
            )
        if cells.weights is not None and (cells.weights[restricted[:, column], column] != 1).any():
            raise ValueError(
                f"weights gives a censored cell in {label} less than the highest weight of its "
                "row; only a known cell can weigh less"
            )


def _filled(schema: Schema, cells: Cells) -> Tensor:
    x = cells.known.clone()
    for column, region in cells.regions.items():
        variable = schema.variables[column]
        bounds = torch.stack([region.low, region.high])
        guess = bounds.where(bounds.isfinite(), math.nan).nanmean(0).clamp(*variable.bounds)
        guess = guess.round() if variable.discrete else guess
        x[:, column] = guess.where(x[:, column].isnan(), x[:, column])
    return x


def _by_weight(kept: Kept) -> Kept:
    """As many rows again, each repeated in proportion to its weight."""
    if (kept.weight == kept.weight[0]).all():
        return kept
    return _chosen(kept, systematic(kept.weight))


def _design_effect(rows: Rows, weights: Tensor) -> float:
    """Kish's, for a sample that repeats rows by their weights (n,)."""
    if rows.has_regions or (rows.weights is not None and rows.weights.dim() == 2):
        return math.inf
    return float(weights.square().mean() / weights.mean().square())


def _joined(parts: list[Kept]) -> Kept:
    if len(parts) == 1:
        return parts[0]
    return Kept(*(torch.cat(pieces) for pieces in zip(*parts, strict=True)))


def _lowest(kept: Kept, limit: int) -> Kept:
    if len(kept.keys) <= limit:
        return kept
    return _chosen(kept, kept.keys.topk(limit, largest=False).indices)


def _chosen(kept: Kept, index: Tensor) -> Kept:
    return Kept(*(tensor.index_select(0, index.to(tensor.device)) for tensor in kept))


def _warn_of_detached_context() -> None:
    warnings.warn(
        "the context requires gradients, but fit treats it as fixed data, so whatever computed it "
        "is not trained; to train that too, fit nn.Sequential(encoder, module) on the raw context, "
        "or else pass context.detach()",
        stacklevel=7,
    )
