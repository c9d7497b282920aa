"""The orderless NADE without weight sharing, its members, and its Gaussian for wide rows."""

import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.func import functional_call
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models.orderless.gaussians import factors as factor_analysis
from pyro_ar._models.orderless.gaussians.full import FullGaussian
from pyro_ar._models.orderless.separate import wiring
from pyro_ar._variables import Region, Uniforms
from pyro_ar._variables.averaged import MemberMean
from pyro_ar._variables.quantised import infer_quantised, with_copy_sources
from pyro_ar._variables.units import UNSCALED

from .. import reference
from ..samples import NOMINAL, hide, randomize
from .test_orderless import LINKED, NAN, REAL, TYPES, build, known_first, regress, soft

KINDS = [{"shared": False}, {"shared": False, "members": 3}, {"members": 2}]


def hidden_units(module, x, shown, column):
    """Those of one column's network, for one row of LINKED, straight from the equations."""
    w = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    z = (x - w["loc"]) / w["scale"]
    bins = [((z[k] - w["knots"][k, :-1]) / np.diff(w["knots"][k])).clip(0, 1) for k in range(4)]
    raw = np.concatenate([np.eye(3)[int(x[1])] if k == 1 else [z[k], *bins[k]] for k in range(4)])
    inputs = np.split(soft((raw - w["input_loc"]) / w["input_scale"]), [9, 12, 21])
    others = [k for k in range(4) if k != column]
    linked = [0, 2, 3]
    hints = [0, 0]
    if column != 1:
        seen = [k for k in range(3) if linked[k] in shown]
        mean, deviation = regress(w, z[linked], linked.index(column), seen)
        hints = soft(np.array([mean, np.log(deviation)]))
    read = [hints, np.isin(others, shown), *(inputs[k] * (k in shown) for k in others)]
    features = np.concatenate(read)
    h = w["hidden_bias"][0, column] + features @ w["input_weight"][0, column, : len(features)]
    bounded = h / np.sqrt(1 + np.mean(h**2))
    a, b = np.split(w["gate_bias"][0, column, 0] + bounded @ w["gate_weight"][0, column, 0], 2)
    return h + (a / (1 + np.exp(-a)) * b) @ w["merge_weight"][0, column, 0]


def test_matches_the_equations():
    module = build(LINKED, order=[2, 0, 1, 3], shared=False)
    x = module().sample()
    features = [hidden_units(module, x.numpy(), np.delete(range(4), k), k) for k in range(4)]
    assert_close(module().hidden(x), torch.tensor(np.mean(features, 0)))
    h = torch.tensor(hidden_units(module, x.numpy(), [0, 2], 1))
    logits = module.output_bias[0, 6:9] + module.output_weight[0, 6:9] @ h
    assert_close(module().log_prob_by_variable(x)[1], logits.log_softmax(0)[int(x[1])])


@settings(max_examples=15)
@given(st.data(), st.lists(st.sampled_from(TYPES), min_size=1, max_size=5), st.sampled_from(KINDS))
def test_one_pass_scores_as_a_walk_with_the_known_cells_first_does(data, variables, kind):
    torch.manual_seed(0)
    order = data.draw(st.permutations(range(len(variables))))
    d = build(variables, order, context_features=2, **kind)(torch.randn(2, 1, 2)).expand((2, 3))
    x = d.sample()
    evidence = hide(x[0], data.draw(st.sampled_from([0.5, 1])))
    x = x.where(evidence.isnan(), evidence)
    terms = d.given(evidence).log_prob_by_variable(x)
    for row, known in enumerate(evidence):
        expected = d.reorder(known_first(d, known)).log_prob_by_variable(x)[:, row]
        assert_close(terms[:, row], expected.where(known.isnan(), 0))
    assert d.hidden(x).shape == (2, 3, 6) and d.given(evidence).mean.shape == x.shape


@pytest.mark.parametrize("kind", KINDS[1:])
def test_each_conditional_is_the_mean_of_the_members_and_samples_follow_it(kind):
    module = build(NOMINAL, **kind)
    rows = reference.all_rows(NOMINAL)
    terms = []
    for member in range(kind["members"]):
        own = {n: p[member].expand_as(p) for n, p in module.named_parameters()}
        terms.append(functional_call(module, own, ()).log_prob_by_variable(rows).exp())
    probs = module().log_prob(rows).exp()
    assert_close(probs, torch.stack(terms).mean(0).prod(-1))
    assert_close(probs.sum().item(), 1.0)
    assert reference.chi_square(module().sample((5000,)), rows, probs) > 1e-3


