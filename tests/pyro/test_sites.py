"""``sample_sites`` under Pyro's algorithms, against the rows that the same model draws."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import infer, poutine
from pyro.infer import autoguide
from pyro.infer.inspect import get_dependencies
from pyro.infer.mcmc.util import initialize_model
from torch.distributions import biject_to
from torch.testing import assert_close

import pyro_ar as ar

from ..samples import build, gradients, randomize

NAMES = ["kind", "mass", "flag", "share"]
VARIABLES = [ar.Nominal(3), ar.Real(components=1), ar.Binary(), ar.Real(low=0, components=1)]
EDGES = [("kind", "mass"), ("mass", "flag"), ("flag", "share"), ("kind", "share")]
KINDS = {
    "nade": lambda: ar.NADEModule(VARIABLES, hidden=4),
    "orderless": lambda: ar.OrderlessNADEModule(VARIABLES, hidden=4),
    "separate": lambda: ar.OrderlessNADEModule(VARIABLES, shared=False, members=2, hidden=4),
    "network": lambda: ar.BayesianNetworkModule(
        dict(zip(NAMES, VARIABLES, strict=True)), EDGES, hidden=4
    ),
    "ensemble": lambda: ar.EnsembleModule([KINDS["nade"](), KINDS["nade"]()]),
}


def far_from_zero(kind, unit=500.0):
    """A mixed model whose masses lie eight of their deviations from 0."""
    module = KINDS[kind]()
    rows = module().sample((200,))
    rows[:, 1] = unit * (8 + torch.randn(200))
    module.initialize(rows)
    return randomize(module, 0.3).requires_grad_(False)


def weighed(d, reading, noise):
    def model():
        mass = d.sample_sites(names=NAMES)["mass"]
        pyro.sample("reading", dist.Normal(mass, noise), obs=torch.tensor(reading))

    mass = d.sample((50_000,))[:, 1]
    weights = dist.Normal(mass, noise).log_prob(torch.tensor(reading)).softmax(0)
    mean = weights @ mass
    return model, float(mean), float((weights @ (mass - mean) ** 2).sqrt())


def test_the_sites_have_the_rows_density_and_gradient(name):
    module, context = build(name, context_features=2), torch.randn(5, 2)
    with pyro.plate("rows", 5):
        trace = poutine.trace(module(context).sample_sites).get_trace()
    values = trace.nodes["_RETURN"]["value"]
    assert list(values) == ["x0", "x1", "x2", "x3"]
    assert [site for site in trace if site in values] == ["x2", "x0", "x3", "x1"]
    found, exact = (
        trace.log_prob_sum(),
        module(context).log_prob(torch.stack([*values.values()], -1)),
    )
    assert_close(
        [found, *gradients(found, module)],
        [exact.sum(), *gradients(exact.sum(), module)],
        atol=1e-3,
        rtol=1e-4,
    )


@given(
    order=st.permutations(range(4)),
    observed=st.sets(st.integers(0, 3)),
    rows=st.sampled_from([None, 1, 3]),
)
def test_nuts_sums_out_the_labels_in_any_order_and_plate(order, observed, rows):
    d = randomize(ar.NADEModule(VARIABLES, hidden=4, order=order), 0.3)()
    x = d.sample([rows] if rows else [])
    obs = {NAMES[k]: x[..., k] for k in observed}

    def model():
        d.sample_sites(obs, names=NAMES)

    start, potential, transforms, _ = initialize_model(
        pyro.plate("rows", rows)(model) if rows else model
    )
    assert set(start) == {"mass", "share"} - set(obs)
    assert all(value.shape == x.shape[:-1] for value in start.values())
    free = {name: transforms[name](x[..., NAMES.index(name)]) for name in start}
    stretch = sum(
        transforms[name].inv.log_abs_det_jacobian(u, x[..., NAMES.index(name)]).sum()
        for name, u in free.items()
    )
    x[..., list({0, 2} - observed)] = torch.nan
    exact = ar.NanMasked(d).log_prob(x).sum()
    assert_close(-potential(free), exact + stretch, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_default_starts_lie_among_the_data_and_have_one_number(kind):
    d = far_from_zero(kind)()
    model = weighed(d, 4000.0, 300.0)[0]
    start, _, transforms, _ = initialize_model(model)
    guide = autoguide.AutoNormal(poutine.block(model, hide=["kind", "flag"]))
    for mass in (transforms["mass"].inv(start["mass"]), guide()["mass"]):
        assert mass.shape == () and 2800 < mass < 5200


def test_nuts_agrees_with_importance_sampling():
    variables = {"kind": ar.Binary(), "mass": ar.Real(components=1)}
    module = ar.BayesianNetworkModule(
        variables, [("kind", "mass")], conditionals={"mass": "linear"}
    )
    module.nodes[1].weight.data.fill_(2)
    d = module.requires_grad_(False)()

    def model():
        mass = d.sample_sites()["mass"]
        pyro.sample("reading", dist.Normal(mass, 1.0), obs=torch.tensor(2.0))

    mass = d.sample((50_000,))[:, 1]
    exact = dist.Normal(mass, 1.0).log_prob(torch.tensor(2.0)).softmax(0) @ mass
    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=2), 200, 30, disable_progbar=True)
    mcmc.run()
    draws = mcmc.get_samples()["mass"]
    assert draws.shape == (200,) and draws.mean() == pytest.approx(exact.item(), abs=0.25)


def test_auto_normal_moves_a_number_in_grams_with_ordinary_steps():
    model, mean, deviation = weighed(far_from_zero("nade")(), 5000.0, 300.0)
    guide = autoguide.AutoNormal(poutine.block(model, hide=["kind", "flag"]))
    elbo = infer.TraceEnum_ELBO(num_particles=16, vectorize_particles=True, max_plate_nesting=0)
    svi = infer.SVI(infer.config_enumerate(model), guide, pyro.optim.Adam({"lr": 0.05}), elbo)
    for _ in range(70):
        svi.step()
    assert guide.median()["mass"] == pytest.approx(mean, abs=0.3 * deviation)


def test_a_network_keeps_the_coordinates_of_saved_guides():
    guide = autoguide.AutoNormal(
        poutine.block(weighed(far_from_zero("network")(), 0.0, 1e4)[0], expose=["mass"])
    )
    guide()
    assert guide.locs.mass == guide.median()["mass"]


def test_enumerating_in_a_guide_draws_a_number_for_each_label():
    d = far_from_zero("nade")()
    guide = poutine.enum(infer.config_enumerate(d.sample_sites), first_available_dim=-1)
    assert len(guide()["x1"].unique()) == 3


def test_a_context_that_is_enumerated_too():
    module = randomize(ar.RNADEModule(1, hidden=2, components=1, context_features=2))

    def model():
        k = pyro.sample("class", dist.Categorical(torch.ones(2)))
        module(torch.eye(2)[k]).sample_sites()

    start, potential, _, _ = initialize_model(model)
    exact = module(torch.eye(2)).log_prob(start["x0"][None]).exp().mean().log()
    assert_close(-potential(start), exact)


def test_a_number_that_do_holds_is_not_a_latent():
    d = far_from_zero("network")().do({"mass": 3000.0})
    assert list(initialize_model(d.sample_sites)[0]) == ["share"]
    assert d.sample_sites()["mass"] == 3000


@pytest.mark.parametrize(
    "variable", [ar.Real(), ar.Real(low=0), ar.Real(high=9000), ar.Real(low=1000, high=1e6)]
)
def test_a_step_of_one_is_about_a_deviation(variable):
    module = ar.NADEModule([variable], hidden=2)
    module.initialize(4000 + 300 * torch.randn(500, 1))
    site = poutine.trace(module().sample_sites).get_trace().nodes["x0"]
    values = biject_to(site["fn"].support)(torch.tensor([-1.0, 0.0, 1.0]))
    assert_close(values.sort().values, torch.tensor([3700.0, 4000, 4300]), atol=60, rtol=0)


def test_condition_predictive_and_dependencies_work_by_name():
    d = far_from_zero("nade")()

    def model():
        d.sample_sites(names=NAMES)

    conditioned = pyro.condition(model, {"kind": torch.tensor(2)})
    drawn = infer.Predictive(conditioned, num_samples=4000, parallel=True)()
    exact = d.conditional(torch.tensor([2, 0, 0, 0.0]), 1)
    assert drawn["mass"].mean().item() == pytest.approx(
        exact.mean.item(), abs=0.1 * exact.stddev.item()
    )
    parents = get_dependencies(model)["prior_dependencies"]
    assert [set(parents[name]) for name in NAMES] == [set(NAMES[: k + 1]) for k in range(4)]


def test_auto_nade_takes_labels_counts_and_numbers():
    d = build("mixed")()
    guide = ar.AutoNADE(d.sample_sites, hidden=2, init_loc_fn=autoguide.init_to_feasible)
    assert set(guide()) == {"x0", "x1", "x2", "x3"}
    assert [type(v) for v in guide.row.variables] == [ar.Binary, ar.Real, ar.Integer, ar.Nominal]


def nuts_on(model):
    return lambda: infer.MCMC(infer.NUTS(model), 1, disable_progbar=True).run()


@pytest.mark.parametrize(
    "message, call",
    [
        ("'x3' holds whole numbers.*AutoNADE", nuts_on(lambda: build("mixed")().sample_sites())),
        (
            "column 1 is not continuous.*sample_sites",
            nuts_on(lambda: pyro.sample("row", build("mixed")())),
        ),
        (
            "'x17' depends on 131,072 combinations.*AutoNADE",
            nuts_on(lambda: ar.FVSBNModule(20)().sample_sites()),
        ),
        (
            "sample_sites needs one order",
            lambda: ar.Ensemble([build("binary")(), ar.FVSBNModule(4)()]).sample_sites(),
        ),
        ("4 different strings", lambda: build("fvsbn")().sample_sites(names=list("abca"))),
        ("4 different strings", lambda: build("fvsbn")().sample_sites(names=["a"])),
        ("a list of strings", lambda: build("fvsbn")().sample_sites(names="abcd")),
        ("obs names 'y'.*x0", lambda: build("fvsbn")().sample_sites({"y": 1})),
        ("site 'x1' was given 2", lambda: build("fvsbn")().sample_sites({"x1": 2})),
        ("obs must map", lambda: build("fvsbn")().sample_sites(torch.ones(4))),
    ],
)
def test_errors_name_the_column_and_the_way_out(message, call):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call()


@pytest.mark.parametrize("kind", ["nade", "orderless", "separate"])
def test_a_site_scores_alike_alone_and_in_the_pass_over_its_row(kind):
    """Each keeps only its own enumerated dimensions, and a copy of its value is scored alone."""
    d = far_from_zero(kind)()
    model = poutine.enum(infer.config_enumerate(d.sample_sites), first_available_dim=-2)
    numbers = dict(zip(["x1", "x3"], d.sample((5,))[:, [1, 3]].T, strict=True))
    with pyro.plate("rows", 5):
        trace = poutine.trace(pyro.condition(model, numbers)).get_trace()
    for site in (trace.nodes[f"x{k}"] for k in range(4)):
        assert_close(site["fn"].log_prob(site["value"]), site["fn"].log_prob(site["value"].clone()))


def test_a_trace_drawn_without_gradients_has_them_when_it_is_scored():
    module = build("mixed")
    d = module()
    with torch.no_grad():
        trace = poutine.trace(d.sample_sites).get_trace()
    row = torch.stack([*trace.nodes["_RETURN"]["value"].values()])
    assert_close(gradients(trace.log_prob_sum(), module), gradients(d.log_prob(row), module))


def test_a_trace_of_a_registered_module_can_be_pickled():
    module = build("rnade")
    trace = poutine.trace(ar.register("prior", module)().sample_sites).get_trace()
    site = trace.nodes["x1"]
    copied = pickle.loads(pickle.dumps(site["fn"]))
    assert_close(copied.log_prob(site["value"]), site["fn"].log_prob(site["value"]))
