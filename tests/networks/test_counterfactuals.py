"""Counterfactuals against closed forms, simulated mechanisms, and ``do``."""

import math

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from scipy import stats
from torch import nan, tensor
from torch.testing import assert_close

import pyro_ar as ar

from .. import reference
from ..samples import hide, randomize
from .test_networks import FINITE, KINDS, finite

LINE = ar.Real(components=1)
MIXED = {
    "label": ar.Nominal(3),
    "size": ar.Real(low=0, components=2),
    "count": ar.Integer(low=0, components=2),
    "coin": ar.Binary(),
    "kind": ar.Nominal(4),
}


def linear_chain(variable=LINE):
    """b = 2a + noise and c = a - 3b + noise, beside an unrelated d."""
    edges = [("a", "b"), ("a", "c"), ("b", "c")]
    kinds = dict.fromkeys("abcd", "linear")
    module = ar.BayesianNetworkModule(dict.fromkeys("abcd", variable), edges, conditionals=kinds)
    module.nodes[1].weight.data[:] = 2.0
    module.nodes[2].weight.data[:] = tensor([[1.0], [-3.0]])
    return module


def treated(outcome, probs):
    """A coin, and a finite outcome with these probabilities (2, K)."""
    module = ar.BayesianNetworkModule({"t": ar.Binary(), "y": outcome}, [("t", "y")])
    module.nodes[1].logits.data = tensor(probs).log()
    return module()


def shares(values, count):
    return values.long().bincount(minlength=count) / len(values)


@pytest.mark.parametrize("variable", [LINE, ar.Real(components=3, family="laplace")])
def test_linear_mechanisms_shift_a_row_even_if_it_is_far_out(variable):
    d = linear_chain(variable)()
    x = d.sample((50,))
    x[:2, 1] = tensor([-60.0, 60.0])
    change = (1.5 - x[:, :1]) * tensor([1.0, 2.0, -5.0, 0.0])
    assert_close(d.counterfactual(x, {"a": 1.5}), x + change)


@pytest.mark.parametrize(("p0", "p1"), [(0.2, 0.7), (0.6, 0.3)])
def test_a_binary_mechanism_is_monotone(p0, p1):
    """So these are Pearl's probabilities of sufficiency and of necessity."""
    d = treated(ar.Binary(), [[1 - p0, p0], [1 - p1, p1]])
    y = d.counterfactual(tensor([[0, 0], [0, 1]]), {"t": 1}, (20_000,))[..., 1]
    expected = [max(p1 - p0, 0) / (1 - p0), min(p1 / p0, 1)]
    assert y.mean(0).tolist() == pytest.approx(expected, abs=0.012)
    assert y[:, int(p1 > p0)].std() == 0


def test_a_label_follows_gumbel_noise_that_is_found_by_rejection():
    probs = [[0.5, 0.3, 0.2, 0.0], [0.1, 0.2, 0.3, 0.4]]
    gumbel = dist.Gumbel(0.0, 1.0).sample((100_000, 1, 4))
    before, after = (tensor(probs).log() + gumbel).argmax(-1).T
    x = tensor([[0, 0], [0, 1], [0, 2]])
    found = treated(ar.Nominal(4), probs).counterfactual(x, {"t": 1}, (20_000,))[..., 1]
    for label in range(3):
        expected = shares(after[before == label], 4)
        assert_close(shares(found[:, label], 4), expected, atol=0.015, rtol=0)
        assert (shares(found[:, label], 4)[expected == 0] == 0).all()


