"""The likelihood of rows with missing cells."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._layout import RowSupport
from .._models.base import Density, RowDistribution
from .._models.ensemble import members_of, mix
from .._variables import MAX_STATES
from .particles import Particles
from .query import Query
from .solve import solve


class NanMasked(RowDistribution):
    """A likelihood whose ``log_prob`` integrates NaN cells out. Its samples are complete rows.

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
        members_of(d)
        self.base_dist, self._like = d, d._like
        self.particles = checks.whole("particles", particles, 0)
        self._warned: set[bool] = set()  # shared with expanded copies
        super().__init__(d._layout, d.batch_shape, d._validate_args)

    @constraints.dependent_property(event_dim=1)
    def support(self) -> constraints.Constraint:
        return RowSupport(self._layout, missing=True)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Complete rows (*sample_shape, *batch_shape, D)."""
        return self.base_dist.expand(self.batch_shape).sample(tuple(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density (...) of the known cells of rows (..., D)."""
        if torch.jit.is_tracing():
            raise ValueError(
                "NanMasked refuses tracing, which would freeze one pattern of missing cells; "
                "use Trace_ELBO rather than JitTrace_ELBO, and jit_compile=False"
            )
        value = self._value(value, missing=True)
        result, estimated = log_marginal(self.base_dist, value, self.particles, MAX_STATES)
        if estimated and not self._warned:
            self._warned.add(True)
            warnings.warn(
                "NanMasked is estimating some rows, so log_prob is random. That suits SVI, but not "
                "NUTS, HMC or Laplace; particles=0 raises instead.",
                stacklevel=1,  # one location, so that Python shows it once for a whole SVI run
            )
        return result.expand(self._shape(value))


def log_marginal(d: Density, x: Tensor, particles: int, exact_states: int) -> tuple[Tensor, bool]:
    """The log-density of the known cells of checked rows, and whether any of it is an estimate."""
    shape, results, estimated = d._shape(x), [], False
    complete = not x.isnan().any() or not shape.numel()
    for member in members_of(d):
        if complete:
            results.append(member._log_conditionals(x).sum(-1).expand(shape))
            continue
        rows, parts = [], []
        for solution in solve(Query(member, x, shape), particles, exact_states, marginals=False):
            rows.append(solution.rows)
            parts.append(solution.log_evidence)
            estimated |= isinstance(solution, Particles)
        results.append(torch.cat(parts)[torch.cat(rows).argsort()].reshape(shape))
    return (results[0] if len(results) == 1 else mix(torch.stack(results))).to(x.dtype), estimated
