"""Doubt about the model in a table's draws, against the standard errors of least squares."""

import copy
import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.asking.doubt import Doubt

from .test_tables import pets, quick

DRAWS = 200  # whose deviation is then good to 5%
EDGES = [("age", "score"), ("age", "passed"), ("score", "passed")]


@functools.cache
def survey(network):
    """Unrelated columns. Two of them are missing together, in 70% of the rows."""
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"age": rng.uniform(-2, 2, 500), "score": rng.normal(size=500)})
    df["passed"] = (rng.random(500) < 0.3) * 1.0
    df.loc[rng.random(500) < 0.7, ["score", "passed"]] = np.nan
    return df, quick(edges=EDGES if network else None, epochs=3).fit(df)


@functools.cache
def completions(network):
    df, table = survey(network)
    return table.sample(DRAWS, df)


def least_squares(rows, response, *regressors):
    """The last coefficient and its variance."""
    design = np.column_stack([np.ones(len(rows)), *(rows[name] for name in regressors)])
    weights, residual = np.linalg.lstsq(design, rows[response], rcond=None)[:2]
    return weights[-1], residual[0] / len(rows) * np.linalg.inv(design.T @ design)[-1, -1]


def rubin_over_known(draws, df, *formula):
    """The pooled standard error, over that from the rows without holes."""
    found = np.array([least_squares(rows, *formula) for _, rows in draws.groupby(level="draw")])
    return (
        (found[:, 1].mean() + found[:, 0].var()) / least_squares(df.dropna(), *formula)[1]
    ) ** 0.5


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("formula", ["score", "passed", "score age", "score passed"])
def test_completions_tell_no_more_than_the_known_cells(network, formula):
    """Without doubt the ratio is 0.71."""
    assert (
        0.83 < rubin_over_known(completions(network), survey(network)[0], *formula.split()) < 1.25
    )


@pytest.mark.slow
def test_completions_under_a_rule_keep_their_models():
    df, table = survey(False)
    draws = table.sample(100, df, where=lambda rows: rows.index % 3 == 0)
    assert 0.83 < rubin_over_known(draws, df, "score") < 1.25


@pytest.mark.parametrize("network", [False, True])
def test_completions_keep_the_known_cells_and_average_to_the_fitted_model(network):
    df, table = survey(network)
    draws = completions(network)
    assert_frame_equal(draws.loc[DRAWS - 1].where(df.notna()), df)
    holed = df[df.score.isna()]
    filled = draws.loc[:, holed.index, :]
    fitted = table.sample(1, pd.concat([holed] * 30))
    assert filled.score.mean() == pytest.approx(fitted.score.mean(), abs=0.05)
    assert filled.score.std() == pytest.approx(fitted.score.std(), rel=0.05)
    assert filled.passed.mean() == pytest.approx(fitted.passed.mean(), abs=0.025)


def test_one_draw_is_the_fitted_model_s():
    """The mean of 2,000 free cells varies by 0.022. With doubt it would by 0.085."""
    table, blank = survey(False)[1], pd.DataFrame({"age": np.zeros(2000)})
    assert np.std([table.sample(1, blank, random_state=k).score.mean() for k in range(12)]) < 0.045


def test_doubt_falls_with_the_rows_that_weights_stand_for():
    counted = pd.DataFrame({"coin": ["heads", "tails"] * 2, "hand": ["left"] * 2 + ["right"] * 2})
    table = quick(edges=[]).fit(counted, sample_weight=[25] * 4)
    heads = table.sample(DRAWS, pd.DataFrame({"hand": ["left"] * 400})).coin == "heads"
    expected = (0.25 / 100 + 0.25 / 400) ** 0.5
    assert heads.groupby(level="draw").mean().std() == pytest.approx(expected, rel=0.22)


@functools.cache
def trial():
    rng = np.random.default_rng(0)
    severity = rng.normal(size=600)
    treated = (rng.random(600) < 1 / (1 + np.exp(-severity))) * 1.0
    df = pd.DataFrame({"severity": severity, "treated": treated})
    df["pressure"] = severity - treated + rng.normal(size=600)
    df["cured"] = (rng.random(600) < 0.3 + 0.2 * treated) * 1.0
    edges = [(cause, effect) for cause in df.columns[:2] for effect in df.columns[2:]]
    return df, quick(edges=edges, epochs=10).fit(df)


