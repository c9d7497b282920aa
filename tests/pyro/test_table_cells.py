"""The site with a column's name holds its cell, be that a spike, a copy or a hole."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors
import torch
from pandas.testing import assert_frame_equal
from pyro import infer, poutine
from pyro.contrib.autoname import scope
from pyro.infer.mcmc.util import initialize_model
from torch.testing import assert_close

import pyro_ar as ar

SAVED = Path(__file__).parents[1] / "saved"
nan = torch.nan


def bills():
    rng = np.random.default_rng(0)
    billed, other, refund = rng.uniform(10, 100, (3, 600)).round(2)
    ages = rng.integers(20, 60, 600)
    return pd.DataFrame(
        {
            "billed": billed,
            "paid": np.where(rng.random(600) < 0.9, billed, other),
            "refund": np.where(rng.random(600) < 0.7, 0, refund),
            "visits": rng.negative_binomial(1, 0.25, 600),
            "age": np.where(rng.random(600) < 0.15, ages // 10 * 10, ages),
            "due": rng.choice(pd.date_range("2023-01-01", "2024-12-31", freq="SMS"), 600),
            "fee": 25.0,
        }
    )


@pytest.fixture(scope="module")
def table():
    return ar.TableDensity(hidden=4, epochs=12, random_state=0).fit(bills())


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def weighed(model, count=5000):
    """Draws from the prior, and the log-weight that the observed sites give each."""
    pyro.set_rng_seed(0)
    with poutine.trace() as traced, pyro.plate("draws", count):
        row = model()
    traced.trace.compute_log_prob()
    sites = [traced.trace.nodes[name] for name in traced.trace.observation_nodes]
    return row, sum(site["log_prob"] for site in sites)


def test_decoded_draws_agree_with_sample(table):
    prior = table.sample_sites
    draws = infer.WeighedPredictive(prior, guide=prior, num_samples=8000, parallel=True)()
    assert draws.log_weights.abs().max() < 1e-9
    found = table.decode(torch.stack([draws.samples[column] for column in bills()], -1))

    def shares(rows):
        tests = [rows.refund == 0, rows.paid == rows.billed, rows.visits == 0, rows.visits == 1]
        return [test.mean() for test in [*tests, rows.age % 10 == 0, rows.age == 59]]

    assert shares(found) == pytest.approx(shares(table.sample(8000)), abs=0.02)
    assert found.due.dt.day.isin([1, 15]).all() and (found.fee == 25).all()
    assert (found.billed == found.billed.round(2)).all()


def test_decode_keeps_the_cells_of_rows_unlike_any_in_training(table):
    new = bills()[:2].assign(billed=[12.345, 500.0], due=pd.to_datetime(["2023-03-07 10:20"] * 2))
    assert_frame_equal(table.decode(table.encode(new)), new, check_dtype=False, check_exact=True)


@pytest.mark.parametrize("handler", [pyro.condition, pyro.do])
@pytest.mark.parametrize("name", ["refund", "paid", "billed"])
def test_a_handler_sets_the_cell(table, handler, name):
    with pyro.plate("draws", 50):
        row = handler(table.sample_sites, {name: torch.tensor(30.1)})()
    assert (row[name] == 30.1).all()


@pytest.mark.parametrize("seen", [{"paid": 50.0}, {"refund": 0.0}, {"refund": 30.0, "visits": 2}])
def test_condition_weighs_as_obs_does_under_any_scope(table, seen):
    expected = weighed(lambda: table.sample_sites(seen), 50)[1]
    values = {name: number(value) for name, value in seen.items()}
    scoped = {f"shop/{name}": value for name, value in values.items()}
    assert expected.std() > 0
    assert_close(weighed(pyro.condition(table.sample_sites, values), 50)[1], expected)
    model = pyro.condition(scope(table.sample_sites, prefix="shop"), scoped)
    assert_close(weighed(model, 50)[1], expected)


@pytest.mark.slow
def test_an_observed_copy_tells_about_its_source_as_it_does_in_the_table(table):
    row, log_weights = weighed(lambda: table.sample_sites({"paid": 50.0}), 20_000)
    found = log_weights.softmax(0) @ ((row["billed"] - 50).abs() < 1).double()
    billed = (torch.arange(9001, dtype=torch.float64) + 1000) / 100
    billed = billed[(bills().billed.min() <= billed) & (billed <= bills().billed.max())]
    rows = table.encode(bills()[:1]).repeat(len(billed), 1)
    rows[:, 0], rows[:, 1] = billed, 50
    exact = table.module_().log_prob_by_variable(rows)[:, :2].sum(-1).softmax(0)
    exact = exact[(billed - 50).abs() < 1].sum()
    assert exact > 0.5 and found == pytest.approx(exact.item(), abs=0.04)


@pytest.mark.parametrize("by_handler", [False, True])
def test_nuts_starts_a_source_on_its_observed_copy(table, by_handler):
    paid = number([30, 70] if by_handler else [30, 70, nan])

    def model(obs=None):
        with pyro.plate("rows", len(paid)):
            table.sample_sites(obs)

    seen = {"paid": paid}
    observed = pyro.condition(model, seen) if by_handler else lambda: model(seen)
    start, _, transforms, _ = initialize_model(observed)
    assert_close(transforms["billed"].inv(start["billed"])[:2], paid[:2], atol=0.1, rtol=0)
    assert start["billed"].isfinite().all()


def test_observed_cells_have_the_tables_own_odds(table):
    """Between a copy, a number one cent from it and a far one, and among counts."""
    rows = table.encode(bills()[:1]).repeat(3, 1)
    rows[:, 0], rows[:, 1] = 50, number([50, 50.01, 80])
    counts = rows[:1].repeat(4, 1)
    counts[:, 3] = number([0, 1, 2, 3])
    for x, column, name in [(rows, 1, "paid"), (counts, 3, "visits")]:
        with poutine.trace() as traced:
            table.sample_sites(dict(zip(bills(), x.T, strict=True)))
        site = traced.trace.nodes[name]
        exact = table.module_().log_prob_by_variable(x)[:, column]
        assert_close(site["fn"].log_prob(site["value"]).diff(), exact.diff(), atol=0.15, rtol=0)


def test_holes_in_every_kind_of_column(table):
    x = table.encode(bills()[:40])
    x[torch.rand(x.shape) < 0.4] = nan

    def model():
        with pyro.plate("rows", len(x)):
            return table.sample_sites(dict(zip(bills(), x.T, strict=True)))

    rows = torch.stack([*model().values()], -1)
    assert torch.equal(rows[:, :-1], rows.where(x.isnan(), x)[:, :-1]) and (rows[:, -1] == 25).all()
    start, potential, _, _ = initialize_model(model)
    assert set(start) == {f"{name}_unobserved" for name in bills().columns[:-1]}
    start = {name: torch.zeros_like(value).requires_grad_() for name, value in start.items()}
    slopes = torch.stack(torch.autograd.grad(potential(start), list(start.values())), -1)
    holes = x[:, :-1].isnan()
    assert slopes[~holes].abs().max() < 1e-9 and slopes[holes].isfinite().all()


def test_a_hole_in_a_column_with_points_is_drawn_as_an_unobserved_cell_is(table):
    refund = number([nan, 30]).repeat(2000)
    with pyro.plate("rows", 4000):
        row = table.sample_sites({"refund": refund})
    expected = (table.sample(4000).refund == 0).mean()
    assert (row["refund"][::2] == 0).double().mean() == pytest.approx(expected, abs=0.04)


def test_a_series_holds_cells_as_a_frame_does(table):
    df = bills()[5:9].astype({"visits": "Int64"})
    df.iloc[0] = None
    with pyro.plate("rows", 4):
        row = table.sample_sites(dict(df))
    found = table.decode(torch.stack([*row.values()], -1))
    assert found.notna().all(axis=None)
    assert_frame_equal(found[1:], bills()[6:9].set_axis(found.index[1:]))


def test_a_counted_copy_pins_its_source():
    rng = np.random.default_rng(0)
    ordered = rng.poisson(12, 300)
    df = pd.DataFrame(
        {"ordered": ordered, "sent": np.where(rng.random(300) < 0.8, ordered, 30 - ordered)}
    )
    table = ar.TableDensity(hidden=2, epochs=10, random_state=0).fit(df)
    row, log_weights = weighed(lambda: table.sample_sites({"sent": 10}))
    found = log_weights.softmax(0) @ (row["ordered"].round() == 10).double()
    orders = torch.arange(ordered.min(), ordered.max() + 1).double()
    rows = torch.stack([orders, torch.full_like(orders, 10)], -1)
    exact = table.module_().log_prob(rows).softmax(0)[orders == 10].item()
    assert exact > 0.3 and found == pytest.approx(exact, abs=0.06)


def test_the_sites_follow_changes_to_the_cells_and_to_the_module():
    """What one run works out may serve the next, but only if nothing that it came from differs."""
    table = ar.load(SAVED / "sites-table.safetensors")
    billed = torch.full((300,), 20.0, dtype=torch.float64)

    def copies():
        with pyro.plate("rows", 300):
            return (table.sample_sites({"billed": billed})["paid"] == billed).double().mean()

    assert copies() > 0.6
    billed += 30
    assert copies() > 0.6
    table.module_.output_bias.data.zero_()
    assert copies() < 0.5
    table.module_.float()
    assert {cell.dtype for cell in table.sample_sites().values()} == {torch.float32}


@pytest.mark.parametrize("fee", [25, 0])
def test_a_constant_number_may_be_given_as_itself_or_as_its_code(table, fee):
    row, log_weights = weighed(lambda: table.sample_sites({"fee": fee}), 2)
    assert row["fee"] == 25 and (log_weights == 0).all()
    rows = table.encode(bills()[:2])
    rows[:, -1] = fee
    assert_frame_equal(table.decode(rows), bills()[:2])
    with pytest.raises(ValueError, match=r"'fee' was given 24, expected one of \[25.0\]"):
        table.sample_sites({"fee": 24})


def test_columns_may_be_named_like_the_helper_sites():
    df = bills()[["refund"]].assign(refund_point=[0, 1] * 300, refund_unobserved=["a", "b"] * 300)
    table = ar.TableDensity(hidden=2, epochs=1, random_state=0).fit(df)
    trace = poutine.trace(table.sample_sites).get_trace()
    assert set(trace) == {"_INPUT", "_RETURN", *df, "refund_point_", "refund_unobserved_"}


def saved_guide(kind):
    """A model whose sites held no cells when the guide was saved, its state, and its summaries."""
    table = ar.load(SAVED / "sites-table.safetensors")

    def model():
        row = table.sample_sites()
        pyro.sample("kept", dist.Normal(row["paid"] - row["refund"], 10.0), obs=torch.tensor(20.0))

    with safetensors.safe_open(SAVED / "sites-guides.safetensors", "pt") as file:
        keys = [key for key in file.keys() if key.startswith(kind)]  # noqa: SIM118
        state = {key.split("/")[1]: file.get_tensor(key) for key in keys}
        return model, state, json.loads(file.metadata()["summaries"])[kind]


RENAMED = {"paid": "paid_unobserved", "refund": "refund_unobserved"}


@pytest.mark.slow
def test_an_auto_nade_from_an_earlier_release_draws_the_same_cells():
    model, state, moments = saved_guide("nade")
    guide = ar.AutoNADE(model, hidden=3)
    guide()
    guide.load_state_dict(state)
    with torch.no_grad(), pyro.plate("draws", 10_000):
        draws = guide()
    assert (draws.pop("fee") == 25).all() and moments.pop("fee") == [0, 0]
    for name, (mean, deviation) in moments.items():
        found = draws[RENAMED.get(name, name)].double()
        assert [found.mean(), found.std()] == pytest.approx([mean, deviation], abs=0.05 * deviation)


def test_an_auto_normal_from_an_earlier_release_loads_once_its_keys_are_renamed():
    model, state, medians = saved_guide("normal")
    guide = infer.autoguide.AutoNormal(poutine.block(model, expose=["billed", *RENAMED.values()]))
    guide()
    for old, new in RENAMED.items():
        state = {re.sub(rf"\b{old}(?=$|_unconstrained$)", new, k): v for k, v in state.items()}
    guide.load_state_dict(state)
    expected = {RENAMED.get(name, name): median for name, median in medians.items()}
    assert {name: value.item() for name, value in guide.median().items()} == pytest.approx(expected)
