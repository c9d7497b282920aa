"""A robust loss: beyond some level a row is an outlier, and counts by the log of its excess.

A typo can cost millions of nats. It would swamp every gradient, and decide when to stop.
"""

import math
from typing import NamedTuple

from torch import Tensor

from .._evidence import Cells

OUTLYING = 30  # nats beyond a usual loss, or nearly 8 deviations of a Gaussian
SOFTNESS = 30  # in training, so that a real tail still pulls hard enough to be learned


class RobustLoss(NamedTuple):
    level: float  # for a row in standard units
    log_scales: Tensor  # (D,)

    @classmethod
    def above(cls, losses: Tensor, cells: Cells, log_scales: Tensor) -> "RobustLoss | None":
        """From the losses (n,) of some rows under the model as it starts."""
        level = outlying_level(losses - _jacobian(cells, log_scales))
        return cls(level, log_scales) if math.isfinite(level) else None

    def compress(self, losses: Tensor, cells: Cells, softness: float) -> Tensor:
        return compressed(losses, self.level + _jacobian(cells, self.log_scales), softness)


def outlying_level(losses: Tensor) -> float:
    """The loss beyond which a row is an outlier among these (n,)."""
    ordered = losses.nan_to_num(math.inf).sort().values
    low = float(ordered[len(ordered) // 10])
    middle = float(ordered[len(ordered) // 2])
    return middle + 5 * (middle - low) + OUTLYING


def compressed(losses: Tensor, level: Tensor | float, softness: float) -> Tensor:
    """The losses, with an excess e over the level counted as ``softness log1p(e / softness)``."""
    excess = (losses - level).relu()
    return (level + softness * (excess / softness).log1p()).where(losses > level, losses)


def _jacobian(cells: Cells, log_scales: Tensor) -> Tensor:
    """What the units of the known cells add to each row's loss."""
    counted = log_scales if cells.weights is None else log_scales * cells.weights
    return counted.where(~cells.known.isnan(), 0).sum(-1)
