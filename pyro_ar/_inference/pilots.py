"""Small trial runs that find a good ``Proposal`` for each row.

The first tries every value of every tabulated cell, however rare. Each later one follows the
proposal that matches the last one's weights, flattened until enough particles count. The final run
uses none of their particles, and so stays unbiased.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._tensors import choose, precise, take
from .._variables import Noise
from .moments import moment_columns, moment_start, tally
from .population import Population, normalized
from .proposal import Proposal, log_correction, tabulated
from .query import Query
from .windows import DRAWS_PER_SLOPE, fit_windows

MAX_PILOTS = 10
PILOT_PARTICLES = 256  # or more for a large final run, and for windows at most:
OVER_FINAL = 4  # times as many as that has
TRYING = 0.75  # the share of the first pilot that tries rare values
GOOD_ENOUGH = 0.3  # effective particles, as a share of all
FITTED_TO = 0.1  # likewise, the fewest that a proposal is fitted to
GROWTH = 1.25  # of that share from one pilot to the next, which counts as progress
WINDOW_COST = 8  # of adapting windows, in plain runs of a pilot's size
SHARP = 30  # nats between the best particle and the median one, in one cell
FEW_WINDOWS = 4  # numeric hidden cells, past which resampling serves all but sharp evidence better
MAX_WINDOWS = 32  # and past which none are steered
MAX_TEMPERED = 2  # windows; with more, undoing their steering leaves too few particles to fit to
TEMPERATURES = 14
SHARES = (0.1, 0.5, 0.9)
MIN_GAIN = 0.05  # nats, for which a cell is worth steering


class Piloted(NamedTuple):
    proposal: Proposal | None
    log_evidence: Tensor  # (R,), the highest that any pilot estimated


def pilot(query: Query, particles: int, noise: Noise, *, only_sharp: bool = False) -> Piloted:
    """Adapt a proposal for a final run of so many ``particles``.

    With ``only_sharp``, numeric cells are steered only in the rows that would be hopeless without.
    """
    schema = query.schema
    listed = torch.as_tensor(tabulated(schema), device=query.known.device)
    values = int(schema.states[tabulated(schema)].sum())
    ample = max(PILOT_PARTICLES, particles // 8, 4 * values)
    for_tables = max(min(ample, particles), 4)
    for_windows = min(ample, OVER_FINAL * particles)

    explorers = max(for_tables, particles // 2) if values else for_tables
    trying = int(TRYING * explorers)
    tried = query.hidden & listed
    if values:
        scouts = _explore(query, explorers, tried, noise.branch(0))
        unsteered = slice(trying, None)
    else:  # with no values to try, the unsteered share alone shows which rows need windows
        scouts = _explore(query, max(explorers - trying, 4), tried, noise.branch(0))
        unsteered = slice(None)

    numeric = query.hidden & ~listed
    needy = _is_sharp(scouts, unsteered)
    if not only_sharp:  # windows pay where they gain more than plain particles would for their cost
        log_weight = scouts.log_weight[unsteered]
        break_even = 0.5 * particles / (particles + WINDOW_COST * for_windows)
        uneven = _effective_share(log_weight) < max(break_even, 1.5 / len(log_weight))
        needy |= uneven & (numeric.sum(-1) <= FEW_WINDOWS)
    numeric &= (needy & (numeric.sum(-1) <= MAX_WINDOWS))[:, None]
    if not (tried | numeric).any():
        return Piloted(None, scouts.log_evidence)

    population = scouts if values else _explore(query, explorers, tried, noise.branch(-1))
    proposal = _refit(population, *_compact(query, numeric))
    proposal.share.masked_fill_(numeric, SHARES[-1])
    found = Piloted(proposal, scouts.log_evidence)
    windowed = numeric.any(-1)
    for rows, count in ((windowed, for_windows), (proposal.share.any(-1) & ~windowed, for_tables)):
        _improve(found, query, torch.nonzero(rows)[:, 0], numeric, count, noise)
    return found if proposal.share.any() else Piloted(None, found.log_evidence)


def _improve(
    found: Piloted, query: Query, index: Tensor, numeric: Tensor, count: int, noise: Noise
) -> None:
    """Run pilots on some rows until each is good enough, or has twice made no progress."""
    assert found.proposal is not None
    columns, used = _compact(query, numeric)
    last = torch.zeros_like(found.log_evidence)
    stalls = torch.zeros_like(query.rows)
    for number in range(1, MAX_PILOTS):
        if not len(index):
            break
        population = Population(query.select(index), count, found.proposal.select(index))
        population.run(noise.branch(number), None)
        effective = _effective_share(population.log_weight)
        climbed = population.log_evidence > found.log_evidence[index] + 1
        stalls[index] += ~(climbed | (effective > GROWTH * last[index]))
        last[index] = last[index].maximum(effective)
        found.log_evidence[index] = found.log_evidence[index].maximum(population.log_evidence)

        better = _refit(population, columns[index], used[index])
        steered = better.share.any(-1) | numeric[index].any(-1)
        unsettled = steered & (effective < GOOD_ENOUGH) & (stalls[index] < 2)
        # Windows that have yet to find their place show no gain, but nothing else can find it.
        searching = _is_sharp(population) | (unsettled & (number < MAX_PILOTS - 1))
        trying = numeric[index] & searching[:, None]
        better.share = better.share.clamp(min=SHARES[1]).where(trying, better.share)
        found.proposal.update(index, better)
        index = index[unsettled]


def _explore(query: Query, count: int, tried: Tensor, noise: Noise) -> Population:
    """A run in which the first particles each take one value of the cells ``tried`` (R, D).

    They take further values at random, from hardly any to most, for causes that act together.
    """
    schema = query.schema
    like = precise(query.typical)
    owners = moment_columns(schema)
    states = like.new_tensor(schema.states.clip(min=1))
    candidates = take(tried, owners).to(like.dtype)  # (R, M)
    trying = int(TRYING * count)
    levels = (torch.arange(trying, dtype=like.dtype, device=like.device)[:, None] + 0.5) / trying
    slot = choose(candidates.T, levels.expand(-1, len(query)))  # (trying, R)

    rarest = 0.5 / tried.sum(-1, keepdim=True).clamp(min=1)
    at_random = 0.7 * rarest ** noise.uniform(like[None, :, :1].expand(trying, -1, -1))
    in_turn = states / candidates.sum(-1, keepdim=True).clamp(min=1)
    share = like.new_zeros(count, *tried.shape)
    share[:trying] = at_random * tried
    proposal = Proposal(share, candidates / take(states, owners))
    population = Population(query, count, proposal)

    column = torch.as_tensor(owners, device=like.device)[slot]
    values = np.arange(len(owners)) - moment_start(schema)[owners] + schema.first[owners]
    value = population.x.new_tensor(values)[slot]
    taken = (column.unsqueeze(-1) == torch.arange(len(schema), device=like.device)) & tried
    population.x[:trying] = value.unsqueeze(-1).where(taken, population.x[:trying])
    population.run(noise, None)
    # The run charged the values taken in turn as if they had been taken at random.
    assert population.record is not None
    log_ratio = -states.log() - population.record[:trying]
    true_share = (at_random + in_turn * (1 - at_random)) * tried
    population.log_debt[:trying] = log_correction(true_share, log_ratio).sum(-1).nan_to_num(0)
    return population


def _refit(population: Population, columns: Tensor, used: Tensor) -> Proposal:
    """The proposal that matches a pilot's particles."""
    query = population.query
    schema = query.schema
    assert population.record is not None
    fewest = (DRAWS_PER_SLOPE + 1) * used.sum(-1).clamp(min=2)
    wanted = (fewest / len(population.x)).clamp(FITTED_TO, GOOD_ENOUGH)
    weight = _flattened(population.log_weight, wanted)
    listed = torch.as_tensor(tabulated(schema), device=weight.device)
    moments = tally(schema, population.x, weight, query.index, query.typical)
    table = moments.where(take(listed, moment_columns(schema)), 0)
    windows = None
    if used.shape[1]:
        few = used.sum(-1) <= MAX_TEMPERED
        tempered = _tempered(population, wanted, weight).where(few, weight)
        windows = fit_windows(query, columns, used, population.x, tempered)
    proposal = Proposal(weight.new_zeros(query.known.shape), table, windows)

    by_table = proposal.table_log_probs(schema, population.x, np.arange(len(schema)))
    log_ratio = (by_table - population.record).where(listed, population.record)
    log_ratio = log_ratio.where(weight.unsqueeze(-1) > 0, 0)
    # A table gains this much by chance, since it is judged on the particles that it was fitted to.
    luck = weight.new_tensor(schema.states) * weight.square().sum(0)[:, None]
    best = MIN_GAIN + luck.where(listed, 0)
    windowed = torch.zeros_like(query.known).scatter(-1, columns, used)
    for share in SHARES:
        correction = log_correction(weight.new_tensor(share), log_ratio)
        gain = -(weight.unsqueeze(-1) * correction).sum(0)
        improves = (gain > best) & query.hidden & (listed | windowed)
        proposal.share.masked_fill_(improves, share)
        best = gain.where(improves, best)
    return proposal


