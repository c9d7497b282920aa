"""LeaveOneOutELBO against exact gradients.

With two particles and a few binary latents, every outcome of a step can be listed. Weighting each
outcome's gradient by its probability gives the estimator's exact mean, with no sampling error.
"""

import itertools
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from pyro.ops.provenance import detach_provenance
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample

import pyro_ar as ar

both_modes = pytest.mark.parametrize("vectorize", [False, True], ids=["sequential", "vectorized"])
DATA = torch.tensor([0.3, 1.4, -0.6])


class Script(Messenger):
    """Dictates every random choice, and keeps the log-probability of the choices made.

    A standard normal is -1 or 1, which gives the exact mean of a cubic in it.
    """

    def __init__(self, choices):
        super().__init__()
        self.choices, self.counts, self.log_prob = choices, [], torch.zeros(())

    def choose(self, count):
        step = len(self.counts)
        self.counts.append(count)
        return self.choices[step] if step < len(self.choices) else 0

    def bits(self, shape):
        return torch.tensor([float(self.choose(2)) for _ in range(math.prod(shape))]).view(shape)

    def _pyro_sample(self, msg):
        fn = msg["fn"]
        if msg["value"] is not None or site_is_subsample(msg):
            return
        msg["value"] = self.bits(fn.shape())
        if fn.has_rsample:
            msg["value"] = fn.loc + fn.scale * (2 * msg["value"] - 1)
            self.log_prob = self.log_prob - msg["value"].numel() * math.log(2)
        else:
            self.log_prob = self.log_prob + detach_provenance(fn.log_prob(msg["value"])).sum()


def outcomes(work):
    """The probability and the result of each way in which ``work`` can go."""
    choices = []
    while True:
        with Script(choices) as script:
            result = work()
        yield script.log_prob.exp(), result
        choices = choices + [0] * (len(script.counts) - len(choices))
        while choices and choices[-1] == script.counts[len(choices) - 1] - 1:
            choices.pop()
        if not choices:
            return
        choices[-1] += 1


def gradient(loss):
    params = [p for _, p in sorted(pyro.get_param_store().named_parameters())]
    grads = torch.autograd.grad(loss, params, allow_unused=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])


def exact_loss(model, guide):
    def log_ratio():
        q = poutine.trace(guide).get_trace()
        p = poutine.trace(poutine.replay(model, q)).get_trace()
        return q.log_prob_sum() - p.log_prob_sum()

    return sum(probability * ratio for probability, ratio in outcomes(log_ratio))


def mean_estimate(elbo, model, guide):
    def step():
        loss = elbo.differentiable_loss(model, guide)
        return torch.cat([loss.detach()[None], gradient(loss)])

    elbo.differentiable_loss(model, guide)  # lets it learn the guide's structure
    with pyro.validation_enabled(False):  # for speed
        return sum(probability.detach() * estimate for probability, estimate in outcomes(step))


def coin(name, shape=(), shift=0.0):
    logits = pyro.param(f"{name} logits", lambda: torch.randn(shape))
    return pyro.sample(name, dist.Bernoulli(logits=logits + shift))


def observe(name, mean, value):
    slope = pyro.param("slope", torch.tensor(1.3))  # a parameter of the model
    pyro.sample(name, dist.Normal(slope * mean, 0.7), obs=value)


def prior(name):
    return pyro.sample(name, dist.Bernoulli(logits=pyro.param("prior", torch.tensor(-0.4))))


def nade_site():
    nade, prior_nade = ar.NADEModule(2, hidden=3), ar.NADEModule(2, hidden=2)
    for parameter in [*nade.parameters(), *prior_nade.parameters()]:
        parameter.data.normal_()

    def model():
        z = pyro.sample("z", ar.register("p", prior_nade)())
        observe("x", z[..., 0] - 2 * z[..., 1], DATA[0])

    return model, lambda: pyro.sample("z", ar.register("q", nade)())


