"""What every module shares: units, context, the order, and knowing whether it is untouched."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._tensors import thinned
from .._variables import Real, Schema, Units, Variable
from . import start
from .base import Density, make_picklable, validating, watch
from .inputs import checked_contexts, checked_rows, require_context, require_finite
from .objective import Objective
from .parameters import keeping_frozen
from .untouched import require_near

FLOOR_ROWS = 1024  # in which to look for a column that others determine


class Sample(NamedTuple):
    """Checked rows to initialise a module from."""

    x: Tensor  # (N, D), with NaN in the missing cells
    context: Tensor | None  # (N, C); None leaves any context unscaled
    training: int  # units come from all the rows, and weights from this many of the first
    # How many of the rows are worth an independent one in a test. It is infinite if any cell is a
    # guess from its range, or was set by an experiment.
    design_effect: float = 1.0


class OptionalBuffers(NamedTuple):
    """Buffers that only some data bring, all or none of them."""

    beside: str  # the buffer with which they are stored
    shapes: dict[str, tuple[int, ...]]


class Internals(NamedTuple):
    """A module, as ``fit`` and ``save`` see it."""

    schema: Schema
    parts: Sequence["DensityModule"]  # to be fitted one by one: an ensemble's members, or itself
    objective: Callable[[], Objective]
    is_fresh: Callable[[], bool]
    initialize: Callable[[Sample], None]
    config: Callable[[], dict[str, Any]]


class DensityModule(nn.Module):
    """Owns parameters. Calling it with a context, if it takes one, returns a fresh ``Density``."""

    _schema: Schema
    context_features: int

    def forward(self, context: Tensor | None = None) -> Density:
        raise NotImplementedError

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The type of each column."""
        return self._schema.variables

    def initialize(
        self, data: Tensor | np.ndarray, *, context: Tensor | np.ndarray | None = None
    ) -> None:
        """Set the scales and the starting biases from data, ignoring NaN cells.

        ``fit`` does this for an untouched module. Call it yourself before training by SVI or with
        your own optimiser. Frozen parameters stay as they are.

        Args:
            data: Rows (N, D).
            context: Their contexts (N, C), if the module takes one.
        """
        x = checked_rows("data", data, self._schema, next(self.parameters()))
        contexts = checked_contexts("data", context, x, self.context_features)
        if not len(x):
            raise ValueError("data has no rows, expected at least one")
        self._initialize(Sample(x, contexts, len(x)))

    def log_prior(self, *, rows: int = 1000) -> Tensor:
        """Minus the penalty that ``fit`` applies by default, as a scalar.

        In an SVI loop of your own, add it with ``pyro.factor``, outside any plate. Without it a
        module soon learns its rows by heart. ``fit`` and ``fit_guide`` add it themselves.

        Args:
            rows: How many rows the module is trained on. Only an orderless NADE's penalty varies.

        Examples:
            >>> nade = ar.NADEModule(4, hidden=8)
            >>> def model(x):
            ...     pyro.factor("penalty", ar.register("nade", nade).log_prior())
            ...     with pyro.plate("rows", len(x)):
            ...         pyro.sample("x", nade(), obs=x)
            >>> bool(nade.log_prior() < 0)
            True
        """
        rows = checks.whole("rows", rows, 1)
        total = next(self.parameters()).new_zeros(())
        for objective in (part._objective() for part in self._parts()):
            size = sum(weight.abs().sum() for weight in objective.penalised())
            penalty = objective.defaults(rows).l1[0] * size
            total = total + objective.log_prior(rows * objective.members) - penalty
        return total

    def _initialize(self, sample: Sample) -> None:
        raise NotImplementedError

    def _config(self) -> dict[str, Any]:
        """The constructor's arguments, with every default resolved."""
        raise NotImplementedError

    def _is_fresh(self) -> bool:
        return False

    def _parts(self) -> Sequence["DensityModule"]:
        return [self]

    def _objective(self) -> Objective:
        return Objective(self)

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(self.parameters())
        return super().__getstate__()


def internals(module: DensityModule) -> Internals:
    """The one way into a module from outside it."""
    return Internals(
        schema=module._schema,
        parts=module._parts(),
        objective=module._objective,
        is_fresh=module._is_fresh,
        initialize=module._initialize,
        config=module._config,
    )


def models_in(module: nn.Module) -> list["AutoregressiveModule"]:
    """The single models within any torch module, itself included."""
    return [part for part in module.modules() if isinstance(part, AutoregressiveModule)]


