"""Holes in sequences: a particle filter, and a pass back through it that draws whole paths.

The pass back follows each last particle's ancestors, of which ever fewer remain. Where they have
grown few, a path is offered the past of another of the filter's particles, by the Metropolis rule
(Bunch and Godsill, 2013). That judges by the next block of steps alone, which cuts off what a
recurrent network remembers for longer (Lindsten and Schön, 2013).
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _checks as checks
from .._chunks import chunk_size
from .._inference.particles.effective_size import distinct_count
from .._inference.solver import Solver
from .._tensors import log_sum, precise
from .._variables import Noise
from .network import Network, State, Stretch, rows_at
from .step import update

BLOCK = 24  # steps between the places where a path may change its past: the longest linear lag
DEPLETED = 0.5  # the effective share of ancestors below which it does
OFFERS = 2  # of another past, at each of those places
GATES = 3  # of a GRU, each about as wide as the network
FORGOTTEN = 1e-5  # how far the particles' states may differ, and count as one


class Generation(NamedTuple):
    """The particles after a step with holes, or after the complete steps that follow it."""

    parent: Tensor  # (B, K), the particle of the generation before that each continues
    x: Tensor | None = None  # (B, K, D), the step, if it had holes
    variance: Tensor | float = 0.0  # (B,), as in an ``Update``


class Block(NamedTuple):
    """What the filter did in some consecutive steps."""

    start: int
    state: State  # (B, K), before them
    generations: dict[int, Generation]  # by their first steps


class Filtered(NamedTuple):
    state: State  # (B, K), equally weighted draws of the state after the last step
    log_evidence: Tensor  # (B, T), an estimate for each step's known cells given the earlier ones
    blocks: list[Block]


class Paths(NamedTuple):
    x: Tensor  # (B, n, T, D), the sequences with draws of all their holes given all the known cells
    ess: Tensor  # (B,), of the step whose draws are fewest


def sequences_in_a_chunk(network: Network, steps: int, particles: int) -> int:
    """How many to filter at once, so that both a step's work and their paths take bounded room."""
    of_a_step = GATES * network.width
    return chunk_size(particles * max(of_a_step, steps * len(network.schema)))


@torch.no_grad()
def filter_holes(
    network: Network,
    state: State,
    steps: Stretch,
    solvers: Sequence[Solver],
    noise: Noise,
    *,
    record: bool = True,
) -> Filtered:
    """Filter sequences (B, T, D) from the particles ``state`` (B, K).

    The ``solvers`` take each step in which any sequence has a hole. The complete steps that follow
    are read in one pass, and the particles are resampled by how probable they made them. Without
    ``record``, the result has no blocks to draw paths from.
    """
    length = steps.x.shape[1]
    holed = torch.nonzero(steps.x.isnan().any(-1).any(0))[:, 0].tolist()
    cuts = {*range(0, length, BLOCK), *holed, *(step + 1 for step in holed), length}
    log_evidence = []
    blocks = []
    for start, stop in itertools.pairwise(sorted(cuts)):
        if record and start % BLOCK == 0:
            blocks.append(Block(start, state, {}))
        part = steps.between(start, stop)
        if checks.has_nan(part.x):
            state, terms, generation = _draw_step(network, state, part, solvers, noise)
        else:
            state, terms, generation = _read_steps(network, state, part, noise)
        log_evidence.append(terms)
        if record:
            blocks[-1].generations[start] = generation
    return Filtered(state, torch.cat(log_evidence, -1), blocks)


def _draw_step(
    network: Network, state: State, step: Stretch, solvers: Sequence[Solver], noise: Noise
) -> tuple[State, Tensor, Generation]:
    predictors, after = network.read(state, step.as_particles())
    known = step.x[:, 0].where(step.present, math.nan)
    found = update(network.joint(predictors), known, solvers, noise)
    after = after.pick(found.parent).completed(found.x.unsqueeze(-2), step.present.unsqueeze(-2))
    return after, found.log_evidence[:, None], Generation(found.parent, found.x, found.variance)


def _read_steps(
    network: Network, state: State, steps: Stretch, noise: Noise
) -> tuple[State, Tensor, Generation]:
    shape = state.hidden.shape[:2]
    terms, after = network.score(_distinct(state), steps.as_particles())
    terms = precise(terms).sum(-1)  # (B, K or 1, steps)
    weight = terms.sum(-1).nan_to_num().softmax(-1).expand(shape)
    parent = noise.systematic(weight.T).T
    return after.expand(shape).pick(parent), mixed_in_turn(terms), Generation(parent)


def _distinct(state: State) -> State:
    """The particles (B, K), or one of them (B, 1) once every hole has been forgotten."""
    first = State(*(part[:, :1] for part in state))
    forgotten = (state.hidden - first.hidden).abs() <= FORGOTTEN
    return first if forgotten.all() and (state.rows == first.rows).all() else state


def mixed_in_turn(terms: Tensor) -> Tensor:
    """The log-conditionals (..., n) of a uniform mixture, from those (..., K, n) of its parts."""
    before = F.pad(terms[..., :-1], (1, 0)).cumsum(-1).nan_to_num(math.nan)  # finite, if impossible
    return log_sum(before.log_softmax(-2) + terms, [-2])


@torch.no_grad()
def draw_paths(
    network: Network, steps: Stretch, filtered: Filtered, count: int, noise: Noise
) -> Paths:
    """``count`` paths through the filter's K particles, in a random order. It is at most K."""
    sequences, particles = filtered.state.hidden.shape[:2]
    line = _shuffled(steps.x, sequences, particles, noise)[:, :count]
    x = steps.x.unsqueeze(1).repeat(1, count, 1, 1)
    worst = precise(x.new_zeros(sequences))  # 1 / the effective size
    for start, state, generations in reversed(filtered.blocks):
        for step, (parent, drawn, variance) in reversed(generations.items()):
            if drawn is not None:
                holes = steps.x[:, step].isnan()
                x[:, :, step] = rows_at(drawn, line).where(holes.unsqueeze(1), x[:, :, step])
                own = 1 / distinct_count(line.T, particles) + variance
                worst = worst.maximum(own.where(holes.any(-1), 0))
            line = parent.gather(1, line)
        if start and (distinct_count(line.T, particles) < DEPLETED * count).any():
            following = steps.as_particles()._replace(x=x).between(start, start + BLOCK)
            line = _other_pasts(network, state, following, line, noise)
    return Paths(x, 1 / worst)


def _other_pasts(
    network: Network, state: State, following: Stretch, line: Tensor, noise: Noise
) -> Tensor:
    """New ancestors (B, n) among the particles (B, K), for paths that go on as ``following``."""
    sequences, particles = state.hidden.shape[:2]

    def score(ancestors: Tensor) -> Tensor:
        return precise(network.score(state.pick(ancestors), following)[0]).sum((-2, -1))

    log_prob = score(line)
    for _ in range(OFFERS):
        offered = _shuffled(following.x, sequences, particles, noise)[:, : line.shape[1]]
        new = score(offered)
        accepted = noise.uniform(new).log() < new - log_prob
        line = offered.where(accepted, line)
        log_prob = new.where(accepted, log_prob)
    return line


def _shuffled(like: Tensor, sequences: int, particles: int, noise: Noise) -> Tensor:
    """A permutation (B, K) for each sequence."""
    return noise.uniform(like.new_empty(sequences, particles)).argsort(-1)
