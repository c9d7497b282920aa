"""The posterior probability of ranges, sets and joint values, as a ratio of two evidences."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ... import _checks as checks
from ..._variables import Noise, Region
from ..._variables.noise import EvenNoise
from ..._variables.schema import unravel
from ..marginal import evidence_solvers
from ..particles.solver import Sampler
from ..query import Query
from ..solver import solve
from .member import MemberPosterior
from .mixture import MixturePosterior


@torch.no_grad()
def probability(
    mixture: MixturePosterior, event: Mapping[int, Region], shape: torch.Size
) -> Tensor:
    """That (*shape) of an event, where it and the posterior's rows broadcast to ``shape``.

    It is the probability of the event with the evidence, over that of the evidence. Where that is
    an estimate, and counting posterior draws would have less variance, those are counted instead.
    """
    places = places_by_row(mixture, shape)
    flat = {column: region.flatten(shape) for column, region in event.items()}
    result = mixture.shares.new_zeros(shape.numel())
    for member, share in zip(mixture.members, mixture.shares, strict=True):
        estimate, variance = _ratio(mixture, member, event, shape, places)
        for rows, x in _draws(mixture, member, (variance > 0).any(0)):
            counted = torch.stack([_share_inside(x, flat, own) for own in places[:, rows]])
            its_variance = 1 / (counted * member.ess[rows].clamp(max=len(x)))
            better = its_variance * (1 - counted) < variance[:, rows]
            estimate[:, rows] = counted.to(estimate.dtype).where(better, estimate[:, rows])
        result[places] += share * estimate
    return result.view(shape)


@torch.no_grad()
def joint_probs(mixture: MixturePosterior, columns: Sequence[int]) -> Tensor:
    """The probabilities (N, Ka, Kb, ...) of the joint values of some finite columns."""
    schema = mixture.schema
    like = mixture.centre
    states = [int(schema.states[column]) for column in columns]
    checks.fits("the joint probabilities", len(mixture), *states)
    if not len(mixture):
        return mixture.shares.new_zeros(0, *states)
    radix = torch.tensor(states, device=like.device)
    first = like.new_tensor(schema.first[list(columns)])
    values = first + unravel(torch.arange(math.prod(states), device=like.device), radix)  # (V, C)
    points = values.view(len(values), *[1] * len(mixture.shape), len(columns)).unbind(-1)
    event = {column: Region(point, point) for column, point in zip(columns, points, strict=True)}
    shape = torch.Size((len(values), *mixture.shape))
    places = places_by_row(mixture, shape)

    probs = mixture.shares.new_zeros(len(values), len(mixture))
    for member, share in zip(mixture.members, mixture.shares, strict=True):
        exact = member.ess.isinf()
        own = _ratio(mixture, member, event, shape, places, exact)[0]
        for rows, x in _draws(mixture, member, ~exact):
            number = torch.zeros_like(x[..., 0], dtype=torch.long)
            for column, count in zip(columns, states, strict=True):
                number = number * count + (x[..., column] - int(schema.first[column])).long()
            weights = own.new_full(number.shape, 1 / len(x))
            own[:, rows] = own[:, rows].scatter_add(0, number, weights)
        probs += share * own
    return probs.T.reshape(len(mixture), *states)


def exact_probability(
    mixture: MixturePosterior, event: Mapping[int, Region], wanted: Tensor
) -> Tensor:
    """That (V, N) of V events, in exact rows. It is 0 where it is not ``wanted`` (V, N)."""
    shape = torch.Size((len(wanted), *mixture.shape))
    places = places_by_row(mixture, shape)
    probs = mixture.shares.new_zeros(wanted.shape)
    for member, share in zip(mixture.members, mixture.shares, strict=True):
        probs += share * _ratio(mixture, member, event, shape, places, wanted)[0]
    return probs


def places_by_row(mixture: MixturePosterior, shape: torch.Size) -> Tensor:
    """The flat positions (V, N) in ``shape`` to which each of the posterior's rows broadcasts."""
    owner = mixture.members[0].query.index.view(mixture.shape).expand(shape).flatten()
    return owner.argsort(stable=True).view(len(mixture), len(owner) // max(len(mixture), 1)).T


def _draws(
    mixture: MixturePosterior, member: MemberPosterior, wanted: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """The possible rows (r,) among the ``wanted`` (N,), in chunks, with their draws (n, r, D)."""
    index = torch.nonzero(wanted & (member.log_evidence > -math.inf))[:, 0]
    for rows in mixture.chunks(index, max(mixture.particles, 1)):
        yield rows, member.draw(rows, mixture.particles, EvenNoise(mixture.seed))


def _ratio(
    mixture: MixturePosterior,
    member: MemberPosterior,
    event: Mapping[int, Region],
    shape: torch.Size,
    places: Tensor,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A member's probabilities (V, N) and their relative variances, where ``wanted``."""
    possible = member.log_evidence > -math.inf
    wanted = possible if wanted is None else wanted & possible
    log_joint = member.ess.new_full((shape.numel(),), -math.inf)
    variance = torch.zeros_like(log_joint)
    if wanted.any():
        query = Query.of(member.query.chain, mixture.cells.within(event), shape)
        solvers = evidence_solvers(Sampler(mixture.particles), member.max_states)
        noise = Noise(mixture.seed, shared=True)
        for solution in solve(query.select(places[wanted.expand_as(places)]), solvers, noise):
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
