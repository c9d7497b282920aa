"""What a user does with the result of ``fit_guide``: draws, ArviZ and the verdict."""

import math
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import config_enumerate
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._pyro.fitting.diagnostics import doubt_about
from pyro_ar._pyro.fitting.draws import Draws, Particles, Trained

Y = torch.tensor([0.3, 1.4, -0.6, 0.9, 2.0])
MEAN, DEVIATION = Y.sum().item() / 6, 6**-0.5  # of the level


def level_model(batch=None):
    level = pyro.sample("level", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", 5, subsample_size=batch) as rows:
        pyro.deterministic("residual", Y[rows] - level)
        pyro.sample("y", dist.Normal(level, 1.0), obs=Y[rows])


def fixed_guide(loc, scale):
    return lambda *_: pyro.sample("level", dist.Normal(loc, scale))


def judged(model, guide, *args):
    return ar.fit_guide(model, guide, *args, steps=1, progress=False)


@pytest.mark.parametrize("batch", [None, 2])
def test_resampling_mends_a_rough_guide_and_plates_come_whole(batch):
    draws = judged(level_model, fixed_guide(0.0, 1.0), batch).sample(3000)
    assert list(draws) == ["level", "residual"]
    assert draws["level"].mean() == pytest.approx(MEAN, abs=0.03)
    assert draws["level"].std() == pytest.approx(DEVIATION, abs=0.03)
    assert_close(draws["residual"], Y - draws["level"][:, None])


def test_weights_that_cannot_be_trusted_leave_the_draws_alone_and_the_warning_says_how_far():
    with pytest.warns(UserWarning, match=r"move 'level' by about (19|2[0-3]) dev.*one AutoNADE"):
        result = judged(level_model, fixed_guide(MEAN + 21 * DEVIATION, DEVIATION))
    assert len(result.sample(50)["level"].unique()) == 50


def test_sites_that_were_summed_out_are_drawn_jointly():
    @config_enumerate
    def model():
        level = pyro.sample("level", dist.Normal(0.0, 1e-3))
        with pyro.plate("rows", 5, subsample_size=3) as rows:
            on = pyro.sample("on", dist.Bernoulli(0.3))
            copy = pyro.sample("copy", dist.Categorical(torch.eye(2)[on.long()]))
            pyro.sample("y", dist.Normal(level + copy, 1.0), obs=Y[rows])

    draws = judged(model, fixed_guide(0.0, 1e-3)).sample(3000)
    assert_close(draws["on"].mean(0), (math.log(3 / 7) + Y - 0.5).sigmoid(), atol=0.035, rtol=0)
    assert torch.equal(draws["on"].long(), draws["copy"])


def test_latents_in_a_subsampled_plate_come_whole_and_share_the_global_ones():
    def program(scale):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 5, subsample_size=2) as rows:
            pyro.sample("z", dist.Normal(level + 100 * rows, scale))

    draws = judged(lambda: program(1.0), lambda: program(0.1)).sample(1000)
    errors = draws["z"] - draws["level"][:, None] - 100 * torch.arange(5)
    assert_close(errors.T.cov(), 0.01 * torch.eye(5), atol=0.002, rtol=0)


def test_a_later_fit_and_a_cleared_store_do_not_change_the_draws():
    def model(y):
        pyro.deterministic("shown", pyro.param("shift", lambda: y))
        pyro.sample("y", dist.Normal(pyro.sample("level", dist.Normal(y, 1.0)), 1.0), obs=y)

    first = judged(model, AutoDelta(model), torch.tensor(50.0))
    pyro.clear_param_store()
    judged(model, AutoDelta(model), torch.tensor(-50.0))
    assert all(own.item() == pytest.approx(50, abs=2) for own in first.sample(1).values())


def test_a_guide_that_branches_is_judged_but_gives_no_stacked_draws():
    def program():
        if pyro.sample("coin", dist.Bernoulli(0.5)):
            pyro.sample("z", dist.Normal(0.0, 1.0))

    result = judged(program, program)
    assert result.log_evidence == pytest.approx(0, abs=1e-6)
    with pytest.raises(ValueError, match="change between runs"):
        result.sample(1)


def test_a_pickled_result_keeps_its_figures_and_says_that_it_cannot_draw():
    result = judged(level_model, fixed_guide(MEAN, DEVIATION))
    other = pickle.loads(pickle.dumps(result))
    assert other == result
    with pytest.raises(ValueError, match="holds no model"):
        other.sample(1)
    with pytest.raises(ValueError, match="n must be at least 1"):
        result.sample(0)


@pytest.mark.parametrize("batch", [None, 2])
def test_arviz_gets_plates_as_dimensions_and_each_rows_likelihood(batch):
    pytest.importorskip("arviz_base")
    tree = judged(level_model, fixed_guide(MEAN, DEVIATION), batch).to_arviz(10)
    level = torch.tensor(tree["posterior"]["level"].values)
    pointwise = tree["log_likelihood"]["y"]
    assert pointwise.dims == tree["posterior"]["residual"].dims == ("chain", "draw", "rows")
    assert_close(torch.tensor(pointwise.values), dist.Normal(level[..., None], 1.0).log_prob(Y))
    assert tree["observed_data"]["y"].values.tolist() == Y.tolist()


@pytest.mark.filterwarnings("ignore:the guide cannot be trusted")
def test_arviz_gets_no_masked_cell():
    def model():
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 5), pyro.poutine.mask(mask=Y > 0.5):
            pyro.sample("y", dist.Normal(level, 1.0), obs=Y)

    pytest.importorskip("arviz_base")
    tree = judged(model, AutoNormal(model)).to_arviz(10)
    assert tree["log_likelihood"]["y"].shape == (1, 10, 3)
    assert tree["observed_data"]["y"].values.tolist() == Y[Y > 0.5].tolist()


def test_arviz_takes_data_that_are_wider_than_their_distribution():
    def model():
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(level[..., None], 1.0).to_event(1), obs=Y)

    pytest.importorskip("arviz_base")
    tree = judged(model, fixed_guide(MEAN, DEVIATION)).to_arviz(10)
    assert tree["observed_data"]["y"].values.tolist() == Y.tolist()


def verdict(particles=None, log_weights=None, **options):
    """On a standard normal guide in 100 dimensions, whose weights have degenerated."""
    values = {"a": torch.randn(4000, 99), "b": torch.randn(4000)}
    draws = Draws(values, 5 * torch.randn(4000).double() if log_weights is None else log_weights)
    return doubt_about(Trained([], draws, None, particles=particles, **options))


def test_the_verdict_is_quiet_where_mixed_particles_agree_with_the_guide():
    same = {"a": torch.randn(4000, 99), "b": torch.randn(4000)}
    assert verdict(Particles(same, [])) is None
    assert "wrong in 'b', where they hardly moved" in verdict(Particles(same, ["b"]))
    doubt = verdict(Particles(same | {"b": 2 * same["b"]}, []), is_nade=True)
    assert "make 'b' 2.0 times wider" in doubt and "'a'" not in doubt and "AutoNADE" not in doubt


def test_the_verdict_does_not_take_the_noise_of_uneven_weights_for_an_error():
    assert "move no mean by over" in verdict()
    assert verdict(log_weights=torch.zeros(4000).double()) is None
