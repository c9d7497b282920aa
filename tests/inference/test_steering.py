"""Evidence that a cell's own conditional would hardly ever meet."""

import math

import pytest
import torch
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._evidence import Cells
from pyro_ar._inference import answers, findings, particles
from pyro_ar._inference.marginal import evidence_solvers, log_marginal
from pyro_ar._inference.population import Population
from pyro_ar._models.base import joint_of
from pyro_ar._variables import Noise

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


@pytest.mark.filterwarnings("ignore:NanMasked is estimating")
def test_steered_estimates_are_unbiased():
    d, covariance = gaussian([[0, 0], [1, 0]], [1, 0.05])
    truth = torch.distributions.Normal(0, covariance[1, 1].sqrt()).log_prob(torch.tensor(1.0))
    with torch.no_grad():
        found = ar.NanMasked(d, particles=16).log_prob(torch.tensor([nan, 1]).expand(2000, 2))
    ratio = (found - truth).exp()
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / 2000**0.5 < 0.1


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


def test_mass_that_only_a_pilot_found_is_reported(monkeypatch):
    pilot = particles.pilot
    monkeypatch.setattr(particles, "pilot", lambda *a, **k: pilot(*a, **k)._replace(proposal=None))
    d, evidence, _ = rare_causes("one", 16)
    with pytest.warns(UserWarning, match="too low to trust"):
        assert ar.posterior(d, evidence, particles=500).ess == 1


def test_with_shared_noise_a_row_scores_the_same_among_any_others():
    joint, solvers = joint_of(build("mixed").double()()), evidence_solvers(particles.Sampler(64))
    x = hide(joint.sample(torch.Size([12]), Noise()), 0.4)

    @torch.no_grad()
    def scores(rows):
        return log_marginal(joint, Cells(rows), solvers, Noise(0, shared=True))

    assert scores(x).estimated
    assert_close(scores(x).log_prob, torch.cat([scores(row[None]).log_prob for row in x]))


@pytest.mark.parametrize("room", [0, 10**6])
def test_sampling_reuses_what_fits_in_memory_and_solves_the_rest_again(
    room, particles_only, monkeypatch
):
    monkeypatch.setattr(findings, "KEPT_NUMBERS", room)
    module, evidence = build("nominal"), torch.tensor([nan, nan, nan, 2])
    p, runs, pilot = ar.posterior(module(), evidence), [], particles.pilot
    monkeypatch.setattr(particles, "pilot", lambda *a, **k: runs.append(1) or pilot(*a, **k))
    rows = reference.all_rows(module.variables)
    weights = reference.brute_force(rows, module().log_prob(rows), evidence)[1]
    assert reference.chi_square(p.sample((1000,)), rows, weights) > 1e-3
    assert len(runs) == (room == 0)


def test_the_default_particles_shrink_with_the_model_and_progress_shows(capsys):
    counts = [answers.default_particles(joint_of(ar.NADEModule(D)())) for D in (16, 784)]
    assert counts[0] == 10_000 > 3 * counts[1] > 3000
    for progress in (None, False, True):
        ar.posterior(build("binary")(), torch.tensor([nan, 1, nan, 0]), progress=progress)
        assert ("100%" in capsys.readouterr().err) == bool(progress)


def test_mild_real_holes_pay_for_a_small_pilot_only(monkeypatch):
    d, _ = gaussian(torch.full((3, 3), 0.2).tril(-1), torch.ones(3))
    counts, run = [], Population.run

    def counted(population, *arguments):
        counts.append(len(population.x))
        run(population, *arguments)

    monkeypatch.setattr(Population, "run", counted)
    with pytest.warns(UserWarning, match="NanMasked is estimating"):
        ar.NanMasked(d, particles=64).log_prob(torch.tensor([nan, nan, 0.5]))
    assert counts == [16, 64]
