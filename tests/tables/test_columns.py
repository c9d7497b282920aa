"""Each kind of column, read and written again without a model."""

import datetime
import io

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import pyro_ar as ar
from pyro_ar._tables.reading.infer import Ignored, infer
from pyro_ar._tables.reading.layout import Layout

from .test_tables import pets, quick

STEPS = np.random.default_rng(0).integers(400, size=60)
DAYS = pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(STEPS, "D"))
MINUTES = DAYS + pd.to_timedelta(STEPS[::-1], "min")
MONTHS = pd.Series(pd.date_range("2001-01", periods=400, freq="MS")[STEPS])
TIMES = {  # each with one step of its resolution
    "days": (DAYS, "1D"),
    "seconds' unit": (DAYS.astype("datetime64[s]"), "1D"),
    "local midnights": (DAYS.dt.tz_localize("Europe/Paris"), "1D"),
    "zone": (MINUTES.dt.tz_localize("UTC").dt.tz_convert("America/New_York"), "1min"),
    "nanoseconds": (pd.Series(pd.to_datetime(STEPS + 1_700_000_000 * 10**9)), "1ns"),
    "far": (
        DAYS.astype("datetime64[s]").replace(DAYS[1], np.datetime64("9999-12-31")),
        np.timedelta64(1, "D"),
    ),
    "first days": (MONTHS, pd.offsets.MonthBegin()),
    "last days": (MONTHS + pd.offsets.MonthEnd(), pd.offsets.MonthEnd()),
    "durations": (pd.Series(pd.to_timedelta(STEPS - 9, "s")), "1s"),
    "periods": (MONTHS.dt.to_period("Q"), pd.offsets.QuarterEnd(startingMonth=12)),
    "dates": (DAYS.dt.date, None),
    "times of day": (MINUTES.dt.time, None),
    "arrow": (MINUTES.convert_dtypes(dtype_backend="pyarrow"), None),
    **{
        pattern: (series.dt.strftime(pattern), None)
        for series, pattern in [
            (DAYS, "%Y-%m-%d"),
            (DAYS, "%Y/%m/%d"),
            (DAYS, "%d.%m.%Y"),
            (DAYS, "%m/%d/%Y"),
            (MINUTES, "%Y-%m-%d %H:%M"),
            (MINUTES, "%Y-%m-%dT%H:%M:%SZ"),
            (MINUTES, "%Y-%m-%dT%H:%M:%S.250-05:30"),
        ]
    },
}


@pytest.mark.parametrize("kind", TIMES)
def test_times_come_back_as_they_were_also_from_a_file(kind):
    series, step = TIMES[kind]
    df = series.mask(series.index == 3).to_frame("when")
    fitted = Layout.infer(df, None)
    for layout in (fitted, Layout.load(**fitted.dump(), variables=fitted.variables)):
        x = layout.encode(df)
        assert np.nansum(x % 1) == 0
        back = layout.decode(x)
        assert_frame_equal(back.dropna(), df.dropna(), check_exact=True)
        assert back.when.isna().tolist() == df.when.isna().tolist()
        if step is not None:
            later = df.when + (pd.Timedelta(step) if isinstance(step, str) else step)
            if kind == "local midnights":
                later = df.when + pd.DateOffset(days=1)
            assert_series_equal(layout.decode(x + 1).when, later.astype(df.when.dtype))


