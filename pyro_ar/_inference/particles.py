"""Estimated posteriors: sequential Monte Carlo, then MCMC moves where the particles need them."""

import math

import torch
from torch import Tensor

from .._layout import take
from .moves import Chains
from .query import Query, Solution, choose, tally

MAX_MOVES, PARTICLES_PER_MOVE, MOVES_PER_CHECK = 256, 40, 8
DRAWS_PER_FAMILY = 100  # the most that moves are trusted to add: they may never leave a mode


class Particles(Solution):
    """P weighted completions of each of R rows. ``exp(log_evidence)`` is unbiased.

    Unknown cells are drawn from their conditionals and known cells weigh the particles, which are
    resampled whenever their weights grow uneven. A family is the descendants of one original.
    """

    def __init__(self, query: Query, rows: Tensor, count: int, refine: bool) -> None:
        self.query, self.layout, self.rows = query, query.layout, rows
        self.solved, self.known = query.relevant[rows], query.known[rows]
        d, evidence = query.model(rows), query.padded(rows, self.solved)
        self.row = torch.arange(len(rows), device=rows.device)
        self.x = evidence.detach().expand(count, -1, -1)  # (P, R, D)
        self.family = torch.arange(count, device=rows.device)[:, None].repeat(1, len(rows))
        self.log_weight = torch.zeros_like(self.family, dtype=torch.float64)
        # Each stage replays the earlier inputs, so stages of about sqrt(D) balance the two costs.
        stride = math.ceil(math.sqrt(len(self.layout)) * (0.5 if refine else 2))
        end = int(take(self.solved.any(0), self.layout.order).nonzero().max()) + 1
        with torch.no_grad():
            for start in range(0, end, stride):
                if start:
                    self._resample(self.weight.square().sum(0) > 2 / count)
                stop = min(start + stride, end)
                self.x, score = d._sweep(self.x, start, stop)
                self.log_weight += (
                    score().where(take(self.known, self.layout.order[start:stop]), 0).sum(-1)
                )
            self.log_evidence = self.log_weight.logsumexp(0) - math.log(count)
            if refine:
                self._refine()
        if torch.is_grad_enabled():
            # Fisher's identity: the gradient is the posterior mean of the completions' gradients.
            x = evidence.where(self.known, self.draw(max(count // 8, 1)))
            joint = d._log_conditionals(x).where(self.solved, 0).sum(-1).mean(0)
            self.log_evidence = self.log_evidence + (joint - joint.detach()).where(
                joint.isfinite(), 0
            )

    @property
    def weight(self) -> Tensor:
        """Normalised weights (P, R); all 0 where no particle is possible."""
        return (self.log_weight - self.log_weight.logsumexp(0)).exp().nan_to_num(0)

    def moments(self) -> Tensor:
        return tally(self.layout, self.x, self.weight, self.row, len(self.row))

    def draw(self, count: int) -> Tensor:
        uniform = torch.rand(len(self.row), count, dtype=torch.float64, device=self.x.device)
        return self.x[choose(self.weight.T, uniform).T, self.row]

    def _resample(self, which: Tensor) -> None:
        """Systematic resampling of some rows, which keeps each row's total weight."""
        if not len(row := self.row[which]):
            return
        count, weight = len(self.x), self.weight[:, row].T
        grid = (torch.arange(count, device=row.device) + torch.rand_like(weight[:, :1])) / count
        parent = choose(weight, grid).T
        self.x[:, row], self.family[:, row] = self.x[parent, row], self.family[parent, row]
        self.log_weight[:, row] = self.log_weight[:, row].logsumexp(0) - math.log(count)

    def _refine(self) -> None:
        """Move the particles of each row until half of them count, or the budget is spent."""
        count, possible = len(self.x), self.log_evidence > -math.inf
        self.evidence_variance = (
            self._by_family(self.weight, self.row).square().sum(0) - 1 / count
        ).clamp(min=0)
        self.ess = ess = self._effective_size(self.row).where(possible, 0)
        for step in range(0, min(count // PARTICLES_PER_MOVE, MAX_MOVES), MOVES_PER_CHECK):
            wanting = possible & (ess < count / 2)
            if not len(row := self.row[wanting]):
                break
            if not step:
                self._resample(wanting)
            chains = Chains(
                self.query.model(self.rows[row]), self.x[:, row], self.solved[row], self.known[row]
            )
            for k in range(step // 2, (step + MOVES_PER_CHECK) // 2):
                chains.redraw_block()
                chains.nudge_cell(k)
            self.x[:, row] = chains.x
            ess[row] = self._effective_size(row)

    def _effective_size(self, row: Tensor) -> Tensor:
        """How many independent draws would estimate the worst cell's mean as well.

        Families are nearly independent while their members are not, so the variance of an estimate
        is that of the families' summed errors. This charges for copies, and credits moves.
        """
        weight = self.weight[:, row]
        families = self._by_family(weight, row).square().sum(0)  # 1 / their effective number
        x, unknown = self.x[:, row].double(), (self.solved & ~self.known)[row]
        w = weight.unsqueeze(-1)
        x = x.where(w > 0, 0)
        error = x - (w * x).sum(0)
        spread = (w * error.square()).sum(0)
        variance = self._by_family(w * error, row).square().sum(0) / (1 - families[:, None]).clamp(
            min=1e-12
        )
        # A discrete cell that is almost always the same says little about mixing; discount it.
        discrete = torch.as_tensor([v.discrete for v in self.layout], device=x.device)
        floor, plain = 0.01 * discrete.double() + 1e-200, weight.square().sum(0)
        worst = ((variance + floor * plain[:, None]) / (spread + floor)).where(unknown, 0).amax(-1)
        return (
            (1 / torch.maximum(worst, plain))
            .minimum(1 + DRAWS_PER_FAMILY * (1 / families - 1))
            .clamp(min=1)
        )

    def _by_family(self, values: Tensor, row: Tensor) -> Tensor:
        family = self.family[:, row]
        index = family if values.dim() == 2 else family.unsqueeze(-1).expand_as(values)
        return torch.zeros_like(values).scatter_add_(0, index, values)
