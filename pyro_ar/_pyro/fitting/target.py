"""A Pyro model as the target of tempered SMC, over the row of an ``AutoNADE``."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from ..._chunks import chunk_size
from ..._inference.particles.metropolis import Candidate, ScoredPoints, Target
from ..._tensors import precise
from ..._variables import Noise, Schema
from ..batching import broadcasts, by_vmap, particle_plate
from ..guides.prior import Prior
from ..guides.sites import ContinuousSite, Site, SiteLayout, is_improper
from ..handlers import Given, plate_nesting, sample_sites
from ..objectives.enumeration import SumOut, is_enumerated, log_factors, require_guided
from ..objectives.subsamples import FixedSubsamples, covering
from .descent import parameters_in
from .hamiltonian import Hamiltonian
from .noncentring import NonCentring
from .svi import Problem

LEAST_HAMILTONIAN = 10  # continuous columns: with fewer and no hierarchy, cheaper moves do
WIDE_SPREAD = 3.0  # of asinh(x) for a number without a usable prior: 1 in 100 lies beyond 1,000

Scorer = Callable[[Tensor], Tensor]  # from rows (P, D) to their log prior and log joint (P, 2)


class ModelTarget(Target):
    """A model's log joint as a function of rows (P, D), with any enumerated sites summed out.

    Tempering starts from the model's prior. An improper or a very vague one gives no useful
    draws, so a wide distribution stands in for it, and the site's own counts as likelihood.

    Attributes:
        subsamples: What the log joint is a weighted sum over.
        seen: The subsamples of one run.
        parameters: The model's own, which are to be trained.
        terms: How many log-probabilities one run computes for a row.
        is_batched: Whether one run of the model can score many rows.
        hamiltonians: Its own moves, if it has any.
        power: That of the likelihood, for those moves. The caller keeps it up to date.
    """

    def __init__(self, problem: Problem, layout: SiteLayout, rows: Tensor) -> None:
        """``rows`` (2, D) are any at which the model runs."""
        self.model = functools.partial(problem.model, *problem.args)
        self.layout = layout
        self.schema = Schema.of(layout.variables)
        self.valid_row = rows[0]
        labels = [0 if variable.scaled else variable.states for variable in self.schema]
        self.states = torch.tensor(labels, device=rows.device)
        self.resolution = rows.new_tensor([variable.resolution for variable in self.schema])
        self.free = torch.ones_like(rows[:1], dtype=torch.bool)

        values = layout.values(rows[0])
        with FixedSubsamples() as fixed:
            trace = poutine.trace(Given(values)(self.model)).get_trace()
        self.seen = fixed.indices
        self.subsamples = covering(self.seen, 1)
        self.parameters = parameters_in(trace, problem.model)
        self.plate_nesting = plate_nesting(trace)
        continuous = [site.name for site, _ in layout if isinstance(site, ContinuousSite)]
        improper = [name for name in continuous if is_improper(trace.nodes[name])]
        self.prior = Prior(self.model, layout, self.plate_nesting, _wide_draw, replaced=improper)

        with fixed:
            trace = self._trace(values, self.plate_nesting)
        require_guided(trace, values)
        self.terms = sum(site["log_prob"].numel() for site in sample_sites(trace))
        self.chunk = chunk_size(self.terms)
        self.scorer = self._fastest_scorer(rows, trace)
        self.is_batched = self.scorer != self._one_by_one
        self.power = 0.0
        self.hamiltonians = self._hamiltonians(rows)
        self._turns = itertools.cycle(self.hamiltonians or [None])

    def validate(self, row: Tensor) -> None:
        """Let Pyro check the model and its data at one row (D,), if its validation is on."""
        self._trace(self.layout.values(row), self.plate_nesting)

    def propose(self, state: ScoredPoints, noise: Noise) -> Candidate | None:
        """Centred and non-centred moves take turns: neither suits all data (Yu and Meng, 2011)."""
        move = next(self._turns)
        return None if move is None else move.propose(state, self.power, noise)

    def score(self, x: Tensor) -> ScoredPoints:
        log_prior, log_joint = self._score(x[:, 0]).unsqueeze(-1).unbind(1)
        return ScoredPoints(x, log_prior, log_joint - log_prior)

    def log_joint(self, rows: Tensor) -> Tensor:
        """(P,), with respect to the rows' unconstrained coordinates."""
        return self._score(rows)[:, 1]

    def _hamiltonians(self, rows: Tensor) -> list[Hamiltonian]:
        columns = torch.nonzero(self.resolution == 0)[:, 0]
        noncentring = NonCentring.of(self.model, self.layout, rows)
        is_worth_it = len(columns) >= LEAST_HAMILTONIAN or (noncentring and self.is_batched)
        if not is_worth_it:
            return []
        moves = []
        for coordinates in [noncentring, None] if noncentring else [None]:
            move = Hamiltonian(self.score, columns, self.chunk, coordinates)
            with contextlib.suppress(RuntimeError):  # there is no derivative, as through NumPy
                move.at(rows[:, None], 1.0)
                moves.append(move)
        return moves

    def _score(self, rows: Tensor) -> Tensor:
        valid = self.schema.contains(rows).all(-1, keepdim=True)
        rows = rows.where(valid, self.valid_row)  # a model may index by a count
        with pyro.validation_enabled(False):  # a proposal may overflow, and is then rejected
            scores = torch.cat([self._guarded(chunk) for chunk in rows.split(self.chunk)])
        return scores.where(valid & scores.isfinite(), -math.inf)

    def _guarded(self, rows: Tensor) -> Tensor:
        """One row's singular covariance fails a whole batch, so bisect to find it."""
        try:
            return self._over_subsamples(self.scorer, rows)
        except torch.linalg.LinAlgError:
            if len(rows) == 1:
                return precise(rows.new_full((1, 2), -math.inf))
            return torch.cat([self._guarded(half) for half in rows.tensor_split(2)])

    def _over_subsamples(self, scorer: Scorer, rows: Tensor) -> Tensor:
        scores = []
        for subsample in self.subsamples:
            with subsample.fixed():
                scores.append(subsample.weight * scorer(rows))
        return torch.stack(scores).sum(0)

    def _fastest_scorer(self, rows: Tensor, trace: Trace) -> Scorer:
        """vmap comes first, but it shuts out the kernels of this library's distributions."""

        def fits_vmap() -> bool:
            try:
                with pyro.validation_enabled(False):
                    self._over_subsamples(self._by_vmap, rows)
            except Exception:  # as when the model branches on a latent, or writes into a tensor
                return False
            return True

        def fits_a_plate() -> bool:
            summing = SumOut(self.plate_nesting + 1, self.layout.sites)(self.model)
            return broadcasts(summing, self.plate_nesting, rows.device)

        ways = [(fits_vmap, self._by_vmap), (fits_a_plate, self._in_a_plate)]
        if any(_is_ours(site["fn"]) for site in sample_sites(trace)):
            ways.reverse()
        return next((scorer for fits, scorer in ways if fits()), self._one_by_one)

    def _by_vmap(self, rows: Tensor) -> Tensor:
        return by_vmap(lambda row: self._run(row, 1, self.plate_nesting)[0], rows)

    def _in_a_plate(self, rows: Tensor) -> Tensor:
        placed = rows.reshape(len(rows), *[1] * self.plate_nesting, -1)
        with particle_plate(len(rows), self.plate_nesting):
            return self._run(placed, len(rows), self.plate_nesting + 1)

    def _one_by_one(self, rows: Tensor) -> Tensor:
        return torch.cat([self._run(row, 1, self.plate_nesting) for row in rows])

    def _run(self, rows: Tensor, count: int, nesting: int) -> Tensor:
        """The log prior and the log joint (count, 2), from one run of the model."""

        def total(parts: Sequence[Tensor | float]) -> Tensor:
            tensors = [part for part in parts if isinstance(part, Tensor)]
            sums = [precise(part.reshape(count, -1).sum(-1).to(rows.device)) for part in tensors]
            return sum(sums, precise(rows.new_zeros(count)))

        trace = self._trace(self.layout.values(rows), nesting)
        sites = sample_sites(trace)
        jacobians = {s.name: s.log_jacobian(s.spread(rows[..., own])) for s, own in self.layout}
        log_joint = total([*(f.value for f in log_factors(trace, sites)), *jacobians.values()])

        wide = [(site, own) for site, own in self.layout if site.name in self.prior.replaced]
        for site, _ in wide:
            del jacobians[site.name]
        latents = [site for site in sites if site["name"] in jacobians]
        if any(site["log_prob"].dim() > nesting for site in latents):  # they read enumerated sites
            latents += filter(is_enumerated, sites)
        stand_ins = [_wide_log_prob(site, rows[..., own]) for site, own in wide]
        priors = [factor.value for factor in log_factors(trace, latents)]
        return torch.stack([total([*priors, *stand_ins, *jacobians.values()]), log_joint], -1)

    def _trace(self, values: dict[str, Tensor], nesting: int) -> Trace:
        model = Given(values)(SumOut(nesting, values)(self.model))
        trace = prune_subsample_sites(poutine.trace(model).get_trace())
        for site, _ in self.layout:
            if site.keeps_padding:  # which its prior then keeps from wandering off
                trace.nodes[site.name]["mask"] = None
        trace.compute_log_prob()
        return trace


def _is_ours(distribution: Any) -> bool:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return type(distribution).__module__.startswith("pyro_ar.")


def _wide_spread(site: Site) -> float:
    return 1.0 if site.constrained else WIDE_SPREAD


def _wide_draw(site: Site, noise: Tensor) -> Tensor:
    """Johnson's SU distribution, the sinh of a Gaussian, which spans many orders of magnitude."""
    return (_wide_spread(site) * noise).sinh()


def _wide_log_prob(site: Site, cells: Tensor) -> Tensor:
    """Up to a constant."""
    gaussian = cells.asinh()
    return -0.5 * (gaussian / _wide_spread(site)).square() - gaussian.cosh().log()
