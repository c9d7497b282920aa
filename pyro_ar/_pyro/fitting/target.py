"""A Pyro model as the target of tempered SMC, over the row of an ``AutoNADE``."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor
from torch.distributions import Independent

from ..._inference.particles.metropolis import Candidate, ScoredPoints, Target
from ..._tensors import precise
from ..._variables import Noise, Schema
from ..guides.prior_traces import is_vague, plate_nesting
from ..guides.sites import ContinuousSite, Site
from ..objectives.enumeration import SumOut, is_enumerated, log_factors, require_guided
from ..objectives.subsamples import FixedSubsamples, WeightedSubsample
from .hamiltonian import Hamiltonian
from .svi import Problem, parameters_in, vectorized_nesting

CHUNK_TERMS = 2**20  # log-probabilities, over all the particles of one run of the model
LEAST_HAMILTONIAN = 10  # continuous columns: with fewer, cheaper moves do as well
WIDE_SPREAD = 3.0  # of asinh(x) for a number without a usable prior: 1 in 100 lies beyond 1,000

Scorer = Callable[[Tensor], Tensor]  # from rows (P, D) to their log prior and log joint (P, 2)


class ModelTarget(Target):
    """A model's log joint as a function of rows (P, D), with any enumerated sites summed out.

    Tempering starts from the model's prior. An improper or a very vague one gives no useful
    draws, so a wide distribution stands in for it, and the site's own counts as likelihood.

    Attributes:
        subsamples: What the log joint is a weighted sum over.
        seen: The subsamples of one run.
        has_parameters: Whether the model has parameters of its own to train.
        terms: How many log-probabilities one run computes for a row.
        is_batched: Whether one run of the model can score many rows.
    """

    def __init__(self, problem: Problem, columns: list[tuple[Site, slice]], rows: Tensor) -> None:
        """``rows`` (2, D) are any at which the model runs."""
        self.problem = problem
        self.columns = columns
        self.schema = Schema.of([variable for site, _ in columns for variable in site.variables])
        self.valid_row = rows[0]
        labels = [0 if variable.scaled else variable.states for variable in self.schema]
        self.states = torch.tensor(labels, device=rows.device)
        self.resolution = rows.new_tensor([variable.resolution for variable in self.schema])
        self.free = torch.ones_like(rows[:1], dtype=torch.bool)

        values = _values(columns, rows[0])
        with FixedSubsamples() as fixed:
            trace = poutine.trace(_Given(values)(problem.model)).get_trace(*problem.args)
        self.seen = fixed.indices
        self.subsamples = [WeightedSubsample(self.seen, 1.0)]
        self.has_parameters = bool(parameters_in(trace, problem.model))
        self.plate_nesting = plate_nesting(trace)
        self.wide: list[tuple[Site, slice]] = [
            (site, own)
            for site, own in columns
            if isinstance(site, ContinuousSite) and _is_improper(trace.nodes[site.name])
        ]

        with fixed:
            trace = self._trace(values, self.plate_nesting)
        require_guided(trace, values)
        self.terms = sum(site["log_prob"].numel() for site in _sample_sites(trace))
        self.chunk = max(CHUNK_TERMS // self.terms, 1)
        self.broadcasts = vectorized_nesting(problem) is not None
        self.scorer = self._fastest_scorer(rows)
        self.is_batched = self.scorer != self._one_by_one
        self.hamiltonian = self._hamiltonian(rows)

    def validate(self, row: Tensor) -> None:
        """Let Pyro check the model and its data at one row (D,), if its validation is on."""
        self._trace(_values(self.columns, row), self.plate_nesting)

    def set_power(self, power: float) -> None:
        """Tell the target's own move how far tempering has come."""
        if self.hamiltonian is not None:
            self.hamiltonian.power = power

    def propose(self, state: ScoredPoints, noise: Noise) -> Candidate | None:
        return None if self.hamiltonian is None else self.hamiltonian.propose(state, noise)

    def score(self, x: Tensor) -> ScoredPoints:
        log_prior, log_joint = self._score(x[:, 0]).unsqueeze(-1).unbind(1)
        return ScoredPoints(x, log_prior, log_joint - log_prior)

    def log_joint(self, rows: Tensor) -> Tensor:
        """(P,), with respect to the rows' unconstrained coordinates."""
        return self._score(rows)[:, 1]

    @torch.no_grad()
    def draw_prior(self, count: int) -> Tensor:
        """Independent rows (count, D) from where tempering starts."""
        rows = self._draw(count)
        wide = [site for site, _ in self.wide]
        vague = [(s, own) for s, own in self.columns if s.constrained and is_vague(rows[:, own])]
        if vague := [(site, own) for site, own in vague if site not in wide]:
            self.wide += vague
            rows = self._draw(count)
        return rows

    def _hamiltonian(self, rows: Tensor) -> Hamiltonian | None:
        columns = torch.nonzero(self.resolution == 0)[:, 0]
        if len(columns) < LEAST_HAMILTONIAN:
            return None
        try:
            self._gradient(rows[:, None], 1.0)
        except RuntimeError:  # the model has no derivative, as when it calls NumPy
            return None
        return Hamiltonian(self._gradient, columns)

    @torch.enable_grad()
    def _gradient(self, x: Tensor, power: float) -> tuple[ScoredPoints, Tensor]:
        states, gradients = [], []
        for chunk in x.split(self.chunk):
            chunk = chunk.detach().requires_grad_()
            state = self.score(chunk)
            tempered = state.log_prior + power * state.log_likelihood
            gradients.append(torch.autograd.grad(tempered.sum(), chunk)[0])
            states.append(state.map(Tensor.detach))
        return states[0].map(lambda *parts: torch.cat(parts), *states[1:]), torch.cat(gradients)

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
        for indices, weight in self.subsamples:
            with FixedSubsamples(indices):
                scores.append(weight * scorer(rows))
        return torch.stack(scores).sum(0)

    def _fastest_scorer(self, rows: Tensor) -> Scorer:
        if self.broadcasts:
            return self._in_a_plate
        try:
            with pyro.validation_enabled(False):
                self._over_subsamples(self._by_vmap, rows)
        except Exception:  # as when the model branches on a latent, or writes into a tensor
            return self._one_by_one
        return self._by_vmap

    def _in_a_plate(self, rows: Tensor) -> Tensor:
        with self._plate(rows) as placed:
            return self._run(placed, len(rows), self.plate_nesting + 1)

    def _by_vmap(self, rows: Tensor) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(self._run)(rows, count=1, nesting=self.plate_nesting)[:, 0]

    def _one_by_one(self, rows: Tensor) -> Tensor:
        return torch.cat([self._run(row, 1, self.plate_nesting) for row in rows])

    @contextlib.contextmanager
    def _plate(self, rows: Tensor) -> Any:
        """A plate of particles outside the model's own, and the rows laid along it."""
        with pyro.plate("_particles", len(rows), dim=-1 - self.plate_nesting):
            yield rows.reshape(len(rows), *[1] * self.plate_nesting, -1)

    def _run(self, rows: Tensor, count: int, nesting: int) -> Tensor:
        """The log prior and the log joint (count, 2), from one run of the model."""

        def total(parts: Sequence[Tensor | float]) -> Tensor:
            tensors = [part for part in parts if isinstance(part, Tensor)]
            sums = [precise(part.reshape(count, -1).sum(-1).to(rows.device)) for part in tensors]
            return sum(sums, precise(rows.new_zeros(count)))

        trace = self._trace(_values(self.columns, rows), nesting)
        sites = _sample_sites(trace)
        jacobians = {s.name: s.log_jacobian(s.spread(rows[..., own])) for s, own in self.columns}
        log_joint = total([*(f.value for f in log_factors(trace, sites)), *jacobians.values()])

        for site, _ in self.wide:
            del jacobians[site.name]
        latents = [site for site in sites if site["name"] in jacobians]
        if any(site["log_prob"].dim() > nesting for site in latents):  # they read enumerated sites
            latents += filter(is_enumerated, sites)
        stand_ins = [_wide_log_prob(site, rows[..., own]) for site, own in self.wide]
        priors = [factor.value for factor in log_factors(trace, latents)]
        return torch.stack([total([*priors, *stand_ins, *jacobians.values()]), log_joint], -1)

    def _trace(self, values: dict[str, Tensor], nesting: int) -> Trace:
        model = _Given(values)(SumOut(nesting, values)(self.problem.model))
        trace = prune_subsample_sites(poutine.trace(model).get_trace(*self.problem.args))
        trace.compute_log_prob()
        return trace

    def _draw(self, count: int) -> Tensor:
        rows = self.valid_row.repeat(count, 1)
        for site, own in self.wide:
            rows[:, own] = _wide_draw(site, rows[:, own])
        with pyro.validation_enabled(False):
            if not self.broadcasts:
                return torch.cat([self._draw_the_rest(row, 1) for row in rows])
            drawn = []
            for chunk in rows.split(self.chunk):
                with self._plate(chunk) as placed:
                    drawn.append(self._draw_the_rest(placed, len(chunk)))
            return torch.cat(drawn)

    def _draw_the_rest(self, rows: Tensor, count: int) -> Tensor:
        """Rows (count, D) whose sites with a usable prior are drawn from it."""
        values = _values(self.wide, rows)
        with contextlib.suppress(_AllDrawn), _Drawing(values, {s.name for s, _ in self.columns}):
            self.problem.model(*self.problem.args)
        cells = [site.cells(values[site.name]).reshape(count, -1) for site, _ in self.columns]
        drawn = torch.cat([part.to(rows) for part in cells], -1)
        for _, own in self.wide:  # whose values may have overflowed
            drawn[:, own] = rows.reshape(count, -1)[:, own]
        return drawn


