"""Questions that show few cells, against Bayes' rule over the model's own joint distribution."""

import functools

import numpy as np
import pandas as pd
import pytest

from .test_tables import quick


@functools.cache
def customers():
    """After one epoch, the networks' direct predictions are far from agreeing with each other."""
    rng = np.random.default_rng(0)
    k = rng.choice(3, 1500, p=[0.7, 0.2, 0.1])
    df = pd.DataFrame(
        {
            "segment": np.array(["retail", "large", "vip"])[k],
            "left": rng.random(1500) < np.array([0.3, 0.05, 0.8])[k],
            "visits": rng.poisson(np.array([2, 8, 15])[k]),
            "spend": 2.0 * k + rng.normal(size=1500),
        }
    )
    table = quick(epochs=3).fit(df)
    return table, table.sample(50_000)


@pytest.mark.parametrize("visits", [10, pd.Interval(9, 13, "both")])
def test_query_probability_and_sample_give_the_share_among_free_draws(visits):
    table, free = customers()
    given = {"visits": visits}
    values = range(9, 14) if isinstance(visits, pd.Interval) else np.ravel(visits)
    kept, drawn = free[free.visits.isin(values)], table.sample(4000, given)
    left = table.query("left", given)[True]
    assert table.probability({"left": True}, given) == pytest.approx(left, abs=1e-3)
    assert drawn.visits.isin(values).all()
    for rows in (kept, drawn):
        assert rows.left.mean() == pytest.approx(left, abs=4 * 0.5 / len(rows) ** 0.5)
        spend = table.query("spend", given)["mean"]
        assert rows.spend.mean() == pytest.approx(spend, abs=4 * rows.spend.sem())


def test_a_frame_s_rows_get_the_answers_of_single_questions():
    table = customers()[0]
    df = pd.DataFrame(
        {
            "segment": [None, "vip", None, None, "large"],
            "left": [None, None, True, None, None],
            "visits": [10, 3, 7, 14, None],
        }
    )
    for column in ("left", "spend"):
        single = [
            table.query(column, row.drop(column, errors="ignore")) for _, row in df.iterrows()
        ]
        assert np.allclose(table.query(column, df), single, atol=1e-3)
    left = table.sample(1000, df).left.groupby(level=1).mean().drop(2)
    assert np.allclose(left, table.query("left", df)[True].drop(2), atol=0.07)
