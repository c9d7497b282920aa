"""Pyro's features against exact answers, with the fused path left on."""

import copy
import importlib.metadata
import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.contrib.forecast import Forecaster, ForecastingModel
from pyro.infer import autoguide
from pyro.infer.inspect import get_dependencies
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch.testing import assert_close

import pyro_ar as ar

from .. import reference
from ..samples import DISCRETE, MIXED, MODULES, ORDER, ORDERLESS, build, gradients, randomize
from ..scan.test_backends import on_the_torch_path

Y = torch.tensor([0.5, 1.0, 0.0, 1.5])
# Tracing warns of each shape that it reads as a number. The tests show that its results are right.
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def nothing(*_):
    pass


def loss_and_gradients(elbo, model, guide, *modules):
    for module in modules:
        module.zero_grad()
    loss = elbo.loss_and_grads(model, guide)
    return torch.tensor(loss), [
        torch.zeros_like(p) if p.grad is None else p.grad for m in modules for p in m.parameters()
    ]


def expected(loss, *modules):
    return loss.detach(), list(gradients(loss, torch.nn.ModuleList(modules)))


def noisy_copy(prior, name="prior"):
    """A model in which Y is a noisy copy of a latent row."""

    def model():
        z = pyro.sample("z", ar.register(name, prior)())
        pyro.sample("y", dist.Normal(z, 1.0).to_event(1), obs=Y)

    return model


def exact_joint(prior):
    rows = reference.all_rows(prior.variables)
    return rows, prior().log_prob(rows) + dist.Normal(rows, 1.0).log_prob(Y).sum(-1)


def gaussian_prior():
    """An RNADE that is a correlated Gaussian, with its posterior mean and covariance given Y."""
    module = ar.RNADEModule(4, hidden=3, components=1, activation="sigmoid").requires_grad_(False)
    slopes = torch.diag(torch.tensor([0.8, -0.5, 0.6]), -1)
    module.output_weight.zero_()
    module.output_bias.view(4, 3)[:] = torch.tensor([0, 0.3, math.log(math.expm1(0.999))])
    module.direct_weight[1::3] = slopes
    root = torch.eye(4) - slopes
    covariance = (root.T @ root + torch.eye(4)).inverse()
    return module, covariance @ (root.T @ torch.full((4,), 0.3) + Y), covariance


@pytest.mark.parametrize(
    "elbo", [infer.Trace_ELBO, infer.TraceGraph_ELBO, infer.TraceEnum_ELBO, infer.JitTrace_ELBO]
)
def test_as_a_likelihood_in_nested_subsampled_masked_and_scaled_plates(name, elbo):
    module, context = build(name, context_features=2), torch.randn(3, 2)
    x, rows, mask = (
        module(context).sample((6,)),
        torch.tensor([4, 1]),
        torch.tensor([True, False, True]),
    )

    def model():
        d = ar.register("m", module)(context)
        with (
            pyro.plate("groups", 3),
            pyro.plate("rows", 6, subsample=rows),
            poutine.scale(scale=0.5),
        ):
            pyro.sample("x", d.mask(mask), obs=x[rows])

    loss = -1.5 * module(context).log_prob(x[rows])[:, mask].sum()
    estimator = elbo(max_plate_nesting=2, strict_enumeration_warning=False)  # nothing is latent
    assert_close(
        loss_and_gradients(estimator, model, nothing, module),
        expected(loss, module),
        atol=1e-4,
        rtol=1e-4,
    )


def test_to_event_and_a_reused_distribution(name):
    d = build(name)()
    with pyro.plate("a", 3), pyro.plate("b", 2):
        x = pyro.sample("x", d)
    assert x.shape == (2, 3, 4) and pyro.sample("y", d).shape == (4,)
    assert_close(d.expand([2, 3]).to_event(1).log_prob(x), d.log_prob(x).sum(-1))


def test_every_distribution_has_variables(name):
    module = build(name)
    network = ar.BayesianNetworkModule(dict(zip("abcd", module.variables, strict=True)), [])
    for d in (module(), network(), ar.Ensemble([module(), module()]), ar.NanMasked(module())):
        assert d.expand([2]).variables == module.variables


def test_the_version_is_the_installed_one():
    assert ar.__version__ == importlib.metadata.version("pyro-ar")


