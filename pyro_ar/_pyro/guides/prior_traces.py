"""Prior traces: runs of a model that find its latent sites, and where a guide should start."""

from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from torch import Tensor

from ..batching import Tensors, map_particles
from ..handlers import Given, Run, plate_nesting, sample_sites
from .prior import MISSING, RESHAPED, InitFunction, Prior, Start, changing_site
from .sites import ContinuousSite, Site, SiteLayout, read_site

RUNS = 256
TAIL = 0.05  # the share of the draws, at each end, that has no say in how far a start may reach
POINT_SCALE = 0.2  # around a start that never varies; the guide halves it, to Pyro's usual 0.1


class PriorTraces(NamedTuple):
    """The latent sites of a model, and their values in many runs."""

    trace: Trace  # of the first run
    layout: SiteLayout
    rows: Tensor  # (RUNS, D), where the guide should start


@torch.no_grad()
def trace_prior(model: Run, init_loc_fn: InitFunction, components: int) -> PriorTraces:
    """Run ``model`` with its latent values drawn by ``init_loc_fn``."""
    first = _run(Start(init_loc_fn, None)(model))
    layout = SiteLayout(list(_read_sites(first, components).values()))
    if not layout.variables:
        raise ValueError("AutoNADE found no latent site in the model, expected at least one")
    nesting = plate_nesting(first)
    prior = Prior(model, layout, nesting, lambda _, noise: noise, init_loc_fn=init_loc_fn)
    rows = _winsorize(layout, prior.draw(RUNS))

    def require_same(values: Tensors) -> Tensors:
        trace = _run(Start(init_loc_fn, layout.device)(Given(values)(model)))
        _require_same(layout.sites, _read_sites(trace, components))
        return values

    width = max(torch.as_tensor(site["value"]).numel() for site in sample_sites(first))
    map_particles(require_same, layout.draws(rows), width)
    return PriorTraces(_latent_part(first), layout, rows)


def _run(model: Run) -> Trace:
    # A prior's extreme draws may overflow the likelihood's parameters, which are of no interest.
    with poutine.block(), pyro.validation_enabled(False):
        return poutine.trace(model).get_trace()


def _latent_part(trace: Trace) -> Trace:
    latents = Trace()
    for site in sample_sites(trace):
        if not site["is_observed"]:
            latents.add_node(site["name"], **site)
    return latents


def _read_sites(trace: Trace, components: int) -> dict[str, Site]:
    trace = _latent_part(trace)
    for name, message in trace.iter_stochastic_nodes():
        for frame in message["cond_indep_stack"]:
            if frame.size != frame.full_size:
                raise ValueError(
                    f"site {name!r} is in the subsampled plate {frame.name!r}, but AutoNADE draws "
                    "every latent at once; write an amortised guide for it, such as a NADEModule "
                    "with each row's data as its context"
                )
    return {name: read_site(message, components) for name, message in trace.iter_stochastic_nodes()}


def _require_same(first: dict[str, Site], other: dict[str, Site]) -> None:
    for name in first | other:
        if change := _change(first.get(name), other.get(name)):
            raise changing_site(name, change)


def _change(first: Site | None, other: Site | None) -> str | None:
    if first is None or other is None:
        return MISSING
    if (first.batch_shape, first.event_shape) != (other.batch_shape, other.event_shape):
        return RESHAPED
    if first.variables != other.variables or first.bounds != other.bounds:
        return "changes its support between runs of the model"
    return None


def _winsorize(layout: SiteLayout, rows: Tensor) -> Tensor:
    """The rows without far tails, such as a Cauchy's, and with a spread in each real column."""
    parts = []
    rows = rows.where(rows.isfinite(), torch.nan)
    for site, columns in layout:
        cells = rows[:, columns]
        _require_supported(site, cells)
        cells = cells.where(~cells.isnan(), cells.nanmedian(0).values)
        low = cells.quantile(TAIL, 0, interpolation="lower")
        high = cells.quantile(1 - TAIL, 0, interpolation="higher")
        finite = torch.tensor([bool(v.states) for v in site.variables], device=cells.device)
        discrete = torch.tensor([v.discrete for v in site.variables], device=cells.device)
        margin = (high - low) / 2
        margin = margin.ceil().where(discrete, margin)
        cells = cells.where(finite, cells.clamp(low - margin, high + margin))
        if isinstance(site, ContinuousSite):
            jitter = POINT_SCALE * torch.randn_like(cells)
            cells = cells + (jitter - jitter.mean(0)) * (low == high)
        parts.append(cells)
    return torch.cat(parts, -1)


def _require_supported(site: Site, cells: Tensor) -> None:
    for variable, column in zip(site.variables, cells.T, strict=True):
        known = column[~column.isnan()]
        if not len(known) or not variable.contains(known).all():
            raise ValueError(
                f"the starting values of site {site.name!r} are not inside its support; "
                "pass an init_loc_fn that gives some that are"
            )
