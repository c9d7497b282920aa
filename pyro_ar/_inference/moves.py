"""MCMC moves that leave the posterior as it is, and let copies of one particle part ways."""

import math

import torch
from torch import Tensor

from .._tensors import take, widened
from .._variables import Noise
from .._variables.families import GAUSSIAN
from .query import Query


class Walkers:
    """P Markov chains (P, R, D) for each of a query's rows, over its hidden cells."""

    def __init__(self, query: Query, x: Tensor) -> None:
        self.query = query
        self.x = x
        self.terms = query.score(x, query.essential)
        schema = query.schema
        self.unknowns = query.hidden.sum(-1)  # (R,)
        number = take(take(query.hidden, schema.order).cumsum(-1), schema.rank) - 1
        self.number = number.where(query.hidden, -len(schema) - 1)  # of each hidden cell, in order

    def redraw_block(self, noise: Noise) -> None:
        """Propose a run of hidden cells from their own conditionals, which cancel in the ratio.

        A run moves strongly coupled cells together, where no one of them could move alone.
        """
        query = self.query
        schema = query.schema
        for_length, for_place, coin = self._uniforms(3, noise)
        length = ((self.unknowns + 1) ** for_length).floor()  # log-uniform
        first = (for_place * (self.unknowns + length - 1)).floor() - length + 1
        block = (self.number >= first[..., None]) & (self.number < (first + length)[..., None])
        blank = self.x.masked_fill(block, math.nan)
        x, conditionals = query.model.sweep(blank, 0, len(schema), schema.uniforms(blank, noise))
        terms = take(query.terms(conditionals, x, query.essential, schema.order), schema.rank)
        cancels = block & (terms > -math.inf)  # a cell outside its region does not
        log_ratio = (terms - self.terms).masked_fill(cancels, 0).sum(-1)
        self._accept(x, terms, coin.log() < log_ratio)

    def nudge_cell(self, turn: int, noise: Noise) -> None:
        """Make a symmetric proposal for one hidden cell, taking them in turn.

        A finite cell takes any other value, which for a binary one is Gibbs sampling. Any other
        takes a step of up to three times the particles' spread.
        """
        query = self.query
        schema = query.schema
        row = query.index
        column = (self.number == (turn % self.unknowns)[:, None]).long().argmax(-1)  # (R,)
        states = torch.as_tensor(schema.states, device=row.device)[column]
        first = torch.as_tensor(schema.first, device=row.device)[column]
        discrete = torch.as_tensor(schema.discrete, device=row.device)[column]
        for_value, for_size, coin = self._uniforms(3, noise)
        old = widened(self.x[:, row, column])

        skipped = 1 + (for_value * (states - 1)).floor()
        another = first + (old - first + skipped) % states.clamp(min=1)

        collapsed = (old == old[0]).all(0)
        spread = old.std(0, correction=0) + discrete + 1e-3 * old[0].abs() * collapsed
        step = GAUSSIAN.deviate(for_value) * 3 * spread * 0.03**for_size
        nearby = old + step.round().where(discrete, step)

        x = self.x.clone()
        x[:, row, column] = another.where(states > 0, nearby).to(x.dtype)
        terms = query.score(x, query.essential)
        self._accept(x, terms, coin < (terms - self.terms).sum(-1).sigmoid())

    def _uniforms(self, count: int, noise: Noise) -> tuple[Tensor, ...]:
        return noise.uniform(self.x[..., :1].expand(-1, -1, count)).unbind(-1)

    def _accept(self, x: Tensor, terms: Tensor, accepted: Tensor) -> None:
        self.x = x.where(accepted[..., None], self.x)
        self.terms = terms.where(accepted[..., None], self.terms)
