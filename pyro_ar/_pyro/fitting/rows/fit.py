"""``fit_guide`` for a model with networks of its own, or with latents in many rows."""

import functools
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.infer.autoguide import AutoGuide, init_to_sample
from torch import Tensor, nn
from tqdm.auto import tqdm

from ...._models.module import AutoregressiveModule
from ...batching import Tensors
from ...guides.auto_nade import AutoNADE, drawing_by_rows
from ...guides.prior_traces import prior_trace
from ...guides.rows.finding import find_rows
from ...guides.rows.model import RowModel
from ...guides.rows.particles import RowSampler
from ...guides.rows.posterior import doubt_about_rows, draw_rows
from ...handlers import Program, sample_sites, seeded
from ..draws import Trained
from ..svi import Problem
from .marginal import fit_globals
from .modules import Trainable, calls_to_modules, find_trainable, frozen
from .settling import PARTICLES, Settling
from .starts import start_modules
from .training import train_networks

MOST_IN_ONE_ROW = 64  # latents of a plate that an AutoNADE models jointly with the global ones


def fit_by_rows(
    problem: Problem, steps: int | None, progress: bool, fit_rest: Callable[[Problem], Trained]
) -> Trained:
    """Train the model's networks by its marginal likelihood, and then the guide.

    ``fit_rest`` trains a guide that is not to draw the rows' latents by importance sampling.
    """
    guide = problem.guide
    run = functools.partial(problem.model, *problem.args)
    trainable = find_trainable(problem.model, problem.args)
    least_cells = 0 if trainable.weights else MOST_IN_ONE_ROW + 1
    model = None
    if isinstance(guide, AutoNADE):
        model = find_rows(run, guide.init_loc_fn, guide.components, least_cells)
        by_rows = model is not None and _has_many_latents(model) and _sees_all(guide, problem)
    elif trainable.weights:
        model = find_rows(run, init_to_sample, 1, least_cells)
        by_rows = guide is no_guide and model is not None and not model.layout.variables
    if model is None or not (by_rows or trainable.weights):
        return fit_rest(_penalised(problem, trainable))

    with tqdm(desc="fit_guide: rows", unit="pass", disable=not progress) as bar:
        settling = Settling(RowSampler(model), bar.update)
        start_modules(settling, trainable)
        if trainable.layers and _is_amortised(problem):  # an encoder and a decoder learn together
            return fit_rest(_penalised(problem, trainable))
        settled = settling.settle(trainable.parameters)
    _validate(settling)
    losses = settling.losses
    if trainable.weights:
        losses = train_networks(settling, trainable, steps, progress)
        settled = settling.settle(trainable.parameters)  # now on the held-out rows too
    with frozen([*trainable.weights, *settling.fitted.intersection(trainable.parameters)]):
        trained = _fit_guide(problem, settling, progress) if by_rows else fit_rest(problem)
    return trained._replace(
        losses=losses if by_rows else losses + trained.losses,
        converged=trained.converged and settled,
        doubt=doubt_about_rows(settling.sampler),
    )


def no_guide(*args: Any) -> None:
    """The guide of a model without latents."""


def _has_many_latents(model: RowModel) -> bool:
    is_subsampled = model.batch_size < model.size
    cells = model.size * len(model.variables)
    return cells > MOST_IN_ONE_ROW or (cells > 0 and is_subsampled)


def _sees_all(guide: AutoNADE, problem: Problem) -> bool:
    """Whether no latent site is hidden from the guide. The same seed gives the same subsample."""
    names = []
    for model in (problem.model, guide.model):
        with seeded(0):
            sites = sample_sites(prior_trace(functools.partial(model, *problem.args)))
        names.append({site["name"] for site in sites if not site["is_observed"]})
    return names[0] == names[1]


def _is_amortised(problem: Problem) -> bool:
    """Whether the guide has layers of its own."""
    if isinstance(problem.guide, AutoGuide):
        return False
    with calls_to_modules() as called:
        prior_trace(functools.partial(problem.guide, *problem.args))
    return any(module is not problem.guide for module in called)


def _penalised(problem: Problem, trainable: Trainable) -> Problem:
    if not trainable.models:
        return problem
    return problem._replace(model=_Penalised(problem.model, trainable.models))


class _Penalised(nn.Module):
    """A model with its modules' penalty in each training step. It keeps a module's parameters."""

    def __init__(self, model: Program, modules: list[AutoregressiveModule]) -> None:
        super().__init__()
        self.model = model
        self.penalised = modules

    def forward(self, *args: Any) -> Any:
        if torch.is_grad_enabled():
            pyro.factor("_penalty", torch.stack([own.log_prior() for own in self.penalised]).sum())
        return self.model(*args)


def _validate(settling: Settling) -> None:
    """Let Pyro check the model and its data, if its validation is on."""
    validate = pyro.distributions.is_validation_enabled()
    possible = False
    for batch in settling.model.batches():
        particles = settling.sampler.draw(settling.point, batch, PARTICLES)
        with torch.no_grad():
            cells = particles.resampled(1)[0]
            settling.model.visit(settling.point, batch.rows, cells, validate=validate)
        possible = possible or bool(particles.served.any())
    if not possible:
        raise ValueError(
            "the model's log joint is not finite in any row; check the data for NaN or impossible "
            "values"
        )


def _fit_guide(problem: Problem, settling: Settling, progress: bool) -> Trained:
    sampler = settling.sampler

    def with_rows(values: Tensors, count: int) -> Tensors:
        points: Tensor = settling.point.expand(count, -1)
        if values:
            points = sampler.model.layout.rows(values).to(points)
        return values | draw_rows(sampler, points) if sampler.model.sites else values

    if not isinstance(problem.guide, AutoNADE):
        return fit_globals(None, settling, progress)._replace(complete=with_rows)
    with drawing_by_rows(problem.guide, sampler) as row:
        return fit_globals(row, settling, progress)._replace(complete=with_rows)
