"""Reading a user's data a batch at a time, from arrays or from a ``DataLoader``."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from .. import _checks as checks
from .._evidence import Evidence
from .._models.inputs import checked_contexts, require_context
from .._variables import Noise, Schema

SAMPLE_CELLS = 2**24  # the most that are held at once, to stand for all the data
SAMPLE_ROWS = 2**17
LOADER_OPTIONS = (
    "collate_fn",
    "num_workers",
    "worker_init_fn",
    "pin_memory",
    "multiprocessing_context",
)


class RowFormat:
    """The rows and contexts that a module takes."""

    def __init__(self, schema: Schema, like: Tensor, context_shape: Sequence[int] | None) -> None:
        self.schema = schema
        self.like = like  # for the dtype and the device of rows
        self.context_shape = context_shape  # of one row's context, if there is to be one
        self.features = math.prod(context_shape) if context_shape is not None else 0
        self.width = max(schema.outputs, self.features)  # the numbers that a row takes

    @property
    def sample_size(self) -> int:
        """How many rows may stand for all the data."""
        return min(SAMPLE_ROWS, max(SAMPLE_CELLS // (self.schema.inputs + self.features), 1024))

    def require_context(self, context: Any) -> None:
        require_context(context, self.features)

    def checked_contexts(self, name: str, context: Any, x: Tensor) -> Tensor | None:
        """Valid contexts for the rows ``x``."""
        return checked_contexts(name, context, x, self.features)

    def contexts(self, context: Any) -> Tensor | None:
        """Contexts that have passed the check, ready for the module."""
        return None if context is None else checks.array("context", context).detach().to(self.like)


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
    def __init__(self, name: str, form: RowFormat, data: Any, context: Any) -> None:
        form.require_context(context)
        if not isinstance(data, Tensor | np.ndarray | Evidence):
            checks.array(name, data)
        _require_shape(name, data, None, [len(form.schema)])
        if context is not None:
            if not isinstance(context, Tensor | np.ndarray):
                checks.array("context", context)
            _require_shape("context", context, len(data), form.context_shape or ())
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


def source_of(name: str, form: RowFormat, data: Any, context: Any, noise: Noise) -> Source:
    if isinstance(data, loading.DataLoader):
        return Loader(name, data, context, noise)
    return Arrays(name, form, data, context)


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
