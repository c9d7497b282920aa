"""Range counts, censored times and prediction intervals."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import Data, main, show, timed
from torch import Tensor, nan

import pyro_ar as ar

QUERIES = 500
PARTICLES = 128


def adult_codes(data: Data) -> tuple[list[Any], Tensor]:
    """Every column as a type and as numbers. A question mark is a label like any other."""
    df = pd.read_csv(data.file("tables/adult-train.csv"), header=None, skipinitialspace=True)
    variables = []
    for name, column in df.items():
        if pd.api.types.is_integer_dtype(column):
            variables.append(ar.Integer(low=int(column.min()), high=int(column.max())))
        else:
            df[name], labels = pd.factorize(column)
            variables.append(ar.Nominal(len(labels)))
    return variables, torch.tensor(df.to_numpy(float)).float()


def random_queries(x: Tensor, is_label: Tensor) -> ar.Evidence:
    """Take a row and 3 to 8 of its columns. Labels must match; numbers become one-sided bounds."""
    rows = x[torch.randint(len(x), (QUERIES,))]
    asked = torch.rand(rows.shape).argsort(-1) < torch.randint(3, 9, (QUERIES, 1))
    from_below = torch.rand(rows.shape) < 0.5
    return ar.Evidence(
        rows.where(asked & is_label, nan),
        low=rows.where(asked & ~is_label & from_below, nan),
        high=rows.where(asked & ~is_label & ~from_below, nan),
    )


def matches(x: Tensor, query: ar.Evidence) -> Tensor:
    """Which cells (N, D) meet their predicate, if they have one."""
    return (query.known.isnan() | (x == query.known)) & ~(x < query.low) & ~(x > query.high)


def ranges(data: Data) -> None:
    variables, x = adult_codes(data)
    module = ar.NADEModule(variables, hidden=128)
    ar.fit(module, x, epochs=20, progress=False)
    queries = random_queries(x, torch.tensor([isinstance(v, ar.Nominal) for v in variables]))
    sample = x[torch.randperm(len(x))[: len(x) // 100]]

    def share(rows: Tensor, combine: Any) -> Tensor:
        return torch.stack([combine(matches(rows, queries[k])) for k in range(QUERIES)])

    def jointly(cells: Tensor) -> Tensor:
        return cells.all(-1).float().mean()

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        d = ar.NanMasked(module(), particles=PARTICLES)
        d.log_prob(queries[:4])  # loads the kernels
        log_share, seconds = timed(d.log_prob, queries)
    estimates = {
        "NADE": log_share.exp(),
        "Independent histograms": share(x, lambda cells: cells.float().mean(0).prod()),
        "A 1% sample": share(sample, jointly),
    }
    truth = len(x) * share(x, jointly)
    rows = []
    for name, estimate in estimates.items():
        ratio = (len(x) * estimate).clamp(min=1) / truth
        error = ratio.maximum(1 / ratio)
        levels = {"Median": 0.5, "99th percentile": 0.99, "Worst": 1.0}
        rows.append({"Estimate": name} | {k: f"{error.quantile(q):.2f}" for k, q in levels.items()})
    show(
        f"q-errors of {QUERIES} counts on adult; ours take {seconds / QUERIES * 1e3:.1f} ms each",
        rows,
    )


class Patients(NamedTuple):
    covariates: Tensor  # (N, C)
    time: Tensor  # (N, 1), of the event or of the last visit
    seen: Tensor  # (N, 1), whether the event was

    def select(self, rows: Tensor) -> "Patients":
        return Patients(*(part[rows] for part in self))

    def evidence(self) -> ar.Evidence:
        return ar.Evidence(self.time.where(self.seen, nan), low=self.time.where(~self.seen, nan))

    def frame(self) -> pd.DataFrame:
        df = pd.DataFrame(self.covariates.numpy()).add_prefix("c")
        return df.assign(time=self.time[:, 0].numpy(), seen=self.seen[:, 0].numpy())


def lung() -> Patients:
    from lifelines.datasets import load_lung

    df = load_lung()[["time", "status", "age", "sex", "ph.ecog"]].dropna()
    x = torch.tensor(df.to_numpy(float)).float()
    return Patients(x[:, 2:], x[:, :1], x[:, 1:2] == x[:, 1].max())


def simulated(curved: bool) -> Patients:
    """Weibull times. If ``curved``, the risk is U-shaped and a third of the patients fail early."""
    covariates = torch.randn(3000, 3)
    risk = 0.5 * covariates[:, :1] + 0.4 * covariates[:, 1:2] ** (2 if curved else 1)
    frail = curved & (torch.rand(3000, 1) < 0.33)
    time = torch.distributions.Weibull(400 * (-risk - 2.0 * frail).exp(), 3.0).sample()
    left = 900 * torch.rand(3000, 1)
    return Patients(covariates, time.minimum(left), time < left)


def survival(data: Data) -> None:
    from lifelines import WeibullAFTFitter  # it needs pandas 2, so the dev extra leaves it out

    def ours(train: Patients, test: Patients, censored: bool) -> float:
        module = ar.NADEModule([ar.Real(low=0)], hidden=64, context_features=3)
        ar.fit(
            module,
            train.evidence() if censored else train.time,
            context=train.covariates,
            progress=False,
        )
        return ar.NanMasked(module(test.covariates)).log_prob(test.evidence()).mean().item()

    def weibull(train: Patients, test: Patients) -> float:
        return WeibullAFTFitter().fit(train.frame(), "time", "seen").score(test.frame())

    rows = []
    sets = {
        "lung": lung(),
        "Simulated, Weibull": simulated(False),
        "Simulated, curved": simulated(True),
    }
    for name, patients in sets.items():
        fold = torch.randperm(len(patients.time)) % 5
        folds = range(5 if name == "lung" else 1)
        splits = [(patients.select(fold != k), patients.select(fold == k)) for k in folds]
        scores = {
            "NADE": [ours(*split, censored=True) for split in splits],
            "Weibull AFT": [weibull(*split) for split in splits],
            "NADE, censored times as exact": [ours(*split, censored=False) for split in splits],
        }
        censored = f"{1 - patients.seen.float().mean():.0%}"
        rows.append(
            {"Data": name, "Censored": censored}
            | {k: f"{np.mean(v):.3f}" for k, v in scores.items()}
        )
    show("Held-out censored log-likelihood", rows)


def intervals(data: Data) -> None:
    rows = []
    for name in ("red_wine", "white_wine"):
        x = torch.tensor(np.unique(data.real(name), axis=0)).float()
        test, train = x[torch.randperm(len(x))].tensor_split([len(x) // 4])
        module = ar.RNADEModule(x.shape[1])
        ar.fit(module, train, progress=False)
        d = module.requires_grad_(False)()
        covered = []
        for column in range(x.shape[1]):
            low, high = d.conditional(test, column).icdf(torch.tensor([[0.05], [0.95]]))
            covered.append(((low <= test[:, column]) & (test[:, column] <= high)).float().mean())
        by_column = torch.stack(covered)

        some = test[:220]
        column = torch.arange(len(some)) % x.shape[1]
        inside = []
        for k in range(x.shape[1]):
            own = some[column == k]
            p = ar.posterior(
                d, own.index_fill(1, torch.tensor(k), nan), particles=500, progress=False
            )
            low, high = p.quantile(k, [0.05, 0.95]).T
            inside.append((low <= own[:, k]) & (own[:, k] <= high))
        rows.append(
            {
                "Data": name,
                "Given the earlier cells": f"{by_column.mean():.1%}",
                "Lowest and highest column": f"{by_column.min():.1%}, {by_column.max():.1%}",
                "Given all the others": f"{torch.cat(inside).float().mean():.1%}",
            }
        )
    show("Coverage of 90% intervals", rows)


if __name__ == "__main__":
    main(__doc__, ranges, survival, intervals)
