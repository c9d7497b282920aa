"""A Poisson type that the library has never heard of works in every model and solver."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nan

import pyro_ar as ar
from pyro_ar._variables import Conditional, Variable


@dataclass(frozen=True)
class Poisson(Variable):
    outputs = 1
    bounds = (0, math.inf)

    def conditional(self, outputs, units):
        return Counts(outputs[..., 0].exp())

    def start(self, z):
        return ((z.sum() + 1) / (len(z) + 1)).log().reshape(1)


@dataclass
class Counts(Conditional):
    rate: torch.Tensor

    @property
    def like(self):
        return self.rate

    def log_prob(self, x):
        return (x * self.rate.log() - self.rate - (x + 1).lgamma()).where(x >= 0, -math.inf)

    def log_mass_between(self, low, high):
        def below(x):
            return torch.special.gammaincc(x.clamp(1, 1e4), self.rate) * (x > 0)

        return (below(high.floor() + 1) - below(low.ceil())).clamp(min=0).log()

    def moments(self):
        return self.rate, self.rate


def build(kind):
    if kind == "nade":
        return ar.NADEModule([Poisson(), ar.Binary()], hidden=4)
    variables = {"calls": Poisson(), "busy": ar.Binary()}
    return ar.BayesianNetworkModule(variables, [("calls", "busy")], hidden=4)


@pytest.mark.parametrize("kind", ["nade", "network"])
def test_a_new_type_is_fitted_scored_sampled_and_inferred(kind):
    calls = torch.poisson(torch.full((2000,), 4.0))
    x = torch.stack([calls, (calls - 4).sigmoid().bernoulli()], -1)
    x[(x[:, 1] == 1) & (torch.rand(2000) < 0.5), 0] = nan  # which leaves a mean of 3.5
    module = build(kind)
    ar.fit(module, x, epochs=12, batch_size=300, lr=0.1, progress=False)
    d = module.requires_grad_(False)()
    rate = d.conditional(torch.zeros(2), 0).mean.item()
    assert rate == pytest.approx(4, abs=0.2)

    busy = torch.stack([torch.arange(40.0), torch.ones(40)], -1)
    terms = d.log_prob_by_variable(busy)
    np.testing.assert_allclose(terms[:, 0], stats.poisson(rate).logpmf(range(40)), rtol=1e-4)
    drawn = d.sample((4000,))[:, 0]
    assert stats.binomtest(int((drawn <= 3).sum()), 4000, stats.poisson(rate).cdf(3)).pvalue > 1e-3

    joint = terms.sum(-1)
    p = ar.posterior(d, torch.tensor([nan, 1]), particles=2000)
    assert p.log_evidence.item() == pytest.approx(joint.logsumexp(0).item(), abs=0.06)
    assert p.mean[0].item() == pytest.approx((joint.softmax(0) @ busy[:, 0]).item(), abs=0.15)
    few = ar.posterior(d, ar.Evidence(torch.tensor([nan, 1]), high=[5, nan]))
    assert few.exact and few.log_evidence.item() == pytest.approx(joint[:6].logsumexp(0).item())
