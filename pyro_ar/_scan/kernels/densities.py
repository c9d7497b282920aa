"""The cells' log-densities: the compiled twin of ``Conditional.log_prob``. Tests hold them equal.

Each function takes one vector of rows, and replaces each output by its *slope*, the derivative of
the log-density. It returns the log-densities, and their slopes in the cells themselves.

With the densities in torch, a gradient of real or nominal columns takes about half as long again.
"""

import math
from typing import Any, NamedTuple

from ..._variables.variable import BERNOULLI, MIXTURE, SOFTMAX
from .arrays import Array
from .compiler import Kernel, KernelTask
from .functions import exp, log, softplus
from .language import Mutable, Value, loop, maximum, minimum, when, where
from .records import ROWS, KernelPlan, grouped

LOWEST = -3e38  # as the greatest of terms that are all -inf, where -inf itself would make NaN


class ColumnOutputs(NamedTuple):
    """One column's outputs for one vector of rows."""

    group: Array  # (O, ROWS)
    start: Value
    row: Value

    def get(self, k: Any) -> Value:
        return self.group.load((self.start + k, self.row))

    def set(self, k: Any, vector: Value) -> None:
        self.group[self.start + k, self.row] = vector


@Kernel
def score(
    task: KernelTask,
    plan: KernelPlan,
    z: Array,
    out: Array,
    terms: Array,
    cell_slopes: Array | None,
    wide: bool,
) -> None:
    """Write the ``terms`` and ``cell_slopes`` (N, D) of rows ``z``. Outputs become slopes."""
    cells, slopes = task.scratch(z.dtype, ROWS), task.scratch(z.dtype, ROWS)
    work = task.scratch(z.dtype, plan.output_rows.size, z.lanes)
    for group in loop(*task.share(out.shape[0])):
        first = group * ROWS
        count = minimum(ROWS, z.shape[0] - first)
        cells.clear()
        for position in loop(z.shape[1]):
            column = plan.columns[position]
            rule = plan.rule(position)
            for r in loop(count):
                cells[r] = z[first + r, column]
            for r in loop(count, step=z.lanes):
                outputs = ColumnOutputs(grouped(out).part(group), plan.output_start[position], r)
                with when(rule.kind == BERNOULLI):
                    cells[r], slopes[r] = _bernoulli(outputs, cells.load(r))
                with when(rule.kind == SOFTMAX):
                    cells[r], slopes[r] = _softmax(outputs, cells.load(r), rule.logits), z.zeros()
                if wide:
                    with when(rule.kind == MIXTURE):
                        cells[r], slopes[r] = _mixture(outputs, cells.load(r), rule, work)
            for r in loop(count):
                terms[first + r, column] = cells[r]
                if cell_slopes is not None:
                    cell_slopes[first + r, column] = slopes[r]


def _bernoulli(outputs: ColumnOutputs, x: Value) -> tuple[Value, Value]:
    sign = 2 * x - 1
    logit = outputs.get(0)
    loss, slope = softplus(-sign * logit)
    outputs.set(0, sign * slope)
    return -loss, 2 * logit * slope


def _softmax(outputs: ColumnOutputs, x: Value, count: Any) -> Value:
    chosen = Mutable(-math.inf, x.type)
    found = Mutable(0, x.type)
    for k in loop(count):
        chosen.set(where(x == k, outputs.get(k), chosen))
        found.set(where(x == k, 1, found))
    top, log_total = _to_shares(outputs, count)
    for k in loop(count):
        outputs.set(k, found * (where(x == k, found, 0) - outputs.get(k)))
    return where(found > 0, chosen - top - log_total, -math.inf)


def _mixture(outputs: ColumnOutputs, x: Value, rule: Any, work: Array) -> tuple[Value, Value]:
    terms = ColumnOutputs(work, 0, 0)  # type: ignore[arg-type]
    weighted = rule.logits > 0
    laplace = rule.laplace > 0
    for k in loop(rule.components):
        location, raw = rule.logits + k, rule.logits + rule.components + k
        spread, spread_slope = softplus(outputs.get(raw))
        scale = spread + rule.floor
        rate = 1 / scale
        distance = (x - outputs.get(location)) * rate
        sign = where(distance > 0, 1, where(distance < 0, -1, distance))
        pull = where(laplace, sign, distance)  # minus the slope of the standard log-density
        energy = pull * distance * where(laplace, 1.0, 0.5)
        terms.set(k, where(weighted, outputs.get(k), 0) - energy - log(scale))
        outputs.set(location, pull * rate)
        outputs.set(raw, (pull * distance - 1) * rate * spread_slope)
    top, log_total = _to_shares(terms, rule.components)
    log_weights = Mutable(log(rule.components.to(x.type)))
    with when(weighted):
        top_logit, log_rest = _to_shares(outputs, rule.logits)
        log_weights.set(top_logit + log_rest)
    location_slopes = Mutable(0, x.type)
    for k in loop(rule.components):
        share = terms.get(k)
        with when(weighted):
            outputs.set(k, share - outputs.get(k))
        for part in (rule.logits + k, rule.logits + rule.components + k):
            outputs.set(part, where(share == 0, 0, share * outputs.get(part)))
        location_slopes += outputs.get(rule.logits + k)
    constant = where(laplace, math.log(2), 0.5 * math.log(2 * math.pi))
    return top + log_total - log_weights - constant, -location_slopes


def _to_shares(terms: ColumnOutputs, count: Any) -> tuple[Value, Value]:
    """Replace terms by their softmax. Their log-sum-exp is the sum of the two results."""
    top = Mutable(maximum(LOWEST, terms.get(0)))
    for k in loop(1, count):
        top.set(maximum(top, terms.get(k)))
    total = Mutable(0, top.type)
    for k in loop(count):
        terms.set(k, exp(terms.get(k) - top))
        total += terms.get(k)
    rate = 1 / total
    for k in loop(count):
        terms.set(k, terms.get(k) * rate)
    return top, log(total)
