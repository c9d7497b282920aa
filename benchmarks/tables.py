"""TableDensity's synthetic rows, imputations and anomaly scores, beside the usual tools."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from common import Data, main, show, timed
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score, train_test_split
from table_peers import coded, is_label, miss_forest, neighbour_distance, sequential_cart

import pyro_ar as ar

LARGE = ("adult", "default", "shoppers", "magic")  # the last column of each is its class
ANOMALIES = (
    *("2_annthyroid", "4_breastw", "7_Cardiotocography", "18_Ionosphere", "20_letter"),
    *("23_mammography", "28_pendigits", "29_Pima", "30_satellite", "44_Wilt"),
)


def read_adult(data: Data) -> pd.DataFrame:
    return pd.read_csv(
        data.file("tables/adult-train.csv"), header=None, na_values="?", skipinitialspace=True
    )


def orders(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Made-up rows whose columns are tied by sums and rates, as a firm's records are."""
    kind = rng.integers(3, size=count)
    goods = rng.gamma(4, 20 + 15 * kind)
    weight = goods / 40 + rng.normal(3, 0.5, count)
    postage = 2 + 1.5 * weight + rng.normal(0, 0.3, count)
    numbers = {"goods": goods, "tax": 0.2 * goods, "weight": weight, "postage": postage}
    return (
        pd.DataFrame(numbers)
        .round(2)
        .assign(
            total=lambda df: (df.goods + df.tax + df.postage).round(2),
            items=1 + rng.poisson(goods / 30),
            kind=np.array(["books", "toys", "tools"])[kind],
        )
    )


def read(data: Data, name: str) -> pd.DataFrame:
    """A table without holes, shuffled. In adult, "?" is a label."""
    if name == "adult":
        df = read_adult(data).fillna("?").rename(columns=str)
    elif name == "wine":
        df = pd.read_csv(data.file("tables/winequality-white.csv"), sep=";")
    elif name == "parkinsons":
        df = pd.read_csv(data.file("tables/parkinsons_updrs.data"))
    elif name == "orders":
        df = orders(10_000, np.random.default_rng(0))
    elif name == "mushrooms":
        df = pd.read_csv(data.file("tables/agaricus-lepiota.data"), header=None).rename(columns=str)
    else:
        df = pd.read_csv(data.file(f"tables/{name}.csv")).drop(columns="ID", errors="ignore")
    return df.dropna().sample(frac=1, random_state=0).reset_index(drop=True)


