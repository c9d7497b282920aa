"""How a table with a graph answers questions, through ``posterior``'s solvers."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ..._evidence import Cells
from ..._inference.answers import events, quantiles
from ..._inference.answers.mixture import MixturePosterior
from ..._inference.marginal import evidence_solvers, log_marginal
from ..._inference.particles.solver import Sampler
from ..._inference.particles.weighting import WeightingSampler
from ..._inference.posterior import warn_of_low_ess
from ..._models.base import Density, joint_of
from ..._models.joint import Joint
from ..._networks.chain import NetworkChain
from ..._variables import Noise, Region
from ..columns.column import ColumnDistribution
from .blankets import Blanket

Marginals = Callable[[int, Tensor], ColumnDistribution]  # of a column, in some of the rows


class Inference:
    """The methods of ``AnyOrderSolver``, which describes them, for a model with one order.

    Unknown cells are summed out, or estimated with particles.
    """

    def __init__(self, d: Density | Joint, particles: int, warns: bool = True) -> None:
        self.joint = d if isinstance(d, Joint) else joint_of(d)
        self.particles = particles
        self.warns = warns  # of rows with few effective particles

    def scores(self, x: Tensor) -> Tensor:
        solvers = evidence_solvers(WeightingSampler(self.particles))
        return log_marginal(self.joint, Cells(x), solvers, Noise(0, shared=True))

    def given_earlier(self, x: Tensor) -> Tensor:
        terms = torch.zeros_like(x)
        holed = x.isnan().any(-1)
        terms[~holed] = self.joint.log_conditionals(x[~holed])
        prefix = x[holed]
        total = self.scores(prefix)
        for column in reversed(self.joint.schema.order.tolist()):  # hide one more cell each time
            known = ~prefix[:, column].isnan()
            prefix[:, column] = math.nan
            earlier = total.masked_scatter(known, self.scores(prefix[known]))
            terms[holed, column] = total - earlier
            total = earlier
        return terms

    def given_others(self, x: Tensor) -> Tensor:
        terms = torch.zeros_like(x)
        pending = ~x.isnan()
        if isinstance(chain := self.joint.chains[0], NetworkChain):
            for column in range(x.shape[-1]):
                blanket = Blanket.of(chain, x, column)
                if (rows := pending[:, column] & blanket.is_known).any():
                    terms[rows, column] = blanket.select(rows).log_prob()
                    pending[rows, column] = False
        total = x.new_zeros(len(x))
        total[pending.any(-1)] = self.scores(x[pending.any(-1)])
        for column in pending.any(0).nonzero()[:, 0].tolist():
            rows = pending[:, column]
            others = x[rows]
            others[:, column] = math.nan
            terms[rows, column] = total[rows] - self.scores(others)
        return terms

    def marginals(self, cells: Cells, careful: bool) -> Marginals:
        mixture = self._mixture(cells, careful, Noise(0, shared=True))
        if cells.regions:
            mixture.require_possible("answer")
        return lambda column, rows: Inferred(mixture, column, rows)

    def marginal(self, cells: Cells, column: int, careful: bool) -> ColumnDistribution:
        engine, cells, column = self._around(cells, column)
        rows = torch.ones_like(cells.known[:, 0], dtype=torch.bool)
        return engine.marginals(cells, careful)(column, rows)

    def probability(self, cells: Cells, event: Mapping[int, Region], careful: bool) -> Tensor:
        engine = self
        if len(event) == 1:
            ((column, region),) = event.items()
            engine, cells, column = self._around(cells, column)
            event = {column: region}
        mixture = engine._mixture(cells, careful, Noise(0, shared=True))
        mixture.require_possible("find a probability")
        return events.probability(mixture, event, mixture.shape)

    def sample(self, cells: Cells, count: int, noise: Noise) -> Tensor:
        if not cells.regions and cells.known.isnan().all():
            return self.joint.sample(torch.Size([count, len(cells)]), noise)
        if len(cells) == 1:  # its many draws should differ, and only moves part a particle's copies
            return self._mixture(cells, True, noise, Sampler).sample(count, noise)
        return self._mixture(cells, False, noise).sample(count, noise)

    def _around(self, cells: Cells, column: int) -> tuple[Self, Cells, int]:
        """The same question about one column, put to those nodes alone that bear on it."""
        chain = self.joint.chains[0]
        if cells.regions or not len(cells) or not isinstance(chain, NetworkChain):
            return self, cells, column
        x = chain.settle(cells.known)
        network, own, place = Blanket.of(chain, x, column).subnetwork()
        own[:, place] = x[:, column]  # which may be given, or set by an intervention
        engine = copy.copy(self)
        engine.joint = Joint((network,), own.shape[:1], validate=False)
        return engine, Cells(own), place

    def _mixture(
        self, cells: Cells, careful: bool, noise: Noise, sampler: type[Sampler] = WeightingSampler
    ) -> MixturePosterior:
        particles = None if careful else self.particles
        mixture = MixturePosterior(self.joint, cells, particles, noise, False, sampler)
        if self.warns:
            warn_of_low_ess(mixture.ess)
        return mixture


@dataclass(frozen=True)
class Inferred:
    """A ``ColumnDistribution`` of a posterior."""

    mixture: MixturePosterior
    column: int
    rows: Tensor

    def probs(self) -> Tensor:
        return self.mixture.probs(self.column)[self.rows]

    def moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = (own[self.rows, self.column] for own in self.mixture.mean_and_variance())
        known = self.mixture.known[self.rows, self.column]
        return mean.where(known.isnan(), known), variance.where(known.isnan(), 0)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        wanted = self.mixture.centre.new_tensor(levels)
        return quantiles.quantiles(self.mixture, self.column, wanted)[self.rows]

    def cdf(self, x: Tensor) -> Tensor:
        """At values (P, N), for all the posterior's rows."""
        return quantiles.cdf(self.mixture, self.column, x)
