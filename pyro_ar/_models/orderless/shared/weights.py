"""The tensors of the shared network, and their start."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...._tensors import take
from ...._variables import Noise, Schema
from ...parameters import shifted_bias, weight
from .. import start
from ..gaussians import full
from ..masks import prefix_masks
from ..network import input_starts
from ..weights import Resized, Tensors, Weights
from .chain import SharedChain
from .objective import SharedObjective


class SharedWeights(Weights):
    """They have an axis of members only if there are several."""

    hidden = 192
    depth = 4
    own_order = 0.1

    def __init__(self, schema: Schema, members: int, contexts: int) -> None:
        super().__init__(schema, members, contexts)
        numeric = np.flatnonzero(schema.scaled)
        self.linked = numeric[: full.MAX_LINKED if len(numeric) > 1 else 0]
        self.starts = input_starts(schema)

    def parameters(self, hidden: int, depth: int) -> dict[str, nn.Parameter]:
        size = len(self.schema)
        members = (self.members,) if self.members > 1 else ()
        self.require_room(members, members, hidden, depth)
        std = 0.4 / math.sqrt(size + self.contexts)
        found = {
            "input_weight": weight(*members, int(self.starts[-1]), hidden, std=std),
            "mask_weight": weight(*members, size, hidden, std=std),
            **self.layers(members, members, hidden, depth),
        }
        if len(self.linked):
            found["gaussian_weight"] = weight(*members, 2 * len(self.linked), hidden, std=std)
        return found | self.context_weights(members, members, hidden, std)

    def buffers(self) -> dict[str, Tensor]:
        return super().buffers() | {"gaussian_tril": torch.eye(len(self.linked))}

    def chain(self, tensors: Tensors, context: Tensor | None) -> SharedChain:
        own = self.fields(tensors, SharedChain)
        if context is not None:
            context = context.unsqueeze(-2) if self.members > 1 else context
            for layer in ("hidden", "output"):
                context_weight = tensors[f"context_{layer}_weight"]
                own[f"{layer}_bias"] = shifted_bias(own[f"{layer}_bias"], context, context_weight)
        # A mask's cells rise and fall together, so a step in their mean would count D times.
        mask_weight = tensors["mask_weight"]
        own["mask_weight"] = mask_weight - 0.9 * mask_weight.mean(-2, keepdim=True)
        if own["gaussian_weight"] is None:
            own["gaussian_weight"] = mask_weight[..., :0, :]
        if self.members == 1:
            for name, dims in SharedChain.weight_dims.items():
                own[name] = own[name].unsqueeze(-dims)
        return SharedChain(schema=self.schema, linked=self.linked, **own)

    def start(self, tensors: Tensors, x: Tensor, design_effect: float) -> Resized:
        with_units = self.schema.scaled.repeat(np.diff(self.starts))  # a number's features too
        start.set_input_units(self.chain(tensors, None), x, with_units)
        if len(self.linked):
            self.start_gaussian(tensors, x)
        shown = prefix_masks(self.schema, x, 0.0, Noise(0))
        chain = self.chain(tensors, None)
        tensors["output_bias"][...] = start.output_bias(chain, x, shown, ~shown, {})
        return {}

    def start_gaussian(self, tensors: Tensors, x: Tensor) -> None:
        """Choose its columns, and fit it."""
        z = start.standardised(tensors, x)
        numeric = np.flatnonzero(self.schema.scaled)
        if len(numeric) > len(self.linked):
            self.linked = numeric[full.tightest(take(z, numeric)).numpy()]
            tensors["linked"].copy_(torch.as_tensor(self.linked))
        loc, covariance = full.fit(take(z, self.linked))
        tensors["gaussian_loc"].copy_(loc)
        tensors["gaussian_tril"].copy_(torch.linalg.cholesky(covariance))
        tensors["shifted"].copy_(start.shifted_numbers(self.schema, x, self.linked, covariance))

    def objective(
        self, module: nn.Module, tensors: Callable[[], Tensors], **options: Any
    ) -> SharedObjective:
        sources = len(self.schema) + self.contexts
        return SharedObjective(module, sources=sources, members=self.members, **options)
