"""Test negative log-likelihoods beside the published ones.

Every choice is made on validation rows, and test rows are scored once for each reported model.
Finished runs are kept in --results, so an interrupted benchmark resumes.
"""

import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import published
import torch
from common import Data, arguments, show
from torch import Tensor

import pyro_ar as ar

GRID = [
    ("relu", 1.0),
    ("relu", 4.0),
    ("sigmoid", 0.5),
]  # activation and l1, for the Twenty Datasets
Fitted = Iterator[tuple[str, Callable[[Tensor], Tensor]]]  # each model's name and its log_prob


class Runs:
    """Runs that each fit some models in turn. A model's time includes those fitted before it."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self.path = path

    def __call__(
        self, key: str, models: Callable[[Tensor, Tensor], Fitted], *splits: Tensor, seed: int = 0
    ) -> dict[str, Any]:
        for line in self.path.read_text().splitlines(keepends=True):
            if line.endswith("}\n") and line.startswith(json.dumps({"key": key})[:-1]):
                return json.loads(line)["results"]
        torch.manual_seed(seed)
        train, valid, test = splits
        results, start = {}, time.perf_counter()
        for name, log_prob in models(train, valid):
            seconds = time.perf_counter() - start
            with torch.no_grad():
                nll = -torch.cat([log_prob(rows) for rows in test.split(4096)]).double()
            results[name] = {
                "nll": nll.mean().item(),
                "se": nll.std().item() / len(nll) ** 0.5,
                "s": seconds,
            }
        with self.path.open("a") as file:
            file.write("\n" + json.dumps({"key": key, "results": results}) + "\n")
        return results


def cell(result: dict[str, float], digits: int = 2) -> str:
    return f"{result['nll']:.{digits}f} ± {result['se']:.2f} ({result['s']:.0f} s)"


def fitted(module: Any, train: Tensor, valid: Tensor, **options: Any) -> tuple[Any, float]:
    """The module's distribution after ``fit``, and its validation loss."""
    result = ar.fit(module, train, validation=valid, progress=False, **options)
    return module(), min(result.validation_nll)


def nade(data: Data, runs: Runs) -> None:
    def default(kind: Any, shuffled: bool, train: Tensor, valid: Tensor) -> Fitted:
        D = train.shape[1]
        yield (
            "model",
            fitted(kind(D, order=torch.randperm(D) if shuffled else None), train, valid)[
                0
            ].log_prob,
        )

    for k, kind in enumerate([ar.FVSBNModule, ar.NADEModule]):
        rows = []
        for name, paper in published.NADE.items():
            rows.append({"Data": name, "Paper": f"{paper[k]:.2f} ± {paper[2]}"})
            for order, shuffled in [("Random order", True), ("File order", False)]:
                key = f"{kind.__name__}/{name}/{order}"
                rows[-1][order] = cell(
                    runs(key, partial(default, kind, shuffled), *data.binary(name))["model"]
                )
        show(f"{kind.__name__} with default arguments", rows)


def mnist(data: Data, runs: Runs) -> None:
    def one(order: Tensor, train: Tensor, valid: Tensor, epochs: int = 8) -> Any:
        return fitted(
            ar.NADEModule(784, hidden=500, order=order), train, valid, epochs=epochs, batch_size=128
        )[0]

    def shuffled(train: Tensor, valid: Tensor) -> Fitted:
        yield "One NADE, random order", one(torch.randperm(784), train, valid, epochs=16).log_prob

    def scans(train: Tensor, valid: Tensor) -> Fitted:
        pixels = torch.arange(784).reshape(28, 28)
        members = [one(pixels.flatten(), train, valid)]
        yield "One NADE, file order", members[0].log_prob
        members += [one(pixels.rot90(turns).flatten(), train, valid) for turns in (1, 2)]
        yield "Three NADEs, scanning from three sides", ar.Ensemble(members).log_prob

    splits = data.mnist()
    results = runs("fixed mnist/random", shuffled, *splits)
    results |= runs("fixed mnist/scans", scans, *splits)
    show(
        f"MNIST (the paper's NADE: {published.MNIST})",
        [{"Model": k, "Test": cell(v)} for k, v in results.items()],
    )


def rnades(train: Tensor, valid: Tensor) -> Fitted:
    D = train.shape[1]
    members = [fitted(ar.RNADEModule(D), train, valid)[0]]
    yield "RNADE", members[0].log_prob
    members += [
        fitted(ar.RNADEModule(D, order=torch.randperm(D)), train, valid)[0] for _ in range(3)
    ]
    yield "Four RNADEs", ar.Ensemble(members).log_prob


