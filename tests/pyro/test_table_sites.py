"""A table's sites against the rows that the table itself draws and scores."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from pyro import infer, poutine
from pyro.infer.mcmc.util import initialize_model
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._pyro.guides import prior_traces

SAVED = Path(__file__).parents[1] / "saved"
NUMBERS = ["grams", "price", "refund"]
MOVED = ["grams", "price", "refund_unobserved"]


def orders():
    rng = np.random.default_rng(0)
    large = rng.random(400) < 0.4
    grams = 3000 + 2000 * large + 300 * rng.standard_normal(400)
    price = np.exp(3 + large + 0.7 * rng.standard_normal(400)).round(2)
    refund = rng.choice(3, 400, p=[0.6, 0.2, 0.2]).choose([0, price, (price / 3).round(2)])
    return pd.DataFrame(
        {
            "size": np.where(large, "large", "small"),
            7: rng.choice([0.1, 0.25, 2.0], 400),
            "grams": (grams / 25).round() * 25,
            "price": price,
            "refund": refund,
        }
    )


@pytest.fixture(scope="module", params=[None, [("size", "grams"), ("price", "refund")]], ids=str)
def table(request):
    return ar.TableDensity(edges=request.param, hidden=8, epochs=3, random_state=0).fit(orders())


def drawn(table, count=4000, obs=None):
    with pyro.plate("rows", count):
        return table.sample_sites(obs)


def test_the_cells_follow_the_table_unrounded_and_keep_their_point_masses(table):
    cells, rows = drawn(table), table.module_().sample((4000,))
    assert list(cells) == list(table.types_)
    for (name, found), expected in zip(cells.items(), rows.T, strict=True):
        assert scipy.stats.ks_2samp(found, expected, method="asymp").statistic < 0.05, name
        assert found.min() >= 0 if name in NUMBERS else len(found.unique()) < 4
    assert len(cells["grams"].unique()) == 4000
    assert (cells["refund"] == 0).double().mean() == pytest.approx(0.6, abs=0.08)
    copied = (cells["refund"] == cells["price"]).double().mean()
    assert copied == pytest.approx((rows[:, 3] == rows[:, 4]).double().mean().item(), abs=0.025)


@pytest.mark.parametrize("name", MOVED)
def test_a_numbers_density_is_that_of_its_draws(table, name):
    site = poutine.trace(table.sample_sites).get_trace().nodes[name]["fn"]
    x = torch.linspace(site.support.lower_bound, 2 * site.sample((3000,)).max(), 10_001).double()
    cdf = torch.cumulative_trapezoid(site.log_prob(x).exp(), x)
    assert cdf[-1] == pytest.approx(1, abs=2e-3)
    assert (
        scipy.stats.kstest(site.sample((3000,)), lambda v: np.interp(v, x[1:], cdf)).pvalue > 1e-3
    )


def test_nuts_gets_one_number_a_column_and_a_gradient_that_misses_no_step(table):
    # A step in the density would make the rise along a path differ from the slope's integral.
    t = torch.linspace(-1.5, 1.5, 501).double().requires_grad_()
    start, potential, _, _ = initialize_model(pyro.plate("path", len(t))(table.sample_sites))
    assert {name: value.shape for name, value in start.items()} == dict.fromkeys(MOVED, t.shape)
    (slope,) = torch.autograd.grad(potential(dict.fromkeys(MOVED, t)), t)
    t = t.detach()
    first, last = (potential(dict.fromkeys(MOVED, end.expand(501))) / 501 for end in t[::500])
    assert_close(torch.trapezoid(slope, t), last - first, atol=0.02, rtol=0)


@pytest.mark.parametrize("refund", [0.0, 9.37])
def test_an_observed_cell_informs_the_others_as_it_does_in_the_table(table, refund):
    obs = {7: torch.tensor(0.1), "grams": 4000, "price": 30.0, "refund": refund}
    trace = poutine.trace(drawn).get_trace(table, 2, obs | {"size": torch.tensor([0, 1])})
    trace.compute_log_prob()
    found = sum(site["log_prob"] for site in trace.nodes.values() if "log_prob" in site)
    rows = torch.tensor([[k, 0.1, 4000, 30, refund] for k in (0, 1)], dtype=torch.float64)
    assert_close(found.softmax(0), table.module_().log_prob(rows).softmax(0), atol=0.05, rtol=0)
    assert trace.nodes["_RETURN"]["value"][7] == 0.1


def test_auto_normal_finds_a_mass_in_grams_from_its_default_start(table):
    def model():
        grams = table.sample_sites()["grams"]
        pyro.sample("reading", dist.Normal(grams, 150), obs=torch.tensor(4800.0))

    grams = table.module_().sample((5000,))[:, 2]
    exact = dist.Normal(grams, 150).log_prob(torch.tensor(4800.0)).softmax(0) @ grams
    guide = infer.autoguide.AutoNormal(poutine.block(model, expose=MOVED))
    elbo = infer.TraceEnum_ELBO(num_particles=8, vectorize_particles=True, max_plate_nesting=0)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.95, "betas": (0.5, 0.9)})
    svi = infer.SVI(infer.config_enumerate(model), guide, optimizer, elbo)
    for _ in range(25):
        svi.step()
    assert guide.median()["grams"] == pytest.approx(exact.item(), abs=60)


def test_auto_nade_draws_a_number_with_few_values_from_among_them(table, monkeypatch):
    monkeypatch.setattr(prior_traces, "RUNS", 4)
    with pyro.plate("draws", 200):
        values = ar.AutoNADE(table.sample_sites, hidden=2)()
    assert set(values["7"].tolist()) == {0.1, 0.25, 2.0}


@pytest.mark.parametrize("file", sorted(SAVED.glob("*table*.safetensors")), ids=lambda f: f.stem)
def test_a_table_from_an_earlier_release(file):
    table = ar.load(file)
    cells, rows = drawn(table, 1000), table.module_().sample((1000,))
    cells = table.encode(table.decode(torch.stack([*cells.values()], -1)))
    for found, expected in zip(cells.T, rows.T, strict=True):
        assert abs(found.mean() - expected.mean()) <= 0.2 * expected.std()


@pytest.mark.parametrize(
    "obs, message",
    [
        ({"weight": 1}, "weight"),
        ({7: 0.5}, r"'7' was given 0.5, expected one of \[0.1, 0.25, 2.0\]"),
        ({"size": "large"}, "'size' takes a number"),
        ({"price": float("inf")}, "'price' was given inf"),
    ],
)
def test_errors_name_the_column(table, obs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        drawn(table, 1, obs)
