"""Sequences for ``fit``: their split, and truncated backpropagation through time in windows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .. import _checks as checks
from .._chunks import chunk_size
from .._evidence import Cells
from .._models.module import DensityModule, Sample
from .._models.objective import Batch, Objective
from .._models.series import Series, SeriesModule, SeriesObjective, Windows, checked_series
from .._variables import Noise
from .process_group import ProcessGroup
from .rows import Rows
from .sources import Raw, RowFormat, Source

TRAINING_WINDOW = 128  # steps: about as far back as a GRU's gradient reaches
VALIDATION_WINDOW = 1024  # without gradients, so that most sequences are scored whole
BURN_IN = 0.25  # of its size, which a later window first reads unscored, to set the state
STATE_WIDTH = 512  # about the numbers in the gates of one step
FILTER_WIDTH = 16 * STATE_WIDTH  # and in those of its particles
REDRAW_PASSES = 8  # over the windows, that one draw of their holes serves
REDRAW_BATCHES = (100, 600)  # but at least and at most so many batches
HELD_STRETCHES = 5  # of one series, since a single calm one would reward overconfidence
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

    index: Tensor

    def __init__(self, series: Series, spans: Spans, size: int) -> None:
        self.series = series
        self.spans = spans.cut(size)
        self.first_read = (self.spans.start - round(BURN_IN * size)).maximum(self.spans.origin)
        self.length = len(self.first_read)
        self.index = torch.arange(self.length, device="cpu")
        self.lengths = self.spans.stop - self.first_read

    def windows(self, part: Tensor) -> Windows:
        """Some (n,) of them."""
        x, context, *_ = self.series
        _, start, stop = self.spans.select(part[:, None])
        first = self.first_read[part, None]
        rows = first + torch.arange(int((stop - first).max()), device="cpu")
        present = (rows < stop).to(x.device)
        scored = present & (rows >= start).to(x.device)
        rows = rows.minimum(stop - 1).to(x.device)
        return Windows(x[rows], None if context is None else context[rows], present, scored)

    def read(self, parts: Sequence[Tensor] | None) -> Iterator[Raw]:
        for windows in map(self.windows, parts or ()):
            yield Raw(windows.x[windows.scored], windows)

    def for_a_filter(self, index: Tensor) -> Sequence[Tensor]:
        """Some windows, in as few parts of like length as their particles have room in."""
        by_length = index[self.lengths[index].argsort(stable=True)]
        return by_length.tensor_split(math.ceil(len(index) / chunk_size(FILTER_WIDTH)))


class DrawnHoles:
    """The E step of Monte Carlo EM (Wei and Tanner, 1990): a draw of the holes of each window.

    A filter goes step by step, and takes hardly longer over many windows than over a batch's few.
    So it draws for many at once, in turn, and each draw serves several passes of training.
    """

    def __init__(self, source: WindowSource, objective: SeriesObjective) -> None:
        self.source = source
        self.objective = objective
        self.drawn: dict[int, tuple[Tensor, Tensor]] = {}  # steps and losses, the oldest first
        self.due = 0.0  # how many of them are to be drawn again

    def redraw(self, share: float, noise: Noise) -> None:
        """All the windows at first. Then the oldest ``share``, once such shares fill a filter."""
        self.due += share * self.source.length
        if self.drawn and self.due < min(self.source.length, chunk_size(FILTER_WIDTH)):
            return
        oldest = list(self.drawn)[: math.ceil(self.due)]
        self.due = 0
        index = torch.tensor(oldest, device="cpu") if oldest else self.source.index
        for part in self.source.for_a_filter(index):
            windows = self.objective.completed(self.source.windows(part), noise)
            assert windows.known_losses is not None
            for row, window in enumerate(part.tolist()):
                length = int(self.source.lengths[window])
                self.drawn.pop(window, None)
                self.drawn[window] = windows.x[row, :length], windows.known_losses[row, :length]

    def fill(self, batch: Batch) -> Batch:
        assert batch.rows is not None
        drawn = [self.drawn[window] for window in batch.rows.tolist()]
        x, losses = (pad_sequence(list(own), batch_first=True) for own in zip(*drawn, strict=True))
        return batch._replace(context=batch.context._replace(x=x, known_losses=losses))


class WindowRows(Rows):
    """Each step is a row, and a batch is some windows of like length."""

    source: WindowSource

    def __init__(
        self, name: str, form: RowFormat, series: Series, spans: Spans | None = None
    ) -> None:
        self.series = series
        self.spans = Spans.of(series) if spans is None else spans
        self.holed = checks.has_nan(series.x)  # and so filtered, which is quicker in short windows
        size = VALIDATION_WINDOW if name == "validation" and not self.holed else TRAINING_WINDOW
        source = WindowSource(series, self.spans, size)
        super().__init__(name, form, source)
        self.holes: DrawnHoles | None = None  # of the training rows, once there is a model
        self.scored = source.spans.stop - source.spans.start
        self.lengths = source.lengths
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
        batches = self._batches([parts[k] for k in noise.permutation(len(parts)).tolist()], group)
        if self.holes is None:
            return batches
        least, most = REDRAW_BATCHES
        served = min(max(REDRAW_PASSES * len(parts) / repeats, least), most)
        self.holes.redraw(len(parts) / served, noise)
        return map(self.holes.fill, batches)

    def chunks(self) -> Sequence[Tensor]:
        if self.holed:
            return self.source.for_a_filter(self.source.index)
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

    def __init__(self, module: SeriesModule, form: RowFormat, objective: Objective) -> None:
        assert isinstance(objective, SeriesObjective)
        self.objective = objective
        self.module = module
        self.form = form

    def read(self, name: str, data: Any, context: Any, weights: Any = None) -> WindowRows:
        if weights is not None:
            raise ValueError("fit takes no weights for sequences; repeat one to count it twice")
        return WindowRows(name, self.form, checked_series(name, data, context, self.module))

    def check(self, train: Any, valid: Rows | None, held_out: bool) -> Sample:
        """All the steps. They were checked as they were read."""
        self.train = train
        if train.holed:
            self.objective.has_holes = True
            train.holes = DrawnHoles(train.source, self.objective)
        if self.module.context_features and self.module.context_by_step is None:
            self.module.context_by_step = train.series.context_by_step
        return Sample(train.series.x, None, len(train.series.x))

    def initialize(self, model: DensityModule, outer: nn.Module, sample: Sample) -> None:
        _, start, stop = self.train.spans
        pairs = zip(start.tolist(), stop.tolist(), strict=True)
        training = torch.cat([torch.arange(*ends, device="cpu") for ends in pairs])
        self.objective.initialize(self.train.series, training)

    def typical_batch(self, sample: Sample) -> Batch:
        chunks = self.train.chunks()
        return self.train.batch(*next(self.train.read([chunks[len(chunks) // 2]])))


def _split(spans: Spans, fraction: float, noise: Noise) -> tuple[Spans, Spans]:
    """Hold out whole sequences or, if that share of them is less than one, stretches of each.

    The newest steps say most about the next ones, so as many as are held out are trained on.
    """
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
    size = (fraction * lengths).round().long().clamp(min=1).minimum(lengths - 1)[:, None]
    newest = size.minimum((lengths[:, None] - size) // 2)
    earlier = lengths[:, None] - size - newest
    k = torch.arange(HELD_STRETCHES, device="cpu")
    offset = spans.start[:, None] + earlier * (k + 1) // HELD_STRETCHES
    start = offset + size * k // HELD_STRETCHES
    stop = offset + size * (k + 1) // HELD_STRETCHES
    kept_start = torch.column_stack([spans.start, stop])
    kept_stop = torch.column_stack([start, spans.stop])
    return _stretches(spans, kept_start, kept_stop), _stretches(spans, start, stop)


def _stretches(spans: Spans, start: Tensor, stop: Tensor) -> Spans:
    """Those that are not empty, of some (n, k) within each of n spans."""
    origin = spans.origin[:, None].expand_as(start)
    return Spans(origin, start, stop).select(start < stop)
