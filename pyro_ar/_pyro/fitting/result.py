"""What ``fit_guide`` returns."""

import math
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ... import _checks as checks
from ..._inference.particles.effective_size import effective_count
from ..._tensors import choose, log_mean
from ..._variables import Noise
from ..batching import Tensors, selected
from ..handlers import Run
from .arviz import data_tree
from .diagnostics import are_trusted
from .draws import Trained
from .predictive import Predictive

if TYPE_CHECKING:
    from xarray import DataTree

LEAST_POOL = 1000  # draws to resample from, since few would leave the guide's own bias
MAX_POOL = 20  # times as many as are wanted


class PosteriorSampler:
    """Draws from a trained guide and its model, at the parameters that training left them."""

    def __init__(self, model: Run, trained: Trained, names: list[str]) -> None:
        """``names`` are those of the parameters that the two read."""
        self.model = model
        self.draw = trained.draw
        self.complete = trained.complete
        self.parameters = {}
        for name in names:
            if name in pyro.get_param_store():
                value: Any = pyro.param(name).detach().clone()
                value.unconstrained = lambda own=value: own  # which Pyro asks of a parameter
                self.parameters[name] = value
        log_weights = trained.draws.log_weights
        self.effective_share = None  # of the weights, if they can be trusted
        if log_weights is not None and are_trusted(log_weights):
            self.effective_share = float(effective_count(log_weights)) / len(log_weights)

    @torch.no_grad()
    def latents(self, count: int) -> Tensors:
        """The guide's sites (count, *shape)."""
        values = self._resampled(count)
        return values if self.complete is None else self.complete(values, count)

    def _resampled(self, count: int) -> Tensors:
        """By sampling-importance-resampling, where that is safe."""
        if self.effective_share is None:
            return self.draw(count).values
        pool = max(math.ceil(count * min(1 / self.effective_share, MAX_POOL)), LEAST_POOL)
        values, log_weights = self.draw(pool)
        assert log_weights is not None
        # Truncated (Ionides, 2008), or one draw far out in a tail could fill much of the sample.
        log_weights = log_weights.clamp(max=log_mean(log_weights) + math.log(pool) / 2)
        noise = Noise()
        levels = (noise.permutation(count) + noise.uniform(log_weights[:1])) / count  # systematic
        return selected(values, choose(log_weights.softmax(0)[:, None], levels[:, None])[:, 0])


@dataclass(frozen=True)
class GuideFit:
    """What ``fit_guide`` did, which describes it, and the posterior that it found."""

    losses: list[float]
    k_hat: float
    log_evidence: float
    sampler: InitVar[PosteriorSampler]

    def __post_init__(self, sampler: PosteriorSampler) -> None:
        object.__setattr__(self, "_sampler", sampler)

    def sample(self, n: int) -> dict[str, Tensor]:
        """Draws (n, *shape) from the posterior of every latent and deterministic site.

        They are the guide's, resampled by their importance weights if those can be trusted, which
        removes most of the guide's error. A subsampled plate comes whole. A later fit does not
        change them.

        Examples:
            >>> def model():
            ...     side = pyro.sample("side", pyro.distributions.Uniform(1.0, 2.0))
            ...     pyro.deterministic("area", side**2)
            >>> draws = ar.fit_guide(model, ar.AutoNADE(model), progress=False).sample(4000)
            >>> draws["side"].shape, draws["area"].equal(draws["side"] ** 2)
            (torch.Size([4000]), True)
        """
        return self._with_draws(n, lambda predictive, draws: predictive.completed(draws))

    def to_arviz(self, n: int = 4000) -> "DataTree":
        """``sample(n)`` as one chain, for ArviZ's summaries, plots and model comparison.

        The tree has the groups ``posterior``, ``log_likelihood`` and ``observed_data``, and plates
        as its dimensions. It needs the extra ``arviz``.

        Examples:
            >>> def model(y):
            ...     level = pyro.sample("level", pyro.distributions.Normal(0.0, 1.0))
            ...     with pyro.plate("rows", len(y)):
            ...         pyro.sample("y", pyro.distributions.Normal(level, 1.0), obs=y)
            >>> result = ar.fit_guide(model, ar.AutoNADE(model), torch.ones(3), progress=False)
            >>> dict(result.to_arviz(100)["log_likelihood"].sizes)
            {'chain': 1, 'draw': 100, 'rows': 3}
        """
        return self._with_draws(n, data_tree)

    def _with_draws(self, n: int, function: Any) -> Any:
        n = checks.whole("n", n, 1)
        sampler = vars(self).get("_sampler")
        if sampler is None:
            raise ValueError(
                "a copy of a result holds no model to draw from; keep its sample(n) instead"
            )
        with poutine.block(), poutine.replay(params=sampler.parameters), torch.no_grad():
            draws = sampler.latents(n)
            return function(Predictive(sampler.model, draws), draws) if draws else {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sampler"}