def plate(handler=lambda: poutine.scale(scale=1.0), subsample=None):
    nade = ar.NADEModule(1, hidden=2, context_features=1)
    size = 2 if subsample is None else 3

    def model():
        with pyro.plate("rows", size, subsample=subsample, dim=-1) as rows, handler():
            z = pyro.sample("z", dist.Bernoulli(0.3).expand([1]).to_event(1))
            observe("x", z[..., 0], DATA[rows])

    def guide():
        with pyro.plate("rows", size, subsample=subsample, dim=-1) as rows, handler():
            pyro.sample("z", ar.register("q", nade)(DATA[rows, None]))

    return model, guide


def subsampled():
    return plate(subsample=torch.tensor([2, 0]))


def scaled():
    return plate(lambda: poutine.scale(scale=torch.tensor([0.2, 3.0])))


def masked():
    return plate(lambda: poutine.mask(mask=torch.tensor([False, True])))


def global_then_rows():
    def model():
        g = prior("g")
        with pyro.plate("rows", 2, dim=-1):
            observe("x", prior("z") * (1 + g), DATA[:2])

    def guide():
        g = coin("g")
        with pyro.plate("rows", 2, dim=-1):
            coin("z", (2,), g)

    return model, guide


def rows_then_global():
    """The guide's global site reads the rows, which ties each row's choice to the others' data."""

    def guide():
        with pyro.plate("rows", 2, dim=-1):
            z = coin("z", (2,))
        coin("g", shift=2 * z.sum(-1, keepdim=z.dim() > 1))

    return global_then_rows()[0], guide


def rows_feed_another_plate():
    def model():
        with pyro.plate("features", 2, dim=-1):
            z = prior("z")
        with pyro.plate("rows", 2, dim=-1):
            observe("x", z.prod(-1, keepdim=True), DATA[:2])

    def guide():
        with pyro.plate("features", 2, dim=-1):
            coin("z", (2,))

    return model, guide


def nested_plates():
    def model():
        with pyro.plate("groups", 2, dim=-1):
            z = prior("z")
            with pyro.plate("rows", 3, subsample=torch.tensor([0, 2]), dim=-2) as rows:
                observe("x", z, DATA[rows, None] * DATA[:2])

    def guide():
        with pyro.plate("groups", 2, dim=-1):
            coin("z", (2,))

    return model, guide


def nested_latents():
    def program(site):
        with pyro.plate("groups", 1, dim=-1):
            g = site("g", (1,), 0.0)
            with pyro.plate("rows", 2, dim=-2):
                z = site("z", (2, 1), g)
                if site is not coin:
                    observe("x", z - g, DATA[:2, None])

    return lambda: program(lambda name, *_: prior(name)), lambda: program(coin)


def sequential_plate():
    def model():
        rows = pyro.plate("rows", 2)
        z = [prior(f"z{i}") for i in rows]
        for i in rows:
            observe(f"x{i}", z[i], DATA[i])
        observe("y", z[0] * z[1], DATA[2])

    return model, lambda: [coin(f"z{i}") for i in pyro.plate("rows", 2)]


def chain_in_a_sequential_plate():
    def model():
        z = torch.tensor(0.0)
        for i in pyro.plate("rows", 2):
            z = z + prior(f"z{i}")
            observe(f"x{i}", z, DATA[i])

    return model, sequential_plate()[1]


def normal(name, shift=0.0):
    loc, scale = pyro.param("loc", torch.tensor(0.4)), pyro.param("scale", torch.tensor(0.8))
    return pyro.sample(name, dist.Normal(loc + shift, scale))


def pathwise_then_score():
    def model():
        w = pyro.sample("w", dist.Normal(0.0, 1.0))
        z = pyro.sample("z", dist.Bernoulli(0.3).expand([1]).to_event(1))
        observe("x", w * z[..., 0], DATA[0])

    nade = ar.NADEModule(1, hidden=2, context_features=1)
    return model, lambda: pyro.sample("z", ar.register("q", nade)(normal("w")[..., None]))


def score_then_pathwise():
    def model():
        observe("x", prior("z") * pyro.sample("w", dist.Normal(0.0, 1.0)), DATA[0])

    return model, lambda: normal("w", coin("z"))


