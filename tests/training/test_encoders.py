"""``fit`` on any torch module that maps a context to one of our distributions."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyro_ar as ar

from ..samples import hide


def fit(module, data, **options):
    return ar.fit(module, data, progress=False, **options)


def head(features):
    return ar.RNADEModule(2, hidden=8, components=1, context_features=features)


def images(rows):
    """Pictures (rows, 1, 3, 3), and two noisy readings of their mean in large units."""
    pictures = torch.randn(rows, 1, 1, 1) + torch.randn(rows, 1, 3, 3)
    return pictures, 500 + 100 * (pictures.mean((1, 2, 3))[:, None] + 0.3 * torch.randn(rows, 2))


def test_the_encoder_is_trained_and_the_inner_module_initialised():
    (pictures, x), (new_pictures, new_x) = images(1000), images(2000)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), head(2))
    fit(
        model,
        hide(x, 0.1),
        context=pictures.double().numpy(),
        weights=torch.rand(1000) + 1,
        epochs=25,
        lr=0.02,
        batch_size=100,
    )
    assert_close(model[2].loc, x.mean(0), atol=10, rtol=0)
    entropy = math.log(2 * math.pi * math.e * 30**2)
    assert -model(new_pictures).log_prob(new_x).mean().item() == pytest.approx(entropy, abs=0.08)


def test_dropout_and_batch_normalisation_get_their_modes():
    class Watched(nn.Dropout):
        def forward(self, features):
            seen.add((self.training, torch.is_grad_enabled() and len(features) == 30))
            return super().forward(features)

    seen, (pictures, x) = set(), images(130)
    frozen = nn.BatchNorm2d(1).eval()
    model = nn.Sequential(
        frozen, nn.Flatten(), nn.Linear(9, 4), nn.BatchNorm1d(4), Watched(), head(4)
    )
    held = x[90:], pictures[90:]
    result = fit(
        model, x[:90], context=pictures[:90], validation=held, batch_size=30, lr=0.3, epochs=8
    )
    assert seen == {(True, True), (False, False)} and not model.training
    assert frozen.num_batches_tracked == 0 and model[3].num_batches_tracked == 3 * (
        result.best_epoch + 1
    )
    loss = -model(held[1]).log_prob(held[0]).mean().item()
    assert loss == pytest.approx(min(result.validation_nll), rel=1e-5)


def test_a_loader_of_tokens_gives_the_same_weights_as_arrays():
    tokens, x = torch.randint(5, (40, 3)), torch.randn(40, 2)
    first = nn.Sequential(nn.EmbeddingBag(5, 2), head(2))
    second = copy.deepcopy(first)
    torch.manual_seed(1)
    fit(first, x, context=tokens, epochs=2, batch_size=8)
    torch.manual_seed(1)
    fit(second, DataLoader(TensorDataset(x, tokens), batch_size=8), epochs=2)
    assert_close(first.state_dict(), second.state_dict())


def test_features_that_cannot_change_are_standardised():
    model, context = nn.Sequential(nn.Flatten(), head(4)), 1000 + torch.randn(50, 2, 2)
    fit(model, torch.randn(50, 2), context=context, epochs=1)
    assert_close(model[1].context_loc, context.flatten(1).mean(0))


def test_a_module_that_builds_the_distribution_itself():
    class Logistic(nn.Linear):
        def forward(self, context):
            return ar.FVSBN(torch.zeros(1, 1), super().forward(context))

    model, context = Logistic(1, 1), torch.randn(3000, 1)
    fit(model, (2 * context).sigmoid().bernoulli(), context=context, lr=0.1, epochs=10)
    assert model.weight.item() == pytest.approx(2, abs=0.2)


def test_a_context_that_requires_gradients_warns():
    with pytest.warns(UserWarning, match=r"context requires gradients.*nn\.Sequential"):
        fit(head(2), torch.randn(30, 2), context=nn.Linear(3, 2)(torch.randn(30, 3)), epochs=1)


@pytest.mark.parametrize(
    "error, message, model, context",
    [
        (TypeError, "returned a Tensor", nn.Linear(3, 2), torch.ones(9, 3)),
        (TypeError, "needs a pyro_ar module", nn.Linear(3, 2), None),
        (ValueError, "needs a context", nn.Sequential(head(3)), None),
        (ValueError, "one distribution for each row", nn.Sequential(head(3)), torch.ones(9, 2, 3)),
        (ValueError, r"context must have shape \(9, 3\)", nn.Sequential(head(3)), torch.ones(8, 3)),
        (
            ValueError,
            "context holds nan",
            nn.Sequential(nn.Linear(1, 3), head(3)),
            torch.arange(8, -1, -1.0).log()[:, None] * 0,
        ),
    ],
)
def test_errors(error, message, model, context):
    with pytest.raises(error, match=message):
        fit(model, torch.randn(9, 2), context=context)
