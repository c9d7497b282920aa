"""Adam with penalties and a moving average.

In torch each of its terms is a pass over memory, which makes a fit of MNIST's size a quarter
longer. So a kernel takes the step in one pass wherever it can.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import widened
from . import runtime

BETAS = 0.9, 0.999  # as in Kingma and Ba (2015)
EPSILON = 1e-8
WEIGHT_WORK = 8  # multiply-adds that take about as long as one weight's step


class AdamState(NamedTuple):
    """Flat tensors of one length."""

    weight: Tensor
    average: Tensor
    mean: Tensor  # of the gradient
    square: Tensor
    sizes: Tensor | None  # the share of each step that an entry takes


class Rates(NamedTuple):
    """The coefficients of one step, with Adam's corrections for its start folded in."""

    lr: float
    epsilon: float
    l1: float
    l2: float
    mean: float  # how far each moving average goes towards its newest value
    square: float
    average: float


class Adam:
    """Descends on one parameter, with ``l1 |w| + l2 w**2 / 2`` added to the loss."""

    def __init__(
        self, parameter: Tensor, l1: float, l2: float, sizes: Tensor | None, beta2: float = BETAS[1]
    ) -> None:
        self.parameter = parameter
        self.l1 = l1
        self.l2 = l2
        self.beta2 = beta2
        self.steps = 0
        weight = parameter.detach()
        self.average = weight.clone(memory_format=torch.contiguous_format)
        self.mean = widened(weight.new_zeros(weight.numel()))  # half floats would underflow
        self.square = torch.zeros_like(self.mean)
        self.sizes = None if sizes is None else sizes.expand_as(weight).contiguous().view(-1)

    def step(self, lr: float, averaging: float) -> None:
        """Use up the gradient, and move the average this share of the way to the new weights."""
        weight = self.parameter.detach()
        gradient = self.parameter.grad
        if gradient is None:
            self.average.lerp_(weight, averaging)
            return
        self.parameter.grad = None
        self.steps += 1
        root = math.sqrt(1 - self.beta2**self.steps)
        rates = Rates(
            lr=lr * root / (1 - BETAS[0] ** self.steps),
            epsilon=EPSILON * root,
            l1=self.l1,
            l2=self.l2,
            mean=1 - BETAS[0],
            square=1 - self.beta2,
            average=averaging,
        )
        flat = weight.contiguous().view(-1)
        state = AdamState(flat, self.average.view(-1), self.mean, self.square, self.sizes)
        step = _in_one_pass if _suits_the_kernel(weight) else _in_torch
        step(state, gradient.to_dense().contiguous().view(-1), rates)
        if not weight.is_contiguous():
            weight.copy_(flat.view(weight.shape))


def _suits_the_kernel(weight: Tensor) -> bool:
    if weight.dtype not in (torch.float32, torch.float64) or runtime.is_transformed():
        return False
    return runtime.is_plain(weight) and runtime.kernels_work()


def _in_torch(state: AdamState, gradient: Tensor, rates: Rates) -> None:
    """For other devices and dtypes."""
    slope = (
        widened(gradient)
        .add(state.weight.sign(), alpha=rates.l1)
        .add_(state.weight, alpha=rates.l2)
    )
    state.mean.lerp_(slope, rates.mean)
    state.square.lerp_(slope.square_(), rates.square)
    move = state.mean if state.sizes is None else state.mean * state.sizes
    state.weight.addcdiv_(move, state.square.sqrt().add_(rates.epsilon), value=-rates.lr)
    state.average.lerp_(state.weight, rates.average)


def _in_one_pass(state: AdamState, gradient: Tensor, rates: Rates) -> None:
    from .kernels import adam, threads  # on first use, since they import Numba

    adam.step(threads.tasks_for(WEIGHT_WORK * gradient.numel(), math.inf), state, gradient, rates)
    torch.autograd.graph.increment_version(state.weight)
