"""Elementary functions of whole vectors, to rounding error, which the C library does not offer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from .language import Value, bits, intrinsic, maximum, minimum, where


class Precision(NamedTuple):
    whole: ir.IntType  # of the same width
    mantissa: int
    bias: int  # of the exponent
    limit: int  # exp(-limit) counts as 0, which keeps slow subnormal numbers out of later products
    exp_degree: int
    log_terms: int


PRECISIONS = {
    32: Precision(ir.IntType(32), 23, 127, 50, 4, 7),
    64: Precision(ir.IntType(64), 52, 1023, 300, 11, 16),
}


def exp(x: Value) -> Value:
    """For x of at most 0."""
    limit = PRECISIONS[bits(x.type)].limit
    return where(x < -limit, 0, _moderate_exp(x))


def sigmoid(x: Value) -> Value:
    limit = PRECISIONS[bits(x.type)].limit
    return 1 / (1 + _moderate_exp(maximum(-limit, minimum(limit, x)), sign=-1))


def softplus(x: Value) -> tuple[Value, Value]:
    """log(1 + exp(x)), and its derivative."""
    decayed = exp(-abs(x))
    return maximum(0, x) + _log1p(decayed), where(x > 0, 1, decayed) / (1 + decayed)


def log(x: Value) -> Value:
    """For x of at least 0, as a whole power of 2 times a number near 1."""
    precision = PRECISIONS[bits(x.type)]
    pattern = x.viewed_as(precision.whole)
    power = ((x * math.sqrt(2)).viewed_as(precision.whole) >> precision.mantissa) - precision.bias
    near_one = (pattern - (power << precision.mantissa)).viewed_as(x.type.element)
    result = power.to(x.type) * math.log(2) + _log1p(near_one - 1)
    return where(x == 0, -math.inf, where(x < math.inf, result, x))


def _moderate_exp(x: Value, sign: int = 1) -> Value:
    """exp(sign x), as a whole power of 2 times a polynomial in the remainder."""
    precision = PRECISIONS[bits(x.type)]
    # Adding magic rounds to a whole number, and leaves it, biased, in the lowest bits.
    magic = 1.5 * 2**precision.mantissa + precision.bias
    rate = sign * math.log2(math.e)
    rounded = intrinsic("fmuladd", x, rate, magic)
    remainder = intrinsic("fmuladd", x, rate, magic - rounded)
    power = (rounded.viewed_as(precision.whole) << precision.mantissa).viewed_as(x.type.element)
    # Fitting the slope from 0 keeps exp(0) at 1. The lopsided domain has no node at 0 itself.
    slope = np.polynomial.Chebyshev.interpolate(
        lambda r: np.expm1(r * math.log(2)) / r, precision.exp_degree, domain=[-0.5, 0.501]
    )
    coefficients = slope.convert(kind=np.polynomial.Polynomial).coef
    return power * _polynomial([1, *coefficients], remainder)


def _log1p(x: Value) -> Value:
    """For x from -1/2 to 1, by the series of 2 atanh(x / (2 + x))."""
    ratio = x / (2 + x)
    terms = range(PRECISIONS[bits(x.type)].log_terms)
    return ratio * _polynomial([2 / (2 * k + 1) for k in terms], ratio * ratio)


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result
