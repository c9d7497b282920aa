"""Synthetic times keep the calendar that the data shows, and get none that it does not."""

import functools

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.reading.layout import Layout
from pyro_ar._tables.times.calendars import DAY, Calendar

from .test_tables import quick


@functools.cache
def candidates(frequency):
    return pd.Series(pd.date_range("2019-01-01", "2023-12-31", freq=frequency))


def times(rule, frequency="5min", rows=600):
    own = candidates(frequency)
    return own[rule(own)].sample(rows, replace=True, random_state=0, ignore_index=True)


def weekdays(t):
    return t.dt.day_of_week < 5


def office(t):
    return weekdays(t) & t.dt.hour.between(9, 16)


def shop(t):
    hours = t.dt.hour + t.dt.minute / 60
    morning = hours.between(8.5, 12, "left") & (t.dt.day_of_week < 6)
    return morning | (hours.between(14, 18, "left") & weekdays(t))


def summer(t):
    return t.dt.month.between(6, 8)


def unchanged(series):
    return series


CALENDARS = {  # a rule, the frequency, and how the column is held
    "office": (office, "5min", unchanged),
    "shop": (shop, "5min", unchanged),
    "nights": (lambda t: (t.dt.hour >= 22) | (t.dt.hour < 6), "h", unchanged),
    "weekends": (lambda t: ~weekdays(t), "D", lambda t: t.dt.date),
    "summers": (summer, "D", unchanged),
    "two summers": (lambda t: summer(t) & (t.dt.year < 2021), "D", unchanged),
    "winter Saturdays": (lambda t: t.dt.month.isin([12, 1, 2]), "W-SAT", unchanged),
    "paydays": (lambda t: (t.dt.day == 15) | t.dt.is_month_end, "D", unchanged),
    "zone": (office, "5min", lambda t: t.dt.tz_localize("America/New_York")),
    "text": (office, "5min", lambda t: t.dt.strftime("%Y-%m-%d %H:%M")),
    "microseconds": (office, "5min", lambda t: t + pd.to_timedelta(t.index * 7919, "us")),
    "periods": (weekdays, "D", lambda t: t.dt.to_period("D")),
}


def as_timestamps(series):
    is_period = isinstance(series.dtype, pd.PeriodDtype)
    return series.dt.to_timestamp() if is_period else pd.to_datetime(series)


