"""Sequences for ``fit``: their split, and truncated backpropagation through time in windows."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._models.module import fit_units, internals
from .._models.series import Series, SeriesModule, Windows, checked_series
from .._variables import Noise
from .learner import Learner
from .losses import RobustLoss, Validator
from .process_group import ProcessGroup
from .rows import CHUNK_CELLS, Batch, Rows, checked_fraction
from .sources import Raw, Source
from .task import Task, tasks_of

TRAINING_WINDOW = 128  # steps: about as far back as a GRU's gradient reaches
VALIDATION_WINDOW = 1024  # without gradients, so that most sequences are scored whole
BURN_IN = 0.25  # of its size, which a later window first reads unscored, to set the state
CHUNK_STEPS = 2**12  # scored at a time outside training, perhaps by many particles each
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

    def __init__(self, name: str, learner: Learner, source: WindowSource) -> None:
        super().__init__(name, learner, source)
        self.scored = source.spans.stop - source.spans.start
        self.lengths = source.spans.stop - source.first_read
        self.count = int(self.scored.sum())

    def shuffled(
        self, size: int, repeats: int, group: ProcessGroup, noise: Noise
    ) -> Iterator[Batch]:
        parts = []
        for _ in range(repeats):
            keys = self.lengths * (1 + JITTER * noise.uniform(self.lengths))
            parts += self._grouped(keys.argsort(), size, group.size)
        return self._batches([parts[k] for k in noise.permutation(len(parts)).tolist()], group)

    def chunks(self) -> Sequence[Tensor]:
        size = min(max(CHUNK_CELLS // self.learner.schema.outputs, 1), CHUNK_STEPS)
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


class SequenceLearner(Learner):
    """It hands ``Windows`` on to the module's objective, which runs the recurrence."""

    def __call__(self, context: Any) -> Any:
        return context

    def contexts(self, context: Any) -> Any:
        return context


def sequence_tasks(
    module: SeriesModule,
    data: Any,
    context: Any,
    validation: Any,
    group: ProcessGroup,
    noise: Noise,
    options: Mapping[str, Any],
) -> list[Task]:
    """Check and split the sequences, and start an untouched module from the training steps."""
    learner = SequenceLearner(module, internals(module).schema, next(module.parameters()))
    series = checked_series("data", data, context, module)
    spans = Spans.of(series)
    held_out = None
    if isinstance(validation, numbers.Real):
        spans, held = _split(spans, checked_fraction(validation), noise)
        held_out = WindowSource(series, held, VALIDATION_WINDOW)
    elif validation is not None:
        others = _validation_series(module, validation)
        held_out = WindowSource(others, Spans.of(others), VALIDATION_WINDOW)
    train = WindowRows("data", learner, WindowSource(series, spans, TRAINING_WINDOW))
    valid = None if held_out is None else WindowRows("validation", learner, held_out)
    if not group.agree(train.count + float(series.x.cpu().double().nansum())):
        raise ValueError("every process must pass the same data to fit, which shards it itself")
    if train.source.length < group.size:
        raise ValueError(f"too few sequences to fit on {group.size} processes")
    tasks = tasks_of(learner, train, valid, group, noise, **options)

    fresh = group.first(internals(module).is_fresh())
    group.share(module)
    if module.context_features and module.context_by_step is None:
        module.context_by_step = series.context_by_step
    if fresh:
        _initialize(module, series, spans)
    robust_loss = _robust_loss(train, series)
    return [task._replace(robust_loss=robust_loss) for task in tasks]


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


def _validation_series(module: SeriesModule, validation: Any) -> Series:
    if not module.context_features:
        return checked_series("validation", validation, None, module)
    if not isinstance(validation, tuple) or len(validation) != 2:
        raise ValueError("this module needs a context, so validation must be (sequences, context)")
    return checked_series("validation", validation[0], validation[1], module)


def _initialize(module: SeriesModule, series: Series, spans: Spans) -> None:
    rows = [slice(*ends) for ends in zip(spans.start.tolist(), spans.stop.tolist(), strict=True)]
    rows = [own for own in rows if not series.x[own].isnan().all()]
    context: Any = None
    if series.context is not None:
        context = [series.context[own if module.context_by_step else own.start] for own in rows]
    sequences: Any = [series.x[own] for own in rows]
    module.initialize(sequences, context=context)


@torch.no_grad()
def _robust_loss(train: WindowRows, series: Series) -> RobustLoss | None:
    schema = train.learner.schema
    if not schema.any_scaled:
        return None
    chunks = train.chunks()
    raw, index = next(train.read([chunks[len(chunks) // 2]]))
    batch = train.batch(raw, index)
    losses = Validator(train.learner).losses(batch, Noise(0), None)
    return RobustLoss.above(losses, batch.cells, fit_units(series.x, schema.variables).scale.log())
