"""Judges a guide by its importance weights: Pareto's k (Yao et al., 2018; Vehtari et al., 2024).

With many latents the weights degenerate even where every site is right, so the verdict goes on to
ask how far each site is from a better estimate of the posterior.
"""

import math
from typing import NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from ..._inference.particles.effective_size import effective_count
from ..._inference.particles.tempering import next_power
from .draws import Draws, Particles, Trained

MAX_K_HAT = 0.7  # beyond which the paper finds that even reweighted draws mislead
EVEN_SHARE = 0.5  # of the draws: with more effective, a heavy tail is one of slight differences
LEAST_SHARE = 0.01  # with fewer, most draws lie where the posterior does not, whatever the tail
SHORTEST_TAIL = 5  # different weights to which a distribution is fitted
TELLING_SHARE = 0.1  # of the draws that must be effective for their moments to say much
MAX_SHIFT = 0.25  # of a mean that counts as right, in deviations
MAX_RATIO = 1.3  # of a deviation that counts as right
NAMED = 3  # the most sites in a warning


def pareto_k(log_weights: Tensor) -> float:
    """The shape of the generalised Pareto distribution that fits the largest weights (S,)."""
    count = math.ceil(min(0.2 * len(log_weights), 3 * math.sqrt(len(log_weights))))
    largest = log_weights.topk(count + 1).values
    weights = (largest - largest[0]).exp()
    if not weights[-1] > 0:  # they span more than a float can hold
        return math.inf
    excess = (weights - weights[-1])[weights > weights[-1]]
    if len(excess.unique()) < SHORTEST_TAIL:  # they are tied, as a discrete guide's may be
        are_few = effective_count(log_weights) < len(weights) / 2
        return math.inf if are_few else -math.inf
    with torch.device("cpu"):  # Pyro makes its grid on the default device
        return float(fit_generalized_pareto(excess)[0])


def are_trusted(log_weights: Tensor) -> bool:
    """Whether draws that are resampled by these weights (S,) stand for the posterior."""
    share = float(effective_count(log_weights)) / len(log_weights)
    return share >= EVEN_SHARE or (share >= LEAST_SHARE and pareto_k(log_weights) <= MAX_K_HAT)


def doubt_about(trained: Trained) -> str | None:
    """Why a result's draws cannot be trusted and what to do about it, if they cannot."""
    log_weights = trained.draws.log_weights
    reasons = []
    advice = "Try one AutoNADE for the whole model, or NUTS"
    if log_weights is not None and not are_trusted(log_weights):
        if trained.particles is None:
            reason = _doubt_from_weights(trained.draws)
        else:
            reason = _doubt_from_particles(trained.draws, trained.particles)
        if reason is not None:
            effective = float(effective_count(log_weights))
            reasons.append(
                f"{reason}. Pareto's k is {pareto_k(log_weights):.2f}, where up to {MAX_K_HAT} is "
                f"good, and {effective:,.0f} of {len(log_weights):,} draws are effective"
            )
    if trained.is_nade:
        advice = "Try more components or hidden units, reparameterise those sites, or use NUTS"
    if trained.particles is not None and trained.particles.unmixed:
        advice = "Reparameterise those sites or give them firmer priors, or use NUTS"
    if not trained.converged:
        count = len(trained.losses)
        reasons.insert(0, f"it has not converged, since the loss still fell after {count:,} steps")
        advice = "Pass more steps, or start the parameters nearer to their values"
    return f"{'; '.join(reasons)}. {advice}" if reasons else None


class _Gap(NamedTuple):
    """How far a site's worst entries are from a better estimate of their posterior."""

    site: str
    shift: float  # of a mean, in deviations
    ratio: float  # of the better deviation to the guide's

    @property
    def size(self) -> float:
        """Above 1 if the site is in doubt."""
        return max(self.shift / MAX_SHIFT, abs(math.log(self.ratio)) / math.log(MAX_RATIO))

    def __str__(self) -> str:
        if self.shift > MAX_SHIFT:
            return f"move {self.site!r} by about {float(f'{self.shift:.2g}'):g} deviations"
        factor = max(self.ratio, 1 / self.ratio)
        return f"make {self.site!r} {factor:.1f} times {'wider' if self.ratio > 1 else 'narrower'}"


def _doubt_from_weights(draws: Draws) -> str | None:
    """Where a few weights outweigh the rest, a power of them is used and its effect scaled up."""
    values, log_weights = draws
    assert log_weights is not None
    if not log_weights.isfinite().any():
        return "the model rules out all of its draws"
    power = float(next_power(log_weights[:, None], log_weights.new_zeros(1), TELLING_SHARE))
    flattened = power * log_weights
    error = float(effective_count(flattened)) ** -0.5
    gaps = [_gap(name, own, own, flattened.softmax(0)) for name, own in values.items()]
    gaps = [gap._replace(shift=(gap.shift > 4 * error) * gap.shift / power) for gap in gaps]
    if listed := _listed(gaps):
        return f"the weighted draws {listed}"
    if power == 1 and effective_count(log_weights) >= LEAST_SHARE * len(log_weights):
        return None
    return (
        f"the weighted draws move no mean by over {max(MAX_SHIFT, 4 * error / power):.2g} "
        "deviations, but are too uneven to check the spreads or how the sites vary together"
    )


def _doubt_from_particles(draws: Draws, particles: Particles) -> str | None:
    gaps = [_gap(name, own, particles.values[name]) for name, own in draws.values.items()]
    reasons = [f"the particles that it was fitted to {listed}"] if (listed := _listed(gaps)) else []
    if particles.unmixed:
        names = ", ".join(map(repr, particles.unmixed[:NAMED]))
        reasons.append(f"its particles may be wrong in {names}, where they hardly moved")
    return "; ".join(reasons) or None


def _gap(site: str, drawn: Tensor, better: Tensor, weights: Tensor | None = None) -> _Gap:
    """From a guide's draws (S, ...), and better ones (N, ...) with any weights (N,)."""
    drawn, better = (own.reshape(len(own), -1).cpu().double() for own in (drawn, better))
    weights = better.new_full((len(better),), 1 / len(better)) if weights is None else weights
    mean = weights @ better
    deviation = (weights @ (better - mean).square()).sqrt()
    varies = (better != better[0]).any(0) | (drawn != better[0]).any(0)
    shift = (mean - drawn.mean(0)).abs() / deviation.maximum(drawn.std(0))
    is_whole = (drawn == drawn.round()).all(0)  # a rare label's deviation is mostly noise
    log_ratio = (deviation / drawn.std(0)).log().nan_to_num(0, 9, -9).where(varies & ~is_whole, 0)
    worst = log_ratio[log_ratio.abs().argmax()]
    return _Gap(site, float(shift.nan_to_num(0).where(varies, 0).max()), float(worst.exp()))


def _listed(gaps: list[_Gap]) -> str:
    """The sites in doubt, from the worst down."""
    doubted = sorted((gap for gap in gaps if gap.size > 1), key=lambda gap: -gap.size)
    more = [f"change {len(doubted) - NAMED} more sites"] if len(doubted) > NAMED else []
    return ", ".join([*map(str, doubted[:NAMED]), *more])
