"""The marginal likelihood of rows that are known in part, and ``NanMasked`` over it."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._evidence import Cells, Evidence, cells_of
from .._models.base import Density, RowDistribution, joint_of
from .._models.joint import Joint
from .._tensors import log_mean
from .._variables import Noise
from .._variables.support import RowSupport
from .._variables.variable import MAX_STATES
from .exact.elimination import Eliminator
from .exact.enumeration import Enumerator
from .particles.solver import Sampler
from .query import Query
from .solver import Solver, solve


class NanMasked(RowDistribution):
    """A likelihood whose ``log_prob`` integrates unknown cells out. Its samples are complete.

    It scores rows with NaN, or an ``Evidence``, also as the ``obs`` of a Pyro site.

    A row is exact if the unknowns that bear on its known cells have at most 4,096 joint values, or
    if a Bayesian network can eliminate them. Any other gets the log of an unbiased estimate, a
    lower bound on average, with Fisher's identity for the gradient. That suits SVI but is silently
    wrong under NUTS, HMC and Laplace, so it warns once. Cells must be missing at random.

    Args:
        d: Any model or ensemble of this library.
        particles: For each estimated row. With 0, such a row raises instead.

    Examples:
        >>> d = ar.NanMasked(ar.FVSBN(torch.zeros(3, 3), torch.zeros(3)))
        >>> d.log_prob(torch.tensor([[torch.nan, 1, 0], [torch.nan] * 3])).exp()
        tensor([0.2500, 1.0000])
    """

    def __init__(self, d: Density, *, particles: int = 64) -> None:
        joint = joint_of(d)
        self.base_dist = d
        self.particles = checks.size("particles", particles, 0)
        self._warned: set[bool] = set()  # shared with expanded copies
        super().__init__(joint.chains, joint.batch_shape, joint.validate)

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        return RowSupport(self._schema, missing=True)

    def log_prob(self, value: Tensor | Evidence) -> Tensor:
        """The log-probability (...) of what is known of rows (..., D)."""
        if torch.jit.is_tracing():
            raise ValueError(
                "NanMasked refuses tracing, which would freeze one pattern of missing cells; "
                "use Trace_ELBO rather than JitTrace_ELBO, and jit_compile=False"
            )
        joint = self._joint
        if isinstance(value, Evidence):
            cells = cells_of("value", value, joint.schema, joint.like)
        else:
            cells = Cells(self._rows(value).to(joint.like.dtype))
        if joint.validate:
            joint.schema.check("value", cells.known, missing=True)
        result = log_marginal(joint, cells, evidence_solvers(Sampler(self.particles)), Noise())
        if result.estimated and not self._warned:
            self._warned.add(True)
            warnings.warn(
                "NanMasked is estimating some rows, so log_prob is random. That suits SVI, but not "
                "NUTS, HMC or Laplace; particles=0 raises instead.",
                stacklevel=1,  # one location, so that Python shows it once for a whole SVI run
            )
        return result.log_prob


class LogMarginal(NamedTuple):
    log_prob: Tensor  # (...)
    estimated: bool  # whether any of it came from particles


def evidence_solvers(sampler: Sampler, exact_states: int = MAX_STATES) -> list[Solver]:
    """The solvers, in order, for when only the probability of the evidence is wanted."""
    return [Eliminator(marginals=False), Enumerator(exact_states, marginals=False), sampler]


def log_marginal(
    joint: Joint, cells: Cells, solvers: Sequence[Solver], noise: Noise
) -> LogMarginal:
    """The log-probability of checked evidence."""
    shape = joint.shape_with(cells.known)
    if not shape.numel() or (cells.complete and cells.weights is None):
        unchecked = Joint(joint.chains, joint.batch_shape, validate=False)
        return LogMarginal(unchecked.log_prob(cells.known), estimated=False)
    joint.refuse_nan()
    estimated = False
    by_member = []
    for member, chain in enumerate(joint.chains):
        rows = []
        parts = []
        for solution in solve(Query.of(chain, cells, shape), solvers, noise.branch(member)):
            rows.append(solution.query.rows)
            parts.append(solution.log_evidence)
            estimated |= solution.particles > 0
        by_member.append(torch.cat(parts)[torch.cat(rows).argsort()].reshape(shape))
    log_prob = by_member[0] if len(by_member) == 1 else log_mean(torch.stack(by_member))
    return LogMarginal(log_prob.to(joint.like.dtype), estimated)
