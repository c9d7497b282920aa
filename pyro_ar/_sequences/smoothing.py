"""What ``posterior`` and ``NanMasked`` give for sequences with holes."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _checks as checks
from .._inference.answers.member import KEPT_NUMBERS
from .._inference.marginal import evidence_solvers
from .._inference.particles.solver import Sampler
from .._inference.solver import Solver
from .._progress import progress_bar
from .._tensors import constant, log_mean, precise
from .._variables import Noise
from .._variables.variable import MAX_STATES
from .filtering import Filtered, Paths, draw_paths, filter_holes, sequences_in_a_chunk
from .network import Network, State, Stretch

PARTICLES = 1000  # the default of ``posterior``, which leaves most holes some hundreds of draws


class Holed(NamedTuple):
    """N sequences, any of which may have holes, and where they start."""

    network: Network
    state: State  # (N, K), a uniform mixture
    steps: Stretch  # (N, T)

    @classmethod
    def of(cls, network: Network, state: State, steps: Stretch, shape: torch.Size) -> "Holed":
        """Flatten states (..., K) and steps (...) that broadcast to ``shape``."""
        if network.batch_shape:
            raise ValueError(
                "a sequence with holes needs one set of weights, but these have the batch shape "
                f"{tuple(network.batch_shape)}; sample them outside the plate of particles"
            )

        def flat(part: Tensor, event_dim: int) -> Tensor:
            event = part.shape[-event_dim:]
            return part.expand(*shape, *event).reshape(shape.numel(), *event)

        state = State(*map(flat, state, (2, 3, 2)))
        return cls(network, state, Stretch(*map(flat, steps, (2, 2, 1))))

    @property
    def has_holes(self) -> Tensor:
        """(N,)."""
        return self.steps.x.isnan().flatten(1).any(-1)

    def copy(self) -> "Holed":
        """With tensors of its own, which later training does not change."""
        tensors = [*self.network.tensors(), *self.state, *self.steps]
        return copy.deepcopy(self, {id(tensor): tensor.detach().clone() for tensor in tensors})

    def select(self, index: Tensor) -> "Holed":
        state = State(*(part[index] for part in self.state))
        return Holed(self.network, state, Stretch(*(part[index] for part in self.steps)))

    def chunks(self, index: Tensor, particles: int) -> Iterator[tuple[Tensor, "Holed"]]:
        """Some of the sequences, in parts that so many particles each can filter at once."""
        _, length, width = self.steps.x.shape
        checks.fits("the particles", particles, max(length * width, self.network.width))
        size = sequences_in_a_chunk(self.network, length, particles)
        for part in index.split(size) if len(index) else ():
            yield part, self.select(part)

    def filter(
        self,
        particles: int,
        noise: Noise,
        sampler: Callable[[int], Solver] = Sampler,
        *,
        record: bool = True,
    ) -> Filtered:
        """A ``sampler`` of so many particles takes the steps whose holes cannot be summed out."""
        if not particles:
            raise ValueError("particles=0 allows only exact answers, but a sequence has holes")
        starts = self.state.hidden.shape[1]
        offset = (noise.uniform(self.steps.x[:, 0, :1]) * starts).long()
        numbers = torch.arange(particles, device=offset.device)
        state = self.state.pick((numbers + offset) % starts)
        solvers = evidence_solvers(sampler(particles), max(MAX_STATES, particles))
        return filter_holes(self.network, state, self.steps, solvers, noise, record=record)

    def smooth(self, particles: int, noise: Noise, count: int = 0) -> tuple[Tensor, Paths]:
        """The log-evidence (N,), and ``count`` paths; by default one for each particle."""
        filtered = self.filter(particles, noise)
        paths = draw_paths(self.network, self.steps, filtered, count or particles, noise)
        return filtered.log_evidence.sum(-1), paths

    def holes_of(self, paths: Paths) -> Tensor:
        """The draws (holes, n) of each hole, in the order of the cells."""
        return paths.x.movedim(1, -1)[self.steps.x.isnan()]

    def log_prob(self, x: Tensor) -> Tensor:
        """That (N, n) of completions (N, n, T, D)."""
        state = State(*(part.unsqueeze(1) for part in self.state))
        steps = self.steps.as_particles()._replace(x=x).as_particles()
        totals = precise(self.network.score(state, steps)[0]).sum((-2, -1))  # (N, n, K)
        return log_mean(totals.movedim(-1, 0))

    def log_marginal(self, particles: int, noise: Noise) -> Tensor:
        """The log-probability (N,) of the known cells, with Fisher's identity for its gradient."""
        x = self.steps.x
        result = precise(x.new_zeros(len(x)))
        if len(whole := torch.nonzero(~self.has_holes)[:, 0]):
            exact = self.select(whole).log_prob(x[whole].unsqueeze(1))[:, 0]
            result = result.index_copy(0, whole, exact)
        count = max(particles // 8, 1)  # a gradient costs several times as much as a particle
        for index, part in self.chunks(torch.nonzero(self.has_holes)[:, 0], particles):
            log_evidence, paths = part.smooth(particles, noise, count)
            if torch.is_grad_enabled():
                known = part.steps.x.unsqueeze(1)
                joint = part.log_prob(paths.x.where(known.isnan(), known)).mean(1)
                log_evidence = log_evidence + (joint - joint.detach()).where(joint.isfinite(), 0)
            result = result.index_copy(0, index, log_evidence)
        return result


class SequencePosterior:
    """What ``posterior`` returns for sequences (..., T, D). It holds a copy of the weights.

    Attributes:
        log_evidence: (...), the log-probability of each sequence's known cells.
        exact: (...), whether it has no hole.
        ess: (...), the effective number of independent draws of the hole that has fewest.
        mean: (..., T, D), with the known cells as they are; NaN for an unknown ``Nominal`` one.
        variance: (..., T, D), 0 for a known cell.
    """

    @torch.no_grad()
    def __init__(self, holed: Holed, given: Tensor, particles: int, progress: bool | None) -> None:
        self._holed = holed
        self._given = given
        self._particles = particles
        x = holed.steps.x
        noise = Noise.private()
        log_evidence = precise(x.new_zeros(len(x)))
        ess = torch.full_like(log_evidence, math.inf)
        mean = x.clone()
        variance = torch.zeros_like(x)
        if len(whole := torch.nonzero(~holed.has_holes)[:, 0]):
            log_evidence[whole] = holed.select(whole).log_marginal(0, noise)

        index = torch.nonzero(holed.has_holes)[:, 0]
        fits = particles * int(x.isnan().sum()) <= KEPT_NUMBERS
        kept = []
        with progress_bar("posterior", len(index), progress) as bar:
            for rows, part in holed.chunks(index, particles):
                log_evidence[rows], paths = part.smooth(particles, noise)
                ess[rows] = paths.ess
                moments = torch.var_mean(precise(paths.x), 1, correction=0)
                variance[rows], mean[rows] = (moment.to(x.dtype) for moment in moments)
                if fits:
                    kept.append(part.holes_of(paths))
                bar.update(len(rows))
        self._kept = torch.cat(kept) if kept else None  # (holes, K)

        shape = given.shape[:-2]
        self.log_evidence = log_evidence.to(x.dtype).view(shape)
        self.ess = ess.to(x.dtype).view(shape)
        self.exact = ~holed.has_holes.view(shape)
        ordered = constant([variable.ordered for variable in holed.network.schema], x)
        self.mean = self._with_known(mean.where(ordered, math.nan))
        self.variance = self._with_known(variance.where(ordered, math.nan)).where(given.isnan(), 0)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Complete sequences (*sample_shape, ..., T, D) with the known cells."""
        checks.fits("the sample", *sample_shape, *self._given.shape)
        if (impossible := self.log_evidence.flatten().isneginf()).any():
            raise ValueError(
                f"cannot sample: sequence {int(torch.nonzero(impossible)[0])} has probability "
                "zero, or is too rare for any particle to meet"
            )
        count = math.prod(sample_shape)
        holes = self._holed.steps.x.isnan()
        x = self._holed.steps.x.repeat(count, 1, 1, 1)
        if count and holes.any():
            x[:, holes] = self._draws(count, Noise.private()).T
        return self._with_known(x, sample_shape)

    def _draws(self, count: int, noise: Noise) -> Tensor:
        """Those (holes, count) of every hole: the kept ones, and then those of further runs."""
        runs = [] if self._kept is None else [self._kept]
        index = torch.nonzero(self._holed.has_holes)[:, 0]
        particles = self._particles
        while len(runs) * particles < count:
            parts = (part for _, part in self._holed.chunks(index, particles))
            runs.append(
                torch.cat([part.holes_of(part.smooth(particles, noise)[1]) for part in parts])
            )
        draws = torch.cat(runs, -1)
        return draws[:, noise.permutation(draws.shape[1])[:count].to(draws.device)]

    def _with_known(self, x: Tensor, sample_shape: Sequence[int] = ()) -> Tensor:
        """Steps (..., N, T, D) in the user's shape and dtype, with NaN in any padding."""
        x = x.where(self._holed.steps.present.unsqueeze(-1), math.nan)
        x = x.view(*sample_shape, *self._given.shape).to(self._given.dtype)
        return x.where(self._given.isnan(), self._given)
