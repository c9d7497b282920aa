"""Doubt about a table's model, as a Laplace approximation for a regression on top of it.

The errors of a column's conditionals are taken to be linear in some regressors: a constant, the
cells that the column may depend on, and their products. ``Tilt`` measures errors so that each
training row holds one unit of information. The coefficients' posterior is then normal, with the
precision X'X plus a prior, as in Bayesian imputation by regression (Rubin, 1987). Only sums over
the rows are kept, whose size does not depend on their number.

With a graph, the mean is one Newton step from the fitted model. A node that stopped early errs by
more than chance in its rows explains, and an effect's interval would otherwise miss too often.
Without a graph the mean is 0, since a column has another conditional for each set of shown cells.
"""

import base64
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..._chunks import chunk_size
from ..._models.base import joint_of
from ..._models.module import AutoregressiveModule
from ..._models.terms.table import NUMBER, factors_in
from ..._networks.chain import NetworkChain
from ..._networks.counterfactual import rows_at_once
from ..._variables import Noise, Variable
from ..._variables.tilt import Tilt, is_label, parts_of, residuals
from ..._weights import as_counts

CELLS = 2**18  # of the training rows that are looked at, which stand for all of them
FEWEST_ROWS = 2048  # likewise, however wide the table
MAX_INPUTS = 48  # of one column's regression
ALL_INPUTS = 8192  # of all the columns' regressions, which bounds a saved file's size
FEWEST_INPUTS = 8
INPUTS_PER_FACTOR = 6  # so that there are fewer products than inputs
MIN_CELLS = 5  # of a label that is an input, since the sums over fewer would give their rows away
REACH = 5.0  # of an input, in deviations, so that no outlier passes for information
INPUTS_ERROR = 0.5  # the prior variance of the error that all the inputs make together
PRODUCTS_ERROR = 0.25  # and all the products
SHARED_PRECISION = 0.01  # of a coefficient's, that it keeps where other regressors copy its own
MAX_MODELS = 256  # of one call; further draws take the same ones in turn


class Input(NamedTuple):
    """A standardised number, or the standardised indicator of a label."""

    column: int
    code: int
    mean: float
    deviation: float


@dataclass(frozen=True)
class Regressors:
    """A constant, some inputs, and the products of the first few of those."""

    inputs: Sequence[Input]
    factors: int

    def __call__(self, x: Tensor) -> Tensor:
        """Their values (P, n) in rows (n, D). A hole counts as its input's mean."""
        cells = factors_in(x, self._inputs[:2].astype(np.int64)).T
        means, deviations = torch.from_numpy(self._inputs[2:, :, None])
        z = ((cells - means) / deviations).float().nan_to_num().clamp(-REACH, REACH)
        first, second = self._pairs
        return torch.cat([z.new_ones(1, len(x)), z, z[first] * z[second]])

    def prior_precision(self) -> Tensor:
        """Of each coefficient (P,), in rows."""
        inputs, products = len(self.inputs), len(self._pairs[0])
        rows = [1.0] + [inputs / INPUTS_ERROR] * inputs + [products / PRODUCTS_ERROR] * products
        return torch.from_numpy(np.array(rows))

    @functools.cached_property
    def _inputs(self) -> np.ndarray:
        """Their fields (4, P)."""
        return np.array(self.inputs, float).reshape(-1, 4).T

    @functools.cached_property
    def _pairs(self) -> Tensor:
        """(2, Q). The product of two indicators of one column says nothing new."""
        factors = enumerate(self.inputs[: self.factors])
        pairs = [
            (j, k)
            for (j, one), (k, other) in itertools.combinations_with_replacement(factors, 2)
            if one.column != other.column or one.code == NUMBER
        ]
        return torch.from_numpy(np.array(pairs, np.int64).reshape(-1, 2).T)


