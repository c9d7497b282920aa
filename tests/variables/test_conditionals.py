"""Every conditional's density, masses, quantiles, moments and draws, against SciPy."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._variables import Conditional, Noise, Region, Uniforms, Units
from pyro_ar._variables.conditional import Blend, least

from .. import reference

LOC, SCALE = 2.0, 3.0
REAL = [
    ar.Real(components=3),
    ar.Real(components=2, family="laplace", equal_weights=True),
    ar.Real(low=1, high=6, components=3),
    ar.Real(high=0.5, components=2, family="laplace"),
]
DISCRETE = [
    ar.Binary(),
    ar.Nominal(4),
    ar.Integer(components=3),
    ar.Integer(low=-1, high=7, components=1),
]
every_type = pytest.mark.parametrize("variable", REAL + DISCRETE, ids=repr)
BOUNDS = st.sampled_from([-math.inf, math.inf]) | st.integers(-40, 40).map(lambda k: k / 4)


def number(value):
    return torch.tensor(value, dtype=torch.float64)


def make(variable, tails=None):
    outputs = torch.randn(variable.outputs, generator=torch.Generator().manual_seed(1)).double()
    return variable.conditional(outputs, Units(number(LOC), number(SCALE), tails)), outputs.numpy()


def uniforms(count):
    return Uniforms(*Noise(0).uniform(torch.empty(2, count, dtype=torch.float64)))


def whole_numbers(variable):
    return np.arange(max(variable.bounds[0], -200), min(variable.bounds[1], 200) + 1)


def true_mass(variable, outputs, low, high):
    if variable.discrete:
        values = [x for x in whole_numbers(variable) if low <= x <= high]
        return sum(np.exp(reference.conditional(variable, outputs, x, LOC, SCALE)) for x in values)
    k = variable.components
    weights = special.softmax(outputs[:k] if len(outputs) == 3 * k else np.zeros(k))
    family = stats.norm if variable.family == "gaussian" else stats.laplace
    parts = family(
        LOC + SCALE * outputs[-2 * k : -k], SCALE * (np.logaddexp(0, outputs[-k:]) + 1e-3)
    )
    bottom, top = variable.bounds
    inside = weights @ (parts.cdf(min(high, top)) - parts.cdf(max(low, bottom)))
    return max(inside, 0) / (weights @ (parts.cdf(top) - parts.cdf(bottom)))


@every_type
@given(BOUNDS, BOUNDS)
def test_the_mass_of_any_range(variable, low, high):
    conditional, outputs = make(variable)
    found = conditional.log_mass(Region(number(low), number(high))).exp()
    assert found.item() == pytest.approx(true_mass(variable, outputs, low, high), abs=1e-9)


@pytest.mark.parametrize("variable", DISCRETE, ids=repr)
def test_the_mass_of_a_set_within_a_range(variable):
    conditional, outputs = make(variable)
    allowed = torch.tensor([True, True, False, True])
    region = Region(number(0.5), number(9), number([0, 1, 2, 3]), allowed)
    expected = true_mass(variable, outputs, 1, 1) + true_mass(variable, outputs, 3, 3)
    assert conditional.log_mass(region).exp().item() == pytest.approx(expected)
    assert set(conditional.draw(uniforms(200), region).tolist()) <= {1, 3}


@every_type
def test_icdf_is_the_least_value_that_reaches_a_level(variable):
    conditional, outputs = make(variable)
    levels = [1e-6, 0.03, 0.4, 0.77, 0.9999]
    for q, x in zip(levels, conditional.icdf(number(levels)).tolist(), strict=True):
        assert true_mass(variable, outputs, -math.inf, x - 1e-6) < q
        assert true_mass(variable, outputs, -math.inf, x) >= q - 1e-10


@every_type
def test_icdf_at_0_and_1_is_an_end_of_the_support(variable):
    conditional, _ = make(variable)
    both = Blend([conditional, conditional], number([0.5, 0.5]).log())
    for own in (conditional, both):
        assert tuple(own.icdf(number([0, 1])).tolist()) == variable.bounds
        assert own.draw(Uniforms(number(0), number(0))).isfinite()


@every_type
@pytest.mark.parametrize("tails", [None, number([0.5, 2.0])], ids=["linear", "tails"])
def test_the_density_integrates_to_the_masses_and_moments(variable, tails):
    conditional, _ = make(variable, tails)
    if variable.discrete:
        x = number(np.arange(max(variable.bounds[0], -999), min(variable.bounds[1], 999) + 1))
        weights = conditional.log_prob(x).exp()
    else:
        edges = np.linspace(max(variable.bounds[0], -300), min(variable.bounds[1], 300), 120_001)
        x = number(edges[:-1] + edges[1:]) / 2
        weights = conditional.log_prob(x).exp() * (edges[1] - edges[0])
    middle = len(x) // 2 if variable.discrete else len(x) * 49 // 100
    assert weights.sum().item() == pytest.approx(1, abs=1e-5)
    below = conditional.cdf((x[middle - 1] + x[middle]) / 2)
    assert below.item() == pytest.approx(weights[:middle].sum().item(), abs=1e-5)
    mean, variance = conditional.moments()
    assert mean.item() == pytest.approx((weights @ x).item(), abs=1e-3)
    assert variance.item() == pytest.approx((weights @ (x - mean) ** 2).item(), rel=1e-3)


@every_type
@pytest.mark.parametrize("bounds", [None, (-math.inf, 1.5), (0.2, 4.0)])
def test_draws_follow_the_conditional_within_a_range(variable, bounds):
    conditional, outputs = make(variable)
    low, high = bounds or (-math.inf, math.inf)
    x = conditional.draw(uniforms(3000), bounds and Region(number(low), number(high)))
    assert low <= x.min() and x.max() <= high and variable.contains(x).all()
    total = true_mass(variable, outputs, low, high)
    for cut in x.quantile(number([0.1, 0.3, 0.5, 0.8]), interpolation="lower").tolist():
        expected = true_mass(variable, outputs, low, cut) / total
        assert stats.binomtest(int((x <= cut).sum()), len(x), min(expected, 1)).pvalue > 1e-4


@pytest.mark.parametrize("family, peer", [("gaussian", stats.norm), ("laplace", stats.laplace)])
@pytest.mark.parametrize("edge", [7.0, -7.0, 40.0])
def test_far_tails_in_float32(family, peer, edge):
    outputs = torch.tensor([0, 0, math.log(math.expm1(0.999))], requires_grad=True)
    units = Units(torch.tensor(0.0), torch.tensor(1.0))
    conditional = ar.Real(components=1, family=family).conditional(outputs, units)
    region = Region(*torch.tensor([edge, math.inf] if edge > 0 else [-math.inf, edge]))
    log_mass = conditional.log_mass(region)
    assert log_mass.item() == pytest.approx(peer.logsf(abs(edge)), abs=1e-3)
    hazard = math.exp(peer.logpdf(edge) - peer.logsf(abs(edge)))
    slope = torch.autograd.grad(log_mass, outputs)[0][1]
    assert slope.item() == pytest.approx(math.copysign(hazard, edge), rel=1e-3)
    x = conditional.draw(Uniforms(*torch.rand(2, 2000)), region).detach().abs().double()
    assert stats.kstest(np.exp(peer.logsf(x) - peer.logsf(abs(edge))), "uniform").pvalue > 1e-3


def test_a_narrow_range_does_not_cancel_in_float32():
    _, outputs = make(REAL[0])
    units = Units(torch.tensor(LOC), torch.tensor(SCALE))
    conditional = REAL[0].conditional(torch.tensor(outputs).float(), units)
    found = conditional.log_mass(Region(torch.tensor(1.0), torch.tensor(1 + 2**-20)))
    assert found.item() == pytest.approx(math.log(true_mass(REAL[0], outputs, 1, 1 + 2**-20)))


@pytest.mark.parametrize("variable", [*REAL, DISCRETE[2]], ids=repr)
def test_gradients_pass_through_masses(variable):
    units = Units(number(LOC), number(SCALE), number([1.0, 2.0]))
    region = Region(number([-math.inf, -3, -1, -math.inf]), number([4, 5, math.inf, math.inf]))
    outputs = torch.tensor(make(variable)[1], requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda o: variable.conditional(o, units).log_mass(region), outputs
    )


@dataclass
class Rain(Conditional):
    """0 with the probability 0.3, and otherwise exponential."""

    like = number(0.0)

    def log_prob(self, x):
        return (math.log(0.7) - x).where(x > 0, math.log(0.3))

    def log_mass_between(self, low, high):
        wet = (-low.clamp(min=0)).exp() - (-high.clamp(min=0)).exp()
        return (0.3 * ((low <= 0) & (high >= 0)).double() + 0.7 * wet.clamp(min=0)).log()

    def moments(self):
        return number(0.7), number(0.91)


def test_a_point_mass_beside_a_density_needs_only_its_masses():
    assert_close(Rain().icdf(number([0.01, 0.3, 0.65])), number([0, 0, math.log(2)]))
    x = Rain().draw(uniforms(4000), Region(number(-1), number(1)))
    dry = 0.3 / (0.3 + 0.7 * integrate.quad(lambda t: math.exp(-t), 0, 1)[0])
    assert stats.binomtest(int((x == 0).sum()), len(x), dry).pvalue > 1e-3
    assert stats.kstest(x[x != 0], stats.truncexpon(1).cdf).pvalue > 1e-3
    both = Region(number(-1), number(9), number([0, 1]), torch.tensor([True, True]))
    assert Rain().log_mass(both).exp().item() == pytest.approx(0.3)


@pytest.mark.parametrize("dtype, width", [(torch.float32, 32), (torch.float64, 64)])
@given(data=st.data(), tries=st.integers(0, 5000))
def test_a_search_lands_exactly_on_a_jump(dtype, width, data, tries):
    finite = st.floats(allow_nan=False, allow_infinity=False, width=width)
    jumps = torch.tensor(data.draw(st.lists(finite, min_size=1, max_size=3)), dtype=dtype)
    assert torch.equal(least(lambda x: x >= jumps, jumps, tries), jumps)
