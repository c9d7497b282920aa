"""Between pandas's many dtypes and plain Python values."""

import decimal
import math
import numbers
from typing import Any

import numpy as np
import pandas as pd


def is_plain(dtype: Any) -> bool:
    """Whether it is one of NumPy's own dtypes for numbers, whose cells need not become objects."""
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf" and dtype != np.float16


def distinct(series: pd.Series) -> tuple[np.ndarray, list[Any]]:
    """Each cell's code (-1 if it is missing) and the distinct values, whatever the dtype."""
    try:
        codes, values = pd.factorize(
            series.to_numpy(dtype=None if is_plain(series.dtype) else object)
        )
    except TypeError:
        raise ValueError(
            f"column {series.name!r} holds lists or other containers; give each cell one value"
        ) from None
    return codes, [plain(value) for value in values]


def plain(value: Any) -> Any:
    """A Python scalar; an ``int`` if it is whole, since a hole turns integers into floats."""
    if isinstance(value, np.number | np.bool_ | np.str_) and not isinstance(value, np.timedelta64):
        value = value.item()
    if isinstance(value, decimal.Decimal):
        value = float(value)
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        else value
    )


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def shortened(value: Any, length: int) -> str:
    """As text, with its middle cut out, since names often differ only at their ends."""
    text = " ".join(str(value).split())
    return text if len(text) <= length else f"{text[: length // 2]}…{text[1 - length // 2 :]}"


def to_decimal(value: Any, digits: int) -> decimal.Decimal:
    """A number as a decimal with so many digits after the point."""
    shortest = decimal.Decimal(str(value))  # without the digits that a float's base adds
    return decimal.Decimal(f"{shortest:.{max(digits, 0)}f}")


def decimal_digits(cells: np.ndarray) -> int | None:
    """The most digits after the point in some objects, or None unless they are all decimals."""
    if not len(cells) or not all(isinstance(cell, decimal.Decimal) for cell in cells):
        return None
    return max((-cell.as_tuple().exponent for cell in cells if cell.is_finite()), default=0)


def to_dtype(values: np.ndarray, dtype: Any) -> Any:
    """Objects (None where missing) as a Series of ``dtype``, or the nearest that holds them."""
    series = pd.Series(values, dtype=object)
    if isinstance(dtype, pd.CategoricalDtype):
        new = [value for value in series.dropna().unique() if value not in dtype.categories]
        return series.astype(
            pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered) if new else dtype
        )
    if isinstance(dtype, pd.ArrowDtype) and dtype.type is decimal.Decimal:
        scale = dtype.pyarrow_dtype.scale
        cells = [None if pd.isna(cell) else to_decimal(cell, scale) for cell in values]
        return pd.Series(cells, dtype=dtype)
    if isinstance(dtype, np.dtype) and dtype.kind in "iub" and series.isna().any():
        dtype = pd.array(np.empty(0, dtype)).dtype  # its nullable twin
    return series.astype(dtype)


def merged_categories(trained: pd.CategoricalDtype, given: pd.CategoricalDtype) -> Any:
    """``given`` if it has every trained category, or else those in their order and its own."""
    if all(label in given.categories for label in trained.categories):
        return given
    new = [label for label in given.categories if label not in trained.categories]
    return pd.CategoricalDtype(
        [*trained.categories, *new] if new else trained.categories, given.ordered
    )


def limits(dtype: Any) -> tuple[float, float] | None:
    """The range of an integer dtype, as floats that fit in it."""
    if not pd.api.types.is_integer_dtype(dtype):
        return None
    dense = dtype.subtype if isinstance(dtype, pd.SparseDtype) else dtype
    info = np.iinfo(getattr(dense, "numpy_dtype", dense))
    return info.min, info.max if info.bits < 64 else math.nextafter(info.max, 0)
