"""``NanMasked``: the marginal likelihood as a distribution that Pyro can observe."""

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._evidence import Cells, Evidence, cells_of
from .._models.base import Density, RowDistribution, joint_of
from .._models.series import SeriesDensity, inference_of
from .._variables import Noise
from .._variables.support import RowSupport
from .marginal import evidence_solvers, log_marginal
from .particles.importance import ImportanceSampler
from .particles.solver import Sampler
from .solver import Solver

DETERMINISTIC_CALLERS = (
    "pyro.infer.mcmc.",
    "pyro.infer.autoguide.guides.AutoLaplaceApproximation.laplace_approximation",
)


class NanMasked(RowDistribution):
    """A likelihood whose ``log_prob`` integrates unknown cells out. Its samples are complete.

    It scores rows or sequences with NaN, or an ``Evidence``, also as the ``obs`` of a Pyro site.

    A row is exact if the unknowns that bear on its known cells have at most 4,096 joint values, or
    if a Bayesian network can eliminate them. Any other gets the log of an unbiased estimate, a
    lower bound on average, with Fisher's identity for the gradient. Under Pyro's MCMC and its
    Laplace approximation the estimate reuses its random numbers, so that the same parameters always
    get the same score; a sequence with holes is refused there. Cells must be missing at random.

    Args:
        d: Any model or ensemble of this library.
        particles: For each estimated row. With 0, such a row raises instead.

    Examples:
        >>> d = ar.NanMasked(ar.FVSBN(torch.zeros(3, 3), torch.zeros(3)))
        >>> d.log_prob(torch.tensor([[torch.nan, 1, 0], [torch.nan] * 3])).exp()
        tensor([0.2500, 1.0000])
    """

    def __init__(self, d: Density, *, particles: int = 64) -> None:
        if not isinstance(d, SeriesDensity):
            joint_of(d)  # which refuses anything else
        self.base_dist = d
        self.particles = checks.size("particles", particles, 0)
        super().__init__(d._chains, d.batch_shape, d._validate_args)
        self._event_shape = d.event_shape

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        rows = RowSupport(self._schema, missing=True)
        return constraints.independent(rows, 1) if self.event_dim > 1 else rows

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        """As for the distribution that it wraps."""
        return self.base_dist.has_enumerate_support

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every complete value."""
        return self._whole.enumerate_support(expand)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Complete values."""
        return self._whole.sample(sample_shape)

    @property
    def _whole(self) -> Density:
        return self.base_dist.expand(self.batch_shape)

    def log_prob(self, value: Tensor | Evidence) -> Tensor:
        """The log-probability (...) of what is known of rows (..., D)."""
        if torch.jit.is_tracing():
            raise ValueError(
                "NanMasked refuses tracing, which would freeze one pattern of missing cells; "
                "use Trace_ELBO rather than JitTrace_ELBO, and jit_compile=False"
            )
        if isinstance(d := self._whole, SeriesDensity):
            return inference_of(d).log_marginal(value, self.particles, not _must_repeat())
        joint = joint_of(d)
        if isinstance(value, Evidence):
            cells = cells_of("value", value, joint.schema, joint.like)
        else:
            cells = Cells(self._rows(value).to(joint.like.dtype))
        if joint.validate:
            joint.schema.check("value", cells.known, missing=True)
        solver: Solver = Sampler(self.particles)
        noise = Noise()
        if self.particles and _must_repeat():
            solver = ImportanceSampler(self.particles)
            noise = Noise(0)
        return log_marginal(joint, cells, evidence_solvers(solver), noise)


def _must_repeat() -> bool:
    """Whether Pyro's MCMC or its Laplace approximation is asking for the score.

    Both score a trace after the model has run, when no handler is left to ask. Only the callers
    tell them from SVI, which needs new random numbers in each step so that its errors cancel.
    """
    frame = inspect.currentframe()
    while frame is not None:
        caller = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if caller.startswith(DETERMINISTIC_CALLERS):
            return True
        frame = frame.f_back
    return False
