"""Two gradient estimators on the VAE of ``examples/vae_binary_latents.py``."""

import math
import time
from collections.abc import Sequence

import pyro
import pyro.distributions as dist
import torch
from common import show
from pyro.infer import ELBO, TraceGraph_ELBO
from sklearn.datasets import load_digits
from torch import Tensor, nn

import pyro_ar as ar

LATENTS, BATCH, PARTICLES = 16, 100, 8
SECONDS = 10  # of training, for each estimator and seed
VECTORIZED = {"vectorize_particles": True, "max_plate_nesting": 1}


class VAE(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decoder = nn.Linear(LATENTS, 64)
        self.prior = ar.NADEModule(LATENTS, hidden=32)
        self.encoder = ar.NADEModule(LATENTS, hidden=64, context_features=64)

    def model(self, x: Tensor) -> None:
        ar.register("vae", self)
        with pyro.plate("rows", len(x), dim=-1):
            z = pyro.sample("z", self.prior())
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x)

    def guide(self, x: Tensor) -> None:
        baseline = {"use_decaying_avg_baseline": True}  # which LeaveOneOutELBO ignores
        with pyro.plate("rows", len(x), dim=-1):
            pyro.sample("z", self.encoder(x), infer={"baseline": baseline})


def digits() -> tuple[Tensor, ...]:
    """The example's 1,400 training and 397 held-out digits."""
    images = (torch.tensor(load_digits().data) >= 8).float()
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order].split(1400)


def batch(x: Tensor) -> Tensor:
    return x[torch.randperm(len(x))[:BATCH]]


def fresh(seed: int) -> VAE:
    pyro.clear_param_store()
    pyro.set_rng_seed(seed)
    return VAE()


def leave_one_out() -> ELBO:
    return ar.LeaveOneOutELBO(num_particles=PARTICLES, **VECTORIZED)


def trace_graph(particles: int = PARTICLES) -> ELBO:
    return TraceGraph_ELBO(num_particles=particles, **VECTORIZED)


def guide_gradient(vae: VAE, elbo: ELBO, x: Tensor) -> Tensor:
    vae.zero_grad()
    elbo.loss_and_grads(vae.model, vae.guide, x)
    return torch.cat([parameter.grad.flatten() for parameter in vae.encoder.parameters()])


def variances(vae: VAE, elbo: ELBO, x: Tensor, pairs: int = 40) -> tuple[float, float]:
    """The summed variance of the guide's gradient: given the batch, and over batches too.

    Each pair of gradients is of one batch, with the decaying baseline as earlier batches left it.
    """
    store = pyro.get_param_store()
    for _ in range(60):
        guide_gradient(vae, elbo, batch(x))
    found = []
    for _ in range(pairs):
        rows = batch(x)
        baselines = {name: store[name].detach().clone() for name in store if "baseline" in name}
        first = guide_gradient(vae, elbo, rows)
        for name, value in baselines.items():
            store[name] = value
        found.append(torch.stack([first, guide_gradient(vae, elbo, rows)]))
    gradients = torch.stack(found)  # (pairs, 2, parameters)
    vae.zero_grad()
    return float(gradients.var(1).mean(0).sum()), float(gradients.var(0).mean(0).sum())


def variance(seeds: Sequence[int]) -> None:
    """Both estimators at the same weights, along a run that LeaveOneOutELBO trains."""
    x, _ = digits()
    ratios: dict[int, list[Tensor]] = {0: [], 200: [], 1000: []}
    for seed in seeds:
        vae = fresh(seed)
        svi = pyro.infer.SVI(vae.model, vae.guide, pyro.optim.Adam({"lr": 0.01}), leave_one_out())
        for step in range(max(ratios) + 1):
            if step in ratios:
                theirs, ours = (variances(vae, e, x) for e in (trace_graph(), leave_one_out()))
                ratios[step].append(torch.tensor(theirs) / torch.tensor(ours))
            svi.step(batch(x))
    rows = [
        {
            "After steps": step,
            "Given the batch": ", ".join(f"{ratio[0]:.1f}" for ratio in found),
            "Over batches too": ", ".join(f"{ratio[1]:.1f}" for ratio in found),
        }
        for step, found in ratios.items()
    ]
    show("TraceGraph_ELBO's gradient variance over LeaveOneOutELBO's", rows)


def race(seeds: Sequence[int]) -> None:
    """The held-out ELBO after equal times, with a learning rate that falls tenfold meanwhile."""
    x, test = digits()
    estimators = {
        f"LeaveOneOutELBO, {PARTICLES} particles": leave_one_out,
        f"TraceGraph_ELBO, {PARTICLES} particles": trace_graph,
        "TraceGraph_ELBO, 1 particle": lambda: trace_graph(1),
    }
    guide_gradient(fresh(0), leave_one_out(), batch(x))  # loads the kernels
    rows = []
    for name, estimator in estimators.items():
        bounds, counts = [], []
        for seed in seeds:
            vae = fresh(seed)
            counts.append(train_for_seconds(vae, estimator(), x))
            judge = pyro.infer.Trace_ELBO(num_particles=100, **VECTORIZED)
            with torch.no_grad():
                bounds.append(-judge.loss(vae.model, vae.guide, test) / len(test))
        listed = ", ".join(f"{bound:.2f}" for bound in bounds)
        rows.append(
            {"Estimator": name, "Held-out ELBO": listed, "Steps": sum(counts) // len(seeds)}
        )
    show(f"After {SECONDS} s of processor time", rows)


def train_for_seconds(vae: VAE, elbo: ELBO, x: Tensor) -> int:
    """Returns the number of steps taken."""
    optimizer = torch.optim.Adam(vae.parameters())
    start, steps = time.process_time(), 0
    while (share := (time.process_time() - start) / SECONDS) < 1:
        optimizer.param_groups[0]["lr"] = 0.01 * math.pow(0.1, share)
        optimizer.zero_grad()
        elbo.loss_and_grads(vae.model, vae.guide, batch(x))
        optimizer.step()
        steps += 1
    return steps
