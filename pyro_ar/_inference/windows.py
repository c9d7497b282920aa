"""Steering a numeric cell to where the later evidence wants it.

A mixture of Cauchy kernels picks a narrow window, and the cell is drawn from its own conditional
within that window. So only masses are compared, and point masses and bounds need no care.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import choose, entry, precise
from .._variables import Noise, Region, Uniforms
from .query import Query

KERNELS = 16
DRAWS_PER_SLOPE = 3  # effective ones, without which cells are not regressed on each other
ULPS = 64  # the narrowest window, in rounding errors


class Windows(NamedTuple):
    """For R rows, the kernels of up to U cells, about a linear function of the earlier ones."""

    columns: Tensor  # (R, U), in the model's order
    used: Tensor  # (R, U), False where a row has fewer
    means: Tensor  # (R, U)
    slopes: Tensor  # (R, U, U), zero from the diagonal on
    centres: Tensor  # (R, U, K), of the residual
    widths: Tensor  # (R, U, K)
    steps: Tensor  # (R, U), the width of a window

    def draw(self, query: Query, x: Tensor, column: int, share: Tensor, noise: Noise) -> "Steered":
        """Draw one column of completions (P, R, D), steering a ``share`` (R,) of them."""
        row = query.index
        slot = ((self.columns == column) & self.used).long().argmax(-1)
        offsets = precise(x.gather(-1, self.columns.expand(len(x), -1, -1))) - self.means
        expected = self.means[row, slot] + (offsets.nan_to_num(0) * self.slopes[row, slot]).sum(-1)
        centres = expected.unsqueeze(-1) + self.centres[row, slot]  # (P, R, K)
        widths = self.widths[row, slot]
        step = self.steps[row, slot]

        coin, kernel, angle, *own = noise.uniform(x[..., :1].expand(-1, -1, 5)).unbind(-1)
        steered = coin < share
        kernel = (kernel * KERNELS).long()
        aim = entry(centres, kernel) + entry(widths, kernel) * (math.pi * (angle - 0.5)).tan()
        aimed = (aim / step).round()

        def window(number: Tensor) -> Region:
            return Region(((number - 0.5) * step).to(x.dtype), ((number + 0.5) * step).to(x.dtype))

        def allowed(region: Region) -> Region:
            limits = query.cells.regions.get(column)
            return region if limits is None else limits.intersection(region)

        conditional = query.model.conditional(x, column)
        low, high = window(aimed)[:2]
        target = Region(low.where(steered, -math.inf), high.where(steered, math.inf))
        value = conditional.draw(Uniforms(*own), allowed(target))

        number = aimed.where(steered, (value / step).round())
        lower = (((number - 0.5) * step).unsqueeze(-1) - centres) / widths
        span = step.unsqueeze(-1) / widths
        log_aim = (torch.atan2(span, 1 + lower * (lower + span)).mean(-1) / math.pi).log()
        log_mass = conditional.log_mass(allowed(window(number)))
        # A particle that was steered into an empty window dies, so steering never yields one.
        empty = torch.full_like(log_aim, math.inf).where(steered, -math.inf)
        return Steered(value, (log_aim - log_mass).where(log_mass > -math.inf, empty))


class Steered(NamedTuple):
    value: Tensor  # (P, R)
    log_ratio: Tensor  # (P, R), of its probability under steering to that under its conditional


def fit_windows(query: Query, columns: Tensor, used: Tensor, x: Tensor, weight: Tensor) -> Windows:
    """Match the cells ``columns`` (R, U) of completions (P, R, D) with weights (P, R)."""
    cells = precise(x.gather(-1, columns.expand(len(x), -1, -1)))
    cells = cells.where(used & (weight > 0).unsqueeze(-1), 0)  # (P, R, U)
    quantiles = _quantiles(cells, weight)
    reach = quantiles[..., -1] - quantiles[..., 0]
    tamed = cells.clamp(quantiles[..., 0] - reach, quantiles[..., -1] + reach)
    means = (weight.unsqueeze(-1) * tamed).sum(0)
    enough = (used.sum(-1) - 1) * DRAWS_PER_SLOPE * weight.square().sum(0) <= 1
    slopes = _slopes(tamed - means, weight) * enough[:, None, None]
    residuals = cells - means - torch.einsum("rij,prj->pri", slopes, cells - means)
    centres = _quantiles(residuals, weight)

    resolution = cells.new_tensor([variable.resolution for variable in query.schema])[columns]
    scale = quantiles.abs().amax(-1).clamp(min=torch.finfo(x.dtype).tiny ** 0.5)
    finest = resolution.maximum(ULPS * torch.finfo(x.dtype).eps * scale)
    distances = (centres.unsqueeze(-1) - centres.unsqueeze(-2)).abs()
    apart = distances.masked_fill(distances == 0, math.inf).sort().values  # copies do not count
    second_nearest = apart[..., 1].nan_to_num(posinf=0)
    widths = second_nearest.maximum(finest.unsqueeze(-1))
    steps = (widths.amin(-1) / 2).maximum(finest)
    odd_multiple = resolution * (2 * (steps / resolution / 2).floor() + 1)  # edges between values
    steps = odd_multiple.where(resolution > 0, steps)
    return Windows(columns, used, means, slopes, centres, widths, steps)


def _quantiles(cells: Tensor, weight: Tensor) -> Tensor:
    """Evenly spaced quantiles (R, U, K) of weighted cells (P, R, U)."""
    ascending, order = cells.flatten(1).sort(0)
    weights = weight.unsqueeze(-1).expand_as(cells).flatten(1).gather(0, order)
    levels = (torch.arange(KERNELS, dtype=cells.dtype, device=cells.device) + 0.5) / KERNELS
    picked = choose(weights, levels[:, None].expand(-1, weights.shape[1]))
    return ascending.gather(0, picked).T.reshape(*cells.shape[1:], KERNELS)


def _slopes(offsets: Tensor, weight: Tensor) -> Tensor:
    """Each cell's regression (R, U, U) on those before it, from the Cholesky factor."""
    spread = (weight.unsqueeze(-1) * offsets.square()).sum(0).sqrt()
    spread = spread.where(spread > 0, 1)
    scaled = offsets / spread
    correlation = torch.einsum("pri,prj->rij", weight.unsqueeze(-1) * scaled, scaled)
    identity = torch.eye(offsets.shape[-1], dtype=offsets.dtype, device=offsets.device)
    ridge = torch.finfo(offsets.dtype).eps ** 0.6
    factor = torch.linalg.cholesky_ex(correlation + ridge * identity).L
    whitening = torch.linalg.solve_triangular(factor, identity.expand_as(factor), upper=False)
    slopes = -(whitening / whitening.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)).tril(-1)
    return slopes.nan_to_num(0, 0, 0) * spread.unsqueeze(-1) / spread.unsqueeze(-2)
