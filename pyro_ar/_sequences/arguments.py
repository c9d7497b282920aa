"""The histories and contexts that a user hands to a ``SequenceModule``, as padded tensors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import _checks as checks
from .._models.inputs import require_finite
from .._models.series import checked_steps, entries, present_steps
from .network import rows_at


def padded_history(history: Any, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Steps (..., T, D) in the dtype of ``like``, and which (..., T) of them are not padding.

    Only an array of several sequences needs padding, so only there does NaN pass for that.
    """
    if isinstance(history, list | tuple):
        sequences = [own.to(like.dtype) for own in _listed("history", history)]
        for k, own in enumerate(sequences):
            if own.dim() != 2 or own.shape[1] != width:
                raise ValueError(
                    f"sequence {k} of history must have shape (steps, {width}), found "
                    f"{tuple(own.shape)}"
                )
        x = pad_sequence(sequences, batch_first=True, padding_value=math.nan)
        lengths = torch.tensor([len(own) for own in sequences], device=x.device)
        present = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    else:
        x = checks.array("history", history).to(like.dtype)
        if x.dim() < 2 or x.shape[-1] != width:
            raise ValueError(
                f"history must have shape (..., steps, {width}), found {tuple(x.shape)}"
            )
        present = present_steps(x) if x.dim() > 2 else x.new_ones(len(x), dtype=torch.bool)
    checked_steps("the length of history", int(x.shape[-2]), 0)
    return x, present


def stacked_context(context: Any, features: int, steps: int, by_step: bool | None) -> Tensor:
    """An array as it is. A list as (N, C) or, ``by_step``, padded to (N, steps or more, C)."""
    if not isinstance(context, list | tuple):
        context = checks.array("context", context)
        checks.ends_with("context", context, [features])
        return context
    contexts = _listed("context", context)
    for k, own in enumerate(contexts):
        if own.shape[-1:] != (features,) or own.dim() > (2 if by_step else 1):
            rows = f" or (steps, {features})" if by_step else " unless context_by_step is True"
            raise ValueError(
                f"the context of sequence {k} must have shape ({features},){rows}, found "
                f"{tuple(own.shape)}"
            )
    if not by_step:
        return torch.stack(contexts)
    contexts = [own if own.dim() == 2 else own.expand(steps, -1) for own in contexts]
    longest = contexts[0].new_empty(steps, features)
    return pad_sequence([*contexts, longest], batch_first=True, padding_value=math.nan)[:-1]


def without_blank_rows(context: Tensor, steps: int) -> Tensor:
    """A context (..., L, C) as (..., steps, C): the rows that are not all NaN, and then NaN."""
    blank = context.isnan().all(-1)
    too_long = context.shape[-2] > steps and bool(((~blank).sum(-1) > steps).any())
    if too_long or context.shape[-2] < steps:
        raise ValueError(
            f"context must have a row for each of the {steps} steps, those of any history "
            f"included, found shape {tuple(context.shape)}"
        )
    return rows_at(context, blank.to(torch.uint8).argsort(dim=-1, stable=True)[..., :steps])


def require_every_context(context: Tensor) -> None:
    """Require finite contexts (..., T, C) for steps that are to be read or drawn."""
    if context.shape[-1] and not checks.holds(~context.isnan().all(-1)):
        raise ValueError(
            "context holds nan for a whole step, or ends before it: once its rows of NaN are "
            "dropped, it needs one for each step, those of any history included"
        )
    require_finite(context)


def _listed(name: str, value: Any) -> list[Tensor]:
    if not value:
        raise ValueError(f"{name} is an empty list, expected at least one sequence")
    return entries(name, value)