def auxiliary_site():
    def guide():
        logits = pyro.param("a logits", torch.tensor(0.6))
        a = pyro.sample("a", dist.Bernoulli(logits=logits), infer={"is_auxiliary": True})
        pyro.sample("z", dist.Delta(1 - a))

    class Deltas(Messenger):
        def _pyro_sample(self, msg):
            if msg["name"] == "z":
                msg["value"] = msg["fn"].v

    return lambda: observe("x", prior("z"), DATA[0]), Deltas()(guide)


def branches():
    def model():
        if prior("a"):
            observe("x", prior("b"), DATA[0])

    return model, lambda: coin("a") and coin("b")


SETTINGS = [
    nade_site,
    plate,
    subsampled,
    scaled,
    masked,
    global_then_rows,
    rows_then_global,
    rows_feed_another_plate,
    nested_plates,
    nested_latents,
    sequential_plate,
    chain_in_a_sequential_plate,
    pathwise_then_score,
    score_then_pathwise,
]


def assert_unbiased(model, guide, **options):
    loss = exact_loss(model, guide)
    expected = torch.cat([loss.detach()[None], gradient(loss)])
    assert expected[1:].abs().max() > 0.01
    found = mean_estimate(ar.LeaveOneOutELBO(**options), model, guide)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@both_modes
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.slow
def test_mean_is_the_exact_gradient(setting, vectorize):
    assert_unbiased(*setting(), num_particles=2, vectorize_particles=vectorize)


@both_modes
def test_mean_is_exact_with_more_particles_and_an_auxiliary_site(vectorize):
    assert_unbiased(*auxiliary_site(), num_particles=3, vectorize_particles=vectorize)


def test_mean_is_exact_when_particles_take_different_branches():
    assert_unbiased(*branches(), num_particles=3)


def test_the_check_catches_rows_wrongly_taken_as_independent():
    model, guide = rows_then_global()
    expected = gradient(exact_loss(model, guide))
    assert (mean_estimate(Trace_ELBO(), model, guide)[1:] - expected).abs().max() > 0.01


@both_modes
def test_mean_over_random_subsamples_is_the_full_gradient(vectorize, monkeypatch):
    def programs(batch):
        def model():
            with pyro.plate("rows", 3, subsample_size=batch, dim=-1) as rows:
                observe("x", prior("z"), DATA[rows])

        def guide():
            with pyro.plate("rows", 3, subsample_size=batch, dim=-1) as rows:
                pyro.sample("z", dist.Bernoulli(logits=pyro.param("q", DATA.clone())[rows]))

        return model, guide

    expected = gradient(exact_loss(*programs(None)))
    elbo, means = ar.LeaveOneOutELBO(num_particles=2, vectorize_particles=vectorize), []
    for rows in itertools.combinations(range(3), 2):
        monkeypatch.setattr(torch, "randperm", lambda *_, rows=rows, **__: torch.tensor(rows))
        means.append(mean_estimate(elbo, *programs(2))[1:])
    torch.testing.assert_close(sum(means) / 3, expected)


def test_the_particles_of_a_step_share_a_subsample():
    seen = []

    def model():
        with pyro.plate("rows", 1000, subsample_size=3) as rows:
            seen.append(tuple(rows.tolist()))

    elbo = ar.LeaveOneOutELBO(num_particles=4)
    for _ in range(2):
        assert elbo.loss_and_grads(model, lambda: None) == 0
    assert len(set(seen[:4])) == len(set(seen[4:])) == 1 and seen[0] != seen[4]


def seeded_gradient(elbo, model, guide, *args):
    elbo.differentiable_loss(model, guide, *args)
    pyro.set_rng_seed(1)
    return gradient(elbo.differentiable_loss(model, guide, *args))


@both_modes
@pytest.mark.parametrize("setting", [nade_site, plate, global_then_rows])
def test_a_constant_in_the_log_joint_changes_nothing(setting, vectorize):
    model, guide = setting()

    def shifted():
        model()
        pyro.factor("constant", torch.tensor(-1e7))

    elbo = ar.LeaveOneOutELBO(vectorize_particles=vectorize)
    expected = seeded_gradient(elbo, model, guide)
    torch.testing.assert_close(seeded_gradient(elbo, shifted, guide), expected)


