"""Registered modules in Pyro: their start, their penalty, their stop and their scales."""

import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from torch.testing import assert_close

import pyro_ar as ar


def likelihood(module, x):
    def model():
        with pyro.plate("rows", len(x)):
            pyro.sample("x", ar.register("module", module)(), obs=x)

    return model


def noisy_prior(prior, y, error, **plate):
    def model():
        with pyro.plate("rows", len(y), **plate) as rows:
            z = pyro.sample("z", ar.register("prior", prior)())
            pyro.sample("y", dist.Normal(z, error).to_event(1), obs=y[rows])

    return model


def answers(count):
    ability = torch.randn(count, 1)
    return dist.Bernoulli(logits=1.5 * (ability - torch.linspace(-1.5, 1.5, 15))).sample()


def test_a_default_nade_as_the_likelihood_is_as_good_as_by_fit():
    x, new = answers(5300).split([300, 5000])
    nade, by_fit = ar.NADEModule(15), ar.NADEModule(15)
    result = ar.fit_guide(likelihood(nade, x), None, progress=False)
    ar.fit(by_fit, x, progress=False)
    assert (by_fit().log_prob(new) - nade().log_prob(new)).mean() < 0.1
    assert result.sample(3) == {} and all(p.requires_grad for p in nade.parameters())


def test_a_likelihood_and_its_context_start_in_their_own_units():
    weight = 70_000 + 10_000 * torch.randn(200, 1)
    height = 1.7e-3 + 1e-8 * (weight - 70_000) + 2e-5 * torch.randn(200, 1)
    module = ar.RNADEModule(1, hidden=8, components=1, context_features=1)

    def model():
        with pyro.plate("rows", 200):
            pyro.sample("height", ar.register("module", module)(weight), obs=height)

    ar.fit_guide(model, None, progress=False)
    truth = dist.Normal(1.7e-3 + 1e-8 * (weight - 70_000), 2e-5).log_prob(height)
    assert module(weight).log_prob(height).mean() > truth.mean() - 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loc", "scale", "plate"), [(0, 1, {}), (170, 10, {"subsample_size": 300})]
)
def test_noise_does_not_blur_a_correlation(loc, scale, plate):
    """That of the readings is 0.76, and a mean-field bound gives about as little."""
    z = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.95], [0.95, 1]])).sample((900,))
    y = loc + scale * (z + 0.5 * torch.randn(900, 2))
    prior = ar.RNADEModule(2, hidden=16)
    model = noisy_prior(prior, y, 0.5 * scale, **plate)
    found = ar.fit_guide(model, ar.AutoNADE(model), progress=False).sample(200)["z"]
    drawn = prior().sample((20_000,))
    assert drawn.T.corrcoef()[0, 1] > 0.89
    assert_close(drawn.mean(0), y.mean(0), atol=0.1 * scale, rtol=0)
    low, high = (found.quantile(torch.tensor([0.05, 0.95]), 0) - loc) / scale
    assert 0.85 < ((low < z) & (z < high)).float().mean() < 0.94


def test_a_prior_is_started_for_another_guide_too():
    y = 5000 + 100 * torch.randn(150, 1)
    prior = ar.RNADEModule(1, hidden=4, components=1)
    model = noisy_prior(prior, y, 80.0)
    with pytest.warns(UserWarning, match="cannot be trusted"):  # the guide, after so few steps
        ar.fit_guide(model, AutoNormal(model), steps=40, progress=False)
    drawn = prior().sample((5000,))
    assert drawn.mean().item() == pytest.approx(y.mean().item(), abs=12)
    assert drawn.std().item() == pytest.approx((y.var().item() - 80**2) ** 0.5, rel=0.25)


def test_a_mixture_needs_no_guide_and_gives_its_classes():
    truth = torch.arange(120) % 2
    x = dist.Bernoulli(0.05 + 0.9 * truth[:, None].expand(120, 8)).sample()
    module = ar.FVSBNModule(8, context_features=2)
    module.weight.requires_grad_(False).zero_()

    @config_enumerate
    def model():
        with pyro.plate("rows", 120):
            k = pyro.sample("class", dist.Categorical(torch.tensor([0.5, 0.5])))
            pyro.sample("x", ar.register("module", module)(torch.eye(2)[k]), obs=x)
            pyro.factor("hint", torch.where((torch.arange(120) < 6) & (k != truth), -20.0, 0.0))

    classes = ar.fit_guide(model, None, progress=False).sample(10)["class"]
    assert (classes == truth).float().mean() > 0.97


