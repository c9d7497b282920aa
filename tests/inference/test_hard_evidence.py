"""Evidence that a cell's own conditional would hardly ever meet."""

import math

import pytest
import torch
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._evidence import Cells
from pyro_ar._inference.answers import mixture
from pyro_ar._inference.marginal import evidence_solvers, log_marginal
from pyro_ar._inference.particles import solver as particles
from pyro_ar._models.base import joint_of
from pyro_ar._variables import Noise
from pyro_ar._variables.quantised import Quantised
from pyro_ar._variables.quantised.nearest import drawable

from .. import reference
from ..samples import build, gaussian, hide

TIGHT = {
    "line": ([[0, 0], [1, 0]], [1, 0.003], 1),
    "two lines": ([[0] * 4, [0] * 4, [1, 0, 0, 0], [0, 1, 0, 0]], [1, 1, 0.01, 0.01], 2),
    "total": ([[0] * 4] * 3 + [[1, 1, 1, 0]], [1, 1, 1, 0.01], 3),
}


@pytest.mark.parametrize("case", TIGHT)
def test_early_real_holes_that_later_cells_pin(case):
    slopes, deviations, holes = TIGHT[case]
    d, covariance = gaussian(slopes, deviations)
    x = d.sample((30,))
    known = torch.distributions.MultivariateNormal(
        0 * x[0, holes:], covariance[holes:, holes:].float()
    )
    x[:, :holes] = nan
    p = ar.posterior(d, x, particles=500)
    assert not p.exact.any()
    assert_close(p.log_evidence, known.log_prob(x[:, holes:]), atol=0.25, rtol=0)


@pytest.mark.parametrize("first", [ar.Real(components=1), ar.Integer(components=1)])
def test_a_hole_with_two_sharp_explanations(first):
    """The second column is 300 |first / 300|, to within 1."""
    b = torch.tensor([0, 0, 0.5, 0, 0, math.log(math.expm1(0.002))])
    V = torch.zeros(6, 2).index_fill(0, torch.tensor(4), 1)
    W, scale = torch.tensor([[1.0, -1], [0, 0]]), torch.tensor([300.0, 300])
    variables = [first, ar.Real(components=1)]
    d = ar.NADE(W, torch.zeros(2), V, b, variables=variables, activation="relu", scale=scale)
    grid = torch.arange(-900, 900, 1.0 if first.discrete else 0.25)
    joint = d.log_prob(torch.stack([grid, torch.full_like(grid, 250)], -1))
    p = ar.posterior(d, torch.tensor([nan, 250]).expand(10, 2), particles=1000)
    assert (p.log_evidence - joint.logsumexp(0) - (grid[1] - grid[0]).log()).abs().max() < 0.3
    assert (p.cdf(0, 0) - 0.5).abs().max() < 0.15


def broken_line(knots, slopes, mean):
    """A normal number, and a broken line through it that is read to within 0.01."""
    knots, slopes = torch.tensor(knots), torch.tensor(slopes)
    W = torch.stack([torch.ones_like(knots), torch.zeros_like(knots)])
    V, direct = torch.zeros(6, len(knots)), torch.zeros(6, 2)
    V[4], direct[4, 0] = slopes.diff(), slopes[0]
    b = torch.tensor([0, mean, math.log(math.e - 1), 0, 0, math.log(math.expm1(0.01))])
    variables = [ar.Real(components=1)] * 2
    return ar.NADE(W, -knots, V, b, variables=variables, activation="relu", direct_weight=direct)


MODES = {  # knots, slopes, the first number's mean, and the reading
    "two": ([0.0], [-1.0, 1], 0, 2.0),
    "two in the tails": ([0.0], [-1.0, 1], 0, 3.3),
    "four": ([-1.0, 0, 1], [-1.0, 1, -1, 1], 0, 1.5),
    "nine to one": ([0.0], [-1.0, 1], 0.55, 2.0),
    "wide and narrow": ([0.0], [-0.5, 10], 0, 1.0),
}