@pytest.mark.parametrize("low", [-np.inf, 1.0])
def test_a_mean_of_members_is_drawn_within_a_range(low):
    d = MemberMean(REAL, 2 * torch.randn(3, 6).double(), UNSCALED)
    low, high = torch.tensor([low, np.inf]).double()
    x = d.draw(Uniforms(*torch.rand(2, 4000).double()), Region(low, high))
    levels = (d.log_mass_between(low, x) - d.log_mass_between(low, high)).exp()
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


def test_a_label_in_the_gaussian_counts_only_once_it_is_shown():
    x = build(LINKED)().sample((300,)).clamp(-9, 9)
    x[:, 1] = torch.arange(300) % 3
    x[:, 2] += 20 * x[:, 1]
    module = ar.OrderlessNADEModule(LINKED, shared=False, hidden=4).double()
    module.initialize(x)
    assert module.indicators[0].tolist() == [1, 1]
    for order in ([2, 1, 0, 3], [0, 1, 3, 2]):
        d = module().reorder(order)
        assert_close(d.log_prob(x[:9]), d.given(torch.full((4,), NAN)).log_prob(x[:9]))


@pytest.mark.parametrize("order", [None, [4, 0, 2, 3, 1]])
def test_the_log_odds_of_labels_are_those_of_the_gaussians_density(order):
    """Two numbers, a label of three values and a label of two."""
    labels = np.array([0, 0, 1])
    loc, tril = torch.rand(5).double(), torch.rand(5, 5).double().tril() + torch.eye(5)
    gaussian = FullGaussian(loc, tril, torch.tensor(labels[:, None] == labels))
    z = torch.cat([torch.randn(8, 2), torch.tensor([[0.0, 1, 1]]).expand(8, 3)], -1).double()
    shown = torch.rand(8, 4)[:, [0, 1, 2, 2, 3]] < 0.7
    if order is None:
        found = gaussian.given_others(z, shown).log_odds
    else:
        found = gaussian.given_earlier(z, shown, np.array(order)).log_odds

    def log_density(values, cells):
        covariance = (tril @ tril.T)[cells][:, cells]
        return stats.multivariate_normal(loc[cells], covariance).logpdf(values[cells])

    for row, j in itertools.product(range(8), range(3)):
        own = (2 + np.flatnonzero(labels == labels[j])).tolist()
        visible = range(5) if order is None else order[: order.index(own[0])]
        others = [k for k in visible if shown[row, k] and k not in own]
        without = z[row].index_fill(0, torch.tensor(own), 0)
        terms = [
            log_density(values, own + others)
            for values in (without.index_fill(0, torch.tensor(2 + j), 1), without)
        ]
        if order is None or shown[row, 2 + j]:
            assert float(found[row, j]) == pytest.approx(terms[0] - terms[1], abs=1e-8)


def test_a_copy_comes_only_from_an_earlier_cell():
    first, second = np.random.default_rng(0).integers(30, size=(2, 400)).astype(float)
    x = np.stack([first, np.where(np.arange(400) % 2, first, second)], -1)
    variables = with_copy_sources([infer_quantised(cells) for cells in x.T], x, 2)
    module = ar.OrderlessNADEModule(variables, shared=False, members=2).double()
    module.initialize(x)
    rows = torch.tensor(list(itertools.product(range(30), repeat=2))).double()
    assert all(variable.partners for variable in variables)
    for order in ([0, 1], [1, 0]):
        d = randomize(module, 0.1)().reorder(order)
        assert_close(d.log_prob(rows).exp().sum().item(), 1.0)
        assert_close(d.log_prob(rows), d.given(torch.full((2,), NAN)).log_prob(rows))


def test_a_total_beside_a_label_is_asked_for_in_the_units_that_it_was_trained_in():
    """Whole numbers are known to a step at best, which once counted only in a pass over all."""
    rng = np.random.default_rng(0)
    parts = rng.integers(300, size=(400, 2)).astype(float)
    x = np.column_stack([rng.integers(2, size=400), parts, parts.sum(-1)])
    variables = [ar.Binary(), *(infer_quantised(cells) for cells in x.T[1:])]
    module = ar.OrderlessNADEModule(variables, shared=False, hidden=4).double()
    module.initialize(x)
    d, rows = module(), torch.tensor(x[:9])
    assert_close(d.log_prob(rows), d.given(torch.full((4,), NAN)).log_prob(rows), atol=1e-3, rtol=0)


