"""How rows lie in memory inside the separate networks, whose layers are too narrow for torch."""

import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...._scan.product import gathered_product
from ...._tensors import mapped

Record = TypeVar("Record", bound=tuple[Any, ...])


def rows_of(record: Record, rows: slice) -> Record:
    """Some rows of named tuples whose tensors all end in them."""
    return mapped(lambda tensor: tensor[..., rows], record)


class RowAxis(NamedTuple):
    """A batch of rows as one last axis N, along which every operation is long.

    If a weight matrix has a batch of its own, the batch stays in front and N is 1.
    """

    batch: torch.Size
    flat: bool

    def last(self, x: Tensor, dims: int) -> Tensor:
        """From the batch and so many further dimensions, to those and N."""
        if not self.flat or x.dim() == dims:
            return x.unsqueeze(-1)
        event = x.shape[-dims:]
        return x.expand(*self.batch, *event).reshape(math.prod(self.batch), *event).movedim(0, -1)

    def first(self, x: Tensor) -> Tensor:
        """The reverse of ``last``."""
        if not self.flat:
            return x.squeeze(-1)
        event = x.shape[:-1]
        return x.expand(*event, math.prod(self.batch)).movedim(-1, 0).reshape(*self.batch, *event)

    def gathered_affine(
        self, x: Tensor, sources: np.ndarray, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        """``gathered_product``, plus any bias (..., M, B, O), in the dtype of ``x``."""
        weight = weight.to(x.dtype)
        bias = None if bias is None else bias.to(x.dtype)
        if bias is None or bias.dim() == 3 or not self.flat:
            return gathered_product(weight, x, sources, bias)
        return gathered_product(weight, x, sources) + self.last(bias, 3)  # it differs by row

    def affine(
        self,
        units: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        networks: np.ndarray | None = None,
    ) -> Tensor:
        """Map each network's units (M, B, H, N) by its own weight, or by those of some blocks."""
        sources = np.arange(int(units.shape[-3]) * int(units.shape[-2])).reshape(
            -1, int(units.shape[-2])
        )
        sources = sources if networks is None else sources[networks]
        return self.gathered_affine(units.flatten(-3, -2), sources, weight, bias)


class ToMembers(NamedTuple):
    """Rows (...) that are dealt out to M members, each of which has room for n."""

    rows: Tensor  # (M, n), counted flat
    places: Tensor  # (...), among those

    @classmethod
    def of(cls, member: Tensor, count: int) -> "ToMembers":
        """From the member (...) that each row has picked."""
        flat = member.reshape(1, -1)
        so_far = (flat == torch.arange(count, device=flat.device)[:, None]).cumsum(-1)
        room = int(so_far.max()) if flat.numel() else 0
        places = (flat * room + so_far.gather(0, flat) - 1)[0]
        rows = places.new_zeros(count * room)
        rows[places] = torch.arange(len(places), device=flat.device)
        return cls(rows.view(count, room), places.view(member.shape))

    def spread(self, x: Tensor) -> Tensor:
        """From (..., F) to (n, M, F)."""
        x = (
            x.expand(*self.places.shape, -1)
            .movedim(-1, 0)
            .reshape(x.shape[-1], self.places.numel())
        )
        rows = self.rows.unsqueeze(1).expand(-1, len(x), -1)
        return x.expand(len(rows), -1, -1).gather(-1, rows).movedim(-1, 0)

    def gathered(self, x: Tensor) -> Tensor:
        """From (n, M, O) to (..., O)."""
        x = x.permute(2, 1, 0).flatten(1)
        picked = x.gather(1, self.places.reshape(1, -1).expand(len(x), -1))
        return picked.view(len(x), *self.places.shape).movedim(0, -1)
