"""Fitting and imputing with missing cells, beside scikit-learn's IterativeImputer."""

from typing import Any

import numpy as np
import torch
from common import Data, hide, main, peak_megabytes, show, timed
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from torch import Tensor

import pyro_ar as ar


def fitted(train: Tensor, valid: Tensor) -> Any:
    module = ar.NADEModule(train.shape[1], hidden=128)
    ar.fit(module, train, validation=valid, progress=False)
    return module.requires_grad_(False)


def compare(title: str, test: Tensor, versions: dict[str, list[Tensor]]) -> None:
    rows = []
    for name, splits in versions.items():
        module, seconds = timed(fitted, *splits)
        rows.append(
            {
                "Training rows": name,
                "Test NLL": f"{-module().log_prob(test).mean():.3f}",
                "Seconds": f"{seconds:.0f}",
            }
        )
    show(title, rows)


def nltcs(data: Data) -> None:
    *splits, test = data.binary("nltcs")
    fitted(test[:50], test[:50])  # loads the kernels, so that neither timing includes them
    compare("nltcs", test, {"complete": splits, "20% missing": [hide(x, 0.2) for x in splits]})


def plants(data: Data) -> None:
    *splits, test = data.binary("plants")
    holed = [hide(x, 0.3) for x in splits]
    imputer = IterativeImputer(min_value=0, max_value=1, random_state=0).fit(holed[0])
    filled = [torch.tensor(imputer.transform(x)) for x in holed]
    versions = {"complete": splits, "30% missing": holed}
    versions["imputed, then rounded"] = [x.round() for x in filled]
    versions["imputed, then drawn"] = [x.bernoulli() for x in filled]
    compare("plants", test, versions)


def imputation(data: Data) -> None:
    train, valid, test = data.binary("plants")
    test, rows = test[:1000], []
    holed, held = hide(test, 0.2), hide(valid, 0.2)
    imputer = IterativeImputer(random_state=0).fit(train)
    on_valid = torch.tensor(imputer.transform(held))

    def log_loss(p: Tensor, truth: Tensor, evidence: Tensor) -> float:
        return (
            torch.nn.functional.binary_cross_entropy(p.float(), truth, reduction="none")[
                evidence.isnan()
            ]
            .mean()
            .item()
        )

    margin = min(
        [1e-4, 1e-3, 3e-3, 0.01, 0.03],
        key=lambda m: log_loss(on_valid.clamp(m, 1 - m), valid, held),
    )
    guesses = {
        "NADE": ar.posterior(fitted(train, valid)(), holed, particles=1000).mean.clamp(
            1e-4, 1 - 1e-4
        ),
        "IterativeImputer": torch.tensor(imputer.transform(holed)).clamp(margin, 1 - margin),
    }
    for name, p in guesses.items():
        errors = (p.round() != test)[holed.isnan()].float().mean()
        rows.append(
            {
                "Model": name,
                "Log-loss": f"{log_loss(p, test, holed):.4f}",
                "Error rate": f"{errors:.2%}",
            }
        )

    wine = np.random.default_rng(0).permutation(np.unique(data.real("white_wine"), axis=0))
    test, train = (
        torch.tensor((wine - wine[500:].mean(0)) / wine[500:].std(0)).float().tensor_split([500])
    )
    module, holed = ar.RNADEModule(train.shape[1]), hide(test, 0.2)
    ar.fit(module, train, progress=False)
    peer = torch.tensor(IterativeImputer(random_state=0).fit(train).transform(holed))
    for row, x in zip(
        rows, [ar.posterior(module(), holed, particles=1000).mean, peer], strict=True
    ):
        row["White wine RMSE"] = f"{(x - test)[holed.isnan()].square().mean().sqrt():.3f}"
    show("Imputing 20% of the cells of 1,000 plants and 500 wines", rows)


def memory(data: Data) -> None:
    setup = """
d = ar.NADEModule(64, hidden=256)()
x = d.sample((10_000,)).masked_fill(torch.rand(10_000, 64) < 0.5, torch.nan)
ar.posterior(d, x[:2], particles=200)
"""
    megabytes, seconds = timed(peak_megabytes, setup, "ar.posterior(d, x, particles=1000)")
    print(
        f"\nposterior on 10,000 rows x 1,000 particles, D=64, H=256: {megabytes:.0f} MB, "
        f"{seconds:.0f} s"
    )


if __name__ == "__main__":
    main(__doc__, nltcs, plants, imputation, memory)
