"""Any conditional of a joint distribution."""

import math
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._models.base import Autoregressive, Density
from .._models.ensemble import members_of, mix, responsibility
from .._models.nodes import states_of
from .._variables import MAX_STATES, Nominal
from .query import Query, Solution, moment_start, tally
from .solve import solve

PARTICLES = 10_000
LOW_ESS = 100  # below this, a probability can be off by 0.1


class Posterior:
    """What ``posterior`` returns: summaries, and a copy of the weights to sample from.

    Attributes:
        log_evidence: (...), the log-density of each row's known cells; -inf if they are impossible,
            in which case the unknown cells' probabilities and means are 0.
        exact: (...), whether everything about the row is exact. ``log_evidence`` alone is also
            exact wherever the unknowns that bear on the known cells can be summed.
        ess: (...), the effective number of independent draws; infinite where exact.

    Examples:
        >>> p = ar.posterior(ar.FVSBNModule(2)(), torch.tensor([torch.nan, 1.0]))
        >>> p.exact, p.ess, p.mean, p.sample((5,)).shape
        (tensor(True), tensor(inf), tensor([0.5000, 1.0000]), torch.Size([5, 2]))
    """

    def __init__(self, d: Density, evidence: Tensor, particles: int) -> None:
        self._d, self._layout, self._particles = d, d._layout, particles
        self._shape, self._dtype = d._shape(evidence), d._like.dtype
        self._x = evidence.to(self._dtype)
        # Results keep the known cells bit for bit, even those given in a wider dtype.
        self._evidence = evidence.to(torch.promote_types(evidence.dtype, self._dtype)).expand(
            *self._shape, -1
        )
        summaries = zip(*(self._summarize(member) for member in members_of(d)), strict=True)
        log_evidence, moments, ess, variance = (torch.stack(parts) for parts in summaries)
        self._share = share = responsibility(log_evidence)  # (members, N)
        self._moments = (share.unsqueeze(-1) * moments).sum(0)
        # The members' own errors, and those of the evidence that weighs them.
        error = share.square() * (1 / ess + 4 * (1 - share).square() * variance)
        self.log_evidence = mix(log_evidence).to(self._dtype).reshape(self._shape)
        self.exact = ess.isinf().all(0).reshape(self._shape)
        size = (1 / error.where(share > 0, 0).sum(0)).minimum(ess.new_tensor(particles * len(ess)))
        self.ess = size.reshape(self._shape).masked_fill(self.exact, math.inf).to(self._dtype)

    def probs(self, column: int | str) -> Tensor:
        """The probabilities (..., K) of a finite column's values, from the lowest up.

        Args:
            column: An index, or the name of a node.
        """
        column = self._layout.column(column)
        variable, start = self._layout.variables[column], moment_start(self._layout)
        if variable.states is None:
            raise ValueError(
                f"probs needs a finite variable, but {self._layout.label(column)} is {variable}; "
                "use mean or sample"
            )
        probs = self._moments[:, start[column] : start[column + 1]].reshape(
            *self._shape, variable.states
        )
        seen = self._evidence[..., column, None]
        return probs.where(seen.isnan(), seen == states_of(variable, probs)).to(self._dtype)

    @property
    def mean(self) -> Tensor:
        """The mean (..., D) of each cell; NaN for an unknown ``Nominal`` one, which has none."""
        start, means = moment_start(self._layout), []
        for column, variable in enumerate(self._layout):
            own = self._moments[:, start[column] : start[column + 1]]
            mean = own[:, 0] if variable.states is None else own @ states_of(variable, own)
            means.append(mean * math.nan if isinstance(variable, Nominal) else mean)
        return self._with_evidence(torch.stack(means, -1).view_as(self._evidence))

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Complete rows (*sample_shape, ..., D) with the known cells. It reruns the inference."""
        self._require_possible(self.log_evidence.flatten(), torch.arange(self._shape.numel()))
        count, rows = math.prod(sample_shape), self._shape.numel()
        x = self._x.new_empty(count, rows, len(self._layout))
        if x.numel():
            picked = torch.multinomial(self._share.T, count, replacement=True).T
            for k, member in enumerate(members_of(self._d)):
                query = Query(member, self._x, self._shape)
                for solution in self._solve(
                    query, max(self._particles, count) if self._particles else 0
                ):
                    wanted = picked[:, solution.rows] == k
                    self._require_possible(
                        solution.log_evidence.where(wanted.any(0), 0), solution.rows
                    )
                    drawn = torch.cat(list(_complete(query, solution, count)))
                    x[:, solution.rows] = drawn.where(wanted.unsqueeze(-1), x[:, solution.rows])
        return self._with_evidence(x.view(*sample_shape, *self._evidence.shape))

    def _solve(self, query: Query, particles: int) -> Iterator[Solution]:
        # Listing several completions for each particle is cheaper than moving the particles.
        states = max(MAX_STATES, min(8 * self._particles, 2**23 // len(self._layout)))
        return solve(query, particles, states, marginals=True)

    def _summarize(self, d: Autoregressive) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """One model's log-evidence, moments, effective size and evidence variance, row by row."""
        query, widths = Query(d, self._x, self._shape), np.diff(moment_start(self._layout))
        log_evidence, ess, variance = self._x.new_zeros(3, len(query.evidence), dtype=torch.float64)
        moments = ess.new_zeros(len(ess), widths.sum())
        for solution in self._solve(query, self._particles):
            rows, possible, own = (
                solution.rows,
                solution.log_evidence > -math.inf,
                solution.moments(),
            )
            log_evidence[rows], ess[rows], variance[rows] = (
                solution.log_evidence,
                solution.ess,
                solution.evidence_variance,
            )
            if (unsolved := possible & ~solution.solved.all(-1)).any():
                solved = solution.solved.repeat_interleave(
                    torch.as_tensor(widths, device=rows.device), -1
                )
                own = own.where(solved, self._estimate(query, solution))
                ess[rows[unsolved]] = ess[rows[unsolved]].clamp(max=self._particles)
            moments[rows] = own.where(possible[:, None], 0)
        return log_evidence, moments, ess, variance

    def _estimate(self, query: Query, solution: Solution) -> Tensor:
        """Moments from ancestral draws of the unsolved cells."""
        if not self._particles:
            raise ValueError(
                "particles=0 allows only exact answers, but some unknown cells cannot be summed"
            )
        owner = torch.arange(len(solution.rows), device=solution.rows.device)
        weight = solution.log_evidence.new_tensor(1 / self._particles)
        draws = _complete(query, solution, self._particles)
        return sum((tally(self._layout, x, weight, owner, len(owner)) for x in draws), weight * 0)

    def _with_evidence(self, x: Tensor) -> Tensor:
        return x.to(self._evidence.dtype).where(self._evidence.isnan(), self._evidence)

    @staticmethod
    def _require_possible(log_evidence: Tensor, rows: Tensor) -> None:
        if len(impossible := (log_evidence == -math.inf).nonzero()):
            raise ValueError(
                f"cannot sample: the evidence of row {int(rows[int(impossible[0])])} has "
                "probability zero, or, if it is not exact, is too rare for any particle to meet"
            )


