"""Posteriors and NanMasked against brute force, quadrature and forward-backward."""

import math

import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar

from .. import reference
from ..samples import DISCRETE, build, gaussian, gradients, hide, randomize


def coupled(kind):
    """Sixteen strongly coupled binary variables, every row, and their log-probabilities."""
    order = torch.randperm(16)
    module = (
        ar.FVSBNModule(16, order=order)
        if kind == "fvsbn"
        else ar.NADEModule(16, hidden=12, order=order, activation="sigmoid")
    )
    d = randomize(module, 1.5).requires_grad_(False)()
    rows = reference.all_rows(module.variables)
    return d, rows, d.log_prob(rows)


def late_and_random_evidence(d):
    x = d.sample((4,))
    x[0, d.order[:-1]] = x[1, d.order[:-3]] = nan
    x[2:] = hide(x[2:], 0.7)
    return x


def chain(D=64):
    return ar.FVSBN(torch.diag(4 * torch.randn(D - 1).sign(), -1), torch.zeros(D))


def centred_chain(D=64):
    weight = chain(D).weight
    return ar.FVSBN(weight, -weight.sum(-1) / 2)


def forward_backward(d, evidence):
    """The log-evidence and each P(x_i = 1) of a chain."""
    D = len(evidence)
    effect = torch.cat([torch.zeros(1), d.weight.diagonal(-1)]).double()
    one = (d.bias[:, None] + effect[:, None] * torch.tensor([0, 1])).sigmoid()
    allowed = evidence.isnan()[:, None] | (evidence[:, None] == torch.tensor([0, 1]))
    steps = torch.stack([1 - one, one], -1) * allowed[:, None]  # (D, previous, own)
    alpha, beta = [steps[0, 0]], [torch.ones(2).double()]
    for i in range(1, D):
        alpha.append(alpha[-1] @ steps[i])
        beta.insert(0, steps[D - i] @ beta[0])
    return alpha[-1].sum().log(), (torch.stack(alpha) * torch.stack(beta))[:, 1] / alpha[-1].sum()


@given(
    st.sampled_from(DISCRETE),
    st.permutations(range(4)),
    st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=5),
)
def test_small_posteriors_are_exact_for_any_patterns_and_contexts(name, order, hidden):
    torch.manual_seed(0)
    module, context = build(name, order, context_features=2), torch.randn(2, 1, 2)
    d, rows = module(context), reference.all_rows(module.variables)
    evidence = d.sample((len(hidden),))[:, 0, 0].masked_fill(torch.tensor(hidden), nan)
    p, marginal = ar.posterior(d, evidence), ar.NanMasked(d, particles=0).log_prob(evidence)
    assert p.exact.all() and p.ess.isinf().all() and p.exact.shape == (2, len(hidden))
    for c in range(2):
        for r, row in enumerate(evidence):
            log_evidence, weights = reference.brute_force(
                rows, module(context[c, 0]).log_prob(rows), row
            )
            assert_close(p.log_evidence[c, r], log_evidence.float())
            assert_close(marginal[c, r], log_evidence.float())
            for column in range(4):
                assert_close(
                    p.probs(column)[c, r], rows[:, column].long().bincount(weights.detach()).float()
                )


def test_evidence_later_in_the_order_reaches_earlier_cells():
    d = ar.FVSBN(torch.tensor([[0.0, 0], [40, 0]]), torch.tensor([0.0, -20]))
    p = ar.posterior(d, torch.tensor([nan, 1]))
    assert_close(p.mean, torch.ones(2))
    assert (p.sample((100,)) == 1).all()


@pytest.mark.parametrize("kind", ["fvsbn", "nade"])
@pytest.mark.parametrize("exact", [True, False])
def test_strongly_coupled_models(kind, exact, request):
    if not exact:
        request.getfixturevalue("particles_only")
    d, rows, log_probs = coupled(kind)
    evidence = late_and_random_evidence(d)
    p = ar.posterior(d, evidence)
    assert (p.exact == exact).all()
    for r, row in enumerate(evidence):
        log_evidence, weights = reference.brute_force(rows, log_probs, row)
        assert_close(
            p.mean[r].double(), weights @ rows.double(), atol=1e-5 if exact else 0.03, rtol=0
        )
        assert_close(p.log_evidence[r].double(), log_evidence, atol=1e-5 if exact else 0.2, rtol=0)


