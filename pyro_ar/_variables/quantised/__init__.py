"""A table's numeric type: a mixture with the range, rounding and point masses of its column."""

from .inference import infer_quantised, with_copy_sources
from .variable import Quantised

__all__ = ["Quantised", "infer_quantised", "with_copy_sources"]
