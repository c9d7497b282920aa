"""Frames from Arrow and from misread files, and a table as a step in scikit-learn."""

import decimal
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from pandas.testing import assert_frame_equal
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import pyro_ar as ar
from pyro_ar._tables.reading.layout import Layout

from .test_tables import pets, quick


class Stream:
    """A table of another library, such as Polars, which offers only Arrow's interface."""

    def __init__(self, df):
        self.table = pa.Table.from_pandas(df, preserve_index=False).replace_schema_metadata()

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize("convert", [pa.Table.from_pandas, pa.RecordBatch.from_pandas, Stream])
def test_arrow_tables_are_matched_by_name(convert):
    df = pets()
    backwards = df[df.columns[::-1]]
    table, expected = quick().fit(convert(df)), quick().fit(df)
    assert list(table.feature_names_in_) == list(df)
    assert (table.score_samples(convert(backwards)) == expected.score_samples(df)).all()
    assert_frame_equal(table.query("pet", convert(backwards)), expected.query("pet", df))
    assert table.impute(convert(backwards)).tricks.equals(expected.impute(df).tricks)
    assert list(table.transform(convert(backwards))) == list(df)
    with pytest.raises(ValueError, match="'pet' is missing"):
        table.score(convert(df.rename(columns={"pet": "animal"})))


def test_categories_with_unsigned_indices_as_polars_has_them():
    codes = pa.array([0, 1, None, 1] * 5, pa.uint32())
    arrow = pa.table({"size": pa.DictionaryArray.from_arrays(codes, ["s", "m"], ordered=True)})
    filled = quick().fit(arrow).impute(arrow)["size"]
    assert filled.dtype == pd.CategoricalDtype(["s", "m"], ordered=True) and filled.notna().all()


def test_large_arrow_integers_pass_through_exactly():
    arrow = pa.table({"id": [None, *range(2**60, 2**60 + 19)], "x": np.arange(20.0)})
    assert quick(types={"id": "ignore"}).fit(arrow).impute(arrow).id[4] == 2**60 + 3


@pytest.mark.parametrize("dtype", [pd.ArrowDtype(pa.decimal128(8, 2)), object])
@pytest.mark.parametrize("count", [2, 40])
def test_decimals_are_filled_with_decimals(dtype, count):
    cells = [None, *(decimal.Decimal((k % count) ** 2) / count for k in range(40))]
    cells = [cell and round(cell, 2) for cell in cells]
    df = pd.DataFrame({"price": pd.Series(cells, dtype=dtype)})
    table = quick().fit(df)
    filled = table.impute(df).price
    assert filled.dtype == dtype == table.sample(9).price.dtype
    assert filled.tolist()[1:] == cells[1:] and filled[0].as_tuple().exponent == -2


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: pd.arrays.ArrowExtensionArray(pa.array(x, from_pandas=False)),
        lambda x: pd.arrays.FloatingArray(x, np.zeros(len(x), bool)),
    ],
    ids=["arrow", "nullable"],
)
def test_nan_is_missing_in_a_dtype_that_keeps_it_apart(wrap):
    x = np.append(np.nan, np.linspace(0, 1, 40) ** 2)
    plain, df = pd.DataFrame({"x": x}), pd.DataFrame({"x": wrap(x)})
    filled = quick().fit(df).impute(df)
    assert filled.x.dtype == df.x.dtype and not df.x.isna().any()
    assert filled.x.tolist() == quick().fit(plain).impute(plain).x.tolist()


