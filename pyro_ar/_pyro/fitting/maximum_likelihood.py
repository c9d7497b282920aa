"""Fits a guide's row to particles by maximum likelihood, which keeps every mode that they have."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..._models.nade import NADEModule
from ..._training.loop import Loss, Score, Weight, descend
from ..._training.settings import Settings
from ..._variables import Noise
from ..guides.row import FULL_RATE_COLUMNS, RowModule
from .particles import MANY_COLUMNS

BATCH_SIZE = 256  # a small network's step is mostly overhead
RATE = 0.03  # separate modes need sharp gates, and so large weights
L1 = 0.3
PATIENCE_STEPS = 300
MAX_STEPS = 6000
WIDE_STEPS = 2000  # the most for a row of many columns, where each step is dear and gains little
BETA2 = 0.99


def maximize_likelihood(
    row: RowModule, training: Tensor, held_out: Tensor, output_share: float, progress: bool
) -> None:
    """Start afresh, and learn from rows (N, D) for as long as that serves the ``held_out`` ones.

    The hidden units' weights into the outputs take ``output_share`` of a step. Their steps add up,
    and whole ones can merge two narrow modes into one wide component for good.
    """
    problem = _ParticleLikelihood(row, training, held_out, output_share)
    batches = math.ceil(len(training) / BATCH_SIZE)
    settings = Settings(
        epochs=math.ceil((WIDE_STEPS if training.shape[1] > MANY_COLUMNS else MAX_STEPS) / batches),
        batch_size=BATCH_SIZE,
        repeats=1,
        lr=RATE,
        beta2=BETA2,
        weight_decay=0.0,
        l1=L1,
        patience=math.ceil(PATIENCE_STEPS / batches),
        progress=progress,
    )
    descend(problem, settings)
    row.adopt(problem.module)


class _ParticleLikelihood:
    """The loop's ``TrainingProblem``. Unlike data, particles have no holes and no outliers."""

    slack = 0.0

    def __init__(
        self, row: RowModule, training: Tensor, held_out: Tensor, output_share: float
    ) -> None:
        self.module = row.new_module(training)
        self.training = training
        self.held_out = held_out
        self.rows_in_an_epoch = len(training)
        self.noise = Noise.private()
        self.weights = _weights(self.module, L1 / len(training), output_share)

    def batches(self) -> Iterator[Tensor]:
        order = self.noise.permutation(len(self.training)).to(self.training.device)
        return iter(self.training[order].split(BATCH_SIZE))

    def training_loss(self, batch: Tensor) -> Loss:
        loss = -self.module().log_prob(batch).mean()
        return Loss(loss, loss.item() * len(batch), len(batch), len(batch))

    def held_out_loss(self) -> Score:
        loss = -self.module().log_prob(self.held_out).cpu().double().mean(0, keepdim=True)
        return Score(loss, loss)


def _weights(module: NADEModule, l1: float, output_share: float) -> list[Weight]:
    """With shorter steps where there are many columns, and for a narrow component's location."""
    by_column = min(1.0, FULL_RATE_COLUMNS / len(module.variables))
    biases = module.output_bias.detach().split([own.outputs for own in module.variables])
    pairs = zip(module.variables, biases, strict=True)
    by_output = torch.cat([variable.step_sizes(bias) for variable, bias in pairs])
    weights = [
        Weight(module.input_weight, l1, step_sizes=by_output.new_tensor(by_column**0.5)),
        Weight(module.hidden_bias),
        Weight(module.output_weight, l1, step_sizes=output_share * by_output[:, None]),
        Weight(module.output_bias, step_sizes=by_output),
    ]
    if module.direct_weight is not None:  # they are as many as the columns squared
        weights.append(
            Weight(module.direct_weight, l1, step_sizes=by_column**2 * by_output[:, None])
        )
    return weights
