"""Counts, and numbers with many cells on one value, as children in the search."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from pyro_ar._search import imputation
from pyro_ar._search.regressions import CountModel, TobitModel
from pyro_ar._search.rows import ColumnData, FamilyData
from pyro_ar._search.scores import TwoPartModel, best_model

from .test_learn import learn
from .test_parts import NONE, rows_of


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def some_of(z):
    return torch.rand(z.shape) < 0.4


HEAPS = {
    "floored": lambda z: z.relu(),
    "capped": lambda z: z.clamp(max=0.5),
    "floored and rounded": lambda z: (3 * z.relu()).round(),
    "zero or skewed": lambda z: z.exp().masked_fill(some_of(z), 0),
    "zero amid the rest": lambda z: z.masked_fill(some_of(z), 0),
    "a code for no answer": lambda z: z.masked_fill(some_of(z), -999),
    "small counts": lambda z: torch.poisson((0.6 * z).exp()),
    "larger counts": lambda z: torch.poisson((1.5 + 0.4 * z).exp()),
}


@pytest.mark.parametrize("heap", HEAPS)
def test_two_causes_of_such_a_number_point_to_it(heap):
    a, b, noise = torch.randn(3, 1000)
    found = learn({"a": a, "b": b, "c": HEAPS[heap](a + b + 0.5 * noise)})
    assert set(found) == {("a", "c"), ("b", "c")}


def test_a_column_may_be_off_its_point_only_where_an_experiment_set_it():
    dose, noise = torch.randn(2, 600)
    is_set = torch.arange(600) < 300
    dose = dose * is_set
    weights = torch.stack([~is_set, torch.ones(600)], -1)
    assert learn({"dose": dose, "effect": dose + noise}, weights=weights) == [("dose", "effect")]


@pytest.mark.parametrize(
    ("heap", "kind"), [("capped", TobitModel), ("zero or skewed", TwoPartModel)]
)
def test_the_point_and_the_density_add_up_to_one(rng, heap, kind):
    x, noise = torch.randn(2, 1000)
    family = rows_of(rng, HEAPS[heap](x + noise).numpy(), x.numpy()).family(0, [1])
    model, column = best_model(family), family.child.column
    assert isinstance(model, kind)

    def probability(values):
        child = ColumnData(column, values, np.zeros(len(values)))
        parent = family.parents[0][np.full(len(values), x.abs().argmin())]
        return np.exp(model.log_prob(FamilyData(child, [parent], np.ones(len(values)))))

    end = column.point_mass - column.step / 2 if kind is TobitModel else 40
    grid = np.linspace(-40, end, 50_000)
    on_point = probability(np.array([column.point_mass]))[0]
    assert on_point == pytest.approx(stats.norm.sf(0.5) if kind is TobitModel else 0.4, abs=0.08)
    assert on_point + integrate.trapezoid(probability(grid), grid) == pytest.approx(1, abs=0.01)


def test_a_count_follows_the_negative_binomial_that_made_it(rng):
    x = rng.normal(size=4000)
    counts = rng.negative_binomial(2, 2 / (2 + np.exp(0.5 + 0.7 * x)))
    family = rows_of(rng, counts, x).family(0, [1])
    model, child = best_model(family), family.child
    assert isinstance(model, CountModel)
    found = model.log_prob(family) + child.codes * np.log(child.column.step)
    expected = stats.nbinom.logpmf(counts, 2, 2 / (2 + np.exp(0.5 + 0.7 * x)))
    assert np.abs(found - expected).mean() < 0.06


@pytest.mark.parametrize("set_by_experiment", [False, True])
def test_imputed_cells_fall_on_the_point_as_often_as_the_true_ones(rng, set_by_experiment):
    x, noise = rng.normal(size=(2, 6000))
    y = np.maximum(x + noise, 0)
    hidden = np.arange(6000) < 2400
    rows = rows_of(rng, np.where(hidden, np.nan, y), x)
    rows.weights[0, hidden] = not set_by_experiment
    for _ in range(5):
        rows = imputation.gibbs_imputation(rows, [frozenset([1]), NONE], rng)
    on_point = rows.cells[0].codes[hidden & (x > 0)] == 0
    assert on_point.mean() == pytest.approx(0.5 if set_by_experiment else 0.25, abs=0.06)
