"""Training a model's networks on its rows' marginal likelihood, through the loop of ``fit``.

By Fisher's identity, the gradient is that of the log joint under each row's posterior. Each row
keeps one particle from step to step, which removes the bias of having few (Markovian score
climbing; Naesseth, Lindsten and Blei, 2020).
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...._models.module import internals
from ...._models.nade import NADEModule
from ...._models.objective import Objective
from ...._tensors import precise
from ...._training.encoders import EncoderObjective
from ...._training.likelihood import weights_of
from ...._training.loop import Loss, Score, Weight, descend
from ...._training.robust import SOFTNESS, compressed, outlying_level
from ...._training.settings import Settings, candidates
from ...._variables import Noise
from ...guides.rows.newton import Gaussians
from ...guides.rows.particles import RowParticles
from ...handlers import seeded
from .modules import Trainable
from .settling import Settling

HELD_OUT = 0.15  # of the rows; more than in fit, since each one's score is an estimate
PARTICLES = 48
HELD_OUT_PARTICLES = 96
DRAWS = 4  # from each row's posterior, behind one gradient
REUSES = 5  # steps that share the particles, where every run has all the rows
LEAST_STEPS = 20  # in an epoch, so that validation takes a small share of the time
MOST_STEPS = 3000  # unless a few passes over the rows take more
LEAST_EPOCHS = 10


class GradientStep(NamedTuple):
    """The batch of one gradient."""

    particles: RowParticles
    white: Tensor  # (1, 1, C), the noise of the global latents


def train_networks(
    settling: Settling, trainable: Trainable, steps: int | None, progress: bool
) -> list[float]:
    """Leave the networks with their best weights on held-out rows. Returns each step's loss."""
    problem = MarginalLikelihood(settling, trainable, steps, progress)
    try:
        descend(problem, problem.settings)
    finally:
        settling.move_to(problem.gaussian())
    return problem.losses


