"""The posterior of N flat rows, as a mixture of the members' own, weighed by their evidence."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._chunks import chunk_size
from ..._evidence import Cells
from ..._models.joint import Joint
from ..._progress import progress_bar
from ..._tensors import choose, log_mean, responsibility
from ..._variables import Noise
from ..moments import mean_and_variance, moment_start
from ..particles.effective_size import mixed_size
from ..particles.solver import PARTICLES_PER_ROUND, Sampler
from ..query import Query
from .member import KEPT_NUMBERS, MemberPosterior, exact_states

PARTICLES = 10_000  # the default, which makes a probability good to about 0.01
WORK = 3e11  # the multiply-adds for one row that a core does in seconds, which lower that default
MIN_PARTICLES = 200  # but not so far that the ess could never pass the warning's 100


def default_particles(joint: Joint) -> int:
    """As many as the budget of work allows, given that their moves grow in number with them."""
    cost = sum(chain.cost for chain in joint.chains)
    affordable = math.isqrt(int(PARTICLES_PER_ROUND * WORK / max(2 * cost, 1)))
    return min(max(affordable, MIN_PARTICLES), PARTICLES)


class MixturePosterior:
    """``log_evidence``, ``exact`` and ``ess`` (N,), summaries and draws. It needs no gradients."""

    @torch.no_grad()
    def __init__(
        self,
        joint: Joint,
        cells: Cells,
        particles: int | None,
        noise: Noise,
        progress: bool | None = None,
        sampler: type[Sampler] = Sampler,
    ) -> None:
        joint.refuse_nan()
        self.joint = joint
        self.schema = joint.schema
        self.cells = cells
        self.shape = joint.shape_with(cells.known)
        self.particles = default_particles(joint) if particles is None else particles
        self.seed = noise.next_seed()  # of later estimates, which so repeat
        queries = [Query.of(chain, cells, self.shape) for chain in joint.chains]
        self.centre = queries[0].typical
        asked = PARTICLES if particles is None else particles
        max_states = exact_states(asked, len(self.schema))
        room = KEPT_NUMBERS // len(queries)
        self.members: list[MemberPosterior] = []
        with progress_bar("posterior", len(queries) * self.shape.numel(), progress) as bar:
            for number, query in enumerate(queries):
                report = functools.partial(_advance, bar, number * len(query))
                own = noise.branch(number)
                self.members.append(
                    MemberPosterior(
                        query, self.particles, max_states, self.centre, own, room, report, sampler
                    )
                )

        log_evidence = torch.stack([member.log_evidence for member in self.members])
        ess = torch.stack([member.ess for member in self.members])
        variance = torch.stack([member.variance for member in self.members])
        self.shares = shares = responsibility(log_evidence)  # (members, N)
        self.log_evidence = log_mean(log_evidence)
        self.exact = ess.isinf().all(0)
        size = mixed_size(shares, ess, variance)
        self.ess = size.clamp(max=self.particles * len(ess)).masked_fill(self.exact, math.inf)
        moments = torch.stack([member.moments for member in self.members])
        self.moments = (shares.unsqueeze(-1) * moments).sum(0)

    def __len__(self) -> int:
        return len(self.exact)

    @property
    def known(self) -> Tensor:
        """The rows (N, D), with NaN in their unknown cells."""
        return self.cells.known.expand(*self.shape, -1).reshape(-1, len(self.schema))

    @property
    def possible(self) -> Tensor:
        return self.log_evidence > -math.inf

    def probs(self, column: int) -> Tensor:
        """The probabilities (N, K) of a finite column's values."""
        start = moment_start(self.schema)
        probs = self.moments[:, start[column] : start[column + 1]]
        seen = self.known[:, column, None]
        return probs.where(seen.isnan(), seen == self.schema.variables[column].values(probs))

    def mean_and_variance(self) -> tuple[Tensor, Tensor]:
        """Those (N, D) of each unknown cell; 0 in an impossible row."""
        centre = self.centre.where(self.possible[:, None], 0)
        return mean_and_variance(self.schema, self.moments, centre)

    def chunks(self, rows: Tensor, count: int) -> Iterator[Tensor]:
        """Some rows, in parts for which ``count`` draws take bounded memory."""
        size = chunk_size(count * self.schema.outputs)
        yield from rows.split(size) if len(rows) else ()

    @torch.no_grad()
    def sample(self, count: int, noise: Noise) -> Tensor:
        """Complete rows (count, N, D)."""
        self.require_possible("sample")
        x = self.centre.new_empty(count, len(self), len(self.schema))
        everything = self.members[0].query.index
        for rows in self.chunks(everything, count) if count else ():
            x[:, rows] = self.draw(rows, count, noise)
        self.require_possible("sample", ~x.isnan().any(-1).any(0))  # after any second run
        return x

    def draw(self, rows: Tensor, count: int, noise: Noise, fresh: bool = False) -> Tensor:
        """As a member's ``draw``, from members that are picked by their shares."""
        x = self.centre.new_empty(count, len(rows), len(self.schema))
        shares = self.shares[:, rows]
        picked = choose(shares, noise.branch(-1).uniform(shares[:1].expand(count, -1)))
        for number, member in enumerate(self.members):
            if (wanted := picked == number).any():
                drawn = member.draw(rows, count, noise.branch(number), fresh)
                x = drawn.where(wanted.unsqueeze(-1), x)
        return x

    def require_possible(self, what: str, possible: Tensor | None = None) -> None:
        possible = self.possible if possible is None else possible
        if not possible.all():
            raise ValueError(
                f"cannot {what}: the evidence of row {int(torch.nonzero(~possible)[0])} has "
                "probability zero, or, if it is not exact, is too rare for any particle to meet"
            )


def _advance(bar: tqdm, before: int, done: float) -> None:
    bar.update(before + done - bar.n)
