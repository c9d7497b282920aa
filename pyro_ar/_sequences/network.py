"""The equations of the recurrent NADE: a GRU reads the earlier steps and shifts a NADE's biases."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._chunks import chunk_size
from .._models.joint import Joint
from .._models.nade_chain import NADEChain
from .._models.parameters import shifted_bias
from .._scan import runtime
from .._tensors import constant, linear
from .._variables import Noise, Schema
from .differencing import Differencing, Past

CUDNN_STEPS = 2**16 - 1  # the most that cuDNN takes in one call of a GRU


class State(NamedTuple):
    """All that the later steps need of the earlier ones."""

    hidden: Tensor  # (..., H)
    rows: Tensor  # (..., L, D), the last few, in order
    position: Tensor  # (..., 1), the number of steps that have been read

    def expand(self, shape: torch.Size) -> "State":
        hidden = self.hidden.expand(*shape, -1)
        return State(hidden, self.rows.expand(*shape, -1, -1), self.position.expand(*shape, -1))

    def as_particles(self) -> "State":
        """With a last batch dimension of length 1."""
        return State(
            self.hidden.unsqueeze(-2), self.rows.unsqueeze(-3), self.position.unsqueeze(-2)
        )

    def completed(self, x: Tensor, present: Tensor) -> "State":
        """With its last row replaced by ``x`` (..., 1, D), where that is ``present`` (..., 1)."""
        rows = torch.cat([self.rows[..., :-1, :], x], -2)
        return self._replace(rows=rows.where(present.unsqueeze(-1), self.rows))

    def pick(self, index: Tensor) -> "State":
        """The particles ``index`` (..., n) of the last batch dimension."""
        rows = rows_at(self.rows.flatten(-2), index).unflatten(-1, self.rows.shape[-2:])
        return State(rows_at(self.hidden, index), rows, rows_at(self.position, index))


class Stretch(NamedTuple):
    """Some consecutive steps of a batch of sequences. The batch dimensions broadcast."""

    x: Tensor  # (..., T, D)
    context: Tensor  # (..., T, C), standardised; C may be 0
    present: Tensor  # (..., T), False in the padding

    def between(self, start: int, stop: int) -> "Stretch":
        span = slice(start, stop)
        return Stretch(self.x[..., span, :], self.context[..., span, :], self.present[..., span])

    def as_particles(self) -> "Stretch":
        """With a last batch dimension of length 1."""
        return Stretch(self.x.unsqueeze(-3), self.context.unsqueeze(-3), self.present.unsqueeze(-2))


class Predictors(NamedTuple):
    """What the network knows before each of some steps (...)."""

    hidden: Tensor  # (..., H)
    inputs: Tensor  # (..., F), from the last two rows and the context
    past: Past

    def select(self, steps: Tensor) -> "Predictors":
        """The steps (n,) of a mask."""
        return Predictors(self.hidden[steps], self.inputs[steps], self.past.select(steps))


@dataclasses.dataclass(eq=False)
class Network:
    """The tensors of a ``SequenceModule``. Any batch of weights lies before that of particles."""

    recurrent_weights: list[Tensor]  # in the order of ``torch.nn.GRU``
    nade: NADEChain  # before its biases are shifted and its units set
    context_hidden_weight: Tensor  # (H + F, H)
    context_output_weight: Tensor  # (H + F, O)
    differencing: Differencing

    @property
    def schema(self) -> Schema:
        return self.nade.schema

    @property
    def filler(self) -> Tensor:
        """A valid row (D,), to stand where there is none."""
        low, high = constant(
            np.array([variable.bounds for variable in self.schema], float), self.nade.like
        ).T
        return self.differencing.level[:, 0].clamp(low, high)

    @property
    def width(self) -> int:
        """How many numbers a step needs at once while it is scored."""
        features_and_outputs = int(sum(self.context_output_weight.shape[-2:]))
        return max(features_and_outputs, self.differencing.memory * len(self.schema))

    def tensors(self) -> list[Tensor]:
        own = [self.context_hidden_weight, self.context_output_weight, *self.recurrent_weights]
        return own + [tensor for tensor, _ in self.nade.tensors()]

    @property
    def batch_shape(self) -> torch.Size:
        """That of the weights, which have one if Pyro samples them in a plate."""
        matrices = (
            self.context_hidden_weight,
            self.context_output_weight,
            *self.recurrent_weights[:2],
        )
        batches = [matrix.shape[:-2] for matrix in matrices]
        batches += [bias.shape[:-1] for bias in self.recurrent_weights[2:]]
        return checks.broadcast("the weights", self.nade.batch_shape(), *batches)

    def start(self) -> State:
        """The state before a first step."""
        position = torch.zeros(1, dtype=torch.long, device=self.nade.like.device)
        return State(
            self.nade.like.new_zeros(self.nade.hidden_bias.shape[-1]),
            self.filler.expand(self.differencing.memory, -1),
            position,
        )

    def padded(self, x: Tensor, context: Tensor, present: Tensor) -> Stretch:
        """Steps whose padding is safe to compute with."""
        mask = present.unsqueeze(-1)
        return Stretch(x.where(mask, self.filler), context.where(mask, 0), present)

    def read(self, state: State, steps: Stretch) -> tuple[Predictors, State]:
        """What precedes each step (..., T), in one pass, and the state after the last one."""
        shape = _batch_shape(state, steps)
        state = state.expand(shape)
        rows = torch.cat([state.rows, steps.x.expand(*shape, -1, -1)], -2)
        offsets = torch.arange(steps.x.shape[-2], device=rows.device)
        memory = torch.arange(self.differencing.memory, device=rows.device)
        past = Past(rows[..., offsets[:, None] + memory.flip(0), :], state.position + offsets)
        context = steps.context.expand(*shape, -1, -1)
        inputs = torch.cat([self.differencing.inputs(past), context], -1)
        hidden = self._recur(state.hidden, inputs)

        count = steps.present.sum(-1, keepdim=True).expand(*shape, 1)
        latest = rows_at(hidden, (count - 1).clamp(min=0)).squeeze(-2)
        last_rows = rows_at(rows, count + memory)
        after = State(latest.where(count > 0, state.hidden), last_rows, state.position + count)
        return Predictors(hidden, inputs, past), after

    def joint(self, predictors: Predictors) -> Joint:
        """The distribution (...) of each step's row."""
        features = torch.cat([predictors.hidden, predictors.inputs], -1)
        units = self.differencing.units(predictors.past)
        nade = self.nade.map(_for_each_step)
        to_hidden = _for_each_step(self.context_hidden_weight, 2)
        to_outputs = _for_each_step(self.context_output_weight, 2)
        chain = dataclasses.replace(
            nade,
            hidden_bias=shifted_bias(nade.hidden_bias, features, to_hidden),
            output_bias=shifted_bias(nade.output_bias, features, to_outputs),
            **units._asdict(),
        )
        return Joint((chain,), features.shape[:-1], validate=False)

    def score(self, state: State, steps: Stretch) -> tuple[Tensor, State]:
        """Each cell's log-probability (..., T, D), 0 in the padding, and the next state."""
        terms = []
        for part in self._chunks(state, steps):
            predictors, state = self.read(state, part)
            terms.append(self.joint(predictors).log_conditionals(part.x))
        return torch.cat(terms, -2).where(steps.present.unsqueeze(-1), 0), state

    def advance(self, state: State, steps: Stretch) -> State:
        """The state after some complete steps."""
        for part in self._chunks(state, steps):
            _, state = self.read(state, part)
        return state

    def draw(self, state: State, step: Stretch, noise: Noise) -> tuple[Tensor, State]:
        """Draw the NaN cells of one step (..., 1, D), in order. Also the state after it."""
        predictors, after = self.read(state, step)
        joint = self.joint(predictors)
        x = joint.chains[0].complete(step.x.expand(*joint.batch_shape, -1), noise)
        return x, after.completed(x, step.present)

    def _recur(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        """The GRU's states (..., T, H), from ``hidden`` (..., H) through ``inputs`` (..., T, F)."""
        if runtime.is_transformed() or self.batch_shape:  # torch's own layer takes no batch of them
            weights = map(_for_each_step, self.recurrent_weights, (2, 2, 1, 1))
            return _recur_by_steps(hidden, inputs, *weights)
        states, _ = torch.gru(
            inputs.unsqueeze(0).flatten(0, -3),
            hidden.unsqueeze(0).flatten(0, -2).unsqueeze(0).contiguous(),
            self.recurrent_weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),  # cuDNN has no gradient otherwise
            bidirectional=False,
            batch_first=True,
        )
        return states.reshape(*inputs.shape[:-1], hidden.shape[-1])

    def _chunks(self, state: State, steps: Stretch) -> Iterator[Stretch]:
        """Stretches of time that each take bounded memory."""
        sequences = _batch_shape(state, steps).numel()
        length = min(chunk_size(int(sequences) * self.width), CUDNN_STEPS)
        for start in range(0, steps.x.shape[-2], length):
            yield steps.between(start, start + length)


