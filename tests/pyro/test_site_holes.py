"""NaN in the ``obs`` of ``sample_sites``, against exact sums and Gaussian closed forms."""

import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import infer, poutine
from pyro.infer import autoguide
from pyro.infer.mcmc.util import initialize_model
from torch.distributions import biject_to
from torch.testing import assert_close

import pyro_ar as ar

from ..samples import build, gaussian, gradients, hide, randomize
from .test_sites import KINDS, NAMES, VARIABLES, far_from_zero

nan = torch.nan


def in_a_plate(d, x, **options):
    def model():
        with pyro.plate("rows", len(x), **options):
            return d.sample_sites(dict(zip(NAMES, x.T, strict=True)), names=NAMES)

    return model


def assert_potential_is_exact(d, x, holes):
    """NUTS sums the missing labels out, and sees a standard normal in each spare entry."""
    start, potential, transforms, _ = initialize_model(in_a_plate(d, x.masked_fill(holes, nan)))
    moved = {f"{NAMES[k]}_unobserved": k for k in (1, 3) if holes[:, k].any()}
    assert {name: value.shape for name, value in start.items()} == dict.fromkeys(moved, (len(x),))
    labels = torch.tensor([True, False, True, False])
    exact = ar.NanMasked(d).log_prob(x.masked_fill(holes & labels, nan)).sum()
    free = {}
    for name, k in moved.items():
        free[name] = transforms[name](x[:, k]).where(holes[:, k], torch.randn(len(x)))
        stretch = transforms[name].inv.log_abs_det_jacobian(free[name], x[:, k])
        exact += stretch.where(holes[:, k], dist.Normal(0, 1).log_prob(free[name])).sum()
    assert_close(-potential(free), exact, atol=2e-3, rtol=1e-3)


@given(order=st.permutations(range(4)), holes=st.lists(st.booleans(), min_size=12, max_size=12))
def test_nuts_sees_the_exact_density_for_any_order_and_holes(order, holes):
    d = randomize(ar.NADEModule(VARIABLES, hidden=4, order=order), 0.3)()
    assert_potential_is_exact(d, d.sample((3,)), torch.tensor(holes).reshape(3, 4))


@pytest.mark.parametrize("kind", ["network", "ensemble"])
def test_nuts_sees_the_exact_density_of_other_models(kind):
    d = far_from_zero(kind)()
    assert_potential_is_exact(d, d.sample((8,)), torch.rand(8, 4) < 0.4)


def test_the_rows_keep_their_cells_and_the_spare_entries_train_nothing(name):
    module = build(name)
    x = hide(module().sample((20,)), 0.4)
    trace = poutine.trace(in_a_plate(module(), x)).get_trace()
    rows = torch.stack([trace.nodes[site]["value"] for site in NAMES], -1)
    assert torch.equal(rows, torch.stack([*trace.nodes["_RETURN"]["value"].values()], -1))
    assert torch.equal(rows, rows.where(x.isnan(), x))
    assert torch.equal(trace.nodes["mass_unobserved"]["infer"]["holes"], x[:, 1].isnan())
    exact = module().log_prob(rows).sum()
    found = trace.log_prob_sum()
    assert_close(gradients(found, module), gradients(exact, module), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hole_is_drawn_from_its_conditional_and_a_spare_entry_from_its_density(kind):
    d = far_from_zero(kind)()
    x = d.sample().repeat(2000, 1)
    x[::2, 3] = nan
    site = poutine.trace(in_a_plate(d, x)).get_trace().nodes["share_unobserved"]
    levels = d.conditional(x[1], 3).cdf(site["value"][::2])
    spare = biject_to(site["fn"].support).inv(site["value"][1::2])
    assert scipy.stats.kstest(levels, "uniform").pvalue > 1e-3
    assert scipy.stats.kstest(spare, "norm").pvalue > 1e-3


@pytest.mark.parametrize("whole_column", [True, False])
def test_auto_normal_fills_holes_in_subsamples_that_may_have_none(whole_column):
    d, covariance = gaussian([[0, 0], [2, 0]], [1, 1])
    first, second = torch.tensor([[nan, 0, 1, -1, nan, 2], [4, 0, 2, -2, -2, 4]])
    batches = torch.tensor([[0, 1, 4], [2, 3, 5]])

    def plate(step):
        return pyro.plate("rows", 6, subsample=batches[step % 2], dim=-1)

    def model(step):
        with plate(step) as rows:
            d.sample_sites({"x0": first if whole_column else first[rows], "x1": second[rows]})

    guide = autoguide.AutoNormal(model, create_plates=plate, init_scale=0.5)
    guide(1 if whole_column else 0)  # only the whole column tells of the holes in other batches
    elbo = infer.Trace_ELBO(num_particles=64, vectorize_particles=True, max_plate_nesting=1)
    optimizer = pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.97, "betas": (0.7, 0.9)})
    svi = infer.SVI(model, guide, optimizer, elbo)
    for step in range(100):
        svi.step(step)
    slope = float(covariance[0, 1] / covariance[1, 1])
    deviation = float(covariance[0, 0] - slope * covariance[0, 1]) ** 0.5
    mean = (slope * second).where(first.isnan(), 0)
    assert_close(guide.locs.x0_unobserved, mean, atol=0.15, rtol=0)
    assert_close(
        guide.scales.x0_unobserved, torch.where(first.isnan(), deviation, 1), atol=0.15, rtol=0
    )


