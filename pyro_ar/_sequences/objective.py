"""The loss of each step, with dropout on the state, and Monte Carlo EM for holes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .. import _checks as checks
from .._inference.particles.importance import ImportanceSampler
from .._models.nade import NADEObjective
from .._models.objective import Batch, Defaults, Marginal
from .._models.series import Series, SeriesObjective, Windows
from .._variables import Noise
from .filtering import Filtered, draw_paths
from .network import Network, Stretch
from .smoothing import Holed

DROPOUT = 0.3  # on the state, since a GRU can learn a few hundred sequences by heart
LR = 0.005  # about what a NADE with as many inputs as the state would get
FEW_STEPS = 3000  # below which the state is penalised further
PARTICLES = 16  # for the holes of a window, which then costs about as many forward passes
# With holes, an epoch's held-out loss takes a filter. So few steps are passed over repeatedly.
PASSES_WITH_HOLES = 4
BATCHES_WITH_HOLES = (32, 75)  # the least and the most that those passes are to make


class SequenceObjective(NADEObjective, SeriesObjective):
    """A row, to ``fit``, is one step."""

    def __init__(
        self,
        module: nn.Module,
        prepare: Callable[[Windows], tuple[Network, Stretch]],
        start: Callable[[Series, Tensor], None],
    ) -> None:
        super().__init__(module, lr=LR)
        self.prepare = prepare
        self.start = start

    def initialize(self, series: Series, training: Tensor) -> None:
        self.start(series, training)

    def defaults(self, rows: int) -> Defaults:
        # More than for independent rows, since the steps of a sequence are much alike.
        batch_size = min(max(round(4 * math.sqrt(rows)), 256), 2048, rows)
        least, most = (batches * batch_size for batches in BATCHES_WITH_HOLES)
        with_holes = min(max(PASSES_WITH_HOLES * rows, least), most)
        return Defaults(
            batch_size=batch_size,
            lr=self.lr,
            l1=(self.l1,),
            max_epochs=1000,  # since a short series gets one step an epoch
            max_steps=6000,  # which bounds a fit of a large set at some minutes
            least_rows_in_an_epoch=with_holes if self.has_holes else 1,
        )

    @torch.no_grad()
    def completed(self, windows: Windows, noise: Noise) -> Windows:
        network, steps = self.prepare(windows)
        filtered = _filter(network, steps, noise, record=True)
        x = draw_paths(network, steps, filtered, 1, noise).x[:, 0]
        return windows._replace(x=x, known_losses=-filtered.log_evidence.to(x.dtype))

    def losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        """The loss (n,) of each scored step of ``Windows`` that are complete, or completed."""
        windows = batch.context
        network, steps = self.prepare(windows)
        predictors, _ = network.read(network.start(), steps)
        predictors = predictors.select(windows.scored)
        kept = noise.uniform(predictors.hidden) >= DROPOUT
        predictors = predictors._replace(hidden=predictors.hidden * kept / (1 - DROPOUT))
        losses = -network.joint(predictors).log_prob(steps.x[windows.scored])
        if windows.known_losses is None:
            return losses
        # By Fisher's identity, the completed steps give the gradient of the known cells' loss.
        return losses - losses.detach() + windows.known_losses[windows.scored]

    def held_out_losses(self, batch: Batch, marginal: Marginal, noise: Noise) -> Tensor:
        network, steps = self.prepare(batch.context)
        if checks.has_nan(steps.x):
            terms = _filter(network, steps, noise, record=False).log_evidence.to(steps.x.dtype)
        else:
            terms = network.score(network.start(), steps)[0].sum(-1)
        return -terms[batch.context.scored]

    def log_prior(self, rows: float) -> Tensor | float:
        """A further L1 penalty on the weights that read the GRU's state, if the steps are few.

        A GRU learns a short series by heart, and a few dozen held-out steps cannot tell.
        """
        if rows >= FEW_STEPS:
            return 0.0
        module = self.module
        readers = module.context_hidden_weight, module.context_output_weight
        hidden = len(module.hidden_bias)
        size = sum(own[:hidden].abs().sum() for own in readers if own is not None)
        return -(FEW_STEPS / rows - 1) * size

    def penalised(self) -> list[nn.Parameter]:
        """Not the GRU's. Their gradients start so small that a penalty would erase them."""
        own = self.module.named_parameters(recurse=False)
        return [parameter for name, parameter in own if name.endswith("weight")]


def _filter(network: Network, steps: Stretch, noise: Noise, *, record: bool) -> Filtered:
    """Among many windows some step is always hard, and tempering it would take most of a fit."""
    holed = Holed.of(network, network.start().as_particles(), steps, steps.x.shape[:1])
    return holed.filter(PARTICLES, noise, ImportanceSampler, record=record)
