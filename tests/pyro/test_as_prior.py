"""A guide as the prior of another model, under each of Pyro's algorithms."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import infer, poutine
from pyro.infer import autoguide
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._pyro.batching import broadcasts

from .test_auto_nade import PRIORS, draw


def tangled(model):
    """An untrained guide whose columns all depend on each other."""
    guide = ar.AutoNADE(model, hidden=4)
    guide()
    guide.row.direct_weight_unconstrained.data.normal_(std=0.2)
    real = torch.tensor([v.support is dist.constraints.real for v in guide.row.variables])
    guide.row.cholesky_unconstrained.data = 0.3 * (real * real[:, None]).tril(-1)
    return guide


def yesterday():
    pyro.sample("kind", dist.Categorical(torch.ones(3)))
    pyro.sample("rate", dist.Gamma(9.0, 9.0))
    with pyro.plate("groups", 2):
        pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("level", dist.Normal(500.0, 1.0))


@pytest.mark.parametrize("kind", PRIORS)
def test_it_has_the_guides_density_and_serves_a_second_guide(kind):
    site = PRIORS[kind]()

    def model():
        pyro.sample("first", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            pyro.sample("z", site)

    guide = tangled(model)
    drawn = poutine.trace(guide).get_trace()
    scored = poutine.trace(poutine.replay(prior := guide.as_prior(), drawn)).get_trace()
    assert_close(scored.log_prob_sum(), drawn.log_prob_sum().detach(), atol=2e-3, rtol=1e-4)
    for values in (prior(), tangled(prior).as_prior()()):
        assert values["z"].shape == (2, *site.shape()) and site.support.check(values["z"]).all()


def test_its_draws_are_the_guides_and_later_training_leaves_it_alone():
    guide = tangled(yesterday)
    prior, expected = guide.as_prior(), draw(guide, 10_000)
    guide.row.shift_unconstrained.data += 5
    found = draw(prior, 10_000)
    assert {name: value.shape for name, value in found.items()} == {
        name: value.shape for name, value in expected.items()
    }
    found, expected = (torch.cat(list(own.values()), -1) for own in (found, expected))
    assert ((found.mean(0) - expected.mean(0)).abs() < 0.06 * expected.std(0)).all()
    assert_close(found.T.corrcoef(), expected.T.corrcoef(), atol=0.06, rtol=0)
    assert not poutine.trace(prior).get_trace().param_nodes


def by_nuts(model):
    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=3), 200, 50, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()["level"].mean(0)


def by_svi(model):
    guide = autoguide.AutoNormal(poutine.block(model, hide=["kind", "on"]))
    elbo = infer.TraceEnum_ELBO(max_plate_nesting=1, num_particles=8, vectorize_particles=True)
    svi = infer.SVI(infer.config_enumerate(model), guide, pyro.optim.Adam({"lr": 0.03}), elbo)
    for _ in range(150):
        svi.step()
    return guide.median()["level"]


def by_auto_nade(model):
    return ar.fit_guide(model, ar.AutoNADE(model), progress=False).sample(2000)["level"].mean(0)


@pytest.mark.slow
@pytest.mark.parametrize("method", [by_nuts, by_svi, by_auto_nade])
def test_each_algorithm_agrees_with_importance_sampling(method):
    guide = tangled(yesterday)
    prior, drawn = guide.as_prior(), draw(guide, 50_000)
    y = drawn["level"].mean(0) + 1

    def likelihood(z):
        return dist.Normal(z["level"] + 0.3 * z["on"], 0.5)

    def today():
        z = prior()
        with pyro.plate("groups", 2):
            pyro.sample("y", likelihood(z), obs=y)

    assert broadcasts(today, 1)
    exact = likelihood(drawn).log_prob(y).sum(-1).softmax(0) @ drawn["level"]
    assert_close(method(today), exact, atol=0.12, rtol=0)


def test_predictive_and_condition():
    prior = tangled(yesterday).as_prior()
    found = infer.Predictive(
        pyro.condition(prior, {"rate": torch.tensor(2.0)}), num_samples=5, parallel=True
    )()
    assert (found["rate"] == 2).all() and found["level"].shape == (5, 2)
    with pytest.raises(ValueError, match="site 'level'"):
        pyro.condition(prior, {"level": torch.zeros(3)})()