@pytest.mark.filterwarnings("ignore:the effective sample size")
@pytest.mark.parametrize("case", MODES)
def test_over_many_runs_modes_are_weighed_rightly_or_the_ess_is_low(case):
    *line, reading = MODES[case]
    d, grid = broken_line(*line), torch.linspace(-6, 6, 60_001)
    joint = d.log_prob(torch.stack([grid, torch.full_like(grid, reading)], -1))
    mean = joint.softmax(0) @ grid
    deviation = (joint.softmax(0) @ (grid - mean).square()).sqrt()
    p = ar.posterior(d, torch.tensor([nan, reading]).expand(40, 2), particles=600)
    errors = (p.mean[:, 0] - mean) / deviation * p.ess.sqrt()
    assert errors.abs().max() < 5 and errors.square().mean() < 2  # 1 for independent draws
    assert p.ess.median() > 250
    assert (p.log_evidence - joint.logsumexp(0) - math.log(2e-4)).abs().median() < 0.05


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tempering_in_half_precision(dtype):
    module, a = ar.RNADEModule(2, hidden=4, components=2), torch.randn(300)
    module.initialize(torch.stack([a, a + 0.05 * torch.randn(300)], -1))
    evidence = torch.tensor([nan, 1])
    truth = ar.posterior(module(), evidence, particles=500)
    p = ar.posterior(module.to(dtype)(), evidence, particles=500)
    assert_close(p.mean.float(), truth.mean, atol=0.03, rtol=0)
    assert_close(p.log_evidence.float(), truth.log_evidence, atol=0.15, rtol=0)


@pytest.mark.parametrize("reading", [12.0, 1000.0])
def test_evidence_far_in_the_tail_is_reached_or_reported(reading):
    d, covariance = gaussian([[0, 0], [1, 0]], [1, 0.01])
    evidence = torch.tensor([nan, reading])
    if reading > 100:
        with pytest.warns(UserWarning, match="too low to trust"):
            ar.posterior(d, evidence, particles=500)
    else:
        truth = torch.distributions.Normal(0, covariance[1, 1].sqrt()).log_prob(evidence[1])
        assert_close(
            ar.posterior(d, evidence, particles=1000).log_evidence, truth.float(), atol=0.1, rtol=0
        )


