"""The order in which to multiply factors and sum their columns out."""

import functools
import math
from typing import NamedTuple

import opt_einsum

Scope = tuple[int, ...]  # columns, ascending


class Step(NamedTuple):
    """Multiply some factors, sum out what no other factor needs, and append the result."""

    operands: tuple[int, ...]
    scope: Scope
    kept: Scope

    @property
    def summed(self) -> Scope:
        return tuple(column for column in self.scope if column not in self.kept)

    @property
    def summed_dims(self) -> list[int]:
        return dims_outside(self.scope, self.kept)


class ContractionPlan(NamedTuple):
    steps: list[Step]
    scopes: list[Scope]  # of the first factors, and then of each step's result
    cells: int  # that one row takes


@functools.lru_cache(maxsize=256)
def plan(scopes: tuple[Scope, ...], states: tuple[int, ...]) -> ContractionPlan:
    """The steps that sum out everything, in opt_einsum's order."""
    if not scopes:
        return ContractionPlan([], [], 0)
    equation = ",".join("".join(map(opt_einsum.get_symbol, scope)) for scope in scopes) + "->"
    shapes = [tuple(states[column] for column in scope) for scope in scopes]
    path, _ = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="greedy")
    live = list(enumerate(scopes))
    steps: list[Step] = []
    for positions in path:
        operands = [live.pop(k) for k in sorted(positions, reverse=True)]
        scope = {column for _, own in operands for column in own}
        kept = tuple(sorted(scope & {column for _, own in live for column in own}))
        live.append((len(scopes) + len(steps), kept))
        steps.append(Step(tuple(k for k, _ in operands), tuple(sorted(scope)), kept))
    products = [*scopes, *(step.scope for step in steps)]
    cells = sum(math.prod(states[column] for column in scope) for scope in products)
    return ContractionPlan(steps, [*scopes, *(step.kept for step in steps)], cells)


def dims_outside(scope: Scope, kept: Scope) -> list[int]:
    """The dimensions of a factor whose columns are not ``kept``."""
    return [dim for dim, column in enumerate(scope) if column not in kept]
