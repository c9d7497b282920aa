"""A posterior over FVSBN weights by SVI, beside maximum likelihood, on 60 digits."""

import math

import pyro
import pyro.distributions as dist
import shared
import torch
from pyro.infer.autoguide import AutoNormal, init_to_mean
from torch import Tensor

import pyro_ar as ar

shared.options(__doc__)
x, _, test, _ = shared.digits()
x, steps, draws = x[:60], 1500, 300


def model(x: Tensor) -> None:
    # Sample the weights outside the plate of rows: inside it, each row would get its own network.
    weight = pyro.sample("weight", dist.Normal(0, 0.5).expand([64, 64]).to_event(2))
    bias = pyro.sample("bias", dist.Normal(0, 3).expand([64]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", ar.FVSBN(weight, bias), obs=x)


guide = AutoNormal(model, init_loc_fn=init_to_mean)
elbo = pyro.infer.Trace_ELBO(num_particles=4, vectorize_particles=True, max_plate_nesting=1)
shared.train(model, guide, elbo, steps, 0.05, x)

# Weights with batch shape (draws, 1) score every test row under every draw.
with torch.no_grad(), pyro.plate("draws", draws, dim=-2):
    sites = guide(x)
log_probs = ar.FVSBN(sites["weight"], sites["bias"]).log_prob(test)
scores = {"posterior predictive": (log_probs.logsumexp(0) - math.log(draws)).mean()}

for name, options in [
    ("maximum likelihood", {"l1": 0, "validation": None}),
    ("fit's defaults", {}),
]:
    module = ar.FVSBNModule(64)
    ar.fit(module, x, epochs=min(steps, 500), progress=False, **options)
    scores[name] = module().log_prob(test).mean()
for name, score in scores.items():
    print(f"Held-out log-likelihood, {name}: {score:.2f}")
