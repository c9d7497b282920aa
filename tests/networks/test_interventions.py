"""Soft interventions against brute force, closed forms and SciPy."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats
from torch import nan, tensor
from torch.testing import assert_close

import pyro_ar as ar

from ..samples import randomize
from .test_scalar_distributions import shifted

FINITE = {"a": ar.Binary(), "b": ar.Integer(low=1, high=3), "c": ar.Nominal(3)}
EDGES = [("a", "b"), ("b", "c"), ("a", "c")]
REAL = ar.Real(components=1)
PARTS = dist.Categorical(tensor([0.3, 0.7])), dist.Normal(tensor([-1.0, 2.0]), 0.5)
CASES = {
    "normal": (REAL, dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    "torch's uniform": (REAL, torch.distributions.Uniform(1.0, 3.0), stats.uniform(1, 2)),
    "lognormal": (ar.Real(low=0), dist.LogNormal(0.0, 0.5), stats.lognorm(0.5)),
    "beta": (REAL, dist.Beta(2.0, 5.0), stats.beta(2, 5)),
    "poisson": (ar.Integer(low=0), dist.Poisson(3.0), stats.poisson(3)),
}


def chain(variable):
    """A coin, then the node to be set, then a reading with a linear mean."""
    variables = {"coin": ar.Binary(), "set": variable, "reading": REAL}
    edges = [("coin", "set"), ("set", "reading")]
    module = ar.BayesianNetworkModule(variables, edges, conditionals={"reading": "linear"})
    module.nodes[2].weight.data.fill_(0.8)
    return module()


def test_a_finite_node_is_exact():
    d = randomize(ar.BayesianNetworkModule(FINITE, EDGES))()
    policy = tensor([[0.0, 0.2, 0.3, 0.5], [0.0, 0.6, 0.3, 0.1]])
    soft = d.do({"b": dist.Categorical(policy)})
    rows = d.enumerate_support()
    terms = d.log_prob_by_variable(rows)
    expected = (terms[:, 0] + terms[:, 2]).exp() * policy[:, rows[:, 1].long()]
    assert_close(soft.log_prob(rows[:, None]).exp().T, expected)

    p = ar.posterior(soft, tensor([nan, nan, 2.0]))
    seen = expected * (rows[:, 2] == 2)
    assert torch.as_tensor(p.exact).all()
    assert_close(p.mean[:, :2], seen @ rows[:, :2] / seen.sum(-1, keepdim=True))
    drawn = soft.sample((4000,))[..., 1]
    assert_close(drawn.mean(0), policy @ torch.arange(4.0), atol=0.05, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_posterior_against_quadrature(case):
    variable, distribution, oracle = CASES[case]
    d = chain(variable)
    grid = tensor(oracle.ppf((torch.arange(4000) + 0.5) / 4000)).float()
    rows = torch.stack([torch.zeros(4000), grid, torch.full((4000,), 2.5)], -1)
    likelihood = d.log_prob_by_variable(rows)[:, 2].exp()
    soft = d.do({"set": distribution})
    evidence = tensor([nan, nan, 2.5])
    p = ar.posterior(soft, evidence, particles=4000)
    assert p.mean[1].item() == pytest.approx(
        (likelihood @ grid / likelihood.sum()).item(), abs=0.07
    )
    assert p.log_evidence.item() == pytest.approx(likelihood.mean().log().item(), abs=0.07)


@pytest.mark.parametrize("case", CASES)
def test_ranges_and_quantiles(case):
    variable, distribution, oracle = CASES[case]
    soft = chain(variable).do({"set": distribution})
    blank = torch.full((3,), nan)
    low = 0.5 if case == "beta" else 1.5
    between = ar.Evidence(blank, low=tensor([nan, low, nan]), high=tensor([nan, 4.0, nan]))
    mass = oracle.cdf(4) - oracle.cdf(low)
    assert ar.NanMasked(soft).log_prob(between).item() == pytest.approx(math.log(mass), abs=1e-3)
    drawn = ar.posterior(soft, between).sample((50,))[:, 1]
    assert low <= drawn.min() < drawn.max() <= 4
    low, middle, high = ar.posterior(soft, blank).quantile("set", [0, 0.8, 1]).tolist()
    assert middle == pytest.approx(oracle.ppf(0.8), abs=1e-3)
    assert (low, high) == oracle.support()


@pytest.mark.parametrize("case", ["normal", "beta"])
def test_sharp_evidence_steers_the_node(case):
    module = ar.BayesianNetworkModule(
        {"set": REAL, "reading": REAL}, [("set", "reading")], conditionals={"reading": "linear"}
    )
    module.nodes[1].weight.data.fill_(1.0)
    module.nodes[1].bias.data[-2:] = tensor([0.0, -20.0])  # a copy, within the least spread
    p = ar.posterior(module().do({"set": CASES[case][1]}), tensor([nan, 0.6]))
    assert p.mean[0].item() == pytest.approx(0.6, abs=3e-4)
    assert p.log_evidence.item() == pytest.approx(CASES[case][2].logpdf(0.6), abs=0.2)


def test_any_single_distribution_will_do():
    mixture = dist.MixtureSameFamily(*PARTS)
    soft = chain(REAL).do({"set": mixture})
    x = soft.sample((2000,))
    assert (x[:, 1] > 0.5).float().mean().item() == pytest.approx(0.7, abs=0.04)
    assert_close(soft.log_prob_by_variable(x)[:, 1], mixture.log_prob(x[:, 1]))
    assert (soft.do({"set": dist.Delta(tensor(2.0))}).sample((3,))[:, 1] == 2).all()


@pytest.mark.parametrize(
    ("variable", "family"), [(REAL, lambda m: dist.StudentT(9.0, m)), (ar.Integer(), dist.Poisson)]
)
def test_a_batch_keeps_its_rows_apart_and_has_gradients(variable, family, monkeypatch):
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 1)
    means = torch.linspace(1, 30, 300, requires_grad=True)
    soft = chain(variable).do({"set": family(means)})
    x = soft.sample((2,))
    assert abs((x[..., 1] - means).mean()) < 0.6
    assert abs((x[..., 1] - means).std()) < 5
    expected = family(means).log_prob(x[..., 1])
    assert_close(soft.log_prob_by_variable(x)[..., 1], expected)
    evidence = x[0].index_fill(1, tensor([0, 2]), nan)
    found = ar.NanMasked(soft).log_prob(evidence)
    assert_close(found, expected[0])
    gradients = [torch.autograd.grad(own.sum(), means)[0] for own in (found, expected[0])]
    assert_close(*gradients)


def test_sites_use_the_distributions():
    dose = dist.Uniform(1.0, 2.0)
    soft = chain(REAL).do({"coin": dist.Bernoulli(0.9), "set": dose})
    with pyro.plate("rows", 1000):
        trace = poutine.trace(soft.sample_sites).get_trace()
    values = torch.stack([trace.nodes[name]["value"] for name in soft.names], -1)
    assert_close(trace.log_prob_sum(), soft.log_prob(values).sum())
    assert values[:, 0].mean().item() == pytest.approx(0.9, abs=0.04)

    def model():
        soft.sample_sites(obs={"coin": 1.0, "reading": 9.0})

    assert 1 < pyro.infer.autoguide.AutoNormal(model)()["set"] < 2


@pytest.mark.parametrize(
    ("variable", "distribution", "message"),
    [
        (ar.Binary(), dist.Normal(0.0, 1.0), "takes 0 or 1, but Normal is continuous"),
        (REAL, dist.Poisson(1.0), "but Poisson is discrete"),
        (ar.Nominal(2), dist.Categorical(torch.ones(4)), "puts 0.5 of its mass elsewhere"),
        (ar.Integer(low=1), dist.Poisson(1.0), "puts 0.37 of its mass elsewhere"),
        (ar.Integer(low=1000), dist.Poisson(1.0), "puts 1 of its mass elsewhere"),
        (ar.Integer(), dist.Geometric(1e-6), "over more than 1,048,576 values"),
        (ar.Real(low=0), dist.Normal(5.0, 1.0), "but Normal reaches beyond"),
        (ar.Real(low=0), shifted(dist.Gamma(2.0, 1.0), -1.0), "reaches beyond"),
        (REAL, dist.Empirical(torch.randn(5), torch.zeros(5)), "pass its draws"),
        (REAL, dist.ImproperUniform(dist.constraints.positive, (), ()), "of its mass elsewhere"),
        (REAL, dist.Stable(torch.full((2,), 1.5), 0.9, coords="S"), "a batch of distributions"),
        (REAL, dist.Normal(torch.zeros(2), 1.0).to_event(1), r"event_shape \(2,\)"),
        (REAL, dist.MixtureSameFamily(*PARTS).expand([4]), "a batch of distributions only if"),
    ],
)
def test_a_distribution_that_does_not_suit_its_node(variable, distribution, message):
    with pytest.raises(ValueError, match=message) as error:
        chain(variable).do({"set": distribution})
    assert "node 'set'" in str(error.value)
