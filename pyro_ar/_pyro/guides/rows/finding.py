"""Finding a model's plate of rows: the one whose latents bear on their own row alone."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.indep_messenger import CondIndepStackFrame
from torch import Tensor

from ...handlers import Run, plate_nesting, sample_sites, seeded
from ..prior import InitFunction
from ..prior_traces import prior_trace, trace_prior
from ..sites import SiteLayout, is_improper
from .model import RowModel
from .runs import Subsampled
from .sites import RowSite

NOISE = 0.25  # of the differences between rows, by which an estimated score may err
TRIALS = 4  # random halves of the rows, whose latents are changed while the others are watched


@torch.no_grad()
def find_rows(
    model: Run, init_loc_fn: InitFunction, components: int, least_cells: int
) -> RowModel | None:
    """The model by rows, with as many of its latents in them as can be.

    It is None if no plate has ``least_cells`` of them, though one will do in a subsampled plate,
    or if a subsampled plate cannot be that of the rows.
    """
    first = prior_trace(model, init_loc_fn)
    sites = sample_sites(first)
    plates = {f.name: f for site in sites for f in site["cond_indep_stack"] if f.vectorized}
    subsampled = [plate for plate in plates.values() if plate.size != plate.full_size]
    if len(subsampled) > 1:
        return None

    def latent_cells(plate: CondIndepStackFrame) -> int:
        return sum(site["value"].numel() for site in _latents_in(first, plate))

    by_worth = sorted(plates.values(), key=lambda p: (latent_cells(p), p.size), reverse=True)
    candidates: list[CondIndepStackFrame | None] = [*subsampled] or [*by_worth, None]
    for plate in candidates:
        latents = _all_latents(model, plate, first, init_loc_fn)
        cells = sum(site["value"].numel() for site in latents.values())
        if cells < (min(least_cells, 1) if subsampled else least_cells):
            continue
        if any(map(is_improper, latents.values())):
            continue  # since such a prior has no draws to match its density
        nesting = plate_nesting(first)
        own = [RowSite(site, getattr(plate, "dim", 0), nesting) for site in latents.values()]
        if any(v.has_point_masses and not v.discrete for site in own for v in site.variables):
            continue  # as in a table's whole row, where no density can propose a point
        layout, starts = _globals(model, first, latents, init_loc_fn, components)
        width = max([1, *(torch.as_tensor(site["value"]).numel() for site in sites)])
        found = RowModel(model, plate, own, layout, starts, nesting, width)
        if _are_independent(found):
            return found
    return None


def _latents_in(trace: Trace, plate: CondIndepStackFrame | None) -> Iterator[Any]:
    for site in sample_sites(trace):
        names = [frame.name for frame in site["cond_indep_stack"]]
        if plate is not None and plate.name in names and not site["is_observed"]:
            yield site


def _all_latents(
    model: Run, plate: CondIndepStackFrame | None, first: Trace, init_loc_fn: InitFunction
) -> dict[str, Any]:
    """Those of every batch, since a site for a column's holes is only in batches with some."""
    if plate is None or plate.size == plate.full_size:
        return {site["name"]: site for site in _latents_in(first, plate)}
    assert plate.full_size is not None
    subsample: Any = first.nodes[plate.name]["value"]
    device = subsample.device
    latents: dict[str, Any] = {}
    for begin in range(0, plate.full_size, plate.size):
        index = torch.arange(begin, begin + plate.size, device=device) % plate.full_size
        trace = prior_trace(Subsampled(plate, index)(model), init_loc_fn)
        latents = {site["name"]: site for site in _latents_in(trace, plate)} | latents
    return dict(sorted(latents.items()))


def _globals(
    model: Run, first: Trace, own: dict[str, Any], init_loc_fn: InitFunction, components: int
) -> tuple[SiteLayout, Tensor]:
    """The latents outside the rows, and draws (R, G) of them in the model's widest dtype."""
    sites = sample_sites(first)
    values = [site["value"] for site in sites if isinstance(site["value"], Tensor)]
    floats = [value.dtype for value in values if value.is_floating_point()]
    dtype = functools.reduce(torch.promote_types, floats, torch.float32)
    device = next((value.device for value in values if not value.is_cpu), torch.device("cpu"))
    if all(site["is_observed"] or site["name"] in own for site in sites):
        return SiteLayout([]), torch.empty(1, 0, dtype=dtype, device=device)
    found = trace_prior(
        poutine.block(model, hide=list(own)) if own else model, init_loc_fn, components
    )
    return found.layout, found.rows.to(device, dtype)


def _are_independent(model: RowModel) -> bool:
    """Whether the latents of some rows have no effect on the terms of all else.

    A gradient shows any effect of a number, however slight. New values show that of a label.
    """
    point = model.starts.median(0).values
    index = model.batches()[0].rows

    def score(index: Tensor, cells: Tensor, seed: int = 0) -> tuple[Tensor, Tensor]:
        with seeded(seed):
            scores = model.score(point, index, cells[None])
        return scores["rows"][0], scores["rest"][0]

    cells, *others = model.draw_prior(point, index, 1 + TRIALS)
    with torch.enable_grad():
        rows, rest = score(index, cells.requires_grad_())
    for trial, other in enumerate(others if model.sites else ()):
        if trial % 2 == 0:
            changed = torch.randperm(len(index), device=index.device) % 2 == 0
        changed = ~changed
        new_rows, new_rest = score(index, other.where(changed[:, None], cells))
        if not (_same(new_rows[~changed], rows[~changed]) and _same(new_rest, rest)):
            return False
        with torch.enable_grad():
            watched = rest + rows[~changed].sum() + 0 * cells.sum()
            (slopes,) = torch.autograd.grad(watched, cells, retain_graph=True)
        if slopes[changed].nan_to_num(0).any():
            return False
    if model.batch_size == model.size:
        return True

    # The data must follow the subsample. They do not if the model picks its own batch.
    turned = score(index.flip(0), cells.flip(0), seed=1)[0].flip(0)
    if _same(score(index, cells, seed=1)[0], rows):
        return _same(turned, rows)
    # The scores are estimates, as those of NanMasked may be.
    return bool((turned - rows).abs().mean() < NOISE * (rows.flip(0) - rows).abs().mean())


def _same(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=1e-5, atol=1e-4, equal_nan=True)
