"""Ranges and sets, and every answer about them, against brute force and SciPy."""

import math

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import inf, nan
from torch.testing import assert_close

import pyro_ar as ar

from .. import reference
from ..samples import gaussian, gradients, randomize

FINITE = [ar.Integer(low=1, high=5, components=2), ar.Nominal(3), ar.Binary(), ar.Nominal(4)]
ROWS = reference.all_rows(FINITE, torch.float64)


def finite(kind, order=range(4)):
    order = list(order)
    if kind == "ensemble":
        return ar.EnsembleModule([finite("nade", order), finite("nade", order[::-1])])
    if kind == "network":
        edges = [("abcd"[order[a]], "abcd"[order[b]]) for a, b in [(0, 1), (0, 2), (1, 3), (2, 3)]]
        module = ar.BayesianNetworkModule(dict(zip("abcd", FINITE, strict=True)), edges)
    else:
        module = ar.NADEModule(FINITE, hidden=4, order=order, activation="sigmoid")
    return randomize(module).double()


@st.composite
def evidences(draw):
    """An Evidence of two rows, and which (2, N) of all rows each admits."""
    known, low, high = torch.full((3, 2, 4), nan, dtype=torch.float64)
    allowed = {1: torch.ones(2, 3, dtype=torch.bool)}
    for row in range(2):
        for column, variable in enumerate(FINITE):
            values = st.sampled_from(list(reference.values_of(variable)))
            how = draw(st.sampled_from(["free", "known", "restricted"]))
            if how == "known":
                known[row, column] = draw(values)
            elif how == "restricted" and column == 1:
                allowed[1][row] = torch.isin(
                    torch.arange(3), torch.tensor([draw(values), draw(values)])
                )
            elif how == "restricted" and column != 3:
                bounds = sorted([draw(values), draw(values)])
                low[row, column] = bounds[0] - draw(st.sampled_from([0, 0.5, inf]))
                high[row, column] = bounds[1] + draw(st.sampled_from([0, 0.5, nan]))
    inside = (known[:, None].isnan() | (known[:, None] == ROWS)).all(-1)
    inside &= ~((low[:, None] > ROWS) | (high[:, None] < ROWS)).any(-1)
    inside &= allowed[1][:, ROWS[:, 1].long()]
    if known[:, 3].isnan().all() and draw(st.booleans()):
        allowed[3] = [3, 0]
        inside &= (ROWS[:, 3] == 0) | (ROWS[:, 3] == 3)
    return ar.Evidence(known, low=low, high=high, allowed=allowed), inside


@given(
    st.sampled_from(["nade", "network", "ensemble"]),
    st.permutations(range(4)),
    evidences(),
    evidences(),
)
def test_every_answer_is_exact_in_a_finite_model(kind, order, asked, event):
    torch.manual_seed(0)
    module = finite(kind, order)
    evidence, inside = asked
    joint = module().log_prob(ROWS).where(inside, -inf)
    marginal = ar.NanMasked(module(), particles=0).log_prob(evidence)
    assert_close(marginal, joint.logsumexp(-1))
    assert_close(gradients(marginal.sum(), module), gradients(joint.logsumexp(-1).sum(), module))

    p, weights = ar.posterior(module(), evidence, particles=0), joint.softmax(-1).detach()
    assert p.exact.all()
    assert_close(p.log_evidence, marginal.detach())
    assert_close(p.probability(event[0]), (weights * event[1]).sum(-1))
    assert_close(p.mode, ROWS[joint.argmax(-1)])
    mean = weights @ ROWS[:, 0]
    assert_close(p.mean[:, 0], mean)
    assert_close(p.variance[:, 0], weights @ ROWS[:, 0] ** 2 - mean**2)
    table = weights.view(2, 5, 3, 2, 4)
    assert_close(p.probs([3, 0]), table.sum((2, 3)).mT)
    below = table.sum((2, 3, 4)).cumsum(-1)
    assert_close(p.cdf(0, torch.arange(1.5, 6)[:, None]), below.T)
    assert_close(
        p.quantile(0, [0.2, 0.9]),
        1.0 + (below[..., None] < torch.tensor([0.2, 0.9])).sum(1).double(),
    )
    drawn = (p.sample((20,))[:, :, None] == ROWS).all(-1)
    assert (drawn & inside).any(-1).all()


