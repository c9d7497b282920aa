"""AutoNADE: its columns, its density, its start, and its place among Pyro's tools."""

import copy
import io
import math
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO
from pyro.infer.autoguide import (
    AutoGuideList,
    AutoNormal,
    init_to_feasible,
    init_to_mean,
    init_to_median,
    init_to_uniform,
    init_to_value,
)
from pyro.infer.importance import vectorized_importance_weights

import pyro_ar as ar
from pyro_ar._pyro.guides import prior_traces

from .test_leave_one_out import exact_loss, gradient, outcomes, seeded_gradient

SAVED = Path(__file__).parents[1] / "saved"
DATA = torch.tensor([0.3, 1.4, -0.6])


@pytest.fixture(autouse=True)
def _few_prior_traces(monkeypatch):
    monkeypatch.setattr(prior_traces, "RUNS", 48)


def mixed():
    k = pyro.sample("k", dist.Categorical(torch.ones(3)))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.5))
    with pyro.plate("rows", 3, dim=-1):
        on = pyro.sample("on", dist.Bernoulli(0.4))
        pyro.sample("x", dist.Normal(k * on, scale), obs=DATA)


def log_ratios(model, guide, draws):
    """log p - log q (draws,) and the values, for a model with no plates."""
    plate = pyro.plate("draws", draws, dim=-1)
    q = poutine.trace(plate(guide)).get_trace()
    p = poutine.trace(poutine.replay(plate(model), q)).get_trace()
    p.compute_log_prob()
    q.compute_log_prob()
    p_total, q_total = (sum(s.get("log_prob", 0) for s in t.nodes.values()) for t in (p, q))
    return (p_total - q_total).detach(), q.nodes["_RETURN"]["value"]


def draw(guide, draws=2000, *args):
    with torch.no_grad(), pyro.plate("draws", draws, dim=-2):
        return guide(*args)


def train(model, guide, steps, lr=0.02):
    optimizer = pyro.optim.Adam({"lr": lr, "betas": (0.9, 0.95)})
    elbo = ar.LeaveOneOutELBO(num_particles=128, vectorize_particles=True)
    svi = SVI(model, guide, optimizer, elbo)
    return [svi.step() for _ in range(steps)]


PRIORS = {
    "real": lambda: dist.Normal(torch.tensor([50.0, -3.0]), 2.0).to_event(1),
    "positive": lambda: dist.Gamma(3.0, 0.01),
    "interval": lambda: dist.Uniform(torch.tensor([2.0, -9.0]), 7.0).to_event(1),
    "simplex": lambda: dist.Dirichlet(torch.full((3,), 4.0)),
    "simplices": lambda: dist.Dirichlet(torch.full((2, 2), 4.0)).to_event(1),
    "correlation": lambda: dist.LKJCholesky(2, 3.0),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Normal(torch.tensor([-1.0, 1.0]), 1.0)
    ),
    "binary matrix": lambda: dist.Bernoulli(0.4).expand([2, 2]).to_event(2),
    "categorical": lambda: dist.Categorical(torch.ones(2, 4)).to_event(1),
    "one-hot": lambda: dist.OneHotCategorical(torch.ones(2, 3)).to_event(1),
    "binomial": lambda: dist.Binomial(torch.tensor([3.0, 9.0]), 0.4).to_event(1),
    "poisson": lambda: dist.Poisson(200.0),
    "mixed NADE": lambda: ar.NADEModule([ar.Nominal(3), ar.Real(components=1)], hidden=2)(),
    "bounded NADE": lambda: ar.NADEModule([ar.Real(low=-1, high=2), ar.Real()], hidden=2)(),
    "FVSBN": lambda: ar.FVSBNModule(2)(),
}


