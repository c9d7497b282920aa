"""Which unknown column would tell most about another."""

import functools

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_series_equal
from scipy.special import entr

import pyro_ar as ar


@functools.cache
def clinic(network):
    """A level, read by a good and a poor test; the day of the visit and the ward say nothing."""
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"level": rng.normal(size=400)})
    df["good"] = df.level + 0.4 * rng.normal(size=400)
    df["poor"] = (df.level + rng.normal(size=400)).round(1)
    df["ward"] = rng.choice(["east", "west", "south"], 400)
    df["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(300, size=400), "D")
    edges = [("level", "good"), ("level", "poor")] if network else None
    return ar.TableDensity(edges=edges, epochs=10, random_state=0).fit(df)


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.slow
def test_columns_are_ranked_by_their_information(network):
    """The model's pairs are nearly normal, so their correlation gives it roughly."""
    table = clinic(network)
    for given in [None, {"good": 0.5, "ward": ["east", "west"]}]:
        found = table.information("level", given)
        tests = ["poor"] if given else ["good", "poor"]
        assert found.name == "level" and list(found.index[:-2]) == tests
        correlations = table.sample(5000, given)[["level", *tests]].corr().level[tests]
        if_normal = -np.log(1 - correlations**2) / 2
        np.testing.assert_allclose(found[tests], if_normal, rtol=0.15, atol=0.04)
        assert (found[["ward", "day"]] < 0.03).all()


def test_a_frame_gets_each_rows_own_answer():
    table = clinic(True)
    df = pd.DataFrame({"level": 1.0, "good": [0.5, None]}, index=["a", "b"])
    df = df.assign(ward="east", day=pd.Timestamp("2020-03-01"))
    found = table.information("level", df)
    assert found.isna().to_numpy().tolist() == [[1, 0, 1, 1], [0, 0, 1, 1]]
    alone = table.information("level", df.loc["b"].drop("level"))
    assert_series_equal(found.loc["b", alone.index], alone, check_names=False)
    assert table.information("level", df[:0]).shape == (0, 4)


def test_nothing_left_to_learn_or_to_measure():
    table = clinic(True)
    with pytest.raises(ValueError, match="nothing is left to learn"):
        table.information("level", {"level": 1.0})
    with pytest.raises(ValueError, match="lvel"):
        table.information("lvel")
    assert table.information("level", table.sample().iloc[0].drop("level")).empty


@pytest.mark.slow
def test_hundreds_of_labels_tell_all_that_they_decide():
    city = np.arange(3000) % 300
    df = pd.DataFrame({"city": city, "region": np.random.default_rng(0).permutation(300)[city] % 4})
    table = ar.TableDensity(edges=[("city", "region")], random_state=0).fit(df.map("k{}".format))
    given_city = table.query("region", df[:300][["city"]].map("k{}".format))
    truth = entr(given_city.mean()).sum() - entr(given_city).sum(axis=1).mean()
    assert truth > 1 and table.information("region")["city"] == pytest.approx(truth, abs=0.04)