class _Given(Messenger):
    """Gives latent sites their values, without making them observed."""

    def __init__(self, values: dict[str, Tensor]) -> None:
        super().__init__()
        self.values = values

    def _pyro_sample(self, msg: Any) -> None:
        if msg["name"] in self.values and not msg["is_observed"]:
            msg["value"] = self.values[msg["name"]]


class _AllDrawn(Exception):
    """Ends a run of the model before its likelihood, which is of no interest."""


class _Drawing(_Given):
    """Adds the values of the ``wanted`` sites to those given, and then ends the run."""

    def __init__(self, values: dict[str, Tensor], wanted: set[str]) -> None:
        super().__init__(values)
        self.wanted = wanted

    def _pyro_post_sample(self, msg: Any) -> None:
        self.values[msg["name"]] = msg["value"]
        if self.wanted <= self.values.keys():
            raise _AllDrawn


def _values(columns: list[tuple[Site, slice]], rows: Tensor) -> dict[str, Tensor]:
    return {site.name: site.value(site.spread(rows[..., own])) for site, own in columns}


def _sample_sites(trace: Trace) -> list[Any]:
    return [
        site for site in prune_subsample_sites(trace).nodes.values() if site["type"] == "sample"
    ]


def _is_improper(site: Any) -> bool:
    """Whether a site's prior cannot be drawn from, or is masked, which makes it flat."""
    prior = site["fn"]
    while isinstance(prior, Independent):
        prior = prior.base_dist
    try:
        prior.sample()
    except NotImplementedError:
        return True
    return isinstance(prior, MaskedDistribution) or site["mask"] is not None


def _wide_spread(site: Site) -> float:
    return 1.0 if site.constrained else WIDE_SPREAD


def _wide_draw(site: Site, like: Tensor) -> Tensor:
    """Johnson's SU distribution, the sinh of a Gaussian, which spans many orders of magnitude."""
    return (_wide_spread(site) * torch.randn_like(like)).sinh()


def _wide_log_prob(site: Site, cells: Tensor) -> Tensor:
    """Up to a constant."""
    gaussian = cells.asinh()
    return -0.5 * (gaussian / _wide_spread(site)).square() - gaussian.cosh().log()
