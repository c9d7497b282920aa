"""What every module shares: scales, context, the order, and knowing whether it is untouched."""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import pyro
import torch
from pyro.params import param_with_module_name
from torch import Tensor, nn

from .. import _checks as checks
from .._layout import Layout
from .._variables import Integer, Real, Variable, standardize
from .base import Density, make_picklable

M = TypeVar("M", bound=nn.Module)


class DensityModule(nn.Module):
    """Owns parameters. Calling it with a context, if it takes one, returns a fresh ``Density``."""

    _layout: Layout
    context_features: int

    def forward(self, context: Tensor | None = None) -> Density:
        raise NotImplementedError

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The type of each column."""
        return self._layout.variables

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
        x, c = self._checked_rows("data", data, context)
        if not len(x):
            raise ValueError("data has no rows, expected at least one")
        with torch.no_grad():
            self._initialize(x, c, len(x))

    def _initialize(self, x: Tensor, context: Tensor | None, training: int) -> None:
        """Take scales from all rows, and starting weights from the first ``training`` of them."""
        raise NotImplementedError

    def _config(self) -> dict[str, Any]:
        """The constructor's arguments, with every default resolved."""
        raise NotImplementedError

    @property
    def _like(self) -> Tensor:
        """A tensor with the module's dtype and device."""
        raise NotImplementedError

    def _checked_rows(self, name: str, data: Any, context: Any) -> tuple[Tensor, Tensor | None]:
        """Valid rows (N, D), which may have NaN cells, and their contexts, ready for the module."""
        x = checks.array(name, data).detach()
        if x.dim() != 2 or x.shape[1] != len(self._layout):
            raise ValueError(
                f"{name} must have shape (rows, {len(self._layout)}), found {tuple(x.shape)}"
            )
        x = self._layout.cast(name, x, self._like.dtype).to(self._like.device)
        self._layout.check(name, x, missing=True)
        if context is None:
            return x, self._checked_context(None, True)
        c = checks.array("context", context).detach()
        self._checked_context(c, True)
        if c.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"context must have a row for each of the {len(x)} in {name}, found shape "
                f"{tuple(c.shape)}"
            )
        return x, Layout.of([Real()] * c.shape[1], None).cast("context", c, x.dtype).to(x.device)

    def _checked_context(self, context: Tensor | None, validate: bool) -> Tensor | None:
        if context is None:
            if self.context_features:
                raise ValueError(f"this module needs a context of {self.context_features} features")
            return None
        if not self.context_features:
            raise ValueError("a context was given, but this module has context_features=0")
        checks.ends_with("context", checks.tensor("context", context), [self.context_features])
        context = context.to(self._like.dtype)
        if validate and not checks.holds(context.isfinite()):
            column, found = checks.first_failure(context.isfinite(), context)
            raise ValueError(f"column {column} of context holds {found}, expected a finite number")
        return context

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(self.parameters())
        return super().__getstate__()


