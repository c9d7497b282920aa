"""Each patient's hidden response to a drug, inferred in Pyro from a simulated diary."""

import pyro
import pyro.distributions as dist
import shared
import torch
from pyro.infer.autoguide import AutoNormal

import pyro_ar as ar

shared.options(__doc__)
DAYS = 20


def diaries(response: torch.Tensor) -> torch.Tensor:
    """A pain score and whether the patient slept badly, (N, DAYS, 2), kept for 3 days or more."""
    pain = 5 + torch.randn(len(response))
    days = []
    for _ in range(DAYS):
        bad_night = torch.bernoulli(torch.sigmoid(pain - 5))
        days.append(torch.stack([pain, bad_night], -1))
        pain = 1.5 + 0.6 * pain + 0.5 * bad_night - 0.4 * response + 0.7 * torch.randn_like(pain)
    ended = torch.arange(DAYS) >= torch.randint(3, DAYS + 1, (len(response), 1))
    return torch.stack(days, 1).masked_fill(ended[..., None], torch.nan)


# In a study, a costly assay measured each patient's response.
measured = torch.randn(1000)
module = ar.SequenceModule([ar.Real(components=3), ar.Binary()], hidden=32, context_features=1)
ar.fit(module, diaries(measured), context=measured[:, None], progress=False)
module.requires_grad_(False)


def model(x: torch.Tensor) -> None:
    with pyro.plate("patients", len(x)):
        response = pyro.sample("response", dist.Normal(0.0, 1.0))
        pyro.sample("diary", module(DAYS, response[..., None]), obs=x)


# New patients have only their diaries.
truth = torch.randn(300)
x = diaries(truth)
guide = AutoNormal(model, init_scale=0.5)
shared.train(model, guide, pyro.infer.Trace_ELBO(), 300, 0.1, x)

low, median, high = guide.quantiles([0.05, 0.5, 0.95])["response"]
error = (median - truth).square().mean().sqrt()
print(f"Error of the inferred responses: {error:.2f}, against {truth.std():.2f} without diaries")
print(f"90% intervals hold the truth for {((low < truth) & (truth < high)).float().mean():.0%}")
