"""A table's report: its figures against closed forms, its verdicts and its picture."""

import functools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import pyro_ar as ar

from .test_calendars import office, times
from .test_tables import quick

CORRELATION = 0.9


def rows(count, seed):
    rng = np.random.default_rng(seed)
    a, noise, alone = rng.normal(size=(3, count))
    return pd.DataFrame(
        {
            "a": a,
            "b": CORRELATION * a + math.sqrt(1 - CORRELATION**2) * noise,
            "alone": alone.round(1),
            "refund": np.where(rng.random(count) < 0.7, 0, rng.gamma(2, 20, count)),
            "side": rng.choice(["left", "right"], count, p=[0.8, 0.2]),
        }
    )


@functools.cache
def good():
    return ar.TableDensity(epochs=10, hidden=32, random_state=0).fit(rows(1500, 0))


def test_a_good_fit_passes_with_the_true_gains_and_coverage():
    report = good().report(rows(1000, 1))
    information = -math.log(1 - CORRELATION**2) / 2
    expected = {"a": information, "b": information, "alone": 0, "refund": 0, "side": 0}
    assert report.columns.gain.to_dict() == pytest.approx(expected, abs=0.08)
    assert report.columns.coverage.tolist()[:4] == pytest.approx([0.9] * 4, abs=0.04)
    assert math.isnan(report.columns.coverage["side"]) and 0.43 < report.detector_auc < 0.6
    assert str(report).startswith("No fault found on 1,000") and len(str(report).splitlines()) == 4


def test_a_network_has_the_true_gain_for_a_parent_as_for_its_child():
    df = rows(800, 0)[["a", "b"]]
    table = quick(edges=[("a", "b")], conditionals={"b": "linear"}, particles=500).fit(df)
    columns = table.report(rows(300, 1)).columns
    assert columns.gain.tolist() == pytest.approx([-math.log(1 - CORRELATION**2) / 2] * 2, abs=0.15)
    assert columns.coverage.tolist() == pytest.approx([0.9, 0.9], abs=0.05)


def test_a_fit_to_other_data_is_flagged_by_column():
    other = rows(400, 1)
    other = other.assign(b=-other.b, alone=other.alone / 4)
    other.loc[:99, "side"] = "middle"
    report = good().report(other)
    lines = dict(line[2:].split(": ", 1) for line in str(report).splitlines() if ": " in line)
    assert str(report).startswith("The fit has faults") and report.detector_auc > 0.9
    assert all(f"{name} (" in lines["Predicted worse than by a histogram"] for name in "ab")
    assert "side (" in lines["Predicted worse than by a histogram"]
    assert lines["Intervals are too wide"] == "alone (100%)." and "refund" not in str(report)
    assert lines["Dependence is kept badly, worst in"] == "a with b."
    assert lines["Synthetic values differ from real ones"] == "alone, side."


def test_a_table_that_was_hardly_fitted_is_flagged():
    df = rows(800, 0).assign(b=lambda df: np.cos(3 * df.a))[["a", "b", "alone"]]
    report = quick(hidden=2).fit(df[:400]).report(df[400:])
    assert str(report).startswith("The fit has faults") and "easily told" in str(report)
    assert "Predicted worse than by a histogram: b (" in str(report)


def awkward(seed):
    rng = np.random.default_rng(seed)
    df = pd.DataFrame(
        {
            "$ in $": rng.choice(["$5-$10", "$x^$"], 60),
            "_day": rng.choice(pd.bdate_range("2024", periods=90), 60),
            ("town", 1): rng.choice(list("abcdefghi"), 60),
            "tax": 0.19,
            "legs": rng.poisson(2, 60),
        }
    )
    return df.mask(rng.random(df.shape) < 0.1).assign(serial=range(60))


def texts_of(figure):
    figure.canvas.draw()
    plt.close(figure)
    return [text for text in figure.findobj(Text) if text.get_visible()]


@pytest.mark.parametrize("edges", [None, [("$ in $", "legs")]])
def test_holes_dates_and_dollar_signs(edges):
    table = quick(edges=edges, types={"serial": "ignore"}).fit(awkward(0))
    report = table.report(awkward(1).assign(legs=np.nan))
    assert list(report.columns.index) == list(table.types_) and report.detector_auc < 0.75
    assert report.columns.gain.isna().tolist() == [False] * 4 + [True]
    assert "Not checked, for lack of known cells: legs." in str(report)
    texts = texts_of(report.plot())
    dollars = [text for text in texts if "$" in text.get_text()]
    assert {text.get_text() for text in dollars} == {"$ in $", "$5-$10", "$x^$"}
    assert not any(text.get_parse_math() for text in dollars)
    assert any(text.get_text().startswith("2024-0") for text in texts)


def test_a_wide_table_shows_its_worst_columns():
    df = pd.DataFrame(np.random.default_rng(0).integers(2, size=(200, 100))).add_prefix("c")
    report = quick().fit(df[:100]).report(df[100:].assign(c77=1))
    figure = report.plot()
    assert len(figure.axes) == 14 and figure.axes[0].get_title() == "c77"
    assert len(report.columns) == 100 and "c77" in str(report) and len(str(report)) < 600
    plt.close(figure)


def test_one_column_and_too_few_rows():
    df = rows(60, 0)[["a"]]
    table = quick().fit(df)
    assert "a" in [text.get_text() for text in texts_of(table.report(df.to_numpy()[:10]).plot())]
    with pytest.raises(ValueError, match="held_out has 9 rows with a known cell"):
        table.report(df[:9].reindex(range(30)))


def test_wrong_hours_and_weekdays_are_seen_and_later_times_are_no_fault():
    df = times(office, rows=900).to_frame("at")
    table = quick(epochs=3).fit(df[df["at"] < "2023-04-01"])
    later = df[df["at"] >= "2023-04-01"]
    report = table.report(later)
    assert str(report).startswith("No fault") and report.columns.gain["at"] == 0
    assert "real ones: hour of at." in str(table.report(later + pd.Timedelta("3h")))
    report = table.report(later + pd.Timedelta("2D"))
    assert "real ones: weekday of at." in str(report)
    assert "weekday of at" in [text.get_text() for text in texts_of(report.plot())]


def test_reports_in_threads_leave_the_warning_filters_alone():
    df = rows(60, 0)
    table = quick().fit(df)
    table.report(df)
    before = list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(table.report, [df] * 3))
    assert warnings.filters == before


def test_a_very_long_name_is_shortened():
    df = rows(60, 0)[["a", "b"]].set_axis(["a", "start" + 500 * "x" + "end"], axis=1)
    text = str(quick().fit(df).report(df[["a"]].reindex(columns=df.columns)))
    assert "startx" in text and "xend" in text and text.count("x") < 40
