"""Entropy and mutual information against brute force, closed forms and quadrature."""

import math

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._inference.answers import neighbours
from pyro_ar._variables import Noise

from .. import reference
from ..samples import DISCRETE, build, gaussian


def entropy_of(rows, weights, columns):
    codes = rows[:, columns].unique(dim=0, return_inverse=True)[1]
    return torch.special.entr(codes.bincount(weights.detach())).sum().item()


def information_of(rows, weights, a, b):
    apart = entropy_of(rows, weights, [a]) + entropy_of(rows, weights, [b])
    return apart - entropy_of(rows, weights, [a, b])


@settings(max_examples=15)
@given(
    st.sampled_from(DISCRETE),
    st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=3),
    st.integers(0, 3),
    st.integers(0, 3),
)
def test_exact_for_any_pattern_of_evidence(name, hidden, a, b):
    torch.manual_seed(0)
    module = build(name)
    d, rows = module(), reference.all_rows(module.variables)
    evidence = d.sample((len(hidden),)).masked_fill(torch.tensor(hidden), nan)
    p = ar.posterior(d, evidence[None], particles=0)
    entropy, information = p.entropy(a), p.mutual_information(a, b)
    assert entropy.shape == information.shape == (1, len(hidden))
    for r, row in enumerate(evidence):
        weights = reference.brute_force(rows, d.log_prob(rows), row)[1]
        assert entropy[0, r].item() == pytest.approx(entropy_of(rows, weights, [a]), abs=1e-5)
        truth = information_of(rows, weights, a, b)
        assert information[0, r].item() == pytest.approx(truth, abs=1e-5)


@pytest.mark.parametrize("limits", ["range", "set"])
def test_exact_for_an_unbounded_count_with_few_values_left(limits):
    d = build("mixed").double().requires_grad_(False)()
    known = torch.tensor([2.0, nan, nan, nan]).double()
    if limits == "range":
        counts = [range(2, 9), range(5, 7)]
        low, high = [[nan, nan, nan, 2], [nan, nan, nan, 5]], [[nan] * 3 + [8], [nan] * 3 + [6]]
        evidence = ar.Evidence(known.expand(2, 4), low=low, high=high)
    else:
        counts = [[1, 4, 9]] * 2
        evidence = ar.Evidence(known.expand(2, 4), allowed={3: [1, 4, 9]})
    p = ar.posterior(d, evidence, particles=0)
    for r, own in enumerate(counts):
        values = [2], range(3), range(2), own
        rows = torch.cartesian_prod(*(torch.tensor(list(v)).double() for v in values))
        weights = d.log_prob(rows).softmax(0)
        assert p.entropy(3)[r].item() == pytest.approx(entropy_of(rows, weights, [3]))
        truth = information_of(rows, weights, 1, 3)
        assert p.mutual_information(1, 3)[r].item() == pytest.approx(truth)


@pytest.mark.parametrize("correlation, reading", [(0, nan), (0.8, 2.0), (0.999, nan)])
def test_a_gaussian_pair(correlation, reading):
    slopes = [[0, 0, 0], [correlation, 0, 0], [1, 0, 0]]
    d, covariance = gaussian(slopes, [1, math.sqrt(1 - correlation**2), 0.7])
    pair = covariance[:2, :2]
    if not math.isnan(reading):
        pair = pair - covariance[:2, 2:] @ covariance[2:, :2] / covariance[2, 2]
    p = ar.posterior(d, torch.tensor([nan, nan, reading]))
    truth = (pair.diagonal().prod() / pair.det()).log().item() / 2
    assert p.mutual_information(0, 1).item() == pytest.approx(truth, abs=0.03)
    truth = scipy.stats.norm(scale=pair[1, 1].sqrt().item()).entropy()
    assert p.entropy(1).item() == pytest.approx(truth, abs=0.03)


def test_a_number_a_label_and_a_count_against_quadrature():
    d = build("mixed").double().requires_grad_(False)()
    grid, counts = torch.linspace(-25, 30, 551).double(), torch.arange(60).double()
    rows = torch.cartesian_prod(grid, torch.arange(3).double(), torch.ones(1).double(), counts)
    weights = d.log_prob(rows).softmax(0)
    p = ar.posterior(d, torch.tensor([nan, nan, 1, nan]).double(), particles=2500)
    truth = entropy_of(rows, weights, [0]) + math.log(0.1)
    assert p.entropy(0).item() == pytest.approx(truth, abs=0.03)
    assert p.entropy(3).item() == pytest.approx(entropy_of(rows, weights, [3]), abs=0.03)
    for a, b in [(0, 1), (0, 3), (1, 3)]:
        truth = information_of(rows, weights, a, b)
        found = p.mutual_information(a, b)
        assert found.item() == pytest.approx(truth, abs=0.02)
    assert p.mutual_information(3, 1) == found
    assert p.mutual_information(3, 3) == p.entropy(3) and p.mutual_information(0, 0) == math.inf
    assert p.entropy(2) == p.mutual_information(0, 2) == 0


