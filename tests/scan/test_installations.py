"""Installations on which Numba or a private name fails, and the workers of a fork server.

This file is also a script, which plays each scene in a fork that has not imported Numba.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pyro
import pytest
import torch
from torch.testing import assert_close

from .scenes import forked

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="the scenes need fork"),
]


def works_in_torch(cause):
    """Scores, samples and a fit are right, with one warning that gives the cause."""
    import pyro_ar as ar

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        module = ar.NADEModule(3, hidden=2)
        x = torch.tensor([[1.0, 0, 1]]).repeat(20, 1)
        ar.fit(module, x, epochs=5, progress=False)
        d = module()
        assert_close(d.log_prob(d.enumerate_support()).exp().sum(), torch.tensor(1.0))
        assert torch.equal(d.sample((99,)).median(0).values, x[0])
        with pytest.raises(ValueError, match="holds 2"):
            d.log_prob(2 * x)
    messages = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert len(messages) == 1 and cause in messages[0], messages


def numba_is_absent():
    sys.modules["numba"] = None
    works_in_torch("numba")


def numpy_is_too_new_for_numba():
    np.__version__ = "2.99.0"
    works_in_torch("NumPy")


def a_name_of_numba_has_moved():
    import numba.extending

    del numba.core.registry.cpu_target
    works_in_torch("cpu_target")


def numba_imports_but_cannot_compile():
    from numba.core.ccallback import CFunc

    del CFunc.compile
    works_in_torch("compile")


def a_name_of_torch_for_tensors_has_moved():
    del torch._C._has_storage
    works_in_torch("_has_storage")


def a_name_of_torch_for_transforms_has_moved():
    del torch.autograd.forward_ad._current_level
    works_in_torch("_current_level")


def runs_on_two_python_threads():
    import pyro_ar as ar

    d = ar.NADEModule(30, hidden=500, direct=False)()
    x = torch.randint(2, (256, 30))
    with torch.no_grad():
        found = d.log_prob(x)
        assert torch.get_num_threads() == 2
        assert "pyro_ar-1" in [thread.name for thread in threading.enumerate()]
        torch.set_num_threads(1)
        assert_close(found, d.log_prob(x))


def the_jit_is_disabled():
    os.environ["NUMBA_DISABLE_JIT"] = "1"
    runs_on_two_python_threads()


def the_threading_layer_is_not_installed():
    os.environ["NUMBA_THREADING_LAYER"] = "tbb"
    sys.modules["numba.np.ufunc.tbbpool"] = None
    runs_on_two_python_threads()


def a_fork_server_has_imported_the_library():
    """From Python 3.14 this is the default, since the server imports the program's main module."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pyro_ar"])
    worker = context.Process(target=runs_on_two_python_threads)
    worker.start()
    worker.join(200)
    worker.kill()
    assert worker.exitcode == 0


SCENES = [
    numba_is_absent,
    numpy_is_too_new_for_numba,
    a_name_of_numba_has_moved,
    numba_imports_but_cannot_compile,
    a_name_of_torch_for_tensors_has_moved,
    a_name_of_torch_for_transforms_has_moved,
    the_jit_is_disabled,
    the_threading_layer_is_not_installed,
    a_fork_server_has_imported_the_library,
]


def test_the_library_keeps_running():
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "2")
    subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | threads | {"OMP_WAIT_POLICY": "passive"},
        cwd=Path(__file__).parents[2],
        check=True,
    )


if __name__ == "__main__":
    import torch._dynamo  # once, since the torch backend's checkpoints would in every scene

    pyro.set_rng_seed(0)
    codes = {scene.__name__: forked(scene, seconds=300) for scene in SCENES}
    assert not any(codes.values()), f"exit codes: {codes}"
