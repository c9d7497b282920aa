"""One cell's draw: the compiled twin of ``Conditional.draw``. Tests hold the two equal."""

import math

import numpy as np

from ..._variables.variable import BINNED, MIXTURE, SOFTMAX, TRUNCATED_GAUSSIAN
from .common import Array, helper, routine

CellUnits = tuple[float, float, float, float]  # loc, scale, knee and reach
LOG_2 = math.log(2)
LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)
FAR = 1e13  # deviations that stand for infinity


@routine
def draw(rule: Array, outputs: Array, noise: tuple[float, float], units: CellUnits) -> float:
    """A value from one cell's ``outputs`` (O,), by a ``Rule`` of any kind but Bernoulli."""
    kind, logits, components = int(rule[0]), int(rule[1]), int(rule[2])
    floor, low, high = rule[3], rule[4], rule[5]
    choice, deviate = noise
    if kind == SOFTMAX:
        return float(pick(outputs, logits, choice))
    if kind not in (MIXTURE, BINNED):
        bounds = standardize(low, units), standardize(high, units)
        z = draw_truncated(rule, outputs, noise, bounds)
        return min(max(restore(z, units), low), high)

    k = pick(outputs, logits, choice) if logits else min(int(choice * components), components - 1)
    location = outputs[logits + k]
    spread = softplus(outputs[logits + components + k])
    if kind == MIXTURE:
        return restore(location + (spread + floor) * deviate, units)
    one_bin = 1 / units[1]
    unit = 1.0 if k > 0 or components == 1 else one_bin
    z = unit * location + (unit * spread + floor * one_bin) * deviate
    return min(max(np.rint(restore(z, units)), low), high)


@routine
def standardize(x: float, units: CellUnits) -> float:
    loc, scale, knee, reach = units
    z = (x - loc) / scale
    if not abs(z) > knee:
        return z
    curved = min(abs(z) - knee, reach)
    return math.copysign(knee + math.log1p(curved) + (abs(z) - knee - curved) / (1 + reach), z)


@routine
def restore(z: float, units: CellUnits) -> float:
    loc, scale, knee, reach = units
    if abs(z) > knee:
        curved = min(abs(z) - knee, math.log1p(reach))
        z = math.copysign(knee + math.expm1(curved) + (abs(z) - knee - curved) * (1 + reach), z)
    return loc + scale * z


@helper
def softplus(raw: float) -> float:
    return max(raw, 0.0) + math.log1p(math.exp(-abs(np.float64(raw))))


@routine
def pick(logits: Array, count: int, uniform: float) -> int:
    """Invert the CDF of the softmax of the first ``count`` logits."""
    top = -math.inf
    for k in range(count):
        top = max(top, logits[k])
    mass = 0.0
    for k in range(count):
        mass += math.exp(np.float32(logits[k] - top))
    left = uniform * mass
    for k in range(count - 1):
        left -= math.exp(np.float32(logits[k] - top))
        if left < 0:
            return k
    return count - 1


@helper
def draw_truncated(
    rule: Array, outputs: Array, noise: tuple[float, float], bounds: tuple[float, float]
) -> float:
    """Pick a component by its mass within the bounds, and invert its CDF there."""
    components = int(rule[2])
    choice, place = noise
    total = -math.inf
    for k in range(components):
        total = log_add(total, truncated_component(rule, outputs, k, bounds)[0])
    for k in range(components):
        log_mass, location, scale, log_lower, log_upper = truncated_component(
            rule, outputs, k, bounds
        )
        choice -= math.exp(log_mass - total)
        if choice < 0:
            break
    share = min(max(place if scale > 0 else 1 - place, 1e-16), 1 - 1e-16)
    log_p = log_add(log_lower + math.log1p(-share), log_upper + math.log(share))
    return location + scale * quantile(log_p, rule[0] == TRUNCATED_GAUSSIAN)


@routine
def truncated_component(
    rule: Array, outputs: Array, k: int, bounds: tuple[float, float]
) -> tuple[float, ...]:
    """Its log-weight within the bounds, location, scale, and log-CDF at either bound.

    It is mirrored, by a negative scale, where that puts the bounds in its lower tail.
    """
    logits = int(rule[1])
    location = np.float64(outputs[logits + k])
    scale = softplus(outputs[logits + int(rule[2]) + k]) + rule[3]
    lower = max((bounds[0] - location) / scale, -FAR)
    upper = min((bounds[1] - location) / scale, FAR)
    if lower + upper > 0:
        lower, upper, scale = -upper, -lower, -scale
    log_lower = log_cdf(lower, rule[0] == TRUNCATED_GAUSSIAN)
    log_upper = log_cdf(upper, rule[0] == TRUNCATED_GAUSSIAN)
    log_mass = log_upper + math.log(-math.expm1(min(log_lower - log_upper, -1e-300)))
    logit = outputs[k] if logits else 0.0
    return logit + log_mass, location, scale, log_lower, log_upper


@routine
def log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b))) if a > -math.inf else b


@routine
def log_cdf(z: float, gaussian: bool) -> float:
    distance = abs(z)
    if not gaussian:
        log_tail = -distance - LOG_2
    elif distance < 35:
        log_tail = math.log(math.erfc(distance / math.sqrt(2))) - LOG_2
    else:  # erfc would underflow; this is the start of its asymptotic series
        u = 1 / (distance * distance)
        series = math.log1p(u * (-1 + u * (3 - 15 * u)))
        log_tail = -0.5 / u - math.log(distance) - LOG_ROOT_2PI + series
    return math.log1p(-math.exp(log_tail)) if z > 0 else log_tail


@helper
def quantile(log_p: float, gaussian: bool) -> float:
    sign = 1.0
    if log_p > -LOG_2:
        sign = -1.0
        log_p = math.log(-math.expm1(min(log_p, -1e-16)))
    if not gaussian:
        return sign * (log_p + LOG_2)
    z = -math.sqrt(-2 * log_p)
    for _ in range(6):  # Newton's method, which climbs a concave function from below
        at = log_cdf(z, gaussian)
        slope = -z if z < -1e4 else math.exp(-0.5 * z * z - LOG_ROOT_2PI - at)
        z -= (at - log_p) / slope
    return sign * z
