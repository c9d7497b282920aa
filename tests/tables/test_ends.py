"""A column's ends are open unless its cells show a bound."""

import functools

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from torch.distributions import constraints

import pyro_ar as ar

from .test_tables import quick

inf = np.inf


@functools.cache
def line(edges=None):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 500)
    df = pd.DataFrame({"x": x, "y": 2 * x - 5 + 0.2 * rng.normal(size=500)})
    return df, ar.TableDensity(edges=edges, epochs=20, random_state=0).fit(df)


@functools.cache
def kinds():
    rng = np.random.default_rng(0)
    z = rng.normal(size=400)
    cells = {
        "signed": z,
        "positive": np.exp(z + rng.normal(size=400)),
        "negative": -rng.gamma(9, size=400).round(2),
        "with_zero": np.append(0, rng.poisson(20, 399)),
        "from_three": 2 + rng.geometric(0.2, 400),
        "marks": rng.normal(75, 14, 400).clip(max=100).round(),
        "few": rng.integers(-3, 4, 400),
        "dusty": rng.integers(3, 30, 400) * 0.1,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta((30 * z).round(), "D"),
        "wait": pd.to_timedelta(rng.gamma(9, size=400).round(), "min"),
    }
    df = pd.DataFrame(cells)
    return df, quick().fit(df)


@pytest.mark.parametrize("edges", [None, (("x", "y"),)])
def test_a_line_goes_on_beyond_the_range(edges):
    _, table = line(edges)
    assert table.query("y", {"x": 12})["mean"] == pytest.approx(19, abs=0.7)
    assert table.probability({"y": pd.Interval(16, inf)}, {"x": 12}) > 0.9
    assert table.sample(200, {"x": 12}).y.median() == pytest.approx(19, abs=0.7)
    rows = pd.DataFrame({"x": 12.0, "y": [np.nan, 19, 15, 30, 1e3, 1e9, 1e300]})
    assert table.impute(rows).y[0] == pytest.approx(19, abs=0.7)
    scores = table.score_samples(rows[1:])
    assert np.isfinite(scores).all() and (np.diff(scores) < 0).all()


def test_an_intervention_goes_beyond_the_range():
    _, table = line((("x", "y"),))
    assert table.query("y", do={"x": 15})["mean"] == pytest.approx(25, abs=1.5)
    found = table.counterfactual(pd.DataFrame({"x": [5.0], "y": [5.0]}), {"x": 15})
    assert found.y.item() == pytest.approx(25, abs=1.5)


def test_the_support_and_the_sites_are_open():
    _, table = line()
    assert table.module_().support.check(torch.tensor([[50, -50], [-1, 0.0]])).tolist() == [1, 0]
    with pyro.poutine.trace() as traced, pyro.plate("rows", 200):
        y = table.sample_sites({"x": torch.tensor(12.0)})["y"]
    assert y.median().item() == pytest.approx(19, abs=0.7)
    assert traced.trace.nodes["y"]["fn"].support.plain is constraints.real


@pytest.mark.parametrize(
    "name, ends",
    [
        ("signed", [-inf, inf]),
        ("positive", [0, inf]),
        ("negative", [-inf, -0.01]),
        ("with_zero", [0, inf]),
        ("from_three", [3, inf]),
        ("marks", [1, 100]),
        ("few", [-3, 3]),
    ],
)
def test_only_a_heap_a_sign_or_few_values_make_a_bound(name, ends):
    assert kinds()[1].query(name, quantiles=[0, 1])[2:].tolist() == ends


@pytest.mark.parametrize("cells", [[inf], [-inf, np.nan], [inf, -inf]])
def test_a_column_of_infinities_is_refused(cells):
    with pytest.raises(ValueError, match=r"'ratio' holds -?inf, expected a finite number"):
        quick().fit(pd.DataFrame({"x": range(40), "ratio": np.resize(cells, 40)}))


def test_given_nanoseconds_come_back_exactly():
    rng = np.random.default_rng(0)
    times = pd.to_datetime(1_400_000_000 * 10**9 + rng.integers(0, 3650 * 86400 * 10**9, 100))
    df = pd.DataFrame({"time": times, "x": rng.normal(size=100)})
    drawn = quick().fit(df).sample(1, given=df.assign(x=np.nan))
    assert drawn.time.droplevel(0).equals(df.time)


def test_times_go_on_as_far_as_pandas_can_hold_them():
    df, table = kinds()
    first, last = table.query("day", quantiles=[0, 1])[2:]
    assert pd.Timestamp.min < first < pd.Timestamp("1800") < pd.Timestamp("2200") < last
    assert table.query("day", {"signed": 5})["50%"] > df.day.max()
    assert table.query("wait", quantiles=[0])["0%"] == pd.Timedelta("1min")


def test_synthetic_rows_stay_in_the_observed_range_to_the_last_bit():
    df, table = kinds()
    rows = table.sample(4000)
    assert df.dusty.min() > 0.3
    assert (rows.min() >= df.min()).all() and (rows.max() <= df.max()).all()
    assert not rows.signed.isin(df.signed).any()  # as an end would be, if draws were clipped