@pytest.mark.parametrize("make", [chain, centred_chain])
@pytest.mark.slow
def test_a_chain_against_forward_backward(make):
    d = make()
    evidence = torch.stack(
        [hide(d.sample(), 0.5), hide(torch.randint(2, (64,)).float(), 0.8), d.sample()]
    )
    evidence[2, :-4] = nan
    p = ar.posterior(d, evidence, particles=6000)
    assert not p.exact.any() and (p.ess > 2000).all()
    for r, row in enumerate(evidence):
        log_evidence, means = forward_backward(d, row)
        assert_close(p.mean[r].double(), means, atol=0.03, rtol=0)
        assert_close(p.log_evidence[r].double(), log_evidence, atol=0.3, rtol=0)


@pytest.mark.filterwarnings("ignore:the effective sample size")
@pytest.mark.parametrize("particles", [32, 400])  # without moves, and with some
@pytest.mark.slow
def test_ess_does_not_overstate(particles):
    d = centred_chain()
    evidence = torch.randint(2, (64,)).float()
    evidence[torch.arange(64) % 3 < 2] = nan
    p, means = (
        ar.posterior(d, evidence.expand(60, 64), particles=particles),
        forward_backward(d, evidence)[1],
    )
    unknown = evidence.isnan()
    errors = (p.mean - means)[:, unknown].square() / (means * (1 - means))[unknown]
    assert (errors * p.ess[:, None]).mean() < 1.2  # 1 for independent draws


def test_a_low_ess_warns():
    d = chain()
    with pytest.warns(UserWarning, match="too low to trust"):
        ar.posterior(d, hide(d.sample(), 0.5), particles=20)


def test_trailing_unknowns_leave_the_evidence_exact():
    d = chain()
    evidence = d.sample()
    evidence[2:9] = evidence[12:] = nan
    p, (log_evidence, means) = ar.posterior(d, evidence), forward_backward(d, evidence)
    assert not p.exact and p.ess == 10_000
    assert_close(p.log_evidence, log_evidence.float())
    assert_close(p.mean[:12], means[:12].float())
    assert_close(p.mean, means.float(), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    "name, evidence", [("rnade", [4.0, -1.5, nan, 2.0]), ("mixed", [nan, 2, nan, 5])]
)
def test_real_unknowns_against_quadrature(name, evidence):
    d, evidence = build(name).double().requires_grad_(False)(), torch.tensor(evidence).double()
    grid, column = torch.linspace(-60, 60, 60_001).double(), int(evidence.isnan().nonzero()[0])
    rows = evidence.repeat(2 if name == "mixed" else 1, len(grid), 1)
    rows[..., column] = grid
    if name == "mixed":
        rows[0, :, 2], rows[1, :, 2] = 0, 1
    rows = rows.flatten(0, 1)
    joint = d.log_prob(rows)
    mean = joint.softmax(0) @ rows
    std = (joint.softmax(0) @ (rows - mean).square()).sqrt()
    p = ar.posterior(d, evidence)
    assert not p.exact and ((p.mean - mean).abs() <= 0.06 * std + 1e-9).all()
    assert_close(p.log_evidence, joint.logsumexp(0) + math.log(grid[1] - grid[0]), atol=0.1, rtol=0)
    assert_close(p.sample((5000,)).std(0), std, rtol=0.1, atol=1e-6)


def test_sharp_real_evidence_is_recovered_by_moves():
    module = ar.RNADEModule(2, hidden=1, components=1).double().requires_grad_(False)
    module.output_weight.zero_()
    module.output_bias.copy_(
        torch.tensor([0, 0, math.log(math.e - 1), 0, 0, math.log(math.expm1(0.019))])
    )
    module.direct_weight[4, 0] = 1  # x1 ~ N(x0, 0.02)
    p = ar.posterior(module(), torch.tensor([nan, 1.0]))
    draws = p.sample((4000,))[:, 0]
    assert p.ess > 4000 and len(draws.unique()) > 2500
    assert draws.mean() == pytest.approx(1, abs=0.002) and draws.std() == pytest.approx(
        0.02, rel=0.06
    )


