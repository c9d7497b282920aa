"""The kernels that have a twin in torch: densities, dense rows and Adam."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._scan import passes
from pyro_ar._scan.adam import Adam

from ..samples import randomize
from .test_backends import on_the_torch_path, trained

SCORED = [
    ar.Binary(),
    ar.Nominal(7),
    ar.Real(components=3),
    ar.Real(components=2, family="laplace", equal_weights=True),
    ar.Real(components=1),
    ar.Nominal(1),
]


@given(st.integers(1, 70), st.integers(1, 70), st.permutations(range(12)), st.booleans())
def test_densities_and_direct_terms_agree_with_torch(rows, hidden, order, batched):
    torch.manual_seed(0)
    module = ar.NADEModule(SCORED * 2, hidden=hidden, order=order, context_features=2)
    randomize(module, 0.1).double()
    context = torch.randn(*[rows] * batched, 2)
    x = module(context).expand([2, rows]).sample()
    assert_close(trained(module, x, context), on_the_torch_path(trained, module, x, context))


@pytest.mark.parametrize("size", [1e-3, 1, 10, 100, 1e4])
def test_float32_densities_are_right_for_outputs_of_any_size(size):
    def scored(bias, x):
        bias = bias.clone().requires_grad_()
        W, c, V = bias.new_zeros(12, 1), bias.new_zeros(1), bias.new_zeros(bias.shape[-1], 1)
        terms = ar.NADE(W, c, V, bias, variables=SCORED).log_prob_by_variable(x)
        return terms, torch.autograd.grad(terms.sum(), bias)[0]

    x = ar.NADEModule(SCORED)().sample((500,))
    bias = size * torch.randn(500, sum(variable.outputs for variable in SCORED))
    terms, slopes = scored(bias, x)
    exact_terms, exact_slopes = on_the_torch_path(scored, bias.double(), x.double())
    assert_close(terms.double(), exact_terms, rtol=1e-5, atol=1e-6 * max(size, 1))
    assert_close(slopes.double(), exact_slopes, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("wild", [math.inf, -math.inf, math.nan])
def test_densities_treat_what_is_not_finite_as_torch_does(wild):
    variables = [ar.Binary(), ar.Nominal(3), ar.Real(components=2)]
    W, c, V = torch.zeros(5, 1), torch.zeros(1), torch.zeros(10, 1)
    bias = torch.zeros(10, 10).fill_diagonal_(wild)
    x = torch.tensor([[0, 0, 0.5], [1, 2, -3], [1, 3, 1e30], [0, 0.5, 0]])[:, None]
    d = ar.NADE(W, c, V, bias, variables=variables, validate_args=False)
    expected = on_the_torch_path(d.log_prob_by_variable, x)
    assert_close(d.log_prob_by_variable(x), expected, equal_nan=True)


@pytest.fixture
def subtractions(monkeypatch):
    """Whether each backward pass of the dense kernels stood."""
    stood = []
    subtract = passes.Backward._by_subtraction

    def recorded(*arguments):
        result = subtract(*arguments)
        stood.append(result is not None)
        return result

    monkeypatch.setattr(passes.Backward, "_by_subtraction", recorded)
    return stood


@pytest.mark.parametrize(
    ("rows", "hidden", "batched"), [(64, 32, False), (77, 45, True), (33, 3, 0)]
)
@pytest.mark.parametrize("threads", [1, 2])
def test_dense_rows_agree_with_torch(subtractions, rows, hidden, batched, threads):
    module = ar.NADEModule(130, hidden=hidden, order=torch.randperm(130), context_features=2)
    randomize(module, 0.1).double()
    arguments = module, torch.randint(2, (2, rows, 130)), torch.randn(*[rows] * batched, 2)
    torch.set_num_threads(threads)
    found = trained(*arguments)
    torch.set_num_threads(1)
    assert subtractions == [True]
    assert_close(found, on_the_torch_path(trained, *arguments))


@pytest.mark.parametrize("trouble", [None, "a huge weight", "a bias on the kink"])
def test_subtraction_gives_way_where_rounding_would_matter(subtractions, trouble):
    module = randomize(ar.NADEModule(130, hidden=20), 0.1)
    if trouble == "a huge weight":
        module.input_weight.data[-1] = 1e6
    elif trouble:
        module.hidden_bias.data[0] = 0
    x = torch.randint(2, (40, 130))
    exact = on_the_torch_path(trained, copy.deepcopy(module).double(), x)
    assert_close(trained(module, x), exact, check_dtype=False, rtol=1e-4, atol=1e-3)
    assert subtractions == [trouble is None]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("transposed", "slowed"), [(False, False), (True, True)])
def test_adam_follows_torch(monkeypatch, compiled, transposed, slowed):
    monkeypatch.setattr("pyro_ar._scan.runtime.is_plain", lambda _: compiled)
    start = torch.randn(7, 7, dtype=torch.float64).triu()
    sizes = torch.rand(7, 1, dtype=torch.float64) if slowed else None
    ours = (start.T.contiguous().T if transposed else start.clone()).requires_grad_()
    theirs = start.clone().requires_grad_()
    adam = Adam(ours, l1=0.1, l2=0.2, sizes=sizes)
    reference = torch.optim.Adam([theirs], lr=0.05)
    average = start.clone()
    for target in torch.randn(20, 7, 7):
        before = theirs.detach().clone()
        (ours - target).triu().square().sum().backward()
        version = ours._version
        adam.step(lr=0.05, averaging=0.3)
        assert ours._version > version
        penalty = 0.1 * theirs.abs().sum() + 0.1 * theirs.square().sum()
        ((theirs - target).triu().square().sum() + penalty).backward()
        reference.step()
        reference.zero_grad()
        if slowed:
            theirs.data.lerp_(before, 1 - sizes)
        average.lerp_(theirs.detach(), 0.3)
    assert_close((ours, adam.average), (theirs, average))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_adam_steps_half_floats_by_tiny_gradients(dtype):
    weight = torch.ones(3, dtype=dtype, requires_grad=True)
    weight.grad = torch.tensor([0, 1e-4, -1e-4], dtype=dtype)
    Adam(weight, l1=0, l2=0, sizes=None).step(lr=0.25, averaging=0.5)
    assert weight.tolist() == [1, 0.75, 1.25]
