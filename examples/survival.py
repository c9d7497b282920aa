"""Survival times from a simulated trial, in which many patients outlive their follow-up."""

import shared
import torch
from matplotlib.figure import Figure
from torch import nan

import pyro_ar as ar

args = shared.options(__doc__)


def lifetimes(treated: torch.Tensor) -> torch.Tensor:
    """Treatment triples the lives of those who get through it, which a quarter do not."""
    harmed = treated * (torch.rand(treated.shape) < 0.25)
    typical = (300 + 600 * treated).where(harmed == 0, 40)
    return torch.distributions.Weibull(typical, 2.5).sample()


treated = torch.randint(2, (2000, 1)).float()
days = lifetimes(treated)
followed = 1400 * torch.rand(days.shape)
died = days < followed
records = ar.Evidence(days.where(died, nan), low=followed.where(~died, nan))
print(f"{1 - died.float().mean():.0%} of the patients were alive when last seen")

models = {}
for name, data in {"censoring known": records, "censoring ignored": days.minimum(followed)}.items():
    module = ar.NADEModule([ar.Real(low=0, components=5)], hidden=32, context_features=1)
    ar.fit(module, data, context=treated, progress=False)
    models[name] = module.requires_grad_(False)

groups = torch.tensor([[0.0], [1.0]])
truth = lifetimes(groups.T.expand(100_000, 2))
unknown = torch.tensor([nan])
alive_at_400 = ar.Evidence(unknown, low=400)
print("Median life of a treated patient who is alive at day 400:")
print(f"  {truth[truth[:, 1] > 400, 1].median():.0f} days in truth")
for name, module in models.items():
    print(f"  {ar.posterior(module(groups[1]), alive_at_400).quantile(0, 0.5):.0f} with {name}")

grid = torch.linspace(0, 1400, 141)[:, None]
figure = Figure(figsize=(8, 3.2), layout="constrained")
for k, axes in enumerate(figure.subplots(1, 2, sharey=True)):
    axes.plot(grid, (truth[:, k] > grid).float().mean(-1), color="0.8", linewidth=5, label="truth")
    for name, module in models.items():
        axes.plot(grid, 1 - module(groups[k]).conditional(unknown, 0).cdf(grid), label=name)
    axes.set(title=["Untreated", "Treated"][k], xlabel="day", ylabel=["share alive", ""][k])
axes.legend(frameon=False)
figure.savefig(args.output / "survival.png")
print(f"Saved {args.output / 'survival.png'}")
