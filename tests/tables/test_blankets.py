"""A network's cell given the rest of its row, against sums over every value of the joint."""

import functools
import math

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_ar._tables.report.predictions import evaluate

from .test_tables import quick

EDGES = [("kind", "a"), ("a", "b"), ("b", "c"), ("kind", "c"), ("c", "d")]


@functools.cache
def network():
    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=400)
    a = np.where(rng.random(400) < 0.3, 0, 5 + kind + rng.normal(size=400)).round(2)
    b = (a + 0.2 * rng.normal(size=400)).round(1)
    c = rng.poisson(1 + kind + b.clip(0))
    df = pd.DataFrame({"kind": np.array(list("xyz"))[kind], "a": a, "b": b, "c": c, "d": c > 4})
    return quick(edges=EDGES, epochs=3, particles=2000).fit(df), df[:6]


def values_of(table, k):
    variable = table.module_.variables[k]
    if not variable.scaled:
        return torch.arange(variable.states).double()
    grid = variable.statistics(torch.zeros(1).double()).grid
    usual = variable.usual_places  # and enough beyond them to hold the mass of an open end
    margin = len(usual) // 2
    return grid.numbered(torch.arange(max(usual.start - margin, 0), usual.stop + margin)).unique()


def log_width(table, x, k):
    """What turns the score of a cell into its probability."""
    variable = table.module_.variables[k]
    return variable.statistics(x).locate(x[..., k]).point_width.log() if variable.scaled else 0


def probabilities(table, x, k, hole=None):
    """Those (V, N) of each value of column k, with a hole in another summed out."""
    rows = x.expand(len(values_of(table, k)), *x.shape).clone()
    rows[..., k] = values_of(table, k)[:, None]
    rows = rows.expand(1 if hole is None else len(values_of(table, hole)), *rows.shape).clone()
    if hole is not None:
        rows[..., hole] = values_of(table, hole)[:, None, None]
    with torch.no_grad():
        widths = sum(log_width(table, rows, column) for column in range(5))
        return (table.module_().log_prob(rows) + widths).logsumexp(0).softmax(0)


@pytest.mark.parametrize("k", range(5))
def test_a_cell_against_the_others_is_its_share_of_the_joint(k):
    table, df = network()
    x = table.encode(df)
    is_own = torch.isclose(values_of(table, k)[:, None], x[:, k])
    expected = (probabilities(table, x, k) * is_own).sum(0).log() - log_width(table, x, k)
    np.testing.assert_allclose(table.explain(df, against="others").iloc[:, k], expected, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("k, hole", [(1, None), (1, 0), (2, 3), (3, 4), (3, 1), (0, 3), (4, 3)])
def test_the_reports_predictions_sum_holes_out(k, hole):
    table, df = network()
    x = table.encode(df)
    probs, values = probabilities(table, x, k, hole), values_of(table, k)[:, None]
    counted = values <= x[:, k] if table.module_.variables[k].scaled else values == x[:, k]
    rows = x.numpy().copy()
    if hole is not None:
        rows[:, hole] = math.nan
    found = evaluate(table._answers(), rows, k, rows[None, :, k])[0]
    np.testing.assert_allclose(found, (probs * counted).sum(0), atol=0.04)
