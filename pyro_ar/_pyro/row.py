"""The weights of an automatic guide, stored in units that suit a noisy gradient.

Adam moves every stored number about equally far in a step. So each is multiplied by a *pace*,
which sets how fast that part of the guide learns beside the others.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pyro.nn import PyroModule, PyroParam
from torch import Tensor

from .._models.nade import NADE, NADEModule
from .._variables import Variable

START_WIDTH = 0.5  # of the spread of the starting rows: a wider start has wilder gradients
START_GAIN = 4.0  # makes a sigmoid as steep as a ReLU, which would amplify a wild draw
STRETCH_PACE = 5.0  # a posterior may be orders of magnitude narrower than its prior
MIXING_PACE = 0.2  # a component needs time to find its mode before it is voted out
HIDDEN_PACE = 12.0  # a unit must become a sharp gate, for a switch to turn a dependence on
FULL_PACE_COLUMNS = 16  # the steps of all the weights into a unit add up, so with more
FULL_PACE_UNITS = 32  # columns or hidden units than this, each weight goes slower


class RowModule(PyroModule):
    """Calling it returns a ``NADE`` that learns each column's location and scale too.

    Args:
        variables: The type of each of the D columns.
        rows: (N, D), where it should start.
        hidden: The number of hidden units.
    """

    output_pace: Tensor

    def __init__(self, variables: Sequence[Variable], rows: Tensor, hidden: int) -> None:
        super().__init__()
        self.variables = variables
        paces = [pace for variable in variables for pace in _output_paces(variable)]
        self.register_buffer("output_pace", rows.new_tensor(paces), persistent=False)
        self.column_pace = min(1.0, FULL_PACE_COLUMNS / len(variables))
        self.unit_pace = min(1.0, FULL_PACE_UNITS / hidden)
        start = NADEModule(variables, hidden=hidden).to(rows)
        start.initialize(rows)
        stored = {
            # These two never train. They are random, so a saved parameter store must have them.
            "start_loc": start.loc,
            "start_scale": start.scale,
            "shift": torch.zeros_like(start.loc),
            "stretch": torch.full_like(start.scale, math.log(START_WIDTH) / STRETCH_PACE),
        }
        for name, pace in self._paces().items():
            if (weight := getattr(start, name)) is not None:  # a large NADE has no direct terms
                stored[name] = weight / pace
        stored["input_weight"] *= START_GAIN
        stored["hidden_bias"] *= START_GAIN
        self.shapes = {name: tensor.shape for name, tensor in stored.items()}
        for name, tensor in stored.items():
            setattr(self, name, PyroParam(tensor.detach().clone()))

    def forward(self) -> NADE:
        stored = {name: self._stored(name) for name in self.shapes}
        paces = self._paces()
        weights: dict[str, Any] = {n: paces[n] * stored[n] for n in stored if n in paces}
        unit = stored["start_scale"].detach()
        return NADE(
            **weights,
            variables=self.variables,
            activation="sigmoid",
            loc=stored["start_loc"].detach() + unit * stored["shift"],
            scale=unit * (STRETCH_PACE * stored["stretch"]).exp(),
        )

    def _paces(self) -> dict[str, Tensor | float]:
        return {
            "input_weight": HIDDEN_PACE * self.column_pace,
            "hidden_bias": HIDDEN_PACE,
            "output_weight": self.output_pace[:, None] * self.unit_pace,
            "output_bias": self.output_pace,
            "direct_weight": self.output_pace[:, None] * self.column_pace,
        }

    def _stored(self, name: str) -> Tensor:
        """A parameter, which Pyro takes from its store if the name is there."""
        tensor = getattr(self, name)
        if tensor.shape != self.shapes[name]:
            raise ValueError(
                f"Pyro's parameter store holds another guide's {self._pyro_name}.{name}, of shape "
                f"{tuple(tensor.shape)} where this one needs {tuple(self.shapes[name])}; call "
                "pyro.clear_param_store() and build the guide again"
            )
        return tensor


def _output_paces(variable: Variable) -> list[float]:
    logits = getattr(variable, "logits", 0)  # a mixture's, which come first among its outputs
    return [MIXING_PACE] * logits + [1.0] * (variable.outputs - logits)
