"""Saved files: round trips, damage, and the files of earlier releases."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors
import safetensors.torch
import torch
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models.module import internals

from .samples import MIXED, MODULES, build, randomize
from .tables.test_tables import EDGES, pets, quick

SAVED = Path(__file__).with_name("saved")
HASHES = SAVED / "SHA256SUMS"


def network():
    variables = {
        "class": ar.Nominal(3),
        "a.b": ar.Integer(low=0, components=2),
        "c": ar.Real(components=2),
    }
    module = ar.BayesianNetworkModule(
        variables,
        [("class", "c"), ("c", "a.b")],
        conditionals={"c": "linear"},
        hidden=3,
        context_features=2,
    )
    module.nodes[0].possible[0, 1] = False
    return randomize(module)


def bounded_and_wild():
    variables = [ar.Real(low=0, high=9, components=2), ar.Integer(components=2)]
    module = randomize(ar.NADEModule(variables, hidden=3, context_features=2), 0.3)
    module.tails = torch.tensor([[0.5, 3.0], [0.5, 20.0]])
    module.context_tails = torch.tensor([[torch.inf, 0], [0.5, 1.0]])
    return module


def with_lines():
    module = ar.NADEModule([*MIXED, ar.Real(components=2)], hidden=3, context_features=2)
    context = torch.randn(200, 2)
    x = module(context).sample()
    x[:, 4] = x[:, 0] + x[:, 2] + context[:, 0] + 0.2 * x[:, 4]
    module.initialize(x, context=context)
    return randomize(module, 0.3)


def named_network():
    """Bounds, tails and names of states, on the graph that learn_edges finds in such rows."""
    variables = {"wet": ar.Binary(), "rain": ar.Real(low=0, components=2), "n": ar.Integer(low=0)}
    rain = torch.randn(200).exp()
    x = torch.stack([rain > 1, rain, torch.arange(200) % 3], -1)
    x[0, 1] = 1e5
    names = {"wet": ["no", ("yes", 1)]}
    module = ar.BayesianNetworkModule(
        variables, [("rain", "wet")], hidden=3, context_features=2, state_names=names
    )
    module.initialize(x, context=torch.randn(200, 2))
    return randomize(module, 0.3)


def stored_orderless():
    """With the arguments of its stored file, which has a second real column."""
    variables = [*MIXED, ar.Real(components=2)]
    return ar.OrderlessNADEModule(variables, hidden=4, depth=2, context_features=2, own_order=0.25)


def orders_of_a_shop():
    """With rates, a zone's two offsets, tied times, an order and a key."""
    rng = np.random.default_rng(0)
    days = rng.choice(pd.bdate_range("2024-01-01", "2024-06-30"), 400)
    minutes = rng.choice([*range(540, 1020), *[*range(900, 1020)] * 4], 400)
    placed = (days + pd.to_timedelta(minutes, "min")).tz_localize("Europe/Paris")
    packed = placed + pd.to_timedelta(rng.integers(120, size=400), "min")
    k = rng.integers(20, size=400)
    cells = {"customer": 7 * k, "store": rng.choice(["a", "b", "c"], 20)[k]}
    df = pd.DataFrame({"placed": placed.astype(str), "packed": packed.astype(str)} | cells)
    return quick(edges=[("placed", "packed"), ("customer", "store")], hidden=2).fit(df), df


def deliveries():
    """With open ends, a bound, modes and tilted spikes."""
    rng = np.random.default_rng(0)
    depot = rng.choice([-8.0, 3.0, 5.0, 11.0], 300) + 0.05 * rng.normal(size=300)
    grams = rng.gamma(9, 50, 300).round()
    df = pd.DataFrame({"east": depot, "grams": grams, "tip": (grams / 100 - 4).clip(0).round(2)})
    return quick(hidden=2).fit(df), pd.concat([df[:1].assign(east=14.0, grams=2000.0), df])