def test_support_and_infer_shapes(name):
    d = build(name, context_features=2)(torch.randn(3, 2))
    assert d.support.event_dim == 1 and d.support.is_discrete == (name in DISCRETE)
    assert (d.support is dist.constraints.real_vector) == (name in ("rnade", "laplace"))
    x = d.sample()
    x[1, 1] = math.nan if d.support is dist.constraints.real_vector else 7
    assert d.support.check(x).tolist() == [True, False, True]
    shapes = {
        key: getattr(d, key).shape for key in d.arg_constraints if getattr(d, key) is not None
    }
    if name not in ORDERLESS:  # which only its module builds
        assert type(d).infer_shapes(**shapes) == (d.batch_shape, d.event_shape)


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("elbo", [infer.Trace_ELBO, infer.TraceGraph_ELBO, infer.JitTrace_ELBO])
def test_prior_and_guide_gradients_match_the_enumerated_elbo(name, elbo):
    prior, q = build(name), randomize(MODULES[name](), 0.3)

    def guide():
        baseline = (
            {"baseline": {"use_decaying_avg_baseline": True}}
            if elbo is infer.TraceGraph_ELBO
            else {}
        )
        pyro.sample("z", ar.register("q", q)(), infer=baseline)

    rows, joint = exact_joint(prior)
    log_q = q().log_prob(rows)
    exact = expected((log_q.exp() * (log_q - joint)).sum(), prior, q)
    estimator = elbo(num_particles=100_000, vectorize_particles=True, max_plate_nesting=0)
    first, second = (
        copy.deepcopy(loss_and_gradients(estimator, noisy_copy(prior), guide, prior, q))
        for _ in range(2)
    )
    assert_close(second, exact, atol=0.08, rtol=0)
    assert first[0] != second[0]  # a traced sampler must not freeze
    assert max(g.abs().max() for g in exact[1][-2:]) > 0.2


def test_a_continuous_or_mixed_guide_has_the_score_function_gradient(name):
    prior, q = build(name), randomize(build(name), 0.3)
    drawn = []

    def guide():
        drawn.append(pyro.sample("z", ar.register("q", q)()))

    elbo = infer.Trace_ELBO(num_particles=20, vectorize_particles=True, max_plate_nesting=0)
    found = loss_and_gradients(elbo, noisy_copy(prior), guide, q)[1]
    log_q = q().log_prob(drawn[0])
    cost = log_q - prior().log_prob(drawn[0]) - dist.Normal(drawn[0], 1.0).log_prob(Y).sum(-1)
    assert_close(found, list(gradients((log_q * cost.detach()).mean(), q)), atol=1e-3, rtol=1e-3)


def test_tracegraph_keeps_provenance_and_the_fused_path(name, request):
    top, bottom = build("binary").double(), build(name, context_features=4).double()
    x = bottom(torch.zeros(4)).sample((5,))

    def guide():
        with pyro.plate("rows", 5):
            z = pyro.sample("z", ar.register("top", top)())
            pyro.sample("w", ar.register("bottom", bottom)(z))

    def model():
        with pyro.plate("rows", 5):
            z = pyro.sample("z", dist.Bernoulli(0.5).expand([4]).to_event(1))
            w = pyro.sample("w", bottom(1 - z))
            pyro.sample("x", bottom(w.tanh()), obs=x)

    def run():
        pyro.set_rng_seed(0)
        return copy.deepcopy(
            loss_and_gradients(
                infer.TraceGraph_ELBO(max_plate_nesting=1), model, guide, top, bottom
            )
        )

    truth = on_the_torch_path(run)
    request.getfixturevalue("fused_only")
    assert_close(run(), truth)
    assert top.input_weight.grad.abs().max() > 0


def test_render_model_has_every_edge(name):
    first, second = build(name), build(name, context_features=4)

    def model():
        shift = pyro.sample("shift", dist.Normal(0, 1))
        weight = pyro.sample("weight", dist.Normal(0, 1).expand([4, 2]).to_event(2))
        a = pyro.sample("a", first())
        b = pyro.sample("b", second(a + shift))
        pyro.sample(
            "c", ar.NADE(weight, b[:2], torch.ones(4, 2), torch.zeros(4)), obs=torch.ones(4)
        )

    parents = {
        site: set(found) - {site}
        for site, found in get_dependencies(model)["prior_dependencies"].items()
    }
    assert parents["b"] == {"a", "shift"} and parents["c"] == {"b", "weight"}
    source = pyro.render_model(model, render_distributions=True).source
    assert all(edge in source for edge in ["a -> b", "shift -> b", "b -> c", "weight -> c"])


