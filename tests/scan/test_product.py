"""The product with gathered inputs, against a loop over its definition."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_ar._scan.product import gathered_product


def by_definition(weight, x, sources, bias):
    out = bias[..., None].repeat(1, 1, 1, x.shape[-1])
    for (block, k), source in np.ndenumerate(sources):
        if source < x.shape[1]:
            out[:, block] += weight[:, block, k, :, None] * x[:, source, None]
    return out


def operands(members, blocks, slots, outputs, rows, own_inputs, dtype):
    weight = torch.randn(members, blocks, slots, outputs, dtype=dtype, requires_grad=True)
    x = torch.randn(members if own_inputs else 1, 7, rows, dtype=dtype, requires_grad=True)
    sources = torch.randint(10, (blocks, slots)).numpy()
    sources[0, 0] = 0
    return weight, x, sources, torch.randn_like(weight[:, :, 0]).requires_grad_()


@settings(max_examples=25, deadline=None)
@given(
    st.tuples(*(st.integers(1, most) for most in (3, 3, 19, 19, 70))),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_values_and_gradients(sizes, own_inputs, dtype, in_torch):
    weight, x, sources, bias = operands(*sizes, own_inputs, dtype)
    found = gathered_product(weight, x[None] if in_torch else x, sources, bias)
    assert ("Compiled" not in found.grad_fn.name()) == in_torch
    expected = by_definition(weight, x, sources, bias)
    slope = torch.randn_like(expected)
    results = [
        (out, *torch.autograd.grad(out, (weight, x, bias), slope))
        for out in (found.view_as(expected), expected)
    ]
    assert_close(*results, atol=1e-4, rtol=1e-5)


def test_tasks_share_the_work(monkeypatch):
    weight, x, sources, _ = operands(2, 3, 9, 9, 70, True, torch.float32)

    def results():
        out = gathered_product(weight, x, sources)
        return out, torch.autograd.grad(out.square().sum(), (weight, x))

    alone = results()
    monkeypatch.setattr("pyro_ar._scan.kernels.threads.tasks_for", lambda *_: 5)
    monkeypatch.setattr("pyro_ar._scan.kernels.threads._numba_threads_are_safe", lambda: False)
    assert_close(results(), alone, atol=0, rtol=0)


def test_second_derivatives():
    weight, x, sources, _ = operands(2, 2, 3, 2, 3, False, torch.float64)
    assert torch.autograd.gradgradcheck(lambda *pair: gathered_product(*pair, sources), (weight, x))
