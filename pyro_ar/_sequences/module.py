"""``SequenceModule``: the weights of a recurrent NADE, their start, and reading a history."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks as checks
from .._models import start
from .._models.base import validating
from .._models.inputs import require_context, require_finite
from .._models.module import fit_units
from .._models.nade_weights import NADEWeights, has_direct_by_default
from .._models.objective import Objective
from .._models.parameters import keeping_frozen
from .._models.series import (
    Series,
    SeriesModule,
    Windows,
    checked_series,
    checked_steps,
)
from .._variables import Noise, Real, Schema, Units, Variable
from .._variables.mixture import starting_components
from .._variables.orders import Order
from .arguments import padded_history, require_every_context, stacked_context, without_blank_rows
from .differencing import Differencing, Past
from .distribution import RecurrentNADE
from .network import Network, State, Stretch, rows_at
from .objective import SequenceObjective
from .smoothing import Holed

START_STEPS = 2**15  # the most, and the most inputs in all, that the starting weights come from
START_CELLS = 2**24
MIN_COMPONENTS = 5  # of a mixture that can spare some for its tails


class SequenceModule(SeriesModule, NADEWeights):
    """A recurrent NADE, for sequences of rows; ``module(steps)`` returns the distribution.

    A GRU reads the earlier steps. Its state, the previous row and any context shift the biases of a
    NADE over the next row (Boulanger-Lewandowski, Bengio and Vincent, 2012). The distribution has
    ``event_shape`` (steps, D), an exact ``log_prob`` in which trailing rows of NaN score 0,
    ``log_prob_by_variable`` (..., steps, D), and ``sample``. ``posterior`` fills the holes of
    sequences, and ``NanMasked`` scores them.

    Args:
        variables: The type of each column of a step, or a number of ``Binary`` columns.
        hidden: The number of units in the GRU, and in the NADE.
        context_features: C, the width of a context.
        context_by_step: Whether a context has a row for each step, or one for a whole sequence.
            By default ``fit`` and ``initialize`` set it from their contexts. Until then a context
            is for a whole sequence, and one whose shape could mean either is refused.
        order: ``order[k]`` is the column of a step that is generated k-th.

    Examples:
        >>> module = ar.SequenceModule([ar.Real(), ar.Nominal(3)], hidden=16)
        >>> x = module(20).sample((5,))
        >>> x[0, 12:] = torch.nan  # a shorter sequence
        >>> module(20).log_prob(x).shape
        torch.Size([5])
        >>> module(3, history=x).sample((100,)).shape  # the next three steps of each
        torch.Size([100, 5, 3, 2])
    """

    context_hidden_weight: nn.Parameter  # (H + F, H), for the GRU's state and its F inputs
    context_output_weight: nn.Parameter  # (H + F, O)

    def __init__(
        self,
        variables: int | Sequence[Variable],
        *,
        hidden: int = 128,
        context_features: int = 0,
        context_by_step: bool | None = None,
        order: Order = None,
    ) -> None:
        schema = Schema.of(variables, order)
        super().__init__(schema, context_features, context_by_step)
        hidden = checks.size("hidden", hidden)
        self.differencing = Differencing(schema)
        inputs = self.differencing.features + self.context_features
        checks.fits("a weight", hidden + inputs, max(3 * hidden, schema.outputs))
        self.recurrent = nn.GRU(inputs, hidden)
        self._add_weights(
            hidden,
            hidden + inputs,
            has_direct_by_default(schema),
            input_std=1 / math.sqrt(len(schema)),
            feature_std=1 / math.sqrt(2 * len(schema) + self.context_features + hidden),
        )
        self._seal()

    def forward(  # type: ignore[override]
        self,
        steps: int,
        context: Any = None,
        *,
        history: Any = None,
        particles: int = 128,
    ) -> RecurrentNADE:
        """The distribution of the first ``steps`` steps or, with a history, of the next ones.

        Args:
            steps: From 1 to 2**22.
            context: (..., C). With ``context_by_step`` it is (..., T + steps, C), covers the
                history too, and loses its rows of NaN wherever they stand. Or a list, with (C,) or
                (T_i + steps, C) for each sequence. The leading dimensions become the batch shape.
            history: The earlier steps, with NaN in their holes: one series (T, D), a list of them,
                or (..., N, T, D). In the last form alone, trailing rows of NaN are padding, and
                each sequence goes on from its own last step.
            particles: For a history with holes. The distribution is then a mixture over that many
                draws of them, made in this call, and no gradient passes through the history.
        """
        if steps is None or (isinstance(steps, Tensor) and steps.dim()):
            raise TypeError(
                "a SequenceModule is called as module(steps, context), with a number of steps, so "
                "it cannot be a member of an ensemble or follow an encoder in nn.Sequential"
            )
        steps = checked_steps("steps", steps.item() if isinstance(steps, Tensor) else steps)
        particles = checks.size("particles", particles)
        network = self._network()
        if history is None:
            state = network.start().expand(network.batch_shape).as_particles()
            return RecurrentNADE(network, state, self._by_step(context, steps))
        x, present = padded_history(history, len(self._schema), self.scale)
        length = int(x.shape[-2])
        context = self._by_step(context, length + steps)
        batches = x.shape[:-2], context.shape[:-2], network.batch_shape
        shape = checks.broadcast("history and context", *batches)
        context = context.expand(*shape, -1, -1)
        present = present.expand(*shape, -1)
        earlier = network.padded(x, context[..., :length, :], present)
        if validating():
            self._schema.check("history", x, missing=True)
            require_every_context(earlier.context)
        following = present.sum(-1, keepdim=True) + torch.arange(steps, device=x.device)
        state = _state_after(network, earlier, particles)
        return RecurrentNADE(network, state, rows_at(context, following))

    def initialize(self, data: Any, *, context: Any = None) -> None:
        """Set the scales, and start each number at a linear autoregression, ignoring holes.

        ``fit`` does this for an untouched module. Call it yourself before training by SVI or with
        your own optimiser. Frozen parameters stay as they are.

        Args:
            data: A list of sequences (T_i, D), or (N, T, D) with trailing rows of NaN as padding.
            context: (C,) or (T_i, C) for each sequence, if the module takes one.
        """
        series = checked_series("data", data, context, self)
        self._start_from(series, torch.arange(len(series.x), device="cpu"))

    @torch.no_grad()
    def _start_from(self, series: Series, training: Tensor) -> None:
        """Units come from all the steps, and weights from those that ``training`` (n,) lists."""
        if series.context is not None:
            units = fit_units(series.context, [Real()] * self.context_features)
            self.context_loc[:], self.context_scale[:], self.context_tails = units
            self.context_by_step = self.context_by_step or series.context_by_step
        differencing = self.differencing
        differencing.fit_units(series)

        memory = max(differencing.most_lags(series) + 1, 2)
        width = max(differencing.features, memory * len(self._schema))
        limit = min(START_STEPS, START_CELLS // width)
        chosen = training[Noise(0).permutation(len(training))[:limit]].sort().values
        chosen = chosen.to(series.x.device)
        x = series.x[chosen]
        past = Past.of(series, chosen, memory)
        context = x[:, :0] if series.context is None else self._standardized(series.context[chosen])
        differencing.fit_slopes(x, past, context)
        with keeping_frozen(self):
            self._start_outputs(x, past, context)
        self._initial_checksum = None

    def _start_outputs(self, x: Tensor, past: Past, context: Tensor) -> None:
        """Regress each number on its past, the context and the earlier cells of its own step."""
        schema = self._schema
        later = past.position > 0
        units = self.differencing.units(past)
        z = units.standardize(x)
        lagged = torch.cat([self.differencing.inputs(past), context], -1)
        from_lagged = self.context_output_weight[len(self.hidden_bias) :]
        flag = self.differencing.features - 1
        inputs = schema.encode(start.inliers(x, units))
        for column, variable in enumerate(schema):
            cells = z[:, column].where(later, math.nan) if variable.scaled else z[:, column]
            own = schema.output_slice(column)
            known = start.Column(variable, cells, units.column(column))
            from_lagged[:, own] = self._start_column(column, known, inputs, lagged).T
            if isinstance(variable, Real) and not known.units.beyond_knee(cells).any():
                self.output_bias[own] = _heavy_tailed(variable, self.output_bias[own])
            if variable.scaled:  # a first step is broad
                from_lagged[flag, own] = variable.start(cells[:0]) - self.output_bias[own]

    def _network(self) -> Network:
        recurrent: Any = self.recurrent
        return Network(
            [
                recurrent.weight_ih_l0,
                recurrent.weight_hh_l0,
                recurrent.bias_ih_l0,
                recurrent.bias_hh_l0,
            ],
            self._nade("relu", self.hidden_bias, self.output_bias),
            self.context_hidden_weight,
            self.context_output_weight,
            self.differencing,
        )

    def _by_step(self, context: Any, steps: int) -> Tensor:
        """A user's context as (..., steps, C), standardised. One by step may be NaN in padding."""
        require_context(context, self.context_features)
        if context is None:
            return self.scale.new_zeros(steps, 0)
        is_list = isinstance(context, list | tuple)
        context = stacked_context(context, self.context_features, steps, self.context_by_step)
        if self.context_by_step and context.dim() > 1:
            return self._standardized(without_blank_rows(context, steps))
        ambiguous = not is_list and steps > 1 and context.shape[-2:-1] == (steps,)
        if self.context_by_step is None and ambiguous:
            raise ValueError(
                f"a context of shape {tuple(context.shape)} could be for {steps} steps or for "
                f"{steps} sequences; give the module context_by_step=True or False"
            )
        if validating():
            require_finite(context)
        return self._standardized(context).unsqueeze(-2).expand(*context.shape[:-1], steps, -1)

    def _standardized(self, context: Tensor) -> Tensor:
        units = Units(self.context_loc, self.context_scale, self.context_tails)
        return units.standardize(context.to(self.scale.dtype))

    def _prepare(self, windows: Windows) -> tuple[Network, Stretch]:
        network = self._network()
        context = (
            windows.x[..., :0] if windows.context is None else self._standardized(windows.context)
        )
        return network, network.padded(windows.x, context, windows.present)

    def _objective(self) -> Objective:
        return SequenceObjective(self, self._prepare, self._start_from)

    def _config(self) -> dict[str, Any]:
        return {
            "variables": list(self.variables),
            "hidden": len(self.hidden_bias),
            "context_features": self.context_features,
            "context_by_step": self.context_by_step,
            "order": self._schema.order.tolist(),
        }