KINDS = {name: lambda name=name: build(name, context_features=2) for name in MODULES} | {
    "network": network,
    "bounded-wild": bounded_and_wild,
    "lines": with_lines,
    "network-learned": named_network,
    "ensemble": lambda: ar.EnsembleModule(
        [build(n, context_features=2) for n in ("fvsbn", "binary")]
    ),
}
TABLES = {  # each gives a fitted table and its frame
    "table-business": orders_of_a_shop,
    "table-open-ends": deliveries,
    "table-separate": lambda: (quick(hidden=2).fit(pets()), pets()),
}
CASES = {  # what each file must score
    kind: case
    for path in sorted(SAVED.glob("?-*scores.json"))
    for kind, case in json.loads(path.read_text()).items()
}
DEFAULTS = {
    "fvsbn": lambda: ar.FVSBNModule(2),
    "nade": lambda: ar.NADEModule(2),
    "rnade": lambda: ar.RNADEModule(1),
    "network": lambda: ar.BayesianNetworkModule(
        {"a": ar.Binary(), "b": ar.Real(components=1)}, [("a", "b")]
    ),
}


def model_for_a_guide():
    on = pyro.sample("on", dist.Bernoulli(0.7))
    with pyro.plate("pair", 2):
        pyro.sample("rate", dist.Gamma(2 + on, 1.0))
    pyro.sample("count", dist.Poisson(4.0))


def stored(kind):
    """The file of a kind, whose name begins with the version of its format."""
    (path,) = SAVED.glob(f"?-{kind}.safetensors")
    return path


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def states(name):
    """Some state_dicts that were stored as tensors, and the cases beside them."""
    with safetensors.safe_open(SAVED / f"states-{name}.safetensors", "pt") as file:
        cases = json.loads(file.metadata()["cases"])
    return safetensors.torch.load_file(SAVED / f"states-{name}.safetensors"), cases


def assert_scores(d, case):
    assert d.log_prob(torch.tensor(case["rows"])).tolist() == pytest.approx(
        case["scores"], rel=1e-5
    )


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["pyro_ar"])
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    change(header, header["model"]["config"], tensors)
    safetensors.torch.save_file(tensors, path, {"pyro_ar": json.dumps(header)})