@pytest.mark.parametrize("kind", ["nade", "ensemble"])
def test_particles_serve_ranges_and_sets(kind, particles_only):
    d = finite(kind)()
    evidence = ar.Evidence(
        torch.tensor([nan, nan, 1, nan]), low=[2, nan, nan, nan], allowed={3: [0, 2]}
    )
    inside = (ROWS[:, 0] >= 2) & (ROWS[:, 2] == 1) & (ROWS[:, 3] % 2 == 0)
    joint = d.log_prob(ROWS).detach().where(inside, -inf)
    p, weights = ar.posterior(d, evidence), joint.softmax(0)
    assert not p.exact
    assert_close(p.log_evidence, joint.logsumexp(0), atol=0.03, rtol=0)
    assert_close(p.probs([0, 3]), weights.view(5, 3, 2, 4).sum((1, 2)), atol=0.02, rtol=0)
    event = ar.Evidence(torch.tensor([nan, 1, nan, nan]), high=[3, nan, nan, nan])
    expected = weights @ ((ROWS[:, 0] <= 3) & (ROWS[:, 1] == 1)).double()
    assert_close(p.probability(event), expected, atol=0.015, rtol=0)
    assert_close(p.mode, ROWS[joint.argmax()])
    assert reference.chi_square(p.sample((1000,)), ROWS, weights) > 1e-3


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("deviations", [0.5, 7])
def test_a_tail_anywhere_in_the_order_in_float32(column, deviations):
    d, _ = gaussian([[0, 0], [0.8, 0]], [1, 0.6])
    low = torch.full((2,), nan)
    low[column] = deviations
    p = ar.posterior(d, ar.Evidence(torch.full((2,), nan), low=low))
    truth = stats.truncnorm(deviations, inf)
    assert p.log_evidence.item() == pytest.approx(stats.norm.logsf(deviations), abs=0.02)
    assert p.mean[column].item() == pytest.approx(truth.mean(), abs=0.02)
    assert p.mean[1 - column].item() == pytest.approx(0.8 * truth.mean(), abs=0.03)
    assert p.variance[column].item() == pytest.approx(truth.var(), rel=0.1)
    np.testing.assert_allclose(p.quantile(column, [0.1, 0.9]), truth.ppf([0.1, 0.9]), atol=0.02)
    assert p.mode[column] == pytest.approx(deviations, abs=0.01)
    assert p.sample((500,))[:, column].min() >= deviations


def test_real_answers_on_both_sides_of_the_evidence():
    d, _ = gaussian([[0, 0, 0], [0.8, 0, 0], [0, 1, 0]], [1, 0.6, 0.5])
    p = ar.posterior(d, torch.tensor([nan, 1.0, nan]))
    before, after = stats.norm(0.8, 0.6), stats.norm(1, 0.5)
    levels, values = [0.025, 0.5, 0.975], torch.tensor([-0.5, 0.7, 2.0])
    np.testing.assert_allclose(p.quantile(0, levels), before.ppf(levels), atol=0.06)
    np.testing.assert_allclose(p.cdf(0, values), before.cdf(values), atol=0.02)
    np.testing.assert_allclose(p.variance, [0.36, 0, 0.25], rtol=0.06)
    np.testing.assert_allclose(p.mode, [0.8, 1, 1], atol=0.01)
    assert p.cdf(1, values).tolist() == [0, 0, 1] and p.quantile(1, 0.3) == 1
    np.testing.assert_allclose(p.quantile(2, levels), after.ppf(levels), atol=3e-3)
    for column, truth in [(0, before), (2, after)]:
        low = torch.full((2, 3), nan)
        low[:, column] = torch.tensor(truth.isf([0.3, 1e-9]))
        found = p.probability(ar.Evidence(torch.full((3,), nan), low=low))
        np.testing.assert_allclose(found, [0.3, 1e-9], rtol=0.06)


def test_a_cell_with_known_ancestors_has_exact_quantiles():
    d, _ = gaussian([[0, 0], [2, 0]], [1, 0.5])
    p = ar.posterior(d, torch.tensor([[1, nan], [-3, nan]]), particles=200)
    expected = stats.norm([[2], [-6]], 0.5).ppf([1e-8, 0.5, 0.9])
    np.testing.assert_allclose(p.quantile(1, [1e-8, 0.5, 0.9]), expected, atol=1e-4)
    np.testing.assert_allclose(
        p.cdf(1, -8.0), stats.norm([2, -6], 0.5).cdf(-8), rtol=1e-3, atol=1e-30
    )


def test_an_unbounded_integer_in_a_finite_range_or_a_set_is_exact():
    d = randomize(ar.NADEModule([ar.Integer(components=2), ar.Binary()], hidden=3)).double()()
    rows = torch.stack([torch.arange(-3.0, 5), torch.ones(8)], -1).double()
    joint = d.log_prob(rows).detach()
    for options, kept in [
        ({"low": [-3.5, nan], "high": [4, nan]}, slice(None)),
        ({"allowed": {0: {-3, 0, 4}}}, [0, 3, 7]),
    ]:
        p = ar.posterior(d, ar.Evidence(torch.tensor([nan, 1]), **options), particles=0)
        assert_close(p.log_evidence, joint[kept].logsumexp(0))
        assert_close(p.mean, joint[kept].softmax(0) @ rows[kept])


