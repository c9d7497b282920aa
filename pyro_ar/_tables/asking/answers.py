"""A table's questions, put to its engine in chunks of bounded memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._chunks import chunk_size
from ..._evidence import Cells, Evidence, cells_of, event_regions
from ..._inference.any_order import AnyOrderSolver
from ..._models.any_order import AnyOrderChain
from ..._models.base import Density, joint_of
from ..._networks.chain import NetworkChain
from ..._variables import Noise
from ..._variables.noise import RowNoise
from ..reading.layout import Layout
from .completions import exchanged, noise_of, row_keys
from .doubt import Models
from .engines import Inference
from .questions import Question

LEVELS = 8  # quantiles of a row, whose search takes about as much memory as the row itself
COPIES = 4  # of one row, which share its Gaussian's solve, in the place of a row of a frame


class Answers:
    """Rows (N, D) come and go as NumPy arrays, with NaN in their unknown cells."""

    def __init__(self, layout: Layout, d: Density, particles: int) -> None:
        self.columns = layout.columns
        chain = joint_of(d).chains[0]
        self.engine: AnyOrderSolver | Inference
        if isinstance(chain, AnyOrderChain):
            self.engine = AnyOrderSolver(chain, particles)
            width = chain.column_width
        else:
            self.engine = Inference(d, particles)
            width = chain.width + 2 * particles  # each has a value and a weight
        self.schema = chain.schema
        self.like = chain.like
        self.chunk = chunk_size(width + int(self.schema.states.sum()))

    def scores(self, x: np.ndarray) -> np.ndarray:
        """The log-probability (N,) of each row's known cells."""
        return self._by_distinct_row(self.engine.scores, x, ())

    def terms(self, x: np.ndarray, against: str) -> np.ndarray:
        """Each cell's log-probability (N, D) given the "earlier" cells, or the "others"."""
        terms = self.engine.given_earlier if against == "earlier" else self.engine.given_others
        return self._by_distinct_row(terms, x, x.shape[1:])

    def filled(self, x: np.ndarray) -> np.ndarray:
        """The rows, with each column's guess in its holes."""
        return self._by_distinct_row(self._filled, x, x.shape[1:])

    @torch.inference_mode()
    def sample(self, question: Question, count: int, noise: Noise) -> np.ndarray:
        """Complete rows (count, N, D). A row's noise follows from its cells, not from its place."""
        x = np.empty((count, *question.evidence.shape))
        if not x.size:
            return x
        is_frame = question.index is not None
        order = np.arange(len(question.evidence))
        if is_frame or question.stated.any():
            keys = row_keys(question.known, noise)
            order = np.argsort(keys)
            noise = noise_of(keys)
        for rows, cells in self._parts(question.evidence[order], copies=count):
            if isinstance(self.engine, Inference):
                x[:, order[rows]] = self._from_posterior(cells, count, question.models, noise)
                continue
            own = RowNoise(torch.from_numpy(keys[order[rows]])) if is_frame else noise
            size = self.chunk * (1 if is_frame else COPIES)
            for first in range(0, count, size):
                draws = range(first, min(first + size, count))
                tilts = None if question.models is None else question.models.of(draws).tilts
                drawn = self.engine.sample(cells, len(draws), own, not is_frame, tilts)
                x[first : draws.stop, order[rows]] = drawn.numpy(force=True)
        return x

    def fixed(self, question: Question) -> np.ndarray:
        """The cells (N, D) of which a question or an intervention says something."""
        cells = cells_of("given", question.evidence, self.schema, self.like)
        known = ~self.engine.joint.chains[0].settle(cells.known).isnan()
        return (known | cells.restricted()).numpy(force=True)

    @torch.inference_mode()
    def summary(self, question: Question, column: int, levels: Sequence[float]) -> pd.DataFrame:
        """One column's distribution, with a row for each of the question's."""
        parts = []
        copies = 1 + len(levels) // LEVELS
        for _, cells in self._parts(question.evidence, copies):
            marginal = self.engine.marginal(cells, column, careful=question.index is None)
            parts.append(self.columns[column].summary(marginal, levels))
        return pd.concat(parts) if len(parts) > 1 else parts[0]

    @torch.inference_mode()
    def probability(self, question: Question, event: Evidence) -> np.ndarray:
        """That (N,) of an event (D,)."""
        regions = event_regions(event, self.schema, self.like)
        result = np.empty(len(question.evidence))
        copies = max(self.engine.particles, 1) if len(regions) > 1 else 1
        for rows, cells in self._parts(question.evidence, copies):
            found = self.engine.probability(cells, regions, careful=question.index is None)
            result[rows] = found.numpy(force=True)
        return result

    def _from_posterior(
        self, cells: Cells, count: int, models: Models | None, noise: Noise
    ) -> np.ndarray:
        x = cast(Inference, self.engine).sample(cells, count, noise)
        if models is not None:
            chain = cast(NetworkChain, self.engine.joint.chains[0])
            x = exchanged(chain, x, cells.known.isnan(), models.of(range(count)), noise)
        return x.numpy(force=True)

    def _filled(self, x: Tensor) -> Tensor:
        """Labels are filled in turn, the surest first, and each given those before it."""
        marginals = self.engine.marginals(Cells(x), careful=False)
        labels = x.isnan() & torch.as_tensor(~self.schema.scaled, device=x.device)
        filled = x.clone()
        doubt = torch.full_like(x, math.inf)
        for k, holes in enumerate(x.isnan().T):
            if holes.any():
                marginal = marginals(k, holes)
                filled[holes, k] = self.columns[k].guess(marginal).to(x.dtype)
                if labels[:, k].any():
                    doubt[holes, k] = 1 - marginal.probs().amax(-1).to(x.dtype)

        turns = doubt.argsort(stable=True).argsort().where(labels, -1)
        for turn in range(1, int(turns.max()) + 1):
            rows = (turns == turn).any(-1).nonzero()[:, 0]
            known = filled.where(labels & (turns < turn), x)[rows]
            marginals = self.engine.marginals(Cells(known), careful=False)
            for k, holes in enumerate((turns[rows] == turn).T):
                if holes.any():
                    filled[rows[holes], k] = self.columns[k].guess(marginals(k, holes)).to(x.dtype)
        return filled

    def _parts(self, evidence: Evidence, copies: int = 1) -> Iterator[tuple[slice, Cells]]:
        """At least one part, so that a frame without rows gets an answer without rows."""
        size = math.ceil(self.chunk / copies)
        for first in range(0, max(len(evidence), 1), size):
            rows = slice(first, first + size)
            yield rows, cells_of("given", evidence[rows], self.schema, self.like)

    @torch.inference_mode()
    def _by_distinct_row(
        self, function: Callable[[Tensor], Tensor], x: np.ndarray, shape: Sequence[int]
    ) -> np.ndarray:
        """Equal rows share one result, so that not even rounding tells them apart."""
        as_bytes = np.ascontiguousarray(x).view(f"V{x.shape[1] * x.itemsize}")[:, 0]
        _, distinct, index = np.unique(as_bytes, return_index=True, return_inverse=True)
        result = np.empty((len(distinct), *shape))
        for first in range(0, len(distinct), self.chunk):
            rows = slice(first, first + self.chunk)
            part = torch.from_numpy(x[distinct[rows]]).to(self.like)
            result[rows] = function(part).numpy(force=True)
        return result[index]
