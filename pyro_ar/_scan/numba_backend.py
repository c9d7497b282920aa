"""The kernels as torch operations."""

import math
from typing import Any

import torch
from torch import Tensor

from .._variables import Schema
from .._variables.variable import BERNOULLI, BINNED, TRUNCATED_LAPLACE
from . import runtime
from .backend import Backend, Layer, Shift, Steps
from .kernels import sampling, scoring
from .kernels.records import Hidden, plan_of
from .kernels.threads import tasks_for
from .passes import ForBackward, Forward, Inputs, Job, planned, require_layer, serving_shape
from .torch_backend import TorchBackend


class NumbaBackend(Backend):
    def scan(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        return _run(schema, activation, Inputs(z, *layer, *shift), scored=False)

    def score(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        return _run(schema, activation, Inputs(z, *layer, *shift), scored=True)

    def sweep(
        self, schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
    ) -> tuple[Tensor, Tensor]:
        span = schema.span(steps.start, steps.stop)
        batch = x.shape[:-1]
        x = x.clone(memory_format=torch.contiguous_format)
        out = steps.bias.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
        tails = steps.units.tails
        intercept, slopes = steps.drift or (x.new_empty(0), x.new_empty(schema.inputs, 0))
        offsets = intercept.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
        rows = sampling.SweepRows(
            loc=_as_rows(steps.units.loc, batch),
            scale=_as_rows(steps.units.scale, batch),
            tails=x.new_empty(1, 0) if tails is None else _as_rows(tails.flatten(-2), batch),
            slopes=_as_matrix(slopes),
            offsets=_as_rows(offsets, batch),
            choice=_as_rows(steps.uniforms.choice, batch),
            deviate=_as_rows(span.schema.deviates(steps.uniforms), batch),
            x=_as_rows(x, batch),
            out=_as_rows(out, batch),
        )
        hidden = Hidden(
            W=_as_matrix(layer.input_weight),
            c=_as_rows(layer.hidden_bias, batch),
            V=_as_matrix(layer.output_weight),
        )
        weights = _as_matrix(steps.direct)
        require_layer(schema, *(weight.shape for weight in hidden))
        assert rows.choice.shape == rows.deviate.shape == (len(rows.x), len(span.schema))
        assert rows.loc.shape[1] == rows.scale.shape[1] == x.shape[-1] == len(schema)
        assert out.shape[-1] == span.schema.outputs and len(weights) == schema.inputs
        assert rows.slopes.shape == (schema.inputs, offsets.shape[-1])
        assert offsets.shape[-1] in (0, len(schema))
        kind = max(variable.rule.kind for variable in schema.groups if variable.rule)
        sampling.sweep(
            tasks_for(out.numel() * (hidden.W.shape[1] + len(schema)), len(rows.x) / scoring.SET),
            plan_of(schema),
            hidden,
            weights,
            rows,
            steps.start,
            relu=activation == "relu",
            last_kind=next(k for k in (BERNOULLI, BINNED, TRUNCATED_LAPLACE) if k >= kind),
        )
        return x, out


def _run(schema: Schema, activation: str, inputs: Inputs, scored: bool) -> Tensor:
    training = torch.is_grad_enabled()
    job = Job(
        schema=schema,
        relu=activation == "relu",
        scored=scored,
        dtype=inputs.z.dtype,
        shapes=Inputs(*[None if t is None else t.shape for t in inputs]),
        wanted=Inputs(*[training and t is not None and t.requires_grad for t in inputs]),
        threads=torch.get_num_threads(),
    )
    plan = planned(job)
    inputs = plan.arrays.laid_out(inputs)
    return Passes.apply(plan, *inputs) if any(job.wanted) else plan(inputs)[0]


class Passes(torch.autograd.Function):
    """Both passes as one operation for autograd. It takes a plan and the fields of ``Inputs``."""

    @staticmethod
    def forward(ctx: Any, plan: Forward, *inputs: Tensor | None) -> Tensor:
        result, kept = plan(Inputs(*inputs))
        ctx.plan = plan
        ctx.save_for_backward(*inputs, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: Forward = ctx.plan
        saved = ctx.saved_tensors
        inputs = Inputs(*saved[: len(Inputs._fields)])
        if torch.is_grad_enabled() or not runtime.is_plain(grad):
            return None, *_differentiable_backward(plan.job, inputs, grad)
        return None, *plan.backward(inputs, ForBackward(*saved[len(inputs) :]), grad)


def _differentiable_backward(job: Job, saved: Inputs, grad: Tensor) -> list[Tensor | None]:
    """The gradients by the torch backend, for second derivatives and batched cotangents."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep these partial derivatives when one input is, or depends on, another.
        inputs = Inputs(*(None if t is None else t.view_as(t) for t in saved))
        z, W, c, V, bias, U = inputs
        function = TorchBackend().score if job.scored else TorchBackend().scan
        activation = "relu" if job.relu else "sigmoid"
        out = function(job.schema, activation, Layer(W, c, V), Shift(bias, U), z)
        needed = [t is not None and t.requires_grad for t in inputs]
        wanted = [t for t, need in zip(inputs, needed, strict=True) if need]
        grads = iter(
            torch.autograd.grad(out, wanted, grad, create_graph=create_graph, allow_unused=True)
        )
    return [next(grads) if need else None for need in needed]


def _as_matrix(weight: Tensor) -> Tensor:
    return (weight if weight.ndim == 2 else weight.reshape(weight.shape[-2:])).contiguous()


def _as_rows(tensor: Tensor, batch: torch.Size) -> Tensor:
    """A matrix of B rows, of which row ``n % B`` belongs to row n of the flattened batch."""
    if tensor.ndim == 2 and len(batch) == 1:
        return tensor.contiguous()
    shape = serving_shape(tensor.shape, batch)
    if shape != tensor.shape:
        tensor = tensor.expand(shape)
    return tensor.reshape(math.prod(shape[:-1]), shape[-1]).contiguous()
