"""A VAE with binary latents, a NADE prior and an amortised NADE guide, beside factorised ones."""

import pyro
import pyro.distributions as dist
import shared
import torch
from torch import Tensor, nn

import pyro_ar as ar

LATENTS = 16


class Factorised(nn.Module):
    """Independent Bernoullis, called like a NADEModule."""

    def __init__(self, latents: int, *, hidden: int, context_features: int = 0) -> None:
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(latents))
        if context_features:
            self.shift = nn.Sequential(
                nn.Linear(context_features, hidden), nn.ReLU(), nn.Linear(hidden, latents)
            )

    def forward(self, context: Tensor | None = None) -> dist.TorchDistribution:
        return dist.Bernoulli(
            logits=self.logits + (0 if context is None else self.shift(context))
        ).to_event(1)


class VAE(nn.Module):
    def __init__(self, kind: type) -> None:
        super().__init__()
        self.decoder = nn.Linear(LATENTS, 64)
        self.baseline = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1), nn.Flatten(0))
        self.prior = kind(LATENTS, hidden=32)
        self.encoder = kind(LATENTS, hidden=64, context_features=64)

    def model(self, x: Tensor, batch: int | None = None) -> None:
        ar.register("vae", self)
        with pyro.plate("rows", len(x), subsample_size=batch, dim=-1) as rows:
            z = pyro.sample("z", self.prior())
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x[rows])

    def guide(self, x: Tensor, batch: int | None = None) -> None:
        with pyro.plate("rows", len(x), subsample_size=batch, dim=-1) as rows:
            # Without rsample, the gradient needs a baseline: a guess at each row's scaled ELBO.
            baseline = (self.baseline(x[rows]) - 25) * len(x) / len(rows)
            pyro.sample(
                "z", self.encoder(x[rows]), infer={"baseline": {"baseline_value": baseline}}
            )


args = shared.options(__doc__)
steps, draws = (2, 2) if args.quick else (4000, 1000)
x, _, test, _ = shared.digits()
panels = {}
for name, kind in [
    ("Factorised prior and guide", Factorised),
    ("NADE prior and guide", ar.NADEModule),
]:
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    vae = VAE(kind)
    shared.train(vae.model, vae.guide, pyro.infer.TraceGraph_ELBO(), steps, 0.01, x, 100)
    score = shared.importance_weighted(vae.model, vae.guide, test, draws)
    print(f"{name}: held-out log-likelihood {score:.2f}")
    panels[f"{name} ({score:.2f})"] = vae.decoder(vae.prior().sample((2, 16))).sigmoid()
shared.save_digits(args.output / "vae_binary_latents.png", panels)
