"""Training any torch module that maps a context to one of our distributions."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import _checks as checks
from .._chunks import chunk_size
from .._models.base import Density, joint_of
from .._models.module import internals, models_in
from .._models.objective import Batch, Defaults, Marginal, Objective
from .._variables import Noise
from .likelihood import Likelihood, Task
from .loop import Weight
from .settings import Settings
from .sources import RowFormat

ENCODER_LR = 0.003  # at most, by default: deep networks diverge at the rates that suit ours


class EncoderObjective(Objective):
    """That of the one model inside, or else maximum likelihood, over all the parameters."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        inner = models_in(module)
        self.inner = internals(inner[0]).objective() if len(inner) == 1 else Objective(module)
        self.inner.outer = module
        self.members = self.inner.members
        self.skips_holes = self.inner.skips_holes
        # Parts that the user has put in eval mode, such as a frozen backbone, stay in it.
        self.resting = [part for part in module.modules() if not part.training]
        if not module.training:
            self.resting = [part for part in module.modules() if _is_frozen(part)]

    def defaults(self, rows: int) -> Defaults:
        defaults = self.inner.defaults(rows)
        return defaults._replace(lr=min(defaults.lr, ENCODER_LR))

    def prepared(self, batches: Iterable[Batch], noise: Noise, held_out: bool) -> Iterator[Batch]:
        return self.inner.prepared(batches, noise, held_out)

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        return self.inner.losses(batch, marginal, noise)

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        losses = self.inner.held_out_losses(batch, marginal, noise)
        return losses.sum(-1) if losses.dim() == 3 else losses  # the columns share the encoder

    def completion(self, batch: Batch, noise: Noise) -> Tensor:
        return self.inner.completion(batch, noise)

    def log_prior(self, rows: float) -> Tensor | float:
        return self.inner.log_prior(rows)

    def step_sizes(self, rows: float) -> dict[nn.Parameter, Tensor]:
        return self.inner.step_sizes(rows)

    def penalised(self) -> list[nn.Parameter]:
        """Weight matrices, and not the gains of normalisation layers."""
        named = self.module.named_parameters()
        return [p for name, p in named if "weight" in name.split(".")[-1] and p.dim() > 1]


class EncoderLikelihood(Likelihood):
    """An encoder is in training mode only for its steps, and its buffers change in them."""

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.statistics = list(task.objective.module.buffers())
        self.weights += [Weight(buffer) for buffer in self.statistics]

    def batches(self) -> Iterator[Batch]:
        objective = cast(EncoderObjective, self.task.objective)
        objective.module.train()
        for part in objective.resting:
            part.training = False
        try:
            yield from super().batches()
        finally:
            objective.module.eval()
        self.task.group.share_tensors(self.statistics)


class EncoderFormat(RowFormat):
    """Contexts of any shape. The module is tried on the first two, and left in eval mode."""

    def __init__(self, module: nn.Module, data: Any, context: Any) -> None:
        if isinstance(data, DataLoader):
            batch = next(iter(data), None)
            context = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
        if context is None and not models_in(module):
            raise TypeError(
                "fit needs a pyro_ar module, such as NADEModule, or one that maps a context to a "
                f"pyro_ar distribution, found {type(module).__name__} and no context"
            )
        self.require_context(context)
        self.like = next(module.parameters(), torch.empty(0))
        context = self.contexts(context[:2])
        with torch.no_grad():
            d = module.eval()(context)
        if not isinstance(d, Density):
            raise TypeError(
                f"fit needs a pyro_ar module, or one that returns a pyro_ar distribution, but "
                f"{type(module).__name__} returned a {type(d).__name__}"
            )
        if d.batch_shape not in ((), (1,), (len(context),)):
            raise ValueError(
                f"the module must return one distribution for each row, but {len(context)} "
                f"contexts gave the batch shape {tuple(d.batch_shape)}; flatten or pool the "
                "encoder's output"
            )
        super().__init__(joint_of(d).schema, joint_of(d).like, context.shape[1:])

    def require_context(self, context: Any) -> None:
        if context is None:
            raise ValueError("a module with an encoder needs a context for each row")

    def checked_contexts(self, name: str, context: Any, x: Tensor) -> Tensor:
        self.require_context(context)
        result = self.contexts(context)
        if result.shape[:1] != x.shape[:1]:
            raise ValueError(
                f"context must have a row for each of the {len(x)} in {name}, found shape "
                f"{tuple(result.shape)}"
            )
        return result

    def contexts(self, context: Any) -> Tensor:
        """Whole numbers keep their dtype, since they may index an embedding."""
        given = checks.array("context", context).detach()
        return given.to(self.like if given.is_floating_point() else self.like.device)


def fixed_features(module: nn.Module, inner: nn.Module, contexts: Tensor) -> Tensor | None:
    """What reaches an inner module as its context (N, C), unless training will change that."""
    weights = sum(parameter.numel() for parameter in module.parameters())
    seen: list[Any] = []
    hook = functools.partial(_note_context, seen)
    with inner.register_forward_pre_hook(hook, with_kwargs=True), torch.enable_grad():
        for context in contexts.split(chunk_size(contexts[0].numel(), weights)):
            module(context)
            if not seen or seen[-1] is None or seen[-1].requires_grad or seen[-1].dim() != 2:
                return None
    features = torch.cat(seen).to(next(inner.parameters()))
    return features if len(features) == len(contexts) else None


def _note_context(seen: list[Any], _: nn.Module, args: Any, kwargs: Any) -> None:
    seen.append(args[0] if args else kwargs.get("context"))


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)
