"""Prior traces: runs of a model that find its latent sites, and where a guide should start."""

import itertools
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_sample, init_to_value
from pyro.infer.autoguide.guides import prototype_hide_fn
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from ..._models.supports import CountsError
from .sites import ContinuousSite, Site, base_support, read_site

RUNS = 256
REPLAYS = 8
TAIL = 0.05  # the share of the draws, at each end, that has no say in how far a start may reach
POINT_SCALE = 0.2  # around a start that never varies; the guide halves it, to Pyro's usual 0.1
VAGUE_SCALE = 5.0  # of a constrained site's coordinates: a prior wider than this is no start
SATURATED = 60.0  # a coordinate this large belongs to a draw that has all but underflowed

InitFunction = Callable[[Any], Tensor]


class PriorTraces(NamedTuple):
    """The latent sites of a model, and their values in many runs."""

    trace: Trace  # the latent sites of the first run
    sites: list[Site]
    rows: Tensor  # (RUNS, D), where the guide should start

    def columns(self) -> list[tuple[Site, slice]]:
        """Each site, and where it lies in the row."""
        ends = itertools.accumulate(len(site.variables) for site in self.sites)
        return [
            (site, slice(end - len(site.variables), end))
            for site, end in zip(self.sites, ends, strict=True)
        ]


def trace_prior(
    model: Callable[[], Any], init_loc_fn: InitFunction, components: int
) -> PriorTraces:
    """Run ``model`` with its latent values drawn by ``init_loc_fn``."""
    found = _collect(model, _Start(init_loc_fn, ()), components)
    vague = [
        site.name
        for site, columns in found.columns()
        if site.constrained and is_vague(found.rows[:, columns])
    ]
    if vague:  # such as Gamma(0.001, 0.001), whose draws also ruin those of the sites below it
        found = _collect(model, _Start(init_loc_fn, vague), components)
    found = found._replace(rows=_winsorize(found))
    _replay(model, found, components)
    return found


def _replay(model: Callable[[], Any], found: PriorTraces, components: int) -> None:
    """Require the same sites at some starting rows, since runs from one point show no change."""
    sites = {site.name: site for site in found.sites}
    for row in found.rows[:REPLAYS]:
        values = {site.name: site.value(site.spread(row[own])) for site, own in found.columns()}
        start = _Start(init_to_value(values=values, fallback=init_to_sample), vague=())
        _require_same(sites, _read_sites(_run(model, start), components))


def _run(model: Callable[[], Any], start: "_Start") -> Trace:
    """The latent sites of one run."""
    # A prior's extreme draws may overflow the likelihood's parameters, which are of no interest.
    with poutine.block(), pyro.validation_enabled(False):
        return poutine.trace(poutine.block(start(model), prototype_hide_fn)).get_trace()


def is_vague(cells: Tensor) -> bool:
    """Whether a constrained site's draws (N, n) spread very widely, or overflow."""
    if cells.isnan().all(0).any():  # not vague but outside the support, which is an error
        return False
    return not (cells.std(0).max() <= VAGUE_SCALE and cells.abs().max() <= SATURATED)


class _Start(Messenger):
    """Gives each latent site the value of ``init_loc_fn``, where that is of use."""

    def __init__(self, init_loc_fn: InitFunction, vague: Collection[str]) -> None:
        super().__init__()
        self.init_loc_fn = init_loc_fn
        self.vague = vague

    @torch.no_grad()
    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self._value(msg).expand(msg["fn"].shape())

    def _value(self, msg: Any) -> Tensor:
        prior = msg["fn"]
        support = base_support(msg)
        if msg["name"] in self.vague:
            return _near_origin(prior, support, prior.sample())
        try:
            value = self.init_loc_fn(msg)
        except (NotImplementedError, CountsError):  # an improper prior, or a discrete site
            try:
                return prior.sample()
            except NotImplementedError:
                bounds = [bound for bound in vars(support).values() if isinstance(bound, Tensor)]
                return _near_origin(prior, support, bounds[0] if bounds else torch.empty(0))
        if not isinstance(value, Tensor):
            value = torch.as_tensor(value)
        # The dtype tells categories from counts, so it must be the prior's and not the user's.
        return value.to(prior.sample()) if support.is_discrete else value