class ErrorRegression(NamedTuple):
    """The posterior of one column's errors."""

    regressors: Regressors
    whiten: Tensor  # (P, P), the inverse of the precision's Cholesky factor
    mean: Tensor  # (K, P), of the whitened regressors' coefficients, or (0, P) where it is 0

    @classmethod
    def fit(cls, regressors: Regressors, x: Tensor, counts: Tensor) -> Self:
        """From the rows (n, D) that know the column, and how many each stands for (n,)."""
        design = regressors(x) * counts.sqrt().float()
        information = (design @ design.T).double()
        own = SHARED_PRECISION * information.diagonal() + regressors.prior_precision()
        factor = torch.linalg.cholesky(information + own.diag())
        return cls(regressors, factor.inverse().tril().float(), design.new_zeros(0, len(design)))

    @torch.no_grad()
    def centred(self, chain: NetworkChain, column: int, x: Tensor, counts: Tensor) -> Self:
        """With the mean that a node's residuals give, in those rows that know its parents too."""
        family = chain.nodes[column].family
        rows = (~x[:, [column, *family.parents]].isnan().any(-1)).nonzero()[:, 0]
        scores = self.mean.new_zeros(parts_of(family.variable), len(self.whiten))
        for part in rows.split(rows_at_once(chain, 1)) if len(rows) else ():
            own = x[part]
            found = residuals(family.variable, chain.conditional(own, column), own[:, column])
            scores += (found.T * counts[part]).float() @ self.regressors(own).T
        return self._replace(mean=scores @ self.whiten.T)

    def dump(self) -> list[Any]:
        triangle = self.whiten.numpy()[np.tril_indices(len(self.whiten))]
        numbers = np.append(triangle, self.mean.numpy()).astype("<f4")
        inputs = [list(own) for own in self.regressors.inputs]
        return [inputs, self.regressors.factors, base64.b64encode(numbers.tobytes()).decode()]

    @classmethod
    def load(cls, inputs: Sequence[Any], factors: int, numbers: str) -> Self:
        regressors = Regressors([Input(*own) for own in inputs], factors)
        size = len(regressors.prior_precision())
        stored = np.frombuffer(base64.b64decode(numbers), "<f4").astype(np.float32)
        triangle, mean = np.split(stored, [size * (size + 1) // 2])
        whiten = np.zeros((size, size), np.float32)
        whiten[np.tril_indices(size)] = triangle
        return cls(regressors, torch.from_numpy(whiten), torch.from_numpy(mean.reshape(-1, size)))


@dataclass(frozen=True)
class Doubt:
    """A regression for each column, or none for a table from a file that has none."""

    regressions: Sequence[ErrorRegression]

    @classmethod
    def fit(
        cls, rows: np.ndarray, weights: np.ndarray | None, module: AutoregressiveModule
    ) -> Self:
        """From training rows (N, D) with NaN. A column depends on its parents, or on all others."""
        variables = module.variables
        chain = joint_of(module()).chains[0]
        x, counts = _representatives(rows, weights)
        by_column = [_inputs_of(x[:, k], k, counts, own) for k, own in enumerate(variables)]
        relevance = _relevance(x, by_column)
        most = int(np.clip(ALL_INPUTS // len(variables), FEWEST_INPUTS, MAX_INPUTS))
        regressions = []
        for column, known in enumerate(~x.isnan().T):
            others = [k for k in np.argsort(-relevance[column], kind="stable") if k != column]
            if isinstance(chain, NetworkChain):
                others = [k for k in others if k in chain.nodes[column].parents]
            # Each column's first input comes before any second one, be it a cause without effect.
            turns = itertools.zip_longest(*(by_column[k] for k in others[:most]))
            inputs = [own for turn in turns for own in turn if own is not None][:most]
            regressors = Regressors(inputs, most // INPUTS_PER_FACTOR)
            regression = ErrorRegression.fit(regressors, x[known], counts[known])
            if isinstance(chain, NetworkChain):
                regression = regression.centred(chain, column, x, counts)
            regressions.append(regression)
        return cls(regressions)

    def models(self, count: int, variables: Sequence[Variable], seed: int) -> "Models | None":
        """Those for so many draws. A single draw is the fitted model's."""
        if count < 2 or not self.regressions:
            return None
        return Models(self.regressions, variables, min(count, MAX_MODELS), seed, range(count))

    def dump(self) -> list[Any]:
        """As plain data."""
        return [regression.dump() for regression in self.regressions]

    @classmethod
    def load(cls, regressions: Sequence[Any]) -> Self:
        return cls([ErrorRegression.load(*regression) for regression in regressions])


@dataclass(frozen=True)
class Models:
    """The plausible models of one call, whose draws take them in turn."""

    regressions: Sequence[ErrorRegression]
    variables: Sequence[Variable]
    count: int
    seed: int
    draws: range  # S of them, which are now being made
    _drawn: dict[int, Tensor] = field(default_factory=dict)

    def of(self, draws: range) -> Self:
        """The same models, for other draws."""
        return replace(self, draws=draws)

    def tilts(self, x: Tensor, column: int) -> Tilt:
        """The ``Tilts`` of those draws."""
        regressors, whiten, _ = self.regressions[column]
        white = whiten @ regressors(x.flatten(0, 1))
        white = white.unflatten(1, x.shape[:2]).transpose(0, 1)  # (S, P, n)
        leverage = white.square().sum(1, keepdim=True)
        coefficients = self._coefficients(column)[np.array(self.draws) % self.count]
        errors = coefficients @ white / leverage.sqrt()  # (S, K, n)
        return Tilt(errors.mT, leverage.mT)

    def _coefficients(self, column: int) -> Tensor:
        """Those (M, K, P) of the whitened regressors, which have the variance 1."""
        if column not in self._drawn:
            mean = self.regressions[column].mean
            shape = self.count, parts_of(self.variables[column]), mean.shape[-1]
            rng = np.random.default_rng([self.seed, column])
            self._drawn[column] = torch.from_numpy(rng.standard_normal(shape, np.float32))
            self._drawn[column][:, : len(mean)] += mean
        return self._drawn[column]


def _representatives(rows: np.ndarray, weights: np.ndarray | None) -> tuple[Tensor, Tensor]:
    """Some rows (n, D), and how many observations (n,) each stands for."""
    x = torch.from_numpy(rows)
    counts = torch.ones_like(x[:, 0])
    if weights is not None:
        every = torch.arange(len(x), device="cpu")
        counts = as_counts(torch.tensor(weights, device="cpu"), every, lambda some: x[some])
    kept = Noise(0).permutation(len(x))[: max(CELLS // x.shape[1], FEWEST_ROWS)]
    return x[kept], counts[kept] * counts.sum() / counts[kept].sum()


def _inputs_of(cells: Tensor, column: int, counts: Tensor, variable: Variable) -> list[Input]:
    """A number's one input, or the indicators of labels, the commonest first, from cells (n,)."""
    known = cells[~cells.isnan()].numpy()
    if len(np.unique(known)) < 2:
        return []
    if variable.ordered and not is_label(variable):
        inner = known.clip(*np.quantile(known, [0.01, 0.99], method="nearest"))
        inner = inner if np.ptp(inner) else known
        unit = np.ptp(inner)  # in which no square overflows
        return [Input(column, NUMBER, inner.mean(), (inner / unit).std() * unit)]
    codes, places = np.unique(known, return_inverse=True)
    totals = np.bincount(places, counts[~cells.isnan()].numpy())
    shares = totals / totals.sum()
    common = [k for k in np.argsort(-totals, kind="stable") if totals[k] >= MIN_CELLS]
    return [
        Input(column, int(codes[k]), shares[k], np.sqrt(shares[k] * (1 - shares[k])))
        for k in common[: 1 if len(codes) == 2 else MAX_INPUTS]
    ]


def _relevance(x: Tensor, by_column: Sequence[Sequence[Input]]) -> np.ndarray:
    """For each column, the highest correlation (D, D) of each with it or with its holes."""
    inputs = [own for column in by_column for own in column[:FEWEST_INPUTS]]
    x = x[: max(chunk_size(len(inputs)), FEWEST_ROWS // 4)]
    z = torch.nn.functional.normalize(Regressors(inputs, 0)(x)[1:])
    holes = x.isnan().T.float()
    holes = torch.nn.functional.normalize(holes - holes.mean(1, keepdim=True))
    owners = np.array([own.column for own in inputs], np.int64)
    relevance = np.zeros((len(by_column), len(by_column)), np.float32)
    for column, own in enumerate(z.split([len(own[:FEWEST_INPUTS]) for own in by_column])):
        correlations = torch.cat([own, holes[column, None]]) @ z.T
        np.maximum.at(relevance[column], owners, correlations.abs().amax(0).numpy())
    return relevance
