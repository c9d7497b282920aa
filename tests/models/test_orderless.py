"""The orderless NADE against its equations, and ``given`` against the orders that it stands for."""

import itertools
import math
import pickle

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from torch.func import functional_call
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models.orderless import chain

from .. import reference
from ..samples import MIXED, NOMINAL, ORDER, gradients, hide, randomize

NAN = math.nan
REAL = ar.Real(components=2)
LINKED = [REAL, ar.Nominal(3), REAL, REAL]


def build(variables, order=ORDER, **options):
    """A module with strong weights, scales that are not the identity, and a Gaussian in use."""
    module = ar.OrderlessNADEModule(variables, hidden=6, order=order, **options)
    randomize(module, 0.4).double()
    for buffer in (module.loc, module.input_loc, module.gaussian_loc):
        buffer.normal_()
    for buffer in (module.scale, module.input_scale):
        buffer.uniform_(0.7, 2)
    module.gaussian_tril += torch.randn_like(module.gaussian_tril).tril(-1)
    module.gaussian_tril *= 0.6  # so that residuals have tails
    module.shifted[module.linked[1:]] = 1
    return module


def soft(z):
    return 3 * np.arcsinh(z / 3)


def regress(w, z, cell, others):
    """The Gaussian's mean and deviation of one of its cells, given some others."""
    loc = w["gaussian_loc"]
    covariance = w["gaussian_tril"] @ w["gaussian_tril"].T
    slope = np.linalg.solve(covariance[np.ix_(others, others)], covariance[others, cell])
    variance = covariance[cell, cell] - slope @ covariance[others, cell]
    return loc[cell] + slope @ (z[others] - loc[others]), variance**0.5


def one_pass(module, x, shown, column):
    """The features, and the log-density of a cell of one LINKED row given the ``shown`` columns."""
    w = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    w["mask_weight"] = w["mask_weight"] - 0.9 * w["mask_weight"].mean(0)
    z = (x - w["loc"]) / w["scale"]
    inputs = np.concatenate([z[:1], np.eye(3)[int(x[1])], z[2:]])
    mask = np.isin(range(4), shown)
    inputs = soft((inputs - w["input_loc"]) / w["input_scale"]) * mask[[0, 1, 1, 1, 2, 3]]
    linked = [0, 2, 3]
    seen = [k for k in range(3) if linked[k] in shown]
    lines = [regress(w, z[linked], k, [j for j in seen if j != k]) for k in range(3)]
    means = [0 if k in seen else lines[k][0] for k in range(3)]
    residuals = [(z[linked[k]] - lines[k][0]) / lines[k][1] * (k in seen) for k in range(3)]
    h = w["hidden_bias"] + inputs @ w["input_weight"] + mask @ w["mask_weight"]
    h = h + soft(np.array(means + residuals)) @ w["gaussian_weight"]
    for G, g, R in zip(w["gate_weight"], w["gate_bias"], w["merge_weight"], strict=True):
        a, b = np.split(g + h / np.sqrt(1 + np.mean(h**2)) @ G, 2)
        h = h + (a * special.expit(a) * b) @ R
    outputs = np.split(w["output_bias"] + w["output_weight"] @ h, [6, 9, 15])[column]
    if column == 1:
        return h, special.log_softmax(outputs)[int(x[1])]
    value, unit = z[column], w["scale"][column]
    if w["shifted"][column]:
        mean, deviation = lines[linked.index(column)]
        value, unit = (value - mean) / deviation, unit * deviation
        if (beyond := abs(value) - 4) > 0:
            curved = min(beyond, reach := max(1 / deviation - 1, 0))
            value = np.sign(value) * (4 + np.log1p(curved) + (beyond - curved) / (1 + reach))
            unit *= 1 + curved
    logits, locations, raw = np.split(outputs, 3)
    parts = stats.norm.logpdf(value, locations, np.logaddexp(0, raw) + 1e-3)
    return h, special.logsumexp(special.log_softmax(logits) + parts) - np.log(unit)


def known_first(d, evidence):
    """The order that ``given`` stands for, for one row of evidence."""
    return sorted(d.order.tolist(), key=lambda column: math.isnan(evidence[column]))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-3), (torch.float64, 1e-9)])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], ORDER])
