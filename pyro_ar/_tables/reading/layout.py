"""All the columns of a fitted table: whole frames as rows of numbers, and back."""

import functools
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from ..._variables import Variable
from ..columns import values
from ..columns.column import Reading, TableColumn
from ..columns.keys import Keys
from ..columns.labels import Labels
from ..columns.numbers import Numbers
from ..columns.plain_data import dump_dtype, load_dtype
from ..times.column import Times
from ..times.ties import find_ties
from ..times.timeline import Timeline
from . import frames, misreads
from .doubts import doubt_about
from .infer import Ignored, infer
from .keys import find_keys
from .orders import ColumnOrder, find_orders

KINDS: dict[str, type[TableColumn]] = {own.__name__: own for own in (Labels, Keys, Numbers, Times)}


@dataclass(frozen=True)
class Layout:
    """The modelled ``columns`` are the module's, in order.

    ``encode`` and ``decode`` treat each cell by itself. Only some times differ from that in the
    module's rows, which ``read`` and the ``timeline`` give.
    """

    names: list[Any]  # of every training column
    columns: list[TableColumn]
    left_out: list[Ignored]
    orders: list[ColumnOrder] = field(default_factory=list)
    close: list[list[int]] = field(default_factory=list)  # these two are the timeline's
    tied_positions: list[list[int]] = field(default_factory=list)

    @classmethod
    def infer(
        cls,
        df: pd.DataFrame,
        types: Mapping[Any, Variable | str] | None,
        weights: np.ndarray | None = None,
        quantities: Collection[Any] = (),
    ) -> Self:
        """From a training frame. Its warnings point at the line that called ``fit``.

        Neither the columns in ``types`` nor the ``quantities`` are ever taken for keys.
        """
        misreads.refuse_unsplit_lines(df)
        types = frames.keyed_by_column("types", types, df.columns)
        read = [_infer(df, name, types.get(name), weights) for name in df.columns]
        columns = [column for column in read if isinstance(column, TableColumn)]
        left_out = [column for column in read if isinstance(column, Ignored)]
        reasons = "; ".join(f"{c.name!r} is {c.reason}" for c in left_out if c.reason)
        if not columns:
            raise ValueError(
                f"no column is left to fit: {reasons or 'types ignores them all'}; if each line of "
                "a file became one cell, read it with sep="
            )
        if reasons:
            warnings.warn(
                f"some columns are left out of the model: {reasons}. Give them the type 'ignore' "
                "to silence this, or 'nominal' to model their labels",
                stacklevel=3,
            )
        doubts = [
            doubt_about(column, df[column.name], types.get(column.name)) for column in columns
        ]
        doubts += [misreads.doubt_about_header(df), misreads.doubt_about_total(df)]
        for doubt in filter(None, doubts):
            warnings.warn(doubt, stacklevel=3)
        return cls(df.columns.tolist(), columns, left_out)._related(df, {*types, *quantities})

    def _related(self, df: pd.DataFrame, declared: Collection[Any]) -> Self:
        """With what only several columns together show: orders, ties and keys."""
        x = self.encode(df)
        columns = list(self.columns)
        orders = find_orders(columns, x)
        close, ties = find_ties(columns, x)
        whole = {
            k: column
            for k, column in enumerate(columns)
            if isinstance(column, Numbers) and column.type.discrete
            if column.name not in declared
        }
        for k in find_keys(columns, x, whole):
            columns[k] = Keys.of(whole[k], df[whole[k].name])
        for tie in ties:
            for k, column in zip(tie.positions, tie.columns, strict=True):
                columns[k] = column
        positions = [tie.positions for tie in ties]
        return replace(self, columns=columns, orders=orders, close=close, tied_positions=positions)

    @functools.cached_property
    def timeline(self) -> Timeline:
        times = {k: column for k, column in enumerate(self.columns) if isinstance(column, Times)}
        return Timeline(times, self.close, self.tied_positions)

    @property
    def modelled(self) -> list[Any]:
        return [column.name for column in self.columns]

    @property
    def variables(self) -> list[Variable]:
        return [column.variable for column in self.columns]

    def with_variables(self, variables: Sequence[Variable]) -> Self:
        """The same columns for a module that has these types."""
        pairs = zip(self.columns, variables, strict=True)
        return replace(self, columns=[replace(column, variable=own) for column, own in pairs])

    @property
    def ignored(self) -> list[Any]:
        return [column.name for column in self.left_out]

    def position(self, argument: str, name: Any) -> int:
        """Where the module has the column that an argument names."""
        frames.keyed_by_column(argument, {name: None}, self.names)
        if name in self.ignored:
            raise ValueError(
                f"{argument} names the column {name!r}, which is left out of the model; to model "
                "it, fit with its type in types="
            )
        return self.modelled.index(name)

    def frame(self, data: Any) -> pd.DataFrame:
        """A user's frame or array as a frame that has every modelled column."""
        df = frames.as_frame(data, self.names)
        numbered = self.names == list(range(df.shape[1]))
        if numbered and all(isinstance(name, str) for name in df.columns):
            warnings.warn(
                "the frame has column names, but the table was fitted without any, so columns are "
                "matched by position",
                stacklevel=4,
            )
            df = df.set_axis(self.names, axis=1)
        frames.require_columns(df, self.modelled)
        return df

    def as_features(self, df: pd.DataFrame) -> pd.DataFrame:
        """The training columns in order, with 0 in the holes of those that were empty then."""
        df = df.reindex(columns=self.names)
        for name in [column.name for column in self.left_out if column.empty]:
            cells = np.where(df[name].isna(), 0.0, df[name].to_numpy(dtype=object))
            df[name] = pd.Series(cells, df.index).infer_objects()
        return df

    def encode(self, df: pd.DataFrame) -> np.ndarray:
        """Rows (N, D), with NaN in the missing cells."""
        cells = {k: own.checked(x) for k, own, x in self._plain_numbers(df)}
        for k, column in enumerate(self.columns):
            if k not in cells:
                cells[k] = column.encode(df[column.name])
        return np.stack([cells[k] for k in sorted(cells)], -1)

    def read(self, df: pd.DataFrame) -> Reading:
        """Rows (N, D) that the model can score, however novel their cells."""
        readings = {k: own.scorable(x) for k, own, x in self._plain_numbers(df)}
        readings |= self.timeline.read(df)
        for k, column in enumerate(self.columns):
            if k not in readings:
                readings[k] = column.read(df[column.name])
        in_order = [readings[k] for k in sorted(readings)]
        return Reading(*(np.stack(parts, -1) for parts in zip(*in_order, strict=True)))

    def true_cells(self, df: pd.DataFrame, positions: Iterable[int]) -> np.ndarray:
        """Encoded rows (N, D) of any frame, with NaN in all but some columns.

        A number stays as it is, even beyond the range, and an unseen label is -1.
        """
        x = np.full((len(df), len(self.columns)), np.nan)
        for k in positions:
            column = self.columns[k]
            if isinstance(column, Numbers):
                x[:, k] = column.numbers(df[column.name])
            else:
                reading = column.read(df[column.name])
                x[:, k] = np.where(reading.penalty < 0, -1, reading.x)
        return x

    def decode(self, x: np.ndarray) -> pd.DataFrame:
        """Rows (N, D) as a frame of every training column, in which the ignored ones are empty."""
        by_column = zip(self.columns, np.ascontiguousarray(x.T), strict=True)
        cells = {column.name: column.decode(own) for column, own in by_column}
        for column in self.left_out:
            cells[column.name] = values.to_dtype(np.full(len(x), None), column.dtype)
        frame = pd.concat([cells[name] for name in self.names], axis=1)
        return frame.set_axis(pd.Index(self.names), axis=1)

    def dump(self) -> dict[str, Any]:
        """As lists and dicts of the values that ``plain_data.tag`` takes."""
        ignored = [
            [self.names.index(c.name), c.name, dump_dtype(c.dtype), c.empty] for c in self.left_out
        ]
        return {
            "columns": [column.dump() for column in self.columns],
            "ignored": ignored,
            "orders": self.orders,
            "close": self.close,
            "ties": self.tied_positions,
        }

    @classmethod
    def load(
        cls,
        columns: list[dict[str, Any]],
        ignored: Sequence[Any],
        orders: Sequence[Any],
        close: list[list[int]],
        ties: list[list[int]],
        variables: Sequence[Variable],
    ) -> Self:
        """What ``dump`` wrote, for a module with these ``variables``."""
        loaded = [_load_column(*pair) for pair in zip(columns, variables, strict=True)]
        names = [column.name for column in loaded]
        for place, name, *_ in ignored:
            names.insert(place, name)
        left_out = [
            Ignored(name, load_dtype(dtype), None, empty) for _, name, dtype, empty in ignored
        ]
        return cls(names, loaded, left_out, [ColumnOrder(*order) for order in orders], close, ties)

    def _plain_numbers(self, df: pd.DataFrame) -> list[tuple[int, Numbers, np.ndarray]]:
        """The position, column and cells (N,) of those that NumPy holds as numbers.

        They are taken at once: for a few rows, making a Series takes longer than reading it.
        """
        dtypes = df.dtypes.tolist()
        found = [
            (k, column, place)
            for k, column in enumerate(self.columns)
            if type(column) is Numbers
            and values.is_plain(dtypes[place := df.columns.get_loc(column.name)])
        ]
        places = [place for *_, place in found]
        chosen = df if places == list(range(len(dtypes))) else df.take(places, axis=1)
        cells = np.array(chosen.to_numpy(dtype=float).T, order="C")
        return [(k, column, own) for (k, column, _), own in zip(found, cells, strict=True)]


def _infer(
    df: pd.DataFrame, name: Any, asked: Variable | str | None, weights: np.ndarray | None
) -> TableColumn | Ignored:
    try:
        return infer(df[name], asked, weights)
    except ValueError as error:
        misreads.refuse_stray_lines(df, name, error)
        raise


def _load_column(data: dict[str, Any], variable: Variable) -> TableColumn:
    fields: dict[str, Any] = dict(data, dtype=load_dtype(data["dtype"]), variable=variable)
    kind = KINDS[fields.pop("kind")]
    if len(fields.get("labels", ())) != (0 if variable.scaled else variable.states):
        raise ValueError(f"the labels of column {data['name']!r} do not match its type, {variable}")
    return kind.load(**fields)
