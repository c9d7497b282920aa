"""Other libraries' density models, each tuned on the validation rows."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import zuko
from sklearn.mixture import GaussianMixture
from torch import Tensor


def gaussian(train: Tensor, valid: Tensor) -> Iterator[tuple[str, Any]]:
    rows = torch.cat([train, valid]).double()
    yield "Gaussian", torch.distributions.MultivariateNormal(rows.mean(0), rows.T.cov()).log_prob


def gaussian_mixture(train: Tensor, valid: Tensor) -> Iterator[tuple[str, Any]]:
    grid = itertools.product([2, 4, 6, 8, 12, 16, 24], [1e-3, 1e-2, 3e-2])
    models = [GaussianMixture(k, reg_covar=r, random_state=0).fit(train.double()) for k, r in grid]
    best = max(models, key=lambda model: model.score(valid.double()))
    yield "GaussianMixture", lambda x: torch.tensor(best.score_samples(x.double()))


def spline_flow(train: Tensor, valid: Tensor) -> Iterator[tuple[str, Any]]:
    grid = [(1, (128,)), (2, (64, 64)), (3, (32,))]
    flows = [zuko.flows.NSF(train.shape[1], transforms=n, hidden_features=h) for n, h in grid]
    yield (
        "zuko NSF",
        min((_train(flow, train, valid) for flow in flows), key=lambda pair: pair[0])[1]().log_prob,
    )


def _train(flow: Any, train: Tensor, valid: Tensor) -> tuple[float, Any]:
    """Adam with averaged weights and early stopping, like ``fit``."""
    optimizer = torch.optim.AdamW(flow.parameters(), lr=3e-3, weight_decay=0.1, fused=True)
    average = torch.optim.swa_utils.AveragedModel(
        flow, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.98)
    )
    best, waited = (torch.inf, flow), 0
    while waited < 8:
        for rows in train[torch.randperm(len(train))].split(128):
            optimizer.zero_grad()
            flow().log_prob(rows).mean().neg().backward()
            optimizer.step()
            average.update_parameters(flow)
        with torch.no_grad():
            loss = -average().log_prob(valid).mean().item()
        best, waited = (
            ((loss, copy.deepcopy(average)), 0) if loss < best[0] - 1e-3 else (best, waited + 1)
        )
    return best
