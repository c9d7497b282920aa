"""The time of a NUTS gradient through sample_sites, beside the same model in plain Pyro.

The model is a regression on a label and two numbers in each of 300 rows, one of which is read
with an error. Only the prior of those three changes. NUTS sums the label out and moves the rest.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from common import arguments, hide, show
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad
from torch import Tensor

import pyro_ar as ar

ROWS = 300
TRAINING_ROWS = 3000
ROUNDS = 15  # in each of which every model takes its turn
GRADIENTS = 10  # in a turn
NAMES = ["g", "a", "b"]
SHARES = torch.tensor([0.5, 0.3, 0.2])
CENTRES = torch.tensor([-1.0, 1.5, 0.0])
SHIFTS = torch.tensor([0.0, -1.0, 1.5])

Prior = Callable[[], dict[str, Tensor]]


def plain() -> dict[str, Tensor]:
    """The true prior, in Pyro's own distributions."""
    g = pyro.sample("g", dist.Categorical(SHARES))
    a = pyro.sample("a", dist.Normal(CENTRES[g], 1.0))
    b = pyro.sample("b", dist.Normal(0.6 * a + SHIFTS[g], 0.6))
    return {"g": g, "a": a, "b": b}


def drawn(count: int) -> Tensor:
    with pyro.plate("rows", count):
        return torch.stack(list(plain().values()), -1)


def gradient(prior: Prior, x: Tensor) -> Callable[[], Any]:
    """One evaluation of the potential energy and its gradient, as in each leapfrog step."""
    reading = x[:, 1] + 0.5 * torch.randn(ROWS)
    y = 1 + x[:, 1] - x[:, 2] + 0.7 * torch.randn(ROWS)

    def model() -> None:
        c = pyro.sample("c", dist.Normal(0.0, 3.0).expand([5]).to_event(1)).unbind(-1)
        noise = pyro.sample("noise", dist.HalfNormal(3.0))
        with pyro.plate("rows", ROWS):
            g, a, b = prior().values()
            mean = c[0] + c[1] * a + c[2] * b + c[3] * (g == 1) + c[4] * (g == 2)
            pyro.sample("reading", dist.Normal(a, 0.5), obs=reading)
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    start, potential, _, _ = initialize_model(model)
    # Plain Pyro starts a number for each enumerated label, where one is meant.
    start |= {name: start[name].reshape(-1, ROWS)[0] for name in ("a", "b") if name in start}
    return lambda: potential_grad(potential, start)


def milliseconds(work: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """The median over the rounds, with validation off as under Pyro's MCMC."""
    times: dict[str, list[float]] = {name: [] for name in work}
    with pyro.validation_enabled(False):
        for _ in range(ROUNDS):
            for name, function in work.items():
                start = time.perf_counter()
                for _ in range(GRADIENTS):
                    function()
                times[name].append(1000 * (time.perf_counter() - start) / GRADIENTS)
    return {name: float(np.median(own)) for name, own in times.items()}


def fitted_nade(x: Tensor, **options: Any) -> Any:
    module = ar.NADEModule([ar.Nominal(3), ar.Real(), ar.Real()], **options)
    ar.fit(module, x, epochs=2, progress=False)
    return module.requires_grad_(False)


def main() -> None:
    parts = arguments(__doc__, ["latent", "holes"], data=False).parse_args().only
    pyro.set_rng_seed(0)
    torch.set_num_threads(1)
    clean, x = drawn(TRAINING_ROWS), drawn(ROWS)
    df = pd.DataFrame(clean.double().numpy(), columns=NAMES).astype({"g": "category"})
    table = ar.TableDensity(epochs=2, random_state=0).fit(df)  # the time depends only on its size
    nade, small = fitted_nade(clean), fitted_nade(clean, hidden=32)

    priors: dict[str, Prior] = {"Plain Pyro": plain}
    if "latent" in parts:
        priors["A NADE"] = lambda: nade().sample_sites(names=NAMES)
        priors["A NADE with 32 hidden units"] = lambda: small().sample_sites(names=NAMES)
        priors["A table"] = table.sample_sites
    if "holes" in parts:
        obs = {"g": hide(x[:, 0], 0.3), "b": hide(x[:, 2], 0.3)}
        priors["A NADE, two columns 70% known"] = lambda: nade().sample_sites(obs, names=NAMES)
        priors["A table, two columns 70% known"] = lambda: table.sample_sites(obs)
    times = milliseconds({name: gradient(prior, x) for name, prior in priors.items()})
    rows = [
        {"Prior": name, "ms": f"{own:.1f}", "Over plain Pyro": f"{own / times['Plain Pyro']:.1f}"}
        for name, own in times.items()
    ]
    show("A gradient", rows)


if __name__ == "__main__":
    main()
