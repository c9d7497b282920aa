"""Limits on size, work in chunks, private randomness, and low precision."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models import joint
from pyro_ar._models.nade_chain import NADEChain
from pyro_ar._models.parameters import drawing_from
from pyro_ar._training.fit import train
from pyro_ar._variables import Noise

from .samples import build, gradients, hide


@pytest.mark.parametrize(
    "message, call",
    [
        ("columns must be at most .* found 1,000,000,000", lambda: ar.NADEModule(10**9)),
        ("columns must be at most", lambda: ar.RNADEModule(10**9)),
        ("categories must be at most .* found 1,000,000,000", lambda: ar.Nominal(10**9)),
        ("components must be at most", lambda: ar.Real(components=10**9)),
        ("hidden must be at most", lambda: ar.NADEModule(3, hidden=10**10)),
        ("1,000,000 x 1,000,000 numbers", lambda: ar.FVSBNModule(10**6)),
        ("1,000 x 100,000,000 numbers", lambda: ar.NADEModule(1000, hidden=10**8)),
        ("particles must be at most", lambda: ar.NanMasked(build("rnade")(), particles=10**12)),
        (
            "particles would hold 100,000,000 x 100 numbers",
            lambda: ar.posterior(ar.FVSBNModule(100)(), torch.full((100,), nan), particles=10**8),
        ),
    ],
)
def test_sizes_past_the_limits_are_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_scores_gradients_and_samples_go_in_chunks(monkeypatch):
    module, context = build("mixed", context_features=2), torch.randn(7, 1, 2)
    x = module(context).sample((3,))[:, :1, :, None].expand(3, 1, 5, 1, 4)[:, :, :, 0]

    def results():
        d = module(context)
        return d.log_prob_by_variable(x), gradients(d.log_prob(x).sum(), module)

    whole, sizes, conditionals = results(), [], NADEChain.conditionals

    def watched(chain, rows):
        sizes.append(torch.broadcast_shapes(chain.batch_shape(), rows.shape[:-1]).numel())
        return conditionals(chain, rows)

    monkeypatch.setattr(NADEChain, "conditionals", watched)
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 1)
    monkeypatch.setattr(joint, "MIN_CHUNK", 4)
    assert_close(results(), whole)
    assert max(sizes) <= 4 and sum(sizes) == 2 * 3 * 7 * 5
    drawn = module(context).sample((9,))
    assert drawn.shape == (9, 7, 1, 4) and len(drawn[..., 0].unique()) == 63


def test_a_private_generator_repeats_under_threads_and_leaves_the_global_stream_alone():
    x, barrier = hide(torch.randn(40, 2), 0.2), threading.Barrier(3)

    def fitted(wait):
        noise = Noise(0)
        wait()
        with drawing_from(noise):
            module = ar.RNADEModule(2, hidden=3, components=2)
        train(module, x, noise, epochs=2)
        return module.state_dict()

    state = torch.get_rng_state()
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(fitted, [barrier.wait] * 3)), [fitted(lambda: None)] * 3)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variable, bias", [(ar.Binary(), [-9.2]), (ar.Nominal(2), [9.2, 0])])
def test_low_precision_draws_rare_events_at_their_rate(dtype, variable, bias):
    module = ar.NADEModule([variable], hidden=1).requires_grad_(False)
    module.output_weight.zero_()
    module.output_bias.copy_(torch.tensor(bias))
    assert 65 < module.to(dtype)().sample((10**6,)).double().sum() < 140