def _near_origin(prior: Any, support: Any, like: Tensor) -> Tensor:
    """A value whose unconstrained coordinates are standard normal."""
    transform = biject_to(support)
    return transform(torch.randn_like(like.new_empty(transform.inverse_shape(prior.shape()))))


def _collect(model: Callable[[], Any], start: _Start, components: int) -> PriorTraces:
    first = _run(model, start)
    sites = _read_sites(first, components)
    if not sites:
        raise ValueError("AutoNADE found no latent site in the model, expected at least one")
    stacked = _rows_at_once(model, start, sites)
    if stacked is None:
        rows = []
        for _ in range(RUNS):
            trace = _run(model, start)
            _require_same(sites, _read_sites(trace, components))
            rows.append(_rows(trace, sites))
        stacked = torch.cat(rows)
    if not stacked.is_floating_point():
        stacked = stacked.to(torch.get_default_dtype())
    return PriorTraces(first, list(sites.values()), stacked.where(stacked.isfinite(), torch.nan))


def _rows_at_once(model: Callable[[], Any], start: _Start, sites: dict[str, Site]) -> Tensor | None:
    """All the rows from one run in an outer plate, if that shows the same sites."""

    def in_a_plate() -> None:
        with pyro.plate("_runs", RUNS, dim=-1 - rank):
            model()

    with poutine.block(), pyro.validation_enabled(False):
        rank = plate_nesting(poutine.trace(start(model)).get_trace())
    rank = max(rank, *(len(site.batch_shape) for site in sites.values()))
    try:
        with warnings.catch_warnings(action="ignore"):
            trace = _run(in_a_plate, start)
            found: dict[str, Any] = dict(trace.iter_stochastic_nodes())
            repeated = [site.repeats_in(found[name], RUNS) for name, site in sites.items()]
            if len(found) == len(sites) and all(repeated) and _last_run_agrees(model, found, sites):
                return _rows(trace, sites)
    except Exception:  # a model may fail in any way on shapes that it was not written for
        pass
    return None


def _last_run_agrees(
    model: Callable[[], Any], found: dict[str, Any], sites: dict[str, Site]
) -> bool:
    """Whether the last of some runs in a plate has the same priors alone, as it should."""
    values = {
        name: found[name]["value"][-1].reshape(site.batch_shape + site.event_shape)
        for name, site in sites.items()
    }
    alone: Any = _run(model, _Start(init_to_value(values=values), vague=())).nodes
    for name, message in found.items():
        together = message["fn"].log_prob(message["value"])[-1]
        if not torch.allclose(together, alone[name]["fn"].log_prob(values[name]), atol=1e-3):
            return False
    return True


@torch.no_grad()
def _rows(trace: Any, sites: dict[str, Site]) -> Tensor:
    cells = [site.cells(trace.nodes[name]["value"]) for name, site in sites.items()]
    # A site whose parameters are plain numbers is on the CPU, wherever the others are.
    device = next((part.device for part in cells if not part.is_cpu), "cpu")
    return torch.cat([part.to(device) for part in cells], -1)


def plate_nesting(*traces: Trace) -> int:
    """How many batch dimensions the plates of some runs use."""
    sites: list[Any] = [site for trace in traces for site in trace.nodes.values()]
    frames = [frame for site in sites for frame in site.get("cond_indep_stack", ())]
    return max((-frame.dim for frame in frames if frame.vectorized), default=0)


def _read_sites(trace: Trace, components: int) -> dict[str, Site]:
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
            raise ValueError(
                f"site {name!r} {change}, but AutoNADE needs the same sites in every run; "
                "reparameterise the model, or write an amortised guide that follows it, such as "
                "a NADEModule with the earlier sites as its context"
            )


def _change(first: Site | None, other: Site | None) -> str | None:
    if first is None or other is None:
        return "is in only some runs of the model"
    if (first.batch_shape, first.event_shape) != (other.batch_shape, other.event_shape):
        return "changes its shape between runs of the model"
    if first.variables != other.variables or first.bounds != other.bounds:
        return "changes its support between runs of the model"
    return None


def _winsorize(found: PriorTraces) -> Tensor:
    """The rows without far tails, such as a Cauchy's, and with a spread in each real column."""
    parts = []
    for site, columns in found.columns():
        cells = found.rows[:, columns]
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