def test_factors_condition_as_their_full_covariance_does():
    loc, noise = torch.rand(2, 7).double() + 0.1
    loadings = torch.randn(7, 3).double()
    covariance = loadings @ loadings.T + noise.square().diag()
    z, shown = torch.randn(20, 7).double(), torch.rand(20, 7) < 0.6
    order = np.random.default_rng(0).permutation(7)
    full = FullGaussian(loc, torch.linalg.cholesky(covariance))
    factors = factor_analysis.FactorGaussian(loc, loadings, noise)
    assert_close(factors.given_others(z, shown), full.given_others(z, shown))
    for own, expected in zip(
        *(g.given_earlier(z, shown, order)[:3] for g in (factors, full)), strict=True
    ):
        assert_close(own[shown], expected[shown])
    w = {"gaussian_loc": loc.numpy(), "gaussian_tril": full.tril.numpy()}
    for cell in range(7):
        others = [k for k in range(7) if shown[0, k] and k != cell]
        found = [float(part[0, cell]) for part in full.given_others(z, shown)[:2]]
        assert found == pytest.approx(regress(w, z[0].numpy(), cell, others))


def test_a_wide_row_finds_its_factors_and_its_curves_and_saves_them(tmp_path):
    signal = torch.randn(300, 3) @ torch.randn(3, 70)
    x = signal + 0.3 * torch.randn(300, 70)
    x[:, 5] = torch.randn(300)
    x[:, 40] = x[:, 5].abs()  # which has no correlation
    module = ar.OrderlessNADEModule([REAL] * 70, shared=False, hidden=4)
    module.initialize(hide(x, 0.2))
    assert 5 in module.read[40] and module.read.shape == (70, wiring.columns_read(70))
    assert 3 <= module.gaussian_loadings.any(0).sum() <= 6
    ar.save(module, tmp_path / "model")
    d = ar.load(tmp_path / "model")()
    assert torch.equal(d.log_prob(x[:3]), module().log_prob(x[:3]))
    assert_close(d.log_prob(x[:3]), d.given(torch.full((70,), NAN)).log_prob(x[:3]))
    means = d.given(x[:50].index_fill(1, torch.arange(10, 30), NAN)).mean
    assert (means - signal[:50])[:, 10:30].std() < 0.2


def test_each_column_keeps_the_weights_of_its_own_best_epoch():
    """Two pairs of columns agree in training, and only the second pair on held-out rows."""
    coins = torch.randint(2, (200, 3)).float()
    module = ar.OrderlessNADEModule(4, shared=False)
    train, valid = coins[:, [0, 0, 2, 2]], coins[:, [0, 1, 2, 2]]
    result = ar.fit(module, train, validation=valid, epochs=8, progress=False)
    mean = module().given(torch.tensor([1, NAN, 1, NAN])).mean
    assert mean[1] < 0.7 and mean[3] > 0.97
    assert result.validation_nll[result.best_epoch] == min(result.validation_nll)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_fit_takes_holes_ranges_weights_and_a_context(kind):
    context = torch.randn(60, 2)
    x = hide(build(LINKED)().sample((60,)).float(), 0.2)
    for data in (x, ar.Evidence(x, low=x.isnan() * torch.tensor([1, NAN, NAN, NAN]) - 99)):
        module = ar.OrderlessNADEModule(LINKED, hidden=4, context_features=2, **kind)
        twin = copy.deepcopy(module)
        for own in (module, twin):
            torch.manual_seed(1)
            options = {"weights": torch.arange(60) % 3, "epochs": 1, "l1": 0.1}
            result = ar.fit(own, data, context=context, progress=False, **options)
        assert np.isfinite(result.validation_nll).all()
        assert_close(module.state_dict(), twin.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"variables": 2000, "shared": False}, "at most 1,024 columns"),
        ({"variables": 2, "members": 0}, "members must be at least 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ar.OrderlessNADEModule(**options)


def test_a_state_in_which_a_column_reads_itself_is_refused():
    module = ar.OrderlessNADEModule(3, shared=False)
    with pytest.raises(ValueError, match="other columns than its own"):
        module.load_state_dict(module.state_dict() | {"read": torch.tensor([[0, 1]] * 3)})


@pytest.mark.parametrize("kind", [{}, *KINDS[1:]])
def test_a_deep_copy_has_tensors_of_its_own(kind):
    module = build(LINKED, context_features=2, **kind)
    d = module(torch.randn(2)).given(torch.tensor([NAN, 1, NAN, NAN]))
    x = d.sample((3,))
    for original in (d, ar.Ensemble([d, d.reorder(None)])):
        expected, twin = original.log_prob(x), copy.deepcopy(original)
        module.output_weight.data += 1
        assert torch.equal(twin.log_prob(x), expected)
