"""Rows under a user's rule, and rows whose given cells are present."""

import functools

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from .test_tables import pets, quick


@functools.cache
def brief():
    return quick().fit(pets())


def skilled(rows):
    return rows.tricks > 6


def test_a_rule_conditions_as_a_filter_would(table):
    rows, plain = table.sample(1500, where=skilled), table.sample(8000)
    assert rows.index.equals(pd.RangeIndex(1500)) and skilled(rows).all()
    assert not rows.duplicated().any()  # weights near 1e9 alone coincide under 3% of seeds
    expected = plain[skilled(plain)].pet.value_counts(normalize=True)
    assert (rows.pet.value_counts(normalize=True) - expected).abs().max() < 0.05
    assert_frame_equal(table.sample(5, where=skilled), table.sample(5, where=skilled))
    assert table.sample(0, where=skilled).shape == (0, 4)


def test_each_given_row_gets_as_many_draws(table):
    given = pd.DataFrame({"pet": ["emu", "dog", None, "dog"]}, index=list("abca"))
    rows = table.sample(30, given, where=skilled)
    assert rows.index.equals(table.sample(30, given).index) and skilled(rows).all()
    assert (rows.pet.to_numpy().reshape(30, 4)[:, [0, 1, 3]] == ["emu", "dog", "dog"]).all()
    assert table.sample(2, given[:0], where=skilled).empty


def test_the_rule_sees_complete_rows_in_any_order():
    def rule(rows):
        assert rows.notna().all(axis=None)
        return skilled(rows.sort_values("weight"))

    rows = brief().sample(300, where=rule, holes=True)
    assert rows.tricks.isna().any() and skilled(rows.dropna()).all()


@pytest.mark.parametrize("given", [None, pd.DataFrame({"pet": ["cat"] * 500})])
def test_a_rule_that_is_never_met_raises_soon(given):
    seen = []

    def never(rows):
        seen.append(len(rows))
        return rows.tricks < 0

    with pytest.raises(ValueError, match=r"almost never met.*0\.000% passed, 0 of \d+ rows"):
        brief().sample(100, given, where=never)
    assert sum(seen) < 70_000


def test_a_rare_rule_is_still_served():
    rows = brief().sample(100, where=lambda rows: rows.index % 300 == 7)
    assert len(rows) == 100


@pytest.mark.parametrize(
    "rule", [lambda r: True, lambda r: r.tricks, lambda r: r[skilled(r)], lambda r: r > r, "a > b"]
)
def test_a_rule_must_give_a_boolean_for_each_row(rule):
    with pytest.raises((TypeError, ValueError), match="where must"):
        brief().sample(3, where=rule)


@functools.cache
def bills():
    """Only closed bills have a sum, and the note is mostly there for open ones."""
    rng = np.random.default_rng(0)
    closed = rng.random(2000) < 0.5
    noted = rng.random(2000) < np.where(closed, 0.2, 0.8)
    df = pd.DataFrame(
        {
            "status": np.where(closed, "closed", "open"),
            "paid": np.where(closed, rng.normal(50, 5, 2000).round(1), np.nan),
            "note": np.where(noted, rng.integers(2, size=2000), np.nan),
        }
    )
    return quick(edges=[]).fit(df)


@pytest.mark.parametrize("paid", [50.0, pd.Interval(45, 55), [49.0, 51.0]])
def test_a_given_cell_is_present_and_so_tells_about_the_others(paid):
    rows = bills().sample(300, {"paid": paid}, holes=True)
    assert (rows.status == "closed").all() and rows.paid.notna().all()
    assert (bills().sample(300, {"paid": paid}).status == "open").any()


def test_presence_weighs_as_a_filter_would():
    plain = bills().sample(10_000, holes=True)
    given = pd.DataFrame({"note": [1, np.nan]})
    is_open = (bills().sample(2000, given, holes=True).status == "open").groupby(level=1).mean()
    expected = [(plain.status[plain.note == 1] == "open").mean(), (plain.status == "open").mean()]
    assert is_open.tolist() == pytest.approx(expected, abs=0.04) and is_open[0] > 0.7


def test_cells_that_never_go_together_are_still_given():
    rows = bills().sample(5, {"status": "open", "paid": 50.0}, holes=True)
    assert (rows.status == "open").all() and (rows.paid == 50).all()
