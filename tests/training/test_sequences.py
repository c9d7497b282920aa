"""``fit`` on sequences: accuracy against true models, the split, the windows and the errors."""

import numpy as np
import pytest
import torch
from torch import nan
from torch.distributions import Normal
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

import pyro_ar as ar
from pyro_ar._models.module import internals
from pyro_ar._training.process_group import ProcessGroup
from pyro_ar._training.sequences import TRAINING_WINDOW, SequenceReader
from pyro_ar._training.sources import RowFormat
from pyro_ar._variables import Noise

from ..samples import MIXED, hide, randomize


def small(**options):
    return ar.SequenceModule([ar.Real(components=2)], hidden=4, **options)


def autoregression(count, steps, slope):
    x = torch.randn(count, steps, 1)
    for t in range(1, steps):
        x[:, t] += slope * x[:, t - 1]
    return x


def excess(module, x, slope):
    """Nats a step over the true model, after a history of two steps."""
    truth = Normal(slope * x[:, 1:-1], 1).log_prob(x[:, 2:])
    found = module(x.shape[1] - 2, history=x[:, :2]).log_prob_by_variable(x[:, 2:])
    return (truth - found).mean().item()


def test_the_defaults_of_fit_learn_a_ragged_autoregression():
    module = ar.SequenceModule([ar.Real()], hidden=16)
    train = [x[: 3 + k % 8] for k, x in enumerate(autoregression(400, 10, 0.8))]
    ar.fit(module, train, progress=False)
    assert excess(module, autoregression(500, 10, 0.8), 0.8) < 0.03
    draws = module(10, history=torch.tensor([[0.0], [2]])).sample((2000,))[:, -1]
    assert draws.std().item() == pytest.approx(((1 - 0.64**10) / 0.36) ** 0.5, rel=0.1)


def test_one_random_walk_with_a_typo_serves_far_beyond_its_range():
    module = ar.SequenceModule([ar.Real()], hidden=4)
    walk = 1000 + 0.01 * autoregression(1, 2000, 1)[0]
    walk[700] = 1e6
    ar.fit(module, walk, epochs=10, progress=False)
    test = 1050 + 0.01 * autoregression(100, 20, 1)
    truth = Normal(test[:, 1:-1], 0.01).log_prob(test[:, 2:]).mean()
    found = module(18, history=test[:, :2]).log_prob_by_variable(test[:, 2:]).mean()
    assert truth - found < 0.05


def fitted(x, epochs=3):
    module = ar.SequenceModule([ar.Real()] * x.shape[-1], hidden=8)
    ar.fit(module, x, epochs=epochs, progress=False)
    return module


def medians(module, steps, history):
    return module(steps, history=history).sample((1000,)).median(0).values


@pytest.mark.parametrize(("steps", "shifted", "size"), [(50, 5, 10), (300, 6, 1000)])
def test_a_shift_in_the_newest_steps_is_followed(steps, shifted, size):
    x = 10 + torch.randn(steps, 1)
    x[-shifted:] += size
    assert medians(fitted(x), 1, x).item() == pytest.approx(10 + size, abs=3)


def test_a_quarterly_figure_in_a_monthly_frame_keeps_its_trend():
    x = torch.stack([100 + 2 * torch.arange(34.0), torch.zeros(34)], -1) + torch.randn(34, 2)
    x[torch.arange(34) % 3 != 0, 0] = nan
    assert medians(fitted(x, 1), 3, x)[-1, 0].item() == pytest.approx(172, abs=4)


def test_noise_with_gaps_is_not_taken_for_a_walk():
    x, module = torch.randn(600, 1), small()
    x[torch.arange(600) % 4 != 0] = nan
    module.initialize(x)
    assert not module.differencing.differenced


def test_series_that_drift_together_stay_together_and_a_third_goes_its_own_way():
    level, other = (0.5 + torch.randn(2, 600)).cumsum(1)
    x = torch.stack([level, 2 * level + 0.5 * torch.randn(600), other], -1)
    last = fitted(x)(100, history=x).sample((300,))[:, -1]
    assert (last[:, 1] - 2 * last[:, 0]).square().mean().sqrt() < 0.8
    assert_close(last.mean(0) - x[-1], torch.tensor([50.0, 100, 50]), rtol=0.4, atol=0)
    assert (last[:, 2] - last[:, 0]).std().item() == pytest.approx(200**0.5, rel=0.3)


