"""The orderless loss against brute force, and fits to data whose answers are known."""

import copy
import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._evidence import Cells, cells_of
from pyro_ar._models.base import joint_of
from pyro_ar._models.module import internals
from pyro_ar._models.objective import Batch
from pyro_ar._models.orderless import masks
from pyro_ar._models.orderless.distribution import chain_of
from pyro_ar._models.orderless.gaussians import full as gaussian
from pyro_ar._models.orderless.holes import fill_holes, fill_regions
from pyro_ar._models.orderless.shared import chain as shared
from pyro_ar._variables import Noise

from .. import reference
from ..samples import NOMINAL, gradients, hide
from .test_orderless import LINKED, NAN, REAL, build


def losses(module, x, held_out=False):
    own = internals(module).objective()
    function = own.held_out_losses if held_out else own.losses
    return function(Batch(Cells(x)), None, Noise(0))


def fitted(variables, x, epochs, **options):
    module = ar.OrderlessNADEModule(variables, hidden=16, depth=1, dropout=0)
    ar.fit(module, x, epochs=epochs, progress=False, **options)
    return module.requires_grad_(False)()


def spread(values):
    return float(values.quantile(0.95) - values.quantile(0.05))


@pytest.mark.parametrize("variables", [NOMINAL, LINKED])
@pytest.mark.parametrize("held_out", [False, True])
def test_the_loss_is_the_mean_over_all_orders(variables, held_out):
    module = build(variables, dropout=0.5 * held_out, own_order=0.5 * held_out)
    row = torch.tensor([2, 1, 1, 0]).double()
    module.scale *= 5  # or one mask in which a cell is wildly improbable would decide the mean
    module.output_weight.data *= 0.3
    orders = itertools.permutations(range(4))
    exact = -torch.stack([module().reorder(order).log_prob(row) for order in orders]).mean()
    found = losses(module, row.expand(10_000, 4), held_out).detach()
    assert abs(found.mean() - exact) < 4 * found.std() / 100 < 0.05 * abs(exact)


def test_masks_favour_the_own_order_as_asked():
    chain = chain_of(joint_of(build(NOMINAL)()))
    shown = masks.prefix_masks(chain.schema, torch.zeros(20_000, 4), 0.3, Noise(0))
    patterns, counts = shown.unique(dim=0, return_counts=True)
    assert len(patterns) == 15  # never all four
    for pattern, count in zip(patterns, counts, strict=True):
        size = int(pattern.sum())
        prefix = bool(pattern[chain.schema.order[:size]].all())
        expected = (0.7 / math.comb(4, size) + 0.3 * prefix) / 4
        assert count / 20_000 == pytest.approx(expected, abs=0.008)


def test_holes_are_drawn_one_after_another_in_a_random_order():
    d = build(NOMINAL)()
    known = torch.tensor([NAN, 1, NAN, 2]).double()
    rows = reference.all_rows(NOMINAL).double()
    rows = rows[((rows == known) | known.isnan()).all(-1)]
    by_order = [d.reorder(o).given(known).log_prob(rows) for o in ([0, 1, 2, 3], [2, 1, 0, 3])]
    x = fill_holes(chain_of(joint_of(d)), known.expand(20_000, 4), 8, Noise(0))
    assert reference.chi_square(x, rows, torch.stack(by_order).exp().mean(0)) > 1e-3


def test_ranges_and_sets_are_drawn_with_each_other_in_view():
    d = build(NOMINAL, order=None)()
    known = torch.tensor([NAN, 1, 0, NAN])
    evidence = ar.Evidence(known.expand(4000, 4), allowed={0: [0, 2], 3: [1]})
    chain = chain_of(joint_of(d))
    cells = cells_of("data", evidence, chain.schema, chain.like)
    x = fill_regions(chain, cells, Noise(0)).x
    rows = torch.tensor([[0, 1, 0, 1], [2, 1, 0, 1]]).double()
    share = d.given(known).log_prob(rows).softmax(0)[0].item()
    assert (x[:, None] == rows).all(-1).any(-1).all()
    assert (x[:, 0] == 0).double().mean() == pytest.approx(share, abs=0.03)


def test_a_binary_column_that_is_missing_where_another_is_high():
    first = torch.rand(3000) < 0.5
    second = torch.rand(3000) < torch.where(first, 0.9, 0.1)
    x = torch.stack([first, second], -1).float()
    x[first & (torch.rand(3000) < 0.8), 1] = NAN
    assert x[:, 1].nanmean() < 0.27
    both = first.float().mean() * x[first, 1].nanmean()  # by maximum likelihood
    ones = both + (~first).float().mean() * x[~first, 1].mean()
    d = fitted(2, x, 12, lr=0.01, validation=x)
    assert abs(d.mean[1] - ones) < 0.03
    assert abs(d.given(torch.tensor([NAN, 1])).mean[0] - both / ones) < 0.03


