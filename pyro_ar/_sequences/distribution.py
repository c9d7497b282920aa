"""The distribution that a ``SequenceModule`` returns."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from .. import _checks as checks
from .._evidence import Evidence
from .._models.base import MAX_ENUMERATED, make_picklable
from .._models.joint import Joint
from .._models.series import SeriesDensity, present_steps
from .._tensors import take
from .._variables import Noise
from .._variables.schema import unravel
from .._variables.support import support_of
from .._variables.variable import MAX_STATES
from .arguments import require_every_context
from .filtering import mixed_in_turn
from .network import Network, State, Stretch
from .smoothing import PARTICLES, Holed, SequencePosterior


class RecurrentNADE(SeriesDensity):
    """A distribution over sequences (T, D), which ``SequenceModule`` describes.

    It is a uniform mixture over K starting states (..., K). K is 1 unless a history has holes.
    """

    def __init__(self, network: Network, state: State, context: Tensor) -> None:
        batches = state.hidden.shape[:-2], context.shape[:-2]
        super().__init__([network.nade], checks.broadcast("history and context", *batches), None)
        self._event_shape = torch.Size([context.shape[-2], len(network.schema)])
        self._network = network
        self._state = state
        self._context = context  # (..., T, C), standardised

    @constraints.dependent_property(event_dim=2)
    def support(self) -> constraints.Constraint:
        return constraints.independent(support_of(self._schema), 1)

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        """True up to 4,096 distinct sequences."""
        return self._has_at_most(MAX_STATES)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible sequence, with shape (states, *batch_shape, T, D), or 1s for the batch."""
        if not self._has_at_most(MAX_ENUMERATED):
            raise ValueError("enumerate_support lists at most 2**20 sequences, but there are more")
        like = self._network.nade.like
        radix = torch.as_tensor(self._schema.states, device=like.device).repeat(self.event_shape[0])
        digits = unravel(torch.arange(int(radix.prod()), device=like.device), radix)
        digits = digits.reshape(-1, *[1] * len(self.batch_shape), *self.event_shape)
        values = digits.to(like.dtype) + like.new_tensor(self._schema.first)
        return values.expand(-1, *self.batch_shape, -1, -1) if expand else values

    def log_prob(self, value: Tensor) -> Tensor:
        """The exact log-density (...) of sequences (..., T, D). Trailing rows of NaN score 0."""
        return self.log_prob_by_variable(value).sum((-2, -1))

    def log_prob_by_variable(self, value: Tensor) -> Tensor:
        """Each cell's share (..., T, D) of ``log_prob``, given the earlier steps and cells."""
        network = self._network
        x = self._rows(value).to(network.nade.like.dtype)
        shape = checks.broadcast("the value and the distribution", x.shape[:-2], self.batch_shape)
        steps = network.padded(x, self._context, present_steps(x))
        if checks.has_nan(steps.x):
            raise ValueError(
                "value has a hole, but log_prob takes NaN only as whole trailing rows of padding; "
                "NanMasked and posterior take holes"
            )
        if self._validate_args:
            self._schema.check("value", steps.x)
            require_every_context(steps.context)
        terms, _ = network.score(self._state, steps.as_particles())  # (..., K, T, D)
        if terms.shape[-3] == 1:
            return terms.squeeze(-3).expand(*shape, -1, -1)
        mixed = mixed_in_turn(take(terms, self._schema.order).flatten(-2))
        by_column = take(mixed.unflatten(-1, self.event_shape), self._schema.rank)
        return by_column.where(steps.present.unsqueeze(-1), 0).expand(*shape, -1, -1)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draw complete sequences (*sample_shape, *batch_shape, T, D), one step after another."""
        network = self._network
        shape = torch.Size([*sample_shape, *self.batch_shape])
        checks.fits("the sample", *shape, *self.event_shape)
        if self._validate_args:
            require_every_context(self._context)
        self._refuse_nan_weights()
        noise = Noise()
        blank = network.nade.like.new_full((), math.nan).expand(*shape, *self.event_shape)
        particles = self._state.hidden.shape[-2]
        picked = (noise.uniform(blank[..., 0, :1]) * particles).long()
        state = self._state.expand(torch.Size([*shape, particles])).pick(picked)
        present = blank.new_ones(self.event_shape[0], dtype=torch.bool)
        steps = Stretch(blank, self._context, present).as_particles()
        rows = []
        for step in range(self.event_shape[0]):
            row, state = network.draw(state, steps.between(step, step + 1), noise)
            rows.append(row)
        return torch.cat(rows, -2).squeeze(-3).detach()  # tracing ignores no_grad

    def _posterior(self, x: Any, particles: int | None, progress: bool | None) -> SequencePosterior:
        given = self._sequences("evidence", x).detach()
        particles = PARTICLES if particles is None else checks.size("particles", particles, 0)
        # Trailing rows of NaN are holes too, unless they have no context to be drawn with.
        present = present_steps(given) | ~self._context.isnan().any(-1)
        holed, shape = self._holed("evidence", given, present)
        like = holed.steps.x
        wider = torch.promote_types(given.dtype, like.dtype)  # which keeps known cells bit for bit
        given = given.to(like.device, wider if like.is_cpu else like.dtype).expand(*shape, -1, -1)
        return SequencePosterior(holed.copy(), given.clone(), particles, progress)

    def _log_marginal(self, x: Any, particles: int, may_be_random: bool) -> Tensor:
        x = self._sequences("value", x)
        present = present_steps(x)
        if not (x.isnan() & present.unsqueeze(-1)).any():
            return self.log_prob(x)
        if not may_be_random:
            raise ValueError(
                "NanMasked estimates a sequence with holes by a particle filter, whose score is "
                "too rough for NUTS, HMC or Laplace; use SVI, or make each hole a latent site"
            )
        holed, shape = self._holed("value", x, present)
        return holed.log_marginal(particles, Noise()).to(holed.steps.x.dtype).view(shape)

    def _sequences(self, name: str, x: Any) -> Tensor:
        if isinstance(x, Evidence):
            raise TypeError(f"{name} must be sequences with NaN in their holes, found an Evidence")
        return self._rows(checks.array(name, x), name).to(self._context.device)

    def _holed(self, name: str, x: Tensor, present: Tensor) -> tuple[Holed, torch.Size]:
        """Checked sequences in one dimension, and the batch shape that they came from."""
        network = self._network
        shape = checks.broadcast(f"the {name} and the distribution", x.shape[:-2], self.batch_shape)
        steps = network.padded(x.to(network.nade.like.dtype), self._context, present)
        if self._validate_args:
            self._schema.check(name, steps.x, missing=True)
            require_every_context(steps.context)
        self._refuse_nan_weights()
        return Holed.of(network, self._state, steps, shape), shape

    def _refuse_nan_weights(self) -> None:
        if self._validate_args and any(map(checks.has_nan, self._network.tensors())):
            raise ValueError("a weight of the module holds NaN")

    @property
    def _joint(self) -> Joint:
        """Every call that needs a model of single rows comes through here."""
        raise TypeError(
            "this call needs a distribution over rows, but found one over sequences, which has "
            "log_prob, log_prob_by_variable and sample; to condition on earlier steps, call "
            "module(steps, history=...), and to fill holes, posterior"
        )

    def _has_at_most(self, sequences: int) -> bool:
        return self.event_shape[0] * math.log2(self._schema.joint_states) <= math.log2(sequences)

    def __getstate__(self) -> dict[str, Any]:
        make_picklable(self._network.tensors())
        return self.__dict__