def test_matches_the_equations(order, dtype, tolerance):
    module = build(LINKED, order=None)
    x = module().sample((8,)).float().double()
    x[0, 2] += 9  # into the compressed tail
    x[1, 3] -= 60  # and past it
    terms = [
        [one_pass(module, r, order[: order.index(c)], c)[1] for c in range(4)] for r in x.numpy()
    ]
    hidden = np.array([one_pass(module, row, order[:3], 1)[0] for row in x.numpy()])
    d = pickle.loads(pickle.dumps(module)).to(dtype)().reorder(order)
    close = {"atol": tolerance, "rtol": tolerance}
    assert_close(d.log_prob_by_variable(x).double(), torch.tensor(terms), **close)
    assert_close(d.hidden(x).double(), torch.tensor(hidden), **close)


def test_every_order_sums_to_one_and_they_differ():
    d = build(NOMINAL)()
    rows = reference.all_rows(NOMINAL)
    probs = torch.stack(
        [d.reorder(o).log_prob(rows).exp() for o in itertools.permutations(range(4))]
    )
    assert_close(probs.sum(-1), torch.ones(24).double())
    assert len(probs[:, 0].unique()) == 24 and d.order.tolist() == ORDER


def test_a_shifted_density_integrates_to_one():
    module = build([REAL, REAL], order=[0, 1])
    grid = torch.linspace(-9, 9, 20_001).double().sinh()
    x = torch.stack([torch.full_like(grid, 0.7), grid], -1)
    with torch.no_grad():
        density = module().log_prob_by_variable(x)[:, 1].exp()
    assert torch.trapezoid(density, grid) == pytest.approx(1, abs=1e-4)


def test_real_samples_follow_their_conditionals():
    d = build(LINKED)().given(torch.tensor([NAN, 1, NAN, 0.3]))
    x = d.sample((1500,))
    with torch.no_grad():
        assert stats.kstest(d.conditional(x, 2).cdf(x[:, 2]), "uniform").pvalue > 1e-3
        assert stats.kstest(d.conditional(x, 0).cdf(x[:, 0]), "uniform").pvalue > 1e-3
        assert stats.kstest(d.conditional(x, 0).cdf(x[:, 0].roll(1)), "uniform").pvalue < 1e-4


TYPES = [ar.Binary(), ar.Nominal(3), REAL, ar.Real(low=0, components=1), ar.Integer(components=2)]


@settings(max_examples=15)
@given(st.data(), st.lists(st.sampled_from(TYPES), min_size=1, max_size=5), st.booleans())
def test_given_is_the_order_with_the_known_cells_first(data, variables, with_context):
    torch.manual_seed(0)
    order = data.draw(st.permutations(range(len(variables))))
    module = build(variables, order, context_features=2 * with_context)
    d = module(torch.randn(2, 1, 2) if with_context else None).expand((2, 3))
    x = d.sample()
    evidence = hide(x[0], data.draw(st.sampled_from([0, 0.5, 1])))
    x = x.where(evidence.isnan(), evidence)
    g = d.given(evidence)
    assert g.batch_shape == (2, 3)
    terms = g.log_prob_by_variable(x)
    for row, known in enumerate(evidence):
        expected = d.reorder(known_first(d, known)).log_prob_by_variable(x)[:, row]
        assert_close(terms[:, row], expected.where(known.isnan(), 0))
    drawn = g.sample((2,))
    assert g.log_prob(drawn).isfinite().all()
    assert ((drawn == evidence) | evidence.isnan()).all()


def test_given_sums_to_one_and_matches_its_samples():
    evidence = torch.tensor([[NAN, 1, NAN, NAN], [2, NAN, NAN, 0], [NAN] * 4])
    g = build(NOMINAL)().given(evidence)
    rows = reference.all_rows(NOMINAL)
    probs = g.log_prob(rows[:, None]).exp()
    agrees = ((rows[:, None] == evidence) | evidence.isnan()).all(-1)
    assert torch.equal(probs > 0, agrees)
    assert_close(probs.sum(0), torch.ones(3).double())
    samples = g.sample((5000,))
    for k in range(3):
        assert (
            reference.chi_square(samples[:, k], rows[agrees[:, k]], probs[agrees[:, k], k]) > 1e-3
        )
    broken = samples[:, 2].gather(0, torch.rand(5000, 4).argsort(0))
    assert reference.chi_square(broken, rows, probs[:, 2]) < 1e-6


