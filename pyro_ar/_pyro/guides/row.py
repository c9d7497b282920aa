"""The weights of an automatic guide, stored in units that suit a noisy gradient.

Adam moves every stored number about equally far in a step. So each is multiplied by a
learning-rate scale, which sets how fast that part of the guide learns beside the others. Saved
guides hold the stored numbers, so the scales must never change.
"""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from ... import _checks as checks
from ..._models.base import from_chain, joint_of
from ..._models.module import internals
from ..._models.nade import NADE, NADEModule, lines_of
from ..._models.nade_chain import NADEChain
from ..._models.residuals import Lines
from ..._pyro_internals import module_name
from ..._storage.upgrade import upgrade_guide
from ..._tensors import constant, precise, take
from ..._variables import Noise, Schema, Variable
from . import store

START_WIDTH = 0.5  # of the spread of the starting rows: a wider start has noisier gradients
START_GAIN = 4.0  # makes a sigmoid as steep as a ReLU, which would amplify an outlier
STRETCH_LR_SCALE = 5.0  # a posterior may be orders of magnitude narrower than its prior
MIXING_LR_SCALE = 0.2  # a component needs time to find its mode before it is voted out
HIDDEN_LR_SCALE = 12.0  # a unit must become a sharp gate, for a switch to turn a dependence on
FULL_RATE_COLUMNS = 16  # the steps of all the weights into a unit add up, so with more
FULL_RATE_UNITS = 32  # columns or hidden units than this, each weight goes slower


class RowDensity(NADE):
    """The distribution of a guide's row."""

    def draws(self, count: int, seed: int) -> Tensor:
        """Rows (count, D) that leave the global random stream alone."""
        return joint_of(self).sample(torch.Size([count]), Noise(seed))

    def frozen(self) -> "RowDensity":
        """A copy that later training leaves as it is."""
        (chain,) = joint_of(self).map(lambda tensor, _: tensor.detach().clone()).chains
        return from_chain(RowDensity, chain)


class _RowNetwork(NADEModule):
    """A module whose lines a guide can store: through the real columns, or none at all."""

    has_lines = False

    def _fit_lines(self, sources: Tensor) -> Lines | None:
        schema = self._schema
        is_real = constant(np.isin(schema.column_of_input, schema.real), sources)
        return super()._fit_lines(sources * is_real) if self.has_lines else None


