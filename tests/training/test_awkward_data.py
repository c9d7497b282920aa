"""Holes, typos, heavy tails and near-exact relations, against the truth that made them."""

import math
import warnings

import pytest
import torch
from torch import nan

import pyro_ar as ar

from ..samples import hide

QUICK = {"epochs": 12, "batch_size": 64, "progress": False}


def readings(parts, rows=600):
    """Some parts, and their total as read with a deviation of 0.1."""
    x = 15 + 8 * torch.randn(rows, parts)
    return torch.cat([x, x.sum(-1, keepdim=True) + 0.1 * torch.randn(rows, 1)], -1)


def looseness(rows):
    """The 90% range of the total about the sum of its parts, over the true one."""
    gap = rows[:, -1] - rows[:, :-1].sum(-1)
    return float(gap.quantile(0.95) - gap.quantile(0.05)) / 0.329


def make(kind, columns):
    if kind == "rnade":
        return ar.RNADEModule(columns, hidden=32, components=3)
    names = "abc"[:columns]
    edges = [(name, names[-1]) for name in names[:-1]]
    return ar.BayesianNetworkModule(dict.fromkeys(names, ar.Real(components=3)), edges)


@pytest.mark.parametrize("kind, parts", [("rnade", 1), ("rnade", 2), ("network", 2)])
@pytest.mark.slow
def test_holes_do_not_blur_a_tight_relation(kind, parts):
    module = make(kind, parts + 1)
    ar.fit(module, hide(readings(parts), 0.3), **QUICK)
    assert 0.75 < looseness(module().sample((5000,))) < 1.5


@pytest.mark.parametrize("kind", ["rnade", "network"])
@pytest.mark.parametrize("place", ["data", "validation"])
def test_typos_spare_the_other_rows(kind, place):
    x, held = readings(1), readings(1, 100)
    spoiled = x if place == "data" else held
    spoiled[:3, 0], spoiled[3:5, 1] = -99999, 1e6
    module = make(kind, 2)
    result = ar.fit(module, x, validation=held, **QUICK)
    entropy = math.log(2 * math.pi * math.e * 8 * 0.1)
    assert -module().log_prob(readings(1, 3000)).mean() < entropy + 0.12
    true_loss = -module().log_prob(held).mean().item()
    assert result.validation_nll[result.best_epoch] == pytest.approx(true_loss, rel=1e-4)


def test_typos_that_only_break_a_relation_do_not_swamp_it():
    """Each lies in its column's range. At their full loss they would cost the others 2 nats."""
    x = readings(1)
    x[:3, 1] += torch.tensor([20, -25, 30])
    module = ar.RNADEModule(2, hidden=32, components=1)
    ar.fit(module, x, validation=readings(1, 100), **QUICK)
    entropy = math.log(2 * math.pi * math.e * 8 * 0.1)
    assert -module().log_prob(readings(1, 3000)).mean() < entropy + 1


def test_a_typo_in_the_context_spares_the_other_rows():
    x = readings(1) + torch.randn(600, 2)
    context = x[:, :1].clone()
    context[0] = 1e6
    module = ar.RNADEModule(1, hidden=16, components=2, context_features=1)
    ar.fit(module, x[:, 1:], context=context, **QUICK | {"epochs": 30})
    assert (
        -module(context[1:]).log_prob(x[1:, 1:]).mean()
        < math.log(2 * math.pi * math.e * 2) / 2 + 0.1
    )


@pytest.mark.parametrize("variable", [ar.Integer(low=0), ar.Real(low=0)])
def test_a_heavy_tail_is_drawn_and_small_values_keep_their_link(variable):
    heat, huge = torch.randn(2000), torch.rand(2000) < 0.03
    visits = torch.poisson((11 + heat).where(huge, 1 + 0.7 * heat).exp())
    x = torch.stack([visits + torch.rand(2000) * (not variable.discrete), heat], -1)
    module = ar.NADEModule([variable, ar.Real(components=2)], hidden=32)
    ar.fit(module, x, **QUICK)
    drawn = module().sample((10_000,))
    real, fitted = (rows[rows[:, 0] < 99].T.corrcoef()[0, 1] for rows in (x, drawn))
    assert fitted > real - 0.1
    tail = drawn[drawn[:, 0] > 999, 0]
    assert len(tail) / len(drawn) == pytest.approx(huge.float().mean().item(), abs=0.012)
    assert tail.median().log().item() == pytest.approx(11, abs=0.6)


def test_a_floor_that_no_line_can_lower_warns_with_the_column_and_a_remedy():
    start = 1.7e9 + 3e7 * torch.rand(300, 1).double()
    end = start + 600 * torch.rand(300, 1)
    frozen = ar.RNADEModule(2, hidden=2).double()
    frozen.hidden_bias.requires_grad_(False)
    with pytest.warns(UserWarning, match=r"column 1 is determined.*floor.*difference"):
        frozen.initialize(torch.cat([start, end], -1))
    with pytest.warns(UserWarning, match=r"column 1 is determined.*floor.*derived"):
        ar.RNADEModule(2, hidden=2).initialize(torch.randn(300, 1).repeat(1, 2))
    with warnings.catch_warnings(action="error"):
        ar.RNADEModule(3, hidden=2).double().initialize(
            torch.cat([start, end - start, 0 * end], -1)
        )


@pytest.mark.parametrize("column", [0, 1])
def test_censored_cells_are_fitted_by_their_probability(column):
    x = torch.randn(2000, 1) * 0.8 + 0.6 * torch.randn(2000, 2)
    censored = torch.zeros(2000, 2, dtype=torch.bool)
    censored[:, column] = x[:, column] > 0.3
    evidence = ar.Evidence(x.masked_fill(censored, nan), low=torch.where(censored, 0.3, nan))
    module = ar.RNADEModule(2, hidden=1, components=1)
    ar.fit(
        module, evidence, validation=evidence, epochs=12, batch_size=250, lr=0.06, progress=False
    )
    drawn = module().sample((20_000,))
    torch.testing.assert_close(drawn.mean(0), x.mean(0), atol=0.06, rtol=0)
    torch.testing.assert_close(drawn.T.cov(), x.T.cov(), atol=0.1, rtol=0)


def test_a_column_that_is_only_known_by_its_bracket():
    x = 5000 + 1000 * torch.randn(1500, 1)
    low = (x / 2000).floor() * 2000
    module = ar.RNADEModule(1, hidden=1, components=1)
    ar.fit(module, ar.Evidence(x * nan, low=low, high=low + 2000), **QUICK)
    fitted = module().conditional(x[0], 0)
    assert (fitted.mean.item(), fitted.stddev.item()) == pytest.approx((5000, 1000), abs=70)


def test_a_known_cell_outside_its_own_range_is_refused():
    with pytest.raises(ValueError, match="column 1 of data holds 0, which lies outside"):
        ar.fit(ar.RNADEModule(2), ar.Evidence(torch.zeros(9, 2), low=[nan, 1]))
