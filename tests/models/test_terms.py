"""The terms that a model starts with: found where the rows show them, and nowhere else."""

import functools
import math

import numpy as np
import pytest
import torch

import pyro_ar as ar

VARIABLES = {
    "severity": ar.Real(),
    "treated": ar.Binary(),
    "pressure": ar.Real(),
    "cured": ar.Binary(),
    "ward": ar.Nominal(3),
}
EDGES = [(parent, child) for child in list(VARIABLES)[2:] for parent in ("severity", "treated")]
KINDS = ["separate", "network"]


def build(kind):
    if kind == "network":
        return ar.BayesianNetworkModule(VARIABLES, EDGES).double()
    return ar.OrderlessNADEModule(list(VARIABLES.values()), shared=False, members=2).double()


def patients(count, interaction, seed=0):
    """Treatment changes the slope of severity in a mean, in log-odds, and in those of ward 2."""
    rng = np.random.default_rng(seed)
    severity = rng.normal(size=count)
    treated = rng.random(count) < 0.5
    product = interaction * treated * severity
    pressure = severity - treated + product + rng.normal(size=count)
    cured = rng.logistic(size=count) < product - treated / 2
    ward = (np.outer(product, [0, 0, 1]) + rng.gumbel(size=(count, 3))).argmax(-1)
    return torch.tensor(np.column_stack([severity, treated, pressure, cured, ward]))


def started(kind, x):
    torch.manual_seed(0)
    module = build(kind)
    module.initialize(x)
    return module


def count_terms(module):
    return sum(t.shape[-1] for name, t in module.state_dict().items() if name.endswith("terms"))


def interactions(module):
    """The double differences of the pressure's mean and of the two log-odds."""
    rows = torch.tensor([[s, t, 0, 0, 0] for s in (1, -1) for t in (1, 0)], dtype=torch.float64)
    nan = torch.full_like(rows, math.nan)
    signs = rows.new_tensor([1, -1, -1, 1]) / 2
    d = module()
    if isinstance(module, ar.OrderlessNADEModule):
        given = d.given(rows.where(torch.arange(5) < 2, nan))
        pressure, cured, ward = map(given.marginal, (2, 3, 4))
    else:
        pressure, cured, ward = (d.conditional(rows, column) for column in (2, 3, 4))
    odds = [c.log_prob(rows[:, 4] + k) - c.log_prob(rows[:, 4]) for c, k in ((cured, 1), (ward, 2))]
    return [(signs @ values).item() for values in (pressure.mean, *odds)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_start_has_clear_interactions_whole(kind):
    assert interactions(started(kind, patients(30_000, 0.6))) == pytest.approx([0.6] * 3, abs=0.13)


@pytest.mark.parametrize("noise", ["normal", "skewed", "heavy", "holes"])
def test_plain_noise_brings_hardly_a_term(noise):
    """Each start makes 8 searches at the 1% level, so 10 should find about one term."""
    total = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        draws = {"skewed": rng.lognormal, "heavy": functools.partial(rng.standard_t, 3)}
        a, b = draws.get(noise, rng.normal)(size=(2, 500))
        labels = rng.random((2, 500)) < [[0.5], [0.1]]
        x = np.column_stack([a, labels[0], b, labels[1], rng.integers(3, size=500)])
        x[rng.random(x.shape) < (0.2 if noise == "holes" else 0)] = np.nan
        total += count_terms(started("separate", torch.tensor(x)))
    assert total <= 3


def test_rows_that_weights_repeat_are_no_evidence():
    weights = np.random.default_rng(0).lognormal(sigma=1.5, size=1000)
    modules = [build("network") for _ in range(5)]
    for seed, module in enumerate(modules):
        x = patients(1000, 0, seed)
        ar.fit(module, x, weights=weights, epochs=1, batch_size=1000, progress=False)
    assert sum(map(count_terms, modules)) <= 1


def test_the_bound_of_a_censored_cell_is_no_curve():
    x = patients(2000, 0)
    low = torch.full_like(x, -math.inf)
    low[x[:, 2] > 0, 2] = 0
    module = build("network")
    evidence = ar.Evidence(x.where(low < 0, math.nan), low=low)
    ar.fit(module, evidence, epochs=1, batch_size=2000, progress=False)
    assert not count_terms(module)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tight_line_with_holes_has_no_terms(kind):
    x = patients(1000, 0)
    x[:, 2] = 3 * x[:, 0] + 0.05 * patients(1000, 0, seed=1)[:, 0]
    x[::7, 0] = math.nan
    assert not count_terms(started(kind, x))


def test_a_spread_follows_the_column_that_decides_it():
    x = patients(10_000, 0)
    x[:, 2] = (x[:, 2] - x[:, 0] + x[:, 1]) * (1 + x[:, 1] / 2)
    rows = x.new_tensor([[0, 0, 0, 0, 0], [0, 1, 0, 0, 0]])
    narrow, wide = started("separate", x)().conditional(rows, 2).stddev.tolist()
    assert wide / narrow == pytest.approx(1.5, abs=0.08)


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4], [3, 2, 0, 4, 1]])
def test_one_pass_and_a_walk_add_the_same_terms(order):
    x = patients(2000, 1.5)
    d = started("separate", x)().reorder(order)
    walked = d.given(torch.full_like(x[0], math.nan))
    torch.testing.assert_close(walked.log_prob(x[:20]), d.log_prob(x[:20]))


@pytest.mark.parametrize("kind", KINDS)
def test_terms_are_stored_with_the_weights(kind, tmp_path):
    x = patients(2000, 1.5)
    module, fresh = started(kind, x), build(kind)
    plain = build(kind).state_dict()
    ar.save(module, tmp_path / "model")
    fresh.load_state_dict(module.state_dict())
    for other in (fresh, ar.load(tmp_path / "model")):
        assert count_terms(other) == count_terms(module) >= 3
        assert torch.equal(other().log_prob(x[:20]), module().log_prob(x[:20]))
    fresh.load_state_dict(plain)
    assert not count_terms(fresh) and fresh().log_prob(x[:20]).isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
def test_terms_that_name_no_column_are_refused(kind):
    state = started(kind, patients(2000, 1.5)).state_dict()
    state = {name: t + 5 if name.endswith("terms") else t for name, t in state.items()}
    with pytest.raises(ValueError, match="terms must name columns"):
        build(kind).load_state_dict(state)