@pytest.mark.parametrize("exact", [True, False])
def test_samples_follow_the_posterior(exact, request):
    if not exact:
        request.getfixturevalue("particles_only")
    module = build("nominal")
    rows, evidence = (
        reference.all_rows(module.variables),
        torch.tensor([[nan, nan, nan, 2], [1, nan, nan, nan]]),
    )
    samples = ar.posterior(module(), evidence, particles=40_000).sample((3000,))
    for r in range(2):
        weights = reference.brute_force(rows, module().log_prob(rows), evidence[r])[1]
        assert reference.chi_square(samples[:, r], rows, weights) > 1e-3


def test_known_cells_come_back_bit_for_bit_and_nominal_means_are_nan():
    evidence = torch.tensor([0.1 + 1e-12, nan, 1, nan], dtype=torch.float64)
    p = ar.posterior(build("mixed")(), evidence, particles=500)
    assert p.sample((2, 3)).shape == (2, 3, 4) and (p.sample((5,))[:, 0] == evidence[0]).all()
    assert p.mean[0] == evidence[0] and p.mean.isnan().tolist() == [False, True, False, False]
    with pytest.raises(ValueError, match="finite variable"):
        p.probs(0)
    with pytest.raises(ValueError, match="no column 4"):
        p.probs(4)


@pytest.mark.filterwarnings("ignore:the effective sample size")
@pytest.mark.parametrize("D", [3, 40])
def test_impossible_evidence(D):
    bias = torch.zeros(D)
    bias[-1] = -math.inf
    evidence = torch.full((2, D), nan)
    evidence[:, -1] = torch.tensor([0, 1])
    p = ar.posterior(ar.FVSBN(torch.zeros(D, D), bias), evidence, particles=200)
    assert_close(p.log_evidence, torch.tensor([0, -math.inf]))
    assert not any(t.isnan().any() for t in (p.mean, p.probs(0), p.ess))
    with pytest.raises(ValueError, match="row 1 has probability zero"):
        p.sample()


def test_later_training_and_edits_do_not_change_a_posterior():
    module, evidence = build("binary"), torch.tensor([nan, 1, nan, nan])
    p = ar.posterior(module(), evidence)
    before = (torch.manual_seed(0), p.sample((50,)))[1]
    randomize(module)
    evidence[1] = 0
    assert torch.equal((torch.manual_seed(0), p.sample((50,)))[1], before)


def test_chunking_and_batched_weights_change_nothing(monkeypatch):
    weights, biases = torch.randn(3, 1, 5, 5), torch.randn(7, 5)
    evidence = hide(torch.randint(2, (7, 5)).float(), 0.5)
    separate = torch.stack([ar.posterior(ar.FVSBN(w[0], biases), evidence).mean for w in weights])
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 100)
    assert_close(ar.posterior(ar.FVSBN(weights, biases), evidence).mean, separate)


def test_no_rows():
    p = ar.posterior(build("binary")(), torch.zeros(0, 4))
    assert (p.mean.shape, p.probs(0).shape, p.sample((2,)).shape) == ((0, 4), (0, 2), (2, 0, 4))


def test_bad_evidence():
    d = build("binary")()
    with pytest.raises(ValueError, match="column 1 of evidence holds 2"):
        ar.posterior(d, torch.tensor([nan, 2, 0, 0]))
    with pytest.raises(ValueError, match=r"shape \(..., 4\)"):
        ar.posterior(d, torch.zeros(3))
    with pytest.raises(TypeError, match="call the module"):
        ar.posterior(build("binary"), torch.zeros(4))
    with pytest.raises(ValueError, match="particles=0"):
        ar.posterior(build("rnade")(), torch.tensor([nan, 0, 0, 0]), particles=0)


def test_complete_and_empty_rows_and_finite_gradients(name):
    module = build(name)
    module.loc += 1e4 * torch.tensor([v.scaled for v in module.variables])
    x = module().sample((30,))
    assert torch.equal(ar.NanMasked(module()).log_prob(x), module().log_prob(x))
    x[1], x[2:] = nan, hide(x[2:], 0.4)
    scores = ar.NanMasked(module()).log_prob(x.requires_grad_())
    assert_close(scores[0], module().log_prob(x[0]))
    assert scores[1] == 0
    scores.sum().backward()
    assert all(t.grad.isfinite().all() for t in [x, *module.parameters()])


