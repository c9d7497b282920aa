"""Stochastic gradient descent on Pyro's parameters, whatever their units, until it has converged.

Adam moves every number about equally far in a step. Here a step is relative to the distance that
the number has come (Ivgi, Hinder and Carmon, 2023), so that it can travel any way, and shrinks
while successive gradients disagree (Almeida et al., 1998), so that it can settle anywhere.
"""

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._training.loop import assign, snapshot
from ..handlers import Program

MOMENTUM = 0.9
# Of the squared gradient. In the warm-up it must forget a start's huge gradients within tens of
# steps. Later it must remember the rare large ones that keep a guide wide.
WARM_MEMORY = 0.9
MEMORY = 0.99
GAIN_RATE = 0.2  # the change in a step's logarithm, if two gradients agree or disagree in full
RESOLUTION = 1e-3  # of a starting value: its least unit, or float32 would round the steps away
COOLING_SHARE = 0.2  # of the steps, at the end, over which the rate falls
FINAL_RATE = 0.03  # as a share of the first
TOLERANCE = 0.02  # nats by which the loss may still fall
KEEPING_STEPS = 50  # between looks at whether the parameters are the best so far


class Schedule(NamedTuple):
    """How long and how fast to descend."""

    rate: float
    steps: int
    warm_up: int = 0  # the first steps
    most_steps: int = 0  # up to which it goes on while the loss falls


class Descent(NamedTuple):
    losses: list[float]
    converged: bool


def minimize(
    loss_and_grads: Callable[[int], float],
    parameters: Callable[[poutine.Trace], list[Tensor]],
    schedule: Schedule,
    bar: tqdm,
) -> Descent:
    """Descend. An error or Ctrl-C leaves the best parameters so far, which may be the first.

    Args:
        loss_and_grads: Given a step's number, it adds the gradient and returns the loss.
        parameters: Given the parameters that a step read, the tensors to move.
        schedule: The rate and the steps.
        bar: Shows the progress.
    """
    cooling = int(COOLING_SHARE * schedule.steps)
    bar.total = end = schedule.steps
    optimizers: dict[Tensor, _Adam] = {}
    losses: list[float] = []
    converged = True
    with Rollback() as rollback:
        while (step := len(losses)) < end:
            if step == end - cooling:
                converged = not _is_falling(losses)
                if not converged and end + step // 4 <= schedule.most_steps:
                    bar.total = end = end + step // 4
            with poutine.trace(param_only=True) as read:
                losses.append(loss_and_grads(step))
            rate = schedule.rate * FINAL_RATE ** max(0, 1 - (end - step) / max(cooling, 1))
            for parameter in parameters(read.trace):
                if parameter not in optimizers:
                    rollback.add(parameter)
                    optimizers[parameter] = _Adam(parameter)
                optimizers[parameter].step(rate, WARM_MEMORY if step < schedule.warm_up else MEMORY)
            if step == 0:
                best = losses[0]
            elif step % KEEPING_STEPS == 0 and (mean := _mean(losses[-KEEPING_STEPS:])) < best:
                best = mean
                rollback.keep()
            bar.update()
    return Descent(losses, converged)


def _mean(losses: list[float]) -> float:
    return sum(losses) / len(losses)


def _is_falling(losses: list[float]) -> bool:
    """Whether the last eighth of the losses is clearly below the eighth before it."""
    count = len(losses) // 8
    last = [loss for loss in losses[-count:] if math.isfinite(loss)]
    before = [loss for loss in losses[-2 * count : -count] if math.isfinite(loss)]
    if min(count, len(last), len(before)) < 2:
        return False
    error = math.sqrt(sum(statistics.variance(part) / len(part) for part in (before, last)))
    return _mean(before) - _mean(last) > TOLERANCE + 3 * error


class _Adam:
    """The state of one parameter. Gradients are not clipped, as the large ones carry the news."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.start = parameter.detach().clone()
        self.least_unit = (RESOLUTION * self.start.abs()).clamp(min=1)
        self.mean = torch.zeros_like(self.start)  # of the gradients
        self.square = torch.zeros_like(self.start)
        self.log_gain = torch.zeros_like(self.start)
        self.count = 0

    @torch.no_grad()
    def step(self, rate: float, memory: float) -> None:
        """Use the parameter's gradient up."""
        if self.parameter.grad is None:
            return
        limits = torch.finfo(self.start.dtype)
        largest = limits.max**0.5 / 2
        gradient = self.parameter.grad.nan_to_num(0).clamp_(-largest, largest)
        self.parameter.grad = None
        self.count += 1
        self.square.lerp_(gradient.square(), max(1 - memory, 1 / self.count))
        square = self.square + limits.tiny
        self.log_gain.addcdiv_(gradient * self.mean, square, value=GAIN_RATE).clamp_(max=0)
        self.mean.lerp_(gradient, max(1 - MOMENTUM, 1 / self.count))
        unit = (self.parameter - self.start).abs_().clamp_(min=self.least_unit)
        self.parameter.addcdiv_(self.mean * unit * self.log_gain.exp(), square.sqrt(), value=-rate)


class Rollback:
    """Values of some parameters, to which an error or Ctrl-C inside the context returns them."""

    def __init__(self, parameters: Iterable[Tensor] = ()) -> None:
        self.parameters = list(parameters)
        self.kept = snapshot(self.parameters)

    def add(self, parameter: Tensor) -> None:
        self.kept += snapshot([parameter])
        self.parameters.append(parameter)

    def keep(self) -> None:
        """Take the present values: all of them or, if interrupted, none."""
        self.kept = snapshot(self.parameters)

    def restore(self) -> None:
        assign(self.parameters, self.kept[: len(self.parameters)])
        for parameter in self.parameters:
            parameter.grad = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if kind is not None:
            self.restore()


def parameters_in(trace: poutine.Trace, *programs: Program) -> list[Tensor]:
    """The trainable tensors that a run read from Pyro's store, or that stand in for the store."""
    values: list[Any] = [site["value"] for site in trace.nodes.values() if site["type"] == "param"]
    found = [
        value.unconstrained() if hasattr(value, "unconstrained") else value for value in values
    ]
    if pyro.settings.get("module_local_params"):
        found += nn.ModuleList([own for own in programs if isinstance(own, nn.Module)]).parameters()
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]
