"""Runs of a model that score each row's terms apart, for many particles at once."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ...._pyro_internals import is_deterministic
from ...._tensors import precise
from ...batching import Tensors, broadcasts, by_vmap, map_particles, particle_plate
from ...handlers import Given, Run, UntilDrawn
from ..sites import SiteLayout
from .sites import RowSite


class RowBatch(NamedTuple):
    """The rows of one run. A plate insists on its size, so repeats may pad the last batch."""

    rows: Tensor  # (n,), their numbers
    counted: Tensor  # (n,), False in the padding


class Anchor(NamedTuple):
    """What lets particles (K, n, D) follow their prior when the global latents move."""

    centre: Tensor  # of each cell's prior, when it was drawn
    spread: Tensor
    mean: Tensor  # of its posterior
    pull: Tensor  # the prior's share of the posterior's precision

    def carry(self, cells: Tensor, centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        """Move cells as a Gaussian posterior would under a new prior. Also gives the log slopes.

        This is partial non-centring (Papaspiliopoulos, Roberts and Sköld, 2007). Without it, no
        particle would lie in the neck of a funnel.
        """
        stiffening = (self.spread / spread).square()
        variance = 1 / (self.pull * stiffening + 1 - self.pull)  # relative to what it was
        offset = self.mean - self.centre + self.pull * stiffening * (centre - self.centre)
        moved = self.centre + variance * offset + variance.sqrt() * (cells - self.mean)
        return moved, variance.log() / 2


class RowModel:
    """A model whose rows are independent, given its G global latents. Each row has D cells.

    Args:
        model: The model, with its arguments.
        plate: That of the rows. Without one, all the observations are one row.
        sites: The latent sites in that plate.
        layout: The other latent sites.
        starts: Rows (R, G) of those, from their prior.
        nesting: How many batch dimensions the model uses.
        width: The numbers in the largest site of one run.
    """

    def __init__(
        self,
        model: Run,
        plate: CondIndepStackFrame | None,
        sites: Sequence[RowSite],
        layout: SiteLayout,
        starts: Tensor,
        nesting: int,
        width: int,
    ) -> None:
        self.model = model
        self.plate = plate
        self.layout = layout
        self.starts = starts
        self.nesting = nesting
        self.width = width
        self.batch_size = 1 if plate is None else plate.size
        self.size = 1 if plate is None else plate.full_size or plate.size
        self.sites = {site.name: site for site in sites}
        self.variables = [variable for site in sites for variable in site.variables]
        ends = itertools.accumulate(len(site.variables) for site in sites)
        self.columns = {
            site.name: slice(end - len(site.variables), end)
            for site, end in zip(sites, ends, strict=True)
        }
        self.like = starts.new_empty(0)

    def batches(self, rows: Tensor | None = None) -> list[RowBatch]:
        """Runs that cover some rows, by default all. Without a subsample, each run has them all."""
        every = torch.arange(self.size, device=self.like.device)
        rows = every if rows is None else rows
        if self.batch_size == self.size:
            return [RowBatch(every, torch.isin(every, rows))]
        slots = every[: self.batch_size]
        parts = rows.split(self.batch_size)
        return [RowBatch(part[slots % len(part)], slots < len(part)) for part in parts]

    @torch.no_grad()
    def draw_prior(self, point: Tensor, index: Tensor, count: int) -> Tensor:
        """Cells (count, n, D) from the prior, given the global latents ``point`` (G,)."""

        def draw() -> Tensor:
            with _Recorded(self) as recorded:
                self._run_until_drawn(point, index)
            return recorded.cells

        with hidden(), pyro.validation_enabled(False):
            if not self._prior_broadcasts:
                return torch.stack([draw() for _ in range(count)])
            with particle_plate(count, self.nesting):
                return draw().expand(count, -1, -1)

    def score(
        self,
        point: Tensor,
        index: Tensor,
        cells: Tensor,
        *,
        known: Tensors | None = None,
        describe: bool = False,
        reveal: bool = False,
    ) -> Tensors:
        """Score particles (K, n, D) under the global latents ``point`` (G,).

        ``known`` may hold the fields of an ``Anchor``, and the terms of ``constant_sites``.

        Returns:
            ``rows`` (K, n), the log joint of each row, and ``rest`` (K,), all the other terms. To
            ``describe`` adds the cells' own log ``prior`` (K, n) and, for each cell, whether it is
            ``latent`` in its row and the ``centre`` and ``spread`` of its prior, or NaN, and the
            terms of the ``constant_sites``. To
            ``reveal`` adds each site's values under ``site.key``, and the rows' log joint (K, n) of
            those values as Pyro would ``report`` it.
        """

        def run(given: Tensors) -> Tensors:
            with _Scored(self, given, describe, reveal) as scored:
                self.run(point, index)
            return scored.results(point, kept)

        given = {"cells": cells} | (known or {})
        kept = self.constant_sites if describe else set()
        with hidden(), pyro.validation_enabled(False):
            if len(cells) == 1 or not self._broadcasts:
                return map_particles(run, given, self.width)
            with particle_plate(len(cells), self.nesting):
                return run(given)

    def visit(self, point: Tensor, index: Tensor, cells: Tensor, *, validate: bool = False) -> None:
        """Run the model at one particle (n, D). Pyro may ``validate`` it and its data there."""
        with hidden(), pyro.validation_enabled(validate), _Scored(self, {"cells": cells}):
            self.run(point, index)

    def run(self, point: Tensor, index: Tensor) -> None:
        """Run the model on some rows (n,), at the global latents ``point`` (G,)."""
        with Given(self.layout.values(point)), Subsampled(self.plate, index):
            self.model()

    def holds(self, message: Any) -> bool:
        """Whether a site is one of the rows' own."""
        if self.plate is None:
            return message["is_observed"]
        return any(frame.name == self.plate.name for frame in message["cond_indep_stack"])

    def by_row(self, terms: Tensor, particles: Sequence[int]) -> Tensor:
        """The sums (*particles, n) of a site's terms (..., *batch_shape)."""
        terms = terms.reshape((1,) * (len(particles) + self.nesting - terms.dim()) + terms.shape)
        if self.plate is None or self.plate.dim is None:
            return terms.reshape(*terms.shape[: len(particles)], 1, -1).sum(-1)
        terms = terms.movedim(self.plate.dim, len(particles))
        return terms.flatten(len(particles) + 1).sum(-1) if self.nesting > 1 else terms

    @functools.cached_property
    @torch.no_grad()
    def constant_sites(self) -> set[str]:
        """The rows' sites that no global latent reaches, whose terms need not be scored again.

        Under ``vmap``, only such terms can be read as plain numbers.
        """
        if not self.layout.variables:
            return set()
        index = self.batches()[0].rows
        cells = self.draw_prior(self.starts[0], index, 1)[0]
        given = {"cells": cells} | dict.fromkeys(Anchor._fields, torch.ones_like(cells))
        found = set()

        def probe(point: Tensor) -> Tensor:
            with _Scored(self, given) as scored:
                self.run(point, index)
            for name, terms in scored.terms.items():
                with contextlib.suppress(RuntimeError):
                    terms.sum().item()
                    found.add(name)
            return point

        # A model may fail in any way under vmap. Then no site counts as constant.
        with hidden(), pyro.validation_enabled(False), contextlib.suppress(Exception):
            by_vmap(probe, self.starts[:2])
        return found

    def _run_until_drawn(self, point: Tensor, index: Tensor) -> None:
        with UntilDrawn(self.sites):
            self.run(point, index)

    @functools.cached_property
    def _broadcasts(self) -> bool:
        run = functools.partial(self.run, self.starts.median(0).values, self.batches()[0].rows)
        return broadcasts(run, self.nesting, self.like.device)

    @functools.cached_property
    def _prior_broadcasts(self) -> bool:
        point = self.starts.median(0).values
        run = functools.partial(self._run_until_drawn, point, self.batches()[0].rows)
        return self._broadcasts or broadcasts(run, self.nesting, self.like.device)