def test_enumerating_and_decoding_a_mixtures_class(name):
    module = build(name, context_features=3)
    x, weights = module(torch.eye(3)).sample((4,)).flatten(0, 1), torch.tensor([0.2, 0.3, 0.5])

    @infer.config_enumerate
    def model():
        with pyro.plate("rows", len(x)):
            k = pyro.sample("k", dist.Categorical(weights))
            pyro.sample("x", ar.register("m", module)(torch.eye(3)[k]), obs=x)
        return k

    joint = weights.log() + module(torch.eye(3)).log_prob(x[:, None])
    mixture = dist.MixtureSameFamily(dist.Categorical(weights), module(torch.eye(3)))
    assert_close(mixture.log_prob(x), joint.logsumexp(-1))
    assert mixture.sample((2,)).shape == (2, 4)
    assert torch.equal(
        infer.infer_discrete(model, first_available_dim=-2, temperature=0)(), joint.argmax(-1)
    )
    found = loss_and_gradients(infer.TraceEnum_ELBO(max_plate_nesting=1), model, nothing, module)
    assert_close(found, expected(-joint.logsumexp(-1).sum(), module), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DISCRETE)
def test_enumerating_a_small_latent_in_the_model_and_in_the_guide(name):
    prior, q, elbo = build(name), build(name), infer.TraceEnum_ELBO(max_plate_nesting=0)
    found = loss_and_gradients(elbo, infer.config_enumerate(noisy_copy(prior)), nothing, prior)
    assert_close(found, expected(-exact_joint(prior)[1].logsumexp(0), prior))

    guide = infer.config_enumerate(lambda: pyro.sample("z", ar.register("q", q)()))
    rows, joint = exact_joint(prior)
    log_q = q().log_prob(rows)
    found = loss_and_gradients(elbo, noisy_copy(prior), guide, prior, q)
    assert_close(
        found, expected((log_q.exp() * (log_q - joint)).sum(), prior, q), atol=1e-4, rtol=1e-4
    )


def test_the_limits_of_enumeration():
    assert [ar.FVSBNModule(D)().has_enumerate_support for D in (12, 13, 2000)] == [
        True,
        False,
        False,
    ]
    d = build("nominal")().expand([2, 3])
    assert (d.enumerate_support().shape, d.enumerate_support(expand=False).shape) == (
        (48, 2, 3, 4),
        (48, 1, 1, 4),
    )
    assert torch.equal(d.enumerate_support()[:, 1, 2], reference.all_rows(d.variables))
    for large in (ar.FVSBNModule(21), build("mixed")):
        with pytest.raises(ValueError, match=r"at most 2\*\*20"):
            large().enumerate_support()


@pytest.mark.parametrize("name", DISCRETE)
def test_importance_and_wake_sleep(name):
    prior, q = build(name), randomize(MODULES[name](), 0.2)

    def guide(observations=None):
        pyro.sample("z", ar.register("q", q)())

    rows, joint = exact_joint(prior)
    importance = infer.WeighedPredictive(
        noisy_copy(prior), guide=guide, num_samples=6000, parallel=True
    )()
    assert_close(importance.log_weights.exp().mean().log(), joint.logsumexp(0), atol=0.1, rtol=0)
    if name == "binary":  # this one draws its samples one by one, which is slow
        importance = infer.Importance(noisy_copy(prior), guide, num_samples=600).run()
        assert_close(importance.get_log_normalizer(), joint.logsumexp(0), atol=0.25, rtol=0)
    wake_sleep = infer.ReweightedWakeSleep(
        num_particles=50_000, insomnia=1.0, vectorize_particles=True, max_plate_nesting=0
    )
    target = -joint.logsumexp(0) - (joint.softmax(0).detach() * q().log_prob(rows)).sum()
    found = loss_and_gradients(wake_sleep, noisy_copy(prior), guide, prior, q)[1]
    assert_close(found, expected(target, prior, q)[1], atol=0.04, rtol=0)


