"""The usual tools for tables, written from their papers over scikit-learn's trees."""

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor


def is_label(series: pd.Series) -> bool:
    return series.dtype.kind not in "if"


def coded(df: pd.DataFrame) -> np.ndarray:
    """The frame as floats, with a code for each label and NaN for each hole."""
    codes = {name: pd.factorize(df[name], sort=True)[0] for name in df if is_label(df[name])}
    return df.assign(**codes).mask(df.isna()).to_numpy(float, copy=True)


def sequential_cart(train: pd.DataFrame, count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Each cell is that of a training row in the same leaf of a tree (Reiter 2005)."""
    x = coded(train)
    donors = np.empty((count, x.shape[1]), int)
    donors[:, 0] = rng.integers(len(x), size=count)
    for k in range(1, x.shape[1]):
        kind = DecisionTreeClassifier if is_label(train.iloc[:, k]) else DecisionTreeRegressor
        tree = kind(min_samples_leaf=5, random_state=0).fit(x[:, :k], x[:, k])
        leaves = tree.apply(x[:, :k])
        by_leaf = leaves.argsort()
        wanted = tree.apply(np.take_along_axis(x[:, :k], donors[:, :k], 0))
        first = np.searchsorted(leaves[by_leaf], wanted)
        donors[:, k] = by_leaf[rng.integers(first, first + np.bincount(leaves)[wanted])]
    return pd.DataFrame({name: train[name].array[donors[:, k]] for k, name in enumerate(train)})


def miss_forest(df: pd.DataFrame) -> pd.DataFrame:
    """missForest (Stekhoven and Bühlmann 2012): 100 trees, until the changes grow again."""
    x = coded(df)
    missing = np.isnan(x)
    labelled = np.array([is_label(df[name]) for name in df])
    frame = pd.DataFrame(x)
    x = np.where(missing, np.where(labelled, frame.mode().iloc[0], frame.mean()), x)
    changes = np.full(2, np.inf)
    for _ in range(10):
        before = x.copy()
        for k in np.argsort(missing.sum(0), kind="stable"):
            if (holes := missing[:, k]).any():
                kind = RandomForestClassifier if labelled[k] else RandomForestRegressor
                split = 2 if labelled[k] else 6
                forest = kind(max_features="sqrt", min_samples_split=split, random_state=0)
                others = np.delete(x, k, 1)
                x[holes, k] = forest.fit(others[~holes], x[~holes, k]).predict(others[holes])
        moved = np.array(
            [((x - before)[:, ~labelled] ** 2).sum(), (x != before)[:, labelled].sum()]
        )
        if not (moved < changes).any():
            x = before
            break
        changes = moved
    filled = pd.DataFrame(x, df.index, df.columns)
    for name in df.columns[labelled]:
        filled[name] = pd.factorize(df[name], sort=True)[1][filled[name].astype(int)]
    return filled


def neighbour_distance(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """From each test row to its fifth nearest training row, in standardised columns."""
    scaler = StandardScaler().fit(train)
    search = NearestNeighbors(n_neighbors=5).fit(scaler.transform(train))
    return search.kneighbors(scaler.transform(test))[0][:, -1]
