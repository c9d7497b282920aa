"""``fit`` against known answers, awkward data and interruptions."""

import copy
import math
from contextlib import nullcontext

import numpy as np
import pyro
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils import data as loading

import pyro_ar as ar
from pyro_ar._training import likelihood, loop

from .. import reference
from ..samples import DISCRETE, MODULES, ORDER, build, hide


def fit(module, data, **options):
    return ar.fit(module, data, progress=False, **options)


def nll(module, x, context=None):
    return -module(context).log_prob(x).mean().item()


def divergence(truth, module):
    rows = reference.all_rows(truth.variables)
    p, q = truth().log_prob(rows), module().log_prob(rows)
    return (p.exp() * (p - q)).sum().item()


def same_weights(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.slow
def test_the_divergence_from_the_truth_goes_to_zero(name, path):
    truth, divergences = build(name), []
    for rows in (100, 10_000):
        module = (
            ar.FVSBNModule(4, order=ORDER)
            if name == "fvsbn"
            else ar.NADEModule(truth.variables, hidden=16)
        )
        fit(module, truth().sample((rows,)), epochs=20, batch_size=500, lr=0.03)
        divergences.append(divergence(truth, module))
    assert divergences[1] < min(0.005, divergences[0] / 4)


@pytest.mark.slow
def test_rnade_learns_a_curved_density_in_the_users_units():
    first = torch.randn(6000)
    x = torch.stack([1000 + 50 * first, 0.01 * (first**2 + 0.5 * torch.randn(6000))], -1)
    entropy = math.log(2 * math.pi * math.e) + math.log(50 * 0.005)
    module = ar.RNADEModule(2, hidden=32, components=2)
    result = fit(module, x[:3000], validation=x[3000:])
    assert min(result.validation_nll) == pytest.approx(entropy, abs=0.06)
    assert result.train_nll[-1] == pytest.approx(entropy, abs=0.06)


def test_svi_an_optimiser_and_fit_agree_and_fit_continues_from_either():
    x = build("fvsbn")().sample((500,))
    by_fit, by_svi, by_hand = (ar.FVSBNModule(4) for _ in range(3))
    fit(by_fit, x, validation=None, l1=0, epochs=200, batch_size=500, lr=0.05)

    def model():
        with pyro.plate("rows", len(x)):
            pyro.sample("x", ar.register("m", by_svi)(), obs=x)

    svi = pyro.infer.SVI(
        model, lambda: None, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO()
    )
    optimizer = torch.optim.Adam(by_hand.parameters(), lr=0.05)
    for _ in range(200):
        svi.step()
        optimizer.zero_grad()
        by_hand().log_prob(x).mean().neg().backward()
        optimizer.step()
    for module in (by_svi, by_hand):
        assert nll(module, x) == pytest.approx(nll(by_fit, x), abs=1e-3)
        fit(module, x, epochs=1, lr=1e-8)
        assert nll(module, x) == pytest.approx(nll(by_fit, x), abs=1e-3)


@pytest.mark.parametrize(
    "history", ["fresh", "doubled", "copied", "edited", "loaded", "initialized"]
)
def test_only_an_untouched_module_is_initialised(history):
    module, x = ar.RNADEModule(2, hidden=4), 50 + torch.randn(100, 2)
    if history == "doubled":
        module.double()
    elif history == "copied":
        module = copy.deepcopy(module)
    elif history == "edited":
        module.hidden_bias.data[0] += 1
    elif history == "loaded":
        module.load_state_dict(module.state_dict())
    elif history == "initialized":
        module.initialize(x - 50)
    fit(module, x, epochs=1)
    assert (module.loc[0] > 40) == (history in ("fresh", "doubled", "copied"))


@pytest.mark.parametrize("penalty", ["l1", "weight_decay"])
def test_logistic_regression_matches_scikit_learn(penalty):
    pytest.importorskip("sklearn", minversion="1.8")  # from which l1_ratio alone picks the penalty
    context = torch.randn(400, 3) * torch.tensor([1.0, 10, 0.1]) + 5
    standard = ((context - context.mean(0)) / context.std(0, correction=0)).numpy()
    y = torch.tensor(standard @ [1.5, -1, 0] + 0.5).sigmoid().bernoulli()
    module = ar.FVSBNModule(1, context_features=3)
    options = {"l1": 0.0, penalty: 5.0}
    fit(
        module,
        y[:, None],
        context=context,
        validation=None,
        epochs=600,
        batch_size=400,
        lr=0.03,
        **options,
    )
    peer = LogisticRegression(
        C=0.2, l1_ratio=float(penalty == "l1"), solver="saga", tol=1e-8, max_iter=10_000
    ).fit(standard, y)
    ours = module(context).log_prob(torch.ones(1)).exp().detach()
    np.testing.assert_allclose(ours, peer.predict_proba(standard)[:, 1], atol=2e-3)


def test_a_nade_classifier_learns_xor():
    context = torch.randint(2, (400, 2))
    y = context.sum(-1, keepdim=True) % 2
    module = ar.NADEModule(1, context_features=2)
    fit(module, y, context=context, epochs=60)
    assert module(context).log_prob(y).exp().min() > 0.9


def test_early_stopping_restores_the_best_weights():
    module, x, held = ar.NADEModule(12, hidden=32), *torch.randint(2, (2, 60, 12))
    result = fit(module, x, validation=held, l1=0, lr=0.02, patience=3)
    assert result.best_epoch + 1 < len(result.validation_nll) == len(result.train_nll) < 100
    assert nll(module, held) == pytest.approx(min(result.validation_nll), abs=1e-5)
    assert result.validation_nll[result.best_epoch] == min(result.validation_nll)


def test_without_validation_every_epoch_runs(capsys):
    result = ar.fit(ar.FVSBNModule(3), torch.eye(3), validation=None, epochs=7, patience=1)
    assert (len(result.train_nll), result.validation_nll, result.best_epoch) == (7, [], 6)
    assert "7/7" in capsys.readouterr().err


def test_several_penalties_are_chosen_among_on_validation_rows():
    noise, signal = torch.randint(2, (2, 80, 20)), torch.randint(2, (2, 80, 1)).expand(2, 80, 20)
    for (x, held), best in [(noise, 100), (signal, 0)]:
        module = ar.FVSBNModule(20)
        result = fit(module, x, validation=held, l1=[0, 100], epochs=10, lr=0.1, batch_size=8)
        assert result.l1 == best and nll(module, held) == pytest.approx(
            min(result.validation_nll), abs=1e-4
        )


def test_the_parameter_store_and_frozen_parameters_are_left_alone(name):
    module, x = MODULES[name](), build(name)().sample((50,))
    frozen = [
        p.requires_grad_(False) for key, p in module.named_parameters() if key.endswith("bias")
    ]
    before, start = [p.clone() for p in frozen], copy.deepcopy(module)
    with torch.no_grad():
        fit(module, x, epochs=2)
    assert all(map(torch.equal, frozen, before)) and not same_weights(module, start)
    assert not list(pyro.get_param_store().keys())


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ValueError])
def test_an_interrupt_or_a_non_finite_loss_leaves_the_best_weights(fault, monkeypatch):
    module, x = ar.NADEModule(4, hidden=8), build("binary")().sample((64,))
    scores, evaluate, step = [], likelihood.Validator.evaluate, loop.AveragedAdam.step

    def faulty_step(self, *args):
        result = step(self, *args)
        if len(scores) == 3:
            module.output_bias.data += 5 if fault is KeyboardInterrupt else math.inf
            if fault is KeyboardInterrupt:
                raise KeyboardInterrupt
        return result

    monkeypatch.setattr(
        likelihood.Validator, "evaluate", lambda *args: scores.append(evaluate(*args)) or scores[-1]
    )
    monkeypatch.setattr(loop.AveragedAdam, "step", faulty_step)
    with pytest.raises(fault, match=None if fault is KeyboardInterrupt else "non-finite"):
        fit(module, x, validation=x, batch_size=16)
    assert nll(module, x) == pytest.approx(min(float(s.losses) for s in scores), abs=1e-6)


