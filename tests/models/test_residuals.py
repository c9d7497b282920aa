"""Real columns that a NADE reads and predicts as their residuals from lines."""

import copy

import pytest
import torch
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models.base import joint_of
from pyro_ar._models.nade import lines_of
from pyro_ar._pyro.guides.row import RowModule
from pyro_ar._variables import Noise

from ..samples import randomize

REAL = ar.Real(components=2)
ORDER = [3, 1, 4, 0, 2]


def mixed(last=REAL, rows=6):
    """A module with random weights whose columns 0 and 2 have lines, with rows and contexts."""
    variables = [REAL, ar.Nominal(3), last, REAL, ar.Integer(components=2)]
    module = ar.NADEModule(variables, hidden=5, order=ORDER, context_features=2).double()
    context = torch.randn(400, 2).double()
    x = torch.randn(400, 5).double()
    x[:, 1] = torch.randint(3, (400,))
    x[:, 4] = (3 * x[:, 4]).round()
    x[:, 0] = 0.3 * x[:, 0] + x[:, 3] + (x[:, 1] == 1) + context[:, 1]
    x[:, 2] = (50 + 0.05 * x[:, 2] - x[:, 0] / 4 + x[:, 4] / 12).clamp(*last.bounds)
    module.initialize(x, context=context)
    assert (module.line_spread[[0, 2]] < 0.5).all()
    module.loc[2] += 1.7  # towards any bound
    return randomize(module, 0.3), x[:rows], context[:rows]


def test_rows_score_as_their_residuals_do_under_the_plain_network(path):
    module, x, context = mixed()
    plain = copy.deepcopy(module)
    plain.line_intercept = plain.line_slopes = plain.line_spread = None
    plain.scale *= module.line_spread
    z = (x - module.loc) / module.scale
    labels = torch.eye(3).double()[x[:, 1].long()]
    known = (context - module.context_loc) / module.context_scale
    sources = torch.cat([known, z[:, :1], labels, z[:, 2:]], -1)
    residuals = x - module.scale * (module.line_intercept + sources @ module.line_slopes.T)
    for method in ("log_prob_by_variable", "hidden"):
        found = getattr(module(context), method)(x)
        assert_close(found, getattr(plain(context), method)(residuals))


@pytest.mark.parametrize("last", [REAL, ar.Real(low=48, high=52, components=2)])
@pytest.mark.parametrize("holes", [[0], [3, 2], [1, 0], [0, 1, 2, 3, 4]])
def test_a_sweep_draws_each_hole_from_the_conditional_that_scores_it(path, last, holes):
    module, x, context = mixed(last)
    (chain,) = joint_of(module(context)).chains
    x[:, holes] = torch.nan
    uniforms = chain.schema.uniforms(x, Noise(0))
    with torch.no_grad():
        rows, swept = chain.sweep(x, 0, 5, uniforms)
        conditionals = chain.conditionals(rows)
        for column in holes:
            drawn = conditionals[column].draw(uniforms.at(ORDER.index(column)))
            assert_close(rows[:, column], drawn)
        assert_close(swept.log_prob(rows[:, ORDER]), chain.log_conditionals(rows)[:, ORDER])


def test_a_bounded_columns_conditional_sums_to_one_within_its_bounds():
    module, x, context = mixed(ar.Real(low=48, high=52, components=2))
    rows = x.repeat(4001, 1, 1)
    rows[..., 2] = grid = 52 - 4 * torch.linspace(1, 0, 4001).double()[:, None] ** 4
    density = module(context).log_prob_by_variable(rows)[..., 2].exp()
    assert_close(torch.trapezoid(density.T, grid[:, 0]), torch.ones(6).double(), atol=2e-3, rtol=0)


def test_the_posterior_of_an_earlier_column_is_the_gaussians():
    first = torch.randn(20_000)
    x = torch.stack([first, 2 * first + 0.1 * torch.randn(20_000)], -1)
    module = ar.RNADEModule(2, hidden=1, components=1)
    module.initialize(x)
    answer = ar.posterior(module(), torch.tensor([torch.nan, 3.0]))
    assert answer.mean[0].item() == pytest.approx(3 * 2 / 4.01, abs=0.02)
    assert answer.variance[0].sqrt().item() == pytest.approx((0.01 / 4.01) ** 0.5, rel=0.25)