@pytest.mark.parametrize("variables", [MIXED, LINKED, NOMINAL])
def test_marginal_and_mean_put_a_cell_straight_after_the_known_ones(variables):
    d = build(variables)()
    x = d.sample((4,))
    evidence = x.masked_fill(
        torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1], [0] * 4]) > 0, NAN
    )
    g = d.given(evidence)
    mean = g.mean
    for column in range(4):
        marginal = g.marginal(column)
        log_prob = marginal.log_prob(x[:, column])
        for row, known in enumerate(evidence):
            if not known[column].isnan():
                assert log_prob[row] == 0 and mean[row, column] == known[column]
                assert marginal.sample()[row] == marginal.icdf(0.3)[row] == known[column]
                continue
            order = sorted(range(4), key=lambda c: (bool(known[c].isnan()), c != column))
            expected = d.reorder(order).conditional(x[row], column)
            assert_close(log_prob[row], expected.log_prob(x[row, column]))
            assert_close(mean[row, column], expected.mean, equal_nan=True)
            assert mean[row, column].isnan() == isinstance(variables[column], ar.Nominal)


def test_posterior_conditions_the_joint_of_the_order():
    d = build(NOMINAL)()
    rows = reference.all_rows(NOMINAL)
    evidence = torch.tensor([NAN, 1, NAN, NAN])
    for model in (d, d.given(torch.tensor([NAN, NAN, NAN, 2])), ar.Ensemble([d, d.reorder(None)])):
        joint = model.log_prob(rows).exp() * (rows[:, 1] == 1)
        p = ar.posterior(model, evidence)
        assert_close(p.log_evidence, joint.sum().log())
        assert_close(p.mean[2], joint @ rows[:, 2].double() / joint.sum())
        assert_close(ar.NanMasked(model).log_prob(evidence), joint.sum().log())


def test_an_ensemble_of_givens_has_the_ends_of_the_support():
    evidence = torch.tensor([[NAN, 1, NAN, NAN], [0.5, 1, NAN, NAN]])
    members = [build(LINKED, order=None)().given(evidence) for _ in range(2)]
    ends = ar.Ensemble(members).conditional(evidence, 0).icdf(torch.tensor([[0.0], [1.0]]))
    assert ends.tolist() == [[-math.inf, 0.5], [math.inf, 0.5]]


def test_given_twice_adds_the_evidence_and_keeps_it_in_another_order():
    d = build(NOMINAL)()
    first, second = torch.tensor([[1, NAN, NAN, NAN], [1, NAN, 0, NAN]])
    rows = reference.all_rows(NOMINAL)
    both = d.given(first).given(second.index_fill(0, torch.tensor(0), NAN)).reorder(None)
    assert torch.equal(both.log_prob(rows), d.reorder(None).given(second.numpy()).log_prob(rows))
    with pytest.raises(ValueError, match=r"column 0 .* already given another value"):
        d.given(first).given(first + 1)


def test_given_is_a_guide_with_the_enumerated_gradient():
    module = build(NOMINAL)
    target = build(NOMINAL)()
    evidence = torch.tensor([NAN, 1, NAN, 3])
    rows = reference.all_rows(NOMINAL)
    rows = rows[((rows == evidence) | evidence.isnan()).all(-1)]
    log_q = module().given(evidence).log_prob(rows)
    exact = gradients((log_q.exp() * (log_q - target.log_prob(rows).detach())).sum(), module)
    elbo = pyro.infer.Trace_ELBO(
        num_particles=20_000, vectorize_particles=True, max_plate_nesting=0
    )
    loss = elbo.differentiable_loss(
        lambda: pyro.sample("x", target),
        lambda: pyro.sample("x", ar.register("guide", module)().given(evidence)),
    )
    assert_close(gradients(loss, module), exact, atol=0.15, rtol=0.1)
    assert max(gradient.abs().max() for gradient in exact) > 0.5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_traced_given_draws_anew_and_follows_its_evidence():
    module = build(LINKED).requires_grad_(False)

    def draw(evidence):
        g = module().given(evidence)
        x = g.sample()
        return x, g.log_prob(x)

    traced = torch.jit.trace(draw, torch.tensor([[1, 0, NAN, NAN]]).double(), check_trace=False)
    evidence = torch.tensor([[NAN, 2, NAN, 0.5]]).double()
    x, log_prob = traced(evidence)
    assert_close(log_prob, module().given(evidence).log_prob(x))
    assert log_prob.isfinite() and x[0, 0] != traced(evidence)[0][0, 0]