@pytest.mark.parametrize("pattern", ["%Y%m%d", "%Y%m", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
@pytest.mark.parametrize("dtype", ["int64", "float64", "Int64", "int64[pyarrow]"])
def test_dates_as_whole_numbers_warn_and_the_remedy_works(pattern, dtype):
    moments = pd.date_range("2019-01-01", periods=40, freq="3000017s")
    df = pd.DataFrame({"day": moments.strftime(pattern).astype("int64")}).astype(dtype)
    df = df if dtype == "int64" else df.mask(df.index.to_series() == 3, axis=0)
    with pytest.warns(UserWarning, match="'day' holds whole numbers that look like dates.*'date'"):
        Layout.infer(df, None)
    Layout.infer(df, {"day": "integer"})
    layout = Layout.infer(df, {"day": "date"})
    x = layout.encode(df)
    assert_frame_equal(layout.decode(x), df, check_exact=True)
    pd.to_datetime(layout.decode(x + 20).day.dropna().astype("int64").astype(str), format=pattern)


def test_dates_with_the_year_last_or_with_markers_warn():
    days = pd.date_range("2021-01-01", periods=40, freq="9D")
    with pytest.warns(UserWarning, match="format='%d%m%Y'"):
        Layout.infer(pd.DataFrame({"day": days.strftime("%d%m%Y").astype(int)}), None)
    marked = [0, 99999999] * 30 + days.strftime("%Y%m%d").astype(int).tolist()
    with pytest.warns(UserWarning, match="look like dates"):
        Layout.infer(pd.DataFrame({"day": marked}), None)


@pytest.mark.filterwarnings("error")
def test_other_whole_numbers_do_not_warn():
    rng = np.random.default_rng(0)
    ranges = [(1990, 2030), (190_000, 210_000), (20_200_000, 20_250_000), (0, 2**53)]
    df = pd.DataFrame({str(ends): rng.integers(*ends, 50) for ends in ranges})
    assert len(Layout.infer(df.assign(mass=rng.random(50) * 1e30), None).columns) == 5


@pytest.mark.parametrize("dtype", ["int64", "uint64", "Int64", "int64[pyarrow]", object])
def test_whole_numbers_beyond_a_float_warn_and_the_remedy_works(dtype):
    df = pd.DataFrame({"code": 2**60 + np.arange(50) % 5}).astype(dtype)
    with pytest.warns(UserWarning, match="'code' .*too large for a float.*'nominal'"):
        Layout.infer(df, None)
    layout = Layout.infer(df, {"code": "nominal"})
    assert layout.decode(layout.encode(df)).code.tolist() == df.code.tolist()


BODY = "".join(f"2024-01-{1 + k % 28:02},{'ab'[k % 2]},{k / 7}\n" for k in range(40))


@pytest.mark.parametrize(
    "top, skiprows",
    [
        ("Sales,,\nday,shop,mass\n", 1),
        ("Sales\nday,shop,mass\n", 1),
        ("Sales,,\nExported,2024-02-01,\n,,\nday,shop,mass\n", 3),
        ("Sales,,\nday,shop,2024\n", 1),
        ("day,shop,mass\n,,kg\n", [1]),
        ("day,shop,mass\nTag,Laden,Masse\n,,%\n", [1, 2]),
    ],
)
def test_rows_above_the_data_are_named_as_the_cause(top, skiprows):
    with pytest.raises(ValueError, match=r"first rows.*skiprows="):
        Layout.infer(pd.read_csv(io.StringIO(top + BODY)), None)
    df = pd.read_csv(io.StringIO(top + BODY), skiprows=skiprows)
    assert len(Layout.infer(df, None).columns) == 3


@pytest.mark.parametrize(
    "text",
    [
        "Pets,\nkind,size\n" + "cat,small\ndog,big\n" * 20,
        "kind,size\nArt,Format\n" + "cat,small\ndog,big\n" * 20,
        "Harvest,,\ncrop,2020,2021\n" + "rye,1.5,2\noats,2.5,3\n" * 20,
    ],
)
def test_a_header_that_passes_for_data_warns(text):
    with pytest.warns(UserWarning, match="skiprows="):
        Layout.infer(pd.read_csv(io.StringIO(text)), None)


def test_a_total_row_and_padded_cells_are_named_as_the_cause():
    with pytest.raises(ValueError, match=r"'Total'.*last row.*skipfooter="):
        Layout.infer(pd.read_csv(io.StringIO(f"day,shop,mass\n{BODY}Total,,111.43\n")), None)
    with pytest.warns(UserWarning, match="sum of column 'mass'.*skipfooter="):
        Layout.infer(pd.read_csv(io.StringIO(f"day,shop,mass\n{BODY},all,111.43\n")), None)
    with pytest.raises(ValueError, match=r"'mass' .*only spaces.*skipinitialspace"):
        Layout.infer(pd.read_csv(io.StringIO(f"day,shop,mass\n,a, \n{BODY}")), None)


def test_a_word_in_the_first_row_of_data_is_no_header():
    with pytest.raises(ValueError, match="na_values") as caught:
        Layout.infer(pd.read_csv(io.StringIO("day,shop,mass\n2024-01-05,a,?\n" + BODY)), None)
    assert "skiprows" not in str(caught.value)


@pytest.mark.parametrize("dtype", [float, object, "string", "datetime64[ns]", "category"])
def test_transform_fills_a_column_that_was_empty_with_zero(dtype, tmp_path):
    df = pets()[["tricks"]].assign(spare=pd.Series([None] * 80, dtype=dtype))
    with pytest.warns(UserWarning, match="'spare' is empty"):
        pipeline = make_pipeline(quick(), Ridge()).fit(df, np.arange(80))
    assert np.isfinite(pipeline.predict(df)).all()
    ar.save(quick(types={"spare": "ignore"}).fit(df), tmp_path / "table")
    table, later = ar.load(tmp_path / "table"), df[:2].assign(spare=[np.nan, 7])
    assert table.transform(later).spare.tolist() == table.transform(later.values)[:, 1].tolist()
    assert table.transform(later).spare.tolist() == [0, 7]
    assert table.transform(later[["tricks"]]).spare.tolist() == [0, 0]
    assert table.impute(df).spare.isna().all()


@pytest.mark.filterwarnings("ignore:the frame has column names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_global_output_transform_pandas,
    ],
)
def test_scikit_learns_checks_of_set_output(check):
    check("TableDensity", quick(hidden=2))


def test_set_output_keeps_the_dtypes_of_an_array():
    df = pets()[["pet", "weight"]]
    table = quick().fit(df)
    with sklearn.config_context(transform_output="pandas"):
        assert table.transform(df.to_numpy()).weight.dtype == float
    assert table.set_output(transform="pandas").transform(df.to_numpy()).weight.dtype == float


def test_a_table_fitted_without_names_matches_a_frame_by_position():
    df = pets()[["tricks", "weight"]]
    table = quick().fit(df.to_numpy())
    with pytest.warns(UserWarning, match="matched by position") as caught:
        filled = table.impute(df)
    assert caught[0].filename == __file__
    assert_frame_equal(filled, pd.DataFrame(table.impute(df.to_numpy()), columns=df.columns))


def test_weights_are_routed_and_the_frame_is_not():
    df, weights = pets()[["tricks", "weight"]], np.arange(80) % 3
    with sklearn.config_context(enable_metadata_routing=True):
        table = quick().set_fit_request(sample_weight=True)
        routing = table.get_metadata_routing()
        assert routing.fit.requests == {"sample_weight": True}
        assert "df" not in routing.score.requests and not routing.transform.requests
        pipeline = make_pipeline(table).fit(df, sample_weight=weights)
        assert pipeline.score(df) == quick().fit(df=df, sample_weight=weights).score(df=df)
    expected = table.score(df.loc[df.index.repeat(weights)])
    assert table.score(df, sample_weight=weights) == pytest.approx(expected)
