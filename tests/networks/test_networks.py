"""Bayesian networks against brute force and closed forms."""

import copy
import functools
import math

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import infer, poutine
from pyro.nn.module import PyroSample, to_pyro_module_
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._inference.exact import elimination

from .. import reference
from ..samples import gradients, hide, randomize

B = ar.Binary()
FINITE = {"d": ar.Nominal(3), "a": B, "b": ar.Integer(low=1, high=3, components=2), "c": B}
EDGES = [("a", "b"), ("a", "c"), ("c", "d"), ("b", "d")]
KINDS = ["table", "linear", "neural"]


def finite(kind, **options):
    conditionals = dict.fromkeys(FINITE, kind)
    return randomize(
        ar.BayesianNetworkModule(FINITE, EDGES, conditionals=conditionals, hidden=4, **options)
    )


@given(st.data(), st.lists(st.integers(1, 3), min_size=1, max_size=6))
def test_elimination_on_any_graph_against_brute_force(data, sizes):
    torch.manual_seed(0)
    names = data.draw(st.permutations([f"n{k}" for k in range(len(sizes))]))
    edges = [(a, b) for a in names for b in names if a < b and data.draw(st.booleans())]
    module = ar.BayesianNetworkModule(
        dict(zip(names, map(ar.Nominal, sizes), strict=True)),
        edges,
        conditionals={name: data.draw(st.sampled_from(KINDS)) for name in names},
        context_features=1,
        hidden=3,
    )
    context, rows = torch.randn(4, 1), reference.all_rows(module.variables)
    d = randomize(module).double()(context)
    evidence = hide(d.sample(), data.draw(st.sampled_from([0, 0.5, 1])))
    p, marginal = ar.posterior(d, evidence), ar.NanMasked(d).log_prob(evidence)
    truths = [
        reference.brute_force(rows, module(c).log_prob(rows), e)
        for c, e in zip(context, evidence, strict=True)
    ]
    log_evidence, weights = map(torch.stack, zip(*truths, strict=True))
    assert p.exact.all()
    assert_close([p.log_evidence, marginal], [log_evidence] * 2)
    assert_close(
        gradients(marginal.sum() + 0 * d.log_prob(rows[0]).sum(), module),
        gradients(log_evidence.sum(), module),
    )
    for column, size in enumerate(sizes):
        assert_close(
            p.probs(column), weights @ (rows[:, column, None] == torch.arange(size)).double()
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [2**22, 1])  # by elimination, and by the shared methods
def test_prior_and_posterior_samples(kind, limit, monkeypatch):
    monkeypatch.setattr(elimination, "MAX_CONTRACTION", limit)
    d, rows = finite(kind)(), reference.all_rows(FINITE.values())
    assert_close(d.log_prob(rows).exp().sum(), torch.tensor(1.0))
    assert reference.chi_square(d.sample((10_000,)), rows, d.log_prob(rows).exp()) > 1e-3
    evidence = torch.tensor([[1, nan, nan, nan], [nan, nan, 2, nan]])
    samples = ar.posterior(d, evidence).sample((5000,))
    for r in range(2):
        assert (
            reference.chi_square(
                samples[:, r], rows, reference.brute_force(rows, d.log_prob(rows), evidence[r])[1]
            )
            > 1e-3
        )


def test_a_complete_graph_of_linear_binary_nodes_is_an_fvsbn():
    names = list("abcd")
    edges = [(a, b) for a in names for b in names if a < b]
    module = randomize(
        ar.BayesianNetworkModule(
            dict.fromkeys(names, B), edges, conditionals=dict.fromkeys(names, "linear")
        )
    )
    weight = torch.stack(
        [torch.cat([node.weight[:, 0], torch.zeros(4 - k)]) for k, node in enumerate(module.nodes)]
    )
    fvsbn, rows = (
        ar.FVSBN(weight, torch.cat([node.bias for node in module.nodes])),
        reference.all_rows([B] * 4),
    )
    assert_close(module().log_prob_by_variable(rows), fvsbn.log_prob_by_variable(rows))