@pytest.mark.parametrize("kind", PRIORS)
def test_the_density_is_that_of_the_draws(kind):
    """Importance weights average to 1 only if the support and the Jacobian are right."""
    prior = PRIORS[kind]()

    def model():
        pyro.sample("z", prior)

    guide = ar.AutoNADE(model, hidden=4)
    value = guide()["z"]
    assert value.shape == prior.shape() and value.dtype == prior.sample().dtype
    guide.row.stretch_unconstrained.data.fill_(0.08)  # wider than the prior, for tame weights
    ratios, values = log_ratios(model, guide, 10_000)
    assert prior.support.check(values["z"]).all()
    assert ratios.exp().mean() == pytest.approx(1, abs=0.05)
    assert prior.support.check(guide.median()["z"]).all()
    assert guide.quantiles([0.1, 0.9])["z"].shape == (2, *prior.shape())


@given(
    sizes=st.lists(st.sampled_from([None, 1, 3]), min_size=2, max_size=2),
    event=st.lists(st.integers(1, 2), max_size=2),
    outer=st.sampled_from([(), (-3,), (-4, -3)]),
)
def test_every_cell_keeps_its_place_in_any_plates(sizes, event, outer):
    shape = [size or 1 for size in sizes] + event
    loc = 100.0 * torch.arange(math.prod(shape)).reshape(shape)

    def within(plates, program):
        for dim, size in plates:
            program = pyro.plate(f"plate {dim}", size, dim=dim)(program) if size else program
        return program()

    def model():
        prior = dist.Normal(loc, 1.0).to_event(len(event))
        within(zip((-2, -1), sizes, strict=True), lambda: pyro.sample("z", prior))

    pyro.clear_param_store()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prior_traces, "RUNS", 4)
        z = within([(dim, 2) for dim in outer], ar.AutoNADE(model, hidden=2))["z"]
    assert z.shape == (*[2] * len(outer), *shape) and (z - loc).abs().max() < 10


@pytest.mark.parametrize(
    "elbo",
    [
        lambda: ar.LeaveOneOutELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1),
        lambda: ar.LeaveOneOutELBO(num_particles=2),
        Trace_ELBO,
        TraceGraph_ELBO,
        lambda: TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False),
    ],
    ids=["leave one out, vectorized", "leave one out", "Trace", "TraceGraph", "TraceEnum"],
)
def test_gradients_are_unbiased_although_a_plate_is_drawn_jointly(elbo):
    def model():
        with pyro.plate("rows", 2, dim=-1):
            z = pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("x", dist.Normal(z, 0.5), obs=DATA[:2])

    class OnlyTheRow(poutine.messenger.Messenger):
        def _pyro_sample(self, msg):
            if msg["name"] == "z":
                msg["value"] = msg["fn"].v

    auto = ar.AutoNADE(model, hidden=2)
    auto()
    auto.row.direct_weight_unconstrained.data.normal_()
    guide = OnlyTheRow()(auto)

    def step():
        elbo().loss_and_grads(model, guide)
        params = [p for _, p in sorted(pyro.get_param_store().named_parameters())]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in params]
        auto.zero_grad()
        return torch.cat([grad.flatten() for grad in grads])

    found = sum(probability.detach() * grad for probability, grad in outcomes(step))
    torch.testing.assert_close(found, gradient(exact_loss(model, guide)), atol=1e-5, rtol=1e-4)


def test_it_learns_two_modes_tied_to_a_discrete_site():
    def model():
        sign = pyro.sample("sign", dist.Bernoulli(0.3))
        z = pyro.sample("z", dist.Normal(0.0, 2.0))
        pyro.sample("x", dist.Normal((2 * sign - 1) * z, 0.5), obs=torch.tensor(1.5))

    guide = ar.AutoNADE(model)
    train(model, guide, 250, lr=0.01)
    ratios, values = log_ratios(model, guide, 5000)
    evidence = dist.Normal(0.0, math.hypot(2, 0.5)).log_prob(torch.tensor(1.5))
    standard_error = ratios.std() / math.sqrt(len(ratios))
    assert -4 * standard_error < evidence - ratios.mean() < 0.05  # an estimate of the KL
    assert (values["z"] > 0).float().mean() == pytest.approx(0.3, abs=0.05)


