"""Data validation: one pass that checks every row, and keeps a sample to start from."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks as checks
from .._evidence import Cells, Evidence
from .._models.inputs import checked_rows
from .._models.module import Sample
from .._variables import Noise, Schema
from .._variables.casting import cast
from .process_group import ProcessGroup
from .rows import Batch, Rows
from .sources import Raw

SAMPLE_CELLS = 2**24  # the most that initialisation looks at
SAMPLE_ROWS = 2**17


class Kept(NamedTuple):
    """Rows with random keys, of which the lowest make a uniform sample."""

    keys: Tensor
    x: Tensor
    context: Tensor  # with no columns, if there is none
    weight: Tensor


@torch.enable_grad()  # so that a context shows whether it requires gradients
def validate(train: Rows, valid: Rows | None, group: ProcessGroup, held_out: bool) -> Sample:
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
    if group.size > 1:
        if train.index is None or (valid is not None and valid.index is None):
            raise ValueError(
                "several processes cannot share an iterable dataset or a custom sampler"
            )
        checksum = float(whole.x.cpu().double().nansum()) + train.mean_weight
        if not (group.agree(train.count) and group.agree(checksum)):
            raise ValueError("every process must pass the same data to fit, which shards it itself")
        if train.count < group.size:
            raise ValueError(f"too few rows to fit: found {train.count} for {group.size} processes")
    context = None if train.learner.context_shape is None else whole.context
    return Sample(whole.x, context, len(kept[0].x))


def _validate(rows: Rows) -> Kept:
    learner = rows.learner
    width = learner.schema.inputs + math.prod(learner.context_shape or [0])
    limit = min(SAMPLE_ROWS, max(SAMPLE_CELLS // width, 1024))
    noise = Noise(0)
    kept: list[Kept] = []
    count = 0
    for raw, index in rows.read(rows.chunks()):
        if not count and isinstance(raw.context, Tensor) and raw.context.requires_grad:
            _warn_of_detached_context()
        x = _checked(rows, raw, index)
        context = learner.checked_contexts(rows.name, raw.context, x)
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
    learner = rows.learner
    known = raw.data.known if isinstance(raw.data, Evidence) else raw.data
    x = checked_rows(rows.name, known, learner.schema, learner.like)
    if not isinstance(raw.data, Evidence):
        rows.complete &= not checks.has_nan(x)
        return x
    for bounds in (raw.data.low, raw.data.high):
        if bounds is not None:
            cast(learner.schema, rows.name, bounds.where(bounds.isfinite(), math.nan), x.dtype)
    batch = rows.batch(raw, index)
    _refuse_contradictions(rows, batch)
    rows.complete &= batch.cells.complete
    rows.has_regions |= bool(batch.cells.regions)
    return _filled(learner.schema, batch.cells)


def _refuse_contradictions(rows: Rows, batch: Batch) -> None:
    cells = batch.cells
    restricted = cells.restricted()
    for column, region in cells.regions.items():
        label = rows.learner.schema.label(column)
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
    total = kept.weight.cumsum(0)
    levels = (torch.arange(len(total), device="cpu") + 0.5).double() / len(total)
    return _chosen(kept, torch.searchsorted(total, levels * total[-1]))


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
        stacklevel=6,
    )
