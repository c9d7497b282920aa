"""The separate networks as a chain: whole rows in one pass, or one column after another."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._chunks import reuse_freed_memory
from ...._scan import runtime
from ...._tensors import log_mean
from ...._variables import Conditional, Uniforms
from ...._variables.columnar import ahead, join_columns, take_columns
from ...._variables.quantised.batched import quantised_columns
from ...._variables.row import Conditionals
from ...joint import rows_in_a_chunk
from ..chain import OrderlessChain, of_rows
from ..gaussians.indicators import shifted_logits
from ..gaussians.row import Beliefs
from ..predicted import Predicted, Targets
from .network import Digest, SeparateNetwork
from .rows import ToMembers, rows_of

VECTORS = 32  # rows: torch rounds the numbers after its last whole vectors in another way


class SeparateState(NamedTuple):
    """What the networks have been shown: some cells at first, and then whole columns."""

    first: Tensor | None  # (..., D + I), the mask and the inputs, unless nothing was shown
    cells: Tensor  # (..., D), with NaN where hidden at first
    later: dict[int, tuple[Tensor, Tensor]]  # a column's cells (...), and its mask and inputs
    beliefs: Beliefs | None  # the Gaussian's, if there is one

    def cells_of(self, columns: np.ndarray) -> Tensor:
        """Those (..., S) of some columns, with NaN where they are still hidden."""
        later = self.later
        own = [later[k][0] if k in later else self.cells[..., k] for k in columns.tolist()]
        return join_columns([self.cells[..., :0], *(cell.unsqueeze(-1) for cell in own)])


@dataclass(eq=False, kw_only=True)
class SeparateChain(SeparateNetwork, OrderlessChain):
    """Without evidence, no score needs a walk through the columns."""

    def conditionals(self, x: Tensor) -> Conditionals:
        if self.evidence is not None:
            return super().conditionals(x)
        return self.predict_all(x, self.shown_at(len(self.schema)), in_order=True)

    def log_conditionals(self, x: Tensor) -> Tensor:
        if self.evidence is not None:
            return super().log_conditionals(x)
        return self.conditionals(x).log_prob(x)

    def given_earlier(self, x: Tensor) -> Tensor:
        return self._known_terms(x, in_order=True)

    def given_others(self, x: Tensor) -> Tensor:
        return self._known_terms(x, in_order=False)

    def hidden(self, x: Tensor) -> Tensor:
        """The last hidden layer given all the other cells, averaged over all the networks."""
        digest = self.digest(self.overruled(x), self.shown_at(len(self.schema)), in_order=False)
        return self.mean_hidden(digest.features.unsqueeze(-2))

    def read(self, x: Tensor, shown: Tensor) -> SeparateState:
        first = join_columns([self.lowered(shown), self.inputs(x, shown, self.columns())])
        return self._state(first, x, shown)

    def read_before(self, x: Tensor, position: int) -> SeparateState:
        if position or self.evidence is not None:
            return super().read_before(x, position)
        return self._state(None, self.typical, self.shown_at(0))

    def read_also(
        self, state: SeparateState, cell: Tensor, new: Tensor, column: int
    ) -> SeparateState:
        shown = new.new_ones(1)
        inputs = self.inputs(cell.unsqueeze(-1), shown, self.columns(column))
        later = state.later | {column: (cell, join_columns([self.lowered(shown), inputs]))}
        beliefs = state.beliefs and self.gaussian.also(state.beliefs, cell, new, column)
        return state._replace(later=later, beliefs=beliefs)

    def one(self, state: SeparateState, column: int) -> Predicted:
        digest, sources = self._digest_of(state, column)
        outputs = self.outputs_of(digest.features.unsqueeze(-2), sources, column)
        return self._predicted(digest, outputs, column)

    def draw(self, state: SeparateState, column: int, uniforms: Uniforms) -> Tensor:
        """Each row picks a member first, and only that one's network is run."""
        members = self.output_bias.shape[-2]
        can_deal = self.like.is_cpu and not (runtime.is_transformed() or self.weights_batch())
        if members == 1 or not can_deal:
            return super().draw(state, column, uniforms)
        member = (uniforms.choice * members).floor().clamp(max=members - 1)
        rest = uniforms._replace(choice=uniforms.choice * members - member)
        return self._of_members(*self._digest_of(state, column), column, member.long()).draw(rest)

    def one_in(
        self, state: SeparateState, column: int, rows: Tensor, member: Tensor
    ) -> Conditional:
        (features, log_odds, units, copied), sources = self._digest_of(state, column)
        select = functools.partial(of_rows, rows)
        digest = Digest(select(features), select(log_odds), units.map(select), select(copied))
        member = (member * self.output_bias.shape[-2]).long()
        return self._of_members(digest, sources, column, member)

    def _of_members(
        self, digest: Digest, sources: np.ndarray, column: int, member: Tensor
    ) -> Conditional:
        """Each row's conditional in its own ``member`` (...)."""
        if (members := self.output_bias.shape[-2]) == 1:
            outputs = self.outputs_of(digest.features.unsqueeze(-2), sources, column).squeeze(-2)
        else:
            dealt = ToMembers.of(member, members)
            spread = dealt.spread(digest.features)
            outputs = dealt.gathered(self.outputs_of(spread, sources, column))
        return self._predicted(digest, outputs.unsqueeze(-2), column)[0]

    def _known_terms(self, x: Tensor, in_order: bool) -> Tensor:
        """Complete rows go apart, since they share the Gaussian's factorisation."""
        reuse_freed_memory()
        terms = torch.zeros_like(x)
        known = ~x.isnan()
        complete = known.all(-1)
        for all_shown, which in ((True, complete), (False, ~complete)):
            if len(rows := which.nonzero()[:, 0]):
                padded = torch.cat([rows, rows[-1:].expand(-len(rows) % VECTORS)])
                shown = known[rows[0] if all_shown else padded]
                log_probs = self.rounded().shown_log_probs(x[padded], shown, in_order)
                terms[rows] = log_probs.where(shown, 0)[: len(rows)]
        return terms

    def shown_log_probs(self, x: Tensor, shown: Tensor, in_order: bool) -> Tensor:
        """Those (N, D) of the shown cells. The networks take fewer rows at once than a digest."""
        x = x.where(shown, self.typical)
        features, log_odds, units, copied = self.digest(x, shown, in_order)
        targets = Targets.of(self.schema, x, units, copied, features.dtype)
        size = max(rows_in_a_chunk(self) // VECTORS, 1) * VECTORS
        parts = []
        for start in range(0, len(x), size):
            rows = slice(start, start + size)
            outputs = self.outputs(features[rows, None], log_odds[rows, None], in_order)
            by_member = rows_of(targets, rows).log_probs(ahead(outputs))
            parts.append(log_mean(by_member.transpose(0, 1)).T)
        return torch.cat(parts)

    def _state(self, first: Tensor | None, x: Tensor, shown: Tensor) -> SeparateState:
        beliefs = self.gaussian.beliefs(x, shown) if len(self.linked) else None
        return SeparateState(first, x.where(shown, math.nan), {}, beliefs)

    def _digest_of(self, state: SeparateState, column: int) -> tuple[Digest, np.ndarray]:
        """One network's, and where (1, W) it finds each of its features."""
        columns = self.columns(column)
        normals = None
        log_odds = self.typical[:0]
        own = np.flatnonzero(self.indicators[0] == column)
        if state.beliefs is not None and columns.schema.any_scaled:
            normals = self.gaussian.normal(state.beliefs, column, self.like)
        elif state.beliefs is not None and len(own):
            log_odds = self.gaussian.log_odds(state.beliefs, own, self.like)
        shifts = self.shifts(log_odds, self.indicators[:, own])
        if column in self.term_table.target[0]:
            x = state.cells_of(np.arange(len(self.schema)))
            if normals is None:
                shifts = self.with_label_terms(shifts, x, ~x.isnan(), None, column)
            else:
                normals = self.with_number_terms(normals, x, ~x.isnan(), None, column)

        later = [k for k in self.wiring.read[column].tolist() if k in state.later]
        features = [self.hints(normals, columns), *(state.later[k][1] for k in later)]
        rest, sources = self.wiring.arranged(column, later, state.first is not None)
        if state.first is not None:
            features.append(take_columns(state.first, rest))

        copies = state.cells_of(quantised_columns(columns.schema).sources)
        units = self.output_units(normals, columns)
        return Digest(join_columns(features), shifts, units, copies), sources

    def _predicted(self, digest: Digest, outputs: Tensor, column: int) -> Predicted:
        schema = self.columns(column).schema
        labels = self.shifted_labels
        own = labels[:, labels[0] == column] - [[column], [0]]
        outputs = shifted_logits(schema, outputs, digest.log_odds.unsqueeze(-2), own)
        return Predicted(schema, outputs, digest.units, digest.copied)
