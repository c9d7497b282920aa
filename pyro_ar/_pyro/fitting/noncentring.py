"""Non-centred coordinates: a site as ``loc + scale * noise``, where earlier sites give those two.

A hierarchy's scale can hardly move while its group effects stand still, nor can they while it is
small. With the noise held instead, they move together (Papaspiliopoulos, Roberts and Sköld, 2007).
"""

import math
from collections.abc import Collection
from typing import Any

import pyro
import torch
from pyro.distributions import MaskedDistribution
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import HalfCauchy, HalfNormal, Independent, LogNormal

from ..batching import by_vmap
from ..guides.sites import ContinuousSite, Site, SiteLayout
from ..handlers import Run, UntilDrawn


class NonCentring:
    """Maps rows (P, D) to coordinates in which the sites ``names`` are their noise, and back."""

    def __init__(self, model: Run, layout: SiteLayout, names: Collection[str]) -> None:
        self.model = model
        self.layout = layout
        self.names = names

    @classmethod
    def of(cls, model: Run, layout: SiteLayout, rows: Tensor) -> "NonCentring | None":
        """For the sites whose scale depends on others, if any does at two or more rows (P, D)."""
        names = [site.name for site, _ in layout if isinstance(site, ContinuousSite)]
        whole = cls(model, layout, names)
        try:
            spreads = by_vmap(lambda row: whole._run(row, inverse=True).spreads, rows)
        except Exception:  # the prior does what vmap cannot
            return None
        names = [name for name, own in spreads.items() if (own != own[0]).any()]
        return cls(model, layout, names) if names else None

    def noise(self, rows: Tensor) -> Tensor:
        """The coordinates (P, D) of rows."""
        return by_vmap(lambda row: self._run(row, inverse=True).result(), rows)[0]

    def rows(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The rows (P, D) at coordinates, and the log-determinant (P,) of that map."""
        return by_vmap(lambda row: self._run(row, inverse=False).result(), noise)

    def _run(self, row: Tensor, inverse: bool) -> "_Mapping":
        mapping = _Mapping(self, row, inverse)
        with pyro.validation_enabled(False), UntilDrawn(self.names), mapping:
            self.model()
        return mapping


class _Mapping(Messenger):
    """Maps one row (D,), a site at a time, as the model reaches it."""

    def __init__(self, owner: NonCentring, row: Tensor, inverse: bool) -> None:
        super().__init__()
        self.owner = owner
        self.inverse = inverse
        self.mapped = {site.name: row[own] for site, own in owner.layout}
        self.log_scales: dict[str, Tensor] = {}
        self.spreads: dict[str, Tensor] = {}

    def result(self) -> tuple[Tensor, Tensor]:
        log_scales = [own.sum() for own in self.log_scales.values()]
        return torch.cat(list(self.mapped.values())), torch.stack(log_scales).sum()

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if msg["is_observed"]:
            return
        if (site := self.owner.layout.sites.get(name)) is None:
            if msg["infer"].get("enumerate"):  # any one value keeps the map a bijection
                msg["value"] = msg["fn"].enumerate_support()[0]
            return
        cells = self.mapped[name]
        if name in self.owner.names and (affine := _affine(site, msg["fn"])) is not None:
            loc, scale, self.spreads[name] = (own.to(cells) for own in affine)
            self.log_scales[name] = scale.log()
            if self.inverse:
                self.mapped[name] = (cells - loc) / scale
            else:
                self.mapped[name] = cells = loc + scale * cells
                # Where rounding swallows the noise, the prior seems so dense as to trap a particle.
                is_lost = scale < 2 * torch.finfo(cells.dtype).eps * loc.abs()
                self.log_scales[name] = scale.log().masked_fill(is_lost, -math.inf)
        msg["value"] = site.value(site.spread(cells))


def _affine(site: Site, prior: Any) -> list[Tensor] | None:
    """The location and the scale (n,) of a site's columns, and its prior's own scale, if any.

    They need not be exact, since any that earlier sites determine make a bijection.
    """
    while isinstance(prior, Independent | MaskedDistribution):
        prior = prior.base_dist
    if isinstance(prior, HalfNormal | HalfCauchy):  # whose cells are logarithms
        found = prior.scale.log(), torch.ones_like(prior.scale), prior.scale
    elif not hasattr(prior, "loc") or (site.constrained and not isinstance(prior, LogNormal)):
        return None
    elif hasattr(prior, "scale_tril"):
        diagonal = prior.scale_tril.diagonal(dim1=-2, dim2=-1)
        found = prior.loc, diagonal, diagonal
    elif hasattr(prior, "scale"):
        found = prior.loc, prior.scale, prior.scale
    else:
        return None
    return [site.columns_of(own.expand(site.batch_shape + site.event_shape))[0] for own in found]
