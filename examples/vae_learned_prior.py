"""A VAE on digits with a learnable RNADE prior, beside the same VAE with N(0, I)."""

import pyro
import pyro.distributions as dist
import shared
import torch
from torch import Tensor, nn

import pyro_ar as ar

LATENTS = 8


class VAE(nn.Module):
    def __init__(self, learn_prior: bool) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.Softplus(), nn.Linear(128, 2 * LATENTS))
        self.decoder = nn.Sequential(nn.Linear(LATENTS, 128), nn.Softplus(), nn.Linear(128, 64))
        self.learned = ar.RNADEModule(LATENTS, hidden=32, components=3) if learn_prior else None

    def prior(self) -> dist.TorchDistribution:
        return self.learned() if self.learned else dist.Normal(torch.zeros(LATENTS), 1).to_event(1)

    def model(self, x: Tensor, batch: int | None = None) -> None:
        ar.register("vae", self)
        with pyro.plate("rows", len(x), subsample_size=batch, dim=-1) as rows:
            z = pyro.sample("z", self.prior())
            pyro.sample("x", dist.Bernoulli(logits=self.decoder(z)).to_event(1), obs=x[rows])

    def guide(self, x: Tensor, batch: int | None = None) -> None:
        with pyro.plate("rows", len(x), subsample_size=batch, dim=-1) as rows:
            loc, log_scale = self.encoder(x[rows]).chunk(2, -1)
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


args = shared.options(__doc__)
steps, draws = (2, 2) if args.quick else (5000, 1000)
x, _, test, _ = shared.digits()
panels = {}
for name, learn_prior in [("N(0, I) prior", False), ("RNADE prior", True)]:
    pyro.clear_param_store()
    pyro.set_rng_seed(0)
    vae = VAE(learn_prior)
    shared.train(vae.model, vae.guide, pyro.infer.Trace_ELBO(), steps, 0.005, x, 100)
    score = shared.importance_weighted(vae.model, vae.guide, test, draws)
    print(f"{name}: held-out log-likelihood {score:.2f}")
    panels[f"{name} ({score:.2f})"] = vae.decoder(vae.prior().sample((2, 16))).sigmoid()
shared.save_digits(args.output / "vae_learned_prior.png", panels)