def test_a_network_eliminates_under_ranges_on_real_leaves_and_finds_its_mode():
    names = [f"n{k}" for k in range(30)]
    variables = dict.fromkeys(names, ar.Binary()) | {"y": ar.Real(components=2)}
    edges = [*zip(names, [*names[1:], "y"], strict=True)]
    d = (
        randomize(ar.BayesianNetworkModule(variables, edges, hidden=3))
        .double()
        .requires_grad_(False)()
    )
    both = torch.arange(2.0)[:, None].expand(2, 31).double()
    steps = [d.conditional(both, name).log_prob(torch.arange(2.0)[:, None]).T for name in names]
    unknown = torch.full((31,), nan)
    forward = steps[0][0].exp()
    for step in steps[1:]:
        forward = forward @ step.exp()
    high = unknown.clone().index_fill(0, torch.tensor(30), -1)
    found = ar.NanMasked(d, particles=0).log_prob(ar.Evidence(unknown, high=high))
    assert_close(found, (forward @ d.conditional(both, "y").cdf(torch.tensor(-1.0))).log())

    best = steps[0][0]  # Viterbi
    for step in steps[1:]:
        best = (best[:, None] + step).amax(0)
    best = best + d.conditional(both, "y").log_prob(torch.tensor(-1.0))
    assert_close(d.log_prob(ar.posterior(d, high, particles=0).mode), best.max())


def test_impossible_rows_and_points():
    d = finite("nade")()
    known = torch.tensor([[2, nan, nan, nan], [nan] * 4, [nan] * 4])
    low = torch.tensor([3, 9, 4])[:, None] * torch.tensor([1, nan, nan, nan])
    p = ar.posterior(d, ar.Evidence(known, low=low, high=low + torch.tensor([[1], [1], [0]])))
    assert p.log_evidence[:2].isneginf().all() and not p.probs(2)[:2].any()
    assert_close(p.log_evidence[2], ar.posterior(d, low[2]).log_evidence)
    for ask in (p.sample, lambda: p.mode):
        with pytest.raises(ValueError, match="row 0 has probability zero"):
            ask()
    real, _ = gaussian([[0]], [1])
    point = ar.Evidence(torch.tensor([nan]), low=0.3, high=0.3)
    assert_close(ar.NanMasked(real).log_prob(point), real.log_prob(torch.tensor([0.3])))


@pytest.mark.parametrize("elbo", [pyro.infer.Trace_ELBO, pyro.infer.TraceGraph_ELBO])
def test_evidence_in_a_subsampled_plate(elbo):
    module = finite("nade")
    low = torch.arange(1.0, 5)[:, None] * torch.tensor([1, nan, nan, nan])
    evidence = ar.Evidence(
        torch.tensor([nan, nan, 1, nan]), low=low, allowed={1: torch.rand(4, 3) < 2}
    )

    def model():
        with pyro.plate("rows", 4, subsample=torch.tensor([1, 3])) as rows:
            pyro.sample("x", ar.NanMasked(ar.register("m", module)()), obs=evidence[rows])

    expected = 2 * ar.posterior(module(), evidence).log_evidence[1::2].sum()
    assert elbo().loss_and_grads(model, lambda: None) == pytest.approx(-expected.item())
    assert module.output_bias.grad.any()


def test_evidence_under_an_enumerated_class():
    module = randomize(ar.NADEModule([ar.Real()], hidden=2, context_features=1))
    low = torch.tensor([[0.5], [1.0], [-2.0]])

    def model():
        with pyro.plate("rows", 3):
            z = pyro.sample("z", pyro.distributions.Bernoulli(0.5), infer={"enumerate": "parallel"})
            pyro.sample(
                "x", ar.NanMasked(module(z[..., None])), obs=ar.Evidence(low * nan, low=low)
            )

    above = 1 - module(torch.tensor([[0.0], [1.0]])).conditional(low[0], 0).cdf(low)
    loss = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda: None)
    assert loss == pytest.approx(-above.mean(-1).log().sum().item(), rel=1e-4)


def test_evidence_can_be_observed_in_a_model_that_is_rendered():
    module = ar.RNADEModule(2, hidden=2, context_features=1)
    evidence = ar.Evidence(torch.tensor([[0.5, nan], [nan, nan]]), low=[nan, 1.0])

    def model():
        shift = pyro.sample("shift", pyro.distributions.Normal(0.0, 1.0))
        with pyro.plate("rows", 2):
            pyro.sample("x", ar.NanMasked(module(shift[None])), obs=evidence)

    assert "shift -> x" in pyro.render_model(model).source
    assert "shift" in pyro.infer.inspect.get_dependencies(model)["prior_dependencies"]["x"]


