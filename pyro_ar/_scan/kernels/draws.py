"""One cell's draw: the compiled twin of ``Conditional.draw``. Tests hold the two equal."""

import math
from typing import Any, NamedTuple

from ..._variables.variable import BINNED, MIXTURE, SOFTMAX, TRUNCATED_GAUSSIAN
from .arrays import Array
from .language import (
    DOUBLE,
    FLOAT,
    INDEX,
    Mutable,
    Value,
    call,
    intrinsic,
    loop,
    maximum,
    minimum,
    when,
    where,
)

LOG_2 = math.log(2)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
FAR = 1e13  # deviations that stand for infinity


def _of_the_c_library(name: str) -> Any:
    return lambda x: Value(call(name, DOUBLE, x.to(DOUBLE).code))


exp, expm1, log, log1p, erfc = map(_of_the_c_library, ("exp", "expm1", "log", "log1p", "erfc"))


class CellUnits(NamedTuple):
    """The twin of ``UnitRange``."""

    loc: Value
    scale: Value
    knee: Value
    reach: Value

    def standardize(self, x: Value) -> Value:
        z = Mutable((x - self.loc) / self.scale)
        with when(abs(z) > self.knee):
            beyond = abs(z) - self.knee
            curved = minimum(beyond, self.reach)
            tail = log1p(curved) + (beyond - curved) / (1 + self.reach)
            z.set(intrinsic("copysign", self.knee + tail, z))
        return z

    def restore(self, z: Value) -> Value:
        z = Mutable(z)
        with when(abs(z) > self.knee):
            beyond = abs(z) - self.knee
            curved = minimum(beyond, log1p(self.reach))
            tail = expm1(curved) + (beyond - curved) * (1 + self.reach)
            z.set(intrinsic("copysign", self.knee + tail, z))
        return self.loc + self.scale * z


def draw(
    rule: Any, outputs: Array, choice: Value, deviate: Value, units: CellUnits, last_kind: int
) -> Value:
    """A value from one cell's ``outputs``, by a ``Rule`` of any kind but Bernoulli."""
    x = Mutable(0, DOUBLE)
    k = Mutable(minimum((choice * rule.components).to(INDEX), rule.components - 1))
    with when((rule.logits > 0) & (rule.kind < TRUNCATED_GAUSSIAN)):
        k.set(_pick(outputs, rule.logits, choice))
    with when(rule.kind == SOFTMAX):
        x.set(k)
    with when(rule.kind == MIXTURE):
        location, spread = _component(rule, outputs, k)
        x.set(units.restore(location + (spread + rule.floor) * deviate))
    with when(rule.kind == BINNED):
        location, spread = _component(rule, outputs, k)
        one_bin = 1 / units.scale
        unit = where((k > 0) | (rule.components == 1), 1, one_bin)
        z = unit * location + (unit * spread + rule.floor * one_bin) * deviate
        x.set(intrinsic("rint", units.restore(z)))
    if last_kind >= TRUNCATED_GAUSSIAN:
        with when(rule.kind >= TRUNCATED_GAUSSIAN):
            bounds = units.standardize(rule.low), units.standardize(rule.high)
            x.set(units.restore(_draw_truncated(rule, outputs, choice, deviate, bounds)))
    return minimum(rule.high, maximum(rule.low, x))


def _component(rule: Any, outputs: Array, k: Value) -> tuple[Value, Value]:
    """Its location, and its scale without the floor."""
    raw = outputs[rule.logits + rule.components + k].to(DOUBLE)
    return outputs[rule.logits + k].to(DOUBLE), maximum(0, raw) + log1p(exp(-abs(raw)))


def _pick(logits: Array, count: Value, uniform: Value) -> Value:
    """Invert the CDF of the softmax of the first ``count`` logits."""
    top = Mutable(logits[0])
    for k in loop(count):
        top.set(maximum(top, logits[k]))

    def weight(k: Value) -> Value:
        return intrinsic("exp", (logits[k] - top).to(FLOAT))

    mass = Mutable(0, DOUBLE)
    for k in loop(count):
        mass += weight(k)
    left = Mutable(uniform * mass)
    picked = Mutable(0)
    for k in loop(count - 1):
        with when(left >= 0):
            left += -weight(k)
            picked += left >= 0
    return picked