@both_modes
@pytest.mark.parametrize("kind", ["vectorized plate", "sequential plate", "global site last"])
def test_a_row_learns_from_its_own_data_alone(kind, vectorize):
    def program(data, site):
        if kind == "sequential plate":
            for i in pyro.plate("rows", 2):
                site(f"z{i}", (), data[i])
            return
        with pyro.plate("rows", 2, dim=-1):
            site("z", (2,), data)
        if kind == "global site last":
            pyro.sample("g", dist.Normal(0.0, 1.0))

    def model(data):
        program(data, lambda name, _, x: observe(f"{name} x", prior(name), x))

    def guide(data):
        program(data, lambda name, shape, _: coin(name, shape))

    elbo = ar.LeaveOneOutELBO(num_particles=24, vectorize_particles=vectorize)
    before, after = (
        seeded_gradient(elbo, model, guide, torch.tensor([0.2, other]))[-2:] for other in (0.0, 9.0)
    )
    assert before[0] == after[0] != 0 and before[1] != after[1]


def test_a_row_is_spared_the_noise_of_an_earlier_global_site():
    def program(spread, site):
        pyro.sample("weights", dist.Normal(torch.zeros(50), spread).to_event(1))
        with pyro.plate("rows", 2):
            site()

    def model(_):
        program(1.0, lambda: observe("x", prior("z"), DATA[:2]))

    def guide(spread):
        program(spread, lambda: coin("z", (2,)))

    elbo = ar.LeaveOneOutELBO(vectorize_particles=True)
    assert torch.equal(*(seeded_gradient(elbo, model, guide, spread) for spread in (1.0, 9.0)))


@both_modes
@pytest.mark.parametrize("kind", [AutoNormal, AutoNormalMessenger])
def test_a_reparameterised_guide_gets_the_gradient_of_trace_elbo(kind, vectorize):
    def model():
        w = pyro.sample("w", dist.LogNormal(0.0, 1.0))
        with pyro.plate("rows", 3):
            observe("x", w, DATA)

    guide, options = kind(model), {"num_particles": 3, "vectorize_particles": vectorize}
    expected = seeded_gradient(Trace_ELBO(**options), model, guide)
    found = seeded_gradient(ar.LeaveOneOutELBO(**options), model, guide)
    torch.testing.assert_close(found, expected)


