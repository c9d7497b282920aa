"""Read an epidemic's parameters from its daily cases, with a network trained on simulations."""

import shared
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import pyro_ar as ar

args = shared.options(__doc__)
simulations, tests, epochs = (100, 10, 1) if args.quick else (10_000, 1000, None)
PEOPLE, DAYS = 1000.0, 48
LOW, HIGH = torch.tensor([1.2, 2.0]), torch.tensor([4.0, 10.0])  # R0, and days spent infectious


def simulate(parameters: Tensor) -> Tensor:
    """The reported cases (N, DAYS) of N random outbreaks, in which half the cases go unseen."""
    r0, duration = parameters.T
    infectious, susceptible = torch.full_like(r0, 5.0), torch.full_like(r0, PEOPLE - 5)
    reported = []
    for _ in range(DAYS):
        new = torch.binomial(susceptible, -torch.expm1(-r0 / duration * infectious / PEOPLE))
        susceptible = susceptible - new
        infectious = infectious + new - torch.binomial(infectious, 1 / duration)
        reported.append(torch.binomial(new, torch.full_like(new, 0.5)))
    return torch.stack(reported, -1)


def from_prior(count: int) -> Tensor:
    return LOW + (HIGH - LOW) * torch.rand(count, 2)


estimator = nn.Sequential(
    nn.Unflatten(-1, (1, DAYS)),
    nn.BatchNorm1d(1),
    nn.Conv1d(1, 16, 6, stride=3),
    nn.SiLU(),
    nn.Flatten(),
    nn.Linear(16 * 15, 32),
    nn.SiLU(),
    ar.NADEModule(
        [ar.Real(low=float(low), high=float(high)) for low, high in zip(LOW, HIGH, strict=True)],
        hidden=64,
        context_features=32,
    ),
)
parameters = from_prior(simulations)
ar.fit(estimator, parameters, context=simulate(parameters), epochs=epochs)

# If the posteriors are right, nine in ten of their 90% intervals hold the truth.
truth = from_prior(tests)
ranks = (estimator(simulate(truth)).sample((500,)) < truth).float().mean(0)
covered = ((ranks > 0.05) & (ranks < 0.95)).float().mean(0)
print(f"90% intervals hold R0 in {covered[0]:.1%} of outbreaks, the duration in {covered[1]:.1%}")

truth = torch.tensor([[2.5, 5.0]])
cases = simulate(truth)
draws = estimator(cases).sample((1000,))[:, 0]
figure = Figure(figsize=(9, 3.2), layout="constrained")
curve, plane = figure.subplots(1, 2)
band = simulate(draws).quantile(torch.tensor([0.05, 0.95]), 0)
curve.fill_between(range(DAYS), *band, color="C0", alpha=0.3, label="90% of posterior simulations")
curve.plot(cases[0], "k.", label="observed")
curve.set(xlabel="day", ylabel="reported cases")
plane.scatter(*draws.T, s=3, color="C0", label="posterior")
plane.scatter(*truth.T, s=90, color="k", marker="+", label="truth")
plane.set(xlabel="R0", ylabel="days infectious", xlim=(LOW[0], HIGH[0]), ylim=(LOW[1], HIGH[1]))
for axes in (curve, plane):
    axes.legend(frameon=False, fontsize=9)
figure.savefig(args.output / "simulation_based_inference.png", dpi=90)
print(f"Saved {args.output / 'simulation_based_inference.png'}")
