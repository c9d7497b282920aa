"""Holes in sequences, by the bootstrap particle filter (Gordon, Salmond and Smith, 1993)."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._tensors import log_sum
from .._variables import Noise
from .network import Network, State, Stretch

STRETCH = 64  # the most steps between resamplings, whose scores are held for every particle


class Filtered(NamedTuple):
    state: State  # (B, K), equally weighted draws of the state after the last step
    log_evidence: Tensor  # (B, T), an estimate for each step's known cells given the earlier ones
    completed: Tensor  # (B, T, D), with one draw of all the holes given all the known cells


class Generation(NamedTuple):
    step: int
    draws: Tensor  # (holes, K), for that step of all the sequences
    ancestors: Tensor  # (B, K), the particles that resampling then kept


@torch.no_grad()
def filter_holes(network: Network, steps: Stretch, particles: int, noise: Noise) -> Filtered:
    """Filter sequences (B, T, D) that have at least one hole among them.

    At a step with a hole, each particle draws it. The complete steps that follow are then read in
    one pass, and the particles are resampled by how probable they made the known cells.
    """
    gaps = steps.x.isnan().any(-1).any(0).nonzero().squeeze(-1).tolist()
    gaps = sorted({*gaps, *range(gaps[0], steps.x.shape[1], STRETCH)})
    x = steps.x
    steps = steps.as_particles()
    counted = ~steps.x.isnan() & steps.present.unsqueeze(-1)
    state = network.start()
    log_evidence = []
    generations = []
    if gaps[0] > 0:
        terms, state = network.score(state, steps.between(0, gaps[0]))
        log_evidence.append(terms.sum(-1).squeeze(1))
    state = state.expand(torch.Size([len(x), particles]))
    for gap, stop in itertools.pairwise([*gaps, x.shape[1]]):
        step = steps.between(gap, gap + 1)
        drawn, joint, state = network.draw(state, step, noise)
        terms = joint.log_conditionals(drawn)
        if stop > gap + 1:
            later, state = network.score(state, steps.between(gap + 1, stop))
            terms = torch.cat([terms, later], -2)
        terms = terms.where(counted[:, :, gap:stop], 0).sum(-1)  # (B, K, steps)
        log_evidence.append(mixed_in_turn(terms))
        ancestors = noise.systematic(terms.sum(-1).nan_to_num().softmax(-1).T).T
        state = state.pick(ancestors)
        draws = drawn.squeeze(2).mT[x[:, gap].isnan()]
        generations.append(Generation(gap, draws, ancestors))
    return Filtered(state, torch.cat(log_evidence, -1), _trace_back(x, generations, noise))


def mixed_in_turn(terms: Tensor) -> Tensor:
    """The log-conditionals (..., n) of a uniform mixture, from those (..., K, n) of its parts."""
    before = F.pad(terms[..., :-1], (1, 0)).cumsum(-1).nan_to_num(math.nan)  # finite, if impossible
    return log_sum(before.log_softmax(-2) + terms, [-2])


def _trace_back(x: Tensor, generations: list[Generation], noise: Noise) -> Tensor:
    """Sequences (B, T, D), filled in from the ancestors of one of their last particles."""
    completed = x.clone()
    particles = generations[0].ancestors.shape[1]
    line = (noise.uniform(x[:, :1, 0]) * particles).long()  # (B, 1)
    for step, draws, ancestors in reversed(generations):
        line = ancestors.gather(1, line)
        sequences, columns = x[:, step].isnan().nonzero().T
        completed[sequences, step, columns] = draws.gather(1, line[sequences]).squeeze(1)
    return completed
