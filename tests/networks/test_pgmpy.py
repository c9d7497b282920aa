"""from_pgmpy and to_pgmpy, and the answers of imported networks, checked by pgmpy itself."""

import functools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nan
from torch.testing import assert_close

import pyro_ar as ar

from ..samples import hide
from .test_networks import KINDS, finite

pytest.importorskip("pgmpy")

from pgmpy.factors.discrete import TabularCPD
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork
from pgmpy.utils import get_example_model

example = functools.cache(get_example_model)


def pgmpy_marginal(model, node, row):
    known = {
        n: model.states[n][int(v)] for n, v in zip(model.nodes(), row, strict=True) if not v.isnan()
    }
    return torch.tensor(
        VariableElimination(model).query([node], known, show_progress=False).values
    ).float()


@pytest.mark.parametrize("network", ["asia", "child", "alarm", "hepar2", "win95pts"])
@pytest.mark.parametrize("intervene", [False, True])
def test_marginals_equal_pgmpys(network, intervene):
    model = example(network)
    d, nodes = ar.BayesianNetworkModule.from_pgmpy(model)(), list(model.nodes())
    if intervene:
        node = next(n for n in nodes if model.get_parents(n) and model.get_children(n))
        d, model = d.do({node: 1}), model.do([node])
    evidence = hide(d.sample((3,)), 0.7)
    p = ar.posterior(d, evidence, particles=0)
    assert p.exact.all()
    if intervene:
        evidence[:, nodes.index(node)] = 1
    for r, row in enumerate(evidence):
        for column in row.isnan().nonzero()[:: 1 + len(nodes) // 10, 0].tolist():
            assert_close(
                p.probs(nodes[column])[r],
                pgmpy_marginal(model, nodes[column], row),
                atol=1e-5,
                rtol=0,
            )


def test_imported_zeros_are_impossible_and_survive_training():
    model = example("asia")
    module = ar.BayesianNetworkModule.from_pgmpy(model)
    x, evidence = module().sample((300,)), torch.full((8,), nan)
    evidence[module.names.index("lung")], evidence[module.names.index("either")] = 0, 1  # yes, no
    before = module().log_prob(x)
    ar.fit(module, hide(x, 0.2), epochs=2, lr=1e-4, weight_decay=1, progress=False)
    assert_close(module().log_prob(x), before, atol=0.01, rtol=0)
    p = ar.posterior(module(), evidence)
    assert p.log_evidence == -math.inf and not p.mean.isnan().any()
    with pytest.raises(ValueError, match="probability zero"):
        p.sample()


def test_import_follows_the_order_of_nodes_and_states():
    model = DiscreteBayesianNetwork([("b", "child"), ("a", "child")])
    table = np.random.default_rng(0).dirichlet([1, 1], 6).T
    model.add_cpds(
        TabularCPD("a", 3, [[0.2], [0.3], [0.5]]),
        TabularCPD("b", 2, [[0.1], [0.9]]),
        TabularCPD("child", 2, table, ["a", "b"], [3, 2]),
    )
    d = ar.BayesianNetworkModule.from_pgmpy(model)()
    assert d.names == ("b", "child", "a")
    assert d.log_prob(torch.tensor([0, 1, 2])).exp().item() == pytest.approx(
        0.1 * 0.5 * table[1, 4], rel=1e-5
    )


def saved(module, folder):
    ar.save(module, folder / "network.safetensors")
    return ar.load(folder / "network.safetensors")


@pytest.mark.parametrize("network", ["asia", "alarm"])
def test_a_network_goes_back_as_it_came(network, tmp_path):
    model = example(network)
    module = ar.BayesianNetworkModule.from_pgmpy(model)
    for back in (module.to_pgmpy(), saved(module, tmp_path).to_pgmpy()):
        assert list(back.nodes()) == list(model.nodes())
        assert set(back.edges()) == set(model.edges())
        assert back.states == model.states
        for cpd in model.get_cpds():
            own = back.get_cpds(cpd.variable)
            values = own.values.transpose([own.variables.index(name) for name in cpd.variables])
            np.testing.assert_allclose(values, cpd.values, rtol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node_is_tabulated(kind, monkeypatch):
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 1)
    module = finite(kind)
    model = module.to_pgmpy()
    rows = module().enumerate_support()
    states = [dict(zip(module.names, row, strict=True)) for row in rows.long().tolist()]
    found = [model.get_state_probability(state) for state in states]
    np.testing.assert_allclose(found, module().log_prob(rows).exp().detach(), rtol=1e-4)


def test_state_names_of_any_type_can_be_saved(tmp_path):
    names = [np.int64(7), ("x", 1), True, pd.Interval(0, 1)]
    model = DiscreteBayesianNetwork()
    model.add_node("a")
    model.add_cpds(TabularCPD("a", 4, [[0.25]] * 4, state_names={"a": names}))
    module = ar.BayesianNetworkModule.from_pgmpy(model)
    assert module.to_pgmpy().states == {"a": names}
    assert saved(module, tmp_path).to_pgmpy().states == {"a": [7, ("x", 1), True, "(0, 1]"]}


def test_names_stay_out_of_the_state_dict():
    named = finite("table", state_names={"a": ["off", "on"]})
    plain = finite("table")
    named.load_state_dict(plain.state_dict())
    assert named.to_pgmpy().states == plain.to_pgmpy().states | {"a": ["off", "on"]}
    assert torch.equal(named.nodes[0].logits, plain.nodes[0].logits)


WIDE = dict.fromkeys("abc", ar.Nominal(128))
MIXED = {"a": ar.Binary(), "b": ar.Integer(low=0)}


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (MIXED, {}, "needs finite nodes, but node 'b' is Integer"),
        (WIDE, {}, "node 'a' would have 2,097,152 cells"),
        (WIDE, {"context_features": 2}, "depend on a context"),
        (MIXED, {"state_names": {"a": ["on", "on"]}}, "node 'a' needs a list of 2 distinct"),
        (MIXED, {"state_names": {"a": "no"}}, "node 'a' needs a list of 2 distinct"),
        (MIXED, {"state_names": {"b": [0]}}, "node 'b', which is not finite"),
        (MIXED, {"state_names": {"z": [0]}}, "unknown node 'z'"),
    ],
)
def test_errors(variables, options, message):
    edges = [(name, "a") for name in variables if name != "a"]
    with pytest.raises(ValueError, match=message):
        ar.BayesianNetworkModule(variables, edges, **options).to_pgmpy()
