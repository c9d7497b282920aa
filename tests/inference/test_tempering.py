"""The tempered sampler on targets with closed forms."""

import math

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal, Poisson
from torch.testing import assert_close

from pyro_ar._inference.particles.metropolis import ScoredPoints, Target
from pyro_ar._inference.particles.tempering import rejuvenate, replay, temper
from pyro_ar._variables import Noise

LIMITS = {"max_stages": 200, "max_rounds": 20}


class Copies(Target):
    """One problem, ``count`` times over."""

    def __init__(self, log_prior, log_likelihood, states, resolution, count=1):
        self.parts = log_prior, log_likelihood, states, resolution
        self.states, self.resolution = torch.tensor(states), torch.tensor(resolution)
        self.free = torch.ones(count, len(states), dtype=torch.bool)

    def score(self, x):
        return ScoredPoints(x, self.parts[0](x), self.parts[1](x))

    def select(self, index):
        return Copies(*self.parts, len(index))


def normal(x, scale=1.0):
    return Normal(0.0, scale, validate_args=False).log_prob(x)


def solved(target, x):
    population = temper(target, x, Noise(0), **LIMITS)
    rejuvenate(target, population, Noise(1), max_rounds=20)
    return population


def test_a_regression_with_vague_priors_and_unscaled_data():
    D = 20
    inputs = (torch.randn(60, D).double() + 3) * torch.logspace(-1, 2, D)
    y = inputs @ torch.randn(D).double() + torch.randn(60)
    target = Copies(
        lambda x: normal(x, 100.0).sum(-1),
        lambda x: normal(y - x @ inputs.T).sum(-1),
        [0] * D,
        [0] * D,
    )
    found = solved(target, 100 * torch.randn(1000, 1, D).double())
    covariance = (inputs.T @ inputs + torch.eye(D) / 100**2).inverse()
    deviation = covariance.diagonal().sqrt()
    assert ((found.x[:, 0].mean(0) - covariance @ inputs.T @ y).abs() < 0.2 * deviation).all()
    assert_close(found.x[:, 0].std(0), deviation, rtol=0.12, atol=0)
    marginal = MultivariateNormal(0 * y, 100**2 * inputs @ inputs.T + torch.eye(60))
    assert found.log_evidence.item() == pytest.approx(marginal.log_prob(y).item(), abs=2)


def test_a_label_a_count_and_a_number_together():
    """The number is near 4 times the label, and its sum with the count is seen to be 17."""
    shares = torch.tensor([0.9, 0.09, 0.01])

    def log_prior(x):
        label, count, number = x.unbind(-1)
        of_count = Poisson(4.0, validate_args=False).log_prob(count).where(count >= 0, -math.inf)
        return shares.log()[label.long()] + of_count + normal(number - 4 * label)

    target = Copies(log_prior, lambda x: normal(x[..., 1:].sum(-1) - 17, 0.1), [3, 0, 0], [1, 1, 0])
    label = torch.multinomial(shares, 4000, replacement=True).float()
    x = torch.stack([label, Poisson(4.0).sample((4000,)), 4 * label + torch.randn(4000)], -1)
    found = solved(target, x[:, None])
    counts = torch.arange(40.0)
    joint = shares.log()[:, None] + Poisson(4.0).log_prob(counts)
    joint = joint + normal(17 - counts - 4 * torch.arange(3)[:, None], 1.01**0.5)
    truth = (joint - joint.logsumexp((0, 1))).exp()
    assert_close(found.x[:, 0, 0].long().bincount() / 4000, truth.sum(1), atol=0.04, rtol=0)
    assert found.x[:, 0, 1].mean() == pytest.approx(float(truth.sum(0) @ counts), abs=0.2)
    assert found.log_evidence.item() == pytest.approx(joint.logsumexp((0, 1)).item(), abs=0.2)


def test_a_replayed_schedule_is_unbiased_with_few_particles():
    target = Copies(lambda x: normal(x[..., 0]), lambda x: normal(x[..., 0] - 1, 0.02), [0], [0])
    target, schedule = target.select(range(4000)), []
    temper(target, torch.randn(16, 4000, 1), Noise(0), schedule=schedule, **LIMITS)
    found = replay(target, torch.randn(8, 4000, 1), schedule, Noise(1)).log_evidence
    errors = found - normal(torch.tensor(1.0), 1.0004**0.5)
    assert abs(errors.exp().mean() - 1) < 4 * errors.exp().std() / 4000**0.5 < 0.08
    assert errors.mean() < -0.1  # so the test could tell


@pytest.mark.parametrize("outside", [-math.inf, math.nan])
@pytest.mark.parametrize("edge", [1.5, 100])
def test_a_likelihood_that_rules_out_most_particles_or_all(edge, outside):
    def log_likelihood(x):
        return normal(x[..., 0] - 2, 0.1).where(x[..., 0] > edge, outside)

    target = Copies(lambda x: normal(x[..., 0]), log_likelihood, [0], [0])
    found = solved(target, torch.randn(4000, 1, 1))
    truth = normal(torch.tensor(2.0), 1.01**0.5).item() if edge < 2 else -math.inf
    assert found.log_evidence.item() == pytest.approx(truth, abs=0.25)
    assert ((found.x > edge) | (found.weight == 0).unsqueeze(-1)).all()