def test_a_diverging_run_says_so():
    module, x = ar.RNADEModule(3, hidden=8), torch.randn(200, 3)
    with pytest.raises(ValueError, match="non-finite"):
        fit(module, x, lr=1e30)
    assert math.isfinite(nll(module, x))


@pytest.mark.parametrize(
    "trouble", ["constant", "unseen", "scales", "outlier", "held outlier", "duplicates"]
)
def test_awkward_data_trains_and_stays_finite(trouble):
    x = torch.cat([torch.randn(200, 3), torch.randint(2, (200, 1))], -1)
    if trouble == "constant":
        x[:, 1], x[:, 3] = 7.3, 0
    elif trouble == "scales":
        x *= torch.tensor([1e-6, 1, 1e9, 1])
    elif "outlier" in trouble:
        x[0, 0] = 1e25
    elif trouble == "duplicates":
        x = x[:2].repeat(100, 1)
    module = ar.NADEModule([ar.Real(components=3)] * 3 + [ar.Nominal(3)], hidden=16)
    with pytest.warns(UserWarning, match="floor") if trouble == "duplicates" else nullcontext():
        result = fit(module, x, epochs=15, validation=0.9 if trouble == "held outlier" else 0.1)
    assert np.isfinite(result.train_nll + result.validation_nll).all()
    x[:, 3] = 2
    assert module().log_prob(x).isfinite().all() and module().sample((100,)).isfinite().all()
    assert trouble != "constant" or module.scale[1] == 1


