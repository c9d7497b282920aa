"""The handlers under which one run of a model draws or scores the latents of its rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ...._pyro_internals import is_deterministic
from ...._tensors import precise
from ...batching import Tensors
from ..sites import side_by_side
from .sites import RowSite


class RowPlate:
    """A model's plate of N rows, of which a run has n, and the sites that give each D cells."""

    def __init__(
        self,
        plate: CondIndepStackFrame | None,
        sites: Sequence[RowSite],
        nesting: int,
        like: Tensor,
    ) -> None:
        self.plate = plate
        self.nesting = nesting
        self.like = like
        self.batch_size = 1 if plate is None else plate.size
        self.size = 1 if plate is None else plate.full_size or plate.size
        self.sites = {site.name: site for site in sites}
        self.variables = [variable for site in sites for variable in site.variables]
        self.columns = side_by_side(sites)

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


class Subsampled(Messenger):
    """Gives a plate its subsample."""

    def __init__(self, plate: CondIndepStackFrame | None, index: Tensor) -> None:
        super().__init__()
        self.plate = plate
        self.index = index

    def _pyro_sample(self, msg: Any) -> None:
        if self.plate is not None and msg["name"] == self.plate.name and site_is_subsample(msg):
            msg["value"] = self.index


class RecordedCells(Messenger):
    """Keeps the cells (..., n, D) that a run draws. A site that it lacks has cells of 0."""

    def __init__(self, model: RowPlate) -> None:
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


class ScoredRows(Messenger):
    """Gives the rows' latents the ``cells`` (..., n, D), and adds up the terms of a run."""

    def __init__(
        self, model: RowPlate, given: Tensors, describe: bool = False, reveal: bool = False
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

    def results(self, kept: set[str]) -> Tensors:
        results = {"rows": self.rows, "rest": self.rest}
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


def latent_entries(message: Any) -> Tensor:
    """Where in its batch a site counts. It does not under a mask, nor outside a column's holes."""
    entries = torch.as_tensor(message["infer"].get("holes", True))
    return entries if message["mask"] is None else entries & message["mask"]
