"""``posterior``: any conditional of a joint distribution, in the user's shapes."""

import functools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _checks as checks
from .._evidence import Cells, Evidence, as_evidence, cells_of, event_regions
from .._models.base import Density, joint_of
from .._models.cell import as_number, probabilities
from .._models.series import SeriesDensity, inference_of
from .._tensors import precise, widened
from .._variables import Noise
from .answers import events, information, quantiles
from .answers.mixture import MixturePosterior
from .answers.mode import mode

LOW_ESS = 100  # below this, a probability can be off by 0.1
REMEDY = "raise particles, or fit a model whose order puts the known cells first"


class Posterior:
    """What ``posterior`` returns. It holds a copy of the weights, so training does not change it.

    Attributes:
        log_evidence: (...), the log-probability of each row's evidence; -inf if that is impossible,
            in which case the unknown cells' probabilities, moments and quantiles are 0.
        exact: (...), whether everything about the row is exact. ``log_evidence`` alone is also
            exact wherever the unknowns that bear on the evidence can be summed.
        ess: (...), the effective number of independent draws; infinite where exact.

    Examples:
        >>> p = ar.posterior(ar.FVSBNModule(2)(), torch.tensor([torch.nan, 1.0]))
        >>> p.exact, p.ess, p.mean, p.sample((5,)).shape
        (tensor(True), tensor(inf), tensor([0.5000, 1.0000]), torch.Size([5, 2]))
    """

    def __init__(
        self,
        d: Density,
        evidence: Tensor | np.ndarray | Evidence,
        particles: int | None = None,
        *,
        progress: bool | None = None,
    ) -> None:
        joint = joint_of(d).map(lambda tensor, _: tensor.detach().clone())
        evidence = as_evidence("evidence", evidence)
        with torch.no_grad():
            cells = cells_of("evidence", evidence, joint.schema, joint.like)
            cells = Cells(cells.known.clone(), cells.regions)
        joint.schema.check("evidence", cells.known, missing=True)
        if particles is not None:
            particles = checks.size("particles", particles, 0)
            checks.fits("one row's particles", particles, len(joint.schema))
        if progress is not None:
            progress = checks.flag("progress", progress)
        self._mixture = mixture = MixturePosterior(
            joint, cells, particles, Noise.private(), progress
        )
        self._schema = joint.schema
        self._like = joint.like
        self._shape = mixture.shape

        # Results keep the known cells bit for bit, even those given in a wider dtype.
        given = evidence.known.detach()
        wider = torch.promote_types(given.dtype, self._like.dtype)
        given = given.to(self._like.device, wider if self._like.is_cpu else self._like.dtype)
        self._known = given.where(~given.isnan(), cells.known).expand(*self._shape, -1)
        self.log_evidence = self._shaped(mixture.log_evidence)
        self.exact = mixture.exact.reshape(self._shape)
        self.ess = self._shaped(mixture.ess)

    @property
    def mean(self) -> Tensor:
        """The mean (..., D) of each cell; NaN for an unknown ``Nominal`` one, which has none."""
        return self._with_known(self._mixture.mean_and_variance()[0].view_as(self._known))

    @property
    def variance(self) -> Tensor:
        """The variance (..., D) of each cell: 0 if it is known, or else NaN for a ``Nominal``."""
        variance = self._shaped(self._mixture.mean_and_variance()[1])
        return variance.where(self._known.isnan(), 0)

    @functools.cached_property
    def mode(self) -> Tensor:
        """The most probable whole completion (..., D) of each row.

        It is exact where the row is, and otherwise the best that a search from posterior draws
        finds. So is that of an ensemble of networks with too many completions to list.
        """
        return self._with_known(mode(self._mixture).view_as(self._known))

    def probs(self, column: int | str | Sequence[int | str]) -> Tensor:
        """The probabilities (..., K) of a finite column's values, from the lowest up.

        Args:
            column: An index, or the name of a node. A list of them gives the probabilities
                (..., Ka, Kb, ...) of their joint values.
        """
        if isinstance(column, str) or not isinstance(column, Sequence):
            return self._shaped(self._mixture.probs(self._finite(column)))
        columns = [self._finite(key) for key in column]
        if not columns or len(set(columns)) < len(columns):
            raise ValueError(f"probs needs some different columns, found {column!r}")
        return self._shaped(events.joint_probs(self._mixture, columns))

    def probability(self, event: Evidence | Tensor) -> Tensor:
        """The probability (...) that a row lies in all the ranges, sets and values of an event.

        Args:
            event: An ``Evidence`` whose known cells are discrete. Its rows broadcast with these.

        Examples:
            >>> p = ar.posterior(ar.FVSBNModule(3)(), torch.full((3,), torch.nan))
            >>> p.probability(ar.Evidence(torch.tensor([1, 1, torch.nan])))
            tensor(0.2500)
        """
        event = as_evidence("event", event)
        regions = event_regions(event, self._schema, self._like)
        shape = checks.broadcast("the event and the evidence", event.shape[:-1], self._shape)
        return events.probability(self._mixture, regions, shape).to(self._like.dtype)

    def cdf(self, column: int | str, value: Any) -> Tensor:
        """The probability (...) that a column is at most ``value``, a number or a tensor (...)."""
        column = self._ordered("cdf", column)
        value = as_number("value", value, self._like)
        shape = checks.broadcast("the value and the evidence", value.shape, self._shape)
        places = events.places_by_row(self._mixture, shape)
        by_row = quantiles.cdf(self._mixture, column, value.expand(shape).flatten()[places])
        result = self._like.new_empty(shape.numel())
        result[places] = by_row.to(result.dtype)
        return result.view(shape)

    def quantile(self, column: int | str, q: Any) -> Tensor:
        """The least value (...) of a column whose ``cdf`` reaches ``q``.

        Args:
            column: An index, or the name of a node.
            q: A number from 0 to 1, or a sequence of Q of them, which gives (..., Q). 0 and 1
                give the ends of the support, which may be infinite.

        Examples:
            >>> p = ar.posterior(ar.RNADEModule(2)(), torch.tensor([[0.5, torch.nan]] * 3))
            >>> p.quantile(1, [0.025, 0.975]).shape  # a 95% interval for each row
            torch.Size([3, 2])
        """
        column = self._ordered("quantile", column)
        levels = probabilities("q", as_number("q", q, precise(self._like.new_empty(0))))
        if levels.dim() > 1:
            raise ValueError(f"q must be a number or a sequence, found shape {tuple(levels.shape)}")
        result = quantiles.quantiles(self._mixture, column, levels.reshape(-1))
        return result.reshape((*self._shape, *levels.shape))

    def entropy(self, column: int | str) -> Tensor:
        """How uncertain a column is (...), in nats; for a ``Real``, the differential entropy.

        It is exact where the row is, and otherwise estimated from draws. A known cell has 0.

        Args:
            column: An index, or the name of a node.

        Examples:
            >>> p = ar.posterior(ar.FVSBNModule(2)(), torch.tensor([torch.nan, 1.0]))
            >>> p.entropy(0), p.entropy(1)  # log 2, for a fair coin
            (tensor(0.6931), tensor(0.))
        """
        return self._shaped(information.entropy(self._mixture, self._schema.column(column)))

    def mutual_information(self, a: int | str, b: int | str) -> Tensor:
        """How much learning one column would tell about another (...), in nats, on average.

        It is exact where the row is, and otherwise estimated from draws. It is 0 if either cell is
        known. A column tells its ``entropy`` about itself, or infinitely much if it is a ``Real``.

        Args:
            a: An index, or the name of a node.
            b: Another. Their order does not matter.

        Examples:
            >>> d = ar.FVSBN(torch.tensor([[0.0, 0.0], [8.0, 0.0]]), torch.tensor([0.0, -4.0]))
            >>> ar.posterior(d, torch.full((2,), torch.nan)).mutual_information(0, 1)
            tensor(0.6031)
        """
        columns = self._schema.column(a), self._schema.column(b)
        return self._shaped(information.mutual_information(self._mixture, *columns))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Complete rows (*sample_shape, ..., D) with the known cells."""
        x = self._mixture.sample(math.prod(sample_shape), Noise.private())
        return self._with_known(x.view(*sample_shape, *self._known.shape))

    def _finite(self, key: Any) -> int:
        column = self._schema.column(key)
        if (variable := self._schema.variables[column]).states is None:
            raise ValueError(
                f"probs needs a finite variable, but {self._schema.label(column)} is {variable}; "
                "use mean, quantile, probability or sample"
            )
        return column

    def _ordered(self, method: str, key: Any) -> int:
        column = self._schema.column(key)
        if not (variable := self._schema.variables[column]).ordered:
            raise ValueError(
                f"{method} needs ordered values, but {self._schema.label(column)} is {variable}; "
                "use probs"
            )
        return column

    def _shaped(self, by_row: Tensor) -> Tensor:
        return by_row.to(self._like.dtype).reshape((*self._shape, *by_row.shape[1:]))

    def _with_known(self, x: Tensor) -> Tensor:
        return x.to(self._known.dtype).where(self._known.isnan(), self._known)


def posterior(
    d: Density,
    evidence: Tensor | np.ndarray | Evidence,
    *,
    particles: int | None = None,
    progress: bool | None = None,
) -> Posterior:
    """The distribution of the unknown cells of each row, given what is known of it.

    It is exact where the unknowns are finite and few, or a Bayesian network can eliminate them,
    and otherwise comes from sequential Monte Carlo. Under 100 effective draws get a warning.

    With a ``SequenceModule``'s distribution, the evidence is sequences (..., T, D) with NaN in
    their holes. The result then has ``mean``, ``variance``, ``sample``, ``log_evidence``, ``exact``
    and ``ess``, from a particle smoother with 1,000 particles by default.

    Args:
        d: Any model or ensemble of this library. Its batch shape broadcasts with the rows.
        evidence: Rows (..., D) with NaN in the unknown cells, or an ``Evidence``. Their patterns
            may differ.
        particles: For each row that is not exact. With 0, such a row raises instead. The default
            is 10,000, or fewer in a model so large that they would take minutes.
        progress: Whether to show a progress bar. None shows one on a terminal or in a notebook,
            once three seconds have passed.

    Examples:
        >>> d = ar.FVSBN(torch.tensor([[0.0, 0.0], [8.0, 0.0]]), torch.tensor([0.0, -4.0]))
        >>> ar.posterior(d, torch.tensor([torch.nan, 1.0])).probs(0)
        tensor([0.0180, 0.9820])
    """
    if isinstance(d, SeriesDensity):
        result = inference_of(d).posterior(evidence, particles, progress)
        remedy = "that is for the worst hole, so raise particles if each one matters"
        warn_of_low_ess(widened(result.ess), "sequences", remedy)
        return result
    result = Posterior(d, evidence, particles, progress=progress)
    warn_of_low_ess(widened(result.ess))
    return result


def warn_of_low_ess(ess: Tensor, noun: str = "rows", remedy: str = REMEDY) -> None:
    """Warn the caller of the function that calls this."""
    if (low := ess < LOW_ESS).any():
        warnings.warn(
            f"the effective sample size is below {LOW_ESS} in {int(low.sum())} of {low.numel()} "
            f"{noun} (lowest {float(ess.min()):.1f}), too low to trust; {remedy}",
            stacklevel=3,
        )
