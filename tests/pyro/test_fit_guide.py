"""``fit_guide`` against exact posteriors, and the log joint that its particles see."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive, config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._inference.particles.tempering import rejuvenate, temper
from pyro_ar._pyro.batching import broadcasts
from pyro_ar._pyro.fitting import descent, maximum_likelihood, particles, svi
from pyro_ar._pyro.fitting.diagnostics import are_trusted, pareto_k
from pyro_ar._pyro.fitting.hamiltonian import metric_factor
from pyro_ar._pyro.fitting.svi import Problem, vectorized_nesting
from pyro_ar._pyro.fitting.target import ModelTarget
from pyro_ar._pyro.guides import prior_traces
from pyro_ar._pyro.guides.auto_nade import layout_of
from pyro_ar._pyro.objectives.subsamples import PlateSize, covering, covering_size
from pyro_ar._variables import Noise

X = 100 + 15 * torch.linspace(-1.5, 1.5, 7)
LEVELS = torch.tensor([0.1, 0.5, 0.9])
Y = 25 + 0.6 * X + torch.tensor([1.0, -2, 0.5, 1, -1, 2, -1.5])


@pytest.fixture(autouse=True)
def _few_prior_traces(monkeypatch):
    monkeypatch.setattr(prior_traces, "RUNS", 16)


@pytest.fixture
def brief(monkeypatch):
    """For a posterior so simple that a short fit gets it."""
    monkeypatch.setattr(particles, "PARTICLES", 400)
    monkeypatch.setattr(maximum_likelihood, "MAX_STEPS", 100)


def fit_guide(*args, **options):
    return ar.fit_guide(*args, **options, progress=False)


def target_of(model, hide=()):
    guide = ar.AutoNADE(poutine.block(model, hide=hide) if hide else model, hidden=2)
    guide()
    return ModelTarget(
        Problem(model, guide, ()), layout_of(guide), guide.row.density().sample((2,))
    )


def regression(line, prior=None, batch=None):
    """A line through unscaled data, whose two coefficients are correlated at -0.99."""

    def model():
        b = pyro.sample("b", prior or dist.Normal(torch.zeros(2), 1000.0).to_event(1))
        with pyro.plate("rows", len(X), subsample_size=batch) as rows:
            pyro.sample("y", dist.Normal(line(b, X[rows]), 2.0), obs=Y[rows])

    return model


def exact_regression():
    design = torch.stack([torch.ones_like(X), X], -1).double()
    covariance = (design.T @ design / 4 + torch.eye(2) / 1000**2).inverse()
    marginal = dist.MultivariateNormal(0 * Y.double(), 1e6 * design @ design.T + 4 * torch.eye(7))
    return covariance @ design.T @ Y.double() / 4, covariance, float(marginal.log_prob(Y.double()))


def singular_below_zero(b, x):
    return b[0] + b[1] * x + 0 * torch.linalg.cholesky(b[:1, None]).sum()


def written_in_place(b, x):
    line = torch.zeros(torch.broadcast_shapes(b.shape[:-1], x.shape))
    return line.add_(b[..., 0]).add_(b[..., 1] * x)


LINES = {
    "_in_a_plate": written_in_place,
    "_by_vmap": lambda b, x: b[0] + b[1] * x,
    "_one_by_one": lambda b, x: torch.tensor(np.polyval(b.tolist()[::-1], x.numpy())).float(),
}


@pytest.mark.parametrize("batch", [None, 3])
@pytest.mark.parametrize("route", LINES)
def test_every_way_of_scoring_rows_gives_the_log_joint_of_all_the_data(route, batch):
    target = target_of(regression(LINES[route], batch=batch))
    target.subsamples = covering(target.seen)
    b = torch.tensor([25.0, 0.6]) + 0.1 * torch.randn(5, 2)
    state = target.score(b[:, None])
    assert target.scorer.__name__ == route
    assert_close(state.log_prior[:, 0].float(), dist.Normal(0, 1000).log_prob(b).sum(-1))
    exact = dist.Normal(b[:, :1] + b[:, 1:] * X, 2.0).log_prob(Y).sum(-1)
    assert_close(state.log_likelihood[:, 0].float(), exact, atol=1e-3, rtol=1e-4)


def test_a_model_that_broadcasts_wrongly_without_an_error_is_found_out():
    model = regression(lambda b, x: b.sum() * x)
    assert vectorized_nesting(Problem(model, AutoNormal(model), ())) is None


@pytest.mark.parametrize("mixes", [False, True])
def test_mixing_is_found_out_under_vague_priors_and_far_from_the_origin(mixes):
    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 1e6))
        with pyro.plate("groups", 7):
            a = pyro.sample("a", dist.Normal(0.0, 1.0))
            centre = a.mean() if mixes else a.mean(-1, keepdim=True)
            pyro.sample("y", dist.Normal(mean + a - centre, 1.0), obs=1e5 + Y)

    assert broadcasts(model, 1) != mixes


def test_auto_nade_never_runs_a_look_up_over_the_particles():
    shapes = set()

    def model():
        with pyro.plate("groups", 30):
            a = pyro.sample("a", dist.Normal(0.0, pyro.sample("scale", dist.HalfNormal(1.0))))
        shapes.add(a.shape)
        pyro.sample("y", dist.Normal(a[[29, 0]], 1.0).to_event(1), obs=Y[:2])

    target = target_of(model)
    target.log_joint(target.prior.draw(5))
    assert shapes == {(30,)}


def test_a_singular_covariance_rules_out_only_its_own_row():
    near = dist.Normal(torch.tensor([25.0, 0.6]), 1.0).to_event(1)
    target = target_of(regression(singular_below_zero, near))
    scores = target.log_joint(torch.tensor([[1.0, 1], [-1, 1], [2, 1]]))
    assert scores.isneginf().tolist() == [False, True, False]


@given(sizes=st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=2))
def test_covering_subsamples_count_every_cell_once(sizes):
    plates = [PlateSize(str(k), max(pair), min(pair)) for k, pair in enumerate(sizes)]
    seen = {plate: torch.arange(plate.subsample_size) for plate in plates}
    cells = torch.randn([plate.size for plate in plates], dtype=torch.float64)
    total = 0
    for indices, weight, _ in (subsamples := covering(seen)):
        part = cells
        for dim, plate in enumerate(plates):
            part = part.index_select(dim, indices.get(plate, seen[plate]))
        total += weight * (10 + part.mean())
    assert len(subsamples) == covering_size(seen)
    assert_close(total, 10 + cells.mean())


@pytest.mark.slow
def test_a_regression_with_vague_priors_that_does_not_broadcast(tmp_path):
    model = regression(LINES["_by_vmap"])
    result = fit_guide(model, guide := ar.AutoNADE(model))
    mean, covariance, log_evidence = exact_regression()
    with pyro.plate("draws", 10_000):
        b = guide()["b"].double()
    assert ((b.mean(0) - mean).abs() < 0.1 * covariance.diag().sqrt()).all()
    assert_close(b.T.cov(), covariance, atol=0, rtol=0.15)
    assert result.log_evidence == pytest.approx(log_evidence, abs=0.02)
    assert np.mean(result.losses[-50:]) == pytest.approx(-log_evidence, abs=0.05)

    assert Predictive(model, guide=guide, num_samples=3)()["y"].shape == (3, 7)
    state, median = guide.state_dict(), guide.median()
    pyro.get_param_store().save(tmp_path / "store")
    pyro.clear_param_store()
    (fresh := ar.AutoNADE(model))()
    fresh.load_state_dict(state)
    assert_close(fresh.median(), median)
    pyro.get_param_store().load(tmp_path / "store")
    assert_close(ar.AutoNADE(model).median(), median)


@pytest.mark.slow
def test_a_model_whose_latents_are_all_labels(brief):
    prior = torch.tensor([0.48, 0.04, 0.48])

    def model():
        label = pyro.sample("label", dist.Categorical(prior))
        pyro.sample("switch", dist.Bernoulli(0.5))
        pyro.sample("seen", dist.Bernoulli(LEVELS[label]), obs=torch.tensor(1.0))

    shares = fit_guide(model, guide := ar.AutoNADE(model)).sample(4000)["label"].bincount() / 4000
    assert_close(shares, prior * LEVELS / (prior @ LEVELS), atol=0.04, rtol=0)
    assert guide.median()["label"] == 2


def test_unequal_modes_a_label_and_a_count():
    def model():
        sign = pyro.sample("sign", dist.Bernoulli(0.3))
        z = pyro.sample("z", dist.Normal(0.0, 2.0))
        n = pyro.sample("n", dist.Poisson(6.0))
        pyro.sample("x", dist.Normal((2 * sign - 1) * z, 0.4), obs=torch.tensor(1.5))
        pyro.sample("seen", dist.Binomial(n, 0.5), obs=torch.tensor(6.0))

    result = fit_guide(model, guide := ar.AutoNADE(model), steps=20)
    with pyro.plate("draws", 10_000):
        drawn = guide()
    assert (drawn["z"] > 0).float().mean() == pytest.approx(0.3, abs=0.04)
    assert ((drawn["z"] > 0) == drawn["sign"]).float().mean() > 0.99
    assert drawn["n"].mean() == pytest.approx(9, abs=0.2)  # the unseen are Poisson(3)
    exact = scipy.stats.norm(0, math.hypot(2, 0.4)).logpdf(1.5) + scipy.stats.poisson(3).logpmf(6)
    assert result.log_evidence == pytest.approx(exact, abs=0.03) and len(result.losses) == 20


def tempered(target, count=500):
    population = temper(
        target,
        target.prior.draw(count)[:, None],
        Noise(0),
        max_stages=100,
        max_rounds=4,
        report=lambda power: setattr(target, "power", float(power)),
    )
    rejuvenate(target, population, Noise(1), max_rounds=4)
    return population.x[:, 0]


@pytest.mark.parametrize(
    "prior",
    [
        dist.ImproperUniform(dist.constraints.positive, (), ()),
        dist.HalfNormal(1.0).mask(False),
        dist.Gamma(1e-3, 1e-3),
    ],
    ids=["improper", "masked", "vague"],
)
def test_particles_reach_the_posterior_from_a_prior_without_useful_draws(prior):
    def model():
        rate = pyro.sample("rate", prior)
        pyro.sample("count", dist.Poisson(rate), obs=torch.tensor(10_000.0))

    rate = tempered(target_of(model)).exp()
    assert rate.mean() == pytest.approx(9995, abs=25) and rate.std() == pytest.approx(100, rel=0.2)


def test_hamiltonian_moves_keep_a_posterior_in_many_dimensions():
    noise = torch.logspace(-2, 0, 12)

    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(12), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z, noise).to_event(1), obs=torch.ones(12))

    target = target_of(model)
    white = (tempered(target) - 1 / (1 + noise**2)) * (1 + noise**-2).sqrt()
    assert target.hamiltonians[0].step_size > 0.2
    assert white.mean(0).abs().max() < 0.2 and white.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("count", [20, 2000])
def test_the_metric_whitens_a_gaussian_even_from_fewer_points_than_columns(count):
    scales = torch.logspace(-3, 3, 40, dtype=torch.float64)
    covariance = scales.square().diag()
    covariance[0, 1] = covariance[1, 0] = (count > 40) * 0.99 * scales[0] * scales[1]
    points = torch.randn(count, 40).double() @ torch.linalg.cholesky(covariance).T
    inverse = metric_factor(points, -points @ covariance.inverse()).inverse()
    assert_close(inverse @ covariance @ inverse.T, torch.eye(40).double(), atol=0.03, rtol=0)


def hierarchy(groups, effect=dist.Normal):
    """A centred random intercept that the data say little about, and its scale's quantiles."""
    group = torch.arange(groups).repeat(4)
    means = 1.12 * dist.Normal(0, 1).icdf((torch.arange(groups) + 0.5) / groups)
    y = means[group] + torch.tensor([-2.0, 2, -2, 2]).repeat_interleave(groups)

    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("groups", groups):
            a = pyro.sample("a", effect(0.0, scale))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(a[group], 2.0), obs=y)

    grid = torch.linspace(0.001, 3, 3000)
    likelihood = dist.Normal(0, (1 + grid[:, None] ** 2).sqrt()).log_prob(means).sum(1)
    cdf = (likelihood - grid**2 / 2).softmax(0).cumsum(0)
    return model, grid[torch.searchsorted(cdf, LEVELS)]


