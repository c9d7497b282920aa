"""A start and its end stay as close as they were, and both keep their calendars."""

import functools

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.reading.layout import Layout

from .test_calendars import office, times, weekdays
from .test_tables import quick

HOUR = pd.Timedelta("1h")
NEVER = pd.Timestamp("9999-12-31")
NOON = pd.Timestamp("2019-02-05 12:00")


def jobs():
    """They start in office hours, and take 9 to 11 hours."""
    start = times(lambda t: office(t) & t.between("2019-01-21", "2019-02-23"))
    minutes = np.random.default_rng(0).normal(600, 20, 600).round()
    return pd.DataFrame({"start": start, "end": start + pd.to_timedelta(minutes, "min")})


def hours(rows):
    return (rows.end - rows.start) / HOUR


@functools.cache
def fitted(network):
    df = jobs()
    df = df.mask(np.random.default_rng(0).random(df.shape) < 0.05)
    graph = {"edges": [("start", "end")], "conditionals": {"end": "linear"}} if network else {}
    return quick(epochs=8, **graph).fit(df.dropna() if network else df)


@pytest.fixture(
    params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["orderless", "network"]
)
def table(request):
    return fitted(request.param)


def test_samples_keep_the_duration_and_the_calendar(table, tmp_path):
    ar.save(table, tmp_path / "table")
    rows = ar.load(tmp_path / "table").sample(1000)
    assert office(rows.start).all() and rows.start.nunique() > 700
    assert hours(rows).between(8, 12).mean() > 0.95


def test_encoding_is_exact_with_holes_too(table):
    df = jobs().mask(np.arange(1200).reshape(-1, 2) % 7 < 2)
    assert_frame_equal(table.decode(table.encode(df)), df, check_exact=True)


@pytest.mark.parametrize("name, time", [("start", NOON), ("end", NOON + 10 * HOUR)])
def test_either_time_gives_the_other(table, name, time):
    other, sign = ("end", 1) if name == "start" else ("start", -1)
    expected = time + sign * 10 * HOUR
    rows = table.sample(300, {name: time})
    assert (rows[name] == time).all() and hours(rows).between(8, 12).mean() > 0.95
    given = pd.DataFrame({name: [time, pd.NaT], other: pd.NaT})
    assert abs(table.impute(given)[other][0] - expected) < HOUR / 2
    answer = table.query(other, given)
    assert abs(answer["50%"][0] - expected) < HOUR / 2 and answer["std"][1] > 150 * HOUR
    near = pd.Interval(expected - 2 * HOUR, expected + 2 * HOUR)
    assert table.probability({other: near}, {name: time}) > 0.95


def test_ranges_move_with_the_other_time():
    table = fitted(False)
    late = pd.Interval(NOON + 10 * HOUR, NOON + 10.5 * HOUR)
    rows = table.sample(200, {"start": NOON, "end": late})
    assert rows.end.between(late.left, late.right, "right").all() and rows.end.nunique() > 20
    rows = table.sample(200, {"end": late})
    assert rows.end.between(late.left, late.right).all() and hours(rows).between(8, 12).mean() > 0.9
    answer = table.query("end", {"start": pd.Interval(NOON, NOON + HOUR)})
    assert abs(answer["50%"] - NOON - 10.5 * HOUR) < HOUR / 2


def test_a_long_job_is_flagged_next_month_too(table):
    df = pd.DataFrame({"start": NOON + pd.to_timedelta([0, 10, 0, 10], "W")})
    scores = table.score_samples(df.assign(end=df.start + np.array([10, 10, 14, 14]) * HOUR))
    assert abs(scores[0] - scores[1]) < 1.5 and scores[2:].max() < scores[:2].min() - 3


def test_a_counterfactual_start_takes_its_end_along():
    df = jobs()[:20]
    moved = fitted(True).counterfactual(df, {"start": NOON}).reset_index(drop=True)
    assert (moved.start == NOON).all() and (hours(moved) - hours(df)).abs().median() < 0.5


@pytest.mark.slow
def test_an_end_keeps_its_own_calendar_and_its_marker():
    rng = np.random.default_rng(0)
    start = times(lambda t: t < "2019-07-01", "D").dt.as_unit("s")
    end = (start + pd.to_timedelta(rng.integers(0, 3, 600), "D")).dt.as_unit("s")
    end = end.where(weekdays(end), end + pd.Timedelta("2D")).mask(rng.random(600) < 0.2, NEVER)
    df = pd.DataFrame({"start": start, "end": end})
    table = ar.TableDensity(random_state=0).fit(df)
    assert_frame_equal(table.decode(table.encode(df)), df, check_exact=True)
    rows = table.sample(2000)
    assert (rows.end == NEVER).mean() == pytest.approx((end == NEVER).mean(), abs=0.04)
    assert weekdays(rows.end).all() and (rows.start <= rows.end).all()


def test_only_times_that_their_calendars_would_loosen_are_tied():
    start, nights = times(weekdays, "D"), np.arange(600) % 60
    df = pd.DataFrame({"start": start, "other": start[::-1].to_numpy(), "nights": nights})
    df["next"] = start + pd.offsets.BusinessDay()
    assert Layout.infer(df, None).tied_positions == []
    df["next"] = start + pd.to_timedelta(nights, "D")
    assert Layout.infer(df, None).tied_positions == [[0, 3]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "plain", "business days"])
def test_close_times_move_together_after_training(kind):
    def stays(first, last):
        start = times(lambda t: t.between(first, last) & (weekdays(t) | (kind == "plain")), "D")
        nights = np.random.default_rng(0).integers(2, 7, 600)
        if kind == "business days":
            end = np.busday_offset(start.to_numpy("datetime64[D]"), nights)
            return pd.DataFrame({"start": start, "end": end.astype(start.dtype)})
        return pd.DataFrame({"start": start, "end": start + pd.to_timedelta(nights // 3 + 1, "D")})

    df, later = stays("2019-01-01", "2020-06-30"), stays("2020-07-01", "2020-07-31")[:200]
    table = quick(epochs=15).fit(df)
    assert bool(table._layout.tied_positions) == (kind == "tied")
    threshold = np.quantile(table.score_samples(df), 0.01)
    assert (table.score_samples(later) < threshold).mean() < 0.05
    assert (table.score_samples(later.assign(end=later.end + 24 * 28 * HOUR)) < threshold).all()
    given = later[["start"]]
    ends = [table.impute(given.assign(end=pd.NaT)).end, table.query("end", given)["50%"]]
    for end in [*ends, table.sample(1, given).end.droplevel("draw")]:
        error = hours(given.assign(end=end)).mean() - hours(later).mean()
        assert abs(error) < 24 * 7 / 5  # a business day
    start = later.start.max()
    fortnight = {"end": pd.Interval(start, start + 24 * 14 * HOUR)}
    assert table.probability(fortnight, {"start": start}) > 0.95
    assert hours(table.sample(20, {"start": start} | fortnight)).between(1, 24 * 14).all()
