"""Sequential Monte Carlo: weighted completions of some rows."""

import math

import numpy as np
import torch
from torch import Tensor

from .._tensors import choose, precise, take
from .._variables import Noise, Uniforms
from .proposal import Proposal, log_correction, tabulated
from .query import Query
from .sweeps import pieces, sweep_piece


class Population:
    """P particles for each of R rows. Once they have been run, their mean weight is unbiased.

    A hidden cell is drawn from its conditional, within its range or set, unless a proposal steers
    it. Known cells and the masses of restricted ones weigh the particles. A family is the
    descendants of one original particle.
    """

    def __init__(self, query: Query, count: int, proposal: Proposal | None = None) -> None:
        self.query = query
        self.proposal = proposal
        self.x = query.padded(query.essential).detach().repeat(count, 1, 1)  # (P, R, D)
        self.family = torch.arange(count, device=self.x.device)[:, None].repeat(1, len(query))
        self.log_fit = torch.zeros_like(precise(self.x[..., 0]))  # the evidence's part of a weight
        self.log_debt = torch.zeros_like(self.log_fit)  # and the proposal's
        self.pinned = False  # whether the first particle follows a given completion
        # Of a run without resampling: each cell's term, for a hidden one within its region or,
        # where windows steer it, the log-ratio of the steering to that.
        self.record: Tensor | None = None

    @property
    def log_weight(self) -> Tensor:
        return self.log_fit + self.log_debt

    @property
    def weight(self) -> Tensor:
        """Normalised weights (P, R); all 0 where no particle is possible."""
        return normalized(self.log_weight)

    @property
    def log_evidence(self) -> Tensor:
        return self.log_weight.logsumexp(0) - math.log(len(self.x))

    def pin(self, completions: Tensor) -> None:
        """Make the first particle follow ``completions`` (R, D), in a run without a proposal."""
        self.pinned = True
        self.x[0] = completions.where(self.query.hidden, self.x[0])

    def run(self, noise: Noise, stride: int | None) -> None:
        """Pass over the row, resampling every ``stride`` positions if the weights are uneven."""
        query = self.query
        schema = query.schema
        proposal = self.proposal
        windowed = set() if proposal is None else proposal.windowed_columns(schema)
        constrained = (query.known | query.restricted).any(0)
        end = int(torch.nonzero(take(constrained, schema.order)).max()) + 1
        if stride is None:
            stride = len(schema)
            self.record = torch.zeros_like(self.x)
        for start in range(0, end, stride):
            own = noise.branch(start)
            if start:
                self.resample(self._uneven(), own.branch(-1))
            stop = min(start + stride, len(schema))
            uniforms = schema.uniforms(self.x[..., start:stop], own)
            if proposal is not None:
                proposal.fill_tabulated(schema, self.x, schema.order[start:stop], own.branch(-2))
            for first, last in pieces(query, start, min(stop, end), windowed):
                part = uniforms.at(slice(first - start, last - start))
                self._advance(first, last, part, windowed, own)

    def resample(self, which: Tensor, noise: Noise, *, evenly: bool = False) -> None:
        """Resample some rows (R,), keeping their expected total weights.

        Steered particles owe for their steering before the evidence has rewarded them, so half of
        the places go by fit alone, unless the result is to be ``evenly`` weighted.
        """
        if not len(row := torch.nonzero(which)[:, 0]):
            return
        count = len(self.x)
        chance = normalized(self.log_weight[:, row])
        if not evenly:
            chance = (chance + normalized(self.log_fit[:, row])) / 2
        if self.pinned:  # only independent choices stay valid if one is overridden
            parent = choose(chance, noise.uniform(chance))
            parent[0] = 0
        else:
            steps = torch.arange(count, device=row.device)[:, None]
            parent = choose(chance, (steps + noise.uniform(chance[:1])) / count)
        log_copies = (count * chance.gather(0, parent)).log()
        log_fit = self.log_fit[parent, row] - log_copies
        self.log_fit[:, row] = log_fit.where(log_copies > -math.inf, -math.inf)
        self.log_debt[:, row] = self.log_debt[parent, row]
        self.x[:, row] = self.x[parent, row]
        self.family[:, row] = self.family[parent, row]

    def _uneven(self) -> Tensor:
        concentration = self.weight.square().sum(0)
        if self.proposal is not None:
            concentration = concentration.minimum(normalized(self.log_fit).square().sum(0))
        return concentration > 2 / len(self.x)

    def _advance(
        self, start: int, stop: int, uniforms: Uniforms, windowed: set[int], noise: Noise
    ) -> None:
        query = self.query
        columns = query.schema.order[start:stop]
        window_ratio = None
        if self.proposal is not None and (first := int(columns[0])) in windowed:
            window_ratio = self.proposal.fill_window(query, self.x, first, noise.branch(first))
        self.x, conditionals = sweep_piece(query, self.x, start, stop, uniforms)
        terms = query.terms(conditionals, self.x, query.essential, columns)
        hidden = take(query.hidden, columns)

        log_mass = torch.zeros_like(terms)
        last = int(columns[-1])
        if last in query.restricted_columns and hidden[:, -1].any():
            mass = conditionals[len(columns) - 1].log_mass(query.cells.regions[last])
            log_mass[..., -1] = mass.where(query.restricted[:, last], 0)
        self.log_fit += log_mass.where(hidden, terms).sum(-1)
        if self.proposal is not None:
            self._charge(self.proposal, columns, terms - log_mass, log_mass, window_ratio)

    def _charge(
        self,
        proposal: Proposal,
        columns: np.ndarray,
        own: Tensor,
        log_mass: Tensor,
        window_ratio: Tensor | None,
    ) -> None:
        """Weigh for steering some columns, whose log-probabilities in their regions are ``own``."""
        schema = self.query.schema
        log_ratio = proposal.table_log_probs(schema, self.x, columns) - own
        if window_ratio is not None:
            log_ratio[..., 0] = window_ratio + log_mass[..., 0]
        debt = log_correction(take(proposal.share, columns), log_ratio).sum(-1)
        alive = debt > -math.inf  # and not NaN
        self.log_debt += debt.where(alive, 0)
        self.log_fit.masked_fill_(~alive, -math.inf)
        if self.record is not None:
            listed = torch.as_tensor(tabulated(schema)[columns], device=own.device)
            index = torch.as_tensor(columns, device=own.device)
            numeric = take(self.query.hidden, columns) & ~listed
            self.record[..., index] = log_ratio.to(own.dtype).where(numeric, own)


def normalized(log_weight: Tensor) -> Tensor:
    """Weights (P, R) that sum to 1, or are all 0."""
    return (log_weight - log_weight.logsumexp(0)).exp().nan_to_num(0)