def _heavy_tailed(variable: Real, outputs: Tensor) -> Tensor:
    """A starting mixture of about the same variance, whose outer components are wide.

    The future of a series often holds larger shocks than its past. Equally narrow components have
    lighter tails than one Gaussian, and a short series never trains for long enough to widen them.
    """
    count = variable.components
    if count < MIN_COMPONENTS:
        return outputs
    logits, locations, raw = outputs.split([variable.logits, count, count])
    scores, narrow = starting_components(outputs[:0], count)  # those of a standard normal
    deviation = F.softplus(raw) / narrow
    scales = deviation * (0.5 + 0.35 * scores.square())  # with 0.6 below, like a t distribution
    locations = locations.mean() + 0.6 * (locations - locations.mean())
    return torch.cat([logits, locations, scales.expm1().log()])


def _state_after(network: Network, history: Stretch, particles: int) -> State:
    """The states (..., K) after a history whose parts all have the whole batch shape."""
    shape = history.present.shape[:-1]
    if not checks.has_nan(history.x):
        return network.advance(network.start().expand(shape).as_particles(), history.as_particles())
    checks.fits("the particles", *shape, particles, network.width)
    holed = Holed.of(network, network.start().as_particles(), history, shape)
    everything = torch.arange(shape.numel(), device=history.x.device)
    noise = Noise()
    parts = (part for _, part in holed.chunks(everything, particles))
    states = [part.filter(particles, noise, record=False).state for part in parts]
    by_field = (torch.cat(parts) for parts in zip(*states, strict=True))
    return State(*(field.reshape(*shape, *field.shape[1:]) for field in by_field))
