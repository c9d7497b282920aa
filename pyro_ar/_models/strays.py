"""How much weight a fitted table's mixture components need, if they are not to fade out.

A likelihood hardly minds a stray component that is worth a few rows, so training leaves some. Far
from the others, their few draws would set a group's deviation.
"""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from .._tensors import thinned
from .._variables import Variable
from .._variables.quantised import Quantised
from .base import joint_of
from .module import AutoregressiveModule
from .orderless.separate.chain import SeparateChain
from .retyped import retyped

STRAY_ROWS = 30  # a component that is worth fewer of the training rows may be stray
SLIGHT = 0.003  # the weight up to which it is taken to be
UNNEEDED = 0.015  # and up to which it is, if the column's cells do as well without it
TOLERANCE = 0.002  # nats a cell, which a single one in 2,000 exceeds if it needs such a component
MAX_CELLS = 2**17  # that are scored


@torch.no_grad()
def without_strays(module: AutoregressiveModule, x: Tensor) -> AutoregressiveModule:
    """A copy of a module that was fitted to rows (N, D), with a least weight for each column."""
    slight, unneeded = (min(STRAY_ROWS / len(x), most) for most in (SLIGHT, UNNEEDED))
    weights = dict.fromkeys(module.variables, slight)
    careful = _with_least_weights(module, weights)
    if slight == unneeded or not isinstance(joint_of(module()).chains[0], SeparateChain):
        return careful
    bold = _with_least_weights(module, dict.fromkeys(module.variables, unneeded))
    rows = thinned(x, MAX_CELLS // x.shape[-1])
    losses = (_scores(careful, rows) - _scores(bold, rows)).amax(0)
    for variable, loss in zip(module.variables, losses.tolist(), strict=True):
        if loss < TOLERANCE:
            weights[variable] = unneeded
    return _with_least_weights(module, weights)


def _scores(module: AutoregressiveModule, x: Tensor) -> Tensor:
    """Each column's mean log-probability (2, D), given the earlier cells and given the others."""
    chain = joint_of(module()).chains[0]
    assert isinstance(chain, SeparateChain)
    return torch.stack([chain.given_earlier(x), chain.given_others(x)]).sum(1) / (~x.isnan()).sum(0)


def _with_least_weights(
    module: AutoregressiveModule, weights: Mapping[Variable, float]
) -> AutoregressiveModule:
    def changed(variable: Variable) -> Variable:
        if not isinstance(variable, Quantised):
            return variable
        return dataclasses.replace(variable, least_weight=weights[variable])

    return retyped(module, changed)
