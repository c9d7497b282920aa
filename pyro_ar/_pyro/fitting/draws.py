"""What any way of training a guide hands over: weighted draws, and a way to get more."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..batching import Tensors

DRAWS = 4000  # by which a guide is judged: Pareto's k then errs by about 0.1


class Draws(NamedTuple):
    """S independent draws from a guide."""

    values: Tensors  # (S, *shape) for each of the model's sites that it draws, over whole plates
    log_weights: Tensor | None  # (S,), log p(x, z) - log q(z) on all the data: float64, on the CPU


class Particles(NamedTuple):
    """Draws from the posterior itself, by Markov chains."""

    values: Tensors  # (N, *shape)
    unmixed: list[str]  # the sites in which the chains still remember where they were


class Trained(NamedTuple):
    """A trained guide."""

    losses: list[float]
    draws: Draws  # by which to judge it
    draw: Callable[[int], Draws]  # so many more
    converged: bool = True  # False if the loss was still falling, and that may matter
    is_nade: bool = False  # whether it is an AutoNADE, which is then no advice
    particles: Particles | None = None
    # Adds the latents in a plate of rows to so many draws, if those have the global ones alone.
    complete: Callable[[Tensors, int], Tensors] | None = None
    doubt: str | None = None  # about some of those rows