@pytest.mark.parametrize("source", ["column", "far column", "context", "label", "holes"])
@pytest.mark.parametrize("direct", [True, False])
def test_a_near_exact_line_sets_its_own_floor(source, direct):
    start = 1.7e9 + 3e7 * torch.rand(1000, 1).double()
    others = torch.randn(1000, 70 if source == "far column" else 1).double()
    variables = [REAL] * (others.shape[1] + 2)
    first = start.clone()
    if source == "label":
        variables[0] = ar.Nominal(3)
        first = torch.randint(3, (1000, 1)).double()
        start = 3e7 * first.square()
    x = torch.cat([first, others, start + 600 + 100 * torch.randn(1000, 1)], -1)
    context = None
    if source == "context":
        x[:, 0], context = torch.randn(1000), start
    elif source == "holes":
        x[torch.rand(x.shape) < 0.2] = torch.nan
    features = int(source == "context")
    module = ar.NADEModule(variables, hidden=2, direct=direct, context_features=features).double()
    module.initialize(x, context=context)
    drawn = module().sample((1000,)) if context is None else module(context).sample()
    starts = {"label": 3e7 * drawn[:, 0].square(), "context": start[:, 0]}.get(source, drawn[:, 0])
    assert (drawn[:, -1] - starts).mean().item() == pytest.approx(600, abs=40)
    assert (drawn[:, -1] - starts).std().item() == pytest.approx(100, rel=0.3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_fitted_end_follows_its_start(dtype):
    start = 3 * 8760 * torch.rand(1000, dtype=dtype)
    module = ar.RNADEModule(2).to(dtype)
    x = torch.stack([start, start + 1 + 0.2 * torch.randn(1000)], -1)
    ar.fit(module, x, epochs=10, progress=False)
    assert module().sample((2000,)).diff().std().item() == pytest.approx(0.2, rel=0.25)


@pytest.mark.parametrize("case", ["independent", "a heap", "few rows", "frozen"])
def test_there_is_no_line_where_it_would_not_help(case):
    x = torch.randn(7 if case == "few rows" else 2000, 2)
    if case != "independent":
        x[:, 1] = x[:, 0] + 0.3 * x[:, 1]
    if case == "a heap":
        x[:, 1].relu_()
    module = ar.RNADEModule(2, hidden=2)
    module.direct_weight.requires_grad_(case != "frozen")
    module.initialize(x)
    assert lines_of(module) is None


def test_a_state_dict_brings_its_lines_or_takes_them_off():
    module, x, context = mixed()
    other = ar.NADEModule(module.variables, hidden=5, context_features=2).double()
    without = copy.deepcopy(other.state_dict())
    other.load_state_dict(module.state_dict())
    assert_close(other(context).log_prob(x), module(context).log_prob(x))
    other.load_state_dict(without)
    assert lines_of(other) is None
    with pytest.raises(RuntimeError, match=r"Missing.*line_spread"):
        other.load_state_dict({k: v for k, v in module.state_dict().items() if k != "line_spread"})


def test_a_guides_lines_are_those_of_its_module_and_of_its_stored_factor():
    _, x, _ = mixed(rows=400)
    row = RowModule([REAL, ar.Nominal(3), REAL, REAL, ar.Integer(components=2)], x, hidden=4)
    module = randomize(row.new_module(x), 0.3)
    assert module.line_spread[2] < 1
    row.adopt(module)
    assert_close(row().log_prob(x), module().log_prob(x))

    row.shift_unconstrained.data.normal_()
    row.stretch_unconstrained.data.normal_(std=0.1)
    found = row().log_prob(x)
    factor = torch.eye(5) + row.cholesky_unconstrained.data
    residuals = torch.linalg.solve_triangular(factor, x.T, upper=False).T
    row.cholesky_unconstrained.data.zero_()
    assert_close(found, row().log_prob(residuals))