def test_it_starts_at_the_prior_with_half_its_spread():
    def model():
        pyro.sample("far", dist.Normal(5000.0, 100.0))
        pyro.sample("heavy", dist.Cauchy(0.0, 1e-3))
        pyro.sample("rare", dist.Bernoulli(0.05))

    values = draw(ar.AutoNADE(model))
    assert values["far"].mean() == pytest.approx(5000, abs=40)
    assert values["far"].std() == pytest.approx(50, rel=0.3)
    assert 3e-4 < values["heavy"].std() < 1e-2
    assert 0 < values["rare"].mean() < 0.15


@pytest.mark.parametrize("broadcasts", [True, False])
def test_the_prior_is_run_at_once_only_where_that_gives_the_same_start(broadcasts):
    runs = []

    def model():
        runs.append(a := pyro.sample("a", dist.Normal(torch.ones(2), 0.1).to_event(1)))
        pyro.sample("b", dist.Normal(a.sum(-1) if broadcasts else a.sum(), 0.1))

    assert draw(ar.AutoNADE(model))["b"].mean() == pytest.approx(2, abs=0.1)
    assert (len(runs) < prior_traces.RUNS) == broadcasts


def test_vague_and_improper_priors_start_near_the_origin():
    def model():
        precision = pyro.sample("precision", dist.Gamma(1e-3, 1e-3))
        pyro.sample("effect", dist.Normal(0.0, precision.rsqrt()))
        pyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))

    values = draw(ar.AutoNADE(model))
    for value in (values["precision"].log(), values["effect"], values["flat"].log()):
        assert abs(value.mean()) < 1 and 0.2 < value.std() < 2


def test_a_vague_prior_starts_on_its_own_device_and_not_the_default_one():
    shape = torch.full((2,), 1e-3)
    flat = dist.ImproperUniform(dist.constraints.greater_than(torch.ones(2)), (), (2,))

    def model():
        pyro.sample("precision", dist.Gamma(shape, shape).to_event(1))
        pyro.sample("flat", flat)

    with torch.device("meta"):
        values = ar.AutoNADE(model)()
    assert all(value.is_cpu and value.isfinite().all() for value in values.values())


def test_it_starts_at_given_values():
    start = init_to_value(values={"scale": torch.tensor(7.0), "on": 1, "k": torch.tensor(2.0)})
    values = draw(ar.AutoNADE(mixed, init_loc_fn=start))
    assert values["scale"].log().mean() == pytest.approx(math.log(7), abs=0.05)
    assert values["scale"].log().std() == pytest.approx(0.1, rel=0.3)
    assert values["on"].mean() > 0.9 and values["k"].mode(0).values == 2


@pytest.mark.parametrize("start", [init_to_feasible, init_to_mean, init_to_median, init_to_uniform])
def test_pyros_strategies_work_beside_discrete_sites(start):
    assert math.isfinite(train(mixed, ar.AutoNADE(mixed, init_loc_fn=start), 1)[0])


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(parallel):
    sites = ["k", "scale", "on", "x"]
    options = {"num_samples": 5, "return_sites": sites, "parallel": parallel}
    found = Predictive(mixed, guide=ar.AutoNADE(mixed), **options)()
    assert [tuple(found[name].shape) for name in sites] == [(5, 1), (5, 1), (5, 3), (5, 3)]
    assert len(found["scale"].unique()) == 5


def test_summaries_match_the_draws_and_leave_the_random_stream_alone():
    guide = ar.AutoNADE(mixed)
    scale = draw(guide, 20_000)["scale"].flatten()
    state, levels = torch.get_rng_state(), torch.tensor([0.1, 0.5, 0.9])
    quantiles, median = guide.quantiles(levels), guide.median()
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(quantiles["scale"], scale.quantile(levels), atol=0.02, rtol=0)
    assert all(torch.equal(quantiles[name][1], median[name]) for name in ("scale", "on"))
    assert not median["scale"].requires_grad
    with pytest.raises(ValueError, match="from 0 to 1"):
        guide.quantiles([5, 95])


