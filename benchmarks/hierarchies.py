"""fit_guide on centred random intercepts, and a regression that is updated through as_prior."""

import math
import time
import warnings
from collections.abc import Callable

import pyro
import pyro.distributions as dist
import torch
from common import arguments, show
from guides import DRAWS, listed, seeded
from torch import Tensor

import pyro_ar as ar

Sites = dict[str, Tensor]


class Hierarchy:
    """Simulated like the radon survey: groups of very unequal sizes, and one binary predictor."""

    noise = 0.75

    def __init__(self, groups: int, rows: int, scale: float) -> None:
        self.name = f"{groups} groups, {rows:,} rows, scale {scale}"
        self.groups = groups
        self.scale = scale
        seeded(1)
        others = torch.multinomial(torch.randn(groups).exp(), rows - groups, replacement=True)
        self.group = torch.cat([torch.arange(groups), others])
        self.x = (torch.rand(rows) < 0.2).float()
        effects = 1.5 + scale * torch.randn(groups)
        self.y = effects[self.group] - 0.7 * self.x + self.noise * torch.randn(rows)

    def model(self) -> None:
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("groups", self.groups):
            effect = pyro.sample("effect", dist.Normal(mean, scale))
        with pyro.plate("rows", len(self.y)):
            pyro.sample("y", dist.Normal(effect[self.group] + slope * self.x, noise), obs=self.y)

    def exact(self) -> tuple[Tensor, Tensor]:
        """Each latent's mean and deviation. On a grid of scales and noises the rest is Gaussian."""
        y, rows = self.y.double(), len(self.y)
        design = torch.stack([torch.ones(rows), self.x], 1).double()
        counts = self.group.bincount().double()
        design_sums = design.new_zeros(self.groups, 2).index_add(0, self.group, design)
        y_sums = y.new_zeros(self.groups).index_add(0, self.group, y)
        scales = (torch.arange(200) + 0.5) / 200 * max(2.5 * self.scale, 0.4)
        noises = self.noise * (1 + torch.linspace(-7, 7, 35) / math.sqrt(2 * rows))
        grid = torch.cartesian_prod(scales, noises).double()
        between, within = grid.square().T[..., None]  # variances (K, 1)

        pooling = between / (within + counts * between)  # (K, groups)
        gram = design.T @ design - torch.einsum("kg,gi,gj->kij", pooling, design_sums, design_sums)
        covariance = (gram / within[..., None] + torch.eye(2) / 100).inverse()
        pull = (design.T @ y - (pooling * y_sums) @ design_sums) / within
        coefficients = (covariance @ pull[..., None])[..., 0]
        misfit = (y @ y - pooling @ y_sums**2) / within[:, 0] - (coefficients * pull).sum(1)
        volume = rows * within[:, 0].log() + (counts * between / within).log1p().sum(1)
        shares = (-(misfit + volume - covariance.logdet() + grid.square().sum(1)) / 2).softmax(0)

        loading = torch.tensor([1, 0]) - pooling[..., None] * design_sums
        effects = pooling * y_sums + (loading * coefficients[:, None]).sum(-1)
        of_effects = pooling * within + (loading @ covariance * loading).sum(-1)
        means = torch.cat([coefficients, grid, effects], 1)
        variances = torch.cat([covariance.diagonal(dim1=1, dim2=2), 0 * grid, of_effects], 1)
        mean = shares @ means
        return mean, (shares @ (variances + (means - mean) ** 2)).sqrt()


def by_auto_nade(model: Callable[[], None]) -> Sites:
    return ar.fit_guide(model, ar.AutoNADE(model), progress=False).sample(4000)


def by_nuts(model: Callable[[], None]) -> Sites:
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model), 1000, 500, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()


def side_by_side(sites: Sites, names: tuple[str, ...]) -> Tensor:
    return torch.cat([sites[name].reshape(len(sites[name]), -1) for name in names], 1).double()


def worst(draws: Tensor, mean: Tensor, deviation: Tensor) -> dict[str, str]:
    ratio = (draws.std(0) / deviation).log().abs().max().exp()
    error = ((draws.mean(0) - mean) / deviation).abs().max()
    return {"Worst mean": listed([error], 2), "Worst deviation": listed([ratio], 2)}


def compare(problem: Hierarchy, method: Callable[..., Sites], seed: int) -> dict[str, str]:
    mean, deviation = problem.exact()
    seeded(seed)
    start = time.process_time()
    with warnings.catch_warnings(record=True, action="always") as caught:
        sites = method(problem.model)
    seconds = time.process_time() - start
    draws = side_by_side(sites, ("mean", "slope", "scale", "noise", "effect"))
    return {
        "Data": problem.name,
        "Scale's mean": listed([abs(draws[:, 2].mean() - mean[2]) / deviation[2]], 2),
        **worst(draws, mean, deviation),
        "Warnings": str(sum("cannot be trusted" in str(own.message) for own in caught)),
        "CPU seconds": f"{seconds:.0f}",
    }


def five_days(seed: int) -> dict[str, str]:
    """Four coefficients and the noise, from 40 rows a day, against one fit to all 200."""

    def first_prior() -> Sites:
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(4), 100.0).to_event(1))
        return {"slopes": slopes, "noise": pyro.sample("noise", dist.HalfNormal(20.0))}

    def model(prior: Callable[[], Sites], x: Tensor, y: Tensor) -> None:
        z = prior()
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal((z["slopes"] * x).sum(-1), z["noise"]), obs=y)

    seeded(seed)
    x = torch.column_stack([torch.ones(200), 100 + 15 * torch.randn(200), torch.randn(200, 2)])
    y = x @ torch.tensor([25, 0.6, 3, 0]) + 5 * torch.randn(200)
    prior: Callable[[], Sites] = first_prior
    for day in zip(x.split(40), y.split(40), strict=True):
        guide = ar.AutoNADE(model)
        updated = ar.fit_guide(model, guide, prior, *day, progress=False)
        prior = guide.as_prior()
    at_once = ar.fit_guide(model, ar.AutoNADE(model), first_prior, x, y, progress=False)
    found, right = (side_by_side(r.sample(DRAWS), ("slopes", "noise")) for r in (updated, at_once))
    return worst(found, right.mean(0), right.std(0))


SIZES = {"small": (85, 900, 0.3), "faint": (85, 900, 0.05), "large": (400, 12_000, 0.3)}

if __name__ == "__main__":
    torch.set_num_threads(1)
    parser = arguments(__doc__, [*SIZES, "days"], data=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--nuts", action="store_true", help="run NUTS instead of fit_guide")
    args = parser.parse_args()
    method = by_nuts if args.nuts else by_auto_nade
    for part in args.only:
        if part == "days":
            show("Five days", [five_days(seed) for seed in args.seeds])
        else:
            show(part, [compare(Hierarchy(*SIZES[part]), method, seed) for seed in args.seeds])
