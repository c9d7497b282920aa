"""Give each row to the first method that can serve it: elimination, enumeration, particles."""

from collections.abc import Iterator

import torch

from .elimination import eliminations
from .enumeration import completions, enumerations
from .particles import Particles
from .query import Query, Solution


def solve(
    query: Query, particles: int, exact_states: int, *, marginals: bool
) -> Iterator[Solution]:
    """Solutions that cover every row once, in chunks of bounded memory.

    Without ``marginals`` only the evidence is wanted, so irrelevant cells are left unsolved and
    particles unmoved.
    """
    rows = torch.arange(len(query.evidence), device=query.evidence.device)
    cells = query.relevant
    if marginals:
        cells = cells | (completions(query, torch.ones_like(cells)) <= exact_states)[:, None]
    states = completions(query, cells)
    left = torch.ones_like(rows, dtype=torch.bool)
    for solution in eliminations(query, rows if marginals else rows[states > 1], marginals):
        left[solution.rows] = False
        yield solution
    yield from enumerations(query, rows[left & (states <= exact_states)], cells)
    rows = rows[left & (states > exact_states)]
    if len(rows) and not particles:
        raise ValueError(
            f"particles=0 allows only exact answers, but the unknown cells of row {int(rows[0])} "
            f"are not finite or have more than {exact_states:,} joint values"
        )
    for part in query.chunks(rows, max(particles, 1)):
        yield Particles(query, part, particles, refine=marginals)
