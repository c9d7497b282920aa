"""Speed and memory through the public API, beside plain torch and a MADE.

Contenders take turns within one run, on the same threads, after their results are seen to agree.
Run it on an otherwise idle machine.
"""

import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import pyro
import torch
from common import Data, arguments, peak_megabytes, show, timed
from plain import Made, Plain
from torch import Tensor

import pyro_ar as ar
from pyro_ar._scan.kernels.arrays import REGISTER_BYTES
from pyro_ar._scan.kernels.compiler import Kernel
from pyro_ar._scan.kernels.language import Mutable, loop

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


@cache
def arithmetic_peak() -> float:
    """The most float32 multiply-adds a second on all threads, from a loop held in registers."""
    steps = 10**6

    @Kernel
    def spin(task: Any, numbers: Any) -> None:
        x = numbers.load(0)
        sums = [Mutable(x + k) for k in range(12)]
        for _ in loop(steps):
            for total in sums:
                total.set(total * x + x)
        numbers[task.number + 1] = sum(sums)

    threads = torch.get_num_threads()
    numbers = torch.full((threads + 1, 64), 0.5)
    seconds = min(timed(spin, threads, numbers)[1] for _ in range(200))
    return threads * steps * 12 * (REGISTER_BYTES // 4) / seconds


def row(name: str, multiply_adds: int, **contenders: Work) -> dict[str, str]:
    """Our time, our share of the peak, and each peer's time over ours."""
    times = race(**contenders)
    ours = times.pop("ours")
    share = multiply_adds / ours / arithmetic_peak()
    ratios = {peer: f"{t / ours:,.{2 if t < 4 * ours else 0}f}×" for peer, t in times.items()}
    return {"Model": name, "ms": f"{1e3 * ours:.2f}", "Of peak": f"{share:.0%}", **ratios}


class Case(NamedTuple):
    name: str
    module: Any
    rows: int
    made_hidden: int = 0

    @property
    def work(self) -> int:
        """The multiply-adds of the output layer, for one pass."""
        return self.rows * self.module.output_weight.numel()

    def made(self) -> Made:
        variable = self.module.variables[0]
        return Made(variable, len(self.module.variables), self.made_hidden, variable.outputs)


def cases() -> list[Case]:
    binary = ar.Binary()
    return [
        Case("Binary, ReLU, 13% ones", nade(binary, 784, 500, 0.13, "relu"), 128, 784),
        Case("Binary, ReLU, 50% ones", nade(binary, 784, 500, 0.5, "relu"), 128, 784),
        Case("RNADE", nade(ar.Real(components=10), 63, 512, activation="relu"), 256, 512),
        Case("Binary, sigmoid, 13% ones", nade(binary, 784, 500), 128, 784),
        Case("Binary, sigmoid, 50% ones", nade(binary, 784, 500, 0.5), 128, 784),
        Case("Nominal", nade(ar.Nominal(16), 64, 256), 128),
        Case("Small", nade(binary, 16, 64, 0.5), 128),
    ]


def gradients() -> None:
    rows = []
    for case in cases():
        module = case.module
        x = module().sample((case.rows,))
        steps = {"ours": own(module, x), "loop": training(module, Plain(module).loop, x)}
        # In float64, since in float32 a few of the ReLUs fall on either side of their kink.
        exact = copy.deepcopy(module).double()
        expected = training(exact, Plain(exact).loop, x.double())()
        torch.testing.assert_close(own(exact, x)(), expected)
        if case.made_hidden:
            made = case.made()
            steps["MADE"] = training(made, made.log_prob, x)
        rows.append(row(case.name, 3 * case.work, **steps))
    peak = f"{arithmetic_peak() / 1e9:.0f} G multiply-adds a second"
    show(f"log_prob and backward, on {torch.get_num_threads()} threads with a peak of {peak}", rows)


@torch.no_grad()
def scoring_and_sampling() -> None:
    scoring = []
    sampling = []
    for case in cases()[:3]:
        module, made, plain, count = case.module, case.made(), Plain(case.module), case.rows
        x = module().sample((count,))
        torch.testing.assert_close(plain.loop(x), module().log_prob(x), rtol=1e-5, atol=1e-4)
        scores = [module().log_prob(draws) for draws in (plain.sample(count), x)]
        assert (scores[0].mean() - scores[1].mean()).abs() < 5 * scores[1].std() * (
            2 / count
        ) ** 0.5
        scorers = {"ours": module().log_prob, "loop": plain.loop, "MADE": made.log_prob}
        scoring.append(row(case.name, case.work, **{k: partial(f, x) for k, f in scorers.items()}))
        samplers = {
            "ours": partial(module().sample, (count,)),
            "loop": partial(plain.sample, count),
            "MADE": partial(made.sample, count),
        }
        sampling.append(row(case.name, case.work, **samplers))
    show("log_prob", scoring)
    show("sample", sampling)


def fit_mnist(train: Tensor, valid: Tensor, epochs: int) -> float:
    """The held-out loss after a whole ``fit``, with defaults but for the sizes."""
    module = ar.NADEModule(784, hidden=500)
    result = ar.fit(module, train, validation=valid, epochs=epochs, batch_size=128, progress=False)
    return min(result.validation_nll)


def made_epochs(train: Tensor, valid: Tensor, lr: float, skip: bool = False) -> Iterator[float]:
    """The held-out loss of a MADE after each epoch of fused Adam."""
    made = Made(ar.Binary(), 784, 784, 1, skip)
    optimizer = torch.optim.Adam(made.parameters(), lr=lr, fused=True)
    while True:
        for rows in torch.randperm(len(train)).split(128):
            optimizer.zero_grad()
            (-made.log_prob(train[rows]).mean()).backward()
            optimizer.step()
        with torch.no_grad():
            loss = -float(made.log_prob(valid).mean())
        yield loss


def epoch(data: Data) -> None:
    train, valid, _ = data.mnist()
    epochs = made_epochs(train, valid, 1e-3)
    times = race(
        one=partial(fit_mnist, train, valid, 1),
        three=partial(fit_mnist, train, valid, 3),
        made=partial(next, epochs),
    )
    ours = (times["three"] - times["one"]) / 2
    figures = {
        "An epoch": f"{ours:.2f}",
        "The MADE's": f"{times['made']:.2f}",
        "Ratio": f"{times['made'] / ours:.2f}×",
        "Checks and start, once": f"{times['one'] - ours:.2f}",
    }
    show("Seconds to fit MNIST, with the validation rows scored after each epoch", [figures])


def whole_fit(data: Data) -> None:
    x = data.mnist()[0][:25_600]

    def ours(direct: bool) -> None:
        module = ar.NADEModule(784, hidden=500, direct=direct)
        ar.fit(module, x, epochs=1, batch_size=128, progress=False)

    times = race(
        direct=partial(ours, True),
        indirect=partial(ours, False),
        skip=partial(next, made_epochs(x, x[:1], 1e-3, skip=True)),
        plain=partial(next, made_epochs(x, x[:1], 1e-3)),
    )
    rows = [
        {
            "NADE": nade,
            "MADE": made,
            "Ours": f"{times[nade]:.2f}",
            "Theirs": f"{times[made]:.2f}",
            "Ratio": f"{times[made] / times[nade]:.2f}×",
        }
        for nade, made in [("direct", "skip"), ("direct", "plain"), ("indirect", "plain")]
    ]
    show("Seconds for a whole one-epoch fit of 25,600 digits, and for a MADE's bare epoch", rows)


def guides() -> None:
    y = torch.randn(200)

    def model() -> None:
        with pyro.plate("rows", len(y)):
            z = pyro.sample("z", pyro.distributions.Normal(0.0, 1.0))
            pyro.sample("y", pyro.distributions.Normal(z, 1.0), obs=y)

    def step(guide: Any, kind: Any) -> Work:
        elbo = kind(num_particles=32, vectorize_particles=True, max_plate_nesting=1)
        return pyro.infer.SVI(model, guide, pyro.optim.Adam({}), elbo).step

    times = race(
        AutoNADE=step(ar.AutoNADE(model), ar.LeaveOneOutELBO),
        AutoNormal=step(pyro.infer.autoguide.AutoNormal(model), pyro.infer.Trace_ELBO),
    )
    show("A step at 200 latents, in ms", [{k: f"{1e3 * t:.1f}" for k, t in times.items()}])
    code = """
import time, torch, pyro, pyro.distributions as dist, pyro_ar as ar
def model():
    on, level = pyro.sample("on", dist.Bernoulli(0.5)), pyro.sample("level", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(on * level, 1.0), obs=torch.tensor(1.0))
start = time.perf_counter()
ar.AutoNADE(model)()
print(time.perf_counter() - start)
"""
    seconds = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    print(f"\nAutoNADE's first call in a new process takes {statistics.median(seconds):.1f} s")


def overtaking(data: Data) -> None:
    """The MADE runs at each of two rates until five epochs bring nothing, and its best counts."""
    train, valid, _ = data.mnist()
    curves = []
    for lr in (1e-3, 3e-3):
        start = time.perf_counter()
        curve: list[tuple[float, float, int, float]] = []
        for count, loss in enumerate(made_epochs(train, valid, lr), 1):
            curve.append((loss, time.perf_counter() - start, count, lr))
            if count >= min(curve)[2] + 5:
                break
        curves += curve
    best, seconds, count, lr = min(curves)
    rows = [{"Model": f"MADE, lr={lr}", "Epochs": count, "NLL": best, "Seconds": seconds}]
    fit_mnist(train[:256], valid[:256], 1)  # loads the kernels
    for epochs in range(1, 30):
        loss, seconds = timed(fit_mnist, train, valid, epochs)
        if loss <= best:
            break
    rows.append({"Model": "NADE", "Epochs": epochs, "NLL": loss, "Seconds": seconds})
    rounded = [{k: f"{v:.1f}" if isinstance(v, float) else v for k, v in r.items()} for r in rows]
    show("Reaching the best held-out loss of a MADE on MNIST", rounded)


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
        f"\nA small SVI step takes {1e3 * times['ours']:.2f} ms, or "
        f"{times['ours'] / times['one']:.2f}× one with independent "
        f"Bernoullis, and {times['ours'] / times['four']:.2f}× if they too have four tensors"
    )