def test_units_change_the_loss_only_by_the_jacobian():
    x, losses = torch.randn(200, 2).double(), []
    for scale in (torch.ones(2), torch.tensor([1e-6, 1e9])):
        torch.manual_seed(0)
        losses.append(
            fit(ar.RNADEModule(2, hidden=8).double(), x * scale, epochs=3).validation_nll[-1]
        )
    assert losses[1] - losses[0] == pytest.approx(math.log(1e3), abs=1e-4)


def test_an_integer_column_can_put_its_mass_on_one_value():
    x = (torch.rand(3000, 1) < 0.08) * torch.randint(-20_000, 90_000, (3000, 1)) + 40
    module = ar.NADEModule([ar.Integer()], hidden=4)
    fit(module, x, epochs=5)
    assert module().log_prob(torch.tensor([40])).exp().item() == pytest.approx(0.92, abs=0.02)


def test_initialize_ignores_nan():
    x = torch.tensor([[1.0, 1], [3, math.nan], [math.nan, 1], [math.nan, 0]])
    module = ar.NADEModule([ar.Real(), ar.Binary()])
    module.initialize(x)
    assert (module.loc.tolist(), module.scale.tolist()) == ([2, 0], [1, 1])
    assert module.output_bias[-1].sigmoid().item() == pytest.approx(2.5 / 4)


def test_missing_cells_are_integrated_out_and_no_row_is_dropped():
    truth = build("fvsbn")
    x = hide(truth().sample((8000,)), 0.2)
    x[torch.arange(len(x)), torch.randint(4, (len(x),))] = math.nan  # no row is complete
    module = ar.FVSBNModule(4, order=ORDER)
    result = fit(module, x, validation=x, epochs=15, batch_size=500, lr=0.05)
    assert divergence(truth, module) < 0.005
    assert min(result.validation_nll) == pytest.approx(
        -ar.NanMasked(module()).log_prob(x).mean().item()
    )


@pytest.mark.slow
def test_real_cells_missing_at_random_are_not_taken_at_face_value():
    x = torch.randn(3000, 1) + 0.5 * torch.randn(3000, 2)
    x[x[:, 1] > 0.3, 0] = math.nan
    module = ar.RNADEModule(2, hidden=1, components=1)
    fit(module, x, epochs=30, batch_size=200, lr=0.02)
    # The true mean is 0. Finitely many particles leave some of the known cells' bias.
    assert module().sample((20_000,))[:, 0].mean().abs() < x[:, 0].nanmean().abs() / 4


@pytest.mark.parametrize(
    "form", ["numpy", "big-endian", "reversed", "memmap", "long", "loader", "subset"]
)
def test_other_forms_of_data_give_the_same_weights(form, tmp_path):
    x, context = build("nominal")().sample((60,)), torch.randn(60, 2)
    np.save(tmp_path / "x.npy", x.numpy().astype(np.uint8))
    rows = loading.TensorDataset(x, context)
    data = {
        "numpy": x.numpy().astype(float),
        "big-endian": x.numpy().astype(">f4"),
        "reversed": x.flip(0).numpy()[::-1],
        "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "long": x.long(),
        "loader": loading.DataLoader(rows, batch_size=16, shuffle=True),
        "subset": loading.DataLoader(
            rows + rows, batch_size=16, sampler=loading.SubsetRandomSampler(range(60))
        ),
    }[form]
    first = MODULES["nominal"](context_features=2)
    second = copy.deepcopy(first)
    torch.manual_seed(1)
    fit(first, x, context=context, epochs=3, batch_size=16)
    torch.manual_seed(1)
    fit(
        second,
        data,
        context=None if isinstance(data, loading.DataLoader) else context.numpy(),
        epochs=3,
        batch_size=16,
    )
    assert same_weights(first, second)


def test_a_stream_is_read_as_it_comes():
    truth = build("fvsbn")
    x = truth().sample((4000,))

    class Stream(loading.IterableDataset):
        def __iter__(self):
            return iter(x.split(200))

    loader, module = loading.DataLoader(Stream(), batch_size=None), ar.FVSBNModule(4, order=ORDER)
    with pytest.raises(ValueError, match="iterable dataset"):
        fit(module, loader)
    fit(module, loader, validation=loading.DataLoader(x[:500], batch_size=100), epochs=10, lr=0.05)
    assert divergence(truth, module) < 0.01


def test_a_large_array_is_read_in_pieces(tmp_path):
    class Watched(np.memmap):
        largest = 0

        def __getitem__(self, index):
            piece = np.asarray(super().__getitem__(index))
            Watched.largest = max(Watched.largest, len(piece))
            return piece

    x = Watched(tmp_path / "x", np.uint8, "w+", shape=(300_000, 8))
    x[150_000:] = 1  # sorted, so a start from the first rows alone would be wrong
    module, Watched.largest = ar.FVSBNModule(8), 0
    fit(module, x, epochs=1, batch_size=30_000, lr=1e-6)
    assert 0 < Watched.largest < 100_000 and module.bias.abs().max() < 0.05
