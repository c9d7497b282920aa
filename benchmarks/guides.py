"""AutoNADE and LeaveOneOutELBO beside Pyro's own guides and estimators."""

import logging
from collections.abc import Callable
from typing import Any

import binary_vae
import pyro
import pyro.distributions as dist
import torch
from common import arguments, show
from posteriors import ChangePoint, Funnel, Problem, Selection, TwoModes
from pyro import poutine
from pyro.infer import autoguide

import pyro_ar as ar

SEEDS = (0, 1, 2)
STEPS, PARTICLES, DRAWS = 2000, 32, 20_000


def mean_field(problem: Problem) -> Callable[..., Any]:
    """AutoNormal, and a free Bernoulli or categorical for each discrete latent."""
    if not problem.discrete:
        return autoguide.AutoNormal(problem.model)
    prior = poutine.trace(problem.model).get_trace().nodes[problem.discrete]["fn"]

    def discrete(heat: float = 1.0) -> dict[str, torch.Tensor]:
        if prior.event_shape:
            fn = dist.Bernoulli(logits=pyro.param("logits", prior.base_dist.logits)).to_event(1)
        else:
            fn = dist.Categorical(logits=pyro.param("logits", prior.logits))
        return {problem.discrete: pyro.sample(problem.discrete, fn)}

    guide = autoguide.AutoGuideList(problem.model)
    guide.append(discrete)
    guide.append(autoguide.AutoNormal(poutine.block(problem.model, hide=[problem.discrete])))
    return guide


def flow(problem: Problem) -> Callable[..., Any]:
    return autoguide.AutoIAFNormal(problem.model)


def nade(problem: Problem) -> Callable[..., Any]:
    return ar.AutoNADE(problem.model)


def train(problem: Problem, guide: Callable[..., Any], tempered: bool) -> None:
    """The optimiser and the tempering of the manual."""
    options = {"lr": 0.01, "lrd": 0.1 ** (1 / STEPS), "betas": (0.9, 0.99), "clip_norm": 1e9}
    elbo = ar.LeaveOneOutELBO(num_particles=PARTICLES, vectorize_particles=True)
    svi = pyro.infer.SVI(problem.model, guide, pyro.optim.ClippedAdam(options), elbo)
    for step in range(STEPS):
        svi.step(min(1.0, 0.01 ** (1 - step / (0.6 * STEPS))) if tempered else 1.0)


@torch.no_grad()
def score(problem: Problem, guide: Callable[..., Any]) -> tuple[float, float]:
    """The KL divergence from the guide to the exact posterior, and the problem's own error."""
    elbo = pyro.infer.Trace_ELBO(num_particles=DRAWS, vectorize_particles=True)
    with pyro.plate("draws", DRAWS):
        draws = guide()
    return elbo.loss(problem.model, guide) + problem.log_evidence, problem.error(draws)


def compare(problem: Problem, *, temper: bool) -> None:
    if problem.discrete:
        guides = {"AutoNADE": nade, "Mean-field discrete with AutoNormal": mean_field}
    else:
        guides = {"AutoNADE": nade, "AutoNormal": mean_field, "AutoIAFNormal": flow}
    rows = []
    for name, build in guides.items():
        for tempered in [False, True] if temper else [False]:
            results = []
            for seed in SEEDS:
                pyro.clear_param_store()
                pyro.set_rng_seed(seed)
                guide = build(problem)
                train(problem, guide, tempered)
                results.append(score(problem, guide))
            divergences, errors = zip(*results, strict=True)
            rows.append(
                {
                    "Guide": f"{name}, tempered" if tempered else name,
                    "KL": ", ".join(f"{value:.3f}" for value in divergences),
                    problem.measure: ", ".join(f"{value:.3f}" for value in errors),
                }
            )
    show(problem.name, rows)


PARTS = {
    "modes": lambda: compare(TwoModes(), temper=False),
    "selection": lambda: compare(Selection(), temper=True),
    "change": lambda: compare(ChangePoint(), temper=False),
    "funnel": lambda: compare(Funnel(), temper=False),
    "variance": lambda: binary_vae.variance(SEEDS),
    "race": lambda: binary_vae.race(SEEDS),
}

if __name__ == "__main__":
    logging.getLogger("pyro").setLevel(logging.WARNING)
    pyro.enable_validation(False)
    for part in arguments(__doc__, list(PARTS), data=False).parse_args().only:
        PARTS[part]()
