"""Speed and memory through the public API, beside plain torch and a MADE.

Contenders take turns within one run, on the same threads, after their results are seen to agree.
Run it on an otherwise idle machine.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pyro
import torch
from common import arguments, peak_megabytes, show
from plain import Made, Plain
from torch import Tensor

import pyro_ar as ar

Work = Callable[[], Any]


def race(rounds: int = 7, **contenders: Work) -> dict[str, float]:
    """Each contender's median seconds. In its turn it warms up, then repeats for 0.1 s."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            if times[name] and times[name][0] > 0.5 and len(times[name]) >= 3:
                continue
            turn = []
            while sum(turn[1:]) < 0.1 and not (turn and turn[0] > 0.5 and times[name]):
                start = time.perf_counter()
                work()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn[1:] or turn))
    return {name: statistics.median(own) for name, own in times.items()}


def training(module: torch.nn.Module, log_prob: Callable[[Tensor], Tensor], x: Tensor) -> Work:
    parameters = list(module.parameters())
    return lambda: torch.autograd.grad(log_prob(x).sum(), parameters, allow_unused=True)


def own(module: Any, x: Tensor) -> Work:
    return training(module, lambda x: module().log_prob(x), x)


def nade(variable: Any, D: int, H: int, ones: float = 0.13, activation: str = "sigmoid") -> Any:
    """A module without direct terms, whose samples have about this share of ones."""
    module = ar.NADEModule([variable] * D, hidden=H, activation=activation, direct=False)
    module.output_weight.data.normal_(0, 0.2 / H**0.5)
    if isinstance(variable, ar.Binary):
        module.output_bias.data.fill_(torch.tensor(ones).logit())
    return module


