"""Weights by row and by cell."""

import copy

import numpy as np
import pytest
import torch
from torch import nan
from torch.testing import assert_close
from torch.utils.data import DataLoader

import pyro_ar as ar
from pyro_ar._training.rows import Rows
from pyro_ar._training.sources import RowFormat, source_of
from pyro_ar._variables import Noise, Schema

from ..samples import hide

EXACT = {"validation": None, "batch_size": 10**4, "lr": 0.2, "progress": False}


def network():
    return ar.BayesianNetworkModule({"a": ar.Binary(), "b": ar.Binary()}, [("a", "b")])


@pytest.mark.parametrize("make", [network, lambda: ar.FVSBNModule(2)])
def test_counts_fit_as_their_repeated_rows(make):
    rows = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1], [nan, 1]])
    counts = torch.tensor([40, 3, 0, 12, 9])
    weighted, repeated = make(), make()
    first = ar.fit(weighted, rows, weights=counts.numpy(), epochs=120, **EXACT)
    second = ar.fit(repeated, rows.repeat_interleave(counts, 0), epochs=120, **EXACT)
    probs = [module().log_prob(rows[:4]).exp() for module in (weighted, repeated)]
    assert_close(*probs, atol=1e-3, rtol=0)
    assert first.train_nll[-1] == pytest.approx(second.train_nll[-1], abs=2e-3)


@pytest.mark.parametrize("loader", [False, True])
def test_weights_follow_their_rows_into_the_split(loader):
    x = (torch.arange(2000) % 2).float()[:, None]
    weights = (1 + 8 * x[:, 0]) / 10_000  # however small they are
    module = ar.FVSBNModule(1)
    data = DataLoader(x, batch_size=500) if loader else x
    result = ar.fit(module, data, weights=weights, validation=0.5, epochs=5, progress=False)
    assert module.bias.sigmoid().item() == pytest.approx(0.9, abs=0.015)
    entropy = -0.9 * np.log(0.9) - 0.1 * np.log(0.1)
    assert min(result.validation_nll) == pytest.approx(entropy, abs=0.03)


def test_a_row_of_weight_zero_is_absent():
    x, first = torch.randn(60, 2), ar.RNADEModule(2, hidden=3)
    second = copy.deepcopy(first)
    torch.manual_seed(1)
    ar.fit(first, x[:40], epochs=2, progress=False)
    torch.manual_seed(1)
    x[40:] = 1e9
    ar.fit(second, x, weights=torch.arange(60) < 40, epochs=2, progress=False)
    assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("make", [network, lambda: ar.FVSBNModule(2)])
def test_a_cell_that_an_experiment_set_informs_its_children_but_not_itself(make):
    forced = torch.arange(6000) % 2 == 0
    a = (torch.rand(6000) < 0.2) | forced
    x = torch.stack([a, torch.rand(6000) < 0.1 + 0.7 * a], -1).float()
    x = x.where(forced[:, None], hide(x, 0.2))
    module = make()
    ar.fit(module, x, weights=torch.stack([~forced, forced | True], -1), epochs=80, **EXACT)
    probs = module().log_prob_by_variable(torch.tensor([[0, 1], [1, 1]])).exp()
    assert_close(probs, torch.tensor([[0.8, 0.1], [0.2, 0.8]]), atol=0.025, rtol=0)


@pytest.mark.parametrize(
    "message, weights",
    [
        ("holds -1 in row 0, node 'b'", torch.tensor([1.0, -1]).expand(9, 2)),
        ("holds nan in row 0", torch.full((9,), nan)),
        (r"shape \(9,\) or \(9, 2\), found \(9, 1\)", torch.ones(9, 1)),
        ("0 everywhere", torch.zeros(9)),
    ],
)
def test_bad_weights(message, weights):
    with pytest.raises(ValueError, match=message):
        ar.fit(network(), torch.zeros(9, 2), weights=weights)


def observations(data, weights, context=None):
    """How many rows ``fit`` takes some weighted ones for."""
    schema = Schema.of(
        [ar.Real()] * (data.dataset if isinstance(data, DataLoader) else data).shape[1]
    )
    form = RowFormat(schema, torch.empty(0), None if context is None else context.shape[1:])
    source = source_of("data", form, data, context, Noise(0))
    return Rows("data", form, source, weights).effective_count


def grid(*sizes):
    return torch.cartesian_prod(*map(torch.arange, sizes)).float()


TABLES_OF_COUNTS = {
    "labels": lambda: (grid(2, 3), None),
    "ages by region": lambda: (grid(90, 4), None),
    "a histogram": lambda: (torch.arange(500.0)[:, None], None),
    "copies of a coin": lambda: (torch.tensor([[0.0], [1.0]]).expand(2, 20), None),
    "holes": lambda: (torch.tensor([[0, 0], [0, nan], [nan, 0]]), None),
    "doses": lambda: (grid(5, 2) * torch.tensor([0.25, 1]), None),
    "doses as a context": lambda: (grid(5, 2)[:, 1:], grid(5, 2)[:, :1] / 4),
    "ranges": lambda: (ar.Evidence(torch.full((6, 1), nan), low=torch.arange(6.0)[:, None]), None),
    "a loader": lambda: (DataLoader(grid(2, 3), batch_size=4), None),
}
SURVEYS = {
    "measurements": lambda: (torch.randn(12, 2), None),
    "repeated answers": lambda: (grid(2, 3).repeat(2, 1), None),
    "repeated holes": lambda: (torch.tensor([[0, nan], [0, nan], [1, 1]]), None),
    "many questions": lambda: (torch.randint(5, (300, 20)).float(), None),
    "a measured context": lambda: (torch.randint(2, (300, 1)).float(), torch.randn(300, 1)),
}


@pytest.mark.parametrize("kind", [*TABLES_OF_COUNTS, *SURVEYS])
def test_whole_weights_are_counts_only_in_a_table_of_counts(kind):
    data, context = (TABLES_OF_COUNTS | SURVEYS)[kind]()
    weights = torch.randint(20, 200, (len(getattr(data, "dataset", data)),)).double()
    kish = weights.sum() ** 2 / weights.square().sum()
    expected = weights.sum() if kind in TABLES_OF_COUNTS else kish
    assert observations(data, weights, context) == pytest.approx(float(expected))
    assert observations(data, weights + 0.01, context) == pytest.approx(float(kish), rel=1e-3)


def test_sparse_counts_and_counts_by_experiment():
    patterns, counts = (torch.rand(5000, 20) < 0.1).float().unique(dim=0, return_counts=True)
    assert observations(patterns, counts) == pytest.approx(5000)
    by_cell = torch.tensor([[30, 30]] * 4 + [[0, 20]] * 4)  # the same patterns, with a set by hand
    assert observations(grid(2, 2).repeat(2, 1), by_cell) == pytest.approx(200)


def test_survey_weights_join_no_independent_columns():
    x = torch.randn(300, 5, generator=torch.Generator().manual_seed(0))
    weights = np.random.default_rng(0).integers(20, 200, 300)
    assert not ar.learn_edges(dict.fromkeys("abcde", ar.Real()), x, weights=weights, progress=False)
