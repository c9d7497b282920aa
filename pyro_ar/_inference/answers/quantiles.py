"""The posterior CDF of one column, as a mean of conditional CDFs, and its inverse by bisection."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors import precise, widened
from ..._variables import Conditional, Region
from ..._variables.averaged import Averaged, Stacked
from ..._variables.conditional import Point, last_short, least
from ..._variables.noise import EvenNoise
from ..query import Query
from .member import MemberPosterior
from .mixture import MixturePosterior

MAX_DRAWS = 4096  # whose conditionals are averaged, which makes a CDF good to 0.01
Curve = Callable[[Tensor], Tensor]  # from values (r,) to probabilities (r,)


class RowCdfs(NamedTuple):
    """The CDFs of some rows."""

    rows: Tensor  # (r,)
    cdf: Curve
    draws: Tensor | None  # (n, r), of the column; None where the CDF is exact

    def reaches(self, target: Tensor, x: Tensor) -> Tensor:
        return self.cdf(x) >= target


@torch.no_grad()
def cdf(mixture: MixturePosterior, column: int, values: Tensor) -> Tensor:
    """The probability (V, N) of at most each of ``values`` (V, N)."""
    result = mixture.shares.new_zeros(values.shape)
    for part in _parts(mixture, column):
        for k, own in enumerate(values[:, part.rows]):
            result[k, part.rows] = part.cdf(own).clamp(max=1)
    return result.where(~values.isnan(), math.nan)


@torch.no_grad()
def quantiles(mixture: MixturePosterior, column: int, levels: Tensor) -> Tensor:
    """The least values (N, Q) whose CDF reaches ``levels`` (Q,); 0 in an impossible row."""
    result = mixture.centre.new_zeros(len(mixture), len(levels))
    for part in _parts(mixture, column):
        like = widened(result[part.rows, 0])
        whole = part.cdf(torch.full_like(like, math.inf))  # 1, but for rounding
        ascending = None if part.draws is None else part.draws.sort(0).values
        for k, level in enumerate(levels.clamp(min=torch.finfo(like.dtype).tiny)):
            reaches = functools.partial(part.reaches, level * whole)
            found = least(reaches, like) if ascending is None else _first(reaches, ascending)
            result[part.rows, k] = found.to(result.dtype)
    if ((levels == 0) | (levels == 1)).any():
        low, high = _ends(mixture, column).unsqueeze(-1)
        result = low.where((levels == 0) & ~low.isnan(), result)
        result = high.where((levels == 1) & ~high.isnan(), result)
    return result


def _ends(mixture: MixturePosterior, column: int) -> Tensor:
    """The lowest and highest values (2, N), which no draw reaches; NaN where a search finds them.

    It does so for a known cell, a finite one, one in a set, and a rounded number within its bounds.
    """
    variable = mixture.schema.variables[column]
    query = mixture.members[0].query
    region = query.cells.regions.get(column)
    ends = mixture.centre.new_full((2, len(mixture)), math.nan)
    in_a_set = region is not None and region.values is not None
    rounded = variable.has_point_masses and not variable.discrete
    if variable.states is not None or in_a_set or rounded:
        return ends
    levels = ends.new_tensor([[0], [1]])
    x = query.padded(query.known)
    by_member = [m.query.model.conditional(x, column).icdf(levels) for m in mixture.members]
    found = torch.cat([own.expand_as(ends) for own in by_member])
    low, high = found.aminmax(dim=0)
    if region is not None:
        low = low.maximum(region.low.ceil() if variable.discrete else region.low)
        high = high.minimum(region.high.floor() if variable.discrete else region.high)
    return torch.stack([low, high]).where(mixture.possible & ~query.known[:, column], ends)


def _parts(mixture: MixturePosterior, column: int) -> Iterator[RowCdfs]:
    variable = mixture.schema.variables[column]
    if variable.states is not None:
        rows = torch.nonzero(mixture.possible)[:, 0]
        probs = mixture.probs(column)[rows]
        values = variable.values(probs)
        yield RowCdfs(rows, lambda x: (probs * (values <= x[:, None])).sum(-1), None)
        return
    exact = torch.stack([_is_exact(member, column) for member in mixture.members]).all(0)
    draws = min(mixture.particles, MAX_DRAWS) or MAX_DRAWS
    for chosen, count in ((exact, 1), (~exact, draws)):
        for rows in mixture.chunks(torch.nonzero(chosen & mixture.possible)[:, 0], count):
            yield _part(mixture, column, rows, count)


def _is_exact(member: MemberPosterior, column: int) -> Tensor:
    """The rows in which the cell is known, or has known ancestors and bears on no evidence."""
    query = member.query
    own = torch.zeros_like(query.known[:1])
    own[:, column] = True
    settled = (query.known | ~query.chain.upstream(own)).all(-1)
    return query.known[:, column] | (settled & ~query.upstream[:, column])


def _part(mixture: MixturePosterior, column: int, rows: Tensor, count: int) -> RowCdfs:
    parts = []
    shares = []
    draws = []
    for member, share in zip(mixture.members, mixture.shares[:, rows], strict=True):
        x = member.draw(rows, count, EvenNoise(mixture.seed))
        x = x.where(~x.isnan(), mixture.centre[rows])  # where this member has no share
        draws.append(x[..., column])
        # A cell's conditional is its posterior, given a draw, only if no evidence depends on it.
        query = member.query.select(rows)
        free = ~query.essential[:, column]
        if free.any():
            parts.append(_mean_within(query.model.conditional(x, column), query, column, count))
            shares.append(share * free)
        if not free.all():
            parts.append(_mean_within(Point(draws[-1]), query, column, count))
            shares.append(share * ~free)
    whole = Averaged(Stacked(parts), torch.stack(shares, -1).log())
    region = _region(mixture.members[0].query.select(rows), column)

    def cdf(value: Tensor) -> Tensor:
        return whole.log_mass(region.intersection(Region.below(value))).exp()

    return RowCdfs(rows, cdf, torch.cat(draws) if count > 1 else None)


def _mean_within(parts: Conditional, query: Query, column: int, count: int) -> Averaged:
    """The mean (r,) of parts (n, r), each scaled to a mass of 1 in the cell's range or set."""
    log_mass = precise(parts.log_mass(_region(query, column))).expand(count, len(query))
    log_weights = (-math.log(count) - log_mass).where(log_mass.isfinite(), -math.inf)
    return Averaged(parts, log_weights, dim=-2)


def _region(query: Query, column: int) -> Region:
    everything = Region.below(torch.full_like(query.typical[:, column], math.inf))
    return query.cells.regions.get(column, everything)


def _first(reaches: Curve, ascending: Tensor) -> Tensor:
    """The first of some values (n, r) at which a rising condition holds, or else the last."""

    def value(rank: Tensor) -> Tensor:
        return ascending.gather(0, rank.clamp(max=len(ascending) - 1)[None])[0]

    before = torch.full_like(ascending[0], -1, dtype=torch.long)
    bits = (len(ascending) - 1).bit_length()
    return value(last_short(lambda rank: reaches(value(rank)), before, bits) + 1)