def _complete(query: Query, solution: Solution, count: int) -> Iterator[Tensor]:
    """``count`` whole rows for each row of a solution, as chunks (n, R, D)."""
    d = query.model(solution.rows)
    for part in query.chunks(torch.arange(count), len(solution.rows)):
        x = solution.draw(len(part)).where(solution.solved, math.nan)
        yield x if solution.solved.all() else d._sweep(x, 0, len(query.layout))[0]


def posterior(d: Density, evidence: Tensor, *, particles: int = PARTICLES) -> Posterior:
    """The distribution of the unknown cells of each row, given its known ones.

    It is exact where the unknowns are finite and few, or a Bayesian network can eliminate them,
    and otherwise comes from sequential Monte Carlo. Under 100 effective draws get a warning.

    Args:
        d: Any model or ensemble of this library. Its batch shape broadcasts with the rows.
        evidence: Rows (..., D), with NaN in the unknown cells. Their patterns may differ.
        particles: For each row that is not exact. With 0, such a row raises instead.

    Examples:
        >>> d = ar.FVSBN(torch.tensor([[0.0, 0.0], [8.0, 0.0]]), torch.tensor([0.0, -4.0]))
        >>> ar.posterior(d, torch.tensor([torch.nan, 1.0])).probs(0)
        tensor([0.0180, 0.9820])
    """
    members_of(d)
    evidence = checks.array("evidence", evidence).detach().to(d._like.device, copy=True)
    checks.ends_with("evidence", evidence, d.event_shape)
    d._layout.check("evidence", evidence.to(d._like.dtype), missing=True)
    with torch.no_grad():
        result = Posterior(
            d._map(lambda tensor, _: tensor.detach().clone()),
            evidence,
            checks.whole("particles", particles, 0),
        )
    if (low := result.ess < LOW_ESS).any():
        warnings.warn(
            f"the effective sample size is below {LOW_ESS} in {int(low.sum())} of {low.numel()} "
            f"rows (lowest {float(result.ess.min()):.1f}), too low to trust; raise particles, or "
            "fit a model whose order puts the known cells first",
            stacklevel=2,
        )
    return result
