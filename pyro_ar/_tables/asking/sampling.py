"""Synthetic rows that meet conditions which the model cannot be given, by rejection sampling.

The conditions are the user's rule, and that given cells are present. Only the rule is binding:
where ``given`` all but rules out the other, it is dropped.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ..._variables import Noise
from ..reading.frames import by_draw
from ..reading.layout import Layout
from .missingness import Missingness
from .questions import Given, Question, with_given_cells
from .rules import FEWEST_DRAWS, Draw, RowRules

Where: TypeAlias = Callable[[pd.DataFrame], Any]

RAREST = 1e-3  # the least share of draws that must meet a condition, which bounds their cost
RAREST_IN_A_FRAME = 1e-2  # the same for conditions that are dropped, since each row tries anew
EXPECTED_PASSES = 20  # at that share, before it is judged, so that twice the share is safe
MOST_DRAWS = 2**14  # in a round, so that a hopeless rule is noticed soon
SPARE = 1.2  # times the draws that should suffice, which mostly saves another round


class CandidateRows(NamedTuple):
    """S draws for each of R rows of a question."""

    x: np.ndarray  # (S, R, D), with any holes
    allowed: np.ndarray  # (S, R), by the user's rule
    typical: np.ndarray  # (S, R), by the missingness model


@dataclass(frozen=True)
class RejectionSampler:
    """Draws the rows of one call of ``sample``."""

    layout: Layout
    draw: Draw
    question: Question
    fixed: np.ndarray  # the cells (N, D) that ``given`` or ``do`` speak of
    where: Where | None
    missingness: Missingness | None  # None for complete rows
    noise: Noise

    def frame(self, count: int, given: Given) -> pd.DataFrame:
        """So many draws of each row of the question, which was read from ``given``."""
        x = self._sample(count)
        frame = self.layout.decode(x.reshape(-1, x.shape[-1]))
        frame = with_given_cells(self.layout, frame, given)
        index = self.question.index
        return frame if index is None else frame.set_axis(by_draw(count, index))

    def _sample(self, count: int) -> np.ndarray:
        """Rows (count, N, D). A warning points at the line that called the table."""
        rows = len(self.fixed)
        if self.where is None and self.missingness is None:
            return self._drawn(self.question, count)
        x = np.empty((count, *self.fixed.shape))
        drawn, allowed, met = np.zeros((3, rows), int)
        strict = np.ones(rows, bool)
        turn = self.question.models.count if self.question.models else 1
        kept = np.zeros((turn, rows), int)  # by model
        while len(pending := np.flatnonzero(kept.sum(0) < count)):
            passed = np.where(strict, met, allowed)[pending]
            lacking = np.maximum(count - kept[:, pending].sum(0), turn)
            wanted = lacking * (drawn[pending] + 1) / (passed + 1)
            size, batch = _next_round(pending, wanted, turn)
            candidates = self._propose(size, batch)
            accepted = candidates.allowed & (candidates.typical | ~strict[batch])
            # A draw can take only the place of one from the same model.
            ranks = kept[:, batch] + accepted.reshape(-1, turn, len(batch)).cumsum(0) - 1
            place = (ranks * turn + np.arange(turn)[:, None]).reshape(accepted.shape)  # (S, R)
            used = accepted & (place < count)
            x[place[used], batch[used.nonzero()[1]]] = candidates.x[used]

            drawn[batch] += size
            allowed[batch] += candidates.allowed.sum(0)
            met[batch] += accepted.sum(0)
            kept[:, batch] += used.reshape(-1, turn, len(batch)).sum(0)
            unfinished = kept.sum(0) < count
            if len(failed := np.flatnonzero(unfinished & _is_rare(allowed, drawn, RAREST))):
                raise self._refusal(failed[0], allowed[failed[0]], drawn[failed[0]])
            rarest = RAREST if rows == 1 else RAREST_IN_A_FRAME
            strict &= ~(unfinished & _is_rare(met, allowed, rarest))
        if not strict.all():
            warnings.warn(
                "hardly any draw keeps the pattern of holes that training showed, so the rows for "
                f"{(~strict).sum()} of {rows} questions do not keep it",
                stacklevel=4,
            )
        return x

    def _drawn(self, question: Question, count: int) -> np.ndarray:
        forced = np.flatnonzero((self.fixed & ~self.question.stated).any(0))
        return RowRules.of(self.layout, forced).drawn(self.draw, question, count, self.noise)

    def _propose(self, size: int, batch: np.ndarray) -> CandidateRows:
        question = self.question.select(batch)
        x = self._drawn(question, size)
        rng = np.random.default_rng(self.noise.next_seed())
        allowed = self._allowed(x)
        chance = np.ones(allowed.shape)
        if self.missingness is not None:
            missing, likelihood = self.missingness.draw(x, question.known, question.stated, rng)
            x[missing & ~self.fixed[batch]] = math.nan
            chance *= likelihood
        return CandidateRows(x, allowed, rng.random(chance.shape) < chance)

    def _allowed(self, x: np.ndarray) -> np.ndarray:
        """Which complete rows (S, R, D) the user's rule lets pass."""
        if self.where is None:
            return np.ones(x.shape[:-1], bool)
        frame = self.layout.decode(x.reshape(-1, x.shape[-1]))
        index = frame.index
        verdict = self.where(frame)
        if np.shape(verdict) != index.shape:
            raise ValueError(
                f"where must return one boolean for each of the {len(index)} rows of its frame, "
                f"found a {type(verdict).__name__} of shape {np.shape(verdict)}"
            )
        verdict = pd.Series(verdict).reindex(index)  # a rule may have sorted its rows
        if verdict.isna().any() or pd.api.types.infer_dtype(verdict) != "boolean":
            raise ValueError(
                "where must return True or False for each row, with the index of its frame, found "
                f"{verdict.drop_duplicates().head(3).tolist()}; ignored columns are empty there"
            )
        return verdict.to_numpy(dtype=bool).reshape(x.shape[:-1])

    def _refusal(self, row: int, passed: int, drawn: int) -> ValueError:
        index = self.question.index
        place = "" if index is None else f" for the given row {index.tolist()[row]!r}"
        return ValueError(
            f"where is almost never met{place}: a share of {passed / drawn:.3%} passed, {passed} "
            f"of {drawn} rows, and at least {RAREST:.1%} must; loosen the rule, or state values "
            "and ranges in given"
        )


def _next_round(pending: np.ndarray, wanted: np.ndarray, turn: int) -> tuple[int, np.ndarray]:
    """The draws, in whole turns, that suit the first pending row, and the rows that they suit."""
    size = min(round(SPARE * wanted[0]), MOST_DRAWS)
    batch = pending[2 * wanted >= size][: MOST_DRAWS // size]
    return math.ceil(max(size, FEWEST_DRAWS // len(batch)) / turn) * turn, batch


def _is_rare(passed: np.ndarray, tried: np.ndarray, share: float) -> np.ndarray:
    return (tried * share >= EXPECTED_PASSES) & (passed < tried * share)
