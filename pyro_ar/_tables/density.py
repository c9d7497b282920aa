"""A scikit-learn estimator over the modules, with DataFrames in and out."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn import get_config
from sklearn.base import BaseEstimator, DensityMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, check_random_state
from torch import Tensor

from .. import _checks as checks
from .._models.module import AutoregressiveModule
from .._networks.module import BayesianNetworkModule
from .._progress import shows_progress
from .._variables import Noise, Variable
from .asking.answers import Answers
from .asking.counterfactuals import counterfactual_frame
from .asking.doubt import Doubt, Models
from .asking.imputation import imputed
from .asking.information import information
from .asking.missingness import Missingness
from .asking.observed import within_observed_range
from .asking.questions import (
    Given,
    Question,
    intervened,
    read_given,
    read_levels,
    read_row,
    with_tied_series,
)
from .asking.rules import Draw
from .asking.sampling import RejectionSampler, Where
from .asking.tied import TiedAnswers
from .columns import plain_data
from .reading import frames
from .reading.layout import Layout
from .reading.rounding import rounded_rows
from .report import TableReport, assess
from .sites import sample_table
from .training import Training

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)  # the quartiles and a 90% interval


class TableDensity(OneToOneFeatureMixin, TransformerMixin, DensityMixin, BaseEstimator):
    """The joint density of a table's labels, numbers and dates, holes and all.

    It fits a small network for each column, as an orderless NADE, or a Bayesian network if given
    ``edges``. Columns are matched by name, and results keep the user's labels, dtypes, index and
    column order. Arrow and Polars tables count as frames. An array (N, D) is matched by position.

    Args:
        edges: ``(parent, child)`` pairs of columns, or ``"learn"``.
        types: For some columns, a variable type or one of ``"binary"``, ``"nominal"``,
            ``"integer"``, ``"real"``, ``"date"`` and ``"ignore"``. The rest are inferred.
        conditionals: With ``edges``, as for ``BayesianNetworkModule``.
        hidden: The number of hidden units of each column's network; None for 32, or 64 from 4,000
            rows or with ``edges``.
        epochs: As for ``fit``.
        l1: As for ``fit``.
        particles: For each row of a frame whose answer has to be estimated.
        random_state: Seeds ``fit`` and ``sample``.
        progress: Whether ``fit`` shows a progress bar. None shows one on a terminal or in a
            notebook.

    Attributes:
        types_: Each modelled column's variable type.
        ignored_: The columns that the model leaves out.
        edges_: The network's ``(parent, child)`` pairs, or None without ``edges``.
        module_: The fitted module, in float64. ``encode`` and ``decode`` translate for it. Its
            ``variables`` may be finer than ``types_``.

    Examples:
        >>> import pandas as pd
        >>> df = pd.DataFrame({"pet": ["cat", "dog"] * 50, "legs": 4, "tricks": [0, 7, 1, 9] * 25})
        >>> table = ar.TableDensity(epochs=25, random_state=0).fit(df)
        >>> table.query("pet", given={"tricks": 9}).idxmax()
        'dog'
        >>> table.probability({"pet": "cat"}, given={"tricks": pd.Interval(0, 5, "both")}) > 0.9
        True
        >>> rows = table.sample(20, where=lambda rows: rows.tricks > rows.legs)
        >>> len(rows), int(rows.tricks.min())
        (20, 7)
        >>> bool(table.report(df).columns.gain["pet"] > 0.5)
        True
    """

    module_: AutoregressiveModule
    types_: dict[Any, Variable]
    ignored_: list[Any]
    edges_: list[tuple[Any, Any]] | None

    # A search that routes weights to ``fit`` scores with them too.
    __metadata_request__score: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        *,
        edges: Sequence[tuple[Any, Any]] | str | None = None,
        types: Mapping[Any, Variable | str] | None = None,
        conditionals: Mapping[Any, str] | None = None,
        hidden: int | None = None,
        epochs: int | None = None,
        l1: float | Sequence[float] | None = None,
        particles: int = 500,
        random_state: Any = None,
        progress: bool | None = None,
    ) -> None:
        self.edges = edges
        self.types = types
        self.conditionals = conditionals
        self.hidden = hidden
        self.epochs = epochs
        self.l1 = l1
        self.particles = particles
        self.random_state = random_state
        self.progress = progress

    def fit(self, df: Any, y: Any = None, *, sample_weight: Any = None) -> Self:
        """Infer the types and fit the model. Ctrl-C leaves the table with the best model so far.

        Args:
            df: A DataFrame, or an array (N, D).
            y: Ignored.
            sample_weight: (N,), as ``weights`` of ``fit``: 2 counts twice as much as 1.
        """
        checks.size("particles", self.particles, 0)
        if self.hidden is not None:
            checks.size("hidden", self.hidden)
        progress = shows_progress(self.progress)
        if self.edges is None and self.conditionals:
            raise ValueError("conditionals needs edges: a NADE has no nodes")
        df, weights = frames.training_rows(df, sample_weight)
        nodes = frames.keyed_by_column("conditionals", self.conditionals, df.columns)
        layout = Layout.infer(df, self.types, weights, quantities=nodes)
        x = layout.timeline.dequantised(layout.encode(df))
        used = ~np.isnan(x).all(-1)  # empty rows say nothing, and should not even move the split
        x = x[used]
        weights = None if weights is None else weights[used]
        noise = Noise(self._seed(None))
        holes = Missingness.fit(x, layout.variables, weights, noise.next_seed())
        options = {"epochs": self.epochs, "l1": self.l1, "progress": progress}

        def keep(module: AutoregressiveModule) -> None:
            self._adopt(layout, holes, Doubt.fit(x, weights, module), module)

        training = Training(layout, x, weights, options, self.hidden, noise, keep)
        if self.edges is None:
            training.orderless(holes.informative)
        else:
            training.network(self.edges, self.conditionals)
        return self

    def score_samples(self, df: Any) -> np.ndarray:
        """The log-density (N,) of each row's known cells, plus a penalty for each novel one.

        With ``edges``, holes are summed out. Without, the network mostly estimates that sum.
        """
        df = self._frame(df)
        x, penalty = self._layout.read(df)
        return self._answers().scores(x) + penalty.sum(-1)

    def score(self, df: Any, y: Any = None, *, sample_weight: Any = None) -> float:
        """The mean of ``score_samples`` over the rows that are not empty. ``y`` is ignored."""
        df = self._frame(df)
        x, penalty = self._layout.read(df)
        weights = frames.row_weights(sample_weight, len(x))
        counts = (~np.isnan(x) | (penalty != 0)).any(-1) * (1.0 if weights is None else weights)
        if not counts.any():
            raise ValueError("the frame has no rows to score")
        return float(np.average(self._answers().scores(x) + penalty.sum(-1), weights=counts))

    def explain(self, df: Any, *, against: str = "earlier") -> pd.DataFrame:
        """Each cell's log-probability, with NaN for a hole.

        Args:
            df: The rows.
            against: ``"earlier"`` for each cell given the known ones before it in the model's
                order, so that a row sums to its ``score_samples``; ``"others"`` for each cell
                given all the row's other known cells.
        """
        checks.choice("against", against, ("earlier", "others"))
        df = self._frame(df)
        x, penalty = self._layout.read(df)
        terms = self._answers().terms(x, against) + penalty
        terms[np.isnan(x) & (penalty == 0)] = math.nan
        frame = pd.DataFrame(terms, df.index, pd.Index(self._layout.modelled))
        return frame[[name for name in df.columns if name in self.types_]]

    def impute(self, df: Any) -> Any:
        """A copy with each hole filled by its most probable label or its conditional mean.

        A row's labels are filled in turn, the surest first, so that they fit together.
        A mean is moved to the nearest value that its column can take. All other cells come back
        exactly, and an array comes back as an array.
        """
        df = frames.as_frame(df) if frames.is_frame(df) else df
        filled = imputed(self._frame(df), self._layout, self._answers())
        return filled.set_axis(df.columns, axis=1) if frames.is_frame(df) else filled.to_numpy()

    def transform(self, df: Any) -> Any:
        """``impute`` as a step of a ``Pipeline``: the training columns, in their order.

        A column that was empty in training has 0 in its holes, so that the next step gets no NaN.
        """
        df = frames.as_frame(df) if frames.is_frame(df) else df
        frame = self._frame(df)
        features = self._layout.as_features(imputed(frame, self._layout, self._answers()))
        by_name = frames.is_frame(df) and frame.columns.equals(df.columns)
        return features if by_name or self._outputs_frames() else features.to_numpy()

    def sample(
        self,
        n: int = 1,
        given: Given = None,
        *,
        do: Given = None,
        where: Where | None = None,
        holes: bool = False,
        random_state: Any = None,
    ) -> pd.DataFrame:
        """Draw new rows.

        Args:
            n: How many.
            given: Maps some columns to a value, a ``pd.Interval``, or a list or set of values. A
                DataFrame gets ``n`` completions of each of its rows, indexed by (draw, index).
                If there are several, each is from another plausible model.
            do: With ``edges``, the values at which an intervention holds some columns.
            where: A rule, from a frame of complete rows to a boolean for each. Only rows that meet
                it are returned, as many as asked for. It raises if under 0.1% of draws do.
            holes: Whether to leave cells out as the training rows did. A given cell is then
                one that is present, which may tell about the others.
            random_state: An integer, here or on the estimator, repeats the rows.
        """
        count = checks.whole("n", n, 0)
        holes = checks.flag("holes", holes)
        if where is not None and not callable(where):
            raise TypeError(f"where must be a function of a frame, found {type(where).__name__}")
        question, answers = self._ask(given, do)
        noise = Noise(self._seed(random_state))
        if question.index is not None:
            question = replace(question, models=self._models(count, noise))
        fixed = answers.fixed(question)
        draw: Draw = answers.sample
        if question.index is None and not fixed.any():
            draw = within_observed_range(self._layout, self.module_, self.particles)
        missingness = self._missingness if holes else None
        sampler = RejectionSampler(self._layout, draw, question, fixed, where, missingness, noise)
        return sampler.frame(count, given)

    def query(
        self,
        column: Any,
        given: Given = None,
        *,
        do: Given = None,
        quantiles: Sequence[float] = QUANTILES,
    ) -> pd.Series | pd.DataFrame:
        """A column's distribution. ``given`` and ``do`` are as for ``sample``.

        Returns:
            For a column of labels, the probability of each. For any other, its ``mean``, its
            ``std`` and the ``quantiles``, named like ``5%``. Where ``given`` is a DataFrame, a
            frame with its index, in which each row has the answer for that row's other cells.
        """
        question, answers = self._ask(given, do, without=column)
        position = self._layout.position("query", column)
        summary = answers.summary(question, position, read_levels(quantiles))
        if question.index is None:
            return summary.iloc[0].rename(column)
        return summary.set_axis(question.index)

    def probability(self, event: Given, given: Given = None, *, do: Given = None) -> Any:
        """The probability that a row has all the values, intervals and sets in ``event``.

        ``given`` and ``do`` are as for ``sample``. The result is a float or, where ``given`` is a
        DataFrame, a Series with its index.
        """
        question, answers = self._ask(given, do)
        asked = read_row(self._layout, "event", event)[0]
        found = np.zeros(len(question.evidence))
        if all(len(allowed) for allowed in asked.allowed.values()):
            found = answers.probability(question, asked)
        if question.index is None:
            return float(found[0])
        return pd.Series(found, question.index, name="probability")

    def report(self, held_out: Any) -> TableReport:
        """Check the fit on rows that ``fit`` has not seen, of which it uses at most 2,000.

        Returns:
            A report that prints as a short summary, with ``columns``, ``detector_auc`` and
            ``plot()``.
        """
        df = self._frame(held_out)

        def sample(n: int, holes: bool) -> pd.DataFrame:
            return self.sample(n, holes=holes, random_state=0)

        return assess(self._layout, self._answers(), df, sample)

    def counterfactual(self, df: Any, do: Given, n: int = 1) -> pd.DataFrame:
        """With ``edges``, what each row would have been under an intervention, with its noise kept.

        Holes are drawn first. The cells that the intervention does not change come back exactly.

        Args:
            df: The rows.
            do: The value at which to hold each of some columns. A DataFrame with the index of
                ``df`` gives each row its own, and leaves a cell alone where it has NaN.
            n: How many draws of each row, indexed by (draw, index). If there are several, each is
                from another plausible model, so their spread gives an effect an interval.

        Examples:
            >>> import pandas as pd
            >>> df = pd.DataFrame({"pet": ["cat", "dog"] * 50, "says": ["miaow", "woof"] * 50})
            >>> table = ar.TableDensity(edges=[("pet", "says")], random_state=0).fit(df)
            >>> table.counterfactual(df[:1], {"pet": "dog"}).says.item()
            'woof'
        """
        count = checks.whole("n", n, 0)
        frame = self._frame(df)
        noise = Noise(self._seed(None))
        models = self._models(count, noise)
        d, complete = self.module_(), self._answers().sample
        return counterfactual_frame(self._layout, d, complete, frame, do, count, models, noise)

    def information(self, column: Any, given: Given = None) -> pd.Series | pd.DataFrame:
        """What each unknown column would tell about one column, to choose what to measure next.

        The figures are the model's mutual information in nats, good to about 0.01. ``given`` is as
        for ``sample``, and a column of which it has only an interval or a set is still unknown.

        Returns:
            A Series over the other unknown columns, highest first. Where ``given`` is a DataFrame,
            a frame with its index, which has NaN for each cell that is known.
        """
        question, answers = self._ask(given, None, without=column)
        return information(self._layout, answers, question, column)

    def sample_sites(self, obs: Mapping[Any, Any] | None = None) -> dict[Any, Tensor]:
        """Inside a Pyro model, make a scalar site for each column, named after it.

        The site holds the cell. A label, or a number with at most 16 values, is a finite site. Any
        other number is a continuous site within its range, which ``decode`` rounds. If one value
        fills much of such a column, or it often copies another, its site is deterministic, and the
        latents are ``<column>_point`` (finite) and ``<column>_unobserved`` (continuous).

        Args:
            obs: The observed cells (...) of some columns: a Series, as in a frame, or numbers in
                the units of ``encode``. NaN makes that row's cell a latent. In a subsampled plate,
                give the whole column.

        Returns:
            Each modelled column's cell (...), in the units of ``encode``. A constant number is
            itself.
        """
        check_is_fitted(self)
        return sample_table(self.module_, self._layout, with_tied_series(self._layout, obs))

    def encode(self, df: Any) -> Tensor:
        """The modelled columns as rows (N, D) for ``module_``, with NaN in the missing cells."""
        frame = self._frame(df)
        return torch.from_numpy(self._layout.timeline.tied(self._layout.encode(frame)))

    def decode(self, x: Tensor) -> pd.DataFrame:
        """Rows (N, D) of ``module_`` or ``sample_sites`` as a frame with the training dtypes.

        An unrounded draw becomes the nearest value that its column can take. What ``encode`` gave
        comes back as it was.
        """
        check_is_fitted(self)
        rows = rounded_rows(self._layout, self.module_, x)
        return self._layout.decode(self._layout.timeline.untied(rows))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def get_metadata_routing(self) -> Any:
        """As for any estimator, less ``df``: scikit-learn takes all but ``X`` for metadata."""
        routing = super().get_metadata_routing()
        for method in (routing.fit, routing.score, routing.transform):
            method.requests.pop("df", None)
        return routing

    def _outputs_frames(self) -> bool:
        """Whether ``set_output`` asks for a frame, whose dtypes an array in between would lose."""
        chosen = getattr(self, "_sklearn_output_config", {})
        return chosen.get("transform", get_config()["transform_output"]) != "default"

    def _adopt(
        self, layout: Layout, holes: Missingness, doubt: Doubt, module: AutoregressiveModule
    ) -> Self:
        self._layout = layout.with_variables(module.variables)
        self._doubt = doubt
        self._missingness = holes
        self.module_ = module
        self.types_ = {column.name: column.type for column in layout.columns}
        self.ignored_ = layout.ignored
        self.edges_ = None
        if isinstance(module, BayesianNetworkModule):
            names = dict(zip(module.names, layout.modelled, strict=True))
            self.edges_ = [(names[parent], names[child]) for parent, child in module.edges]
        self.n_features_in_ = len(layout.names)
        self.__dict__.pop("feature_names_in_", None)
        if all(isinstance(name, str) for name in layout.names):
            self.feature_names_in_ = np.array(layout.names, dtype=object)
        return self

    def _seed(self, random_state: Any) -> int:
        source = self.random_state if random_state is None else random_state
        return int(check_random_state(source).randint(2**31))

    def _models(self, count: int, noise: Noise) -> Models | None:
        return self._doubt.models(count, self._layout.variables, noise.next_seed())

    def _frame(self, data: Any) -> pd.DataFrame:
        check_is_fitted(self)
        return self._layout.frame(data)

    def _answers(self) -> Answers:
        return TiedAnswers(self._layout, self.module_(), self.particles)

    def _ask(self, given: Given, do: Given, without: Any = None) -> tuple[Question, Answers]:
        check_is_fitted(self)
        question = read_given(self._layout, given, without)
        d = intervened(self.module_(), self._layout, do, question)
        return question, TiedAnswers(self._layout, d, self.particles)

    def _config(self) -> dict[str, Any]:
        check_is_fitted(self)
        params = {name: getattr(self, name) for name in TableDensity().get_params()}
        if not isinstance(self.random_state, numbers.Integral):
            params["random_state"] = None
        return {
            "params": plain_data.tag(params),
            "layout": plain_data.tag(self._layout.dump()),
            "holes": self._missingness.dump(),
            "doubt": self._doubt.dump(),
            "module": self.module_,
        }

    @classmethod
    def _restore(
        cls, params: Any, layout: Any, holes: Any, module: AutoregressiveModule, doubt: Any = ()
    ) -> Self:
        loaded = Layout.load(**plain_data.untag(layout), variables=module.variables)
        table = cls(**plain_data.untag(params))
        return table._adopt(loaded, Missingness.load(*holes), Doubt.load(doubt), module)