def test_an_intervention_cuts_the_parents_and_keeps_the_column():
    d, rows = finite("neural")(), reference.all_rows(FINITE.values())
    expected = d.log_prob_by_variable(rows)
    expected[:, 3] = (rows[:, 3] == 1).log()
    assert_close(d.do({"c": 1}).log_prob_by_variable(rows), expected)
    both = d.do({"c": torch.tensor([0, 1])})
    assert both.sample()[:, 3].tolist() == [0, 1] and d.batch_shape == ()
    p = ar.posterior(both, torch.tensor([nan, nan, nan, 1]))
    assert p.log_evidence.exp().tolist() == pytest.approx([0, 1], abs=1e-6)
    assert_close(p.probs("a")[1], ar.posterior(d, torch.full((4,), nan)).probs("a"))


def test_much_evidence_does_not_underflow():
    leaves = [f"leaf{k}" for k in range(300)]
    module = ar.BayesianNetworkModule(
        {"root": B} | dict.fromkeys(leaves, B), [("root", leaf) for leaf in leaves]
    ).double()
    module.nodes[0].logits.data = torch.tensor([[0.25, 0.75]]).double().log()
    for node in module.nodes[1:]:
        node.logits.data = torch.tensor([[0, -20.0], [-20, 0]]).double()
    p = ar.posterior(module(), torch.tensor([nan] + [0] * 150 + [1] * 150))
    assert p.log_evidence.item() == pytest.approx(-3000) and p.probs(
        "root"
    ).tolist() == pytest.approx([0.25, 0.75])


def test_real_nodes_are_exact_while_known_and_use_particles_otherwise():
    variables = {"k": ar.Nominal(3), "x": ar.Real(components=2), "y": B, "z": ar.Real()}
    d = randomize(
        ar.BayesianNetworkModule(variables, [("k", "x"), ("x", "y"), ("k", "z")], hidden=4), 0.5
    ).double()()
    p = ar.posterior(
        d,
        torch.tensor(
            [[nan, 0.3, nan, 1], [nan, 0.3, 1, nan], [nan, nan, 1, 1]], dtype=torch.float64
        ),
    )
    assert p.exact.tolist() == [True, False, False]
    grid = torch.linspace(-30, 30, 6001, dtype=torch.float64)
    terms = d.log_prob_by_variable(
        torch.cartesian_prod(torch.arange(3.0).double(), grid, *torch.ones(2, 1).double())
    ).view(3, -1, 4)
    assert_close(p.probs("k")[0], terms[:, 3030, [0, 1, 3]].sum(-1).softmax(0))
    assert_close(
        p.probs("k")[1], terms[:, 3030, :3].sum(-1).softmax(0)
    )  # the unknown leaf has no bearing
    assert_close(p.probs("k")[2], terms.sum(-1).logsumexp(-1).softmax(0), atol=0.02, rtol=0)


def test_a_fitted_table_is_the_smoothed_counts():
    x = torch.tensor([[0, 0]] * 7 + [[0, 1]] * 2 + [[1, 1]] * 3)
    module = ar.BayesianNetworkModule({"a": ar.Nominal(3), "b": B}, [("a", "b")])
    randomize(module)  # so that descent has to find them
    ar.fit(module, x, validation=None, epochs=400, lr=0.1, progress=False)
    found = module().log_prob_by_variable(torch.tensor([[0, 1], [1, 0], [2, 0]])).exp()
    assert_close(
        found,
        torch.tensor([[9.5 / 13.5, 2.5 / 10], [3.5 / 13.5, 0.5 / 4], [0.5 / 13.5, 0.5]]),
        atol=1e-3,
        rtol=0,
    )