def test_an_ensemble_and_rows_of_which_only_some_are_exact():
    modules = [build("mixed").requires_grad_(False) for _ in range(2)]
    d = ar.Ensemble([module() for module in modules])
    evidence = torch.tensor([[2, nan, nan, 4], [nan, nan, nan, 4]])
    p = ar.posterior(d, evidence, particles=2000)
    assert p.exact.tolist() == [True, False]
    joint = p.probs([1, 2])
    truth = (joint * (joint / joint.sum(1, True) / joint.sum(2, True)).log()).nansum((1, 2))
    found = p.mutual_information(1, 2)
    assert_close(found[0], truth[0], atol=1e-5, rtol=0)
    assert_close(found[1], truth[1], atol=0.02, rtol=0)


def test_impossible_evidence_no_rows_and_bad_columns():
    d = ar.FVSBN(torch.zeros(3, 3), torch.tensor([0, 0, -math.inf]))
    p = ar.posterior(d, torch.tensor([nan, nan, 1]))
    assert p.entropy(0) == p.mutual_information(0, 1) == 0
    empty = ar.posterior(build("mixed")(), torch.zeros(0, 4))
    assert empty.entropy(0).shape == empty.mutual_information(0, 1).shape == (0,)
    with pytest.raises(ValueError, match="no column 3"):
        p.mutual_information(0, 3)


@pytest.mark.parametrize("copies", [False, True])
def test_point_masses_count_and_copies_of_draws_do_not(copies):
    """Half of the draws have a = 0 and a negative b. The others have an a that b ignores."""

    def sample():
        zero = torch.rand(6000) < 0.5
        x = torch.stack([torch.randn(6000) * ~zero, torch.rand(6000) - zero.float()], -1)
        return x[torch.randint(6000, (12_000,))] if copies else x

    found = neighbours.mutual_information(sample(), sample(), Noise(0), [ar.Real()] * 2)
    assert found == pytest.approx(math.log(2), abs=0.03)


def test_the_entropy_of_numbers_that_float32_rounds_coarsely():
    first, second = 1e6 + torch.randn(2, 10_000, 1)
    found = neighbours.entropy(first, second, Noise(0), ar.Real())
    assert found == pytest.approx(scipy.stats.norm.entropy(), abs=0.03)


def labels_with(conditional, count):
    """Draws (count, 2) of one of K equally likely labels, and of another from its row (K, L)."""
    first = torch.randint(len(conditional), (count,))
    return torch.stack([first, torch.multinomial(conditional[first], 1)[:, 0]], -1).double()


@pytest.mark.parametrize("others, kept", [(4, 1), (4, 0.8), (4, 0), (100, 0.8), (100, 0)])
def test_hundreds_of_labels_against_their_table(others, kept):
    partner = torch.eye(others)[torch.randperm(500) % others]
    conditional = kept * partner + (1 - kept) / others
    truth = math.log(others) - torch.special.entr(conditional[0]).sum().item()
    first, second = labels_with(conditional, 24_000).chunk(2)
    types = [ar.Nominal(500), ar.Nominal(others)]
    found = neighbours.mutual_information(first, second, Noise(0), types)
    assert found == pytest.approx(truth, abs=0.06)


@pytest.mark.parametrize("noise", [0.5, 100])
def test_hundreds_of_labels_and_a_number(noise):
    means = torch.special.ndtri((torch.randperm(500) + 0.5) / 500)
    label = torch.randint(500, (20_000,))
    x = torch.stack([label, means[label] + noise * torch.randn(20_000)], -1)
    found = neighbours.mutual_information(*x.chunk(2), Noise(0), [ar.Nominal(500), ar.Real()])
    assert found == pytest.approx(math.log(1 + noise**-2) / 2, abs=0.07)


def test_an_inexact_posterior_with_hundreds_of_labels():
    """An unknown level makes it inexact, but says nothing about the city or its region."""
    variables = {"city": ar.Nominal(500), "region": ar.Nominal(4)}
    variables |= {"level": ar.Real(), "reading": ar.Real()}
    module = ar.BayesianNetworkModule(variables, [("city", "region"), ("level", "reading")])
    for parameter in module.requires_grad_(False).parameters():
        if parameter.numel() == 500 * 4:
            parameter.normal_(std=10)
    p = ar.posterior(module(), torch.tensor([[nan, nan, 0, 1], [nan, nan, nan, 1]]), particles=500)
    exact, found = p.mutual_information(0, 1).tolist()
    assert p.exact.tolist() == [True, False] and exact > 1
    assert found == pytest.approx(exact, abs=0.05)