@pytest.mark.parametrize(
    "effect",
    [
        dist.Normal,
        dist.LogNormal,
        lambda loc, scale: dist.StudentT(3.0, scale, scale),
        lambda loc, scale: dist.HalfNormal(scale),
    ],
)
def test_non_centred_coordinates_are_a_bijection_that_frees_the_scale(effect):
    target = target_of(hierarchy(3, effect)[0])
    noncentring, rows = target.hamiltonians[0].noncentring, torch.randn(5, 4)
    noise = noncentring.noise(rows)
    found, log_jacobian = noncentring.rows(noise)
    assert_close(found, rows)
    noise[:, 0] = noise[0, 0]  # the effects' density is now the same at any scale
    other, other_jacobian = noncentring.rows(noise)
    before, after = (target.score(own[:, None]).log_prior[:, 0] for own in (rows, other))
    of_scale = [own[:, 0] - (2 * own[:, 0]).exp() / 2 for own in (rows, other)]
    assert_close(
        (before + log_jacobian - of_scale[0]).float(),
        (after + other_jacobian - of_scale[1]).float(),
        atol=1e-3,
        rtol=0,
    )


@pytest.mark.slow
def test_a_centred_hierarchy_keeps_its_scale():
    model, quantiles = hierarchy(55)
    scale = fit_guide(model, ar.AutoNADE(model), steps=10).sample(4000)["scale"]
    assert_close(scale.quantile(LEVELS), quantiles, atol=0.06, rtol=0)


