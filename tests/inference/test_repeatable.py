"""``NanMasked`` under the algorithms that need the same score at the same point."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoLaplaceApproximation, init_to_value
from pyro.infer.mcmc.util import initialize_model
from torch import nan

import pyro_ar as ar

from ..samples import gaussian


def readings(noise, rows):
    """A model of a mean, from noisy readings of values that are all missing, and its posterior."""
    d, _ = gaussian([[0, 0], [1, 0]], [1, noise])
    x = d.sample((rows,)) + 1
    x[:, 0] = nan

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 100.0))
        weights = d.input_weight, d.hidden_bias, d.output_weight, d.output_bias
        shifted = ar.RNADE(
            *weights, components=1, direct_weight=d.direct_weight, loc=mean.expand(2)
        )
        with pyro.plate("rows", rows):
            pyro.sample("x", ar.NanMasked(shifted), obs=x)

    return model, dist.Normal(x[:, 1].mean(), ((1 + noise**2) / rows) ** 0.5)


def potential_of(model):
    return initialize_model(model, initial_params={"mean": torch.tensor(0.0)})[1]


@pytest.mark.parametrize("noise", [0.6, 0.03])
def test_the_potential_of_hmc_repeats_and_follows_the_true_one(noise):
    model, truth = readings(noise, 40)
    potential = potential_of(model)
    points = (truth.mean + truth.stddev * torch.linspace(-2, 2, 5)).requires_grad_()
    found = torch.stack([potential({"mean": point}) for point in points])
    assert potential({"mean": points[0]}) == found[0]
    errors = found + truth.log_prob(points)
    assert errors.max() - errors.min() < 0.25
    (slopes,) = torch.autograd.grad(errors.sum(), points)
    assert (slopes * truth.stddev).abs().max() < 0.25


def test_evidence_that_only_tempering_meets_repeats_too():
    model, _ = readings(0.01, 2)
    far = {"mean": torch.tensor(-8.0)}
    potential = potential_of(model)
    assert potential(far) == potential(far) < 200


def test_svi_still_gets_new_random_numbers():
    model, _ = readings(0.6, 5)
    fixed = pyro.condition(model, {"mean": torch.tensor(1.0)})
    assert len({pyro.infer.Trace_ELBO().loss(fixed, lambda: None) for _ in range(2)}) == 2


def test_laplace_has_the_curvature_of_the_known_cells_and_not_of_whole_rows():
    model, truth = readings(1.0, 100)  # whole rows would make the deviation 30% less
    guide = AutoLaplaceApproximation(model, init_to_value(values={"mean": truth.mean}))
    guide()
    first, second = (guide.laplace_approximation().get_posterior().stddev for _ in range(2))
    assert first == second and first.item() == pytest.approx(truth.stddev.item(), rel=0.03)


@pytest.mark.slow
def test_nuts_finds_the_posterior():
    model, truth = readings(0.6, 20)
    kernel = pyro.infer.NUTS(model)
    mcmc = pyro.infer.MCMC(kernel, 150, 50, disable_progbar=True)
    mcmc.run()
    z = (mcmc.get_samples()["mean"] - truth.mean) / truth.stddev
    assert abs(z.mean()) < 0.35 and 0.75 < z.std() < 1.25 and kernel.step_size > 0.1