def test_dates_are_sampled_asked_about_and_saved(tmp_path):
    df = pd.DataFrame({"when": TIMES["local midnights"][0], "code": DAYS.dt.strftime("%Y%m%d")})
    ar.save(quick(types={"code": "date"}).fit(df), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    june = pd.Interval(pd.Timestamp("2021-06-01"), pd.Timestamp("2021-07-01"), "left")
    rows = table.sample(200, given={"when": june})
    assert rows.when.dtype == df.when.dtype and (rows.when == rows.when.dt.normalize()).all()
    assert set(rows.when.dt.month) == {6} and rows.code.str.fullmatch(r"202[12]\d{4}").all()
    answer = table.query("when", given={"code": "20210704"})
    assert df.when.min() <= answer["5%"] <= answer["mean"] <= answer["95%"] <= df.when.max()
    assert isinstance(answer["std"], pd.Timedelta)


def test_dates_with_named_months_are_not_identifiers():
    days = pd.date_range("2021-05-01", periods=40)
    series = pd.Series(days.strftime("%b %d, %Y"), name="when")
    assert (np.diff(infer(series, None).encode(series)) == 1).all()


def test_numbers_with_units_warn():
    with pytest.warns(UserWarning, match="'mass' seems to hold numbers with a unit"):
        Layout.infer(pd.DataFrame({"mass": [f"{k % 20}.5 kg" for k in range(80)]}), None)


def test_texts_with_several_offsets_are_the_same_moments():
    texts = ["2021-03-01T12:00:00+01:00", "2021-03-01T11:00:00Z", "2021-03-01T14:00:00+02:00"]
    series = pd.Series(texts, name="when")
    assert np.diff(infer(series, None).encode(series)).tolist() == [0, 1]


@pytest.mark.parametrize(
    "ignored, cells",
    [
        (True, [f"id{k}" for k in range(20)]),
        (True, pd.Categorical([f"id{k}" for k in range(30)])),
        (True, [f"a note, number {k}" for k in range(100)] + ["none", "ok"] * 150),
        (True, [None] * 9),
        (False, [f"typo{k}" for k in range(25)] + ["yes", "no"] * 900),
        (False, [f"town{k}" for k in np.random.default_rng(0).zipf(1.5, 3000)]),
        (False, list(range(500))),
    ],
)
def test_what_counts_as_an_identifier(ignored, cells):
    assert isinstance(infer(pd.Series(cells), None), Ignored) == ignored


def test_ignored_columns_pass_through_and_are_never_copied(tmp_path):
    names = pd.Categorical([f"Person {k}" for k in range(80)])
    df = pets().assign(spare=np.nan, serial=range(80))
    df.insert(1, "name", names)
    with pytest.warns(UserWarning, match="'name' is nearly unique.*'spare' is empty") as caught:
        table = quick(types={"serial": "ignore"}).fit(df)
    assert len(caught) == 1 and caught[0].filename == __file__
    ar.save(table, tmp_path / "table")
    assert b"Person" not in (tmp_path / "table").read_bytes()
    for own in (table, ar.load(tmp_path / "table")):
        assert own.ignored_ == ["name", "spare", "serial"] and list(own.types_) == list(pets())
        assert_frame_equal(own.impute(df)[own.ignored_], df[own.ignored_])
        rows = own.sample(3, given=df.iloc[0])
        assert list(rows) == list(df) and rows[own.ignored_].isna().all(axis=None)
    assert (table.score_samples(df) == table.score_samples(pets())).all()
    with pytest.raises(ValueError, match="'name', which is left out of the model"):
        table.query("name")


@pytest.mark.parametrize("edges", [None, [("zone", "town")]])
def test_rare_labels_keep_their_own_codes(edges, tmp_path, monkeypatch):
    monkeypatch.setattr("pyro_ar._tables.columns.labels.MAX_COMMON", 10)
    towns = [f"t{k}" for k in range(300) for _ in range(40 if k < 10 else 2)]
    df = pd.DataFrame({"town": towns, "zone": [True, False] * 490})
    ar.save(quick(edges=edges).fit(df), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    assert table.types_["town"] == ar.Nominal(300) and table.module_.variables[0].outputs == 11
    assert_frame_equal(table.decode(table.encode(df)), df)
    probs = table.query("town")
    assert [probs.sum(), probs["t3"], probs["t99"]] == pytest.approx([1, 40 / 980, 2 / 980], 0.4)
    assert table.sample(3000).town.nunique() > 290


def test_declared_categories_stay_labels_and_keep_their_order():
    grades = ["low", "mid", "high"]
    df = pd.DataFrame({"grade": pd.Categorical(grades * 9, grades, ordered=True)})
    table = quick().fit(df.assign(branch=pd.Categorical(["0048", "0150", "0972"] * 9)))
    assert set(table.sample(90).branch) == {"0048", "0150", "0972"}
    assert list(table.query("grade").index) == grades
    new = pd.DataFrame({"grade": pd.Categorical(["high", None], ordered=True), "branch": None})
    assert table.impute(new).grade.dtype == df.grade.dtype


@pytest.mark.parametrize(
    "message, column",
    [
        (r"numbers as text, such as '\?'.*na_values", [*map(str, range(79)), "?"]),
        (r"numbers as text, such as '\?'", [1.5, 2, 3, "?"] * 20),
        ("numbers as text, such as '0,5'.*decimal", [f"{k % 7},5" for k in range(80)]),
        ("numbers as text, such as '\\(2.5\\)'", ["1.5", "(2.5)", "3"] * 26 + ["4", "5"]),
        ("day and month could be swapped.*format=", ["01/02/2024", "03/04/2024"] * 40),
        ("but also 'never'.*na_values", ["2020-01-01", "2020-01-02", "2020-01-03", "never"] * 20),
        ("but also '2020-02-30'", ["2020-01-01", "2020-02-30"] * 40),
        ("but also 3", [datetime.date(2020, 1, 1), 3] * 40),
        ("holds inf", [np.inf, 0.5] * 40),
        ("containers", [[1]] * 80),
    ],
)
def test_columns_that_cannot_be_fitted(message, column):
    with pytest.raises(ValueError, match=f"column 'bad' .*{message}"):
        quick().fit(pets().assign(bad=column))


@pytest.mark.parametrize(
    "text", ["a;b\nx;1.5\ny;2.5\n", "a;b\nx;1,5\ny;2,5\n", "a\tb\nx\t1\nx\t2\n"]
)
def test_a_file_read_with_the_wrong_separator(text):
    with pytest.raises(ValueError, match=r"several columns in one.*sep="):
        quick().fit(pd.read_csv(io.StringIO(text)))
