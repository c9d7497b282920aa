"""The posterior probability of ranges, sets and joint values."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .. import _checks as checks
from .._variables import Noise, Region
from .._variables.noise import EvenNoise
from .._variables.schema import unravel
from .answers import Answers
from .findings import Findings
from .marginal import evidence_solvers
from .particles import Sampler
from .query import Query
from .solver import solve


@torch.no_grad()
def probability(answers: Answers, event: Mapping[int, Region], shape: torch.Size) -> Tensor:
    """That (*shape) of an event, where it and the answers' rows broadcast to ``shape``.

    It is the probability of the event with the evidence, over that of the evidence. Where that is
    an estimate, and counting posterior draws would have less variance, those are counted instead.
    """
    places = places_by_row(answers, shape)
    flat = {column: region.flatten(shape) for column, region in event.items()}
    result = answers.shares.new_zeros(shape.numel())
    for member, share in zip(answers.members, answers.shares, strict=True):
        estimate, variance = _ratio(answers, member, event, shape, places)
        for rows, x in _draws(answers, member, (variance > 0).any(0)):
            counted = torch.stack([_share_inside(x, flat, own) for own in places[:, rows]])
            its_variance = 1 / (counted * member.ess[rows].clamp(max=len(x)))
            better = its_variance * (1 - counted) < variance[:, rows]
            estimate[:, rows] = counted.to(estimate.dtype).where(better, estimate[:, rows])
        result[places] += share * estimate
    return result.view(shape)


@torch.no_grad()
def joint_probs(answers: Answers, columns: Sequence[int]) -> Tensor:
    """The probabilities (N, Ka, Kb, ...) of the joint values of some finite columns."""
    schema = answers.schema
    like = answers.centre
    states = [int(schema.states[column]) for column in columns]
    checks.fits("the joint probabilities", len(answers), *states)
    if not len(answers):
        return answers.shares.new_zeros(0, *states)
    radix = torch.tensor(states, device=like.device)
    first = like.new_tensor(schema.first[list(columns)])
    values = first + unravel(torch.arange(math.prod(states), device=like.device), radix)  # (V, C)
    points = values.view(len(values), *[1] * len(answers.shape), len(columns)).unbind(-1)
    event = {column: Region(point, point) for column, point in zip(columns, points, strict=True)}
    shape = torch.Size((len(values), *answers.shape))
    places = places_by_row(answers, shape)

    probs = answers.shares.new_zeros(len(values), len(answers))
    for member, share in zip(answers.members, answers.shares, strict=True):
        exact = member.ess.isinf()
        own = _ratio(answers, member, event, shape, places, exact)[0]
        for rows, x in _draws(answers, member, ~exact):
            number = torch.zeros_like(x[..., 0], dtype=torch.long)
            for column, count in zip(columns, states, strict=True):
                number = number * count + (x[..., column] - int(schema.first[column])).long()
            weights = own.new_full(number.shape, 1 / len(x))
            own[:, rows] = own[:, rows].scatter_add(0, number, weights)
        probs += share * own
    return probs.T.reshape(len(answers), *states)


def places_by_row(answers: Answers, shape: torch.Size) -> Tensor:
    """The flat positions (V, N) in ``shape`` to which each of the answers' rows broadcasts."""
    owner = answers.members[0].query.index.view(answers.shape).expand(shape).flatten()
    return owner.argsort(stable=True).view(len(answers), len(owner) // max(len(answers), 1)).T


def _draws(answers: Answers, member: Findings, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The possible rows (r,) among the ``wanted`` (N,), in chunks, with their draws (n, r, D)."""
    index = torch.nonzero(wanted & (member.log_evidence > -math.inf))[:, 0]
    for rows in answers.chunks(index, max(answers.particles, 1)):
        yield rows, member.draw(rows, answers.particles, EvenNoise(answers.seed))


def _ratio(
    answers: Answers,
    member: Findings,
    event: Mapping[int, Region],
    shape: torch.Size,
    places: Tensor,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A member's probabilities (V, N) and their relative variances, in the ``wanted`` rows."""
    possible = member.log_evidence > -math.inf
    wanted = possible if wanted is None else wanted & possible
    log_joint = member.ess.new_full((shape.numel(),), -math.inf)
    variance = torch.zeros_like(log_joint)
    if wanted.any():
        query = Query.of(member.query.chain, answers.cells.within(event), shape)
        solvers = evidence_solvers(Sampler(answers.particles), member.max_states)
        noise = Noise(answers.seed, shared=True)
        for solution in solve(query.select(places[:, wanted].flatten()), solvers, noise):
            log_joint[solution.query.rows] = solution.log_evidence
            variance[solution.query.rows] = solution.evidence_variance
    ratio = (log_joint[places] - member.log_evidence).exp().clamp(max=1).where(wanted, 0)
    return ratio, variance[places] + member.variance


def _share_inside(x: Tensor, event: Mapping[int, Region], places: Tensor) -> Tensor:
    """The share (r,) of draws (n, r, D) that lie in the event at these places (r,)."""
    inside = torch.ones_like(x[..., 0], dtype=torch.bool)
    for column, region in event.items():
        inside &= region.select(places).contains(x[..., column])
    return inside.float().mean(0)