class MarginalLikelihood:
    """The ``TrainingProblem`` of a Pyro model. The global latents follow as one more weight."""

    def __init__(
        self, settling: Settling, trainable: Trainable, steps: int | None, progress: bool
    ) -> None:
        model = settling.model
        self.settling = settling
        self.sampler = settling.sampler
        self.model = model
        self.losses: list[float] = []
        self.most_steps = steps or math.inf
        order = torch.randperm(model.size, device=model.like.device)
        self.held_out, self.train = order.tensor_split([int(HELD_OUT * model.size)])
        self.seed = Noise().next_seed()
        self.kept = model.like.new_full((model.size, len(model.variables)), math.nan)
        self.level = math.inf
        # Later weights are kept unless they score worse by more than the estimate's own error.
        is_exact = self.sampler.listed is not None or not len(self.held_out)
        self.slack = 0.0 if is_exact else 2 / math.sqrt(HELD_OUT_PARTICLES * len(self.held_out))

        batches = len(model.batches(self.train))
        self.reuses = REUSES if batches == 1 and model.sites else 1
        self.passes = math.ceil(LEAST_STEPS / (batches * self.reuses))
        self.rows_in_an_epoch = len(self.train) * self.passes * self.reuses
        self.objectives: list[Objective] = [internals(m).objective() for m in trainable.models]
        self.objectives += [EncoderObjective(layer) for layer in trainable.layers]
        own_settings = [self._settings(objective) for objective in self.objectives]
        self.weights = [
            weight._replace(parts=None)
            for objective, settings in zip(self.objectives, own_settings, strict=True)
            for weight in weights_of(objective, settings, len(self.train))
        ]
        self.under_noise = [
            (objective.module, settings.l1)
            for objective, settings in zip(self.objectives, own_settings, strict=True)
            if model.sites and isinstance(objective.module, NADEModule)
        ]
        # A step of 1 is about a deviation of what one row alone would say of the global latents.
        self.start = settling.gaussian
        self.shift = torch.zeros_like(self.start.mean, requires_grad=True)
        self.weights += [Weight(tensor) for tensor in (self.shift, *trainable.parameters)]

        in_an_epoch = batches * self.passes * self.reuses
        epochs = max(math.ceil(MOST_STEPS / in_an_epoch), LEAST_EPOCHS)
        patience_steps = max(o.defaults(len(self.train)).patience_steps for o in self.objectives)
        if batches == 1:  # all the rows give a gradient with little noise
            patience_steps //= 2
        self.settings = own_settings[0]._replace(
            lr=min(settings.lr for settings in own_settings),
            epochs=epochs if steps is None else math.ceil(steps / in_an_epoch),
            patience=max(math.ceil(patience_steps / in_an_epoch), 2),
            progress=progress,
        )

    def gaussian(self) -> Gaussians:
        """That of the global latents, where training has moved it."""
        shift = self.shift.detach() * math.sqrt(self.model.size)
        return self.start._replace(mean=self.start.at(shift[None])[0])

    def batches(self) -> Iterator[GradientStep]:
        for _ in range(self.passes):
            shuffled = self.train[torch.randperm(len(self.train), device=self.train.device)]
            for batch in self.model.batches(shuffled):
                if len(self.losses) >= self.most_steps:
                    return
                white = torch.randn_like(self.shift)[None]
                point = self._point(white).detach()
                particles = self.sampler.draw(point, batch, PARTICLES, self.kept[batch.rows])
                self.sampler.adapt(particles, point)
                self.kept[batch.rows] = particles.resampled(1)[0]
                for _ in range(int(min(self.reuses, self.most_steps - len(self.losses)))):
                    yield GradientStep(particles, white)

    def training_loss(self, step: GradientStep) -> Loss:
        particles = step.particles
        cells = particles.resampled(DRAWS if self.model.sites else 1)
        scores = self.model.score(self._point(step.white), particles.batch.rows, cells)
        served = particles.served
        log_joint = scores["rows"].mean(0)[served]
        losses = -log_joint
        if self.model.sites:  # the value of the marginal, with the gradient of the joint
            losses = log_joint.detach() - log_joint - particles.log_likelihood[served]
        if not self.losses and len(losses):
            self.level = outlying_level(losses.detach())

        rows = len(self.train)
        log_prior = sum(objective.log_prior(rows) for objective in self.objectives)
        log_prior += sum(l1 * _shift_discount(nade) for nade, l1 in self.under_noise)
        rest = scores["rest"][0]
        objective = compressed(losses, self.level, SOFTNESS).mean() - (rest + log_prior) / rows
        self.losses.append(float((losses.mean() * self.model.size - rest).detach()))
        return Loss(objective, float(losses.detach().sum()), len(losses), len(losses))

    def held_out_loss(self) -> Score | None:
        """With the same random numbers each time, so that they cancel between epochs."""
        if not len(self.held_out):
            return None
        point = self._point(torch.zeros_like(self.shift)[None])
        # Without a subsample, the proposals of these rows adapt in the training runs.
        are_stale = self.sampler.listed is None and self.model.batch_size < self.model.size
        parts: list[Tensor] = []
        for batch in self.model.batches(self.held_out):
            for _ in range(self.passes if are_stale else 0):
                self.sampler.adapt(self.sampler.draw(point, batch, PARTICLES), point)
            with seeded(self.seed + len(parts)):
                particles = self.sampler.draw(point, batch, HELD_OUT_PARTICLES)
            parts.append(-particles.log_likelihood[particles.served])
        losses = precise(torch.cat(parts).cpu())
        return Score(losses.mean()[None], compressed(losses, self.level, 1.0).mean()[None])

    def _point(self, white: Tensor) -> Tensor:
        return self.settling.points_at(white + self.shift * math.sqrt(self.model.size))[0]

    def _settings(self, objective: Objective) -> Settings:
        rows = len(self.train)
        return candidates({}, objective.defaults(rows), rows, validated=False)[0]


def _shift_discount(nade: NADEModule) -> Tensor | float:
    """What to take off the L1 norm, so that a shift of all a mixture's components counts once.

    Counted for each of them, a curve costs more than a wider spread, and under noise the data can
    hardly tell those apart.
    """
    discount: Tensor | float = 0.0
    outputs = [variable.outputs for variable in nade.variables]
    for weight in (nade.output_weight, nade.direct_weight):
        parts = [] if weight is None else zip(nade.variables, weight.split(outputs), strict=True)
        for locations in (own[variable.regressed] for variable, own in parts if variable.scaled):
            shift = locations.mean(0)
            pooled = shift.abs().sum() + (locations - shift).abs().sum()
            discount = discount + locations.abs().sum() - pooled
    return discount
