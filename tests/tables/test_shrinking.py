"""Answers keep what the rows clearly show, and find nothing in noise."""

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_ar as ar
from pyro_ar._training.likelihood import Likelihood

EDGES = [("severity", "treated"), ("severity", "pressure"), ("treated", "pressure")]


def fit(df, **options):
    return ar.TableDensity(random_state=0, **options).fit(df)


def interaction(y, a, b):
    return np.linalg.lstsq(np.column_stack([np.ones(len(y)), a, b, a * b]), y)[0][-1]


def trial(difference):
    """The standard error of the difference is 0.47."""
    rng = np.random.default_rng(0)
    severity, noise = rng.normal(size=(2, 1500))
    treated = (rng.logistic(size=1500) < 1.2 * severity).astype(int)
    pressure = 135 + 8 * severity - treated * (4 - difference * severity) + 8 * noise
    return pd.DataFrame({"severity": severity, "treated": treated, "pressure": pressure})


def difference_of_effects(table):
    patients = pd.DataFrame({"severity": [1.0, 1, -1, -1], "treated": [1, 0, 1, 0]})
    return table.query("pressure", patients, quantiles=[])["mean"] @ [1, -1, -1, 1] / 2


@pytest.mark.slow
@pytest.mark.parametrize("edges", [None, EDGES])
def test_an_effect_that_differs_between_patients_is_kept(edges):
    df = trial(3)
    right = interaction(df.pressure, df.severity, df.treated)
    assert difference_of_effects(fit(df, edges=edges)) == pytest.approx(right, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("edges", [None, EDGES])
def test_an_effect_that_is_the_same_for_all_stays_so(edges):
    assert abs(difference_of_effects(fit(trial(0), edges=edges))) < 0.9


@pytest.mark.slow
def test_completions_keep_an_interaction():
    """Those of a Gaussian keep 0.6 of what the exact conditional's do."""
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 1000))
    y = (x + z + x * z) / 2 + noise
    hole = rng.logistic(size=1000) < y - 0.5
    df = pd.DataFrame({"x": np.where(hole, np.nan, x), "z": z, "y": y})
    ours = fit(df).sample(40, given=df).x.to_numpy().reshape(40, -1)
    slope = (1 + z) / 2
    variance = 1 / (1 + slope**2)
    exact = slope * (y - z / 2) * variance + variance**0.5 * rng.normal(size=ours.shape)
    found, right = (
        np.mean([interaction(y, own, z) for own in draws])
        for draws in (ours, np.where(hole, exact, x))
    )
    assert found == pytest.approx(right, rel=0.12)


def sales(count):
    """With 300 by phone, of which 81 are returned."""
    rng = np.random.default_rng(0)
    channel = np.append(rng.integers(2, size=count - 300), [2] * 300)
    returned = rng.random(count) < np.array([0.05, 0.12, 0])[channel]
    returned[-81:] = True
    return np.column_stack([channel, returned])


@pytest.mark.slow
def test_a_rare_group_in_a_large_table_has_its_own_rate():
    channel, returned = sales(100_000).T
    names = np.array(["shop", "web", "phone"])
    table = fit(pd.DataFrame({"channel": names[channel], "returned": returned > 0}))
    assert table.query("returned", {"channel": "phone"})[True] == pytest.approx(0.27, abs=0.045)


@pytest.mark.parametrize("weighted", [False, True])
def test_rare_rows_are_drawn_often_and_count_as_before(weighted, monkeypatch):
    batches, seen = Likelihood.batches, []
    monkeypatch.setattr(Likelihood, "batches", lambda self: seen.extend(batches(self)) or seen)
    x = torch.tensor(sales(60_000)).float()
    weights = 0.5 + x[:, 1] * weighted
    variables = {"channel": ar.Nominal(3), "returned": ar.Binary()}
    module = ar.BayesianNetworkModule(variables, [("channel", "returned")])
    ar.fit(module, x, weights=weights, validation=None, epochs=1, batch_size=6000, progress=False)
    drawn = torch.cat([batch.cells.known for batch in seen])
    counted = torch.cat([batch.weight for batch in seen])
    rare = drawn[:, 0] == 2
    assert rare.sum() > 2 * 300
    expected = float(weights[-300:].sum() / weights.mean())
    assert counted[rare].sum().item() == pytest.approx(expected, rel=0.03)
    assert counted.sum().item() == pytest.approx(60_000, rel=0.01)


@pytest.mark.slow
def test_intervals_from_few_rows_cover():
    """Skewed columns that share a factor, which the networks soon learn by heart."""
    rng = np.random.default_rng(0)
    df = pd.DataFrame(np.exp(0.6 * (rng.normal(size=(1150, 1)) + rng.normal(size=(1150, 8)))))
    table, new = fit(df[:150]), df[150:]
    answers = (table.query(name, new, quantiles=[0.05, 0.95]) for name in df)
    covered = [new[name].between(a["5%"], a["95%"]) for name, a in zip(df, answers, strict=True)]
    assert np.mean(covered) == pytest.approx(0.9, abs=0.03)
