"""Whether a table's synthetic rows keep the hours and weekdays of real times."""

import numpy as np
import pandas as pd
from common import Data, main, show
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score, train_test_split

import pyro_ar as ar

# The other columns of the flights spell out the time again, or are sums of these.
FLIGHTS = ["time_hour", "carrier", "origin", "dest", "distance", "air_time", "dep_delay"]


def features(rows: pd.DataFrame, time: str) -> pd.DataFrame:
    """Numbers for a detector, with the time's weekday and hour among them."""
    moments = pd.to_datetime(rows[time])
    labels = rows.drop(columns=time).select_dtypes(exclude="number")
    codes = {name: pd.factorize(labels[name], sort=True)[0] for name in labels}
    parts = {"weekday": moments.dt.day_of_week, "hour": moments.dt.hour}
    return rows.assign(**codes, **parts, **{time: moments.rank(method="dense")}).astype(float)


def detector_auc(real: pd.DataFrame, drawn: pd.DataFrame, time: str, used: slice) -> float:
    x = features(pd.concat([real, drawn], ignore_index=True), time).iloc[:, used]
    is_real = np.arange(len(x)) < len(real)
    trees = HistGradientBoostingClassifier(random_state=0)
    return cross_val_score(trees, x, is_real, cv=3, scoring="roc_auc").mean()


def detector(data: Data) -> None:
    tables = {
        "flights": (pd.read_csv(data.file("raw/flights.csv"))[FLIGHTS], "time_hour"),
        "seattle-weather": (pd.read_csv(data.file("raw/seattle-weather.csv")), "date"),
    }
    rows = []
    for name, (df, time) in tables.items():
        train, held_out = train_test_split(df, random_state=0)
        table = ar.TableDensity(random_state=0).fit(train)
        draws = [table.sample(len(held_out), holes=True, random_state=seed) for seed in range(3)]
        row = {"Table": name}
        for title, used in {
            "All features": slice(None),
            "Weekday and hour": slice(-2, None),
        }.items():
            row[title] = (
                f"{np.mean([detector_auc(held_out, own, time, used) for own in draws]):.3f}"
            )
        rows.append(row)
    show("The detector's AUC", rows)


if __name__ == "__main__":
    main(__doc__, detector)
