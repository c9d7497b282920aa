"""A vector error-correction model by reduced-rank regression (Johansen, 1988).

It regresses N series on their own last steps and on the levels of those that drift. The levels'
slopes have a low rank: each series that returns to a mean adds one, and so does each combination
of several, such as the gap between two that drift together. A random walk adds none, and stays one.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

ROWS_PER_REGRESSOR = 4  # the fewest with which an order is tried
KNOWN = 0.25  # the share of its steps that a series must have
BLUR = 3  # how many times wider a peak may get, which is more than chance makes it
JITTER = 1e-9  # on variances in standard units, since series may be exact copies
UNIT_ROOT = 1 + 1e-6  # the largest root that is not explosive, with rounding


class Design(NamedTuple):
    """S steps in standard units, in float64, with NaN wherever a value is unknown."""

    targets: Tensor  # (S, N), the change of a series that drifts, and the level of any other
    lags: Tensor  # (S, P, N), the earlier targets, from the latest back
    levels: Tensor  # (S, N), at the step before
    controls: Tensor  # (S, C), whatever else explains the targets, without NaN
    drifts: Tensor  # (N,), which series do
    gain: Tensor  # (N,), how far a target of 1 moves the level of one that does

    def complete(self, order: int) -> "Design":
        """The steps in which all is known that a regression on so many lags needs."""
        lags = self.lags[:, :order]
        needed = torch.cat([self.targets, lags.flatten(1), self.levels[:, self.drifts]], -1)
        rows = ~needed.isnan().any(-1)
        return self._replace(
            targets=self.targets[rows],
            lags=lags[rows],
            levels=self.levels[rows],
            controls=self.controls[rows],
        )

    def select(self, series: Tensor) -> "Design":
        """Some (n,) of the series."""
        by_series = ("targets", "lags", "levels", "drifts", "gain")
        return self._replace(**{name: getattr(self, name)[..., series] for name in by_series})

    def short_run(self) -> Tensor:
        """The regressors (S, 1 + C + P * N) whose slopes are free."""
        constant = self.targets.new_ones(len(self.targets), 1)
        return torch.cat([constant, self.controls, self.lags.flatten(1)], -1)

    def curves(self) -> Tensor:
        """The squared levels (S, N), or far lags would stand in for a curved dependence."""
        return self.levels.nan_to_num().square()

    def is_ample(self) -> bool:
        regressors = self.short_run().shape[1] + int(self.drifts.sum())
        return len(self.targets) >= ROWS_PER_REGRESSOR * regressors + self.targets.shape[1]


def fit_slopes(design: Design) -> Tensor | None:
    """The targets' slopes (1 + p, N, N) on the levels and on p lags; None if there are none.

    Two kinds of series take no part. One that is seldom known would leave the others too few steps.
    And one whose steps have a sharp peak, as a price that mostly stays put, may be blurred by it.
    """
    width = design.targets.shape[1]
    used = torch.nonzero((~design.targets.isnan()).float().mean(0) > KNOWN)[:, 0]
    while len(used) and (found := _stable_slopes(design.select(used))) is not None:
        if (blurred := _blurred(design.select(used), found)).any():
            used = used[~blurred]
            continue
        slopes = found.new_zeros(len(found), width, width)
        slopes[:, used[:, None], used] = found
        return slopes
    return None


def _blurred(design: Design, slopes: Tensor) -> Tensor:
    """The series (N,) whose nearest quarter of steps to their median the slopes spread out."""

    def peak_width(x: Tensor) -> Tensor:
        return (x - x.median(0).values).abs().quantile(0.25, 0)

    rows = design.complete(len(slopes) - 1)
    regressors = torch.cat([rows.levels.nan_to_num(), rows.lags.flatten(1)], -1)
    left = rows.targets - regressors @ slopes.flatten(0, 1)
    return peak_width(left) > BLUR * peak_width(rows.targets) + JITTER


def _stable_slopes(design: Design) -> Tensor | None:
    """Those of the best order and rank, by information criteria, that are not explosive."""
    if (best := _best_order(design)) is None:
        return None
    for order in range(best, -1, -1):
        rows = design.complete(order)
        directions, ranks = _cointegration(rows)
        for rank in ranks:
            if not order and not rank:
                return None
            slopes = _slopes(rows, directions[:, :rank])
            if _largest_root(slopes, design) <= UNIT_ROOT:
                return slopes
    return None


def _best_order(design: Design) -> int | None:
    """Holes leave a high order few complete steps, so the lower ones are compared again on more."""
    orders = range(design.lags.shape[1], -1, -1)
    most = next((order for order in orders if design.complete(order).is_ample()), None)
    while most and (best := int(_criteria(design.complete(most)).argmin())) < most:
        most = max(best, most // 2)
    return most


def _criteria(rows: Design) -> Tensor:
    """Akaike's (1 + P,) for small samples, of each order, with free slopes on the levels."""
    count, most, width = rows.lags.shape
    levels = rows.levels[:, rows.drifts]
    columns = torch.cat([rows.curves(), levels, rows.short_run(), rows.targets], -1)
    # Each column of the Cholesky factor is what one regressor explains beyond the earlier ones.
    explained = torch.linalg.cholesky(_covariance(columns))[-width:]
    criteria = []
    for order in range(most + 1):
        left = explained[:, -(most - order + 1) * width :]
        penalty = 2 * order * width**2 * count / (count - order * width - width - 2)
        criteria.append(count * (left @ left.T).logdet() + penalty)
    return torch.stack(criteria)


