"""The module that owns the weights of an orderless NADE."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _checks as checks
from ..._tensors import take
from ..._variables import Noise, Schema, Variable
from ..._variables.orders import Order
from .. import start
from ..base import from_chain
from ..module import AutoregressiveModule
from ..parameters import shifted_bias, weight
from . import start as initial
from .chain import OrderlessChain
from .distribution import OrderlessNADE
from .gaussians import factors as factor_analysis
from .gaussians import full as gaussian
from .gaussians import indicators
from .masks import prefix_masks
from .network import input_starts
from .objective import OrderlessObjective
from .separate import wiring
from .separate.chain import SeparateChain
from .separate.objective import SeparateObjective
from .shared.chain import SharedChain
from .shared.objective import SharedObjective

MAX_SEPARATE = 1024  # columns: the screen and the factor analysis take their square and cube
MAX_FULL = 64  # numeric columns of separate networks, above which the Gaussian has factors


class OrderlessNADEModule(AutoregressiveModule):
    """Owns the weights of an ``OrderlessNADE``; ``module(context=None)`` returns the distribution.

    ``fit`` trains it for all orders at once, with one pass a row. With a shared network, its
    ``validation_nll`` estimates the negative log-likelihood averaged over all orders. With separate
    ones, it is the sum of the cells' losses under masks that hide few cells.

    Args:
        variables: The type of each column, or a number of ``Binary`` columns.
        shared: Whether one deep network serves every column, which suits images and other rows of
            like cells. Otherwise each of at most 1,024 columns has a small network of its own, and
            its own time to stop training, which suits tables.
        members: M. Each conditional is the mean of M networks' conditionals. ``fit`` holds other
            rows out of each.
        hidden: H, the width of a network: by default 192 if shared, and otherwise 32.
        depth: L, its number of gated layers, each with H / 2 gates: by default 4, or else 1.
        context_features: C. A context (..., C) shifts the hidden and the output biases, and its
            leading dimensions become the ``batch_shape``.
        order: ``order[k]`` is the column generated k-th. The default is the identity.
        dropout: The share of the gates that ``fit`` drops from each row. The distribution never
            drops any. The default is 0, but 0.1 for a shared network with under 15 rows a column.
        own_order: The share of training that shows a prefix of ``order``, rather than random
            cells: by default 0.1, or else 0.25. More suits ``log_prob`` and ``sample``, and less
            suits other orders.

    Examples:
        >>> x = torch.randint(2, (300, 1)).expand(300, 4)  # one fair coin, copied four times
        >>> module = ar.OrderlessNADEModule(4, shared=False, members=2)
        >>> _ = ar.fit(module, x, epochs=5, progress=False)
        >>> module().given(torch.tensor([torch.nan, torch.nan, torch.nan, 1])).mean.round().tolist()
        [1.0, 1.0, 1.0, 1.0]
    """

    input_loc: Tensor
    input_scale: Tensor
    linked: Tensor
    gaussian_loc: Tensor
    gaussian_tril: Tensor | None
    gaussian_loadings: Tensor | None
    gaussian_noise: Tensor | None
    shifted: Tensor
    knots: Tensor
    read: Tensor
    indicators: Tensor

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        shared: bool = True,
        members: int = 1,
        hidden: int | None = None,
        depth: int | None = None,
        context_features: int = 0,
        order: Order = None,
        dropout: float | None = None,
        own_order: float | None = None,
    ) -> None:
        schema = Schema.of(variables, order)
        super().__init__(schema, context_features)
        self.shared = checks.flag("shared", shared)
        self.members = checks.whole("members", members, 1)
        usual_hidden, usual_depth, usual_share = (192, 4, 0.1) if shared else (32, 1, 0.25)
        hidden = checks.size("hidden", usual_hidden if hidden is None else hidden)
        depth = checks.whole("depth", usual_depth if depth is None else depth, 1)
        self.dropout = None if dropout is None else _share("dropout", dropout)
        self.own_order = _share("own_order", usual_share if own_order is None else own_order)
        if not shared and len(schema) > MAX_SEPARATE:
            raise ValueError(
                f"shared=False takes at most {MAX_SEPARATE:,} columns, found {len(schema):,}; "
                "use shared=True"
            )
        self._linked = schema.scaled.nonzero()[0]
        if shared:
            self._linked = self._linked[: gaussian.MAX_LINKED if len(self._linked) > 1 else 0]
        self._starts = input_starts(schema, 0 if shared else SeparateChain.bins)
        self._make_weights(hidden, depth)
        self._make_buffers()
        self._seal()

    def forward(self, context: Tensor | None = None) -> OrderlessNADE:
        """The distribution, given a context (..., C) if the module takes one."""
        return from_chain(OrderlessNADE, self._chain(self._context(context)))

    def _make_weights(self, hidden: int, depth: int) -> None:
        schema = self._schema
        size = len(schema)
        contexts = self.context_features
        gates = math.ceil(hidden / 2)
        members = () if self.shared and self.members == 1 else (self.members,)
        networks = members if self.shared else (self.members, size)
        checks.fits("a weight", *members, schema.outputs, max(hidden, contexts))  # before any draw
        checks.fits("a weight", *networks, depth, hidden, 2 * gates)
        inputs = int(self._starts[-1]) if self.shared else wiring.input_width(self._starts)
        std = 0.4 / math.sqrt((size if self.shared else inputs) + contexts)

        self.input_weight = weight(*networks, inputs, hidden, std=std)
        self.mask_weight = weight(*members, size, hidden, std=std) if self.shared else None
        self.hidden_bias = weight(*networks, hidden)
        self.gate_weight = weight(*networks, depth, hidden, 2 * gates, std=0.6 / math.sqrt(hidden))
        self.gate_bias = weight(*networks, depth, 2 * gates)
        self.merge_weight = weight(*networks, depth, gates, hidden, std=0.6 / math.sqrt(gates))
        self.output_weight = weight(*members, schema.outputs, hidden, std=0.01 / math.sqrt(hidden))
        self.output_bias = weight(*members, schema.outputs)
        self.output_bias.data[...] = torch.cat([v.start(torch.zeros(0)) for v in schema])
        hints = 2 * len(self._linked) * self.shared
        self.gaussian_weight = weight(*members, hints, hidden, std=std) if hints else None
        self.context_hidden_weight = self.context_output_weight = None
        if contexts:
            self.context_hidden_weight = weight(*networks, contexts, hidden, std=std)
            self.context_output_weight = weight(*members, contexts, schema.outputs)

    def _make_buffers(self) -> None:
        size = len(self._schema)
        linked = len(self._linked)
        full = linked <= MAX_FULL
        room = indicators.room_for_indicators(self._schema) if full and not self.shared else 0
        loadings = None if full else torch.zeros(linked, factor_analysis.MAX_FACTORS)
        self.register_buffer("input_loc", torch.zeros(self._starts[-1]))
        self.register_buffer("input_scale", torch.ones(self._starts[-1]))
        self.register_buffer("linked", torch.tensor(self._linked))
        self.register_buffer("gaussian_loc", torch.zeros(linked + room))
        self.register_buffer("gaussian_tril", torch.eye(linked + room) if full else None)
        self.register_buffer("gaussian_loadings", loadings)
        self.register_buffer("gaussian_noise", None if full else torch.ones(linked))
        self.register_buffer("shifted", torch.zeros(size))
        self._factors = 1  # how many of the loadings' columns are in use
        self._indicators = np.zeros((2, 0), np.int64)
        if not self.shared:
            self.register_buffer("indicators", torch.full((2, room), -1))  # -1 where not in use
            self._wiring = wiring.Wiring(self._schema, self._starts, wiring.neighbours(size))
            knots = torch.linspace(-2, 2, SeparateChain.bins + 1)
            self.register_buffer("knots", knots.repeat(size, 1))
            self.register_buffer("read", torch.tensor(self._wiring.read))

    def _chain(self, context: Tensor | None) -> OrderlessChain:
        kind = SharedChain if self.shared else SeparateChain
        tensors = {name: getattr(self, name) for name in kind.event_dims if name != "evidence"}
        by_member = context
        if context is not None and (self.members > 1 or not self.shared):
            by_member = context.unsqueeze(-2)
        by_network = by_member if self.shared or by_member is None else by_member.unsqueeze(-2)
        tensors["hidden_bias"] = shifted_bias(
            tensors["hidden_bias"], by_network, self.context_hidden_weight
        )
        tensors["output_bias"] = shifted_bias(
            tensors["output_bias"], by_member, self.context_output_weight
        )
        if not self.shared:
            if self.gaussian_loadings is not None:
                tensors["gaussian_loadings"] = self.gaussian_loadings[..., : self._factors]
            else:
                used = len(self._linked) + self._indicators.shape[-1]
                tensors["gaussian_loc"] = tensors["gaussian_loc"][..., :used]
                tensors["gaussian_tril"] = tensors["gaussian_tril"][..., :used, :used]
            return SeparateChain(
                schema=self._schema,
                linked=self._linked,
                indicators=self._indicators,
                wiring=self._wiring,
                **tensors,
            )
        # A mask's cells rise and fall together, so a step in their mean would count D times.
        mask_weight = tensors["mask_weight"]
        tensors["mask_weight"] = mask_weight - 0.9 * mask_weight.mean(-2, keepdim=True)
        if tensors["gaussian_weight"] is None:
            tensors["gaussian_weight"] = mask_weight[..., :0, :]
        for name, dims in kind.weight_dims.items() if self.members == 1 else ():
            tensors[name] = tensors[name].unsqueeze(-dims)
        return SharedChain(schema=self._schema, linked=self._linked, **tensors)

    def _start(self, x: Tensor, context: Tensor | None) -> None:
        schema = self._schema
        z = start.inliers(x, self._units)
        for column in schema.scaled.nonzero()[0] if not self.shared else ():
            self.knots[column] = initial.quantile_knots(z[:, column], self.knots[column])
        self._start_inputs(x)
        if not self.shared and self.read.shape[-1] < len(schema) - 1:
            chain = self._chain(None)
            rows = initial.encodable_rows(chain, x)
            inputs = chain.inputs(rows, ~rows.isnan(), chain.columns())
            self.read.copy_(torch.from_numpy(wiring.screened(inputs, self._starts)))
        if len(self._linked):
            self._start_gaussian(x)
        self._adopt(self.state_dict())
        self.output_bias[...] = self._starting_outputs(x)

    def _starting_outputs(self, x: Tensor) -> Tensor:
        chain = self._chain(None)
        if isinstance(chain, SeparateChain):
            # Residuals given all the other cells are unbiased if those decide what is missing.
            every = torch.ones_like(x, dtype=torch.bool)
            return initial.output_bias(chain, x, every, every, initial.unexplained_shares(chain, x))
        shown = prefix_masks(self._schema, x, 0.0, Noise(0))
        return initial.output_bias(chain, x, shown, ~shown, {})

    def _start_inputs(self, x: Tensor) -> None:
        """A number's value has its units already. In a shared network, so have its features."""
        scaled = self._schema.scaled
        plain = scaled.repeat(np.diff(self._starts)) if self.shared else self._starts[:-1][scaled]
        self.input_loc[:], self.input_scale[:] = initial.input_units(self._chain(None), x)
        self.input_loc[plain] = 0
        self.input_scale[plain] = 1

    def _start_gaussian(self, x: Tensor) -> None:
        self.shifted.zero_()
        z = start.inliers(x, self._units)
        numeric = self._schema.scaled.nonzero()[0]
        if len(numeric) > len(self._linked):
            self._linked = numeric[gaussian.tightest(take(z, numeric)).numpy()]
            self.linked.copy_(torch.as_tensor(self._linked))
        if self.gaussian_tril is not None:
            rows = take(z, self._linked)
            if not self.shared:
                found = indicators.telling_indicators(self._schema, x, rows)
                self.indicators.fill_(-1)[:, : found.shape[-1]] = torch.from_numpy(found)
                rows = torch.cat([rows, indicators.indicator_values(x, found)], -1)
                for column in set(found[0].tolist()):
                    self.shifted[column] = indicators.discriminant_share(x[:, column], len(rows.T))
            loc, covariance = gaussian.fit(rows)
            self.gaussian_tril[: len(loc), : len(loc)] = torch.linalg.cholesky(covariance)
        else:
            assert self.gaussian_loadings is not None and self.gaussian_noise is not None
            loc, loadings, noise = factor_analysis.fit(take(z, self._linked))
            self.gaussian_loadings.zero_()[:, : loadings.shape[-1]] = loadings
            self.gaussian_noise.copy_(noise)
            covariance = loadings @ loadings.T + noise.square().diag()
        self.gaussian_loc[: len(loc)] = loc
        left = (gaussian.unexplained(covariance) / covariance.diagonal())[: len(self._linked)]
        for column, share in zip(self._linked.tolist(), left.tolist(), strict=True):
            self.shifted[column] = float(initial.follows_gaussian(self._schema, x, column, share))

    def _floor_inputs(self, column: int) -> np.ndarray:
        """None: the Gaussian's units have no floor, so only a context can meet one."""
        return np.zeros(0, np.int64)

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        super()._adopt(state)
        if "linked" in state and state["linked"].shape == self.linked.shape:
            self._linked = _linked_columns(state["linked"], self._schema)
        if "gaussian_loadings" in state:
            used = state["gaussian_loadings"].any(0).nonzero()
            self._factors = int(used[-1]) + 1 if len(used) else 1
        if not self.shared and "indicators" in state:
            self._indicators = _indicators_in_use(state["indicators"], self._schema)
        if not self.shared and "read" in state and state["read"].shape == self.read.shape:
            self._wiring = wiring.Wiring(self._schema, self._starts, _read_columns(state["read"]))

    def _objective(self) -> OrderlessObjective:
        options: dict[str, Any] = {
            "members": self.members,
            "dropout": self.dropout,
            "own_order": self.own_order,
        }
        if self.shared:
            return SharedObjective(
                self, sources=len(self._schema) + self.context_features, **options
            )
        return SeparateObjective(self, wiring=self._wiring, **options)

    def _config(self) -> dict[str, Any]:
        depth, _, hidden = self.merge_weight.shape[-3:]
        config = {
            "variables": list(self.variables),
            "hidden": hidden,
            "depth": depth,
            "context_features": self.context_features,
            "order": self._schema.order.tolist(),
            "dropout": self.dropout,
            "own_order": self.own_order,
        }
        if self.shared and self.members == 1:  # so that earlier releases can read the file
            return config
        return config | {"shared": self.shared, "members": self.members}


def _share(name: str, value: Any) -> float:
    if (share := checks.non_negative(name, value)) >= 1:
        raise ValueError(f"{name} must be below 1, found {value}")
    return share


def _linked_columns(linked: Tensor, schema: Schema) -> np.ndarray:
    """Check the Gaussian's columns in a ``state_dict``."""
    columns = np.array([schema.column(column) for column in linked.tolist()], np.int64)
    if len(set(columns)) < len(columns) or not schema.scaled[columns].all():
        raise ValueError(f"linked must list different numeric columns, found {columns.tolist()}")
    return columns


def _indicators_in_use(stored: Tensor, schema: Schema) -> np.ndarray:
    """Check the Gaussian's indicators (2, J) in a ``state_dict``."""
    used = stored[:, stored[0] >= 0].numpy(force=True)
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
