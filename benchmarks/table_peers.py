"""The usual tools for tables, mostly written from their papers over scikit-learn's trees."""

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import BayesianRidge, LogisticRegression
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


def mice_forest(df: pd.DataFrame) -> pd.DataFrame:
    """Five rounds of miceforest, with its predictions in the holes: its draws have more error."""
    import miceforest  # which nothing else here needs

    varied = df.loc[:, df.nunique() > 1]  # it refuses a label with one value
    labels = {name: "category" for name in varied if is_label(varied[name])}
    plain = varied.astype(labels).set_axis([f"c{k}" for k in range(varied.shape[1])], axis=1)
    kernel = miceforest.ImputationKernel(plain, mean_match_candidates=0, random_state=0)
    kernel.mice(5)
    filled = kernel.complete_data().set_axis(varied.columns, axis=1)
    return df.ffill().bfill().assign(**filled)


def svd_impute(x: np.ndarray, rank: int) -> np.ndarray:
    """Fill the holes from a truncated SVD, again and again (Troyanskaya et al. 2001)."""
    missing = np.isnan(x)
    filled = np.where(missing, np.nanmean(x, 0), x)
    for _ in range(50):
        mean = filled.mean(0)
        left, values, right = np.linalg.svd(filled - mean, full_matrices=False)
        filled = np.where(missing, mean + (left[:, :rank] * values[:rank]) @ right[:rank], x)
    return filled


def regressors(train: pd.DataFrame, test: pd.DataFrame, target: str) -> list[np.ndarray]:
    """The other columns of both frames, with one-hot labels and standardised numbers."""
    both = pd.concat([train, test]).drop(columns=target)
    numbers = both.select_dtypes("number").columns
    scaler = StandardScaler()
    if len(numbers):
        both[numbers] = scaler.fit(train[numbers]).transform(both[numbers])
    return np.split(pd.get_dummies(both).to_numpy(float), [len(train)])


def label_probabilities(x: np.ndarray, y: pd.Series, new: np.ndarray) -> list[pd.DataFrame]:
    """A random forest's and logistic regression's. The forest's are smoothed, so none is 0."""
    forest = RandomForestClassifier(min_samples_leaf=2, random_state=0).fit(x, y)
    shares = y.value_counts(normalize=True)[forest.classes_].to_numpy()
    smoothed = 0.98 * forest.predict_proba(new) + 0.02 * shares
    logistic = LogisticRegression(max_iter=1000).fit(x, y).predict_proba(new)
    return [pd.DataFrame(probs, columns=forest.classes_) for probs in (smoothed, logistic)]


def number_quantiles(
    x: np.ndarray, y: np.ndarray, new: np.ndarray, levels: np.ndarray
) -> list[np.ndarray]:
    """Those (N, Q) of a quantile regression forest (Meinshausen 2006) and of linear regression."""
    forest = RandomForestRegressor(min_samples_leaf=5, max_features=0.5, random_state=0).fit(x, y)
    order = y.argsort()
    same_leaf = forest.apply(new)[:, None] == forest.apply(x)[order]
    weights = (same_leaf / same_leaf.sum(1, keepdims=True)).mean(-1)
    places = (weights.cumsum(-1)[..., None] < levels).sum(1)
    mean, deviation = BayesianRidge().fit(x, y).predict(new, return_std=True)
    return [y[order][places], stats.norm.ppf(levels, mean[:, None], deviation[:, None])]


def neighbour_distance(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """From each test row to its fifth nearest training row, in standardised columns."""
    scaler = StandardScaler().fit(train)
    search = NearestNeighbors(n_neighbors=5).fit(scaler.transform(train))
    return search.kneighbors(scaler.transform(test))[0][:, -1]
