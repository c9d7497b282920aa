"""Scoring all the sites of a row in one pass through the model.

Pyro asks for log-probabilities only after a model has run. By then the whole row is known, and one
pass gives every cell's term, where a pass for each site would repeat most of the work. So a
conditional is worked out by itself only when something needs it earlier, as a draw does.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Uniforms

Terms = Callable[[int], Tensor]  # a column's log-probability (...), in the shape of whole rows


class Drawable(Protocol):
    """The part of a ``Conditional`` that a Pyro site needs."""

    @property
    def like(self) -> Tensor:
        """A tensor with the dtype and device of the values."""

    def log_prob(self, x: Tensor) -> Tensor:
        """The log of the mass or of the density at ``x``."""

    def draw(self, uniforms: Uniforms) -> Tensor:
        """Turn noise into a value."""


class Cached:
    """The result of a function, kept once with gradients and once without."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function
        self._results: dict[bool, Any] = {}

    def is_ready(self) -> bool:
        return torch.is_grad_enabled() in self._results

    def __call__(self) -> Any:
        if not self.is_ready():
            self._results[torch.is_grad_enabled()] = self._function()
        return self._results[torch.is_grad_enabled()]


class Deferred:
    """A batch of one cell's conditionals, which ``compute`` works out when they are needed."""

    def __init__(self, compute: Callable[[], Drawable], shape: torch.Size, like: Tensor) -> None:
        self.resolved = Cached(compute)
        self.shape = shape
        self.like = like
        self._values: list[Tensor] = []  # the very tensors that the cell's sites hold
        self._term: Cached | None = None

    def holds(self, *values: Tensor) -> None:
        """Note the values of some sites, each of which is the cell wherever its score counts."""
        self._values += values

    def settle(self, cell: Tensor, in_row: Callable[[], Tensor] | None) -> None:
        """Those values now share the score of the ``cell``, which a pass ``in_row`` may give."""
        shape = checks.broadcast("a cell and its parents", self.shape, cell.shape)
        self._term = Cached(functools.partial(_term, self.resolved, cell, in_row, shape))

    def log_prob(self, x: Tensor) -> Tensor:
        if self._term is not None and any(x is value for value in self._values):
            return self._term()
        return self.resolved().log_prob(x)

    def draw(self, uniforms: Uniforms) -> Tensor:
        return self.resolved().draw(uniforms)

    def __reduce__(self) -> Any:
        """A guide keeps a trace of its model, which should not drag the model's weights along."""
        with torch.no_grad():
            return _same, (self.resolved(),)


def _term(
    resolved: Cached, cell: Tensor, in_row: Callable[[], Tensor] | None, shape: torch.Size
) -> Tensor:
    """A pass over the row has the dimensions of later cells too, along which nothing changes."""
    if in_row is None or resolved.is_ready():
        return resolved().log_prob(cell)
    term = in_row()
    if term.shape == shape:
        return term
    padded = (1,) * (term.dim() - len(shape)) + shape
    return term[tuple(slice(size) for size in padded)].reshape(shape)


def _same(conditional: Drawable) -> Drawable:
    return conditional
