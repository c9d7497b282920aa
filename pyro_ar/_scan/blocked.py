"""The scan in plain torch, for any device, batch shape and transform."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._layout import Layout, take
from .._variables import Variable, standardize
from .network import ACTIVATIONS, Hidden, Sweep, linear


def scan(layout: Layout, activation: str, z: Tensor, layer: Hidden) -> Tensor:
    """Every output (..., O), before its bias, for standardised rows ``z`` (..., D).

    Columns go in blocks of sqrt(D), and the backward pass recomputes each block, so memory grows
    as rows x sqrt(D) x H. Tracing and ``torch.func`` cannot recompute, and keep every block.
    """
    size = math.isqrt(len(layout) - 1) + 1
    order = layout.order.tolist()
    blocks = [
        [layout.variables[c] for c in order[k : k + size]] for k in range(0, len(order), size)
    ]
    inputs, outputs = layout.input_index(layout.order), layout.output_index(layout.order)
    pieces = zip(
        blocks,
        take(z, layout.order).split(size, -1),
        take(layer.input_weight, inputs, -2).split([sum(v.inputs for v in b) for b in blocks], -2),
        take(layer.output_weight, outputs, -2).split(
            [sum(v.outputs for v in b) for b in blocks], -2
        ),
        strict=True,
    )
    recompute = torch.is_grad_enabled() and not (
        torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )
    state, results = layer.hidden_bias, []
    for piece in pieces:
        if recompute:
            state, result = checkpoint(
                _block, activation, state, *piece, use_reentrant=False, preserve_rng_state=False
            )
        else:
            state, result = _block(activation, state, *piece)
        results.append(result)
    return take(torch.cat(results, -1), np.argsort(outputs))


def _block(
    activation: str, state: Tensor, variables: list[Variable], z: Tensor, W: Tensor, V: Tensor
) -> tuple[Tensor, Tensor]:
    """Advance ``state`` (..., H) over a block, one run of like variables at a time."""
    runs = [(variable, len(list(run))) for variable, run in itertools.groupby(variables)]
    results = []
    for (variable, n), cells, w, v in zip(
        runs,
        z.split([n for _, n in runs], -1),
        W.split([n * variable.inputs for variable, n in runs], -2),
        V.split([n * variable.outputs for variable, n in runs], -2),
        strict=True,
    ):
        w, v = w.unflatten(-2, (n, variable.inputs)), v.unflatten(-2, (n, variable.outputs))
        terms = torch.einsum("...ni,...nih->...nh", variable.encode(cells), w)
        # Shift before summing: cumsum - self would leak a huge value into its own conditional.
        sums = state.unsqueeze(-2) + torch.nn.functional.pad(terms, (0, 0, 1, 0)).cumsum(-2)
        hidden, state = ACTIVATIONS[activation](sums[..., :-1, :]), sums[..., -1, :].clone()
        results.append(torch.einsum("...nh,...noh->...no", hidden, v).flatten(-2))
    return state, torch.cat(results, -1)


def sweep(
    layout: Layout, activation: str, start: int, stop: int, x: Tensor, layer: Hidden, extra: Sweep
) -> tuple[Tensor, Tensor]:
    """Draw the NaN cells of positions ``start`` to ``stop``. Return the rows and those outputs.

    It writes to nothing in place, so it can be traced.
    """
    part, _ = layout.span(start, stop)
    cells, state, biases, results = list(x.unbind(-1)), layer.hidden_bias, extra.bias, []
    for k, column in enumerate(layout.order[:stop].tolist(), -start):
        variable = layout.variables[column]
        loc, scale = extra.loc[..., column], extra.scale[..., column]
        if k >= 0:
            weight = layer.output_weight.narrow(
                -2, int(layout.output_start[column]), variable.outputs
            )
            bias = biases.narrow(-1, int(part.output_start[k]), variable.outputs)
            outputs = bias + linear(ACTIVATIONS[activation](state), weight.mT)
            drawn = variable.draw(
                outputs, (extra.uniform[..., k], extra.deviate[..., k]), loc, scale
            )
            cells[column] = drawn.where(cells[column].isnan(), cells[column])
            results.append(outputs.expand(*x.shape[:-1], -1))
        inputs = variable.encode(standardize(cells[column], loc, scale))
        own = int(layout.input_start[column]), variable.inputs
        state = state + linear(inputs, layer.input_weight.narrow(-2, *own))
        if extra.direct.shape[-1]:
            biases = biases + linear(inputs, extra.direct.narrow(-2, *own))
    return torch.stack(cells, -1), torch.cat(results, -1)
