"""Tilted conditionals, against the errors that an estimate from so many rows would have."""

import pytest
import torch

import pyro_ar as ar
from pyro_ar._variables.finite import Softmax
from pyro_ar._variables.tilt import RANGES, Tilt
from pyro_ar._variables.units import UNSCALED

MODELS = 20_000


def tilts(parts, rows, models=MODELS):
    errors = torch.randn(models, parts, generator=torch.Generator().manual_seed(0))
    return Tilt(errors.double(), torch.tensor([1 / rows]).double())


def normal():
    variable = ar.Real(components=1)
    return variable, variable.conditional(variable.start(torch.zeros(0)).double(), UNSCALED)


def test_shares_vary_as_those_of_a_sample_do():
    shares = torch.tensor([0.6, 0.3, 0.08, 0.02, 0]).double()
    found = tilts(5, 500).log_masses(shares.log()).exp()
    torch.testing.assert_close(found.mean(0), shares, rtol=0.01, atol=0)
    torch.testing.assert_close(found.var(0), shares * (1 - shares) / 500, rtol=0.1, atol=0)


def test_what_is_all_but_impossible_stays_so_however_few_the_rows():
    found = tilts(2, 0.1).log_masses(torch.tensor([1, 1e-9]).double().log()).exp()
    assert found[:, 1].mean() < 1e-6


def test_further_labels_take_the_same_errors():
    found = tilts(2, 100, 1).log_masses(torch.full((5,), 0.2).log())[0]
    assert found[0] == found[2] == found[4] != found[1] == found[3]


def test_a_number_s_mean_and_variance_vary_as_a_sample_s_do():
    variable, fitted = normal()
    mean, variance = fitted.moments()
    levels = (torch.arange(400).double()[:, None] + 0.5) / 400
    values = fitted.icdf(levels)
    ratios = tilts(RANGES, 300, 2000).log_ratio(variable, fitted, values).exp()
    assert (ratios.mean(0) - 1).abs().max() < 0.01
    z = (values - mean) / variance.sqrt()
    assert (ratios * z).mean(0).std() == pytest.approx(300**-0.5, rel=0.08)
    assert (ratios * z**2).mean(0).std() == pytest.approx(150**-0.5, rel=0.15)


@pytest.mark.parametrize("variable", [ar.Nominal(4), ar.Integer(low=0, high=3)])
def test_draws_follow_the_ratios(variable):
    fitted = Softmax(torch.tensor([0.5, 0.3, 0.15, 0.05]).double().log())
    tilt = tilts(RANGES if variable.ordered else 4, 5, 1)
    values = variable.values(fitted.like)
    expected = (tilt.log_ratio(variable, fitted, values) + fitted.log_prob(values)).exp()
    drawn = tilt.draw(variable, fitted, (torch.arange(2000).double() + 0.5) / 2000)
    assert (expected - fitted.log_prob(values).exp()).abs().max() > 0.05
    torch.testing.assert_close(drawn.long().bincount().double() / 2000, expected, atol=1e-3, rtol=0)
