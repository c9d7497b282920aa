"""Rows to train on, read a batch at a time from arrays or from a ``DataLoader``."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from .. import _checks as checks
from .._models.module import DensityModule
from .team import Team

Batch = tuple[Tensor, Tensor | None]  # rows and their contexts
CHUNK_CELLS = 2**19  # read at a time outside training steps
SAMPLE_CELLS, SAMPLE_ROWS = 2**24, 2**17  # the most that initialisation looks at


class Rows:
    """Some rows of the user's data, which is never copied whole.

    ``index`` lists them. It is None for a stream, which can only be read as it comes.
    """

    def __init__(self, name: str, module: DensityModule, data: Any, context: Any) -> None:
        self.name, self.module, self.data, self.context = name, module, data, context
        if isinstance(data, loading.DataLoader):
            if context is not None:
                raise ValueError(f"with a DataLoader as {name}, let it yield (rows, context) pairs")
            self.index = _loader_index(data)
        else:
            if (context is None) == bool(module.context_features):
                module._checked_context(context, False)
            for label, array in [(name, data)] + [("context", context)] * (context is not None):
                if not isinstance(array, Tensor | np.ndarray):
                    checks.array(label, array)
                width = len(module._layout) if label == name else module.context_features
                if array.shape[1:] != (width,) or len(array) != len(data):
                    rows = "rows" if label == name else len(data)
                    raise ValueError(
                        f"{label} must have shape ({rows}, {width}), found {tuple(array.shape)}"
                    )
            self.index = torch.arange(len(data))
        self.count = 0 if self.index is None else len(self.index)  # a stream is counted by survey
        self.has_missing = False

    def split(self, fraction: float) -> tuple[Self, Self]:
        """A random split into training and validation rows."""
        if self.index is None:
            raise ValueError(
                "a fraction cannot be held out of a DataLoader with an iterable dataset or a "
                "custom sampler; pass validation rows, another DataLoader, or validation=None"
            )
        if self.count < 2:
            raise ValueError(f"too few rows to fit: found {self.count}, expected at least 2")
        held = min(max(round(fraction * self.count), 1), self.count - 1)
        parts = copy.copy(self), copy.copy(self)
        shuffled = self.index[torch.randperm(self.count)]
        for part, index in zip(parts, (shuffled[held:], shuffled[:held]), strict=True):
            part.index, part.count = index.sort().values, len(index)
        return parts

    def survey(self) -> Batch:
        """Check and count every row. Return them all, or a uniform sample of very many."""
        limit = min(SAMPLE_ROWS, max(SAMPLE_CELLS // self.module._layout.inputs, 1024))
        kept: list[tuple[Tensor, ...]] = []
        generator, self.count, held = torch.Generator().manual_seed(0), 0, 0
        for raw in self._read(self._chunks()):
            x, context = self.module._checked_rows(self.name, *raw)
            self.has_missing |= bool(x.isnan().any())
            self.count, held = self.count + len(x), held + len(x)
            keys = torch.rand(len(x), generator=generator)
            kept.append((keys, x) if context is None else (keys, x, context))
            if held > 2 * limit:
                kept, held = [_lowest(kept, limit)], limit
        if not self.count:
            raise ValueError(f"too few rows to fit: {self.name} has none")
        _, x, *contexts = _lowest(kept, limit)
        return x, contexts[0] if contexts else None

    def batches(self, size: int | None, team: Team) -> Iterator[Batch]:
        """This rank's share of each shuffled batch or, with no ``size``, of each chunk."""
        rank, ranks = team.rank, team.size
        if self.index is None:
            parts = None
        elif size is None:
            parts = self._chunks()
        else:  # equal sizes, since Adam would take a full step on a last batch of one row
            steps = max(min(-(-self.count // size), self.count // ranks), 1)
            parts = self.index[team.shuffle(self.count)].tensor_split(steps)
        shares = (
            None if parts is None else [part[rank::ranks] for part in parts if len(part) > rank]
        )
        like = self.module._like
        for x, context in self._read(shares):
            yield (
                checks.array(self.name, x).detach().to(like),
                (None if context is None else checks.array("context", context).detach().to(like)),
            )

    def _chunks(self) -> Iterable[Tensor] | None:
        size = max(CHUNK_CELLS // self.module._layout.outputs, 32)
        return None if self.index is None else self.index.split(size) if len(self.index) else []

    def _read(self, parts: Iterable[Tensor] | None) -> Iterator[tuple[Any, Any]]:
        if not isinstance(self.data, loading.DataLoader):
            for part in parts or ():
                yield _gather(self.data, part), _gather(self.context, part)
            return
        loader = self.data
        if parts is not None:
            same = (
                "collate_fn",
                "num_workers",
                "worker_init_fn",
                "pin_memory",
                "multiprocessing_context",
            )
            options = {name: getattr(loader, name) for name in same}
            batches = [part.tolist() for part in parts]
            # Workers take their seeds from this, so that a loader leaves the shuffling as it is.
            generator = torch.Generator().set_state(torch.get_rng_state())
            loader = loading.DataLoader(
                loader.dataset, batch_sampler=batches, generator=generator, **options
            )
        for batch in loader:
            items = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
            if len(items) not in (1, 2):
                raise ValueError(
                    f"a DataLoader must yield rows or (rows, context), found {len(items)} items"
                )
            yield items[0], items[1] if len(items) == 2 else None


def _gather(array: Any, index: Tensor) -> Any:
    return None if array is None else array[index if isinstance(array, Tensor) else index.numpy()]


def _lowest(parts: list[tuple[Tensor, ...]], limit: int) -> tuple[Tensor, ...]:
    """Join the parts, and keep the rows with the lowest keys."""
    joined = tuple(torch.cat(pieces) for pieces in zip(*parts, strict=True))
    if len(joined[0]) <= limit:
        return joined
    chosen = joined[0].topk(limit, largest=False).indices
    return tuple(tensor[chosen] for tensor in joined)


def _loader_index(loader: Any) -> Tensor | None:
    """The rows that a loader visits, if it visits each once, so that ``fit`` can batch them."""
    if isinstance(loader.dataset, loading.IterableDataset) or loader.batch_size is None:
        return None
    sampler, size = loader.sampler, len(loader.dataset)
    if type(sampler) is loading.SubsetRandomSampler:
        return torch.as_tensor(sampler.indices)
    shuffled = (
        type(sampler) is loading.RandomSampler and not sampler.replacement and len(sampler) == size
    )
    whole = shuffled or type(sampler) in (loading.SequentialSampler, loading.DistributedSampler)
    return torch.arange(size) if whole else None