def rows_at(matrix: Tensor, index: Tensor) -> Tensor:
    """The rows ``index`` (..., n) of matrices (..., R, C)."""
    return matrix.gather(-2, index.unsqueeze(-1).expand(*index.shape, matrix.shape[-1]))


def _recur_by_steps(hidden: Tensor, inputs: Tensor, *weights: Tensor) -> Tensor:
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    states = []
    hidden = hidden.unsqueeze(-2)
    for from_input in (linear(inputs, input_weight.mT) + input_bias).split(1, -2):
        from_state = linear(hidden, hidden_weight.mT) + hidden_bias
        reset, update, _ = (from_input + from_state).sigmoid().chunk(3, -1)
        candidate = (from_input.chunk(3, -1)[2] + reset * from_state.chunk(3, -1)[2]).tanh()
        hidden = update * hidden + (1 - update) * candidate
        states.append(hidden)
    return torch.cat(states, -2)


def _for_each_step(weight: Tensor, event_dim: int) -> Tensor:
    """Weights (...) that broadcast over the particles and the steps (..., K, T)."""
    if weight.dim() == event_dim:
        return weight
    return weight.unsqueeze(-event_dim - 1).unsqueeze(-event_dim - 1)


def _batch_shape(state: State, steps: Stretch) -> torch.Size:
    batches = state.hidden.shape[:-1], steps.x.shape[:-2], steps.context.shape[:-2]
    return checks.broadcast("the sequences and their contexts", *batches)
