"""``fit_guide`` with latents in a plate of rows, against closed forms and quadrature."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import init_to_sample
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._pyro.guides.rows.finding import find_rows
from pyro_ar._pyro.guides.rows.newton import Gaussians, newton_step
from pyro_ar._pyro.guides.rows.particles import RowSampler


def fitted(model, *args):
    guide = ar.AutoNADE(model)
    return guide, ar.fit_guide(model, guide, *args, progress=False)


def readings(y, subsample_size=None, noise=1.0):
    """The posterior of each z is normal, with the mean y / 2 and the variance 1 / 2."""
    with pyro.plate("rows", 70, subsample_size=subsample_size) as rows:
        z = pyro.sample("z", dist.Normal(0.0, noise))
        pyro.sample("y", dist.Normal(z, noise), obs=None if y is None else y[rows])


@pytest.mark.parametrize(("subsample_size", "unit"), [(None, 1.0), (30, 1e-6), (None, 1e6)])
def test_each_row_gets_its_posterior_and_its_evidence(subsample_size, unit):
    y = torch.linspace(-4, 4, 70)
    guide, result = fitted(readings, y * unit, subsample_size, unit)
    z = result.sample(640)["z"] / unit
    assert_close(z.mean(0), y / 2, atol=0.15, rtol=0)
    assert z.std(0).mean().item() == pytest.approx(0.5**0.5, rel=0.03)
    evidence = dist.Normal(0, unit * 2**0.5).log_prob(y * unit).sum().item()
    assert result.log_evidence == pytest.approx(evidence, abs=1.5)
    if subsample_size is None:
        assert Trace_ELBO().loss(readings, guide, y * unit, None, unit) == pytest.approx(
            -evidence, abs=1.5
        )


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_draws_from_the_posterior_without_being_given_the_data(parallel):
    y = torch.linspace(-4, 4, 70)
    guide, _ = fitted(readings, y)
    draws = Predictive(readings, guide=guide, num_samples=40, parallel=parallel)(None)
    assert draws["y"].shape == (40, 70)
    assert (draws["z"].mean(0) - y / 2).square().mean().sqrt() < 0.16  # 0.11 by chance


def test_summaries_are_those_of_the_posterior_and_repeat():
    y = torch.linspace(-4, 4, 70)
    guide, _ = fitted(readings, y, 30)
    assert_close(guide.median()["z"], y / 2, atol=0.15, rtol=0)
    low, high = guide.quantiles([0.16, 0.84])["z"]
    assert (high - low).mean().item() == pytest.approx(2**0.5, rel=0.03)
    assert guide.median()["z"].equal(guide.median()["z"])
    with pytest.raises(ValueError, match="needs a global latent"):
        guide.as_prior()


@pytest.mark.parametrize("way", ["store", "state_dict", "state_dict after a call", "pickle"])
def test_a_stored_guide_comes_back(way):
    y = torch.linspace(-4, 4, 70)
    guide, _ = fitted(readings, y)
    state = pickle.dumps(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    new = ar.AutoNADE(readings)
    if way == "store":
        pyro.get_param_store().set_state(pickle.loads(state))
    elif way == "pickle":
        new = pickle.loads(pickle.dumps(guide))
    else:
        new(y) if "call" in way else None
        new.load_state_dict(guide.state_dict())
    assert new.median(y)["z"].equal(guide.median()["z"])


def test_labels_counts_and_inner_plates_in_a_model_that_does_not_broadcast():
    y = torch.tensor([0.0, 2.5, 7.0]).repeat(6)

    def model():
        with pyro.plate("rows", 18, dim=-2):
            on = pyro.sample("on", dist.Bernoulli(0.3))
            count = pyro.sample("count", dist.Poisson(1 + 2 * on))
            with pyro.plate("parts", 2, dim=-1):
                parts = pyro.sample("part", dist.Normal(0.0, 0.5))
            total = count + parts.sum(1, keepdim=True)
            pyro.sample("y", dist.Normal(total, 0.5**0.5), obs=y[:, None])

    on, count = torch.arange(2.0)[:, None, None], torch.arange(30.0)[:, None]
    log_joint = dist.Bernoulli(0.3).log_prob(on) + dist.Poisson(1 + 2 * on).log_prob(count)
    exact = (log_joint + dist.Normal(count, 1).log_prob(y[:3])).flatten(0, 1).softmax(0)
    exact = exact.unflatten(0, (2, 30))
    draws = fitted(model)[1].sample(320)
    assert draws["part"].shape == (320, 18, 2)
    for name, values in [("on", on), ("count", count)]:
        found = draws[name].reshape(-1, 3).mean(0)
        assert_close(found, (exact * values).sum((0, 1)), atol=0.08, rtol=0)


@pytest.mark.slow
def test_the_scale_of_many_groups_reaches_down_its_funnel():
    y = 1.12 * dist.Normal(0, 1).icdf((torch.arange(85) + 0.5) / 85)

    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("groups", 85):
            effect = pyro.sample("effect", dist.Normal(0.0, scale))
            pyro.sample("y", dist.Normal(effect, 1.0), obs=y)

    grid = torch.linspace(0.001, 3, 3000)
    log_joint = dist.Normal(0, (1 + grid[:, None] ** 2).sqrt()).log_prob(y).sum(1) - grid**2 / 2
    exact = log_joint.softmax(0)
    levels = torch.tensor([0.05, 0.5, 0.95])
    draws = fitted(model)[1].sample(2000)
    assert_close(
        draws["scale"].quantile(levels),
        grid[torch.searchsorted(exact.cumsum(0), levels)],
        atol=0.04,
        rtol=0,
    )
    shrunk = (exact * grid**2 / (1 + grid**2)).sum() * y
    assert_close(draws["effect"].mean(0), shrunk, atol=0.08, rtol=0)


@pytest.mark.slow
def test_vague_global_latents_and_a_parameter_far_from_their_start():
    """With twelve latents in each row, whose posterior is far narrower than their prior."""
    loadings = torch.randn(12, 24)
    x = torch.randn(150)
    y = 170 + 40 * x[:, None] + torch.randn(150, 12) @ loadings + 0.3 * torch.randn(150, 24)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1000.0))
        noise = pyro.sample("noise", dist.Gamma(0.001, 0.001))
        slope = pyro.param("slope", torch.tensor(0.0))
        with pyro.plate("rows", 150):
            z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([12]).to_event(1))
            centre = (mean + slope * x)[..., None] + z @ loadings
            pyro.sample("y", dist.Normal(centre, noise[..., None]).to_event(1), obs=y)

    # Generalised least squares, at the true noise.
    weights = torch.linalg.inv(loadings.T @ loadings + 0.09 * torch.eye(24)).double().sum(0)
    design = torch.stack([torch.ones(150), x], -1).double()
    mean, slope = torch.linalg.lstsq(design, y.double() @ weights / weights.sum()).solution
    error = float(150 * weights.sum()) ** -0.5
    draws = fitted(model)[1].sample(200)
    assert draws["mean"].mean().item() == pytest.approx(mean.item(), abs=0.5 * error)
    assert draws["mean"].std().item() == pytest.approx(error, rel=0.25)
    assert pyro.param("slope").item() == pytest.approx(slope.item(), abs=error)
    assert draws["noise"].mean().item() == pytest.approx(0.3, abs=0.015)


def test_holes_are_latent_only_where_they_are_and_in_any_batch():
    d = ar.RNADEModule(2, hidden=4, components=2).requires_grad_(False)()
    x = d.sample((40,))
    x[2, 0] = math.nan

    def model():
        with pyro.plate("rows", 40, subsample_size=15) as rows:
            d.sample_sites({"x0": x[rows, 0], "x1": x[rows, 1]})

    result = fitted(model)[1]
    exact = ar.NanMasked(d, particles=4096).log_prob(x).sum().item()
    assert result.log_evidence == pytest.approx(exact, abs=0.3)
    for _ in range(6):  # each looks for the sites in another subsample
        assert result.sample(5)["x0"][:, 3:].equal(x[3:, 0].expand(5, -1))


def test_the_warning_names_the_rows_that_particles_cannot_serve():
    y = torch.full((70,), 0.5)
    y[[4, 9]] = 50.0

    def model():
        with pyro.plate("rows", 70):
            z = pyro.sample("z", dist.Beta(2.0, 2.0))
            pyro.factor("y", torch.where((y - z).abs() < 1, 0.0, -math.inf))

    with pytest.warns(UserWarning, match="no particle makes the data of rows 4, 9 possible"):
        fitted(model)


def test_nan_in_the_data_is_an_error():
    y = torch.zeros(70)
    y[3] = math.nan
    with pytest.raises(ValueError, match="support"):
        fitted(readings, y)


@pytest.mark.parametrize(
    "link", [lambda z: z.roll(1, -1), lambda z: z - 1e-6 * z.mean(), lambda z: z + (z > 0).sum()]
)
def test_rows_that_depend_on_each_other_are_not_taken_apart(link):
    def model():
        with pyro.plate("rows", 70):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(link(z), 1.0), obs=torch.zeros(70))

    assert find_rows(model, init_to_sample, 1, least_cells=1) is None


def test_data_that_do_not_follow_the_subsample_are_refused():
    def model():
        with pyro.plate("rows", 70, subsample_size=10):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(z, 1.0), obs=torch.arange(10.0))

    with pytest.raises(ValueError, match="indexed by what the plate returns"):
        fitted(model)


@settings(max_examples=10)
@given(st.sampled_from([-1, -2]), st.integers(1, 3), st.integers(1, 3), st.integers(2, 5))
def test_the_mean_weight_is_each_rows_likelihood_in_any_layout(dim, inner, width, batch):
    y = torch.linspace(0.2, 3, 5)

    def model():
        with pyro.plate("rows", 5, subsample_size=batch, dim=dim) as rows:
            with pyro.plate("inner", inner, dim=-3 - dim):
                z = pyro.sample("z", dist.LogNormal(0.0, 1.0).expand([width]).to_event(1))
            total = z.log().sum(-1).sum(-3 - dim, keepdim=True)
            pyro.sample("y", dist.Normal(total, 2.0), obs=y[rows].reshape(-1, *[1] * (-1 - dim)))

    sampler = RowSampler(find_rows(model, init_to_sample, 1, least_cells=1))
    sampler.start(256)
    exact = dist.Normal(0, (4 + inner * width) ** 0.5).log_prob(y)
    for own in sampler.model.batches():
        found = sampler.draw(sampler.centre, own, 4000).log_likelihood
        assert_close(found.float(), exact[own.rows], atol=0.06, rtol=0)


def test_newtons_steps_find_a_distant_and_badly_scaled_gaussian():
    mean = torch.tensor([1e5, 0.0, -3.0]).double()
    factor = torch.tensor([[1e3, 0, 0], [1e-3, 1e-4, 0], [0, 1, 1]]).double()
    precision = torch.cholesky_inverse(factor)
    found = Gaussians(torch.zeros(1, 3).double(), torch.eye(3).double()[None])
    for _ in range(80):
        white = found.mirrored_noise()
        found, _ = newton_step(found, white, (mean - found.at(white)) @ precision, 0.7)
    assert_close(found.whiten(mean.expand(1, 1, 3))[0, 0], 0 * mean, atol=1e-3, rtol=0)
    assert_close(
        torch.linalg.solve(factor, found.factor[0]), torch.eye(3).double(), atol=1e-3, rtol=0
    )