@pytest.mark.slow
def test_counterfactuals_give_an_effect_the_error_of_a_regression():
    df, table = trial()
    rows = df[:200]
    effects = table.counterfactual(rows, {"treated": 1}, 80) - table.counterfactual(
        rows, {"treated": 0}, 80
    )
    found = effects.groupby(level="draw").mean().std()
    for name in ("pressure", "cured"):
        assert 0.7 < found[name] / least_squares(df, name, "severity", "treated")[1] ** 0.5 < 1.5


def test_a_counterfactual_infers_and_predicts_under_one_model():
    df, table = trial()
    rows = df[:30].assign(pressure=np.linspace(*df.pressure.quantile([0.001, 0.999]), 30))
    same = table.counterfactual(rows, rows[["treated"]], 5)
    assert_frame_equal(same.loc[4], rows)
    nearly = table.counterfactual(rows, rows[["severity"]] + 1e-6, 5)
    assert (nearly.pressure - same.pressure).abs().max() < 1e-3
    assert nearly.cured.equals(same.cured)


@pytest.mark.parametrize("network", [False, True])
def test_doubt_is_saved(network, tmp_path):
    df, table = survey(network)
    ar.save(table, tmp_path / "table.safetensors")
    assert_frame_equal(ar.load(tmp_path / "table.safetensors").sample(3, df), table.sample(3, df))


@pytest.mark.parametrize("name", ["table", "table-separate", "table-network"])
def test_a_table_saved_without_doubt_still_completes_rows(name):
    table = ar.load(Path(__file__).parents[1] / "saved" / f"1-{name}.safetensors")
    rows = table.sample(6)[list(table.types_)]
    holed = rows.mask(np.eye(*rows.shape, dtype=bool))
    assert table.sample(3, holed)[rows.columns].notna().all(axis=None)


@pytest.mark.parametrize("network", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_noise_follows_a_row_s_cells_and_not_its_place(network, count):
    df, table = survey(network)
    rows = df[df.score.isna()][:20]
    together = table.sample(count, rows)
    shuffled = table.sample(count, rows[::-1].reset_index(drop=True))
    assert np.allclose(shuffled.score.unstack().to_numpy()[:, ::-1], together.score.unstack())
    alone = pd.concat([table.sample(count, rows[k : k + 1]) for k in range(20)]).sort_index()
    assert alone.score.loc[0].std() > 0.5
    if not network:
        assert np.allclose(alone, together, atol=1e-3)
    assert table.sample(count, rows.iloc[[0] * 40]).score.loc[0].std() > 0.5


def test_other_given_cells_and_other_counterfactual_rows_get_other_noise():
    df, table = survey(False)
    assert np.std([table.sample(1, {"age": age}).score.item() for age in df.age[:20]]) > 0.5
    df, table = trial()
    rows = df[(df.treated == 0) & (df.cured == 0)][:30].assign(severity=np.arange(30) / 1e4)
    together = table.counterfactual(rows, {"treated": 1})
    alone = pd.concat([table.counterfactual(rows[k : k + 1], {"treated": 1}) for k in range(30)])
    assert np.allclose(alone, together) and alone.cured.nunique() == 2


def test_empty_rows_do_not_enter_the_score():
    table = quick().fit(df := pets())
    padded = df.reindex(range(-20, len(df)))
    weights = np.arange(len(padded)) + 1.0
    assert table.score(padded) == pytest.approx(table.score_samples(df).mean())
    expected = np.average(table.score_samples(df), weights=weights[20:])
    assert table.score(padded, sample_weight=weights) == pytest.approx(expected)
    with pytest.raises(ValueError, match="no rows to score"):
        table.score(padded[:20])


def test_the_models_of_a_network_are_centred_on_what_its_nodes_missed():
    """The model has not seen that the treated have 0.3 more, but the regression on it has."""
    df, table = trial()
    means = []
    for missed in (0, 0.3):
        own = copy.copy(table)
        x = table.encode(df.assign(pressure=df.pressure + missed * df.treated)).numpy()
        own._doubt = Doubt.fit(x, None, table.module_)
        means.append(
            own.counterfactual(df[df.treated == 0][:60], {"treated": 1}, 8).pressure.mean()
        )
    assert means[1] - means[0] == pytest.approx(0.3, abs=0.1)