def test_no_guide_is_refused_for_a_model_with_latents():
    model = noisy_prior(ar.RNADEModule(1), torch.zeros(5, 1), 1.0)
    with pytest.raises(ValueError, match="latent site 'z'"):
        ar.fit_guide(model, None)


def test_log_prior_is_minus_the_default_penalty():
    nade, fvsbn = ar.NADEModule(4, hidden=3), ar.FVSBNModule(4)
    fvsbn.weight.data.normal_()
    size = sum(w.abs().sum() for w in (nade.input_weight, nade.output_weight, nade.direct_weight))
    assert_close(nade.log_prior(), -size)
    assert_close(
        ar.EnsembleModule([nade, fvsbn]).log_prior(), -size - 0.3 * fvsbn.weight.abs().sum()
    )


@pytest.mark.parametrize(("loc", "scale"), [(170, 10), (0, 1e3), (1, 1e-4)])
def test_plain_svi_refuses_an_untouched_module_far_from_its_data(loc, scale):
    x = loc + scale * torch.randn(50, 2)
    module = ar.RNADEModule(2, hidden=4)
    svi = SVI(likelihood(module, x), lambda: None, pyro.optim.Adam({}), Trace_ELBO())
    with pytest.raises(ValueError, match="initialize"):
        svi.step()
    module.initialize(x)
    assert svi.step() == pytest.approx(-dist.Normal(loc, scale).log_prob(x).sum().item(), abs=40)


def test_the_parameter_store_holds_the_scales_and_the_order():
    x = torch.tensor([170.0, 70]) + 10 * torch.randn(200, 2)
    module, new = ar.RNADEModule(2, hidden=4, order=[1, 0]), ar.RNADEModule(2, hidden=4)
    ar.register("module", module).initialize(x)
    state = pickle.dumps(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(pickle.loads(state))
    with pytest.raises(ValueError, match="update_module_params"):
        ar.register("module", new)
    pyro.module("module", new, update_module_params=True)
    assert_close(ar.register("module", new)().log_prob(x), module().log_prob(x))


def test_an_estimated_likelihood_is_started_in_a_subsampled_plate():
    x = torch.tensor([170.0, 70]) + 10 * torch.randn(60, 2)
    x[::3, 0] = torch.nan
    module = ar.RNADEModule(2, hidden=4, components=1)

    def model():
        with pyro.plate("rows", 60, subsample_size=30) as rows:
            pyro.sample("x", ar.NanMasked(ar.register("module", module)()), obs=x[rows])

    assert len(ar.fit_guide(model, None, steps=3, progress=False).losses) == 3
    assert_close(module().sample((4000,)).mean(0), x.nanmean(0), atol=2, rtol=0)


def test_ctrl_c_in_a_refit_leaves_the_guide_and_the_module_usable(monkeypatch):
    y = 3 + torch.randn(80, 1)
    prior = ar.RNADEModule(1, hidden=4, components=1)
    model = noisy_prior(prior, y, 0.1)
    guide = ar.AutoNADE(model)
    ar.fit_guide(model, guide, steps=5, progress=False)

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("pyro_ar._pyro.fitting.rows.fit.fit_globals", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ar.fit_guide(model, guide, steps=5, progress=False)
    assert all(parameter.requires_grad for parameter in prior.parameters())
    assert_close(guide.median()["z"], y, atol=0.06, rtol=0)


def test_a_prior_behind_an_encoder_of_covariates_finds_its_units():
    x = torch.randn(100, 3)
    y = 900 + 50 * torch.randn(100, 1)
    inner = ar.RNADEModule(1, hidden=4, components=1, context_features=2)
    prior = torch.nn.Sequential(torch.nn.Linear(3, 2), inner)

    def model():
        with pyro.plate("rows", 100):
            z = pyro.sample("z", ar.register("prior", prior)(x))
            pyro.sample("y", dist.Normal(z, 5.0).to_event(1), obs=y)

    ar.fit_guide(model, ar.AutoNADE(model), steps=5, progress=False)
    drawn = prior(x).sample((40,))
    assert_close((drawn.mean(), drawn.std()), (y.mean(), y.std()), atol=8, rtol=0)
