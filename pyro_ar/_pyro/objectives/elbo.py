"""An ELBO with the REINFORCE leave-one-out gradient (Kool et al., 2019)."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from pyro.infer import ELBO
from pyro.infer.enum import get_importance_trace
from pyro.infer.tracegraph_elbo import TrackNonReparam
from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.trace_messenger import TraceMessenger
from pyro.util import warn_if_nan
from torch import Tensor

from ... import _checks as checks
from ..handlers import Program
from .enumeration import SumOut, require_guided
from .signals import TracePair
from .subsamples import FixedSubsamples


class LeaveOneOutELBO(ELBO):
    """An ELBO for guides without ``rsample``: each particle's baseline is the mean of the others.

    With ``f = log p(x, z) - log q(z)`` and K particles, such a site gets the unbiased gradient
    ``mean_k (f_k - mean_{j != k} f_j) grad log q(z_k)`` (Kool et al., 2019; Richter et al., 2020).
    Inside a plate each row has its own ``f``. Reparameterised sites and the model's parameters
    keep their ordinary gradients. The particles of a step share one subsample of each plate.
    As in ``TraceEnum_ELBO``, a site that the model marks with ``infer={"enumerate": "parallel"}``
    and that the guide leaves out is summed out exactly.

    Args:
        num_particles: K, at least 2.
        vectorize_particles: Whether to draw all the particles in one run, inside an outer plate.
            This is far faster, but the model and the guide must broadcast over that plate.
        max_plate_nesting: How many batch dimensions the model's own plates use. The default is
            to find out from one run.

    Examples:
        >>> nade = ar.NADEModule(3, hidden=8)
        >>> def model():
        ...     z = pyro.sample("z", pyro.distributions.Bernoulli(0.5).expand([3]).to_event(1))
        ...     pyro.sample("sum", pyro.distributions.Normal(z.sum(-1), 0.2), obs=torch.tensor(3.0))
        >>> def guide():
        ...     pyro.sample("z", ar.register("guide", nade)())
        >>> elbo = ar.LeaveOneOutELBO(num_particles=16, vectorize_particles=True)
        >>> svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), elbo)
        >>> losses = [svi.step() for _ in range(40)]
        >>> nade().sample((100,)).mean(0).round()
        tensor([1., 1., 1.])
    """

    def __init__(
        self,
        *,
        num_particles: int = 8,
        vectorize_particles: bool = False,
        max_plate_nesting: float = float("inf"),
    ) -> None:
        if checks.whole("num_particles", num_particles) < 2:
            raise ValueError(
                f"num_particles must be at least 2, found {num_particles}: each particle's "
                "baseline is the mean of the others"
            )
        if max_plate_nesting != float("inf"):
            max_plate_nesting = checks.whole("max_plate_nesting", max_plate_nesting, 0)
        super().__init__(
            num_particles=int(num_particles),
            vectorize_particles=checks.flag("vectorize_particles", vectorize_particles),
            max_plate_nesting=max_plate_nesting,
        )
        self._tracks_provenance = False  # it is slow, so only for a guide that turns out to need it
        self._sums_out = False  # likewise, and it needs a bound on the nesting of plates
        self._power = 1.0  # of the likelihood

    @torch.no_grad()
    def loss(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """An estimate of the negative ELBO."""
        return self._loss(self._runs(model, guide, args, kwargs))

    def differentiable_loss(
        self, model: Program, guide: Program, *args: Any, **kwargs: Any
    ) -> Tensor:
        """An estimate () of the negative ELBO, whose first derivatives are unbiased too."""
        loss, surrogate = self._loss_and_surrogate(model, guide, args, kwargs)
        return loss + (surrogate - surrogate.detach())

    def loss_and_grads(self, model: Program, guide: Program, *args: Any, **kwargs: Any) -> float:
        """``loss``, with its gradient added to each parameter's ``grad``."""
        loss, surrogate = self._loss_and_surrogate(model, guide, args, kwargs)
        if surrogate.requires_grad:
            surrogate.backward(retain_graph=self.retain_graph)
        return loss

    def _get_trace(
        self, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[Trace, Trace]:
        if self._sums_out:
            tracer = TraceMessenger()
            guide = tracer(guide)
            model = _summing_out(model, int(self.max_plate_nesting), tracer)
        with TrackNonReparam() if self._tracks_provenance else nullcontext():
            model_trace, guide_trace = get_importance_trace(
                "flat", self.max_plate_nesting, model, guide, args, kwargs
            )
        require_guided(model_trace, guide_trace.nodes)
        return model_trace, guide_trace

    def _runs(self, model: Program, guide: Program, args: Any, kwargs: Any) -> list[TracePair]:
        try:
            # A row's baseline is of little use unless the other particles saw the same row.
            with self._subsamples(), _RequireSummedOut():
                traces = self._get_traces(model, guide, args, kwargs)
                return [TracePair(p, q, self._power) for p, q in traces]
        except _NotSummedOut:
            if self._sums_out:
                raise
        self._sums_out = True
        if self.max_plate_nesting == float("inf"):
            self._guess_max_plate_nesting(model, guide, args, kwargs)
        return self._runs(model, guide, args, kwargs)

    def _subsamples(self) -> FixedSubsamples:
        return FixedSubsamples()

    def _loss(self, runs: list[TracePair]) -> float:
        loss = -sum(run.elbo for run in runs) / self.num_particles
        warn_if_nan(loss, "loss")
        return loss

    def _loss_and_surrogate(
        self, model: Program, guide: Program, args: Any, kwargs: Any
    ) -> tuple[float, Tensor]:
        """The loss, and a number whose gradient estimates the loss's."""
        runs = self._runs(model, guide, args, kwargs)
        if not self._tracks_provenance and any(run.leaves_a_plate() for run in runs):
            self._tracks_provenance = True
            runs = self._runs(model, guide, args, kwargs)
        surrogate = sum(run.pathwise() for run in runs)
        if self.vectorize_particles:
            for score in runs[0].scores():
                dim = -int(self.max_plate_nesting)
                surrogate = surrogate + leave_one_out_surrogate(score.signal, score.log_prob, dim)
        else:
            surrogate = sum(_across_runs(runs), surrogate)
        return self._loss(runs), torch.as_tensor(-surrogate / self.num_particles)


def _summing_out(model: Program, plate_nesting: int, guide: TraceMessenger) -> Program:
    """The model, with the marked sites enumerated that the guide's latest run left out."""
    return lambda *args, **kwargs: SumOut(plate_nesting, guide.trace.nodes)(model)(*args, **kwargs)


def _across_runs(runs: list[TracePair]) -> Iterator[Tensor]:
    """Each site's surrogate, where each particle is a run with sites of its own."""
    elbos = torch.tensor([run.elbo for run in runs], dtype=torch.float64, device="cpu")
    peers = defaultdict(list)
    for particle, run in enumerate(runs):
        for score in run.scores():
            peers[score.site, score.signal.shape].append((particle, score))
    for group in peers.values():
        particles, scores = zip(*group, strict=True)
        log_probs = torch.stack([score.log_prob for score in scores])
        if len(group) > 1:
            yield leave_one_out_surrogate(torch.stack([s.signal for s in scores]), log_probs)
        else:  # no other particle took this branch, so compare whole runs
            by_run = log_probs.new_zeros(len(runs))
            by_run[particles[0]] = log_probs.sum()
            yield leave_one_out_surrogate(elbos, by_run)


def leave_one_out_surrogate(signal: Tensor, log_prob: Tensor, dim: int = 0) -> Tensor:
    """A number whose gradient is ``sum_k (f_k - mean_{j != k} f_j) grad log q(z_k)``.

    The ``signal`` f and the ``log_prob`` of the draws have one shape, with k along ``dim``.
    """
    signal = signal.detach()
    baseline = (signal.sum(dim, keepdim=True) - signal) / (signal.shape[dim] - 1)
    return ((signal - baseline).to(log_prob) * log_prob).sum()


class _NotSummedOut(ValueError):
    """A site that is marked for enumeration was about to be sampled."""


class _RequireSummedOut(Messenger):
    def _pyro_sample(self, msg: Any) -> None:
        if msg["infer"].get("enumerate") and msg["value"] is None:
            raise _NotSummedOut(
                f"site {msg['name']!r} asks to be enumerated, which LeaveOneOutELBO does only for "
                "a site of the model that has infer={'enumerate': 'parallel'} and is hidden from "
                "the guide; sample it in the guide without that mark, or use TraceEnum_ELBO"
            )
