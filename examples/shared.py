"""What the examples share: their options, the digits, an SVI loop and pictures."""

import argparse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pyro
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor


def options(description: str | None) -> argparse.Namespace:
    """Parse ``--quick`` and ``--output``, and fix the seed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="cut a long example to a few steps")
    parser.add_argument("--output", type=Path, default="output", help="the folder for pictures")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    pyro.set_rng_seed(0)
    return args


def digits() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """scikit-learn's 8 x 8 digits in black and white: 1,400 to train on and 397 to test."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, test = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).split(
        1400
    )
    images = (images >= 8).float()
    return images[train], labels[train], images[test], labels[test]


def train(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    elbo: Any,
    steps: int,
    lr: float,
    *args: Any,
) -> None:
    """SVI, with a learning rate that falls tenfold."""
    optimizer = pyro.optim.ClippedAdam({"lr": lr, "lrd": 0.1 ** (1 / steps), "clip_norm": 1e4})
    svi = pyro.infer.SVI(model, guide, optimizer, elbo)
    for _ in range(steps):
        svi.step(*args)


@torch.no_grad()
def importance_weighted(
    model: Callable[..., Any], guide: Callable[..., Any], x: Tensor, draws: int
) -> float:
    """A lower bound on the mean log-likelihood, for a latent "z" and an observed "x"."""
    particles = pyro.plate("draws", draws, dim=-2)
    q = pyro.poutine.trace(particles(guide)).get_trace(x)
    p = pyro.poutine.trace(pyro.poutine.replay(particles(model), q)).get_trace(x)
    p.compute_log_prob()
    q.compute_log_prob()
    weights = p.nodes["x"]["log_prob"] + p.nodes["z"]["log_prob"] - q.nodes["z"]["log_prob"]
    return (weights.logsumexp(0) - torch.tensor(draws).log()).mean().item()


def show_digits(axes: Any, images: Tensor, title: str) -> None:
    """Draw images (n, 64), or (rows, n, 64), side by side."""
    grid = torch.nn.functional.pad(
        images.detach().reshape(-1, images.shape[-2], 8, 8), (1, 1, 1, 1)
    )
    axes.imshow(grid.transpose(1, 2).flatten(0, 1).flatten(1), cmap="Greys", vmin=0, vmax=1)
    axes.set_title(title, loc="left", fontsize=10)
    axes.axis("off")


def save_digits(path: Path, panels: Mapping[str, Tensor]) -> None:
    """Save one titled panel of digits under another."""
    heights = [0.5 + images.numel() / images.shape[-2] / 64 for images in panels.values()]
    side = 8 / max(images.shape[-2] for images in panels.values())
    figure = Figure(figsize=(8, 0.2 + side * sum(heights)), layout="constrained")
    axes = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for own, (title, images) in zip(axes, panels.items(), strict=True):
        show_digits(own, images, title)
    figure.savefig(path)
    print(f"Saved {path}")
