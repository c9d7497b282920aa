"""``fit`` on sequences: accuracy against true models, the split, the windows and the errors."""

import numpy as np
import pytest
import torch
from torch import nan
from torch.distributions import Normal
from torch.nn.utils.rnn import pad_sequence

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
    train, valid = SequenceReader(module, form).read("data", sequences, None).split(0.1, noise)
    train, valid = list(train.shuffled(500, 1, group, noise)), list(valid.in_order(group))
    steps = [torch.cat([batch.cells.known[:, 0] for batch in part]) for part in (train, valid)]
    assert torch.equal(torch.cat(steps).sort().values, torch.arange(sum(lengths)).float())
    return train, steps[1], sequences


def test_whole_sequences_are_held_out_and_little_is_padding():
    train, held_out, sequences = batches(torch.randint(1, 120, (200,)).tolist())
    shares = [torch.isin(x, held_out).float().mean().item() for x in sequences]
    assert sorted(shares) == [0] * 180 + [1] * 20
    assert torch.cat([batch.context.present.flatten() for batch in train]).float().mean() > 0.8


def test_one_series_is_split_by_time_and_trained_in_windows():
    train, held_out, _ = batches([20_000])
    assert held_out.min() == 18_000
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
