"""How often the intervals from a table's draws cover the truth, beside the usual methods."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from common import arguments, show
from scipy import special, stats
from sklearn.tree import DecisionTreeRegressor

import pyro_ar as ar

COMPLETIONS = 20
ROUNDS = 5  # of chained equations
TRUTH = pd.Series({"Mean": 0.0, "Slope": 0.5, "Interaction": 0.5})

# Draws a column's holes, from the other columns and the column where it is known, and the others
# where it is not.
Imputer = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], np.ndarray]


def least_squares(y: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients, with the intercept first, and their covariance."""
    design = np.column_stack([np.ones(len(y)), *columns])
    weights, residual = np.linalg.lstsq(design, y, rcond=None)[:2]
    return weights, residual / (len(y) - len(weights)) * np.linalg.inv(design.T @ design)


def by_line(x: np.ndarray, y: np.ndarray, new: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Bayesian linear regression (Rubin 1987), which is mice's "norm"."""
    weights, covariance = least_squares(y, *x.T)
    free = len(y) - len(weights)
    stretch = free / rng.chisquare(free)
    variance = stretch * np.square(y - weights[0] - x @ weights[1:]).sum() / free
    drawn = rng.multivariate_normal(weights, stretch * covariance)
    return rng.normal(drawn[0] + new @ drawn[1:], variance**0.5)


def by_tree(x: np.ndarray, y: np.ndarray, new: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A donor from the same leaf, by the Bayesian bootstrap (Burgette and Reiter 2010)."""
    tree = DecisionTreeRegressor(min_samples_leaf=5, random_state=0).fit(x, y)
    weights = (tree.apply(new)[:, None] == tree.apply(x)) * rng.exponential(size=len(y))
    totals = weights.cumsum(-1)
    return y[(totals <= rng.random((len(new), 1)) * totals[:, -1:]).sum(-1)]


def chained(df: pd.DataFrame, impute: Imputer, rng: np.random.Generator) -> pd.DataFrame:
    """One completion by chained equations, from a start of random known cells."""
    x, missing = df.to_numpy(copy=True), df.isna().to_numpy()
    holed = np.flatnonzero(missing.any(0))
    for k in holed:
        x[missing[:, k], k] = rng.choice(x[~missing[:, k], k], missing[:, k].sum())
    for k in np.tile(holed, ROUNDS):
        others, holes = np.delete(x, k, 1), missing[:, k]
        x[holes, k] = impute(others[~holes], x[~holes, k], others[holes], rng)
    return pd.DataFrame(x, columns=df.columns)


def pooled(completions: list[pd.DataFrame]) -> pd.DataFrame:
    """The estimates, and their 95% margins by Rubin's rules."""
    estimates, variances = [], []
    for df in completions:
        weights, covariance = least_squares(df.y, df.z, df.x, df.x * df.z)
        estimates.append([df.x.mean(), *weights[-2:]])
        variances.append([df.x.sem() ** 2, *covariance.diagonal()[-2:]])
    between = (1 + 1 / len(completions)) * np.var(estimates, 0, ddof=1)
    total = np.mean(variances, 0) + between
    margin = stats.t.ppf(0.975, (len(completions) - 1) * (total / between) ** 2) * total**0.5
    return pd.DataFrame({"error": np.mean(estimates, 0) - TRUTH, "margin": margin})


def survey(rng: np.random.Generator) -> pd.DataFrame:
    """x is missing in about 40% of 600 rows, more often where y is high, and z in 10% at random."""
    x, z, other, noise = rng.normal(size=(4, 600))
    y = 0.5 * (x + z + x * z) + noise
    x[rng.random(600) < special.expit(y - 0.5)] = np.nan
    z[rng.random(600) < 0.1] = np.nan
    return pd.DataFrame({"x": x, "z": z, "y": y, "other": other})


def summary(found: pd.DataFrame) -> dict[str, str]:
    """Of the errors and margins of many sets."""
    return {
        "Covered": f"{(found.error.abs() < found.margin).sum()} of {len(found)}",
        "Bias": f"{found.error.mean():.3f}",
        "RMSE": f"{np.square(found.error).mean() ** 0.5:.3f}",
        "Width": f"{2 * found.margin.mean():.3f}",
    }


def rubin(sets: int = 100) -> None:
    found = {}
    for seed in range(sets):
        rng = np.random.default_rng(seed)
        df = survey(rng)
        draws = ar.TableDensity(random_state=seed).fit(df).sample(COMPLETIONS, df)
        found["Ours", seed] = pooled([rows for _, rows in draws.groupby(level="draw")])
        for name, impute in [("Chained lines", by_line), ("Chained trees", by_tree)]:
            found[name, seed] = pooled([chained(df, impute, rng) for _ in range(COMPLETIONS)])
    results = pd.concat(found, names=["method", "seed", "estimand"])
    rows = [
        {"Estimand": estimand, "Method": method} | summary(own)
        for estimand in TRUTH.index
        for method, own in results.xs(estimand, level="estimand").groupby("method", sort=False)
    ]
    show("95% intervals by Rubin's rules", rows)


def trial(rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray]:
    """1,000 patients and each one's true effect. The worse off are treated more, and gain more."""
    severity, age, noise = rng.normal(size=(3, 1000))
    treated = (rng.random(1000) < special.expit(1.2 * severity)).astype(int)
    effect = -4 - 2 * severity
    pressure = 135 + 8 * severity + 4 * age + treated * effect + 8 * noise
    columns = {"severity": severity, "age": age, "treated": treated, "pressure": pressure}
    return pd.DataFrame(columns), effect


def effects(sets: int = 50) -> None:
    edges = [("severity", "treated"), *((k, "pressure") for k in ("severity", "age", "treated"))]
    ours, regression = [], []
    for seed in range(sets):
        df, effect = trial(np.random.default_rng(seed))
        untreated = df[df.treated == 0]
        truth = effect[untreated.index].mean()

        table = ar.TableDensity(edges=edges, random_state=seed).fit(df)
        draws = table.counterfactual(untreated, {"treated": 1}, n=100).pressure
        means = draws.groupby(level="draw").mean() - untreated.pressure.mean()
        low, high = means.quantile([0.05, 0.95])
        ours.append({"error": (low + high) / 2 - truth, "margin": (high - low) / 2})

        centred = df.severity - untreated.severity.mean()
        columns = df.age, centred, df.treated * centred, df.treated
        weights, covariance = least_squares(df.pressure, *columns)
        margin = stats.norm.ppf(0.95) * covariance[-1, -1] ** 0.5
        regression.append({"error": weights[-1] - truth, "margin": margin})
    methods = {"Ours": ours, "Least squares, with the true terms": regression}
    rows = [{"Method": name} | summary(pd.DataFrame(own)) for name, own in methods.items()]
    show("90% intervals for the mean effect on the untreated", rows)


if __name__ == "__main__":
    parts = {"rubin": rubin, "effects": effects}
    for name in arguments(__doc__, list(parts), data=False).parse_args().only:
        parts[name]()