def test_enumeration_gives_the_marginal_and_infer_discrete_the_likeliest_labels():
    d = build("nominal")()
    x = d.sample((30,))
    x[::2, 2] = nan
    model = infer.config_enumerate(in_a_plate(d, x))
    loss = infer.TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda: None)
    assert -loss == pytest.approx(ar.NanMasked(d).log_prob(x).sum().item(), rel=1e-5)
    found = infer.infer_discrete(model, first_available_dim=-2, temperature=0)()["flag"]
    assert torch.equal(found, ar.posterior(d, x).mean[:, 2].round())


def test_auto_nade_takes_holes_in_labels_counts_and_numbers():
    d = build("mixed")()
    x = d.sample((3,))
    x[0] = nan
    model = in_a_plate(d, x)
    guide = ar.AutoNADE(model, hidden=2)
    rows = infer.Predictive(model, guide=guide, num_samples=2, return_sites=NAMES)()
    rows = torch.stack([rows[name] for name in NAMES], -1)
    assert d.log_prob(rows).isfinite().all() and (rows[:, 1:] == x[1:]).all()


def test_condition_replaces_an_obs_with_holes_and_do_cuts_it_off():
    d = far_from_zero("nade")()
    x = d.sample((4,))
    model = in_a_plate(d, x.index_put((torch.tensor(0), torch.tensor(1)), torch.tensor(nan)))
    trace = poutine.trace(pyro.condition(model, {"mass": x[:, 1]})).get_trace()
    assert_close(trace.log_prob_sum(), d.log_prob(x).sum())
    assert pyro.do(model, {"mass": torch.tensor(5.0)})()["mass"] == 5


def test_a_hole_in_a_node_that_do_sets_follows_the_intervention():
    d = far_from_zero("network")()
    x = d.sample((2,))
    x[:, 1] = torch.tensor([nan, 2500])
    assert in_a_plate(d.do({"mass": 2500.0}), x)()["mass"].tolist() == [2500, 2500]
    soft = in_a_plate(d.do({"mass": dist.Uniform(2000.0, 3000.0)}), x)
    start, _, transforms, _ = initialize_model(soft)
    ends = transforms["mass_unobserved"].inv(torch.tensor([-20.0, 20.0]))
    assert list(start) == ["mass_unobserved"] and ends.round().tolist() == [2000, 3000]


def test_a_helper_site_never_takes_a_columns_name():
    names = ["a", "a_unobserved", "a_observed"]
    with poutine.trace() as traced, pyro.plate("rows", 2):
        ar.FVSBNModule(3)().sample_sites({"a": torch.tensor([1, nan])}, names=names)
    assert set(traced.trace) == {"rows", *names, "a_unobserved_", "a_observed_"}


def test_the_known_cells_beside_a_hole_are_checked():
    with pytest.raises(ValueError, match="site 'x1' was given 2"):
        build("fvsbn")().sample_sites({"x1": torch.tensor([nan, 2])})
