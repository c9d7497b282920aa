"""The passes are planned once, and a plan never serves a call that it does not fit."""

import itertools

import pytest
import torch
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._scan import passes

from ..samples import build, gradients, randomize
from .test_backends import on_the_torch_path, trained


def test_one_plan_serves_new_weights_and_rows():
    module = build("nominal").double()
    passes.planned.cache_clear()
    for _ in range(3):
        x = randomize(module)().sample((9,))
        assert_close(trained(module, x), on_the_torch_path(trained, module, x))
    assert passes.planned.cache_info().misses == 1


@pytest.mark.parametrize("name", ["nominal", "laplace"])
def test_calls_that_differ_only_in_their_gradients_get_their_own_plans(name):
    module = build(name).double()
    x = module().sample((9,))
    tensors = [x, *module.parameters()]

    def found():
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        return torch.autograd.grad(module().log_prob(x).sum(), wanted)

    for chosen in itertools.combinations(range(len(tensors)), 2):
        for k, tensor in enumerate(tensors):
            tensor.requires_grad_(k in chosen)
        assert_close(found(), on_the_torch_path(found))


def test_two_passes_of_one_plan_keep_their_own_memory():
    module = build("nominal").double()
    first, second = module().sample((2, 9))

    def both():
        return gradients(module().log_prob(first) @ module().log_prob(second), module)

    assert_close(both(), on_the_torch_path(both))


@pytest.mark.parametrize("name", ["input_weight", "hidden_bias", "output_weight", "output_bias"])
def test_a_weight_that_shrinks_after_planning_is_refused(name):
    module = ar.NADEModule(4, hidden=5)
    d = module()
    d.log_prob(torch.ones(4))
    weight = module.get_parameter(name)
    weight.data = weight.data[:2]
    with pytest.raises(ValueError, match="changed its shape"):
        d.log_prob(torch.ones(4))


def test_a_module_that_changes_between_the_passes_is_refused():
    module = ar.NADEModule(4, hidden=5)
    score = module().log_prob(torch.ones(4))
    module.half()
    with pytest.raises(ValueError, match="changed its shape, dtype or device"):
        score.backward()
