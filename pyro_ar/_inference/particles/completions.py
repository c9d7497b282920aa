"""The hidden cells of some rows, as a target for tempering and for Metropolis moves."""

import math
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..._tensors import precise, take, widened
from ..._variables import Noise
from ..._variables.quantised.nearest import drawable
from ..._variables.row import Conditionals
from ..query import Query
from .metropolis import Candidate, ScoredPoints, Target, uniforms
from .proposal import Proposal, label_states

# A point mass amid a density counts as a bump this narrow, so that no small step leaves it.
LOG_POINT_WIDTH = -50.0


class Completions(Target):
    """The path from a ``proposal``, as the prior, to the posterior of a query's hidden cells.

    The likelihood is then the importance weight. Without a proposal, the hidden cells follow their
    own conditionals. A cell with few values is a label. Any other is continuous to the sampler: a
    value on a grid is spread evenly over its bin, and ``values`` rounds it back.
    """

    def __init__(self, query: Query, proposal: Proposal | None = None) -> None:
        self.query = query
        self.proposal = proposal
        schema = query.schema
        like = precise(query.typical)
        states = label_states(schema)
        self.states = torch.as_tensor(states, device=like.device)
        self.first = like.new_tensor(schema.first)
        self.resolution = torch.zeros_like(self.first)
        self.bin_width = like.new_tensor([v.resolution for v in schema]) * (self.states == 0)
        # Numbers on an uneven grid can only be redrawn.
        uneven = [not v.resolution and v.support.is_discrete for v in schema]
        self.free = query.hidden & ~torch.tensor(uneven, device=like.device)
        self.numeric = query.hidden & (self.states == 0)

    def select(self, index: Tensor) -> Self:
        if len(index) == len(self.query):
            return self
        return type(self)(self.query.select(index), self.proposal and self.proposal.select(index))

    def draw(self, count: int, noise: Noise) -> Tensor:
        """Independent points (count, R, D) from the proposal."""
        query = self.query
        x = precise(query.padded(query.essential).detach()).repeat(count, 1, 1)
        if self.proposal is not None:
            x = self.proposal.fill(x, noise.branch(0))
        drawn = query.complete(self.values(x).masked_fill(x.isnan(), math.nan), noise.branch(1))
        return self.spread(drawn, noise.branch(2)).where(x.isnan(), x)

    def spread(self, values: Tensor, noise: Noise) -> Tensor:
        """Points (P, R, D) for completions, each at a random place in its bins."""
        if not self.bin_width.any():
            return precise(values)
        return precise(values) + self.bin_width * self.numeric * (noise.uniform(values) - 0.5)

    def values(self, x: Tensor) -> Tensor:
        """The completions (P, R, D) that are nearest to some points."""
        schema = self.query.schema
        x = x.to(self.query.typical.dtype)
        if not self.numeric.any():
            return x
        numbers = widened(x).nan_to_num()
        nearest = schema.join([drawable(v, schema.cells(numbers, v)) for v in schema.groups])
        return nearest.to(x.dtype).where(self.numeric, x)

    def score(self, x: Tensor) -> ScoredPoints:
        values = self.values(x)
        columns = np.arange(len(self.query.schema))
        return self._scored(x, values, self.query.model.conditionals(values), columns)

    def propose(self, state: ScoredPoints, noise: Noise) -> Candidate:
        """Redraw a run of hidden cells from their own conditionals.

        That moves strongly coupled cells together, where no one of them could move alone.
        """
        query = self.query
        schema = query.schema
        count = query.hidden.sum(-1)  # (R,)
        number = take(take(query.hidden, schema.order).cumsum(-1), schema.rank) - 1
        for_length, for_place = uniforms(state.x, 2, noise)
        length = ((count + 1) ** for_length).floor().unsqueeze(-1)  # log-uniform
        first = (for_place.unsqueeze(-1) * (count[:, None] + length - 1)).floor() - length + 1
        block = query.hidden & (number >= first) & (number < first + length)

        blank = self.values(state.x).masked_fill(block, math.nan)
        if query.restricted_columns:
            values = query.complete(blank, noise)
            new = self.score(self.spread(values, noise).where(block, state.x))
        else:  # the sweep has the conditionals already
            swept = query.model.sweep(blank, 0, len(schema), schema.uniforms(blank, noise))
            x = self.spread(swept.rows, noise).where(block, state.x)
            new = self._scored(x, swept.rows, swept.conditionals, schema.order)
        assert new.terms is not None and state.terms is not None
        return Candidate(new, (state.terms - new.terms).where(block, 0).sum(-1))

    def _scored(
        self, x: Tensor, values: Tensor, conditionals: Conditionals, columns: np.ndarray
    ) -> ScoredPoints:
        """From the conditionals of all the ``columns``, in that order.

        Its ``terms`` are each cell's log-probability; for a hidden one, within its range or set.
        """
        query = self.query
        terms = query.terms(conditionals, values, query.essential, columns)
        log_mass = query.log_masses(conditionals, terms, columns)
        place = np.argsort(columns)
        terms = precise(take(terms, place))
        if self.numeric.any():
            terms = self._densities(x, values, terms, conditionals, place)
        own = terms - take(log_mass, place) if query.restricted_columns else terms
        own = own.where(query.hidden, 0)
        log_prior = own.sum(-1)
        if self.proposal is not None:
            log_prior = log_prior + self.proposal.log_ratio(x, own)
        return ScoredPoints(x, log_prior, terms.sum(-1) - log_prior, own.where(query.hidden, terms))

    def _densities(
        self,
        x: Tensor,
        values: Tensor,
        terms: Tensor,
        conditionals: Conditionals,
        place: np.ndarray,
    ) -> Tensor:
        """The ``terms``, with a density for each hidden number, whatever its point masses."""
        log_width = self.bin_width.log().where(self.bin_width > 0, 0)
        densities = terms - log_width
        for column in torch.nonzero(self.numeric.any(0))[:, 0].tolist():
            variable = self.query.schema.variables[column]
            if variable.has_point_masses and not variable.discrete:
                value = values[..., column]
                log_mass = precise(conditionals[int(place[column])].log_mass_between(value, value))
                if variable.resolution:
                    density = log_mass - log_width[column]
                else:
                    density = (log_mass - LOG_POINT_WIDTH).maximum(terms[..., column])
                densities[..., column] = density
        inside = (x.to(values.dtype) - values).abs() <= self.bin_width / 2
        return densities.where(inside & (terms > -math.inf), -math.inf).where(self.numeric, terms)