def arithmetic_peak() -> float:
    """Float32 multiply-adds a second on all threads, from a loop held in registers."""
    from pyro_ar._scan.kernels.simd import BYTES, load, total

    @numba.njit(parallel=True)
    def spin(threads: int, steps: int, ones: np.ndarray) -> None:
        for thread in numba.prange(threads):
            x = load(ones, 0, 0) * 0.5
            a, b, c = x + 1, x + 2, x + 3
            for _ in range(steps):
                a, b, c = a * x + x, b * x + x, c * x + x
            ones[1, thread] = total(a + b + c)

    threads, ones = torch.get_num_threads(), np.ones((2, 1024), np.float32)
    return (
        threads * 10**6 * 3 * (BYTES // 4) / race(peak=lambda: spin(threads, 10**6, ones))["peak"]
    )


def ratios() -> None:
    rows, peak = [], arithmetic_peak()

    def report(work: str, multiply_adds: int, **contenders: Work) -> None:
        times = race(**contenders)
        ours = times.pop("ours")
        rows.append(
            {
                "Work": work,
                "ms": f"{1e3 * ours:.2f}",
                "Of peak": f"{multiply_adds / ours / peak:.0%}",
            }
        )
        rows[-1] |= {
            name: f"{seconds / ours:.{2 if seconds < 3 * ours else 1}f}×"
            for name, seconds in times.items()
        }

    cases = [
        ("Binary, 13% ones", nade(ar.Binary(), 784, 500), 128, 784),
        ("Binary, 50% ones", nade(ar.Binary(), 784, 500, 0.5), 128, 784),
        ("Nominal", nade(ar.Nominal(16), 64, 256), 128, 0),
        ("RNADE", nade(ar.Real(components=10), 63, 512, activation="relu"), 256, 512),
        ("Small", nade(ar.Binary(), 16, 64, 0.5), 128, 0),
    ]

    def compare(name: str, module: Any, N: int, made_hidden: int) -> None:
        x, plain = module().sample((N,)), Plain(module)
        variable, D, work = module.variables[0], x.shape[1], N * module.output_weight.numel()
        steps = {
            "ours": own(module, x),
            "loop": training(module, plain.loop, x),
            "cumsum": training(module, plain.cumsum, x),
        }
        for peer in ("loop", "cumsum"):
            torch.testing.assert_close(
                getattr(plain, peer)(x), module().log_prob(x), rtol=1e-5, atol=1e-4
            )
            torch.testing.assert_close(steps[peer](), steps["ours"](), rtol=1e-3, atol=1e-3)
        if made_hidden:
            made = Made(variable, D, made_hidden, len(module.output_bias) // D)
            default = ar.RNADEModule(D) if name == "RNADE" else ar.NADEModule(D)
            steps |= {"MADE": training(made, made.log_prob, x), "default module": own(default, x)}
        report(f"{name}: log_prob + backward", 3 * work, **steps)
        if name not in ("Binary, 13% ones", "RNADE"):
            return
        default.initialize(x)
        with torch.no_grad():
            scoring = {
                "ours": lambda: module().log_prob(x),
                "loop": lambda: plain.loop(x),
                "cumsum": lambda: plain.cumsum(x),
            }
            report(
                f"{name}: log_prob",
                work,
                **scoring,
                MADE=lambda: made.log_prob(x),
                **{"default module": lambda: default().log_prob(x)},
            )
            scores = [module().log_prob(draws) for draws in (plain.sample(N), x)]
            assert (scores[0].mean() - scores[1].mean()).abs() < 5 * scores[1].std() * (
                2 / N
            ) ** 0.5
            sampling = {
                "ours": lambda: module().sample((N,)),
                "loop": lambda: plain.sample(N),
                "MADE": lambda: made.sample(N),
            }
            report(
                f"{name}: sample",
                work,
                **sampling,
                **{"default module": lambda: default().sample((N,))},
            )

    for case in cases:
        compare(*case)
    show(
        f"Each peer's time over ours, on {torch.get_num_threads()} threads; peak {peak / 1e9:.0f} "
        "G multiply-adds/s",
        rows,
    )


def svi() -> None:
    module, logits = nade(ar.Binary(), 16, 64, 0.5), torch.zeros(16)
    x = module().sample((128,))

    def step(likelihood: Work) -> Work:
        def model() -> None:
            d = likelihood()
            with pyro.plate("rows", len(x)):
                pyro.sample("x", d, obs=x)

        return pyro.infer.SVI(
            model, lambda: None, pyro.optim.Adam({}), pyro.infer.Trace_ELBO()
        ).step

    def independent(*names: str) -> Any:
        parts = [pyro.param(name, logits.clone) for name in names]
        return pyro.distributions.Bernoulli(logits=sum(parts[1:], parts[0])).to_event(1)

    times = race(
        ours=step(lambda: ar.register("nade", module)()),
        one=step(lambda: independent("logits")),
        four=step(lambda: independent(*"abcd")),
    )
    print(
        f"\nA small SVI step takes {times['ours'] / times['one']:.2f}× one with independent "
        f"Bernoullis, and {times['ours'] / times['four']:.2f}× if they too have four tensors"
    )


def scaling() -> None:
    def step(N: int = 256, D: int = 200, H: int = 200) -> Work:
        module = nade(ar.Binary(), D, H)
        return own(module, module().sample((N,)))

    times = race(base=step(), rows=step(N=2560), D=step(D=2000), H=step(H=2000))
    base = times.pop("base")
    show(
        "Ten times the size, from 256 rows, D=200, H=200",
        [{k: f"{t / base:.1f}×" for k, t in times.items()}],
    )
    small, large = ar.FVSBNModule(784)(), ar.FVSBNModule(2 * 784)()
    times = race(small=lambda: small.sample((128,)), large=lambda: large.sample((128,)))
    print(
        f"\nFVSBN sampling, from D=784 to twice that: {times['large'] / times['small']:.1f}× (D² "
        "is 4×, D³ is 8×)"
    )


def memory() -> None:
    setup = """
m = ar.NADEModule(784, hidden=500, activation="sigmoid", direct={direct})
x = torch.zeros({rows}, 784).bernoulli_(0.13)
m().log_prob(x[:128]).sum().backward()
from plain import Plain
"""
    work = "m().log_prob(x).sum().backward()"
    cases = [
        ("Ours", 4096, False, work),
        ("Ours, with direct terms", 4096, True, work),
        ("The torch loop", 128, False, "Plain(m).loop(x).sum().backward()"),
        ("cumsum", 128, False, "Plain(m).cumsum(x).sum().backward()"),
    ]
    rows = [
        {"Form": k, "Rows": n, "MB": f"{peak_megabytes(setup.format(rows=n, direct=d), code):.0f}"}
        for k, n, d, code in cases
    ]
    show("Peak memory of log_prob + backward above the inputs, D=784, H=500", rows)


def first_call() -> None:
    code = """
import time, torch, pyro_ar as ar
m, x = ar.NADEModule(784, hidden=500), torch.zeros(128, 784)
for work in (lambda: m().log_prob(x).sum().backward(), lambda: m().sample((128,))):
    start = time.perf_counter()
    work()
    print(f"{time.perf_counter() - start:.2f}")
"""
    with tempfile.TemporaryDirectory() as cache:
        rows = []
        for state in ("cold", "warm"):
            seconds = subprocess.check_output(
                [sys.executable, "-c", code], env=os.environ | {"NUMBA_CACHE_DIR": cache}, text=True
            ).split()
            rows.append(
                {"Cache": state, "log_prob + backward": seconds[0], "then sample": seconds[1]}
            )
    show("Seconds for the first call in a new process", rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ratios, svi, scaling, memory, first_call)}
    for part in arguments(__doc__, list(parts), data=False).parse_args().only:
        torch.manual_seed(0)
        parts[part]()
