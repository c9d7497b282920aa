"""Drawing latent sites from a model's prior, with stand-ins where it gives no useful draws."""

from collections.abc import Callable, Iterable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide import init_to_sample
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..._chunks import chunk_size
from ..._models.supports import CountsError
from ..batching import broadcasts, particle_plate
from ..handlers import Given, Run, UntilDrawn, near_origin
from .sites import Site, SiteLayout, base_support

VAGUE_SCALE = 5.0  # of a constrained site's coordinates: a prior wider than this is no start
SATURATED = 60.0  # a coordinate this large belongs to a draw that has all but underflowed

InitFunction = Callable[[Any], Tensor]
StandIn = Callable[[Site, Tensor], Tensor]  # a site's cells, from standard normal ones


class Prior:
    """Draws rows. An improper or a very vague prior, such as Gamma(0.001, 0.001), has a stand-in.

    Args:
        model: The model, with its arguments.
        layout: Its latent sites.
        nesting: How many batch dimensions it uses.
        stand_in: What to draw instead of such a prior.
        replaced: The sites that are known to need that. ``draw`` adds those that prove vague.
        init_loc_fn: What draws the others.
    """

    def __init__(
        self,
        model: Run,
        layout: SiteLayout,
        nesting: int,
        stand_in: StandIn,
        *,
        replaced: Iterable[str] = (),
        init_loc_fn: InitFunction = init_to_sample,
    ) -> None:
        self.model = model
        self.layout = layout
        self.nesting = nesting
        self.stand_in = stand_in
        self.replaced = list(replaced)
        self.init_loc_fn = init_loc_fn
        self.broadcasts = broadcasts(self._run, nesting, layout.device)

    @torch.no_grad()
    def draw(self, count: int) -> Tensor:
        """Independent rows (count, D)."""
        rows = self._draw(count)
        vague = [
            site.name
            for site, own in self.layout
            if site.constrained and site.name not in self.replaced and _is_vague(rows[:, own])
        ]
        if not vague:
            return rows
        self.replaced += vague
        return self._draw(count)  # since their draws also ruined those of the sites below them

    def _draw(self, count: int) -> Tensor:
        # A prior's extreme draws may overflow the parameters of later sites.
        with poutine.block(), pyro.validation_enabled(False):
            if not self.broadcasts:
                return torch.cat([self._draw_together(()) for _ in range(count)])
            size = chunk_size(len(self.layout.variables))
            sizes = [min(size, count - first) for first in range(0, count, size)]
            return torch.cat([self._draw_together((own, *[1] * self.nesting)) for own in sizes])

    def _draw_together(self, outer: tuple[int, ...]) -> Tensor:
        """Rows (N, D) from one run, in plates of the shape ``outer``."""
        cells, given = {}, {}
        for name in self.replaced:
            site = self.layout.sites[name]
            noise = torch.randn(*outer, len(site.variables), dtype=site.dtype, device=site.device)
            cells[name] = self.stand_in(site, noise)
            given[name] = site.value(site.spread(cells[name]))
        run = particle_plate(outer[0], self.nesting)(self._run) if outer else self._run
        with Start(self.init_loc_fn, self.layout.device), Given(given):
            values = run()
        for site, _ in self.layout:
            found = values.get(site.name)
            shape = site.batch_shape + site.event_shape
            if found is None or (not outer and found.shape != shape):
                raise changing_site(site.name, MISSING if found is None else RESHAPED)
        rows = self.layout.rows(values)
        for name, own in cells.items():  # whose values may have overflowed
            rows[:, self.layout.columns[name]] = own.reshape(len(rows), own.shape[-1])
        return rows

    def _run(self) -> dict[str, Tensor]:
        with UntilDrawn(self.layout.sites) as drawn:
            self.model()
        return drawn.values


class Start(Messenger):
    """Gives each latent site the value of ``init_loc_fn``, where that has one."""

    def __init__(self, init_loc_fn: InitFunction, device: torch.device | None) -> None:
        super().__init__()
        self.init_loc_fn = init_loc_fn
        self.device = device

    @torch.no_grad()
    def _pyro_sample(self, msg: Any) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self._value(msg).expand(msg["fn"].shape())

    def _value(self, msg: Any) -> Tensor:
        prior = msg["fn"]
        support = base_support(msg)
        try:
            value = self.init_loc_fn(msg)
        except (NotImplementedError, CountsError):  # an improper prior, or a discrete site
            try:
                return prior.sample()
            except NotImplementedError:
                return near_origin(prior, self.device)
        if not isinstance(value, Tensor):
            value = torch.as_tensor(value)
        # The dtype tells categories from counts, so it must be the prior's and not the user's.
        return value.to(prior.sample()) if support.is_discrete else value


MISSING = "is in only some runs of the model"
RESHAPED = "changes its shape between runs of the model"


def changing_site(name: str, change: str) -> ValueError:
    """The error for a site that is not the same in every run."""
    return ValueError(
        f"site {name!r} {change}, but AutoNADE needs the same sites in every run; reparameterise "
        "the model, or write an amortised guide that follows it, such as a NADEModule with the "
        "earlier sites as its context"
    )


def _is_vague(cells: Tensor) -> bool:
    """Whether a constrained site's draws (N, n) spread very widely, or overflow."""
    is_outside = cells.isnan().all(0).any()  # the support, which is an error instead
    if is_outside or not cells.numel():
        return False
    return not (cells.std(0).max() <= VAGUE_SCALE and cells.abs().max() <= SATURATED)