def test_in_a_list_beside_auto_normal():
    def model():
        with pyro.plate("rows", 3, dim=-1):
            on = pyro.sample("on", dist.Bernoulli(0.5))
            w = pyro.sample("w", dist.Normal(0.0, 1.0))
            pyro.sample("x", dist.Normal(on, 0.5), obs=DATA)
            pyro.sample("y", dist.Normal(w, 1.0), obs=DATA)

    guide = AutoGuideList(model)
    guide.append(AutoNormal(poutine.block(model, expose=["w"]), init_scale=0.7))
    guide.append(ar.AutoNADE(poutine.block(model, hide=["w"]), hidden=8))
    train(model, guide, 80)
    exact = torch.sigmoid((DATA - 0.5) / 0.25)
    torch.testing.assert_close(draw(guide)["on"].mean(0), exact, atol=0.08, rtol=0)
    torch.testing.assert_close(guide.median()["w"], DATA / 2, atol=0.1, rtol=0)
    assert guide.quantiles([0.5]).keys() == {"on", "w"}


def seeded_draw(guide):
    guide()
    pyro.set_rng_seed(3)
    return draw(guide, 5)


def test_the_parameter_store_saves_and_loads_the_whole_guide(tmp_path):
    guide = ar.AutoNADE(mixed)
    train(mixed, guide, 3)
    expected, median = seeded_draw(guide), guide.median()
    pyro.get_param_store().save(tmp_path / "store")
    pyro.clear_param_store()
    used = ar.AutoNADE(mixed)
    used()
    pyro.get_param_store().load(tmp_path / "store")
    for loaded in (ar.AutoNADE(mixed), used):
        torch.testing.assert_close(loaded.median(), median, atol=0, rtol=0)
        torch.testing.assert_close(seeded_draw(loaded), expected, atol=0, rtol=0)
    with pytest.warns(UserWarning, match="another guide's, so this one keeps its own"):
        ar.AutoNADE(mixed, hidden=3)()


def reading(value, size=1):
    def model():
        z = pyro.sample("z", dist.Normal(value, 1.0).expand([size]).to_event(1))
        pyro.sample("y", dist.Normal(z.sum(-1), 1.0), obs=torch.tensor(size * value))

    return model


@pytest.mark.parametrize("size", [1, 2])
def test_each_guide_owns_its_tensors_and_the_store_holds_the_latest_trained(size):
    first, second = (ar.AutoNADE(m, hidden=2) for m in (reading(180.0), reading(60.0, size)))
    for guide in (first, second):
        train(guide.model, guide, 2)
    assert second.median()["z"][0] == pytest.approx(60, abs=1)
    assert first.median()["z"] == pytest.approx(180, abs=1) and first()["z"] > 170
    assert set(dict(pyro.get_param_store().named_parameters()).values()) == set(second.parameters())

    state = pyro.get_param_store().get_state()
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    restored, median = ar.AutoNADE(reading(0.0, size), hidden=2), second.median()
    torch.testing.assert_close(restored.median(), median)
    train(restored.model, restored, 2)
    torch.testing.assert_close(second.median(), median, atol=0, rtol=0)


def test_a_label_has_no_order_so_its_median_is_its_likeliest_value():
    probs = torch.tensor([0.38, 0.2, 0.02, 0.4])

    def model():
        pyro.sample("k", dist.Categorical(probs))
        pyro.sample("hot", dist.OneHotCategorical(probs))

    guide = ar.AutoNADE(model, hidden=2)
    guide()
    guide.row.output_bias_unconstrained.data = probs.log().repeat(2)
    assert guide.median()["k"] == guide.median()["hot"].argmax() == 3
    assert guide.quantiles([0.5])["k"] == 1


def with_holes():
    with pyro.plate("rows", 3):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.LogNormal(level, 1.0), obs=DATA.exp(), obs_mask=DATA > 0)


