"""fit_guide and NUTS on four models of posteriordb (Magnusson et al.), against its reference draws.

Each file ``posteriors/NAME.json`` in the data folder holds a model's ``data``, and the ``mean`` and
``sd`` of each parameter over the reference draws.
"""

import functools
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from common import arguments, show
from guides import DRAWS, SEEDS, listed, seeded
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import Tensor

import pyro_ar as ar

Data = dict[str, Tensor]
Model = Callable[[], Any]


def flat(support: constraints.Constraint = constraints.real, *shape: int) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def eight_schools_noncentered(data: Data) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        theta = mu + tau * pyro.sample("offset", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(theta, data["sigma"]), obs=data["y"])


def kidscore_momiq(data: Data) -> None:
    beta = pyro.sample("beta", flat(constraints.real_vector, 2))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("children", len(data["kid_score"])):
        mean = beta[..., 0] + beta[..., 1] * data["mom_iq"]
        pyro.sample("score", dist.Normal(mean, sigma), obs=data["kid_score"])


def garch11(data: Data) -> None:
    """beta1 is flat below 1 - alpha1, so it is written as a share of that."""
    mu = pyro.sample("mu", flat())
    alpha0 = pyro.sample("alpha0", flat(constraints.positive))
    alpha1 = pyro.sample("alpha1", dist.Uniform(0.0, 1.0))
    beta1 = (1 - alpha1) * pyro.sample("share", dist.Uniform(0.0, 1.0))
    pyro.factor("jacobian", (1 - alpha1).log())
    shocks = alpha0[..., None] + alpha1[..., None] * (data["y"] - mu[..., None]) ** 2
    variances = [data["sigma1"].square().expand(mu.shape)]
    for shock in shocks.unbind(-1)[:-1]:
        variances.append(torch.addcmul(shock, beta1, variances[-1]))
    scale = torch.stack(variances, -1).sqrt()
    pyro.sample("y", dist.Normal(mu[..., None], scale).to_event(1), obs=data["y"])


def low_dim_gauss_mix(data: Data) -> None:
    mu = pyro.sample("mu", flat(constraints.ordered_vector, 2))
    pyro.factor("prior", dist.Normal(0.0, 2.0).log_prob(mu).sum(-1))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    first, second = (dist.Normal(mu[..., k], sigma[..., k]).log_prob(data["y"]) for k in (0, 1))
    with pyro.plate("rows", len(data["y"])):
        pyro.factor("y", torch.logaddexp(theta.log() + first, (1 - theta).log() + second))


# Each model, and its reported parameters from draws (N, n) of its sites.
MODELS: dict[Callable[[Data], None], Callable[[Data], list[Tensor]]] = {
    eight_schools_noncentered: lambda s: [s["mu"] + s["tau"] * s["offset"], s["mu"], s["tau"]],
    kidscore_momiq: lambda s: [s["beta"], s["sigma"]],
    garch11: lambda s: [s["mu"], s["alpha0"], s["alpha1"], (1 - s["alpha1"]) * s["share"]],
    low_dim_gauss_mix: lambda s: [s["mu"], s["sigma"], s["theta"]],
}


def by_guide(kind: Callable[[Model], Any], model: Model) -> Data:
    guide = kind(model)
    ar.fit_guide(model, guide, progress=False)
    with torch.no_grad(), pyro.plate("draws", DRAWS, dim=-2):
        return guide()


def by_nuts(model: Model) -> Data:
    """Pyro draws from a prior to find its shape, so an improper one needs a start."""
    start = pyro.infer.autoguide.init_to_value(values=ar.AutoNADE(model).median())
    kernel = pyro.infer.NUTS(model, init_strategy=start, full_mass=True, max_plate_nesting=1)
    mcmc = pyro.infer.MCMC(kernel, 1000, 500, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()


def by_gaussian(model: Model) -> Data:
    start = pyro.infer.autoguide.init_to_value(values=ar.AutoNADE(model).median())
    return by_guide(functools.partial(AutoMultivariateNormal, init_loc_fn=start), model)


METHODS = {
    "AutoNADE": functools.partial(by_guide, ar.AutoNADE),
    "AutoMultivariateNormal": by_gaussian,
    "NUTS": by_nuts,
}


def compare(model: Callable[[Data], None], folder: Path, method: str) -> dict[str, str]:
    name, reported = model.__name__, MODELS[model]
    file = json.loads((folder / f"posteriors/{name}.json").read_text())
    data = {key: torch.tensor(value).float() for key, value in file["data"].items()}
    mean, sd = (torch.tensor(list(file[key].values())) for key in ("mean", "sd"))
    errors, ratios, seconds, warned = [], [], [], 0
    for seed in SEEDS[:1] if method == "NUTS" else SEEDS:  # a chain takes minutes
        seeded(seed)
        start = time.process_time()
        with warnings.catch_warnings(record=True, action="always") as caught:
            sites = METHODS[method](functools.partial(model, data))
        seconds.append(time.process_time() - start)
        warned += any("cannot be trusted" in str(warning.message) for warning in caught)
        draws = torch.cat(reported({key: v.reshape(len(v), -1) for key, v in sites.items()}), -1)
        errors.append(float(((draws.mean(0) - mean) / sd).abs().max()))
        ratios.append(float((draws.std(0) / sd).log().abs().max().exp()))
    return {
        "Model": name,
        "Worst mean": listed(errors, 2),
        "Worst deviation": listed(ratios, 2),
        "Warnings": str(warned),
        "CPU seconds": listed(seconds, 0),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    args = arguments(__doc__, list(METHODS)).parse_args()
    for method in args.only:
        show(method, [compare(model, args.data.folder, method) for model in MODELS])