@pytest.mark.slow
def test_a_curved_column_that_is_missing_where_another_is_high():
    first = torch.randn(2000)
    complete = torch.stack([first, 2 * first.relu() + 0.3 * torch.randn(2000)], -1)
    x = complete.clone()
    x[(first > 0.3) & (torch.rand(2000) < 0.8), 1] = NAN
    truth = float(complete[:, 1].mean())
    assert x[:, 1].nanmean() < truth - 0.45
    d = fitted([ar.Real(components=4)] * 2, x, 60, lr=0.006)
    for order in ([0, 1], [1, 0]):
        drawn = d.reorder(order).sample((5000,))[:, 1]
        assert drawn.mean() == pytest.approx(truth, abs=0.1)
        assert drawn.quantile(0.999) < 1.5 * complete[:, 1].max()  # its draws have fed no wild tail


def test_an_encoder_is_fitted_on_completed_rows_too():
    first = torch.rand(2000) < 0.5
    x = torch.stack([first, first], -1).float()
    x[first & (torch.rand(2000) < 0.8), 1] = NAN
    inner = ar.OrderlessNADEModule(2, hidden=16, depth=1, dropout=0, context_features=1)
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), inner)
    ar.fit(module, x, context=torch.zeros(2000, 1), epochs=12, lr=0.02, progress=False)
    assert x[:, 1].nanmean() < 0.2
    assert abs(module(torch.zeros(1)).mean[1] - first.float().mean()) < 0.05


def test_censored_rows_give_the_uncensored_spread():
    x = torch.randn(2000, 1)
    high = x > 0.5
    evidence = ar.Evidence(x.masked_fill(high, NAN), low=torch.where(high, 0.5, NAN))
    marginal = fitted([ar.Real(components=1)], evidence, 15, lr=0.01).marginal(0)
    assert abs(marginal.mean) < 0.1 and abs(marginal.variance - 1) < 0.2


def test_a_cell_of_weight_zero_is_read_and_not_predicted():
    cause = (torch.rand(2000) < 0.2).float()
    cause[1000:] = 1  # set by an experiment
    weights = torch.ones(2000, 2)
    weights[1000:, 0] = 0
    d = fitted(2, torch.stack([cause, cause], -1), 12, weights=weights, lr=0.02)
    assert d.mean[0] == pytest.approx(0.2, abs=0.05)
    assert d.given(torch.tensor([1, NAN])).mean[1] > 0.95


