"""Scores of novel rows, and questions with ranges, sets and frames, against counted draws."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.asking import answers

from .test_tables import pets, quick

pytestmark = pytest.mark.filterwarnings("ignore:the effective sample size")
USUAL = {"alarms": 0, "flag": 1, "visits": 4, "refund": 312.17, "shop": "north", "free": 3}


@functools.cache
def shops():
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"alarms": 0, "flag": rng.integers(2, size=300)})
    df["visits"] = df["free"] = rng.poisson(4, 300)
    df["refund"] = np.where(rng.random(300) < 0.8, 0, rng.gamma(2, 200, 300).round(2))
    df["shop"] = rng.choice(["north", "south"], 300)
    return quick(types={"free": ar.Integer(low=0)}).fit(df.assign(free=rng.poisson(4, 300)))


@pytest.mark.parametrize(
    "column, novel",
    [
        ("alarms", [1, -5, 1e9]),
        ("flag", [2, 50, np.inf]),
        ("visits", [-1, -2, 3750.5, 1e300]),
        ("visits", [4.5]),
        ("refund", [-0.01, -900, -np.inf]),
        ("free", [-1, -7, -1e300]),
        ("shop", ["west"]),
    ],
)
def test_novel_cells_score_low_and_lower_further_out(column, novel):
    df = pd.DataFrame([USUAL, *(USUAL | {column: value} for value in novel)])
    scores = shops().score_samples(df)
    assert np.isfinite(scores).all() and (np.diff(scores) < 0).all()
    np.testing.assert_allclose(shops().explain(df).sum(axis=1), scores)
    others = shops().explain(df, against="others")
    assert ((others - others.iloc[0]).idxmin(axis=1)[1:] == column).all()
    holed = df.assign(**{"flag" if column == "shop" else "shop": None})
    assert_frame_equal(shops().transform(holed)[[column]], df[[column]])


def test_a_number_beyond_the_range_can_be_given(table):
    assert (table.sample(3, given={"tricks": 90}).tricks == 90).all()
    assert table.query("pet", given={"tricks": 90}).sum() == pytest.approx(1)
    assert (
        table.module_().log_prob(table.encode(pets(holes=False).assign(tricks=90))).isfinite().all()
    )


def test_the_module_scores_complete_rows_as_the_table_does(table):
    df = pets(600).dropna()
    x = table.encode(df)
    np.testing.assert_allclose(
        table.module_().log_prob(x).detach(), table.score_samples(df), atol=1e-4
    )
    assert table.edges or table.module_().hidden(x).shape == (len(df), 32)


def test_a_rows_answers_depend_on_neither_its_neighbours_nor_the_chunks(table, monkeypatch):
    df = pets(30)
    scores, filled = table.score_samples(df), table.impute(df)
    monkeypatch.setattr(answers, "chunk_size", lambda _: 7)
    np.testing.assert_allclose(table.score_samples(df[::-2]), scores[::-2], atol=1e-9)
    assert_frame_equal(
        table.impute(df[::-2]), filled[::-2], rtol=0, atol=0.3 if table.edges else 1e-6
    )


def test_a_row_scores_identically_in_any_batch():
    table = shops()
    df = table.sample(700, random_state=0)
    df = df.mask(np.random.default_rng(0).random(df.shape) < 0.1)
    scores = table.score_samples(df)
    for rows in (slice(0, 1), slice(5, 12), slice(None, None, -3), slice(100, 231)):
        np.testing.assert_allclose(table.score_samples(df[rows]), scores[rows], rtol=1e-13)


def test_a_cell_against_the_others_is_its_query(table):
    df = pets(20).dropna(subset="pet")
    probs = table.query("pet", df)
    assert probs.index.equals(df.index)
    expected = np.log([probs.loc[row, pet] for row, pet in df.pet.items()])
    np.testing.assert_allclose(table.explain(df, against="others").pet, expected, atol=0.05)


def counted(table, first, rule):
    """Those of 6,000 free draws that obey a rule. An orderless model draws some columns first."""
    d, names = table.module_(), list(table.types_)
    if not table.edges:
        d = d.reorder(list(dict.fromkeys([*map(names.index, first), *d.order.tolist()])))
    return table.decode(d.sample((6000,))).query(rule)


@pytest.mark.parametrize(
    "given, rule",
    [
        ({"pet": {"cat", "dog"}}, "pet != 'emu'"),
        ({"tricks": pd.Interval(2, 6)}, "2 < tricks <= 6"),
        ({"pet": ["cat", "emu"], "tricks": [1, 5]}, "tricks in [1, 5] and pet != 'dog'"),
    ],
)
def test_ranges_and_sets_agree_with_counted_draws(table, given, rule):
    first = [*given] if "pet" in given else ["pet", "indoor", *given]  # labels that are summed over
    kept, drawn = counted(table, first, rule), table.sample(1500, given)
    assert len(drawn.query(rule)) == 1500
    assert table.probability(given) == pytest.approx(len(kept) / 6000, abs=0.025)
    assert table.probability(given, given) == pytest.approx(1)
    assert (drawn.weight - 1e9).mean() == pytest.approx((kept.weight - 1e9).mean(), abs=0.5)
    heavy = counted(table, [*first, "weight"], rule).weight > 1e9 + 2.5
    found = table.probability({"weight": pd.Interval(1e9 + 2.5, np.inf)}, given)
    assert found == pytest.approx(heavy.mean(), abs=0.04)
    answer = table.query("tricks", given, quantiles=[0.5])
    assert list(answer.index) == ["mean", "std", "50%"]
    tricks = counted(table, [*given, "tricks"], rule).tricks
    expected = [tricks.mean(), tricks.std()]
    assert answer[["mean", "std"]].tolist() == pytest.approx(expected, abs=0.2)


def test_a_frame_asks_once_for_each_row(table):
    df = pets(holes=False)[:4].set_axis(list("abca"))
    together = table.query("weight", df)
    chances = table.probability({"pet": "cat"}, df[["tricks"]])
    assert together.index.equals(df.index) and chances.index.equals(df.index)
    for k in range(2):
        alone = table.query("weight", df.iloc[k].drop("weight"))
        np.testing.assert_allclose(together.iloc[k], alone, rtol=0, atol=0.3)
        assert chances.iloc[k] == pytest.approx(table.query("pet", df.iloc[k][["tricks"]])["cat"])
    assert table.query("weight", df[:0]).shape == (0, 7) and table.sample(2, df[:0]).empty


def test_multiple_imputation(table):
    df = pets(40).rename_axis("case")
    rows = table.sample(3, df)
    assert rows.index.names == ["draw", "case"] and rows.notna().all(axis=None)
    for draw in range(3):
        assert_frame_equal(rows.loc[draw].mask(df.isna()), df, check_index_type=False)
    assert (rows.weight.groupby("case").nunique() == np.where(df.weight.isna(), 3, 1)).all()


@pytest.mark.parametrize(
    "message, call",
    [
        ("no label of column 'pet' lies in", lambda t: t.sample(1, {"pet": pd.Interval(0, 1)})),
        ("'pet' was given .*at least one value", lambda t: t.sample(1, {"pet": []})),
        (
            "'tricks' was given the empty interval",
            lambda t: t.sample(1, {"tricks": pd.Interval(1, 1)}),
        ),
        ("probability zero", lambda t: t.sample(1, {"tricks": pd.Interval(90, 99)})),
        ("probability zero", lambda t: t.query("pet", {"tricks": pd.Interval(90, 99)})),
        ("could be a range or two values", lambda t: t.probability({"tricks": (1, 2)})),
        ("missing value for column 'pet'", lambda t: t.probability({"pet": None})),
        ("no single value of column 'weight'", lambda t: t.probability({"weight": 1e9})),
        ("unknown column 'trick'", lambda t: t.query("pet", pd.DataFrame({"trick": [1]}))),
        ("do must set column 'pet' to one value", lambda t: t.sample(1, do={"pet": ["cat"]})),
        ("quantiles must be numbers from 0 to 1", lambda t: t.query("tricks", quantiles=[50])),
        ("against must be one of", lambda t: t.explain(pets(), against="all")),
    ],
)
def test_bad_questions(table, message, call):
    with pytest.raises(ValueError, match=message):
        call(table)


def test_a_table_works_on_the_cpu_under_another_default_device():
    with torch.device("meta"):
        table = quick().fit(pets())
        scores = table.score_samples(table.impute(table.sample(9, holes=True)))
    assert np.isfinite(scores).all()


@pytest.mark.parametrize("edges", [None, []])
@pytest.mark.parametrize("tenths", [np.arange(9) * 0.1, np.float32(np.arange(90) / 10)])
def test_rounding_error_does_not_hide_a_value(edges, tenths):
    table = quick(edges=edges).fit(pd.DataFrame({"x": np.tile(tenths, 4)}))
    each = [table.probability({"x": value}) for value in (0.3, 0.4)]
    assert table.probability({"x": tenths[3]}) == each[0] > 0
    for both in (list(tenths[3:5]), pd.Interval(*map(float, tenths[3:5]), "both")):
        assert table.probability({"x": both}) == pytest.approx(sum(each))
