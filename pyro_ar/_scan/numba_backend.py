"""The kernels as torch operations."""

import torch
from torch import Tensor

from .._variables import Schema
from .._variables.variable import BERNOULLI, BINNED, TRUNCATED_LAPLACE
from .arguments import as_matrix, as_rows, hidden_of
from .backend import Backend, Layer, Shift, Steps
from .kernels import sampling, scoring
from .kernels.records import plan_of
from .kernels.threads import tasks_for
from .passes import Job, Passes


class NumbaBackend(Backend):
    def scan(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        job = Job(schema, activation == "relu", scored=False, training=torch.is_grad_enabled())
        return Passes.apply(job, z, *layer, *shift)

    def score(
        self, schema: Schema, activation: str, layer: Layer, shift: Shift, z: Tensor
    ) -> Tensor:
        job = Job(schema, activation == "relu", scored=True, training=torch.is_grad_enabled())
        return Passes.apply(job, z, *layer, *shift)

    def sweep(
        self, schema: Schema, activation: str, layer: Layer, x: Tensor, steps: Steps
    ) -> tuple[Tensor, Tensor]:
        span = schema.span(steps.start, steps.stop)
        batch = x.shape[:-1]
        x = x.clone(memory_format=torch.contiguous_format)
        out = steps.bias.expand(*batch, -1).clone(memory_format=torch.contiguous_format)
        tails = steps.units.tails
        rows = sampling.SweepRows(
            loc=as_rows(steps.units.loc, batch),
            scale=as_rows(steps.units.scale, batch),
            tails=x.new_empty(1, 0) if tails is None else as_rows(tails.flatten(-2), batch),
            choice=as_rows(steps.uniforms.choice, batch),
            deviate=as_rows(span.schema.deviates(steps.uniforms), batch),
            x=as_rows(x, batch),
            out=as_rows(out, batch),
        )
        hidden = hidden_of(schema, layer, batch)
        weights = as_matrix(steps.direct)
        assert rows.choice.shape == rows.deviate.shape == (len(rows.x), len(span.schema))
        assert rows.loc.shape[1] == rows.scale.shape[1] == x.shape[-1] == len(schema)
        assert out.shape[-1] == span.schema.outputs and len(weights) == schema.inputs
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
