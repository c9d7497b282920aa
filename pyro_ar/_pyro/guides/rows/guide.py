"""The part of an ``AutoNADE`` that draws the latents in a plate of rows."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ...._pyro_internals import free_plate_dims
from ...batching import Tensors
from ...handlers import seeded
from .. import store
from .model import RowBatch
from .particles import RowSampler
from .posterior import Summary, draw_batch, draw_rows

SUMMARY_DRAWS = 1000  # behind a median or a quantile; fewer than for the global latents


class RowGuide(nn.Module):
    """Its buffers are the rows' proposals. It weighs their draws by running the model.

    That is the model with the arguments that it was fitted to, so that ``Predictive`` may be given
    None for the data.
    """

    def __init__(self, sampler: RowSampler) -> None:
        super().__init__()
        self.sampler = sampler
        self._copied: Tensors = {}
        self.register_buffer("centre", sampler.centre)
        for name, tensor in sampler.proposals.state.items():
            self.register_buffer(name, tensor)

    def forward(
        self, points: Tensor, plates: Mapping[str, pyro.plate], share: Callable[..., Any]
    ) -> Tensors:
        """Make the sites, given global latents (..., G) that were drawn in any outer plates.

        ``share`` makes a site's distribution from its value, its log-density and its event_dim.
        """
        model = self.sampler.model
        assert model.plate is not None
        outer = _outer_shape(model.nesting)
        points = points.to(model.like).reshape(math.prod(outer), points.shape[-1])
        rows = plates[model.plate.name].indices.to(points.device)
        batch = RowBatch(rows, torch.ones_like(rows, dtype=torch.bool))
        with free_plate_dims():
            values, log_density = draw_batch(self.sampler, points, batch)
        results = {}
        for name, site in model.sites.items():
            shape = (*outer, *site.batch_shape) if outer else site.site.batch_shape
            # Each entry of each site carries an equal part of its row's density.
            parts = log_density.unsqueeze(-1).expand(-1, -1, len(site.variables))
            own = site.by_site(parts / len(model.variables)).sum(-1).reshape(shape)
            value = values[name].reshape((*shape, *site.site.event_shape))
            with ExitStack() as stack:
                for frame in site.site.plates:
                    stack.enter_context(plates[frame.name])
                results[name] = pyro.sample(name, share(value, own, len(site.site.event_shape)))
        return results

    def summary(self, points: Tensor, of: Summary) -> Tensors:
        """A function of each site's draws (S, *shape), which are the same on every call."""
        with seeded(0):
            return draw_rows(self.sampler, points[:SUMMARY_DRAWS].to(self.sampler.model.like), of)

    def synchronize(self, prefix: str) -> None:
        """Copy proposals that were loaded into Pyro's store, and put these there if it has none."""
        loaded = store.loaded(prefix)
        if any(self._copied.get(name) is not value for name, value in loaded.items()):
            self.load_state_dict(loaded)
        self._copied = loaded
        if not store.held(prefix):
            store.publish(prefix, dict(self.named_buffers()))


def _outer_shape(nesting: int) -> tuple[int, ...]:
    """That of the plates around the guide, to the left of the model's own dimensions."""
    sizes = {plate.dim: plate.size for plate in get_plates() if plate.dim is not None}
    if any(dim >= -nesting for dim in sizes):
        raise ValueError(
            f"the model uses {nesting} batch dimensions, which collide with the plates around the "
            "guide; give those a lower dim"
        )
    return tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=-nesting), -nesting))
