"""The learning signal of a site without ``rsample``: the part of the ELBO that it can affect.

Signals are summed in float64 on the CPU, so that a large constant in the log joint cancels
against the baseline without drowning the differences between particles.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from pyro.ops.provenance import detach_provenance, get_provenance
from pyro.poutine import Trace
from torch import Tensor

from ..handlers import sample_sites
from .enumeration import LogFactor, is_enumerated, log_factors


class Plates(NamedTuple):
    """The plates around a site."""

    vectorized: frozenset[tuple[str, int, int]]  # the name, dimension and size of each
    sequential: frozenset[tuple[str, int]]  # the name of each, and which row the loop is on

    @classmethod
    def around(cls, site: Any) -> "Plates":
        frames = site["cond_indep_stack"]
        # A plate's counter runs on when the plate is looped over a second time.
        return cls(
            frozenset((f.name, f.dim, f.size) for f in frames if f.vectorized),
            frozenset((f.name, f.counter % f.size) for f in frames if not f.vectorized),
        )

    def shared(self, other: "Plates") -> "Plates":
        return Plates(self.vectorized & other.vectorized, self.sequential & other.sequential)

    def within(self, other: "Plates") -> bool:
        """Whether these include all of ``other``."""
        return self.shared(other) == other

    def on_another_row(self, other: "Plates") -> bool:
        """Whether the two are on different rows of one sequential plate."""
        rows = dict(other.sequential)
        return any(rows.get(name, row) != row for name, row in self.sequential)


class Term(NamedTuple):
    """One site's share of log p(x, z) - log q(z)."""

    site: str
    value: Tensor  # scaled, masked and detached
    plates: Plates
    settled: float  # the position of the guide's last site that can have changed it
    power: float = 1.0


class ScoreFunctionSite(NamedTuple):
    """A site of the guide that learns by the score function."""

    site: str
    log_prob: Tensor  # neither scaled nor masked
    signal: Tensor  # of the same shape


class TracePair:
    """One run of the guide and the model: a particle, or all of them in a plate.

    Gradients, but not the ``elbo``, are those of a likelihood raised to ``power``.
    """

    def __init__(self, model_trace: Trace, guide_trace: Trace, power: float) -> None:
        self.model_sites = sample_sites(model_trace)
        self.guide_sites = sample_sites(guide_trace)
        self.model_has_parameters = bool(model_trace.param_nodes)
        self.power = power
        self.factors = log_factors(model_trace, self.model_sites)
        self.terms = list(self._terms())
        self.elbo = sum(float(term.value.sum()) for term in self.terms)

    def pathwise(self) -> Tensor | float:
        """The part of the ELBO whose ordinary gradient is wanted."""
        parts = [self._power_of(factor) * factor.value.sum() for factor in self.factors]
        for site in self.guide_sites:
            if isinstance(entropy := site["score_parts"].entropy_term, Tensor):
                parts.append(-entropy.sum())
        return sum(map(detach_provenance, parts), 0.0)

    def leaves_a_plate(self) -> bool:
        """Whether the guide goes on outside the plates of a site that has a score function.

        A site out there may read all the rows and pass the news on to each, which only tracking
        provenance can tell.
        """
        entered: set[Plates] = set()
        for site in self.guide_sites:
            plates = Plates.around(site)
            if not all(plates.within(other) for other in entered):
                return True
            if _learns_by_score(site):
                entered.add(plates)
        return False

    def scores(self) -> Iterator[ScoreFunctionSite]:
        """Each site that has a score function to learn by, with its signal."""
        own = self._independent_plates()
        signals: dict[Plates, Tensor] = {}  # the first site's serves the others in its plates
        for position, site in enumerate(self.guide_sites):
            if not _learns_by_score(site):
                continue
            self._require_finite()
            plates = own[site["name"]]
            if plates not in signals:
                signals[plates] = self._signal(plates, position)
            log_prob = detach_provenance(site["score_parts"].score_function)
            signal, _ = torch.broadcast_tensors(signals[plates], _precise(log_prob))
            yield ScoreFunctionSite(site["name"], log_prob, signal.reshape(log_prob.shape))

    def _independent_plates(self) -> dict[str, Plates]:
        """For each guide site, those of its plates whose rows no later site ties together."""
        own = {site["name"]: Plates.around(site) for site in self.guide_sites}
        for in_guide, sites in [(True, self.guide_sites), (False, self.model_sites)]:
            for reader in sites:
                plates = Plates.around(reader)
                for name in get_provenance(reader["log_prob"]) & own.keys():
                    if in_guide or plates.on_another_row(own[name]):
                        own[name] = own[name].shared(plates)
        return own

    def _terms(self) -> Iterator[Term]:
        positions = {}
        for position, site in enumerate(self.guide_sites):
            positions[site["name"]] = position
            yield Term(site["name"], -_precise(site["log_prob"]), Plates.around(site), position)
        latest = -1
        settled = {}
        for site in self.model_sites:
            if not site["is_observed"] and not is_enumerated(site):
                latest = max(latest, positions[site["name"]])
            settled[site["name"]] = latest
        for factor in self.factors:
            name = factor.sites[-1]["name"]
            plates = functools.reduce(Plates.shared, map(Plates.around, factor.sites))
            yield Term(name, _precise(factor.value), plates, settled[name], self._power_of(factor))

    def _power_of(self, factor: LogFactor) -> float:
        return self.power if any(site["is_observed"] for site in factor.sites) else 1.0

    def _signal(self, plates: Plates, position: int) -> Tensor:
        """For each row of ``plates``, the terms that the guide's site at ``position`` bears on."""
        signal = torch.zeros((), dtype=torch.float64, device="cpu")
        for term in self.terms:
            if term.plates.on_another_row(plates):
                continue
            # An earlier term in the same plates stays: near the optimum it cancels later ones.
            if term.settled < position and not term.plates.within(plates):
                continue
            shared = {dim for _, dim, _ in term.plates.shared(plates).vectorized}
            others = [dim for dim in range(-term.value.dim(), 0) if dim not in shared]
            total = term.value.sum(others, keepdim=True) if others else term.value
            signal = signal + term.power * total
        return signal

    def _require_finite(self) -> None:
        if math.isfinite(self.elbo):
            return
        term = next(term for term in self.terms if not term.value.sum().isfinite())
        raise ValueError(
            f"site {term.site!r} adds {float(term.value.sum())} to the ELBO at a draw from the "
            "guide, expected a finite number. The guide must draw only what the model allows; "
            "if a number overflowed, start the guide narrower or lower the learning rate"
        )


def _learns_by_score(site: Any) -> bool:
    log_prob = site["score_parts"].score_function
    return isinstance(log_prob, Tensor) and log_prob.requires_grad


def _precise(log_prob: Tensor) -> Tensor:
    return detach_provenance(log_prob).detach().cpu().double()