@pytest.mark.parametrize("slope", [0.8, 0.3, -0.6])
def test_a_shock_beyond_the_training_range_dies_away_at_the_usual_rate(slope):
    found = medians(fitted(autoregression(300, 30, slope), 1), 3, torch.tensor([[0.0], [20]]))
    assert_close(found[:, 0], 20 * slope ** torch.arange(1, 4), atol=1, rtol=0)


def test_a_seasonal_lag_is_found():
    x = torch.randn(900, 1)
    for t in range(12, 900):
        x[t] += 0.9 * x[t - 12]
    truth = Normal(0.9 * x[588:-12], 1).log_prob(x[600:]).mean()
    assert truth - fitted(x[:600])(300, history=x[:600]).log_prob(x[600:]) / 300 < 0.1


def test_the_linear_model_never_explodes():
    x = 1.05 ** torch.arange(100.0)[:, None] + 0.01 * torch.randn(100, 1)
    assert medians(fitted(x, 1), 200, x).max() < 100 * x.max()  # growth would make it 17,000


def test_a_price_that_mostly_stays_put_keeps_its_peak():
    moves = autoregression(1, 2000, 0.9)[0] * (torch.rand(2000, 1) < 0.5)
    module = small()
    module.initialize(moves.cumsum(0))
    assert module.differencing.slopes is None


@pytest.mark.parametrize("case", ["constant", "copies", "two steps", "unknown"])
def test_degenerate_series_fit(case):
    walk = autoregression(1, 40, 1)[0]
    other = {"constant": 0 * walk, "unknown": nan * walk}.get(case, walk)
    x = torch.cat([walk, other], -1)[: 2 if case == "two steps" else None]
    module = ar.SequenceModule([ar.Real()] * 2, hidden=2)
    ar.fit(module, x, epochs=1, batch_size=2048, progress=False)
    assert module(3, history=x[:2]).sample().isfinite().all()


@pytest.mark.slow
def test_twins_with_holes_are_learned_as_tight_as_they_are():
    level = autoregression(40, 20, 0.7)
    x = hide(torch.cat([level, level + 0.05 * torch.randn_like(level)], -1), 0.2)
    gap = fitted(x, 8)(10).sample((1000,))[:, 1:].diff()
    assert gap.abs().median().item() == pytest.approx(0.05 * 0.674, rel=0.25)


def test_the_state_remembers_what_the_last_rows_do_not_show():
    x = torch.randint(2, (600, 4, 1)).float()
    x[:, 3] = x[:, 0]
    module = ar.SequenceModule(1, hidden=16)
    ar.fit(module, x, epochs=15, lr=0.03, progress=False)
    assert module(4).log_prob_by_variable(x)[:, 3].mean() > -0.1


def test_holes_are_integrated_out_and_not_skipped_over():
    module, x = small(), autoregression(500, 6, 1)
    x[:, 1:-1] = hide(x[:, 1:-1], 0.4)
    ar.fit(module, x, epochs=4, lr=0.02, progress=False)
    gap = module(1, history=torch.tensor([[0.0], [0.5], [nan], [1]]))
    assert excess(module, autoregression(500, 6, 1), 1) < 0.03
    assert gap.sample((3000,)).std().item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("by_step", [False, True])
def test_a_context_is_learned_and_its_layout_kept(by_step):
    context = torch.randn(200, 6, 1) if by_step else torch.randn(200, 1)
    x = 3 * context.reshape(200, -1, 1) + 0.5 * torch.randn(200, 6, 1)
    x[0, 4:] = nan
    module = small(context_features=1)
    module.context_by_step = None if by_step else False  # which must leave it untouched
    result = ar.fit(module, x, context=context, validation=(x, context), epochs=2, progress=False)
    loss = -module(6, context).log_prob(x).sum().item() / (1200 - 2)
    assert module.context_by_step is by_step
    assert result.validation_nll[result.best_epoch] == pytest.approx(loss, abs=1e-4)
    later = module(6, context).log_prob_by_variable(x)[:, 1:].mean()
    assert -later < Normal(0, 0.5).entropy() + 0.1


