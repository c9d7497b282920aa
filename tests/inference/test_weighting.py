"""Likelihood weighting by clusters, against a Gaussian's closed form and quadrature."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nan
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._evidence import Cells
from pyro_ar._inference.answers.mixture import MixturePosterior
from pyro_ar._inference.particles.solver import Sampler
from pyro_ar._inference.particles.weighting import HiddenClusters, WeightingSampler
from pyro_ar._inference.query import Query
from pyro_ar._models.base import joint_of
from pyro_ar._variables import Noise


def linear(slopes, noise=0.6):
    """A network whose nodes are lines in their parents plus normal noise, and its covariance."""
    names = [f"x{k}" for k in range(len(slopes))]
    edges = [(names[parent], names[child]) for child, parent in slopes.nonzero().tolist()]
    variables = dict.fromkeys(names, ar.Real(components=1))
    module = ar.BayesianNetworkModule(variables, edges, conditionals=dict.fromkeys(names, "linear"))
    for node, own in zip(module.double().requires_grad_(False).nodes, slopes, strict=True):
        node.weight[:, 0] = own[own != 0]
        node.bias[:] = torch.tensor([0, 0, math.log(math.expm1(noise - 1e-3))])
    root = noise * torch.linalg.inv(torch.eye(len(slopes)) - slopes).double()
    return module(), root @ root.T


def chain(nodes, noise=0.6):
    return linear(torch.full((nodes - 1,), 0.8).diag(-1), noise)


def solved(d, x, particles=500):
    noise = Noise(0, shared=True)
    return MixturePosterior(joint_of(d), Cells(x), particles, noise, False, WeightingSampler)


def assert_gaussian(found, x, covariance, evidence_error=0.2):
    means, variances = found.mean_and_variance()
    for r, row in enumerate(x):
        hole, seen = row.isnan(), ~row.isnan()
        slopes = covariance[hole][:, seen] @ covariance[seen][:, seen].inverse()
        spread = (covariance[hole][:, hole] - slopes @ covariance[seen][:, hole]).diagonal().sqrt()
        assert ((means[r, hole] - slopes @ row[seen]).abs() < 0.3 * spread).all()
        assert_close(variances[r, hole].sqrt(), spread, rtol=0.25, atol=0)
        truth = MultivariateNormal(0 * row[seen], covariance[seen][:, seen]).log_prob(row[seen])
        assert found.log_evidence[r].item() == pytest.approx(truth.item(), abs=evidence_error)


@settings(max_examples=12)
@given(st.lists(st.booleans(), min_size=15, max_size=15), st.integers(0, 1000))
def test_any_graph_and_holes(links, seed):
    torch.manual_seed(seed)
    slopes = torch.zeros(6, 6)
    for (parent, child), link in zip(itertools.combinations(range(6), 2), links, strict=True):
        slopes[child, parent] = 0.4 * link
    d, covariance = linear(slopes)
    x = d.sample((5,)).masked_fill(torch.rand(5, 6).argsort() < torch.arange(1, 6)[:, None], nan)
    assert_gaussian(solved(d, x, particles=2000), x, covariance)


def test_clusters_are_the_holes_that_factors_link():
    x = torch.tensor([[nan, 0, nan, nan, 0, nan], [0, 0, 0, 0, 0, 0], [0, 0, 0, 0, nan, 0]])
    clusters = HiddenClusters.of(Query.of(joint_of(chain(6)[0]).chains[0], Cells(x), x.shape[:1]))
    assert clusters.row.tolist() == [0, 0, 2]
    assert [cells.nonzero()[:, 0].tolist() for cells in clusters.cells] == [
        [0, 1],
        [2, 3, 4],
        [4, 5],
    ]


def test_a_long_row_needs_no_other_sampler_and_no_other_row(monkeypatch):
    monkeypatch.delattr(Sampler, "solutions")
    d, covariance = chain(40)
    x = d.sample((4,)).clamp(-1, 1).masked_fill(torch.arange(40) % 2 == 0, nan)
    found = solved(d, x, particles=1000)
    assert_gaussian(found, x, covariance, evidence_error=0.5)
    assert (found.ess >= 500).all()
    assert_close(solved(d, x[2:3], particles=1000).moments, found.moments[2:3])


def test_far_evidence_takes_more_draws_or_else_tempering():
    d, covariance = chain(3)
    x = torch.tensor([[0, nan, 0], [0, nan, 3], [0, nan, 12]]).double()
    assert_gaussian(solved(d, x, particles=2000), x, covariance)


def test_a_rare_label_that_the_evidence_reveals():
    """No plain draw would have it, and their even weights would not show that."""
    variables = {"ill": ar.Binary(), "level": ar.Real(), "test": ar.Binary()}
    edges = [("ill", "test"), ("level", "test")]
    module = ar.BayesianNetworkModule(
        variables, edges, conditionals={"ill": "linear", "test": "linear"}
    )
    ill, _, test = module.double().requires_grad_(False).nodes
    ill.bias[:], test.bias[:], test.weight[:, 0] = -10, -10, torch.tensor([20.0, 0])
    found = solved(module(), torch.tensor([[nan, nan, 1]]).double())
    assert found.probs(0)[0, 1].item() == pytest.approx(0.5, abs=0.1)


def test_the_draws_of_two_clusters_are_independent():
    """Although both have tried their labels in the same order."""
    variables = {"a": ar.Nominal(4), "u": ar.Real(), "x": ar.Real()}
    variables |= {"b": ar.Nominal(4), "v": ar.Real(), "y": ar.Real()}
    module = ar.BayesianNetworkModule(variables, [*map(tuple, ["au", "ux", "bv", "vy"])])
    found = solved(module.requires_grad_(False)(), torch.tensor([[nan, nan, 0] * 2]), 4000)
    labels = found.sample(4000, Noise(0))[:, 0, [0, 3]]
    assert labels.T.corrcoef()[0, 1].abs() < 0.12
