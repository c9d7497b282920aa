"""``posterior`` and ``NanMasked`` on sequences, against brute force and Gaussian conditioning."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._sequences import filtering, smoothing

from ..models.test_sequence import HOLED, all_sequences, binary, mixed
from ..reference import brute_force, chi_square
from ..samples import gradients, hide

few_particles = pytest.mark.filterwarnings("ignore:the effective sample size")


def truth_of(module, x):
    rows = all_sequences(len(x))
    evidence, weights = brute_force(rows.flatten(1), module(len(x)).log_prob(rows), x.flatten())
    return rows, evidence.float(), weights.detach().float()


def linear(steps, slope, noise):
    """An AR(1) series and a noisy reading of it in each step, and their Gaussian (2 * steps)."""
    module = ar.SequenceModule([ar.Real(components=1)] * 2, hidden=1).requires_grad_(False)
    for parameter in module.parameters():
        parameter.zero_()
    module.output_bias[2::3] = (torch.tensor([1, noise]) - 1e-3).expm1().log()
    module.context_output_weight[1, 1] = slope
    module.direct_weight[4, 0] = 1
    slopes = torch.zeros(2 * steps, 2 * steps).double()
    slopes[1::2, ::2], slopes[2::2, :-2:2] = torch.eye(steps), slope * torch.eye(steps - 1)
    root = (torch.eye(2 * steps) - slopes).inverse() * torch.tensor([1, noise]).repeat(steps)
    return module, root @ root.T


def conditioned(covariance, x):
    """The log-density of the known cells, and the mean and the covariance of the holes."""
    holes = x.flatten().isnan()
    known = x.flatten()[~holes].double()
    inner, cross = covariance[~holes][:, ~holes], covariance[holes][:, ~holes]
    gain = cross @ inner.inverse()
    log_prob = torch.distributions.MultivariateNormal(0 * known, inner).log_prob(known)
    return log_prob.item(), gain @ known, covariance[holes][:, holes] - gain @ cross.T


def test_every_answer_against_brute_force():
    module = binary()
    x = torch.cat([HOLED, torch.tensor([[nan, nan]])])  # a last row of NaN is a hole too
    rows, evidence, weights = truth_of(module, x)
    p = ar.posterior(module(5), x, particles=4000)
    mean = torch.einsum("n,ntd->td", weights, rows.float())
    assert not p.exact and 1000 < p.ess <= 4000
    assert_close(p.log_evidence, evidence.detach(), atol=0.02, rtol=0)
    assert_close((p.mean, p.variance), (mean, mean * (1 - mean)), atol=0.02, rtol=0)
    assert chi_square(p.sample((1000,)).flatten(1), rows.flatten(1), weights) > 0.001


def test_the_estimate_is_unbiased_and_its_gradient_is_that_of_the_known_cells():
    module = binary()
    _, evidence, _ = truth_of(module, HOLED)
    found = ar.NanMasked(module(4), particles=32).log_prob(HOLED.expand(1000, 4, 2))
    assert (found - evidence).exp().mean().item() == pytest.approx(1, abs=0.02)
    assert_close(gradients(found.mean(), module), gradients(evidence, module), atol=0.08, rtol=0.05)


def test_holes_after_a_history_with_holes():
    module = binary()
    x = torch.cat([HOLED[1:3], HOLED[1:]])
    rows, evidence, weights = truth_of(module, x)
    p = ar.posterior(module(3, history=x[:2], particles=2000), x[2:], particles=2000)
    assert_close(p.mean, torch.einsum("n,ntd->td", weights, rows[:, 2:].float()), atol=0.03, rtol=0)
    assert_close(
        p.log_evidence, (evidence - truth_of(module, x[:2])[1]).detach(), atol=0.03, rtol=0
    )


@pytest.mark.slow
@few_particles
def test_the_first_holes_of_a_long_series_get_as_many_draws_as_the_last(monkeypatch):
    module, covariance = linear(200, 0.9, 1.0)
    x = hide(module(200).sample(), 0.4)
    evidence, mean, spread = conditioned(covariance, x)
    p = ar.posterior(module(200), x, particles=400)
    errors = (p.mean[x.isnan()] - mean) / spread.diagonal().sqrt()
    assert errors.square().mean().sqrt() < 0.15 and errors.abs().max() < 5 / p.ess.sqrt()
    assert (p.variance[x.isnan()] / spread.diagonal()).mean().item() == pytest.approx(1, abs=0.05)
    assert p.log_evidence.item() == pytest.approx(evidence, abs=1.5)
    paths = p.sample((400,))[:, x.isnan()] - mean  # which are right jointly, across the blocks too
    distance = ((paths @ spread.inverse()) * paths).mean()
    assert distance.item() == pytest.approx(1, abs=0.05)

    monkeypatch.setattr(filtering, "OFFERS", 0)
    assert ar.posterior(module(200), x, particles=400).ess < p.ess / 2


def test_a_hole_is_drawn_given_a_twin_that_comes_later_in_its_step():
    module, covariance = linear(3, 0.9, 0.01)
    x = module(3).sample()
    x[1:, 0] = nan
    evidence, mean, spread = conditioned(covariance, x)
    p = ar.posterior(module(3), x)
    assert_close(p.mean[1:, 0], mean.float(), atol=0.003, rtol=0)
    assert_close(p.variance[1:, 0], spread.diagonal().float(), atol=0, rtol=0.3)
    assert p.log_evidence.item() == pytest.approx(evidence, abs=0.2)
    score = module(1, history=x).log_prob(torch.ones(1, 2))
    x[1:, 0] = mean.float()
    assert_close(score, module(1, history=x).log_prob(torch.ones(1, 2)), atol=0.02, rtol=0)


def test_a_hole_that_a_later_step_pins_has_a_low_ess():
    module, _ = linear(2, 300.0, 1.0)
    with pytest.warns(UserWarning, match="1 of 1 sequences"):
        ar.posterior(module(2), torch.tensor([[nan, nan], [0, 0]]))


@few_particles
@settings(max_examples=5, deadline=None)
@given(st.sampled_from([(), (1,), (2, 2), (0,)]), st.integers(1, 3), st.booleans())
def test_shapes_and_known_cells(batch, steps, keeps):
    module = mixed()
    d = module(steps, torch.randn(*batch, 2))
    x = hide(d.sample(), 0.3).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(smoothing, "KEPT_NUMBERS", 10**6 * keeps)
        p = ar.posterior(d, x, particles=20)
    drawn = p.sample((5, 5))
    assert p.log_evidence.shape == p.ess.shape == batch and drawn.shape == (5, 5, *x.shape)
    assert not drawn.isnan().any() and p.sample((0,)).shape == (0, *x.shape)
    for answer in (p.mean, drawn):
        assert ((answer == x) | x.isnan()).all()
    assert torch.equal(p.mean.isnan(), x.isnan() & (torch.arange(4) == 1))  # the Nominal column
    assert not p.variance[~x.isnan()].any()
    assert torch.equal(p.exact, ~x.isnan().any(-1).any(-1))


@few_particles
def test_whole_and_padded_sequences_are_exact_among_others():
    module = mixed(context_by_step=True)
    context = torch.randn(3, 4, 2)
    x = module(4, context).sample()
    x[1, 2:], context[1, 2:], x[2, 1, 0] = nan, nan, nan
    d = module(4, context)
    p = ar.posterior(d, x, particles=50)
    exact = module(4, context[:2]).log_prob(x[:2])
    assert p.exact.tolist() == [True, True, False] and p.mean[1, 2:].isnan().all()
    assert_close(p.log_evidence[:2], exact.detach())
    assert_close(ar.NanMasked(d).log_prob(x)[:2], exact)

    module.output_bias.data.fill_(nan)  # as if by training
    assert pickle.loads(pickle.dumps(p)).sample((60,))[:, 2].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    module = binary()
    truth = truth_of(module, HOLED)[1].item()
    p = ar.posterior(module.to(dtype)(4), HOLED)
    assert p.log_evidence.dtype == dtype and p.log_evidence.item() == pytest.approx(truth, abs=0.15)


@pytest.mark.parametrize("elbo", [pyro.infer.Trace_ELBO, pyro.infer.TraceGraph_ELBO])
def test_a_likelihood_for_svi_that_nuts_refuses(elbo):
    module = binary(context_features=1, context_by_step=False)

    def model():
        with pyro.plate("subjects", 300):
            effect = pyro.sample("effect", dist.Normal(0.0, 1.0))
            pyro.sample("x", ar.NanMasked(module(4, effect[:, None])), obs=HOLED)

    def guide():
        with pyro.plate("subjects", 300):
            pyro.sample("effect", dist.Delta(pyro.param("effects", torch.zeros(()))))

    elbo().loss_and_grads(model, guide)
    effect = torch.zeros(1, requires_grad=True)
    truth_of(lambda steps: module(steps, effect), HOLED)[1].backward()
    found = pyro.param("effects").unconstrained().grad / 300
    assert found.item() == pytest.approx(-effect.grad.item(), abs=0.05)
    with pytest.raises(ValueError, match="too rough for NUTS"):
        pyro.infer.MCMC(pyro.infer.NUTS(model), 1, disable_progbar=True).run()


def test_nan_masked_is_a_distribution_over_sequences():
    d = ar.NanMasked(binary()(4)).expand([3])
    assert d.event_shape == (4, 2) and d.sample((5,)).shape == (5, 3, 4, 2)
    assert d.support.check(HOLED) and not d.support.check(2 * HOLED)
    assert d.log_prob(HOLED).shape == (3,) and d.log_prob(math.nan * HOLED).tolist() == [0] * 3