class AutoregressiveModule(DensityModule):
    """The module of one autoregressive model. A subclass's ``__init__`` ends with ``_seal``."""

    order: Tensor
    loc: Tensor
    scale: Tensor
    tails: Tensor | None
    context_loc: Tensor
    context_scale: Tensor
    context_tails: Tensor | None

    def __init__(self, schema: Schema, context_features: int) -> None:
        super().__init__()
        self._schema = schema
        self.context_features = checks.whole("context_features", context_features, 0)
        checks.fits("a context", self.context_features)
        self.register_buffer("order", torch.tensor(schema.order))
        self.register_buffer("loc", torch.zeros(len(schema)))
        self.register_buffer("scale", torch.ones(len(schema)))
        self.register_buffer("context_loc", torch.zeros(self.context_features))
        self.register_buffer("context_scale", torch.ones(self.context_features))
        self.register_buffer("tails", None)
        self.register_buffer("context_tails", None)
        self._initial_checksum: int | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        d = super().__call__(*args, **kwargs)
        if self._awaits_start_in_pyro():
            context = context_among(args, kwargs)
            if context is not None:
                require_near("the context", context, [True] * self.context_features)
            scaled = [variable.scaled for variable in self.variables]
            watch(d, functools.partial(require_near, "the data", scaled=scaled))
        return d

    def _awaits_start_in_pyro(self) -> bool:
        """Whether Pyro is about to train these weights, and nothing has set them."""
        if self._initial_checksum is None or not (validating() and torch.is_grad_enabled()):
            return False
        if not any(hasattr(parameter, "unconstrained") for parameter in self.parameters()):
            return False  # Pyro gives that attribute to what it holds
        if not self._is_fresh():
            self._initial_checksum = None
        return self._initial_checksum is not None

    def _start(self, x: Tensor, context: Tensor | None, design_effect: float) -> None:
        """Set starting weights from rows in the user's units and standardised contexts."""
        raise NotImplementedError

    @property
    def _units(self) -> Units:
        return Units(self.loc, self.scale, self.tails)

    def _context(self, context: Tensor | None) -> Tensor | None:
        """A user's context, checked and standardised."""
        require_context(context, self.context_features)
        if context is None:
            return None
        checks.ends_with("context", checks.tensor("context", context), [self.context_features])
        context = context.to(self.scale.dtype)
        if validating():
            require_finite(context)
        return Units(self.context_loc, self.context_scale, self.context_tails).standardize(context)

    @torch.no_grad()
    def _initialize(self, sample: Sample) -> None:
        self.loc[:], self.scale[:], self.tails = fit_units(sample.x, self.variables)
        context = None
        if sample.context is not None:
            units = fit_units(sample.context, [Real()] * self.context_features)
            self.context_loc[:], self.context_scale[:], self.context_tails = units
            context = self._context(sample.context[: sample.training])
        with keeping_frozen(self):
            self._start(sample.x[: sample.training], context, sample.design_effect)
        self._initial_checksum = None
        self._warn_of_floors(sample.x[: sample.training], context)

    def _warn_of_floors(self, x: Tensor, context: Tensor | None) -> None:
        schema = self._schema
        if not len(schema.real):
            return
        z = start.inliers(thinned(x, FLOOR_ROWS), self._units)
        inputs = schema.encode(z)
        from_context = z[:, :0] if context is None else thinned(context, FLOOR_ROWS)
        for column in schema.real.tolist():
            cells = start.Column(schema.variables[column], z[:, column], self._units.column(column))
            earlier = inputs[:, self._floor_inputs(column)]
            sources = torch.cat([from_context, earlier], -1)
            start.warn_of_floor(schema.label(column), cells, sources, self._floor(column))

    def _floor(self, column: int) -> float:
        """The least spread of a column's conditional, in units of the column's scale."""
        return self.variables[column].floor

    def _floor_inputs(self, column: int) -> np.ndarray:
        """The inputs that could pin a column more tightly than its floor allows."""
        return start.earlier_inputs(self._schema, column)

    def _seal(self) -> None:
        self._initial_checksum = None if self.scale.is_meta else self._checksum()

    def _is_fresh(self) -> bool:
        """Whether nothing has set, loaded or trained the weights. A flag would miss SVI."""
        return self._initial_checksum == self._checksum()

    def _checksum(self) -> int:
        checksum = 0
        for tensor in [*self.parameters(), *self.buffers()]:
            checksum = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, checksum)
        return checksum

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        """Take on the structure that is recorded in a ``state_dict``."""
        if "order" in state:
            self._schema = Schema.of(self.variables, state["order"])

    def _optional_buffers(self) -> list[OptionalBuffers]:
        return [
            OptionalBuffers("scale", {"tails": (len(self._schema), 2)}),
            OptionalBuffers("context_scale", {"context_tails": (self.context_features, 2)}),
        ]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if own:
            self._adopt(own)
            self._initial_checksum = None
        for group in self._optional_buffers():  # whether or not this module has them now
            if group.beside in own:
                is_stored = any(name in own for name in group.shapes)
                for name, shape in group.shapes.items():
                    setattr(self, name, self.scale.new_zeros(shape) if is_stored else None)
        super()._load_from_state_dict(state_dict, prefix, *args)


def optional_shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    """The buffers that a module's ``state_dict`` has only after some data, by their keys."""
    return {
        f"{path}.{name}".removeprefix("."): shape
        for path, part in module.named_modules()
        if isinstance(part, AutoregressiveModule)
        for group in part._optional_buffers()
        for name, shape in group.shapes.items()
    }


def context_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
    """The context in the arguments of a call to a module."""
    return next((arg for arg in args if isinstance(arg, Tensor)), kwargs.get("context"))


def fit_units(x: Tensor, variables: Sequence[Variable]) -> Units:
    """The units (D,) that suit rows (N, D), with tails only if a column needs them."""
    scales = []
    for variable, cells in zip(variables, x.cpu().T, strict=True):
        known = cells[~cells.isnan()] if variable.scaled else cells[:0]
        scales.append(variable.fit_scale(known.double()))
    table = x.new_tensor(scales)
    linear = all(scale.knee == math.inf for scale in scales)
    return Units(table[:, 0], table[:, 1], None if linear else table[:, 2:].contiguous())