@pytest.mark.slow
def test_two_narrow_modes_get_their_shares():
    def model():
        z = pyro.sample("z", dist.Normal(0.1, 1.0))
        pyro.sample("y", dist.Normal(z * z, 0.05), obs=torch.tensor(9.0))

    fit_guide(model, guide := ar.AutoNADE(model))
    with pyro.plate("draws", 10_000):
        assert (guide()["z"] > 0).float().mean() == pytest.approx(
            1 / (1 + math.exp(-0.6)), abs=0.04
        )


@pytest.mark.parametrize("holes", [0, 2])
def test_obs_mask_gives_the_evidence_of_the_data_and_draws_the_holes(holes, brief):
    seen = torch.arange(7) >= holes

    def model():
        mean = pyro.sample("mean", dist.Normal(80.0, 10.0))
        with pyro.plate("rows", 7):
            pyro.sample("y", dist.Normal(mean, 9.0), obs=Y, obs_mask=seen)

    result = fit_guide(model, guide := ar.AutoNADE(model), steps=1)
    exact = dist.MultivariateNormal(80 + 0 * Y[seen], 100 + 81 * torch.eye(7 - holes))
    assert result.log_evidence == pytest.approx(exact.log_prob(Y[seen]).item(), abs=0.02)
    draws = result.sample(2000)
    assert len(guide.row.variables) == 1 + holes and (draws["y"][:, seen] == Y[seen]).all()
    assert (
        ((draws["y"] - draws["mean"][:, None])[:, ~seen].square().mean(0) / 81 - 1).abs() < 0.15
    ).all()