class Subsampled(Messenger):
    """Gives a plate its subsample."""

    def __init__(self, plate: CondIndepStackFrame | None, index: Tensor) -> None:
        super().__init__()
        self.plate = plate
        self.index = index

    def _pyro_sample(self, msg: Any) -> None:
        if self.plate is not None and msg["name"] == self.plate.name and site_is_subsample(msg):
            msg["value"] = self.index


class _Recorded(Messenger):
    """Keeps the cells (..., n, D) that a run draws. A site that it lacks has cells of 0."""

    def __init__(self, model: RowModel) -> None:
        super().__init__()
        self.model = model
        self.drawn: Tensors = {}

    def _pyro_post_sample(self, msg: Any) -> None:
        if msg["name"] in self.model.sites and not msg["is_observed"]:
            self.drawn[msg["name"]] = self.model.sites[msg["name"]].cells(msg)

    @property
    def cells(self) -> Tensor:
        model = self.model
        particles = next((part.shape[:-2] for part in self.drawn.values()), ())
        cells = model.like.new_zeros(*particles, model.batch_size, len(model.variables))
        for name, part in self.drawn.items():
            cells[..., model.columns[name]] = part
        return cells


class _Scored(Messenger):
    """Gives the rows' latents the ``cells`` (..., n, D), and adds up the terms of a run."""

    def __init__(
        self, model: RowModel, given: Tensors, describe: bool = False, reveal: bool = False
    ) -> None:
        super().__init__()
        self.model = model
        self.given = given
        self.describe = describe
        self.reveal = reveal
        self.cells = given["cells"]
        self.particles = self.cells.shape[:-2]
        self.rows = self.prior = self.report = precise(self.cells.new_zeros(self.cells.shape[:-1]))
        self.rest = self.rows[..., 0]
        self.values: Tensors = {}
        self.terms: Tensors = {}  # of each site in the plate
        self.descriptions: dict[str, Tensors] = {"latent": {}, "centre": {}, "spread": {}}

    def results(self, point: Tensor, kept: set[str]) -> Tensors:
        jacobians = [
            torch.as_tensor(site.log_jacobian(site.spread(point[own]))).sum().to(point.device)
            for site, own in self.model.layout
        ]
        results = {"rows": self.rows, "rest": self.rest + sum(jacobians)}
        if self.describe:
            results["prior"] = self.prior
            results["latent"] = self._joined("latent", 0) > 0
            results["centre"] = self._joined("centre", math.nan)
            results["spread"] = self._joined("spread", math.nan)
            results |= {terms_key(name): self.terms[name] for name in kept & set(self.terms)}
        if self.reveal:
            results["report"] = self.report
            for name, site in self.model.sites.items():
                value = self.values.get(name, site.valid_value)
                results[site.key] = value.expand(*self.particles, *site.shape)
        return results

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] not in self.model.sites or msg["is_observed"]:
            return
        site = self.model.sites[msg["name"]]
        own = self.model.columns[site.name]
        cells = self.cells[..., own]
        latent = site.by_row(latent_entries(msg).unsqueeze(-1).to(cells.device))
        moments = site.prior_moments(msg) if self.describe or "pull" in self.given else None
        if moments is not None and "pull" in self.given:
            anchor = Anchor(*(self.given[name][..., own] for name in Anchor._fields))
            cells, log_slopes = anchor.carry(cells, *moments)
            self.rows = self.rows + log_slopes.where(latent, 0).sum(-1)
        msg["value"], log_jacobians = site.value(cells, msg)
        self.values[site.name] = msg["value"]
        log_jacobian = log_jacobians.where(latent, 0).sum(-1)
        self.rows = self.rows + log_jacobian
        if self.describe:
            self.prior = self.prior + log_jacobian
            self.descriptions["latent"][site.name] = latent
        if self.describe and moments is not None:
            self.descriptions["centre"][site.name] = moments[0]
            self.descriptions["spread"][site.name] = moments[1]

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) or msg["mask"] is False or is_deterministic(msg):
            return
        model = self.model
        terms = self.given.get(terms_key(msg["name"]))
        if terms is None:
            terms = msg["fn"].log_prob(msg["value"])
        terms = terms.to(self.rows.device)
        if msg["mask"] is not None:
            terms = terms.where(torch.as_tensor(msg["mask"], device=terms.device), 0)
        if not model.holds(msg):
            self.rest = self.rest + model.by_row(terms * msg["scale"], self.particles).sum(-1)
            return
        self.terms[msg["name"]] = terms
        scale = msg["scale"] * (model.batch_size / model.size)  # without that of the subsample
        if self.reveal:
            self.report = self.report + model.by_row(terms * scale, self.particles)
        if "holes" in msg["infer"]:
            terms = terms.where(msg["infer"]["holes"], 0)
        self.rows = self.rows + model.by_row(terms * scale, self.particles)
        if self.describe and msg["name"] in self.values:
            self.prior = self.prior + model.by_row(terms, self.particles)

    def _joined(self, kind: str, absent: float) -> Tensor:
        parts = [self.cells[..., :0]]
        for name, own in self.model.columns.items():
            blank = torch.full_like(self.cells[..., own], absent)
            found = self.descriptions[kind].get(name)
            parts.append(blank if found is None else found.detach().to(blank).expand_as(blank))
        return torch.cat(parts, -1)


def terms_key(site: str) -> str:
    """Where a run's results hold the terms of a constant site."""
    return f"terms of {site}"


def hidden() -> Messenger:
    """Hides a run from the handlers around it, but for the parameters that it reads."""
    return poutine.block(hide_fn=lambda message: message["type"] != "param")


def latent_entries(message: Any) -> Tensor:
    """Where in its batch a site counts. It does not under a mask, nor outside a column's holes."""
    entries = torch.as_tensor(message["infer"].get("holes", True))
    return entries if message["mask"] is None else entries & message["mask"]