def nuts(model):
    mcmc = infer.MCMC(infer.NUTS(model), num_samples=400, warmup_steps=80, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()


@pytest.mark.slow
def test_nuts_with_an_rnade_prior():
    prior, mean, covariance = gaussian_prior()
    z = nuts(noisy_copy(prior))["z"]
    assert_close(z.mean(0), mean, atol=0.15, rtol=0)
    assert_close(z.T.cov(), covariance, atol=0.15, rtol=0)


@pytest.mark.slow
def test_nuts_over_fvsbn_weights():
    x = torch.tensor([[1.0, 1]] * 9 + [[1, 0], [0, 0]])

    def model():
        weight = pyro.sample("weight", dist.Normal(0, 1).expand([2, 2]).to_event(2))
        with pyro.plate("rows", len(x)):
            pyro.sample("x", ar.FVSBN(weight, torch.zeros(2)), obs=x)

    drawn = nuts(model)["weight"][:, 1, 0]
    w = torch.linspace(-6, 6, 1001)
    density = (-(w**2) / 2 + 9 * w.sigmoid().log() + (-w).sigmoid().log()).softmax(0)
    assert_close(drawn.mean(), density @ w, atol=0.12, rtol=0)


@pytest.mark.parametrize("elbo", [infer.Trace_ELBO, infer.TraceMeanField_ELBO])
def test_auto_normal_finds_the_mean_field_posterior(elbo):
    prior, mean, covariance = gaussian_prior()
    guide = autoguide.AutoNormal(model := noisy_copy(prior), init_loc_fn=autoguide.init_to_sample)
    loss = elbo(num_particles=200, vectorize_particles=True, max_plate_nesting=0)
    svi = infer.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.985}), loss)
    for _ in range(250):
        svi.step()
    assert_close(guide.locs.z.data, mean, atol=0.05, rtol=0)
    assert_close(guide.scales.z.data, covariance.inverse().diag().rsqrt(), atol=0.05, rtol=0)


def test_the_laplace_approximation_sees_the_hessian():
    prior = ar.RNADEModule(4, hidden=5, components=1, activation="sigmoid", direct=False)
    guide = autoguide.AutoLaplaceApproximation(
        model := noisy_copy(randomize(prior).requires_grad_(False))
    )
    svi = infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.03}), infer.Trace_ELBO())
    for _ in range(150):
        svi.step()
    hessian = torch.func.hessian(lambda z: -prior().log_prob(z))(guide.loc.detach()) + torch.eye(4)
    assert_close(
        guide.laplace_approximation().get_posterior().covariance_matrix,
        hessian.inverse(),
        atol=1e-4,
        rtol=1e-3,
    )
    assert (hessian - hessian.diag().diag()).abs().max() > 0.05


def test_autoguides_and_nuts_refuse_a_mixed_latent():
    model = noisy_copy(build("mixed"))
    for attempt in (
        autoguide.AutoNormal(model),
        autoguide.AutoDelta(model),
        infer.MCMC(infer.NUTS(model), 1, disable_progbar=True).run,
    ):
        with pytest.raises((NotImplementedError, ValueError), match="RowSupport"):
            attempt()


def test_init_to_sample_starts_near_a_distant_prior():
    prior = ar.RNADEModule(4, hidden=2)
    prior.initialize(50 + torch.randn(100, 4))
    guide = autoguide.AutoNormal(noisy_copy(prior), init_loc_fn=autoguide.init_to_sample)
    assert (guide()["z"] - 50).abs().max() < 10


def test_guides_that_pyro_cannot_train():
    prior, q = build("binary"), build("binary")

    def guide():
        pyro.sample("z", ar.register("q", q)())

    with pytest.raises(NotImplementedError, match="reparameterized"):
        infer.TraceMeanField_ELBO().loss(noisy_copy(prior), guide)
    renyi = infer.RenyiELBO(alpha=0, num_particles=5, max_plate_nesting=0)
    assert all(
        g.abs().max() < 1e-6 for g in loss_and_gradients(renyi, noisy_copy(prior), guide, q)[1]
    )


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(parallel):
    def model():
        with pyro.plate("rows", 3):
            z = pyro.sample("z", dist.Normal(0, 1))
            pyro.sample("x", module(z[..., None]))

    module = ar.FVSBNModule(2, context_features=1)
    module.context_weight.data += 100
    z = torch.randn(5, 3).sign()
    assert torch.equal(
        infer.Predictive(model, {"z": z}, parallel=parallel)()["x"],
        (z > 0).float()[..., None].expand(5, 3, 2),
    )


