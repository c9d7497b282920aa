"""Test log-likelihoods of BSDS300's image patches, beside flows that get as long, on one core."""

import time
from collections.abc import Callable
from typing import Any

import torch
import zuko
from common import Data, main, show
from torch import Tensor

import pyro_ar as ar

SECONDS = 900  # for each flow
PIXELS = 63

LogProb = Callable[[Tensor], Tensor]


def maf(transforms: int = 5, hidden: int = 512) -> Any:
    return zuko.flows.MAF(PIXELS, transforms=transforms, hidden_features=(hidden, hidden))


def spline_flow(affine: int = 3, splines: int = 2, hidden: int = 256) -> Any:
    """Affine layers come first, since a spline leaves the patches' long tails as they are."""
    splined = zuko.flows.NSF(PIXELS, transforms=splines, hidden_features=(hidden, hidden))
    layers = [*maf(affine, hidden).transform.transforms, *splined.transform.transforms]
    return zuko.flows.Flow(layers, splined.base)


def train_flow(flow: Any, train: Tensor, seconds: float, lr: float = 2e-3) -> LogProb:
    """Adam on whitened rows, with a rate that warms up and falls to zero as the time runs out."""
    start, mean = time.process_time(), train.mean(0)
    whitening = torch.linalg.cholesky(train.T.cov().double()).inverse().float()

    def log_prob(x: Tensor) -> Tensor:
        return flow().log_prob((x - mean) @ whitening.T) + whitening.diag().log().sum()

    optimizer = torch.optim.Adam(flow.parameters(), fused=True)
    while (used := (time.process_time() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = lr * min(50 * used, 1 - used)
        optimizer.zero_grad()
        log_prob(train[torch.randint(len(train), (256,))]).mean().neg().backward()
        torch.nn.utils.clip_grad_norm_(flow.parameters(), 5.0)
        optimizer.step()
    return log_prob


def report(name: str, train_model: Callable[[Tensor, Tensor], LogProb], data: Data) -> None:
    train, valid, test = data.patches()
    start = time.process_time()
    log_prob = train_model(train, valid)
    row = {"Model": name, "Seconds": round(time.process_time() - start)}
    with torch.no_grad():
        for split, rows in {"Validation": valid, "Test": test}.items():
            row[split] = f"{torch.cat([log_prob(x) for x in rows.split(2000)]).mean():.2f}"
    show("BSDS300", [row])


def gaussian(data: Data) -> None:
    def fitted(train: Tensor, valid: Tensor) -> LogProb:
        return torch.distributions.MultivariateNormal(train.mean(0), train.T.cov()).log_prob

    report("Gaussian", fitted, data)


def two_epochs(data: Data) -> None:
    def fitted(train: Tensor, valid: Tensor) -> LogProb:
        module = ar.RNADEModule(PIXELS)
        ar.fit(module, train, validation=valid, epochs=2, progress=False)
        return module().log_prob

    report("RNADE, default arguments, two epochs", fitted, data)


def long_rnades(data: Data) -> None:
    """A default RNADE for each of the eight ways to scan a square, in about ``SECONDS``."""

    def fitted(train: Tensor, valid: Tensor) -> LogProb:
        square = torch.arange(64).reshape(8, 8)
        scans = [side.rot90(turns).flatten() for side in (square, square.T) for turns in range(4)]
        members = [ar.RNADEModule(PIXELS, order=scan[scan < PIXELS]) for scan in scans]
        for member in members:
            ar.fit(member, train, validation=valid[:10_000], epochs=3, progress=False)
        return ar.Ensemble([member() for member in members]).log_prob

    report("Eight RNADEs", fitted, data)


def long_maf(data: Data) -> None:
    report("MAF", lambda train, _: train_flow(maf(), train, SECONDS), data)


def long_spline_flow(data: Data) -> None:
    report("Spline flow", lambda train, _: train_flow(spline_flow(), train, SECONDS), data)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    main(__doc__, gaussian, two_epochs, long_rnades, long_maf, long_spline_flow)