def test_a_linear_node_is_least_squares_and_a_neural_one_bends():
    a = 3 + 2 * torch.randn(2000)
    x = torch.stack([a, 10 + 5 * a + 3 * a.abs() + torch.randn(2000)], -1)
    residual = x[:, 1] - torch.tensor(np.polyval(np.polyfit(a, x[:, 1], 1), a))
    for kind, std, tolerance in [("linear", residual.std(), 0.005), ("neural", 1, 0.06)]:
        module = ar.BayesianNetworkModule(
            dict.fromkeys("ab", ar.Real(components=1)), [("a", "b")], conditionals={"b": kind}
        )
        ar.fit(module, x, progress=False)
        entropy = math.log(std * math.sqrt(2 * math.pi * math.e))
        assert -module().log_prob_by_variable(x)[:, 1].mean().item() == pytest.approx(
            entropy, abs=tolerance
        )


@pytest.mark.parametrize("kind", KINDS)
def test_sites_condition_enumerate_and_train(kind):
    module = finite(kind, context_features=1)
    context = torch.randn(5, 1)
    x = module(context).sample()

    def model(obs):
        d = ar.register("net", module)(context)
        with pyro.plate("rows", 5):
            return d.sample_sites(obs=obs)

    trace = poutine.trace(pyro.condition(model, dict(zip(FINITE, x.T, strict=True)))).get_trace({})
    assert_close(trace.log_prob_sum(), module(context).log_prob(x).sum())
    assert list(trace.nodes["_RETURN"]["value"]) == list(FINITE)

    obs, evidence = {"d": x[:, 0].long()}, x.index_fill(1, torch.tensor([1, 2, 3]), nan)
    loss = infer.TraceEnum_ELBO(max_plate_nesting=1).differentiable_loss(
        infer.config_enumerate(model), lambda _: None, obs
    )
    exact = -ar.NanMasked(module(context)).log_prob(evidence).sum()
    assert_close([loss, *gradients(loss, module)], [exact, *gradients(exact, module)])

    rows = reference.all_rows(FINITE.values())
    joint = module(context).log_prob(rows[:, None]).where(rows[:, :1] == x[:, 0], -math.inf)
    decoded = infer.infer_discrete(
        infer.config_enumerate(model), first_available_dim=-2, temperature=0
    )(obs)
    assert torch.equal(torch.stack(list(decoded.values()), -1), rows[joint.argmax(0)])


def test_sites_under_pyro_do_and_render_model():
    d, rows = finite("table")(), reference.all_rows(FINITE.values())

    def model(n=1):
        with pyro.plate("rows", n):
            values = d.sample_sites()
            pyro.sample("reading", pyro.distributions.Normal(values["d"], 1))
        return torch.stack(torch.broadcast_tensors(*values.values()), -1)

    samples = pyro.do(model, {"b": torch.tensor(3.0)})(10_000)
    assert reference.chi_square(samples, rows, d.do({"b": 3}).log_prob(rows).exp()) > 1e-3
    drawn = {
        tuple(line.strip().split(" -> "))
        for line in pyro.render_model(model).source.splitlines()
        if "->" in line
    }
    assert drawn == {*EDGES, ("d", "reading")}


def test_an_autoguide_moves_a_real_node():
    module = ar.BayesianNetworkModule(
        dict.fromkeys("ab", ar.Real(components=1)), [("a", "b")], conditionals={"b": "linear"}
    )
    module.nodes[1].weight.data.fill_(1)
    model = functools.partial(module.requires_grad_(False)().sample_sites, obs={"b": 3.0})
    guide = infer.autoguide.AutoDelta(model)
    svi = infer.SVI(model, guide, pyro.optim.SGD({"lr": 0.2}), infer.Trace_ELBO())
    for _ in range(40):
        svi.step()
    assert guide()["a"].item() == pytest.approx(1.5, abs=1e-3)


