"""Times keep the rates that the data shows, and get none that it does not."""

import functools
import math

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.reading.layout import Layout
from pyro_ar._tables.times.calendars import Calendar, OperationalTime
from pyro_ar._tables.times.rates import DAY

from ..test_storage import stored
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


def column_of(series, weights=None):
    return Layout.infer(series.to_frame("at"), None, weights).columns[0]


def after(seconds):
    return pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(np.ravel(seconds), "s"))


@pytest.mark.parametrize("rows", [5, 30, 300, 3000])
@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), DAY])
def test_times_without_a_calendar_seldom_get_one(rows, step):
    rng = np.random.default_rng(0)
    spans = rng.integers(2, 1500, 25) * DAY
    ticks = [rng.integers(span, size=rows) // step * 1.0 for span in spans]
    found = [
        Calendar.fit(own, np.ones(rows), step, lambda t: t.astype(int) * step) for own in ticks
    ]
    assert sum(bool(calendar.rates) for calendar in found) <= 1


@pytest.mark.parametrize("hours, days", [(0, 91), (4, 91), (4, 800), (100, 800)])
def test_bursts_are_no_calendar(hours, days):
    rng = np.random.default_rng(0)
    starts = rng.integers(days * DAY, size=(10, 15, 1))
    bursts = starts + rng.integers(1 + 3600 * hours, size=(10, 15, 20))
    assert sum(bool(column_of(after(own)).calendar) for own in bursts) <= 1


@pytest.mark.parametrize("years", [1.1, 3])
def test_growth_and_an_outage_are_no_season(years):
    days = np.arange(int(365 * years))
    counts = np.random.default_rng(0).poisson(20 * np.exp(days / 365)) * (abs(days - 60) > 15)
    column = column_of(after(days * DAY).repeat(counts))
    assert column.calendar is None
    assert column.encode(after(0)).tolist() == [19723]  # days since 1970


def shares(series):
    return [(~weekdays(series)).mean(), series.dt.hour.between(16, 19).mean()]


@functools.cache
def quiet_weekends(weekend):
    """With an evening peak, and closed at night."""
    own = candidates("5min")[: 365 * 288]
    rate = (
        np.where(weekdays(own), 1, 2.5 * weekend)
        * np.repeat([0, 1, 3, 1], [7, 9, 4, 4])[own.dt.hour]
    )
    rng = np.random.default_rng(0)
    seconds = pd.to_timedelta(rng.integers(300, size=2000), "s")
    df = pd.DataFrame({"at": rng.choice(own, 2000, p=rate / rate.sum()) + seconds})
    return df, quick(epochs=2).fit(df)


@pytest.mark.parametrize("weekend", [0.02, 0.08])
def test_samples_keep_quiet_and_busy_stretches(weekend):
    df, table = quiet_weekends(weekend)
    drawn = table.sample(10_000)["at"]
    assert shares(drawn) == pytest.approx(shares(df["at"]), rel=0.2)
    assert drawn.dt.hour.min() == 7 and drawn.isin(df["at"]).mean() < 0.002
    assert_frame_equal(table.decode(table.encode(df)), df, check_exact=True)


def test_weights_count_in_the_rates():
    days = candidates("D")[:364]
    column = column_of(days, np.where(weekdays(days), 10.0, 1.0))
    friday, saturday = column.widths(column.ticks(column.encode(days[3:5])))
    assert friday / saturday == pytest.approx(10, rel=0.3)


def test_scores_and_probabilities_follow_the_rate():
    _, table = quiet_weekends(0.08)
    noon, peak, sunday = pd.to_datetime(
        ["2019-06-04 12:00", "2019-06-04 17:00", "2019-06-09 12:00"]
    )
    scores = table.score_samples(pd.DataFrame({"at": [noon, peak, sunday]}))
    assert scores[1:] - scores[0] == pytest.approx([math.log(3), math.log(0.2)], abs=0.25)
    minute = pd.Interval(peak, peak + pd.Timedelta("1min"), "left")
    assert table.probability({"at": peak}) == pytest.approx(math.exp(scores[1]), rel=0.01)
    assert table.probability({"at": minute}) == pytest.approx(60 * math.exp(scores[1]), rel=0.05)
    assert table.probability({"at": [noon, peak]}) == pytest.approx(np.exp(scores[:2]).sum(), 0.01)


@pytest.mark.parametrize("start", ["2019-06-04 17:00", "2019-06-09 10:00"])
def test_the_moments_of_a_time_within_an_hour(start):
    hour = pd.Interval(pd.Timestamp(start), pd.Timestamp(start) + pd.Timedelta("1h"))
    answer = quiet_weekends(0.08)[1].query("at", {"at": hour})
    assert answer["std"].total_seconds() == pytest.approx(3600 / math.sqrt(12), rel=0.02)
    assert abs(answer["mean"] - hour.mid) < pd.Timedelta("1min")


@pytest.mark.parametrize("unit", ["s", "us"])
@pytest.mark.parametrize("rule", [office, pd.notna])
def test_a_file_holds_no_training_time(rule, unit):
    own = times(rule, rows=601) + pd.to_timedelta(np.arange(601) * 7919 % 299 + 1, "s")
    own += pd.to_timedelta(np.arange(601) * (unit == "us") * 997, "us")
    column = column_of(own)
    variable = column.variable
    stored = [
        *variable.bounds,
        *variable.observed,
        *variable.knots,
        variable.origin,
        *column.horizon,
        0,
    ]
    assert not variable.spikes and not np.isin(stored, column.encode(own)).any()
    assert 0 < column.encode(own).min() - variable.observed[0] < 3600 * 10**6


@pytest.mark.parametrize("kind", ["office", "microseconds"])
def test_overtime_and_a_marker_leave_the_calendar_and_stay_exact(kind):
    never = pd.Timestamp("1900-01-01")
    overtime = times(lambda t: ~weekdays(t), rows=6)
    own = CALENDARS[kind][2](pd.concat([times(office), overtime], ignore_index=True))
    df = pd.concat([own, pd.Series([never] * 200)], ignore_index=True).to_frame("at")
    table = quick().fit(df)
    assert_frame_equal(table.decode(table.encode(df)), df, check_exact=True)
    drawn = table.sample(2000)["at"]
    assert (drawn == never).mean() == pytest.approx(0.25, abs=0.04)
    assert office(drawn[drawn != never]).mean() == pytest.approx(600 / 606, abs=0.02)


@pytest.mark.parametrize("kind", ["office", "weekends", "zone", "microseconds", "periods"])
def test_a_time_soon_after_training_is_ordinary(kind):
    rule, frequency, hold = CALENDARS[kind]
    own = times(rule, frequency, 900)
    table = quick(epochs=2).fit(hold(own[own < "2023-07-01"]).to_frame("at"))

    def scores(series):
        return table.score_samples(hold(series).to_frame("at"))

    usual, later = scores(own[own < "2023-07-01"]), own[own >= "2023-07-01"]
    assert scores(later) == pytest.approx(np.median(usual), abs=0.7)
    assert scores(later + pd.Timedelta(weeks=1500)).max() < usual.min() - 3
    closed = times(lambda t: ~rule(t) & (t > "2023-07-01"), frequency, 20)
    assert scores(closed).max() < usual.min() - 3


def test_a_closed_time_comes_back_as_it_was_given():
    table = quick().fit(CALENDARS["microseconds"][2](times(office)).to_frame("at"))
    saturday = pd.Timestamp("2021-06-05 11:05:00.000123")
    assert (table.sample(3, {"at": saturday})["at"] == saturday).all()
    drawn = table.sample(2, pd.DataFrame({"at": [saturday, pd.NaT]}))["at"]
    assert (drawn == saturday).tolist() == [True, False] * 2 and drawn.notna().all()


def test_the_hour_that_daylight_saving_repeats_stays_exact():
    moments = pd.Series(pd.date_range("2023-10-01", "2023-11-30", freq="20min", tz="Europe/Paris"))
    df = moments[moments.dt.hour < 6].to_frame("at").reset_index(drop=True)
    layout = Layout.infer(df, None)
    assert (np.diff(layout.encode(df)[:, 0]) == 1).all()
    assert_frame_equal(layout.decode(layout.encode(df)), df, check_exact=True)


@pytest.mark.parametrize("zone", ["Europe/London", "Australia/Sydney"])
def test_text_with_two_offsets_keeps_its_local_hours(zone, tmp_path):
    df = times(office).dt.tz_localize(zone).astype(str).str.replace("+00:00", "Z").to_frame("at")
    ar.save(quick().fit(df), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    assert_frame_equal(table.decode(table.encode(df)), df)
    drawn = table.sample(500)["at"]
    local = pd.to_datetime(drawn, utc=True).dt.tz_convert(zone)
    assert office(local).all() and local.astype(str).str.replace("+00:00", "Z").equals(drawn)


@pytest.mark.parametrize("dtype", ["int64", "float64", "Int32", object])
def test_days_as_whole_numbers_are_dates(dtype):
    df = times(weekdays, "D").dt.strftime("%Y%m%d").astype(int).astype(dtype).to_frame("at")
    with pytest.warns(UserWarning, match="'at' .*is read as dates.*'integer'") as caught:
        drawn = quick().fit(df).sample(500)["at"]
    assert len(caught) == 1 and drawn.dtype == dtype and type(drawn[0]) is type(df["at"][0])
    assert weekdays(pd.to_datetime(drawn.astype(int).astype(str))).all()
    assert Layout.infer(df, {"at": "integer"}).columns[0].is_numeric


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


@hypothesis.given(
    rates=st.lists(st.integers(0, 5), min_size=7, max_size=7).filter(any),
    markers=st.sets(st.integers(-30, 30), max_size=3),
)
def test_steps_count_each_tick_as_often_as_its_rate(rates, markers):
    calendar = Calendar({"weekday": rates}, DAY, 1, 0.0, (-7, 14), sorted(map(float, markers)))
    time = OperationalTime(calendar, lambda ticks: ticks.astype(int) * DAY)
    days = np.arange(-40.0, 40)
    widths = [1 if day in markers else rates[int(day) % 7] for day in days]
    steps = time.span(days[:1])[0] + np.arange(sum(widths))
    assert time.ticks(steps).tolist() == days.repeat(widths).tolist()
    np.testing.assert_allclose(time.ticks(time.steps(days + 0.25)), days + 0.25, atol=1e-9)
    np.testing.assert_allclose(time.ticks(time.steps(days)), days, atol=1e-9)


def test_a_stored_table_on_the_ordinary_clock_keeps_its_calendar():
    table = ar.load(stored("table-plain-time"))
    assert office(table.sample(300).start).all()
