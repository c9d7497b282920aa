"""Questions about a table with close times, which the module sees by way of its ``Timeline``.

Questions and answers hold each cell as its own column encodes it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._evidence import Evidence
from ..._models.base import Density
from ..._variables import Noise
from ..columns.keys import Histogram
from ..columns.numbers import Numbers
from ..reading.layout import Layout
from ..times.ties import Tie
from .answers import Answers
from .questions import Question

DRAWS = 8192  # for one question that is answered by counting, which is then good to 0.01


class TiedAnswers(Answers):
    """``sample``, ``summary`` and ``probability`` go through it. Rows are the module's."""

    def __init__(self, layout: Layout, d: Density, particles: int) -> None:
        super().__init__(layout, d, particles)
        self._layout = layout
        self._timeline = layout.timeline
        self._density = d
        self._particles = particles

    def sample(self, question: Question, count: int, noise: Noise) -> np.ndarray:
        drawn = super().sample(self._shown(question), count, noise)
        if not self._timeline.close:
            return drawn
        drawn = self._timeline.moved(drawn, self._lags(question))
        # Others follow a cell that is given or forced, or else the first that has a range.
        is_base = self.fixed(question) & ~question.restricted
        for positions in self._timeline.tied_positions:
            ranged = [k for k in positions if question.restricted[:, k].any()]
            is_base[:, ranged[:1]] = ~is_base[:, positions].any(-1, keepdims=True)
        own = np.where(np.isnan(question.known), drawn, question.known)
        rows = (
            cells.reshape(-1, own.shape[-1]) for cells in (drawn, np.where(is_base, own, math.nan))
        )
        x = self._timeline.untied(*rows).reshape(own.shape)
        return np.where(_meets(x, question.evidence), x, own)  # a second range holds too

    def summary(self, question: Question, column: int, levels: Sequence[float]) -> pd.DataFrame:
        group = next((group for group in self._timeline.close if column in group), None)
        if group is None:
            return super().summary(self._shown(question), column, levels)
        if question.restricted[:, [k for k in group if k != column]].any():
            cells = torch.from_numpy(self.sample(question, DRAWS, Noise(0))[:, 0, column])
            drawn = Histogram(cells.round().sort().values, torch.full_like(cells, 1 / DRAWS)[None])
            return self.columns[column].summary(drawn, levels)

        follows = self._lags(question)[:, column] > 0
        tie = next((tie for tie in self._timeline.ties if column in tie.positions), None)
        if tie is not None:
            follows = tie.follows(question.known[:, tie.positions], tie.positions.index(column))
        parts = [super().summary(self._shown(question.select(~follows)), column, levels)]
        if follows.any():
            parts.append(self._following(question.select(follows), column, tie, levels))
        rows = np.argsort(np.argsort(follows, kind="stable"))
        return pd.concat([part for part in parts if len(part)] or parts).iloc[rows]

    def probability(self, question: Question, event: Evidence) -> np.ndarray:
        if not self._timeline.close:
            return super().probability(question, event)
        asked = Question(event[None], None).stated[0]
        counted = (asked & (self._lags(question) > 0)).any(-1)
        for positions in self._timeline.tied_positions:
            involved = (asked | question.stated)[:, positions]
            counted |= asked[positions].any() & (involved.sum(-1) > 1)
        result = np.empty(len(counted))
        result[~counted] = super().probability(self._shown(question.select(~counted)), event)
        count = DRAWS if question.index is None else max(self._particles, 1)
        for rows in np.array_split(np.flatnonzero(counted), counted.sum() * count // DRAWS + 1):
            if len(rows):
                x = self.sample(question.select(rows), count, Noise(0))
                result[rows] = _meets(x, event).all(-1).mean(0)
        return result

    def _following(
        self, question: Question, k: int, tie: Tie | None, levels: Sequence[float]
    ) -> pd.DataFrame:
        """The summary of a time that moves with a known one, by way of its summary in steps."""
        column = self._timeline.columns[k]
        columns = list(self.columns)
        columns[k] = Numbers(column.name, float, column.type, column.variable, 0, False)
        in_steps = Answers(replace(self._layout, columns=columns), self._density, self._particles)
        frame = in_steps.summary(self._shown(question), k, levels)
        steps = frame.add(self._lags(question)[:, k], axis=0)
        if tie is None:
            ticks = steps.apply(lambda own: column.ticks(own.round().to_numpy()))
        else:
            known = question.known[:, tie.positions]
            shown = tie.tied(known)
            shown[:, tie.positions.index(k)] = 0
            at_zero = tie.ticks(shown, known, ~np.isnan(known))[0][:, tie.positions.index(k)]
            ticks = (steps / (tie.slope * column.tick)).add(at_zero, axis=0)
        return column.in_time(ticks.assign(std=frame["std"] / column.slope))

    def _lags(self, question: Question) -> np.ndarray:
        """The steps (N, D) by which close times move back. A lone one is shown as it is."""
        is_close = np.zeros(len(self.columns), bool)
        is_close[[k for group in self._timeline.close for k in group]] = True
        return self._timeline.lags(question.known) * is_close

    def _shown(self, question: Question) -> Question:
        """As the module is asked it. A range or a set moves with any known time."""
        if not self._timeline.close or not len(question.evidence):
            return question
        evidence = question.evidence
        lags = self._lags(question)
        low, high = (own if own is None else own.clone() for own in (evidence.low, evidence.high))
        allowed = dict(evidence.allowed)
        for k in set(self._timeline.columns) & set(np.flatnonzero(question.restricted[0]).tolist()):
            if k in allowed:
                allowed[k] = self._moved(question, k, allowed[k].numpy())[0] - lags[0, k]
            elif low is not None and high is not None:
                ends, half = self._moved(question, k, np.array([low[0, k], high[0, k]]))
                low[:, k], high[:, k] = ends[0] - half - lags[0, k], ends[1] + half - lags[0, k]
        shown = self._timeline.moved(self._timeline.tied(question.known), -lags)
        evidence = Evidence(torch.from_numpy(shown), low=low, high=high, allowed=allowed)
        return replace(question, evidence=evidence)

    def _moved(self, question: Question, k: int, cells: np.ndarray) -> tuple[Tensor, float]:
        """Some cells (M,) of one column as they follow any known time, and half a tick's steps."""
        for tie in self._timeline.ties:
            known = question.known[:, tie.positions]
            if k in tie.positions and tie.follows(known, place := tie.positions.index(k)).all():
                half = (tie.slope * tie.columns[place].tick - 1) / 2
                return torch.from_numpy(tie.following(known, place, cells)), half
        return torch.from_numpy(cells), 0.0


def _meets(x: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Which cells of draws (S, N, D) have the values, ranges and sets of some evidence."""
    known = evidence.known.numpy(force=True)
    meets = np.isnan(known) | (x == known)
    if evidence.low is not None and evidence.high is not None:
        meets &= ~((x < evidence.low.numpy(force=True)) | (x > evidence.high.numpy(force=True)))
    for k, allowed in evidence.allowed.items():
        meets[..., int(k)] &= np.isin(x[..., int(k)], allowed.numpy(force=True))
    return meets
