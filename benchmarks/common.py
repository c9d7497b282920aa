"""What the benchmarks share: their data, their arguments and their tables."""

import argparse
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pooch
import torch
from PIL import Image
from torch import Tensor

SPLITS = ("train", "valid", "test")


class Data:
    """A folder of public data sets. A missing file is downloaded, and its hash checked."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def file(self, name: str) -> Path:
        for path in (self.folder / name, self.folder / f"{name}.gz"):
            if path.exists():
                return path
        source = pooch.create(self.folder, base_url="")
        source.load_registry(Path(__file__).with_name("registry.txt"))
        return Path(source.fetch(name))

    def binary(self, name: str) -> list[Tensor]:
        """The standard training, validation and test rows."""
        files = (self.file(f"binary/{name}.{split}.data") for split in SPLITS)
        return [
            torch.tensor(pd.read_csv(f, header=None, dtype="float32").to_numpy()) for f in files
        ]

    def mnist(self) -> list[Tensor]:
        """The training, validation and test images in the fixed binarisation of the NADE papers."""
        with np.load(self.file("mnist/binarized_mnist.npz")) as arrays:
            return [torch.tensor(arrays[f"{split}_data"]).float() for split in SPLITS]

    def patches(self) -> list[Tensor]:
        """Training, validation and test patches of BSDS300, after Uria et al. (2013)."""
        photographs: dict[str, list[np.ndarray]] = {"train": [], "test": []}
        with tarfile.open(self.file("images/bsds300.tar")) as archive:
            for name in sorted(name for name in archive.getnames() if name.endswith(".jpg")):
                grey = Image.open(archive.extractfile(name)).convert("L")
                photographs[Path(name).parent.name].append(np.asarray(grey))
        rng = np.random.default_rng(0)
        return [
            _patches(photographs["train"][:180], 1_000_000, rng),
            _patches(photographs["train"][180:], 50_000, rng),
            _patches(photographs["test"], 250_000, rng),
        ]

    def real(self, name: str) -> np.ndarray:
        """``red_wine``, ``white_wine`` or ``parkinsons``, with the RNADE paper's columns."""
        if name == "parkinsons":
            dropped = [
                "subject#",
                "age",
                "sex",
                "Jitter(%)",
                "Jitter:DDP",
                "Shimmer",
                "Shimmer:DDA",
            ]
            return (
                pd.read_csv(self.file("tables/parkinsons_updrs.data"))
                .drop(columns=dropped)
                .to_numpy()
            )
        file = self.file(f"tables/winequality-{name.removesuffix('_wine')}.csv")
        return pd.read_csv(file, sep=";").drop(columns="quality").to_numpy()


def _patches(images: list[np.ndarray], count: int, rng: np.random.Generator) -> Tensor:
    """Random 8×8 patches, dequantised, without their mean and their last pixel: (count, 63)."""
    found = []
    for image, n in zip(
        images, rng.multinomial(count, [1 / len(images)] * len(images)), strict=True
    ):
        windows = np.lib.stride_tricks.sliding_window_view(image, (8, 8))
        top, left = (rng.integers(size, size=n) for size in windows.shape[:2])
        pixels = (windows[top, left].reshape(n, 64) + rng.random((n, 64))) / 256
        found.append((pixels - pixels.mean(1, keepdims=True))[:, :63].astype("float32"))
    return torch.from_numpy(rng.permutation(np.concatenate(found)))


def arguments(
    description: str | None, parts: Sequence[str], data: bool = True
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    if data:
        parser.add_argument(
            "--data", type=Data, required=True, metavar="DIR", help="where the data sets are kept"
        )
    return parser


def show(title: str, rows: list[dict[str, Any]]) -> None:
    """Print rows as a Markdown table."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    lines = [header, ["---"] * len(header), *([row.get(key, "") for key in header] for row in rows)]
    print(
        f"\n{title}\n",
        *(f"| {' | '.join(map(str, line))} |" for line in lines),
        sep="\n",
        flush=True,
    )


def hide(x: Tensor, share: float) -> Tensor:
    """Remove a share of the cells, completely at random."""
    return x.masked_fill(torch.rand(x.shape) < share, torch.nan)


def timed(work: Callable[..., Any], *args: Any, **options: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(*args, **options), time.perf_counter() - start


def peak_megabytes(setup: str, work: str) -> float:
    """How far ``work`` raises a new process's resident memory after ``setup``, on Linux."""
    code = f"""
import pathlib, re, torch, pyro_ar as ar
status = pathlib.Path("/proc/self/status")
def read(field): return int(re.search(field + r":\\s*(\\d+)", status.read_text())[1])
{setup}
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = read("VmRSS")
{work}
print((read("VmHWM") - before) / 1024)
"""
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent))


def main(description: str | None, *parts: Callable[[Data], None]) -> None:
    """Run the parts of a benchmark that the command line asks for, each from the same seed."""
    by_name = {part.__name__: part for part in parts}
    args = arguments(description, list(by_name)).parse_args()
    for name in args.only:
        torch.manual_seed(0)
        by_name[name](args.data)
