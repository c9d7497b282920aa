"""Starting a model's untouched modules from its data, in any units.

A likelihood starts from the rows that it scores. A prior scores latents, whose units only the
likelihood knows. So its location and scale are fitted first, by empirical Bayes, and it then
starts from draws of the latents' posterior.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...._models.module import AutoregressiveModule, internals
from ...._models.nade import NADEModule
from ...._models.series import SeriesModule
from .modules import Call, Trainable, calls_to_modules, frozen
from .settling import PARTICLES, Settling

GATHERED = 0.3  # the share of their distances that a prior's components start at
MOST_ROWS = 2**17  # that a start looks at


def start_modules(settling: Settling, trainable: Trainable) -> None:
    """Start each untouched module."""
    untouched = [module for module in trainable.models if internals(module).is_fresh()]
    if not untouched:
        return
    calls = _calls(settling, trainable)
    priors = [m for m in untouched if any(call.rows.requires_grad for call in calls[m])]
    # What feeds another network has no units of its own, and keeps those that it has.
    if any(_reads_latents(own) for module, own in calls.items() if module not in priors):
        priors = []
    for module in untouched:
        if module not in priors:
            _initialize(module, calls[module])
    if not priors:
        return

    units = [_Units(module, calls[module]) for module in priors]

    def refresh() -> None:
        for own in units:
            own.refresh()

    try:
        tensors = [tensor for own in units for tensor in (own.loc, own.log_scale)]
        settling.settle([*trainable.parameters, *tensors], refresh)
    finally:
        with torch.no_grad():
            refresh()
    calls = _calls(settling, trainable)
    for module in priors:
        _initialize(module, calls[module])
        if isinstance(module, NADEModule) and module.output_bias.requires_grad:
            _gather_components(module)


@torch.no_grad()
def _gather_components(module: NADEModule) -> None:
    """Start each mixture as one broad bump, which parts where the data show that it should.

    Under noise, nothing would draw components together that a curve had spread out at the start.
    """
    biases = module.output_bias.split([variable.outputs for variable in module.variables])
    for variable, bias in zip(module.variables, biases, strict=True):
        bias.copy_(variable.gathered(bias, GATHERED))


class _Units:
    """A module's location and scale, as tensors to optimise."""

    def __init__(self, module: AutoregressiveModule, calls: list[Call]) -> None:
        self.module = module
        rows = torch.cat([call.rows.detach().reshape(-1, len(module.variables)) for call in calls])
        scaled = torch.tensor([variable.scaled for variable in module.variables])
        self.scaled = scaled.to(module.loc.device)
        median = rows.nanmedian(0).values.nan_to_num(0).to(module.loc)
        self.loc = median.where(self.scaled, 0).requires_grad_()
        self.log_scale = torch.zeros_like(module.scale, requires_grad=True)

    def refresh(self) -> None:
        self.module.loc = self.loc.where(self.scaled, 0)
        self.module.scale = self.log_scale.where(self.scaled, 0).exp()


def _reads_latents(calls: list[Call]) -> bool:
    return any(call.context is not None and call.context.requires_grad for call in calls)


def _calls(settling: Settling, trainable: Trainable) -> dict[nn.Module, list[Call]]:
    """What each network sees under a draw of each row's latents. Only those require gradients."""
    model = settling.model
    found: dict[nn.Module, list[Call]] = {m: [] for m in [*trainable.models, *trainable.layers]}
    batches = model.batches(torch.randperm(model.size, device=model.like.device))
    for batch in batches[: max(MOST_ROWS // model.batch_size, 1)]:
        cells = settling.sampler.draw(settling.point, batch, PARTICLES).resampled(1)[0]
        with calls_to_modules() as called, frozen(trainable.weights), torch.enable_grad():
            model.visit(settling.point, batch.rows, cells.requires_grad_())
        for module in found:
            found[module] += called.get(module, [])
    return found


def _initialize(module: AutoregressiveModule, calls: list[Call]) -> None:
    event_dim = 2 if isinstance(module, SeriesModule) else 1
    pairs = [_flat(module, call, event_dim) for call in calls]
    if not pairs:
        return
    data, contexts = ([part.detach() for part in parts] for parts in zip(*pairs, strict=True))
    if event_dim == 2:
        sequences: Any = [sequence for part in data for sequence in part]
        by_sequence: Any = [own for part in contexts for own in part]
        module.initialize(sequences, context=by_sequence if module.context_features else None)
    elif len(x := torch.cat(data)) > 1:
        module.initialize(x, context=torch.cat(contexts) if module.context_features else None)


def _flat(module: AutoregressiveModule, call: Call, event_dim: int) -> tuple[Tensor, Tensor]:
    """A call's rows or sequences along one dimension, each with its context."""
    rows = call.rows
    context = rows.new_empty(0) if call.context is None else call.context
    context_dim = 2 if getattr(module, "context_by_step", False) else 1
    if context_dim == 2:
        context = context[..., -rows.shape[-2] :, :]  # without the steps of a history
    shape = torch.broadcast_shapes(rows.shape[:-event_dim], context.shape[:-context_dim])
    rows = rows.expand(*shape, *rows.shape[-event_dim:])
    context = context.expand(*shape, *context.shape[-context_dim:])
    return rows[None].flatten(0, len(shape)), context[None].flatten(0, len(shape))