def cross_validate(
    runs: Runs, key: str, x: np.ndarray, folds: int, *contenders: Any
) -> dict[str, str]:
    """Means over the first ``folds`` of ten folds, in units standardised by the other nine."""
    parts, results = np.array_split(np.random.default_rng(0).permutation(x), 10), {}
    for k in range(folds):
        rest = np.concatenate(parts[k + 1 :] + parts[:k])
        splits = rest[len(parts[k]) :], rest[: len(parts[k])], parts[k]
        splits = [torch.tensor((s - rest.mean(0)) / rest.std(0)).float() for s in splits]
        for models in contenders:
            for name, result in runs(
                f"{key}/{k}/{models.__name__}", models, *splits, seed=k
            ).items():
                results.setdefault(name, []).append(result)
    return {name: cell(over_folds(found)) for name, found in results.items()}


def over_folds(results: list[dict[str, float]]) -> dict[str, float]:
    """The means, and a standard error over the folds or, with only one, over its rows."""
    if len(results) == 1:
        return results[0]
    nlls = [result["nll"] for result in results]
    seconds = np.mean([result["s"] for result in results])
    return {"nll": np.mean(nlls), "se": np.std(nlls, ddof=1) / len(nlls) ** 0.5, "s": seconds}


def real(data: Data, runs: Runs) -> None:
    rows = [
        {
            "Data": name,
            "Paper": f"{paper:.2f}",
            **cross_validate(runs, name, data.real(name), 10, peers.gaussian, rnades),
        }
        for name, paper in published.RNADE.items()
    ]
    show("RNADE with default arguments, ten folds", rows)


def dequantised(data: Data, runs: Runs) -> None:
    rows = []
    for name in ("red_wine", "white_wine"):
        x = np.unique(data.real(name), axis=0)
        x += (np.random.default_rng(0).random(x.shape) - 0.5) * [
            rounding_step(column) for column in x.T
        ]
        contenders = peers.gaussian_mixture, peers.spline_flow, rnades
        rows.append(
            {"Data": name, **cross_validate(runs, f"dequantised {name}", x, 5, *contenders)}
        )
    show("Wine without duplicates, dequantised, five folds", rows)


def rounding_step(column: np.ndarray) -> float:
    """The coarsest step, of 1, 2 or 5 times a power of ten, on which most of the values lie."""
    steps = [m * 10.0**-e for e in range(7) for m in (5, 2, 1)]
    return next(
        s
        for s in steps
        if np.isclose(column / s, np.round(column / s), rtol=0, atol=1e-6).mean() > 0.75
    )


def twenty(data: Data, runs: Runs) -> None:
    def recipe(train: Tensor, valid: Tensor) -> Fitted:
        def one(activation: str, l1: float) -> tuple[Any, float]:
            D = train.shape[1]
            return fitted(
                ar.NADEModule(D, hidden=256, activation=activation, order=torch.randperm(D)),
                train,
                valid,
                l1=l1,
            )

        tried = {setting: one(*setting) for setting in GRID}
        best = min(GRID, key=lambda setting: tried[setting][1])
        yield f"{best[0]}, {best[1]:g}", tried[best][0].log_prob
        yield "ensemble", ar.Ensemble([tried[best][0], *(one(*best)[0] for _ in range(7))]).log_prob

    rows = []
    for name, (best, source) in published.TWENTY.items():
        (chosen, single), (_, ensemble) = runs(f"twenty/{name}", recipe, *data.binary(name)).items()
        rows.append({"Data": name, "Published best": f"{best} ({source})", "Chosen": chosen})
        rows[-1] |= {"One NADE": f"{single['nll']:.2f}", "Eight NADEs": cell(ensemble)}
        rows[-1]["Gap"] = f"{round(ensemble['nll'], 2) - best:+.2f}"
    show(
        f"The Twenty Datasets: {sum(float(row['Gap']) <= 0 for row in rows)} equalled or beaten",
        rows,
    )


if __name__ == "__main__":
    suites = {suite.__name__: suite for suite in (nade, mnist, real, dequantised, twenty)}
    parser = arguments(__doc__, list(suites))
    parser.add_argument("--results", type=Path, default="output/likelihood.jsonl")
    args = parser.parse_args()
    for suite in args.only:
        suites[suite](args.data, Runs(args.results))