@pytest.mark.parametrize("unknowns", [10, 14])
def test_the_marginal_and_its_gradient_against_brute_force(unknowns):
    module = randomize(ar.NADEModule(16, hidden=4), 0.5)
    rows, evidence = reference.all_rows(module.variables), module().sample()
    evidence[:unknowns] = nan
    truth = reference.brute_force(rows, module().log_prob(rows), evidence)[0].float()
    exact = unknowns == 10
    estimate = ar.NanMasked(module(), particles=50_000).log_prob(evidence)
    assert_close(estimate, truth, atol=1e-5 if exact else 0.02, rtol=0)
    assert_close(
        gradients(estimate, module), gradients(truth, module), atol=1e-5 if exact else 0.05, rtol=0
    )


def test_an_estimates_gradient_reaches_each_rows_own_context():
    module = randomize(ar.NADEModule(15, hidden=4, context_features=2), 0.5)
    context = torch.randn(2, 2, requires_grad=True)
    evidence = torch.tensor([nan] * 13 + [1, 0])
    rows = torch.cat(
        [reference.all_rows(module.variables[:13]), evidence[13:].expand(2**13, 2)], -1
    )
    truth = module(context).log_prob(rows[:, None]).logsumexp(0).sum()
    estimate = ar.NanMasked(module(context), particles=20_000).log_prob(evidence).sum()
    inputs = [context, *module.parameters()]
    found, expected = (torch.autograd.grad(total, inputs) for total in (estimate, truth))
    assert_close(found, expected, atol=0.1, rtol=0)


def test_the_estimate_is_unbiased_even_with_few_particles():
    d = centred_chain(40)
    evidence = d.sample()
    evidence[torch.arange(40) % 4 < 3] = nan
    errors = (
        ar.NanMasked(d, particles=8).log_prob(evidence.expand(2500, 40))
        - forward_backward(d, evidence)[0]
    )
    assert abs(errors.exp().mean() - 1) < 4 * errors.exp().std() / 2500**0.5
    assert errors.mean() < -0.02


def test_nan_masked_can_refuse_to_estimate():
    d, x = build("rnade")(), torch.tensor([nan, 0, 0, 0])
    assert ar.NanMasked(d, particles=0).log_prob(torch.tensor([0, nan, 0, 0])).isfinite()
    with pytest.raises(ValueError, match="particles=0"):
        ar.NanMasked(d, particles=0).log_prob(x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_nan_masked_refuses_tracing():
    with pytest.raises(ValueError, match="refuses tracing"):
        torch.jit.trace(
            ar.NanMasked(build("binary").requires_grad_(False)()).log_prob, torch.ones(4)
        )


@pytest.mark.parametrize("elbo", [pyro.infer.Trace_ELBO, pyro.infer.TraceGraph_ELBO])
def test_nan_masked_as_a_pyro_likelihood_under_a_latent(elbo):
    module = build("nominal", context_features=1)
    x = hide(module(torch.zeros(6, 1)).sample(), 0.4)

    def guide():
        with pyro.plate("rows", 6):
            return pyro.sample("z", pyro.distributions.Bernoulli(1.0))

    def model():
        z = guide()
        with pyro.plate("again", 6):
            pyro.sample("x", ar.NanMasked(module(z[:, None])), obs=x)

    expected = ar.posterior(module(torch.ones(1)), x).log_evidence.sum()
    assert elbo().loss(model, guide) == pytest.approx(-expected.item(), abs=1e-4)
    assert not ar.NanMasked(module(torch.ones(1))).expand([6]).sample().isnan().any()


def test_annealing_finds_the_mode_of_many_coupled_cells():
    slopes = 0.4 * torch.randn(13, 13).tril(-1)
    d, covariance = gaussian(slopes, torch.ones(13))
    evidence = torch.tensor([nan] * 12 + [1.5])
    truth = (1.5 * covariance[-1] / covariance[-1, -1]).float()
    assert_close(ar.posterior(d, evidence, particles=600).mode, truth, atol=0.05, rtol=0)

    d = ar.FVSBN(torch.randn(15, 15), torch.zeros(15))
    evidence = torch.tensor([nan] * 14 + [1])
    searched = ar.posterior(d, evidence, particles=400)
    assert not searched.exact and torch.equal(searched.mode, ar.posterior(d, evidence).mode)