def test_a_transformed_rnade():
    d = build("laplace")()
    positive = dist.TransformedDistribution(d, [dist.transforms.ExpTransform()])
    y = positive.expand([3]).sample()
    assert_close(positive.log_prob(y), d.log_prob(y.log()) - y.log().sum(-1))


def test_obs_mask_hides_whole_rows(name):
    d = build(name)()
    x, seen = d.sample((3,)), torch.tensor([True, False, True])

    def model():
        with pyro.plate("rows", 3):
            pyro.sample("x", d, obs=x, obs_mask=seen)

    trace = poutine.trace(model).get_trace()
    trace.compute_log_prob()
    assert_close(trace.nodes["x_observed"]["log_prob"], d.log_prob(x) * seen)


def test_two_modules_train_a_frozen_one_does_not_and_all_pickle(name):
    modules = [build(name), build(name), build(name).requires_grad_(False)]
    x, before = modules[0]().sample(), copy.deepcopy(modules)

    def model():
        for k, module in enumerate(modules):
            pyro.sample(f"x{k}", ar.register(f"m{k}", module)(), obs=x)

    infer.SVI(model, nothing, pyro.optim.SGD({"lr": 1e-4}), infer.Trace_ELBO()).step()
    assert [
        (new().log_prob(x) - old().log_prob(x)).sign()
        for new, old in zip(modules, before, strict=True)
    ] == [1, 1, 0]
    for wrap in (lambda m: m(), lambda m: m):
        poutine.trace(model).get_trace()  # registering attaches Pyro's weak references again
        thawed = pickle.loads(pickle.dumps(wrap(modules[0])))
        d = thawed() if isinstance(thawed, torch.nn.Module) else thawed
        assert d.log_prob(x) == modules[0]().log_prob(x)


def test_register_refuses_a_reused_name():
    first = ar.register("m", build("binary"))
    assert ar.register("m", first) is first
    for other in (build("binary"), build("fvsbn")):
        with pytest.raises(ValueError, match="already holds another module named 'm'"):
            ar.register("m", other)
    pyro.clear_param_store()
    assert ar.register("m", other) is other


@pytest.mark.parametrize("local", [False, True])
def test_inside_a_users_pyro_module(name, local):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.density = build(name)

        def forward(self, x):
            with pyro.plate("rows", len(x)):
                pyro.sample("x", self.density(), obs=x)

    with pyro.settings.context(module_local_params=local):
        model = Model()
        x = model.density().sample((5,))
        exact = gradients(-model.density().log_prob(x).sum(), model.density)
        if local:
            infer.Trace_ELBO()(model, PyroModule[torch.nn.Identity]())(x).backward()
        else:
            infer.Trace_ELBO().loss_and_grads(model, nothing, x)
        assert_close(tuple(p.grad for p in model.density.parameters()), exact)
        assert len(pyro.get_param_store().keys()) == (0 if local else len(exact))


def with_every_kind_of_weight(name):
    """A module, and the arguments of its call."""
    context = torch.tensor([0.3, -1.0])
    if name == "network":
        variables = dict(zip("abcd", MIXED, strict=True))
        edges = [("b", "c"), ("c", "a"), ("a", "d")]
        kinds = {"c": "table", "a": "linear", "d": "neural"}
        return randomize(ar.BayesianNetworkModule(variables, edges, conditionals=kinds), 0.3), ()
    if name == "sequence":
        return randomize(ar.SequenceModule(MIXED, hidden=3, context_features=2), 0.2), (3, context)
    if name == "ensemble":
        return ar.EnsembleModule([build("mixed"), build("mixed", order=None)]), ()
    return build(name, context_features=2), (context,)