def test_lists_and_padded_arrays_give_the_same_fit_on_any_default_device():
    source = randomize(ar.SequenceModule(MIXED, hidden=3), 0.2)
    sequences = [hide(source(steps).sample(), 0.1) for steps in (5, 2, 7)]
    padded = pad_sequence(sequences, batch_first=True, padding_value=nan).numpy()
    results = []
    for data, device in [(sequences, "cpu"), (padded, "meta")]:
        torch.manual_seed(0)
        module = ar.SequenceModule(MIXED, hidden=3)
        with torch.device(device):
            results.append(ar.fit(module, data, epochs=1, progress=False))
            assert module(2, history=sequences[0]).sample().is_cpu
    assert results[0] == results[1]


def batches(lengths):
    """The training and validation batches of sequences whose cells number their steps."""
    sequences = torch.arange(sum(lengths)).float()[:, None].split(lengths)
    module = small()
    form = RowFormat(internals(module).schema, module.scale, None)
    group, noise = ProcessGroup(module), Noise(0)
    reader = SequenceReader(module, form, internals(module).objective())
    train, valid = reader.read("data", sequences, None).split(0.1, noise)
    train, valid = list(train.shuffled(500, 1, group, noise)), list(valid.in_order(group))
    steps = [torch.cat([batch.cells.known[:, 0] for batch in part]) for part in (train, valid)]
    assert torch.equal(torch.cat(steps).sort().values, torch.arange(sum(lengths)).float())
    return train, steps[1], sequences


def test_whole_sequences_are_held_out_and_little_is_padding():
    train, held_out, sequences = batches(torch.randint(1, 120, (200,)).tolist())
    shares = [torch.isin(x, held_out).float().mean().item() for x in sequences]
    assert sorted(shares) == [0] * 180 + [1] * 20
    assert torch.cat([batch.context.present.flatten() for batch in train]).float().mean() > 0.8


def test_one_series_is_split_into_stretches_and_trained_in_windows():
    train, held_out, _ = batches([20_000])
    assert len(held_out) == 2000 and held_out.max() == 17_999  # so the newest are trained on
    assert max(batch.context.x.shape[1] for batch in train) <= 1.25 * TRAINING_WINDOW
    assert max(batch.context.x.numel() for batch in train) < 1000


X = torch.ones(3, 1)


@pytest.mark.parametrize(
    ("features", "data", "options", "message"),
    [
        (0, [], {}, "no sequences"),
        (0, [X, X[:0]], {}, "sequence 1 of data is empty"),
        (0, np.full((2, 3, 1), np.nan), {}, "sequence 0 of data is empty"),
        (0, [X, torch.ones(3, 2)], {}, r"sequence 1 of data must have shape \(steps, 1\)"),
        (0, X[:, 0], {}, r"found \(3,\); write data\[:, None\]"),
        (0, [X / 0], {}, "column 0 of data holds inf"),
        (0, [X[:1]], {}, "too few steps"),
        (0, [[1.0]], {}, "each entry of data must be"),
        (0, ar.Evidence(X), {}, "must be a list of tensors"),
        (0, [X, X], {"weights": torch.ones(2)}, "no weights for sequences"),
        (0, [X, X], {"context": [X, X]}, "context_features=0"),
        (1, [X, X], {}, "needs a context"),
        (1, [X, X], {"context": [X]}, "each of the 2 sequences"),
        (1, [X, X], {"context": [X, X[:2]]}, r"sequence 1 of data must have shape \(1,\) or \(3"),
        (1, [X], {"context": [X * nan]}, "context holds nan"),
        (1, [X], {"context": [X], "validation": [X]}, r"must be \(sequences, context\)"),
    ],
)
def test_errors(features, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ar.fit(small(context_features=features), data, progress=False, **options)
