"""A scikit-learn estimator over the modules, with DataFrames in and out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from .. import _checks as checks
from .._evidence import Cells as Known
from .._inference.answers import PARTICLES, Answers
from .._inference.marginal import evidence_solvers, log_marginal
from .._inference.particles import Sampler
from .._inference.posterior import warn_of_low_ess
from .._models.base import Density, joint_of
from .._models.inputs import checked_rows
from .._models.module import AutoregressiveModule, internals
from .._models.nade import NADEModule
from .._models.parameters import drawing_from
from .._networks.distribution import BayesianNetwork
from .._networks.module import BayesianNetworkModule
from .._training.fit import train
from .._training.settings import Options
from .._variables import Noise, Variable
from . import values
from .column import Column
from .infer import infer

Cells = Mapping[Any, Any] | None


class TableDensity(DensityMixin, BaseEstimator):
    """The joint density of a DataFrame's labels, counts and measurements, holes and all.

    It fits a mixed NADE, or a Bayesian network if given ``edges``. Columns are matched by name,
    and results keep the user's labels, dtypes, index and column order.

    Args:
        edges: ``(parent, child)`` pairs of columns.
        types: For some columns, a variable type or one of ``"binary"``, ``"nominal"``,
            ``"integer"`` and ``"real"``. The rest are inferred.
        conditionals: With ``edges``, as for ``BayesianNetworkModule``.
        hidden: The number of hidden units; None for 256, or 64 in each node with ``edges``.
        epochs: As for ``fit``.
        l1: As for ``fit``.
        particles: For each row that scoring or imputing cannot sum exactly.
        random_state: Seeds ``fit`` and ``sample``.
        progress: Whether ``fit`` shows a progress bar.

    Attributes:
        types_: Each column's variable type.
        module_: The fitted module, in float64. ``encode`` and ``decode`` translate for it.

    Examples:
        >>> import pandas as pd
        >>> df = pd.DataFrame({"pet": ["cat", "dog"] * 50, "legs": 4, "tricks": [0, 7, 1, 9] * 25})
        >>> table = ar.TableDensity(epochs=100, random_state=0).fit(df)
        >>> table.query("pet", given={"tricks": 9}).idxmax()
        'dog'
    """

    module_: AutoregressiveModule
    types_: dict[Any, Variable]

    def __init__(
        self,
        *,
        edges: Sequence[tuple[Any, Any]] | None = None,
        types: Mapping[Any, Variable | str] | None = None,
        conditionals: Mapping[Any, str] | None = None,
        hidden: int | None = None,
        epochs: int | None = None,
        l1: float | Sequence[float] | None = None,
        particles: int = 500,
        random_state: Any = None,
        progress: bool = False,
    ) -> None:
        self.edges, self.types, self.conditionals = edges, types, conditionals
        self.hidden, self.epochs, self.l1 = hidden, epochs, l1
        self.particles, self.random_state, self.progress = particles, random_state, progress

    def fit(self, df: pd.DataFrame, y: Any = None) -> Self:
        """Infer the types and fit the model. ``y`` is ignored."""
        checks.whole("particles", self.particles, 0)
        _check_frame(df, ())
        if not df.size:
            raise ValueError(f"too few rows or columns to fit: the frame has shape {df.shape}")
        types = _mapping("types", self.types, df.columns)
        columns = [infer(name, df.iloc[:, k], types.get(name)) for k, name in enumerate(df.columns)]
        x = _encode(columns, df)
        x = x[~x.isnan().all(-1)]  # empty rows say nothing, and should not even move the split
        noise = Noise(self._seed(None))
        with drawing_from(noise):
            module = self._module(columns).double()
        train(module, x, Options(epochs=self.epochs, l1=self.l1, progress=self.progress), noise)
        return self._adopt(columns, module)

    def score_samples(self, df: pd.DataFrame) -> np.ndarray:
        """Each row's log-density (N,), with its missing cells integrated out."""
        return self._marginal(self.encode(df)).numpy()

    def score(self, df: pd.DataFrame, y: Any = None) -> float:
        """The mean of ``score_samples``. ``y`` is ignored."""
        if not len(scores := self.score_samples(df)):
            raise ValueError("the frame has no rows to score")
        return float(scores.mean())

    @torch.no_grad()
    def explain(self, df: pd.DataFrame) -> pd.DataFrame:
        """Each cell's log-probability given the known cells before it in the model's order.

        Missing cells are NaN, and each row sums to its ``score_samples``.
        """
        x = self.encode(df)
        terms, holed = torch.empty_like(x), x.isnan().any(-1)
        terms[~holed] = self.module_().log_prob_by_variable(x[~holed])
        order = self.module_.order
        prefix, totals = x[holed], [self._marginal(x)[holed]]
        for column in order.flip(0):  # hide one more cell each time
            changed = ~prefix[:, column].isnan()
            prefix[:, column] = math.nan
            totals.append(totals[-1].masked_scatter(changed, self._marginal(prefix[changed])))
        terms[holed] = torch.stack(totals[::-1], -1).diff()[:, order.argsort()]
        frame = pd.DataFrame(terms.masked_fill(x.isnan(), math.nan).numpy(), df.index, self._names)
        return frame[[name for name in df.columns if name in self.types_]]

    def impute(self, df: pd.DataFrame) -> pd.DataFrame:
        """A copy with each hole filled by its most probable label or its conditional mean.

        Means are rounded in whole-number columns. Known cells come back exactly.
        """
        x = self.encode(df)
        holed = x.isnan().any(-1)
        answer = _answers(self.module_(), x[holed], self.particles, Noise(0, shared=True))
        x[holed] = answer.mean_and_variance()[0].where(x[holed].isnan(), x[holed])
        result = df.reset_index(drop=True).copy()
        for k, column in enumerate(self._columns):
            if column.labels is not None:
                x[holed, k] = answer.probs(k).argmax(-1).to(x.dtype)
            result[column.name] = column.fill(df[column.name], x[:, k].numpy())
        return result.set_axis(df.index)

    def sample(
        self, n: int = 1, given: Cells = None, *, do: Cells = None, random_state: Any = None
    ) -> pd.DataFrame:
        """Draw ``n`` rows that have the ``given`` cells, under the intervention ``do``.

        As in scikit-learn, an integer ``random_state``, here or on the estimator, repeats the rows.
        """
        count = checks.whole("n", n, 0)
        d, evidence = self._question(given, do)
        noise = Noise(self._seed(random_state))
        if evidence.isnan().all():
            return self.decode(joint_of(d).sample(torch.Size([count]), noise))
        return self.decode(_answers(d, evidence, None, noise).sample(count, noise)[:, 0])

    def query(self, column: Any, given: Cells = None, *, do: Cells = None) -> pd.Series:
        """A column's distribution, given some cells and under the intervention ``do``.

        Returns:
            For a label column, the probability of each label. For a numeric one, its ``mean``,
            ``std`` and the quantiles ``5%``, ``25%``, ``50%``, ``75%`` and ``95%``.
        """
        d, evidence = self._question(given, do)
        _mapping("query", {column: None}, self.types_)
        k = list(self.types_).index(column)
        noise = Noise(0)
        answer = _answers(d, evidence, None, noise)
        if (labels := self._columns[k].labels) is not None:
            return pd.Series(answer.probs(k)[0].numpy(), pd.Index(labels), name=column)
        draws = pd.Series(answer.sample(PARTICLES, noise)[:, 0, k].numpy(), name=column)
        return draws.describe([0.05, 0.25, 0.5, 0.75, 0.95]).drop(["count", "min", "max"])

    def encode(self, df: pd.DataFrame) -> Tensor:
        """The frame as rows (N, D) for ``module_``, with NaN in the missing cells."""
        check_is_fitted(self)
        _check_frame(df, self.types_)
        return _encode(self._columns, df)

    def decode(self, x: Tensor) -> pd.DataFrame:
        """Rows (N, D) of ``module_`` as a frame with the training labels and dtypes."""
        check_is_fitted(self)
        schema = internals(self.module_).schema
        rows = checked_rows("x", x, schema, self.module_.scale).numpy(force=True)
        cells = [
            values.to_dtype(c.decode(rows[:, k], c.dtype), c.dtype)
            for k, c in enumerate(self._columns)
        ]
        return pd.concat(cells, axis=1).set_axis(self._names, axis=1)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    @property
    def _names(self) -> pd.Index:
        return pd.Index(list(self.types_))

    def _module(self, columns: list[Column]) -> AutoregressiveModule:
        options: dict[str, Any] = {} if self.hidden is None else {"hidden": self.hidden}
        if self.edges is None:
            if self.conditionals:
                raise ValueError("conditionals needs edges: a NADE has no nodes")
            # Labels come first, so that a missing number more often trails and drops out exactly.
            order = sorted(range(len(columns)), key=lambda k: columns[k].labels is None)
            options.setdefault("hidden", 256)
            return NADEModule([column.variable for column in columns], order=order, **options)
        variables = {str(column.name): column.variable for column in columns}
        if len(variables) < len(columns):
            raise ValueError(
                "two columns have the same name once they are written as strings; rename one"
            )
        edges: Any = [
            tuple(map(str, edge)) if isinstance(edge, tuple | list) else edge for edge in self.edges
        ]
        kinds = _mapping("conditionals", self.conditionals, [column.name for column in columns])
        return BayesianNetworkModule(
            variables, edges, conditionals={str(n): k for n, k in kinds.items()}, **options
        )

    def _adopt(self, columns: list[Column], module: AutoregressiveModule) -> Self:
        self._columns, self.module_ = columns, module
        self.types_ = {column.name: column.variable for column in columns}
        self.n_features_in_ = len(columns)
        return self

    def _seed(self, random_state: Any) -> int:
        return int(
            check_random_state(self.random_state if random_state is None else random_state).randint(
                2**31
            )
        )

    @torch.no_grad()
    def _marginal(self, x: Tensor) -> Tensor:
        joint = joint_of(self.module_())
        solvers = evidence_solvers(Sampler(self.particles))
        noise = Noise(0, shared=True)
        parts = [log_marginal(joint, Known(part), solvers, noise) for part in x.split(8192)]
        return torch.cat([part.log_prob for part in parts])

    def _question(self, given: Cells, do: Cells) -> tuple[Density, Tensor]:
        """The distribution under an intervention, and one row of evidence."""
        check_is_fitted(self)
        d, (evidence, forced) = (
            self.module_(),
            (self._row(*pair) for pair in (("given", given), ("do", do))),
        )
        if do:
            if not isinstance(d, BayesianNetwork):
                raise ValueError("do needs a causal graph; fit with edges=[(cause, effect), ...]")
            d = d.do(
                {
                    name: value
                    for name, value, column in zip(d.names, forced, self.types_, strict=True)
                    if column in do
                }
            )
            if clash := [
                name
                for name, gap in zip(self.types_, evidence - forced, strict=True)
                if gap.abs() > 0
            ]:
                raise ValueError(f"column {clash[0]!r} has one value in given and another in do")
        return d, evidence

    def _row(self, argument: str, cells: Cells) -> Tensor:
        cells = _mapping(argument, cells, self.types_)
        encoded = [
            c.encode(pd.Series([cells.get(c.name)], dtype=object, name=c.name))
            for c in self._columns
        ]
        return torch.from_numpy(np.concatenate(encoded))

    def _config(self) -> dict[str, Any]:
        check_is_fitted(self)
        params = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            params["random_state"] = None
        return {
            "params": params,
            "columns": [column.dump() for column in self._columns],
            "module": self.module_,
        }

    @classmethod
    def _restore(
        cls, params: dict[str, Any], columns: list[Any], module: AutoregressiveModule
    ) -> Self:
        loaded = [Column.load(*pair) for pair in zip(columns, module.variables, strict=True)]
        return cls(**params)._adopt(loaded, module)