@pytest.mark.parametrize("through_the_store", [False, True])
def test_a_stored_guide_that_has_columns_for_masked_entries(through_the_store):
    state = safetensors.torch.load_file(SAVED / "states-guide-masked.safetensors")
    medians = {name: state.pop(name) for name in ("level", "x_unobserved")}
    guide = ar.AutoNADE(with_holes, hidden=2)
    if through_the_store:
        for name, tensor in state.items():
            pyro.param(f"AutoNADE.{name.removesuffix('_unconstrained')}", tensor)
    else:
        guide()
        guide.load_state_dict(state)
    torch.testing.assert_close(guide.median(), medians, atol=0.02, rtol=0.02)


def test_pickle_and_copy():
    guide, file = ar.AutoNADE(mixed), io.BytesIO()
    train(mixed, guide, 2)
    expected = seeded_draw(guide)
    torch.save(guide, file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(guide)):
        pyro.clear_param_store()
        torch.testing.assert_close(seeded_draw(other), expected)


def test_local_parameters_and_a_torch_optimiser():
    class Model(pyro.nn.PyroModule):
        def forward(self):
            mixed()

    with pyro.settings.context(module_local_params=True):
        model = Model()
        loss = ar.LeaveOneOutELBO(vectorize_particles=True)(model, ar.AutoNADE(model))
        loss().backward()
    assert sum(p.grad is not None for p in loss.parameters()) == 7
    assert not pyro.get_param_store().keys()


def test_float64_arguments_sequential_plates_and_subsampled_data():
    def model(x, *, noise):
        zero = x.new_zeros(())
        total = sum(pyro.sample(f"z{i}", dist.Normal(zero, 1.0)) for i in pyro.plate("parts", 2))
        on = pyro.sample("on", dist.Bernoulli(0.5))
        with pyro.plate("rows", len(x), subsample_size=2) as rows:
            pyro.sample("x", dist.Normal(total * on, noise), obs=x[rows])

    guide = ar.AutoNADE(model)
    elbo = ar.LeaveOneOutELBO(vectorize_particles=True)
    assert math.isfinite(elbo.loss_and_grads(model, guide, DATA.double(), noise=1.0))
    dtypes = {name: value.dtype for name, value in guide.median().items()}
    assert dtypes == {"z0": torch.float64, "z1": torch.float64, "on": torch.float32}


def subsampled():
    with pyro.plate("rows", 10, subsample_size=2):
        pyro.sample("z", dist.Normal(0.0, 1.0))


def after_a_coin(prior):
    def model():
        if (fn := prior(pyro.sample("coin", dist.Bernoulli(0.5)))) is not None:
            pyro.sample("z", fn)

    return model


@pytest.mark.parametrize(
    "model, message",
    [
        (subsampled, "site 'z' is in the subsampled plate 'rows'.*amortised"),
        (
            after_a_coin(lambda c: dist.Normal(0.0, 1.0) if c else None),
            "site 'z' is in only some runs.*amortised",
        ),
        (
            after_a_coin(lambda c: dist.Normal(torch.zeros(int(c) + 1), 1.0).to_event(1)),
            "site 'z' changes its shape",
        ),
        (after_a_coin(lambda c: dist.Uniform(0.0, 1 + c)), "site 'z' changes its support"),
        (after_a_coin(lambda c: dist.Binomial(1 + c, 0.5)), "site 'z' changes its support"),
        (after_a_coin(lambda c: dist.Multinomial(3, torch.ones(2))), "no column for site 'z'"),
        (after_a_coin(lambda c: dist.ProjectedNormal(torch.ones(2))), "no column for site 'z'"),
        (after_a_coin(lambda c: dist.Normal(torch.zeros(0), 1.0).to_event(1)), "'z' has the empty"),
        (lambda: None, "no latent site"),
    ],
)
def test_a_model_that_it_cannot_serve(model, message):
    with pytest.raises(ValueError, match=message):
        ar.AutoNADE(model)()


