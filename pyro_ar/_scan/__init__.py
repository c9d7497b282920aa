"""The shared-weight recurrence, and the choice between its two backends."""

import functools
import math
from typing import Any

import torch
from pyro.ops.provenance import ProvenanceTensor, extract_provenance, track_provenance
from torch import Tensor

from .._variables import Schema, Uniforms, Units
from . import runtime
from .backend import Backend, Drift, Layer, Shift, Steps
from .runtime import has_bfloat16 as has_bfloat16
from .torch_backend import TorchBackend

blocked = TorchBackend()


def scan(schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor) -> Tensor:
    """``Backend.scan``, on the fastest backend that can serve."""
    return _on_rows("scan", schema, activation, z, *layer, *shift)


def score(schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor) -> Tensor:
    """``Backend.score``, on the fastest backend that can serve."""
    return _on_rows("score", schema, activation, z, *layer, *shift)


def sweep(
    schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
) -> tuple[Tensor, Tensor]:
    """``Backend.sweep``, on the fastest backend that can serve."""
    weights, from_layer = _unwrap(*layer)
    (x, bias, direct, choice, place, *units), from_steps = _unwrap(
        x, steps.bias, steps.direct, *steps.uniforms, *steps.units
    )
    lines, from_drift = _unwrap(*(steps.drift or ()))
    layer = Layer(*weights)
    uniforms = Uniforms(choice, place)
    drift = Drift(*lines) if lines else None
    steps = Steps(steps.start, steps.stop, bias, direct, Units(*units), uniforms, drift)
    matrices = [layer.input_weight, layer.output_weight, direct, *lines[1:]]
    vectors = [x, layer.hidden_bias, bias, *lines[:1], *(u for u in units if u is not None)]
    compiled = all(variable.rule for variable in schema.groups)
    backend = _path(matrices, vectors) if compiled else blocked
    result = backend.sweep(schema, activation, layer, x, steps)
    provenance = from_layer | from_steps | from_drift
    return track_provenance(result, provenance) if provenance else result


def _on_rows(method: str, schema: Schema, activation: str, *tensors: Tensor | None) -> Tensor:
    (z, W, c, V, bias, direct), provenance = _unwrap(*tensors)
    backend = _path([W, V] if direct is None else [W, V, direct], [z, c, bias])
    result = getattr(backend, method)(schema, activation, Layer(W, c, V), Shift(bias, direct), z)
    return track_provenance(result, provenance) if provenance else result


def _unwrap(*tensors: Tensor | None) -> tuple[list[Any], frozenset[str]]:
    """Take off Pyro's provenance, so that TraceGraph_ELBO keeps both its edges and the kernel."""
    if any(isinstance(tensor, ProvenanceTensor) for tensor in tensors):
        return extract_provenance(list(tensors))  # type: ignore[return-value]
    return list(tensors), frozenset()


def _path(matrices: list[Tensor], vectors: list[Tensor]) -> Backend:
    """Numba wherever it can serve: plain CPU floats, and weights shared by all rows."""
    dtype = vectors[0].dtype
    if runtime.is_transformed() or dtype not in (torch.float32, torch.float64):
        return blocked
    if not runtime.is_plain(*matrices, *vectors):
        return blocked
    for matrix in matrices:
        if matrix.dtype != dtype or (matrix.ndim > 2 and math.prod(matrix.shape[:-2]) != 1):
            return blocked
    for vector in vectors:
        if vector.dtype != dtype or (not vector.numel() and 0 in vector.shape[:-1]):
            return blocked
    return _fused() if runtime.kernels_work() else blocked


@functools.cache
def _fused() -> Backend:
    from .numba_backend import NumbaBackend  # on first use, since it imports Numba

    return NumbaBackend()