@pytest.mark.parametrize("damage", ["none", "holes", "typos"])
def test_a_total_stays_tight_from_every_side(damage):
    parts = torch.tensor([15.0, 100]) + torch.tensor([8.0, 20]) * torch.randn(600, 2)
    x = torch.cat([parts, parts.sum(-1, keepdim=True) + 0.1 * torch.randn(600, 1)], -1)
    clean = x.clone()
    if damage == "holes":
        x = hide(x, 0.3)
    if damage == "typos":
        x[:3] += torch.tensor([1e6, -99999, 30]).diag()
    d = fitted([ar.Real(components=3)] * 3, x, 8)
    for column in range(3):
        rows = d.given(clean.index_fill(1, torch.tensor(column), NAN)).sample((3,))
        assert 0.25 < spread(rows[..., 2] - rows[..., :2].sum(-1)) < 0.45  # 0.33 in truth
    rows = d.sample((2000,))
    assert spread(rows[:, 2] - rows[:, :2].sum(-1)) < 0.45
    assert spread(rows[:, 2]) == pytest.approx(spread(clean[:, 2]), rel=0.2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("typo", [1e6, -99999])
def test_a_mean_that_a_typo_moves_warns_and_the_median_stays(typo):
    first = torch.randn(500)
    x = torch.stack([first, first + 0.3 * torch.randn(500)], -1)
    x[0, 1] = typo
    d = fitted([ar.Real(components=3)] * 2, x, 5, validation=None)
    assert d.given(torch.tensor([NAN, 1])).mean[0] == pytest.approx(0.92, abs=0.15)
    g = d.given(torch.tensor([1, NAN]))
    with pytest.warns(UserWarning, match=r"mean of column 1 .* marginal\(1\).icdf"):
        assert g.mean[1] * typo > 0
    assert g.marginal(1).icdf(0.5) == pytest.approx(1, abs=0.15)


@pytest.mark.filterwarnings("error")
def test_start_and_end_times_keep_their_gap():
    start = 1.7e9 + 3e7 * torch.rand(500, dtype=torch.float64)
    x = torch.stack([start, start + 3600 + 60 * torch.randn(500)], -1)
    module = ar.OrderlessNADEModule([REAL] * 2, hidden=8).double()
    ar.fit(module, x, epochs=5, progress=False)
    assert spread(module().sample((2000,)).diff()) == pytest.approx(197, rel=0.3)


def test_a_column_that_the_context_determines_warns_of_its_floor():
    context = torch.randn(200, 1)
    with pytest.warns(UserWarning, match="floor"):
        ar.OrderlessNADEModule([REAL], context_features=1).initialize(2 * context, context=context)


@pytest.mark.parametrize("rows", [2, 5, 40])
def test_constant_copied_and_empty_columns_with_few_rows(rows):
    x = torch.randn(rows, 6)
    x[:, 1] = x[:, 0]
    x[:, 2] = 7
    x[:, 3] = NAN
    x[:, 4] = x[:, 4].round()
    d = fitted([REAL] * 4 + [ar.Integer(), REAL], x, 2)
    assert d.log_prob(d.sample((50,))).isfinite().all()


def test_em_finds_the_gaussian_under_holes_that_are_not_completely_at_random():
    covariance = torch.tensor([[1, 0.8, 0.3], [0.8, 1, 0], [0.3, 0, 1]]).double()
    z = torch.randn(4000, 3).double() @ torch.linalg.cholesky(covariance).T
    z[z[:, 0] > 0.3, 1] = NAN
    z[:, 2:] = hide(z[:, 2:], 0.3)
    assert_close(gaussian.fit(z), (torch.zeros(3).double(), covariance), atol=0.08, rtol=0)


def test_em_invents_no_tight_relation_where_complete_rows_are_rare():
    covariance = gaussian.fit(hide(torch.randn(150, 16), 0.4))[1]
    assert gaussian.unexplained(covariance).min() > 0.1


def test_bfloat16_products_give_nearly_the_same_gradient(monkeypatch):
    monkeypatch.setattr(shared, "BFLOAT16_WIDTH", 1)
    module = build(NOMINAL).float()
    x = module().sample((256,))
    found = {}
    for available in (False, True):
        monkeypatch.setattr(shared, "has_bfloat16", lambda available=available: available)
        own = gradients(losses(module, x).mean(), module)
        found[available] = torch.cat([gradient.flatten() for gradient in own])
    assert 0 < (found[True] - found[False]).norm() < 0.03 * found[False].norm()


def test_the_seed_fixes_a_fit_with_holes_dropout_and_a_context():
    context = torch.randn(60, 2)
    x = hide(build(LINKED)().sample((60,)).float(), 0.2)
    modules = [ar.OrderlessNADEModule(LINKED, hidden=8, context_features=2)]
    modules.append(copy.deepcopy(modules[0]))
    for module in modules:
        torch.manual_seed(1)
        ar.fit(module, x, context=context, epochs=3, progress=False)
    assert_close(modules[0].state_dict(), modules[1].state_dict(), atol=0, rtol=0)


def test_the_default_dropout_follows_the_rows_after_a_resume():
    x = torch.randint(2, (40, 4))
    first = ar.OrderlessNADEModule(4, hidden=8)
    first.initialize(x)
    losses = {}
    for dropout in (None, 0, 0.1):
        module = ar.OrderlessNADEModule(4, hidden=8, dropout=dropout)
        module.load_state_dict(first.state_dict())
        torch.manual_seed(0)
        losses[dropout] = ar.fit(module, x, validation=None, epochs=5, progress=False).train_nll
        assert module.dropout == dropout
    assert losses[None] == losses[0.1] != losses[0]


def test_few_rows_of_an_exact_rule_choose_the_weaker_penalty():
    x = torch.randint(2, (40, 4)).repeat(1, 2)
    chosen = [
        ar.fit(ar.OrderlessNADEModule(8, hidden=16, depth=1), x, progress=False, **options).l1
        for options in ({"validation": x, "epochs": 60}, {"validation": None, "epochs": 1})
    ]
    assert chosen == pytest.approx([0.4, 2.4])


def test_large_units_change_no_weight():
    x, weights = torch.randn(100, 6).double(), []
    for unit in (1, torch.tensor([1e12, 1, 1, 1, 1, 1e-9])):
        torch.manual_seed(0)
        module = ar.OrderlessNADEModule([ar.Real(components=2)] * 6, hidden=8).double()
        ar.fit(module, x * unit, validation=None, epochs=5, progress=False)
        weights.append(module.output_weight)
    torch.testing.assert_close(*weights)
