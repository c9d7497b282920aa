"""to_pgmpy, checked by pgmpy itself."""

import numpy as np
import pandas as pd
import pytest
import torch
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork

import pyro_ar as ar

from .test_networks import KINDS, example, finite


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
