"""The loss of each step, with dropout on the state, and Monte Carlo EM for holes."""

import math
from collections.abc import Callable

from torch import Tensor, nn

from .. import _checks as checks
from .._models.nade import NADEObjective
from .._models.objective import Batch, Defaults, Marginal
from .._models.series import Windows
from .._variables import Noise
from .filtering import filter_holes
from .network import Network, Stretch

DROPOUT = 0.3  # on the state, since a GRU can learn a few hundred sequences by heart
LR = 0.005  # about what a NADE with as many inputs as the state would get
PARTICLES = 16  # for a batch with holes, which then costs about as many forward passes


class SequenceObjective(NADEObjective):
    """A row, to ``fit``, is one step."""

    def __init__(
        self, module: nn.Module, prepare: Callable[[Windows], tuple[Network, Stretch]]
    ) -> None:
        super().__init__(module, lr=LR)
        self.prepare = prepare

    def defaults(self, rows: int) -> Defaults:
        return Defaults(
            # More than for independent rows, since the steps of a sequence are much alike.
            batch_size=min(max(round(4 * math.sqrt(rows)), 256), 2048),
            lr=self.lr,
            l1=(self.l1,),
            max_epochs=1000,  # since a short series gets one step an epoch
            max_steps=6000,  # which bounds a fit of a large set at some minutes
        )

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        """The loss (n,) of each scored step of the batch's ``Windows``."""
        network, steps = self.prepare(batch.context)
        if not checks.has_nan(steps.x):
            return _complete_losses(network, steps, batch.context.scored, noise)
        filtered = filter_holes(network, steps, PARTICLES, noise)
        steps = steps._replace(x=filtered.completed)
        losses = _complete_losses(network, steps, batch.context.scored, noise)
        # By Fisher's identity, the completed steps give the gradient of the known cells' loss.
        return losses - losses.detach() - filtered.log_evidence[batch.context.scored]

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        network, steps = self.prepare(batch.context)
        if checks.has_nan(steps.x):
            return -filter_holes(network, steps, PARTICLES, noise).log_evidence[
                batch.context.scored
            ]
        terms, _ = network.score(network.start(), steps)
        return -terms.sum(-1)[batch.context.scored]

    def penalised(self) -> list[nn.Parameter]:
        """Not the GRU's. Their gradients start so small that a penalty would erase them."""
        own = self.module.named_parameters(recurse=False)
        return [parameter for name, parameter in own if name.endswith("weight")]


def _complete_losses(network: Network, steps: Stretch, scored: Tensor, noise: Noise) -> Tensor:
    predictors, _ = network.read(network.start(), steps)
    predictors = predictors.select(scored)
    kept = noise.uniform(predictors.hidden) >= DROPOUT
    predictors = predictors._replace(hidden=predictors.hidden * kept / (1 - DROPOUT))
    return -network.joint(predictors).log_prob(steps.x[scored])