def svi_on_digits() -> None:
    x = torch.zeros(128, 784).bernoulli_(0.13)
    module = ar.NADEModule(784, hidden=500)
    made = Made(ar.Binary(), 784, 784, 1)

    def ours() -> None:
        with pyro.plate("rows", len(x)):
            pyro.sample("x", ar.register("digits", module)(), obs=x)

    def theirs() -> None:
        logits = pyro.module("made", made)(x).squeeze(-1)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", pyro.distributions.Bernoulli(logits=logits).to_event(1), obs=x)

    def step(model: Work) -> Work:
        adam = pyro.optim.Adam({"fused": True, "lr": 1e-4})
        return pyro.infer.SVI(model, lambda: None, adam, pyro.infer.Trace_ELBO()).step

    times = race(ours=step(ours), made=step(theirs))
    show("An SVI step at MNIST's size, in ms", [{k: f"{1e3 * t:.1f}" for k, t in times.items()}])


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
import torch, pyro_ar as ar
module = ar.NADEModule(784, hidden=500)
ar.fit(module, torch.zeros(512, 784).bernoulli_(0.13), epochs=1, batch_size=128, progress=False)
module().sample((128,))
"""
    times: dict[str, list[float]] = {"cold": [], "warm": [], "imports": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            for name, program in (("cold", code), ("warm", code), ("imports", "import pyro_ar")):
                command = [sys.executable, "-c", program]
                environment = os.environ | {"NUMBA_CACHE_DIR": folder}
                times[name].append(timed(subprocess.check_call, command, env=environment)[1])
    medians = {name: statistics.median(own) for name, own in times.items()}
    figures = {name: f"{seconds:.1f}" for name, seconds in medians.items()}
    figures["cold over warm"] = f"{medians['cold'] / medians['warm']:.2f}×"
    show("Seconds for a new process to fit and sample, by the state of the kernel cache", [figures])


def processes() -> None:
    code = """
