"""The fused kernels against the torch path, and in unusual processes."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar import _scan
from pyro_ar._models.base import joint_of
from pyro_ar._variables import Noise

from ..samples import MIXED, build, gradients, hide, randomize


def results(module, x, context=None):
    """Scores, every gradient, and seeded samples."""
    x = x.clone().requires_grad_()
    d = module(context)
    scores = d.log_prob(x)
    torch.manual_seed(0)
    return scores, torch.autograd.grad(scores.sum(), [x, *module.parameters()]), d.sample((len(x),))


def trained(module, x, context=None):
    """Each cell's score, and the weights' gradients. Kernels do more if rows need none."""
    terms = module(context).log_prob_by_variable(x)
    shares = torch.linspace(-1, 2, terms.numel(), dtype=terms.dtype).view_as(terms)
    return terms, gradients((shares * terms).sum(), module)


def on_the_torch_path(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_scan, "_path", lambda *_: _scan.blocked)
        return function(*args)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def run(code, **environment):
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | environment,
        check=True,
        timeout=200,
        cwd=Path(__file__).parents[2],
    )


@given(
    st.integers(1, 70),
    st.integers(1, 140),
    st.permutations(range(8)),
    st.sampled_from(["relu", "sigmoid"]),
    st.booleans(),
)
def test_the_paths_agree_at_every_tile_and_vector_edge(rows, hidden, order, activation, batched):
    torch.manual_seed(0)
    module = ar.NADEModule(
        MIXED * 2, hidden=hidden, order=order, activation=activation, context_features=2
    )
    randomize(module, 0.1).double()
    context = torch.randn(*[rows] * batched, 2)
    x = module(context).expand([rows]).sample()
    assert_close(results(module, x, context), on_the_torch_path(results, module, x, context))


@pytest.mark.parametrize("variables", [[ar.Binary()] * 150, MIXED * 12])
def test_the_paths_agree_across_tiles_and_blocks(variables):
    module = ar.NADEModule(variables, hidden=130, order=torch.randperm(len(variables)))
    x = randomize(module, 0.02).double()().sample((141,))
    assert_close(results(module, x), on_the_torch_path(results, module, x))
    assert_close(trained(module, x), on_the_torch_path(trained, module, x))


def test_the_paths_agree_on_part_of_a_sweep(name):
    d = build(name).double()()
    x = d.sample((30,))
    x[:, d.order[1:]] = hide(x[:, d.order[1:]], 0.5)

    @torch.no_grad()
    def sweep():
        torch.manual_seed(0)
        chain = joint_of(d).chains[0]
        rows, conditionals = chain.sweep(x, 1, 3, chain.schema.uniforms(x[:, 1:3], Noise()))
        return rows, conditionals.log_prob(rows[:, d.order[1:3]])

    rows, terms = sweep()
    assert_close((rows, terms), on_the_torch_path(sweep), equal_nan=True)
    assert_close(terms, d.log_prob_by_variable(rows.nan_to_num(0))[:, d.order[1:3]])


@pytest.mark.parametrize("std", [0.1, 30])
def test_float32_is_accurate_over_a_long_scan(std):
    module = randomize(ar.NADEModule(784, hidden=100, activation="sigmoid", direct=False), 0.1)
    module.input_weight.data.normal_(0, std)
    x = (torch.rand(20, 784) < 0.3).float()
    single = results(module, x)
    double = on_the_torch_path(results, module.double(), x.double())
    for ours, exact in zip([single[0], *single[1]], [double[0], *double[1]], strict=True):
        assert (ours - exact).abs().max() < (1e-5 if std < 1 else 1e-3) * exact.abs().max()


def test_the_fused_path_serves_scores_gradients_and_samples(name, fused_only):
    module = build(name, context_features=2)
    d = module(torch.randn(3, 2))
    assert all(g.isfinite().all() for g in gradients(d.log_prob(d.sample((2,))).sum(), module))


@pytest.mark.parametrize("hidden", [20, 300])  # threads share the rows, and then the hidden units
@pytest.mark.slow
def test_results_do_not_depend_on_the_number_of_threads(threads, hidden):
    module = randomize(ar.NADEModule(MIXED * 10, hidden=hidden), 0.03).double()
    x = module().sample((300,))
    alone = results(module, x)
    threads(2)
    assert_close(results(module, x), alone)
    assert_close(trained(module, x), on_the_torch_path(trained, module, x))
    frozen = module.requires_grad_(False)()
    x.requires_grad_()
    assert_close(torch.autograd.grad(frozen.log_prob(x).sum(), x)[0], alone[1][0])
    assert torch.get_num_threads() == 2


def test_several_python_threads_at_once(threads):
    threads(2)
    module, batches = (
        randomize(ar.NADEModule(100, hidden=130), 0.1),
        torch.randint(2, (12, 64, 100)),
    )

    def work(x):
        return gradients(module().log_prob(x).sum(), module)

    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(work, batches)), [work(x) for x in batches])


@pytest.mark.parametrize("variables", [[ar.Binary()] * 400, [ar.Binary(), ar.Nominal(2)] * 200])
def test_no_path_saves_rows_by_variables_by_hidden_units(path, variables):
    module, x = ar.NADEModule(variables, hidden=100, direct=False), torch.ones(200, 400)
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        module().log_prob(x)
    assert 0 < sum(saved.values()) < 200 * 400 * 100 * 4 / 4


@pytest.mark.slow
def test_importing_changes_no_global_state_and_loads_nothing_heavy():
    run("""
        import sys, pyro, torch
        def state():
            return (torch.get_rng_state().tolist(), torch.get_num_threads(),
                    torch.get_default_dtype(), torch.distributions.Distribution._validate_args,
                    list(pyro.get_param_store().keys()))
        before = state()
        import pyro_ar
        heavy = {"numba", "pandas", "sklearn", "pgmpy", "scipy.special", "scipy.spatial"}
        assert state() == before and not heavy & set(sys.modules)
    """)


@pytest.mark.slow
def test_another_processor_and_width_with_nowhere_to_cache(tmp_path):
    run(
        """
        import torch
        from numba.core.caching import CacheImpl
        CacheImpl._locator_classes = []  # finds no folder, as if none were writable
        from pyro_ar._scan.kernels import arrays
        assert arrays.REGISTER_BYTES == 32
        arrays.REGISTER_BYTES = 64  # the layout of AVX-512, which LLVM cuts to size
        from tests.scan.test_backends import *
        torch.manual_seed(0)
        kinds = [ar.Binary(), ar.Nominal(7), ar.Real(components=3)] * 7
        for variables, activation, compared in [
            (MIXED, "sigmoid", results),  # with samples
            (kinds, "relu", trained),
            ([ar.Binary()] * 120, "relu", trained),
        ]:
            module = randomize(ar.NADEModule(variables, hidden=75, activation=activation), 0.1)
            # Binary rows then sum exactly, and never to 0, where a ReLU's slope hangs on rounding.
            module.input_weight.data.mul_(1024).round_().div_(1024)
            module.hidden_bias.data.mul_(1024).round_().add_(0.5).div_(1024)
            x = module().sample((37,))
            expected = on_the_torch_path(compared, module, x)
            assert_close(compared(module, x), expected, atol=1e-4, rtol=1e-4)
        from pyro_ar._scan.runtime import kernels_work
        assert kernels_work()
        """,
        NUMBA_CPU_NAME="generic",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
    assert not list(tmp_path.iterdir())


def score_in_worker(x):
    torch.manual_seed(0)
    module = ar.NADEModule(30, hidden=500, direct=False)
    return [g.sum().item() for g in gradients(module().log_prob(x).sum(), module)]


@pytest.mark.slow
def test_forked_and_spawned_workers():
    run("""
        import multiprocessing, joblib, torch
        from tests.scan.test_backends import score_in_worker as score, assert_close
        torch.set_num_threads(2)
        x = torch.randint(2, (64, 30))
        expected = score(x)  # starts the threads that a fork leaves behind
        from torch.utils.data import DataLoader
        found = list(DataLoader([x], batch_size=None, collate_fn=score, num_workers=1))
        found += joblib.Parallel(2)([joblib.delayed(score)(x)])
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                found.append(pool.apply_async(score, (x,)).get(100))
        assert_close(found, [expected] * 4, atol=1e-3, rtol=1e-3)
    """)


def test_modules_follow_to(name):
    module = build(name).to("meta")
    assert all(t.is_meta for t in module.state_dict().values())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributions.Distribution, "_validate_args", False)
        assert module().log_prob(module().sample((3,))).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_the_cpu(name):
    module = build(name).double()
    x = module().sample((50,))
    expected = results(module, x)[:2]
    assert_close(results(module.cuda(), x.cuda())[:2], expected, check_device=False)
    assert ar.posterior(module(), hide(x, 0.2).cuda(), particles=1000).sample().is_cuda
    assert torch.tensor(ar.fit(module, x, epochs=2, progress=False).train_nll).isfinite().all()
