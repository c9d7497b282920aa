"""``fit_guide``: trains a guide by tempered particles or tempered SVI, and judges the result."""

import functools
import math
import warnings
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine import Trace

from ... import _checks as checks
from ..._progress import shows_progress
from ..._tensors import log_mean
from ..guides.auto_nade import AutoNADE, layout_of
from ..guides.prior_traces import prior_trace
from ..handlers import Program, sample_sites
from ..objectives.subsamples import with_plain_subsamples
from .diagnostics import doubt_about, pareto_k
from .draws import Trained
from .particle_fit import fit_to_particles
from .result import GuideFit, PosteriorSampler
from .rows.fit import fit_by_rows, no_guide
from .svi import Problem, fit_by_svi
from .target import ModelTarget


def fit_guide(
    model: Program,
    guide: Program | None,
    *args: Any,
    steps: int | None = None,
    progress: bool | None = True,
) -> GuideFit:
    """Train a guide in place, with nothing to tune, and warn if it cannot be trusted.

    An ``AutoNADE`` is fitted by maximum likelihood to particles that are tempered from the prior
    to the posterior, and is then polished by the ELBO, which is undone unless it helps. Any other
    guide is trained by SVI with ``LeaveOneOutELBO`` and a tempered likelihood. The model's own
    parameters are trained too, in any units. Its sites that are marked for enumeration and hidden
    from the guide are summed out. It need not broadcast over particles. Ctrl-C leaves the guide as
    it was, or at its best so far.

    Modules that the model registers are trained first, as by ``fit``: an untouched one is started
    from the data, and they get its penalty and stop on held-out rows. Latents in a plate of rows
    are then integrated out by importance sampling, as they are for an ``AutoNADE``'s other sites,
    so that both see the marginal likelihood. That plate may be subsampled.

    Args:
        model: A Pyro model.
        guide: A guide for it, or None if it has no latents but those marked for enumeration.
        *args: Passed to both.
        steps: How many gradient steps on the ELBO. The default is up to 300 for a polish, and
            otherwise 2,000, or up to 10,000 while the loss falls.
        progress: Whether to show progress bars. None shows them on a terminal or in a notebook.

    Returns:
        A record with ``sample(n)`` and ``to_arviz()`` for the posterior; ``losses``, the negative
        ELBO at each step; ``k_hat``, the Pareto shape of the guide's importance weights, which
        should be under 0.7; and ``log_evidence``, the estimate of log p(data) from those weights.
        The last two are NaN for a guide without such weights, such as a point estimate.

    Examples:
        >>> def model(y):
        ...     level = pyro.sample("level", pyro.distributions.Normal(0.0, 1000.0))
        ...     pyro.sample("y", pyro.distributions.Normal(level, 1.0), obs=y)
        >>> guide = ar.AutoNADE(model)
        >>> result = ar.fit_guide(model, guide, torch.tensor(500.0), steps=10, progress=False)
        >>> result.sample(1000)["level"].mean().round(), round(result.log_evidence)
        (tensor(500.), -8)
    """
    guide = no_guide if guide is None else guide
    for name, program in [("model", model), ("guide", guide)]:
        if not callable(program):
            raise TypeError(f"{name} must be callable, found {type(program).__name__}")
    if steps is not None:
        steps = checks.whole("steps", steps, 1)
    progress = shows_progress(progress)
    first = prior_trace(functools.partial(model, *args))
    if guide is no_guide:
        _require_no_latents(first)
    with torch.no_grad(), pyro.validation_enabled(False):
        problem = Problem(with_plain_subsamples(model, args, first), guide, args)

    trained = fit_by_rows(problem, steps, progress, functools.partial(_train, steps, progress))

    for doubt in filter(None, [doubt_about(trained), trained.doubt]):
        warnings.warn(f"the guide cannot be trusted as the posterior: {doubt}", stacklevel=2)
    with torch.no_grad(), pyro.validation_enabled(False), poutine.trace(param_only=True) as read:
        guide(*args)
    names = [*read.trace.nodes, *first.param_nodes]
    sampler = PosteriorSampler(functools.partial(problem.model, *args), trained, names)
    if (log_weights := trained.draws.log_weights) is None:
        return GuideFit(trained.losses, math.nan, math.nan, sampler)
    return GuideFit(trained.losses, pareto_k(log_weights), float(log_mean(log_weights)), sampler)


def _require_no_latents(trace: Trace) -> None:
    for site in sample_sites(trace):
        if not (site["is_observed"] or site["infer"].get("enumerate")):
            raise ValueError(
                f"guide is None, but the model has the latent site {site['name']!r}; pass "
                "ar.AutoNADE(model), or observe that site"
            )


def _train(steps: int | None, progress: bool, problem: Problem) -> Trained:
    """Train a guide that draws all of its sites itself."""
    guide = problem.guide
    # The data may rule the guide's first draws out.
    with torch.no_grad(), pyro.validation_enabled(False), poutine.trace(param_only=True):
        guide(*problem.args)  # an automatic guide sets itself up
    if not isinstance(guide, AutoNADE):
        return fit_by_svi(problem, steps, progress)
    # Metropolis moves cannot find a point mass within a density, as in a whole row of a table.
    if any(not own.discrete and own.has_point_masses for own in guide.row.variables):
        return fit_by_svi(problem, steps, progress)._replace(is_nade=True)
    with pyro.validation_enabled(False):
        target = ModelTarget(problem, layout_of(guide), guide.row.density().sample((2,)))
    return fit_to_particles(guide.row, target, steps, progress)