def test_gradients_reach_real_evidence_past_the_holes():
    d = build(LINKED)()
    x = d.sample()
    holes = torch.tensor([True, True, False, False])

    def answers(known):
        g = d.given(known.masked_fill(holes, NAN))
        return g.log_prob(x.where(holes, known)), g.mean[0], g.marginal(0).cdf(x[0])

    assert torch.autograd.gradcheck(answers, x.clone().requires_grad_(), fast_mode=True)


def test_segments_chunks_and_recomputation_change_nothing(monkeypatch):
    module = build(LINKED, context_features=2)
    context = torch.randn(300, 2)
    x = module(context).sample()
    evidence = hide(x, 0.5)

    def answers():
        g = module(context).given(evidence)
        found = [g.log_prob(x), g.marginal(3).log_prob(x[:, 3]), g.hidden(x), g.mean[:, 0]]
        return found, gradients(sum(answer.sum() for answer in found), module)

    monkeypatch.setattr("pyro_ar._variables.mixture.NODES", 9)
    whole = answers()
    monkeypatch.setattr(chain, "SEGMENT", 3)
    monkeypatch.setattr(chain, "KEPT_UNITS", 0)
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 1)
    assert_close(answers(), whole)


def test_a_large_log_prob_keeps_no_activations_for_its_gradient():
    d = ar.OrderlessNADEModule(64, hidden=160)()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()), lambda t: t):
        log_prob = d.log_prob(torch.ones(128, 64))
    assert log_prob.requires_grad and sum(kept) < 128 * 64 * 4


def test_train_and_eval_mode_agree():
    module = build(MIXED, dropout=0.5)
    x = module().sample((5,))
    assert torch.equal(module.train()().log_prob(x), module.eval()().log_prob(x))


def test_every_weight_may_have_a_batch_dimension():
    module = build(LINKED)
    x = module().sample((3, 1))
    evidence = hide(x, 0.5)
    for name, tensor in module.named_parameters():
        batched = functional_call(module, {name: torch.stack([tensor, 2 * tensor])}, ())
        each = module(), functional_call(module, {name: 2 * tensor}, ())
        assert batched.sample().shape == (2, 4)
        expected = torch.cat([own.given(evidence).log_prob(x) for own in each], -1)
        assert_close(batched.given(evidence).log_prob(x), expected)


def test_the_gaussians_columns_travel_in_the_file(tmp_path):
    x = torch.randn(200, 40)
    x[:, 39] = x[:, 38] - x[:, 37] + 0.001 * torch.randn(200)
    module = ar.OrderlessNADEModule([REAL] * 40, hidden=4)
    module.initialize(x)
    ar.save(module, tmp_path / "model")
    d = ar.load(tmp_path / "model")()
    assert torch.equal(d.log_prob(x[:3]), module().log_prob(x[:3]))
    evidence = x[:9].index_fill(1, torch.tensor(38), NAN)
    assert (d.given(evidence).mean - x[:9]).abs().max() < 0.01


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda d: d.given(torch.zeros(3)), r"evidence must have shape \(..., 4\)"),
        (lambda d: d.given(torch.tensor([0, 5, NAN, 0])), "column 1 of evidence holds 5"),
        (lambda d: d.given(torch.tensor([math.inf, 0, 0, 0])), "column 0 of evidence holds inf"),
        (lambda d: d.expand((2,)).given(torch.zeros(3, 4)), "do not broadcast"),
        (
            lambda d: d.given(ar.Evidence(torch.full((4,), NAN), low=[0, NAN, NAN, NAN])),
            "posterior",
        ),
        (lambda d: d.reorder([0, 1, 2]), "permutation"),
        (lambda d: d.marginal(4), "no column 4"),
        (lambda _: ar.OrderlessNADEModule(4, depth=0), "depth must be at least 1"),
        (lambda _: ar.OrderlessNADEModule(4, dropout=1), "dropout must be below 1"),
        (lambda _: ar.OrderlessNADEModule(4, own_order=-1), "own_order must be finite"),
        (lambda _: ar.OrderlessNADEModule(4, hidden=10**6), "more than the limit"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(build(LINKED)())


def test_building_one_directly_points_to_the_module():
    with pytest.raises(TypeError, match=r"call OrderlessNADEModule"):
        ar.OrderlessNADE(torch.zeros(3, 3))
