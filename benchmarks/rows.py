"""fit_guide on models with latents in every row, beside extreme deconvolution and NUTS."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from common import arguments, peak_megabytes, show
from sites import drawn
from sklearn.mixture import GaussianMixture
from torch import Tensor

import pyro_ar as ar

SEEDS = range(3)
EM_STEPS = 200
DRAWS = 2000
NUTS_DRAWS = 600
NUTS_WARM_UP = 150


def cpu_timed(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*args), time.process_time() - start


def fitted(model: Callable[[], Any]) -> Any:
    pyro.clear_param_store()
    return ar.fit_guide(model, ar.AutoNADE(model), progress=False)


def learned_prior(readings: Tensor, errors: Tensor, subsample_size: int | None = None) -> Any:
    prior = ar.RNADEModule(readings.shape[1])

    def model() -> None:
        with pyro.plate("rows", len(readings), subsample_size=subsample_size) as rows:
            z = pyro.sample("z", ar.register("prior", prior)())
            pyro.sample("y", dist.Normal(z, errors[rows]).to_event(1), obs=readings[rows])

    fitted(model)
    return prior.requires_grad_(False)()


def mixture(shares: Tensor, means: Tensor, covariances: Tensor) -> Any:
    parts = dist.MultivariateNormal(means, covariances)
    return dist.MixtureSameFamily(dist.Categorical(shares.expand(parts.batch_shape)), parts)


def deconvolved(y: Tensor, noise: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Extreme deconvolution (Bovy, Hogg and Roweis, 2011) of rows (N, D), given their noise."""
    start = GaussianMixture(count, random_state=0).fit(y.numpy())
    shares, means, covariances = map(
        torch.tensor, (start.weights_, start.means_, start.covariances_)
    )
    for _ in range(EM_STEPS):
        total = covariances + noise
        log_probs = dist.MultivariateNormal(means, total).log_prob(y[:, None]) + shares.log()
        weights = log_probs.softmax(-1)
        gains = covariances @ total.inverse()
        guesses = means + (gains @ (y[:, None] - means).unsqueeze(-1)).squeeze(-1)
        doubts = covariances - gains @ covariances
        shares = weights.mean(0)
        weights = weights / weights.sum(0)
        means = torch.einsum("nk,nki->ki", weights, guesses)
        offsets = (guesses - means).unsqueeze(-1)
        covariances = torch.einsum("nk,nkij->kij", weights, offsets @ offsets.mT + doubts)
        covariances = (covariances + covariances.mT) / 2
    return shares, means, covariances


def best_deconvolved(readings: Tensor, errors: Tensor) -> Any:
    """With the number of components that 15% of the rows choose, fitted again to all."""
    y, noise = readings.double(), errors.double().square().diag_embed()[:, None]
    held = len(y) * 15 // 100

    def score(count: int) -> float:
        shares, means, covariances = deconvolved(y[held:], noise[held:], count)
        return float(mixture(shares, means, covariances + noise[:held]).log_prob(y[:held]).sum())

    return mixture(*deconvolved(y, noise, max(range(1, 7), key=score)))


def curved() -> None:
    results = []
    for seed in SEEDS:
        pyro.set_rng_seed(seed)
        a = torch.randn(21_000)
        z = torch.stack([a, 0.7 * a * a + 0.4 * torch.randn(21_000)], -1)
        truth = dist.Normal(0, 1).log_prob(a) + dist.Normal(0.7 * a * a, 0.4).log_prob(z[:, 1])
        errors = 0.3 + 0.5 * torch.rand(1000, 2)
        readings = z[:1000] + errors * torch.randn(1000, 2)
        row: dict[str, Any] = {"seed": seed}
        for name, method in [("fit_guide", learned_prior), ("deconvolution", best_deconvolved)]:
            prior, row[f"{name}, s"] = cpu_timed(method, readings, errors)
            row[f"{name}, KL"] = float((truth - prior.log_prob(z))[1000:].mean())
        results.append(row)
    show("A curved population from 1,000 noisy readings", results)


