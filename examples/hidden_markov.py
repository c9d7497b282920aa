"""Find the flares in simulated symptom diaries, with a NADE as the emission of a DiscreteHMM."""

from collections.abc import Callable
from typing import Any

import pyro
import pyro.distributions as dist
import shared
import torch
from torch import Tensor

import pyro_ar as ar

shared.options(__doc__)
DAYS, SYMPTOMS = 30, 8


def diaries(count: int) -> tuple[Tensor, Tensor]:
    """A flare lasts, and brings three symptoms. A bad night, which does not last, brings any."""
    flare = (torch.rand(count, DAYS) < 0.08).cumsum(-1) + torch.randint(2, (count, 1))
    flare = flare % 2
    bad_night = torch.randn(count, DAYS, 1)
    logits = -1 + 2 * bad_night + 2.5 * flare[..., None] * (torch.arange(SYMPTOMS) < 3)
    return dist.Bernoulli(logits=logits).sample(), flare


nade = ar.NADEModule(SYMPTOMS, hidden=8, context_features=2)


def by_nade() -> Any:
    """Each state is a context, so the batch shape is (2,), as DiscreteHMM needs."""
    return ar.register("nade", nade)(torch.eye(2))


def independent() -> Any:
    return dist.Bernoulli(logits=pyro.param("logits", torch.randn(2, SYMPTOMS))).to_event(1)


def hmm(emission: Callable[[], Any]) -> dist.DiscreteHMM:
    transitions = pyro.param("transitions", 2 * torch.eye(2))
    return dist.DiscreteHMM(torch.zeros(2), transitions, emission())


def model(emission: Callable[[], Any], x: Tensor) -> None:
    with pyro.plate("patients", len(x), subsample_size=32) as patients:
        pyro.sample("diary", hmm(emission), obs=x[patients])


(x, _), (test, flare) = diaries(200), diaries(1000)
for name, emission in [("Independent symptoms", independent), ("A NADE", by_nade)]:
    pyro.clear_param_store()
    shared.train(model, lambda *_: None, pyro.infer.Trace_ELBO(), 300, 0.05, emission, x)
    fitted = hmm(emission)
    right = (fitted.filter(test).probs.argmax(-1) == flare[:, -1]).float().mean()
    right = max(right, 1 - right)  # the model does not know which state is called a flare
    score = fitted.log_prob(test).mean() / DAYS
    print(f"{name}: {score:.2f} nats a day, and the last day's state is right for {right:.0%}")