@pytest.mark.parametrize("kind", CALENDARS)
def test_samples_keep_the_calendar(kind, tmp_path):
    rule, frequency, hold = CALENDARS[kind]
    df = hold(times(rule, frequency)).to_frame("at")
    ar.save(quick().fit(df), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    assert_frame_equal(table.decode(table.encode(df)), df, check_exact=True)
    drawn, real = as_timestamps(table.sample(1000)["at"]), as_timestamps(df["at"])
    assert rule(drawn).mean() > 0.98
    for part in ("hour", "day_of_week", "month"):
        assert set(getattr(drawn.dt, part)) == set(getattr(real.dt, part))


def test_months_keep_their_season():
    months = pd.Series(pd.date_range("1990", "2020", freq="ME"))
    df = months[summer(months)].to_frame("at")
    assert summer(quick().fit(df).sample(300)["at"]).all()


@pytest.mark.parametrize("rows", [5, 30, 300, 3000])
@pytest.mark.parametrize("step", [1, DAY])
def test_times_without_a_calendar_seldom_get_one(rows, step):
    rng = np.random.default_rng(0)
    spans = rng.integers(2, 1500, 25) * DAY
    found = [Calendar.fit(rng.integers(span, size=rows) // step * step) for span in spans]
    assert sum(map(bool, found)) <= 1


def test_quiet_weekends_are_not_closed():
    own = pd.concat([times(weekdays, "D", 900), times(lambda t: ~weekdays(t), "D", 100)])
    assert Layout.infer(own.to_frame("at"), None).columns[0].calendar is None


@pytest.mark.parametrize("kind", ["office", "microseconds"])
def test_strays_and_a_marker_leave_the_calendar_and_stay_exact(kind):
    never = pd.Timestamp("1900-01-01")
    strays = times(lambda t: ~weekdays(t), rows=6)
    own = CALENDARS[kind][2](pd.concat([times(office), strays], ignore_index=True))
    df = pd.concat([own, pd.Series([never] * 200)], ignore_index=True).to_frame("at")
    table = quick().fit(df)
    assert_frame_equal(table.decode(table.encode(df)), df, check_exact=True)
    drawn = table.sample(2000)["at"]
    assert (drawn == never).mean() == pytest.approx(0.25, abs=0.04)
    assert office(drawn[drawn != never]).mean() > 0.98


def test_questions_and_scores_know_the_calendar():
    df = times(office).to_frame("at").assign(mass=np.arange(600) % 7)
    table = quick(epochs=10).fit(df)
    friday, saturday = pd.Timestamp("2021-06-04 11:05"), pd.Timestamp("2021-06-05 11:05")
    usual, odd = table.score_samples(pd.DataFrame({"at": [friday, saturday], "mass": 1}))
    assert usual - 20 < odd < usual - 5
    assert (table.sample(3, {"at": saturday})["at"] == saturday).all()
    assert table.probability({"at": pd.Interval(saturday, saturday + pd.Timedelta("1D"))}) == 0
    week = {"at": pd.Interval(saturday, saturday + pd.Timedelta("7D"))}
    assert table.probability(week) == pytest.approx(7 / 1826, rel=0.5)
    assert office(table.sample(50, week)["at"]).all()
    assert office(table.impute(df[:7].assign(at=pd.NaT))["at"]).all()
    assert table.query("at")["std"] / df["at"].std() == pytest.approx(1, abs=0.15)


def test_a_tight_relation_and_a_calendar_are_both_kept():
    start = times(lambda t: office(t) & (t < "2019-04-01"))
    hours = np.random.default_rng(0).uniform(8, 12, 600)
    df = pd.DataFrame(
        {"start": start, "end": (start + pd.to_timedelta(hours, "h")).dt.round("min")}
    )
    df["end"] += pd.to_timedelta(np.arange(600) % 2 * 3, "h")
    table = quick(epochs=3).fit(df)
    rows = table.sample(500)
    assert office(rows.start).all() and rows.start.nunique() > 400
    assert ((rows.end - rows.start) / pd.Timedelta("1h")).between(4, 19).mean() > 0.95
    with pytest.warns(UserWarning, match="hardly any draw keeps the calendar"):
        sundays = pd.Interval(pd.Timestamp("2019-02-03 09:00"), pd.Timestamp("2019-02-03 12:00"))
        assert (table.sample(5, {"start": sundays}).start.dt.day == 3).all()


def test_only_a_line_that_would_bend_keeps_the_ordinary_clock():
    start, nights = times(weekdays, "D"), np.arange(600) % 60
    df = pd.DataFrame({"start": start, "other": start[::-1].to_numpy(), "nights": nights})
    assert [c.skips for c in Layout.infer(df, None).columns[:2]] == [True, True]
    df["end"] = start + pd.to_timedelta(nights, "D")
    assert [c.skips for c in Layout.infer(df, None).columns[:2]] == [False, True]


@hypothesis.given(
    weekdays=st.sets(st.integers(0, 6), min_size=1, max_size=6),
    days=st.lists(st.integers(-300_000, 300_000), min_size=1, max_size=20),
)
def test_open_days_are_numbered_as_numpy_numbers_business_days(weekdays, days):
    calendar = Calendar(DAY, {"weekday": sorted(weekdays)}, [])
    mask = [(day - 3) % 7 not in weekdays for day in range(7)]  # 1970 began on a Thursday
    days = np.array(days, float)
    x = calendar.to_open_time(days)
    origin = np.datetime64(-400_000, "D")
    before = np.busday_count(origin, days.astype(int).astype("datetime64[D]"), mask)
    assert (np.ceil(x) == before - np.busday_count(origin, "1970-01-01", mask)).all()
    np.testing.assert_allclose(calendar.from_open_time(x), days, atol=1e-6, rtol=0)
