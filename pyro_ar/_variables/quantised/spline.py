"""A rising curve through some points, whose slope has no jumps (Schumaker, 1983)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._tensors import constant


class Spline(NamedTuple):
    """Two parabolas between each pair of knots, and straight lines beyond the ends."""

    # (4, P): where each piece starts, and its height, slope and half its curvature there
    pieces: np.ndarray

    @classmethod
    def through(cls, x: np.ndarray, y: np.ndarray, slopes: np.ndarray | None = None) -> "Spline":
        """From ascending knots (K,). By default a slope is the harmonic mean of its two secants.

        That is under twice either of them, which keeps the slope between the knots positive.
        """
        secants = np.diff(y) / np.diff(x)
        if slopes is None:
            slopes = 2 / (1 / np.append(secants[0], secants) + 1 / np.append(secants, secants[-1]))
        halves = np.diff(x) / 2
        middle_slopes = 2 * secants - (slopes[:-1] + slopes[1:]) / 2
        middle_heights = y[:-1] + halves * (slopes[:-1] + middle_slopes) / 2
        first = [x[:-1], y[:-1], slopes[:-1], (middle_slopes - slopes[:-1]) / halves / 2]
        second = [x[:-1] + halves, middle_heights, middle_slopes]
        second.append((slopes[1:] - middle_slopes) / halves / 2)
        inner = np.stack([first, second], -1).reshape(4, -1)
        below, above = ([x[end], y[end], slopes[end], 0.0] for end in (0, -1))
        return cls(np.column_stack([below, inner, above]))

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its height and its slope."""
        start, height, slope, bend = self._piece(x, 0)
        run = x - start
        secant = slope.addcmul(bend, run)
        return height.addcmul(secant, run), secant.addcmul(bend, run)

    def inverse(self, y: Tensor) -> Tensor:
        """Where it has the heights ``y``."""
        start, height, slope, bend = self._piece(y, 1)
        rise = y - height
        return start + 2 * rise / (slope + (slope.square() + 4 * bend * rise).relu().sqrt())

    def _piece(self, value: Tensor, axis: int) -> tuple[Tensor, ...]:
        pieces = constant(self.pieces, value)
        index = torch.searchsorted(pieces[axis, 1:], value.detach().contiguous(), right=True)
        return pieces[:, index].unbind()