@pytest.mark.parametrize("start", [init_to_mean, init_to_feasible])
@pytest.mark.parametrize(
    "prior, message",
    [
        (lambda scale: dist.Uniform(0.0, scale), "site 'z' changes its support"),
        (lambda scale: dist.Normal(0.0, 1.0) if scale > 1 else None, "site 'z' is in only some"),
    ],
)
def test_a_fixed_start_does_not_hide_sites_that_change(start, prior, message):
    def model():
        if (fn := prior(pyro.sample("scale", dist.Exponential(1.0)))) is not None:
            pyro.sample("z", fn)

    with pytest.raises(ValueError, match=message):
        ar.AutoNADE(model, init_loc_fn=start)()


@pytest.mark.parametrize("name, value", [("scale", -1.0), ("k", 3), ("on", 0.5)])
def test_a_start_outside_the_support(name, value):
    with pytest.raises(ValueError, match=f"site '{name}' are not inside its support"):
        ar.AutoNADE(mixed, init_loc_fn=init_to_value(values={name: torch.tensor(value)}))()


@pytest.mark.parametrize("name", ["hidden", "components", "init_loc_fn"])
def test_bad_options(name):
    with pytest.raises((ValueError, TypeError), match=name):
        ar.AutoNADE(mixed, **{name: 0})


def test_trace_mean_field_elbo_refuses_it():
    with pytest.raises(NotImplementedError, match="reparameterized"):
        pyro.infer.TraceMeanField_ELBO().loss(one_normal, ar.AutoNADE(one_normal))


def one_normal():
    pyro.sample("z", dist.Normal(0.0, 1.0))


def test_importance_sampling_and_wake_sleep_see_the_whole_density():
    guide = ar.AutoNADE(one_normal)
    guide()
    guide.row.stretch_unconstrained.data.fill_(0.08)
    weights, _, _ = vectorized_importance_weights(
        one_normal, guide, num_samples=4000, max_plate_nesting=0
    )
    assert weights.exp().mean().item() == pytest.approx(1, abs=0.05)
    wake = pyro.infer.ReweightedWakeSleep(num_particles=4000, max_plate_nesting=0)
    wake.loss_and_grads(one_normal, guide)
    assert guide.row.stretch_unconstrained.grad > 0.5  # too wide, so a step narrows it


def test_beside_a_site_that_trace_enum_elbo_sums_out():
    def model():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        on = pyro.sample("on", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
        pyro.sample("x", dist.Normal(loc + on, 1.0), obs=DATA[0])

    def summed():
        loc = pyro.sample("loc", dist.Normal(0.0, 1.0))
        by_state = dist.Normal(loc + torch.tensor([0.0, 1.0]), 1.0).log_prob(DATA[0])
        pyro.factor("x", (by_state.exp() @ torch.tensor([0.7, 0.3])).log())

    guide = ar.AutoNADE(poutine.block(model, hide=["on"]))
    found = seeded_gradient(TraceEnum_ELBO(max_plate_nesting=0), model, guide)
    expected = seeded_gradient(Trace_ELBO(), summed, guide)
    pyro.set_rng_seed(1)
    score = gradient(poutine.trace(guide).get_trace().log_prob_sum())
    # TraceEnum_ELBO keeps the gradient of log q itself, whose mean is 0, and Trace_ELBO drops it.
    torch.testing.assert_close(found, expected + score, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_elbo_gives_the_gradient_of_trace_elbo():
    guide = ar.AutoNADE(one_normal, hidden=2)
    guide()
    options = {"num_particles": 20_000, "vectorize_particles": True, "max_plate_nesting": 0}
    expected = gradient(Trace_ELBO(**options).differentiable_loss(one_normal, guide))
    found = gradient(pyro.infer.JitTrace_ELBO(**options).differentiable_loss(one_normal, guide))
    assert (found - expected).norm() < 0.1 * expected.norm()