@pytest.mark.parametrize("kind", ["linear", "neural"])
def test_every_weight_can_have_a_prior(kind):
    variables = {"root": ar.Real(components=2), "coin": B, "table": B, "child": ar.Integer(low=0)}
    edges = [("root", "child"), ("coin", "table"), ("coin", "child")]
    kinds = dict.fromkeys(["root", "coin", "child"], kind)
    contexts = int(kind == "neural")
    plain = ar.BayesianNetworkModule(
        variables, edges, conditionals=kinds, hidden=2, context_features=contexts
    )
    context = torch.randn(5, 1) if contexts else None
    x = plain(context).expand([5]).sample()
    module = copy.deepcopy(plain)
    to_pyro_module_(module)
    for node in module.nodes:
        for name, value in list(node.named_parameters()):
            prior = pyro.distributions.Normal(0.0, 0.3).expand(value.shape).to_event()
            setattr(node, name, PyroSample(prior))

    def model():
        d = module(context)
        with pyro.plate("rows", 5, dim=-1):
            pyro.sample("x", d, obs=x)

    with pyro.plate("particles", 3, dim=-2):
        trace = poutine.trace(model).get_trace()
    trace.compute_log_prob()
    for name, parameter in plain.named_parameters():
        parameter.data = trace.nodes[name]["value"][2, 0]
    assert_close(trace.nodes["x"]["log_prob"][2], plain(context).log_prob(x))

    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=1), 2, 2, disable_progbar=True)
    mcmc.run()
    assert set(mcmc.get_samples()) == set(dict(plain.named_parameters()))


def test_a_file_may_list_a_roots_empty_weight_as_frozen(tmp_path):
    """As it does if it was written when that weight was a parameter."""
    module = ar.BayesianNetworkModule({"a": ar.Real()}, [])
    module.nodes[0].weight = torch.nn.Parameter(module.nodes[0].weight)
    ar.save(module.requires_grad_(False), tmp_path / "model")
    assert_close(ar.load(tmp_path / "model").state_dict(), module.state_dict())


def network(edges=(), variables=None, **options):
    return ar.BayesianNetworkModule(
        variables or {"a": B, "b": B, "c": B, "r": ar.Real()}, edges, **options
    )


@pytest.mark.parametrize(
    "message, call",
    [
        ("cycle: a -> b -> c -> a", lambda: network([("a", "b"), ("b", "c"), ("c", "a")])),
        ("cycle: a -> a", lambda: network([("a", "a")])),
        ("unknown node 'z'", lambda: network([("a", "z")])),
        ("unknown node 'z'", lambda: network(conditionals={"z": "table"})),
        ("unknown node 'z'", lambda: network()().do({"z": 1})),
        ("'a' -> 'b' is repeated", lambda: network([("a", "b")] * 2)),
        ("a .parent, child. pair", lambda: network(["ab"])),
        ("conditional of node 'a' must be one of", lambda: network(conditionals={"a": "tree"})),
        (
            "'a' cannot be a table: node 'r'",
            lambda: network([("r", "a")], conditionals={"a": "table"}),
        ),
        (
            "4,000,000 cells",
            lambda: network(
                [("a", "b")], dict.fromkeys("ab", ar.Nominal(2000)), conditionals={"b": "table"}
            ),
        ),
        ("node 'a' was given 2, expected 0 or 1", lambda: network()().do({"a": 2})),
        (
            "node 'r' was given nan.*NanMasked",
            lambda: network()().do({"r": torch.tensor([0, nan])}),
        ),
        (
            "node 'a' was given 3",
            lambda: pyro.condition(network()().sample_sites, {"a": torch.tensor(3)})(),
        ),
        ("node 'b' of value holds 2", lambda: network()().log_prob(torch.tensor([0, 2, 0, 0]))),
        (
            "other edges",
            lambda: network([("a", "c")]).load_state_dict(network([("b", "c")]).state_dict()),
        ),
    ],
)
def test_errors(message, call):
    with pytest.raises(ValueError, match=message):
        call()
