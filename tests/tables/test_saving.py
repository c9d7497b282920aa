"""Every table that can be fitted can be saved, and reads frames alike afterwards."""

import datetime
import decimal
import enum
import zoneinfo

import dateutil.tz
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.columns.plain_data import tag, untag
from pyro_ar._tables.reading.layout import Layout

from .test_tables import pets, quick

HOUR = datetime.timedelta(hours=1)
ZONES = [
    None,
    datetime.UTC,
    datetime.timezone(HOUR, "CET"),
    datetime.timezone(-4 * HOUR, "EDT"),
    datetime.timezone(5.75 * HOUR),
    zoneinfo.ZoneInfo("CET"),
    "Australia/Sydney",
    dateutil.tz.gettz("America/New_York"),
    dateutil.tz.tzoffset("EET", 7200),
    dateutil.tz.tzutc(),
]
STEPS = pd.Series(np.random.default_rng(0).integers(300, size=24))
Size = enum.StrEnum("Size", ["small", "large"])


def moments(zone, unit="h"):
    return (pd.Timestamp("2024-01-01") + pd.to_timedelta(STEPS * 29, unit)).dt.tz_localize(
        zone, ambiguous=False, nonexistent="shift_forward"
    )


def among(*labels):
    return lambda zone: pd.Series([labels[k % len(labels)] for k in STEPS], dtype=object)


def as_dtype(dtype):
    return lambda zone: (STEPS % 9).astype(dtype)


def prices(zone):
    return STEPS.map(lambda k: decimal.Decimal(k) / 4)


ZONED = {
    "times": moments,
    "days": lambda zone: moments(zone, "D").dt.as_unit("s"),
    "objects": lambda zone: moments(zone).astype(object),
    "binned times": lambda zone: pd.cut(moments(zone), 3),
    "categorical times": lambda zone: moments(zone).astype("category"),
    "times of day": lambda zone: moments(zone).dt.timetz,
}
COLUMNS = {
    **ZONED,
    **{
        dtype: as_dtype(dtype)
        for dtype in ["uint8", "float16", "Int32", "Float32", "bool", "category"]
    },
    "boolean": lambda zone: (STEPS % 2).astype("boolean"),
    "sparse": as_dtype(pd.SparseDtype(float, 0)),
    "arrow": as_dtype("int16[pyarrow]"),
    "arrow times": lambda zone: moments("Europe/Paris").convert_dtypes(dtype_backend="pyarrow"),
    "arrow dates": lambda zone: moments(None).dt.date.astype("date32[pyarrow]"),
    "arrow text": lambda zone: among("a", "b")(zone).astype(pd.ArrowDtype(pa.large_string())),
    "arrow decimals": lambda zone: prices(zone).astype(pd.ArrowDtype(pa.decimal128(9, 2))),
    "decimals": prices,
    "categorical decimals": lambda zone: (prices(zone) % 1).astype("category"),
    "dates": lambda zone: moments(None).dt.date,
    "text with an offset": lambda zone: moments(ZONES[3]).astype(str),
    "periods": lambda zone: moments(None).dt.to_period("W"),
    "durations": lambda zone: pd.to_timedelta(STEPS, "min"),
    "binned durations": lambda zone: pd.cut(pd.to_timedelta(STEPS, "min"), 3),
    "open bins": lambda zone: pd.cut(STEPS, [-np.inf, 100, np.inf], right=False),
    "intervals": lambda zone: pd.cut(STEPS, 3).astype("interval"),
    "mixed labels": among("tuple", 1.5, True, "", "\U0001f600", "$x$"),
    "enumerated labels": among(*Size),
}
NAMES = [
    "x",
    "class",
    7,
    2.5,
    None,
    b"raw",
    ("a", 1),
    ("timestamp", 0, "s", None),
    ("when", pd.Timestamp("2024-01-31")),
    frozenset([1]),
    Size.small,
    decimal.Decimal("1.10"),
    datetime.date(2024, 1, 31),
    datetime.time(9, 30),
    pd.Timestamp("2024-01-31 00:00:00.000000001"),
    pd.Timestamp("2024-07-31", tz=ZONES[2]),
    pd.Timedelta("90min"),
    pd.Period("2024Q1"),
    pd.Interval(0, 5),
]


def assert_survives(table, df, path):
    ar.save(table, path)
    loaded = ar.load(path)
    assert (loaded.score_samples(df) == table.score_samples(df)).all()
    assert loaded.types_ == table.types_ and loaded.edges_ == table.edges_
    assert loaded.types == table.types and loaded.ignored_ == table.ignored_
    rows, expected = loaded.sample(5), table.sample(5)
    assert_frame_equal(rows.astype(object), expected.astype(object))
    assert [dtype.kind for dtype in rows.dtypes] == [dtype.kind for dtype in expected.dtypes]
    return loaded


@pytest.mark.parametrize("zone", ZONES, ids=str)
def test_every_zone_survives(zone):
    df = pd.DataFrame({kind: make(zone) for kind, make in ZONED.items()})
    fitted = Layout.infer(df, None)
    loaded = Layout.load(**untag(tag(fitted.dump())), variables=fitted.variables)
    x = fitted.encode(df)
    assert (loaded.encode(df) == x).all()
    assert_frame_equal(loaded.decode(x).astype(object), fitted.decode(x).astype(object))


def test_every_dtype_survives(tmp_path):
    df = pd.DataFrame({kind: make("Asia/Tokyo") for kind, make in COLUMNS.items()})
    loaded = assert_survives(quick().fit(df), df, tmp_path / "table")
    expected = df.dtypes.to_dict() | {"categorical times": df.times.dtype}
    assert loaded.sample(1).dtypes.to_dict() == expected


def test_every_name_survives(tmp_path):
    df = pd.DataFrame([STEPS % 2] * len(NAMES), pd.Index(NAMES, dtype=object)).T
    assert_survives(quick(types=dict.fromkeys(NAMES, "binary")).fit(df), df, tmp_path / "table")


@hypothesis.given(
    kinds=st.lists(st.sampled_from(list(COLUMNS)), min_size=3, max_size=3),
    names=st.lists(st.sampled_from(NAMES), min_size=3, max_size=3, unique_by=repr),
    zone=st.sampled_from(ZONES),
    network=st.booleans(),
    holes=st.booleans(),
)
@pytest.mark.slow
def test_any_table_survives(tmp_path_factory, kinds, names, zone, network, holes):
    df = pd.concat([COLUMNS[kind](zone) for kind in kinds], axis=1).set_axis(names, axis=1)
    df = df.reindex(range(len(df) + holes))
    first, second, third = df.columns
    table = quick(types={third: "ignore"}, edges=[(first, second)] if network else None).fit(df)
    assert_survives(table, df, tmp_path_factory.getbasetemp() / "table")


def test_a_subclass_loads_as_a_table(tmp_path):
    class Brief(ar.TableDensity):
        def __init__(self, owner=print):
            super().__init__(hidden=4, epochs=1, random_state=0)
            self.owner = owner

    loaded = assert_survives(Brief().fit(pets()), pets(), tmp_path / "table")
    assert type(loaded) is ar.TableDensity and loaded.hidden == 4


def test_a_name_that_only_pickle_could_hold_is_refused(tmp_path):
    table = quick().fit(pets().rename(columns={"pet": enum.Enum("Field", ["pet"]).pet}))
    with pytest.raises(TypeError, match=r"cannot hold <Field.pet: 1>.*name columns"):
        ar.save(table, tmp_path / "table")
