"""Posteriors that ``fit`` learns from simulations, beside exact ones and a zuko spline flow."""

import copy
import math
from collections.abc import Callable

import torch
import zuko
from common import arguments, show
from torch import Tensor, nn
from torch.distributions import Gamma, Normal

import pyro_ar as ar

SEEDS = (0, 1, 2)
SIMULATIONS, TESTS = 10_000, 5000
POINTS, SHAPE = 10, 3.0  # of a set; and both parameters of the Gamma prior on its precision
RADIUS = Normal(0.1, 0.01)  # of a moon

Simulations = tuple[Tensor, Tensor]  # parameters (N, 2) and what they led to (N, ...)


def gaussian_sets(count: int) -> Simulations:
    """A mean and a precision from a normal-gamma prior, and a set of points drawn with them."""
    precision = Gamma(SHAPE, SHAPE).sample((count,))
    mean = torch.randn(count) * precision.rsqrt()
    points = mean[:, None] + torch.randn(count, POINTS) * precision[:, None].rsqrt()
    return torch.stack([mean, precision], -1), points.unsqueeze(-1)


def exact_gaussian_sets(parameters: Tensor, points: Tensor) -> Tensor:
    mean, precision = parameters.T
    centre = points.sum((1, 2)) / (POINTS + 1)
    squares = points.square().sum((1, 2)) - (POINTS + 1) * centre**2
    of_precision = Gamma(SHAPE + POINTS / 2, SHAPE + squares / 2).log_prob(precision)
    return of_precision + Normal(centre, ((POINTS + 1) * precision).rsqrt()).log_prob(mean)


def crescent(count: int) -> Tensor:
    angle = math.pi * (torch.rand(count) - 0.5)
    return RADIUS.sample((count, 1)) * torch.stack([angle.cos(), angle.sin()], -1)


def moon_centre(parameters: Tensor) -> Tensor:
    first, second = parameters.T / math.sqrt(2)
    return torch.stack([0.25 - (first + second).abs(), second - first], -1)


def two_moons(count: int) -> Simulations:
    parameters = 2 * torch.rand(count, 2) - 1
    return parameters, moon_centre(parameters) + crescent(count)


def exact_two_moons(parameters: Tensor, x: Tensor) -> Tensor:
    """Each point of the crescent has two sources, which count if they lie in the prior's square."""
    radius = (x - moon_centre(parameters)).norm(dim=-1)
    likelihood = RADIUS.log_prob(radius) - (math.pi * radius).log()
    noise, shares = crescent(20_000), []
    for part in x.split(250):
        centre = part[:, None] - noise
        fold = 0.25 - centre[..., 0]
        inside = (fold >= 0) & (fold + centre[..., 1].abs() <= math.sqrt(2))
        shares.append((inside.sum(1) + 1) / (len(noise) + 1))  # the true source is one more
    return likelihood - (2 * torch.cat(shares)).log()


class Mean(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.mean(-2)


def layers(inputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()]


def fitted(encoder: list[nn.Module], parameters: Tensor, x: Tensor) -> nn.Module:
    estimator = nn.Sequential(*encoder, ar.RNADEModule(2, context_features=64))
    ar.fit(estimator, parameters, context=x, progress=False)
    return estimator


def spline_flow(parameters: Tensor, x: Tensor) -> nn.Module:
    """Trained like ours: a tenth held out, and the rate cut at two plateaus before the last."""
    held_out = len(x) // 10
    loc, scale = x.mean(0), x.std(0)
    flow = zuko.flows.NSF(2, 2, transforms=3, hidden_features=(64, 64))
    standardize = nn.Linear(2, 2).requires_grad_(False)
    standardize.weight[:], standardize.bias[:] = torch.diag(1 / scale), -loc / scale
    estimator = nn.Sequential(standardize, flow)
    optimizer = torch.optim.Adam(flow.parameters())
    best, best_loss = flow.state_dict(), math.inf
    for lr in (3e-3, 9e-4, 2.7e-4):
        optimizer.param_groups[0]["lr"] = lr
        waited = 0
        while waited < 5:
            for rows in (held_out + torch.randperm(len(x) - held_out)).split(256):
                optimizer.zero_grad()
                (-estimator(x[rows]).log_prob(parameters[rows]).mean()).backward()
                optimizer.step()
            loss = -estimator(x[:held_out]).log_prob(parameters[:held_out]).mean().item()
            waited += 1
            if loss < best_loss:
                best, best_loss, waited = copy.deepcopy(flow.state_dict()), loss, 0
        flow.load_state_dict(best)
    return estimator


def compare(
    title: str,
    simulate: Callable[[int], Simulations],
    exact: Callable[[Tensor, Tensor], Tensor],
    estimators: dict[str, Callable[[Tensor, Tensor], nn.Module]],
) -> None:
    torch.manual_seed(100)
    parameters, x = simulate(TESTS)
    truth = exact(parameters, x)
    rows = []
    for name, train in estimators.items():
        rows.append({"Estimator": name})
        for seed in SEEDS:
            torch.manual_seed(seed)
            gaps = truth - train(*simulate(SIMULATIONS))(x).log_prob(parameters).detach()
            rows[-1][f"Seed {seed}"] = f"{gaps.mean():.3f} ± {gaps.std() / TESTS**0.5:.3f}"
    show(f"{title}: nats from the exact posterior", rows)


def sets() -> None:
    def ours(parameters: Tensor, x: Tensor) -> nn.Module:
        return fitted([*layers(1), Mean(), *layers(64)], parameters, x)

    compare("Sets of Gaussian points", gaussian_sets, exact_gaussian_sets, {"RNADE": ours})


def moons() -> None:
    def ours(parameters: Tensor, x: Tensor) -> nn.Module:
        return fitted(layers(2), parameters, x)

    compare("Two moons", two_moons, exact_two_moons, {"RNADE": ours, "zuko NSF": spline_flow})


if __name__ == "__main__":
    parts = {"sets": sets, "moons": moons}
    for part in arguments(__doc__, list(parts), data=False).parse_args().only:
        parts[part]()
