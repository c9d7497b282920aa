"""Checking the frames, arrays and dicts that a user gives to a table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array


def is_frame(data: Any) -> bool:
    """Whether it has named columns: a DataFrame, or a table that Arrow reads, such as Polars's."""
    is_table = hasattr(data, "__arrow_c_stream__") and len(getattr(data, "shape", (0, 0))) == 2
    return is_table or isinstance(data, pd.DataFrame)


def as_frame(data: Any, names: Sequence[Any] | None = None) -> pd.DataFrame:
    """Any frame as a DataFrame, or an array (N, D) as one whose columns have these ``names``."""
    if is_frame(data):
        df = data if isinstance(data, pd.DataFrame) else _from_arrow(data)
        if df.columns.has_duplicates:
            name = df.columns[df.columns.duplicated()].tolist()[0]
            raise ValueError(f"column {name!r} is repeated; rename or drop one")
        return _with_nan_as_missing(df)
    if isinstance(data, pd.Series | str | None) or type(data) is dict:
        raise TypeError(f"expected a pandas DataFrame or an array, found {type(data).__name__}")
    if np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(float), np.nan)
    if isinstance(data, list | tuple):
        data = np.array(data, dtype=object)  # NumPy would turn numbers beside text into text
    fewest = 1 if names is None else 0
    array = check_array(data, dtype=None, ensure_all_finite=False, ensure_min_samples=fewest)
    if names is not None and array.shape[1] != len(names):
        raise ValueError(
            f"X has {array.shape[1]} features, but TableDensity is expecting {len(names)} features "
            "as input"
        )
    return pd.DataFrame(array, columns=names).infer_objects()


def training_rows(data: Any, sample_weight: Any) -> tuple[pd.DataFrame, np.ndarray | None]:
    """A frame to fit and its weights (N,), without the rows that have no weight."""
    df = as_frame(data)
    weights = row_weights(sample_weight, len(df))
    if weights is not None:
        df = df[weights > 0]
        weights = weights[weights > 0]
    if len(df) < 2 or not df.size:
        raise ValueError(
            f"too few rows or columns to fit: found n_samples={len(df)} and n_features="
            f"{df.shape[1]}, expected at least 2 and 1"
        )
    return df, weights


def row_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    """Checked weights (N,), or None."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, dtype=float)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), found {weights.shape}")
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"sample_weight holds {weights[wrong[0]]} in row {wrong[0]}, expected a finite "
            "number of at least 0"
        )
    if not weights.any():
        raise ValueError("sample_weight is zero in every row, expected some above 0")
    return weights


def by_draw(count: int, index: pd.Index) -> pd.MultiIndex:
    """The index of ``count`` copies of a frame, with the number of the copy before its own."""
    rows = index.take(np.tile(np.arange(len(index)), count))
    levels = [rows.get_level_values(level) for level in range(rows.nlevels)]
    draws = pd.Index(np.arange(count).repeat(len(index)), name="draw")
    return pd.MultiIndex.from_arrays([draws, *levels])


def require_columns(df: pd.DataFrame, names: Collection[Any]) -> None:
    if absent := [name for name in names if name not in df.columns]:
        raise ValueError(
            f"column {absent[0]!r} is missing from the frame; add it, filled with NaN if it is "
            "unknown"
        )


def keyed_by_column(argument: str, mapping: Any, names: Collection[Any]) -> Mapping[Any, Any]:
    """Check an argument that is a dict of some columns, or None."""
    if not isinstance(mapping, Mapping | None):
        raise TypeError(
            f"{argument} must be a dict keyed by column, found {type(mapping).__name__}"
        )
    if unknown := [name for name in mapping or () if name not in names]:
        raise ValueError(
            f"{argument} names the unknown column {unknown[0]!r}; the columns are {list(names)}"
        )
    return mapping or {}


def _from_arrow(data: Any) -> pd.DataFrame:
    """Integers with holes get a nullable dtype, since floats would round the large ones."""
    import pyarrow  # only Arrow's own tables need it

    table = pyarrow.table(data)
    for place, field in enumerate(table.schema):
        if pyarrow.types.is_dictionary(field.type):  # Polars's indices are unsigned
            signed = pyarrow.dictionary(pyarrow.int32(), field.type.value_type, field.type.ordered)
            table = table.set_column(place, field.name, table.column(place).cast(signed))
    holed = {own.type for own in table.columns if own.null_count}
    nullable = {pyarrow.int64(): pd.Int64Dtype(), pyarrow.uint64(): pd.UInt64Dtype()}
    return table.to_pandas(types_mapper=lambda kind: nullable.get(kind) if kind in holed else None)


def _with_nan_as_missing(df: pd.DataFrame) -> pd.DataFrame:
    """Arrow's and pandas's nullable floats keep NaN apart from a missing cell; a table does not."""
    for place, dtype in enumerate(df.dtypes.tolist()):
        if dtype.kind == "f" and not isinstance(dtype, np.dtype):
            cells = df.iloc[:, place]
            nan = np.isnan(cells.to_numpy(dtype=float, na_value=0))
            if nan.any():
                df = df.copy(deep=False)
                df.isetitem(place, cells.mask(nan).array)
    return df
