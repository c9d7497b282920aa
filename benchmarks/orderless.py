"""The orderless NADE: test likelihoods, digit completion, and where a training step's time goes.

Exact scores take one pass for each column and order, so they use a random subset of the test rows.
Fitted models are kept in --models, so an interrupted benchmark resumes.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import likelihood
import published
import torch
from common import arguments, show, timed
from torch import Tensor

import pyro_ar as ar

ORDERS = 16
MNIST_BATCH = 512
PARTICLES = 1000  # for posterior on a NADE
TOP_HALF = torch.arange(784) < 392


def kept(path: Path, fitted: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The distribution of the module that ``fitted`` returns, or that an earlier run saved."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        ar.save(fitted(*args, **options), path)
    return ar.load(path).requires_grad_(False)()


def fit(module: Any, train: Tensor, valid: Tensor, **options: Any) -> Any:
    result, seconds = timed(ar.fit, module, train, validation=valid, progress=False, **options)
    best = min(result.validation_nll)
    effort = f"{len(result.validation_nll)} epochs and {seconds:.0f} s"
    print(f"{best:.2f} on validation, with l1={result.l1:.2g}, in {effort}", flush=True)
    return module


def subset(test: Tensor, rows: int) -> Tensor:
    return test[torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:rows]]


def by_order(d: Any, x: Tensor, count: int) -> Tensor:
    """The negative log-likelihoods (count, N) of rows in some random orders."""
    generator = torch.Generator().manual_seed(0)
    orders = [torch.randperm(x.shape[1], generator=generator) for _ in range(count)]
    return torch.stack([-d.reorder(order).log_prob(x).double() for order in orders])


def mixed(nlls: Tensor) -> Tensor:
    """What ``Ensemble`` gives for these members, without scoring them again."""
    return math.log(len(nlls)) - (-nlls).logsumexp(0)


def mean(values: Tensor, digits: int = 2) -> str:
    return f"{values.mean():.{digits}f} ± {values.std() / len(values) ** 0.5:.{digits}f}"


class Extrapolation:
    """The score on all test rows: that of a NADE, plus the gap to it on a subset."""

    def __init__(self, nade: Any, test: Tensor, some: Tensor) -> None:
        self.on_all = -nade.log_prob(test).double().mean()
        self.on_some = -nade.log_prob(some).double()
        self.unseen = 1 - len(some) / len(test)

    def __call__(self, nll: Tensor) -> str:
        gap = nll - self.on_some
        error = gap.std() * (self.unseen / len(gap)) ** 0.5
        return f"{self.on_all + gap.mean():.2f} ± {error:.2f}"


def small(args: argparse.Namespace) -> None:
    rows = []
    for name in args.sets or published.ORDERLESS:
        torch.manual_seed(0)
        train, valid, test = args.data.binary(name)
        size = train.shape[1]
        d = kept(args.models / name, fit, ar.OrderlessNADEModule(size), train, valid)
        nade = ar.NADEModule(size, hidden=128, order=torch.randperm(size))
        nade = kept(args.models / f"{name}-nade", fit, nade, train, valid, epochs=8)
        some = subset(test, args.rows)
        nlls = by_order(d, some, ORDERS)
        on_all = Extrapolation(nade, test, some)
        rows.append(
            {
                "Data": name,
                "Rows scored": f"{len(some):,} of {len(test):,}",
                "16 orders, those rows": mean(mixed(nlls)),
                "One order, all rows": on_all(nlls.mean(0)),
                "16 orders, all rows": on_all(mixed(nlls)),
                "Paper, 16 orders": published.ORDERLESS[name],
            }
        )
    show("The small binary sets, with default arguments", rows)


def orderless(train: Tensor, valid: Tensor) -> likelihood.Fitted:
    size = train.shape[1]
    d = likelihood.fitted(ar.OrderlessNADEModule([ar.Real()] * size), train, valid)[0]
    yield "One order", d.log_prob
    yield "16 orders", ar.Ensemble(d.reorder(torch.randperm(size)) for _ in range(ORDERS)).log_prob


def real(args: argparse.Namespace) -> None:
    runs = likelihood.Runs(args.models / "real.jsonl")
    rows = []
    for name in args.sets or published.RNADE:
        contenders = likelihood.rnades, orderless
        scores = likelihood.cross_validate(
            runs, name, args.data.real(name), args.folds, *contenders
        )
        rows.append({"Data": name, **scores})
    show(f"Real columns with default arguments, {args.folds} of ten folds", rows)


def deep_mnist() -> Any:
    return ar.OrderlessNADEModule(784, hidden=384, depth=5, own_order=0)


def fit_mnist(train: Tensor, valid: Tensor, epochs: int) -> Any:
    """A plain fit until the network begins to memorise digits, and then a regularised one."""
    options = {"patience": 2 * epochs, "batch_size": MNIST_BATCH, "lr": 0.001}
    module = fit(deep_mnist(), train, valid, epochs=epochs, l1=0.03, **options)
    module.dropout = 0.1
    return fit(module, train, valid, epochs=2 * epochs, l1=0, weight_decay=50, **options)


def mnist_models(args: argparse.Namespace) -> tuple[Any, Any, Tensor]:
    """The orderless NADE, a NADE in pixel order, and the test rows."""
    train, valid, test = args.data.mnist()
    torch.manual_seed(0)
    d = kept(args.models / f"mnist-{args.epochs}", fit_mnist, train, valid[:2000], args.epochs)
    torch.manual_seed(0)
    nade = ar.NADEModule(784, hidden=500)
    nade = kept(args.models / "mnist-nade", fit, nade, train, valid, epochs=8, batch_size=128)
    return d, nade, test


def mnist(args: argparse.Namespace) -> None:
    d, nade, test = mnist_models(args)
    some = subset(test, args.rows)
    on_all = Extrapolation(nade, test, some)
    nlls = by_order(d, some, args.orders)
    scores = {
        "NADE, pixel order": on_all.on_some,
        "Orderless, pixel order": -d.log_prob(some).double(),
        "Orderless, one random order": nlls.mean(0),
        f"Orderless, {args.orders} random orders": mixed(nlls),
    }
    rows = [
        {"Model": name, f"{len(some):,} test rows": mean(nll), "All test rows": on_all(nll)}
        for name, nll in scores.items()
    ]
    rows[0]["All test rows"] = mean(-nade.log_prob(test).double())
    one, many = published.ORDERLESS_MNIST
    show(f"MNIST (the paper: {one}, and {many} in 128 orders)", rows)


def completers(d: Any, nade: Any) -> dict[str, Callable[[Tensor], Tensor]]:
    return {
        "`given(...).mean`, orderless": lambda evidence: d.given(evidence).mean,
        "`posterior(...).mean`, NADE": lambda evidence: (
            ar.posterior(nade, evidence, particles=PARTICLES, progress=False).mean
        ),
    }


def completion(args: argparse.Namespace) -> None:
    d, nade, test = mnist_models(args)
    images = subset(test, args.images)
    evidence = images.masked_fill(TOP_HALF, math.nan)
    briers = {
        name: (complete(evidence) - images)[:, TOP_HALF].square().mean(-1)
        for name, complete in completers(d, nade).items()
    }
    ours, theirs = briers.values()
    briers["Difference"] = ours - theirs
    rows = [{"Method": name, "Brier score": mean(brier, 4)} for name, brier in briers.items()]
    show(f"The top half of {len(images)} digits, from the bottom half", rows)


def speed(args: argparse.Namespace) -> None:
    """Times, which need no more than a few steps of training."""
    train = args.data.mnist()[0]
    steps = 20
    x = train[: steps * MNIST_BATCH]
    options = {"validation": None, "epochs": 1, "batch_size": MNIST_BATCH, "progress": False}
    module = deep_mnist()
    nade = ar.NADEModule(784, hidden=500)
    ar.fit(module, x, **options)
    ar.fit(nade, x, **options)

    seconds = statistics.median(timed(ar.fit, module, x, **options)[1] for _ in range(3))
    with torch.profiler.profile() as profile:
        ar.fit(module, x, **options)
    products = [event for event in profile.key_averages() if event.key.endswith("mm")]
    spent = sum(event.self_cpu_time_total for event in products) / 1e6
    row = {
        "ms a step": f"{1000 * seconds / steps:.1f}",
        "In matrix products": f"{spent / seconds:.0%}",
    }
    show("Training on MNIST", [row])

    evidence = train[-1000:].masked_fill(TOP_HALF, math.nan)
    times = []
    with torch.no_grad():
        for complete, images in zip(completers(module(), nade()).values(), (1000, 4), strict=True):
            complete(evidence[:1])
            times.append(timed(complete, evidence[:images])[1] / images)
    row = {
        "`given`, ms an image": f"{1000 * times[0]:.3f}",
        "`posterior`, ms an image": f"{1000 * times[1]:.0f}",
        "Ratio": f"{times[1] / times[0]:,.0f}",
    }
    show("Completing the top half of a digit", [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, real, mnist, completion, speed)}
    parser = arguments(__doc__, list(parts))
    parser.add_argument("--models", type=Path, default="output/orderless")
    parser.add_argument("--sets", nargs="+", help="only these data sets, of small or of real")
    parser.add_argument("--rows", type=int, default=2000, help="the most test rows to score")
    parser.add_argument("--folds", type=int, default=10, help="of the real sets' ten")
    parser.add_argument("--epochs", type=int, default=100, help="of MNIST's first fit")
    parser.add_argument("--orders", type=int, default=32, help="in MNIST's ensemble")
    parser.add_argument("--images", type=int, default=200, help="to complete")
    args = parser.parse_args()
    for name in args.only:
        torch.manual_seed(0)
        parts[name](args)
