"""Settling a model: its rows' proposals, a Gaussian over its global latents, and its parameters.

Each pass over the rows moves all three. None of the steps depends on units.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...._chunks import chunk_size
from ...._tensors import precise
from ...._training.loop import snapshot
from ...guides.rows.newton import Gaussians, newton_step
from ...guides.rows.particles import RowParticles, RowSampler
from ...guides.rows.proposals import median_and_spread

PARTICLES = 32
MOST_PASSES = 400
PATIENCE = 8  # passes without a gain, with nothing on its way, after which all has settled
RATE = 0.7  # of Newton's step
AVERAGED = 8  # last passes, at a falling rate, which average the noise of the particles away
START_WIDTH = 0.5  # of the prior's spread
LEAST_STAKE = 0.5  # nats: what a parameter's step of one standard error is worth
FIRST_STEP = 0.02  # of a parameter. Steps grow by half while its gradient keeps its sign


class Settling:
    """The state of a model's fit, and the passes that improve it.

    Attributes:
        point: The sampler's centre (G,): the Gaussian's mean, and the likeliest discrete values.
        gaussian: One, over the ``smooth`` columns among them.
        losses: Minus the log joint at ``point`` in each pass, with the rows' latents summed out.
        fitted: The parameters that the log joint has been found to depend on.
    """

    def __init__(self, sampler: RowSampler, report: Callable[[], object]) -> None:
        model = sampler.model
        self.sampler = sampler
        self.model = model
        self.report = report
        self.losses: list[float] = []
        self.fitted: set[Tensor] = set()
        discrete = [variable.discrete for variable in model.layout.variables]
        is_discrete = torch.tensor(discrete, dtype=torch.bool, device=model.like.device)
        self.discrete = is_discrete.nonzero()[:, 0]
        self.smooth = (~is_discrete).nonzero()[:, 0]
        self.point = sampler.centre
        _, spread = median_and_spread(model.starts)
        factor = START_WIDTH * precise(spread[None, self.smooth]).diag_embed()
        self.gaussian = Gaussians(precise(self.point[None, self.smooth]), factor)
        sampler.start(PARTICLES)

    def points_at(self, white: Tensor) -> Tensor:
        """The global latents (S, G) at points (S, 1, C) in the Gaussian's white units."""
        numbers = self.gaussian.at(white)[:, 0].to(self.point)
        return self.point.expand(len(white), -1).index_copy(-1, self.smooth, numbers)

    def move_to(self, gaussian: Gaussians) -> None:
        self.gaussian = gaussian
        self.point[self.smooth] = gaussian.mean[0].to(self.point)

    def settle(
        self, parameters: Sequence[Tensor], refresh: Callable[[], None] = lambda: None
    ) -> bool:
        """Pass over the rows until nothing gains any more, and return whether that happened.

        Args:
            parameters: Tensors to maximise over, by Rprop (Riedmiller and Braun, 1993).
            refresh: Passes them on to the model, before each run that is differentiated.
        """
        if self.sampler.listed is not None and not (parameters or len(self.point)):
            return True
        optimizer = _Rprop(parameters)
        best = math.inf
        waited = 0
        for _ in range(MOST_PASSES):
            is_moving = self._pass(optimizer, refresh, RATE)
            gained = self.losses[-1] < best - math.sqrt(self.model.size / PARTICLES) / 10
            best = min(best, self.losses[-1])
            waited = 0 if gained or is_moving else waited + 1
            if settled := waited >= PATIENCE and not optimizer.is_travelling():
                break
        for k in range(AVERAGED if len(self.smooth) else 0):
            self._pass(optimizer, refresh, 1 / (k + 2))
        with torch.no_grad():
            refresh()
        return settled

    def _pass(self, optimizer: "_Rprop", refresh: Callable[[], None], rate: float) -> bool:
        """Returns whether the steps were long enough to matter."""
        white = self.gaussian.mirrored_noise() if len(self.smooth) else self.gaussian.mean[None]
        rows = self.points_at(white)
        gradients = torch.zeros_like(rows)
        rivals = self._rivals()
        rival_scores = precise(torch.zeros_like(rivals[:, :1])).sum(-1)
        total = 0.0
        for number, batch in enumerate(self.model.batches()):
            with torch.no_grad():
                refresh()
            particles = self.sampler.draw(self.point, batch, PARTICLES)
            first = number == 0
            total += float(
                particles.log_likelihood[particles.served].sum() + first * particles.rest
            )
            if len(self.smooth) or optimizer.parameters:
                gradients += self._differentiate(particles, rows, first, optimizer, refresh)
            if len(self.discrete):
                with torch.no_grad():
                    rival_scores += self.sampler.log_joint(particles, rivals, first)
            self.sampler.adapt(particles, self.point)
        self.losses.append(-total)
        self.report()

        self.fitted |= {own for own in optimizer.parameters if own.grad is not None}
        is_moving = optimizer.step() > LEAST_STAKE
        if len(self.discrete):
            self.point[:] = rivals[rival_scores.nan_to_num(-math.inf).argmax()]
        if not len(self.smooth):
            return is_moving
        slopes = precise(gradients[:, None, self.smooth])
        gaussian, length = newton_step(self.gaussian, white, slopes, rate)
        self.move_to(gaussian)
        return is_moving or bool(length > 1)  # a deviation

    @torch.enable_grad()
    def _differentiate(
        self,
        particles: RowParticles,
        rows: Tensor,
        with_rest: bool,
        optimizer: "_Rprop",
        refresh: Callable[[], None],
    ) -> Tensor:
        """The gradients (S, G) at some global latents. Those of the parameters accumulate."""
        if optimizer.parameters:  # which may reach any site
            particles = particles._replace(constant={})
        rows = rows.clone().requires_grad_()
        for part in rows.split(chunk_size(self.sampler.width(particles))):
            refresh()
            total = self.sampler.log_joint(particles, part, with_rest).sum()
            if total.requires_grad:
                total.backward(inputs=[rows, *optimizer.parameters])
        return torch.zeros_like(rows) if rows.grad is None else rows.grad

    def _rivals(self) -> Tensor:
        """The point itself, and for each discrete column the point with a draw from its prior."""
        rivals = self.point.repeat(1 + len(self.discrete), 1)
        starts = self.model.starts
        drawn = torch.randint(len(starts), self.discrete.shape, device=starts.device)
        places = torch.arange(1, len(rivals), device=starts.device)
        rivals[places, self.discrete] = starts[drawn, self.discrete]
        return rivals


class _Rprop:
    """Rprop, which also tells whether some entry has long been going the same way."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(parameters)
        self.streaks = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        self.optimizer = torch.optim.Rprop(
            [{"params": self.parameters}],
            FIRST_STEP,
            etas=(0.5, 1.5),
            step_sizes=(1e-30, 1e30),
            maximize=True,
        )
        self.optimizer.zero_grad()

    @torch.no_grad()
    def step(self) -> float:
        """Returns the nats that the step stands to gain or lose."""
        moved = [parameter for parameter in self.parameters if parameter.grad is not None]
        slopes = [parameter.grad.nan_to_num_(0) for parameter in moved]  # type: ignore[union-attr]
        before = snapshot(moved)
        self.optimizer.step()
        self.optimizer.zero_grad()
        stake = 0.0
        for parameter, slope, old in zip(moved, slopes, before, strict=True):
            streak = self.streaks[parameter]
            streak.copy_(slope.sign() + streak * (slope.sign() * streak > 0))
            stake += float((slope * (parameter - old)).abs().sum())
        return stake

    def is_travelling(self) -> bool:
        return any(bool((streak.abs() >= PATIENCE).any()) for streak in self.streaks.values())
