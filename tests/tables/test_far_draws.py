"""Draws stay where a table's rows are: near their group, and in their clusters."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

from .test_small_tables import fit


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.slow
def test_a_few_far_draws_do_not_set_the_deviation_of_a_skewed_amount(rng):
    """The largest amounts of the other groups lie hundreds of this group's deviations away."""
    k = rng.choice(3, 4000, p=[0.7, 0.2, 0.1])
    spend = np.exp(np.array([4, 6, 7.5])[k] + np.array([0.3, 0.9, 0.5])[k] * rng.normal(size=4000))
    df = pd.DataFrame({"segment": np.array(["retail", "large", "vip"])[k], "spend": spend.round(2)})
    found = fit(df).query("spend", {"segment": "retail"})["std"]
    assert found == pytest.approx(spend[k == 0].std(), rel=0.3)


@pytest.mark.slow
def test_a_rule_that_a_few_rows_break_is_broken_in_a_few_draws(rng):
    x = rng.normal(100, 20, 2000)
    y = np.where(np.arange(2000) < 30, rng.normal(200, 40, 2000), rng.normal(2 * x, 0.2))
    rows = fit(pd.DataFrame({"x": x, "y": y})).sample(20_000)
    assert ((rows.y - 2 * rows.x).abs() > 2).mean() == pytest.approx(0.015, rel=0.5)


@pytest.mark.parametrize("count, rows", [(4, 400), pytest.param(25, 2500, marks=pytest.mark.slow)])
def test_points_stay_in_their_towns(rng, count, rows):
    towns = np.c_[rng.uniform(40, 55, count), rng.uniform(-5, 25, count)]
    points = towns[rng.integers(count, size=rows)] + 0.05 * rng.normal(size=(rows, 2))
    table = fit(pd.DataFrame(points, columns=["north", "east"]).round(5))
    with pyro.plate("rows", 2000):
        sites = torch.stack(list(table.sample_sites().values()), -1)
    for drawn in (table.sample(2000).to_numpy(), sites.numpy()):
        assert (np.linalg.norm(drawn[:, None] - towns, axis=-1).min(1) < 0.2).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.05, 0.5])
def test_clusters_do_not_blur_a_line_within_them(rng, noise):
    x = 10 * rng.integers(6, size=400) + rng.normal(size=400)
    rows = fit(pd.DataFrame({"x": x, "y": x + noise * rng.normal(size=400)})).sample(4000)
    assert (rows.y - rows.x).std() == pytest.approx(noise, rel=0.2)


def test_heaps_follow_the_prediction(rng):
    """Most masses are written to the nearest 50 grams. Those of other lengths must not be drawn."""
    length = rng.normal(200, 14, 600)
    step = np.where(rng.random(600) < 0.7, 50, 25)
    mass = (20 * length + 60 * rng.normal(size=600)) // step * step
    table = fit(pd.DataFrame({"length": length, "mass": mass}), epochs=1)
    assert table.query("mass", {"length": 220})["std"] == pytest.approx(62, rel=0.25)