class AutoregressiveModule(DensityModule):
    """The module of one autoregressive model. A subclass's ``__init__`` ends with ``_seal``."""

    order: Tensor
    loc: Tensor
    scale: Tensor
    context_loc: Tensor
    context_scale: Tensor
    _default_l1 = 1.0

    def __init__(self, layout: Layout, context_features: int) -> None:
        super().__init__()
        self._layout = layout
        self.context_features = checks.whole("context_features", context_features, 0)
        self.register_buffer("order", torch.tensor(layout.order))
        self.register_buffer("loc", torch.zeros(len(layout)))
        self.register_buffer("scale", torch.ones(len(layout)))
        self.register_buffer("context_loc", torch.zeros(self.context_features))
        self.register_buffer("context_scale", torch.ones(self.context_features))
        self._birthmark: int | None = None

    def _start(self, x: Tensor, context: Tensor | None) -> None:
        """Set starting weights from rows in the user's units and standardised contexts."""
        raise NotImplementedError

    def _default_lr(self) -> float:
        return 0.01

    def _log_prior(self) -> Tensor | float:
        """A term that ``fit`` adds to the total log-likelihood."""
        return 0.0

    def _weights(self) -> Iterator[nn.Parameter]:
        """The parameters that penalties apply to."""
        return (p for name, p in self.named_parameters() if name.endswith("weight"))

    @property
    def _like(self) -> Tensor:
        return self.scale

    def _context(self, context: Tensor | None) -> Tensor | None:
        """A user's context, checked and standardised."""
        context = self._checked_context(context, Density._validate_args)
        return (
            None if context is None else standardize(context, self.context_loc, self.context_scale)
        )

    def _initialize(self, x: Tensor, context: Tensor | None, training: int) -> None:
        scales = [
            _loc_and_scale(x[:, k], v) if v.scaled else (0, 1) for k, v in enumerate(self._layout)
        ]
        if context is not None:
            found = [_loc_and_scale(column, Real()) for column in context.T]
            self.context_loc[:], self.context_scale[:] = context.new_tensor(found).T
        self.loc[:], self.scale[:] = x.new_tensor(scales).T
        frozen = [(p, p.clone()) for p in self.parameters() if not p.requires_grad]
        self._start(x[:training], self._context(None if context is None else context[:training]))
        for parameter, value in frozen:
            parameter.copy_(value)
        self._birthmark = None

    def _seal(self) -> None:
        self._birthmark = None if self.scale.is_meta else self._fingerprint()

    def _is_fresh(self) -> bool:
        """Whether nothing has set, loaded or trained the weights. A flag would miss SVI."""
        return self._birthmark == self._fingerprint()

    def _fingerprint(self) -> int:
        checksum = 0
        for tensor in [*self.parameters(), *self.buffers()]:
            checksum = zlib.crc32(tensor.detach().cpu().float().contiguous().numpy().data, checksum)
        return checksum

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        """Take on the structure that is recorded in a ``state_dict``."""
        if "order" in state:
            self._layout = Layout.of(self._layout.variables, state["order"])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if own := {
            k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)
        }:
            self._adopt(own)
            self._birthmark = None
        super()._load_from_state_dict(state_dict, prefix, *args)


def _loc_and_scale(column: Tensor, variable: Variable) -> tuple[float, float]:
    """The centre and spread of a column's known cells. A constant column gets scale 1."""
    known = column[~column.isnan()].double()
    if not len(known):
        return 0.0, 1.0
    if known.min() == known.max():
        return float(known[0]), 1.0
    loc, scale = float(known.mean()), float(known.std(correction=0))
    if isinstance(
        variable, Integer
    ):  # its first component sits on loc: give it any commonplace value
        values, counts = known.unique(return_counts=True)
        loc = float(values[counts.argmax()]) if counts.max() > 0.1 * len(known) else round(loc)
    return loc, scale


def weight(*shape: int, std: float = 0.0) -> nn.Parameter:
    """A parameter drawn from N(0, std**2)."""
    return nn.Parameter(torch.randn(shape) * std if std else torch.zeros(shape))


def register(name: str, module: M) -> M:
    """``pyro.module``, but raising where training would silently leave the module untouched.

    That happens when the parameter store already holds other tensors under ``name``, as after
    re-running a notebook cell. Frozen parameters are left out of the store.

    Args:
        name: The prefix of the module's parameters in Pyro's store.
        module: Any ``torch.nn.Module``.

    Returns:
        The module.

    Examples:
        >>> nade = ar.NADEModule(4)
        >>> def model(x):
        ...     with pyro.plate("rows", len(x)):
        ...         pyro.sample("x", ar.register("nade", nade)(), obs=x)
        >>> elbo = pyro.infer.Trace_ELBO()
        >>> svi = pyro.infer.SVI(model, lambda x: None, pyro.optim.Adam({}), elbo)
        >>> svi.step(torch.ones(8, 4)) > svi.step(torch.ones(8, 4))
        True
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"register needs a torch.nn.Module, found {type(module).__name__}")
    if not isinstance(name, str) or "$$$" in name:
        raise ValueError(f"name must be a string without '$$$', found {name!r}")
    prefix = param_with_module_name(name, "")
    own = {prefix + key: parameter for key, parameter in module.named_parameters()}
    for key, held in pyro.get_param_store()._params.items():
        if (
            key.startswith(prefix)
            and own.get(key) is not held
            and (key not in own or own[key].requires_grad)
        ):
            raise ValueError(
                f"Pyro's parameter store already holds another module named {name!r}, whose "
                "weights SVI would train instead; use another name, or call "
                "pyro.clear_param_store()"
            )
    for key, parameter in own.items():
        if parameter.requires_grad:
            pyro.param(key, parameter)
    return module
