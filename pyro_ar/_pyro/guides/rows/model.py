"""Runs of a model that score each row's terms apart, for many particles at once."""

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

import pyro
import torch
from pyro import poutine
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ...batching import Tensors, broadcasts, by_vmap, map_particles, particle_plate
from ...handlers import Given, Run, UntilDrawn
from ..sites import SiteLayout
from .runs import Anchor, RecordedCells, RowPlate, ScoredRows, Subsampled
from .sites import RowSite


class RowBatch(NamedTuple):
    """The rows of one run. A plate insists on its size, so repeats may pad the last batch."""

    rows: Tensor  # (n,), their numbers
    counted: Tensor  # (n,), False in the padding


class RowModel(RowPlate):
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
        super().__init__(plate, sites, nesting, starts.new_empty(0))
        self.model = model
        self.layout = layout
        self.starts = starts
        self.width = width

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
            with RecordedCells(self) as recorded:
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
            with ScoredRows(self, given, describe, reveal) as scored:
                self.run(point, index)
            results = scored.results(kept)
            return results | {"rest": results["rest"] + self._log_jacobian(point)}

        given = {"cells": cells} | (known or {})
        kept = self.constant_sites if describe else set()
        with hidden(), pyro.validation_enabled(False):
            if len(cells) == 1 or not self._broadcasts:
                return map_particles(run, given, self.width)
            with particle_plate(len(cells), self.nesting):
                return run(given)

    def visit(self, point: Tensor, index: Tensor, cells: Tensor, *, validate: bool = False) -> None:
        """Run the model at one particle (n, D). Pyro may ``validate`` it and its data there."""
        with hidden(), pyro.validation_enabled(validate), ScoredRows(self, {"cells": cells}):
            self.run(point, index)

    def run(self, point: Tensor, index: Tensor) -> None:
        """Run the model on some rows (n,), at the global latents ``point`` (G,)."""
        with Given(self.layout.values(point)), Subsampled(self.plate, index):
            self.model()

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
            with ScoredRows(self, given) as scored:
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

    def _log_jacobian(self, point: Tensor) -> Tensor | int:
        """That of the map from the global latents' cells (G,) to their values."""
        terms = [site.log_jacobian(site.spread(point[own])) for site, own in self.layout]
        return sum(term.sum().to(point.device) for term in terms if isinstance(term, Tensor))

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


def hidden() -> Messenger:
    """Hides a run from the handlers around it, but for the parameters that it reads."""
    return poutine.block(hide_fn=lambda message: message["type"] != "param")
