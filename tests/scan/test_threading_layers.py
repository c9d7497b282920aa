"""Each of Numba's threading layers, beside Python threads and across forks.

A process picks its layer once, and a misused layer hangs or aborts. So this file is also a script,
which imports torch once and plays each scene in a fork that has started no threads yet.
"""

import ctypes
import importlib.metadata
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numba
import numpy as np
import pyro
import pytest
import torch
from numba.core.compiler_lock import global_compiler_lock

from .scenes import forked

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the layers differ elsewhere")


@numba.njit(parallel=True, cache=True)
def own_loop():
    """A program's own parallel code."""
    total = 0.0
    for i in numba.prange(20_000):
        total += np.sin(i)
    return total


def greedy(task, out):
    """A kernel whose second task runs out of memory."""
    memory = task.scratch(out.dtype, 1 + task.number * 2**55)
    out[task.number] = memory.address


def checker():
    """A function that holds the kernels' scores and gradients, on two threads, to torch's."""
    import pyro_ar as ar  # not at the top, since one scene imports it after a fork

    from ..samples import gradients, randomize

    torch.set_num_threads(1)
    module = randomize(ar.NADEModule(30, hidden=500, activation="sigmoid", direct=False), 0.1)
    x = torch.randint(2, (64, 30))

    def results():
        scores = module().log_prob(x)
        return scores, gradients(scores.sum(), module)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyro_ar._scan.runtime.is_transformed", lambda: True)
        patch.setattr("pyro_ar._scan.runtime.can_recompute", lambda: False)
        expected = results()
    torch.set_num_threads(2)
    return lambda: torch.testing.assert_close(results(), expected, atol=1e-3, rtol=1e-3)


@contextmanager
def meanwhile(function):
    """Call a function over and over on another thread."""
    done = threading.Event()

    def repeat():
        while not done.is_set():
            function()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        future.result()


def threads_and_forks(layer):
    from pyro_ar._scan.kernels.compiler import Kernel

    check = checker()
    check()
    assert numba.threading_layer() == layer
    assert torch.get_num_threads() == 2
    assert multiprocessing.get_start_method(allow_none=True) is None

    own_loop()
    for other in (check, own_loop):
        with meanwhile(other):
            for _ in range(10):
                check()

    assert forked(check) == 0
    with meanwhile(check):
        assert forked(check) == 0
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(forked, check).result() == 0
    fork_during_a_compilation()
    check()

    with pytest.raises(MemoryError):
        Kernel(greedy)(2, torch.zeros(2))
    check()


def fork_during_a_compilation():
    started = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            started.set()
            time.sleep(0.2)

    threading.Thread(target=compile_slowly).start()
    started.wait()
    assert forked(numba.njit(lambda: None)) == 0


def import_after_a_fork(layer):
    own_loop()
    assert numba.threading_layer() == layer and "pyro_ar" not in sys.modules
    worker = multiprocessing.get_context("fork").Process(target=lambda: checker()())
    worker.start()
    worker.join(60)
    worker.kill()
    assert worker.exitcode == 0


SCENES = [
    (threads_and_forks, "omp"),
    (threads_and_forks, "workqueue"),
    (threads_and_forks, "tbb"),
    (import_after_a_fork, "omp"),  # the one layer that ends a forked child for using it
]


def tbb_libraries():
    """pip puts TBB where the loader does not look."""
    packages = importlib.metadata.distributions(name="tbb")
    return [f.locate() for p in packages for f in p.files if f.name == "libtbb.so.12"]


def play(scene, layer):
    numba.config.THREADING_LAYER = layer
    if layer == "tbb":
        ctypes.CDLL(tbb_libraries()[0])
    pyro.set_rng_seed(0)
    scene(layer)


@pytest.mark.slow
def test_every_layer_survives_threads_and_forks():
    subprocess.run(
        [sys.executable, "-m", __name__],
        env=os.environ | {"NUMBA_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    if not tbb_libraries():
        pytest.skip("omp and workqueue passed, but tbb is not installed")


if __name__ == "__main__":
    codes = {
        f"{scene.__name__} on {layer}": forked(play, scene, layer, seconds=300)
        for scene, layer in SCENES
        if layer != "tbb" or tbb_libraries()
    }
    assert not any(codes.values()), f"exit codes: {codes}"
