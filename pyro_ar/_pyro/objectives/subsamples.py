"""Fixing the subsamples of plates, and weighted batches that add up to all of their rows."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor


class PlateSize(NamedTuple):
    name: str
    size: int
    subsample_size: int | None


class FixedSubsamples(Messenger):
    """Gives a plate the same subsample whenever it is entered: the ``given`` one, or a new one."""

    def __init__(self, given: Mapping[PlateSize, Tensor] | None = None) -> None:
        super().__init__()
        self.indices = dict(given or {})

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg) and msg["value"] is None:
            plate = PlateSize(msg["name"], msg["fn"].size, msg["fn"].subsample_size)
            if plate not in self.indices:
                self.indices[plate] = msg["fn"].sample()
            msg["value"] = self.indices[plate]


class WeightedSubsample(NamedTuple):
    """One subsample of each plate."""

    indices: Mapping[PlateSize, Tensor]
    weight: float


def covering(seen: Mapping[PlateSize, Tensor], limit: float = math.inf) -> list[WeightedSubsample]:
    """Subsamples whose log joints, in a weighted sum, give that of all the data.

    Args:
        seen: The subsamples of one run.
        limit: If it would take more than so many, they are random ones of equal weight.
    """
    plates = {plate: rows.device for plate, rows in seen.items() if len(rows) < plate.size}
    if covering_size(seen) > limit:
        return [
            WeightedSubsample(
                {p: _shuffled(p, d)[: len(seen[p])] for p, d in plates.items()}, 1 / limit
            )
            for _ in range(int(limit))
        ]
    batches = [_batches(_shuffled(p, device), len(seen[p])) for p, device in plates.items()]
    return [
        WeightedSubsample(
            {plate: rows for plate, (rows, _) in zip(plates, chosen, strict=True)},
            math.prod(weight for _, weight in chosen),
        )
        for chosen in itertools.product(*batches)
    ]


def covering_size(seen: Mapping[PlateSize, Tensor]) -> int:
    """How many subsamples it takes to cover all the data."""
    splits = [divmod(plate.size, len(rows)) for plate, rows in seen.items() if len(rows)]
    return math.prod(whole + 2 * bool(rest) for whole, rest in splits)


def _shuffled(plate: PlateSize, device: torch.device) -> Tensor:
    return torch.randperm(plate.size, device="cpu").to(device)


def _batches(rows: Tensor, size: int) -> list[tuple[Tensor, float]]:
    """A plate insists on its size, so copies of one row pad the last batch, and are taken off."""
    padding = -len(rows) % size
    padded = torch.cat([rows, rows[:1].repeat(padding)])
    batches = [(batch, size / len(rows)) for batch in padded.split(size)]
    return [*batches, (rows[:1].repeat(size), -padding / len(rows))] if padding else batches
