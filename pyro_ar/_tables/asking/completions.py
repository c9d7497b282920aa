"""What ties a table's draws to their rows: each row's own noise, and each draw's own model."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._chunks import chunk_size
from ..._networks.chain import NetworkChain
from ..._variables import Noise
from ..._variables.tilt import RANGES, Tilts
from .doubt import Models

TOGETHER = 16  # draws that exchange their rows, which then show 15 / 16 of the doubt
ROUNDS = 12  # each of which halves what is left of the draws' first arrangement


def row_keys(x: np.ndarray, noise: Noise) -> np.ndarray:
    """A random key (N,) for each row (N, D), from its cells and its rank among identical rows."""
    cells = pd.DataFrame(np.nan_to_num(x, nan=np.inf) + 0.0)  # one NaN, and one zero
    hashes = pd.util.hash_pandas_object(cells, index=False)
    ranks = hashes.groupby(hashes.to_numpy()).cumcount().to_numpy(np.uint64)
    salt = pd.util.hash_array(ranks + np.uint64(noise.next_seed() << 32))
    return pd.util.hash_array(hashes.to_numpy() ^ salt).view(np.int64)


def noise_of(keys: np.ndarray) -> Noise:
    """One stream for some rows together, from their keys (N,)."""
    return Noise(int(np.bitwise_xor.reduce(keys)) % 2**32)


def exchanged(
    chain: NetworkChain, x: Tensor, holes: Tensor, models: Models, noise: Noise
) -> Tensor:
    """Turn the fitted model's completions (S, N, D) of some holes (N, D) into those of S models.

    Solving each row anew for each model would take S times as long. Instead the draws exchange
    their completions of a row, by how much likelier each model finds each of them. These are the
    moves of replica exchange (Geyer, 1991), with Barker's rule.
    """
    x = x.clone()
    for draws in np.array_split(range(len(x)), max(len(x) // TOGETHER, 1)):
        span = slice(draws[0], draws[-1] + 1)
        tilts = models.of(models.draws[span]).tilts
        size = chunk_size(len(draws) ** 2 * max(RANGES, int(chain.schema.states.max())))
        for rows in holes.any(-1).nonzero()[:, 0].split(size):
            own = x[span, rows]
            held = _arrangement(_log_ratios(chain, own, holes[rows], tilts), noise)
            x[span, rows] = own.take_along_dim(held.unsqueeze(-1), 0)
    return x


def _log_ratios(chain: NetworkChain, x: Tensor, holes: Tensor, tilts: Tilts) -> Tensor:
    """How much likelier (S, S, N) each model finds each completion, but for a row's constant."""
    total = x.new_zeros(len(x), *x.shape[:2])
    for column, node in enumerate(chain.nodes):
        if (rows := holes[:, [column, *node.parents]].any(-1)).any():
            own = x[:, rows].flatten(0, 1)
            conditional = chain.conditional(own, column)
            tilt = tilts(own[None], column)
            log_ratios = tilt.log_ratio(node.family.variable, conditional, own[:, column])
            total[..., rows] += log_ratios.unflatten(1, (len(x), -1))
    return total


def _arrangement(log_ratios: Tensor, noise: Noise) -> Tensor:
    """The completion (S, N) that each model ends up with."""
    count, _, size = log_ratios.shape
    held = torch.arange(count, device="cpu")[:, None].repeat(1, size)
    for _ in range(ROUNDS):
        one, other = noise.permutation(count)[: count // 2 * 2].view(2, -1)
        ours, theirs = held[one], held[other]
        preference = log_ratios[one] - log_ratios[other]  # (S / 2, S, N)
        gain = preference.gather(1, torch.stack([ours, theirs], 1)).diff(dim=1)[:, 0]
        swapped = noise.uniform(gain) < gain.sigmoid()
        held[one], held[other] = theirs.where(swapped, ours), ours.where(swapped, theirs)
    return held
