"""What the library does on a device other than the CPU, as far as a CPU can show it."""

import numpy as np
import torch
from scipy import stats

from pyro_ar._tensors import _uploaded
from pyro_ar._variables.noise import _split_mix, _states

CPU = torch.device("cpu")


def test_noise_for_devices_is_split_mix():
    def output(state):
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    states = [((7 << 32) + k) * 0x9E3779B97F4A7C15 % 2**64 for k in range(1, 7)]
    expected = [(output(state) >> 11) / 2**53 for state in states]
    assert _split_mix(_states(7, (2, 3), CPU), torch.float64).flatten().tolist() == expected
    first, second = (_split_mix(_states(seed, [20_000], CPU), torch.float32) for seed in (1, 2))
    assert stats.kstest(first, "uniform").pvalue > 0.01 and first.max() < 1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03


def test_a_constant_is_uploaded_once_and_serves_gradients_after_inference_mode():
    index = np.array([2, 0])
    with torch.inference_mode():
        first = _uploaded(index.tobytes(), index.shape, index.dtype, None, CPU)
    assert _uploaded(index.tobytes(), index.shape, index.dtype, None, CPU) is first
    x = torch.ones(3, requires_grad=True)
    x.gather(0, first).sum().backward()
    assert x.grad.tolist() == [1, 0, 1]
