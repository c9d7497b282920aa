"""The weights of an automatic guide, stored in units that suit a noisy gradient.

Adam moves every stored number about equally far in a step. So each is multiplied by a
learning-rate scale, which sets how fast that part of the guide learns beside the others. Saved
guides hold the stored numbers, so the scales must never change.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor, nn
from torch.distributions import constraints

from ..._inference.particles.metropolis import Whitening
from ..._models.base import from_chain, joint_of
from ..._models.nade import NADE, NADEModule
from ..._models.nade_chain import NADEChain
from ..._pyro_internals import module_name
from ..._storage.upgrade import upgrade_guide
from ..._variables import Noise, Schema, Variable
from . import store

START_WIDTH = 0.5  # of the spread of the starting rows: a wider start has noisier gradients
START_GAIN = 4.0  # makes a sigmoid as steep as a ReLU, which would amplify an outlier
STRETCH_LR_SCALE = 5.0  # a posterior may be orders of magnitude narrower than its prior
MIXING_LR_SCALE = 0.2  # a component needs time to find its mode before it is voted out
HIDDEN_LR_SCALE = 12.0  # a unit must become a sharp gate, for a switch to turn a dependence on
FULL_RATE_COLUMNS = 16  # the steps of all the weights into a unit add up, so with more
FULL_RATE_UNITS = 32  # columns or hidden units than this, each weight goes slower


class RowDensity(NamedTuple):
    """The distribution of a guide's row: a NADE over whitened rows."""

    nade: NADE
    cholesky: Tensor | None  # (D, D), below the diagonal; None for no whitening

    def whiten(self, rows: Tensor) -> Tensor:
        """Rows (..., D) as the NADE sees them: real cells less their regression on earlier ones."""
        if self.cholesky is None:
            return rows
        flat = rows.reshape(-1, rows.shape[-1]).T
        white = torch.linalg.solve_triangular(self.cholesky, flat, upper=False, unitriangular=True)
        return white.T.reshape(rows.shape)

    def unwhiten(self, draws: Tensor) -> Tensor:
        """The rows that the NADE's draws (..., D) stand for. The Jacobian is 1."""
        return draws if self.cholesky is None else draws + draws @ self.cholesky.T

    def sample(self, count: int, seed: int | None = None) -> Tensor:
        """Rows (count, D). With a seed, the global random stream is left alone."""
        return self.unwhiten(joint_of(self.nade).sample(torch.Size([count]), Noise(seed)))

    def frozen(self) -> "RowDensity":
        """A copy that later training leaves as it is."""
        (chain,) = joint_of(self.nade).map(lambda tensor, _: tensor.detach().clone()).chains
        cholesky = None if self.cholesky is None else self.cholesky.clone()
        return RowDensity(from_chain(NADE, chain), cholesky)


class RowModule(PyroModule):
    """Calling it returns a ``NADE`` that learns each column's location and scale too.

    The NADE draws whitened rows. Until ``fit_whitening``, those are the rows themselves. The module
    owns its tensors. It copies those that are loaded into Pyro's store, and puts its own there when
    it is trained or the store has none.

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
        start = self.new_module(rows)
        stored = self._as_stored(start, START_WIDTH)
        if start.direct_weight is not None:  # a NADE too large for those has no room for this
            stored["cholesky"] = rows.new_zeros(len(variables), len(variables))
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        for name, tensor in stored.items():  # named as a PyroParam's would be
            self.register_parameter(f"{name}_unconstrained", nn.Parameter(tensor.detach().clone()))
        self._copied: dict[str, Tensor] = {}  # the loaded tensors that it has already seen

    def new_module(self, rows: Tensor) -> NADEModule:
        """An ordinary module with this one's network, initialised from rows (N, D)."""
        with torch.device("cpu"):
            module = NADEModule(self.variables, hidden=self.hidden, activation="sigmoid").to(rows)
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

    @torch.no_grad()
    def fit_whitening(self, rows: Tensor) -> None:
        """Make ``whiten`` take the correlations out of the free real columns of rows (N, D)."""
        free = [k for k, v in enumerate(self.variables) if v.support is constraints.real]
        if "cholesky" not in self.shapes or not free:
            return
        columns = torch.tensor(free, device="cpu")
        factor = Whitening.of(rows.cpu().double()[:, None, columns]).factor[0]
        # Entries within their noise are dropped: hundreds of columns have enough to cost nats.
        noise = factor.diagonal()[:, None] / math.sqrt(len(rows))
        is_clear = factor.abs() > math.sqrt(2 * math.log(len(free))) * noise
        below = factor.new_zeros(self.shapes["cholesky"])
        below[columns[:, None], columns] = (is_clear * factor / factor.diagonal()).tril(-1)
        self._stored("cholesky").copy_(below)

    def forward(self) -> NADE:
        return self.density().nade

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
        cholesky = stored["cholesky"].detach() if "cholesky" in stored else None
        return RowDensity(from_chain(NADE, chain), cholesky)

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
        stored = {
            # These two never train. They are random, so a saved parameter store must have them.
            "start_loc": module.loc,
            "start_scale": module.scale,
            "shift": torch.zeros_like(module.loc),
            "stretch": torch.full_like(module.scale, math.log(width) / STRETCH_LR_SCALE),
        }
        for name, lr_scale in self._lr_scales().items():
            if (weight := getattr(module, name)) is not None:  # a large NADE has no direct terms
                stored[name] = weight / lr_scale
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


def _output_lr_scales(variable: Variable) -> list[float]:
    logits = getattr(variable, "logits", 0)  # a mixture's, which come first among its outputs
    return [MIXING_LR_SCALE] * logits + [1.0] * (variable.outputs - logits)
