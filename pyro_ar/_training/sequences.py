"""Sequences for ``fit``: their split, and truncated backpropagation through time in windows."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from .._chunks import chunk_size
from .._evidence import Cells
from .._models.module import DensityModule, Sample
from .._models.objective import Batch
from .._models.series import Series, SeriesModule, Windows, checked_series
from .._variables import Noise
from .process_group import ProcessGroup
from .rows import Rows
from .sources import Raw, RowFormat, Source

TRAINING_WINDOW = 128  # steps: about as far back as a GRU's gradient reaches
VALIDATION_WINDOW = 1024  # without gradients, so that most sequences are scored whole
BURN_IN = 0.25  # of its size, which a later window first reads unscored, to set the state
STATE_WIDTH = 512  # about the numbers in the gates of one step
JITTER = 0.25  # of the lengths by which windows are grouped, so that batches differ by epoch


class Spans(NamedTuple):
    """Stretches (n,) of a ``Series``, by its rows."""

    origin: Tensor  # the first row of the stretch's sequence
    start: Tensor
    stop: Tensor

    @classmethod
    def of(cls, series: Series) -> "Spans":
        """Its whole sequences."""
        stop = series.lengths.cumsum(0)
        return cls(stop - series.lengths, stop - series.lengths, stop)

    def select(self, index: Tensor) -> "Spans":
        return Spans(*(part[index] for part in self))

    def cut(self, size: int) -> "Spans":
        """Each stretch in equal parts of at most ``size`` steps."""
        counts = (self.stop - self.start + size - 1) // size
        owner = torch.repeat_interleave(counts)
        part = torch.arange(len(owner), device="cpu") - (counts.cumsum(0) - counts)[owner]
        origin, start, stop = self.select(owner)
        edges = [start + (stop - start) * k // counts[owner] for k in (part, part + 1)]
        return Spans(origin, *edges)


class WindowSource(Source):
    """It reads the scored steps (n, D) of some windows, with those ``Windows`` as their context."""

    def __init__(self, series: Series, spans: Spans, size: int) -> None:
        self.series = series
        self.spans = spans.cut(size)
        self.first_read = (self.spans.start - round(BURN_IN * size)).maximum(self.spans.origin)
        self.length = len(self.first_read)
        self.index = torch.arange(self.length, device="cpu")

    def read(self, parts: Sequence[Tensor] | None) -> Iterator[Raw]:
        x, context, *_ = self.series
        for part in parts or ():
            _, start, stop = self.spans.select(part[:, None])
            first = self.first_read[part, None]
            rows = first + torch.arange(int((stop - first).max()), device="cpu")
            present = (rows < stop).to(x.device)
            scored = present & (rows >= start).to(x.device)
            rows = rows.minimum(stop - 1).to(x.device)
            windows = Windows(x[rows], None if context is None else context[rows], present, scored)
            yield Raw(windows.x[scored], windows)


class WindowRows(Rows):
    """Each step is a row, and a batch is some windows of like length."""

    def __init__(
        self, name: str, form: RowFormat, series: Series, spans: Spans | None = None
    ) -> None:
        self.series = series
        self.spans = Spans.of(series) if spans is None else spans
        size = VALIDATION_WINDOW if name == "validation" else TRAINING_WINDOW
        source = WindowSource(series, self.spans, size)
        super().__init__(name, form, source)
        self.scored = source.spans.stop - source.spans.start
        self.lengths = source.spans.stop - source.first_read
        self.count = int(self.scored.sum())

    def split(self, fraction: float, noise: Noise, members: int = 1) -> tuple[Self, Self]:
        kept, held = _split(self.spans, fraction, noise)
        train = type(self)(self.name, self.form, self.series, kept)
        return train, type(self)("validation", self.form, self.series, held)

    def batch(self, raw: Raw, index: Tensor | None) -> Batch:
        return Batch(Cells(raw.data), raw.context, rows=index, out_of=self.count)

    def shuffled(
        self, size: int, repeats: int, group: ProcessGroup, noise: Noise
    ) -> Iterator[Batch]:
        parts = []
        for _ in range(repeats):
            keys = self.lengths * (1 + JITTER * noise.uniform(self.lengths))
            parts += self._grouped(keys.argsort(), size, group.size)
        return self._batches([parts[k] for k in noise.permutation(len(parts)).tolist()], group)

    def chunks(self) -> Sequence[Tensor]:
        size = chunk_size(max(self.form.schema.outputs, STATE_WIDTH))
        return self._grouped(self.lengths.argsort(stable=True), size, 1)

    def _grouped(self, order: Tensor, size: int, fewest: int) -> list[Tensor]:
        """Runs of about ``size`` steps and at least ``fewest`` windows."""
        target = self.count / max(round(self.count / size), 1)
        cuts = [0]
        steps = 0
        for windows, scored in enumerate(self.scored[order].tolist(), 1):
            steps += scored
            if steps >= target * len(cuts) and windows - cuts[-1] >= fewest <= len(order) - windows:
                cuts.append(windows)
        return list(order.tensor_split(cuts[1:]))


class SequenceReader:
    """Turns what a user passes into ``WindowRows``, and starts a module from them."""

    noun = "sequences"
    train: WindowRows  # from ``check`` on

    def __init__(self, module: SeriesModule, form: RowFormat) -> None:
        self.module = module
        self.form = form

    def read(self, name: str, data: Any, context: Any, weights: Any = None) -> WindowRows:
        if weights is not None:
            raise ValueError("fit takes no weights for sequences; repeat one to count it twice")
        return WindowRows(name, self.form, checked_series(name, data, context, self.module))

    def check(self, train: Any, valid: Rows | None, held_out: bool) -> Sample:
        """All the steps. They were checked as they were read."""
        self.train = train
        if self.module.context_features and self.module.context_by_step is None:
            self.module.context_by_step = train.series.context_by_step
        return Sample(train.series.x, None, len(train.series.x))

    def initialize(self, model: DensityModule, outer: nn.Module, sample: Sample) -> None:
        """From the training steps alone."""
        series = self.train.series
        _, start, stop = self.train.spans
        rows = [slice(*ends) for ends in zip(start.tolist(), stop.tolist(), strict=True)]
        rows = [own for own in rows if not series.x[own].isnan().all()]
        context: Any = None
        if series.context is not None:
            by_step = self.module.context_by_step
            context = [series.context[own if by_step else own.start] for own in rows]
        sequences: Any = [series.x[own] for own in rows]
        model.initialize(sequences, context=context)

    def typical_batch(self, sample: Sample) -> Batch:
        chunks = self.train.chunks()
        return self.train.batch(*next(self.train.read([chunks[len(chunks) // 2]])))


def _split(spans: Spans, fraction: float, noise: Noise) -> tuple[Spans, Spans]:
    """Hold out whole sequences or, if that share of them is less than one, the end of each."""
    count = len(spans.start)
    if fraction * count >= 1:
        held = min(round(fraction * count), count - 1)
        order = noise.permutation(count)
        return spans.select(order[held:]), spans.select(order[:held])
    lengths = spans.stop - spans.start
    if lengths.max() < 2:
        raise ValueError(
            f"too few steps to hold some out: found {count} sequences of one step; pass "
            "validation=None"
        )
    cut = spans.stop - (fraction * lengths).round().long().clamp(min=1).minimum(lengths - 1)
    return spans._replace(stop=cut), spans._replace(start=cut).select(cut < spans.stop)
