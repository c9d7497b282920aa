"""Prior traces: runs of a model that find its latent sites, and where a guide should start."""

import contextlib
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_sample
from pyro.poutine import Trace
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..batching import Tensors, map_particles, tensors_in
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
    first = prior_trace(model, init_loc_fn)
    sites = _read_sites(first, components)
    if not any(site.variables for site in sites.values()):
        raise ValueError("AutoNADE found no latent site in the model, expected at least one")
    nesting = plate_nesting(first)
    width = max(torch.as_tensor(site["value"]).numel() for site in sample_sites(first))

    def masks_in_a_run(values: Tensors) -> Tensors:
        others = _read_sites(_run(Given(values)(model), init_loc_fn, layout.device), components)
        _require_same(sites, others)
        return {name: site.padding for name, site in others.items() if site.padding is not None}

    while True:
        layout = SiteLayout(list(sites.values()))
        prior = Prior(model, layout, nesting, lambda _, noise: noise, init_loc_fn=init_loc_fn)
        rows = _winsorize(layout, prior.draw(RUNS))
        masks = map_particles(masks_in_a_run, layout.draws(rows), width)
        padded = {name: site.padding for name, site in sites.items() if site.padding is not None}
        changing = [name for name, padding in padded.items() if (masks[name] != padding).any()]
        if not changing:
            return PriorTraces(_latent_part(first), layout, rows)
        sites |= {name: sites[name].with_padding(None) for name in changing}


@torch.no_grad()
def prior_trace(model: Run, init_loc_fn: InitFunction = init_to_sample) -> Trace:
    """One run, with its latent values drawn by ``init_loc_fn``.

    An improper prior may hold no tensor, so it starts on any device that the model uses.
    """
    watch = _DeviceWatch()
    with contextlib.suppress(RuntimeError), watch:  # such as that of mixing devices
        trace = _run(model, init_loc_fn, None)
        if watch.device is None:
            return trace
    return _run(model, init_loc_fn, watch.device)


class _DeviceWatch(TorchFunctionMode):
    """Notes any device but the CPU that a computation touches."""

    device: torch.device | None = None

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in(args):
            self.device = self.device if tensor.is_cpu or tensor.is_meta else tensor.device
        return function(*args, **(kwargs or {}))


def _run(model: Run, init_loc_fn: InitFunction, device: torch.device | None) -> Trace:
    # A prior's extreme draws may overflow the likelihood's parameters, which are of no interest.
    with poutine.block(), pyro.validation_enabled(False):
        return poutine.trace(Start(init_loc_fn, device)(model)).get_trace()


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
                    "every latent at once unless fit_guide finds that plate's rows independent; "
                    "train it by fit_guide, with the data indexed by what the plate returns, or "
                    "write an amortised guide, such as a NADEModule with each row's data as context"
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
    if first.all_variables != other.all_variables or first.bounds != other.bounds:
        return "changes its support between runs of the model"
    return None


def _winsorize(layout: SiteLayout, rows: Tensor) -> Tensor:
    """The rows without far tails, such as a Cauchy's, and with a spread in each real column."""
    parts = []
    rows = rows.where(rows.isfinite(), torch.nan)
    for site, columns in layout:
        if not site.variables:
            continue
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