def test_a_mask_that_depends_on_a_latent_leaves_the_masked_entries_their_prior():
    def model():
        with pyro.plate("parts", 2):
            on = pyro.sample("on", dist.Bernoulli(0.5))
            with poutine.mask(mask=on.bool()):
                pyro.sample("slab", dist.Normal(0.0, 1.0))

    rows = torch.tensor([[0.0, 1, 3, -2]])
    exact = 2 * math.log(0.5) + dist.Normal(0, 1).log_prob(rows[:, 2:]).sum(-1)
    assert_close(target_of(model).log_joint(rows).float(), exact)


@pytest.mark.parametrize("reads_the_plate", [True, False])
def test_a_model_that_draws_its_own_batch(reads_the_plate, brief):
    y = 3 + torch.randn(100)

    def model():
        mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
        own = torch.randperm(100)[:25]
        with pyro.plate("rows", 100, subsample=own) as rows:
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y[rows if reads_the_plate else own])

    result = fit_guide(model, ar.AutoNADE(model), steps=1 if reads_the_plate else 200)
    errors = 10 * (result.sample(2000)["mean"] - y.mean())
    assert errors.mean().abs() < 0.4 and errors.std() == pytest.approx(1, abs=0.15)
    assert math.isnan(result.k_hat) != reads_the_plate


