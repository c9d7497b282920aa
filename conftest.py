"""What every test and docstring example starts from."""

import gc

import hypothesis
import pyro
import pytest
import torch

import pyro_ar as ar

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")
torch.set_num_threads(1)  # the tests run in parallel; those of the scan ask for more
gc.set_threshold(100_000)  # torch and Pyro hold so many objects that each collection is slow


@pytest.fixture(autouse=True)
def _fresh_state(doctest_namespace, request):
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    if isinstance(request.node, pytest.DoctestItem):
        if "pgmpy" in request.node.name:
            pytest.importorskip("pgmpy")
        tmp_path = request.getfixturevalue("tmp_path")
        doctest_namespace.update(ar=ar, pyro=pyro, torch=torch, tmp_path=tmp_path)
