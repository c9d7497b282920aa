"""Numbers that name things act as labels, and quantities do not."""

import functools

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import pyro_ar as ar
from pyro_ar._tables.columns.keys import Keys
from pyro_ar._tables.reading.layout import Layout

from .test_tables import quick


def baskets(rows=1000, seed=0):
    rng = np.random.default_rng(0)
    numbers, home = 1000 + rng.choice(9000, 40, replace=False), 3 * rng.integers(12, size=40)
    k = np.random.default_rng(seed).integers(40, size=rows)
    return pd.DataFrame({"customer": numbers[k], "store": home[k].astype("int32")})


@functools.cache
def shop():
    return quick(hidden=32, epochs=40).fit(baskets())


def keys_of(df, **types):
    return [column.name for column in Layout.infer(df, types).columns if isinstance(column, Keys)]


@pytest.mark.slow
def test_a_customer_keeps_their_store(tmp_path):
    df = baskets()
    ar.save(shop(), tmp_path / "table")
    table = ar.load(tmp_path / "table")
    rows = table.sample(2000)
    assert (rows.store == rows.customer.map(df.groupby("customer").store.first())).mean() > 0.9
    assert table.types_["customer"] == ar.Integer(low=0) and rows.dtypes.equals(df.dtypes)
    assert_frame_equal(table.decode(table.encode(df)), df)
    assert (table.impute(df.assign(store=np.nan)).store == df.store).mean() > 0.9


@pytest.mark.slow
def test_a_key_is_still_asked_about_as_a_number():
    df, table = baskets(), shop()
    answer = table.query("customer", quantiles=[0, 1])
    expected = [df.customer.mean(), df.customer.std(), df.customer.min(), df.customer.max()]
    assert answer.tolist() == pytest.approx(expected, rel=0.05)
    low = table.probability({"customer": pd.Interval(0, 5000)})
    assert low == pytest.approx((df.customer <= 5000).mean(), abs=0.05)


@pytest.mark.slow
def test_a_new_key_is_no_error():
    table, new = shop(), pd.DataFrame({"customer": [7, np.nan], "store": 3})
    assert table.probability({"customer": 7}) == 0
    assert table.sample(3, {"customer": 7}).customer.tolist() == [7] * 3
    assert table.sample(2, new).customer.tolist()[::2] == [7, 7]
    assert np.diff(table.score_samples(new)) > 5 and table.impute(new).customer[0] == 7
    with pytest.raises(ValueError, match=r"'customer' to 7, which fit never saw"):
        quick(edges=[("customer", "store")]).fit(baskets()).sample(do={"customer": 7})


def test_what_counts_as_a_key():
    rng = np.random.default_rng(0)
    df = baskets(3000)
    habit = df.customer.map(dict(zip(df.customer.unique(), rng.normal(size=40), strict=True)))
    spent = df[["customer"]].assign(spent=habit + rng.normal(size=3000))
    assert keys_of(spent) == ["customer"] and keys_of(spent, customer="integer") == []
    assert keys_of(spent.assign(spent=rng.normal(size=3000))) == []
    rare = spent.assign(customer=spent.customer * (rng.random(3000) < 0.06))
    assert keys_of(rare) == [] and keys_of(pd.concat([spent, rare])) == ["customer"]
    age, month = rng.integers(18, 80, 3000), rng.integers(1, 13, 3000)
    curves = {"band": np.char.add((age // 10).astype(str), "s"), "pay": 1e6 - (age - 50.0) ** 2}
    assert (
        keys_of(pd.DataFrame({"age": age, "month": month, "heat": np.cos(month / 2)} | curves))
        == []
    )


@pytest.mark.slow
def test_the_report_sees_customers_in_other_stores():
    held_out = baskets(600, seed=1)
    assert str(shop().report(held_out)).startswith("No fault")
    held_out.loc[::2, "store"] = held_out.store[::2].to_numpy()[::-1]
    assert "worst in: customer with store" in str(shop().report(held_out))