def mixture(batch=None):
    """Pyro's tutorial mixture, which does not broadcast, with its exact log joint."""
    y = torch.tensor([-3.1, -2.7, -3.3, 2.0, 2.4, 1.8, 2.1])
    prior = dist.Normal(torch.tensor([-2.0, 2.0]), 1.0)

    @config_enumerate
    def model():
        with pyro.plate("components", 2):
            locs = pyro.sample("locs", prior)
        with pyro.plate("rows", len(y), subsample_size=batch) as rows:
            k = pyro.sample("k", dist.Categorical(torch.ones(2)))
            pyro.sample("y", dist.Normal(locs[k], 0.5), obs=y[rows])

    def log_joint(locs):
        by_row = dist.Normal(locs[:, None], 0.5).log_prob(y[:, None]).logsumexp(-1) - math.log(2)
        return prior.log_prob(locs).sum(-1) + by_row.sum(-1)

    grid = torch.cartesian_prod(*[torch.arange(-5, 5, 0.05)] * 2)
    return model, float(log_joint(grid).logsumexp(0)) + 2 * math.log(0.05)


def test_auto_nade_on_a_subsampled_mixture_whose_assignments_are_summed_out(brief):
    model, log_evidence = mixture(batch=4)
    result = fit_guide(model, ar.AutoNADE(poutine.block(model, hide=["k"])), steps=5)
    assert result.log_evidence == pytest.approx(log_evidence, abs=0.02)


def test_the_prior_of_a_number_sums_over_its_enumerated_parents():
    d = ar.NADEModule([ar.Nominal(3), ar.Real(components=1)], hidden=4).requires_grad_(False)
    d.direct_weight.normal_()
    target = target_of(config_enumerate(d().sample_sites), hide=["x0"])
    x = torch.randn(5, 1)
    state = target.score(x[:, None])
    exact = ar.NanMasked(d()).log_prob(torch.cat([x * math.nan, x], -1))
    assert_close(state.log_prior[:, 0].float(), exact)
    assert state.log_likelihood.abs().max() < 1e-5


def test_the_models_own_parameters_are_trained(brief):
    def model():
        z = pyro.sample("z", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 0.2))
        pyro.sample("y", dist.Normal(z, 0.2), obs=torch.tensor(0.4))

    result = fit_guide(model, ar.AutoNADE(model), steps=200)
    assert pyro.param("centre").item() == pytest.approx(0.4, abs=0.03)
    assert result.log_evidence == pytest.approx(-math.log(2 * math.pi * 0.08) / 2, abs=0.03)


def conjugate(y, batch=None):
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y), subsample_size=batch) as rows:
        pyro.sample("y", dist.Normal(z, 0.2), obs=y[rows])


@pytest.mark.parametrize("batch", [None, 2])
def test_any_other_guide_is_trained_by_svi_and_judged_on_all_the_data(batch, capsys):
    y, guide = torch.tensor([0.25, 0.35, 0.3]), AutoNormal(conjugate)
    result = ar.fit_guide(conjugate, guide, y, batch, steps=80)
    exact = dist.MultivariateNormal(0 * y, 1 + 0.04 * torch.eye(3)).log_prob(y)
    assert guide.median()["z"] == pytest.approx(0.9 / 3.04, abs=0.04)
    assert result.log_evidence == pytest.approx(exact.item(), abs=0.02)
    assert result.losses[0] > 2 - exact  # they are not tempered
    assert "80/80" in capsys.readouterr().err


def heights(unit):
    y = unit * (170 + 10 * torch.randn(50))

    def model():
        mean = pyro.param("mean", torch.tensor(0.0))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
        pyro.sample("y", dist.Normal(mean, scale).expand([50]).to_event(1), obs=y)

    return model, y


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_parameters_arrive_in_any_units(unit):
    model, y = heights(unit)
    fit_guide(model, lambda: None)
    assert pyro.param("mean").item() == pytest.approx(y.mean().item(), rel=1e-3)
    assert pyro.param("scale").item() == pytest.approx(y.std(correction=0).item(), rel=1e-2)