@both_modes
@pytest.mark.usefixtures("fused_only")
def test_the_three_methods_agree_and_keep_the_fused_kernel(vectorize):
    model, guide = plate()
    elbo = ar.LeaveOneOutELBO(vectorize_particles=vectorize, max_plate_nesting=1)
    expected = seeded_gradient(elbo, model, guide)
    losses = []
    for method in (elbo.loss, elbo.differentiable_loss, elbo.loss_and_grads):
        pyro.set_rng_seed(1)
        losses.append(method(model, guide))
    assert losses[0] == losses[2] == pytest.approx(losses[1].item())
    params = sorted(pyro.get_param_store().named_parameters())
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for _, p in params]  # as of scales
    torch.testing.assert_close(torch.cat([grad.flatten() for grad in grads]), expected)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"num_particles": 1}, ValueError, "at least 2, found 1"),
        ({"num_particles": 2.5}, TypeError, "num_particles"),
        ({"vectorize_particles": "no"}, TypeError, "vectorize_particles"),
        ({"max_plate_nesting": -1}, ValueError, "max_plate_nesting"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        ar.LeaveOneOutELBO(**options)


@both_modes
def test_only_sites_that_are_hidden_from_the_guide_are_enumerated(vectorize):
    model, guide = global_then_rows()
    elbo = ar.LeaveOneOutELBO(vectorize_particles=vectorize)
    expected = seeded_gradient(elbo, model, guide)
    assert torch.equal(seeded_gradient(elbo, config_enumerate(model), guide), expected)
    in_sequence = config_enumerate(model, default="sequential")
    for pair in [(in_sequence, lambda: None), (model, config_enumerate(guide))]:
        with pytest.raises(ValueError, match=r"site 'g' asks to be enumerated.*TraceEnum_ELBO"):
            elbo.loss_and_grads(*pair)
    assert torch.equal(seeded_gradient(elbo, config_enumerate(model), guide), expected)


def hidden_rows(subsample=None, mask=True):
    def model():
        g = prior("g")
        with pyro.plate("rows", 3, subsample=subsample, dim=-1) as rows, poutine.mask(mask=mask):
            observe("x", g - 2 * prior("k"), DATA[rows])

    return model, lambda: coin("g")


def hidden_parent_of_rows():
    def model():
        k = prior("k")
        with pyro.plate("rows", 2, dim=-1):
            observe("x", pyro.sample("z", dist.Bernoulli(0.2 + 0.6 * k)), DATA[:2])

    return model, pyro.plate("rows", 2, dim=-1)(lambda: coin("z", (2,)))


def hidden_markov_chain():
    def model():
        state = prior("g")
        for t in pyro.markov(range(3)):
            state = pyro.sample(f"k{t}", dist.Bernoulli(0.2 + 0.6 * state))
            observe(f"x{t}", state, DATA[t])

    return model, lambda: coin("g")


@both_modes
@pytest.mark.parametrize(
    "build",
    [
        hidden_rows,
        lambda: hidden_rows(subsample=torch.tensor([2, 0])),
        lambda: hidden_rows(mask=torch.tensor([True, False, True])),
        hidden_parent_of_rows,
        hidden_markov_chain,
    ],
    ids=["rows", "subsampled", "masked", "parent of rows", "Markov chain"],
)
def test_hidden_sites_are_summed_out_as_by_trace_enum_elbo(build, vectorize):
    model, guide = build()
    model = config_enumerate(model)
    reference = TraceEnum_ELBO(max_plate_nesting=1)
    exact = sum(
        probability * loss
        for probability, loss in outcomes(lambda: negative_log_ratio(reference, model, guide))
    )
    elbo = ar.LeaveOneOutELBO(num_particles=2, vectorize_particles=vectorize)
    expected = torch.cat([exact.detach()[None], gradient(exact)])
    torch.testing.assert_close(mean_estimate(elbo, model, guide), expected, atol=1e-4, rtol=1e-4)


def negative_log_ratio(trace_enum_elbo, model, guide):
    """log q(z) - log p(x, z) at one draw, with Pyro's sum over the hidden sites."""
    trace = poutine.trace(guide).get_trace()
    drawn = prune_subsample_sites(trace).iter_stochastic_nodes()
    given = pyro.condition(model, {name: site["value"] for name, site in drawn})
    return trace.log_prob_sum() + trace_enum_elbo.differentiable_loss(given, lambda: None)


def test_sites_that_are_summed_out_together_need_one_scale():
    @config_enumerate
    def model():
        k = prior("k")
        with pyro.plate("rows", 3, subsample_size=2) as rows:
            observe("x", k, DATA[rows])

    with pytest.raises(ValueError, match=r"\['k', 'x'\] are summed out together"):
        ar.LeaveOneOutELBO().loss(model, lambda: None)


def test_a_latent_that_the_guide_lacks_is_refused():
    with pytest.raises(ValueError, match="samples site 'z', but"), pytest.warns(UserWarning):
        ar.LeaveOneOutELBO().loss(global_then_rows()[0], lambda: coin("g"))


def test_an_impossible_draw_is_named_and_spoils_no_parameter():
    def model():
        pyro.factor("ban", prior("z").log())

    svi = SVI(model, lambda: coin("z"), pyro.optim.Adam({}), ar.LeaveOneOutELBO(num_particles=32))
    assert svi.evaluate_loss() == math.inf
    with pytest.raises(ValueError, match="site 'ban' adds -inf"):
        svi.step()
    assert pyro.param("z logits").isfinite() and pyro.param("z logits").grad is None
