"""Reading a user's data a batch at a time, from arrays or from a ``DataLoader``."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from .. import _checks as checks
from .._evidence import Evidence
from .._variables import Noise
from .learner import Learner

LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "worker_init_fn",
    "pin_memory",
    "multiprocessing_context",
)


class Raw(NamedTuple):
    """Some rows and their contexts, as the user holds them."""

    data: Any
    context: Any


class Source(ABC):
    """Data that is never copied whole."""

    index: Tensor | None  # the rows to visit; None for a stream, which is read as it comes
    length: int  # of what ``index`` points into

    @abstractmethod
    def read(self, parts: Sequence[Tensor] | None) -> Iterator[Raw]:
        """A batch for each part of the index or, from a stream, whatever comes."""


class Arrays(Source):
    def __init__(self, name: str, learner: Learner, data: Any, context: Any) -> None:
        learner.require_context(context)
        if not isinstance(data, Tensor | np.ndarray | Evidence):
            checks.array(name, data)
        _require_shape(name, data, None, [len(learner.schema)])
        if context is not None:
            if not isinstance(context, Tensor | np.ndarray):
                checks.array("context", context)
            _require_shape("context", context, len(data), learner.context_shape or ())
        self.whole = Raw(data, context)
        self.length = len(data)
        self.index = torch.arange(len(data), device="cpu")

    def read(self, parts: Sequence[Tensor] | None) -> Iterator[Raw]:
        for part in parts or ():
            yield Raw(_gather(self.whole.data, part), _gather(self.whole.context, part))


class Loader(Source):
    def __init__(self, name: str, loader: Any, context: Any, noise: Noise) -> None:
        if context is not None:
            raise ValueError(f"with a DataLoader as {name}, let it yield (rows, context) pairs")
        self.loader = loader
        self.noise = noise  # for the seeds of its workers
        self.index = _visited(loader)
        self.length = 0 if self.index is None else len(loader.dataset)

    def read(self, parts: Sequence[Tensor] | None) -> Iterator[Raw]:
        loader = self.loader
        if parts is not None:
            loader = loading.DataLoader(
                loader.dataset,
                batch_sampler=[part.tolist() for part in parts],
                generator=self.noise.generator,
                **{name: getattr(loader, name) for name in LOADER_OPTIONS},
            )
        for batch in loader:
            items = tuple(batch) if isinstance(batch, list | tuple) else (batch,)
            if len(items) not in (1, 2):
                raise ValueError(
                    f"a DataLoader must yield rows or (rows, context), found {len(items)} items"
                )
            yield Raw(items[0], items[1] if len(items) == 2 else None)


def source_of(name: str, learner: Learner, data: Any, context: Any, noise: Noise) -> Source:
    if isinstance(data, loading.DataLoader):
        return Loader(name, data, context, noise)
    return Arrays(name, learner, data, context)


def _require_shape(name: str, array: Any, rows: int | None, rest: Sequence[int]) -> None:
    found = tuple(array.shape)
    if not found or found[1:] != tuple(rest) or rows not in (None, found[0]):
        expected = ", ".join(map(str, ["rows" if rows is None else rows, *rest]))
        raise ValueError(f"{name} must have shape ({expected}), found {found}")


def _gather(array: Any, index: Tensor) -> Any:
    if array is None:
        return None
    if isinstance(array, Tensor):  # several times faster than indexing
        return array.index_select(0, index.to(array.device))
    return array[index.numpy() if isinstance(array, np.ndarray) else index]


def _visited(loader: Any) -> Tensor | None:
    """The rows that a loader visits, if it visits each once, so that ``fit`` can batch them."""
    if isinstance(loader.dataset, loading.IterableDataset) or loader.batch_size is None:
        return None
    sampler = loader.sampler
    size = len(loader.dataset)
    if type(sampler) is loading.SubsetRandomSampler:
        return torch.as_tensor(sampler.indices, device="cpu")
    if type(sampler) is loading.RandomSampler:
        whole = not sampler.replacement and len(sampler) == size
    else:
        whole = type(sampler) in (loading.SequentialSampler, loading.DistributedSampler)
    return torch.arange(size, device="cpu") if whole else None