@pytest.mark.parametrize("particles", [None, 3])
@pytest.mark.parametrize("name", [*MODULES, "network", "sequence", "ensemble"])
def test_pyro_sample_on_every_weight(name, particles):
    plain, arguments = with_every_kind_of_weight(name)
    plain = plain.double()
    module, x = copy.deepcopy(plain), plain(*arguments).sample((5,))
    to_pyro_module_(module)
    weights = dict(plain.named_parameters())
    for key, weight in weights.items():
        path, _, own = key.rpartition(".")
        prior = dist.Normal(weight.detach(), 0.1).to_event()
        setattr(module.get_submodule(path), own, PyroSample(prior))

    def model():
        d = module(*arguments)
        with pyro.plate("rows", 5, dim=-1):
            pyro.sample("x", d, obs=x)

    trace = poutine.trace(pyro.plate("all", particles, dim=-2)(model) if particles else model)
    sites = trace.get_trace().nodes
    found = sites["x"]["fn"].log_prob(x).reshape(-1, 5)
    assert len(found) == (particles or 1)
    for k, own in enumerate(found):
        drawn = {key: sites[key]["value"].reshape(-1, *w.shape)[k] for key, w in weights.items()}
        assert_close(own, torch.func.functional_call(plain, drawn, arguments).log_prob(x))


def test_a_batch_of_weights_forecasts_from_a_history():
    module, (_, context) = with_every_kind_of_weight("sequence")
    history, x = module(5, context).sample().split([3, 2])
    pair = {key: torch.stack([w, w / 2]) for key, w in module.named_parameters()}

    def forecast(weights, history):
        return torch.func.functional_call(module, weights, (2, context), {"history": history})

    alone = [forecast({key: w[k] for key, w in pair.items()}, history).log_prob(x) for k in (0, 1)]
    assert_close(forecast(pair, history).log_prob(x), torch.stack(alone))
    assert forecast(pair, history).sample((3,)).shape == (3, 2, 2, 4)
    history[0, 0] = torch.nan
    with pytest.raises(ValueError, match="one set of weights"):
        forecast(pair, history)


def test_torch_func_transforms(name):
    module = build(name).double()
    x, parameters = module().sample((3,)), dict(module.named_parameters())

    def log_prob(parameters, x):
        return torch.func.functional_call(module, parameters, ()).log_prob(x)

    assert_close(torch.func.vmap(module().log_prob)(x), module().log_prob(x))
    rows = [gradients(module().log_prob(row), module) for row in x]
    exact = dict(zip(parameters, map(torch.stack, zip(*rows, strict=True)), strict=True))
    assert_close(torch.func.jacrev(log_prob)(parameters, x), exact)
    assert_close(torch.func.jacfwd(log_prob)(parameters, x), exact)
    assert_close(torch.func.vmap(torch.func.grad(log_prob), (None, 0))(parameters, x), exact)
    batched = torch.autograd.grad(
        module().log_prob(x),
        list(parameters.values()),
        torch.eye(3).double(),
        is_grads_batched=True,
    )
    assert_close(batched, tuple(exact.values()))


@pytest.mark.parametrize("name", ["fvsbn", "mixed", "rnade"])
@pytest.mark.slow
def test_torch_compile(name):
    module = build(name, ORDER)
    x = module().sample((3,))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: module().log_prob(x).sum(), backend="aot_eager")(x)
    assert_close(
        expected(compiled, module),
        expected(module().log_prob(x).sum(), module),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("role", ["prior", "noise"])
def test_pyro_contrib_forecast(role):
    d = gaussian_prior()[0]()

    class Model(ForecastingModel):
        def model(self, zero_data, covariates):
            if role == "noise":
                return self.predict(d, zero_data)
            with self.time_plate:
                level = pyro.sample("level", d)
            self.predict(dist.Normal(torch.zeros(4), 0.1).to_event(1), level)

    data, covariates = torch.zeros(3, 4), torch.zeros(5, 0)

    def forecast():
        forecaster = Forecaster(Model(), data, covariates[:3], num_steps=2, log_every=0)
        return forecaster(data, covariates, num_samples=2000)

    if role == "noise":
        with pytest.raises(NotImplementedError, match="reshape_batch"):
            forecast()
    else:
        assert_close(forecast().mean([0, 1]), d.sample((4000,)).mean(0), atol=0.15, rtol=0)