import os, time, torch, pyro_ar as ar
torch.manual_seed(0)
x, module = torch.zeros(10240, 784).bernoulli_(0.13), ar.NADEModule(784, hidden=500)
for size in (128, 128, 1024):  # the first run loads the kernels
    start = time.perf_counter()
    ar.fit(module, x, validation=None, epochs=2, batch_size=size, progress=False)
    if os.environ["RANK"] == "0":
        print(f"{time.perf_counter() - start:.2f}")
torch.distributed.destroy_process_group()
"""
    rows = []
    for count, threads in ((1, 1), (1, 2), (2, 1)):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
        command = [sys.executable, *launcher, "--no-python", sys.executable, "-c", code]
        environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
        _, small, large = subprocess.check_output(command, env=environment, text=True).split()
        rows.append({"Processes": count, "Threads each": threads, "128": small, "1,024": large})
    show("Seconds under torchrun for two epochs of 10,240 rows, by batch size", rows)


if __name__ == "__main__":
    alone = (
        gradients,
        scoring_and_sampling,
        svi,
        guides,
        svi_on_digits,
        scaling,
        memory,
        first_call,
        processes,
    )
    parts = {part.__name__: part for part in (*alone, epoch, whole_fit, overtaking)}
    parser = arguments(__doc__, list(parts), data=False)
    parser.add_argument("--data", type=Data, metavar="DIR", help="where the data sets are kept")
    args = parser.parse_args()
    for name in args.only:
        torch.manual_seed(0)
        if parts[name] in alone:
            parts[name]()
        elif args.data:
            parts[name](args.data)
        else:
            print(f"\n{name} needs --data")
