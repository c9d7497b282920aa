"""``fit_guide``: trains a guide by tempered particles or tempered SVI, and judges the result."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import pyro
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ... import _checks as checks
from ..._progress import shows_progress
from ..._tensors import log_mean
from ..guides.auto_nade import AutoNADE, layout_of
from ..handlers import Program
from .diagnostics import doubt_about, draw_log_weights, pareto_k
from .particle_fit import fit_to_particles
from .svi import LEARNING_RATE, STEPS, Problem, TemperedELBO, minimize, power_at, vectorized_nesting
from .target import ModelTarget

PARTICLES = 32  # in a step, which cost little more than one if they share a run
SLOW_PARTICLES = 4  # where each is a run of its own


@dataclass(frozen=True)
class GuideFit:
    """What ``fit_guide`` did, which describes it."""

    losses: list[float]
    k_hat: float
    log_evidence: float


def fit_guide(
    model: Program,
    guide: Program,
    *args: Any,
    steps: int | None = None,
    progress: bool | None = True,
) -> GuideFit:
    """Train a guide in place, with nothing to tune, and warn if it cannot be trusted.

    An ``AutoNADE`` is fitted by maximum likelihood to particles that are tempered from the prior
    to the posterior, and is then polished by the ELBO, which is undone unless it helps. Any other
    guide is trained by SVI with ``LeaveOneOutELBO`` and a tempered likelihood. The model's own
    parameters are trained too. Its sites that are marked for enumeration and hidden from the guide
    are summed out. It need not broadcast over particles, but is faster if it does.

    Args:
        model: A Pyro model.
        guide: A guide for it.
        *args: Passed to both.
        steps: How many gradient steps on the ELBO. The default is 2,000, or 300 for a polish.
        progress: Whether to show progress bars. None shows them on a terminal or in a notebook.

    Returns:
        A record of ``losses``, the negative ELBO at each step; ``k_hat``, the Pareto shape of the
        guide's importance weights, which should be under 0.7; and ``log_evidence``, the estimate
        of log p(data) from those weights. The last two are NaN for a guide without such weights:
        a point estimate, or one that draws latents in a subsampled plate.

    Examples:
        >>> def model(y):
        ...     level = pyro.sample("level", pyro.distributions.Normal(0.0, 1000.0))
        ...     pyro.sample("y", pyro.distributions.Normal(level, 1.0), obs=y)
        >>> guide = ar.AutoNADE(model)
        >>> result = ar.fit_guide(model, guide, torch.tensor(500.0), steps=10, progress=False)
        >>> guide.median()["level"].round(), round(result.log_evidence)
        (tensor(500.), -8)
    """
    for name, program in [("model", model), ("guide", guide)]:
        if not callable(program):
            raise TypeError(f"{name} must be callable, found {type(program).__name__}")
    if steps is not None:
        steps = checks.whole("steps", steps, 1)
    progress = shows_progress(progress)
    problem = Problem(model, guide, args)
    with torch.no_grad():
        guide(*args)  # an automatic guide sets itself up
    if isinstance(guide, AutoNADE) and all(map(_is_movable, guide.row.variables)):
        with pyro.validation_enabled(False):  # the data may rule the guide's first draws out
            target = ModelTarget(problem, layout_of(guide), guide.row.draw(2))
        return _judged(*fit_to_particles(guide.row, target, steps, progress))
    return _judged(*_tempered_svi(problem, steps or STEPS, progress))


def _is_movable(variable: Any) -> bool:
    """Metropolis moves cannot find a point mass within a density, as in a whole row of a table."""
    return variable.discrete or not variable.has_point_masses


def _tempered_svi(
    problem: Problem, steps: int, progress: bool
) -> tuple[list[float], Tensor | None]:
    nesting = vectorized_nesting(problem)
    elbo = TemperedELBO(problem, SLOW_PARTICLES if nesting is None else PARTICLES, nesting)
    with tqdm(range(steps), desc="fit_guide", unit="step", disable=not progress) as bar:
        losses = minimize(problem, lambda k: elbo.step(power_at(k, steps)), bar, LEARNING_RATE)
    return losses, draw_log_weights(problem, nesting)


def _judged(losses: list[float], log_weights: Tensor | None) -> GuideFit:
    """It warns on behalf of the caller of its caller."""
    if log_weights is None:
        return GuideFit(losses, math.nan, math.nan)
    log_weights = log_weights.masked_fill(log_weights.isnan(), -math.inf)
    k_hat = pareto_k(log_weights)
    if doubt := doubt_about(log_weights, k_hat):
        warnings.warn(
            f"the guide cannot be trusted as the posterior: {doubt}. Try more steps, a more "
            "flexible guide such as AutoNADE, a reparameterised model, or NUTS",
            stacklevel=3,
        )
    return GuideFit(losses, k_hat, float(log_mean(log_weights)))
