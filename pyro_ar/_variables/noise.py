"""Where randomness comes from."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from .._tensors import choose


class Uniforms(NamedTuple):
    """All the randomness of one draw for each of some cells (...), as numbers in [0, 1)."""

    choice: Tensor  # picks a category or a component
    place: Tensor  # picks a value within that component

    def at(self, cells: int | slice) -> "Uniforms":
        """Index the last dimension."""
        return Uniforms(self.choice[..., cells], self.place[..., cells])


class Noise:
    """A private generator or, without a seed, torch's global stream.

    Solvers lay their work out as (copies, rows, ...). ``shared`` noise is the same for every row,
    so that a row's answer does not depend on the rows around it.
    """

    def __init__(self, seed: int | None = None, *, shared: bool = False) -> None:
        self.seed = seed
        self.shared = shared
        self.generator = None if seed is None else torch.Generator("cpu").manual_seed(seed)

    @classmethod
    def private(cls) -> Self:
        """A generator of its own, with one seed from the global stream."""
        return cls(cls().next_seed())

    def next_seed(self) -> int:
        """Draw a seed for another generator."""
        return int(torch.randint(2**31, (), generator=self.generator, device="cpu"))

    def branch(self, step: int) -> "Noise":
        """The noise of one step. If shared, it is the same whichever steps other rows needed."""
        if not self.shared:
            return self
        return Noise(hash((self.seed, step)) % 2**32, shared=True)

    def uniform(self, like: Tensor) -> Tensor:
        """A number in [0, 1) for each entry of ``like``, in at least float32."""
        dtype = torch.promote_types(like.dtype, torch.float32)
        if self.generator is None:
            return torch.rand_like(like, dtype=dtype)
        shape = (len(like), 1, *like.shape[2:]) if self.shared else like.shape
        if not like.is_cpu:
            states = _states(self.next_seed(), shape, like.device)
            return _split_mix(states, dtype).expand(like.shape)
        return torch.rand(shape, generator=self.generator, dtype=dtype, device="cpu").expand(
            like.shape
        )

    def uniforms(self, like: Tensor) -> Uniforms:
        """The two numbers that a draw of each entry of ``like`` takes."""
        return Uniforms(self.uniform(like), self.uniform(like))

    def systematic(self, weight: Tensor, count: int | None = None) -> Tensor:
        """The parents (count, R), by default P, that systematic resampling picks by (P, R)."""
        steps = torch.arange(count or len(weight), device=weight.device)[:, None]
        return choose(weight, (steps + self.uniform(weight[:1])) / len(steps))

    def permutation(self, count: int) -> Tensor:
        """A shuffled ``arange(count)`` on the CPU."""
        return torch.randperm(count, generator=self.generator, device="cpu")


class EvenNoise(Noise):
    """Shared noise for averages: each cell's n copies get one number from each n-th of [0, 1)."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed, shared=True)

    def branch(self, step: int) -> "EvenNoise":
        return EvenNoise(hash((self.seed, step)) % 2**32)

    def uniform(self, like: Tensor) -> Tensor:
        first_row = like[:, :1]
        strata = super().uniform(first_row).argsort(0)
        within = super().uniform(first_row)
        even = (strata + within) / len(like)
        return even.clamp(max=1 - torch.finfo(even.dtype).eps / 2).expand(like.shape)


class RowNoise(Noise):
    """Noise in which each row has numbers of its own, which follow from its key (N,) alone."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__(0, shared=True)
        self.keys = keys

    def branch(self, step: int) -> "RowNoise":
        return RowNoise(self.keys + step + 1)

    def uniform(self, like: Tensor) -> Tensor:
        shape = len(like), 1, *like.shape[2:]
        keys = self.keys.reshape(-1, *[1] * (like.dim() - 2))
        states = _states(self.next_seed(), shape, like.device) + keys
        return _split_mix(states, torch.promote_types(like.dtype, torch.float32))


def _states(seed: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Successive states of SplitMix64."""
    steps = torch.arange(math.prod(shape), device=device).reshape(shape)
    return (steps + (seed << 32) + 1) * -0x61C8864680B583EB


def _split_mix(state: Tensor, dtype: torch.dtype) -> Tensor:
    """Uniforms by SplitMix64 (Steele, Lea and Flood, 2014), since not every device has generators.

    Integers wrap around, and a mask makes each shift an unsigned one.
    """
    for shift, factor in [(30, -0x40A7B892E31B1A47), (27, -0x6B2FB644ECCEEE15), (31, 1)]:
        state = (state ^ (state >> shift & 2 ** (64 - shift) - 1)) * factor
    bits = 53 if dtype == torch.float64 else 24
    return (state >> 64 - bits & 2**bits - 1).to(dtype) / 2**bits
