"""A table's column of many labels, most of them rare."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .._tensors import constant, entry, pick, widened
from .finite import Finite
from .noise import Uniforms
from .region import Region
from .units import Units
from .variable import Variable


@dataclass(frozen=True, repr=False)
class Pooled(Variable):
    """Unordered codes, of which the rare ones share an input and an output.

    Attributes:
        common: The number of codes, from 0 up, that have an input and an output of their own.
        counts: For each further code, how often it occurs. They divide their mass in that ratio.
    """

    common: int
    counts: tuple[float, ...]

    ordered = False
    one_hot = True

    @property
    def outputs(self) -> int:
        return self.common + 1

    @property
    def states(self) -> int:
        return self.common + len(self.counts)

    @property
    def bounds(self) -> tuple[float, float]:
        return 0, self.states - 1

    @functools.cached_property
    def log_shares(self) -> list[float]:
        """Each code's share of its own output."""
        total = sum(self.counts)
        return [0.0] * self.common + [math.log(count / total) for count in self.counts]

    def conditional(self, outputs: Tensor, units: Units) -> "PooledSoftmax":
        return PooledSoftmax(self, outputs)

    def encode(self, z: Tensor) -> Tensor:
        own = torch.arange(self.outputs, device=z.device)
        return (z.clamp(max=self.common).unsqueeze(-1) == own).to(z.dtype)

    def expects(self) -> str:
        return f"a code from 0 to {self.states - 1}"

    def start(self, z: Tensor) -> Tensor:
        counts = z.long().clamp(max=self.common).bincount(minlength=self.outputs) if len(z) else 0
        logits = (z.new_full((self.outputs,), 0.5) + counts).log()
        return logits - logits.mean()

    def __repr__(self) -> str:
        return f"Pooled(common={self.common}, rare={len(self.counts)})"


class PooledSoftmax(Finite):
    """A softmax whose last share is divided further. Scores and plain draws list no codes."""

    def __init__(self, variable: Pooled, logits: Tensor) -> None:
        self.common = variable.common
        self.logits = logits
        self.log_shares = constant(variable.log_shares, logits)

    @property
    def like(self) -> Tensor:
        return self.logits[..., 0]

    def log_probs(self) -> Tensor:
        own = torch.arange(len(self.log_shares), device=self.logits.device).clamp(max=self.common)
        return self.logits.log_softmax(-1)[..., own] + self.log_shares

    def log_prob(self, x: Tensor) -> Tensor:
        code = x.long().clamp(0, len(self.log_shares) - 1)
        log_prob = entry(self.logits.log_softmax(-1), code.clamp(max=self.common))
        return (log_prob + self.log_shares[code]).where(code == x, -math.inf)

    def draw(self, uniforms: Uniforms, region: Region | None = None) -> Tensor:
        if region is not None:
            return super().draw(uniforms, region)
        own = pick(self.logits, uniforms.choice)
        # What is left of the uniform, within the last share, picks the rare code.
        share = widened(self.logits).softmax(-1)[..., -1]
        total = widened(self.log_shares[self.common :]).exp().cumsum(0)
        rare = torch.bucketize(1 - (1 - uniforms.choice) / share, total[:-1], right=True)
        return (own + rare * (own == self.common)).to(self.logits.dtype)
