"""The recurrent NADE's distribution, against its equations, brute force and Pyro's contract."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoDelta
from scipy.special import expit
from torch import nan
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._sequences import filtering

from ..reference import all_rows, brute_force, chi_square, nade_row
from ..samples import MIXED, ORDER, randomize

SAVED = Path(__file__).parents[1] / "saved"


def mixed(**options):
    """Column 0 drifts, so it is differenced, and column 3 does not."""
    module = ar.SequenceModule(MIXED, hidden=4, context_features=2, order=ORDER, **options)
    x = torch.randint(2, (25, 12, 4)) * torch.tensor([1.0, 2, 1, 5])
    x[..., 0] = 7 + 3 * torch.randn(25, 12).cumsum(1)
    module.initialize(x, context=1 + 2 * torch.randn(25, 2))
    module.differencing.slopes = 0.2 * torch.randn(4, 2, 2)
    return randomize(module, 0.3)


def binary(**options):
    return randomize(ar.SequenceModule(2, hidden=4, order=[1, 0], **options), 1.0)


def all_sequences(steps):
    return all_rows([ar.Binary()] * 2 * steps).unflatten(-1, (steps, 2))


def linear_forecast(s, x):
    """From the two numbers (t, 2) so far, of which the first is differenced."""
    level, change = s["level"][[0, 3]].T, s["change"][0]
    z = (x - level[0]) / level[1]
    steps = np.c_[np.r_[0, (np.diff(x[:, 0]) - change[0]) / change[1]], z[:, 1]]
    regressors = [z[-1], *steps[::-1]]
    return sum(own @ slopes for own, slopes in zip(regressors, s["slopes"], strict=False))


def by_the_equations(module, x, context):
    """The log-conditionals (T, D) of one sequence of ``mixed``, in float64."""
    s = {name.split(".")[-1]: own.numpy() for name, own in module.state_dict().items()}
    x, context = x.numpy(), (context.numpy() - s["context_loc"]) / s["context_scale"]
    state, terms = np.zeros(4), []
    for t, row in enumerate(x):
        levels, changes = np.zeros(6), np.zeros(2)
        loc, scale = s["first"].T[:2]
        if t > 0:
            z = np.clip((x[t - 1] - s["level"][:, 0]) / s["level"][:, 1], *s["level_limits"])
            levels = np.r_[z[0], np.eye(3)[int(z[1])], z[2:]]
            loc, scale = np.r_[s["change"][:1], s["level"][1:]].T[:2]
            loc[0] += x[t - 1, 0]
        if t > 1:
            z = (x[t - 1] - x[t - 2] - s["change"][:, 0]) / s["change"][:, 1]
            changes = np.clip(z, *s["change_limits"])[[0, 3]]
        if t > 0 and "slopes" in s:
            loc[[0, 3]] += scale[[0, 3]] * linear_forecast(s, x[:t, [0, 3]])
        inputs = np.r_[levels, changes, t == 0, context[t]]
        a = (s["weight_ih_l0"] @ inputs + s["bias_ih_l0"]).reshape(3, 4)
        b = (s["weight_hh_l0"] @ state + s["bias_hh_l0"]).reshape(3, 4)
        reset, update = expit(a[:2] + b[:2])
        state = update * state + (1 - update) * np.tanh(a[2] + reset * b[2])
        features = np.r_[state, inputs]
        hidden = s["input_weight"], s["hidden_bias"] + features @ s["context_hidden_weight"]
        output = s["output_weight"], s["output_bias"] + features @ s["context_output_weight"]
        weights = *hidden, *output, s["direct_weight"]
        terms.append(nade_row(row, MIXED, ORDER, "relu", *weights, loc, scale)[0])
    return torch.tensor(np.array(terms))


def test_scores_follow_the_equations(path):
    module = mixed(context_by_step=True)
    context = torch.randn(2, 6, 2)
    x = module(6, context).sample()
    x[1, 2:, 0] += 100  # beyond the range of training
    found = module(6, context).log_prob_by_variable(x)
    module.double()
    expected = [by_the_equations(module, x[k].double(), context[k]) for k in range(2)]
    assert_close(found, torch.stack(expected).float(), rtol=1e-4, atol=1e-4)


def test_samples_follow_the_probabilities(path):
    d = binary()(3)
    probs = d.log_prob(all_sequences(3)).exp()
    rows, samples = all_sequences(3).flatten(1), d.sample((4000,))
    assert probs.sum().item() == pytest.approx(1, abs=1e-5)
    assert chi_square(samples.flatten(1), rows, probs) > 0.001
    samples[:, 2] = samples[:, 2].roll(1, 0)  # a sampler that forgets the past
    assert chi_square(samples.flatten(1), rows, probs) < 1e-6


def test_draws_of_a_drifting_number_follow_its_density():
    variable = ar.Real(low=0, components=2)
    module = ar.SequenceModule([variable], hidden=3)
    module.initialize(torch.randn(300, 1).cumsum(0).abs())
    d = randomize(module, 0.5)(1, history=torch.tensor([[2.0], [0.5]]))
    grid = torch.linspace(0, 30, 6001)
    cdf = torch.cumulative_trapezoid(d.log_prob(grid[:, None, None]).exp(), grid)
    assert cdf[-1].item() == pytest.approx(1, abs=1e-3)
    found = (d.sample((4000,))[:, 0] <= grid[1::50]).float().mean(0)
    assert_close(found, cdf[::50], atol=0.03, rtol=0)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(1, 3))
def test_padding_scores_0_and_a_history_gives_the_rest_of_the_chain_rule(lengths, steps):
    module = mixed(context_by_step=True)
    context = torch.randn(len(lengths), 4 + steps, 2)
    d = module(4 + steps, context)
    x = d.sample()
    whole = d.log_prob_by_variable(x)
    padding = (torch.arange(4 + steps) >= torch.tensor(lengths)[:, None])[..., None]
    padded = x.masked_fill(padding, nan)
    short = module(4 + steps, context.masked_fill(padding, nan)).log_prob_by_variable(padded)
    assert_close(short, whole.masked_fill(padding, 0))
    short.sum().backward()
    assert all(p.grad.isfinite().all() for p in module.parameters())

    def following(a):
        return torch.stack([own[t : t + steps] for own, t in zip(a, lengths, strict=True)])

    forecast = module(steps, context, history=padded[:, :4])
    found = forecast.log_prob_by_variable(following(x))
    assert_close(found, following(whole), rtol=1e-4, atol=1e-4)


@settings(max_examples=6)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=3))
def test_lists_and_contexts_with_rows_of_nan_need_no_arithmetic_on_indices(lengths):
    module = mixed(context_by_step=True)
    contexts = [torch.randn(length + 2, 2) for length in lengths]
    whole = [module(len(own), own).sample() for own in contexts]
    histories, futures = [x[:-2] for x in whole], torch.stack([x[-2:] for x in whole])
    triples = zip(contexts, histories, futures, strict=True)
    one_by_one = torch.stack([module(2, c, history=h).log_prob(x) for c, h, x in triples])
    assert_close(module(2, contexts, history=histories).log_prob(futures), one_by_one)

    def padded(parts):
        return pad_sequence(parts, batch_first=True, padding_value=nan)

    context = torch.cat([padded([c[:-2] for c in contexts]), padded([c[-2:] for c in contexts])], 1)
    assert_close(module(2, context, history=padded(histories)).log_prob(futures), one_by_one)


def test_only_an_array_of_sequences_has_padding():
    module, history = binary(), torch.tensor([[1, 0], [nan, nan]])
    futures, rows = all_sequences(1), all_sequences(3)
    shown = (rows[:, 0] == history[0]).all(-1)
    two_steps_on = module(3).log_prob(rows[shown]).softmax(0).view(4, 4).sum(0).float()
    for form in (history, [history]):
        found = module(1, history=form, particles=2000).log_prob(futures[:, None]).exp()
        assert_close(found[:, 0], two_steps_on, atol=0.003, rtol=0)
    padded = module(1, history=history[None]).log_prob(futures)
    assert_close(padded, module(1, history=history[:1]).log_prob(futures))
    assert (padded.exp() - two_steps_on).abs().max() > 0.02  # so the test could tell


def test_no_call_of_the_gru_is_longer_than_cudnn_allows(monkeypatch):
    lengths = []

    def gru(inputs, hidden, *_, **__):
        lengths.append(inputs.shape[1])
        return inputs.new_zeros(*inputs.shape[:2], hidden.shape[-1]), None

    monkeypatch.setattr(torch, "gru", gru)
    ar.SequenceModule(1, hidden=1)(1, history=torch.zeros(70_000, 1))
    assert sum(lengths) == 70_000 and max(lengths) <= 65_535


def test_a_sequence_in_chunks_scores_as_a_whole(monkeypatch):
    module, context = mixed(), torch.randn(3, 2)
    x = module(9, context).sample()
    x[0, 3:] = nan
    whole = module(9, context).log_prob(x)
    monkeypatch.setattr("pyro_ar._chunks.CELLS", 200)
    assert_close(module(9, context).log_prob(x), whole)


HOLED = torch.tensor([[1, 0], [nan, 1], [nan, nan], [0, 1]])


def test_a_history_with_holes_is_integrated_over_them(monkeypatch):
    monkeypatch.setattr(filtering, "BLOCK", 2)
    module, rows = binary(), all_sequences(6)
    evidence = torch.cat([HOLED, torch.full((2, 2), nan)]).flatten()
    _, posterior = brute_force(rows.flatten(1), module(6).log_prob(rows), evidence)
    exact = posterior.reshape(-1, 16).sum(0).float()
    shorter = torch.tensor([[1, 1], [nan, nan], [nan, nan], [nan, nan]])
    d = module(2, history=torch.stack([HOLED, shorter]), particles=2000)
    futures = all_sequences(2)
    probs = d.log_prob(futures[:, None]).exp()
    assert_close(probs[:, 0], exact, atol=0.005, rtol=0)
    assert_close(probs[:, 1], module(2, history=shorter[:1]).log_prob(futures).exp())
    assert chi_square(d.sample((3000,))[:, 0].flatten(1), futures.flatten(1), probs[:, 0]) > 0.001
    first = d.log_prob_by_variable(futures[-1])[0, 0, 1].exp()  # the first cell in the order
    assert_close(first, probs[futures[:, 0, 1] == 1, 0].sum())


def test_shapes_in_plates():
    module = mixed()
    d = module(3, torch.randn(5, 2))
    with pyro.plate("particles", 2, dim=-2), pyro.plate("subjects", 5):
        x = pyro.sample("x", d)
    assert x.shape == (2, 5, 3, 4) and d.batch_shape == (5,) and d.support.check(x).all()
    assert not x.requires_grad and not d.has_rsample and not d.has_enumerate_support
    assert_close(d.expand([2, 5]).log_prob(x[0]), d.log_prob(x[0]).expand(2, 5))
    assert d.log_prob(x[:0]).shape == (0, 5) and d.sample((0,)).shape == (0, 5, 3, 4)
    with pytest.raises(ValueError, match="cannot expand"):
        d.expand([1])


def test_enumeration_sums_a_latent_sequence_out():
    module, y = binary(), torch.randn(2, 2)

    def model():
        x = pyro.sample("x", module(2), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(x, 1).to_event(2), obs=y)

    rows = all_sequences(2)
    exact = (module(2).log_prob(rows) + dist.Normal(rows, 1).log_prob(y).sum((1, 2))).logsumexp(0)
    loss = pyro.infer.TraceEnum_ELBO(max_plate_nesting=0).loss(model, lambda: None)
    assert loss == pytest.approx(-exact.item(), abs=1e-5)
    with pytest.raises(ValueError, match="at most 2"):
        module(11).enumerate_support()


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("elbo", ["Trace_ELBO", "TraceGraph_ELBO", "JitTrace_ELBO"])
def test_each_elbo_gives_a_subjects_effect_its_gradient(elbo):
    module = mixed().requires_grad_(False)
    x = module(3, torch.randn(4, 2)).sample()
    x[0, 1:] = nan

    def model(x):
        with pyro.plate("subjects", 4):
            effect = pyro.sample("effect", dist.Normal(torch.zeros(2), 1).to_event(1))
            pyro.sample("x", module(3, effect), obs=x)

    def guide(x):
        with pyro.plate("subjects", 4):
            pyro.sample("effect", dist.Delta(pyro.param("effects", torch.ones(4, 2)), event_dim=1))

    getattr(pyro.infer, elbo)().loss_and_grads(model, guide, x)
    found = pyro.param("effects").unconstrained().grad
    module.double()
    shifts = 1e-6 * torch.eye(2, dtype=torch.float64)[:, None].expand(2, 4, 2)
    slopes = (module(3, 1 + shifts).log_prob(x) - module(3, 1 - shifts).log_prob(x)).T / 2e-6
    assert_close(found, (1 - slopes).float(), rtol=1e-3, atol=1e-3)
    assert "effect" in pyro.infer.inspect.get_dependencies(model, (x,))["prior_dependencies"]["x"]


def test_a_prior_has_first_and_second_derivatives_and_an_autoguide():
    module = ar.SequenceModule([ar.Real(components=2), ar.Real(low=0, components=1)], hidden=3)
    module.initialize(torch.rand(4, 20, 2).cumsum(1))
    d = randomize(module.double(), 0.3).requires_grad_(False)(3)
    x = d.sample().requires_grad_()
    assert torch.autograd.gradcheck(d.log_prob, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(d.log_prob, x, fast_mode=True)
    assert_close(torch.func.jacrev(d.log_prob)(x), torch.autograd.grad(d.log_prob(x), x)[0])
    draws = d.sample((2,))
    assert_close(torch.vmap(d.log_prob)(draws), d.log_prob(draws))
    assert d.support.check(AutoDelta(lambda: pyro.sample("x", d))()["x"])


def test_svi_trains_it_and_it_still_pickles():
    module, x = binary(), torch.ones(4, 2)

    def model():
        pyro.sample("x", ar.register("module", module)(4), obs=x)

    svi = pyro.infer.SVI(model, lambda: None, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    assert svi.step() > svi.step()
    d, copy = pickle.loads(pickle.dumps((module(4), module)))
    assert d.log_prob(x) == copy(4).log_prob(x) == module(4).log_prob(x)


def test_saving_keeps_the_scores_and_the_layout_of_the_context(tmp_path):
    module, context = mixed(context_by_step=True), torch.randn(5, 2)
    ar.save(module, tmp_path / "model")
    x = module(5, context).sample()
    assert ar.load(tmp_path / "model")(5, context).log_prob(x) == module(5, context).log_prob(x)


def test_a_stored_file_and_its_state_dict_still_load():
    """Never rewrite this file: it stands for what users have stored."""
    case = json.loads((SAVED / "sequence-scores.json").read_text())
    blank = ar.SequenceModule(MIXED, hidden=4, context_features=2)
    blank.load_state_dict(mixed().state_dict())  # whose slopes must not outlast the next
    blank.load_state_dict(safetensors.torch.load_file(SAVED / "1-sequence.safetensors"))
    for module in (ar.load(SAVED / "1-sequence.safetensors"), blank):
        scores = module(4, torch.tensor(case["context"])).log_prob(torch.tensor(case["x"]))
        assert scores.tolist() == pytest.approx(case["scores"], rel=1e-5)


def test_a_stored_file_with_a_linear_model_still_loads():
    case = json.loads((SAVED / "sequence-slopes.json").read_text())
    module = ar.load(SAVED / "2-sequence-slopes.safetensors")
    assert module.differencing.slopes is not None
    assert module(5).log_prob(torch.tensor(case["x"])).item() == pytest.approx(case["score"], 1e-5)


X = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(0), "steps must be at least 1"),
        (lambda m: m(10**9), "at most 4,194,304"),
        (lambda m: m(2.5), "steps must be an integer"),
        (lambda m: torch.nn.Sequential(m)(X), "called as module"),
        (lambda m: m(3, X), "context_features=0"),
        (lambda m: m(4).log_prob(X), r"shape \(\.\.\., 4, 2\)"),
        (lambda m: m(3).log_prob(X[:, :1]), r"shape \(\.\.\., 3, 2\)"),
        (lambda m: m(3).log_prob(2 * X), "column 0 of value holds 2"),
        (lambda m: m(4).log_prob(HOLED), "has a hole"),
        (lambda m: m(1, history=X[0]), r"history must have shape \(\.\.\., steps, 2\)"),
        (lambda m: m(1, history=2 * X), "column 0 of history holds 2"),
        (lambda m: m(1, history=[]), "history is an empty list"),
        (lambda m: m(1, history=[X, X[0]]), r"sequence 1 of history .* found \(2,\)"),
        (lambda m: m.initialize(X[:, 0]), r"\(sequences, steps, 2\), found \(3,\)"),
        (lambda m: ar.posterior(m(4), X), r"evidence must have shape \(\.\.\., 4, 2\)"),
        (lambda m: ar.posterior(m(3), 2 * X), "column 0 of evidence holds 2"),
        (lambda m: ar.posterior(m(3), ar.Evidence(X)), "found an Evidence"),
        (lambda m: ar.posterior(m(4), HOLED, particles=0), "particles=0"),
        (lambda m: mixed()(3, [X]), "unless context_by_step is True"),
        (lambda m: mixed(context_by_step=True)(2, [X]), "each of the 2 steps"),
        (lambda m: mixed(context_by_step=True)(4, [X]).sample(), "or ends before it"),
        (lambda m: ar.Ensemble([m(3)]), "single model"),
        (lambda m: ar.EnsembleModule([m])(), "member of an ensemble"),
        (lambda m: m(3).conditional(X, 0), "over sequences"),
        (lambda m: m(3).sample_sites(), "over sequences"),
        (lambda m: binary(context_features=2)(3), "needs a context"),
        (lambda m: binary(context_features=2)(3, X), "3 steps or for 3 sequences"),
        (lambda m: binary(context_features=2)(2, nan * X), "context holds nan"),
        (lambda m: mixed(context_by_step=True)(4, X), "each of the 4 steps"),
        (lambda m: mixed(context_by_step=True)(3, nan * X).sample(), "context holds nan"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(binary())
