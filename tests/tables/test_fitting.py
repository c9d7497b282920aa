"""What a fit learns, and how it behaves as an estimator."""

import itertools

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyro_ar as ar
from pyro_ar._training.likelihood import Likelihood

from .test_tables import pets, quick


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@parametrize_with_checks([quick(hidden=2)])
@pytest.mark.slow
def test_scikit_learns_checks(estimator, check):
    """None is excused. That of the array API skips itself unless SciPy's is switched on."""
    check(estimator)


def test_numbers_keep_their_shape(rng):
    refund = np.where(rng.random(600) < 0.8, 0, rng.gamma(2, 200, 600).round(2))
    df = pd.DataFrame({"refund": refund, "side": rng.choice([-1, 1], 600)})
    table = quick().fit(df.assign(day=rng.integers(1, 32, 600), stars=rng.integers(1, 6, 600)))
    rows = table.sample(3000)
    assert (rows.refund == 0).mean() == pytest.approx(0.8, abs=0.04)
    assert rows.refund.between(0, refund.max()).all() and rows.refund.equals(rows.refund.round(2))
    assert set(rows.side) == {-1, 1} >= set(table.impute(rows[:50].assign(side=np.nan)).side)
    assert set(rows.day) == set(range(1, 32)) and set(rows.stars) == set(range(1, 6))


@pytest.mark.parametrize("wider", [ar.Real(low=0, high=50), ar.Integer(low=0, high=50)])
def test_types_can_widen_a_range(wider):
    df, beyond = pets(), {"tricks": pd.Interval(pets().tricks.max(), 99)}
    assert quick().fit(df).probability(beyond) == 0
    table = quick(types={"tricks": wider}).fit(df)
    assert table.probability(beyond) > table.probability({"tricks": pd.Interval(50, 99)}) == 0


def test_a_tight_relation_survives_holes_and_a_typo(rng):
    celsius = rng.normal(15, 8, 600)
    df = pd.DataFrame({"c": celsius, "f": 1.8 * celsius + 32 + rng.normal(0, 0.1, 600)})
    df = df.mask(rng.random(df.shape) < 0.3)
    df.loc[0] = [9999, 50]
    table = quick(hidden=64, epochs=10).fit(df)
    answer = table.query("f", given={"c": 15})
    assert 0.25 < answer["95%"] - answer["5%"] < 0.5  # the truth is 0.33
    assert table.impute(pd.DataFrame({"c": np.nan, "f": [50.0]})).c[0] == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("digits", [2, 15])
def test_a_cell_that_often_equals_another_is_copied_exactly(rng, digits):
    billed, paid = rng.gamma(2, 200, (2, 600)).round(digits)
    df = pd.DataFrame({"billed": billed, "paid": np.where(rng.random(600) < 0.4, billed, paid)})
    table = quick(hidden=64, epochs=4).fit(df)
    rows = table.sample(2000)
    chance = table.probability({"billed": paid[0]}, given={"paid": paid[0]})
    assert (rows.paid == rows.billed).mean() == pytest.approx(0.4, abs=0.1) and 0.2 < chance < 0.7


@pytest.mark.slow
def test_holes_that_depend_on_another_column_leave_no_bias(rng):
    age, noise = rng.normal(size=(2, 1500))
    pay = age + 0.5 * noise
    missing = rng.random(1500) < np.where(age > 0, 0.85, 0.05)
    table = ar.TableDensity(random_state=0).fit(
        pd.DataFrame({"pay": pay, "age": age}).assign(pay=np.where(missing, np.nan, pay))
    )
    assert pay[~missing].mean() < -0.5
    assert table.sample(4000).pay.mean() == pytest.approx(pay.mean(), abs=0.15)


