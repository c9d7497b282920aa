"""Orders that every training row keeps hold in samples and in filled holes."""

import functools

import numpy as np
import pandas as pd
import pytest

import pyro_ar as ar
from pyro_ar._tables.reading.layout import Layout

from .test_tables import quick


def prices(rows=400, columns=("low", "middle", "high")):
    rng = np.random.default_rng(0)
    steps = np.c_[rng.uniform(0, 100, rows), rng.exponential(2, (rows, len(columns) - 1))]
    return pd.DataFrame(steps.cumsum(1).round(1), columns=list(columns))


@functools.cache
def fitted(network):
    df = prices().mask(np.random.default_rng(0).random((400, 3)) < 0.15 * (not network))
    return quick(edges=[("low", "middle"), ("middle", "high")] if network else None).fit(df)


def in_order(rows):
    return (rows.diff(axis=1).iloc[:, 1:] >= 0).all(axis=1)


def orders_of(df):
    return [(df.columns[a], df.columns[b]) for a, b in Layout.infer(df, None).orders]


@pytest.mark.filterwarnings("ignore:the effective sample size")  # of the rows that are absurd
@pytest.mark.parametrize("network", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_samples_and_filled_holes_keep_them(network, tmp_path):
    ar.save(fitted(network), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    assert in_order(table.sample(2000)).all()
    nan = np.nan
    rows = [[50, nan, 50], [50, nan, 50.1], [nan, nan, 0.5], [500, nan, nan], [nan, 20, nan]]
    holed = pd.DataFrame(rows, columns=list(prices()))
    for filled in (table.impute(holed), table.sample(20, holed).droplevel("draw")):
        assert in_order(filled).all()
        assert (filled.eq(holed.loc[filled.index]) | holed.loc[filled.index].isna()).all(axis=None)


def test_given_cells_may_break_them():
    rows = fitted(False).sample(50, {"low": 60, "middle": 40})
    assert (rows.low == 60).all() and (rows.middle == 40).all() and (rows.high >= 40).all()


def test_an_intervention_does_not_move_its_causes():
    rows = fitted(True).sample(1000, do={"middle": 20})
    assert rows.low.mean() == pytest.approx(prices().low.mean(), abs=5)


@pytest.mark.slow
def test_a_long_chain_is_kept_though_hardly_any_draw_keeps_it():
    assert in_order(quick().fit(prices(200, range(25))).sample(100)).all()


def test_which_orders_are_found():
    df = prices()
    assert orders_of(df) == [("low", "middle"), ("middle", "high")]
    assert orders_of(df[:4]) == [] and orders_of(df.assign(high=df.high + 1000)) == [
        ("low", "middle")
    ]
    df.loc[7, "middle"] = df.low[7] - 0.1
    assert orders_of(df) == [("low", "high"), ("middle", "high")]
    assert orders_of(pd.DataFrame(np.random.default_rng(0).normal(size=(10, 100)))) == []


def test_times_of_different_kinds_are_compared_as_moments():
    hours = prices(columns=("a", "b")) * 100
    moments = hours.round().map(
        lambda own: pd.Timestamp("2024", tz="UTC") + pd.Timedelta(hours=own)
    )
    df = pd.DataFrame(
        {"day": moments.a.dt.tz_convert("Asia/Tokyo").dt.normalize(), "at": moments.b, "n": hours.a}
    )
    assert orders_of(df) == [("day", "at")]
    table = quick().fit(df)
    rows = pd.concat([table.sample(500), table.impute(df.assign(day=pd.NaT, n=df.n + 300))])
    assert (rows.day <= rows["at"]).all()


def test_the_report_shows_them():
    assert "low ≤ middle, middle ≤ high." in str(fitted(False).report(prices(50)))
