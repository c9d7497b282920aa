"""Sequences of rows: their checks, and what ``fit`` knows of a module that models them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Noise, Schema
from .base import Density
from .inputs import checked_contexts, checked_rows, require_context
from .module import AutoregressiveModule
from .objective import Objective

MAX_STEPS = 2**22  # of one sequence: far above real use, and already some minutes to score
LAYOUTS = (None, False, True)  # the values of ``context_by_step``, by their codes in a state_dict


class Series(NamedTuple):
    """N checked sequences, laid end to end without padding."""

    x: Tensor  # (S, D), with NaN in the holes
    context: Tensor | None  # (S, C)
    lengths: Tensor  # (N,), on the CPU
    context_by_step: bool  # whether the user gave it so

    def positions(self) -> Tensor:
        """The number (S,) of earlier steps in each step's sequence."""
        firsts = (self.lengths.cumsum(0) - self.lengths).repeat_interleave(self.lengths)
        return (torch.arange(len(self.x), device="cpu") - firsts).to(self.x.device)


class Windows(NamedTuple):
    """A batch of stretches of sequences, padded to one length."""

    x: Tensor  # (B, T, D), with NaN in the holes and the padding
    context: Tensor | None  # (B, T, C)
    present: Tensor  # (B, T), False in the padding
    scored: Tensor  # (B, T), False also in the first steps, if those only set the state
    known_losses: Tensor | None = None  # (B, T), of the known cells, if the holes have been drawn


class SeriesObjective(Objective, ABC):
    """That of a module of sequences. The context of each of its batches is their ``Windows``."""

    @abstractmethod
    def initialize(self, series: Series, training: Tensor) -> None:
        """Start the module: its units from all the steps, and its weights from some (n,)."""

    @abstractmethod
    def completed(self, windows: Windows, noise: Noise) -> Windows:
        """With a draw of their holes given their known cells, and those cells' losses."""


class SeriesDensity(Density, ABC):
    """A distribution over sequences (..., T, D), which ``posterior`` and ``NanMasked`` hand on."""

    @abstractmethod
    def _posterior(self, x: Any, particles: int | None, progress: bool | None) -> Any:
        """That of the holes."""

    @abstractmethod
    def _log_marginal(self, x: Any, particles: int, may_be_random: bool) -> Tensor:
        """The log-probability (...) of the known cells."""


class SeriesInference(NamedTuple):
    posterior: Callable[[Any, int | None, bool | None], Any]
    log_marginal: Callable[[Any, int, bool], Tensor]


def inference_of(d: SeriesDensity) -> SeriesInference:
    """The one way into a distribution over sequences."""
    return SeriesInference(d._posterior, d._log_marginal)


class SeriesModule(AutoregressiveModule):
    """A module of sequences, whose objective is a ``SeriesObjective``."""

    context_layout: Tensor

    def __init__(self, schema: Schema, context_features: int, context_by_step: bool | None) -> None:
        super().__init__(schema, context_features)
        self.register_buffer("context_layout", torch.zeros((), dtype=torch.long))
        self.context_by_step = context_by_step

    @property
    def context_by_step(self) -> bool | None:
        """Whether a context has a row for each step, or None while nothing has settled that."""
        return self._context_by_step

    @context_by_step.setter
    def context_by_step(self, value: bool | None) -> None:
        untouched = self._initial_checksum is not None and self._is_fresh()
        self._context_by_step = None if value is None else checks.flag("context_by_step", value)
        self.context_layout.fill_(LAYOUTS.index(self._context_by_step))
        if untouched:
            self._seal()

    def _adopt(self, state: Mapping[str, Tensor]) -> None:
        super()._adopt(state)
        if "context_layout" in state:
            self._context_by_step = LAYOUTS[int(state["context_layout"])]


def checked_steps(name: str, steps: Any, minimum: int = 1) -> int:
    """A valid number of steps."""
    if checks.whole(name, steps, minimum) > MAX_STEPS:
        raise ValueError(f"{name} must be at most {MAX_STEPS:,}, found {steps:,}")
    return int(steps)


def present_steps(x: Tensor) -> Tensor:
    """Which steps (..., T) of sequences (..., T, D) come before the trailing rows of NaN."""
    return (~x.isnan()).any(-1).flip(-1).cumsum(-1).flip(-1) > 0


def checked_series(name: str, data: Any, context: Any, module: SeriesModule) -> Series:
    """A list of sequences (T_i, D), padded ones (N, T, D) or one (T, D), with their contexts."""
    require_context(context, module.context_features)
    if isinstance(data, Tensor | np.ndarray) and data.ndim == 1:
        width = len(module.variables)
        hint = f"; write {name}[:, None] for one series" if width == 1 else ""
        raise ValueError(
            f"{name} must have shape (steps, {width}) or (sequences, steps, {width}), found "
            f"{tuple(data.shape)}{hint}"
        )
    if isinstance(data, Tensor | np.ndarray) and data.ndim == 2:
        data = [data]
        context = None if context is None else [context]
    schema = Schema.of(module.variables)
    given = entries(name, data)
    if not given:
        raise ValueError(f"{name} has no sequences, expected at least one")
    sequences = [_unpadded(f"sequence {k} of {name}", x, len(schema)) for k, x in enumerate(given)]
    lengths = [len(x) for x in sequences]
    x = checked_rows(name, torch.cat(sequences), schema, module.scale)
    counts = torch.tensor(lengths, device="cpu")
    if context is None:
        return Series(x, None, counts, context_by_step=False)

    contexts = entries("context", context)
    if len(contexts) != len(given):
        raise ValueError(
            f"context must have an entry for each of the {len(given)} sequences of {name}, found "
            f"{len(contexts)}"
        )
    features = module.context_features
    for k, own in enumerate(contexts):
        if own.shape not in ((features,), (len(given[k]), features), (lengths[k], features)):
            raise ValueError(
                f"the context of sequence {k} of {name} must have shape ({features},) or "
                f"({len(given[k])}, {features}), found {tuple(own.shape)}"
            )
    by_step = any(own.dim() == 2 for own in contexts)
    if by_step and module.context_by_step is False:
        raise ValueError(
            f"{name} has a context for each step, but this module has context_by_step=False"
        )
    pairs = zip(contexts, lengths, strict=True)
    rows = torch.cat([torch.atleast_2d(own)[:length].expand(length, -1) for own, length in pairs])
    return Series(x, checked_contexts(name, rows, x, features), counts, by_step)


def entries(name: str, value: Any) -> list[Tensor]:
    """The entries of a list, or of an array's first dimension."""
    if isinstance(value, list | tuple):
        return [checks.array(f"each entry of {name}", entry) for entry in value]
    if not isinstance(value, Tensor | np.ndarray) or not value.ndim:
        raise TypeError(
            f"{name} must be a list of tensors or arrays, one for each sequence, or those padded "
            f"into one; found {type(value).__name__}"
        )
    return list(checks.array(name, value))


def _unpadded(label: str, x: Tensor, width: int) -> Tensor:
    if x.dim() != 2 or x.shape[1] != width:
        raise ValueError(f"{label} must have shape (steps, {width}), found {tuple(x.shape)}")
    length = int(present_steps(x).sum())
    if not length:
        raise ValueError(f"{label} is empty, expected at least one step with a known cell")
    return x[: checked_steps(f"the length of {label}", length)]
