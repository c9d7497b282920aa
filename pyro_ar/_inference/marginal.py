"""The marginal likelihood of rows that are known in part."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._evidence import Cells
from .._models.joint import Joint
from .._tensors import log_mean
from .._variables import Noise
from .._variables.variable import MAX_STATES
from .exact.elimination import Eliminator
from .exact.enumeration import Enumerator
from .query import Query
from .solver import Solver, solve


def evidence_solvers(sampler: Solver, exact_states: int = MAX_STATES) -> list[Solver]:
    """The solvers, in order, for when only the probability of the evidence is wanted."""
    return [Eliminator(marginals=False), Enumerator(exact_states, marginals=False), sampler]


def log_marginal(joint: Joint, cells: Cells, solvers: Sequence[Solver], noise: Noise) -> Tensor:
    """The log-probability (...) of checked evidence."""
    shape = joint.shape_with(cells.known)
    if not shape.numel() or (cells.complete and cells.weights is None):
        unchecked = Joint(joint.chains, joint.batch_shape, validate=False)
        return unchecked.log_prob(cells.known)
    joint.refuse_nan()
    by_member = []
    for member, chain in enumerate(joint.chains):
        rows = []
        parts = []
        for solution in solve(Query.of(chain, cells, shape), solvers, noise.branch(member)):
            rows.append(solution.query.rows)
            parts.append(solution.log_evidence)
        by_member.append(torch.cat(parts)[torch.cat(rows).argsort()].reshape(shape))
    log_prob = by_member[0] if len(by_member) == 1 else log_mean(torch.stack(by_member))
    return log_prob.to(joint.like.dtype)