def test_quantiles_at_0_and_1_are_the_ends_of_what_the_evidence_allows():
    variables = [ar.Real(), ar.Integer(low=0), ar.Integer(), ar.Real(high=9)]
    d = ar.NADEModule(variables, hidden=2)()
    known = torch.tensor([[nan, nan, nan, 0.5], [0.25, nan, nan, nan], [nan, nan, 7, nan]])
    evidence = ar.Evidence(
        known, low=[nan, nan, nan, -1], high=[nan, 4.5, nan, nan], allowed={2: [0, 1]}
    )
    p = ar.posterior(d, evidence, particles=1000)
    ends = torch.stack([p.quantile(column, [0, 1]) for column in range(4)], 1)
    assert ends[0].tolist() == [[-math.inf, math.inf], [0, 4], [0, 1], [0.5, 0.5]]
    assert ends[1].tolist() == [[0.25, 0.25], [0, 4], [0, 1], [-1, 9]]
    assert not ends[2].any()  # the row is impossible
    assert d.conditional(known[1], 0).icdf([0, 1]).tolist() == [-math.inf, math.inf]


def test_every_answer_about_no_rows():
    p = ar.posterior(finite("nade")(), torch.zeros(0, 4))
    answers = p.quantile(0, [0.5]), p.cdf(0, 2), p.mode, p.variance, p.probs([1, 2])
    assert [answer.shape for answer in answers] == [(0, 1), (0,), (0, 4), (0, 4), (0, 3, 2)]


def test_a_conditional_is_the_models_own_term():
    for kind in ("nade", "network"):
        d = finite(kind, [2, 0, 3, 1])()
        x = d.sample((6,))
        for column in range(4):
            hidden = x.index_fill(1, d.order[d.order.tolist().index(column) :], nan)
            found = d.conditional(hidden, column).log_prob(x[:, column])
            assert_close(found, d.log_prob_by_variable(x)[:, column])
    assert d.conditional(x, "b").mean.isnan().all()
    terms = [d.conditional(x, column).log_prob(x[:, column]) for column in d.order]
    assert_close(sum(terms), d.log_prob(x))


def test_an_ensembles_conditional_weighs_its_members_by_the_earlier_cells():
    d = ar.Ensemble([finite("nade", [1, 0, 2, 3])(), finite("nade", [1, 0, 2, 3])()])
    x = torch.tensor([nan, 2, nan, nan])
    p, conditional = ar.posterior(d, x), d.conditional(x, 0)
    assert_close(conditional.log_prob(conditional.enumerate_support()).exp(), p.probs(0))
    assert_close((conditional.mean, conditional.variance), (p.mean[0], p.variance[0]))
    assert conditional.icdf(torch.tensor(0.6)) == p.quantile(0, 0.6)
    drawn = conditional.sample((3000,))[:, None]
    assert reference.chi_square(drawn, torch.arange(1, 6)[:, None], p.probs(0)) > 1e-3
    with pytest.raises(ValueError, match="one order"):
        finite("ensemble")().conditional(x, 0)


def ask(**options):
    variables = {"age": ar.Integer(low=0), "job": ar.Nominal(3), "pay": ar.Real()}
    d = ar.BayesianNetworkModule(variables, [("age", "pay")], hidden=2)()
    return ar.posterior(d, ar.Evidence(torch.full((3,), nan), **options), particles=200)


@pytest.mark.parametrize(
    "message, call",
    [
        ("'pay' an empty range, from 2 to 1", lambda: ask(low=[0, nan, 2], high=[9, nan, 1])),
        ("'job' a set with no allowed value", lambda: ask(allowed={"job": []})),
        ("'job' a set with no", lambda: ask(allowed={1: torch.zeros(3, dtype=torch.bool)})),
        ("range for node 'job'", lambda: ask(low=1)),
        ("lists 3 for node 'job'", lambda: ask(allowed={"job": [3]})),
        ("2 flags for node 'job'", lambda: ask(allowed={"job": torch.ones(2, dtype=torch.bool)})),
        ("set of values for node 'pay'", lambda: ask(allowed={"pay": [1.0]})),
        ("unknown node 'sex'", lambda: ask(allowed={"sex": [1]})),
        ("do not broadcast", lambda: ask(low=[1, 2])),
        ("value for node 'pay'", lambda: ask().probability(ar.Evidence(torch.ones(3)))),
        ("ordered values, but node 'job'", lambda: ask().quantile("job", 0.5)),
        ("q must be between 0 and 1, found 95", lambda: ask().quantile("pay", 95)),
        ("different columns", lambda: ask().probs(["job", "job"])),
        ("column 0 of x holds nan", lambda: finite("nade")().conditional(ROWS * math.nan, 1)),
    ],
)
def test_errors(message, call):
    with pytest.raises(ValueError, match=message):
        call()