def regression_model(table: Any) -> Callable[[], None]:
    """300 rows, in which g and b are 30% missing and a is read with an error."""
    g, a, b = drawn(300).double().unbind(-1)
    y = 1 + a - b + 0.5 * (g == 1) - 0.5 * (g == 2) + 0.7 * torch.randn(300)
    reading = a + 0.5 * torch.randn(300)
    known = {name: x.where(torch.rand(300) > 0.3, torch.nan) for name, x in [("g", g), ("b", b)]}

    def model() -> None:
        c = pyro.sample("c", dist.Normal(0.0, 3.0).expand([5]).to_event(1)).unbind(-1)
        noise = pyro.sample("noise", dist.HalfNormal(3.0))
        with pyro.plate("rows", 300):
            g, a, b = table.sample_sites(known).values()
            mean = c[0] + c[1] * a + c[2] * b + c[3] * (g == 1) + c[4] * (g == 2)
            pyro.sample("reading", dist.Normal(a, 0.5), obs=reading)
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def by_nuts(model: Callable[[], None]) -> dict[str, Tensor]:
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model), NUTS_DRAWS, NUTS_WARM_UP, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()


def regression() -> None:
    def coefficients(draws: dict[str, Tensor]) -> Tensor:
        return torch.cat([draws["c"], draws["noise"][:, None]], -1)

    pyro.set_rng_seed(0)
    clean = pd.DataFrame(drawn(3000).numpy(), columns=["g", "a", "b"])
    clean["g"] = np.array(list("uvw"))[clean["g"].astype(int)]
    model = regression_model(ar.TableDensity(random_state=0).fit(clean))
    draws, seconds = cpu_timed(by_nuts, model)
    reference = coefficients(draws)
    effective = pyro.ops.stats.effective_sample_size(reference[None]).min()
    show("NUTS", [{"s": seconds, "least effective size": float(effective)}])
    results = []
    for seed in SEEDS:
        pyro.set_rng_seed(seed)
        result, fitting = cpu_timed(fitted, model)
        draws, sampling = cpu_timed(result.sample, DRAWS)
        shifts = (coefficients(draws).mean(0) - reference.mean(0)) / reference.std(0)
        ratios = coefficients(draws).std(0) / reference.std(0)
        results.append(
            {
                "seed": seed,
                "worst mean, deviations": float(shifts.abs().max()),
                "worst deviation, times": float(ratios.log().abs().max().exp()),
                "fit, s": fitting,
                "draws, s": sampling,
                "of NUTS's time": (fitting + sampling) / seconds,
            }
        )
    show("A regression with holes and errors", results)


def correlated(count: int) -> tuple[Tensor, Tensor]:
    """Readings, with errors of 0.5, of two numbers whose correlation is 0.95."""
    z = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.95], [0.95, 1]]))
    return z.sample((count,)) + 0.5 * torch.randn(count, 2), torch.full((count, 2), 0.5)


def scaling() -> None:
    results = []
    for count in (2000, 20_000):
        pyro.set_rng_seed(0)
        prior, seconds = cpu_timed(learned_prior, *correlated(count), 200)
        correlation = float(prior.sample((100_000,)).T.corrcoef()[0, 1])
        results.append({"rows": count, "correlation": correlation, "s": seconds})
    show("A correlation of 0.95, in subsamples of 200", results)


def memory() -> None:
    setup = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r}); import rows"
    work = "rows.learned_prior(*rows.correlated({}), 200)"
    peaks = [{"rows": n, "MB": peak_megabytes(setup, work.format(n))} for n in (2000, 20_000)]
    show("The rise in memory during that fit, compiled kernels included", peaks)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (curved, regression, scaling, memory)}
    for name in arguments(__doc__, list(parts), data=False).parse_args().only:
        parts[name]()