def test_a_row_of_many_hidden_states_each_read_with_noise():
    slopes = torch.zeros(24, 24)
    slopes[1::2, ::2], slopes[2::2, :-2:2] = torch.eye(12), 0.8 * torch.eye(11)
    d, covariance = gaussian(slopes, [0.6, 0.1] * 12)
    x, covariance = d.sample((3,)), covariance.float()
    seen = torch.distributions.MultivariateNormal(torch.zeros(12), covariance[1::2, 1::2])
    x[:, ::2] = nan
    p = ar.posterior(d, x, particles=1000)
    assert_close(p.log_evidence, seen.log_prob(x[:, 1::2]), atol=0.15, rtol=0)
    means = x[:, 1::2] @ seen.precision_matrix @ covariance[1::2, ::2]
    assert_close(p.mean[:, ::2], means, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", ["range", "bound", "count", "rounded", "spike", "listed"])
def test_sharp_evidence_on_every_kind_of_number(kind):
    """Against sums over narrow bins of the hidden number, whose masses need no density."""
    shape = {"low": 0.0, "high": 4.0, "knots": (0.0, 4.0), "scores": (-2.0, 2.0)}
    spike = {"spikes": (2.0,), "shares": (0.05,), "widths": (1.0,)}
    variable = {
        "range": ar.Real(),
        "bound": ar.Real(low=2.0),
        "count": ar.Integer(),
        "rounded": Quantised(**shape, **spike, step=0.01, digits=2, width=0.01),
        "spike": Quantised(**shape, **spike),
        "listed": Quantised(**shape, listed=(0.0, 0.5, 1.0, 1.99, 2.0, 2.03, 3.0, 4.0)),
    }[kind]
    variables = {"a": variable, "b": ar.Real(components=1)}
    module = ar.BayesianNetworkModule(variables, [("a", "b")], conditionals={"b": "linear"})
    a = 3 * torch.rand(300).double()
    a = drawable(variable, a + (kind == "bound") * 2 + 0.5)
    module.double().initialize(torch.stack([a, a + 0.02 * torch.randn(300)], -1))
    d, low = module.requires_grad_(False)(), 2.0 if kind == "range" else -math.inf

    grid = torch.arange(1800, 2200).double() / 1000
    rows = torch.stack([grid, torch.full_like(grid, 2.015)], -1)
    start, end = (grid - 4.99999e-4).clamp(min=low), grid + 4.99999e-4
    log_mass = joint_of(d).chains[0].conditional(rows, 0).log_mass_between(start, end)
    joint = log_mass + d.conditional(rows.where(log_mass[:, None] > -math.inf, 2), 1).log_prob(
        rows[:, 1]
    )
    evidence = ar.Evidence(torch.tensor([nan, 2.015]).double(), low=[low, nan])
    p = ar.posterior(d, evidence, particles=3000)
    assert p.log_evidence.item() == pytest.approx(joint.logsumexp(0).item(), abs=0.15)
    drawn = p.sample((3000,))[:, 0]
    assert torch.equal(drawn, drawable(variable, drawn)) and drawn.min() >= low
    for edge in (1.9995, 2.0005, 2.0205):
        truth = joint.softmax(0)[grid < edge].sum().item()
        assert (drawn < edge).float().mean().item() == pytest.approx(truth, abs=0.05)


def test_tempered_estimates_are_unbiased():
    d, covariance = gaussian([[0, 0], [1, 0]], [1, 0.05])
    truth = torch.distributions.Normal(0, covariance[1, 1].sqrt()).log_prob(torch.tensor(1.0))
    with torch.no_grad():
        found = ar.NanMasked(d, particles=16).log_prob(torch.tensor([nan, 1]).expand(600, 2))
    ratio = (found - truth).exp()
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / 600**0.5 < 0.1


def rare_causes(kind, bystanders):
    """Up to four unknowns that matter, weak bystanders, and eight symptoms that are all present."""
    D = 4 + bystanders + 8
    weight, bias = torch.zeros(D, D), torch.zeros(D)
    bias[:4], bias[-8:] = math.log(1e-5), -3
    if kind == "one":
        weight[-8:, 0] = 6
    elif kind == "rivals":
        weight[-8:, :2] = 6
    elif kind == "in doubt":
        weight[-8:, 0] = 1.6
    elif kind == "through a mediator":
        weight[1, 0], bias[1], weight[-8:, 1] = 40, -25, 6
    elif kind == "only together":
        weight[2, :2], bias[:2], bias[2], weight[-8:, 2] = 40, math.log(1e-3), -65, 6
    core = [0, 1, 2, 3, *range(D - 8, D)]
    small = ar.FVSBN(weight[core][:, core], bias[core])
    weight[4:-8, 4:-8] = 0.1 * torch.randn(bystanders, bystanders)
    evidence = torch.tensor([nan] * (D - 8) + [1] * 8)
    return ar.FVSBN(weight, bias), evidence, ar.posterior(small, evidence[core], particles=0)


@pytest.mark.parametrize("bystanders", [16, 150])
@pytest.mark.parametrize(
    "kind", ["one", "rivals", "in doubt", "through a mediator", "only together"]
)
@pytest.mark.slow
def test_rare_causes_among_many_bystanders(kind, bystanders):
    d, evidence, truth = rare_causes(kind, bystanders)
    p = ar.posterior(d, evidence, particles=2000)
    assert not p.exact
    assert_close(p.mean[:4], truth.mean[:4], atol=0.06, rtol=0)
    assert_close(p.log_evidence, truth.log_evidence, atol=0.15, rtol=0)


def test_a_rare_label_under_long_evidence_that_needs_resampling():
    variables = {"cause": ar.Nominal(6), "level": ar.Real(components=1)}
    variables |= {f"s{k}": ar.Binary() for k in range(40)}
    edges = [(f"s{k}", f"s{k + 1}") for k in range(39)] + [("cause", "s39"), ("level", "s39")]
    module = ar.BayesianNetworkModule(variables, edges, conditionals={"s39": "linear"})
    module.requires_grad_(False)
    module.nodes[0].logits[0] = torch.tensor([0, 0, 0, 0, -14, 0])
    for node in module.nodes[3:-1]:
        node.logits[:] = 2.0 * torch.eye(2)
    module.nodes[-1].bias[:], module.nodes[-1].weight[:] = -16, 0
    module.nodes[-1].weight[4] = 20
    evidence = torch.randint(2, (42,)).float()
    evidence[0], evidence[2:-1:2], evidence[-1] = nan, nan, 1
    truth = ar.posterior(module(), evidence, particles=0)  # the level has no effect
    evidence[1] = nan
    assert_close(
        ar.posterior(module(), evidence, particles=3000).probs(0), truth.probs(0), atol=0.08, rtol=0
    )


@pytest.mark.parametrize("sharpness", [0, 4])
def test_with_shared_noise_a_row_scores_the_same_among_any_others(sharpness):
    module = build("mixed").double().requires_grad_(False)
    module.output_bias[-2:] -= sharpness  # the count's scales
    module.output_bias[4:6] -= sharpness  # and the real number's
    joint, solvers = joint_of(module()), evidence_solvers(particles.Sampler(64))
    x = hide(joint.sample(torch.Size([12]), Noise()), 0.4)

    @torch.no_grad()
    def scores(rows, seed=0):
        return log_marginal(joint, Cells(rows), solvers, Noise(seed, shared=True))

    assert not torch.equal(scores(x), scores(x, seed=1))  # so some rows are estimated
    assert_close(scores(x), torch.cat([scores(row[None]) for row in x]))


@pytest.mark.parametrize("room", [0, 10**6])
def test_sampling_reuses_what_fits_in_memory_and_solves_the_rest_again(
    room, particles_only, monkeypatch
):
    monkeypatch.setattr(mixture, "KEPT_NUMBERS", room)
    module, evidence = build("nominal"), torch.tensor([nan, nan, nan, 2])
    p, runs, trial = ar.posterior(module(), evidence), [], particles.Trial
    monkeypatch.setattr(particles, "Trial", lambda *a: runs.append(1) or trial(*a))
    rows = reference.all_rows(module.variables)
    weights = reference.brute_force(rows, module().log_prob(rows), evidence)[1]
    assert reference.chi_square(p.sample((1000,)), rows, weights) > 1e-3
    assert len(runs) == (room == 0)


def test_the_default_particles_shrink_with_the_model_and_progress_shows(capsys):
    counts = [mixture.default_particles(joint_of(ar.NADEModule(D)())) for D in (16, 784)]
    assert counts[0] == 10_000 > counts[1] > 1000
    for progress in (None, False, True):
        ar.posterior(build("binary")(), torch.tensor([nan, 1, nan, 0]), progress=progress)
        assert ("100%" in capsys.readouterr().err) == bool(progress)


def test_mild_evidence_is_not_tempered(monkeypatch):
    monkeypatch.setattr(particles.TemperingPlan, "of", lambda *_: pytest.fail("tempered"))
    d, _ = gaussian(torch.full((3, 3), 0.2).tril(-1), torch.ones(3))
    assert (
        ar.posterior(d, torch.tensor([nan, nan, 0.5]).expand(20, 3), particles=200).ess > 150
    ).all()
