"""Batched tensors as the matrices that kernels take."""

import math

import torch
from torch import Tensor

from .._variables import Schema
from .backend import Layer
from .kernels.records import Hidden


def hidden_of(schema: Schema, layer: Layer, batch: torch.Size) -> Hidden:
    W = as_matrix(layer.input_weight)
    c = as_rows(layer.hidden_bias, batch)
    V = as_matrix(layer.output_weight)
    require_shapes(
        (W.shape, V.shape) == ((schema.inputs, c.shape[1]), (schema.outputs, c.shape[1]))
    )
    return Hidden(W, c, V)


def require_shapes(same_shapes: bool) -> None:
    if not same_shapes:
        raise ValueError("a weight changed its shape after the distribution was built")


def as_matrix(weight: Tensor) -> Tensor:
    return (weight if weight.ndim == 2 else weight.reshape(weight.shape[-2:])).contiguous()


def as_rows(tensor: Tensor, batch: torch.Size) -> Tensor:
    """A matrix of B rows, of which row ``n % B`` belongs to row n of the flattened batch."""
    shape = tensor.shape
    if len(shape) == 2 and len(batch) == 1:
        return tensor.contiguous()
    rows = math.prod(shape[:-1])
    if rows > 1 and shape[:-1] != batch[len(batch) - len(shape) + 1 :]:
        return every_row(tensor, batch)
    return tensor.reshape(rows, shape[-1]).contiguous()


def every_row(tensor: Tensor, batch: torch.Size) -> Tensor:
    """One row for each of the flattened batch."""
    if tensor.ndim != 2 or tensor.shape[:-1] != batch:
        tensor = tensor.expand(*batch, -1).reshape(batch.numel(), tensor.shape[-1])
    return tensor.contiguous()


def like_rows(gradient: Tensor, tensor: Tensor, batch: torch.Size) -> Tensor:
    """The gradient of ``as_rows(tensor)``. Autograd sums it where the tensor was broadcast."""
    same = gradient.numel() == tensor.numel()
    return gradient.view(tensor.shape if same else (*batch, tensor.shape[-1]))