def test_it_goes_on_while_the_loss_falls_and_says_if_it_still_does(monkeypatch):
    monkeypatch.setattr(svi, "STEPS", 40)
    monkeypatch.setattr(svi, "MOST_STEPS", 80)
    with pytest.warns(UserWarning, match="has not converged.*more steps"):
        assert 60 < len(fit_guide(heights(1.0)[0], lambda: None).losses) <= 80


@pytest.mark.parametrize("kind", [ar.AutoNADE, AutoNormal])
def test_ctrl_c_leaves_a_trained_guide_as_good(kind, brief, monkeypatch):
    def interrupt(*_):
        if next(left, None) is None:
            for parameter in guide.parameters():
                parameter.data += 1  # as if in the middle of a wild step
            poutine.block().__enter__()  # and of a handler's start
            raise KeyboardInterrupt

    fit_guide(conjugate, guide := kind(conjugate), y := torch.tensor([0.3]), steps=60)
    median, left = guide.median()["z"], iter(range(20))
    monkeypatch.setattr(descent._Adam, "step", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit_guide(conjugate, guide, y)
    assert guide.median()["z"] == pytest.approx(median.item(), abs=0.03)
    assert not poutine.runtime.am_i_wrapped()


def test_pareto_k_ignores_the_default_device():
    log_weights = torch.randn(1000).double()
    with torch.device("meta"):
        found = pareto_k(log_weights)
    assert found == pareto_k(log_weights)


def test_a_guide_that_is_far_off_brings_a_warning():
    model = regression(LINES["_in_a_plate"])
    with pytest.warns(UserWarning, match="cannot be trusted.*Pareto's k") as caught:
        assert fit_guide(model, AutoNormal(model), steps=5).k_hat > 0.7
    assert caught[0].filename == __file__


def test_guides_without_importance_weights():
    def local(y):
        with pyro.plate("rows", 10, subsample_size=2):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    for model, guide in [(conjugate, AutoDelta(conjugate)), (local, AutoNormal(local))]:
        result = fit_guide(model, guide, torch.ones(2), steps=2)
        assert math.isnan(result.k_hat) and math.isnan(result.log_evidence)


@pytest.mark.filterwarnings("ignore:the guide cannot be trusted")
def test_local_parameters():
    with pyro.settings.context(module_local_params=True):
        fit_guide(conjugate, guide := AutoNormal(conjugate), torch.full((9,), 9.0), steps=20)
        assert guide.median()["z"] > 0.1 and not pyro.get_param_store().keys()


@pytest.mark.parametrize("k", [-0.5, 0.3, 1.0])
def test_pareto_k_is_the_shape_of_the_tail(k):
    log_weights = torch.tensor(scipy.stats.genpareto(k).rvs(100_000, random_state=0)).log()
    assert pareto_k(log_weights) == pytest.approx(k, abs=0.12)
    assert are_trusted(log_weights) == (k < 0.7)


def test_weights_that_are_even_tied_or_nearly_all_zero():
    even = 1e-3 * torch.tensor(scipy.stats.genpareto(0.9).rvs(4000, random_state=0)).log1p()
    assert are_trusted(even) and pareto_k(torch.zeros(100)) == -math.inf
    for count in (1, 3, 10):
        few = torch.zeros(4000).index_fill(0, torch.arange(count), 50)
        assert pareto_k(few) > 0.7 and not are_trusted(few)


def two_heads():
    pyro.sample(
        "coin", dist.Bernoulli(pyro.sample("p", dist.Beta(2.0, 2.0))), obs=torch.tensor(2.0)
    )


def impossible():
    pyro.factor("never", 0 * pyro.sample("z", dist.Normal(0.0, 1.0)) - math.inf)


@pytest.mark.parametrize(
    "message, call",
    [
        ("steps must be at least 1", lambda: fit_guide(impossible, impossible, steps=0)),
        ("guide must be callable", lambda: fit_guide(impossible, "guide")),
        ("not finite at any", lambda: fit_guide(impossible, ar.AutoNADE(impossible))),
        ("within the support", lambda: fit_guide(two_heads, ar.AutoNADE(two_heads))),
        (
            "samples site 'x0', but the guide does not.*config_enumerate",
            lambda: target_of(ar.FVSBNModule(2)().sample_sites, hide=["x0"]),
        ),
    ],
)
def test_errors(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