def _compact(query: Query, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The columns (R, U) of some cells in the model's order, padded, and which are not padding."""
    order = query.schema.order
    ordered = take(cells, order)
    positions = (~ordered).long().argsort(dim=-1, stable=True)[:, : int(cells.sum(-1).max())]
    return torch.as_tensor(order, device=cells.device)[positions], ordered.gather(-1, positions)


def _tempered(population: Population, wanted: Tensor, otherwise: Tensor) -> Tensor:
    """Weights (P, R) with the evidence's part alone flattened, where that is enough.

    They still undo the steering, so a mode that was steered to less is not lost for good.
    """

    def log_weight(power: Tensor) -> Tensor:
        return population.log_fit * power + population.log_debt

    power = torch.ones_like(population.log_fit[0])
    for _ in range(TEMPERATURES):  # downwards, since too low a power leaves the debts uneven
        found = _effective_share(log_weight(power)) >= wanted
        if found.all():
            break
        power = power.where(found, power / 3)
    for step in range(1, 4):  # and back up as far as it goes
        higher = (power * 3 ** (0.5**step)).clamp(max=1)
        power = higher.where(_effective_share(log_weight(higher)) >= wanted, power)
    return normalized(log_weight(power)).where(found, otherwise)


def _flattened(log_weight: Tensor, wanted: Tensor) -> Tensor:
    """Weights (P, R) raised to the highest power up to 1 at which a ``wanted`` share count."""
    log_power = torch.zeros_like(log_weight[0])
    uneven = _effective_share(log_weight) < wanted
    if uneven.any():
        step = math.log(1e4)
        log_power -= step
        for _ in range(8):
            step /= 2
            even = _effective_share(log_weight * log_power.exp()) >= wanted
            log_power += step * (2 * even - 1)
    return normalized(log_weight * log_power.where(uneven, 0).exp())


def _is_sharp(population: Population, particles: slice = slice(None)) -> Tensor:
    """The rows (R,) with a cell of evidence from which most particles are hopelessly far."""
    assert population.record is not None
    terms = population.record[particles]
    far = terms.median(0).values < terms.amax(0) - SHARP
    return (far & ~population.query.hidden).any(-1)


def _effective_share(log_weight: Tensor) -> Tensor:
    """The effective number (R,) of weighted particles, over their number; 0 if all are dead."""
    concentration = len(log_weight) * normalized(log_weight).square().sum(0)
    return (1 / concentration).where(concentration > 0, 0)