class RowModule(PyroModule):
    """Calling it returns a ``NADE`` that learns each column's location and scale too.

    Those are the location and scale of the residuals from any lines, which ``adopt`` brings. The
    module owns its tensors. It copies those that are loaded into Pyro's store, and puts its own
    there when it is trained or the store has none.

    Args:
        variables: The type of each of the D columns.
        rows: (N, D), where it should start.
        hidden: The number of hidden units.
    """

    output_lr_scale: Tensor

    def __init__(self, variables: Sequence[Variable], rows: Tensor, hidden: int) -> None:
        super().__init__()
        self.variables = variables
        self.schema = Schema.of(variables)
        lr_scales = [lr_scale for variable in variables for lr_scale in _output_lr_scales(variable)]
        self.register_buffer("output_lr_scale", rows.new_tensor(lr_scales), persistent=False)
        self.column_lr_scale = min(1.0, FULL_RATE_COLUMNS / len(variables))
        self.unit_lr_scale = min(1.0, FULL_RATE_UNITS / hidden)
        self.hidden = hidden
        stored = self._as_stored(self.new_module(rows, lines=False), START_WIDTH)
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        for name, tensor in stored.items():  # named as a PyroParam's would be
            self.register_parameter(f"{name}_unconstrained", nn.Parameter(tensor.detach().clone()))
        self._copied: dict[str, Tensor] = {}  # the loaded tensors that it has already seen

    def new_module(self, rows: Tensor, *, lines: bool = True) -> NADEModule:
        """An ordinary module with this one's network, initialised from rows (N, D)."""
        with torch.device("cpu"):
            module = _RowNetwork(self.variables, hidden=self.hidden, activation="sigmoid").to(rows)
        module.has_lines = lines and module.direct_weight is not None
        module.initialize(rows)
        module.tails = None  # a guide has no parameter for them
        module.input_weight.data *= START_GAIN
        module.hidden_bias.data *= START_GAIN
        return module

    @torch.no_grad()
    def adopt(self, module: NADEModule) -> None:
        """Become the distribution of a ``new_module``."""
        for name, tensor in self._as_stored(module, 1.0).items():
            self._stored(name).copy_(tensor)

    def forward(self) -> NADE:
        return self.density()

    def density(self) -> RowDensity:
        """The distribution of the rows, with a ``pyro.param`` statement for each tensor."""
        prefix = f"{module_name(self)}."
        if not pyro.settings.get("module_local_params"):
            self._synchronize(prefix)
        return self._density_at({k: store.read(prefix + k, self._stored(k)) for k in self.shapes})

    def own_density(self) -> RowDensity:
        """The same without Pyro: from the tensors as they stand."""
        return self._density_at({name: self._stored(name) for name in self.shapes})

    def _density_at(self, stored: dict[str, Tensor]) -> RowDensity:
        lr_scales = self._lr_scales()
        weights: dict[str, Any] = {n: lr_scales[n] * stored[n] for n in stored if n in lr_scales}
        unit = stored["start_scale"].detach()
        chain = NADEChain(
            schema=self.schema,
            activation="sigmoid",
            direct_weight=weights.pop("direct_weight", None),
            **weights,
            loc=stored["start_loc"].detach() + unit * stored["shift"],
            scale=unit * (STRETCH_LR_SCALE * stored["stretch"]).exp(),
            tails=None,
        )
        if "cholesky" in stored and checks.holds(stored["cholesky"].any()):
            chain = _correlated(chain, stored["cholesky"].detach())
        return from_chain(RowDensity, chain)

    def _synchronize(self, prefix: str) -> None:
        loaded = store.loaded(prefix)
        new = {name: value for name, value in loaded.items() if self._copied.get(name) is not value}
        self._copied = loaded
        misfits = [name for name, value in new.items() if value.shape != self.shapes.get(name)]
        if new and not misfits:
            self.load_state_dict({f"{k}_unconstrained": v for k, v in new.items()}, strict=False)
        if store.is_training() or not store.held(prefix):
            store.publish(prefix, {name: self._stored(name) for name in self.shapes})
        elif misfits:
            warnings.warn(
                f"the loaded {prefix}{misfits[0]} has the shape {tuple(new[misfits[0]].shape)}, "
                "which is another guide's, so this one keeps its own weights; to restore a guide, "
                "build it with the same model and arguments",
                stacklevel=2,
            )

    def _as_stored(self, module: NADEModule, width: float) -> dict[str, Tensor]:
        loc, scale, cholesky = _of_residuals(module)
        stored = {
            # These two never train. They are random, so a saved parameter store must have them.
            "start_loc": loc,
            "start_scale": scale,
            "shift": torch.zeros_like(loc),
            "stretch": torch.full_like(scale, math.log(width) / STRETCH_LR_SCALE),
        }
        for name, lr_scale in self._lr_scales().items():
            if (weight := getattr(module, name)) is not None:  # a large NADE has no direct terms
                stored[name] = weight / lr_scale
        if module.direct_weight is not None:  # nor room for this
            stored["cholesky"] = cholesky
        return stored

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        upgrade_guide(state_dict, prefix, self.shapes)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _lr_scales(self) -> dict[str, Tensor | float]:
        return {
            "input_weight": HIDDEN_LR_SCALE * self.column_lr_scale,
            "hidden_bias": HIDDEN_LR_SCALE,
            "output_weight": self.output_lr_scale[:, None] * self.unit_lr_scale,
            "output_bias": self.output_lr_scale,
            "direct_weight": self.output_lr_scale[:, None] * self.column_lr_scale,
        }

    def _stored(self, name: str) -> Tensor:
        return getattr(self, f"{name}_unconstrained")


def _correlated(residuals: NADEChain, cholesky: Tensor) -> NADEChain:
    """The NADE of the rows ``e + cholesky @ e``, for ``residuals`` e. The diagonal is zero."""
    schema = residuals.schema
    scale = residuals.scale
    chain = dataclasses.replace(residuals, loc=residuals.loc + cholesky @ residuals.loc)
    by_column = -_inverse(cholesky) * scale / scale[:, None]
    slopes = take(by_column, schema.column_of_input)
    return Lines(torch.zeros_like(scale), slopes, torch.ones_like(scale)).around(chain)


def _of_residuals(module: NADEModule) -> tuple[Tensor, Tensor, Tensor]:
    """The reverse: the loc and scale of a module's residuals, and the ``cholesky`` of its rows."""
    loc = module.loc
    scale = module.scale
    if (lines := lines_of(module)) is None:
        return loc, scale, loc.new_zeros(len(loc), len(loc))
    by_column = take(lines.slopes, internals(module).schema.input_start[:-1])
    slopes = by_column * scale[:, None] / scale
    return loc - slopes @ loc + scale * lines.intercept, scale * lines.spread, _inverse(-slopes)


def _inverse(below: Tensor) -> Tensor:
    """That of a triangular matrix with ones on its diagonal. Both are given by what is below it."""
    matrix = precise(below)
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    inverse = torch.linalg.solve_triangular(matrix, identity, upper=False, unitriangular=True)
    return inverse.tril(-1).to(below)


def _output_lr_scales(variable: Variable) -> list[float]:
    logits = getattr(variable, "logits", 0)  # a mixture's, which come first among its outputs
    return [MIXING_LR_SCALE] * logits + [1.0] * (variable.outputs - logits)