def _answers(d: Density, evidence: Tensor, particles: int | None, noise: Noise) -> Answers:
    answers = Answers(joint_of(d), Known(evidence), particles, noise)
    warn_of_low_ess(answers.ess)
    return answers


def _encode(columns: list[Column], df: pd.DataFrame) -> Tensor:
    return torch.from_numpy(np.stack([column.encode(df[column.name]) for column in columns], -1))


def _check_frame(df: Any, needed: Iterable[Any]) -> None:
    if not isinstance(df, pd.DataFrame):
        raise TypeError(f"expected a pandas DataFrame, found {type(df).__name__}")
    if df.columns.has_duplicates:
        raise ValueError(
            f"column {df.columns[df.columns.duplicated()].tolist()[0]!r} is repeated; rename or "
            "drop one"
        )
    if absent := [name for name in needed if name not in df.columns]:
        raise ValueError(
            f"column {absent[0]!r} is missing from the frame; add it, filled with NaN if it is "
            "unknown"
        )


def _mapping(argument: str, mapping: Any, columns: Any) -> Mapping[Any, Any]:
    """Check an argument that is keyed by column."""
    if not isinstance(mapping, Mapping | None):
        raise TypeError(
            f"{argument} must be a dict keyed by column, found {type(mapping).__name__}"
        )
    if unknown := [name for name in mapping or () if name not in columns]:
        raise ValueError(
            f"{argument} names the unknown column {unknown[0]!r}; the columns are {list(columns)}"
        )
    return mapping or {}
