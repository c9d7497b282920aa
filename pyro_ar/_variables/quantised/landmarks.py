"""A column's spikes and modes, which stay where they are while a row's prediction moves.

Each has a logit of its own. A network would have to learn, for every one, that it is unlikely in
rows whose numbers point elsewhere. So the logits are tilted by what the linear prediction says.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._tensors import constant
from ..mixture import Components
from ..units import Units
from .description import Description
from .tapered import LOGISTIC_DEVIATION

FREEDOM = 7  # of the Student's t that stands for a prediction, so that a network can overrule it
BLURRING = 8  # the power of its width by which a mode that is too wide loses weight


class Landmarks(NamedTuple):
    """The T spikes and modes of C columns."""

    places: np.ndarray  # (T,), of their logits among those (J, C) of the columns, counted flat
    numbers: np.ndarray  # (4, T): the value and the width of each, and its column's ``marginal``

    @classmethod
    def of(cls, variables: Sequence[Description], first_mode: int) -> "Landmarks":
        """Each column's logits begin with its spikes, and have its modes from ``first_mode`` on."""
        places, numbers = [], []
        for column, v in enumerate(variables):
            spikes = enumerate((spike, 0.0) for spike in v.spikes)
            modes = enumerate((mode[:2] for mode in v.modes), first_mode)
            for logit, landmark in [*spikes, *modes] if v.marginal else ():
                places.append(logit * len(variables) + column)
                numbers.append((*landmark, *v.marginal))
        return cls(np.array(places, int), np.array(numbers).reshape(-1, 4).T)

    def tilts(self, loc: Tensor, scale: Tensor) -> Tensor:
        """The log (T, ...) of how much likelier each is under a prediction (T or 1, ...).

        A mode that is wider than the prediction would only blur it, and so loses its weight.
        """
        numbers = constant(self.numbers, loc)[..., *[None] * (loc.dim() - 1)]
        value, width, centre, deviation = numbers
        blurred = scale.hypot(width)
        log_ratio = _log_density(value, loc, blurred) - _log_density(value, centre, deviation)
        return log_ratio + BLURRING * (scale / blurred).log()


def as_components(
    log_weights: Tensor, means: Tensor, deviations: Tensor, units: Units
) -> Components:
    """Some modes (R, ...), as logistics in network units."""
    scales = deviations / LOGISTIC_DEVIATION / units.stretch(means)
    return Components(log_weights, units.standardize(means), scales)


def _log_density(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return -(FREEDOM + 1) / 2 * (((x - loc) / scale).square() / FREEDOM).log1p() - scale.log()
