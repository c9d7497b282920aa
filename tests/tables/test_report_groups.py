"""A report names the label whose rows the model gets wrong, and no other."""

import functools

import numpy as np
import pandas as pd
import pytest

import pyro_ar as ar
from pyro_ar._tables.report.groups import Groups
from pyro_ar._tables.report.summary import GROUP_CHANCE

SEGMENTS = np.array(["retail", "trade", "vip"])


def customers(count, seed, vips=0.03):
    rng = np.random.default_rng(seed)
    k = rng.choice(3, count, p=[0.6, 0.4 - vips, vips])
    age, noise = rng.normal(size=(2, count))
    return pd.DataFrame(
        {
            "segment": SEGMENTS[k],
            "age": age,
            "spend": k + age + 0.5 * noise,
            "left": rng.random(count) < np.array([0.3, 0.2, 0.1])[k],
        }
    )


@functools.cache
def fitted(network):
    edges = [("segment", "spend"), ("age", "spend"), ("segment", "left")] if network else None
    return ar.TableDensity(edges=edges, epochs=12, random_state=0).fit(customers(3000, 0))


def group_lines(report):
    """What follows the heading of the predictions' line and of the draws', if there is one."""
    faults = " ".join(str(report).split()).split(" - ")
    lines = dict(
        fault.split(" worse than by counting, for rows where: ")
        for fault in faults
        if "counting" in fault
    )
    return lines.get("Predicted"), lines.get("Drawn")


@pytest.mark.parametrize("network", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_rare_label_is_named_once_its_rows_change(network):
    df = customers(6000, 1)
    assert str(fitted(network).report(df)).startswith("No fault found")
    df.loc[df.segment == "vip", "left"] ^= True
    predicted, drawn = group_lines(fitted(network).report(df))
    assert predicted.startswith("segment is vip (left)") and drawn.startswith(
        "segment is vip (left)"
    )
    assert "retail" not in predicted + drawn


def test_a_wrong_slope_within_a_label_is_a_fault_of_prediction():
    df = customers(6000, 1)
    df.loc[df.segment == "vip", "age"] *= -1
    predicted, drawn = group_lines(fitted(False).report(df))
    assert predicted.startswith("segment is vip (") and drawn is None


def test_a_label_that_is_drawn_too_often():
    _, drawn = group_lines(fitted(False).report(customers(20_000, 1, vips=0.004)))
    assert drawn.startswith("segment is vip (its share)")


def test_a_model_that_counts_its_training_rows_raises_no_alarm():
    """However few they are beside the held-out ones."""
    columns = fitted(False)._layout.columns
    encode = fitted(False)._layout.encode
    for seed in range(10):
        train, real = (encode(customers(count, [seed, count])) for count in (3000, 30_000))
        groups = Groups(columns, real)
        gaps = groups.drawn_gaps(train.repeat(10, 0), groups.balanced(2000)[0])
        assert len(gaps) == 5 * 5 and min(gap.chance for gap in gaps) > GROUP_CHANCE
