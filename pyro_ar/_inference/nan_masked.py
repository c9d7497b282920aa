"""``NanMasked``: the marginal likelihood as a distribution that Pyro can observe."""

import inspect

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._evidence import Cells, Evidence, cells_of
from .._models.base import Density, RowDistribution, joint_of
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

    It scores rows with NaN, or an ``Evidence``, also as the ``obs`` of a Pyro site.

    A row is exact if the unknowns that bear on its known cells have at most 4,096 joint values, or
    if a Bayesian network can eliminate them. Any other gets the log of an unbiased estimate, a
    lower bound on average, with Fisher's identity for the gradient. Under Pyro's MCMC and its
    Laplace approximation the estimate reuses its random numbers, so that the same parameters always
    get the same score. Cells must be missing at random.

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
        solver: Solver = Sampler(self.particles)
        noise = Noise()
        if self.particles and _must_repeat():
            solver = ImportanceSampler(self.particles)
            noise = Noise(0)
        return log_marginal(joint, cells, evidence_solvers(solver), noise).log_prob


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
