"""TableDensity's synthetic rows, imputations and anomaly scores, beside the usual tools."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from common import Data, main, show
from sklearn.ensemble import HistGradientBoostingClassifier, IsolationForest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score, train_test_split
from table_peers import (
    coded,
    is_label,
    label_probabilities,
    mice_forest,
    miss_forest,
    neighbour_distance,
    number_quantiles,
    regressors,
    sequential_cart,
    svd_impute,
)

import pyro_ar as ar

LARGE = ("adult", "default", "shoppers", "magic")  # the last column of each is its class
SMALL = (*LARGE, "wine", "penguins", "mushrooms", "parkinsons", "orders")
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


def synthetic(data: Data, names: Sequence[str] = LARGE, count: int = 20_000) -> None:
    rows = []
    for name in names:
        train, test = split(read(data, name))
        train = train[:count]
        table = ar.TableDensity(random_state=0).fit(train)
        ours = table.sample(max(len(train), len(test)))
        cart = sequential_cart(train, len(ours), np.random.default_rng(0))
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
    show(f"Synthetic rows from at most {count:,}", rows)


def synthetic_small(data: Data, names: Sequence[str] = LARGE) -> None:
    synthetic(data, names, 1000)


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


def impute(df: pd.DataFrame) -> tuple[ar.TableDensity, pd.DataFrame]:
    table = ar.TableDensity(random_state=0).fit(df)
    return table, table.impute(df)


def with_means(table: ar.TableDensity, filled: pd.DataFrame, holed: pd.DataFrame) -> pd.DataFrame:
    """The filled frame, with the unrounded conditional mean in each hole of a number."""
    filled = filled.copy()
    for name in holed.select_dtypes("number"):
        answer = table.query(name, holed[holed[name].isna()], quantiles=[])
        means = answer["mean"] if "mean" in answer else answer @ answer.columns.to_numpy(float)
        filled[name] = holed[name].fillna(means)
    return filled


def impute_small(data: Data, names: Sequence[str] = SMALL) -> None:
    rows = []
    for name in names:
        truth = read(data, name)[:1000]
        holed = with_holes(truth, np.random.default_rng(0))
        table, filled = impute(holed)
        found = with_means(table, filled, holed), miss_forest(holed), mice_forest(holed)
        rmse, accuracy = zip(*(errors(df, holed, truth) for df in found), strict=True)
        rows.append(
            {
                "Data": name,
                "RMSE: ours, missForest, miceforest": listed(rmse),
                "RMSE of `impute`": listed(errors(filled, holed, truth)[:1]),
                "Label accuracy, likewise": listed(accuracy),
            }
        )
    show("Filling 20% holes", rows)


def wide(data: Data) -> None:
    """300 rows of 200 columns, which five factors and some noise make."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 200)) + 0.5 * rng.normal(size=(300, 200))
    truth = pd.DataFrame(x)
    holed = with_holes(truth, rng)
    table = ar.TableDensity(random_state=0).fit(holed)
    filled = table.impute(holed), pd.DataFrame(svd_impute(holed.to_numpy(), rank=5))
    rmse = listed(errors(df, holed, truth)[0] for df in filled)
    show("A wide table", [{"RMSE: ours, SVD of the true rank": rmse}])


def column_scores(train: pd.DataFrame, test: pd.DataFrame) -> dict[str, str]:
    """Each column from the others: the labels' log-loss, and the numbers' CRPS in deviations."""
    table = ar.TableDensity(random_state=0).fit(train)
    levels = np.arange(0.05, 1, 0.1).round(2)
    log_losses, crps, covered = [], [], []
    for name in train.columns[train.nunique() > 1]:
        x, new = regressors(train, test, name)
        answer = table.query(name, test, quantiles=levels)
        if "mean" in answer:
            ours = answer.iloc[:, 2:].to_numpy()
            found = np.stack([ours, *number_quantiles(x, train[name].to_numpy(), new, levels)])
            gaps = test[name].to_numpy()[:, None] - found
            pinball = np.maximum(levels * gaps, (levels - 1) * gaps)
            crps.append(2 * pinball.mean((1, 2)) / train[name].std())
            if train[name].value_counts(normalize=True).max() < 0.05:  # or ties would cover too
                covered.append(test[name].between(ours[:, 0], ours[:, -1]).mean())
        else:
            found = [answer, *label_probabilities(x, train[name], new)]
            own = [p.to_numpy()[range(len(test)), p.columns.get_indexer(test[name])] for p in found]
            log_losses.append(-np.log(own).mean(-1))
    return {
        "Log-loss: ours, forest, logistic": listed(np.mean(log_losses, 0)) if log_losses else "",
        "CRPS: ours, forest, linear": listed(np.mean(crps, 0)),
        "90% intervals cover": f"{np.mean(covered):.1%}" if covered else "",
    }


def predict(data: Data, names: Sequence[str] = ("adult", "shoppers", "magic", "wine")) -> None:
    rows = []
    for name, count in ((name, count) for count in (300, 1000) for name in names):
        df = read(data, name)
        train, test = df[:count], df[-500:]
        labels = [c for c in df if is_label(df[c]) or set(train[c]) <= {0, 1}]
        seen = np.all([test.index >= 0, *(test[c].isin(train[c]) for c in labels)], 0)
        rows.append({"Data": name, "Rows": f"{count:,}"} | column_scores(train, test[seen]))
    show("Predicting each column from the others", rows)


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


def listed(figures: Any) -> str:
    return ", ".join(f"{figure:.3f}" for figure in figures if not np.isnan(figure))


if __name__ == "__main__":
    main(__doc__, synthetic, synthetic_small, impute_small, wide, predict, anomalies)