def test_samples_can_have_the_holes_of_the_data(rng, tmp_path):
    home = rng.choice(["owner", "tenant"], 400)
    df = pd.DataFrame(
        {"home": home, "rent": np.where(home == "tenant", rng.normal(size=400), np.nan)}
    )
    df[["a", "b"]] = np.where(rng.random((400, 1)) < 0.3, np.nan, rng.integers(9, size=(400, 2)))
    ar.save(quick().fit(df), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    rows = table.sample(2000, holes=True)
    assert rows.rent.isna().equals(rows.home == "owner") and rows.a.isna().equals(rows.b.isna())
    assert rows.a.isna().mean() == pytest.approx(df.a.isna().mean(), abs=0.04)
    assert table.sample(50, {"a": [1, 2]}, holes=True).a.notna().all()


def test_weights_count_rows():
    df = pd.DataFrame({"side": ["left", "right", "typo"] * 100})
    table = quick(hidden=32, epochs=10).fit(df, sample_weight=[3, 1, 0] * 100)
    assert table.query("side").to_dict() == pytest.approx({"left": 0.75, "right": 0.25}, abs=0.05)
    with pytest.raises(ValueError, match=r"sample_weight holds -1\.0 in row 2"):
        quick().fit(df, sample_weight=[3, 1, -1] * 100)


def test_arrays_and_pipelines():
    df = pets()[["tricks", "weight"]]
    by_name, by_place = quick().fit(df), quick().fit(df.to_numpy())
    np.testing.assert_array_equal(by_place.impute(df.to_numpy()), by_name.impute(df))
    np.testing.assert_array_equal(by_name.score_samples(df.to_numpy()), by_name.score_samples(df))
    pipeline = make_pipeline(quick(), LinearRegression()).set_output(transform="pandas")
    predicted = pipeline.fit(df, pets(holes=False).tricks).predict(df)
    np.testing.assert_array_equal(pipeline.predict(df[["weight", "tricks"]]), predicted)


def test_edges_can_be_learned(rng, tmp_path):
    dose, noise, weather = rng.normal(size=(3, 400))
    df = pd.DataFrame({7: dose**2 + 0.5 * noise, "dose": dose, "weather": weather})
    ar.save(quick(edges="learn").fit(df), tmp_path / "table")
    assert ar.load(tmp_path / "table").edges_ == [("dose", 7)] and quick().fit(df).edges_ is None
    with pytest.raises(ValueError, match="pairs or 'learn'"):
        quick(edges="auto").fit(df)


@pytest.mark.parametrize("edges", [None, []])
def test_ctrl_c_leaves_the_best_model_so_far(edges, monkeypatch):
    batches, epochs = Likelihood.batches, itertools.count()

    def interrupted(self):
        if next(epochs) == 2:
            raise KeyboardInterrupt
        return batches(self)

    df, table = pets(holes=False), quick(edges=edges, epochs=50)
    monkeypatch.setattr(Likelihood, "batches", interrupted)
    with pytest.raises(KeyboardInterrupt):
        table.fit(df)
    assert table.score(df) == pytest.approx(quick(edges=edges, epochs=2).fit(df).score(df), abs=0.1)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal(terminal, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    quick().fit(pets())
    assert ("epoch" in capsys.readouterr().err) == terminal


def test_a_small_table_keeps_its_groups_apart(rng):
    """Even with one numeric column, and after a few steps."""
    kind = rng.integers(3, size=600)
    df = pd.DataFrame(
        {"pet": np.array(["cat", "dog", "emu"])[kind], "tricks": rng.poisson(1 + 3 * kind)}
    )
    answer = quick(hidden=64, epochs=8).fit(df).query("tricks", {"pet": "cat"})
    seen = df.tricks[kind == 0]
    assert answer[["mean", "std"]].tolist() == pytest.approx([seen.mean(), seen.std()], abs=0.25)


def test_a_large_spike_scores_its_probability_and_others_a_density_per_deviation(rng):
    normal = rng.normal(size=2000)
    for digits in (2, 5, 15):
        df = pd.DataFrame({"x": np.where(np.arange(2000) < 600, 3, normal.round(digits))})
        scores = quick(epochs=8).fit(df).score_samples(pd.DataFrame({"x": [3, 0.25]}))
        assert np.exp(scores) == pytest.approx([0.3, 0.7 * 0.387 * df.x.std()], rel=0.2)