@pytest.fixture
def file(tmp_path):
    ar.save(build("mixed"), tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loaded_module_is_identical(kind, dtype, file):
    module, context = KINDS[kind]().to(dtype), torch.randn(9, 2)
    next(module.parameters()).requires_grad_(False)
    x, state = module(context).sample(), torch.get_rng_state()
    ar.save(module, str(file))
    loaded = ar.load(file)
    assert type(loaded) is type(module) and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(loaded(context).log_prob(x), module(context).log_prob(x))
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in module.parameters()
    ]
    ar.fit(
        loaded, x, context=context, epochs=1, lr=1e-9, progress=False
    )  # continues, and does not reset
    assert_close(loaded(context).log_prob(x), module(context).log_prob(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("edges", [None, EDGES])
def test_a_loaded_table_is_identical(edges, file):
    table = quick(edges=edges, types={"tricks": ar.Integer(components=2)}).fit(pets())
    ar.save(table, file)
    loaded = ar.load(file)
    assert loaded.get_params() == table.get_params() and loaded.types_ == table.types_
    assert (loaded.score_samples(pets()) == table.score_samples(pets())).all()


def test_no_stored_file_is_rewritten():
    """They stand for what users have stored. freeze.py adds a file, with its hash."""
    pinned = {name: digest for digest, name in map(str.split, HASHES.read_text().splitlines())}
    assert pinned == {path.name: sha256(path) for path in SAVED.iterdir() if path != HASHES}


@pytest.mark.parametrize("kind", sorted({*KINDS, *TABLES, *CASES}))
def test_a_stored_file_keeps_its_scores_and_does_so_when_saved_again(kind, tmp_path):
    case = CASES[kind]
    ar.save(ar.load(stored(kind)), tmp_path / "again")
    for model in map(ar.load, [stored(kind), tmp_path / "again"]):
        if "context" in case:
            assert_scores(model(torch.tensor(case["context"])), case)
        else:
            scores = model.score_samples(pd.DataFrame(case["rows"]))
            assert scores.tolist() == pytest.approx(case["scores"], rel=1e-5)


def test_a_stored_table_keeps_its_open_ends_its_observed_range_and_its_doubt():
    table = ar.load(stored("table-open-ends"))
    assert table.query("grams", quantiles=[0, 1])[2:].tolist() == [1, np.inf]
    assert table.sample(2000).grams.between(*table.module_.variables[1].observed).all()
    completed = table.sample(3, given=pd.DataFrame({"east": [3.0], "grams": np.nan, "tip": 2.0}))
    assert completed.grams.notna().all() and (completed.tip == 2).all()


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_state_dict_loads_into_a_module_with_the_same_arguments(kind):
    module = stored_orderless() if kind == "orderless" else KINDS[kind]()
    case = CASES[kind]
    module.load_state_dict(safetensors.torch.load_file(stored(kind)))
    assert_scores(module(torch.tensor(case["context"])), case)


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_state_dict_of_the_first_release_fits_the_default_arguments(kind):
    tensors, cases = states("default")
    module = DEFAULTS[kind]()
    module.load_state_dict(
        {key.split("/")[1]: own for key, own in tensors.items() if key.startswith(f"{kind}/")}
    )
    assert_scores(module(), cases[kind])


def test_a_stored_state_dict_of_a_guide_gives_the_same_guide():
    tensors, case = states("guide")
    guide = ar.AutoNADE(model_for_a_guide, hidden=3)
    guide()  # which builds its parameters
    guide.load_state_dict(tensors)
    assert_scores(guide.row(), case)
    for name, median in guide.median().items():  # so the columns still stand for the same sites
        assert_close(median, torch.tensor(case["medians"][name]), atol=0.1, rtol=0)


def test_a_stored_network_keeps_its_names_and_takes_soft_interventions():
    module, case = ar.load(SAVED / "1-network-learned.safetensors"), CASES["network-learned"]
    assert module.edges == [("rain", "wet")]
    assert internals(module).config()["state_names"] == {"wet": ["no", ("yes", 1)]}
    d, rows = module(torch.tensor(case["context"])), torch.tensor(case["rows"])
    shower = dist.Exponential(2.0)
    change = shower.log_prob(rows[:, 1]) - d.log_prob_by_variable(rows)[:, 1]
    assert_close(d.do({"rain": shower}).log_prob(rows), torch.tensor(case["scores"]) + change)


def test_a_failed_write_leaves_the_old_file_whole(file, monkeypatch):
    def full_disk(_):
        raise OSError("no space left")

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        ar.save(build("fvsbn"), file)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


def test_an_error_of_the_system_names_the_users_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent.model'"):
        ar.save(build("fvsbn"), tmp_path / "absent" / "model")
    with pytest.raises(OSError, match=f"{tmp_path.name}'$"):
        ar.save(build("fvsbn"), tmp_path)


def test_truncated_and_foreign_files(file):
    content = file.read_bytes()
    for size in (0, 5, 100, len(content) - 1):
        file.write_bytes(content[:size])
        with pytest.raises(ValueError, match="truncated, or is not a safetensors file"):
            ar.load(file)
    torch.save(build("fvsbn"), file)
    with pytest.raises(ValueError, match="not a safetensors file"):
        ar.load(file)
    safetensors.torch.save_file({"weight": torch.ones(2)}, file)
    with pytest.raises(ValueError, match="not one written by"):
        ar.load(file)


@pytest.mark.parametrize(
    "message, change",
    [
        ("format version 3.*newer", lambda header, *_: header.update(version=3)),
        ("class 'Linear'", lambda header, *_: header["model"].update({"class": "Linear"})),
        ("asks for .*10000000000.*hidden_bias", lambda _, config, __: config.update(hidden=10**10)),
        ("asks for .*10000000000", lambda _, config, __: config.update(context_features=10**10)),
        ("more than its tensors hold", lambda _, config, __: config.update(variables=10**12)),
        (
            "more than its tensors hold",
            lambda _, config, __: config["variables"][1]["config"].update(categories=10**12),
        ),
        ("metadata is damaged", lambda _, config, __: config.update(surprise=1)),
        ("'scale', found None", lambda _, __, tensors: tensors.pop("scale")),
        ("permutation", lambda _, __, tensors: tensors["order"].fill_(9)),
    ],
)
def test_metadata_that_does_not_match(file, message, change):
    rewrite(file, change)
    with pytest.raises(ValueError, match=message):
        ar.load(file)


def test_only_the_librarys_own_models_are_saved(file):
    class Custom(ar.FVSBNModule):
        pass

    for model in (Custom(2), build("fvsbn")(), torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match="save"):
            ar.save(model, file)


@pytest.mark.parametrize(
    "change",
    [
        lambda _, __, tensors: tensors["output_weight"][-1, -1].add_(1e-6),
        lambda _, config, __: config.update(activation="relu"),
    ],
)
def test_damage_that_leaves_a_valid_model_fails_the_checksum(file, change):
    rewrite(file, change)
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        ar.load(file)
    rewrite(file, lambda header, *_: header.pop("checksum"))
    assert isinstance(ar.load(file), ar.NADEModule)