def split(df: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """At most 20,000 training rows, and a quarter of all the rows, or 5,000, held out."""
    held = min(len(df) // 4, 5000)
    return df[held:][:20_000], df[:held]


def booster(df: pd.DataFrame) -> HistGradientBoostingClassifier:
    labelled = [is_label(df[name]) for name in df]
    return HistGradientBoostingClassifier(categorical_features=labelled, random_state=0)


def detector_auc(real: pd.DataFrame, synthetic: pd.DataFrame) -> float:
    both = pd.concat([real, synthetic[: len(real)]], ignore_index=True)
    is_real = np.arange(len(both)) < len(real)
    return cross_val_score(booster(both), coded(both), is_real, cv=3, scoring="roc_auc").mean()


def classifier_auc(train: pd.DataFrame, test: pd.DataFrame) -> float:
    x = coded(pd.concat([train, test], ignore_index=True))
    learn, check = x[: len(train)], x[len(train) :]
    model = booster(train.iloc[:, :-1]).fit(learn[:, :-1], learn[:, -1])
    return roc_auc_score(check[:, -1], model.predict_proba(check[:, :-1])[:, 1])


def copies(rows: pd.DataFrame, train: pd.DataFrame) -> float:
    return len(rows.merge(train.drop_duplicates())) / len(rows)


def synthetic(data: Data, names: Sequence[str] = LARGE) -> None:
    rows = []
    for name in names:
        train, test = split(read(data, name))
        ours = ar.TableDensity(random_state=0).fit(train).sample(len(train))
        cart = sequential_cart(train, len(train), np.random.default_rng(0))
        rows.append(
            {
                "Data": name,
                "Detector AUC: ours, CART": listed(detector_auc(test, df) for df in (ours, cart)),
                "Copies: ours, CART, held out": ", ".join(
                    f"{copies(df, train):.2%}" for df in (ours, cart, test)
                ),
                "Classifier AUC: ours, CART, real": listed(
                    classifier_auc(df, test) for df in (ours, cart, train)
                ),
            }
        )
    show("Synthetic rows", rows)


def with_holes(df: pd.DataFrame, rng: np.random.Generator) -> pd.DataFrame:
    return df.mask(rng.random(df.shape) < 0.2)


def errors(filled: pd.DataFrame, holed: pd.DataFrame, truth: pd.DataFrame) -> tuple[float, float]:
    """The RMSE of the filled numbers, in their columns' deviations, and the labels' accuracy."""
    hidden = holed.isna().to_numpy()
    labelled = np.array([is_label(truth[name]) for name in truth])
    numbers = truth.loc[:, ~labelled]
    gaps = ((filled.loc[:, ~labelled] - numbers) / numbers.std()).to_numpy(float)
    right = filled.loc[:, labelled].to_numpy(object) == truth.loc[:, labelled].to_numpy(object)
    squares = pd.Series(gaps[hidden[:, ~labelled]] ** 2)
    return squares.mean() ** 0.5, pd.Series(right[hidden[:, labelled]]).mean()


def impute(df: pd.DataFrame) -> pd.DataFrame:
    return ar.TableDensity(random_state=0).fit(df).impute(df)


def imputation(data: Data, count: int, names: Sequence[str]) -> None:
    rows = []
    for name in names:
        truth = read(data, name)[:count]
        holed = with_holes(truth, np.random.default_rng(0))
        ours = impute(holed)
        peer = miss_forest(holed)
        rmse, accuracy = zip(errors(ours, holed, truth), errors(peer, holed, truth), strict=True)
        rounded = peer.round(dict.fromkeys(truth.select_dtypes("integer"), 0))
        rows.append(
            {
                "Data": name,
                "Rows": f"{len(truth):,}",
                "RMSE: ours, missForest": listed(rmse),
                "missForest, rounded": listed(errors(rounded, holed, truth)[:1]),
                "Label accuracy: ours, missForest": listed(accuracy),
            }
        )
    show("Filling 20% holes", rows)


def impute_small(data: Data) -> None:
    imputation(data, 1000, (*LARGE, "wine", "penguins", "mushrooms", "parkinsons", "orders"))


def impute_large(data: Data) -> None:
    imputation(data, 10_000, ("magic", "adult"))


def coverage(data: Data) -> None:
    """Of 90% intervals for hidden cells, and of Rubin's 95% intervals for the columns' means."""
    rng = np.random.default_rng(0)
    population = read(data, "magic").select_dtypes("number")
    draws = 20
    cells, means = [], []
    for first in range(0, 2000, 500):
        truth = population[first : first + 500]
        holed = with_holes(truth, rng)
        table = ar.TableDensity(random_state=0).fit(holed)
        for name in holed:
            answer = table.query(name, holed[holed[name].isna()], quantiles=[0.05, 0.95])
            cells += truth[name][answer.index].between(answer["5%"], answer["95%"]).tolist()
        completed = table.sample(draws, holed).groupby(level="draw")
        estimates = completed.mean()
        variance = completed.var().mean() / len(truth) + (1 + 1 / draws) * estimates.var()
        means += ((estimates.mean() - population.mean()).abs() < 1.96 * variance**0.5).tolist()
    row = {"Cells, 90%": f"{np.mean(cells):.1%} of {len(cells):,}"}
    show("Coverage", [row | {"Means, 95%": f"{np.mean(means):.0%} of {len(means)}"}])


def anomalies(data: Data, names: Sequence[str] = ANOMALIES) -> None:
    aucs = {}
    for name in names:
        arrays = np.load(data.file(f"anomaly/{name}.npz"))
        x, odd = arrays["X"], arrays["y"] == 1
        train, normal = train_test_split(x[~odd], test_size=0.5, random_state=0)
        test = np.vstack([normal, x[odd]])
        scores = {
            "Ours": -ar.TableDensity(random_state=0).fit(train).score_samples(test),
            "Fifth neighbour": neighbour_distance(train, test),
            "IsolationForest": -IsolationForest(random_state=0).fit(train).score_samples(test),
        }
        is_odd = np.arange(len(test)) >= len(normal)
        aucs[name.split("_")[1]] = {key: roc_auc_score(is_odd, s) for key, s in scores.items()}
    frame = pd.DataFrame(aucs).T
    frame.loc["Mean"] = frame.mean()
    show("Anomaly AUC", frame.map("{:.3f}".format).reset_index(names="Data").to_dict("records"))


def times(data: Data) -> None:
    """The widest large table, and a small one beside missForest, whose trees take one core."""
    train, _ = split(read(data, "default"))
    table, fitting = timed(ar.TableDensity(random_state=0).fit, train)
    _, sampling = timed(table.sample, 100_000)
    row = {"Fitting 20,000 rows": f"{fitting:.0f} s", "Sampling 100,000": f"{sampling:.1f} s"}
    show("Times on default", [row])
    rows = []
    for name in ("magic", "orders"):
        holed = with_holes(read(data, name)[:1000], np.random.default_rng(0))
        seconds = [timed(method, holed)[1] for method in (impute, miss_forest)]
        rows.append(
            {"Data": name, "Ours": f"{seconds[0]:.1f} s", "missForest": f"{seconds[1]:.1f} s"}
        )
    show("Fitting and filling 1,000 rows", rows)


def listed(figures: Any) -> str:
    return ", ".join(f"{figure:.3f}" for figure in figures if not np.isnan(figure))


if __name__ == "__main__":
    main(__doc__, synthetic, impute_small, impute_large, coverage, anomalies, times)