def test_an_ordered_value_is_spread_over_the_quantiles_that_it_covers():
    d = treated(ar.Integer(low=1, high=3), [[0.2, 0.5, 0.3], [0.4, 0.2, 0.4]])
    found = d.counterfactual(tensor([[0, 1], [0, 2], [0, 3]]), {"t": 1}, (5000,))[..., 1] - 1
    found = torch.stack([shares(own, 3) for own in found.T])
    assert_close(found, tensor([[1, 0, 0], [0.4, 0.4, 0.2], [0, 0, 1]]), atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_the_average_over_finite_rows_is_do(kind):
    d, rows = finite(kind)(), reference.all_rows(FINITE.values())
    policy = {"a": dist.Bernoulli(0.3)}
    found = d.counterfactual(hide(d.sample((5000,)), 0.3), policy)
    assert reference.chi_square(found, rows, d.do(policy).log_prob(rows).exp()) > 1e-3


def test_the_average_over_mixed_rows_is_do():
    edges = [(a, b) for k, a in enumerate(MIXED) for b in list(MIXED)[k + 1 :]]
    d = randomize(ar.BayesianNetworkModule(MIXED, edges, hidden=4), 0.7)()
    x = d.sample((3000,))
    found = d.counterfactual(x, {"label": 2})
    expected = d.do({"label": 2}).sample((3000,))

    def p_values(rows):
        summaries = [
            torch.cat([own[:, 1:], own[:, 1:2] * own[:, 2:]], -1) for own in (rows, expected)
        ]
        return stats.ks_2samp(*summaries, method="asymp").pvalue

    assert p_values(found).min() > 1e-3
    assert p_values(x).min() < 1e-6


@given(st.data())
def test_only_descendants_change_and_a_rows_own_value_changes_nothing(data):
    torch.manual_seed(0)
    names = data.draw(st.permutations(list(MIXED)))
    pairs = [(a, b) for k, a in enumerate(names) for b in names[k + 1 :]]
    edges = data.draw(st.lists(st.sampled_from(pairs), unique=True, max_size=5))
    module = ar.BayesianNetworkModule(MIXED, edges, hidden=2, context_features=1)
    d = randomize(module, 0.5)(torch.randn(3, 1))
    rows = data.draw(st.sampled_from([(), (2,)]))
    draws = data.draw(st.sampled_from([(), (0,), (2, 1)]))
    x = d.sample(rows).double()
    x[..., 1] += 1e-12  # which the model's float32 cannot hold
    name = data.draw(st.sampled_from(names))
    column = d.names.index(name)
    below = {name}
    for parent, child in sorted(edges, key=lambda edge: names.index(edge[0])):
        below |= {child} if parent in below else set()
    others = [k for k, own in enumerate(d.names) if own not in below]

    whole = x.expand(*draws, *x.shape)
    assert torch.equal(d.counterfactual(x, {name: x[..., column]}, draws), whole)
    found = d.counterfactual(x, {name: 1}, draws)
    assert torch.equal(found[..., others], whole[..., others])
    assert (found[..., column] == 1).all() and d.log_prob(found).isfinite().all()


def test_holes_are_drawn_given_the_row_as_it_was():
    module = linear_chain()
    module.nodes[2].weight.data[:] = 0.0
    found = module().counterfactual(tensor([nan, 3.0, 0.0, nan]), {"a": 0.0}, (4000,))
    # What is left of b is its noise, which takes a fifth of b = 2a + noise.
    assert found[:, 1].mean().item() == pytest.approx(3 / 5, abs=0.07)
    assert found[:, 1].std().item() == pytest.approx(math.sqrt(4 / 5), abs=0.07)
    assert found[:, 3].std().item() == pytest.approx(1, abs=0.07)


def test_a_row_keeps_its_noise_across_a_batch_of_values_and_its_own_weights(monkeypatch):
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 200)
    variables = {"dose": LINE, "cured": ar.Binary(), "level": LINE}
    edges = [("dose", "cured"), ("dose", "level")]
    kinds = dict.fromkeys(variables, "linear")
    module = ar.BayesianNetworkModule(variables, edges, conditionals=kinds)
    slopes = torch.linspace(1, 2, 30)
    module.nodes[1].weight.data[:] = 1.0
    del module.nodes[2].weight
    module.nodes[2].weight = slopes.view(30, 1, 1)
    doses = torch.linspace(-4, 4, 9)[:, None]
    found = module().counterfactual(tensor([0.0, nan, 1.0]), {"dose": doses}, (2,))
    assert found.shape == (2, 9, 30, 3)
    assert (found[..., 1].diff(dim=1) >= 0).all() and found[..., 1].std() > 0.4
    assert_close(found[..., 2], (1 + doses * slopes).expand(2, 9, 30))


def simulate(kind, dose, noise):
    """The rows that a dose (N,) and some noise (2, N) give, by curved mechanisms."""
    if kind == "additive":
        level = 2 * (1.5 * dose).sin() + 0.5 * noise[0]
        outcome = 0.5 * level**2 + dose + 0.5 * noise[1]
    else:
        level = (2 + dose.tanh()) * (0.3 * noise[0]).exp()
        outcome = (1 + 0.5 * level + 0.25 * dose**2) * (0.3 * noise[1]).exp()
    return torch.stack([dose, level, outcome], -1)


CURVED = [("dose", "level"), ("dose", "outcome"), ("level", "outcome")]


@pytest.mark.parametrize("kind", ["additive", "multiplicative"])
@pytest.mark.slow
def test_a_fitted_network_recovers_the_true_counterfactuals(kind):
    module = ar.BayesianNetworkModule(
        dict.fromkeys(["dose", "level", "outcome"], ar.Real()), CURVED
    )
    dose, *noise = torch.randn(3, 5000)
    ar.fit(module, simulate(kind, dose, noise), progress=False)
    dose, *noise = torch.randn(3, 500)
    truth = simulate(kind, torch.full((500,), 0.5), noise)[:, 1:]
    found = module().counterfactual(simulate(kind, dose, noise), {"dose": 0.5})[:, 1:]
    assert ((found - truth).square().mean(0).sqrt() < truth.std(0) / 4).all()


