"""The peers of the speed benchmark: a NADE in plain torch, and Pyro's MADE.

Each takes the weights of a module without direct terms, whose columns are alike and in order.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from pyro.nn import AutoRegressiveNN
from torch import Tensor

import pyro_ar as ar


def score(variable: Any, outputs: Tensor, x: Tensor) -> Tensor:
    """Each row's log-probability, from outputs (N, D, K)."""
    if isinstance(variable, ar.Binary):
        return -F.binary_cross_entropy_with_logits(outputs.squeeze(-1), x, reduction="none").sum(-1)
    if isinstance(variable, ar.Nominal):
        return outputs.log_softmax(-1).gather(-1, x.long().unsqueeze(-1)).sum((1, 2))
    logits, locations, raw = outputs.chunk(3, -1)
    scales = F.softplus(raw) + 1e-3
    terms = (
        logits.log_softmax(-1) - 0.5 * ((x.unsqueeze(-1) - locations) / scales) ** 2 - scales.log()
    )
    return (terms.logsumexp(-1) - 0.5 * math.log(2 * math.pi)).sum(-1)


def draw(variable: Any, outputs: Tensor) -> Tensor:
    """One cell for each row, from outputs (N, K)."""
    if isinstance(variable, ar.Binary):
        return outputs.squeeze(-1).sigmoid().bernoulli()
    logits, locations, raw = outputs.chunk(3, -1)
    k = logits.softmax(-1).multinomial(1)
    return torch.normal(locations.gather(-1, k), F.softplus(raw.gather(-1, k)) + 1e-3).squeeze(-1)


class Plain:
    def __init__(self, module: Any) -> None:
        self.module, self.variable, self.D = module, module.variables[0], len(module.variables)
        self.activation = getattr(torch, module.activation)

    def _weights(self) -> list[Tensor]:
        m = self.module
        return [
            t.unflatten(0, (self.D, -1)) for t in (m.input_weight, m.output_weight, m.output_bias)
        ]

    def _pass(
        self, rows: int, cell: Callable[[int, Tensor], Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The loop over D, with ``unbind`` and ``addr``: the fastest form found in plain torch."""
        W, V, _ = self._weights()
        state, outputs, cells = self.module.hidden_bias.expand(rows, -1), [], []
        for i, (w, v) in enumerate(
            zip(W.squeeze(1).unbind(), V.mT.squeeze(-1).unbind(), strict=True)
        ):
            outputs.append(self.activation(state) @ v)
            cells.append(cell(i, outputs[-1]))
            state = state.addr(cells[-1], w) if w.dim() == 1 else state + F.embedding(cells[-1], w)
        return outputs, cells

    def loop(self, x: Tensor) -> Tensor:
        cells = (x.long() if isinstance(self.variable, ar.Nominal) else x).T.contiguous().unbind()
        outputs = torch.stack(self._pass(len(x), lambda i, _: cells[i])[0], 1)
        return score(self.variable, outputs.view(*x.shape, -1) + self._weights()[2], x)

    def sample(self, rows: int) -> Tensor:
        biases = self._weights()[2].unbind()
        return torch.stack(
            self._pass(rows, lambda i, out: draw(self.variable, out.view(rows, -1) + biases[i]))[1],
            1,
        )

    def cumsum(self, x: Tensor) -> Tensor:
        W, V, b = self._weights()
        terms = x.unsqueeze(-1) * W[:, 0] if W.shape[1] == 1 else W[torch.arange(self.D), x.long()]
        hidden = self.activation(
            self.module.hidden_bias + F.pad(terms[:, :-1], (0, 0, 1, 0)).cumsum(1)
        )
        return score(self.variable, torch.einsum("ndh,dkh->ndk", hidden, V) + b, x)


class Made(torch.nn.Module):
    """``AutoRegressiveNN`` with one hidden layer and only the outputs that the density needs."""

    def __init__(
        self, variable: Any, D: int, hidden: int, outputs: int, skip: bool = False
    ) -> None:
        super().__init__()
        self.variable, self.D = variable, D
        self.network = AutoRegressiveNN(
            D, [hidden], [outputs], permutation=torch.arange(D), skip_connections=skip
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).view(len(x), -1, self.D).mT

    def log_prob(self, x: Tensor) -> Tensor:
        return score(self.variable, self(x), x)

    def sample(self, rows: int) -> Tensor:
        x = torch.zeros(rows, self.D)
        for i in range(self.D):
            x[:, i] = draw(self.variable, self(x)[:, i])
        return x
