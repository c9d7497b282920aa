"""TableDensity beside IterativeImputer and IsolationForest, with 15% of all cells hidden."""

from typing import Any

import numpy as np
import pandas as pd
from common import Data, main, show, timed
from sklearn.ensemble import ExtraTreesRegressor, IsolationForest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.linear_model import BayesianRidge
from sklearn.metrics import roc_auc_score

import pyro_ar as ar


def read_adult(data: Data) -> pd.DataFrame:
    return pd.read_csv(
        data.file("tables/adult-train.csv"), header=None, na_values="?", skipinitialspace=True
    )


class Peer:
    """IterativeImputer on standardised numbers and one-hot labels."""

    def __init__(self, train: pd.DataFrame, estimator: Any) -> None:
        self.mean, self.std = train.mean(numeric_only=True), train.std(numeric_only=True)
        self.labels = {name: train[name].cat.categories for name in train if name not in self.mean}
        self.imputer = IterativeImputer(estimator, max_iter=5, tol=0.01, random_state=0).fit(
            self.encode(train)
        )

    def encode(self, df: pd.DataFrame) -> np.ndarray:
        one_hot = [
            pd.get_dummies(df[name], dtype=float).mask(df[name].isna(), axis=0)
            for name in self.labels
        ]
        return np.hstack([(df[self.mean.index] - self.mean) / self.std, *one_hot])

    def impute(self, df: pd.DataFrame) -> pd.DataFrame:
        edges = np.cumsum([len(self.mean), *map(len, self.labels.values())])
        numbers, *scores, _ = np.split(self.imputer.transform(self.encode(df)), edges, axis=1)
        result = pd.DataFrame(numbers, df.index, self.mean.index) * self.std + self.mean
        for (name, labels), own in zip(self.labels.items(), scores, strict=True):
            result[name] = labels[own.argmax(1)]
        return result


def compare(name: str, df: pd.DataFrame) -> None:
    rng, numeric = np.random.default_rng(0), df.select_dtypes("number").columns
    df = df.astype({c: "category" for c in df if c not in numeric}).sample(frac=1, random_state=0)

    def hide(df: pd.DataFrame) -> pd.DataFrame:
        return df.mask(rng.random(df.shape) < 0.15)

    held = min(len(df) // 4, 1000)
    train, test = hide(df[held:][:10_000]), df[:held]
    test = pd.concat(
        [test] * (1000 // held), ignore_index=True
    )  # a small set is hidden several ways
    swapped = test.copy()
    for row in range(len(test)):
        for column in rng.choice(df.shape[1], 2, replace=False):
            swapped.iloc[row, column] = test.iloc[rng.integers(len(test)), column]
    holed = hide(test)
    both, hidden = pd.concat([holed, hide(swapped)]), holed.isna() & test.notna()

    def measure(model: str, filled: pd.DataFrame, normality: np.ndarray) -> dict[str, str]:
        right = [
            (filled[c].astype(object) == test[c].astype(object))[hidden[c]]
            for c in df
            if c not in numeric
        ]
        errors = ((filled[numeric] - test[numeric]) / train[numeric].std()).to_numpy(float)[
            hidden[numeric].to_numpy(bool)
        ]
        return {
            "Model": model,
            "Label accuracy": f"{pd.concat(right).mean():.3f}",
            "Numeric RMSE": f"{np.sqrt(np.mean(errors**2)):.3f}" if len(errors) else "",
            "Anomaly AUC": f"{roc_auc_score(np.arange(len(both)) < len(test), normality):.3f}",
        }

    table = ar.TableDensity(random_state=0).fit(train)
    rows = [measure("TableDensity", table.impute(holed), table.score_samples(both))]
    peers = {
        "ridge": BayesianRidge(),
        "trees": ExtraTreesRegressor(20, min_samples_leaf=3, max_features=0.2, random_state=0),
    }
    for kind, estimator in peers.items():
        peer = Peer(train, estimator)
        forest = IsolationForest(n_estimators=300, random_state=0).fit(
            peer.imputer.transform(peer.encode(train))
        )
        normality = forest.score_samples(peer.imputer.transform(peer.encode(both)))
        rows.append(
            measure(f"IterativeImputer ({kind}), IsolationForest", peer.impute(holed), normality)
        )
    show(name, rows)


def penguins(data: Data) -> None:
    compare("penguins", pd.read_csv(data.file("tables/penguins.csv")))


def mushrooms(data: Data) -> None:
    compare(
        "mushrooms",
        pd.read_csv(data.file("tables/agaricus-lepiota.data"), header=None, na_values="?"),
    )


def adult(data: Data) -> None:
    compare("adult", read_adult(data))


def adult_time(data: Data) -> None:
    df = read_adult(data)
    print(
        f"\nFitting adult's {len(df):,} rows took "
        f"{timed(ar.TableDensity(random_state=0).fit, df)[1]:.0f} s"
    )


if __name__ == "__main__":
    main(__doc__, penguins, mushrooms, adult, adult_time)