class Truncated(NamedTuple):
    """A component, mirrored by a negative scale where that puts the bounds in its lower tail."""

    log_weight: Value  # within the bounds
    location: Value
    scale: Value
    log_lower: Value  # the log-CDF at either bound
    log_upper: Value


def _draw_truncated(
    rule: Any, outputs: Array, choice: Value, place: Value, bounds: tuple[Value, Value]
) -> Value:
    """Pick a component by its mass within the bounds, and invert its CDF there.

    Without this, a bounded column would send its whole row to torch, which is 2 to 17 times slower.
    """
    gaussian = rule.kind == TRUNCATED_GAUSSIAN
    total = Mutable(-math.inf, DOUBLE)
    for k in loop(rule.components):
        total.set(_log_add(total, _truncated(rule, outputs, k, bounds).log_weight))
    left = Mutable(choice)
    picked = Truncated(*(Mutable(math.nan, DOUBLE) for _ in Truncated._fields))
    for k in loop(rule.components):
        with when(left >= 0):
            component = _truncated(rule, outputs, k, bounds)
            left += -exp(component.log_weight - total)
            for kept, part in zip(picked, component, strict=True):
                kept.set(part)  # type: ignore[attr-defined]
    share = minimum(maximum(where(picked.scale > 0, place, 1 - place), 1e-16), 1 - 1e-16)
    log_p = _log_add(picked.log_lower + log1p(-share), picked.log_upper + log(share))
    return picked.location + picked.scale * _quantile(log_p, gaussian)


def _truncated(rule: Any, outputs: Array, k: Value, bounds: tuple[Value, Value]) -> Truncated:
    location, spread = _component(rule, outputs, k)
    scale = spread + rule.floor
    lower = maximum((bounds[0] - location) / scale, -FAR)
    upper = minimum((bounds[1] - location) / scale, FAR)
    mirrored = lower + upper > 0
    log_lower = _log_cdf(where(mirrored, -upper, lower), rule.kind == TRUNCATED_GAUSSIAN)
    log_upper = _log_cdf(where(mirrored, -lower, upper), rule.kind == TRUNCATED_GAUSSIAN)
    log_mass = log_upper + log(-expm1(minimum(log_lower - log_upper, -1e-300)))
    log_weight = where(rule.logits > 0, outputs[k], 0) + log_mass
    return Truncated(log_weight, location, where(mirrored, -scale, scale), log_lower, log_upper)


def _log_add(a: Value, b: Value) -> Value:
    return where(a > -math.inf, maximum(a, b) + log1p(exp(-abs(a - b))), b)


def _log_cdf(z: Value, gaussian: Value) -> Value:
    distance = abs(z)
    log_cdf = Mutable(-distance - LOG_2)  # so far of the lower tail, and of a Laplace
    with when(gaussian & (distance < 35)):
        log_cdf.set(log(erfc(distance / math.sqrt(2))) - LOG_2)
    with when(gaussian & (distance >= 35)):  # erfc would underflow, so start its asymptotic series
        u = 1 / (distance * distance)
        series = log1p(u * (-1 + u * (3 - 15 * u)))
        log_cdf.set(-0.5 / u - log(distance) - LOG_ROOT_2PI + series)
    with when(z > 0):
        log_cdf.set(log1p(-exp(log_cdf)))
    return log_cdf


def _quantile(log_p: Value, gaussian: Value) -> Value:
    upper = log_p > -LOG_2
    log_tail = where(upper, log(-expm1(minimum(log_p, -1e-16))), log_p)
    z = Mutable(log_tail + LOG_2)
    with when(gaussian):
        z.set(-intrinsic("sqrt", -2 * log_tail))
        for _ in loop(6):  # Newton's method, which climbs a concave function from below
            at = _log_cdf(z, gaussian)
            slope = where(z < -1e4, -z, exp(-0.5 * z * z - LOG_ROOT_2PI - at))
            z += (log_tail - at) / slope
    return where(upper, -z, z)
