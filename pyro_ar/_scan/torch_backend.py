"""The recurrence in plain torch, for any device, batch shape and transform."""

import itertools
import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._tensors import linear, take
from .._variables import Schema, Variable
from . import runtime
from .backend import ACTIVATIONS, Backend, Layer, Shift, Steps, direct_terms


class TorchBackend(Backend):
    def scan(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        outputs = shift.bias
        if layer.hidden_bias.shape[-1]:
            outputs = outputs + self._hidden_terms(schema, activation, layer, z)
        if shift.direct_weight is not None:
            outputs = outputs + direct_terms(schema, shift.direct_weight, z)
        return outputs

    def _hidden_terms(self, schema: Schema, activation: str, layer: Layer, z: Tensor) -> Tensor:
        """Columns go in blocks of sqrt(D), which the backward pass recomputes.

        So memory grows as rows x sqrt(D) x H. Tracing and ``torch.func`` cannot recompute, and keep
        every block.
        """
        size = math.isqrt(len(schema) - 1) + 1
        blocks = [schema.ordered[k : k + size] for k in range(0, len(schema), size)]
        output_index = schema.output_index(schema.order)
        input_weight = take(layer.input_weight, schema.input_index(schema.order), -2)
        output_weight = take(layer.output_weight, output_index, -2)
        pieces = zip(
            blocks,
            take(z, schema.order).split(size, -1),
            input_weight.split([sum(v.inputs for v in block) for block in blocks], -2),
            output_weight.split([sum(v.outputs for v in block) for block in blocks], -2),
            strict=True,
        )
        recompute = torch.is_grad_enabled() and runtime.can_recompute() and not z.is_meta
        state = layer.hidden_bias
        results = []
        for piece in pieces:
            if recompute:
                state, result = checkpoint(
                    _block, activation, state, *piece, use_reentrant=False, preserve_rng_state=False
                )
            else:
                state, result = _block(activation, state, *piece)
            results.append(result)
        return take(torch.cat(results, -1), np.argsort(output_index))

    def sweep(
        self, schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
    ) -> tuple[Tensor, Tensor]:
        """It writes to nothing in place, so it can be traced."""
        part, _, own = schema.span(steps.start, steps.stop)
        direct = steps.direct
        if direct.shape[-1]:
            direct = direct.where(take(schema.precedes(x), own, -2).mT, 0)
        cells = list(x.unbind(-1))
        state = layer.hidden_bias
        biases = steps.bias
        offsets, slopes = steps.drift or (None, None)
        results = []
        for step, column in enumerate(schema.order[: steps.stop].tolist(), -steps.start):
            variable = schema.variables[column]
            units = fixed = steps.units.column(column)
            if offsets is not None:
                units = fixed._replace(loc=fixed.loc + offsets[..., column])
            if step >= 0:
                weight = layer.output_weight[..., schema.output_slice(column), :]
                hidden = ACTIVATIONS[activation](state)
                outputs = biases[..., part.output_slice(step)] + linear(hidden, weight.mT)
                drawn = variable.conditional(outputs, units).draw(steps.uniforms.at(step))
                cells[column] = drawn.where(cells[column].isnan(), cells[column])
                results.append(outputs.expand(*x.shape[:-1], -1))
            inputs = variable.encode(units.standardize(cells[column]))
            first = int(schema.input_start[column])
            state = state + linear(inputs, layer.input_weight.narrow(-2, first, variable.inputs))
            if direct.shape[-1]:
                biases = biases + linear(inputs, direct.narrow(-2, first, variable.inputs))
            if offsets is not None and slopes is not None:
                plain = variable.encode(fixed.standardize(cells[column]))
                offsets = offsets + linear(plain, slopes.narrow(-2, first, variable.inputs))
        return torch.stack(cells, -1), torch.cat(results, -1)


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
        w = w.unflatten(-2, (n, variable.inputs))
        v = v.unflatten(-2, (n, variable.outputs))
        terms = torch.einsum("...ni,...nih->...nh", variable.encode(cells), w)
        # Shift before summing: cumsum - self would leak a huge value into its own conditional.
        sums = state.unsqueeze(-2) + torch.nn.functional.pad(terms, (0, 0, 1, 0)).cumsum(-2)
        hidden = ACTIVATIONS[activation](sums[..., :-1, :])
        state = sums[..., -1, :].clone()
        results.append(torch.einsum("...nh,...noh->...no", hidden, v).flatten(-2))
    return state, torch.cat(results, -1)
