"""The shared-weight recurrence, and the choice between its two implementations."""

import functools
import importlib
import math
from types import ModuleType

import torch
from pyro.ops.provenance import ProvenanceTensor, extract_provenance, track_provenance
from torch import Tensor

from .._layout import Layout
from . import blocked, runtime
from .network import Hidden, Sweep


def scan(layout: Layout, activation: str, z: Tensor, layer: Hidden) -> Tensor:
    """Every output (..., O), before its bias, for standardised rows ``z`` (..., D)."""
    (z, *weights), provenance = _unwrap(z, *layer)
    layer = Hidden(*weights)
    path = _path([layer.input_weight, layer.output_weight], [z, layer.hidden_bias])
    outputs = path.scan(layout, activation, z, layer)
    return track_provenance(outputs, provenance) if provenance else outputs


def sweep(
    layout: Layout, activation: str, start: int, stop: int, x: Tensor, layer: Hidden, extra: Sweep
) -> tuple[Tensor, Tensor]:
    """Draw the NaN cells of positions ``start`` to ``stop``. Return the rows and those outputs."""
    (x, W, c, V, *rest), provenance = _unwrap(x, *layer, *extra)
    extra = Sweep(*rest)
    path = _path([W, V, extra.direct], [x, c, extra.bias, extra.loc, extra.scale])
    result = path.sweep(layout, activation, start, stop, x, Hidden(W, c, V), extra)
    return track_provenance(result, provenance) if provenance else result


def _unwrap(*tensors: Tensor) -> tuple[list[Tensor], frozenset[str]]:
    """Take off Pyro's provenance, so that TraceGraph_ELBO keeps both its edges and the kernel."""
    if any(isinstance(tensor, ProvenanceTensor) for tensor in tensors):
        return extract_provenance(list(tensors))  # type: ignore[return-value]
    return list(tensors), frozenset()


def _path(matrices: list[Tensor], vectors: list[Tensor]) -> ModuleType:
    """The fused path wherever it can serve: plain CPU floats, and weights shared by all rows."""
    dtype = vectors[0].dtype
    if runtime.is_transformed() or dtype not in (torch.float32, torch.float64):
        return blocked
    for tensor in matrices + vectors:
        if tensor.dtype != dtype or not runtime.is_plain(tensor):
            return blocked
    batched = any(matrix.dim() > 2 and math.prod(matrix.shape[:-2]) != 1 for matrix in matrices)
    return blocked if batched or any(0 in vector.shape[:-1] for vector in vectors) else _fused()


@functools.cache
def _fused() -> ModuleType:
    """Imported on first use, since it imports Numba."""
    return importlib.import_module(".fused", __name__)
