"""Names, labels, time zones and dtypes as the plain data of a saved file, and back.

JSON has no dates, intervals or zones, so each is written as a tuple of a tag and its parts. A
user's own tuple is tagged too, so that none can pass for anything else.
"""

import contextlib
import datetime
import decimal
import fractions
import os
import re
import zoneinfo
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ..._variables import Variable


def tag(value: Any) -> Any:
    """Nested containers, with each tuple and each value that JSON lacks as a tagged tuple."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Index([value])[0]
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float | Variable):
        return value
    if (parts := _parts(value)) is not None:
        return tuple(map(tag, parts))
    if isinstance(value, Mapping):
        return {tag(key): tag(item) for key, item in value.items()}
    if isinstance(value, Iterable):
        return [tag(item) for item in value]
    raise TypeError(
        f"a file cannot hold {value!r}, a {type(value).__name__}; name columns and labels by "
        "strings, numbers, dates or tuples of them, and fit again"
    )


def untag(data: Any) -> Any:
    """The inverse of ``tag``."""
    if isinstance(data, tuple):
        return BUILDERS[data[0]](*map(untag, data[1:]))
    if isinstance(data, dict):
        return {untag(key): untag(item) for key, item in data.items()}
    return [untag(item) for item in data] if isinstance(data, list) else data


def _parts(value: Any) -> tuple[Any, ...] | None:
    """A key of ``BUILDERS``, and then the arguments from which it builds this value."""
    match value:
        case tuple():
            return "tuple", *value
        case frozenset():
            return "frozenset", *value
        case bytes():
            return "bytes", value.hex()
        case decimal.Decimal() | fractions.Fraction():
            return type(value).__name__, str(value)
        case _ if value is pd.NaT or value is pd.NA:
            return (repr(value),)
        case datetime.datetime():
            moment = pd.Timestamp(value)
            return "timestamp", int(moment.asm8.view("i8")), moment.unit, moment.tz
        case datetime.timedelta():
            length = pd.Timedelta(value)
            return "timedelta", int(length.asm8.view("i8")), length.unit
        case datetime.date():
            return "date", value.year, value.month, value.day
        case datetime.time():
            return "time", value.hour, value.minute, value.second, value.microsecond, value.tzinfo
        case datetime.tzinfo():
            return _zone_parts(value)
        case pd.Period():
            return "period", value.ordinal, value.freqstr
        case pd.Interval():
            return "interval", value.left, value.right, value.closed
    return None


def _zone_parts(zone: datetime.tzinfo) -> tuple[Any, ...]:
    """A fixed offset is never looked up by its name: the zone "CET" has daylight saving."""
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        return "zoneinfo", zone.key
    if (offset := zone.utcoffset(None)) is not None:
        name = zone.tzname(None)
        return "offset", offset, None if name == str(datetime.timezone(offset)) else name
    name = str(zone)
    if file := re.fullmatch(r"tzfile\('(.+)'\)", name):  # dateutil's, which may be /etc/localtime
        path = os.path.realpath(file[1]) if file[1].endswith("localtime") else file[1]
        name = "dateutil/" + path.rpartition("zoneinfo/")[2]
    with contextlib.suppress(TypeError, ValueError, LookupError):
        if _named_zone(name) is not None:
            return "zone", name
    raise ValueError(
        f"the time zone {zone} has no name to be saved by; convert its column with "
        ".dt.tz_convert('Area/City') and fit again"
    )


def _named_zone(name: str) -> datetime.tzinfo:
    return pd.DatetimeTZDtype(tz=name).tz


def _offset(offset: pd.Timedelta, name: str | None) -> datetime.timezone:
    length = offset.to_pytimedelta()
    return datetime.timezone(length) if name is None else datetime.timezone(length, name)


def _timestamp(count: int, unit: Any, zone: datetime.tzinfo | None) -> pd.Timestamp:
    moment = pd.Timestamp(np.datetime64(count, unit))
    return moment if zone is None else moment.tz_localize("UTC").tz_convert(zone)


BUILDERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "frozenset": lambda *items: frozenset(items),
    "bytes": bytes.fromhex,
    "Decimal": decimal.Decimal,
    "Fraction": fractions.Fraction,
    "NaT": lambda: pd.NaT,
    "<NA>": lambda: pd.NA,
    "timestamp": _timestamp,
    "timedelta": lambda count, unit: pd.Timedelta(np.timedelta64(count, unit)),
    "date": datetime.date,
    "time": datetime.time,
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "interval": pd.Interval,
    "zoneinfo": zoneinfo.ZoneInfo,
    "offset": _offset,
    "zone": _named_zone,
}


def dump_dtype(dtype: Any) -> Any:
    """A dtype by its parts or its name. One that has neither becomes ``object``."""
    if isinstance(dtype, pd.CategoricalDtype):
        of = dump_dtype(dtype.categories.dtype)
        return {"categories": dtype.categories.tolist(), "of": of, "ordered": dtype.ordered}
    if isinstance(dtype, pd.DatetimeTZDtype):
        return {"unit": dtype.unit, "zone": dtype.tz}
    if isinstance(dtype, pd.IntervalDtype):
        return {"of": dump_dtype(dtype.subtype), "closed": dtype.closed}
    if isinstance(dtype, pd.SparseDtype):
        return {"of": dump_dtype(dtype.subtype), "fill": dtype.fill_value}
    if str(dtype).startswith("decimal128"):
        return {"precision": dtype.pyarrow_dtype.precision, "scale": dtype.pyarrow_dtype.scale}
    for name in (str(dtype), "string[python]", "string[pyarrow]", "utf8[pyarrow]"):
        with contextlib.suppress(TypeError, NotImplementedError, ImportError):
            if load_dtype(name) == dtype:
                return name
    return "object"


def load_dtype(data: Any) -> Any:
    """The inverse of ``dump_dtype``."""
    if isinstance(data, str):
        return pd.api.types.pandas_dtype(data)
    if "zone" in data:
        return pd.DatetimeTZDtype(data["unit"], data["zone"])
    if "closed" in data:
        return pd.IntervalDtype(load_dtype(data["of"]), data["closed"])
    if "fill" in data:
        return pd.SparseDtype(load_dtype(data["of"]), data["fill"])
    if "scale" in data:
        import pyarrow  # only Arrow's own dtypes need it

        return pd.ArrowDtype(pyarrow.decimal128(data["precision"], data["scale"]))
    labels = pd.Index(data["categories"], dtype=load_dtype(data["of"]))
    return pd.CategoricalDtype(labels, data["ordered"])