@pytest.mark.parametrize(
    ("x", "do", "error", "message"),
    [
        ([0, 1], {"z": 1}, ValueError, "unknown node 'z'"),
        ([0, 1], {"t": 2}, ValueError, "node 't' was given 2"),
        ([0, 1], [("t", 1)], TypeError, "do must map node names"),
        ([0, 3], {"t": 1}, ValueError, "node 'y' .* holds 3"),
        ([0, 1, 1], {"t": 1}, ValueError, r"\(3,\)"),
        ([[0, 1], [0, 0]], {"t": 1}, ValueError, "row 1 has probability zero"),
        ([[0, 1]] * 2, {"t": torch.ones(3)}, ValueError, "the rows and the values of do"),
    ],
)
def test_bad_input(x, do, error, message):
    with pytest.raises(error, match=message):
        treated(ar.Binary(), [[0.0, 1.0], [0.5, 0.5]]).counterfactual(tensor(x), do)


def shop(rows, seed, price=None):
    """A frame of several kinds of column, and the same rows at another price if one is given."""
    rng = np.random.default_rng(seed)
    own = rng.uniform(1, 3, rows).round(1)
    price = own if price is None else np.full(rows, price)
    revenue = 50 - 10 * price + 3 * rng.normal(size=rows)
    columns = {
        "id": [f"order {k}" for k in range(rows)],
        "town": pd.Categorical(rng.choice(["Ayr", "Bath"], rows)),
        "price": price,
        "revenue": revenue,
        "visits": (80 - 20 * price + 5 * rng.normal(size=rows)).round().astype(int),
        "mood": np.where(price + 0.3 * rng.logistic(size=rows) < 2, "glad", "cross"),
        "paid": pd.Timestamp("2024-01-01") + pd.to_timedelta((10 * price).round(), "D"),
    }
    return pd.DataFrame(columns, index=pd.Index(np.arange(rows) % (rows - 1), name="till"))


@pytest.fixture(scope="module")
def table():
    edges = [("price", name) for name in ["revenue", "visits", "mood", "paid"]]
    options = {"types": {"id": "ignore"}, "hidden": 8, "epochs": 25, "random_state": 0}
    return ar.TableDensity(edges=edges, **options).fit(shop(600, 0))


def test_a_table_gives_each_row_its_own_outcome(table):
    df, truth = shop(600, 0), shop(600, 0, price=1.5)
    found = table.counterfactual(df, {"price": 1.5})
    assert found.index.names == ["draw", "till"]
    assert (found.dtypes == df.dtypes).all()
    found = found.loc[0]
    assert_frame_equal(found[["id", "town", "price"]], truth[["id", "town", "price"]])
    for name in ["revenue", "visits"]:  # the rows at the ends of the range among them
        assert (found[name] - truth[name]).std() < truth[name].std() / 3
        assert (found[name] - truth[name]).abs().max() < 2.5 * truth[name].std()
    assert (found.mood == truth.mood).mean() > 0.75
    assert (found.mood[(df.mood == "glad") & (df.price > 1.5)] == "glad").all()
    assert (found.paid - truth.paid).abs().median() <= pd.Timedelta(days=1)


def test_a_table_returns_rows_whose_own_values_are_set(table):
    df = shop(20, 1).assign(note="kept").iloc[:, ::-1]
    df["revenue"] *= -1  # beyond its bound of 0, which matters only if the cell is to change
    found = table.counterfactual(df, df[["price", "town"]], n=2)
    assert_frame_equal(found.loc[1], df)
    assert found.index.equals(table.sample(2, given=df).index)
    assert_frame_equal(table.counterfactual(df[:1], {"price": df.price.iloc[0]}).loc[0], df[:1])
    assert table.counterfactual(df[:0], {"price": 2}).shape == (0, 8)
    assert table.counterfactual(df, {"price": 2}, n=0).shape == (0, 8)
    with pytest.warns(UserWarning, match="'revenue' is beyond its training range in 20 of 20"):
        table.counterfactual(df, {"price": 1.55})


def test_a_table_draws_holes_and_repeats_its_draws(table):
    df = shop(600, 0)[:3].assign(price=[np.nan, 2, 2], mood=["glad", None, "glad"])
    found = table.counterfactual(df, {"town": "Ayr"}, n=50)
    assert found.notna().all().all() and (found.town == "Ayr").all()
    assert found.price.xs(0, level="till").mean() == pytest.approx(
        shop(600, 0).price[0].iloc[0], abs=0.2
    )
    assert_frame_equal(found, table.counterfactual(df, {"town": "Ayr"}, n=50))


def test_a_table_refuses_what_it_cannot_answer(table):
    df = shop(20, 1)
    for do, message in [
        ({"cost": 1}, "unknown column 'cost'"),
        ({"id": "x"}, "'id', which is left out"),
        ({"price": pd.Interval(1, 2)}, "to one value"),
        ({"town": "Cork"}, "unseen label 'Cork'"),
        (df[["price"]][::-1], "the same index"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.counterfactual(df, do)
    orderless = ar.TableDensity(epochs=1, hidden=2).fit(df[["price", "town"]])
    with pytest.raises(ValueError, match="needs a causal graph"):
        orderless.counterfactual(df, {"price": 2})
