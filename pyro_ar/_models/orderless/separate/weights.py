"""The tensors of the separate networks, and their start."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...._tensors import take
from ...._variables import Schema
from ...parameters import shifted_bias, weight
from ...terms import NO_TERMS, Terms, stored_terms
from .. import start
from ..gaussians import factors, full, indicators
from ..gaussians.row import NO_INDICATORS
from ..network import input_starts
from ..weights import Resized, Tensors, Weights
from . import wiring
from .chain import SeparateChain
from .objective import SeparateObjective
from .start import clear_terms, quantile_knots, screened, unexplained_shares

MAX_SEPARATE = 1024  # columns: the screen and the factor analysis take their square and cube
MAX_FULL = 64  # numeric columns, above which the Gaussian has factors


class SeparateWeights(Weights):
    """The Gaussian's buffers have room for as many labels or factors as any data may bring."""

    hidden = 32
    depth = 1
    own_order = 0.25

    def __init__(self, schema: Schema, members: int, contexts: int) -> None:
        if len(schema) > MAX_SEPARATE:
            raise ValueError(
                f"shared=False takes at most {MAX_SEPARATE:,} columns, found {len(schema):,}; "
                "use shared=True"
            )
        super().__init__(schema, members, contexts)
        self.linked = np.flatnonzero(schema.scaled)
        self.starts = input_starts(schema, SeparateChain.bins)
        self.wiring = wiring.Wiring(schema, self.starts, wiring.neighbours(len(schema)))
        self.has_factors = len(self.linked) > MAX_FULL
        self.factors = 1  # how many are in use
        self.indicators = NO_INDICATORS  # the columns and codes of those in use
        self.term_table = NO_TERMS

    def parameters(self, hidden: int, depth: int) -> dict[str, nn.Parameter]:
        members = (self.members,)
        networks = (self.members, len(self.schema))
        self.require_room(members, networks, hidden, depth)
        std = 0.4 / math.sqrt(self.wiring.width + self.contexts)
        return {
            "input_weight": weight(*networks, self.wiring.width, hidden, std=std),
            **self.layers(members, networks, hidden, depth),
            **self.context_weights(members, networks, hidden, std),
        }

    def buffers(self) -> dict[str, Tensor]:
        found = super().buffers()
        linked = len(self.linked)
        room = 0 if self.has_factors else indicators.room_for_indicators(self.schema)
        if self.has_factors:
            found["gaussian_loadings"] = torch.zeros(linked, factors.MAX_FACTORS)
            found["gaussian_noise"] = torch.ones(linked)
        else:
            found["gaussian_loc"] = torch.zeros(linked + room)
            found["gaussian_tril"] = torch.eye(linked + room)
        found["indicators"] = torch.full((2, room), -1)  # -1 where not in use
        found["knots"] = torch.linspace(-2, 2, SeparateChain.bins + 1).repeat(len(self.schema), 1)
        found["read"] = torch.tensor(self.wiring.read)
        return found

    def chain(self, tensors: Tensors, context: Tensor | None) -> SeparateChain:
        own = self.fields(tensors, SeparateChain)
        if context is not None:
            own["hidden_bias"] = shifted_bias(
                own["hidden_bias"], context[..., None, None, :], tensors["context_hidden_weight"]
            )
            own["output_bias"] = shifted_bias(
                own["output_bias"], context[..., None, :], tensors["context_output_weight"]
            )
        if self.has_factors:
            own["gaussian_loadings"] = own["gaussian_loadings"][..., : self.factors]
        else:
            used = len(self.linked) + self.indicators.shape[-1]
            own["gaussian_loc"] = own["gaussian_loc"][..., :used]
            own["gaussian_tril"] = own["gaussian_tril"][..., :used, :used]
        return SeparateChain(
            schema=self.schema,
            linked=self.linked,
            indicators=self.indicators,
            term_table=self.term_table,
            wiring=self.wiring,
            **own,
        )

    def start(self, tensors: Tensors, x: Tensor, design_effect: float) -> Resized:
        z = start.standardised(tensors, x)
        knots = tensors["knots"]
        for column in self.linked:
            knots[column] = quantile_knots(z[:, column], knots[column])
        chain = self.chain(tensors, None)
        start.set_input_units(chain, x, self.starts[self.linked])
        if self.wiring.read.shape[-1] < len(self.schema) - 1:
            tensors["read"].copy_(screened(chain, x))
        if self.has_factors:
            self._start_factors(tensors, x, take(z, self.linked))
        elif len(self.linked):
            self._start_full(tensors, x, take(z, self.linked))
        self.adopt(self.schema, tensors)
        terms = clear_terms(self.chain(tensors, None), x, design_effect)
        self.term_table = terms.table
        chain = self.chain({**tensors, "term_weights": terms.weights}, None)
        # Residuals given all the other cells are unbiased if those decide what is missing.
        every = torch.ones_like(x, dtype=torch.bool)
        shares = unexplained_shares(chain, x)
        tensors["output_bias"][...] = start.output_bias(chain, x, every, every, shares)
        return terms.buffers()

    def room_for(self, state: Tensors, like: Tensor) -> Resized:
        self.term_table = stored_terms(state, self.schema)
        return Terms.blank(self.term_table, like).buffers()

    def adopt(self, schema: Schema, state: Tensors) -> None:
        super().adopt(schema, state)
        if "gaussian_loadings" in state:
            used = state["gaussian_loadings"].any(0).nonzero()
            self.factors = int(used[-1]) + 1 if len(used) else 1
        if "indicators" in state:
            self.indicators = _indicators_in_use(state["indicators"], schema)
        if "read" in state and state["read"].shape == self.wiring.read.shape:
            self.wiring = wiring.Wiring(schema, self.starts, _read_columns(state["read"]))

    def objective(
        self, module: nn.Module, tensors: Callable[[], Tensors], **options: Any
    ) -> SeparateObjective:
        reader = functools.partial(self._reader, tensors)
        return SeparateObjective(module, reader=reader, members=self.members, **options)

    def _reader(self, tensors: Callable[[], Tensors]) -> SeparateChain:
        return self.chain(tensors(), None)

    def _start_full(self, tensors: Tensors, x: Tensor, numbers: Tensor) -> None:
        found = indicators.telling_indicators(self.schema, x, numbers)
        tensors["indicators"].fill_(-1)[:, : found.shape[-1]] = torch.from_numpy(found)
        loc, covariance = full.fit(torch.cat([numbers, indicators.indicator_values(x, found)], -1))
        size = len(loc)
        tensors["gaussian_loc"][:size] = loc
        tensors["gaussian_tril"][:size, :size] = torch.linalg.cholesky(covariance)
        tensors["shifted"].copy_(start.shifted_numbers(self.schema, x, self.linked, covariance))
        for column in set(found[0].tolist()):
            tensors["shifted"][column] = indicators.discriminant_share(x[:, column], size)

    def _start_factors(self, tensors: Tensors, x: Tensor, numbers: Tensor) -> None:
        loc, loadings, noise = factors.fit(numbers)
        tensors["gaussian_loc"].copy_(loc)
        tensors["gaussian_loadings"].zero_()[:, : loadings.shape[-1]] = loadings
        tensors["gaussian_noise"].copy_(noise)
        covariance = loadings @ loadings.T + noise.square().diag()
        tensors["shifted"].copy_(start.shifted_numbers(self.schema, x, self.linked, covariance))


def _indicators_in_use(stored: Tensor, schema: Schema) -> np.ndarray:
    """Check the Gaussian's indicators (2, J) in a ``state_dict``."""
    used = stored.numpy(force=True)
    used = used[:, used[0] >= 0]
    if not np.isin(used[0], np.flatnonzero(~schema.scaled)).all():
        raise ValueError(f"indicators must name columns of labels, found {used[0].tolist()}")
    return used


def _read_columns(read: Tensor) -> np.ndarray:
    """Check the columns (D, K) that the networks read in a ``state_dict``."""
    columns = read.numpy(force=True).copy()
    own = np.arange(len(columns))[:, None]
    valid = (columns >= 0) & (columns < len(columns)) & (columns != own)
    if not valid.all() or (np.diff(columns) <= 0).any():
        raise ValueError("each row of read must list other columns than its own, in rising order")
    return columns
