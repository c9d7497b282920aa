"""Questions about a table with tied times, of which the module sees one by way of another.

Questions and answers hold each cell as its own column encodes it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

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
    """``sample``, ``summary`` and ``probability`` go through the ties. Rows are the module's."""

    def __init__(self, layout: Layout, d: Density, particles: int) -> None:
        super().__init__(layout, d, particles)
        self._layout = layout
        self._density = d
        self._particles = particles

    def sample(self, question: Question, count: int, noise: Noise) -> np.ndarray:
        drawn = super().sample(self._tied(question), count, noise)
        if not self._layout.ties:
            return drawn
        fixed = self.fixed(question)
        known = np.where(np.isnan(question.known), drawn, question.known)
        shown = drawn.reshape(-1, drawn.shape[-1])
        exact = np.where(fixed & ~question.restricted, known, math.nan).reshape(shown.shape)
        x = shown.copy()
        for tie in self._layout.ties:
            own = exact[:, tie.positions]
            if (ranged := question.restricted[0, tie.positions]).any() and np.isnan(own).all():
                own[:, ranged.argmax()] = shown[:, tie.positions[ranged.argmax()]]
            x[:, tie.positions] = tie.untied(shown[:, tie.positions], own)
        # Of two ranges one is the base, and a cell that then falls outside its own stays as drawn.
        return np.where(
            _meets(x.reshape(drawn.shape), question.evidence), x.reshape(drawn.shape), drawn
        )

    def summary(self, question: Question, column: int, levels: Sequence[float]) -> pd.DataFrame:
        tie = next((tie for tie in self._layout.ties if column in tie.positions), None)
        if tie is None:
            return super().summary(self._tied(question), column, levels)
        place = tie.positions.index(column)
        if np.delete(question.restricted[:, tie.positions], place, -1).any():
            cells = torch.from_numpy(self.sample(question, DRAWS, Noise(0))[:, 0, column])
            drawn = Histogram(cells.round().sort().values, torch.full_like(cells, 1 / DRAWS)[None])
            return self.columns[column].summary(drawn, levels)

        follows = tie.follows(question.known[:, tie.positions], place)
        parts = [super().summary(self._tied(question.select(~follows)), column, levels)]
        if follows.any():
            parts.append(self._by_base(question.select(follows), tie, place, levels))
        rows = np.argsort(np.argsort(follows, kind="stable"))
        return pd.concat([part for part in parts if len(part)] or parts).iloc[rows]

    def probability(self, question: Question, event: Evidence) -> np.ndarray:
        if not self._layout.ties:
            return super().probability(question, event)
        asked = Question(event[None], None).stated[0]
        involved = asked | question.stated
        counted = np.zeros(len(involved), bool)
        for tie in self._layout.ties:
            counted |= asked[tie.positions].any() & (involved[:, tie.positions].sum(-1) > 1)
        result = np.empty(len(counted))
        result[~counted] = super().probability(self._tied(question.select(~counted)), event)
        count = DRAWS if question.index is None else max(self._particles, 1)
        for rows in np.array_split(np.flatnonzero(counted), counted.sum() * count // DRAWS + 1):
            if len(rows):
                x = self.sample(question.select(rows), count, Noise(0))
                result[rows] = _meets(x, event).all(-1).mean(0)
        return result

    def _by_base(
        self, question: Question, tie: Tie, place: int, levels: Sequence[float]
    ) -> pd.DataFrame:
        """The summary of a time whose base is known, and whose steps are so linear in its ticks."""
        column, position = tie.columns[place], tie.positions[place]
        columns = list(self.columns)
        columns[position] = Numbers(column.name, float, column.type, column.variable, 0, False)
        in_steps = Answers(replace(self._layout, columns=columns), self._density, self._particles)
        frame = in_steps.summary(self._tied(question), position, levels)
        known = question.known[:, tie.positions]
        shown = tie.tied(known)
        shown[:, place] = 0
        at_zero = tie.ticks(shown, known, ~np.isnan(known))[0][:, place]
        frame /= tie.slope * column.tick
        return column.in_time(frame.add(at_zero, axis=0).assign(std=frame["std"]))

    def _tied(self, question: Question) -> Question:
        """As the module is asked it. A range or a set moves with any known base."""
        if not self._layout.ties:
            return question
        evidence = question.evidence
        low, high = (own if own is None else own.clone() for own in (evidence.low, evidence.high))
        allowed = dict(evidence.allowed)
        for tie in self._layout.ties:
            known = question.known[:, tie.positions]
            for place, k in enumerate(tie.positions):
                if not (question.restricted[:, k].any() and tie.follows(known, place).all()):
                    continue
                if k in allowed:
                    allowed[k] = torch.from_numpy(tie.following(known, place, allowed[k].numpy()))
                elif low is not None and high is not None:
                    first, last = tie.following(known, place, np.array([low[0, k], high[0, k]]))
                    half = (tie.slope * tie.columns[place].tick - 1) / 2
                    low[:, k], high[:, k] = first - half, last + half
        shown = torch.from_numpy(self._layout.tied(question.known))
        return replace(question, evidence=Evidence(shown, low=low, high=high, allowed=allowed))


def _meets(x: np.ndarray, evidence: Evidence) -> np.ndarray:
    """Which cells of draws (S, N, D) have the values, ranges and sets of some evidence."""
    known = evidence.known.numpy(force=True)
    meets = np.isnan(known) | (x == known)
    if evidence.low is not None and evidence.high is not None:
        meets &= ~((x < evidence.low.numpy(force=True)) | (x > evidence.high.numpy(force=True)))
    for k, allowed in evidence.allowed.items():
        meets[..., int(k)] &= np.isin(x[..., int(k)], allowed.numpy(force=True))
    return meets