def _cointegration(rows: Design) -> tuple[Tensor, list[int]]:
    """Combinations (M, M) of the drifting levels, the most telling first, and ranks to try.

    They are the canonical variates of the levels with the targets, given the other regressors.
    """
    targets = _residuals(rows.targets, rows.short_run())
    levels = _residuals(rows.levels[:, rows.drifts], rows.short_run())
    count, drifting = levels.shape
    whiten_targets, whiten_levels = (_whitening(part) for part in (targets, levels))
    cross = (levels @ whiten_levels).T @ (targets @ whiten_targets) / count
    variates, correlations, _ = torch.linalg.svd(cross, full_matrices=False)

    # A further rank brings a slope for each series and each level that no earlier rank has used.
    # In Schwarz's criterion, one on a drifting level counts double: its error falls as 1 / n.
    unused = drifting - torch.arange(drifting, device=cross.device)
    parameters = 2 * unused + targets.shape[1] - drifting
    gains = -count * (1 - correlations.square()).clamp(min=JITTER).log()
    criteria = (parameters * math.log(count) - gains).cumsum(0)
    best = int(torch.cat([criteria.new_zeros(1), criteria]).argmin())
    return whiten_levels @ variates, list(range(best, -1, -1))


def _slopes(rows: Design, directions: Tensor) -> Tensor:
    """By least squares, where only some combinations (M, r) of the levels may count."""
    _, order, width = rows.lags.shape
    gaps = rows.levels[:, rows.drifts] @ directions
    regressors = torch.cat([rows.curves()[:, ~rows.drifts], rows.short_run(), gaps], -1)
    found = _regress(rows.targets, regressors)
    sizes = [order * width, gaps.shape[1]]
    _, of_lags, of_gaps = found.split([len(found) - sum(sizes), *sizes])
    slopes = found.new_zeros(1 + order, width, width)
    slopes[0, rows.drifts] = directions @ of_gaps
    slopes[1:] = of_lags.view(order, width, width)
    return slopes


def _largest_root(slopes: Tensor, design: Design) -> float:
    """That of the companion matrix, which takes the levels and the lags one step on."""
    width = slopes.shape[-1]
    to_targets = slopes.flatten(0, 1)
    identity = torch.eye(len(to_targets), dtype=slopes.dtype, device=slopes.device)
    to_levels = (identity[:, :width] + to_targets * design.gain) * design.drifts
    companion = torch.cat([to_levels, to_targets, identity[:, width:]], -1)[:, : len(identity)]
    return float(torch.linalg.eigvals(companion).abs().max())


def _regress(targets: Tensor, regressors: Tensor) -> Tensor:
    return torch.linalg.solve(_covariance(regressors), regressors.T @ targets / len(targets))


def _residuals(targets: Tensor, regressors: Tensor) -> Tensor:
    return targets - regressors @ _regress(targets, regressors)


def _covariance(x: Tensor) -> Tensor:
    """About 0."""
    return x.T @ x / len(x) + JITTER * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)


def _whitening(x: Tensor) -> Tensor:
    return torch.linalg.cholesky(_covariance(x)).inverse().T
